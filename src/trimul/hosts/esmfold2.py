"""ESMFold2, in transformers and in the esm package. It keeps both projections and gates in one matrix."""

import torch

from trimul.hosts.layer import PatchedLayer, Replacements
from trimul.hosts.sublayers import NORM, Sublayers

TRANSFORMERS = "transformers.models.esmfold2.modeling_esmfold2"
ESM = "esm.models.esmfold2.layers"


class EsmFold2Layer(PatchedLayer):
    flow: str
    trimul_sublayers = Sublayers(
        norm="norm_start",
        left="proj_bundle",
        out_gate="proj_gate",
        out_norm="norm_mix",
        out="proj_emit",
        norms=NORM.including(f"{TRANSFORMERS}.EsmFold2LayerNorm"),
    )

    def forward(self, pair_grid: torch.Tensor, visibility: torch.Tensor | None = None) -> torch.Tensor:
        return self.trimul_update(pair_grid, visibility, self.flow == "incoming")


def bypass(holder: torch.nn.Module) -> str:
    """Why a module that holds a known layer may not call it, if it may not."""
    backend = getattr(holder, "_kernel_backend", None) if type(holder).__module__ == ESM else None
    return f"its {backend!r} backend has its own kernels; call set_kernel_backend(None)" if backend else ""


REPLACEMENTS: Replacements = {
    f"{TRANSFORMERS}.EsmFold2TriangleMultiplicativeUpdate": [EsmFold2Layer],
    f"{ESM}.TriangleMultiplicativeBlock": [EsmFold2Layer],
}
