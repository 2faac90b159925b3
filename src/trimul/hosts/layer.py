"""What the patched layers of every host share."""

from typing import ClassVar

import torch

from trimul.dispatch.call import model_variant, update
from trimul.dispatch.decision import wants_gradients
from trimul.problem.weights import Weights
from trimul.sublayers import Names, read_eps, read_weights


class PatchedLayer:
    """Mixed in ahead of a host's class. A subclass gives `forward` the host's own signature."""

    trimul_host: ClassVar[type]
    trimul_ieee: ClassVar[bool]
    trimul_sublayers: ClassVar[Names]

    def trimul_weights(self, path: str = "") -> Weights:
        return read_weights(self, self.trimul_sublayers, path)

    def trimul_eps(self) -> float:
        return read_eps(self, self.trimul_sublayers)

    def trimul_update(
        self, x: torch.Tensor, mask: torch.Tensor | None, incoming: bool, add: bool = False
    ) -> torch.Tensor:
        """The update, or with `add`, x after the update has been added to it."""
        weights = self.trimul_weights()
        if add and wants_gradients((x, mask, *weights)):
            return x.add_(self.trimul_update(x.clone(), mask, incoming))  # Autograd keeps the copy.
        return update(x, mask, weights, model_variant(x, incoming, self.trimul_eps(), self.trimul_ieee, add))
