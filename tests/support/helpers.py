"""Inputs, layouts and the float64 reference that the correctness tests share."""

import contextlib
import gc
import math
import os
from typing import NamedTuple

import pytest
import torch

from reference import formula
from trimul import custom_kernel
from trimul.harness.measure import tolerance_used
from trimul.support import interpreting


def pick(*, gpu, interpreter):
    """The interpreter takes seconds over the smallest call, so it gets less to do."""
    return interpreter if interpreting() else gpu


# On the GPU: three tiles to a row, the last of them ragged, and long enough for cuBLAS.
N = pick(gpu=133, interpreter=5)
# Each new (dim, hidden) costs seconds of compilation, so tests keep to these where they can.
NARROW = pick(gpu=(128, 128), interpreter=(56, 24))  # On Hopper, the last pass computes the output gate.
WIDTHS = pick(gpu=[NARROW, (384, 128)], interpreter=[NARROW])  # At 384, the first pass stores it.
each_width = pytest.mark.parametrize("widths", WIDTHS, ids=str)


class Data(NamedTuple):
    """What custom_kernel takes."""

    x: torch.Tensor
    mask: torch.Tensor | None
    weights: dict[str, torch.Tensor]
    config: dict[str, int]

    @property
    def tensors(self):
        return [self.x, self.mask, *self.weights.values()]

    def map(self, change):
        weights = {name: change(weight) for name, weight in self.weights.items()}
        return Data(change(self.x), None if self.mask is None else change(self.mask), weights, self.config)


def seeded(seed=0):
    """On the CPU, so that a test sees the same values on every device."""
    return torch.Generator().manual_seed(seed)


def draw(device, n=N, batch=1, widths=NARROW, seed=0):
    """An input with a float32 mask of zeros and ones.

    Matrices are scaled by their fan-in, which is the leaderboard's scale when dim equals hidden. Its own rule
    would make the gates steep or the result large at other widths, and the tolerance is partly absolute.
    """
    dim, hidden = widths
    generator = seeded(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    weights = {"norm.weight": normal(dim), "norm.bias": normal(dim)}
    for name in ("left_proj", "right_proj", "left_gate", "right_gate", "out_gate"):
        weights[f"{name}.weight"] = normal(hidden, dim) / math.sqrt(dim)
    weights["to_out_norm.weight"] = normal(hidden)
    weights["to_out_norm.bias"] = normal(hidden)
    weights["to_out.weight"] = normal(dim, hidden) / math.sqrt(hidden)
    mask = (torch.rand(batch, n, n, generator=generator) < 0.75).float()
    data = Data(normal(batch, n, n, dim), mask, weights, {"dim": dim, "hidden_dim": hidden})
    return data.map(lambda tensor: tensor.to(device))


def in_float64(data):
    """The result that `data` should give."""
    x, mask, weights, _ = Data(*data).map(torch.Tensor.double)
    return formula(x, x.new_ones(()) if mask is None else mask, weights)


def assert_accurate(data, y=None):
    """`y`, by default custom_kernel's result, uses at most half of the leaderboard's tolerance."""
    y = custom_kernel(data) if y is None else y
    assert y.dtype == torch.float32 and y.is_contiguous()
    used = tolerance_used(y, in_float64(data))
    assert used <= 0.5, f"{used:.3g} of the tolerance at x {tuple(y.shape)}"


def need_memory(gigabytes):
    """Skip the test unless the GPU has this much free."""
    gc.collect()
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0] / 1e9
    if free < gigabytes:
        pytest.skip(f"needs {gigabytes:.0f} GB of GPU memory, and {free:.0f} GB is free")


def need_transformers():
    """Skip the test if it is missing, unless the hosts are required."""
    if os.environ.get("TRIMUL_REQUIRE_HOSTS") != "1":
        pytest.importorskip("transformers", reason="needs transformers")


@contextlib.contextmanager
def setting(backend, **values):
    """Change some of torch.backends for a while. pytest's monkeypatch cannot put those back."""
    saved = {name: getattr(backend, name) for name in values}
    try:
        for name, value in values.items():
            setattr(backend, name, value)
        yield
    finally:
        for name, value in saved.items():
            setattr(backend, name, value)


def strided(tensor):
    """The same values in every other element. Reading a gap gives a wrong result."""
    return torch.stack([tensor, torch.full_like(tensor, 77)], -1)[..., 0]


def transposed(tensor):
    """The same values with the axes stored in reverse order."""
    axes = tuple(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def unaligned(tensor):
    """The same values, contiguous, from one element past an aligned address."""
    return torch.cat([tensor.new_full((1,), 77), tensor.flatten()])[1:].view(tensor.shape)


LAYOUTS = (strided, transposed, unaligned)
