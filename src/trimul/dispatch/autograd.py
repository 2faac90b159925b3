"""The model variant with gradients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from trimul.dispatch.cache import Plan
from trimul.dispatch.decision import Decision, is_virtual
from trimul.dispatch.notices import warn_of_pytorch
from trimul.dispatch.plans import plan_forward
from trimul.dispatch.pytorch import in_pytorch
from trimul.dispatch.saved import SavedCheck
from trimul.problem.parameters import View, split, views_of
from trimul.problem.sizes import Variant
from trimul.problem.weights import Weights

SAVED = ("product", "tables")
"""What the backward pass needs of the forward one, apart from its inputs."""
Backward = Callable[..., Sequence[torch.Tensor]]
"""From (dy, x, product, tables, weights) to x's gradient, or an empty tensor, and the parameters', joined."""


class Training(NamedTuple):
    variant: Variant
    wanted: Sequence[bool]  # for x, and then for each weight
    views: Sequence[View | None]
    backward: Backward
    forward: Any = None


def options_of(variant: Variant) -> tuple[Any, ...]:
    """As the custom ops take it."""
    return variant.incoming, variant.eps, variant.ieee, variant.output


def through_op(variant: Variant, wanted: Sequence[bool]) -> Backward:
    """The backward pass as a tracer can follow it."""
    return lambda *tensors: torch.ops.trimul.update_backward(*tensors, wanted, *options_of(variant))


def plan_gradients(decision: Decision, x: torch.Tensor, weights: Weights, wanted: Sequence[bool]) -> Backward:
    from trimul.backward.steps import plan_backward  # Only now is Triton known to be there.

    names = frozenset(name for name, want in zip(("x", *Weights._fields), wanted, strict=True) if want)
    choice = decision.gradients
    assert choice is not None
    backward = plan_backward(decision.problem, choice, decision.support.num_sms, x, weights, names)
    check_saved = SavedCheck(decision.problem, x, weights)

    def checked(dy: torch.Tensor, *saved: Any) -> Sequence[torch.Tensor]:
        check_saved(*saved)
        return backward(dy, *saved)

    return checked


class Update(torch.autograd.Function):
    """Applied to (x, mask, *weights, training). It does what `saving_op` does, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        x, mask, *weights, ctx.training = inputs
        y, *saved = ctx.training.forward(x, mask, weights)
        if mask is not None and mask.is_inference():  # Autograd refuses to save those.
            mask = mask.clone()
        ctx.save_for_backward(*saved, x, mask, *weights)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # Compiled autograd traces what ran eagerly.
            variant, wanted, views, *_ = ctx.training
            training = Training(variant, wanted, views, through_op(variant, wanted))
            return *gradients(training, ctx.saved_tensors, dy), None
        return *gradients(ctx.training, ctx.saved_tensors, dy, is_virtual(dy)), None


def gradients(
    training: Training, saved: Sequence[Any], dy: torch.Tensor, plain: bool = False
) -> tuple[torch.Tensor | None, ...]:
    """Those of (x, mask, *weights), where `saved` is SAVED and then these."""
    product, tables, x, mask, *weights = saved
    if plain or torch.is_grad_enabled():
        dx, *grads = differentiable_gradients(training, dy, mask, (x, *weights))
    else:
        dx, joined = training.backward(dy, x, product, tables, weights)
        grads = split(joined, training.views)
    return dx if training.wanted[0] else None, None, *grads


def differentiable_gradients(
    training: Training, dy: torch.Tensor, mask: torch.Tensor | None, inputs: Sequence[Any]
) -> list[torch.Tensor | None]:
    """In plain PyTorch: for a second derivative, or a `dy` that the kernels cannot read."""
    again = torch.is_grad_enabled()
    warn_of_pytorch(
        "the backward kernels give no second derivative"
        if again
        else "the upstream gradient does not hold its values in plain memory"
    )
    with torch.enable_grad():
        # Views, so that a tensor that is passed twice gets a gradient for each use.
        x, *weights = inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        assert x is not None
        y = in_pytorch(training.variant, x, mask, weights)
    leaves = [tensor for tensor, want in zip(inputs, training.wanted, strict=True) if want]
    found = iter(torch.autograd.grad(y, leaves, dy, create_graph=again))
    return [next(found) if want else None for want in training.wanted]


def plan_training(decision: Decision, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights) -> Plan:
    wanted = [tensor is not None and tensor.requires_grad for tensor in (x, *weights)]
    backward = plan_gradients(decision, x, weights, wanted)
    forward = plan_forward(decision, x, mask, weights, *SAVED)
    training = Training(decision.problem.variant, wanted, views_of(weights, wanted[1:]), backward, forward)
    return lambda x, mask, weights: Update.apply(x, mask, *weights, training)
