"""The command lines, and the leaderboard mode on tiny shapes."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from outside import run_outside

from benchmarks import ROOT, contenders, passes, run, saved, settings, tables
from trimul.harness import cases, measure
from trimul.harness.cases import BENCHMARKS, Case

TINY = (Case(4, 1, 8, 8), Case(5, 2, 8, 8, nomask=False))
CORRECT = "from reference import ref_kernel as custom_kernel"


@pytest.fixture
def bench(run_script, tmp_path, monkeypatch):
    """A function that runs the leaderboard mode on the sources of our submission and of some peers."""
    monkeypatch.setattr(passes, "profile_passes", lambda kernel, data: {"project": 400})
    monkeypatch.setattr(passes, "COPY_BYTES", 1000)
    monkeypatch.setattr(passes, "MATMUL_SIDE", 10)
    monkeypatch.setattr(cases, "BENCHMARKS", TINY)
    monkeypatch.setattr(measure, "MAX_REPEATS", 3)

    def bench(*peers, ours=CORRECT, baselines=(), arguments=()):
        (tmp_path / "submission.py").write_text(ours)
        arguments = [*arguments, "--baselines", *baselines]
        for number, source in enumerate(peers):
            peer = tmp_path / str(number) / "peer.py"
            peer.parent.mkdir()
            peer.write_text(source)
            arguments += ["--peer", str(peer)]
        return run_script(arguments)

    return bench


def test_floor_of_an_h100():
    ceilings = saved.Ceilings(copy_bytes_per_s=3.0e12, fp16_flop_per_s=767e12)
    floors = [passes.floor_us(case, ceilings) for case in BENCHMARKS]
    assert [round(sum(each.values())) for each in floors] == [134, 604, 224, 268, 1164, 1007, 1880]
    assert floors[-1] == pytest.approx({"project": 805, "contract": 358, "finish": 716}, abs=0.5)
    # At C = 128 no gate is stored: 1024 bytes a position for the projection, and 1280 for the finish.
    assert floors[4] == pytest.approx({"project": 358, "contract": 358, "finish": 447}, abs=0.5)


def test_a_run_prints_saves_and_draws(bench, tmp_path, capsys):
    done = bench(CORRECT + "\nprint('chatter')", baselines=["reference"], arguments=["--chart"])
    assert done.code == 0
    assert done.path.parent == tmp_path / "benchmarks" / "results"
    assert str(tmp_path) not in done.path.read_text()
    assert done.results.command == "python benchmarks/run.py --peer peer.py --baselines reference"
    assert done.results.contenders == ["trimul", "peer", "PyTorch reference"]
    assert done.results.ceilings == saved.Ceilings(2 * 1000 / 1e-3, 2 * 10**3 / 1e-3)
    assert done.results.outcomes("peer") == [saved.Outcome("correct", 1000, 1000, 3, 0)] * 2
    assert ElementTree.parse(tmp_path / "docs" / "benchmark.svg").getroot().tag.endswith("svg")
    printed = capsys.readouterr()
    assert printed.out == tables.render(done.results) + "\n"
    assert "[2/2]" in printed.err
    assert done.results.clock == "ranked"
    assert "Mean ranked time" in printed.out
    assert "on the ranked clock" in (tmp_path / "docs" / "benchmark.svg").read_text(encoding="utf-8")


def test_the_saved_command_names_the_switch(bench, monkeypatch):
    monkeypatch.setenv("TRIMUL_KERNELS", "portable")
    assert bench(CORRECT).results.command.startswith("TRIMUL_KERNELS=portable python benchmarks/run.py ")


@pytest.mark.parametrize(("clock", "inputs"), [("ranked", 5), ("warm", 1)])
def test_every_contender_is_on_the_chosen_clock_and_no_chart_is_drawn(clock, inputs, bench, tmp_path, capsys):
    tells = "import reference\ndef custom_kernel(data):\n    print('x is', data[0].sum())\n"
    tells += "    return reference.ref_kernel(data)"
    done = bench(tells.replace("x is", "y is"), ours=tells, arguments=["--clock", clock, "--sizes", "5/8"])
    assert (done.code, done.results.clock) == (0, clock)
    assert done.results.command.startswith(f"python benchmarks/run.py --clock {clock} --sizes 5/8 --peer")
    assert [shape.label for shape in done.results.shapes] == [TINY[1].label]
    printed = capsys.readouterr()
    assert f"{clock.capitalize()} clock: " in printed.out
    for name in "xy":
        assert len(set(re.findall(f"{name} is (.*)", printed.err))) == inputs
    assert not (tmp_path / "docs").exists()


def test_a_size_that_the_leaderboard_lacks_is_refused(bench):
    with pytest.raises(SystemExit, match=r"no case of this run has 6/8\. Choose from 4/8, 5/8"):
        bench(arguments=["--sizes", "4/8", "6/8"])


@pytest.mark.parametrize("clock", ["ranked", "warm"])
def test_bad_peers_are_reported_and_disturb_nobody(clock, bench, tmp_path, printed_rows):
    start = (
        "from reference import ref_kernel\ndef custom_kernel(data):\n    x, mask, weights, config = data\n"
    )
    peers = [
        (start + "    return ref_kernel((x, mask.fill_(1), weights, config))", ["correct", "wrong"]),
        (start + "    return x.fill_(float('nan'))", ["wrong", "wrong"]),
        (start + "    return ref_kernel((x, mask, first.setdefault(0, weights), config))\nfirst = {}",
         ["wrong", "wrong"]),
        (start + "    assert len(x) == 2, __file__\n    return ref_kernel(data)", ["error", "correct"]),
        (start + "    return None", ["error", "error"]),
        ("raise SystemExit(3)", ["error", "error"]),
        ("no_custom_kernel = True", ["error", "error"]),
        (CORRECT, ["correct", "correct"]),
    ]  # fmt: skip
    output, chart = tmp_path / "mine.json", tmp_path / "mine.png"
    arguments = ["--clock", clock, "--output", str(output), "--chart", str(chart)]
    done = bench(*(source for source, _ in peers), arguments=arguments)
    assert (done.code, done.path) == (0, output)
    assert str(tmp_path) not in output.read_text()
    assert chart.read_bytes().startswith(b"\x89PNG")
    statuses = [[each.status for each in done.results.outcomes(name)] for name in done.results.contenders[1:]]
    assert statuses == [expected for _, expected in peers]
    assert ["peer (4)", "-", "-", "0.00", "error on 1 of 2"] in printed_rows()


@pytest.mark.parametrize("ours", ["custom_kernel = lambda data: data[0]", "import no_such_module"])
def test_our_own_failure_fails_the_run_and_spares_the_chart(ours, bench, tmp_path):
    assert bench(CORRECT, ours=ours, arguments=["--chart"]).code == 1
    assert not (tmp_path / "docs").exists()


def test_a_peers_settings_apply_to_it_alone(bench):
    changes = """
