"""What the patched layers of every host share."""

from typing import ClassVar

import torch

from trimul.dispatch.call import model_variant, update
from trimul.dispatch.decision import wants_gradients
from trimul.hosts.sublayers import Sublayers, read_eps, read_weights


class PatchedLayer:
    """Mixed in ahead of a host's class. A subclass gives `forward` the host's own signature."""

    trimul_host: ClassVar[type]
    trimul_ieee: ClassVar[bool]
    trimul_mixins: ClassVar[tuple[type, ...]]
    trimul_sublayers: ClassVar[Sublayers]
    trimul_vendored: ClassVar[bool] = False  # Projects copy the host and edit it, so its path proves little.

    def trimul_update(
        self, x: torch.Tensor, mask: torch.Tensor | None, incoming: bool, add: bool = False
    ) -> torch.Tensor:
        """The update, or with `add`, x after the update has been added to it."""
        names = self.trimul_sublayers
        weights = read_weights(self, names)
        if add and wants_gradients((x, mask, *weights)):
            return x.add_(self.trimul_update(x.clone(), mask, incoming))  # Autograd keeps the copy.
        return update(
            x, mask, weights, model_variant(x, incoming, read_eps(self, names), self.trimul_ieee, add)
        )


Replacements = dict[str, list[type[PatchedLayer]]]
"""By the path of the class that defines a host's `forward`: one for each signature that it has had."""
