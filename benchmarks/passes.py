"""Each pass against its floor: its time by PyTorch's profiler, and the least that the card allows."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks.saved import Ceilings
from trimul.harness.cases import Case, Input
from trimul.harness.measure import Kernel

PASSES = ("pack", "project", "contract", "finish")
OTHER = "other"
CUBLAS_WORDS = ("nvjet", "gemm", "cutlass", "xmma")
CALLS = 10
COPY_BYTES = 1 << 30  # Far more than any L2 cache holds.
MATMUL_SIDE = 8192
FP16 = torch.float16.itemsize
FP32 = torch.float32.itemsize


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


def best_seconds(work: Callable[[], object], repeats: int = 10) -> float:
    times = []
    for _ in range(repeats):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        work()  # Keeps the GPU busy while the timed call is launched, so that host time is left out.
        start.record()
        work()
        end.record()
        torch.cuda.synchronize()
        times.append(float(start.elapsed_time(end)) / 1e3)
    return min(times)


def measure_ceilings(device: str) -> Ceilings:
    # Random data, because zeros draw less power and so run at clocks that real work never sees.
    source = torch.randn(COPY_BYTES // FP32, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    left, right, product = torch.randn(3, MATMUL_SIDE, MATMUL_SIDE, dtype=torch.float16, device=device)
    return Ceilings(
        copy_bytes_per_s=2 * COPY_BYTES / best_seconds(lambda: target.copy_(source)),
        fp16_flop_per_s=2 * MATMUL_SIDE**3 / best_seconds(lambda: torch.mm(left, right.T, out=product)),
    )


def floor_us(case: Case, ceilings: Ceilings) -> dict[str, float]:
    """For each pass, the larger of bytes over bandwidth and operations over rate.

    The weights and the mask are too small to count.
    """
    positions = case.bs * case.seqlen**2
    pairs = positions * case.dim * FP32  # x, and likewise the result.
    planes = positions * case.hiddendim * FP16  # Each of left, right, the output gate and the contraction.
    projection = 2 * positions * case.dim * case.hiddendim
    bytes_and_operations = {
        "project": (pairs + 3 * planes, 5 * projection),
        "contract": (3 * planes, 2 * positions * case.seqlen * case.hiddendim),
        "finish": (2 * planes + pairs, projection),
    }
    if pairs <= 2 * planes:
        # Reading x again costs no more than writing and reading the gate, so the finish computes the gate.
        bytes_and_operations["project"] = (pairs + 2 * planes, 4 * projection)
        bytes_and_operations["finish"] = (planes + 2 * pairs, 2 * projection)
    return {
        name: 1e6 * max(moved / ceilings.copy_bytes_per_s, operations / ceilings.fp16_flop_per_s)
        for name, (moved, operations) in bytes_and_operations.items()
    }
