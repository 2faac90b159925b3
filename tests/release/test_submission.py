"""submission.py is current, stands alone and would be accepted; and the bundler that writes it."""

import ast
import importlib
import json
import shutil
import subprocess
import sys

import pytest
import torch
from ahead_of_time import HAS_HOPPER, NO_HOPPER, Call, compile_call, start_compiler
from outside import ROOT, run_outside

import trimul
from reference import check_implementation
from tools import bundle
from trimul.harness.cases import Case, draw

TEXT = bundle.SUBMISSION.read_text("utf-8")

CALL_ALONE = """
import sys
# An installed copy of the package must not make up for anything that the file lacks.
sys.modules.update(dict.fromkeys(["trimul", "task", "reference", "utils"]))
import torch
from submission import custom_kernel
torch.save(custom_kernel(torch.load(sys.argv[1])), sys.argv[1])
"""


@pytest.fixture
def alone(tmp_path):
    """A folder that holds submission.py and nothing else."""
    pytest.importorskip("triton")
    folder = tmp_path / "alone"
    folder.mkdir()
    shutil.copy(bundle.SUBMISSION, folder)
    return folder


def test_it_is_current():
    pytest.importorskip("ruff", reason="the bundler needs ruff")
    run = subprocess.run([sys.executable, ROOT / "tools" / "bundle.py", "--check"], capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


def test_it_keeps_the_upload_rules():
    assert TEXT.splitlines()[:2] == ["#!POPCORN leaderboard trimul", "#!POPCORN gpu H100"]
    assert len(TEXT) < 1_000_000
    assert [line for line in TEXT.splitlines() if "stream" in line.lower()] == []


def test_it_opens_with_the_entry_point_and_the_passes():
    starts = {node.name: node.lineno for node in ast.parse(TEXT).body if isinstance(node, ast.FunctionDef)}
    assert starts["custom_kernel"] < starts["passes"] <= 150
    assert starts["passes"] < starts["pack_kernel"]


def test_it_leaves_out_what_the_leaderboard_never_reaches():
    assert hasattr(trimul.leaderboard, "leaderboard_update")
    finishes = "finish_gate_last_kernel", "GateLastFinish", "def finish_tiled_kernel", "TiledFinish"
    for name in "leaderboard_update", "BackwardChoice", *finishes:
        assert name not in TEXT


def test_all_that_it_defines_is_used():
    tree = ast.parse(TEXT)
    guarded = [node for block in tree.body if isinstance(block, ast.If) for node in block.body]
    defined = {bundle.defined_name(node) for node in tree.body + guarded if not bundle.registered_for(node)}
    used = {name.id for name in bundle.names_in(tree) if isinstance(name.ctx, ast.Load)}
    assert defined - used == {"", "custom_kernel"}


def test_it_imports_only_the_standard_library_torch_and_triton():
    imported = set()
    for node in ast.walk(ast.parse(TEXT)):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add("." * node.level + (node.module or ""))
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"torch", "triton"}


def test_kernelguard_calls_it_valid(tmp_path):
    if sys.version_info < (3, 11):
        pytest.skip("kernelguard needs Python 3.11, and is an empty package before that")
    pytest.importorskip("kernelguard")
    command = [sys.executable, "-m", "kernelguard", "--api-mode"]
    run = subprocess.run(command, input=TEXT.encode(), stdout=subprocess.PIPE, cwd=tmp_path, check=True)
    verdict = json.loads(run.stdout)
    assert verdict["classification"] == "valid", verdict["matched_patterns"]


def test_it_runs_as_a_script_and_does_nothing(alone):
    """The leaderboard's runner does this first."""
    assert run_outside(alone, "submission.py").stdout == ""
    assert [path.name for path in alone.iterdir()] == ["submission.py"]


