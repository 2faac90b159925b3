"""`python -m trimul`, and the cases and measurements that it is made of."""

import dataclasses
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from reference import generate_input, ref_kernel
from trimul.harness import check as cli
from trimul.harness import measure
from trimul.harness.cases import BENCHMARKS, TESTS, Case, draw

SOURCE = Path(__file__).parents[2] / "src"
TINY = (Case(4, 1, 8, 8), Case(5, 2, 8, 8, nomask=False))


@pytest.fixture
def clock(monkeypatch):
    """Stand-ins for CUDA's events and the wall clock, on which time passes only when a test says so."""
    clock = SimpleNamespace(ms=0.0, log=[])

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            clock.log.append("record")
            self.ms = clock.ms

        def elapsed_time(self, end):
            return end.ms - self.ms

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: clock.log.append("synchronize"))
    monkeypatch.setattr(measure, "time", SimpleNamespace(monotonic=lambda: clock.ms / 1e3))
    return clock


def run_without_gpu(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(SOURCE), *sys.path])}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    environment.pop("TRITON_INTERPRET", None)
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def test_without_a_gpu_it_checks_the_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    run = run_without_gpu("-m", "trimul")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "No GPU found" in run.stdout
    assert "Triton's interpreter" in run.stdout
    assert "masked: correct" in run.stdout


def test_without_triton_it_says_that_pytorch_ran():
    code = "import runpy, sys; sys.modules['triton'] = None; runpy.run_module('trimul', run_name='__main__')"
    run = run_without_gpu("-c", code)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "plain PyTorch" in run.stdout
    assert "interpreter" not in run.stdout


def test_the_small_case_catches_an_ignored_mask(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(cli, "versions", lambda: {"triton": "any"})  # Leaves Triton unimported.
    monkeypatch.setattr(cli, "custom_kernel", lambda data: ref_kernel((data[0], data[1] * 0 + 1, *data[2:])))
    assert cli.main([]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "text"),
    [(None, "geometric mean"), ("wrong", "WRONG"), ("memory", "too little free GPU memory")],
)
def test_one_bad_shape_fails_the_run_but_does_not_stop_it(fault, text, clock, monkeypatch, capsys):
    def kernel(data):
        is_first = data[0].shape[0] == 1
        clock.ms += 100 if is_first else 400
        if is_first and fault == "memory":
            raise torch.cuda.OutOfMemoryError
        return ref_kernel(data) + (is_first and fault == "wrong")

    monkeypatch.setattr(cli, "custom_kernel", kernel)
    assert cli.check_and_time(TINY, "cpu") is (fault is None)
    *_, second, last = lines = capsys.readouterr().out.splitlines()
    assert any(text in line for line in lines)
    assert second.split()[:4] == [TINY[1].label, "400000", "400000", "correct"]
    assert last.endswith("200000") is (fault is None)


def test_every_timed_call_gets_new_weights_drawn_before_the_clock_starts(clock, monkeypatch):
    seen = []
    draw_weights = measure.draw_weights
    monkeypatch.setattr(
        measure, "draw_weights", lambda *args: clock.log.append("draw") or draw_weights(*args)
    )

    def kernel(data):
        clock.log.append("call")
        seen.append(tuple(data[2]["norm.weight"].tolist()))
        clock.ms += {1: 60_000, 50: 101}.get(len(seen), 1)  # A compilation, and later one slow call.

    assert measure.time_kernel(kernel, draw(TINY[0], "cpu")) == measure.Timing(2000, 1000, 100)
    assert len(set(seen)) == len(seen)
    assert clock.log == ["draw", "synchronize", "record", "call", "record", "synchronize"] * len(seen)


@pytest.mark.parametrize(("call_ms", "repeats"), [(125, 8), (5000, 3)])
def test_a_slow_kernel_gets_fewer_repeats(call_ms, repeats, clock):
    def kernel(data):
        clock.ms += call_ms

    assert measure.time_kernel(kernel, draw(TINY[0], "cpu"), budget_s=1).repeats == repeats


@pytest.mark.parametrize(
    ("got", "used"),
    [
        ([0, -4], 0),
        ([0.01, -4], 0.5),
        ([0.01, -4.2], 2),
        ([math.nan, -4], math.inf),
        ([0, -math.inf], math.inf),
        ([[0, -4]], math.inf),
    ],
)
def test_tolerance_used(got, used):
    want = torch.tensor([0.0, -4.0])
    assert measure.tolerance_used(torch.tensor(got), want) == pytest.approx(used, rel=1e-4)
    assert want.tolist() == [0, -4]


def test_labels_tell_the_official_cases_apart():
    assert len({case.label for case in TESTS}) == 18
    assert len({case.label for case in BENCHMARKS}) == 7


@pytest.mark.parametrize("case", [Case(32, 1, 256, 64), Case(32, 2, 64, nomask=False, distribution="cauchy")])
def test_draw_has_the_distributions_of_generate_input(case):
    torch.manual_seed(0)
    x, mask, weights, config = draw(case, "cpu")
    want_x, want_mask, want_weights, want_config = generate_input(**dataclasses.asdict(case), device="cpu")
    assert config == want_config
    assert list(weights) == list(want_weights)
    assert mask.unique().tolist() == want_mask.unique().tolist()
    for got, want in zip(
        (x, mask, *weights.values()), (want_x, want_mask, *want_weights.values()), strict=True
    ):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if got.dim() > 1:  # The vectors are too short for their spread to be compared.
            spreads = [tensor.float().abs().quantile(0.75) for tensor in (got, want)]
            torch.testing.assert_close(*spreads, rtol=0.1, atol=0)
    assert torch.equal(ref_kernel(draw(case, "cpu")), ref_kernel((x, mask, weights, config)))
