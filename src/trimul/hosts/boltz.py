"""Boltz, which has a class for each direction."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from trimul.hosts.layer import PatchedLayer


class BoltzOutgoing(PatchedLayer):
    trimul_incoming: ClassVar[bool] = False

    def trimul_parts(self: Any) -> Sequence[Any]:
        return self.norm_in, self.p_in, self.g_in, None, None, self.g_out, self.norm_out, self.p_out

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None, use_kernels: bool = False) -> torch.Tensor:
        return self.trimul_update(x, mask, self.trimul_incoming)


class BoltzIncoming(BoltzOutgoing):
    trimul_incoming = True
