"""`python -m trimul`, and the cases and measurements that it is made of."""

import dataclasses
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from reference import generate_input, ref_kernel
from trimul.harness import check as cli
from trimul.harness import measure, upload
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


def run_without_gpu(*arguments, folder=SOURCE.parent):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(SOURCE), *sys.path])}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    environment.pop("TRITON_INTERPRET", None)
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


def test_without_a_gpu_it_checks_the_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    run = run_without_gpu("-m", "trimul")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "No GPU found" in run.stdout
    assert "Triton's interpreter" in run.stdout
    assert "masked: correct" in run.stdout
    assert "TRITON_INTERPRET" not in run.stdout + run.stderr  # The user never set it.
    assert f"Using {SOURCE.parent.resolve() / 'submission.py'}," in run.stdout


def test_without_triton_it_says_that_pytorch_ran():
    code = "import runpy, sys; sys.modules['triton'] = None; runpy.run_module('trimul', run_name='__main__')"
    run = run_without_gpu("-c", code)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "plain PyTorch" in run.stdout
    assert "interpreter" not in run.stdout
    assert "because submission.py needs Triton" in run.stdout


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder, on a machine that times nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(cli, "versions", lambda: {"triton": "any"})  # Leaves Triton unimported.
    return tmp_path


@pytest.fixture
def clone(folder):
    (folder / "src" / "trimul").mkdir(parents=True)
    shutil.copy(SOURCE.parent / "pyproject.toml", folder)
    return folder


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(
    ("result", "code"), [("ref_kernel(data)", 0), ("data[0] * 0", 1), ("data[0].zero_()", 1)]
)
def test_in_a_clone_it_judges_the_upload(result, code, on_gpu, clone, clock, monkeypatch, capsys):
    path = clone / "submission.py"
    path.write_text(f"from reference import ref_kernel\ndef custom_kernel(data):\n    return {result}")
    monkeypatch.setattr(cli, "custom_kernel", ref_kernel)
    if on_gpu:
        monkeypatch.delenv("TRITON_INTERPRET")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Pretend GPU")
        monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda start, end: 1.0)
        monkeypatch.setattr(measure, "draw", lambda case, device: draw(case, "cpu"))
        monkeypatch.setattr(cli, "BENCHMARKS", TINY)
    assert cli.main() == code
    printed = capsys.readouterr().out
    assert f"Using {path}," in printed
    assert ("WRONG" in printed, "Ranked clock" in printed) == (bool(code), on_gpu)


def test_a_clone_without_the_upload_fails(clone):
    with pytest.raises(SystemExit, match=r"submission\.py is missing"):
        cli.main()


def test_outside_a_clone_it_uses_the_package_and_runs_no_other_file(folder, monkeypatch, capsys):
    (folder / "submission.py").write_text("raise AssertionError")
    monkeypatch.setattr(cli, "custom_kernel", ref_kernel)
    assert cli.main() == 0
    assert f"Using the package in {upload.PACKAGE}, because this folder" in capsys.readouterr().out


def test_only_the_packages_own_clone_is_found_from_below(clone, monkeypatch):
    assert upload.find_upload(clone / "src") is None
    monkeypatch.setattr(upload, "PACKAGE", clone / "src" / "trimul")
    assert upload.find_upload(clone / "src") == clone / "submission.py"


def test_the_small_case_catches_an_ignored_mask(folder, monkeypatch, capsys):
    monkeypatch.setattr(cli, "custom_kernel", lambda data: ref_kernel((data[0], data[1] * 0 + 1, *data[2:])))
    assert cli.main() == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "text"),
    [(None, "geometric mean"), ("wrong", "WRONG"), ("memory", "too little free GPU memory")],
)
def test_one_bad_shape_fails_the_run_but_does_not_stop_it(fault, text, clock, capsys):
    def kernel(data):
        is_first = data[0].shape[0] == 1
        clock.ms += 100 if is_first else 400
        if is_first and fault == "memory":
            raise torch.cuda.OutOfMemoryError
        return ref_kernel(data) + (is_first and fault == "wrong")

    assert cli.check_and_time(kernel, TINY, "cpu") is (fault is None)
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


def test_each_ranked_repeat_draws_clones_times_one_call_and_checks_it(clock, monkeypatch):
    drawn, seen = [], set()

    def logged(name, function):
        return lambda *args, **kwargs: clock.log.append(name) or function(*args, **kwargs)

    def kernel(data):
        assert data is drawn[-1]
        x, mask, weights, _ = data
        seen.update(str(tensor.tolist()) for tensor in (x, mask, weights["norm.bias"]))
        clock.ms += {1: 60_000, 50: 101}.get(len(drawn), 1)  # A compilation, and later one slow call.
        result = ref_kernel(data)
        for tensor in (x, mask, *weights.values()):
            tensor.zero_()
        return result

    monkeypatch.setattr(measure, "draw", logged("draw", lambda *args: drawn.append(draw(*args)) or drawn[-1]))
    monkeypatch.setattr(measure, "clone", logged("clone", measure.clone))
    monkeypatch.setattr(torch.cuda, "Event", logged("event", torch.cuda.Event))
    found = measure.time_ranked(logged("call", kernel), logged("reference", ref_kernel), TINY[1], "cpu")
    assert found == (measure.Timing(2000, 1000, 100), 0)
    assert len(seen) == 3 * len(drawn)
    timed = ["synchronize", "event", "event", "record", "call", "record", "synchronize"]
    assert clock.log == ["draw", "clone", *timed, "reference"] * len(drawn)


@pytest.mark.parametrize("bad_call", [1, 40, 102])
def test_one_wrong_ranked_call_is_enough(bad_call, clock):
    def kernel(data):
        clock.ms += 1
        return ref_kernel(data) + (clock.ms == bad_call)

    assert measure.time_ranked(kernel, ref_kernel, TINY[0], "cpu")[1] > 1


def test_the_references_time_uses_up_the_ranked_budget_and_is_not_counted(clock):
    def reference(data):
        clock.ms += 125
        return ref_kernel(data)

    assert measure.time_ranked(ref_kernel, reference, TINY[0], "cpu", budget_s=1)[0] == measure.Timing(
        0, 0, 8
    )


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
