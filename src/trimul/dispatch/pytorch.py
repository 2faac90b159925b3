"""Plain PyTorch, for calls that the kernels cannot serve."""

import contextlib
from typing import Any

import torch

from trimul.naive import naive_update
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights
from trimul.runtime.launch import Tensors


def without_autocast(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    device = x.device.type
    casting = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if casting else contextlib.nullcontext()


def wide_dtype(x: torch.Tensor, variant: Variant) -> torch.dtype:
    """float32 at least, since float16 overflows in the contraction long before the result would."""
    if variant.ieee and x.is_cuda:  # Whether float32 products use TF32 depends on a global setting.
        return torch.float64
    return torch.promote_types(x.dtype, torch.float32)


def result_of(update: torch.Tensor, x: torch.Tensor, dropout: Mask, variant: Variant) -> torch.Tensor:
    if dropout is not None:
        update = update * dropout
    return (update + x if variant.residual else update).to(variant.output).contiguous()


def in_pytorch(
    variant: Variant, x: torch.Tensor, mask: Mask, weights: Tensors, dropout: Mask = None
) -> torch.Tensor:
    with without_autocast(x):
        update = naive_update(x.to(wide_dtype(x, variant)), mask, Weights._make(weights), variant)
        return result_of(update, x, dropout, variant)
