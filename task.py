"""The types of the GPU MODE `trimul` problem, under the names that submissions import."""

from typing import TypeAlias, TypedDict

import torch

# x [B, N, N, D], mask [B, N, N], the weights by name, and {"dim": D, "hidden_dim": H}.
input_t: TypeAlias = tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor], dict[str, int]]
# float32 [B, N, N, D].
output_t: TypeAlias = torch.Tensor


class TestSpec(TypedDict):
    """One case: the arguments of `reference.generate_input`."""

    seqlen: int
    bs: int
    dim: int
    hiddendim: int
    seed: int
    nomask: bool
    distribution: str
