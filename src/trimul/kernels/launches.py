"""From a configuration to its launch: the portable kernels and cuBLAS.

The tensors are named "x", "mask", "tables", "product" and "y", and the weights as in `Weights`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from trimul.kernels.configs import Config, Contract, CublasContract, Finish, Pack, Project
from trimul.kernels.contract import contract_kernel
from trimul.kernels.finish import finish_kernel
from trimul.kernels.pack import pack_kernel
from trimul.kernels.project import project_kernel
from trimul.problem.constants import HALF_RANGE, TILE
from trimul.problem.gemm import Gemm, Operand, operand_in
from trimul.problem.sizes import Problem, ceil_div, power_of_two, round_up
from trimul.problem.tables import lay_out_tables, mask_shares, window_tables
from trimul.problem.weights import Weights
from trimul.runtime.launch import NOTHING, HostStep, Launch, LaunchList, Pointer, Step
from trimul.runtime.release import interpreting


@functools.singledispatch
def plan_pass(config: Config, *work: Any) -> Step:
    """Every implementation of a pass takes the same `work`."""
    raise TypeError(f"{config} has no kernel here")


def point_at_weights(weights: Weights, swap: bool = False) -> dict[str, Pointer]:
    """The weights where they lie. With `swap`, left and right change places."""
    pointers = {name: Pointer(name) for name in Weights._fields}
    for part in ("", "_gate", "_bias", "_gate_bias"):
        left, right = f"left{part}", f"right{part}"
        if weights.right is None and (both := getattr(weights, left)) is not None:
            pointers[right] = Pointer(left, both.nbytes // 2, both.dtype)
        if swap:
            pointers[left], pointers[right] = pointers[right], pointers[left]
    return pointers


def window_corner(problem: Problem, result: bool = False) -> Pointer:
    """The corner of the window in x, or in the result."""
    tensor = problem.variant.target if result else "x"
    start = Pointer(tensor, 0, problem.variant.output if result else problem.dtype)
    return start.plus((problem.window.row * problem.n + problem.window.column) * problem.dim)


def window_arguments(problem: Problem) -> dict[str, Any]:
    """What every project and finish takes."""
    window = problem.window
    return {"n": problem.n, "rows": window.rows, "columns": window.columns, "eps": problem.variant.eps}


def project_arguments(problem: Problem) -> dict[str, Any]:
    tables = window_tables(problem)
    named = tables.named("input_affine", "mask", "mask_amax", "mask_scale")
    named |= {"x": window_corner(problem), "bias": tables.bias if problem.biased else NOTHING}
    return window_arguments(problem) | named | {"shares": mask_shares(problem)}


def finish_arguments(problem: Problem) -> dict[str, Any]:
    return window_arguments(problem) | lay_out_tables(problem).named(
        "output_affine", "product_affine", "mask_scale"
    )


@plan_pass.register
def plan_pack(config: Pack, problem: Problem, weights: Weights, strides: Sequence[int], swap: bool) -> Launch:
    """For weights stored as these are, and a mask with these strides or None."""
    tables = lay_out_tables(problem)
    arguments = dict(
        **point_at_weights(weights, swap),
        **tables.named(
            "input_affine", "projection", "bias", "output", "output_affine", "product_affine", "mask_amax"
        ),
        **dict(zip(("batch_stride", "row_stride", "column_stride"), strides, strict=True)),
        mask=Pointer("mask"),
        packed_mask=tables.mask,
        n=problem.n,
        height=problem.height,
        shares=mask_shares(problem),
        limit=math.sqrt(HALF_RANGE / problem.n),  # n products of two such values still fit.
        DIM=problem.dim,
        HIDDEN=problem.hidden,
        GATE_LAST=problem.variant.gate_last,
        SPAN=power_of_two(max(problem.padded_dim, problem.padded_hidden)),
        ROWS=config.rows,
        DEPENDENT=config.dependent,
    )
    weight_rows = problem.projection_rows - 3 * problem.padded_hidden + problem.padded_dim
    programs = weight_rows // config.rows + problem.batch * mask_shares(problem)
    return Launch(pack_kernel, programs, arguments, {"launch_pdl": True} if config.dependent else {})


@plan_pass.register
def plan_project(config: Project, problem: Problem, planes: str) -> Launch:
    arguments = dict(
        **project_arguments(problem),
        planes=Pointer(planes, 0, problem.plane_dtype),
        weights=window_tables(problem).projection,
        row_stride=problem.planes.strides[0],
        channel_stride=problem.planes.strides[1],
        DIM=problem.dim,
        OPERANDS=problem.operand_channels,
        GATES=problem.stored_gates,
        CHUNK=config.chunk,
        POSITIONS=config.positions,
        CHANNELS=math.gcd(config.channels, problem.operand_channels, problem.stored_gates),
        PRECISION=config.precision,
    )
    options = {"num_warps": config.warps, "num_stages": config.stages}
    programs = problem.batch * ceil_div(problem.tiles // problem.batch * TILE, config.positions)
    return Launch(project_kernel, programs, arguments, options)


def loop_count(count: int) -> object:
    """Before Triton 3.7, the interpreter cannot loop up to an ordinary argument under NumPy 2.4."""
    return tl.constexpr(count) if interpreting() else count


@plan_pass.register
def plan_contract(config: Contract, gemm: Gemm) -> Launch:
    arguments: dict[str, Any] = dict(
        rows=gemm.rows,
        columns=gemm.columns,
        depth=gemm.depth,
        steps=loop_count(ceil_div(gemm.depth, config.depth)),
        LEFT_TRANSPOSED=gemm.left.transposed,
        RIGHT_TRANSPOSED=gemm.right.transposed,
        PRECISION=config.precision,
        ROWS=config.rows,
        COLUMNS=config.columns,
        DEPTH=config.depth,
    )
    for name, operand in gemm.operands.items():
        step, stride = gemm.strides(operand)
        arguments |= {name: operand.start, f"{name}_step": step, f"{name}_stride": stride}
    per_matrix = ceil_div(gemm.rows, config.rows) * ceil_div(gemm.columns, config.columns)
    options = {"num_warps": config.warps, "num_stages": config.stages}
    return Launch(contract_kernel, gemm.channels * gemm.batch * per_matrix, arguments, options)


@plan_pass.register
def plan_cublas(config: CublasContract, gemm: Gemm) -> HostStep:
    """Each buffer must begin its storage."""
    count, rows, columns = gemm.channels * gemm.batch, round_up(gemm.rows, 8), round_up(gemm.columns, 8)
    # A sum down both operands must stop short of the spare rows.
    depth = gemm.depth if gemm.left.transposed and gemm.right.transposed else round_up(gemm.depth, 8)

    def view(operand: Operand, height: int, width: int, turned: bool) -> tuple[Any, ...]:
        step, stride = gemm.strides(operand)
        return (
            (count, height, width),
            (step, 1, stride) if turned else (step, stride, 1),
            operand.start.element,
        )

    a = view(gemm.left, rows, depth, gemm.left.transposed)
    b = view(gemm.right, depth, columns, not gemm.right.transposed)
    c = view(gemm.out, rows, columns, False)
    names, settings = [operand.start.tensor for operand in gemm.operands.values()], torch.backends.cuda.matmul
    ours = functools.cache(
        lambda device: LaunchList([plan_pass(config.otherwise, gemm)], names, {}, (), device)
    )

    def contract(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        if settings.allow_fp16_accumulation:
            ours(out.device)(left, right, out)
        else:
            torch.bmm(left.as_strided(*a), right.as_strided(*b), out=out.as_strided(*c))

    return HostStep(contract, names)


@plan_pass.register
def plan_finish(config: Finish, problem: Problem, planes: str) -> Launch:
    arguments = dict(
        **finish_arguments(problem),
        product=Pointer("product", 0, problem.plane_dtype),
        gate=operand_in(planes, problem, problem.operand_channels).start,
        y=window_corner(problem, result=True),
        weights=lay_out_tables(problem).output,
        product_stride=problem.product.strides[0],
        gate_stride=problem.planes.strides[0],
        product_channel_stride=problem.product.strides[1],
        gate_channel_stride=problem.planes.strides[1],
        DIM=problem.dim,
        HIDDEN=problem.hidden,
        HIDDEN_SPAN=power_of_two(problem.padded_hidden),
        POSITIONS=config.positions,
        OUTPUTS=math.gcd(config.outputs, problem.padded_dim),
        GATE_LAST=problem.variant.gate_last,
        ADD=problem.variant.add,
        PRECISION=config.precision,
    )
    options = {"num_warps": config.warps, "num_stages": config.stages}
    return Launch(finish_kernel, problem.tiles * TILE // config.positions, arguments, options)
