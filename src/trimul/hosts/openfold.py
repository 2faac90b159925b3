"""OpenFold's layer and its descendants in OpenFold3, Protenix and ESMFold.

With `inplace_safe` they may write into z, and with `_add_with_inplace` too they return z + update.
"""

from typing import ClassVar

import torch

from trimul.hosts.layer import PatchedLayer
from trimul.sublayers import Names


class OpenFoldLayer(PatchedLayer):
    _outgoing: bool
    trimul_sublayers: ClassVar[Names] = (
        *("layer_norm_in", "linear_a_p", "linear_a_g", "linear_b_p", "linear_b_g"),
        *("linear_g", "layer_norm_out", "linear_z"),
    )

    def trimul_forward(
        self, z: torch.Tensor, mask: torch.Tensor | None, in_place: bool, add: bool, overwrite: bool
    ) -> torch.Tensor:
        result = self.trimul_update(z, mask, not self._outgoing, in_place and add)
        return z.copy_(result) if in_place and overwrite and not add else result


class EsmFoldLayer(OpenFoldLayer):
    def forward(
        self,
        z: torch.Tensor,
        mask: torch.Tensor | None = None,
        inplace_safe: bool = False,
        _add_with_inplace: bool = False,
        _inplace_chunk_size: int | None = 256,
    ) -> torch.Tensor:
        return self.trimul_forward(z, mask, inplace_safe, _add_with_inplace, _inplace_chunk_size is not None)


class ProtenixLayer(OpenFoldLayer):
    c_z: int
    c_hidden: int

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
                raise ValueError(
                    f"triangle_multiplicative is {triangle_multiplicative!r}; "
                    "expected 'cuequivariance' or 'torch'"
                )
            update = self.trimul_update(z, mask, not self._outgoing)  # That branch adds z, and leaves it be.
            return z + update if inplace_safe and _add_with_inplace else update
        return self.trimul_forward(z, mask, inplace_safe, _add_with_inplace, _inplace_chunk_size is not None)


class OpenFold3Layer(OpenFoldLayer):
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
        # Its cuEquivariance branch returns the update alone, whatever else it is told.
        in_place = inplace_safe and not use_cueq_triangle_kernels
        overwrite = self.trimul_overwrites(_inplace_chunk_size is not None, use_triton_triangle_kernels)
        return self.trimul_forward(z, mask, in_place, _add_with_inplace, overwrite)


class FusedOpenFold3Layer(OpenFold3Layer):
    trimul_sublayers = (
        *("layer_norm_in", "linear_ab_p", "linear_ab_g", None, None),
        *("linear_g", "layer_norm_out", "linear_z"),
    )

    def trimul_overwrites(self, chunked: bool, triton: bool) -> bool:
        return triton
