"""Measure what an awkward length, a new length and a cold cache cost, and fail if one misses its target."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.measuring import Figure, describe_machine, progress, report_figures, require_kernels
from trimul import custom_kernel
from trimul.harness.cases import TESTS, Case, draw
from trimul.harness.measure import time_kernel

NEW_LENGTHS = range(100, 140)
ROUNDS = 3

RUN_THE_TESTS = """
import torch
from trimul import custom_kernel
from trimul.harness.cases import TESTS, draw
for case in TESTS:
    custom_kernel(draw(case, "cuda"))
torch.cuda.synchronize()
"""


def seconds_for_the_tests() -> float:
    """For a new process to run every test case. Starting up and running count too, so this errs high."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    start = time.monotonic()
    subprocess.run([sys.executable, "-c", RUN_THE_TESTS], env=environment, check=True)
    return time.monotonic() - start


def count_compilations(lengths: Sequence[int], device: str) -> int:
    """The binaries that these lengths need and the one before them did not, whatever is cached on disk.

    These must be the process's first calls, since Triton makes each binary's object only once.
    """
    from triton.compiler import CompiledKernel

    with mock.patch.object(
        CompiledKernel, "__init__", autospec=True, side_effect=CompiledKernel.__init__
    ) as made:
        custom_kernel(draw(Case(lengths[0] - 1, 1, 128), device))
        before = made.call_count
        if not before:
            raise RuntimeError("the first call made no binary, so later ones cannot be counted")
        for n in lengths:
            custom_kernel(draw(Case(n, 1, 128), device))
        return int(made.call_count - before)


def time_ratio(above: Case, below: Case, device: str) -> float:
    """The cases take turns, so that a card that is warming up slows both."""
    first = draw(above, device)
    second = draw(below, device)
    return statistics.median(
        time_kernel(custom_kernel, first).median_us / time_kernel(custom_kernel, second).median_us
        for _ in range(ROUNDS)
    )


def measure(device: str) -> Iterator[Figure]:
    # The later figures reuse what the first one compiled.
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
        yield Figure(
            f"Seconds for the {len(TESTS)} test cases from a cold cache", seconds_for_the_tests(), 120
        )
        name = f"Compilations for N = {NEW_LENGTHS[0]} to {NEW_LENGTHS[-1]}, after a first call"
        yield Figure(name, count_compilations(NEW_LENGTHS, device), 2)
        for dim in (128, 384):
            ratio = time_ratio(Case(1001, 1, dim), Case(1024, 1, dim), device)
            yield Figure(f"Warm time at N = 1001 over N = 1024, dim {dim}", ratio, 1.1)


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(prog="python benchmarks/targets.py", description=__doc__).parse_args(argv)
    require_kernels()

    progress("Compiling from a cold cache, which may take a minute.")
    return 0 if report_figures(describe_machine(), measure("cuda")) else 1


if __name__ == "__main__":
    sys.exit(main())
