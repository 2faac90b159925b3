"""The queued clock's arithmetic."""

import pytest
import torch

from benchmarks.measuring import QUEUED_BUDGET_S, Queue


@pytest.mark.parametrize(("gpu_s", "calls"), [(50e-6, 20), (5e-3, 20), (0.045, 4), (1, 1)])
def test_it_leaves_out_the_host_with_one_short_sleep(gpu_s, calls, gpu):
    queue = Queue(lambda: gpu.launch(gpu_s, 400e-6), gpu_s + 400e-6, QUEUED_BUDGET_S)
    assert queue.time_round() == pytest.approx(1e6 * gpu_s)
    assert queue.calls == calls
    (sleep,) = gpu.sleeps
    assert sleep < 0.015


def test_a_sleep_that_was_too_short_is_lengthened_for_good(gpu):
    host_s = 400e-6
    queue = Queue(lambda: gpu.launch(50e-6, host_s), 450e-6, QUEUED_BUDGET_S)
    host_s = 1e-3
    assert [queue.time_round(), queue.time_round()] == pytest.approx([50, 50])
    first, second, third = gpu.sleeps
    assert first < 20 * host_s < second == third
    assert queue.calls == 20


def test_one_slow_first_call_does_not_make_every_sleep_long(gpu):
    delays = [2.0]
    queue = Queue(lambda: gpu.launch(50e-6, delays.pop() if delays else 400e-6), 450e-6, 1)
    assert queue.time_round() == pytest.approx(50)
    assert max(gpu.sleeps) < 0.02


def test_calls_that_overfill_the_drivers_queue_are_made_fewer(gpu):
    queue = Queue(lambda: [gpu.launch(2e-6, 10e-6) for _ in range(80)], 810e-6, QUEUED_BUDGET_S)
    assert queue.time_round() == pytest.approx(160)
    assert queue.calls == 10


def test_a_call_that_waits_for_the_gpu_gets_no_time(gpu):
    def work():
        gpu.launch(50e-6, 400e-6)
        gpu.synchronize()

    assert Queue(work, 450e-6, QUEUED_BUDGET_S).time_round() is None
    assert sum(gpu.sleeps) < 0.2


@pytest.mark.gpu
def test_on_a_real_gpu_it_tells_the_two_apart():
    x = torch.ones(1000, device="cuda")
    x.sum().item()
    assert Queue(x.sum, 1e-4, QUEUED_BUDGET_S).time_round() > 0
    assert Queue(lambda: x.sum().item(), 1e-4, QUEUED_BUDGET_S).time_round() is None
