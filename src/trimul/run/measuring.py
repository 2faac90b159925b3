"""The time and the memory of one call, measured in the middle of a job."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch

from trimul.run.tally import Cost

Work = Callable[[], object]

BUDGET_S = 0.1
"""For the timed calls of one piece of work. There is always at least one."""
MOST_CALLS = 50
SMALL_BYTES = 2**20
"""torch's allocator gives a request of up to this size just what it asks for, and a larger one maybe more."""


def cost_of(device: torch.device, forward: Work, both_passes: Work | None) -> Cost:
    """On a GPU this resets the peak memory statistics, so call it within `memory_state_kept`."""
    whole = both_passes or forward
    warm_up_seconds = time_alone(device, whole)
    peak_bytes = peak_of(device, whole) if device.type == "cuda" else None
    forward_seconds = time_in_a_row(device, forward)
    backward_seconds = 0.0
    if both_passes:
        backward_seconds = max(time_in_a_row(device, both_passes) - forward_seconds, 0.0)
    return Cost(forward_seconds, backward_seconds, warm_up_seconds, peak_bytes)


def wait_for(device: torch.device) -> None:
    """For the job's stream alone. Another may be waiting in a collective for a rank that is waiting too."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def time_alone(device: torch.device, work: Work, calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait_for(device)
    return (time.perf_counter() - start) / calls


def time_in_a_row(device: torch.device, work: Work) -> float:
    """The seconds of each call when the host runs ahead of the GPU, as it does in a model."""
    alone = time_alone(device, work)
    if alone >= BUDGET_S:  # The host's part of that is too small to matter.
        return alone
    calls = min(int(BUDGET_S / alone), MOST_CALLS)
    if device.type != "cuda":
        return time_alone(device, work, calls)
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    work()  # The GPU is busy with this one while the host launches the first that counts.
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def peak_of(device: torch.device, work: Work) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    wait_for(device)
    return torch.cuda.max_memory_allocated(device) - before


@contextlib.contextmanager
def memory_state_kept(device: torch.device) -> Iterator[None]:
    """Afterwards `max_memory_allocated` is the job's own again, and no cached block of ours is left to it."""
    if device.type != "cuda":
        yield
        return
    peak = torch.cuda.max_memory_allocated(device)
    try:
        wait_for(device)  # It also gives a new thread the CUDA context that cuBLAS needs.
        # cuBLAS keeps a workspace for this thread. Cut from a large cached block, it would pin all of that.
        torch.cuda.empty_cache()
        torch.cuda.current_blas_handle()
        yield
    finally:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        raise_peak_to(device, peak)
        torch.cuda.empty_cache()


def raise_peak_to(device: torch.device, peak: int) -> None:
    """torch can reset that figure but not set it, so this allocates as much again for a moment."""
    held = []
    with contextlib.suppress(torch.OutOfMemoryError):
        while (missing := peak - torch.cuda.memory_allocated(device)) > 0:
            size = missing if missing <= SMALL_BYTES else missing // 2
            held.append(torch.empty(size, dtype=torch.uint8, device=device))
