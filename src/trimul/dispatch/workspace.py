"""The plans of calls that write into x or bound their workspace."""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from trimul.dispatch.arguments import check_writable
from trimul.dispatch.cache import Plan
from trimul.dispatch.decision import Decision, is_virtual
from trimul.dispatch.dropout import copied_dropout_bytes
from trimul.dispatch.plans import batch_strides, mask_strides, prepared
from trimul.dispatch.pytorch import wide_dtype, without_autocast
from trimul.forward.chunked import Chunked, Division, divide, too_small, workspace_bytes
from trimul.forward.passes import is_dense
from trimul.naive import naive_finish, naive_project, weights_as
from trimul.problem.constants import TILE
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights
from trimul.runtime.launch import Tensors

ALLOCATOR_SLACK = 2**20 + 512
"""PyTorch's CUDA allocator may hand out this much more than was asked for."""
PYTORCH_BUFFERS = 16
"""More than plain PyTorch holds at once."""
BUFFERS = 5
"""The most that a bounded workspace has of a size that the allocator may round up so far."""


class Needs(NamedTuple):
    """A call's workspace, in bytes."""

    least: int  # the smallest bound that works
    whole: int  # for all of x at once


class PartlyWritten(torch.OutOfMemoryError):
    """Memory ran out after the update had been added to a part of x, so the call cannot be repeated."""


def copied_bytes(x: torch.Tensor, mask: Mask, weights: Weights, dropout: Mask) -> int:
    """What the kernels need made dense, and the allocator's slack on that and on the other buffers."""
    copies = [weight.nbytes for weight in weights if weight is not None and not weight.is_contiguous()]
    if mask is not None and batch_strides(mask, x) is None:
        copies.append(x.shape[:-1].numel() * mask.element_size())
    if not is_dense(x):
        copies.append(x.nbytes)
    if dropout is not None and (size := copied_dropout_bytes(dropout, x)):
        copies.append(size)
    return sum(copies) + ALLOCATOR_SLACK * (len(copies) + BUFFERS) * x.is_cuda


def pytorch_bytes(x: torch.Tensor, weights: Weights, variant: Variant) -> tuple[int, int]:
    """What plain PyTorch takes in blocks: a fixed part, and a part for each line of a block."""
    n, (dim, hidden), size = x.shape[-2], weights.out.shape, wide_dtype(x, variant).itemsize
    fixed = size * (n * n * hidden + sum(weight.numel() for weight in weights if weight is not None))
    fixed += PYTORCH_BUFFERS * ALLOCATOR_SLACK * x.is_cuda
    line = size * n * (8 * dim + 12 * hidden)  # more than all the temporaries of a block
    return fixed, line


def pytorch_lines(x: torch.Tensor, weights: Weights, variant: Variant, bound: int) -> int:
    """The most lines that plain PyTorch can take at a time."""
    fixed, line = pytorch_bytes(x, weights, variant)
    if bound < fixed + line:
        raise too_small(bound, fixed + line)
    return (bound - fixed) // line


