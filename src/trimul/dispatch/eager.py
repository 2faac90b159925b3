"""The model variant on real tensors."""

import functools

import torch

from trimul.dispatch.arguments import check_call, check_options, check_writable
from trimul.dispatch.autograd import plan_training
from trimul.dispatch.cache import MALFORMED, Plan, find_plan
from trimul.dispatch.decision import decide
from trimul.dispatch.notices import announce
from trimul.dispatch.plans import plan_forward
from trimul.dispatch.workspace import apart_from_x, into_x, plan_bounded
from trimul.forward.passes import is_dense
from trimul.problem.sizes import Variant
from trimul.problem.weights import Weights

MEMORY_ADVICE = (
    "trimul needs less memory without gradients, with add_to_input=True, and with a max_workspace_bytes."
)


def plan_model(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant, bound: int | None
) -> Plan:
    check_call(x, mask, weights)
    if variant.in_place:
        check_writable(x)  # First, since its advice also meets the next check.
    check_options(x, mask, weights, variant.in_place, bound)
    decision = announce(decide(x, mask, weights, variant))
    if decision.gradients:
        return plan_training(decision, x, mask, weights)
    if bound is None or x.numel() == 0:
        plan = plan_forward(decision, x, mask, weights)
    else:
        plan = plan_bounded(decision, x, mask, weights, bound)
    return functools.partial(into_x, plan) if variant.in_place else plan


def run_eagerly(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant, bound: int | None
) -> torch.Tensor:
    try:
        if bound is not None and variant.in_place:
            check_options(
                x, mask, weights, variant.in_place, bound
            )  # Copies would hide a need for gradients.
            mask, weights, bound = apart_from_x(x, mask, weights, bound)
        options = variant if bound is None else (variant, bound, is_dense(x))
        plan = find_plan(options, (x, mask, *weights), plan_model, x, mask, weights, variant, bound)
    except MALFORMED:
        check_call(x, mask, weights)  # It says what is wrong, if an argument is to blame.
        raise
    try:
        return plan(x, mask, weights)
    except torch.OutOfMemoryError as error:
        if bound is None:
            error.args = (f"{error}\n{MEMORY_ADVICE}",)
        raise
