"""The tiles and the precision of the backward kernels: rules for an H100, with no run-time tuning."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from trimul.kernels.configs import AnyContract, Contract, HopperProject, Project
from trimul.kernels.heuristics import KIB, choose_contract, choose_kernels
from trimul.problem.constants import TILE
from trimul.problem.sizes import Problem, power_of_two
from trimul.runtime.support import Support


@dataclass(frozen=True)
class NormTiles:
    positions: int  # at most TILE
    warps: int


@dataclass(frozen=True)
class GemmTiles:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    per_sm: int = 1  # programs, if the depth is split among them
    registers: int = 0  # for each thread, if that needs a limit


@dataclass(frozen=True)
class Fused:
    """One kernel for each gated layer."""

    positions: int
    warps: int
    stages: int
    per_sm: int = 1  # programs


@dataclass(frozen=True)
class HopperFused:
    """The same, and the first of them also computes both norms again."""


@dataclass(frozen=True)
class Tiled:
    """A kernel for each product. One whose tile spans a norm's row also takes the gradient through that."""

    gate: GemmTiles  # positions by outputs
    weight_gradient: GemmTiles  # outputs by inputs
    input_gradient: GemmTiles  # positions by inputs


@dataclass(frozen=True)
class BackwardChoice:
    dtype: torch.dtype  # of the intermediates. Both have float32's range, so no gradient needs scaling.
    precision: Literal["ieee", "tf32"]  # of products in float32
    norm: NormTiles  # both for computing it again and for its gradient
    renormalise_product: NormTiles
    out_norm: NormTiles  # for its gradient
    layers: Fused | HopperFused | Tiled
    project: Project | HopperProject
    contract: AnyContract


SHORT = GemmTiles(32, 128, 32, warps=4, stages=3, per_sm=4)
"""For TF32 with a transposed operand, which the instructions for 64 rows and more take three times slower."""


def is_roomy(support: Support) -> bool:
    """As Hopper and Blackwell are."""
    return support.smem_bytes >= 200 * KIB


def span(width: int) -> int:
    return max(power_of_two(width), 16)  # the least that a product takes


def operands_problem(problem: Problem) -> Problem:
    """What the projection solves to make left and right again: no gate, and bfloat16 if that will do."""
    output = torch.bfloat16 if problem.variant.output == torch.float16 else problem.variant.output
    variant = problem.variant._replace(output=output)
    return replace(problem, recompute_gate=True, variant=variant)


def choose_backward(problem: Problem, support: Support, of_x: bool) -> BackwardChoice:
    """`of_x` says whether x's gradient is wanted."""
    operands = operands_problem(problem)
    dtype = torch.bfloat16 if operands.plane_dtype == torch.bfloat16 else torch.float32
    tf32 = dtype == torch.float32 and not problem.variant.ieee and support.tf32
    precision: Literal["ieee", "tf32"] = "tf32" if tf32 else "ieee"
    contract, layers = choose_contract(problem, support, dtype), choose_layers(problem, support, dtype, of_x)
    if isinstance(contract, Contract):
        contract = replace(contract, precision=precision)
        if tf32 and is_roomy(support):
            contract = replace(contract, rows=SHORT.rows, columns=SHORT.columns, stages=SHORT.stages)
    return BackwardChoice(
        dtype,
        precision,
        *norm_tiles(problem, support),
        layers=layers,
        project=choose_kernels(operands, support)[1].project,
        contract=contract,
    )


def norm_tiles(problem: Problem, support: Support) -> tuple[NormTiles, NormTiles, NormTiles]:
    """In the order of `BackwardChoice`."""
    if support.family == "interpreter":
        whole = NormTiles(TILE, warps=4)
        return whole, whole, whole
    dim, hidden = span(problem.dim), span(problem.hidden)
    rows = NormTiles(min(8192 // dim, TILE), warps=8)
    # A position's channels lie apart in planes, so a shorter run would waste much of each access.
    return rows, NormTiles(32, warps=max(hidden // 128, 1)), NormTiles(32, warps=max(hidden // 32, 1))


def choose_layers(
    problem: Problem, support: Support, dtype: torch.dtype, of_x: bool
) -> Fused | HopperFused | Tiled:
    widest, roomy = max(problem.dim, problem.hidden), is_roomy(support)
    if support.family == "interpreter":  # Its time goes by the number of tiles.
        if widest <= 128 and not problem.variant.ieee:
            return Fused(64, warps=4, stages=1, per_sm=2)
        whole = GemmTiles(128, 128, 128, warps=4, stages=1, per_sm=8)
        return Tiled(whole, whole, whole)
    if dtype == torch.bfloat16 and roomy and widest <= 128:
        if support.family == "hopper" and problem.dim == problem.hidden == 128 and of_x:
            return HopperFused()
        return Fused(32, warps=8, stages=4) if widest > 64 else Fused(32, warps=4, stages=4, per_sm=2)
    if dtype == torch.float32 and (problem.variant.ieee or not roomy):
        tiles = GemmTiles(64, 64, 32, warps=4, stages=2, per_sm=2)
        return Tiled(replace(tiles, columns=32), tiles, tiles)
    # Two programs share an SM, so that one multiplies while the other stores.
    depth = 64 if roomy and dtype == torch.bfloat16 else 32
    tiles = GemmTiles(128, 128, depth, warps=8, stages=3, per_sm=2, registers=128 * roomy)
    products = SHORT if dtype == torch.float32 else tiles
    return Tiled(replace(tiles, columns=64), products, products)
