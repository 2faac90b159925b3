"""A patched layer's call, which keeps to a limit on its workspace and makes do with less if memory runs out.

Only a call without gradients has a bounded schedule. Any other runs as it is.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from trimul.dispatch.arguments import check_call
from trimul.dispatch.cache import MALFORMED, find_plan
from trimul.dispatch.call import update
from trimul.dispatch.decision import decide, wants_gradients
from trimul.dispatch.eager import alignment
from trimul.dispatch.notices import warn_at_users_line
from trimul.dispatch.workspace import Needs, PartlyWritten, lying_within, workspace_needs
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights
from trimul.runtime.compat import constant_when_traced, is_transformed
from trimul.runtime.limit import Limit, in_words

RETRIES = (2.0, 1.5, 1.2, 1.0)
"""Bounds to try, as multiples of the least. Each block reads the whole operand, so small ones are slow."""
CEILINGS: dict[Hashable, int] = {}
"""By shape, the bound that worked once memory had run out. Running out on every call would be slow."""
UNMET: set[Limit] = set()


class Call(NamedTuple):
    x: torch.Tensor
    mask: Mask
    weights: Weights
    variant: Variant
    dropout: Mask = None
    bound: int | None = None

    @property
    def tensors(self) -> tuple[torch.Tensor | None, ...]:
        return self.x, self.mask, self.dropout, *self.weights

    def run(self) -> torch.Tensor:
        return update(self.x, self.mask, self.weights, self.variant, self.bound, self.dropout)


def within(limit: Limit | None, call: Call) -> Call:
    """The call with the bound that this limit, or an earlier lack of memory, asks for."""
    if (limit is None and not CEILINGS) or (needs := needs_of(call)) is None:
        return call
    bound = CEILINGS.get(shape_of(call), needs.whole)
    if limit is not None:
        allowed = limit.bytes_for(call.x.nbytes)
        if allowed < needs.least:
            warn_of_unmet(limit, needs.least, call.x)
        bound = min(bound, allowed)
    bound = max(bound, needs.least)
    return call._replace(bound=bound) if bound < needs.whole else call


def run_or_retry(call: Call) -> torch.Tensor:
    """The kernels' plans allocate before they write to x, so a retry finds it as it was."""
    try:
        return call.run()
    except torch.OutOfMemoryError as error:
        if isinstance(error, PartlyWritten) or (bound := smaller_bound(call)) is None:
            raise
    # Only outside the handler are the failed attempt's buffers free, since its traceback holds them.
    torch.cuda.empty_cache()  # A small buffer cut from one of them would pin the rest.
    warn_at_users_line("ran out of memory, and tried again in a bounded workspace, which is slower")
    result = run_or_retry(call._replace(bound=bound))
    shape = shape_of(call)
    CEILINGS[shape] = min(bound, CEILINGS.get(shape, bound))  # A later retry may be the one that worked.
    return result


def smaller_bound(call: Call) -> int | None:
    if is_captured(call.x) or (needs := needs_of(call)) is None:
        return None
    bounds = (int(multiple * needs.least) for multiple in RETRIES)
    return next((bound for bound in bounds if bound < (call.bound or needs.whole)), None)


def is_captured(x: torch.Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def shape_of(call: Call) -> Hashable:
    return call.x.shape, call.x.dtype, call.x.device, call.weights.out.shape, call.variant


def needs_of(call: Call) -> Needs | None:
    """None if the call has no bounded schedule."""
    x = call.x
    tensors = call.tensors
    try:
        if type(x) is not torch.Tensor or not x.numel() or torch.jit.is_tracing():
            return None
        if wants_gradients(tensors) or is_transformed(tensors):
            return None
        options = "needs", call.variant, alignment(x, call.dropout)
        needs = find_plan(options, tensors, find_needs, call)
    except MALFORMED:  # Running the call says what is wrong.
        return None
    if not call.variant.in_place:
        return needs
    copied = sum(tensor.nbytes for tensor in lying_within(x, call.mask, call.dropout, *call.weights).values())
    return Needs(least=needs.least + copied, whole=needs.whole + copied)


def find_needs(call: Call) -> Needs:
    check_call(call.x, call.mask, call.weights, call.dropout)
    decision = decide(call.x, call.mask, call.weights, call.variant, call.dropout)
    return workspace_needs(decision, call.x, call.mask, call.weights, call.dropout)


def warn_of_unmet(limit: Limit, least: int, x: torch.Tensor) -> None:
    if limit not in UNMET:
        warn_at_users_line(
            f"cannot keep every layer to a workspace of {limit.text}, so some take the least that works: "
            f"{in_words(least)}, or {least / x.nbytes:.2f}x, for the first, at N = {x.shape[-2]}"
        )
        UNMET.add(limit)


@constant_when_traced
def warn_of_compiled_limit() -> None:
    warn_at_users_line("does not limit the workspace of calls inside torch.compile")
