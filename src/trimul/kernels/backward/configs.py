"""What the rules choose for the backward pass: its kernels, their tiles and their precision."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from trimul.kernels.configs import AnyContract, HopperProject, NormTiles, Project
from trimul.problem.sizes import Problem, power_of_two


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
class SourceGradient:
    """One kernel for the product that gives the gradient of a norm's output, and for the norm."""

    stages: int  # of 64 by 64, for each warpgroup
    weight_stages: int
    staging: int


@dataclass(frozen=True)
class HopperWide:
    """A kernel for each gated layer's gate, and cuBLAS for the weights' gradients."""

    operand_stages: int  # of 64 by 64, for each warpgroup
    result_stages: int
    dx: SourceGradient | None  # Otherwise it takes cuBLAS, and then a kernel for the norm.
    dproduct: SourceGradient | None


@dataclass(frozen=True)
class Tiled:
    """A kernel for each product. One whose tile spans a norm's row also takes the gradient through that."""

    gate: GemmTiles  # positions by outputs
    weight_gradient: GemmTiles  # outputs by inputs
    input_gradient: GemmTiles | None  # positions by inputs, or None for cuBLAS


@dataclass(frozen=True)
class BackwardChoice:
    dtype: torch.dtype  # of the intermediates. Both have float32's range, so no gradient needs scaling.
    precision: Literal["ieee", "tf32"]  # of products in float32
    norm: NormTiles  # both for computing it again and for its gradient
    renormalise_product: NormTiles
    out_norm: NormTiles  # for its gradient
    layers: Fused | HopperFused | HopperWide | Tiled
    project: Project | HopperProject
    contract: AnyContract
    fallback: str = ""  # why `layers` is not of the same family as the device


def span(width: int) -> int:
    return max(power_of_two(width), 16)  # the least that a product takes


def operands_problem(problem: Problem) -> Problem:
    """What the projection solves to make left and right again: no gate, and bfloat16 if that will do."""
    dtype = problem.variant.update_dtype
    variant = problem.variant._replace(
        output=torch.bfloat16 if dtype == torch.float16 else dtype, update=None
    )
    return replace(problem, recompute_gate=True, late_norm=False, variant=variant)
