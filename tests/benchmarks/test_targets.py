"""benchmarks/targets.py: its count of binaries, and its targets."""

import os
from types import SimpleNamespace

import pytest
from outside import ROOT, run_outside

from benchmarks import targets

COUNT = """
import sys
sys.path[:0] = sys.argv[1:]
import triton
from triton.backends.compiler import GPUTarget
from benchmarks import targets

@triton.jit
def kernel(x):
    triton.language.store(x, 1)

binaries = {}

def custom_kernel(case):
    if (key := case.seqlen // 10) not in binaries:
        source = triton.compiler.ASTSource(kernel, {"x": "*i32"})
        binaries[key] = triton.compile(source, target=GPUTarget("cuda", 90, 32))

targets.draw, targets.custom_kernel = (lambda case, device: case), custom_kernel
print(targets.count_compilations(range(5, 25), "cpu"))
try:
    targets.count_compilations(range(5, 25), "cpu")
except RuntimeError as error:
    print(error)
"""


def test_it_counts_binaries_even_if_they_come_from_the_disk(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "count.py").write_text(COUNT)
    run = run_outside(tmp_path, "count.py", ROOT, ROOT / "src", TRITON_CACHE_DIR=str(tmp_path / "cache"))
    assert run.stdout.startswith("2\nthe first call made no binary")


@pytest.mark.parametrize(
    ("seconds", "compilations", "awkward_us", "missed"),
    [(120, 2, 110, 0), (121, 2, 110, 1), (120, 3, 110, 1), (120, 2, 111, 2)],
)
def test_it_fails_when_a_target_is_missed(monkeypatch, capsys, seconds, compilations, awkward_us, missed):
    def seconds_for_the_tests():
        assert os.listdir(os.environ["TRITON_CACHE_DIR"]) == []
        return seconds

    def time_kernel(kernel, case):
        return SimpleNamespace(median_us={1001: awkward_us, 1024: 100}[case.seqlen])

    monkeypatch.setattr(targets, "require_kernels", lambda: None)
    monkeypatch.setattr(targets, "describe_machine", lambda: "H100")
    monkeypatch.setattr(targets, "seconds_for_the_tests", seconds_for_the_tests)
    monkeypatch.setattr(targets, "count_compilations", lambda lengths, device: compilations)
    monkeypatch.setattr(targets, "draw", lambda case, device: case)
    monkeypatch.setattr(targets, "time_kernel", time_kernel)
    assert targets.main([]) == (1 if missed else 0)
    report = capsys.readouterr().out
    assert (report.count("MISSED |"), report.count("met |")) == (missed, 4 - missed)
