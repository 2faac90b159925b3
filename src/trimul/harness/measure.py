"""Time a kernel and judge its result as the leaderboard does."""

import importlib
import importlib.util
import math
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from trimul.harness.cases import Input, draw_weights

Kernel = Callable[[Input], torch.Tensor]
Data = TypeVar("Data")

ATOL = RTOL = 2e-2
WARM_UP_CALLS = 3
MIN_REPEATS = 3
MAX_REPEATS = 100


@dataclass(frozen=True)
class Timing:
    """The leaderboard ranks by the mean. A median far below it shows a disturbed run."""

    mean_us: float
    median_us: float
    repeats: int


def time_once(kernel: Callable[[Data], object], data: Data) -> float:
    """Microseconds for one call on an idle GPU, so the host's time before the first launch counts."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    output = kernel(data)
    end.record()
    torch.cuda.synchronize()
    del output  # Held until here, because freeing it is no part of the call.
    return 1e3 * float(start.elapsed_time(end))


def time_calls(
    kernel: Callable[[Data], object], draw: Callable[[], Data], budget_s: float, max_repeats: int
) -> Timing:
    """Time up to `max_repeats` calls, fewer if they outlast `budget_s`, each on a new result of `draw`.

    Drawing, compilation and warm-up are not counted.
    """
    for _call in range(WARM_UP_CALLS):
        time_once(kernel, draw())
    deadline = time.monotonic() + budget_s
    times = [time_once(kernel, draw()) for _call in range(MIN_REPEATS)]
    while len(times) < max_repeats and time.monotonic() < deadline:
        times.append(time_once(kernel, draw()))
    return Timing(statistics.fmean(times), statistics.median(times), len(times))


def time_kernel(kernel: Kernel, data: Input, budget_s: float = 1.0) -> Timing:
    """Time up to 100 calls. Each gets new weights, as in a ranked run, so that caching them gains nothing."""
    x, mask, _, config = data

    def with_new_weights() -> Input:
        return x, mask, draw_weights(config["dim"], config["hidden_dim"], x.device), config

    return time_calls(kernel, with_new_weights, budget_s, MAX_REPEATS)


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
    got, want = got.detach().float(), want.detach().float()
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
