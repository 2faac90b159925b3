"""Split our call's GPU time among its passes, with PyTorch's profiler."""

import statistics
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from trimul.harness.cases import Input
from trimul.harness.measure import Kernel

PASSES = ("pack", "project", "contract", "finish")
CALLS = 10


def add_up(launches: Iterable[tuple[str, float]], calls: int) -> dict[str, float] | None:
    """Each pass's microseconds in one call, from every launch's kernel name and microseconds."""
    by_kernel = defaultdict(list)
    for kernel, duration in launches:
        by_kernel[kernel].append(duration)
    if not by_kernel:
        return None
    totals = dict.fromkeys(PASSES, 0.0)
    for kernel, durations in by_kernel.items():
        # Our kernels are named after their pass. Any other is cuBLAS, doing the contraction.
        name = next((name for name in PASSES if kernel.startswith(name)), "contract")
        # Counting whole launches keeps the figure right if the profiler drops a record.
        totals[name] += statistics.fmean(durations) * round(len(durations) / calls)
    return totals


def profile_passes(kernel: Kernel, data: Input) -> dict[str, float] | None:
    """None if the profiler saw no kernel. It slows all later launches, so call this after any timing."""
    kernel(data)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(CALLS):
            kernel(data)
            torch.cuda.synchronize()
    on_gpu = [event for event in profiler.events() or () if event.device_type == DeviceType.CUDA]
    return add_up([(event.name, event.time_range.elapsed_us()) for event in on_gpu], CALLS)
