"""From a configuration to its launch: the Hopper kernels that the leaderboard's formula takes too."""

from typing import Any

import torch

from trimul.kernels.configs import (
    GateFirstFinish,
    HopperContract,
    HopperFinish,
    HopperProject,
)
from trimul.kernels.hopper.contract import contract_hopper_kernel
from trimul.kernels.hopper.finish import finish_hopper_kernel
from trimul.kernels.hopper.gluon import TensorDescriptor, gl
from trimul.kernels.hopper.project import project_hopper_kernel
from trimul.kernels.late_norm import launch_late_norm_pack, moments_start
from trimul.kernels.launches import (
    constants,
    plan_pass,
    project_arguments,
    window_arguments,
    window_corner,
)
from trimul.problem.gemm import Gemm, Operand, operand_in, product_operand
from trimul.problem.sizes import Problem, ceil_div
from trimul.problem.tables import lay_out_tables, window_tables
from trimul.runtime.launch import NOTHING, Arguments, Descriptor, Launch, Pointer, Sizes, Steps
from trimul.runtime.release import triton_release


def describe(start: Pointer, shape: Sizes, strides: Sizes, block: Sizes, swizzle: int = 128) -> Descriptor:
    """The array at `start`, moved in blocks."""

    def build(base: torch.Tensor) -> TensorDescriptor:
        layout = gl.NVMMASharedLayout(swizzle, 8 * base.element_size(), len(shape))
        return TensorDescriptor(base, list(shape), list(strides), list(block), layout)

    return Descriptor(start, build)


def describe_weights(start: Pointer, rows: int, columns: int, block: Sizes) -> Descriptor:
    return describe(start, (rows, columns), (columns, 1), block)


def describe_planes(operand: Operand, channels: int, positions: int = 64, block: int = 64) -> Descriptor:
    """Strides must grow outwards, so planes that keep each channel whole are described as one long row."""
    rows, _, width = operand.planes.shape
    row_stride, stride, _ = operand.planes.strides
    box = (1, block, positions)
    if stride != width:
        return describe(operand.start, (1, channels, rows * width), (channels * stride, stride, 1), box)
    return describe(operand.start, (rows, channels, width), (row_stride, stride, 1), box)


def describe_pairs(start: Pointer, problem: Problem, positions: int, block: int = 64) -> Descriptor:
    """The window of x or of the result."""
    shape = (problem.batch * problem.window.rows, problem.window.columns, problem.dim)
    return describe(start, shape, (problem.n * problem.dim, problem.dim, 1), (1, positions, block))


def tile_arguments(problem: Problem, positions: int) -> Arguments:
    row_step, stride, _ = problem.product.strides
    tiles = problem.batch * problem.window.rows * ceil_div(problem.window.columns, positions)
    return dict(tiles=tiles, row_step=row_step if row_step < stride else 0)


def persistent(
    kernel: Any, programs: int, arguments: Arguments, warps: int, registers: int, smem_blocks: int = 0
) -> Launch:
    """`registers` is each thread's at the start. The first role gets what the others give up.

    `smem_blocks` counts the operands that wait in shared memory because the others fill the registers.
    """
    options = dict(num_warps=warps, maxnreg=registers, launch_pdl=True)
    # Triton 3.9 computes a whole loop's wgmma descriptors at its start, which spills once the operands fill
    # the registers. Its scheduler for register pressure cures that, but makes some other kernels spill.
    if smem_blocks and triton_release() == (3, 9):
        options["sched4reg"] = True
    return Launch(kernel, min(programs, arguments["tiles"]), arguments, options)


