"""The worked example of training, at a tiny size."""

import importlib
import math

import pytest
from helpers import need_transformers
from inputs import pick

from trimul.dispatch import pytorch

pytestmark = pytest.mark.xdist_group("hosts")

# On the GPU, the gradient tests compile the same kernels.
TINY = ["--blocks", "1", "--length", "3", "--width", pick(gpu="128", interpreter="32")]


@pytest.fixture
def example():
    need_transformers()
    return importlib.import_module("examples.training")


def table(capsys):
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if "|" in line]
    return [[float(cell) for cell in row] for row in rows[2:]]


def test_the_curves_match_on_the_kernels(example, fastest_family, capsys):
    example.main([*TINY, "--steps", "3"])
    first, last = table(capsys)
    assert (first[0], last[0]) == (1, 3)
    assert 0 < max(first[-1], last[-1]) < 0.02  # Exactly zero would mean that nothing was patched.


def test_the_loss_falls(example, plain, monkeypatch, capsys):
    monkeypatch.setattr(example, "EXAMPLES", 1)
    example.main([*TINY, "--steps", "21", "--tolerance", "inf"])
    rows = table(capsys)
    assert [row[0] for row in rows] == [1, 20, 21]
    assert rows[-1][1] < 0.5 * rows[0][1] and rows[-1][2] < 0.5 * rows[0][2]


@pytest.mark.parametrize("factor", [0.0, math.nan])
def test_wrong_gradients_part_the_curves(example, plain, monkeypatch, factor):
    naive_update = pytorch.naive_update

    def spoilt(*arguments):
        y = naive_update(*arguments)
        y.register_hook(lambda gradient: factor * gradient)
        return y

    monkeypatch.setattr(pytorch, "naive_update", spoilt)
    monkeypatch.setattr(example, "EXAMPLES", 1)
    with pytest.raises(SystemExit, match="curves part"):
        example.main([*TINY, "--steps", "5"])


@pytest.mark.parametrize("arguments", [["--steps", "0"], ["--width", "48"]], ids=" ".join)
def test_bad_sizes_are_refused(example, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        example.main(arguments)
    assert "must be" in capsys.readouterr().err
