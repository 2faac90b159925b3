"""The rules for the portable kernels, on which the other families fall back."""

from dataclasses import replace
from typing import Literal

import torch

from trimul.kernels.backward.configs import (
    BackwardChoice,
    Fused,
    GemmTiles,
    Tiled,
    operands_problem,
    span,
)
from trimul.kernels.configs import (
    Contract,
    CublasContract,
    Finish,
    Kernels,
    NormTiles,
    Pack,
    Precision,
    Project,
    TiledFinish,
    TiledProject,
)
from trimul.problem.constants import TILE
from trimul.problem.sizes import Problem, power_of_two
from trimul.runtime.support import Support

KIB = 1024
SHORT_TILES = GemmTiles(32, 128, 32, warps=4, stages=3, per_sm=4)
"""For TF32 with a transposed operand, which the instructions for 64 rows and more take three times slower."""


def portable_forward(problem: Problem, support: Support) -> tuple[Problem, Kernels]:
    problem = replace(problem, stores_normed=not tile_stays_on_sm(problem))
    if problem.variant.gate_last:
        problem = replace(problem, recompute_gate=problem.stores_normed or not support.wgmma)
    return problem, Kernels(
        pack=Pack(rows=4),
        project=replace(portable_project(problem, support), fallback=support.reason),
        contract=portable_contract(problem, support, problem.plane_dtype, longest=128),
        finish=replace(portable_finish(problem, support), fallback=support.reason),
    )


def tile_stays_on_sm(problem: Problem) -> bool:
    """A wider tile leaves too few programs to an SM, and for TF32x3 it would lie there twice over."""
    widest = max(problem.dim, problem.hidden) if problem.variant.gate_last else problem.dim
    return not problem.variant.ieee and widest <= 128


def full_precision(support: Support) -> Precision:
    """Three TF32 products are as accurate as one in float32, and are several times faster."""
    return "tf32x3" if support.tf32 else "ieee"


def has_deep_stages(support: Support) -> bool:
    """Whether two programs with stages that are 64 deep fit an SM, as on an A100 and not on Ada."""
    return support.smem_bytes >= 160 * KIB


def portable_project(problem: Problem, support: Support) -> Project:
    return tiled_project(problem, support) if problem.stores_normed else untiled_project(problem, support)


def untiled_project(problem: Problem, support: Support) -> Project:
    if support.wgmma:
        return Project(positions=128, channels=64, depth=problem.padded_dim, warps=8, stages=2)
    return Project(positions=128, channels=64, depth=64, warps=4, stages=2 if has_deep_stages(support) else 1)


def tiled_project(problem: Problem, support: Support) -> TiledProject:
    norm = NormTiles(32 if problem.dim <= 256 else 16, warps=4)
    if problem.variant.ieee:
        channels, depth = (64, 32) if support.wgmma else (32, 16)
        precision = full_precision(support)
        return TiledProject(128, channels, depth=depth, warps=4, stages=3, norm=norm, precision=precision)
    return TiledProject(128, 64, depth=64 if has_deep_stages(support) else 32, warps=4, stages=3, norm=norm)


def portable_contract(
    problem: Problem, support: Support, dtype: torch.dtype, longest: int
) -> Contract | CublasContract:
    """For planes of this dtype, in either pass. cuBLAS takes an N above `longest`."""
    if dtype == torch.float32:  # Whether torch.bmm keeps to float32 depends on a global setting.
        why = "because cuBLAS might use TF32"
        ours = Contract(64, 64, depth=32, warps=4, stages=2, precision=full_precision(support), why=why)
        return replace(ours, rows=128, warps=8, stages=3) if support.wgmma and problem.variant.ieee else ours
    side = 64 if problem.n <= 128 else 128
    ours = Contract(side, side, depth=64, warps=4, stages=3, why=f"which is faster up to N = {longest}")
    return CublasContract(ours, why=f"which is faster above N = {longest}") if problem.n > longest else ours


def portable_finish(problem: Problem, support: Support) -> Finish:
    if problem.variant.gate_last and problem.stores_normed:
        return tiled_finish(problem, support)
    return untiled_finish(problem, support)


