"""The model variant as one call on `Weights`: directly when eager, and as a custom op under tracing."""

import functools

import torch

from trimul.launch import Tensors
from trimul.problem import Variant, Weights
from trimul.route import MALFORMED, Route, choose_route, find_route, in_pytorch, wants_gradients
from trimul.support import warn_once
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
REQUIRED = tuple(NAMES)[:8]


def check_call(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights) -> None:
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
    for field, weight, shape in zip(Weights._fields, weights, shapes, strict=True):
        if weight is not None:
            check_weight(NAMES.get(field, field), weight, shape, x.device)


def reason_for_pytorch(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights) -> str:
    """Why a call needs plain PyTorch on any machine, if it does."""
    if x.dtype == torch.float64:
        return "x is float64, and the kernels compute in float32"
    if wants_gradients((x, mask, *weights)):
        return "the call needs gradients; without them, use torch.no_grad()"
    return ""


def model_route(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant) -> Route:
    check_call(x, mask, weights)
    if reason := reason_for_pytorch(x, mask, weights):
        warn_once("plain PyTorch", reason)
        return functools.partial(in_pytorch, variant)
    return choose_route(x, mask, weights, variant)


def run_eagerly(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant
) -> torch.Tensor:
    try:
        route = find_route(variant, (x, mask, *weights), model_route, x, mask, weights, variant)
    except MALFORMED:
        check_call(x, mask, weights)  # It says what is wrong, if an argument is to blame.
        raise
    return route(x, mask, weights)


@torch.library.custom_op(
    "trimul::update",
    mutates_args=(),
    schema="(Tensor x, Tensor? mask, Tensor?[] weights, bool incoming, float eps, bool ieee, "
    "ScalarType output) -> Tensor",
)
def update_op(
    x: torch.Tensor,
    mask: torch.Tensor | None,
    weights: Tensors,
    incoming: bool,
    eps: float,
    ieee: bool,
    output: torch.dtype,
) -> torch.Tensor:
    return run_eagerly(x, mask, Weights._make(weights), Variant(incoming, True, eps, ieee, output))


@update_op.register_fake
def describe_update(x: torch.Tensor, *arguments: object) -> torch.Tensor:
    *_, output = arguments
    assert isinstance(output, torch.dtype)
    return x.new_empty(x.shape, dtype=output)


def model_variant(x: torch.Tensor, incoming: bool, eps: float, ieee: bool) -> Variant:
    """The result has x's dtype, or under autocast the one that a linear layer would give."""
    if not isinstance(x, torch.Tensor):
        check_floats("x", x)
    device = "cuda" if x.is_cuda else x.device.type
    casting = device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return Variant(incoming, True, eps, ieee, torch.get_autocast_dtype(device) if casting else x.dtype)


def update(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant) -> torch.Tensor:
    # The dispatcher costs more than all our launches, so it is used only where something is watching.
    if not (
        torch.compiler.is_compiling()
        or type(x) is not torch.Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch.jit.is_tracing()
    ):
        return run_eagerly(x, mask, weights, variant)
    check_call(x, mask, weights)
    if reason_for_pytorch(x, mask, weights):
        return in_pytorch(variant, x, mask, weights)
    return update_op(x, mask, list(weights), variant.incoming, variant.eps, variant.ieee, variant.output)
