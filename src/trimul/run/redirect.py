"""Serving cuEquivariance's `triangle_multiplicative_update`, for hosts that `patch` does not know."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch

from trimul.dispatch.arguments import weights_by_name
from trimul.dispatch.call import model_variant
from trimul.functional import checked_eps, is_ieee, is_incoming, triangle_multiplicative_update
from trimul.hosts.survey import label_of
from trimul.run.ledger import LEDGER, Entry
from trimul.run.observe import ENTRIES, IEEE, REFUSALS, calling_modules, note_compiled, note_refusal, observe

Key = tuple[int, str]
"""A function has no layers, so its callers are told apart by a weight's id and the direction."""
CALLERS: dict[Key, Entry] = {}
SEEN: set[Key] = set()
os.register_at_fork(after_in_child=SEEN.clear)


def find_entry() -> Entry:
    callers = calling_modules()
    if not callers:
        return LEDGER.add(Entry(f"caller {len(CALLERS) + 1}"))
    layer, model = callers[0], callers[-1]
    if layer in ENTRIES:  # It has been met as a triangle layer.
        return ENTRIES[layer]
    name = next((name for name, module in model.named_modules() if module is layer), "")
    return LEDGER.add(Entry(label_of(name, layer)))


def entry_for(key: Key) -> Entry:
    if key not in CALLERS:
        CALLERS[key] = find_entry()
    return CALLERS[key]


def observe_first(entry: Entry, call: dict[str, Any]) -> None:
    if entry.kernels:
        return
    given = inspect.signature(triangle_multiplicative_update).bind(**call)
    given.apply_defaults()
    call = given.arguments
    incoming, eps, ieee = is_incoming(call["direction"]), checked_eps(call["eps"]), is_ieee(call["precision"])
    observe(
        entry, call["x"], call["mask"], weights_by_name(call), model_variant(call["x"], incoming, eps, ieee)
    )
    entry.redirected, entry.left_alone = True, ""
    LEDGER.save()


def redirected(theirs: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Ours, with their function for any call that ours refuses."""
    names = tuple(inspect.signature(theirs).parameters)  # Their order has changed between releases.

    def triangle_update(*args: Any, **kwargs: Any) -> torch.Tensor:
        call = {**dict(zip(names, args, strict=False)), **kwargs}
        if IEEE:
            call["precision"] = "ieee"
        compiling = torch.compiler.is_compiling()
        key = (0, "") if compiling else (id(call.get("norm_in_weight")), str(call.get("direction")))
        try:
            if compiling:
                note_compiled()
            elif key not in SEEN:
                observe_first(entry_for(key), call)
                SEEN.add(key)
            return triangle_multiplicative_update(**call)
        except REFUSALS as refusal:
            if not compiling:
                note_refusal(entry_for(key), str(refusal))
        return theirs(*args, **kwargs)

    return functools.wraps(theirs)(triangle_update)
