"""From a configuration to its launch: the Hopper kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from trimul.kernels.configs import HopperContract, HopperFinish, HopperProject
from trimul.kernels.hopper.contract import contract_hopper_kernel
from trimul.kernels.hopper.finish import FinishShape, finish_hopper_kernel
from trimul.kernels.hopper.gluon import TensorDescriptor, gl
from trimul.kernels.hopper.project import project_hopper_kernel
from trimul.kernels.launches import finish_arguments, plan_pass, project_arguments, window_corner
from trimul.problem.gemm import Gemm, operand_in
from trimul.problem.sizes import Planes, Problem, ceil_div
from trimul.problem.tables import lay_out_tables, window_tables
from trimul.runtime.launch import Descriptor, Launch, Pointer


def describe(
    start: Pointer, shape: Sequence[int], strides: Sequence[int], block: Sequence[int]
) -> Descriptor:
    """The array at `start`, moved in swizzled blocks."""

    def build(base: torch.Tensor) -> TensorDescriptor:
        layout = gl.NVMMASharedLayout(128, 8 * base.element_size(), len(shape))
        return TensorDescriptor(base, list(shape), list(strides), list(block), layout)

    return Descriptor(start, build)


def describe_matrix(start: Pointer, rows: int, columns: int, block_rows: int) -> Descriptor:
    return describe(start, (rows, columns), (columns, 1), (block_rows, 64))


def describe_planes(start: Pointer, planes: Planes, positions: int = 64) -> Descriptor:
    """Strides must grow outwards, so planes that keep each channel whole are described as one long row."""
    (rows, channels, width), (_, stride, _) = planes
    shape, strides = (
        planes if stride == width else ((1, channels, rows * width), (channels * stride, stride, 1))
    )
    return describe(start, shape, strides, (1, 64, positions))


def tile_arguments(problem: Problem, positions: int) -> dict[str, Any]:
    (row_step, stride, _), window = problem.product.strides, problem.window
    tiles, next_tile = (
        problem.batch * window.rows * ceil_div(window.columns, positions),
        lay_out_tables(problem).next_tile,
    )
    return {"tiles": tiles, "next_tile": next_tile, "row_step": row_step if row_step < stride else 0}


def describe_pairs(start: Pointer, problem: Problem, positions: int) -> Descriptor:
    """The window of x or of the result."""
    shape = (problem.batch * problem.window.rows, problem.window.columns, problem.dim)
    return describe(start, shape, (problem.n * problem.dim, problem.dim, 1), (1, positions, 64))


@plan_pass.register
def plan_hopper_project(config: HopperProject, problem: Problem, planes: str) -> Launch:
    chunks, steps = problem.dim // 64, ceil_div(2 * problem.operand_channels + problem.stored_gates, 128)
    arguments = dict(
        **project_arguments(problem),
        weights=describe_matrix(window_tables(problem).projection, steps * 128, problem.dim, 128),
        planes=describe_planes(Pointer(planes, 0, problem.plane_dtype), problem.planes),
        **tile_arguments(problem, 64),
        CHUNKS=chunks,
        PAIRS=problem.operand_channels // 64,
        GATES=problem.stored_gates // 64,
        WARPGROUPS=config.warpgroups,
        REGISTERS=config.registers,
        PIECE_ROWS=config.piece_rows,
        ROW_THREADS=config.row_threads,
        X_STAGES=config.x_stages,
        WEIGHT_STAGES=min(config.weight_stages, steps * chunks),  # One side alone has fewer steps.
        STAGING=config.staging,
    )
    options = {"num_warps": 4, "maxnreg": 128 if config.warpgroups == 2 else 96, "launch_pdl": True}
    return Launch(project_hopper_kernel, min(config.num_sms, problem.tiles), arguments, options)


@plan_pass.register
def plan_hopper_contract(config: HopperContract, gemm: Gemm) -> Launch:
    """For planes that keep a row's channels together."""
    matrices, arguments = gemm.channels * gemm.batch, dict[str, Any]()
    for name, operand in gemm.operands.items():
        (step, stride), (lines, block) = (
            gemm.strides(operand),
            (gemm.columns, 256) if name == "right" else (gemm.rows, 64),
        )
        rows, box = (gemm.depth, (64, block)) if operand.transposed else (lines, (block, 64))
        arguments[name] = describe(operand.start, (rows, matrices * step), (stride, 1), box)
        arguments[f"{name}_step"] = step
    tiles = matrices * ceil_div(gemm.rows, 128) * ceil_div(gemm.columns, 256)
    arguments |= {"tiles": tiles, "rows": gemm.rows, "columns": gemm.columns, "depth": gemm.depth}
    arguments |= {"LEFT_TRANSPOSED": gemm.left.transposed}
    return Launch(
        contract_hopper_kernel,
        min(config.num_sms, tiles),
        arguments,
        {"num_warps": 4, "maxnreg": 168, "launch_pdl": True},
    )


@plan_pass.register
def plan_hopper_finish(config: HopperFinish, problem: Problem, planes: str) -> Launch:
    tables, gate_row, variant = lay_out_tables(problem), 4 * problem.hidden, problem.variant
    chunks, blocks, positions = problem.dim // 64, problem.hidden // 64, 64 * config.warpgroups
    if problem.recompute_gate:
        gate_source = describe_pairs(window_corner(problem), problem, positions)
    else:
        rows, width = problem.plane_shape
        stored = problem.planes._replace(shape=(rows, problem.gates, width))
        gate_source = describe_planes(
            operand_in(planes, problem, problem.operand_channels).start, stored, positions
        )
    cycling = config.weight_stages < chunks * (blocks + problem.gates // 64 * problem.recompute_gate)
    rings = {name: count for name, count in vars(config).items() if name in FinishShape._fields}
    arguments: dict[str, Any] = dict(
        **finish_arguments(problem) | tile_arguments(problem, positions) | tables.named("input_affine"),
        product=describe_planes(Pointer("product", 0, problem.plane_dtype), problem.product, positions),
        gate_source=gate_source,
        y=describe_pairs(window_corner(problem, result=True), problem, positions),
        weights=describe_matrix(tables.output, problem.dim, problem.hidden, 64),
        gate_weights=describe_matrix(
            tables.projection.plus(gate_row * problem.dim), problem.gates, problem.dim, 64
        ),
        gate_bias=tables.bias.plus(gate_row),
        SHAPE=FinishShape(chunks, blocks, variant.gate_last, problem.biased, variant.add, cycling, **rings),
    )
    options = {
        "num_warps": 4 * config.warpgroups,
        "maxnreg": 168 if config.warpgroups > 1 else 128,
        "launch_pdl": True,
    }
    programs = min(config.num_sms * 2 // config.warpgroups, arguments["tiles"])
    return Launch(finish_hopper_kernel, programs, arguments, options)
