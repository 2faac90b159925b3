"""Small pieces that the backward kernels share.

*Indices* are (offsets, which of them exist, a base that is added to all). A *tile* is (pointers, their mask).
"""

import triton
import triton.language as tl

from trimul.kernels.common import BLOCK, locate, rounded


@triton.jit
def find_run(first: tl.tensor, n: tl.tensor, positions: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """COUNT padded positions from a multiple of COUNT: (indices by position, indices in x, places in planes).

    The mask of those in x leaves out the padding. What a whole run has in common stays a scalar, which saves
    registers and divisions.
    """
    steps = tl.arange(0, COUNT)
    if COUNT <= BLOCK:
        line, column, row, offset = locate(first // BLOCK, n, n)
        inside, live = tl.multiple_of(first % BLOCK, COUNT), first + tl.zeros_like(steps) < positions
        in_x = (steps, live & (steps < n - column - inside), line.to(tl.int64) * n + column + inside)
        places = (steps, live, row.to(tl.int64), offset + inside)
    else:
        line, column, row, offset = locate((first + steps) // BLOCK, n, n)
        inside, live = steps % BLOCK, first + steps < positions
        in_x = (line.to(tl.int64) * n + column + inside, live & (column + inside < n), 0)
        places = (inside, live, row.to(tl.int64), offset)
    return (steps, live, first.to(tl.int64)), in_x, places


@triton.jit
def within(indices: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Which of STEP indices, from a multiple of STEP, are under COUNT. Often that is known beforehand."""
    if COUNT % STEP == 0:
        return tl.full(indices.shape, True, tl.int1)
    else:
        return indices < COUNT


@triton.jit
def span_of(first: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """STEP indices from a multiple of STEP, of which those under COUNT exist."""
    indices = first + tl.arange(0, STEP)
    return indices, within(indices, COUNT, STEP), 0


@triton.jit
def in_matrix(matrix: tl.tensor, rows: tl.tuple, columns: tl.tuple, STRIDE: tl.constexpr) -> tl.tuple:
    offsets = rows[0][:, None] * STRIDE + columns[0][None, :]
    return matrix + rows[2] * STRIDE + offsets, rows[1][:, None] & columns[1][None, :]


@triton.jit
def in_planes(planes: tl.tuple, places: tl.tuple, channels: tl.tuple) -> tl.tuple:
    """A tile of [positions, channels]."""
    start, row_stride, channel_stride = planes
    steps, live, row, offset = places
    pointers = (start + row * row_stride + offset + steps)[:, None]
    return pointers + channels[0].to(tl.int64)[None, :] * channel_stride, live[:, None] & channels[1][None, :]


@triton.jit
def in_vector(vector: tl.tensor, indices: tl.tuple) -> tl.tuple:
    return vector + indices[2] + indices[0], indices[1]


@triton.jit
def load_tile(tile: tl.tuple) -> tl.tensor:
    return tl.load(tile[0], tile[1], 0.0)


@triton.jit
def load_vector(vector: tl.tensor, indices: tl.tuple) -> tl.tensor:
    return load_tile(in_vector(vector, indices))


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
