"""The formula in plain PyTorch: read this first. It also serves machines that cannot run the kernels."""

from collections.abc import Mapping

import torch
from torch.nn.functional import layer_norm, linear

EPS = 1e-5


def leaderboard_update(
    x: torch.Tensor, mask: torch.Tensor | None, weights: Mapping[str, torch.Tensor]
) -> torch.Tensor:
    """The leaderboard's variant, computed in x's dtype."""

    def weight(name: str) -> torch.Tensor:
        return weights[name].to(x.dtype)

    def norm(values: torch.Tensor, name: str) -> torch.Tensor:
        return layer_norm(values, values.shape[-1:], weight(f"{name}.weight"), weight(f"{name}.bias"), EPS)

    def project(name: str) -> torch.Tensor:
        return linear(normed, weight(f"{name}.weight"))

    normed = norm(x, "norm")
    keep = 1.0 if mask is None else mask.to(x.dtype).unsqueeze(-1)
    left = project("left_proj") * keep * project("left_gate").sigmoid()
    right = project("right_proj") * keep * project("right_gate").sigmoid()
    product = torch.einsum("bikh,bjkh->bijh", left, right)
    return linear(norm(product, "to_out_norm") * project("out_gate").sigmoid(), weight("to_out.weight"))
