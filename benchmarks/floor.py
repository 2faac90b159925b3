"""The least time that three passes can take, from the card's measured ceilings."""

from collections.abc import Callable

import torch

from benchmarks.saved import Ceilings
from trimul.harness.cases import Case

COPY_BYTES = 1 << 30  # Far more than any L2 cache holds.
MATMUL_SIDE = 8192
FP16, FP32 = 2, 4  # Bytes.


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
