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
    plan_gradients,
    through_op,
)
from trimul.dispatch.cache import Plan, find_plan
from trimul.dispatch.decision import Decision, decide, decide_forward, describe_problem, with_backward
from trimul.dispatch.dropout import describe_dropout
from trimul.dispatch.eager import LATEST, run_eagerly
from trimul.dispatch.notices import announce
from trimul.dispatch.plans import plan_forward, with_dropout
from trimul.problem.parameters import field_starts, gradient_dtype, views_of
from trimul.problem.sizes import Variant
from trimul.problem.tables import tables_buffer
from trimul.problem.weights import INPUTS, Mask, Weights
from trimul.runtime.launch import Tensors

OPTIONS = "bool incoming, float eps, bool ieee, ScalarType output"
ARGUMENTS = f"Tensor? mask, Tensor?[] weights, {OPTIONS}, int? bound=None"
# An `int` would fix a bound that depends on a dynamic size, so only stored programs still pass that one.
BOUNDED = f"Tensor? mask, Tensor?[] weights, {OPTIONS}, SymInt bound"
# What each op has besides in its form for a dropout mask or a residual.
SUM = "Tensor? dropout_mask, bool residual, ScalarType? update"
SUMMED = f"Tensor? mask, Tensor?[] weights, {OPTIONS}, SymInt? bound, {SUM}"
# One by one, since autograd does not look inside a list that holds a None.
WEIGHTS = ", ".join(f"Tensor? {field}" for field in Weights._fields)


def read_options(
    incoming: bool,
    eps: float,
    ieee: bool,
    output: torch.dtype,
    dropout: Mask = None,
    residual: bool = False,
    update: torch.dtype | None = None,
    *,
    add: bool = False,
) -> tuple[Variant, Mask]:
    """From OPTIONS, and any SUM."""
    variant = Variant(
        incoming,
        gate_last=True,
        eps=eps,
        ieee=ieee,
        output=output,
        residual=residual or add,
        in_place=add,
        update=update,
    )
    return variant, dropout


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
    *sum_options: Any,
) -> torch.Tensor:
    variant, dropout = read_options(incoming, eps, ieee, output, *sum_options, add=add)
    return run_eagerly(x, mask, Weights._make(weights), variant, bound, dropout)


