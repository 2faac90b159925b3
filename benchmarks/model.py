"""The model and training modes: the variant that real models use, beside PyTorch and cuEquivariance."""

import contextlib
import importlib
import importlib.util
import math
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial

import torch

import trimul
from benchmarks import formula, queued
from benchmarks.contenders import SLOW_SHARE, Contender, progress, report_failure
from benchmarks.model_calls import Call, Update, draw, draw_weights, expected, run
from benchmarks.model_cases import ModelCase
from benchmarks.saved import ISOLATED, OUR_NAMES, OURS, OURS_IN_PLACE, Outcome, Results, Shape, now
from trimul.harness.measure import relative_error, time_calls, versions

Field = Mapping[str, Contender[Update]]

PYTORCH = "PyTorch"
CUEQUIVARIANCE = "cuequivariance_torch"
BUDGET_S = 0.05  # For one contender's isolated calls on one case.
MAX_REPEATS = 20
PAUSE_S = 0.02  # Before those, so that the last contender's power draw does not throttle them.
BASELINE_ERROR_BOUND = 0.1  # Baselines never promised our bounds. Rounding cannot explain more than this.


def with_tf32(update: Update, allowed: bool = True) -> Update:
    torch.backends.cuda.matmul.allow_tf32 = allowed  # A contender's settings hold only around its own calls.
    return update


def gather(baselines: Sequence[str] | None) -> Field:
    """The contenders by name, ours first. None stands for every baseline that is installed."""
    if baselines is None:
        baselines = ["pytorch"]
        if importlib.util.find_spec(CUEQUIVARIANCE):
            baselines.append("cuequivariance")
        else:
            progress(f"Leaving out cuEquivariance: {CUEQUIVARIANCE} is not installed")
    field: dict[str, Contender[Update]] = {OURS: Contender(lambda: trimul.triangle_multiplicative_update)}
    if "pytorch" in baselines:
        field[PYTORCH] = Contender(lambda: with_tf32(formula.update), SLOW_SHARE)
    if "cuequivariance" in baselines:
        field["cuEquivariance"] = Contender(
            lambda: with_tf32(importlib.import_module(CUEQUIVARIANCE).triangle_multiplicative_update)
        )
    return field


def field_for(case: ModelCase, field: Field) -> Field:
    """ieee has contenders of its own, and bfloat16 without gradients has one more."""
    ours = trimul.triangle_multiplicative_update
    if case.precision == "ieee":
        exact: Field = {
            OURS: Contender(lambda: partial(ours, precision="ieee")),
            PYTORCH: Contender(lambda: with_tf32(formula.update, allowed=False), SLOW_SHARE),
        }
        return {name: contender for name, contender in exact.items() if name in field}
    if case.precision == "bfloat16" and not case.backward:
        return {
            OURS: field[OURS],
            OURS_IN_PLACE: Contender(lambda: partial(ours, add_to_input=True)),
            **field,
        }
    return field


@contextlib.contextmanager
def turn_of(contender: Contender[Update], case: ModelCase) -> Iterator[None]:
    with contender.settings.applied(), torch.set_grad_enabled(case.backward):
        yield


def call_for(name: str, call: Call) -> Call:
    return replace(call, x=call.x.clone()) if name == OURS_IN_PLACE else call


def time_isolated(
    name: str, contender: Contender[Update], case: ModelCase, call: Call, want: Sequence[torch.Tensor]
) -> Outcome:
    """Also checks the result, and measures the memory."""
    progress(f"  {name}: ", end="")
    timed, checked = call_for(name, call), call_for(name, call)
    if name == OURS_IN_PLACE:
        want = (call.x + want[0],)
    torch.cuda.synchronize()
    time.sleep(PAUSE_S)
    try:
        with turn_of(contender, case):
            work, budget_s = partial(run, contender.kernel), BUDGET_S * contender.budget_share
            timing = time_calls(
                work, lambda: replace(timed, weights=draw_weights(case, call.x)), budget_s, MAX_REPEATS
            )
            # After the timed calls, so that a stale cache shows and cuBLAS's workspace is not counted.
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            got = work(checked)
            memory = (torch.cuda.max_memory_allocated() - held) / call.x.nbytes
        error = max(map(relative_error, got, want))
    except Exception as failure:
        return report_failure(name, failure)

    outcome = Outcome(
        "correct" if error <= (case.error_bound if name in OUR_NAMES else BASELINE_ERROR_BOUND) else "wrong",
        **asdict(timing),
        relative_error=error if math.isfinite(error) else None,
        extra_memory=memory,
    )
    progress(
        f"{timing.median_us:.0f} us isolated, {outcome.status} (error {error:.1e}), {memory:.1f} times x"
    )
    return outcome


def queued_rounds(
    name: str, contender: Contender[Update], case: ModelCase, call: Call, outcome: Outcome
) -> Iterator[Outcome]:
    """Each step runs one round, and gives the outcome with the rounds so far. A failure is the last step."""
    if outcome.median_us is None:
        return
    times = []
    try:
        with turn_of(contender, case):
            work = partial(run, contender.kernel, call_for(name, call))
            queue = queued.Queue(work, outcome.median_us / 1e6, queued.BUDGET_S * contender.budget_share)
        while True:
            with turn_of(contender, case):
                time_us = queue.time_round()
            if time_us is None:
                break
            times.append(time_us)
            yield replace(outcome, queued_us=statistics.median(times), queued_calls=queue.calls)
        yield replace(outcome, queued_calls=0)
    except Exception as failure:
        progress(f"  {name}, queued: ", end="")
        yield report_failure(name, failure)


def time_case(field: Field, case: ModelCase, device: str) -> Shape:
    call = draw(case, device)
    want = expected(case, call)
    outcomes = {name: time_isolated(name, contender, case, call, want) for name, contender in field.items()}
    rounds = {name: queued_rounds(name, field[name], case, call, outcomes[name]) for name in field}
    for _ in range(queued.ROUNDS):  # In turns, so that a card that is warming up slows all alike.
        for name in field:
            outcomes[name] = next(rounds[name], outcomes[name])
    found = [f"{name} {each.queued_us:.0f} us" for name, each in outcomes.items() if each.queued_us]
    progress(f"  queued: {', '.join(found) or 'nobody'}")
    return Shape(case.label, asdict(case) | {"dtype": case.dtype}, {}, outcomes)


def measure(field: Field, cases: Sequence[ModelCase], device: str, mode: str, command: str) -> Results:
    shapes = []
    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the tables.
        for number, case in enumerate(cases, start=1):
            progress(f"[{number}/{len(cases)}] {case.label}")
            shapes.append(time_case(field_for(case, field), case, device))
    found = versions() | {"cuequivariance": getattr(sys.modules.get(CUEQUIVARIANCE), "__version__", None)}
    return Results(now(), command, torch.cuda.get_device_name(), found, None, shapes, ISOLATED, mode)
