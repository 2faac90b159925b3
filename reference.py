"""The leaderboard's problem: the operation in float32 PyTorch, its inputs, and the check of a result."""

import math
from collections.abc import Mapping

import torch
from torch import nn
from torch.nn import functional as F

from task import input_t, output_t
from utils import full_float32, make_match_reference

_PROJECTIONS = ("left_proj", "right_proj", "left_gate", "right_gate", "out_gate")


def formula(x: torch.Tensor, mask: torch.Tensor, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The outgoing triangle update of x [B, N, N, D], at whatever precision PyTorch is set to."""

    def normalise(name: str, value: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(value, value.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def linear(name: str, value: torch.Tensor) -> torch.Tensor:
        return F.linear(value, weights[f"{name}.weight"])

    pairs = normalise("norm", x)
    left = linear("left_proj", pairs) * mask[..., None] * linear("left_gate", pairs).sigmoid()
    right = linear("right_proj", pairs) * mask[..., None] * linear("right_gate", pairs).sigmoid()
    triangles = torch.einsum("bikh,bjkh->bijh", left, right)
    return linear("to_out", normalise("to_out_norm", triangles) * linear("out_gate", pairs).sigmoid())


class TriMul(nn.Module):
    """`formula` as a module. Its state_dict has the keys of the problem's `weights`."""

    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        for name in _PROJECTIONS:
            self.add_module(name, nn.Linear(dim, hidden_dim, bias=False))
        self.to_out_norm = nn.LayerNorm(hidden_dim)
        self.to_out = nn.Linear(hidden_dim, dim, bias=False)

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return formula(x, mask, dict(self.named_parameters(remove_duplicate=False)))


def ref_kernel(data: input_t) -> output_t:
    """The expected result, in true float32 even if a submission has switched TF32 or autocast on."""
    x, mask, weights, _ = data
    with full_float32(x.device):
        return formula(x, mask, weights)


def generate_input(
    seqlen: int,
    bs: int,
    dim: int,
    hiddendim: int,
    seed: int,
    nomask: bool,
    distribution: str,
    *,
    device: torch.device | str | None = None,
) -> input_t:
    """Draw one input, by default on the GPU if there is one. There it is the leaderboard's, bit for bit.

    `seed` fixes only a normal x and the mask. As on the leaderboard, the weights and a "cauchy" x come from
    the global generators, so call `utils.set_seed` to repeat them. Changing the order of the draws, or the
    generator of any, changes the tensors.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    seeded = torch.Generator(device).manual_seed(seed)
    positions = (bs, seqlen, seqlen)

    def normal(*shape: int, generator: torch.Generator | None = None) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=device)

    if distribution == "cauchy":
        x = torch.empty(*positions, dim, dtype=torch.float32, device="cpu").cauchy_().mul_(2).to(device)
    else:
        x = normal(*positions, dim, generator=seeded)

    if nomask:
        mask = torch.ones(positions, dtype=torch.float32, device=device)
    else:
        mask = torch.randint(2, positions, generator=seeded, device=device)

    weights = {"norm.weight": normal(dim), "norm.bias": normal(dim)}
    for name in _PROJECTIONS:
        weights[f"{name}.weight"] = normal(hiddendim, dim) / math.sqrt(hiddendim)
    weights["to_out_norm.weight"] = normal(hiddendim)
    weights["to_out.weight"] = normal(dim, hiddendim) / math.sqrt(dim)
    weights["to_out_norm.bias"] = normal(hiddendim)
    return x, mask, weights, {"dim": dim, "hidden_dim": hiddendim}


check_implementation = make_match_reference(ref_kernel, rtol=2e-2, atol=2e-2)