def in_pytorch_blocks(
    variant: Variant, lines: int, x: torch.Tensor, mask: Mask, weights: Tensors, dropout: Mask = None
) -> torch.Tensor:
    """No block's temporaries outlive it, so memory peaks in the first, before anything is written to x."""
    y = x if variant.in_place else x.new_empty(x.shape, dtype=variant.output)
    masks = (x.new_ones(()) if mask is None else mask).expand(x.shape[:-1])
    factors = (x.new_ones(()) if dropout is None else dropout).expand(x.shape)
    views = [x, masks.unsqueeze(-1), factors, y]
    if variant.incoming:
        views = [view.transpose(-2, -3) for view in views]
    dtype, n = wide_dtype(x, variant), x.shape[-2]
    w = weights_as(Weights._make(weights), dtype)
    whole = x.new_empty(w.out.shape[1], n, n, dtype=dtype)

    def whole_operand(source: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        _, left, right = naive_project(source.to(dtype), mask, w, variant)
        return (left if variant.incoming else right).permute(2, 0, 1)

    def result(source: torch.Tensor, mask: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        normed, left, right = naive_project(source.to(dtype), mask, w, variant)
        z = torch.bmm((right if variant.incoming else left).permute(2, 0, 1), whole.mT)
        update = naive_finish(z.permute(1, 2, 0), normed, w, variant)
        if dropout is not None:
            update.mul_(factor)
        return update.add_(source) if variant.residual else update

    blocks = [slice(first, first + lines) for first in range(0, n, lines)]
    written = False
    try:
        with without_autocast(x):
            for element in itertools.product(*map(range, x.shape[:-3])):
                source, mask, factor, target = (view[element] for view in views)
                for rows in blocks:
                    whole[:, rows] = whole_operand(source[rows], mask[rows, :, 0])
                for rows in blocks:
                    target[rows] = result(source[rows], mask[rows, :, 0], factor[rows])
                    written = True
    except torch.OutOfMemoryError as error:  # Another thread or process may have taken the memory.
        if written and variant.in_place:
            raise PartlyWritten(f"{error}\nThe update has been added to a part of x.") from error
        raise
    return y


def workspace_needs(
    decision: Decision, x: torch.Tensor, mask: Mask, weights: Weights, dropout: Mask
) -> Needs:
    """For an x that is not empty."""
    problem = decision.problem
    if decision.kernels is None:
        fixed, line = pytorch_bytes(x, weights, problem.variant)
        return Needs(least=fixed + line, whole=fixed + line * problem.batch * problem.n)
    copies = copied_bytes(x, mask, weights, dropout)
    least = min(workspace_bytes(problem, Division(group=1, lines=lines)) for lines in (0, TILE))
    whole = workspace_bytes(problem, Division(group=problem.batch, lines=0))
    return Needs(least=copies + least, whole=copies + whole)


def plan_bounded(
    decision: Decision, x: torch.Tensor, mask: Mask, weights: Weights, dropout: Mask, bound: int
) -> Plan:
    """For an x that is not empty. Whether x and the dropout mask are aligned is part of the signature."""
    problem, variant = decision.problem, decision.problem.variant
    if decision.kernels is None:
        return functools.partial(in_pytorch_blocks, variant, pytorch_lines(x, weights, variant, bound))
    division = divide(problem, bound, copied_bytes(x, mask, weights, dropout))
    return prepared(
        Chunked(problem, decision.kernels, division, mask_strides(x, mask), x.device), x, mask, weights
    )


def span_in_memory(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def lying_within(x: torch.Tensor, *tensors: torch.Tensor | None) -> dict[int, torch.Tensor]:
    """Those of these that lie within x, by their positions."""
    if not x.numel() or is_virtual(x):
        return {}
    written = span_in_memory(x)
    found = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None and tensor.numel() and not is_virtual(tensor):
            read = span_in_memory(tensor)
            if read.start < written.stop and written.start < read.stop:
                found[index] = tensor
    return found


def apart_from_x(x: torch.Tensor, *tensors: torch.Tensor | None) -> tuple[list[Any], int]:
    """These, with copies for any that lie within x, and the bytes of those copies."""
    arguments = list(tensors)
    copied = 0
    for index, tensor in lying_within(x, *tensors).items():
        arguments[index] = tensor.detach().clone()
        copied += tensor.nbytes
    return arguments, copied


def into_x(plan: Plan, x: torch.Tensor, *others: Any) -> torch.Tensor:
    """A plan that works in place gives back x itself if it could, and otherwise the result for a copy."""
    check_writable(x)
    total = plan(x, *others)
    if total is not x:
        return x.copy_(total)
    if not x.is_inference():
        torch.autograd.graph.increment_version(x)  # An earlier graph may have saved it.
    return x
