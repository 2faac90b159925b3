"""What the patched layers of every host share."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch.utils.module_tracker import ModuleTracker

from trimul.dispatch.arguments import check_call
from trimul.dispatch.cache import MALFORMED, find_plan
from trimul.dispatch.call import Accuracy, model_variant, update, with_sum
from trimul.dispatch.decision import wants_gradients
from trimul.dispatch.frugal import Call, run_or_retry, warn_of_compiled_limit, within
from trimul.hosts.blocks import is_added_at_once
from trimul.hosts.deferred import DeferredUpdate
from trimul.hosts.sublayers import Sublayers, check_activation, check_plain, read_eps, read_weights, unbundled
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights
from trimul.runtime.compat import has_global_hooks, may_be_watched
from trimul.runtime.limit import Limit

Form = Literal["result", "update", "sum", "in place"]
"""What a `forward` wants. "result" is the update, to return as it is, and so it may be a DeferredUpdate.

The other three are tensors: the update, x plus the update, and x itself with the update added.
"""
FUSED: weakref.WeakSet[Any] = weakref.WeakSet()
"""The layers that have had their residual fused, outside compiled code."""


def in_backward_pass() -> bool:
    return bool(ModuleTracker().is_bw)


class PatchedLayer:
    """Mixed in ahead of a host's class. A subclass gives `forward` the host's own signature."""

    trimul_host: ClassVar[Any]
    trimul_precision: ClassVar[Accuracy]
    trimul_limit: ClassVar[Limit | None]
    trimul_mixins: ClassVar[tuple[type, ...]]
    trimul_sublayers: ClassVar[Sublayers]
    trimul_trials: ClassVar[Sequence[Mapping[str, Any]]] = ({},)
    """The options of `forward` with which a host is tried against its replacement, on a CPU."""

    @staticmethod
    def trimul_rival() -> str:
        """Why another library is to serve this host's layers, if one is."""
        return ""

    def trimul_update(self, x: torch.Tensor, mask: Mask, incoming: bool, form: Form = "result") -> Any:
        """It raises NotImplementedError for a call that only the host's own code can serve."""
        names = self.trimul_sublayers
        weights = read_weights(self, names)
        check_activation(self, names)
        check_plain(weights)
        # Checkpointing gets this far in a backward pass only to repeat a call that the kernels served.
        if has_global_hooks() and (torch.compiler.is_dynamo_compiling() or not in_backward_pass()):
            raise NotImplementedError("global module hooks are waiting for the layer's sublayers")
        if form == "in place" and wants_gradients((x, mask, *weights)):
            return x.add_(self.trimul_update(x.clone(), mask, incoming, "update"))  # Autograd keeps the copy.
        if form == "sum" and not x.is_contiguous():  # PyTorch's sum has x's layout, and ours is contiguous.
            return x + self.trimul_update(x, mask, incoming, "update")
        weights = weights if names.left_gate else unbundled(weights)
        variant = model_variant(x, incoming, read_eps(self, names), self.trimul_precision)
        variant = with_sum(variant, x, residual=form == "sum", in_place=form == "in place")
        self.trimul_observe(x, mask, weights, variant)
        if torch.compiler.is_compiling():
            if self.trimul_limit:
                warn_of_compiled_limit()
            return update(x, mask, weights, variant)
        call = Call(x, mask, weights, variant)
        if form == "result" and can_wait(self, x, mask, weights):
            return DeferredUpdate(call, self.trimul_compute)
        return self.trimul_compute(call)

    def trimul_compute(self, call: Call) -> torch.Tensor:
        """Every eager call ends here, with any residual and dropout that its block has handed over."""
        if call.variant.residual:
            self.trimul_note_fused()
        return self.trimul_run(call)

    def trimul_run(self, call: Call) -> torch.Tensor:
        return run_or_retry(within(self.trimul_limit, call))

    def trimul_observe(self, x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant) -> None:
        """It hears of each call that trimul is about to serve."""

    def trimul_note_fused(self) -> None:
        FUSED.add(self)


def can_wait(layer: Any, x: torch.Tensor, mask: Mask, weights: Weights) -> bool:
    """Whether the work can wait for the block's sum. A refusal cannot: the host may have to take over."""
    if type(x) is not torch.Tensor or not x.is_contiguous():  # Its sum would have another layout.
        return False
    # Selective checkpointing watches both passes, and needs the same ops in each, whatever hooks come and go.
    if may_be_watched() or torch.jit.is_tracing() or not is_added_at_once(layer):
        return False
    try:
        return find_plan("checked", (x, mask, *weights), is_valid, x, mask, weights)
    except MALFORMED:
        return False


def is_valid(x: torch.Tensor, mask: Mask, weights: Weights) -> bool:
    check_call(x, mask, weights)
    return True


Replacements = dict[str, list[type[PatchedLayer]]]
"""By the path of the class that defines a host's `forward`: one for each signature that it has had."""
