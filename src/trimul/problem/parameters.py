"""Every parameter, or its gradient, in one vector: the form in which the backward kernels take them."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from trimul.problem.weights import Weights

GROUPS = {
    "operands": (
        *("left_gate_bias", "right_gate_bias", "left_bias", "right_bias"),
        *("left_gate", "right_gate", "left", "right"),
    ),
    "result": ("out_gate", "out", "out_gate_bias", "out_bias"),
    "norm": ("norm_weight", "norm_bias"),
    "out_norm": ("out_norm_weight", "out_norm_bias"),
}
"""The five matrices that x goes through lie together. kernels/backward/fold.py relies on this order."""
ORDER = tuple(field for group in GROUPS.values() for field in group)


View = tuple[Sequence[int], Sequence[int], int]
"""A shape, strides and an offset."""


def field_starts(dim: int, hidden: int) -> dict[str, int]:
    """Where each field starts, and "end". A tensor of left's that holds right's rows spans both."""
    sizes = (*[hidden] * 4, *[hidden * dim] * 4, dim * dim, dim * hidden, *[dim] * 4, hidden, hidden)
    return dict(zip((*ORDER, "end"), accumulate(sizes, initial=0), strict=True))


def gradient_dtype(weights: Weights) -> torch.dtype:
    """Theirs if they agree, since autograd would convert each with a launch of its own."""
    dtypes = {weight.dtype for weight in weights if weight is not None}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def views_of(weights: Weights, wanted: Sequence[bool]) -> list[View | None]:
    """For each of `weights` that is wanted, where it lies in the vector."""
    starts = field_starts(weights.out.shape[0], weights.out.shape[1])
    return [
        (weight.shape, (*weight.shape[1:], 1), starts[field]) if weight is not None and want else None
        for field, weight, want in zip(Weights._fields, weights, wanted, strict=True)
    ]


def split(vector: torch.Tensor, views: Sequence[View | None]) -> list[torch.Tensor | None]:
    return [None if view is None else vector.as_strided(*view) for view in views]
