"""What the benchmarks measure with: the GPU, figures with targets, and the clocks beyond the harness's."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch

from benchmarks.tables import machine, table
from trimul.harness.measure import time_once, versions
from trimul.runtime.support import find_support

Item = TypeVar("Item")

QUEUED_CALLS = 20
QUEUED_ROUNDS = 3
QUEUED_BUDGET_S = 0.2  # For one round. Calls of over 10 ms get a shorter queue.
ATTEMPTS = 5
SLEEP_CYCLES_PER_S = 2e9  # An H100's fastest clock. A slower one only sleeps longer.
HOST_MARGIN = 1.5
SPARE_S = 1e-3  # For the events, and the host's own noise.


def require_gpu(advice: str = "") -> None:
    if not torch.cuda.is_available():
        sys.exit(f"No GPU found: the benchmark needs one. {advice}".strip())
    if os.environ.get("TRITON_INTERPRET") == "1":
        sys.exit("TRITON_INTERPRET is set, so this would time Triton's interpreter. Unset it.")


def require_kernels() -> None:
    require_gpu()
    support = find_support(torch.device("cuda"))
    if support.family in ("pytorch", "interpreter"):
        sys.exit(f"These figures need compiled kernels, but {support.reason}.")


def describe_machine() -> str:
    return f"{machine(torch.cuda.get_device_name(), versions())}."


def progress(text: object, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def with_progress(results: Iterable[Item]) -> list[Item]:
    """Show each as it arrives, so that a late failure loses nothing."""
    shown = []
    for result in results:
        progress(result)
        shown.append(result)
    return shown


class Figure(NamedTuple):
    name: str
    value: float
    at_most: float

    @property
    def met(self) -> bool:
        return self.value <= self.at_most


def report_figures(caption: str, figures_and_remarks: Iterable[Figure | str]) -> bool:
    """Print everything, and say whether every target was met."""
    results = with_progress(figures_and_remarks)
    figures = [result for result in results if isinstance(result, Figure)]
    rows = [[f.name, f"{f.value:.3g}", f"{f.at_most:g}", "met" if f.met else "MISSED"] for f in figures]
    print(f"{caption}\n\n{table([['Figure', 'measured', 'at most', 'target'], *rows])}")
    if remarks := [f"- {result}" for result in results if isinstance(result, str)]:
        print("", *remarks, sep="\n")
    return all(figure.met for figure in figures)


def time_in_turns(work: Callable[[Item], object], items: Sequence[Item], rounds: int) -> list[float]:
    """Each item's median isolated time in us. They take turns, so that a card that warms up slows all."""
    times = [[time_once(work, item) for item in items] for _ in range(rounds)]
    return [statistics.median(of_one_item) for of_one_item in zip(*times, strict=True)]


class Queue:
    """The queued clock: calls that the host has finished launching before the GPU starts on the first.

    `work` must be warm, and `isolated_s` is its time on an idle GPU.
    """

    def __init__(self, work: Callable[[], object], isolated_s: float, budget_s: float) -> None:
        self.work = work
        self.calls = max(1, min(QUEUED_CALLS, int(budget_s / isolated_s)))
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        # An isolated call includes the host's time, so anything longer was a disturbance.
        self.sleep_s_per_call = HOST_MARGIN * min(time.perf_counter() - start, isolated_s)

    def attempt(self) -> float | None:
        """Microseconds for one call, or None if the GPU woke before the last call was launched."""
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        torch.cuda._sleep(int((self.calls * self.sleep_s_per_call + SPARE_S) * SLEEP_CYCLES_PER_S))
        start.record()
        for _ in range(self.calls):
            self.work()
        end.record()
        woke = start.query()
        torch.cuda.synchronize()
        return None if woke else 1e3 * float(start.elapsed_time(end)) / self.calls

    def time_round(self) -> float | None:
        """None if the host cannot get ahead, as when a call waits for the GPU."""
        for failures in range(ATTEMPTS):
            if (time_us := self.attempt()) is not None:
                return time_us
            self.sleep_s_per_call *= 2
            if failures:
                # The driver holds only so many launches and then blocks the host, however long the sleep.
                self.calls = max(1, self.calls // 2)
        return None
