"""The benchmark's model and training modes, on tiny cases on the CPU with stand-ins for CUDA."""

import json
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from model_helpers import formula as independent_formula

import trimul
from benchmarks import formula, model, model_calls, model_cases, run, saved
from benchmarks.settings import PrivateSettings
from trimul.harness import measure

DIM = 16
# N shrinks to 2 or 4 and C to 16; the precisions, directions and biases are the real ones.
TINY = {
    mode: list(dict.fromkeys(replace(case, n=2 if case.n < 512 else 4, dim=DIM) for case in cases))
    for mode, cases in model_cases.CASES.items()
}


def cells(text):
    return [line.strip("| ").split("|") for line in text.replace(" ", "").splitlines()]


def exact(x, direction, mask, add_to_input=False, precision=None, **weights):
    weights = {name: weight.float() for name, weight in weights.items()}
    with torch.autocast("cpu", enabled=False):
        update = formula.update(x.float(), direction, mask, **weights)
    return x.add_(update) if add_to_input else update.to(x.dtype)


@pytest.fixture
def gpu(monkeypatch):
    """A pretended GPU. Each call takes 1 ms and no memory, unless it adds to `ms` or raises `peak`.

    A queue takes 10 ms, and whatever was added. The host is ahead of it unless a call sets `woke`.
    """
    gpu = SimpleNamespace(ms=0, held=10_000, peak=10**9, pauses=[], asleep=False, woke=False)

    def event(enable_timing):
        return SimpleNamespace(record=lambda: None, elapsed_time=elapsed_time, query=query)

    def sleep(cycles):
        gpu.ms, gpu.asleep, gpu.woke = 9, True, False

    def query():
        gpu.asleep = False
        gpu.ms *= not gpu.woke
        return gpu.woke

    def elapsed_time(end):
        ms, gpu.ms = gpu.ms, 0
        return 1 + ms

    stand_ins = {
        "Event": event,
        "_sleep": sleep,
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
    monkeypatch.setattr(model, "measure", lambda *args: real_measure(*args[:2], "cpu", *args[3:]))
    monkeypatch.setattr(model_cases, "CASES", TINY)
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


@pytest.mark.parametrize(
    "case", [*TINY["model"][3:12:4], TINY["model"][1], TINY["model"][-1], *TINY["training"][3::2]], ids=str
)
def test_the_real_function_is_within_its_bound_of_the_reference(case, device):
    call = model_calls.draw(replace(case, n=9), device)
    assert set(call.mask.unique().tolist()) == {0, 1}
    got = model_calls.run(model.field_for(case, model.gather([]))["trimul"].kernel, call)
    want = model_calls.expected(case, call)
    assert len(got) == len(want) == ((13 if case.biases else 9) if case.backward else 1)
    assert {each.dtype for each in want} == {torch.float64 if case.precision == "ieee" else torch.float32}
    assert max(map(measure.relative_error, got, want)) <= case.error_bound


@pytest.mark.parametrize("direction", model_cases.DIRECTIONS)
def test_the_baseline_is_the_formula(direction):
    call = model_calls.draw(model_cases.ModelCase(5, DIM, "float32", direction, biases=True), "cpu")
    (got,) = model_calls.run(formula.update, call)
    assert (
        measure.relative_error(got, independent_formula(call.x, direction, call.mask, **call.weights)) < 1e-5
    )


def test_the_model_mode_prints_medians_and_saves(bench, gpu, capsys):
    calls = Counter()

    def slow(x, direction, **arguments):
        case = x.dtype, x.shape, direction, torch.is_autocast_enabled("cpu")
        calls[case] += 1
        if gpu.asleep:
            gpu.ms += 0.5 if x.shape[1] == 2 else 3.5
        elif calls[case] <= 23:  # The call after the timed ones measures the error and the memory.
            gpu.ms = (1 if x.shape[1] == 2 else 7) + (100 if calls[case] == 10 else 0)
        gpu.peak = max(gpu.peak, gpu.held + x.nbytes * x.shape[1])
        print("chatter")
        return exact(x, direction, **arguments)

    done = bench("--mode model", cuequivariance=slow)
    assert done.code == 0
    assert done.path.name.startswith("model-pretend-gpu-")
    assert (
        json.loads(done.path.read_text()).items()
        >= {"format": 2, "mode": "model", "clock": "isolated"}.items()
    )
    assert done.results.command == "python benchmarks/run.py --mode model"
    assert done.results.versions["cuequivariance"] == "0.0"
    assert done.results.outcomes("cuEquivariance")[-1] == saved.Outcome(
        "correct", 13000, 8000, 20, relative_error=0, extra_memory=4, queued_us=4000, queued_calls=20
    )
    assert gpu.pauses == [0.02] * sum(len(shape.outcomes) for shape in done.results.shapes)

    printed = capsys.readouterr().out
    assert "chatter" not in printed
    assert printed.count("isolated, median time") == printed.count("queued, median time") == 4
    for row, tables in [
        (["cuEquivariance,incoming", "2000", "8000", "4000", "4.00x", "2.00x"], 3),
        (["trimul/cuEquivariance,incoming", "0.50", "0.12", "0.25", "-", "-"], 6),
        (["cuEquivariance,incoming", "1000", "4000", "2000", "4.00x", "2.00x"], 3),
        (["trimuladd_to_input,outgoing", "500", "500", "500", "-", "-"], 1),
        (["trimuladd_to_input/trimul,outgoing", "1.00", "1.00", "1.00", "-", "-"], 2),
        (["trimul/PyTorch,outgoing", "1.00", "1.00", "-", "-"], 2),
    ]:
        assert cells(printed).count(row) == tables, row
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
            assert {each.dtype for each in (mask, *filter(torch.is_tensor, weights.values()))} == {x.dtype}
            seen[name].append(weights["p_in_weight"].tolist())
            return exact(x, direction, mask, **weights)

        return update

    results = bench(f"--mode {mode}", watched("ours"), watched("theirs")).results
    assert [results.status(name) for name in results.contenders] == ["correct"] * (
        4 if mode == "model" else 3
    )
    for weights in seen.values():
        assert len(set(map(str, weights[:24]))) == 24
    assert not torch.backends.cuda.matmul.allow_tf32


def test_contenders_queue_in_turns_and_get_their_median_round(bench, gpu):
    turns = []

    def watched(name):
        def update(x, **arguments):
            if gpu.asleep:
                turns.append(name)
                gpu.ms += (9, 2, 1)[(len(turns) - 1) // 40]
            return exact(x, **arguments)

        return update

    choice = "--mode training --sizes 2/16 --precisions autocast"
    results = bench(f"{choice} --baselines cuequivariance", watched("ours"), watched("theirs")).results
    assert turns == (["ours"] * 20 + ["theirs"] * 20) * 3
    assert [outcome.queued_us for outcome in results.shapes[0].outcomes.values()] == [2500, 2500]
    assert results.command == f"python benchmarks/run.py {choice} --baselines cuequivariance"


@pytest.mark.parametrize("raises", [False, True])
def test_a_baseline_that_cannot_be_queued_gets_no_queued_time(raises, bench, gpu, capsys):
    def waits(x, **arguments):
        gpu.woke = True
        if raises and gpu.asleep:
            raise NotImplementedError
        return exact(x, **arguments)

    done = bench("--mode training --sizes 2/16 --precisions autocast", cuequivariance=waits)
    ours, _, theirs = done.results.shapes[0].outcomes.values()
    assert (done.code, ours.queued_us, theirs.queued_us) == (0, 500, None)
    assert theirs.status == ("error" if raises else "correct")
    printed = capsys.readouterr().out
    assert ["trimul/cuEquivariance,outgoing", "-", "-", "-", "-"] in cells(printed)
    assert ("cuEquivariance: no time on 1 of 1, as the host never got ahead" in printed) is not raises


def test_each_precision_is_called_as_it_is_named(bench, monkeypatch):
    seen, update = set(), formula.update

    def ours(x, **arguments):
        options = arguments.get("precision"), arguments.get("add_to_input")
        seen.add((x.dtype, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"), *options))
        return exact(x, **arguments)

    def watched(*args, **kwargs):
        tf32.append(torch.backends.cuda.matmul.allow_tf32)
        return update(*args, **kwargs)

    shapes = bench("--mode model --sizes 4/16 --directions incoming", ours).results.shapes
    assert seen == {
        (torch.bfloat16, False, None, None),
        (torch.bfloat16, False, None, True),
        (torch.float32, torch.bfloat16, None, None),
        (torch.float32, False, None, None),
        (torch.float32, False, "ieee", None),
    }
    assert [shape.label for shape in shapes] == [f"N4-C16-{name}-incoming" for name in model_cases.PRECISIONS]
    assert 0 < shapes[-1].outcomes["PyTorch"].relative_error < 2e-6  # Against float32 it would be zero.

    tf32, case = [], TINY["model"][-1]
    monkeypatch.setattr(formula, "update", watched)
    with PrivateSettings().applied():
        torch.backends.cuda.matmul.allow_tf32 = True  # As some containers have it from the start.
        field = model.field_for(case, model.gather(["pytorch"]))
        model.time_case({"PyTorch": field["PyTorch"]}, case, "cpu")
    assert set(tf32) == {False}


def test_an_in_place_call_that_adds_nothing_fails_the_run(bench):
    def lazy(x, **arguments):
        return x if arguments.get("add_to_input") else exact(x, **arguments)

    done = bench("--mode model --precisions bfloat16 --directions outgoing --baselines", lazy)
    assert [done.results.status(name) for name in saved.OUR_NAMES] == ["correct", "wrong"]
    assert done.code == 1


@pytest.mark.parametrize(
    "choice", ["model --sizes 3/16", "model --sizes 2/16 --precisions ieee", "training --directions incoming"]
)
def test_a_choice_that_matches_no_case_is_refused(choice, bench):
    with pytest.raises(SystemExit, match="no case of this run has"):
        bench(f"--mode {choice}")


def test_the_training_mode_judges_by_the_worst_gradient(bench, capsys):
    def spoils_one_gradient(x, direction, mask, **weights):
        if "g_out_bias" in weights:
            weights["g_out_bias"] = weights["g_out_bias"].clone()
            weights["g_out_bias"].register_hook(lambda gradient: gradient * 1.05)
        return exact(x, direction, mask, **weights)

    done = bench("--mode training --precisions bfloat16 --baselines", spoils_one_gradient)
    outcomes = done.results.outcomes("trimul")
    assert (done.code, done.results.mode, done.results.contenders) == (1, "training", ["trimul"])
    assert [outcome.status for outcome in outcomes] == ["correct", "correct", "wrong", "wrong"]
    assert outcomes[-1].relative_error == pytest.approx(0.05, abs=0.005)
    row = ["trimul,outgoing,biases", "1000(wrong)", "1000(wrong)", "1000", "-", "-"]
    assert row in cells(capsys.readouterr().out)


def test_only_we_are_held_to_the_bound_of_each_precision(bench):
    def slightly_off(x, **arguments):
        return exact(x.float(), **arguments) * 1.002

    done = bench("--mode model --baselines cuequivariance", slightly_off, slightly_off)
    found = {(shape.case["precision"], shape.outcomes["trimul"].status) for shape in done.results.shapes}
    assert found == {
        ("bfloat16", "correct"),
        ("autocast", "correct"),
        ("float32", "wrong"),
        ("ieee", "wrong"),
    }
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
    results = bench(f"--mode training --sizes 2/16 {baselines}").results
    assert {name: results.status(name) for name in results.contenders[1:]} == statuses


@pytest.mark.parametrize(
    ("got", "error"), [([3, 4], 0), ([3, 4.5], 0.1), ([torch.nan, 4], torch.inf), ([[3, 4]], torch.inf)]
)
def test_relative_error(got, error):
    assert measure.relative_error(torch.tensor(got), torch.tensor([3.0, 4.0])) == pytest.approx(error)
