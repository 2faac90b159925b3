"""The public function, with cuEquivariance's argument names and weight layout."""

import enum
from typing import Any

import torch

from trimul.dispatch.call import Accuracy, model_variant, update, with_sum
from trimul.problem.weights import Weights

PRECISIONS: dict[str, Accuracy] = {
    "tf32": "tf32",
    "ieee": "ieee",
    "torch": "torch",
    # cuEquivariance's other names. None gets less than it asks for.
    "none": "tf32",
    "default": "tf32",
    "bfloat16": "tf32",
    "tf32x3": "ieee",
}
LEAST_EPS = 1e-37  # It must stay positive in float32.


def is_incoming(direction: str) -> bool:
    if not isinstance(direction, str):
        raise ValueError(f"direction is {type(direction).__name__}; expected 'outgoing' or 'incoming'")
    if direction not in ("outgoing", "incoming"):
        raise ValueError(f"direction is {direction!r}; expected 'outgoing' or 'incoming'")
    return direction == "incoming"


def parse_precision(precision: str | enum.Enum | None) -> Accuracy:
    if precision is None:
        return "tf32"
    name = precision.name if isinstance(precision, enum.Enum) else precision
    if not isinstance(name, str) or name.lower() not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}; expected None, 'tf32', 'ieee' or 'torch'")
    return PRECISIONS[name.lower()]


def checked_eps(eps: float) -> float:
    if not isinstance(eps, (int, float)):
        raise TypeError(f"eps is {type(eps).__name__}; expected a float")
    if not eps >= LEAST_EPS:  # Padding is normalised too, and is all zeros.
        raise ValueError(f"eps is {eps}; expected a positive number, of at least {LEAST_EPS}")
    return float(eps)


def check_keywords(residual: object, add: object, bound: object) -> None:
    if not isinstance(residual, bool):
        raise TypeError(f"residual is {type(residual).__name__}; expected True, which adds x, or False")
    if not isinstance(add, bool):
        raise TypeError(f"add_to_input is {add!r}; expected True or False")
    if bound is not None and (isinstance(bound, bool) or not isinstance(bound, (int, torch.SymInt))):
        if torch.jit.is_tracing() and isinstance(bound, torch.Tensor):  # Its sizes are tensors.
            return
        raise TypeError(f"max_workspace_bytes is {bound!r}; expected an int or None")


def triangle_multiplicative_update(
    x: torch.Tensor,
    direction: str = "outgoing",
    mask: torch.Tensor | None = None,
    norm_in_weight: torch.Tensor | None = None,
    norm_in_bias: torch.Tensor | None = None,
    p_in_weight: torch.Tensor | None = None,
    p_in_bias: torch.Tensor | None = None,
    g_in_weight: torch.Tensor | None = None,
    g_in_bias: torch.Tensor | None = None,
    norm_out_weight: torch.Tensor | None = None,
    norm_out_bias: torch.Tensor | None = None,
    p_out_weight: torch.Tensor | None = None,
    p_out_bias: torch.Tensor | None = None,
    g_out_weight: torch.Tensor | None = None,
    g_out_bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    precision: str | enum.Enum | None = None,
    *,
    residual: bool = False,
    dropout_mask: torch.Tensor | None = None,
    add_to_input: bool = False,
    max_workspace_bytes: int | None = None,
) -> torch.Tensor:
    """AlphaFold's triangle multiplicative update of x, [..., N, N, C].

        xn   = LayerNorm(x)
        a, b = halves of p_in(xn) * sigmoid(g_in(xn)) * mask
        z    = einsum("ikh,jkh->ijh", a, b), or "kih,kjh->ijh" if incoming
        y    = p_out(LayerNorm(z)) * sigmoid(g_out(xn))

    `p_in_weight` and `g_in_weight` are [2H, C], `p_out_weight` is [C, H] and `g_out_weight` is [C, C]. Every
    weight is required, and every bias is optional. The mask broadcasts to [..., N, N].

    A float32 x gets TF32-class accuracy unless `precision="ieee"`. With `precision="torch"`, a float32 call
    outside autocast follows torch's own TF32 setting. Of cuEquivariance's other precisions, `tf32x3` is taken
    as `ieee`, and the rest as the default. The update has x's dtype, or autocast's.

    With `residual=True` and a `dropout_mask` that broadcasts to x, the result is `x + dropout_mask * y`, in
    the dtype that PyTorch would give. Either works alone. Draw and scale that mask yourself.

    Without gradients, `add_to_input=True` adds the update to x in place and returns x, and
    `max_workspace_bytes` bounds the memory that the call takes beyond x and its result. In compiled code,
    write a bound from `x.numel() * x.element_size()`, since `x.nbytes` cannot be traced. x and the mask may
    also be DTensors that are sharded by rows on a one-dimensional mesh.

    Raises TypeError or ValueError for a bad argument, before any kernel is launched.
    """
    given: dict[str, Any] = {
        "norm_weight": norm_in_weight,
        "norm_bias": norm_in_bias,
        "left": p_in_weight,
        "left_bias": p_in_bias,
        "left_gate": g_in_weight,
        "left_gate_bias": g_in_bias,
        "out_norm_weight": norm_out_weight,
        "out_norm_bias": norm_out_bias,
        "out": p_out_weight,
        "out_bias": p_out_bias,
        "out_gate": g_out_weight,
        "out_gate_bias": g_out_bias,
    }
    weights = Weights(**given, right=None, right_gate=None)
    check_keywords(residual, add_to_input, max_workspace_bytes)
    alone = model_variant(x, is_incoming(direction), checked_eps(eps), parse_precision(precision))
    variant = with_sum(alone, x, dropout_mask, residual, add_to_input)
    return update(x, mask, weights, variant, max_workspace_bytes, dropout_mask)
