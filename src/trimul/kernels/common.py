"""Small pieces that the kernels share."""

from typing import NamedTuple

import triton
import triton.language as tl

from trimul.problem.constants import (
    HALF_RANGE,
    MAX_MASK_SPLITS,
    TILE,
    InputAffine,
    Moment,
    OutputAffine,
    ProductAffine,
)
from trimul.runtime.release import interpreting

# Compiled kernels can read only globals that are constexprs, and the interpreter mishandles those.
constant = (lambda value: value) if interpreting() else tl.constexpr
BLOCK = constant(TILE)
MAX_SPLITS = constant(MAX_MASK_SPLITS)
CEILING = constant(HALF_RANGE)  # It is also what the output gate holds when fully open.
INTERPRETED = constant(interpreting())

DROPOUT_STEPS = ("dropout_batch_step", "dropout_row_step", "dropout_column_step")

# The rows of the tables
INPUT_GAMMA = constant(InputAffine.GAMMA.value)
INPUT_BETA = constant(InputAffine.BETA.value)
PRODUCT_SCALE = constant(ProductAffine.SCALE.value)
PRODUCT_GAMMA = constant(ProductAffine.GAMMA.value)
PRODUCT_BETA = constant(ProductAffine.BETA.value)
LEFT_SCALE = constant(ProductAffine.LEFT_SCALE.value)
RIGHT_SCALE = constant(ProductAffine.RIGHT_SCALE.value)
OUTPUT_SCALE = constant(OutputAffine.SCALE.value)
OUTPUT_BIAS = constant(OutputAffine.BIAS.value)
PIVOT = constant(Moment.PIVOT.value)
RSTD = constant(Moment.RSTD.value)
SHIFT = constant(Moment.SHIFT.value)
MOMENTS = constant(len(Moment))


class Place(NamedTuple):
    """Where a tile of positions starts."""

    line: tl.tensor  # in x: batch element * rows + row
    column: tl.tensor
    plane_row: tl.tensor
    plane_offset: tl.tensor  # in that row of a channel


class Positions(NamedTuple):
    """Consecutive positions, counted with their rows' padding. Each has its tile's `Place`."""

    line: tl.tensor
    column: tl.tensor
    plane_row: tl.tensor
    plane_offset: tl.tensor
    element: tl.tensor  # of the batch
    inside: tl.tensor  # its own place in that tile
    live: tl.tensor  # It is in the planes, if only as padding.
    real: tl.tensor  # It is in x too.


class DropoutMask(NamedTuple):
    """Its steps count its own positions, and are 0 along an axis that shares it."""

    start: tl.tensor
    batch_step: tl.tensor
    row_step: tl.tensor
    column_step: tl.tensor
    rows: tl.tensor  # of the window, in each batch element


class RowStats(NamedTuple):
    """(row - pivot) * rstd + shift is the standardised row. Each is [rows, 1]."""

    rstd: tl.tensor
    shift: tl.tensor


