"""Telling a call's kind, so as to count it."""

import os
from collections.abc import Hashable

import torch

from trimul.dispatch.arguments import check_call, is_sharded
from trimul.dispatch.cache import MALFORMED, MAX_PLANS, Plan, find_plan
from trimul.dispatch.decision import decide, wants_gradients
from trimul.dispatch.frugal import Call
from trimul.hosts.recognise import path_of
from trimul.run.ledger import LEDGER
from trimul.run.observe import SHARDS, name_of
from trimul.run.tally import Kind, Tally

BY_PLAN: dict[Hashable, Tally] = {}
"""A plan serves one signature, so it tells a call's kind at less cost than reading x's shape and dtype."""
os.register_at_fork(after_in_child=BY_PLAN.clear)


def count_by_plan(host: type | str, call: Call, plan: Plan | None) -> None:
    """`host` is a layer's class or a function's name. `plan` served the call, if any did."""
    key = host, call.bound, plan
    if tally := BY_PLAN.get(key):
        LEDGER.count(tally)
    elif tally := find_tally(host, call):
        LEDGER.count(tally)
        if len(BY_PLAN) >= MAX_PLANS:
            BY_PLAN.clear()
        if plan is not None:
            BY_PLAN[key] = tally


def find_tally(host: type | str, call: Call, options: str = "") -> Tally | None:
    """None for a call that is refused, or whose sizes are symbols."""
    key = "kind", host, options, call.variant, call.bound, call.dropout is None
    try:
        return LEDGER.tally_of(find_plan(key, call.tensors, kind_of, host, call, options))
    except MALFORMED:
        return None


def kind_of(host: type | str, call: Call, options: str) -> Kind:
    x, mask, weights, variant, dropout, bound = call
    check_call(x, mask, weights, dropout)
    decision = None if is_sharded(x) else decide(x, mask, weights, variant, dropout)
    inputs = {"x": (x,), "weights": weights}
    return Kind(
        layer=host if isinstance(host, str) else path_of(host),
        options=options,
        direction="incoming" if variant.incoming else "outgoing",
        shape=tuple(x.shape),
        hidden=weights.out.shape[1],
        dtype=name_of(x.dtype),
        update_dtype=name_of(variant.update_dtype),
        residual=variant.residual,
        in_place=variant.in_place,
        dropout_shape=None if dropout is None else tuple(dropout.shape),
        gradients=tuple(name for name, tensors in inputs.items() if wants_gradients(tensors)),
        workspace_bound=bound,
        device=str(x.device),
        card=torch.cuda.get_device_name(x.device) if x.is_cuda and torch.cuda.is_initialized() else None,
        path=decision.path if decision else SHARDS,
        reason=decision.reason if decision else "",
    )
