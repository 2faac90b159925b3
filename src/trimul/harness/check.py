"""Check trimul against plain PyTorch on this machine and, on a GPU, time the leaderboard's 7 shapes."""

import argparse
import os
import statistics
from collections.abc import Sequence

import torch

from trimul import custom_kernel
from trimul.harness.cases import BENCHMARKS, Case, Input, draw
from trimul.harness.measure import time_kernel, tolerance_used, versions
from trimul.leaderboard import leaderboard_update

# Small because the interpreter is slow; masked, and with an N that fills no tile, so that it can fail.
SMALL_CASE = Case(seqlen=12, bs=1, dim=32, hiddendim=16, nomask=False)


def check(data: Input) -> float:
    """The fraction of the tolerance that trimul uses on this input."""
    x, mask, weights, _ = data
    want = leaderboard_update(x, mask, weights)
    return tolerance_used(custom_kernel(data), want)


def verdict(used: float) -> str:
    return f"{'correct' if used <= 1 else 'WRONG'} ({used:.2f} of the tolerance)"


def check_small_case() -> bool:
    used = check(draw(SMALL_CASE, "cpu"))
    print(f"{SMALL_CASE.label}: {verdict(used)}")
    return used <= 1


def check_and_time(cases: Sequence[Case], device: str) -> bool:
    """Print a line for each case; return whether all of them ran and were correct."""
    print(f"{'shape':<24}{'mean us':>9}{'median us':>11}  result", flush=True)
    means = []
    for case in cases:
        try:
            data = draw(case, device)
            used = check(data)
            timing = time_kernel(custom_kernel, data)
        except torch.cuda.OutOfMemoryError:
            print(f"{case.label:<24}not checked: too little free GPU memory", flush=True)
            continue
        print(f"{case.label:<24}{timing.mean_us:>9.0f}{timing.median_us:>11.0f}  {verdict(used)}", flush=True)
        if used <= 1:
            means.append(timing.mean_us)
    if len(means) < len(cases):
        print(f"Only {len(means)} of {len(cases)} shapes passed.")
        return False
    print(f"{'geometric mean':<24}{statistics.geometric_mean(means):>9.0f}")
    return True


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(prog="python -m trimul", description=__doc__).parse_args(argv)
    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this on import, which `versions` does.
    found = versions()
    print(", ".join(f"{name} {version}" for name, version in found.items() if version))
    if found["triton"] is None:
        print("Triton is not installed, so this runs trimul's plain PyTorch path and none of its kernels.")

    if has_gpu and os.environ.get("TRITON_INTERPRET") != "1":
        print(f"{torch.cuda.get_device_name()}. The first call of a shape may take seconds to compile.")
        return 0 if check_and_time(BENCHMARKS, "cuda") else 1

    reason = "TRITON_INTERPRET is set" if has_gpu else "No GPU found"
    where = "the kernels in Triton's interpreter" if found["triton"] else "plain PyTorch"
    print(f"{reason}, so nothing is timed. Checking {where}, on a small case on the CPU.", flush=True)
    return 0 if check_small_case() else 1
