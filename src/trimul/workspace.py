"""Calls that add to x or bound their workspace: what they refuse, and their routes."""

import functools
import itertools

import torch

from trimul.forward import is_dense
from trimul.launch import Tensors
from trimul.naive import naive_finish, naive_project, weights_as
from trimul.problem import Variant, Weights
from trimul.route import (
    Route,
    batch_strides,
    choose_route,
    find_kernels,
    in_pytorch,
    is_transformed,
    mask_strides,
    prepared,
    wants_gradients,
    wide_dtype,
    without_autocast,
)

ALLOCATOR_SLACK = 2**20 + 512
"""PyTorch's CUDA allocator may hand out this much more than was asked for."""
BUFFERS = 5
"""The four of a bounded workspace, and the result."""
PYTORCH_BUFFERS = 16
"""More than plain PyTorch holds at once."""


def check_options(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, add: bool, bound: int | None
) -> None:
    if (add or bound is not None) and wants_gradients((x, mask, *weights)):
        raise ValueError(
            f"{'add_to_input overwrites x' if add else 'max_workspace_bytes drops intermediates'}, which "
            "autograd needs; expected torch.no_grad(), or no tensor that requires a gradient"
        )
    if bound is not None and is_transformed():
        raise ValueError(
            "max_workspace_bytes is given under torch.func or forward-mode differentiation; expected None"
        )
    if add and any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True)):
        raise ValueError("add_to_input writes to x, whose elements share memory; expected x.clone()")


def check_writable(x: torch.Tensor) -> None:
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("add_to_input writes to x, an inference tensor; expected torch.inference_mode()")


def too_small(bound: int, smallest: int) -> ValueError:
    return ValueError(f"max_workspace_bytes is {bound}; expected at least {smallest} for this call")


def copied_bytes(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights) -> int:
    """What the kernels need made dense, and the allocator's slack on that and on the other buffers."""
    copies = [weight.nbytes for weight in weights if weight is not None and not weight.is_contiguous()]
    if mask is not None and batch_strides(mask, x) is None:
        copies.append(x.shape[:-1].numel() * mask.element_size())
    if not is_dense(x):
        copies.append(x.nbytes)
    return sum(copies) + ALLOCATOR_SLACK * (len(copies) + BUFFERS) * x.is_cuda


def workspace_route(
    x: torch.Tensor,
    mask: torch.Tensor | None,
    weights: Weights,
    variant: Variant,
    bound: int | None,
    plain: bool,
) -> Route:
    """For checked tensors of this form, without gradients. `is_dense(x)` is part of the form.

    With `plain`, it is known to need plain PyTorch.
    """
    if bound is None or x.numel() == 0:
        route = functools.partial(in_pytorch, variant) if plain else choose_route(x, mask, weights, variant)
    elif plain or (kernels := find_kernels(x, weights, variant)) is None:
        route = functools.partial(in_pytorch_blocks, variant, pytorch_lines(x, weights, variant, bound))
    else:
        from trimul.bounded import Bounded  # Only now is Triton known to be there.

        (choice, support), copies = kernels, copied_bytes(x, mask, weights)
        bounded = Bounded(choice.problem, support, weights, mask_strides(x, mask), bound, copies)
        route = prepared(bounded, x, mask, weights)
    return functools.partial(into_x, route) if variant.add else route


def into_x(route: Route, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors) -> torch.Tensor:
    """A route that adds gives back x itself if it could, and otherwise the sum."""
    check_writable(x)
    total = route(x, mask, weights)
    if total is not x:
        return x.copy_(total)
    if not x.is_inference():
        torch.autograd.graph.increment_version(x)  # An earlier graph may have saved it.
    return x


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
