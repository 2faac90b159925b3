"""Protenix and its descendant OpenDDE, which name their choice of kernels in each call."""

import importlib.util
import os
import sys

import torch

from trimul.hosts import openfold
from trimul.hosts.layer import Replacements
from trimul.hosts.sublayers import LINEAR, NORM, Sublayers


def sublayers_of(package: str) -> Sublayers:
    return openfold.SUBLAYERS._replace(
        linears=LINEAR.including(f"{package}.model.triangular.layers.OpenfoldLinear"),
        norms=NORM.including(
            f"{package}.model.triangular.layers.OpenFoldLayerNorm",
            f"{package}.model.layer_norm.layer_norm.FusedLayerNorm",
        ),
        gpu_only=("FusedLayerNorm",),
    )


def unknown_choice(choice: str) -> ValueError:
    return ValueError(f"triangle_multiplicative is {choice!r}; expected 'cuequivariance' or 'torch'")


class ProtenixLayer(openfold.OpenFoldFamily):
    c_z: int
    c_hidden: int
    trimul_sublayers = sublayers_of("protenix")

    def forward(
        self,
        z: torch.Tensor,
        mask: torch.Tensor | None = None,
        inplace_safe: bool = False,
        _add_with_inplace: bool = False,
        _inplace_chunk_size: int | None = 256,
        triangle_multiplicative: str = "torch",
    ) -> torch.Tensor:
        if triangle_multiplicative != "torch" and self.c_z == self.c_hidden:
            if triangle_multiplicative != "cuequivariance":
                raise unknown_choice(triangle_multiplicative)
            return self.trimul_beside(z, mask, inplace_safe, _add_with_inplace)
        return self.trimul_forward(z, mask, inplace_safe, _add_with_inplace, _inplace_chunk_size is not None)


class OpenDdeLayer(openfold.OpenFoldFamily):
    trimul_sublayers = sublayers_of("opendde")

    @staticmethod
    def trimul_rival() -> str:
        """It fuses more than this layer, and knows the layers by their exact class."""
        if os.environ.get("OPENDDE_KERNEL", "").strip() == "0":
            return ""
        installed = sys.modules.get("opendde_kernel") or importlib.util.find_spec("opendde_kernel")
        return "opendde-kernel serves it; set OPENDDE_KERNEL=0 to use trimul instead" if installed else ""

    def forward(
        self, z: torch.Tensor, mask: torch.Tensor | None = None, triangle_multiplicative: str = "torch"
    ) -> torch.Tensor:
        if triangle_multiplicative not in ("torch", "cuequivariance"):
            raise unknown_choice(triangle_multiplicative)
        return self.trimul_update(z, mask, not self._outgoing)


REPLACEMENTS: Replacements = {
    "protenix.model.triangular.triangular.TriangleMultiplicativeUpdate": [ProtenixLayer],
    "opendde.model.triangular.triangular.TriangleMultiplicativeUpdate": [OpenDdeLayer],
}
