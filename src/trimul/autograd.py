"""The model variant with gradients: directly when eager, and as two custom ops under tracing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from trimul.arguments import check_call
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

    check_call(x, mask, weights)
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


def forward_saving(x: torch.Tensor, mask: torch.Tensor | None, *arguments: Any) -> tuple[torch.Tensor, ...]:
    """The result, the product and the tables. `arguments` are the weights and then the options."""
    *weights, incoming, eps, ieee, output = arguments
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
    parameters = sum(sizes_of(Weights._make(weights)))
    return x.new_empty(x.shape if wanted[0] else 0), x.new_empty(parameters, dtype=torch.float32)


def save(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    """From the arguments and the results of `forward_saving`."""
    ctx.options = inputs[-4:]
    ctx.save_for_backward(*output[1:], *inputs[:-4])


def gradients(run: Callable[..., Any], ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """One for each argument of `forward_saving`. `run` is `backward_from_saved` or its op."""
    product, tables, x, mask, *weights = ctx.saved_tensors
    x_wanted, mask_wanted, *weights_wanted = ctx.needs_input_grad[:-4]
    if mask_wanted:
        raise ValueError("mask needs a gradient, which the backward kernels do not give; expected none")
    wanted = [x_wanted, *weights_wanted]
    if torch.is_grad_enabled():
        x_slope, *slopes = differentiable_gradients(upstream, mask, (x, *weights), wanted, ctx.options)
    else:
        x_slope, joined = run(upstream, x, product, tables, weights, wanted, *ctx.options)
        dtypes = {weight.dtype for weight in weights if weight is not None}
        if len(dtypes) == 1:  # Autograd would convert each with a launch of its own.
            joined = joined.to(dtypes.pop())
        slopes = [*split(joined, Weights._make(weights), weights_wanted)]
    return x_slope if x_wanted else None, None, *slopes, None, None, None, None


def save_for_op(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
    save(ctx, inputs, output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or the product would get a gradient of zeros


def gradients_of_op(ctx: Any, upstream: torch.Tensor | None, *_: None) -> tuple[torch.Tensor | None, ...]:
    return (None,) * len(ctx.needs_input_grad) if upstream is None else gradients(backward_op, ctx, upstream)


saving_op.register_autograd(gradients_of_op, setup_context=save_for_op)


class Update(torch.autograd.Function):
    """The same as `saving_op`, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        output = forward_saving(*inputs)
        save(ctx, inputs, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradients(backward_from_saved, ctx, upstream)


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
    variant: Variant, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors
) -> torch.Tensor:
    return Update.apply(x, mask, *weights, variant.incoming, variant.eps, variant.ieee, variant.output)


def traced_with_gradients(
    variant: Variant, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors
) -> torch.Tensor:
    return saving_op(x, mask, *weights, variant.incoming, variant.eps, variant.ieee, variant.output)[0]
