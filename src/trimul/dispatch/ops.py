"""The custom ops that tracers see. Exported programs name them and their arguments: change neither."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from trimul.dispatch.arguments import check_call
from trimul.dispatch.autograd import (
    SAVED,
    Backward,
    Training,
    gradients,
    options_of,
    plan_gradients,
    through_op,
)
from trimul.dispatch.cache import Plan, find_plan
from trimul.dispatch.decision import Decision, decide, decide_forward, describe_problem, with_backward
from trimul.dispatch.eager import run_eagerly
from trimul.dispatch.notices import announce
from trimul.dispatch.plans import plan_forward
from trimul.problem.parameters import field_starts, gradient_dtype, views_of
from trimul.problem.sizes import Variant
from trimul.problem.tables import tables_buffer
from trimul.problem.weights import Weights
from trimul.runtime.launch import Tensors

OPTIONS = "bool incoming, float eps, bool ieee, ScalarType output"
ARGUMENTS = f"Tensor? mask, Tensor?[] weights, {OPTIONS}, int? bound=None"
# An `int` would fix a bound that depends on a dynamic size, so only stored programs still pass that one.
BOUNDED = f"Tensor? mask, Tensor?[] weights, {OPTIONS}, SymInt bound"
# One by one, since autograd does not look inside a list that holds a None.
WEIGHTS = ", ".join(f"Tensor? {field}" for field in Weights._fields)


def variant_of(incoming: bool, eps: float, ieee: bool, output: torch.dtype, add: bool = False) -> Variant:
    return Variant(incoming, gate_last=True, eps=eps, ieee=ieee, output=output, residual=add, in_place=add)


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
) -> torch.Tensor:
    return run_eagerly(x, mask, Weights._make(weights), variant_of(incoming, eps, ieee, output, add), bound)


@torch.library.custom_op("trimul::update", mutates_args=(), schema=f"(Tensor x, {ARGUMENTS}) -> Tensor")
def update_op(*arguments: Any) -> torch.Tensor:
    return run_op(False, *arguments)


@torch.library.custom_op(
    "trimul::add_update", mutates_args=("x",), schema=f"(Tensor(a!) x, {ARGUMENTS}) -> ()"
)
def add_update_op(*arguments: Any) -> None:
    run_op(True, *arguments)


@torch.library.custom_op("trimul::bounded_update", mutates_args=(), schema=f"(Tensor x, {BOUNDED}) -> Tensor")
def bounded_update_op(*arguments: Any) -> torch.Tensor:
    return run_op(False, *arguments)


@torch.library.custom_op(
    "trimul::bounded_add_update", mutates_args=("x",), schema=f"(Tensor(a!) x, {BOUNDED}) -> ()"
)
def bounded_add_update_op(*arguments: Any) -> None:
    run_op(True, *arguments)


@update_op.register_fake
@bounded_update_op.register_fake
def describe_update(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    _mask, _weights, _incoming, _eps, _ieee, output, *_ = arguments
    return x.new_empty(x.shape, dtype=output)


def saving_arguments(arguments: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor | None, Weights, Variant]:
    x, mask, *weights, incoming, eps, ieee, output = arguments
    return x, mask, Weights._make(weights), variant_of(incoming, eps, ieee, output)


def with_kernels(decision: Decision) -> Decision:
    if decision.kernels is None:
        raise RuntimeError(
            f"this graph was traced for trimul's kernels, but {decision.reason}; trace it again"
        )
    return decision


def plan_saving(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant) -> Plan:
    check_call(x, mask, weights)
    decision = with_kernels(announce(decide(x, mask, weights, variant)))
    return plan_forward(decision, x, mask, weights, *SAVED)


def run_saving(*arguments: Any) -> tuple[torch.Tensor, ...]:
    """The result, and then SAVED."""
    x, mask, weights, variant = call = saving_arguments(arguments)
    return tuple(find_plan(("saving", variant), (x, mask, *weights), plan_saving, *call)(x, mask, weights))


def describe_saving(*arguments: Any) -> tuple[torch.Tensor, ...]:
    x, _, weights, variant = saving_arguments(arguments)
    problem = describe_problem(x, weights, variant)
    # Not from its layout, whose strides would constrain a dynamic N.
    product = x.new_empty(math.prod(problem.plane_shape) * problem.hidden, dtype=problem.plane_dtype)
    tables = x.new_empty(tables_buffer(problem).shape, dtype=torch.uint8)
    return x.new_empty(x.shape, dtype=variant.output), product, tables


def plan_traced_gradients(
    x: torch.Tensor, weights: Weights, variant: Variant, wanted: Sequence[bool]
) -> Backward:
    check_call(x, None, weights)
    decision = with_kernels(decide_forward(x, None, weights, variant))
    return plan_gradients(with_backward(decision, of_x=wanted[0]), x, weights, wanted)


@torch.library.custom_op(
    "trimul::update_backward",
    mutates_args=(),
    schema="(Tensor upstream, Tensor x, Tensor product, Tensor tables, Tensor?[] weights, bool[] wanted, "
    f"{OPTIONS}) -> (Tensor, Tensor)",
)
def backward_op(*arguments: Any) -> tuple[torch.Tensor, ...]:
    dy, x, product, tables, given, wanted, *options = arguments
    weights, variant = Weights._make(given), variant_of(*options)
    key = ("gradients", variant, dy.dtype, *wanted)
    backward = find_plan(key, (x, *weights), plan_traced_gradients, x, weights, variant, wanted)
    with torch.cuda.device(x.get_device()):
        return tuple(backward(dy, x, product, tables, weights))


@backward_op.register_fake
def describe_backward(*arguments: Any) -> tuple[torch.Tensor, ...]:
    _dy, x, _product, _tables, given, wanted, *_ = arguments
    weights = Weights._make(given)
    size = field_starts(weights.out.shape[0], weights.out.shape[1])["end"]
    return x.new_empty(x.shape if wanted[0] else 0), x.new_empty(size, dtype=gradient_dtype(weights))


def save_for_op(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    x, mask, weights, ctx.variant = saving_arguments(inputs)
    _, *saved = output
    ctx.save_for_backward(*saved, x, mask, *weights)
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)  # or the product would get a gradient of zeros


def gradients_of_op(ctx: Any, dy: torch.Tensor | None, *_: None) -> tuple[torch.Tensor | None, ...]:
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    options = options_of(ctx.variant)
    x_wanted, mask_wanted, *weights_wanted = ctx.needs_input_grad[: -len(options)]
    if mask_wanted:
        raise ValueError("mask needs a gradient, which the backward kernels do not give; expected none")
    _product, _tables, _x, _mask, *weights = saved = ctx.saved_tensors
    wanted, views = [x_wanted, *weights_wanted], views_of(Weights._make(weights), weights_wanted)
    training = Training(ctx.variant, wanted, views, through_op(ctx.variant, wanted))
    return *gradients(training, saved, dy), *[None] * len(options)


def define_saving_op(name: str) -> Any:
    schema = f"(Tensor x, Tensor? mask, {WEIGHTS}, {OPTIONS}) -> (Tensor, Tensor, Tensor)"
    op = torch.library.custom_op(f"trimul::{name}", run_saving, mutates_args=(), schema=schema)
    op.register_fake(describe_saving)
    op.register_autograd(gradients_of_op, setup_context=save_for_op)
    return op


# torch.compile's cache on disk knows an op by its name alone, and checks the sizes that it once gave. So the
# name changes whenever a saved size or dtype does. The earlier ones stay, for exported programs.
*EARLIER_SAVING_OPS, saving_op = map(define_saving_op, ("update_saving", "update_saving_2"))