def describe_update(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    _mask, _weights, _incoming, _eps, _ieee, output, *_ = arguments
    return x.new_empty(x.shape, dtype=output)


def define_update_ops(prefix: str, arguments: str) -> tuple[Any, Any]:
    """One that gives a new tensor, and one that adds to x."""

    def run_new(*given: Any) -> torch.Tensor:
        return run_op(False, *given)

    def run_in_place(*given: Any) -> None:
        run_op(True, *given)

    schema = f"(Tensor x, {arguments}) -> Tensor"
    new = torch.library.custom_op(f"trimul::{prefix}update", run_new, mutates_args=(), schema=schema)
    new.register_fake(describe_update)
    schema = f"(Tensor(a!) x, {arguments}) -> ()"
    name = f"trimul::{prefix}add_update"
    return new, torch.library.custom_op(name, run_in_place, mutates_args=("x",), schema=schema)


update_op, add_update_op = define_update_ops("", ARGUMENTS)
bounded_update_op, bounded_add_update_op = define_update_ops("bounded_", BOUNDED)
sum_update_op, sum_add_update_op = define_update_ops("sum_", SUMMED)


def saving_arguments(arguments: Sequence[Any]) -> tuple[torch.Tensor, Mask, Weights, Variant, Mask]:
    x, mask, *weights = arguments[: len(INPUTS)]
    return x, mask, Weights._make(weights), *read_options(*arguments[len(INPUTS) :])


def with_kernels(decision: Decision) -> Decision:
    if decision.kernels is None:
        raise RuntimeError(
            f"this graph was traced for trimul's kernels, but {decision.reason}; trace it again"
        )
    return decision


def plan_saving(x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant, dropout: Mask) -> Plan:
    check_call(x, mask, weights, dropout)
    decision = with_kernels(announce(decide(x, mask, weights, variant, dropout)))
    return with_dropout(plan_forward(decision, x, mask, weights, *SAVED), decision, x, dropout)


def run_saving(*arguments: Any) -> tuple[torch.Tensor, ...]:
    """The result, and then SAVED."""
    x, mask, weights, variant, dropout = call = saving_arguments(arguments)
    plan = find_plan(("saving", variant, dropout is None), (x, mask, *weights, dropout), plan_saving, *call)
    LATEST.plan = plan
    return tuple(plan(x, mask, weights, dropout))


def describe_saving(*arguments: Any) -> tuple[torch.Tensor, ...]:
    x, _, weights, variant, _ = saving_arguments(arguments)
    problem = describe_problem(x, weights, variant)
    # Not from its layout, whose strides would constrain a dynamic N.
    product = x.new_empty(math.prod(problem.plane_shape) * problem.hidden, dtype=problem.plane_dtype)
    tables = x.new_empty(tables_buffer(problem).shape, dtype=torch.uint8)
    return x.new_empty(x.shape, dtype=variant.output), product, tables


def plan_traced_gradients(
    x: torch.Tensor, weights: Weights, variant: Variant, dropout: Mask, wanted: Sequence[bool]
) -> Backward:
    check_call(x, None, weights, dropout)
    if dropout is not None:
        variant = variant._replace(dropout=describe_dropout(dropout, x))
    decision = with_kernels(decide_forward(x, None, weights, variant))
    return plan_gradients(with_backward(decision, of_x=wanted[0]), x, weights, dropout, wanted)


def run_backward(*arguments: Any) -> tuple[torch.Tensor, ...]:
    dy, x, product, tables, given, wanted, *options = arguments
    weights = Weights._make(given)
    variant, dropout = read_options(*options)
    key = ("gradients", variant, dy.dtype, dropout is None, *wanted)
    call = x, weights, variant, dropout, wanted
    backward = find_plan(key, (x, *weights, dropout), plan_traced_gradients, *call)
    with torch.cuda.device(x.get_device()):
        return tuple(backward(dy, x, product, tables, weights, dropout))


def describe_backward(*arguments: Any) -> tuple[torch.Tensor, ...]:
    _dy, x, _product, _tables, given, wanted, *_ = arguments
    weights = Weights._make(given)
    size = field_starts(weights.out.shape[0], weights.out.shape[1])["end"]
    return x.new_empty(x.shape if wanted[0] else 0), x.new_empty(size, dtype=gradient_dtype(weights))


def define_backward_op(name: str, options: str) -> None:
    tensors = "Tensor upstream, Tensor x, Tensor product, Tensor tables, Tensor?[] weights"
    schema = f"({tensors}, bool[] wanted, {options}) -> (Tensor, Tensor)"
    op = torch.library.custom_op(f"trimul::{name}", run_backward, mutates_args=(), schema=schema)
    op.register_fake(describe_backward)


define_backward_op("update_backward", OPTIONS)
define_backward_op("sum_backward", f"{OPTIONS}, {SUM}")


def save_for_op(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    x, mask, weights, ctx.variant, dropout = saving_arguments(inputs)
    _, *saved = output
    ctx.save_for_backward(*saved, x, mask, *weights, dropout)
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)  # or the product would get a gradient of zeros


def gradients_of_op(ctx: Any, dy: torch.Tensor | None, *_: None) -> tuple[torch.Tensor | None, ...]:
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    x_wanted, mask_wanted, *weights_wanted = ctx.needs_input_grad[: len(INPUTS)]
    options = ctx.needs_input_grad[len(INPUTS) :]  # The only tensor among them is the dropout mask.
    if mask_wanted or any(options):
        name = "mask" if mask_wanted else "dropout_mask"
        raise ValueError(f"{name} needs a gradient, which the backward kernels do not give; expected none")
    _product, _tables, _x, _mask, *weights, _dropout = saved = ctx.saved_tensors
    wanted, views = [x_wanted, *weights_wanted], views_of(Weights._make(weights), weights_wanted)
    training = Training(ctx.variant, wanted, views, through_op(ctx.variant, wanted))
    return *gradients(training, saved, dy), *[None] * len(options)


def define_saving_op(name: str, options: str = OPTIONS) -> Any:
    schema = f"(Tensor x, Tensor? mask, {WEIGHTS}, {options}) -> (Tensor, Tensor, Tensor)"
    op = torch.library.custom_op(f"trimul::{name}", run_saving, mutates_args=(), schema=schema)
    op.register_fake(describe_saving)
    op.register_autograd(gradients_of_op, setup_context=save_for_op)
    return op


# torch.compile's cache on disk knows an op by its name alone, and checks the sizes that it once gave. So the
# name changes whenever a saved size or dtype does. The earlier ones stay, for exported programs.
*EARLIER_SAVING_OPS, saving_op = map(define_saving_op, ("update_saving", "update_saving_2"))
sum_saving_op = define_saving_op("sum_saving", f"{OPTIONS}, {SUM}")
