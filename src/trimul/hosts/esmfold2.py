"""ESMFold2, which keeps both projections and both gates in one matrix."""

from collections.abc import Sequence
from typing import Any

import torch

from trimul.hosts.layer import PatchedLayer
from trimul.problem import Weights


class EsmFold2Layer(PatchedLayer):
    flow: str

    def trimul_parts(self: Any) -> Sequence[Any]:
        bundle = self.proj_bundle
        return self.norm_start, bundle, bundle, None, None, self.proj_gate, self.norm_mix, self.proj_emit

    def trimul_weights(self, parts: Sequence[Any]) -> Weights:
        weights = super().trimul_weights(parts)
        values, gates = weights.left.chunk(2)  # views
        return Weights._make((*weights[:2], values, gates, *weights[4:]))

    def forward(self, pair_grid: torch.Tensor, visibility: torch.Tensor | None = None) -> torch.Tensor:
        return self.trimul_update(pair_grid, visibility, self.flow == "incoming")
