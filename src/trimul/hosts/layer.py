"""What the patched layers of every host share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from trimul.op import model_variant, update
from trimul.problem import Weights
from trimul.route import wants_gradients

PLAIN_SUBLAYERS = ("torch.nn.", "boltz.", "openfold3.", "protenix.", "transformers.models.")
"""The packages whose linear layers and norms are known to do nothing more than that."""


class PatchedLayer:
    """Mixed in ahead of a host's class. A subclass gives `forward` the host's own signature."""

    trimul_host: ClassVar[type]
    trimul_ieee: ClassVar[bool]

    def trimul_parts(self) -> Sequence[Any]:
        """The sublayers: norm, left, its gate, right, its gate, output gate, output norm, output.

        Right and its gate are None where they share left's sublayers.
        """
        raise NotImplementedError

    def trimul_weights(self, parts: Sequence[Any]) -> Weights:
        norm, *projections, out_norm, out = parts
        matrices = [None if part is None else part.weight for part in projections]
        biases = [None if part is None else part.bias for part in (*projections, out)]
        return Weights._make(
            (norm.weight, norm.bias, *matrices, out_norm.weight, out_norm.bias, out.weight, *biases)
        )

    def trimul_check(self, parts: Sequence[Any]) -> None:
        """The kernels read the sublayers' weights and never call them, so an adapter would be skipped."""
        for part in parts:
            if part is not None and not type(part).__module__.startswith(PLAIN_SUBLAYERS):
                raise TypeError(
                    f"{self.trimul_host.__name__} holds a {type(part).__module__}.{type(part).__name__}; "
                    "expected a plain Linear or LayerNorm. Merge adapters first, or use trimul.unpatch"
                )
        if parts[0].eps != parts[-2].eps:
            raise ValueError(
                f"the layer's norms have eps {parts[0].eps} and {parts[-2].eps}; expected the same"
            )

    def trimul_update(
        self, x: torch.Tensor, mask: torch.Tensor | None, incoming: bool, add: bool = False
    ) -> torch.Tensor:
        """The update, or with `add`, x after the update has been added to it."""
        parts = self.trimul_parts()
        self.trimul_check(parts)
        weights = self.trimul_weights(parts)
        if add and wants_gradients((x, mask, *weights)):
            return x.add_(self.trimul_update(x.clone(), mask, incoming))  # Autograd keeps the copy.
        return update(x, mask, weights, model_variant(x, incoming, parts[0].eps, self.trimul_ieee, add))
