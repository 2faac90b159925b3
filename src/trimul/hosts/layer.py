"""What the patched layers of every host share."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.utils.module_tracker import ModuleTracker

from trimul.dispatch.call import Accuracy, model_variant, update
from trimul.dispatch.decision import wants_gradients
from trimul.hosts.sublayers import Sublayers, check_activation, check_plain, read_eps, read_weights, unbundled
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights
from trimul.runtime.compat import has_global_hooks


def in_backward_pass() -> bool:
    return bool(ModuleTracker().is_bw)


class PatchedLayer:
    """Mixed in ahead of a host's class. A subclass gives `forward` the host's own signature."""

    trimul_host: ClassVar[Any]
    trimul_precision: ClassVar[Accuracy]
    trimul_mixins: ClassVar[tuple[type, ...]]
    trimul_sublayers: ClassVar[Sublayers]
    trimul_trials: ClassVar[Sequence[Mapping[str, Any]]] = ({},)
    """The options of `forward` with which a host is tried against its replacement, on a CPU."""

    @staticmethod
    def trimul_rival() -> str:
        """Why another library is to serve this host's layers, if one is."""
        return ""

    def trimul_update(self, x: torch.Tensor, mask: Mask, incoming: bool, add: bool = False) -> torch.Tensor:
        """The update, or with `add`, x after the update has been added to it.

        It raises NotImplementedError for a call that only the host's own code can serve.
        """
        names = self.trimul_sublayers
        weights = read_weights(self, names)
        check_activation(self, names)
        check_plain(weights)
        # Checkpointing gets this far in a backward pass only to repeat a call that the kernels served.
        if has_global_hooks() and (torch.compiler.is_dynamo_compiling() or not in_backward_pass()):
            raise NotImplementedError("global module hooks are waiting for the layer's sublayers")
        if add and wants_gradients((x, mask, *weights)):
            return x.add_(self.trimul_update(x.clone(), mask, incoming))  # Autograd keeps the copy.
        variant = model_variant(x, incoming, read_eps(self, names), self.trimul_precision, add)
        return self.trimul_call(x, mask, weights if names.left_gate else unbundled(weights), variant)

    def trimul_call(self, x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant) -> torch.Tensor:
        return update(x, mask, weights, variant)


Replacements = dict[str, list[type[PatchedLayer]]]
"""By the path of the class that defines a host's `forward`: one for each signature that it has had."""
