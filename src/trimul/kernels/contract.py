"""Pass 2: one matrix product for each channel and batch element."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from trimul.kernels.common import BLOCK
from trimul.launch import Launch, Pointer
from trimul.problem import Problem, ceil_div
from trimul.support import interpreting
from trimul.tables import channel_of
from trimul.tiles import ContractTiles


@triton.jit(do_not_specialize=["n", "row_tiles", "steps"])
def contract_kernel(
    left: tl.tensor,
    right: tl.tensor,
    product: tl.tensor,
    n: tl.int32,
    row_tiles: tl.int32,
    steps: tl.int32,
    operand_stride: tl.int64,
    product_stride: tl.int64,
    plane_stride: tl.int64,
    INCOMING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """product[i, j] sums left[i, k] * right[j, k] over k, or if incoming, left[k, i] * right[k, j]."""
    down, across = tl.cdiv(n, ROWS), tl.cdiv(n, COLUMNS)
    pitch = row_tiles * BLOCK
    plane = (tl.program_id(0) // (down * across)).to(tl.int64) * plane_stride
    i = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)
    j = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(steps):
        k = step * DEPTH + tl.arange(0, DEPTH)
        if INCOMING:
            rows = plane + k.to(tl.int64) * operand_stride
            a = tl.load(left + rows[None, :] + i[:, None], (k < n)[None, :] & (i < pitch)[:, None], 0.0)
            b = tl.load(right + rows[:, None] + j[None, :], (k < n)[:, None] & (j < pitch)[None, :], 0.0)
        else:  # The padding of each row holds zeros, so k needs no mask.
            a = tl.load(
                left + plane + i.to(tl.int64)[:, None] * operand_stride + k[None, :], (i < n)[:, None], 0.0
            )
            b = tl.load(
                right + plane + j.to(tl.int64)[None, :] * operand_stride + k[:, None], (j < n)[None, :], 0.0
            )
        total = tl.dot(a, b, total, input_precision="ieee")
    product += plane + i.to(tl.int64)[:, None] * product_stride + j[None, :]
    tl.store(product, total, (i < n)[:, None] & (j < pitch)[None, :])


def plane_stride(problem: Problem) -> int:
    """From one matrix to the next: of the next batch element, or failing that of the next channel."""
    return problem.product.strides[1] // problem.batch


def plan_contract(problem: Problem, tiles: ContractTiles) -> Launch:
    """Called with (planes, product)."""
    per_plane = ceil_div(problem.n, tiles.rows) * ceil_div(problem.n, tiles.columns)
    steps = ceil_div(problem.n, tiles.depth)
    return Launch(
        contract_kernel,
        programs=problem.hidden * problem.batch * per_plane,
        pointers=(Pointer(0), channel_of(problem, 0, problem.padded_hidden), Pointer(1)),
        constants={
            "n": problem.n,
            "row_tiles": problem.row_tiles,
            # Before Triton 3.7, the interpreter cannot loop up to an ordinary argument under NumPy 2.4.
            "steps": tl.constexpr(steps) if interpreting() else steps,
            "operand_stride": problem.planes.strides[0],
            "product_stride": problem.product.strides[0],
            "plane_stride": plane_stride(problem),
            "INCOMING": problem.variant.incoming,
            "ROWS": tiles.rows,
            "COLUMNS": tiles.columns,
            "DEPTH": tiles.depth,
        },
        options={"num_warps": tiles.warps, "num_stages": tiles.stages},
    )


def plan_cublas(problem: Problem, otherwise: Launch) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """The same product through torch.bmm, unless the user has told that to accumulate in float16."""
    side, step, row = problem.product.shape[0], plane_stride(problem), problem.planes.strides[0]
    # An incoming sum runs over rows, and must stop short of the spare ones.
    depth = problem.n if problem.variant.incoming else side
    along, across = (1, row) if problem.variant.incoming else (row, 1)
    count = problem.hidden * problem.batch
    left = (count, side, depth), (step, along, across)
    right = (count, depth, side), (step, across, along), problem.padded_hidden * problem.planes.strides[1]
    out = (count, side, side), (step, problem.product.strides[0], 1)
    settings = torch.backends.cuda.matmul

    def contract(planes: torch.Tensor, product: torch.Tensor) -> None:
        if settings.allow_fp16_accumulation:
            otherwise(planes, product)
        else:
            torch.bmm(planes.as_strided(*left), planes.as_strided(*right), out=product.as_strided(*out))

    return contract
