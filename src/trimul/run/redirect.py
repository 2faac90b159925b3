"""Serving cuEquivariance's `triangle_multiplicative_update`, for hosts that `patch` does not know."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from trimul.dispatch.arguments import weights_by_name
from trimul.dispatch.call import model_variant
from trimul.dispatch.notices import divert_warnings
from trimul.functional import checked_eps, is_incoming, parse_precision, triangle_multiplicative_update
from trimul.hosts.callers import calling_modules
from trimul.hosts.sublayers import check_plain
from trimul.hosts.survey import label_of
from trimul.run.ledger import LEDGER, Entry
from trimul.run.observe import (
    ENTRIES,
    REFUSALS,
    RUN_PRECISION,
    note_refusal,
    observe,
    observe_compiled,
    refuse_if_recorded,
)

Callers = dict[str, Entry]
"""A function has no layers. So a layer is the module that calls it in one direction, whatever its weights."""
BY_MODULE = WeakIdKeyDictionary()
OUTSIDE_MODULES: Callers = {}
UNSPECIFIED = ("none", "default")
"""cuEquivariance's precisions that follow torch's own TF32 setting."""


def find_entry(direction: str) -> Entry:
    layer = next(calling_modules(), None)
    if layer is None:
        if direction not in OUTSIDE_MODULES:
            OUTSIDE_MODULES[direction] = LEDGER.add(Entry("a caller outside any module"))
        return OUTSIDE_MODULES[direction]
    if layer in ENTRIES:  # It has been met as a triangle layer.
        return ENTRIES[layer]
    known: Callers = BY_MODULE.setdefault(layer, {})
    if direction not in known:
        *_, model = calling_modules()
        name = next((name for name, module in model.named_modules() if module is layer), "")
        known[direction] = LEDGER.add(Entry(label_of(name, layer)))
    return known[direction]


def observe_first(entry: Entry, call: dict[str, Any]) -> None:
    given = inspect.signature(triangle_multiplicative_update).bind(**call)
    given.apply_defaults()
    call = given.arguments
    incoming = is_incoming(call["direction"])
    variant = model_variant(call["x"], incoming, checked_eps(call["eps"]), parse_precision(call["precision"]))
    observe(entry, call["x"], call["mask"], weights_by_name(call), variant)
    entry.redirected = True
    entry.left_alone = ""
    LEDGER.save()


def precision_for(asked: Any) -> Any:
    unspecified = str(getattr(asked, "name", asked)).lower() in UNSPECIFIED
    return RUN_PRECISION if unspecified or RUN_PRECISION == "ieee" else asked


def redirected(theirs: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Ours, with their function for any call that ours refuses."""
    names = tuple(inspect.signature(theirs).parameters)  # Their order has changed between releases.
    divert_warnings(LEDGER.note)

    def triangle_update(*args: Any, **kwargs: Any) -> torch.Tensor:
        call: Any = {**dict(zip(names, args, strict=False)), **kwargs}
        call["precision"] = precision_for(call.get("precision"))
        entry = None if torch.compiler.is_compiling() else find_entry(str(call.get("direction", "outgoing")))
        if entry is not None and entry.has_rival:
            return theirs(*args, **kwargs)
        try:
            weights = weights_by_name(call)
            refuse_if_recorded()
            check_plain(weights)
            if entry is None:
                observe_compiled(call.get("x"), call.get("mask"), weights)
            elif not entry.kernels:
                observe_first(entry, call)
            return triangle_multiplicative_update(**call)
        except REFUSALS as refusal:
            if entry is not None:
                note_refusal(entry, str(refusal))
        return theirs(*args, **kwargs)

    return functools.wraps(theirs)(triangle_update)
