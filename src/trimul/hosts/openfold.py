"""OpenFold 2's layer, transformers' port of it for ESMFold, and what its other descendants share.

With `inplace_safe` they may write into z, and with `_add_with_inplace` too they return z + update. The
update is then never deferred, and routes.py relies on that.
"""

import torch

from trimul.hosts.layer import PatchedLayer, Replacements
from trimul.hosts.sublayers import LINEAR, NORM, Sublayers

OPENFOLD = "openfold.model.triangular_multiplicative_update"
ESMFOLD = "transformers.models.esm.modeling_esmfold"

SUBLAYERS = Sublayers(
    norm="layer_norm_in",
    left="linear_a_p",
    left_gate="linear_a_g",
    right="linear_b_p",
    right_gate="linear_b_g",
    out_gate="linear_g",
    out_norm="layer_norm_out",
    out="linear_z",
    activation="sigmoid",
    linears=LINEAR.including("openfold.model.primitives.Linear", f"{ESMFOLD}.EsmFoldLinear"),
    norms=NORM.including("openfold.model.primitives.LayerNorm", f"{ESMFOLD}.EsmFoldLayerNorm"),
)


def fused(names: Sublayers) -> Sublayers:
    return names._replace(left="linear_ab_p", left_gate="linear_ab_g", right=None, right_gate=None)


class OpenFoldFamily(PatchedLayer):
    _outgoing: bool
    trimul_sublayers = SUBLAYERS
    trimul_trials = ({}, {"inplace_safe": True}, {"inplace_safe": True, "_add_with_inplace": True})

    def trimul_forward(
        self, z: torch.Tensor, mask: torch.Tensor | None, in_place: bool, add: bool, overwrite: bool
    ) -> torch.Tensor:
        if not in_place:
            return self.trimul_update(z, mask, not self._outgoing)
        result = self.trimul_update(z, mask, not self._outgoing, "in place" if add else "update")
        return z.copy_(result) if overwrite and not add else result

    def trimul_beside(
        self, z: torch.Tensor, mask: torch.Tensor | None, in_place: bool, add: bool
    ) -> torch.Tensor:
        """As a branch for cuEquivariance, which leaves z be."""
        if not in_place:
            return self.trimul_update(z, mask, not self._outgoing)
        return self.trimul_update(z, mask, not self._outgoing, "sum" if add else "update")


class OpenFoldLayer(OpenFoldFamily):
    def forward(
        self,
        z: torch.Tensor,
        mask: torch.Tensor | None = None,
        inplace_safe: bool = False,
        _add_with_inplace: bool = False,
        _inplace_chunk_size: int | None = 256,
    ) -> torch.Tensor:
        overwrite = _inplace_chunk_size is not None and self.trimul_sublayers.right is not None  # not fused
        return self.trimul_forward(z, mask, inplace_safe, _add_with_inplace, overwrite)


class FusedOpenFoldLayer(OpenFoldLayer):
    trimul_sublayers = fused(SUBLAYERS)


class SwitchedOpenFoldLayer(OpenFoldFamily):
    """With NVIDIA's switch for cuEquivariance among its arguments."""

    def forward(
        self,
        z: torch.Tensor,
        mask: torch.Tensor | None = None,
        inplace_safe: bool = False,
        use_cuequivariance_multiplicative_update: bool = False,
        _add_with_inplace: bool = False,
        _inplace_chunk_size: int | None = 256,
    ) -> torch.Tensor:
        if use_cuequivariance_multiplicative_update:
            return self.trimul_beside(z, mask, inplace_safe, _add_with_inplace)
        overwrite = _inplace_chunk_size is not None and self.trimul_sublayers.right is not None
        return self.trimul_forward(z, mask, inplace_safe, _add_with_inplace, overwrite)


class FusedSwitchedOpenFoldLayer(SwitchedOpenFoldLayer):
    trimul_sublayers = fused(SUBLAYERS)


REPLACEMENTS: Replacements = {
    f"{OPENFOLD}.TriangleMultiplicativeUpdate": [OpenFoldLayer, SwitchedOpenFoldLayer],
    f"{OPENFOLD}.FusedTriangleMultiplicativeUpdate": [FusedOpenFoldLayer, FusedSwitchedOpenFoldLayer],
    f"{ESMFOLD}.EsmFoldTriangleMultiplicativeUpdate": [OpenFoldLayer],
}
