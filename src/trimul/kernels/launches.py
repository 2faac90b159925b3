"""From a configuration to its launch: the portable kernels and cuBLAS.

The tensors are named "x", "mask", "dropout", "tables", "normed", "product" and "y", and the weights as in
`Weights`.
"""

import math
from collections.abc import Sequence
from functools import cache, singledispatch
from typing import Any

import torch
import triton.language as tl

from trimul.kernels.common import DROPOUT_STEPS
from trimul.kernels.configs import (
    Config,
    Contract,
    CublasContract,
    Finish,
    NormTiles,
    Pack,
    Project,
    TiledFinish,
    TiledProject,
)
from trimul.kernels.contract import contract_kernel
from trimul.kernels.finish import finish_kernel, finish_tiled_kernel
from trimul.kernels.norms import finish_norm_kernel, project_norm_kernel
from trimul.kernels.pack import pack_kernel
from trimul.kernels.project import project_kernel, project_tiled_kernel
from trimul.problem.constants import HALF_RANGE, TILE
from trimul.problem.gemm import Gemm, Operand, operand_in, product_operand
from trimul.problem.sizes import Problem, ceil_div, power_of_two, round_up
from trimul.problem.tables import lay_out_tables, mask_splits, window_tables
from trimul.problem.weights import INPUTS
from trimul.runtime.launch import NOTHING, Arguments, HostStep, Launch, LaunchList, Pointer, Steps
from trimul.runtime.release import interpreting

NO_DROPOUT = dict(dict.fromkeys(DROPOUT_STEPS, 0), dropout=NOTHING, DROPOUT_WIDTH=0)


@singledispatch
def plan_pass(config: Config, *work: Any) -> Steps:
    """Every implementation of a pass takes the same `work`, and yields its steps."""
    raise TypeError(f"{config} has no kernel here")


def window_corner(problem: Problem, result: bool = False) -> Pointer:
    """The corner of the window in x, or in the result."""
    tensor = problem.variant.target if result else "x"
    start = Pointer(tensor, 0, problem.variant.output if result else problem.dtype)
    return start.plus((problem.window.row * problem.n + problem.window.column) * problem.dim)


def constants(config: Config, kernel: Any) -> Arguments:
    """The fields of a configuration that a kernel takes, under their names in capitals."""
    return {name.upper(): value for name, value in vars(config).items() if name.upper() in kernel.arg_names}


def portable_launch(
    kernel: Any, programs: int, config: Project | Contract | Finish, arguments: Arguments
) -> Launch:
    options = {"num_warps": config.warps, "num_stages": config.stages}
    return Launch(kernel, programs, constants(config, kernel) | arguments, options)


