"""Run every contender on every shape: time it, check it, and at the very end profile ours."""

import contextlib
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import torch

import reference
from benchmarks import floor, passes
from benchmarks.contenders import Contender, progress, report_failure
from benchmarks.saved import OURS, Ceilings, Outcome, Results, Shape, now
from trimul.harness.cases import Case, Input, draw
from trimul.harness.measure import Kernel, time_kernel, tolerance_used, versions


def try_contender(name: str, contender: Contender[Kernel], data: Input, want: torch.Tensor) -> Outcome:
    progress(f"  {name}: ", end="")
    # Copies, because a contender may write to its input.
    x, mask, weights, config = data
    weights = {key: weight.clone() for key, weight in weights.items()}
    try:
        with contender.settings.applied():
            timing = time_kernel(contender.kernel, (x.clone(), mask.clone(), weights, dict(config)))
            # Checked after calls with other weights, so that a stale cache shows.
            got = contender.kernel((x.clone(), mask.clone(), weights, dict(config)))
        used = tolerance_used(got, want)
    except (Exception, SystemExit) as error:
        return report_failure(name, error)

    outcome = Outcome(
        "correct" if used <= 1 else "wrong",
        **asdict(timing),
        tolerance_used=used if math.isfinite(used) else None,
    )
    progress(f"{timing.mean_us:.0f} us, {outcome.status} ({used:.2f} of the tolerance)")
    return outcome


def time_shape(field: Mapping[str, Contender[Kernel]], case: Case, device: str, ceilings: Ceilings) -> Shape:
    data = draw(case, device)
    want = reference.ref_kernel(data)
    outcomes = {name: try_contender(name, contender, data, want) for name, contender in field.items()}
    return Shape(case.label, asdict(case), floor.floor_us(case, ceilings), outcomes)


def profile_shape(ours: Contender[Kernel], case: Case, device: str, shape: Shape) -> Shape:
    if shape.outcomes[OURS].status == "error":
        return shape
    try:
        with ours.settings.applied():
            return replace(shape, passes_us=passes.profile_passes(ours.kernel, draw(case, device)))
    except RuntimeError as error:  # Some machines forbid profiling, and the timings are still worth saving.
        progress(f"  {case.label} was not profiled: {error}")
        return shape


def measure(
    field: Mapping[str, Contender[Kernel]], cases: Sequence[Case], device: str, command: str
) -> Results:
    # Standard output is for the tables, whatever a peer prints.
    with contextlib.redirect_stdout(sys.stderr):
        card = torch.cuda.get_device_name()
        progress(f"Measuring the ceilings of the {card}")
        ceilings = floor.measure_ceilings(device)
        shapes = []
        for number, case in enumerate(cases, start=1):
            progress(f"[{number}/{len(cases)}] {case.label}")
            shapes.append(time_shape(field, case, device, ceilings))
        progress("Profiling the passes")
        shapes = [profile_shape(field[OURS], c, device, s) for c, s in zip(cases, shapes, strict=True)]
    return Results(now(), command, card, versions(), ceilings, shapes)
