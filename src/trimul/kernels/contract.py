"""Pass 2: one matrix product for each channel and batch element."""

import triton
import triton.language as tl

from trimul.kernels.common import matmul, padded, rounded


@triton.jit
def load_operand(
    matrix: tl.tensor,
    stride: tl.tensor,
    lines: tl.tensor,
    k: tl.tensor,
    line_count: tl.tensor,
    depth: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """A matrix's rows are padded with zeros, so the bound along them is a multiple of the tile."""
    if TRANSPOSED:
        pointers = matrix + k.to(tl.int64) * stride + lines
        return tl.load(pointers, (k < depth) & (lines < padded(line_count)), 0.0)
    else:
        return tl.load(matrix + lines.to(tl.int64) * stride + k, lines < line_count, 0.0)


@triton.jit(do_not_specialize=["rows", "columns", "depth", "steps"])
def contract_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    # One product's sizes
    rows: tl.int32,
    columns: tl.int32,
    depth: tl.int32,
    steps: tl.int32,  # of DEPTH
    # Each array's step to the next matrix, and stride to the next row
    left_step: tl.int64,
    left_stride: tl.int64,
    right_step: tl.int64,
    right_stride: tl.int64,
    out_step: tl.int64,
    out_stride: tl.int64,
    LEFT_TRANSPOSED: tl.constexpr,
    RIGHT_TRANSPOSED: tl.constexpr,
    # A program's tile
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    down = tl.cdiv(rows, ROWS)
    across = tl.cdiv(columns, COLUMNS)
    matrix = (tl.program_id(0) // (down * across)).to(tl.int64)
    left += matrix * left_step
    right += matrix * right_step
    i = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(steps):
        k = step * DEPTH + tl.arange(0, DEPTH)
        a = load_operand(left, left_stride, i, k[None, :], rows, depth, LEFT_TRANSPOSED)
        b = load_operand(right, right_stride, j, k[:, None], columns, depth, RIGHT_TRANSPOSED)
        acc = matmul(a, b, acc, PRECISION)
    out += matrix * out_step + i.to(tl.int64) * out_stride + j
    tl.store(out, rounded(acc, out.dtype.element_ty), (i < rows) & (j < padded(columns)))
