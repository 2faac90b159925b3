"""The plans of calls that add to x or bound their workspace."""

import functools

import torch

from trimul.dispatch.arguments import check_writable
from trimul.dispatch.cache import Plan
from trimul.dispatch.decision import Decision
from trimul.dispatch.plans import batch_strides, mask_strides, prepared
from trimul.dispatch.pytorch import ALLOCATOR_SLACK, in_pytorch_blocks, pytorch_lines
from trimul.forward.chunked import Chunked, divide
from trimul.forward.passes import is_dense
from trimul.problem.weights import Weights
from trimul.runtime.launch import Tensors

BUFFERS = 5
"""The four of a bounded workspace, and the result."""


def copied_bytes(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights) -> int:
    """What the kernels need made dense, and the allocator's slack on that and on the other buffers."""
    copies = [weight.nbytes for weight in weights if weight is not None and not weight.is_contiguous()]
    if mask is not None and batch_strides(mask, x) is None:
        copies.append(x.shape[:-1].numel() * mask.element_size())
    if not is_dense(x):
        copies.append(x.nbytes)
    return sum(copies) + ALLOCATOR_SLACK * (len(copies) + BUFFERS) * x.is_cuda


def plan_bounded(
    decision: Decision, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, bound: int
) -> Plan:
    """For an x that is not empty. `is_dense(x)` is part of the signature."""
    problem, variant = decision.problem, decision.problem.variant
    if decision.kernels is None:
        return functools.partial(in_pytorch_blocks, variant, pytorch_lines(x, weights, variant, bound))
    division = divide(problem, bound, copied_bytes(x, mask, weights))
    return prepared(
        Chunked(problem, decision.kernels, division, weights, mask_strides(x, mask)), x, mask, weights
    )


def into_x(plan: Plan, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors) -> torch.Tensor:
    """A plan that adds gives back x itself if it could, and otherwise the sum."""
    check_writable(x)
    total = plan(x, mask, weights)
    if total is not x:
        return x.copy_(total)
    if not x.is_inference():
        torch.autograd.graph.increment_version(x)  # An earlier graph may have saved it.
    return x