def untiled_finish(problem: Problem, support: Support) -> Finish:
    if problem.recompute_gate:
        return Finish(64, 32, warps=4, stages=2) if has_deep_stages(support) else Finish(64, 128, warps=4)
    row_bytes = problem.padded_hidden * problem.operand.itemsize
    most = 512 if has_deep_stages(support) else 256
    side = 64 if row_bytes <= most else 32 if row_bytes <= 2 * most else 16
    return Finish(side, side, warps=4, stages=3 if problem.dim > 128 and row_bytes <= 256 else 1)


def tiled_finish(problem: Problem, support: Support) -> TiledFinish:
    span = power_of_two(problem.padded_hidden)
    norm = NormTiles(64 if span <= 256 else 32, warps=4)
    if problem.variant.ieee:
        return TiledFinish(64, 64, warps=4, stages=3, depth=32, norm=norm, precision=full_precision(support))
    return TiledFinish(128, 64, warps=4, stages=4 if has_deep_stages(support) else 3, depth=32, norm=norm)


def portable_backward(problem: Problem, support: Support, of_x: bool) -> BackwardChoice:
    operands = operands_problem(problem)
    dtype = torch.bfloat16 if operands.plane_dtype == torch.bfloat16 else torch.float32
    tf32 = dtype == torch.float32 and not problem.variant.ieee and support.tf32
    precision: Literal["ieee", "tf32"] = "tf32" if tf32 else "ieee"
    contract = portable_contract(problem, support, dtype, longest=128)
    if isinstance(contract, Contract):
        contract = replace(contract, precision=precision)
        if tf32 and is_roomy(support):
            contract = replace(
                contract, rows=SHORT_TILES.rows, columns=SHORT_TILES.columns, stages=SHORT_TILES.stages
            )
    hidden = span(problem.hidden)
    return BackwardChoice(
        dtype=dtype,
        precision=precision,
        norm=NormTiles(min(8192 // span(problem.dim), TILE), warps=8),
        # A position's channels lie apart in planes, so a shorter run would waste much of each access.
        renormalise_product=NormTiles(32, warps=max(hidden // 128, 1)),
        out_norm=NormTiles(32, warps=max(hidden // 32, 1)),
        layers=with_cublas(portable_layers(problem, support, dtype), problem, dtype),
        project=portable_project(operands, support),
        contract=contract,
    )


def with_cublas(layers: Fused | Tiled, problem: Problem, dtype: torch.dtype) -> Fused | Tiled:
    """It takes the inputs' gradients if no tile spans a norm's row. In float32 it would follow a setting."""
    widths = problem.dim, problem.hidden
    aligned = not any(width % 8 for width in widths)
    if isinstance(layers, Tiled) and dtype == torch.bfloat16 and min(widths) > 128 and aligned:
        return replace(layers, input_gradient=None)
    return layers


def is_roomy(support: Support) -> bool:
    """As Hopper and Blackwell are."""
    return support.smem_bytes >= 200 * KIB


def portable_layers(problem: Problem, support: Support, dtype: torch.dtype) -> Fused | Tiled:
    widest = max(problem.dim, problem.hidden)
    roomy = is_roomy(support)
    if dtype == torch.bfloat16 and roomy and widest <= 128:
        return Fused(32, warps=8, stages=4) if widest > 64 else Fused(32, warps=4, stages=4, per_sm=2)
    if dtype == torch.float32 and (problem.variant.ieee or not roomy):
        tiles = GemmTiles(64, 64, 32, warps=4, stages=2, per_sm=2)
        return Tiled(gate=replace(tiles, columns=32), weight_gradient=tiles, input_gradient=tiles)
    # Two programs share an SM, so that one multiplies while the other stores.
    if not roomy:  # Four warps with large tiles read the least from shared memory for each mma.sync.
        tiles = GemmTiles(128, 128, 32, warps=4, stages=4, per_sm=2)
        spans_a_norm = min(problem.dim, problem.hidden) <= tiles.columns  # That takes more registers.
        inputs = replace(tiles, rows=64) if spans_a_norm else tiles
        return Tiled(gate=replace(tiles, columns=64), weight_gradient=tiles, input_gradient=inputs)
    depth = 64 if dtype == torch.bfloat16 else 32
    tiles = GemmTiles(128, 128, depth, warps=8, stages=3, per_sm=2, registers=128)
    products = SHORT_TILES if dtype == torch.float32 else tiles
    return Tiled(gate=replace(tiles, columns=64), weight_gradient=products, input_gradient=products)
