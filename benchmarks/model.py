"""The model and training modes: the variant that real models use, beside PyTorch and cuEquivariance."""

import contextlib
import importlib
import importlib.util
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch

import trimul
from benchmarks.contenders import Contender, progress, report_failure
from benchmarks.saved import OURS, Outcome, Results, Shape, now
from trimul.arguments import weights_by_name
from trimul.harness.measure import relative_error, time_calls, versions
from trimul.naive import naive_update
from trimul.problem import Variant
from utils import full_float32

Update = Callable[..., torch.Tensor]
"""Takes the arguments of `trimul.triangle_multiplicative_update`."""

CUEQUIVARIANCE = "cuequivariance_torch"
BUDGET_S = 0.15
MAX_REPEATS = 20
PAUSE_S = 0.1  # Before each contender, so that the last one's heat does not throttle it.
ERROR_BOUNDS = {"float32": 9e-4, "bfloat16": 4.3e-3}
GRADIENT_ERROR_BOUND = 1.5e-2
BASELINE_ERROR_BOUND = 0.1  # Baselines never promised our bounds. Rounding cannot explain more than this.


@dataclass(frozen=True)
class ModelCase:
    """x is [1, n, n, dim], and the hidden width is dim too. x, the mask and the weights share the dtype."""

    n: int
    dim: int
    dtype: str
    direction: str = "outgoing"
    biases: bool = False  # On all four linear layers. The norms always have theirs.
    backward: bool = False

    @property
    def label(self) -> str:
        return f"N{self.n}-C{self.dim}-{self.dtype}-{self.direction}{'-biases' if self.biases else ''}"

    @property
    def error_bound(self) -> float:
        return GRADIENT_ERROR_BOUND if self.backward else ERROR_BOUNDS[self.dtype]


SIZES = ((256, 128), (512, 128), (1001, 128), (1024, 128), (2048, 128), (512, 256), (512, 64))
CASES = {
    "model": [
        ModelCase(n, dim, dtype, direction)
        for dtype in ("bfloat16", "float32")
        for direction in ("outgoing", "incoming")
        for n, dim in SIZES
    ],
    "training": [
        ModelCase(n, 128, "bfloat16", biases=biases, backward=True)
        for biases in (False, True)
        for n in (384, 768)
    ],
}


@dataclass(frozen=True)
class Call:
    x: torch.Tensor
    direction: str
    mask: torch.Tensor
    weights: dict[str, torch.Tensor]
    upstream: torch.Tensor | None  # The gradient of the output, in training.


def draw_weights(case: ModelCase, x: torch.Tensor) -> dict[str, torch.Tensor]:
    def normal(mean: float, deviation: float, *shape: int) -> torch.Tensor:
        return x.new_empty(shape).normal_(mean, deviation).requires_grad_(case.backward)

    dim, weights = case.dim, {}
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
    upstream = torch.randn_like(x) if case.backward else None
    return Call(x, case.direction, mask, draw_weights(case, x), upstream)


def run(update: Update, call: Call) -> Sequence[torch.Tensor]:
    """The output, or in training the gradients of x and of every weight."""
    output = update(call.x, direction=call.direction, mask=call.mask, **call.weights)
    if call.upstream is None:
        return (output,)
    return torch.autograd.grad(output, (call.x, *call.weights.values()), call.upstream)


def in_pytorch(x: torch.Tensor, direction: str, mask: torch.Tensor, **weights: torch.Tensor) -> torch.Tensor:
    variant = Variant(incoming=direction == "incoming", gate_last=True)
    return naive_update(x, mask, weights_by_name(weights), variant)


def in_true_float32(call: Call) -> Sequence[torch.Tensor]:
    """From the same rounded inputs that the contenders get, so that only their own error counts."""
    upstream = None if call.upstream is None else call.upstream.float()
    weights = {name: weight.float() for name, weight in call.weights.items()}
    with full_float32(call.x.device):
        return run(in_pytorch, replace(call, x=call.x.float(), weights=weights, upstream=upstream))


def with_tf32(update: Update) -> Update:
    torch.backends.cuda.matmul.allow_tf32 = True  # A contender's settings hold only around its own calls.
    return update


def gather(baselines: Sequence[str] | None) -> dict[str, Contender[Update]]:
    """The contenders by name, ours first. None stands for every baseline that is installed."""
    if baselines is None:
        baselines = ["pytorch"]
        if importlib.util.find_spec(CUEQUIVARIANCE):
            baselines.append("cuequivariance")
        else:
            progress(f"Leaving out cuEquivariance: {CUEQUIVARIANCE} is not installed")
    field: dict[str, Contender[Update]] = {OURS: Contender(lambda: trimul.triangle_multiplicative_update)}
    if "pytorch" in baselines:
        field["PyTorch"] = Contender(lambda: with_tf32(in_pytorch))
    if "cuequivariance" in baselines:
        field["cuEquivariance"] = Contender(
            lambda: with_tf32(importlib.import_module(CUEQUIVARIANCE).triangle_multiplicative_update)
        )
    return field


def try_contender(
    name: str, contender: Contender[Update], case: ModelCase, call: Call, want: Sequence[torch.Tensor]
) -> Outcome:
    progress(f"  {name}: ", end="")
    torch.cuda.synchronize()
    time.sleep(PAUSE_S)
    try:
        with contender.settings.applied(), torch.set_grad_enabled(case.backward):
            work = partial(run, contender.kernel)
            timing = time_calls(
                work, lambda: replace(call, weights=draw_weights(case, call.x)), BUDGET_S, MAX_REPEATS
            )
            # After the timed calls, so that a stale cache shows and cuBLAS's workspace is not counted.
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            got = work(call)
            memory = (torch.cuda.max_memory_allocated() - held) / call.x.nbytes
        error = max(map(relative_error, got, want))
    except Exception as failure:
        return report_failure(name, failure)

    outcome = Outcome(
        "correct" if error <= (case.error_bound if name == OURS else BASELINE_ERROR_BOUND) else "wrong",
        **asdict(timing),
        relative_error=error if math.isfinite(error) else None,
        extra_memory=memory,
    )
    progress(f"{timing.median_us:.0f} us, {outcome.status} (error {error:.1e}), {memory:.1f} times x")
    return outcome


def time_case(field: Mapping[str, Contender[Update]], case: ModelCase, device: str) -> Shape:
    call = draw(case, device)
    want = in_true_float32(call)
    outcomes = {name: try_contender(name, contender, case, call, want) for name, contender in field.items()}
    return Shape(case.label, asdict(case), {}, outcomes)


def measure(field: Mapping[str, Contender[Update]], mode: str, device: str, command: str) -> Results:
    shapes = []
    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the tables.
        for number, case in enumerate(CASES[mode], start=1):
            progress(f"[{number}/{len(CASES[mode])}] {case.label}")
            shapes.append(time_case(field, case, device))
    found = versions() | {"cuequivariance": getattr(sys.modules.get(CUEQUIVARIANCE), "__version__", None)}
    return Results(now(), command, torch.cuda.get_device_name(), found, None, shapes, mode)