import torch, reference
torch.backends.cuda.matmul.allow_tf32 = True
torch.set_grad_enabled(False)
calls = []
def custom_kernel(data):
    assert torch.backends.cuda.matmul.allow_tf32 and not torch.is_grad_enabled()
    assert torch.backends.cuda.matmul.allow_fp16_accumulation == bool(calls)
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    calls.append(1)
    return reference.ref_kernel(data)
"""
    fails = "import torch\ntorch.set_float32_matmul_precision('medium')\nraise RuntimeError"
    watches = """
import torch, reference
def custom_kernel(data):
    assert not torch.backends.cuda.matmul.allow_tf32 and torch.is_grad_enabled()
    assert not torch.backends.cuda.matmul.allow_fp16_accumulation
    return reference.ref_kernel(data)
"""
    results = bench(changes, fails, watches, ours=watches).results
    assert [results.status(name) for name in results.contenders] == ["correct", "correct", "error", "correct"]
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs PyTorch 2.9")
def test_the_precision_that_all_backends_inherit_is_private_too():
    before = torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    private = settings.PrivateSettings()
    with private.applied():
        torch.backends.fp32_precision = "tf32"
    with private.applied():
        assert torch.backends.fp32_precision == "tf32"
    assert (torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision) == before


def test_the_profiler_comes_last_and_the_timings_survive_its_failure(bench, monkeypatch, capsys):
    def refuse(kernel, data):
        raise RuntimeError("not permitted")

    monkeypatch.setattr(passes, "profile_passes", refuse)
    assert bench().results.score_us("trimul") == pytest.approx(1000)
    printed = capsys.readouterr()
    assert "not profiled" in printed.out
    assert printed.err.rindex("of the tolerance") < printed.err.index("not permitted")


def in_a_row(launches):
    return [passes.Span(name, 100 * place, 100 * place + us) for place, (name, us) in enumerate(launches)]


def test_kernels_are_added_up_by_pass():
    call = [("pack_weights", 4), ("project_hopper", 50), ("Memset", 1), ("nvjet", 20), ("finish_kernel", 30)]
    launches = in_a_row([*call, ("pack_weights", 2)] * 10)
    expected = {"pack": 6, "project": 50, "contract": 21, "finish": 30, "other": 0}
    assert passes.add_up(launches, 10) == expected
    assert passes.add_up(launches[2:], 10) == pytest.approx(expected, rel=0.02)  # Dropped records.
    assert passes.add_up([], 10) is None


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        ("contract_hopper_kernel", "contract"),
        ("nvjet_hsh_256x128_64x4_1x2_h_bz_coopA_TNT", "contract"),
        ("ampere_fp16_s16816gemm_fp16_128x128_tn", "contract"),
        ("void cutlass::Kernel2<Params>", "contract"),
        ("sm90_xmma_f16f16", "contract"),
        ("void at::native::vectorized_elementwise_kernel<4>", "other"),
        ("packed_copy", "other"),
        ("Memcpy DtoD (Device -> Device)", "other"),
    ],
)
def test_only_known_kernels_and_cublas_memset_count_as_a_pass(kernel, name):
    found = passes.add_up(in_a_row([("Memset (Device)", 1), (kernel, 10)]), 1)
    expected = {"contract": 10, "other": 1} if kernel.startswith("contract_") else {name: 11}
    assert {name: us for name, us in found.items() if us} == expected


def test_a_rare_unknown_kernel_still_shows():
    assert passes.add_up(in_a_row([("surprise", 50)]), 10)["other"] == 5


def test_overlapping_kernels_count_from_the_end_of_those_before():
    spans = [
        ("finish_a", 60, 130),
        ("pack_a", 0, 5),
        ("project_a", 2, 70),
        ("b", 3, 4),
        ("contract_a", 10, 100),
    ]
    found = passes.add_up([passes.Span(*span) for span in spans], 1)
    assert found == {"pack": 5, "project": 65, "contract": 30, "finish": 30, "other": 0}


@pytest.mark.gpu
def test_the_profiler_finds_our_passes():
    kernel = contenders.load_submission(ROOT / "submission.py")
    found = passes.profile_passes(kernel, cases.draw(BENCHMARKS[0], "cuda"))
    assert min(found["project"], found["contract"], found["finish"]) > 0
    assert found["other"] == 0


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--peer absent.py", "no such file"),
        ("--baselines eager", "invalid choice"),
        ("--baselines pytorch", "the leaderboard mode has reference, compile"),
        ("--mode model --baselines compile", "the model mode has pytorch, cuequivariance"),
        ("--mode model --peer present", "for the leaderboard mode"),
        ("--mode training --chart chart.svg", "for the leaderboard mode"),
        ("--mode model --clock warm", "for the leaderboard mode"),
        ("--precisions bfloat16", "for the model and training modes"),
        ("--directions incoming", "for the model and training modes"),
        ("--mode model --precisions float16", "invalid choice"),
        ("--sizes 512", "expected N/C"),
        ("--show present --clock warm", "--show measures nothing"),
        ("--show present --sizes 512/128", "--show measures nothing"),
        ("--show present --mode model", "--show measures nothing"),
        ("--output absent/results.json", "no such folder"),
        ("--output .", "is a folder"),
        ("--chart chart.txt", "ending in .svg"),
        ("--show present --baselines", "--show measures nothing"),
    ],
)
def test_bad_arguments_are_refused(arguments, reason, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("present").touch()
    with pytest.raises(SystemExit, match="2"):
        run.parse(arguments.split())
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("script", ["run.py", "targets.py", "long.py", "blocks.py"])
def test_each_script_runs_from_anywhere_and_says_when_there_is_no_gpu(script, tmp_path):
    with pytest.raises(AssertionError, match=r"^No GPU found"):
        run_outside(tmp_path, ROOT / "benchmarks" / script)
