"""The model and training modes: the variant that real models use, beside PyTorch and cuEquivariance."""

import contextlib
import math
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from benchmarks import formula
from benchmarks.contenders import Contender, ModelField, Update, field_for, report_failure
from benchmarks.measuring import QUEUED_BUDGET_S, QUEUED_ROUNDS, Queue, progress
from benchmarks.model_cases import BASELINE_ERROR_BOUND, BASELINES, DROPOUT_RATE, ModelCase
from benchmarks.saved import ISOLATED, OUR_NAMES, OURS_ALONE, OURS_IN_PLACE, Outcome, Results, Shape, now
from trimul.harness.measure import relative_error, time_calls, versions
from utils import full_float32

BUDGET_S = 0.05  # For one contender's isolated calls on one case.
MAX_REPEATS = 20
PAUSE_S = 0.02  # Before those, so that the last contender's power draw does not throttle them.


@dataclass(frozen=True)
class Call:
    x: torch.Tensor
    direction: str
    mask: torch.Tensor
    weights: dict[str, torch.Tensor]
    dy: torch.Tensor | None  # The gradient of the output, in training.
    autocast: bool
    sum_options: dict[str, Any]  # Any `residual` and `dropout_mask`.


def draw_weights(case: ModelCase, x: torch.Tensor) -> dict[str, torch.Tensor]:
    def normal(mean: float, deviation: float, *shape: int) -> torch.Tensor:
        weight = x.new_empty(shape, dtype=getattr(torch, case.weight_dtype))
        return weight.normal_(mean, deviation).requires_grad_(case.backward)

    dim = case.dim
    weights = {}
    for name in ("norm_in", "norm_out"):
        weights[f"{name}_weight"] = normal(1, 0.1, dim)
        weights[f"{name}_bias"] = normal(0, 0.1, dim)
    for name, rows in (("p_in", 2 * dim), ("g_in", 2 * dim), ("p_out", dim), ("g_out", dim)):
        weights[f"{name}_weight"] = normal(0, dim**-0.5, rows, dim)
        if case.biases:
            weights[f"{name}_bias"] = normal(0, 0.1, rows)
    return weights


def draw(case: ModelCase, device: str) -> Call:
    torch.manual_seed(0)
    dtype = getattr(torch, case.dtype)
    x = torch.randn(1, case.n, case.n, case.dim, dtype=dtype, device=device, requires_grad=case.backward)
    mask = (torch.rand(1, case.n, case.n, device=device) > 0.1).to(dtype)
    result = torch.bfloat16 if case.autocast and case.form == "alone" else dtype
    dy = torch.randn_like(x, dtype=result) if case.backward else None
    sum_options: dict[str, Any] = {} if case.form == "alone" else {"residual": True}
    if case.form == "dropout":
        kept = torch.rand(case.dropout_shape, device=device) < 1 - DROPOUT_RATE
        sum_options["dropout_mask"] = kept.to(dtype) / (1 - DROPOUT_RATE)
    return Call(x, case.direction, mask, draw_weights(case, x), dy, case.autocast, sum_options)


def run(update: Update, call: Call) -> Sequence[torch.Tensor]:
    """The output, or in training the gradients of x and of every weight."""
    # Autocast is for the forward pass alone, and leaving it drops the weights that it has converted.
    with torch.autocast(call.x.device.type, torch.bfloat16) if call.autocast else contextlib.nullcontext():
        output = update(call.x, direction=call.direction, mask=call.mask, **call.weights, **call.sum_options)
    if call.dy is None:
        return (output,)
    return torch.autograd.grad(output, (call.x, *call.weights.values()), call.dy)


def expected(case: ModelCase, call: Call) -> Sequence[torch.Tensor]:
    """In true float32, or float64 for ieee, from the contenders' inputs: only their own error counts."""
    dtype = torch.float64 if case.precision == "ieee" else torch.float32
    dy = None if call.dy is None else call.dy.to(dtype)
    weights = {name: weight.to(dtype) for name, weight in call.weights.items()}
    with full_float32(call.x.device):
        exact = replace(call, x=call.x.to(dtype), weights=weights, dy=dy, autocast=False)
        return run(formula.then_summed(formula.update, one_pass=False), exact)


@contextlib.contextmanager
def turn_of(contender: Contender[Update], case: ModelCase) -> Iterator[None]:
    with contender.settings.applied(), torch.set_grad_enabled(case.backward):
        yield


def call_for(name: str, call: Call) -> Call:
    if name == OURS_ALONE:
        dy = call.dy.bfloat16() if call.autocast and call.dy is not None else call.dy
        return replace(call, sum_options={}, dy=dy)
    return replace(call, x=call.x.clone()) if name == OURS_IN_PLACE else call


def time_isolated(
    name: str, contender: Contender[Update], case: ModelCase, call: Call, want: Sequence[torch.Tensor]
) -> Outcome:
    """Also checks the result, and measures the memory."""
    progress(f"  {name}: ", end="")
    timed = call_for(name, call)
    checked = call_for(name, call)
    if name == OURS_IN_PLACE:
        want = (call.x + want[0],)
    elif name == OURS_ALONE:
        want = expected(case, checked)
    torch.cuda.synchronize()
    time.sleep(PAUSE_S)
    try:
        with turn_of(contender, case):
            work = partial(run, contender.kernel)
            budget_s = BUDGET_S * contender.budget_share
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
            queue = Queue(work, outcome.median_us / 1e6, QUEUED_BUDGET_S * contender.budget_share)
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


def time_case(field: ModelField, case: ModelCase, device: str) -> Shape:
    call = draw(case, device)
    want = expected(case, call)
    outcomes = {name: time_isolated(name, contender, case, call, want) for name, contender in field.items()}
    rounds = {name: queued_rounds(name, field[name], case, call, outcomes[name]) for name in field}
    for _ in range(QUEUED_ROUNDS):  # In turns, so that a card that is warming up slows all alike.
        for name in field:
            outcomes[name] = next(rounds[name], outcomes[name])
    found = [f"{name} {each.queued_us:.0f} us" for name, each in outcomes.items() if each.queued_us]
    progress(f"  queued: {', '.join(found) or 'nobody'}")
    return Shape(case.label, asdict(case) | {"dtype": case.dtype}, {}, outcomes)


def measure(field: ModelField, cases: Sequence[ModelCase], device: str, mode: str, command: str) -> Results:
    shapes = []
    for number, case in enumerate(cases, start=1):
        progress(f"[{number}/{len(cases)}] {case.label}")
        shapes.append(time_case(field_for(case, field), case, device))
    found = versions()
    for flag, baseline in BASELINES.items():
        if baseline.package:
            found[flag] = getattr(sys.modules.get(baseline.package), "__version__", None)
    return Results(now(), command, torch.cuda.get_device_name(), found, None, shapes, ISOLATED, mode)
