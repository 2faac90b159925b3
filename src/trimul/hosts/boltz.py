"""Boltz, which has a class for each direction."""

from typing import ClassVar

import torch

from trimul.hosts.layer import PatchedLayer


class BoltzOutgoing(PatchedLayer):
    trimul_incoming: ClassVar[bool] = False
    trimul_sublayers = "norm_in", "p_in", "g_in", None, None, "g_out", "norm_out", "p_out"

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None, use_kernels: bool = False) -> torch.Tensor:
        return self.trimul_update(x, mask, self.trimul_incoming)


class BoltzIncoming(BoltzOutgoing):
    trimul_incoming = True
