"""The benchmark's model and training modes, on tiny cases on the CPU with stand-ins for CUDA."""

import json
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import trimul
from benchmarks import model, run, saved
from trimul.harness import measure

DIM = 16
# N shrinks to 2 or 4 and C to 16; the dtypes, directions and biases are the real ones.
TINY = {
    mode: list(dict.fromkeys(replace(case, n=2 if case.n < 512 else 4, dim=DIM) for case in cases))
    for mode, cases in model.CASES.items()
}


def cells(text):
    return [line.strip("| ").split("|") for line in text.replace(" ", "").splitlines()]


def exact(x, direction, mask, **weights):
    weights = {name: weight.float() for name, weight in weights.items()}
    return model.in_pytorch(x.float(), direction, mask, **weights).to(x.dtype)


@pytest.fixture
def gpu(monkeypatch):
    """A pretended GPU. Each call takes 1 ms and no memory, unless it adds to `ms` or raises `peak`."""
    gpu = SimpleNamespace(ms=0, held=10_000, peak=10**9, pauses=[])

    def event(enable_timing):
        return SimpleNamespace(record=lambda: None, elapsed_time=elapsed_time)

    def elapsed_time(end):
        ms, gpu.ms = gpu.ms, 0
        return 1 + ms

    stand_ins = {
        "Event": event,
        "synchronize": lambda: None,
        "is_available": lambda: True,
        "get_device_name": lambda: "Pretend GPU",
        "reset_peak_memory_stats": lambda: setattr(gpu, "peak", gpu.held),
        "memory_allocated": lambda: gpu.held,
        "max_memory_allocated": lambda: gpu.peak,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(model, "time", SimpleNamespace(sleep=gpu.pauses.append))
    monkeypatch.setattr(measure, "time", SimpleNamespace(monotonic=lambda: 0))
    return gpu


@pytest.fixture
def bench(gpu, tmp_path, monkeypatch):
    """Runs the script in a checkout at tmp_path. Without `cuequivariance`, that is not installed."""
    real_measure = model.measure
    monkeypatch.setattr(model, "measure", lambda field, mode, _, line: real_measure(field, mode, "cpu", line))
    monkeypatch.setattr(model, "CASES", TINY)
    monkeypatch.setattr(model, "versions", lambda: {"torch": "any"})
    monkeypatch.setattr(run, "ROOT", tmp_path)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def bench(arguments, ours=exact, cuequivariance=None):
        library = cuequivariance and SimpleNamespace(
            triangle_multiplicative_update=cuequivariance, __version__="0.0", __spec__="installed"
        )
        monkeypatch.setitem(sys.modules, model.CUEQUIVARIANCE, library)
        monkeypatch.setattr(trimul, "triangle_multiplicative_update", ours)
        code = run.main(arguments.split())
        (path,) = tmp_path.rglob("*.*")  # There is no chart.
        return SimpleNamespace(code=code, path=path, results=saved.load(path))

    return bench


@pytest.mark.parametrize("case", [TINY["model"][1], TINY["model"][-1], TINY["training"][-1]], ids=str)
def test_the_real_function_is_within_its_bound_of_the_reference(case, device):
    call = model.draw(replace(case, n=9), device)
    assert set(call.mask.unique().tolist()) == {0, 1}
    got = model.run(trimul.triangle_multiplicative_update, call)
    want = model.in_true_float32(call)
    assert len(got) == len(want) == (13 if case.backward else 1)
    assert {each.dtype for each in want} == {torch.float32}
    assert max(map(measure.relative_error, got, want)) <= case.error_bound


def test_the_model_mode_prints_medians_and_saves(bench, gpu, capsys):
    calls = Counter()

    def slow(x, direction, **arguments):
        case = x.dtype, x.shape, direction
        calls[case] += 1
        if calls[case] <= 23:  # The call after the timed ones measures the error and the memory.
            gpu.ms = (1 if x.shape[1] == 2 else 7) + (100 if calls[case] == 10 else 0)
        gpu.peak = max(gpu.peak, gpu.held + x.nbytes * x.shape[1])
        print("chatter")
        return exact(x, direction, **arguments)

    done = bench("--mode model", cuequivariance=slow)
    assert done.code == 0
    assert done.path.name.startswith("model-pretend-gpu-")
    assert json.loads(done.path.read_text()).items() >= {"format": 1, "mode": "model"}.items()
    assert done.results.command == "python benchmarks/run.py --mode model"
    assert done.results.versions["cuequivariance"] == "0.0"
    assert done.results.outcomes("cuEquivariance")[-1] == saved.Outcome(
        "correct", 13000, 8000, 20, relative_error=0, extra_memory=4
    )
    assert gpu.pauses == [0.1] * 3 * len(TINY["model"])

    printed = capsys.readouterr().out
    assert "chatter" not in printed
    assert printed.count("median time") == 2
    assert cells(printed).count(["cuEquivariance,incoming", "2000", "8000", "4000", "4.00x", "2.00x"]) == 2
    assert ["cuEquivariance,outgoing", "float32", "0.0e+00", "4.0x", "correct"] in cells(printed)
    assert run.main(["--show", str(done.path)]) == 0
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize("mode", ["model", "training"])
def test_each_call_gets_new_weights_and_only_the_baselines_get_tf32(mode, bench):
    seen = {"ours": [], "theirs": []}

    def watched(name):
        def update(x, direction, mask, **weights):
            assert torch.backends.cuda.matmul.allow_tf32 == (name == "theirs")
            assert torch.is_grad_enabled() == x.requires_grad == (mode == "training")
            assert {each.dtype for each in (mask, *weights.values())} == {x.dtype}
            seen[name].append(weights["p_in_weight"].tolist())
            return exact(x, direction, mask, **weights)

        return update

    results = bench(f"--mode {mode}", watched("ours"), watched("theirs")).results
    assert [results.status(name) for name in results.contenders] == ["correct"] * 3
    for weights in seen.values():
        assert len(set(map(str, weights[:24]))) == 24
    assert not torch.backends.cuda.matmul.allow_tf32


def test_the_training_mode_judges_by_the_worst_gradient(bench, capsys):
    def spoils_one_gradient(x, direction, mask, **weights):
        if "g_out_bias" in weights:
            weights["g_out_bias"] = weights["g_out_bias"].clone()
            weights["g_out_bias"].register_hook(lambda gradient: gradient * 1.05)
        return exact(x, direction, mask, **weights)

    done = bench("--mode training --baselines", spoils_one_gradient)
    outcomes = done.results.outcomes("trimul")
    assert (done.code, done.results.mode, done.results.contenders) == (1, "training", ["trimul"])
    assert [outcome.status for outcome in outcomes] == ["correct", "correct", "wrong", "wrong"]
    assert outcomes[-1].relative_error == pytest.approx(0.05, abs=0.005)
    row = ["trimul,outgoing,biases", "1000(wrong)", "1000(wrong)", "1000", "-", "-"]
    assert row in cells(capsys.readouterr().out)


def test_only_we_are_held_to_the_bound_of_each_dtype(bench):
    def slightly_off(x, **arguments):
        return exact(x.float(), **arguments) * 1.002

    done = bench("--mode model --baselines cuequivariance", slightly_off, slightly_off)
    found = {(shape.case["dtype"], shape.outcomes["trimul"].status) for shape in done.results.shapes}
    assert found == {("bfloat16", "correct"), ("float32", "wrong")}
    assert (done.code, done.results.status("cuEquivariance")) == (1, "correct")


def test_a_baseline_that_fails_is_reported(bench, capsys):
    def fails(x, **arguments):
        if x.shape[1] == 4:
            raise NotImplementedError
        return x * torch.nan

    assert bench("--mode model", cuequivariance=fails).code == 0
    printed = cells(capsys.readouterr().out)
    assert ["cuEquivariance,outgoing", "1000(wrong)", "NotImplementedError", "-", "-", "-"] in printed
    assert ["cuEquivariance,outgoing", "float32", "inf", "0.0x", "wrongon1of2,erroron1of2"] in printed


@pytest.mark.parametrize(
    ("baselines", "statuses"),
    [("", {"PyTorch": "correct"}), ("--baselines cuequivariance", {"cuEquivariance": "error"})],
)
def test_a_missing_library_is_left_out_unless_it_is_asked_for(baselines, statuses, bench):
    results = bench(f"--mode training {baselines}").results
    assert {name: results.status(name) for name in results.contenders[1:]} == statuses


@pytest.mark.parametrize(
    ("got", "error"), [([3, 4], 0), ([3, 4.5], 0.1), ([torch.nan, 4], torch.inf), ([[3, 4]], torch.inf)]
)
def test_relative_error(got, error):
    assert measure.relative_error(torch.tensor(got), torch.tensor([3.0, 4.0])) == pytest.approx(error)