@pytest.mark.parametrize(("interpret", "path"), [("1", "Triton's interpreter"), ("0", "plain PyTorch")])
def test_alone_in_a_folder_it_is_right(alone, tmp_path, interpret, path):
    data, file = draw(Case(7, 1, 32, 16, nomask=False), "cpu"), tmp_path / "data.pt"
    torch.save(data, file)
    run = run_outside(alone, "-c", CALL_ALONE, file, TRITON_INTERPRET=interpret)
    assert f"is using {path}" in run.stderr
    right, complaint = check_implementation(data, torch.load(file))
    assert right, complaint


@pytest.mark.skipif(not HAS_HOPPER, reason=NO_HOPPER)
def test_its_hopper_kernels_compile():
    """They are indented under a guard here, and share their globals with every other module."""
    with start_compiler() as compiler:
        binaries = compiler.submit(compile_call, "hopper", Call(), "submission").result()
    names = ["pack_kernel", "project_hopper_kernel", "contract_hopper_kernel", "finish_hopper_kernel"]
    assert [binary.name for binary in binaries] == names


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    # Our contraction and a gate computed twice; cuBLAS and a stored gate; the portable kernels.
    [Case(100, 2, 128, nomask=False), Case(515, 1, 384), Case(33, 1, 768)],
    ids=lambda case: case.label,
)
def test_it_gives_the_same_bits_as_the_package(device, case):
    data = draw(case, device)
    assert torch.equal(importlib.import_module("submission").custom_kernel(data), trimul.custom_kernel(data))


@pytest.mark.parametrize("second", ["def size(): ...", "class size: ...", "size = 2", "size: int = 2"])
def test_the_bundler_refuses_a_name_that_two_modules_define(second):
    with pytest.raises(ValueError, match="more than one module: size"):
        bundle.bundle({"first": '"""One."""\nsize = 1\n', "second": f'"""Two."""\n{second}\n'})


def test_the_bundler_refuses_the_banned_word_even_within_a_comment():
    with pytest.raises(ValueError, match=r"refuses 'stream', which is in: second$"):
        bundle.bundle({"first": '"""One."""\n', "second": '"""Two."""\n# UpStreaming\n'})


def test_the_bundler_keeps_only_what_is_reached_and_keeps_its_comments():
    pytest.importorskip("ruff", reason="the bundler needs ruff")
    front = "".join(f"def {name}():\n    return direct()\n" for name in bundle.FRONT)
    rest = "# Why.\nINDIRECT = 1\ndef direct():\n    return INDIRECT\ndef unreached():\n    return direct()\n"
    text = bundle.bundle({"first": f'"""One."""\n{rest}', "second": f'"""Two."""\n{front}'})
    assert "# Why.\nINDIRECT = 1" in text and "def direct" in text
    assert "unreached" not in text


@pytest.mark.parametrize(
    "choice",
    [
        "return plan(Last() if variant.gate_last else First())",
        "if variant.gate_last and plan:\n        return plan(Last())\n    return plan(First())",
        "if variant.gate_last:\n        return plan(Last())\n    else:\n        return plan(First())",
    ],
    ids=["expression", "if", "else"],
)
def test_the_bundler_leaves_out_what_only_the_models_reach(choice):
    pytest.importorskip("ruff", reason="the bundler needs ruff")
    source = f"""'One.'
from functools import singledispatch
class First: ...
class Last: ...
@singledispatch
def plan(config: First | Last): ...
@plan.register
def plan_first(config: First): ...
@plan.register
def plan_last(config: Last): ...
def custom_kernel(variant: First):
    {choice}
def plan_leaderboard(): ...
def passes(): ...
"""
    text = bundle.bundle({"first": source})
    assert "def plan_first" in text and "Last" not in text
    exec(text, {})  # Every annotation can be evaluated where it stands.


def test_the_check_notices_a_stale_file_and_leaves_it_alone(monkeypatch, tmp_path, capsys):
    stale = tmp_path / "submission.py"
    stale.write_text("old")
    monkeypatch.setattr(bundle, "SUBMISSION", stale)
    monkeypatch.setattr(bundle, "bundle", lambda sources, known: "new")
    monkeypatch.setattr(sys, "argv", ["bundle.py", "--check"])
    assert bundle.main() == 1
    assert "out of date" in capsys.readouterr().err
    assert stale.read_text() == "old"
