"""The model variant with gradients: directly when eager, and as two custom ops under tracing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from trimul.backward import Wanted
from trimul.backward_tiles import choose_backward
from trimul.launch import Tensors
from trimul.parameters import sizes_of, split
from trimul.problem import Variant, Weights
from trimul.route import describe_problem, find_kernels, find_route, in_pytorch, mask_strides, prepared
from trimul.tables import lay_out_tables

OPTIONS = "bool incoming, float eps, bool ieee, ScalarType output"


def plan_saving(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant
) -> Callable[..., Any]:
    from trimul.plan import plan_forward

    kernels = find_kernels(x, weights, variant)
    assert kernels is not None
    return prepared(plan_forward(*kernels, weights, mask_strides(x, mask)).run, x, mask, weights)


def plan_gradients(
    x: torch.Tensor, weights: Weights, variant: Variant, wanted: Sequence[bool]
) -> Callable[..., Any]:
    from trimul.backward_plan import plan_backward

    kernels = find_kernels(x, weights, variant)
    assert kernels is not None
    problem, support = kernels[0].problem, kernels[1]
    fields = frozenset(field for field, want in zip(Weights._fields, wanted[1:], strict=True) if want)
    return plan_backward(problem, choose_backward(problem, support), support, Wanted(wanted[0], fields))


def forward_saving(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors, *options: Any
) -> tuple[torch.Tensor, ...]:
    """The result, the product and the tables."""
    incoming, eps, ieee, output = options
    named, variant = Weights._make(weights), Variant(incoming, True, eps, ieee, output)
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
    """`wanted` is for x and then for each weight."""
    incoming, eps, ieee, output = options
    named, variant = Weights._make(weights), Variant(incoming, True, eps, ieee, output)
    key = ("gradients", variant, upstream.dtype, *wanted)
    route = find_route(key, (x, *named), plan_gradients, x, named, variant, wanted)
    with torch.cuda.device(x.get_device()):
        return route(x, (product, tables), named, upstream)


saving_op = torch.library.custom_op(
    "trimul::update_saving",
    forward_saving,
    mutates_args=(),
    schema=f"(Tensor x, Tensor? mask, Tensor?[] weights, {OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
backward_op = torch.library.custom_op(
    "trimul::update_backward",
    backward_from_saved,
    mutates_args=(),
    schema="(Tensor upstream, Tensor x, Tensor product, Tensor tables, Tensor?[] weights, bool[] wanted, "
    f"{OPTIONS}) -> (Tensor, Tensor)",
)


@saving_op.register_fake
def describe_saving(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors, *options: Any
) -> tuple[torch.Tensor, ...]:
    *_, ieee, output = options
    problem = describe_problem(x, Weights._make(weights), Variant(gate_last=True, ieee=ieee))
    product = x.new_empty(problem.plane_elements * problem.hidden, dtype=problem.operand)
    tables = x.new_empty(lay_out_tables(problem, 0).end.offset, dtype=torch.uint8)
    return x.new_empty(x.shape, dtype=output), product, tables


@backward_op.register_fake
def describe_backward(upstream: torch.Tensor, x: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
    _, _, weights, wanted, *_ = arguments
    parameters = sum(sizes_of(Weights._make(weights)))
    return x.new_empty(x.shape if wanted[0] else 0), x.new_empty(parameters, dtype=torch.float32)


class Update(torch.autograd.Function):
    """Applied to (traced, incoming, eps, ieee, output, mask, x, *weights)."""

    @staticmethod
    def forward(
        ctx: Any, traced: bool, incoming: bool, eps: float, ieee: bool, output: torch.dtype, *tensors: Any
    ) -> torch.Tensor:
        mask, x, *weights = tensors
        ctx.traced, ctx.options = traced, (incoming, eps, ieee, output)
        y, product, tables = (saving_op if traced else forward_saving)(x, mask, weights, *ctx.options)
        ctx.save_for_backward(product, tables, *tensors)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        product, tables, mask, x, *weights = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[6:])
        if torch.is_grad_enabled() and not ctx.traced:
            return (None,) * 6 + differentiable_gradients(upstream, mask, (x, *weights), wanted, ctx.options)
        run = backward_op if ctx.traced else backward_from_saved
        x_slope, joined = run(upstream, x, product, tables, weights, wanted, *ctx.options)
        dtypes = {weight.dtype for weight in weights if weight is not None}
        if len(dtypes) == 1:  # Autograd would convert each with a launch of its own.
            joined = joined.to(dtypes.pop())
        return *[None] * 6, x_slope if wanted[0] else None, *split(joined, Weights._make(weights), wanted[1:])


def differentiable_gradients(
    upstream: torch.Tensor,
    mask: torch.Tensor | None,
    inputs: Sequence[Any],
    wanted: Sequence[bool],
    options: Any,
) -> tuple[torch.Tensor | None, ...]:
    """In plain PyTorch, for a second derivative."""
    incoming, eps, ieee, output = options
    # Views, so that a tensor that is passed twice gets a gradient for each use.
    x, *weights = inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    assert x is not None
    y = in_pytorch(Variant(incoming, True, eps, ieee, output), x, mask, weights)
    leaves = [tensor for tensor, want in zip(inputs, wanted, strict=True) if want]
    found = iter(torch.autograd.grad(y, leaves, upstream, create_graph=True))
    return tuple(next(found) if want else None for want in wanted)


def with_gradients(
    variant: Variant, traced: bool, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors
) -> torch.Tensor:
    options = variant.incoming, variant.eps, variant.ieee, variant.output
    return Update.apply(traced, *options, mask, x, *weights)
