"""A pretended GPU for the benchmarks' clocks. The contenders themselves run on the CPU."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks import leaderboard, measuring, model, run, saved
from trimul.harness import measure


class Gpu:
    """It runs its work in order while the host goes on. Times are in seconds."""

    def __init__(self):
        self.host = 0.0  # Now.
        self.busy_until = 0.0
        self.least_ms = 0  # Between two events.
        self.ends = []
        self.sleeps = []
        self.pauses = []  # The host's.
        self.depth = 1000
        self.held = 10**6  # Bytes.
        self.peak = 10**9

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
        assert enable_timing
        event = SimpleNamespace()
        event.record = lambda: setattr(event, "at", max(self.host, self.busy_until))
        event.query = lambda: event.at <= self.host
        event.elapsed_time = lambda end: max(self.least_ms, 1e3 * (end.at - event.at))
        return event


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    stand_ins = {
        "Event": gpu.event,
        "_sleep": gpu.sleep,
        "synchronize": gpu.synchronize,
        "is_available": lambda: True,
        "get_device_name": lambda: "Pretend GPU",
        "reset_peak_memory_stats": lambda: setattr(gpu, "peak", gpu.held),
        "memory_allocated": lambda: gpu.held,
        "max_memory_allocated": lambda: gpu.peak,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    clock = SimpleNamespace(perf_counter=lambda: gpu.host, monotonic=lambda: 0, sleep=gpu.pauses.append)
    for module in (measuring, model, measure):
        monkeypatch.setattr(module, "time", clock)
    return gpu


@pytest.fixture
def run_script(gpu, tmp_path, monkeypatch):
    """A function that runs run.py in a checkout at tmp_path. Whatever is timed takes at least 1 ms."""
    gpu.least_ms = 1
    monkeypatch.setattr(run, "DEVICE", "cpu")
    monkeypatch.setattr(run, "ROOT", tmp_path)
    for mode in (leaderboard, model):
        monkeypatch.setattr(mode, "versions", lambda: {"torch": "any"})  # Leaves Triton unimported.
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def run_script(arguments):
        code = run.main(arguments)
        (path,) = tmp_path.rglob("*.json")
        return SimpleNamespace(code=code, path=path, results=saved.load(path))

    return run_script


@pytest.fixture
def printed_rows(capsys):
    """A function that gives the cells of each line printed since its last call."""
    return lambda: [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()
    ]
