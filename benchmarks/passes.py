"""Split our call's GPU time among its passes, with PyTorch's profiler."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from trimul.harness.cases import Input
from trimul.harness.measure import Kernel

PASSES = ("pack", "project", "contract", "finish")
OTHER = "other"
CUBLAS_WORDS = ("nvjet", "gemm", "cutlass", "xmma")
CALLS = 10


class Span(NamedTuple):
    """When a kernel ran, in microseconds."""

    kernel: str
    start: float
    end: float


def is_cublas(kernel: str) -> bool:
    return any(word in kernel.lower() for word in CUBLAS_WORDS)


def pass_of(kernel: str, next_kernel: str) -> str:
    for name in PASSES:
        if kernel.startswith(f"{name}_"):
            return name
    # cuBLAS clears its workspace just before some of its kernels.
    return "contract" if is_cublas(next_kernel if kernel.startswith("Memset") else kernel) else OTHER


def add_up(spans: Iterable[Span], calls: int) -> dict[str, float] | None:
    """Each pass's microseconds in one call.

    With dependent launch a kernel starts early and waits, so its time counts from when those before it end.
    """
    ordered = sorted(spans, key=lambda span: span.start)
    if not ordered:
        return None
    by_kernel = defaultdict(list)
    busy_until = ordered[0].start
    for span, next_kernel in zip(ordered, [*(span.kernel for span in ordered[1:]), ""], strict=True):
        duration = max(0.0, span.end - max(span.start, busy_until))
        by_kernel[pass_of(span.kernel, next_kernel), span.kernel].append(duration)
        busy_until = max(busy_until, span.end)
    totals = dict.fromkeys((*PASSES, OTHER), 0.0)
    for (name, _), durations in by_kernel.items():
        # Counting whole launches keeps the figure right if the profiler drops a record.
        launches = len(durations) / calls
        totals[name] += statistics.fmean(durations) * (round(launches) or launches)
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
    return add_up([Span(event.name, event.time_range.start, event.time_range.end) for event in on_gpu], CALLS)
