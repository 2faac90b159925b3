"""The tiles and the precision of the backward kernels: rules measured on an H100, with no run-time tuning."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from trimul.kernels.configs import AnyContract, Contract
from trimul.kernels.heuristics import KIB, choose_contract
from trimul.problem.sizes import Problem
from trimul.runtime.support import Support


@dataclass(frozen=True)
class GateTiles:
    channels: int
    positions: int
    warps: int
    stages: int
    per_sm: int  # programs


@dataclass(frozen=True)
class NormTiles:
    positions: int
    warps: int
    depth: int = 0
    stages: int = 1
    registers: int = 0  # for each thread, if that needs a limit


@dataclass(frozen=True)
class BackwardChoice:
    dtype: torch.dtype  # of the intermediates. Both have float32's range, so no gradient needs scaling.
    precision: Literal["ieee", "tf32"]  # of products in float32
    renormalise: NormTiles
    renormalise_product: NormTiles
    recompute_operands: GateTiles
    result: GateTiles
    operands: GateTiles
    norm: NormTiles
    out_norm: NormTiles
    contract: AnyContract


def choose_backward(problem: Problem, support: Support) -> BackwardChoice:
    ieee, narrow = problem.variant.ieee, max(problem.dim, problem.hidden) <= 128
    interpreted = support.family == "interpreter"  # It cannot multiply in bfloat16.
    wide = ieee or problem.variant.output == torch.float32 or interpreted
    if interpreted:
        gate = GateTiles(128, 64, warps=4, stages=1, per_sm=2)
    elif wide:
        gate = GateTiles(32 if narrow else 16, 32 if narrow else 16, warps=4, stages=1, per_sm=2)
    else:
        gate = GateTiles(32, 32, warps=4 if narrow else 8, stages=2 if narrow else 1, per_sm=2)
    norm = NormTiles(64 if narrow else 32, warps=4, depth=32, stages=2)
    dtype = torch.float32 if wide else torch.bfloat16
    precision: Literal["ieee", "tf32"] = "tf32" if wide and not ieee and support.tf32 else "ieee"
    contract = choose_contract(problem, support, dtype)
    modest = BackwardChoice(
        dtype,
        precision,
        renormalise=NormTiles(64 if narrow else 32, warps=8),
        renormalise_product=NormTiles(64, warps=4)
        if interpreted
        else NormTiles(32, warps=1 if narrow else 2),
        recompute_operands=gate,
        result=gate,
        operands=gate,
        norm=norm,
        out_norm=norm,
        contract=replace(contract, precision=precision) if isinstance(contract, Contract) else contract,
    )
    if wide or not narrow or support.smem_bytes < 200 * KIB:
        return modest
    return replace(
        modest,
        recompute_operands=GateTiles(64, 64, warps=4, stages=4, per_sm=2),
        result=GateTiles(128, 32, warps=8, stages=4, per_sm=1),
        operands=GateTiles(128, 32, warps=8, stages=4, per_sm=1),
        norm=NormTiles(64, warps=4, depth=64, stages=4),
        out_norm=NormTiles(64, warps=4, depth=128, registers=168),
    )
