"""The leaderboard mode: time and check every contender on every shape, and at the very end profile ours."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial

import torch

import reference
from benchmarks import passes
from benchmarks.contenders import Contender, report_failure
from benchmarks.measuring import progress
from benchmarks.saved import OURS, RANKED, Ceilings, Outcome, Results, Shape, now
from trimul.harness.cases import Case, Input, clone, draw
from trimul.harness.measure import Kernel, Timing, time_kernel, time_ranked, tolerance_used, versions

BUDGET_S = 1.0  # For one contender on one shape.

Trial = Callable[[Kernel, float], tuple[Timing, float]]
"""From a kernel and a budget in seconds to its times and the fraction of the tolerance that it used."""


def warm_trial(data: Input, want: torch.Tensor, kernel: Kernel, budget_s: float) -> tuple[Timing, float]:
    timing = time_kernel(kernel, clone(data), budget_s)  # A contender may write to its input.
    # Checked after calls with other weights, so that a stale cache shows.
    return timing, tolerance_used(kernel(clone(data)), want)


def choose_trial(clock: str, case: Case, device: str) -> Trial:
    if clock == RANKED:
        return lambda kernel, budget_s: time_ranked(kernel, reference.ref_kernel, case, device, budget_s)
    data = draw(case, device)
    return partial(warm_trial, data, reference.ref_kernel(data))


def try_contender(name: str, contender: Contender[Kernel], trial: Trial) -> Outcome:
    progress(f"  {name}: ", end="")
    try:
        with contender.settings.applied():
            timing, used = trial(contender.kernel, BUDGET_S * contender.budget_share)
    except (Exception, SystemExit) as error:
        return report_failure(name, error)

    outcome = Outcome(
        "correct" if used <= 1 else "wrong",
        **asdict(timing),
        tolerance_used=used if math.isfinite(used) else None,
    )
    progress(f"{timing.mean_us:.0f} us, {outcome.status} ({used:.2f} of the tolerance)")
    return outcome


def time_shape(
    field: Mapping[str, Contender[Kernel]], case: Case, device: str, clock: str, ceilings: Ceilings
) -> Shape:
    trial = choose_trial(clock, case, device)
    outcomes = {name: try_contender(name, contender, trial) for name, contender in field.items()}
    return Shape(case.label, asdict(case), passes.floor_us(case, ceilings), outcomes)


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
    field: Mapping[str, Contender[Kernel]], cases: Sequence[Case], device: str, clock: str, command: str
) -> Results:
    card = torch.cuda.get_device_name()
    progress(f"Measuring the ceilings of the {card}")
    ceilings = passes.measure_ceilings(device)
    shapes = []
    for number, case in enumerate(cases, start=1):
        progress(f"[{number}/{len(cases)}] {case.label}, {clock}")
        shapes.append(time_shape(field, case, device, clock, ceilings))
    progress("Profiling the passes")
    shapes = [profile_shape(field[OURS], c, device, s) for c, s in zip(cases, shapes, strict=True)]
    return Results(now(), command, card, versions(), ceilings, shapes, clock)
