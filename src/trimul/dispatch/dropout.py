"""A dropout mask, which is any tensor that broadcasts to x, as the kernels take it."""

import torch

from trimul.forward.passes import is_dense, packed_densely
from trimul.problem.sizes import Dropout


def describe_dropout(dropout: torch.Tensor, x: torch.Tensor) -> Dropout:
    """An axis along which it was expanded shares it too, so that nothing is copied for that."""
    axes = zip(x.shape, dropout.expand(x.shape).stride(), strict=True)
    *by_batch, by_row, by_column, by_channel = (size > 1 and stride != 0 for size, stride in axes)
    return Dropout(dropout.dtype, any(by_batch), by_row, by_column, by_channel)


def unexpanded(dropout: torch.Tensor, x: torch.Tensor, layout: Dropout) -> torch.Tensor:
    varies = *[layout.by_batch] * (x.dim() - 3), layout.by_row, layout.by_column, layout.by_channel
    return dropout.expand(x.shape)[tuple(slice(None if whole else 1) for whole in varies)]


def dense_dropout(dropout: torch.Tensor, x: torch.Tensor, layout: Dropout) -> torch.Tensor:
    return packed_densely(unexpanded(dropout, x, layout))


def is_ready(dropout: torch.Tensor, x: torch.Tensor, layout: Dropout) -> bool:
    """Whether it is its own dense form, provided that it is aligned."""
    return dropout.is_contiguous() and unexpanded(dropout, x, layout).numel() == dropout.numel()


def copied_dropout_bytes(dropout: torch.Tensor, x: torch.Tensor) -> int:
    view = unexpanded(dropout, x, describe_dropout(dropout, x))
    return 0 if is_dense(view) else view.nbytes
