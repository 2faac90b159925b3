"""What the model variant refuses, in the public function's names."""

from collections.abc import Mapping
from typing import Any

import torch

from trimul.dispatch.checks import (
    check_broadcast,
    check_fit,
    check_floats,
    check_mask,
    check_sizes,
    check_weight,
)
from trimul.dispatch.decision import wants_gradients
from trimul.problem.weights import Mask, Weights
from trimul.runtime.compat import is_transformed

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
REQUIRED = tuple(field for field in NAMES if not field.endswith("bias"))


def weights_by_name(arguments: Mapping[str, Any]) -> Weights:
    """From keyword arguments of the public function."""
    return Weights._make(map(arguments.get, WEIGHT_NAMES))


def size_of(tensor: torch.Tensor, axis: int) -> int:
    return tensor.shape[axis] if tensor.dim() else 1


def majority(first: int, second: int, third: int) -> int:
    """So that an error blames the odd one out."""
    return second if second == third else first


def check_call(
    x: torch.Tensor, mask: Mask, weights: Weights, dropout: Mask = None, limits: bool = True
) -> None:
    if check_floats("x", x).dim() < 3:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected [..., N, N, dim]")
    if missing := [NAMES[field] for field in REQUIRED if getattr(weights, field) is None]:
        raise TypeError(f"{', '.join(missing)} is None; expected a tensor. Only the biases are optional")
    given = [check_floats(name, w) for name, w in zip(WEIGHT_NAMES, weights, strict=True) if w is not None]
    sides = 2 if weights.right is None else 1
    dim = majority(x.shape[-1], size_of(weights.norm_weight, -1), size_of(weights.out_gate, -1))
    hidden = majority(
        size_of(weights.out_norm_weight, -1), size_of(weights.out, -1), size_of(weights.left, 0) // sides
    )
    check_fit(x, dim, given)
    if limits or x.shape[-3] != x.shape[-2]:
        check_sizes(x, hidden, "norm_out_weight")
    check_mask(mask, x)
    if dropout is not None:
        check_broadcast("dropout_mask", dropout, x.shape, x.device)
    shapes: dict[str, tuple[int, ...]] = {"out_gate": (dim, dim), "out": (dim, hidden)}
    shapes |= dict.fromkeys(("left", "left_gate", "right", "right_gate"), (sides * hidden, dim))
    shapes |= {f"{field}_bias": shape[:1] for field, shape in shapes.items()}
    shapes |= dict.fromkeys(("norm_weight", "norm_bias"), (dim,))
    shapes |= dict.fromkeys(("out_norm_weight", "out_norm_bias"), (hidden,))
    for field, name, weight in zip(Weights._fields, WEIGHT_NAMES, weights, strict=True):
        if weight is not None:
            check_weight(name, weight, shapes[field], x.device)
    if not is_sharded(x):
        for name, tensor in zip(
            ("mask", "dropout_mask", *WEIGHT_NAMES), (mask, dropout, *weights), strict=True
        ):
            if is_sharded(tensor):
                raise TypeError(f"{name} is a DTensor, and x is not; expected a plain tensor")


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, without the slow import."""
    return hasattr(tensor, "device_mesh")


def check_options(
    x: torch.Tensor, mask: Mask, weights: Weights, dropout: Mask, in_place: bool, bound: int | None
) -> None:
    tensors = x, mask, dropout, *weights
    if bound is not None and is_transformed(tensors):
        raise ValueError(
            "max_workspace_bytes is given under torch.func or forward-mode differentiation; expected None"
        )
    if (in_place or bound is not None) and wants_gradients(tensors):
        cause = "add_to_input overwrites x" if in_place else "max_workspace_bytes drops intermediates"
        raise ValueError(
            f"{cause}, which autograd needs; expected torch.no_grad(), or no tensor that requires a gradient"
        )
    if in_place and any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True)):
        raise ValueError("add_to_input writes to x, whose elements share memory; expected x.clone()")


def check_writable(x: torch.Tensor) -> None:
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("add_to_input writes to x, an inference tensor; expected torch.inference_mode()")