@plan_pass.register
def plan_hopper_project(config: HopperProject, problem: Problem, planes: str) -> Steps:
    tables = window_tables(problem)
    channels = problem.operand_channels + problem.stored_gates
    arguments = dict(
        constants(config, project_hopper_kernel) | project_arguments(problem) | tile_arguments(problem, 64),
        weights=describe_weights(tables.projection, problem.projection_steps * 128, problem.dim, (128, 64)),
        planes=describe_planes(operand_in(planes, problem), channels),
        moments=moments_start(problem) if problem.variant.gate_last and problem.stores_moments else NOTHING,
        next_tile=tables.next_tile,
        C_BLOCKS=problem.dim // 64,
        OPERAND_BLOCKS=problem.operand_channels // 64,
        GATE_BLOCKS=problem.stored_gates // 64,
        # A schedule that projects one side at a time has fewer weights than the configuration allows for.
        WEIGHT_STAGES=min(config.weight_stages, problem.projection_steps * problem.dim // 64),
    )
    registers = 128 if config.warpgroups == 2 else 96
    yield persistent(
        project_hopper_kernel,
        config.num_sms,
        arguments,
        warps=4,
        registers=registers,
        smem_blocks=config.smem_blocks,
    )
    if problem.variant.gate_last and problem.stores_moments:  # The first term is for the bundler.
        yield launch_late_norm_pack(problem)


@plan_pass.register
def plan_hopper_contract(config: HopperContract, gemm: Gemm) -> Steps:
    """For planes that keep a row's channels together."""
    matrices = gemm.channels * gemm.batch
    arguments: Arguments = dict(rows=gemm.rows, columns=gemm.columns, depth=gemm.depth)
    for name, operand in gemm.operands.items():
        step, stride = gemm.strides(operand)
        lines = gemm.columns if name == "right" else gemm.rows
        block = 256 if name == "right" else 64
        rows = gemm.depth if operand.transposed else lines
        box = (64, block) if operand.transposed else (block, 64)
        arguments[name] = describe(operand.start, (rows, matrices * step), (stride, 1), box)
        arguments[f"{name}_step"] = step
    tiles = matrices * ceil_div(gemm.rows, 128) * ceil_div(gemm.columns, 256)
    arguments |= dict(tiles=tiles, LEFT_TRANSPOSED=gemm.left.transposed)
    yield persistent(contract_hopper_kernel, config.num_sms, arguments, warps=4, registers=168)


def finish_arguments(config: HopperFinish, problem: Problem, width: int) -> Arguments:
    """What every finish takes. The weights come `width` columns at a time."""
    tables = lay_out_tables(problem)
    positions = 64 * config.warpgroups
    gate_weights = tables.projection.plus(4 * problem.hidden * problem.dim)
    return dict(
        tile_arguments(problem, positions),
        **window_arguments(problem, "input_affine", "product_affine", "output_affine", "next_tile"),
        product=describe_planes(product_operand(problem), problem.hidden, positions),
        gate_weights=describe_weights(gate_weights, problem.gates, problem.dim, (64, width)),
        weights=describe_weights(tables.output, problem.dim, problem.hidden, (64, width)),
        y=describe_pairs(window_corner(problem, result=True), problem, positions),
    )


def launch_finish(kernel: Any, config: HopperFinish, arguments: Arguments) -> Launch:
    """For a kernel whose warpgroups are one role."""
    if config.warpgroups == 1:
        return persistent(kernel, 2 * config.num_sms, arguments, warps=4, registers=128)
    return persistent(kernel, config.num_sms, arguments, warps=8, registers=168)


@plan_pass.register
def plan_gate_first(config: GateFirstFinish, problem: Problem, planes: str) -> Steps:
    positions = 64 * config.warpgroups
    if problem.recompute_gate:
        source = describe_pairs(window_corner(problem), problem, positions)
    else:
        source = describe_planes(
            operand_in(planes, problem, problem.operand_channels), problem.gates, positions
        )
    arguments = dict(
        constants(config, finish_hopper_kernel) | finish_arguments(config, problem, width=64),
        gate_source=source,
        C_BLOCKS=problem.dim // 64,
        H_BLOCKS=problem.hidden // 64,
    )
    yield launch_finish(finish_hopper_kernel, config, arguments)
