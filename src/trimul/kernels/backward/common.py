"""Small pieces that the backward kernels share."""

import triton
import triton.language as tl

from trimul.kernels.common import BLOCK, locate, rounded


@triton.jit
def find_run(first: tl.tensor, n: tl.tensor, positions: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """COUNT padded positions from a multiple of COUNT, as (by position, in x, in planes, real).

    The first three each end with a mask of the positions that are there. Real ones are not padding.
    """
    steps = first + tl.arange(0, COUNT)
    if COUNT <= BLOCK:  # One division serves them all.
        line, column, row, offset = locate(first // BLOCK, n, n)
        along = first % BLOCK + tl.arange(0, COUNT)
        live = first + tl.zeros([COUNT], tl.int32) < positions
    else:
        line, column, row, offset = locate(steps // BLOCK, n, n)
        along, live = steps % BLOCK, steps < positions
    real = live & (column + along < n)
    in_x = (line.to(tl.int64) * n + column + along, real)
    return (steps.to(tl.int64), live), in_x, (row.to(tl.int64), offset + along, live), real


@triton.jit
def within(indices: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Which of STEP indices, from a multiple of STEP, are under COUNT. Often that is known beforehand."""
    if COUNT % STEP == 0:
        return tl.full(indices.shape, True, tl.int1)
    else:
        return indices < COUNT


@triton.jit
def span_of(first: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """STEP indices from a multiple of STEP, and which of them are under COUNT."""
    indices = first + tl.arange(0, STEP)
    return indices, within(indices, COUNT, STEP)


@triton.jit
def in_matrix(matrix: tl.tensor, rows: tl.tuple, columns: tl.tuple, STRIDE: tl.constexpr) -> tl.tuple:
    """A *tile*: [rows, columns] of pointers, and their mask. Each side is indices and a mask."""
    return matrix + rows[0][:, None] * STRIDE + columns[0][None, :], rows[1][:, None] & columns[1][None, :]


@triton.jit
def in_planes(planes: tl.tuple, places: tl.tuple, channels: tl.tuple) -> tl.tuple:
    """A tile of [positions, channels]."""
    start, row_stride, channel_stride = planes
    row, offset, live = places
    pointers = (
        start + (row * row_stride + offset)[:, None] + channels[0].to(tl.int64)[None, :] * channel_stride
    )
    return pointers, live[:, None] & channels[1][None, :]


@triton.jit
def load_tile(tile: tl.tuple) -> tl.tensor:
    return tl.load(tile[0], tile[1], 0.0)


@triton.jit
def load_vector(vector: tl.tensor, indices: tl.tuple) -> tl.tensor:
    return tl.load(vector + indices[0], indices[1], 0.0)


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """As an operand. Tensor cores would truncate float32 to TF32, and shrink every gradient a little."""
    if dtype == tl.float32 and PRECISION == "tf32":
        nearest = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        values = tl.where(values == values, nearest.to(tl.float32, bitcast=True), values)
    return rounded(values, dtype)


@triton.jit
def store_tile(tile: tl.tuple, values: tl.tensor, PRECISION: tl.constexpr) -> None:
    """From float32. With "tf32" they are rounded for a product."""
    tl.store(tile[0], narrow(values, tile[0].dtype.element_ty, PRECISION), tile[1])
