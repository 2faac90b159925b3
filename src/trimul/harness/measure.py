"""Time a kernel and judge its result as the leaderboard does."""

import importlib
import importlib.util
import math
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from trimul.harness.cases import Case, Input, clone, draw, draw_weights

Kernel = Callable[[Input], torch.Tensor]
Data = TypeVar("Data")
Output = TypeVar("Output")

ATOL = RTOL = 2e-2
WARM_UP_CALLS = 3
RANKED_WARM_UP_CALLS = 2  # One compiles, and one lets the allocator settle around the reference.
MIN_REPEATS = 3
MAX_REPEATS = 100


@dataclass(frozen=True)
class Timing:
    """The leaderboard ranks by the mean. A median far below it shows a disturbed run."""

    mean_us: float
    median_us: float
    repeats: int


def timed_call(kernel: Callable[[Data], Output], data: Data) -> tuple[Output, float]:
    """One call on an idle GPU, and its microseconds. The host's time before the first launch counts."""
    torch.cuda.synchronize()
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    output = kernel(data)
    end.record()
    torch.cuda.synchronize()
    return output, 1e3 * float(start.elapsed_time(end))


def time_once(kernel: Callable[[Data], object], data: Data) -> float:
    return timed_call(kernel, data)[1]


def repeat(time_one: Callable[[], float], warm_ups: int, budget_s: float, max_repeats: int) -> Timing:
    """Take up to `max_repeats` times, fewer if they outlast `budget_s`. The warm-ups are not counted."""
    for _call in range(warm_ups):
        time_one()
    deadline = time.monotonic() + budget_s
    times = [time_one() for _call in range(MIN_REPEATS)]
    while len(times) < max_repeats and time.monotonic() < deadline:
        times.append(time_one())
    return Timing(statistics.fmean(times), statistics.median(times), len(times))


def time_calls(
    kernel: Callable[[Data], object], new_data: Callable[[], Data], budget_s: float, max_repeats: int
) -> Timing:
    """Warm calls, each on a result of `new_data`, which is not timed."""
    return repeat(lambda: time_once(kernel, new_data()), WARM_UP_CALLS, budget_s, max_repeats)


def time_kernel(kernel: Kernel, data: Input, budget_s: float = 1.0) -> Timing:
    """The warm clock: up to 100 calls on one x. Each gets new weights, so that caching them gains nothing."""
    x, mask, _, config = data

    def with_new_weights() -> Input:
        return x, mask, draw_weights(config["dim"], config["hidden_dim"], x.device), config

    return time_calls(kernel, with_new_weights, budget_s, MAX_REPEATS)


def time_ranked(
    kernel: Kernel, reference: Kernel, case: Case, device: str, budget_s: float = 1.0
) -> tuple[Timing, float]:
    """The ranked clock, and the most of the tolerance that any of its calls used.

    Each of up to 100 repeats draws new inputs and weights, times one call, and checks it against the whole
    reference. That work between the calls leaves the CPU's caches cold, which slows the next call's launches.
    """
    used: list[float] = []

    def time_and_check() -> float:
        data = draw(replace(case, seed=case.seed + len(used)), device)
        untouched = clone(data)  # The kernel may write to its input.
        got, time_us = timed_call(kernel, data)
        used.append(tolerance_used(got, reference(untouched)))
        return time_us

    timing = repeat(time_and_check, RANKED_WARM_UP_CALLS, budget_s, MAX_REPEATS)
    return timing, max(used)


def tolerance_used(got: torch.Tensor, want: torch.Tensor) -> float:
    """The worst element's error as a fraction of the leaderboard's tolerance: a result passes up to 1.

    A wrong shape, a NaN or an infinity gives infinity.
    """
    if got.shape != want.shape:
        return math.inf
    if got.numel() == 0:
        return 0.0
    got, want = got.detach().float(), want.detach().float()
    worst = (got - want).abs_().div_(want.abs().mul_(RTOL).add_(ATOL)).max().item()
    return worst if math.isfinite(worst) else math.inf


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The norm of the difference over the norm of `want`. A wrong shape or a NaN gives infinity."""
    if got.shape != want.shape:
        return math.inf
    dtype = torch.promote_types(want.dtype, torch.float32)
    got, want = got.detach().to(dtype), want.detach().to(dtype)
    error = ((got - want).norm() / want.norm()).item()
    return error if math.isfinite(error) else math.inf


def versions() -> dict[str, str | None]:
    """The software that a timing depends on; None for what is absent. This imports Triton."""
    has_triton = importlib.util.find_spec("triton") is not None
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": importlib.import_module("triton").__version__ if has_triton else None,
        "cuda": torch.version.cuda,
    }
