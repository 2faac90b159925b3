"""Plain PyTorch, for calls that the kernels cannot serve: all at once, or in a bounded workspace."""

import contextlib
import itertools
from typing import Any

import torch

from trimul.forward.chunked import too_small
from trimul.naive import naive_finish, naive_project, naive_update, weights_as
from trimul.problem.sizes import Variant
from trimul.problem.weights import Weights
from trimul.runtime.launch import Tensors

ALLOCATOR_SLACK = 2**20 + 512
"""PyTorch's CUDA allocator may hand out this much more than was asked for."""
PYTORCH_BUFFERS = 16
"""More than plain PyTorch holds at once."""


def without_autocast(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    device = x.device.type
    casting = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if casting else contextlib.nullcontext()


def wide_dtype(x: torch.Tensor, variant: Variant) -> torch.dtype:
    """float32 at least, since float16 overflows in the contraction long before the result would."""
    if variant.ieee and x.is_cuda:  # Whether float32 products use TF32 depends on a global setting.
        return torch.float64
    return torch.promote_types(x.dtype, torch.float32)


def in_pytorch(
    variant: Variant, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors
) -> torch.Tensor:
    with without_autocast(x):
        update = naive_update(x.to(wide_dtype(x, variant)), mask, Weights._make(weights), variant)
        return (update + x if variant.add else update).to(variant.output).contiguous()


def pytorch_lines(x: torch.Tensor, weights: Weights, variant: Variant, bound: int) -> int:
    """The most lines that plain PyTorch can take at a time."""
    n, (dim, hidden), size = x.shape[-2], weights.out.shape, wide_dtype(x, variant).itemsize
    fixed = size * (n * n * hidden + sum(weight.numel() for weight in weights if weight is not None))
    fixed += PYTORCH_BUFFERS * ALLOCATOR_SLACK * x.is_cuda
    line = size * n * (8 * dim + 12 * hidden)  # more than all the temporaries of a block
    if bound < fixed + line:
        raise too_small(bound, fixed + line)
    return (bound - fixed) // line


def in_pytorch_blocks(
    variant: Variant, lines: int, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors
) -> torch.Tensor:
    """No block's temporaries outlive it, so memory peaks in the first, before anything is written to x."""
    y = x if variant.add else x.new_empty(x.shape, dtype=variant.output)
    keep = (x.new_ones(()) if mask is None else mask).expand(x.shape[:-1])
    views = (x.transpose(-2, -3), keep.mT, y.transpose(-2, -3)) if variant.incoming else (x, keep, y)
    dtype, n = wide_dtype(x, variant), x.shape[-2]
    w = weights_as(Weights._make(weights), dtype)
    whole = x.new_empty(w.out.shape[1], n, n, dtype=dtype)

    def whole_operand(source: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
        _, left, right = naive_project(source.to(dtype), keep, w, variant)
        return (left if variant.incoming else right).permute(2, 0, 1)

    def result(source: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
        normed, left, right = naive_project(source.to(dtype), keep, w, variant)
        z = torch.bmm((right if variant.incoming else left).permute(2, 0, 1), whole.mT)
        update = naive_finish(z.permute(1, 2, 0), normed, w, variant)
        return update.add_(source) if variant.add else update

    blocks = [slice(first, first + lines) for first in range(0, n, lines)]
    with without_autocast(x):
        for element in itertools.product(*map(range, x.shape[:-3])):
            source, keep, target = (view[element] for view in views)
            for rows in blocks:
                whole[:, rows] = whole_operand(source[rows], keep[rows])
            for rows in blocks:
                target[rows] = result(source[rows], keep[rows])
    return y
