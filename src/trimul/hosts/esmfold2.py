"""ESMFold2, which keeps both projections and both gates in one matrix."""

import torch

from trimul.hosts.layer import PatchedLayer
from trimul.problem.weights import Weights


class EsmFold2Layer(PatchedLayer):
    flow: str
    trimul_sublayers = "norm_start", "proj_bundle", None, None, None, "proj_gate", "norm_mix", "proj_emit"

    def trimul_weights(self, path: str = "") -> Weights:
        weights = super().trimul_weights(path)
        values, gates = weights.left.chunk(2)  # views
        bias, gate_bias = (None, None) if weights.left_bias is None else weights.left_bias.chunk(2)
        return Weights._make((*weights[:2], values, gates, *weights[4:10], bias, gate_bias, *weights[12:]))

    def forward(self, pair_grid: torch.Tensor, visibility: torch.Tensor | None = None) -> torch.Tensor:
        return self.trimul_update(pair_grid, visibility, self.flow == "incoming")
