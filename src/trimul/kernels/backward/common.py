"""Small pieces that the backward kernels share."""

from typing import NamedTuple

import triton
import triton.language as tl

from trimul.kernels.common import BLOCK, DropoutMask, dropout_at, locate, rounded


class Indices(NamedTuple):
    """Indices along one axis: base + offsets. The base is a scalar, which saves registers."""

    offsets: tl.tensor
    exist: tl.tensor
    base: tl.tensor


class PlanePlaces(NamedTuple):
    """Positions in a channel of the planes: at `row`, and at start + offsets in it."""

    offsets: tl.tensor
    exist: tl.tensor
    row: tl.tensor
    start: tl.tensor


class Run(NamedTuple):
    """Consecutive padded positions, in each of the three layouts."""

    by_position: Indices
    in_x: Indices  # The padding does not exist here.
    in_planes: PlanePlaces
    line: tl.tensor  # in x, as in a Place
    columns: tl.tensor


class PlaneArray(NamedTuple):
    start: tl.tensor
    row_stride: tl.tensor
    channel_stride: tl.tensor


class Tile(NamedTuple):
    pointers: tl.tensor
    exist: tl.tensor


@triton.jit
def find_run(first: tl.tensor, n: tl.tensor, positions: tl.tensor, COUNT: tl.constexpr) -> Run:
    """COUNT positions from a multiple of COUNT. Within one tile, their place takes only scalar divisions."""
    steps = tl.arange(0, COUNT)
    if COUNT <= BLOCK:
        place = locate(first // BLOCK, n, n)
        inside = tl.multiple_of(first % BLOCK, COUNT)
        live = first + tl.zeros_like(steps) < positions
        real = live & (steps < n - place.column - inside)
        in_x = Indices(steps, real, place.line.to(tl.int64) * n + place.column + inside)
        places = PlanePlaces(steps, live, place.plane_row.to(tl.int64), place.plane_offset + inside)
        columns = place.column + inside + steps
    else:
        place = locate((first + steps) // BLOCK, n, n)
        inside = steps % BLOCK
        live = first + steps < positions
        pairs = place.line.to(tl.int64) * n + place.column + inside
        in_x = Indices(pairs, live & (place.column + inside < n), 0)
        places = PlanePlaces(inside, live, place.plane_row.to(tl.int64), place.plane_offset)
        columns = place.column + inside
    by_position = Indices(steps, live, first.to(tl.int64))
    return Run(by_position=by_position, in_x=in_x, in_planes=places, line=place.line, columns=columns)


@triton.jit
def within(indices: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Which of STEP indices, from a multiple of STEP, are under COUNT. Often that is known beforehand."""
    if COUNT % STEP == 0:
        return tl.full(indices.shape, True, tl.int1)
    else:
        return indices < COUNT


@triton.jit
def span_of(first: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr) -> Indices:
    """STEP indices from a multiple of STEP, of which those under COUNT exist."""
    indices = first + tl.arange(0, STEP)
    return Indices(indices, within(indices, COUNT, STEP), 0)


@triton.jit
def in_matrix(matrix: tl.tensor, rows: Indices, columns: Indices, STRIDE: tl.constexpr) -> Tile:
    offsets = rows.offsets[:, None] * STRIDE + columns.offsets[None, :]
    return Tile(matrix + rows.base * STRIDE + offsets, rows.exist[:, None] & columns.exist[None, :])


@triton.jit
def in_transposed(matrix: tl.tensor, rows: Indices, columns: Indices, STRIDE: tl.constexpr) -> Tile:
    """As [columns, rows]. Through tl.trans, a load that two mma.sync products share is not prefetched."""
    offsets = rows.offsets[None, :] * STRIDE + columns.offsets[:, None]
    return Tile(matrix + rows.base * STRIDE + offsets, rows.exist[None, :] & columns.exist[:, None])


@triton.jit
def in_planes(planes: PlaneArray, places: PlanePlaces, channels: Indices) -> Tile:
    """A tile of [positions, channels]."""
    pointers = (planes.start + places.row * planes.row_stride + places.start + places.offsets)[:, None]
    pointers += channels.offsets.to(tl.int64)[None, :] * planes.channel_stride
    return Tile(pointers, places.exist[:, None] & channels.exist[None, :])


@triton.jit
def in_vector(vector: tl.tensor, indices: Indices) -> Tile:
    return Tile(vector + indices.base + indices.offsets, indices.exist)


@triton.jit
def load_tile(tile: Tile) -> tl.tensor:
    return tl.load(tile.pointers, tile.exist, 0.0)


@triton.jit
def load_vector(vector: tl.tensor, indices: Indices) -> tl.tensor:
    return load_tile(in_vector(vector, indices))


@triton.jit
def load_dropout(dropout: DropoutMask, run: Run, channels: Indices, WIDTH: tl.constexpr) -> tl.tensor:
    """As float32 [positions, channels], or [positions, 1] if that is the mask's WIDTH."""
    pointers = dropout_at(dropout, run.line, run.columns, WIDTH)[:, None]
    exist = run.in_x.exist[:, None]
    if WIDTH > 1:
        pointers += channels.offsets[None, :]
        exist &= channels.exist[None, :]
    return load_tile(Tile(pointers, exist)).to(tl.float32)


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """As an operand. Tensor cores would truncate float32 to TF32, and shrink every gradient a little."""
    if dtype == tl.float32 and PRECISION == "tf32":
        nearest = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        values = tl.where(values == values, nearest.to(tl.float32, bitcast=True), values)
    return rounded(values, dtype)


@triton.jit
def store_tile(tile: Tile, values: tl.tensor, PRECISION: tl.constexpr) -> None:
    """From float32. With "tf32" they are rounded for a product."""
    tl.store(tile.pointers, narrow(values, tile.pointers.dtype.element_ty, PRECISION), tile.exist)
