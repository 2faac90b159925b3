"""The queued clock, on a pretended GPU that runs its work in order while the host goes on."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks import queued


class Gpu:
    """Times are in seconds. `host` is now, and `busy_until` is when the GPU will have caught up."""

    def __init__(self):
        self.host = self.busy_until = 0.0
        self.ends, self.sleeps, self.depth = [], [], 1000

    def launch(self, gpu_s, host_s=0.0):
        self.host += host_s
        if len(self.ends) >= self.depth:  # The driver's queue is full.
            self.host = max(self.host, self.ends[-self.depth])
        self.busy_until = max(self.busy_until, self.host) + gpu_s
        self.ends.append(self.busy_until)

    def sleep(self, cycles):
        self.sleeps.append(cycles / 1.98e9)
        self.launch(self.sleeps[-1])

    def synchronize(self):
        self.host = max(self.host, self.busy_until)

    def event(self, enable_timing):
        event = SimpleNamespace()
        event.record = lambda: setattr(event, "at", max(self.host, self.busy_until))
        event.query = lambda: event.at <= self.host
        event.elapsed_time = lambda end: 1e3 * (end.at - event.at)
        return event


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(torch.cuda, "_sleep", gpu.sleep)
    monkeypatch.setattr(torch.cuda, "synchronize", gpu.synchronize)
    monkeypatch.setattr(queued, "time", SimpleNamespace(perf_counter=lambda: gpu.host))
    return gpu


@pytest.mark.parametrize(("gpu_s", "calls"), [(50e-6, 20), (5e-3, 20), (0.045, 4), (1, 1)])
def test_it_leaves_out_the_host_with_one_short_sleep(gpu_s, calls, gpu):
    queue = queued.Queue(lambda: gpu.launch(gpu_s, 400e-6), gpu_s + 400e-6, queued.BUDGET_S)
    assert queue.time_round() == pytest.approx(1e6 * gpu_s)
    assert queue.calls == calls
    (sleep,) = gpu.sleeps
    assert sleep < 0.015


def test_a_sleep_that_was_too_short_is_lengthened_for_good(gpu):
    host_s = 400e-6
    queue = queued.Queue(lambda: gpu.launch(50e-6, host_s), 450e-6, queued.BUDGET_S)
    host_s = 1e-3
    assert [queue.time_round(), queue.time_round()] == pytest.approx([50, 50])
    first, second, third = gpu.sleeps
    assert first < 20 * host_s < second == third
    assert queue.calls == 20


def test_one_slow_first_call_does_not_make_every_sleep_long(gpu):
    delays = [2.0]
    queue = queued.Queue(lambda: gpu.launch(50e-6, delays.pop() if delays else 400e-6), 450e-6, 1)
    assert queue.time_round() == pytest.approx(50)
    assert max(gpu.sleeps) < 0.02


def test_calls_that_overfill_the_drivers_queue_are_made_fewer(gpu):
    queue = queued.Queue(lambda: [gpu.launch(2e-6, 10e-6) for _ in range(80)], 810e-6, queued.BUDGET_S)
    assert queue.time_round() == pytest.approx(160)
    assert queue.calls == 10


def test_a_call_that_waits_for_the_gpu_gets_no_time(gpu):
    def work():
        gpu.launch(50e-6, 400e-6)
        gpu.synchronize()

    assert queued.Queue(work, 450e-6, queued.BUDGET_S).time_round() is None
    assert sum(gpu.sleeps) < 0.2


@pytest.mark.gpu
def test_on_a_real_gpu_it_tells_the_two_apart():
    x = torch.ones(1000, device="cuda")
    x.sum().item()
    assert queued.Queue(x.sum, 1e-4, queued.BUDGET_S).time_round() > 0
    assert queued.Queue(lambda: x.sum().item(), 1e-4, queued.BUDGET_S).time_round() is None
