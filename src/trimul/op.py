"""The model variant as one call on `Weights`: directly when eager, and as custom ops under tracing."""

import functools
from typing import Any

import torch

from trimul.arguments import check_call, is_sharded
from trimul.autograd import OPTIONS, traced_with_gradients, training_route
from trimul.backward_tiles import WIDEST
from trimul.forward import is_dense
from trimul.launch import Tensors
from trimul.problem import Variant, Weights
from trimul.route import (
    MALFORMED,
    TRANSFORMED,
    Route,
    choose_route,
    find_route,
    in_pytorch,
    is_transformed,
    unreadable,
    wants_gradients,
)
from trimul.support import find_support, warn_once
from trimul.validate import check_floats
from trimul.workspace import check_options, workspace_route

MEMORY_ADVICE = (
    "trimul needs less memory without gradients, with add_to_input=True, and with a max_workspace_bytes."
)


def reason_without_kernels(device: torch.device) -> str:
    support = find_support(device)
    return support.reason if support.family == "pytorch" else ""


# What torch.compiler.assume_constant_result does, without importing the compiler.
reason_without_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]


def reason_for_pytorch(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights) -> str:
    """Why a call needs plain PyTorch, if that is known before choosing its kernels."""
    if x.dtype == torch.float64:
        return "x is float64, and the kernels compute in float32"
    if is_transformed():
        return TRANSFORMED
    if not wants_gradients((x, mask, *weights)):
        return ""
    if wants_gradients((mask,)):
        return "the mask needs a gradient"
    if x.shape[-1] > WIDEST or weights.out.shape[1] > WIDEST:
        return f"the backward kernels take a dim and a hidden width of up to {WIDEST}"
    return "x is empty" if x.numel() == 0 else reason_without_kernels(x.device)


def model_route(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant, bound: int | None
) -> Route:
    check_call(x, mask, weights)
    check_options(x, mask, weights, variant.add, bound)
    reason = reason_for_pytorch(x, mask, weights) or unreadable((x, mask, *weights))
    if reason and x.numel():
        warn_once("plain PyTorch", reason)
    if variant.add or bound is not None:
        return workspace_route(x, mask, weights, variant, bound, plain=bool(reason))
    if reason:
        return functools.partial(in_pytorch, variant)
    if wants_gradients((x, *weights)):
        return training_route(x, mask, weights, variant)
    return choose_route(x, mask, weights, variant)


def run_eagerly(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant, bound: int | None
) -> torch.Tensor:
    try:
        options = variant if bound is None else (variant, bound, is_dense(x))
        route = find_route(options, (x, mask, *weights), model_route, x, mask, weights, variant, bound)
    except MALFORMED:
        check_call(x, mask, weights)  # It says what is wrong, if an argument is to blame.
        raise
    try:
        return route(x, mask, weights)
    except torch.OutOfMemoryError as error:
        if bound is None:
            error.args = (f"{error}\n{MEMORY_ADVICE}",)
        raise


def run_op(
    add: bool,
    x: torch.Tensor,
    mask: torch.Tensor | None,
    weights: Tensors,
    incoming: bool,
    eps: float,
    ieee: bool,
    output: torch.dtype,
    bound: int | None = None,
) -> torch.Tensor | None:
    y = run_eagerly(x, mask, Weights._make(weights), Variant(incoming, True, eps, ieee, output, add), bound)
    return None if add else y


ARGUMENTS = f"Tensor? mask, Tensor?[] weights, {OPTIONS}, int? bound=None"


@torch.library.custom_op("trimul::update", mutates_args=(), schema=f"(Tensor x, {ARGUMENTS}) -> Tensor")
def update_op(*arguments: Any) -> torch.Tensor | None:
    return run_op(False, *arguments)


@torch.library.custom_op(
    "trimul::add_update", mutates_args=("x",), schema=f"(Tensor(a!) x, {ARGUMENTS}) -> ()"
)
def add_update_op(*arguments: Any) -> None:
    run_op(True, *arguments)


@update_op.register_fake
def describe_update(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    _mask, _weights, _incoming, _eps, _ieee, output, *_ = arguments
    return x.new_empty(x.shape, dtype=output)


def model_variant(x: torch.Tensor, incoming: bool, eps: float, ieee: bool, add: bool = False) -> Variant:
    """The result has x's dtype, or under autocast, unless it is x, the one that a linear layer would give."""
    if not isinstance(x, torch.Tensor):
        check_floats("x", x)
    device = "cuda" if x.is_cuda else x.device.type
    casting = not add and device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return Variant(incoming, True, eps, ieee, torch.get_autocast_dtype(device) if casting else x.dtype, add)


def update(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant, bound: int | None = None
) -> torch.Tensor:
    # The dispatcher costs more than all our launches, so it is used only where something is watching.
    if not (
        torch.compiler.is_compiling()
        or type(x) is not torch.Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch.jit.is_tracing()
        or is_transformed()
    ):
        return run_eagerly(x, mask, weights, variant, bound)
    # The limits on size would constrain a graph's dynamic shapes, and the ops check them when they run.
    check_call(x, mask, weights, limits=is_sharded(x) or not torch.compiler.is_compiling())
    if is_sharded(x):
        from trimul.distributed import sharded_update

        return sharded_update(x, mask, weights, variant, bound)
    check_options(x, mask, weights, variant.add, bound)
    if reason_for_pytorch(x, mask, weights) and bound is None:
        y = in_pytorch(variant, x, mask, weights)
        return x.copy_(y) if variant.add else y
    if wants_gradients((x, *weights)):
        return traced_with_gradients(variant, x, mask, weights)
    arguments = (x, mask, list(weights), variant.incoming, variant.eps, variant.ieee, variant.output, bound)
    if not variant.add:
        return update_op(*arguments)
    add_update_op(*arguments)
    return x
