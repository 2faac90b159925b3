"""Patching each layer as it is built or loaded. One that is refused later goes back to its own code."""

import copyreg
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from trimul.dispatch.frugal import Call, within
from trimul.dispatch.notices import divert_warnings
from trimul.hosts.classes import Forward, Patched, patched_class
from trimul.hosts.layer import Form, PatchedLayer
from trimul.hosts.recognise import (
    can_be_tried,
    host_of,
    is_ours,
    is_triangle_layer,
    reason_to_leave_out,
    replacement_for,
)
from trimul.hosts.survey import label_of
from trimul.hosts.wrappers import is_replaced, set_inner_class
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights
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
from trimul.run.own_code import options_of_call, own_code
from trimul.run.serving import serve, serve_compared

UNSEEN: set[int] = set()
"""The ids of the patched layers whose first call is still to come."""
os.register_at_fork(after_in_child=lambda: UNSEEN.update(map(id, ENTRIES)))


class Watched:
    """Mixed in ahead of a patched class."""

    trimul_refusals = REFUSALS

    def trimul_decline(self, reason: str) -> None:
        if self in ENTRIES:
            note_refusal(ENTRIES[self], reason)

    def trimul_count_declined(self) -> None:
        LEDGER.count(None)

    def trimul_run(self: Any, call: Call) -> torch.Tensor:
        return serve(self.trimul_host, within(self.trimul_limit or RUN_LIMIT, call))

    def trimul_update(self: Any, x: torch.Tensor, mask: Mask, incoming: bool, form: Form = "result") -> Any:
        refuse_if_recorded()
        if not torch.compiler.is_compiling() and id(self) in UNSEEN and (reason := reason_to_leave_out(self)):
            raise NotImplementedError(reason)  # The job has changed it since it was built.
        return PatchedLayer.trimul_update(self, x, mask, incoming, form)

    def trimul_observe(self: Any, x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant) -> None:
        if torch.compiler.is_compiling():
            observe_compiled(x, mask, weights)
        elif id(self) in UNSEEN and self in ENTRIES:
            observe(ENTRIES[self], Call(x, mask, weights, variant), self.trimul_limit or RUN_LIMIT)
            UNSEEN.discard(id(self))

    def trimul_note_fused(self: Any) -> None:
        PatchedLayer.trimul_note_fused(self)
        if (entry := ENTRIES.get(self)) and not entry.fused:
            entry.fused = True
            LEDGER.save()

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        """As the host's own layer, so that what a job saves loads without trimul, and with `weights_only`.

        pickle writes that form only for an object that has the host's class at the time. It then asks for the
        object's list items, of which there are none, and that gives the layer our class back.
        So does a failure.
        """
        # The job has asked for these itself, and a copy must keep them.
        if self.trimul_precision != RUN_PRECISION or self.trimul_limit:
            return Patched.__reduce_ex__(self, protocol)
        patched = type(self)
        host = self.trimul_host

        def as_the_hosts() -> Iterator[None]:
            self.__class__ = host
            try:
                yield
            finally:
                self.__class__ = patched

        no_items = as_the_hosts()
        next(no_items)
        return copyreg.__newobj__, (host,), self.__getstate__(), no_items  # type: ignore[attr-defined]


class Asked(threading.local):
    """Of the latest call in this thread. A deferred update is computed before any other layer is called."""

    options: dict[str, Any]
    form: Form


ASKED = Asked()


class Compared(Watched):
    """With --compare. It notes what the layer's own code would need, to serve the same call."""

    def trimul_serve(self, ours: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            ASKED.options = options_of_call(ours, args, kwargs)
        return ours(self, *args, **kwargs)

    def trimul_update(self: Any, x: torch.Tensor, mask: Mask, incoming: bool, form: Form = "result") -> Any:
        if not torch.compiler.is_compiling():
            ASKED.form = form
        return Watched.trimul_update(self, x, mask, incoming, form)

    def trimul_run(self: Any, call: Call) -> torch.Tensor:
        call = within(self.trimul_limit or RUN_LIMIT, call)
        theirs = functools.partial(own_code, self, ASKED.options, ASKED.form == "result")
        return serve_compared(self.trimul_host, call, ASKED.options, theirs)


def take(layer: nn.Module, entry: Entry, built: bool) -> None:
    if is_replaced(layer) and not isinstance(layer, PatchedLayer):
        entry.left_alone = "its forward has been replaced"
        return
    # A layer that the job has patched for itself keeps its precision, unless the run asks for more.
    precision = "ieee" if RUN_PRECISION == "ieee" else getattr(layer, "trimul_precision", RUN_PRECISION)
    limit = getattr(layer, "trimul_limit", None)
    tried = built and can_be_tried(layer)
    mixin = Compared if COMPARING else Watched
    set_inner_class(layer, patched_class(host_of(layer), precision, limit, mixin, tried=tried))
    entry.patched = True
    UNSEEN.add(id(layer))
    divert_warnings(LEDGER.note)


def meet(module: nn.Module, built: bool) -> None:
    """Patch it, or note why not, if it is a triangle layer. Unless `built`, it is still in `__init__`."""
    host = host_of(module)
    replacement = replacement_for(host)
    new = module not in ENTRIES
    if not (new and replacement) and not (built and is_triangle_layer(module) and not is_ours(module)):
        return
    if new:
        ENTRIES[module] = LEDGER.add(Entry(label_of("", module)))
    entry = ENTRIES[module]
    if entry.kernels:
        return
    try:
        if reason := reason_to_leave_out(module) if built else replacement and replacement.trimul_rival():
            set_inner_class(module, host)
            entry.patched = False
            entry.left_alone = reason
            entry.has_rival = bool(replacement and replacement.trimul_rival())
        elif replacement and (new or isinstance(module, Watched)):
            take(module, entry, built)
    except Exception as error:  # Its class is anybody's code, and the job must go on.
        entry.left_alone = f"it could not be patched ({type(error).__name__}: {error})"
    LEDGER.save()
