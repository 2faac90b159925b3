"""The model variant with gradients: directly when eager, and as two custom ops under tracing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from trimul.arguments import check_call
from trimul.backward import Wanted
from trimul.backward_tiles import choose_backward
from trimul.launch import Tensors
from trimul.parameters import View, field_starts, gradient_dtype, split, views_of
from trimul.problem import Variant, Weights
from trimul.route import (
    Route,
    describe_problem,
    find_kernels,
    find_route,
    in_pytorch,
    is_virtual,
    mask_strides,
    prepared,
)
from trimul.tables import lay_out_tables

OPTIONS = "bool incoming, float eps, bool ieee, ScalarType output"
Gradients = Callable[..., tuple[torch.Tensor, torch.Tensor]]
"""Called as a `Backward` is."""


class Plan(NamedTuple):
    variant: Variant
    wanted: Sequence[bool]
    views: Sequence[View | None]
    backward: Gradients
    forward: Callable[..., Any] | None = None


def plan_saving(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant
) -> Callable[..., Any]:
    from trimul.plan import plan_forward

    check_call(x, mask, weights)
    kernels = find_kernels(x, weights, variant)
    assert kernels is not None
    return prepared(plan_forward(*kernels, weights, mask_strides(x, mask)).run, x, mask, weights)


def plan_gradients(x: torch.Tensor, weights: Weights, variant: Variant, wanted: Sequence[bool]) -> Gradients:
    """`wanted` is for x and then for each weight."""
    from trimul.backward_plan import plan_backward

    kernels = find_kernels(x, weights, variant)
    assert kernels is not None
    problem, support = kernels[0].problem, kernels[1]
    fields = frozenset(field for field, want in zip(Weights._fields, wanted[1:], strict=True) if want)
    return plan_backward(
        problem, choose_backward(problem, support), support, weights, Wanted(wanted[0], fields)
    )


class Update(torch.autograd.Function):
    """Applied to (x, mask, *weights, plan). It does what `saving_op` does, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        x, mask, *weights, ctx.plan = inputs
        y, *saved = ctx.plan.forward(x, mask, weights)
        if mask is not None and mask.is_inference():  # Autograd refuses to save those.
            mask = mask.clone()
        ctx.save_for_backward(*saved, x, mask, *weights)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *gradients(ctx.plan, ctx.saved_tensors, upstream, is_virtual(upstream)), None


def gradients(
    plan: Plan, saved: Sequence[Any], upstream: torch.Tensor, plain: bool = False
) -> tuple[torch.Tensor | None, ...]:
    """Those of (x, mask, *weights), where `saved` is the product and the tables and then these."""
    product, tables, x, mask, *weights = saved
    if plain or torch.is_grad_enabled():
        x_slope, *slopes = differentiable_gradients(plan, upstream, mask, (x, *weights))
    else:
        x_slope, joined = plan.backward(x, weights, product, tables, upstream)
        slopes = split(joined, plan.views)
    return x_slope if plan.wanted[0] else None, None, *slopes


