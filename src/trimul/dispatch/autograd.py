"""The model variant with gradients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from trimul.dispatch.cache import Plan
from trimul.dispatch.decision import Decision, is_virtual
from trimul.dispatch.dropout import dense_dropout
from trimul.dispatch.notices import warn_of_pytorch
from trimul.dispatch.plans import plan_forward, with_dropout
from trimul.dispatch.pytorch import in_pytorch
from trimul.dispatch.saved import SavedCheck
from trimul.problem.parameters import View, split, views_of
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights

SAVED = ("product", "tables")
"""What the backward pass needs of the forward one, apart from its inputs."""
Backward = Callable[..., Sequence[torch.Tensor]]
"""From (dy, x, product, tables, weights, dropout) to dx, or an empty tensor, and the joined gradients."""


class Training(NamedTuple):
    variant: Variant
    wanted: Sequence[bool]  # for x, and then for each weight
    views: Sequence[View | None]
    backward: Backward
    forward: Any = None


def options_of(variant: Variant) -> tuple[Any, ...]:
    """As the custom ops take it."""
    return variant.incoming, variant.eps, variant.ieee, variant.output


def sum_options_of(variant: Variant, dropout: Mask) -> tuple[Any, ...]:
    """What the ops for a sum take besides. It is empty if the others will do."""
    residual = variant.residual and not variant.in_place
    return (dropout, residual, variant.update) if residual or variant.update or dropout is not None else ()


def through_op(variant: Variant, wanted: Sequence[bool]) -> Backward:
    """The backward pass as a tracer can follow it."""

    def backward(*tensors: Any) -> Sequence[torch.Tensor]:
        *others, dropout = tensors
        sum_options = sum_options_of(variant, dropout)
        op = torch.ops.trimul.sum_backward if sum_options else torch.ops.trimul.update_backward
        return op(*others, wanted, *options_of(variant), *sum_options)

    return backward


def plan_gradients(
    decision: Decision, x: torch.Tensor, weights: Weights, dropout: Mask, wanted: Sequence[bool]
) -> Backward:
    from trimul.backward.steps import plan_backward  # Only now is Triton known to be there.

    names = frozenset(name for name, want in zip(("x", *Weights._fields), wanted, strict=True) if want)
    choice = decision.gradients
    assert choice is not None
    backward = plan_backward(decision.problem, choice, decision.support.num_sms, x, weights, names)
    check_saved = SavedCheck(decision.problem, x, weights, dropout)
    layout = decision.problem.variant.dropout

    def checked(dy: torch.Tensor, x: torch.Tensor, *saved: Any) -> Sequence[torch.Tensor]:
        check_saved(x, *saved)
        *others, dropout = saved
        return backward(dy, x, *others, layout and dense_dropout(dropout, x, layout))

    return checked


class Update(torch.autograd.Function):
    """Applied to (x, mask, *weights, dropout, training): `saving_op`, without the dispatcher.

    It saves the same tensors, in the same order, as the update alone and then PyTorch's product with the
    dropout mask would. So plain checkpointing may repeat a fused call unfused, or the other way round.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        x, mask, *weights, dropout, ctx.training = inputs
        y, *saved = ctx.training.forward(x, mask, weights, dropout)
        ctx.save_for_backward(*saved, x, savable(mask), *weights, savable(dropout))
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # Compiled autograd traces what ran eagerly.
            variant, wanted, views, *_ = ctx.training
            training = Training(variant, wanted, views, through_op(variant, wanted))
            return *gradients(training, ctx.saved_tensors, dy), None, None
        return *gradients(ctx.training, ctx.saved_tensors, dy, is_virtual(dy)), None, None


def savable(mask: Mask) -> Mask:
    """Autograd refuses to save an inference tensor."""
    return mask.clone() if mask is not None and mask.is_inference() else mask


def gradients(
    training: Training, saved: Sequence[Any], dy: torch.Tensor, plain: bool = False
) -> tuple[torch.Tensor | None, ...]:
    """Those of (x, mask, *weights), where `saved` is SAVED, these, and the dropout mask."""
    product, tables, x, mask, *weights, dropout = saved
    if plain or torch.is_grad_enabled():
        dx, *grads = differentiable_gradients(training, dy, mask, dropout, (x, *weights))
    else:
        dx, joined = training.backward(dy, x, product, tables, weights, dropout)
        grads = split(joined, training.views)
    return dx if training.wanted[0] else None, None, *grads


def differentiable_gradients(
    training: Training, dy: torch.Tensor, mask: Mask, dropout: Mask, inputs: Sequence[Any]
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
        y = in_pytorch(training.variant, x, mask, weights, dropout)
    leaves = [tensor for tensor, want in zip(inputs, training.wanted, strict=True) if want]
    found = iter(torch.autograd.grad(y, leaves, dy, create_graph=again))
    return [next(found) if want else None for want in training.wanted]


def plan_training(decision: Decision, x: torch.Tensor, mask: Mask, weights: Weights, dropout: Mask) -> Plan:
    wanted = [tensor is not None and tensor.requires_grad for tensor in (x, *weights)]
    backward = plan_gradients(decision, x, weights, dropout, wanted)
    forward = with_dropout(plan_forward(decision, x, mask, weights, *SAVED), decision, x, dropout)
    training = Training(decision.problem.variant, wanted, views_of(weights, wanted[1:]), backward, forward)
    return lambda x, mask, weights, dropout: Update.apply(x, mask, *weights, dropout, training)
