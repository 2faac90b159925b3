"""The model variant as one call on `Weights`: directly when eager, and as custom ops under tracing."""

import sys
from typing import Literal

import torch

from trimul.dispatch import ops
from trimul.dispatch.arguments import check_call, check_options, is_sharded
from trimul.dispatch.autograd import options_of, sum_options_of
from trimul.dispatch.checks import check_floats, check_real
from trimul.dispatch.decision import traced_obstacle, wants_gradients
from trimul.dispatch.eager import run_eagerly
from trimul.dispatch.jit import record_update
from trimul.dispatch.notices import warn_of_pytorch
from trimul.dispatch.pytorch import in_pytorch
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights
from trimul.runtime.compat import constant_when_traced, is_transformed, may_be_watched

Accuracy = Literal["tf32", "ieee", "torch"]


@constant_when_traced  # torch.compile guards on this setting by itself.
def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32


def model_variant(x: torch.Tensor, incoming: bool, eps: float, precision: Accuracy) -> Variant:
    """The update alone. It has x's dtype, or under autocast the one that a linear layer would give."""
    if not isinstance(x, torch.Tensor):
        check_floats("x", x)
    device = "cuda" if x.is_cuda else x.device.type
    casting = device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    output = torch.get_autocast_dtype(device) if casting else x.dtype
    ieee = precision == "ieee"
    if precision == "torch":
        ieee = x.dtype == torch.float32 and not casting and not allows_tf32()
    return Variant(incoming, gate_last=True, eps=eps, ieee=ieee, output=output)


def promoted(floats: torch.dtype, other: torch.dtype) -> torch.dtype:
    """torch.promote_types is an op, which tracers and dispatch modes would record."""
    if other == floats or not other.is_floating_point:
        return floats
    return torch.float64 if torch.float64 in (floats, other) else torch.float32


def with_sum(
    alone: Variant, x: torch.Tensor, dropout: Mask = None, residual: bool = False, in_place: bool = False
) -> Variant:
    """From the update alone to `x + dropout * update`, or a part of that, in the dtype that PyTorch gives."""
    if dropout is None and not residual:
        return alone._replace(residual=True, in_place=True, output=x.dtype) if in_place else alone
    output = alone.output
    if dropout is not None and check_real("dropout_mask", dropout).dim():  # A scalar widens nothing.
        output = promoted(output, dropout.dtype)
    if in_place:
        output = x.dtype
    elif residual:
        output = promoted(output, x.dtype)
    update = None if output == alone.output else alone.output
    return alone._replace(residual=residual or in_place, in_place=in_place, output=output, update=update)


def is_exporting_onnx() -> bool:
    """Without the slow import."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def plain_update(
    x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant, dropout: Mask
) -> torch.Tensor:
    y = in_pytorch(variant, x, mask, weights, dropout)
    return x.copy_(y) if variant.in_place else y


def update(
    x: torch.Tensor,
    mask: Mask,
    weights: Weights,
    variant: Variant,
    bound: int | None = None,
    dropout: Mask = None,
) -> torch.Tensor:
    # The dispatcher costs more than all our launches, so it is used only where something is watching.
    if not (
        torch.compiler.is_compiling()
        or type(x) is not torch.Tensor
        or may_be_watched()
        or torch.jit.is_tracing()
        or is_transformed((x, mask, dropout, *weights))
    ):
        return run_eagerly(x, mask, weights, variant, bound, dropout)
    if is_exporting_onnx():  # It has no form of our ops, and its runtimes choose their own precision.
        return plain_update(x, mask, weights, variant._replace(ieee=False), dropout)
    if torch.jit.is_tracing():
        return record_update(x, mask, weights, variant, bound, dropout)
    # The limits on size would constrain a graph's dynamic shapes, and the ops check them when they run.
    check_call(x, mask, weights, dropout, limits=is_sharded(x) or not torch.compiler.is_compiling())
    if is_sharded(x):
        from trimul.dispatch.dtensor import sharded_update

        return sharded_update(x, mask, weights, variant, bound, dropout)
    check_options(x, mask, weights, dropout, variant.in_place, bound)
    if bound is None and (obstacle := traced_obstacle(x, mask, weights, variant, dropout)):
        if x.numel():
            warn_of_pytorch(obstacle)
        return plain_update(x, mask, weights, variant, dropout)
    sum_options = sum_options_of(variant, dropout)
    if wants_gradients((x, *weights)):
        saving_op = ops.sum_saving_op if sum_options else ops.saving_op
        return saving_op(x, mask, *weights, *options_of(variant), *sum_options)[0]
    if sum_options:
        op = ops.sum_add_update_op if variant.in_place else ops.sum_update_op
    elif bound is not None:
        op = ops.bounded_add_update_op if variant.in_place else ops.bounded_update_op
    else:
        op = ops.add_update_op if variant.in_place else ops.update_op
    y = op(x, mask, list(weights), *options_of(variant), bound, *sum_options)
    return x if variant.in_place else y
