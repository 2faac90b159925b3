"""The tiles and the precision of the backward kernels: rules measured on an H100, with no run-time tuning."""

from dataclasses import dataclass
from typing import Literal

import torch

from trimul.problem import Problem
from trimul.support import Support
from trimul.tiles import CUBLAS_ABOVE, KIB, ContractTiles, contract_tiles

WIDEST = 256
"""A program holds the gradients of whole rows of the weights in registers."""


@dataclass(frozen=True)
class GateTiles:
    channels: int
    positions: int
    warps: int
    stages: int
    per_processor: int  # programs


@dataclass(frozen=True)
class NormTiles:
    positions: int
    warps: int
    depth: int = 0
    stages: int = 1


@dataclass(frozen=True)
class BackwardChoice:
    dtype: torch.dtype  # of the intermediates. Both have float32's range, so no gradient needs scaling.
    precision: Literal["ieee", "tf32"]  # of products in float32
    renormalise: NormTiles
    regate: GateTiles
    result: GateTiles
    operands: GateTiles
    norm: NormTiles
    out_norm: NormTiles
    contract: ContractTiles
    cublas: bool


def choose_backward(problem: Problem, support: Support) -> BackwardChoice:
    ieee, narrow = problem.variant.ieee, max(problem.dim, problem.hidden) <= 128
    # The interpreter cannot multiply in bfloat16.
    if ieee or problem.variant.output == torch.float32 or support.family == "interpreter":
        gate = GateTiles(32 if narrow else 16, 32 if narrow else 16, warps=4, stages=1, per_processor=2)
        if support.family == "interpreter":
            gate = GateTiles(128, 64, warps=4, stages=1, per_processor=2)
        norm = NormTiles(64 if narrow else 32, warps=4, depth=32, stages=2)
        return BackwardChoice(
            *(torch.float32, "ieee" if ieee or torch.version.hip else "tf32"),
            *(NormTiles(64 if narrow else 32, warps=4), gate, gate, gate, norm, norm),
            contract=ContractTiles(64, 64, 32, warps=4, stages=2),
            cublas=False,  # Its precision would depend on a global setting.
        )
    if narrow and support.shared_memory >= 200 * KIB:
        tiles = (
            NormTiles(64, warps=4),
            GateTiles(64, 64, warps=4, stages=3, per_processor=2),
            GateTiles(64, 32, warps=4, stages=3, per_processor=2),
            GateTiles(64, 32, warps=4, stages=3, per_processor=2),
            NormTiles(128, warps=8, depth=64, stages=3),
            NormTiles(64, warps=4, depth=64, stages=2),
        )
    else:
        gate = GateTiles(32, 32, warps=4 if narrow else 8, stages=2 if narrow else 1, per_processor=2)
        norm = NormTiles(64 if narrow else 32, warps=4, depth=32, stages=2)
        tiles = (NormTiles(32, warps=4), gate, gate, gate, norm, norm)
    return BackwardChoice(torch.bfloat16, "ieee", *tiles, contract_tiles(problem), problem.n > CUBLAS_ABOVE)
