"""Noting a layer's first call: its name in the model, its kernels and, with --check, its error."""

import os
import traceback

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from trimul.dispatch.arguments import check_call, is_sharded
from trimul.dispatch.decision import decide
from trimul.hosts.survey import label_of
from trimul.problem.sizes import Variant
from trimul.problem.weights import Weights
from trimul.run.command import CHECK, PRECISION
from trimul.run.comparison import first_call_error
from trimul.run.ledger import LEDGER, Entry
from trimul.runtime.compat import constant_when_traced

CHECKING = bool(os.environ.get(CHECK))
IEEE = os.environ.get(PRECISION) == "ieee"
REFUSALS = (TypeError, ValueError)
"""What trimul raises before it has changed anything, so that the host's own code can still take the call."""

ENTRIES = WeakIdKeyDictionary()
"""By layer. A layer's entry outlives it."""
NAMED = WeakIdKeyDictionary()
"""The models whose layers have been given their names."""


def calling_modules() -> list[nn.Module]:
    """Innermost first. Nobody hands us the model, but it is on the stack while it runs."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_varnames[:1] == ("self",))
    return [owner for frame in frames if isinstance(owner := frame.f_locals.get("self"), nn.Module)]


def name_layers() -> None:
    for model in calling_modules()[-1:]:
        if model not in NAMED:
            NAMED[model] = True
            for name, layer in model.named_modules():
                if name and layer in ENTRIES:
                    ENTRIES[layer].label = label_of(name, layer)


@constant_when_traced
def note_compiled() -> bool:
    """It runs as a call is traced, and leaves nothing in the graph."""
    LEDGER.compiled = True
    LEDGER.save()
    return True


def note_refusal(entry: Entry, reason: str) -> None:
    if not entry.left_alone or not LEDGER.file_name:
        name_layers()
        entry.left_alone = reason
        LEDGER.save()


def observe(
    entry: Entry, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant
) -> None:
    """Before the call. It refuses what the call would."""
    check_call(x, mask, weights)
    name_layers()
    if is_sharded(x):
        entry.kernels = "shards of x"
    else:
        decision = decide(x, mask, weights, variant)
        entry.kernels = decision.path + (f", because {decision.reason}" if decision.reason else "")
    if CHECKING:
        check(entry, x, mask, weights, variant)
    LEDGER.save()


def check(
    entry: Entry, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant
) -> None:
    if is_sharded(x):
        entry.unchecked = "x is sharded"
    elif torch.jit.is_tracing() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        entry.unchecked = "its first call was being recorded"
    else:
        try:
            entry.error = first_call_error(x, mask, weights, variant)
            entry.dtype = str(variant.output).removeprefix("torch.")
        except torch.OutOfMemoryError:
            entry.unchecked = "there was too little free memory"
        except (RuntimeError, *REFUSALS) as error:  # The job does not depend on this.
            entry.unchecked = str(error)
