"""Serving cuEquivariance's `triangle_multiplicative_update`, for hosts that `patch` does not know."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from trimul.dispatch.arguments import NAMES, WEIGHT_NAMES, weights_by_name
from trimul.dispatch.call import model_variant
from trimul.dispatch.frugal import Call, run_or_retry, within
from trimul.dispatch.notices import divert_warnings
from trimul.functional import checked_eps, is_incoming, parse_precision, triangle_multiplicative_update
from trimul.hosts.callers import calling_modules
from trimul.hosts.sublayers import check_plain
from trimul.hosts.survey import label_of
from trimul.problem.weights import Weights
from trimul.run.comparing import TRIAL
from trimul.run.ledger import LEDGER, Entry
from trimul.run.observe import (
    COMPARING,
    ENTRIES,
    REFUSALS,
    RUN_LIMIT,
    RUN_PRECISION,
    note_refusal,
    observe,
    observe_compiled,
    refuse_if_recorded,
)
from trimul.run.serving import serve, serve_compared

Function = Callable[..., torch.Tensor]
FUNCTION = "cuequivariance_torch.triangle_multiplicative_update"
ARGUMENTS = {"x", "direction", "mask", "eps", "precision", *NAMES.values()}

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


def read_call(arguments: dict[str, Any], weights: Weights) -> Call:
    if unknown := sorted(arguments.keys() - ARGUMENTS):
        raise TypeError(f"it was given {', '.join(unknown)}, which trimul does not know")
    x: Any = arguments.get("x")
    incoming = is_incoming(arguments.get("direction", "outgoing"))
    eps = checked_eps(arguments.get("eps", 1e-5))
    variant = model_variant(x, incoming, eps, parse_precision(arguments["precision"]))
    return Call(x, arguments.get("mask"), weights, variant)


def their_call(theirs: Function, given: dict[str, Any], call: Call) -> Callable[[], torch.Tensor]:
    """With the options that the model gave, and this call's tensors."""
    tensors = {"x": call.x, "mask": call.mask, **dict(zip(WEIGHT_NAMES, call.weights, strict=True))}
    return functools.partial(theirs, **{name: tensors.get(name, value) for name, value in given.items()})


def observe_first(entry: Entry, call: Call) -> None:
    observe(entry, call, RUN_LIMIT)
    entry.redirected = True
    entry.left_alone = ""
    LEDGER.save()


def precision_for(asked: Any) -> Any:
    unspecified = str(getattr(asked, "name", asked)).lower() in UNSPECIFIED
    return RUN_PRECISION if unspecified or RUN_PRECISION == "ieee" else asked


def serve_redirected(entry: Entry | None, theirs: Function, given: dict[str, Any]) -> torch.Tensor:
    """A compiled call has no entry."""
    arguments: Any = {**given, "precision": precision_for(given.get("precision"))}
    weights = weights_by_name(arguments)
    refuse_if_recorded()
    check_plain(weights)
    if entry is None:
        observe_compiled(arguments.get("x"), arguments.get("mask"), weights)
        return triangle_multiplicative_update(**arguments)
    call = within(RUN_LIMIT, read_call(arguments, weights))
    if not entry.kernels:
        observe_first(entry, call)
    if entry.patched:  # The layer has counted this as a call of its own code.
        return run_or_retry(call)
    if not COMPARING:
        return serve(FUNCTION, call)
    options = {"precision": given["precision"]} if "precision" in given else {}
    return serve_compared(FUNCTION, call, options, functools.partial(their_call, theirs, given))


def redirected(theirs: Function) -> Function:
    """Ours, with their function for any call that ours refuses."""
    names = tuple(inspect.signature(theirs).parameters)  # Their order has changed between releases.
    divert_warnings(LEDGER.note)

    def triangle_update(*args: Any, **kwargs: Any) -> torch.Tensor:
        eager = not torch.compiler.is_compiling()
        if eager and TRIAL.running:
            return theirs(*args, **kwargs)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        entry = find_entry(str(given.get("direction", "outgoing"))) if eager else None
        if entry is not None and entry.has_rival:
            return theirs(*args, **kwargs)
        try:
            return serve_redirected(entry, theirs, given)
        except REFUSALS as refusal:
            if entry is not None:
                if not entry.patched:  # A patched layer has counted its own.
                    LEDGER.count(None)
                note_refusal(entry, str(refusal))
        return theirs(*args, **kwargs)

    return functools.wraps(theirs)(triangle_update)
