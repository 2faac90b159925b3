"""The model and training modes, on tiny cases."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from model_helpers import formula as independent_formula

import trimul
from benchmarks import contenders, formula, model, model_cases, run, saved
from benchmarks.settings import PrivateSettings
from trimul.harness import measure

DIM = 16
# N shrinks to 2 or 4 and C to 16; the precisions, directions and biases are the real ones.
TINY = {
    mode: list(dict.fromkeys(replace(case, n=2 if case.n < 512 else 4, dim=DIM) for case in cases))
    for mode, cases in model_cases.CASES.items()
}
ALONE = {mode: [case for case in cases if case.form == "alone"] for mode, cases in TINY.items()}


def exact(x, direction, mask, add_to_input=False, precision=None, residual=False, dropout_mask=1, **weights):
    weights = {name: weight.float() for name, weight in weights.items()}
    with torch.autocast("cpu", enabled=False):
        update = formula.update(x.float(), direction, mask, **weights) * dropout_mask
    return x.add_(update) if add_to_input else (update + residual * x).to(x.dtype)


@pytest.fixture
def bench(run_script, monkeypatch):
    """A function that runs the script. Unless it is given `cuequivariance`, that is not installed."""
    monkeypatch.setattr(model_cases, "CASES", TINY)

    def bench(arguments, ours=exact, cuequivariance=None):
        library = cuequivariance and SimpleNamespace(
            triangle_multiplicative_update=cuequivariance, __version__="0.0", __spec__="installed"
        )
        monkeypatch.setitem(sys.modules, "cuequivariance_torch", library)
        monkeypatch.setattr(trimul, "triangle_multiplicative_update", ours)
        return run_script(arguments.split())

    return bench


@pytest.mark.parametrize(
    "case",
    [
        *ALONE["model"][3:16:4],
        ALONE["model"][1],
        ALONE["model"][-1],
        *ALONE["training"][3::2],
        *TINY["model"][3:16:4],
        TINY["training"][5],
    ],
    ids=str,
)
def test_the_real_function_is_within_its_bound_of_the_reference(case, device):
    call = model.draw(replace(case, n=9), device)
    assert set(call.mask.unique().tolist()) == {0, 1}
    got = model.run(contenders.field_for(case, contenders.model_field([]))["trimul"].kernel, call)
    want = model.expected(case, call)
    assert len(got) == len(want) == ((13 if case.biases else 9) if case.backward else 1)
    assert {each.dtype for each in want} == {torch.float64 if case.precision == "ieee" else torch.float32}
    assert max(map(measure.relative_error, got, want)) <= case.error_bound


@pytest.mark.parametrize("direction", model_cases.DIRECTIONS)
def test_the_baseline_is_the_formula(direction):
    call = model.draw(model_cases.ModelCase(5, DIM, "float32", direction, biases=True), "cpu")
    (got,) = model.run(formula.update, call)
    assert (
        measure.relative_error(got, independent_formula(call.x, direction, call.mask, **call.weights)) < 1e-5
    )


def test_contenders_queue_in_turns_and_get_their_medians(bench, gpu, capsys):
    turns = []

    def watched(name):
        def update(x, **arguments):
            if gpu.host < gpu.busy_until:  # Only a queued call finds the GPU busy.
                gpu.launch((9e-3, 2e-3, 1e-3)[len(turns) // 40])
                turns.append(name)
            else:
                gpu.launch(3e-3)
            gpu.peak = gpu.held + 4 * x.nbytes
            print("chatter")
            return exact(x, **arguments)

        return update

    choice = "--mode model --sizes 2/16 --precisions float32 --directions incoming --forms alone"
    choice += " --baselines cuequivariance"
    done = bench(choice, watched("ours"), watched("theirs"))
    assert turns == (["ours"] * 20 + ["theirs"] * 20) * 3
    for outcome in done.results.shapes[0].outcomes.values():
        assert (outcome.median_us, outcome.queued_us) == pytest.approx((3000, 2000))
        assert (outcome.repeats, outcome.queued_calls, outcome.extra_memory) == (20, 20, 4)
    assert gpu.pauses == [0.02, 0.02]
    assert (done.code, done.results.clock) == (0, "isolated")
    assert done.path.name.startswith("model-pretend-gpu-")
    assert done.results.command == f"python benchmarks/run.py {choice}"
    assert done.results.versions["cuequivariance"] == "0.0"

    printed = capsys.readouterr().out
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

    results = bench(
        f"--mode {mode} --forms alone --precisions bfloat16 autocast", watched("ours"), watched("theirs")
    ).results
    assert [results.status(name) for name in results.contenders] == ["correct"] * (
        5 if mode == "model" else 4
    )
    for weights in seen.values():
        assert len(set(map(str, weights[:24]))) == 24
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("raises", [False, True])
def test_a_baseline_that_cannot_be_queued_gets_no_queued_time(raises, bench, gpu, capsys):
    def waits(x, **arguments):
        if raises and gpu.host < gpu.busy_until:
            raise NotImplementedError
        gpu.synchronize()
        return exact(x, **arguments)

    done = bench("--mode training --sizes 2/16 --precisions autocast --forms alone", cuequivariance=waits)
    ours, _, theirs, _ = done.results.shapes[0].outcomes.values()
    assert (done.code, ours.queued_us, theirs.queued_us) == (0, 50, None)
    assert theirs.status == ("error" if raises else "correct")
    printed = capsys.readouterr().out
    assert "| trimul / cuEquivariance, outgoing | - | - | - | - |" in " ".join(printed.split())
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

    shapes = bench("--mode model --sizes 4/16 --directions incoming --forms alone", ours).results.shapes
    assert seen == {
        (torch.bfloat16, False, None, None),
        (torch.bfloat16, False, None, True),
        (torch.float32, torch.bfloat16, None, None),
        (torch.bfloat16, torch.bfloat16, None, None),
        (torch.float32, False, None, None),
        (torch.float32, False, "ieee", None),
    }
    assert [shape.label for shape in shapes] == [f"N4-C16-{name}-incoming" for name in model_cases.PRECISIONS]
    assert 0 < shapes[-1].outcomes["PyTorch"].relative_error < 2e-6  # Against float32 it would be zero.

    tf32, case = [], ALONE["model"][-1]
    monkeypatch.setattr(formula, "update", watched)
    with PrivateSettings().applied():
        torch.backends.cuda.matmul.allow_tf32 = True  # As some containers have it from the start.
        field = contenders.field_for(case, contenders.model_field(["pytorch"]))
        model.time_case({"PyTorch": field["PyTorch"]}, case, "cpu")
    assert set(tf32) == {False}


@pytest.mark.parametrize("mode", ["model", "training"])
def test_the_sum_comes_first_and_cuequivariance_runs_on_both_footings(mode, bench, capsys):
    seen, asked = set(), set()

    def ours(x, **arguments):
        dropout = arguments.get("dropout_mask", torch.empty(0))
        seen.add((x.dtype, arguments["p_in_weight"].dtype, arguments.get("residual"), dropout.shape))
        return exact(x, **arguments)

    def theirs(x, direction, mask, precision=None, **weights):
        assert all(map(torch.is_tensor, weights.values())) and "dropout_mask" not in weights
        asked.add((torch.is_autocast_enabled("cpu"), precision))
        return exact(x, direction, mask, **weights)

    done = bench(
        f"--mode {mode} --sizes 4/16 --precisions autocast mixed --baselines cuequivariance", ours, theirs
    )
    assert seen == {
        (torch.float32, torch.float32, True, (1, 4, 1, 1)),
        (torch.bfloat16, torch.float32, True, (1, 1, 4, DIM)),
        (torch.float32, torch.float32, None, (0,)),
        (torch.bfloat16, torch.float32, None, (0,)),
    }
    assert asked == {(True, "bfloat16"), (True, None)}
    names = ["trimul", "trimul alone", "cuEquivariance", "cuEquivariance as models call it"]
    assert [done.results.status(name) for name in names] == ["correct"] * 4
    assert list(done.results.shapes[0].outcomes) == names
    printed = capsys.readouterr().out
    assert printed.index("x + dropout_mask * update: autocast") < printed.index("the update alone: autocast")
    assert "trimul / trimul alone, outgoing" in printed


@pytest.mark.parametrize("ignored", ["residual", "dropout_mask"])
def test_a_sum_that_leaves_a_part_out_fails_the_run(ignored, bench):
    def lazy(x, **arguments):
        return exact(x, **{name: value for name, value in arguments.items() if name != ignored})

    done = bench("--mode model --sizes 4/16 --precisions bfloat16 --forms dropout --baselines", lazy)
    assert (done.code, done.results.status("trimul"), done.results.status("trimul alone")) == (
        1,
        "wrong",
        "correct",
    )


def test_an_in_place_call_that_adds_nothing_fails_the_run(bench):
    def lazy(x, **arguments):
        return x if arguments.get("add_to_input") else exact(x, **arguments)

    done = bench("--mode model --precisions bfloat16 --directions outgoing --baselines", lazy)
    assert [done.results.status(name) for name in saved.OUR_NAMES] == ["correct", "wrong", "correct"]
    assert done.code == 1


@pytest.mark.parametrize(
    "choice", ["model --sizes 3/16", "model --sizes 2/16 --precisions ieee", "training --directions incoming"]
)
def test_a_choice_that_matches_no_case_is_refused(choice, bench):
    with pytest.raises(SystemExit, match="no case of this run has"):
        bench(f"--mode {choice}")


def test_the_training_mode_judges_by_the_worst_gradient(bench, printed_rows):
    def spoils_one_gradient(x, direction, mask, **weights):
        if "g_out_bias" in weights:
            weights["g_out_bias"] = weights["g_out_bias"].clone()
            weights["g_out_bias"].register_hook(lambda gradient: gradient * 1.05)
        return exact(x, direction, mask, **weights)

    done = bench("--mode training --precisions bfloat16 --forms alone --baselines", spoils_one_gradient)
    outcomes = done.results.outcomes("trimul")
    assert (done.code, done.results.mode, done.results.contenders) == (1, "training", ["trimul"])
    assert [outcome.status for outcome in outcomes] == ["correct", "correct", "wrong", "wrong"]
    assert outcomes[-1].relative_error == pytest.approx(0.05, abs=0.005)
    assert ["trimul, outgoing, biases", "1000 (wrong)", "1000 (wrong)", "1000", "-", "-"] in printed_rows()


def test_only_we_are_held_to_the_bound_of_each_precision(bench):
    def slightly_off(x, **arguments):
        return exact(x.float(), **arguments) * 1.002

    done = bench("--mode model --forms alone --baselines cuequivariance", slightly_off, slightly_off)
    found = {(shape.case["precision"], shape.outcomes["trimul"].status) for shape in done.results.shapes}
    assert found == {
        ("bfloat16", "correct"),
        ("autocast", "correct"),
        ("mixed", "correct"),
        ("float32", "wrong"),
        ("ieee", "wrong"),
    }
    assert (done.code, done.results.status("cuEquivariance")) == (1, "correct")


def test_a_baseline_that_fails_is_reported(bench, printed_rows):
    def fails(x, **arguments):
        if x.shape[1] == 4:
            raise NotImplementedError
        return x * torch.nan

    assert bench("--mode model --precisions float32 --forms alone", cuequivariance=fails).code == 0
    printed = printed_rows()
    assert ["cuEquivariance, outgoing", "1000 (wrong)", "NotImplementedError", "-", "-", "-"] in printed
    assert [
        "cuEquivariance, outgoing",
        "float32",
        "inf",
        "0.0x",
        "wrong on 1 of 2, error on 1 of 2",
    ] in printed


@pytest.mark.parametrize(
    ("baselines", "statuses"),
    [("", {"PyTorch": "correct"}), ("--baselines cuequivariance", {"cuEquivariance": "error"})],
)
def test_a_missing_library_is_left_out_unless_it_is_asked_for(baselines, statuses, bench):
    results = bench(f"--mode training --sizes 2/16 --precisions bfloat16 --forms alone {baselines}").results
    assert {name: results.status(name) for name in results.contenders[1:]} == statuses


@pytest.mark.parametrize(
    ("got", "error"), [([3, 4], 0), ([3, 4.5], 0.1), ([torch.nan, 4], torch.inf), ([[3, 4]], torch.inf)]
)
def test_relative_error(got, error):
    assert measure.relative_error(torch.tensor(got), torch.tensor([3.0, 4.0])) == pytest.approx(error)


def test_a_rival_with_its_own_sum_runs_only_when_named_and_gets_the_sum(bench, monkeypatch):
    seen = []

    def fused(x, direction, residual, dropout_mask, **arguments):
        seen.append((residual is x, dropout_mask.shape))
        return exact(x, direction, residual=True, dropout_mask=dropout_mask, **arguments)

    kernels = SimpleNamespace(triangle_multiplicative_update_with_residual=fused)
    monkeypatch.setitem(sys.modules, "esm.models.esmfold2.kernels.trimul_with_residual", kernels)
    assert "esm's fused" not in contenders.model_field(None)
    done = bench("--mode model --sizes 2/16 --precisions bfloat16 --directions outgoing --baselines esm")
    statuses = [shape.outcomes["esm's fused"].status for shape in done.results.shapes]
    assert (done.code, statuses) == (0, ["correct", "error"])  # It has no form without the residual.
    assert set(seen) == {(True, (1, 1, 2, DIM))}


def test_only_a_hopper_gpu_stands_in_for_an_older_card(bench, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 6))
    with pytest.raises(SystemExit, match="--as-card a100 needs a Hopper GPU"):
        bench("--mode model --as-card a100")
    assert "--as-card ada" in run.command_line(run.parse(["--as-card", "ada"]))
