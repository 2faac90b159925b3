"""Every parameter, or its gradient, in one vector: the form in which the backward kernels take them."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from trimul.launch import Tensors
from trimul.problem import Weights

GROUPS = {
    "operands": (
        *("left_gate_bias", "right_gate_bias", "left_bias", "right_bias"),
        *("left_gate", "right_gate", "left", "right"),
    ),
    "result": ("out_gate", "out", "out_gate_bias", "out_bias"),
    "norm": ("norm_weight", "norm_bias"),
    "out_norm": ("out_norm_weight", "out_norm_bias"),
}
"""One kernel gives the gradients of each group. The five matrices that x goes through lie together."""
ORDER = tuple(field for group in GROUPS.values() for field in group)


def field_sizes(dim: int, hidden: int, shared: bool) -> list[int]:
    """In ORDER. If `shared`, left's tensors hold right's rows too."""
    sides = [2 * hidden, 0] if shared else [hidden, hidden]
    return [
        *sides * 2,
        *[rows * dim for rows in sides] * 2,
        dim * dim,
        dim * hidden,
        *[dim] * 4,
        hidden,
        hidden,
    ]


def field_starts(dim: int, hidden: int) -> dict[str, int]:
    """Where each field starts, and "end". Those of right are as if it were not shared."""
    return dict(zip((*ORDER, "end"), accumulate(field_sizes(dim, hidden, False), initial=0), strict=True))


def sizes_of(weights: Weights) -> list[int]:
    return field_sizes(*weights.out.shape, weights.right is None)


def join(weights: Weights, dtype: torch.dtype) -> torch.Tensor:
    """With zeros for the biases that are missing."""
    zeros = weights.out.new_zeros(2 * max(weights.out.shape))
    parts = [(getattr(weights, field), size) for field, size in zip(ORDER, sizes_of(weights), strict=True)]
    return torch.cat([zeros[:size] if part is None else part.reshape(-1) for part, size in parts if size]).to(
        dtype
    )


def split(vector: torch.Tensor, weights: Weights, wanted: Sequence[bool]) -> Tensors:
    """Views of the wanted fields, in the order and the shapes of `weights`."""
    parts = dict(zip(ORDER, vector.split_with_sizes(sizes_of(weights)), strict=True))
    fields = zip(Weights._fields, weights, wanted, strict=True)
    return [
        parts[field].view(weight.shape) if weight is not None and want else None
        for field, weight, want in fields
    ]
