"""The model variant on real tensors."""

import functools
import threading

import torch

from trimul.dispatch.arguments import check_call, check_options, check_writable
from trimul.dispatch.autograd import plan_training
from trimul.dispatch.cache import MALFORMED, Plan, find_plan
from trimul.dispatch.decision import decide, is_virtual
from trimul.dispatch.notices import announce
from trimul.dispatch.plans import plan_forward, with_dropout
from trimul.dispatch.workspace import apart_from_x, into_x, plan_bounded
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights

MEMORY_ADVICE = (
    "trimul needs less memory without gradients, with add_to_input=True, and with a max_workspace_bytes."
)


class Latest(threading.local):
    plan: Plan | None = None  # that this thread started last. `trimul run` counts calls by it.


LATEST = Latest()


def plan_model(
    x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant, bound: int | None, dropout: Mask
) -> Plan:
    check_call(x, mask, weights, dropout)
    if variant.in_place:
        check_writable(x)  # First, since its advice also meets the next check.
    check_options(x, mask, weights, dropout, variant.in_place, bound)
    decision = announce(decide(x, mask, weights, variant, dropout))
    if decision.gradients:
        return plan_training(decision, x, mask, weights, dropout)
    if bound is None or x.numel() == 0:
        plan = plan_forward(decision, x, mask, weights)
    else:
        plan = plan_bounded(decision, x, mask, weights, dropout, bound)
    plan = with_dropout(plan, decision, x, dropout)
    return functools.partial(into_x, plan) if variant.in_place else plan


def run_eagerly(
    x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant, bound: int | None, dropout: Mask = None
) -> torch.Tensor:
    try:
        # Some arguments are read after a part of x has been written. Copies would hide a need for gradients.
        if variant.in_place and bound is not None:
            check_options(x, mask, weights, dropout, variant.in_place, bound)
            (mask, dropout, *copies), copied = apart_from_x(x, mask, dropout, *weights)
            weights = Weights._make(copies)
            bound -= copied
        elif variant.in_place and dropout is not None:
            check_options(x, mask, weights, dropout, variant.in_place, bound)
            (dropout,), _ = apart_from_x(x, dropout)

        options: object = variant, dropout is None
        if bound is not None:
            options = options, bound, alignment(x, dropout)
        # A None among them would rule out the quickest guard.
        tensors = (x, mask, *weights) if dropout is None else (x, mask, *weights, dropout)
        plan = find_plan(options, tensors, plan_model, x, mask, weights, variant, bound, dropout)
    except MALFORMED:
        check_call(x, mask, weights, dropout)  # It says what is wrong, if an argument is to blame.
        raise
    LATEST.plan = plan
    try:
        return plan(x, mask, weights, dropout)
    except torch.OutOfMemoryError as error:
        if bound is None:
            error.args = (f"{error}\n{MEMORY_ADVICE}",)
        raise


def alignment(x: torch.Tensor, dropout: Mask) -> tuple[bool, bool]:
    return is_aligned(x), dropout is None or is_aligned(dropout)


def is_aligned(tensor: torch.Tensor) -> bool:
    return not is_virtual(tensor) and not tensor.data_ptr() % 16
