"""Check trimul against plain PyTorch and, on a GPU, time the leaderboard's 7 shapes on its ranked clock.

In a clone this checks submission.py, the file that would be uploaded. Elsewhere it checks the package.
"""

import os
import statistics
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from trimul import custom_kernel
from trimul.harness.cases import BENCHMARKS, Case, Input, draw
from trimul.harness.measure import Kernel, time_ranked, tolerance_used, versions
from trimul.harness.upload import PACKAGE, find_upload, load_submission
from trimul.leaderboard import leaderboard_update
from trimul.runtime.release import interpreting

# Small because the interpreter is slow; masked, and with an N that fills no tile, so that it can fail.
SMALL_CASE = Case(seqlen=12, bs=1, dim=32, hiddendim=16, nomask=False)


def reference(data: Input) -> torch.Tensor:
    x, mask, weights, _ = data
    return leaderboard_update(x, mask, weights)


def choose_kernel(has_triton: bool) -> Kernel:
    """The upload's kernel or the package's. It says which."""
    upload = find_upload(Path.cwd())
    if upload is None or not has_triton:
        reason = "this folder is not a clone" if upload is None else f"{upload.name} needs Triton"
        print(f"Using the package in {PACKAGE}, because {reason}.")
        return custom_kernel
    if not upload.is_file():
        sys.exit(f"{upload} is missing. Make it with: python tools/bundle.py")
    print(f"Using {upload}, the file that would be uploaded.", flush=True)
    return load_submission(upload)


def verdict(used: float) -> str:
    return f"{'correct' if used <= 1 else 'WRONG'} ({used:.2f} of the tolerance)"


def check_small_case(kernel: Kernel) -> bool:
    data = draw(SMALL_CASE, "cpu")
    want = reference(data)  # First, because the kernel may write to its input.
    used = tolerance_used(kernel(data), want)
    print(f"{SMALL_CASE.label}: {verdict(used)}")
    return used <= 1


def check_and_time(kernel: Kernel, cases: Sequence[Case], device: str) -> bool:
    """Print a line for each case; return whether all of them ran and were correct."""
    print("Ranked clock: every timed call has new inputs, and is checked.")
    print(f"{'shape':<24}{'mean us':>9}{'median us':>11}  result", flush=True)
    means = []
    for case in cases:
        try:
            timing, used = time_ranked(kernel, reference, case, device)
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


def main() -> int:
    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this on import, which `versions` does.
    found = versions()
    print(", ".join(f"{name} {version}" for name, version in found.items() if version))
    if found["triton"] is None:
        print("Triton is not installed, so this runs trimul's plain PyTorch path and none of its kernels.")
        print("A GPU build of torch brings it. Beside a CPU build, run: pip install triton")
    kernel = choose_kernel(has_triton=found["triton"] is not None)

    if has_gpu and not interpreting():
        print(f"{torch.cuda.get_device_name()}. The first call of a shape may take seconds to compile.")
        return 0 if check_and_time(kernel, BENCHMARKS, "cuda") else 1

    reason = "TRITON_INTERPRET is set" if has_gpu else "No GPU found"
    where = "the kernels in Triton's interpreter" if found["triton"] else "plain PyTorch"
    print(f"{reason}, so nothing is timed. Checking {where}, on a small case on the CPU.", flush=True)
    with warnings.catch_warnings():  # That line has said it, and without a GPU the variable is our own doing.
        warnings.filterwarnings("ignore", "trimul is using Triton's interpreter")
        return 0 if check_small_case(kernel) else 1