@triton.jit
def pdl_wait() -> None:
    """With `launch_pdl` a kernel starts while the last is ending. Wait for that one, and admit the next."""
    PTX: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
    tl.inline_asm_elementwise(PTX, "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def scale_above(magnitude: tl.tensor) -> tl.tensor:
    """The least power of two that is at least `magnitude`, kept within 2^-100 and 2^100."""
    bits = magnitude.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    bits = tl.minimum(tl.maximum(bits, (127 - 100) << 23), (127 + 100) << 23)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def reciprocal(scale: tl.tensor) -> tl.tensor:
    """The exact reciprocal of a power of two."""
    return (0x7F000000 - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def rounded(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter would truncate.
        nudged = (values.to(tl.int32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True)
        values = tl.where(values == values, nudged, values)
    return values.to(dtype)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED or a.dtype != b.dtype:  # The interpreter cannot multiply in bfloat16.
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def half_matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Of 16-bit operands, for which there is no precision to choose."""
    return matmul(a, b, acc, "ieee")


@triton.jit
def gated(value: tl.tensor, logit: tl.tensor) -> tl.tensor:
    """value * sigmoid(v), where logit is -v / ln 2: gate weights are packed with that factor."""
    root = tl.rsqrt(1.0 + tl.exp2(logit))  # Squaring this is cheaper than dividing.
    return value * root * root


@triton.jit
def packed_row(channel: tl.tensor) -> tl.tensor:
    """The row of the packed projection that gives an operand's channel. Its gate's row is BLOCK later."""
    return channel + channel // BLOCK * BLOCK


@triton.jit
def padded(columns: tl.tensor) -> tl.tensor:
    return (columns + (BLOCK - 1)) // BLOCK * BLOCK


@triton.jit
def locate(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr = BLOCK) -> Place:
    """Tiles are WIDTH positions long, and are counted along the rows of each batch element in turn."""
    row_tiles = (columns + (WIDTH - 1)) // WIDTH
    line = tile // row_tiles
    column = (tile - line * row_tiles) * WIDTH
    element = line // rows
    return Place(line, column, line - element * rows, element * padded(columns) + column)


@triton.jit
def locate_positions(
    first: tl.tensor, rows: tl.tensor, columns: tl.tensor, COUNT: tl.constexpr, tiles: tl.tensor = None
) -> Positions:
    """COUNT positions that lie in one tile, or fill two. With `tiles`, only so many tiles are live.

    It divides scalars alone, since a vector's division would be repeated for each row that a thread holds.
    """
    tl.static_assert(COUNT <= 2 * BLOCK)
    steps = tl.arange(0, COUNT)
    tile = first // BLOCK
    place = locate(tile, rows, columns)
    lines = place.line + tl.zeros_like(steps)
    starts = place.column + tl.zeros_like(steps)
    elements = place.line // rows + tl.zeros_like(steps)
    if COUNT > BLOCK:  # With tl.where here, Triton 3.9 would load and store the planes one value at a time.
        second = steps // BLOCK
        following = locate(tile + 1, rows, columns)
        lines += second * (following.line - place.line)
        starts += second * (following.column - place.column)
        elements += second * (following.line // rows - place.line // rows)
    inside = steps % BLOCK
    if COUNT < BLOCK:
        inside += tl.multiple_of(first % BLOCK, COUNT)
    live = tl.full([COUNT], True, tl.int1)
    if tiles is not None:
        live = tile + steps // BLOCK < tiles
    return Positions(
        line=lines,
        column=starts,
        plane_row=lines - elements * rows,
        plane_offset=elements * padded(columns) + starts,
        element=elements,
        inside=inside,
        live=live,
        real=live & (inside < columns - starts),
    )


@triton.jit
def rows_in_x(x: tl.tensor, at: Positions, n: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return x + (at.line.to(tl.int64) * n + at.column) * DIM + at.inside * DIM


@triton.jit
def plane_offsets(at: Positions, row_stride: tl.tensor) -> tl.tensor:
    return at.plane_row.to(tl.int64) * row_stride + at.plane_offset + at.inside


@triton.jit
def dropout_line(dropout: DropoutMask, line: tl.tensor) -> tl.tensor:
    """The mask's position for the first column of this line of x."""
    element = line // dropout.rows
    return element * dropout.batch_step + (line - element * dropout.rows) * dropout.row_step


@triton.jit
def dropout_at(dropout: DropoutMask, line: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Pointers to the mask for these positions of x. It has WIDTH values for each: 1, or x's channels."""
    start = dropout_line(dropout, line)
    return dropout.start + (start + column * dropout.column_step).to(tl.int64) * WIDTH


@triton.jit
def median(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def stats_of_sums(sums: tl.tensor, squares: tl.tensor, eps: tl.tensor, COUNT: tl.constexpr) -> RowStats:
    """From the sums of each row's COUNT values and of their squares.

    The sums are taken about a *pivot* in the midst of the row. That is exact for a constant row, and a large
    offset cancels before anything is squared. An outlier as the pivot would cost the variance 7 bits.
    """
    mean = sums * (1.0 / COUNT)
    rstd = tl.rsqrt(squares * (1.0 / COUNT) - mean * mean + eps)
    return RowStats(rstd=rstd[:, None], shift=(-mean * rstd)[:, None])


@triton.jit
def row_stats(centred: tl.tuple, eps: tl.tensor, COUNT: tl.constexpr) -> RowStats:
    """From blocks of columns that have had a pivot taken off."""
    sums = centred[0]
    squares = centred[0] * centred[0]
    for block in tl.static_range(1, len(centred)):
        sums += centred[block]
        squares += centred[block] * centred[block]
    return stats_of_sums(tl.sum(sums, 1), tl.sum(squares, 1), eps, COUNT)


@triton.jit
def apply_norm(centred: tl.tensor, stats: RowStats, gamma: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return (centred * stats.rstd + stats.shift) * gamma + beta