def norm_alone(kernel: Any, tiles: int, config: NormTiles, arguments: Arguments) -> Launch:
    arguments = dict(arguments, POSITIONS=config.positions)
    return Launch(kernel, tiles * TILE // config.positions, arguments, {"num_warps": config.warps})


def window_sizes(problem: Problem) -> Arguments:
    return dict(n=problem.n, rows=problem.window.rows, columns=problem.window.columns)


def window_arguments(problem: Problem, *tables: str) -> Arguments:
    """What every project and finish takes, and these tables."""
    named = window_tables(problem).named("mask_scale", *tables)
    return dict(named | window_sizes(problem), eps=problem.variant.eps)


def dropout_arguments(problem: Problem) -> Arguments:
    """The dropout mask, from the corner of the window."""
    if (dropout := problem.variant.dropout) is None:
        return dict(NO_DROPOUT)
    width = problem.dim if dropout.by_channel else 1
    columns = problem.n if dropout.by_column else 1
    rows = problem.height if dropout.by_row else 1
    row_step = columns if dropout.by_row else 0
    column_step = 1 if dropout.by_column else 0
    corner = problem.window.row * row_step + problem.window.column * column_step
    return dict(
        dropout=Pointer("dropout", 0, dropout.dtype).plus(corner * width),
        dropout_batch_step=rows * columns if dropout.by_batch else 0,
        dropout_row_step=row_step,
        dropout_column_step=column_step,
        DROPOUT_WIDTH=width,
    )


def project_arguments(problem: Problem) -> Arguments:
    named = window_arguments(problem, "input_affine", "mask", "mask_amax")
    bias = window_tables(problem).bias if problem.biased else NOTHING
    return dict(named, x=window_corner(problem), bias=bias, mask_splits=mask_splits(problem))


@plan_pass.register
def plan_pack(config: Pack, problem: Problem, strides: Sequence[int], swap: bool) -> Steps:
    """For a mask with these strides, or None. With `swap`, left and right change places."""
    tables = lay_out_tables(problem)
    batch_stride, row_stride, column_stride = strides
    x_bytes = problem.batch * problem.height * problem.n * problem.dim * problem.dtype.itemsize
    arguments: Arguments = dict(
        **{name: Pointer(name) for name in INPUTS},
        **tables.named("input_affine", "projection", "bias", "output", "output_affine", "product_affine"),
        packed_mask=tables.mask,
        mask_amax=tables.mask_amax,
        n=problem.n,
        height=problem.height,
        batch_stride=batch_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        mask_splits=mask_splits(problem),
        pages=min(config.prefetch, x_bytes) // 4096,
        swap=int(swap),
        limit=math.sqrt(HALF_RANGE / problem.n),  # N products of two such values still fit.
        DIM=problem.dim,
        HIDDEN=problem.hidden,
        SPAN=power_of_two(max(problem.padded_dim, problem.padded_hidden)),
        GATE_LAST=problem.variant.gate_last,
        **constants(config, pack_kernel),
    )
    weight_rows = problem.projection_rows - 3 * problem.padded_hidden + problem.padded_dim
    programs = weight_rows // config.rows + problem.batch * mask_splits(problem)
    options = dict(launch_pdl=True, num_warps=1) if config.dependent else {}  # One warp needs no barriers.
    yield Launch(pack_kernel, programs, arguments, options)


@plan_pass.register
def plan_project(config: Project, problem: Problem, planes: str) -> Steps:
    row_stride, channel_stride, _ = problem.planes.strides
    arguments = dict(
        project_arguments(problem),
        planes=operand_in(planes, problem).start,
        right=NOTHING,
        weights=window_tables(problem).projection,
        row_stride=row_stride,
        channel_stride=channel_stride,
        DIM=problem.dim,
        OPERANDS=problem.operand_channels,
        GATES=problem.stored_gates,
    )
    programs = problem.batch * ceil_div(problem.tiles // problem.batch * TILE, config.positions)
    yield portable_launch(project_kernel, programs, config, arguments)


@plan_pass.register
def plan_tiled_project(config: TiledProject, problem: Problem, planes: str) -> Steps:
    tables = window_tables(problem)
    row_stride, channel_stride, _ = problem.planes.strides
    slab = problem.slab or problem.tiles
    for first_tile in range(0, problem.tiles, slab):
        tiles = min(slab, problem.tiles - first_tile)
        shared = dict(
            window_sizes(problem),
            normed=Pointer("normed", 0, problem.operand),
            mask_scale=tables.mask_scale,
            first_tile=first_tile,
        )
        norm = dict(
            shared | tables.named("input_affine", "mask_amax"),
            x=window_corner(problem),
            mask_splits=mask_splits(problem),
            eps=problem.variant.eps,
            DIM=problem.dim,
        )
        yield norm_alone(project_norm_kernel, tiles, config.norm, norm)
        product = dict(
            shared,
            planes=operand_in(planes, problem).start,
            right=NOTHING,
            weights=tables.projection,
            bias=tables.bias if problem.biased else NOTHING,
            mask=tables.mask,
            tiles=tiles,
            row_stride=row_stride,
            channel_stride=channel_stride,
            PADDED_DIM=problem.padded_dim,
            OPERANDS=problem.operand_channels,
            GATES=problem.stored_gates,
        )
        across = problem.projection_steps * TILE // config.channels
        programs = ceil_div(tiles * TILE, config.positions) * across
        yield portable_launch(project_tiled_kernel, programs, config, product)


def loop_count(count: int) -> object:
    """Before Triton 3.7, the interpreter cannot loop up to an ordinary argument under NumPy 2.4."""
    return tl.constexpr(count) if interpreting() else count


@plan_pass.register
def plan_contract(config: Contract, gemm: Gemm) -> Steps:
    arguments: Arguments = dict(
        rows=gemm.rows,
        columns=gemm.columns,
        depth=gemm.depth,
        steps=loop_count(ceil_div(gemm.depth, config.depth)),
        LEFT_TRANSPOSED=gemm.left.transposed,
        RIGHT_TRANSPOSED=gemm.right.transposed,
    )
    for name, operand in gemm.operands.items():
        step, stride = gemm.strides(operand)
        arguments |= {name: operand.start, f"{name}_step": step, f"{name}_stride": stride}
    per_matrix = ceil_div(gemm.rows, config.rows) * ceil_div(gemm.columns, config.columns)
    yield portable_launch(contract_kernel, gemm.channels * gemm.batch * per_matrix, config, arguments)


@plan_pass.register
def plan_cublas(config: CublasContract, gemm: Gemm) -> Steps:
    """Each buffer must begin its storage."""
    count = gemm.channels * gemm.batch
    rows = round_up(gemm.rows, 8)
    columns = round_up(gemm.columns, 8)
    # A sum down both operands must stop short of the spare rows.
    depth = gemm.depth if gemm.left.transposed and gemm.right.transposed else round_up(gemm.depth, 8)

    def view(operand: Operand, height: int, width: int, turned: bool) -> tuple[Any, ...]:
        step, stride = gemm.strides(operand)
        strides = (step, 1, stride) if turned else (step, stride, 1)
        return (count, height, width), strides, operand.start.element

    a = view(gemm.left, rows, depth, gemm.left.transposed)
    b = view(gemm.right, depth, columns, not gemm.right.transposed)
    c = view(gemm.out, rows, columns, False)
    names = [operand.start.tensor for operand in gemm.operands.values()]
    settings = torch.backends.cuda.matmul
    distinct = list(dict.fromkeys(names))  # Left and right may lie in one buffer.
    ours = cache(lambda device: LaunchList(plan_pass(config.otherwise, gemm), distinct, {}, (), device))

    def contract(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        if settings.allow_fp16_accumulation:
            by_name = dict(zip(names, (left, right, out), strict=True))
            ours(out.device)(*by_name.values())
        else:
            torch.bmm(left.as_strided(*a), right.as_strided(*b), out=out.as_strided(*c))

    yield HostStep(contract, names)


def outputs_at_once(config: Finish, problem: Problem) -> int:
    return math.gcd(config.outputs, problem.padded_dim)


def result_arguments(config: Finish, problem: Problem) -> Arguments:
    """What both finishes take for their products and their result."""
    tables = lay_out_tables(problem)
    gate_row = 4 * problem.padded_hidden
    return dict(
        window_sizes(problem) | dropout_arguments(problem),
        residual=window_corner(problem) if problem.variant.residual else NOTHING,
        y=window_corner(problem, result=True),
        weights=tables.output,
        gate_weights=tables.projection.plus(gate_row * problem.padded_dim),
        gate_bias=tables.bias.plus(gate_row) if problem.biased else NOTHING,
        output_affine=tables.output_affine,
        DIM=problem.dim,
        IN_PLACE=problem.variant.in_place,
        OUTPUTS=outputs_at_once(config, problem),
    )


@plan_pass.register
def plan_finish(config: Finish, problem: Problem, planes: str) -> Steps:
    product = product_operand(problem)
    product_stride, product_channel_stride, _ = product.planes.strides
    gate = operand_in(planes, problem, problem.operand_channels)
    gate_stride, gate_channel_stride, _ = gate.planes.strides
    arguments = dict(
        window_arguments(problem, "input_affine", "product_affine") | result_arguments(config, problem),
        product=product.start,
        gate=NOTHING if problem.recompute_gate else gate.start,
        x=window_corner(problem) if problem.recompute_gate else NOTHING,
        product_stride=product_stride,
        product_channel_stride=product_channel_stride,
        gate_stride=gate_stride,
        gate_channel_stride=gate_channel_stride,
        HIDDEN=problem.hidden,
        HIDDEN_SPAN=power_of_two(problem.padded_hidden),
        GATE_LAST=problem.variant.gate_last,
    )
    yield portable_launch(finish_kernel, problem.tiles * TILE // config.positions, config, arguments)


@plan_pass.register
def plan_tiled_finish(config: TiledFinish, problem: Problem, planes: str) -> Steps:
    normed_product = Pointer(planes, 0, problem.operand)  # The contraction has spent the planes.
    row_stride, channel_stride, _ = problem.product.strides
    norm = dict(
        window_tables(problem).named("product_affine", "mask_scale"),
        product=product_operand(problem).start,
        normed=normed_product,
        rows=problem.window.rows,
        columns=problem.window.columns,
        row_stride=row_stride,
        channel_stride=channel_stride,
        eps=problem.variant.eps,
        HIDDEN=problem.hidden,
        HIDDEN_SPAN=power_of_two(problem.padded_hidden),
    )
    yield norm_alone(finish_norm_kernel, problem.tiles, config.norm, norm)
    products = dict(
        result_arguments(config, problem),
        normed_x=Pointer("normed", 0, problem.operand),
        normed_product=normed_product,
        tiles=problem.tiles,
        PADDED_HIDDEN=problem.padded_hidden,
    )
    across = problem.padded_dim // outputs_at_once(config, problem)
    programs = ceil_div(problem.tiles * TILE, config.positions) * across
    yield portable_launch(finish_tiled_kernel, programs, config, products)
