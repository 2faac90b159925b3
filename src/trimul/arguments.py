"""What the model variant refuses, in the public function's names."""

from collections.abc import Mapping
from typing import Any

import torch

from trimul.problem import Weights
from trimul.validate import check_floats, check_mask, check_sizes, check_weight

NAMES = {
    "norm_weight": "norm_in_weight",
    "norm_bias": "norm_in_bias",
    "left": "p_in_weight",
    "left_gate": "g_in_weight",
    "out_gate": "g_out_weight",
    "out_norm_weight": "norm_out_weight",
    "out_norm_bias": "norm_out_bias",
    "out": "p_out_weight",
    "left_bias": "p_in_bias",
    "left_gate_bias": "g_in_bias",
    "out_gate_bias": "g_out_bias",
    "out_bias": "p_out_bias",
}
"""What the public function calls each field of `Weights`."""
WEIGHT_NAMES = tuple(NAMES.get(field, field) for field in Weights._fields)
REQUIRED = tuple(NAMES)[:8]


def weights_by_name(arguments: Mapping[str, Any]) -> Weights:
    """From keyword arguments of the public function."""
    return Weights._make(map(arguments.get, WEIGHT_NAMES))


def check_call(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, limits: bool = True) -> None:
    if check_floats("x", x).dim() < 3:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected [..., N, N, dim]")
    if missing := [NAMES[field] for field in REQUIRED if getattr(weights, field) is None]:
        raise TypeError(
            f"{', '.join(missing)} is None; expected a tensor. Only the linear biases are optional"
        )
    if check_floats("norm_out_weight", weights.out_norm_weight).dim() != 1:
        raise ValueError(
            f"norm_out_weight has shape {tuple(weights.out_norm_weight.shape)}; expected [hidden]"
        )
    dim, hidden = x.shape[-1], weights.out_norm_weight.shape[0]
    if limits or x.shape[-3] != x.shape[-2]:
        check_sizes(x, hidden, "norm_out_weight")
    check_mask(mask, x)
    rows = 2 * hidden if weights.right is None else hidden
    shapes = (
        *[(dim,)] * 2,
        *[(rows, dim)] * 4,
        *((dim, dim), (hidden,), (hidden,), (dim, hidden)),
        *[(rows,)] * 4,
        *[(dim,)] * 2,
    )
    for name, weight, shape in zip(WEIGHT_NAMES, weights, shapes, strict=True):
        if weight is not None:
            check_weight(name, weight, shape, x.device)
    if not is_sharded(x):
        for name, tensor in zip(("mask", *WEIGHT_NAMES), (mask, *weights), strict=True):
            if is_sharded(tensor):
                raise TypeError(f"{name} is a DTensor, and x is not; expected a plain tensor")


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, without the slow import."""
    return hasattr(tensor, "device_mesh")
