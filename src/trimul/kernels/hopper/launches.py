"""From a configuration to its launch: the Hopper kernels."""

from collections.abc import Sequence

import torch

from trimul.kernels.configs import HopperFinish, HopperProject
from trimul.kernels.hopper.finish import finish_hopper_kernel
from trimul.kernels.hopper.gluon import TensorDescriptor, gl
from trimul.kernels.hopper.project import project_hopper_kernel
from trimul.kernels.launches import finish_arguments, plan_pass, project_arguments, window_corner
from trimul.problem.gemm import operand_in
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


def describe_planes(start: Pointer, planes: Planes) -> Descriptor:
    return describe(start, planes.shape, planes.strides, (1, 64, 64))


def describe_pairs(start: Pointer, problem: Problem) -> Descriptor:
    """The window of x or of the result."""
    shape = (problem.batch * problem.window.rows, problem.window.columns, problem.dim)
    return describe(start, shape, (problem.n * problem.dim, problem.dim, 1), (1, 64, 64))


@plan_pass.register
def plan_hopper_project(config: HopperProject, problem: Problem, planes: str) -> Launch:
    chunks, steps = problem.dim // 64, ceil_div(2 * problem.operand_channels + problem.stored_gates, 128)
    arguments = dict(
        **project_arguments(problem),
        weights=describe_matrix(window_tables(problem).projection, steps * 128, problem.dim, 128),
        planes=describe_planes(Pointer(planes, 0, problem.operand), problem.planes),
        tiles=problem.tiles,
        CHUNKS=chunks,
        PAIRS=problem.operand_channels // 64,
        GATES=problem.stored_gates // 64,
        WARPGROUPS=config.warpgroups,
        PIECE_ROWS=config.piece_rows,
        X_STAGES=config.x_stages,
        WEIGHT_STAGES=min(config.weight_stages, steps * chunks),  # One side alone has fewer steps.
        STAGING=config.staging,
    )
    options = {"num_warps": 4, "maxnreg": 128 if config.warpgroups == 2 else 96, "launch_pdl": True}
    return Launch(project_hopper_kernel, min(config.num_sms, problem.tiles), arguments, options)


@plan_pass.register
def plan_hopper_finish(config: HopperFinish, problem: Problem, planes: str) -> Launch:
    tables, y, gate_row = lay_out_tables(problem), window_corner(problem, result=True), 4 * problem.hidden
    if problem.recompute_gate:
        gate_source = describe_pairs(window_corner(problem), problem)
    else:
        rows, width = problem.plane_shape
        stored = problem.planes._replace(shape=(rows, problem.gates, width))
        gate_source = describe_planes(operand_in(planes, problem, problem.operand_channels).start, stored)
    gate_weights = tables.projection.plus(gate_row * problem.dim)
    arguments = dict(
        **finish_arguments(problem),
        product=describe_planes(Pointer("product", 0, problem.operand), problem.product),
        gate_source=gate_source,
        y=describe_pairs(y, problem),
        weights=describe_matrix(tables.output, problem.dim, problem.hidden, 64),
        gate_weights=describe_matrix(gate_weights, problem.gates, problem.dim, 64),
        x=y,
        gate_bias=tables.bias.plus(gate_row),
        next_tile=tables.next_tile,
        tiles=problem.tiles,
        CHUNKS=problem.dim // 64,
        BLOCKS=problem.hidden // 64,
        RECOMPUTE_GATE=problem.recompute_gate,
        PLANE_STAGES=config.plane_stages,
        X_STAGES=config.x_stages,
        STAGING=config.staging,
    )
    options = {"num_warps": 4, "maxnreg": 168, "launch_pdl": True}
    return Launch(finish_hopper_kernel, min(config.num_sms, ceil_div(problem.tiles, 2)), arguments, options)
