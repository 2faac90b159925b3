"""The formula in plain PyTorch: read this first. It also serves where kernels cannot."""

import torch
from torch.nn.functional import layer_norm, linear

from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights


def naive_update(x: torch.Tensor, mask: Mask, weights: Weights, variant: Variant) -> torch.Tensor:
    """The update of x, [..., N, N, dim], computed in x's dtype."""
    weights = weights_as(weights, x.dtype)
    normed, left, right = naive_project(x, mask, weights, variant)
    return naive_finish(naive_contract(left, right, variant), normed, weights, variant)


def weights_as(weights: Weights, dtype: torch.dtype) -> Weights:
    return Weights._make(None if weight is None else weight.to(dtype) for weight in weights)


def naive_project(x: torch.Tensor, mask: Mask, w: Weights, variant: Variant) -> tuple[torch.Tensor, ...]:
    """Normalised x, left and right."""
    factor = 1.0 if mask is None else mask.to(x.dtype).unsqueeze(-1)
    normed = layer_norm(x, w.norm_weight.shape, w.norm_weight, w.norm_bias, variant.eps)
    left = linear(normed, w.left, w.left_bias) * factor
    left = left * linear(normed, w.left_gate, w.left_gate_bias).sigmoid()
    if w.right is None or w.right_gate is None:
        return normed, *left.chunk(2, -1)
    right = linear(normed, w.right, w.right_bias) * factor
    return normed, left, right * linear(normed, w.right_gate, w.right_gate_bias).sigmoid()


def naive_contract(left: torch.Tensor, right: torch.Tensor, variant: Variant) -> torch.Tensor:
    return torch.einsum("...kih,...kjh->...ijh" if variant.incoming else "...ikh,...jkh->...ijh", left, right)


def naive_finish(z: torch.Tensor, normed: torch.Tensor, w: Weights, variant: Variant) -> torch.Tensor:
    z = layer_norm(z, w.out_norm_weight.shape, w.out_norm_weight, w.out_norm_bias, variant.eps)
    gate = linear(normed, w.out_gate, w.out_gate_bias).sigmoid()
    if variant.gate_last:
        return linear(z, w.out, w.out_bias) * gate
    return linear(z * gate, w.out, w.out_bias)
