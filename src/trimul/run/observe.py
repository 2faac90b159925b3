"""Noting a layer's first call: its name in the model, its kernels and, with --check, its error."""

import os

import torch
from torch.utils.weak import WeakIdKeyDictionary

from trimul.dispatch.arguments import check_call, is_sharded
from trimul.dispatch.checks import check_widths
from trimul.dispatch.decision import decide, is_virtual
from trimul.dispatch.frugal import Call, is_captured, warn_of_compiled_limit
from trimul.functional import parse_precision
from trimul.hosts.callers import calling_modules
from trimul.hosts.survey import label_of
from trimul.problem.weights import Mask, Weights
from trimul.run.checking import first_call_error
from trimul.run.command import CHECK, COMPARE, MAX_WORKSPACE, PRECISION
from trimul.run.ledger import LEDGER, Entry
from trimul.runtime.compat import constant_when_traced, is_transformed
from trimul.runtime.limit import Limit, parse_limit
from trimul.runtime.threads import unobserved

CHECKING = bool(os.environ.get(CHECK))
COMPARING = bool(os.environ.get(COMPARE))
RUN_LIMIT = parse_limit(os.environ.get(MAX_WORKSPACE) or None, MAX_WORKSPACE)
RUN_PRECISION = parse_precision(os.environ.get(PRECISION) or "torch")
REFUSALS = (NotImplementedError, TypeError, ValueError)
"""What trimul raises before it has changed anything, so that the host's own code can still take the call."""
SHARDS = "shards of x"

ENTRIES = WeakIdKeyDictionary()
"""By layer. A layer's entry outlives it."""
NAMED = WeakIdKeyDictionary()
"""The models whose layers have been given their names."""


def name_layers() -> None:
    for model in list(calling_modules())[-1:]:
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


@constant_when_traced  # Some releases' compilers would answer yes for themselves.
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


def refuse_if_recorded() -> None:
    if torch.jit.is_tracing() or is_exporting():
        raise NotImplementedError("it was traced or exported, and what a job saves must load without trimul")


def observe_compiled(x: torch.Tensor, mask: Mask, weights: Weights) -> None:
    """An op would refuse these widths only when it ran, too late for the host's code to take the call."""
    note_compiled()
    if RUN_LIMIT:
        warn_of_compiled_limit()
    check_call(x, mask, weights, limits=False)
    check_widths(x.shape[-1], weights.out.shape[1], "norm_out_weight")


def note_refusal(entry: Entry, reason: str) -> None:
    if not entry.left_alone or not LEDGER.file_name:
        name_layers()
        entry.left_alone = reason
        LEDGER.save()


def observe(entry: Entry, call: Call, limit: Limit | None) -> None:
    """Before the call. It refuses what the call would, and none of the job's modes sees it."""
    kernels = describe_kernels(call)
    name_layers()
    entry.kernels = kernels
    if CHECKING:
        check(entry, call, limit)
    LEDGER.save()


def describe_kernels(call: Call) -> str:
    check_call(call.x, call.mask, call.weights)
    if is_sharded(call.x):
        return SHARDS
    return decide(call.x, call.mask, call.weights, call.variant).summary


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def obstacle_to_repeating(call: Call) -> str:
    """Why --check or --compare cannot compute this call for itself, if it cannot."""
    if is_sharded(call.x):
        return "x is sharded"
    if is_captured(call.x):
        return "a CUDA graph was being captured"
    if is_transformed(call.tensors) or is_virtual(call.x):
        return "x did not hold its values in plain memory"
    return ""


def check(entry: Entry, call: Call, limit: Limit | None) -> None:
    entry.unchecked = obstacle_to_repeating(call)
    if not entry.unchecked:
        stream = torch.cuda.current_stream(call.x.device) if call.x.is_cuda else None
        try:
            entry.error = unobserved(error_on_stream, stream, call, limit)
            entry.dtype = name_of(call.variant.update_dtype)
        except torch.OutOfMemoryError:
            entry.unchecked = "there was too little free memory"
        except Exception as error:  # The job does not depend on this.
            entry.unchecked = str(error)


def error_on_stream(stream: torch.cuda.Stream | None, call: Call, limit: Limit | None) -> float:
    if stream is not None:
        torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)
    return first_call_error(call, limit)
