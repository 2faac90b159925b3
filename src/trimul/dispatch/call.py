"""The model variant as one call on `Weights`: directly when eager, and as custom ops under tracing."""

import sys
from typing import Literal

import torch

from trimul.dispatch.arguments import check_call, check_options, is_sharded
from trimul.dispatch.autograd import options_of
from trimul.dispatch.checks import check_floats
from trimul.dispatch.decision import traced_obstacle, wants_gradients
from trimul.dispatch.eager import run_eagerly
from trimul.dispatch.jit import record_update
from trimul.dispatch.notices import warn_of_pytorch
from trimul.dispatch.ops import add_update_op, bounded_add_update_op, bounded_update_op, saving_op, update_op
from trimul.dispatch.pytorch import in_pytorch
from trimul.problem.sizes import Variant
from trimul.problem.weights import Weights
from trimul.runtime.compat import constant_when_traced, is_transformed, may_be_watched

Accuracy = Literal["tf32", "ieee", "torch"]


@constant_when_traced  # torch.compile guards on this setting by itself.
def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32


def model_variant(
    x: torch.Tensor, incoming: bool, eps: float, precision: Accuracy, add: bool = False
) -> Variant:
    """The result has x's dtype, or under autocast, unless it is x, the one that a linear layer would give."""
    if not isinstance(x, torch.Tensor):
        check_floats("x", x)
    device = "cuda" if x.is_cuda else x.device.type
    casting = device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    output = torch.get_autocast_dtype(device) if casting and not add else x.dtype
    ieee = precision == "ieee"
    if precision == "torch":
        ieee = x.dtype == torch.float32 and not casting and not allows_tf32()
    return Variant(incoming, gate_last=True, eps=eps, ieee=ieee, output=output, residual=add, in_place=add)


def is_exporting_onnx() -> bool:
    """Without the slow import."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def plain_update(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant
) -> torch.Tensor:
    y = in_pytorch(variant, x, mask, weights)
    return x.copy_(y) if variant.in_place else y


def update(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant, bound: int | None = None
) -> torch.Tensor:
    # The dispatcher costs more than all our launches, so it is used only where something is watching.
    if not (
        torch.compiler.is_compiling()
        or type(x) is not torch.Tensor
        or may_be_watched()
        or torch.jit.is_tracing()
        or is_transformed((x, mask, *weights))
    ):
        return run_eagerly(x, mask, weights, variant, bound)
    if is_exporting_onnx():  # It has no form of our ops, and its runtimes choose their own precision.
        return plain_update(x, mask, weights, variant._replace(ieee=False))
    if torch.jit.is_tracing():
        return record_update(x, mask, weights, variant, bound)
    # The limits on size would constrain a graph's dynamic shapes, and the ops check them when they run.
    check_call(x, mask, weights, limits=is_sharded(x) or not torch.compiler.is_compiling())
    if is_sharded(x):
        from trimul.dispatch.dtensor import sharded_update

        return sharded_update(x, mask, weights, variant, bound)
    check_options(x, mask, weights, variant.in_place, bound)
    if bound is None and (obstacle := traced_obstacle(x, mask, weights, variant)):
        if x.numel():
            warn_of_pytorch(obstacle)
        return plain_update(x, mask, weights, variant)
    if wants_gradients((x, *weights)):
        return saving_op(x, mask, *weights, *options_of(variant))[0]
    call = x, mask, list(weights), *options_of(variant), bound
    if not variant.in_place:
        return (update_op if bound is None else bounded_update_op)(*call)
    (add_update_op if bound is None else bounded_add_update_op)(*call)
    return x
