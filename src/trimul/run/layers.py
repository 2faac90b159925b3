"""Patching each layer as it is built or loaded. One that is refused later goes back to its own code."""

import functools
import os
from typing import Any

import torch
from torch import nn

from trimul.dispatch.call import model_variant
from trimul.hosts import PicklesAsPatched, patched_class
from trimul.hosts.layer import PatchedLayer
from trimul.hosts.recognise import host_of, is_ours, is_triangle_layer, reason_to_leave_out, replacement_for
from trimul.hosts.sublayers import read_eps, read_weights
from trimul.hosts.survey import label_of
from trimul.hosts.wrappers import is_replaced, set_inner_class
from trimul.run.ledger import LEDGER, Entry
from trimul.run.observe import ENTRIES, IEEE, REFUSALS, note_compiled, note_refusal, observe

UNSEEN: set[int] = set()
"""The ids of the patched layers whose first call is still to come."""
os.register_at_fork(after_in_child=lambda: UNSEEN.update(map(id, ENTRIES)))


class Watched:
    """Mixed in ahead of a patched class."""

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        """As the host's own layer, so that what a job saves loads without trimul."""
        if self.trimul_ieee != IEEE:  # The job has asked for that itself, and a copy must keep it.
            return PicklesAsPatched.__reduce_ex__(self, protocol)
        return object.__new__, (self.trimul_host,), self.__getstate__()

    def trimul_update(
        self: Any, x: torch.Tensor, mask: torch.Tensor | None, incoming: bool, add: bool = False
    ) -> torch.Tensor:
        if torch.compiler.is_compiling():
            note_compiled()
        elif id(self) in UNSEEN and self in ENTRIES:
            if reason := reason_to_leave_out(self):  # A layer with no parent has not been seen whole.
                raise ValueError(reason)
            weights, eps = read_weights(self, self.trimul_sublayers), read_eps(self, self.trimul_sublayers)
            observe(ENTRIES[self], x, mask, weights, model_variant(x, incoming, eps, self.trimul_ieee, add))
            UNSEEN.discard(id(self))
        return PatchedLayer.trimul_update(self, x, mask, incoming, add)


@functools.cache
def mixin_for(host: Any) -> type:
    replacement: Any = replacement_for(host)
    ours, theirs = replacement.forward, host.forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return ours(self, *args, **kwargs)
        except REFUSALS as refusal:
            if not torch.compiler.is_compiling() and self in ENTRIES:
                note_refusal(ENTRIES[self], str(refusal))
        return theirs(self, *args, **kwargs)

    return type(Watched.__name__, (Watched,), {"forward": functools.wraps(ours)(forward)})


def take(layer: nn.Module, entry: Entry) -> None:
    if is_replaced(layer) and not isinstance(layer, PatchedLayer):
        entry.left_alone = "its forward has been replaced"
        return
    host, ieee = host_of(layer), IEEE or getattr(layer, "trimul_ieee", False)
    set_inner_class(layer, patched_class(host, ieee, mixin_for(host)))
    entry.patched = True
    UNSEEN.add(id(layer))


def meet(module: nn.Module, built: bool) -> None:
    """Patch it, or note why not, if it is a triangle layer. Unless `built`, it is still in `__init__`."""
    host, new = host_of(module), module not in ENTRIES
    known = replacement_for(host) is not None
    if not (new and known) and not (built and is_triangle_layer(module) and not is_ours(module)):
        return
    if new:
        ENTRIES[module] = LEDGER.add(Entry(label_of("", module)))
    entry = ENTRIES[module]
    try:
        if built and not entry.kernels and (reason := reason_to_leave_out(module)):
            set_inner_class(module, host)
            entry.patched, entry.left_alone = False, reason
        elif new and known:
            take(module, entry)
    except Exception as error:  # Its class is anybody's code, and the job must go on.
        entry.left_alone = f"it could not be patched ({type(error).__name__}: {error})"
    LEDGER.save()