def differentiable_gradients(
    plan: Plan, upstream: torch.Tensor, mask: torch.Tensor | None, inputs: Sequence[Any]
) -> list[torch.Tensor | None]:
    """In plain PyTorch: for a second derivative, or an `upstream` that the kernels cannot read."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that a tensor that is passed twice gets a gradient for each use.
        x, *weights = inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        assert x is not None
        y = in_pytorch(plan.variant, x, mask, weights)
    leaves = [tensor for tensor, want in zip(inputs, plan.wanted, strict=True) if want]
    found = iter(torch.autograd.grad(y, leaves, upstream, create_graph=again))
    return [next(found) if want else None for want in plan.wanted]


def training_route(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant) -> Route:
    """For checked tensors of this form, some of which need gradients."""
    wanted = [tensor is not None and tensor.requires_grad for tensor in (x, *weights)]
    backward, forward = plan_gradients(x, weights, variant, wanted), plan_saving(x, mask, weights, variant)
    plan = Plan(variant, wanted, views_of(weights, wanted[1:]), backward, forward)
    return lambda x, mask, weights: Update.apply(x, mask, *weights, plan)


def variant_of(incoming: bool, eps: float, ieee: bool, output: torch.dtype) -> Variant:
    return Variant(incoming, True, eps, ieee, output)


def forward_saving(x: torch.Tensor, mask: torch.Tensor | None, *arguments: Any) -> tuple[torch.Tensor, ...]:
    """The result, the product and the tables. `arguments` are the weights and then the options."""
    named, variant = Weights._make(arguments[:-4]), variant_of(*arguments[-4:])
    route = find_route(("saving", variant), (x, mask, *named), plan_saving, x, mask, named, variant)
    return route(x, mask, named)


def backward_from_saved(
    upstream: torch.Tensor,
    x: torch.Tensor,
    product: torch.Tensor,
    tables: torch.Tensor,
    weights: Tensors,
    wanted: Sequence[bool],
    *options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    named, variant = Weights._make(weights), variant_of(*options)
    key = ("gradients", variant, upstream.dtype, *wanted)
    route = find_route(key, (x, *named), plan_gradients, x, named, variant, wanted)
    with torch.cuda.device(x.get_device()):
        return route(x, named, product, tables, upstream)


# One by one, since autograd does not look inside a list that holds a None.
WEIGHTS = ", ".join(f"Tensor? {field}" for field in Weights._fields)
saving_op = torch.library.custom_op(
    "trimul::update_saving",
    forward_saving,
    mutates_args=(),
    schema=f"(Tensor x, Tensor? mask, {WEIGHTS}, {OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
backward_op = torch.library.custom_op(
    "trimul::update_backward",
    backward_from_saved,
    mutates_args=(),
    schema="(Tensor upstream, Tensor x, Tensor product, Tensor tables, Tensor?[] weights, bool[] wanted, "
    f"{OPTIONS}) -> (Tensor, Tensor)",
)


@saving_op.register_fake
def describe_saving(x: torch.Tensor, mask: torch.Tensor | None, *arguments: Any) -> tuple[torch.Tensor, ...]:
    *weights, _, _, ieee, output = arguments
    problem = describe_problem(x, Weights._make(weights), Variant(gate_last=True, ieee=ieee))
    product = x.new_empty(problem.plane_elements * problem.hidden, dtype=problem.operand)
    tables = x.new_empty(lay_out_tables(problem, 0).end.offset, dtype=torch.uint8)
    return x.new_empty(x.shape, dtype=output), product, tables


@backward_op.register_fake
def describe_backward(upstream: torch.Tensor, x: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
    _, _, weights, wanted, *_ = arguments
    named = Weights._make(weights)
    size = field_starts(named.out.shape[0], named.out.shape[1])["end"]
    return x.new_empty(x.shape if wanted[0] else 0), x.new_empty(size, dtype=gradient_dtype(named))


def save_for_op(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    ctx.options = inputs[-4:]
    ctx.save_for_backward(*output[1:], *inputs[:-4])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or the product would get a gradient of zeros


def gradients_of_op(ctx: Any, upstream: torch.Tensor | None, *_: None) -> tuple[torch.Tensor | None, ...]:
    if upstream is None:
        return (None,) * len(ctx.needs_input_grad)
    x_wanted, mask_wanted, *weights_wanted = ctx.needs_input_grad[:-4]
    if mask_wanted:
        raise ValueError("mask needs a gradient, which the backward kernels do not give; expected none")
    saved, wanted = ctx.saved_tensors, [x_wanted, *weights_wanted]

    def backward(x: torch.Tensor, weights: Tensors, *more: torch.Tensor) -> Any:
        product, tables, upstream = more
        return backward_op(upstream, x, product, tables, weights, wanted, *ctx.options)

    plan = Plan(
        variant_of(*ctx.options), wanted, views_of(Weights._make(saved[4:]), weights_wanted), backward
    )
    return *gradients(plan, saved, upstream), None, None, None, None


saving_op.register_autograd(gradients_of_op, setup_context=save_for_op)


def traced_with_gradients(
    variant: Variant, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors
) -> torch.Tensor:
    return saving_op(x, mask, *weights, variant.incoming, variant.eps, variant.ieee, variant.output)[0]
