"""Boltz and BoltzGen, which have a class for each direction."""

from typing import ClassVar

import torch

from trimul.hosts.layer import PatchedLayer, Replacements
from trimul.hosts.sublayers import Sublayers

SUBLAYERS = Sublayers(
    norm="norm_in", left="p_in", left_gate="g_in", out_gate="g_out", out_norm="norm_out", out="p_out"
)


class BoltzOutgoing(PatchedLayer):
    trimul_incoming: ClassVar[bool] = False
    trimul_sublayers = SUBLAYERS

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None, use_kernels: bool = False) -> torch.Tensor:
        return self.trimul_update(x, mask, self.trimul_incoming)


class BoltzIncoming(BoltzOutgoing):
    trimul_incoming = True


REPLACEMENTS: Replacements = {
    "boltz.model.layers.triangular_mult.TriangleMultiplicationOutgoing": [BoltzOutgoing],
    "boltz.model.layers.triangular_mult.TriangleMultiplicationIncoming": [BoltzIncoming],
    "boltzgen.model.layers.triangular.TriangleMultiplicationOutgoing": [BoltzOutgoing],
    "boltzgen.model.layers.triangular.TriangleMultiplicationIncoming": [BoltzIncoming],
}
