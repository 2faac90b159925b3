"""OpenFold3, which adds switches for cuEquivariance and for its own Triton kernels to OpenFold's layer."""

import torch

from trimul.hosts import openfold
from trimul.hosts.layer import Replacements
from trimul.hosts.sublayers import LINEAR, NORM

MODEL = "openfold3.core.model"
SUBLAYERS = openfold.SUBLAYERS._replace(
    linears=LINEAR.including(f"{MODEL}.primitives.linear.Linear"),
    norms=NORM.including(f"{MODEL}.primitives.normalization.LayerNorm"),
)


class OpenFold3Layer(openfold.OpenFoldFamily):
    trimul_sublayers = SUBLAYERS

    def trimul_overwrites(self, chunked: bool, triton: bool) -> bool:
        return chunked

    def forward(
        self,
        z: torch.Tensor,
        mask: torch.Tensor | None = None,
        inplace_safe: bool = False,
        use_cueq_triangle_kernels: bool = False,
        use_triton_triangle_kernels: bool = False,
        _add_with_inplace: bool = False,
        _inplace_chunk_size: int | None = 256,
    ) -> torch.Tensor:
        if use_cueq_triangle_kernels:  # That branch returns the update alone, whatever else it is told.
            return self.trimul_beside(z, mask, inplace_safe, add=False)
        overwrite = self.trimul_overwrites(_inplace_chunk_size is not None, use_triton_triangle_kernels)
        return self.trimul_forward(z, mask, inplace_safe, _add_with_inplace, overwrite)


class FusedOpenFold3Layer(OpenFold3Layer):
    trimul_sublayers = openfold.fused(SUBLAYERS)

    def trimul_overwrites(self, chunked: bool, triton: bool) -> bool:
        return triton


LAYERS = f"{MODEL}.layers.triangular_multiplicative_update"
REPLACEMENTS: Replacements = {
    f"{LAYERS}.TriangleMultiplicativeUpdate": [OpenFold3Layer],
    f"{LAYERS}.FusedTriangleMultiplicativeUpdate": [FusedOpenFold3Layer],
}
