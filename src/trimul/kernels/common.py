"""Small pieces that the kernels share."""

import triton
import triton.language as tl

from trimul.problem.constants import HALF_RANGE, MASK_SHARES, TILE
from trimul.runtime.release import interpreting

# Compiled kernels can read only globals that are constexprs, and the interpreter mishandles those.
constant = (lambda value: value) if interpreting() else tl.constexpr
BLOCK = constant(TILE)
SHARES = constant(MASK_SHARES)
CEILING = constant(HALF_RANGE)  # It is also what the output gate holds when fully open.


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
def gated(value: tl.tensor, logit: tl.tensor) -> tl.tensor:
    """value * sigmoid(v), where logit is -v / ln 2: gate weights are packed with that factor."""
    return value / (1.0 + tl.exp2(logit))


@triton.jit
def packed_row(channel: tl.tensor) -> tl.tensor:
    return channel + channel // BLOCK * BLOCK


@triton.jit
def count_tiles(columns: tl.tensor) -> tl.tensor:
    return (columns + (BLOCK - 1)) // BLOCK


@triton.jit
def padded(columns: tl.tensor) -> tl.tensor:
    return count_tiles(columns) * BLOCK


@triton.jit
def locate(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """A tile's line (batch element * rows + row), its first column, and its row and offset in the planes."""
    row_tiles = count_tiles(columns)
    line = tile // row_tiles
    column = (tile - line * row_tiles) * BLOCK
    element = line // rows
    return line, column, line - element * rows, element * row_tiles * BLOCK + column


@triton.jit
def normalise(
    x: tl.tensor, real: tl.tensor, eps: tl.tensor, dtype: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """LayerNorm without weight or bias of the rows at pointers `x`, as a tuple of [rows, CHUNK] pieces.

    Moments are taken about the row's first element. That is exact for a constant row, and a large offset
    cancels before anything is squared.
    """
    CHUNKS: tl.constexpr = (DIM + CHUNK - 1) // CHUNK
    origin = tl.load(x, real, 0.0).to(tl.float32)[:, None]
    pieces: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        columns = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
        piece = tl.load(x[:, None] + columns, real[:, None] & (columns < DIM), 0.0).to(tl.float32) - origin
        if (chunk + 1) * CHUNK > DIM:
            piece = tl.where(columns < DIM, piece, 0.0)
        pieces = pieces + (piece,)
    total = pieces[0]
    squares = pieces[0] * pieces[0]
    for chunk in tl.static_range(1, CHUNKS):
        total += pieces[chunk]
        squares += pieces[chunk] * pieces[chunk]
    rstd, shift = standardise(tl.sum(total, 1), tl.sum(squares, 1), eps, DIM)
    normed: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        normed = normed + ((pieces[chunk] * rstd[:, None] + shift[:, None]).to(dtype),)
    return normed


@triton.jit
def standardise(total: tl.tensor, squares: tl.tensor, eps: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The factor and shift that give values with these sums zero mean and scale variance."""
    mean = total * (1.0 / COUNT)
    rstd = tl.rsqrt(squares * (1.0 / COUNT) - mean * mean + eps)
    return rstd, -mean * rstd
