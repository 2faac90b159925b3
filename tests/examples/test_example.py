"""The docs' worked example, at a tiny size."""

import importlib

import pytest
from helpers import need_transformers

from benchmarks.settings import PrivateSettings


@pytest.fixture
def example():
    need_transformers()
    with PrivateSettings().applied():  # The example switches TF32 on.
        yield importlib.import_module("examples.esmfold")


def test_the_patched_trunk_drifts_little(example, capsys):
    example.main(["--lengths", "3", "--blocks", "1"])
    *_, tf32, bfloat16 = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    assert (tf32[:2], bfloat16[:2]) == (["3", "float32 with TF32"], ["3", "bfloat16 autocast"])
    assert 0 < float(tf32[-1]) < 2e-3  # Exactly zero would mean that nothing was patched.
    assert float(bfloat16[-1]) < 1.5 * float(bfloat16[-2]) < 5e-2


def test_the_triangle_updates_shape_the_result(example):
    trunk = example.build_trunk(1)
    inputs = example.draw_inputs(trunk.config, 5)
    whole, _ = example.run(trunk, inputs, "float32")
    trunk.blocks[0].tri_mul_in.register_forward_hook(lambda layer, arguments, update: 0 * update)
    without, _ = example.run(trunk, inputs, "float32")
    assert (whole - without).norm() > 0.2 * whole.norm()


def test_an_empty_trunk_is_refused(example, capsys):
    with pytest.raises(SystemExit, match="2"):
        example.main(["--blocks", "0"])
    assert "at least 1" in capsys.readouterr().err
