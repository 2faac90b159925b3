"""From a configuration to its launch: the Hopper finishes that gate last, as models do."""

from typing import Any

import torch

from trimul.kernels.configs import GateLastFinish, WideFinish
from trimul.kernels.hopper.finish_gate_last import FinishShape, finish_gate_last_kernel
from trimul.kernels.hopper.finish_wide import WideShape, finish_wide_kernel
from trimul.kernels.hopper.launches import (
    describe,
    describe_pairs,
    describe_weights,
    finish_arguments,
    launch_finish,
    persistent,
)
from trimul.kernels.late_norm import ROW_SUMS, late_norm_weights, moments_start
from trimul.kernels.launches import dropout_arguments, plan_pass, window_corner
from trimul.problem.constants import TILE, Moment
from trimul.problem.sizes import Problem, ceil_div, power_of_two
from trimul.problem.tables import lay_out_tables
from trimul.runtime.launch import NOTHING, Arguments, Descriptor, Steps

BLOCK_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def stage_channels(dtype: torch.dtype) -> int:
    """A stage's rows are 128 bytes long."""
    return 128 // dtype.itemsize


def gate_last_arguments(config: GateLastFinish | WideFinish, problem: Problem) -> Arguments:
    return dict(
        finish_arguments(config, problem, width=128) | dropout_arguments(problem),
        x=describe_pairs(
            window_corner(problem), problem, 64 * config.warpgroups, stage_channels(problem.dtype)
        ),
        gate_bias=lay_out_tables(problem).bias.plus(4 * problem.hidden),
    )


def shape_fields(config: GateLastFinish | WideFinish, problem: Problem) -> dict[str, Any]:
    """What FinishShape and WideShape have in common."""
    return dict(
        c_blocks=problem.dim // 64,
        h_blocks=problem.hidden // 64,
        x_stages=64 // stage_channels(problem.dtype),
        gate_stages=ceil_div(problem.dim, 128),
        output_stages=ceil_div(problem.hidden, 128),
        residual=problem.variant.residual,
        biased=problem.biased,
        stages=config.stages,
        staging=config.staging,
    )


def dropout_vector(problem: Problem) -> int:
    """In an accumulator's vectors of 2 channels, a quad would load only half a sector of a 16-bit mask."""
    layout = problem.variant.dropout
    return 8 if layout and layout.by_channel and layout.dtype.itemsize == 2 else 2


@plan_pass.register
def plan_gate_last(config: GateLastFinish, problem: Problem, planes: str) -> Steps:
    arguments = gate_last_arguments(config, problem)
    shape = FinishShape(
        **shape_fields(config, problem),
        dropout_width=arguments.pop("DROPOUT_WIDTH"),
        dropout_vector=dropout_vector(problem),
    )
    yield launch_finish(finish_gate_last_kernel, config, dict(arguments, FINISH_SHAPE=shape))


def count_dropout_stages(problem: Problem) -> int:
    """For a block of a mask that is like x's. Any other mask has none, and goes straight to the registers."""
    layout = problem.variant.dropout
    if not (layout and layout.by_column and layout.by_channel and layout.dtype in BLOCK_DTYPES):
        return 0
    return 64 // stage_channels(layout.dtype)


def describe_dropout_blocks(problem: Problem, arguments: Arguments) -> Descriptor:
    """As one long row, from the window's corner."""
    start, window = arguments["dropout"], problem.window
    positions = (problem.batch - 1) * arguments["dropout_batch_step"] + window.columns
    positions += (window.rows - 1) * arguments["dropout_row_step"]
    shape, strides = (1, positions, problem.dim), (positions * problem.dim, problem.dim, 1)
    return describe(start, shape, strides, (1, 128, stage_channels(start.dtype)))


@plan_pass.register
def plan_wide_finish(config: WideFinish, problem: Problem, planes: str) -> Steps:
    arguments = gate_last_arguments(config, problem)
    dropout_width = arguments.pop("DROPOUT_WIDTH")
    dropout_stages = count_dropout_stages(problem)
    shape = WideShape(
        **shape_fields(config, problem),
        dropout_stages=dropout_stages,
        dropout_width=0 if dropout_stages else dropout_width,
        smem_blocks=config.smem_blocks,
    )
    positions = problem.tiles * TILE
    rows = power_of_two(len(Moment))
    arguments |= dict(
        moments=describe(
            moments_start(problem), (len(Moment), positions), (positions, 1), (rows, 128), swizzle=0
        ),
        weights=describe_weights(late_norm_weights(problem), problem.dim, problem.hidden, (64, 128)),
        y=describe_pairs(
            window_corner(problem, result=True), problem, 64, stage_channels(problem.variant.output)
        ),
        dropout_blocks=describe_dropout_blocks(problem, arguments) if dropout_stages else NOTHING,
        row_sums=ROW_SUMS,
        WIDE_SHAPE=shape,
    )
    yield persistent(
        finish_wide_kernel, config.num_sms, arguments, warps=4, registers=168, smem_blocks=config.smem_blocks
    )
