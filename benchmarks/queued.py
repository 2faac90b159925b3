"""The queued clock: calls that the host has finished launching before the GPU starts on the first."""

import time
from collections.abc import Callable

import torch

CALLS = 20
ROUNDS = 3
BUDGET_S = 0.2  # For one round. Calls of over 10 ms get a shorter queue.
ATTEMPTS = 5
SLEEP_CYCLES_PER_S = 2e9  # An H100's fastest clock. A slower one only sleeps longer.
HOST_MARGIN = 1.5
SPARE_S = 1e-3  # For the events, and the host's own noise.


class Queue:
    """One contender's rounds. `work` must be warm, and `isolated_s` is its time on an idle GPU."""

    def __init__(self, work: Callable[[], object], isolated_s: float, budget_s: float) -> None:
        self.work = work
        self.calls = max(1, min(CALLS, int(budget_s / isolated_s)))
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
