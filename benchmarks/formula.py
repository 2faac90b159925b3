"""The model variant in plain PyTorch, as a baseline and as a reference that shares no code with trimul."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional as F

Weights = Mapping[str, torch.Tensor]
"""By the names of `trimul.triangle_multiplicative_update`'s arguments."""


def normalise(name: str, value: torch.Tensor, w: Weights) -> torch.Tensor:
    return F.layer_norm(value, value.shape[-1:], w[f"{name}_weight"], w[f"{name}_bias"])


def linear(name: str, value: torch.Tensor, w: Weights) -> torch.Tensor:
    return F.linear(value, w[f"{name}_weight"], w.get(f"{name}_bias"))


def project(x: torch.Tensor, mask: torch.Tensor, w: Weights) -> tuple[torch.Tensor, ...]:
    """Normalised x, left and right."""
    normed = normalise("norm_in", x, w)
    both = linear("p_in", normed, w)
    both = both * mask.to(both.dtype).unsqueeze(-1)
    return normed, *(both * linear("g_in", normed, w).sigmoid()).chunk(2, -1)


def contract(left: torch.Tensor, right: torch.Tensor, direction: str) -> torch.Tensor:
    equation = "...kih,...kjh->...ijh" if direction == "incoming" else "...ikh,...jkh->...ijh"
    return torch.einsum(equation, left, right)


def finish(z: torch.Tensor, normed: torch.Tensor, w: Weights) -> torch.Tensor:
    return linear("p_out", normalise("norm_out", z, w), w) * linear("g_out", normed, w).sigmoid()


def update(x: torch.Tensor, direction: str, mask: torch.Tensor, **weights: torch.Tensor) -> torch.Tensor:
    normed, left, right = project(x, mask, weights)
    return finish(contract(left, right, direction), normed, weights)


def then_summed(alone: Callable[..., torch.Tensor], one_pass: bool) -> Callable[..., torch.Tensor]:
    """With trimul's `residual` and `dropout_mask`. Models take a pass for each, where one would do."""

    def summed(
        x: torch.Tensor, residual: bool = False, dropout_mask: torch.Tensor | None = None, **arguments: Any
    ) -> torch.Tensor:
        y = alone(x, **arguments)
        if dropout_mask is None:
            return x + y if residual else y
        if not (one_pass and residual):
            return x + dropout_mask * y if residual else dropout_mask * y
        with torch.autocast(x.device.type, enabled=False):  # It would first copy y to float32.
            return torch.addcmul(x, dropout_mask, y)

    return summed
