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
INTERPRETED = constant(interpreting())


@triton.jit
def follow_last_kernel() -> None:
    """With `launch_pdl` a kernel starts while the last is ending. Wait for that one, and admit the next."""
    text: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0"
    tl.inline_asm_elementwise(text, "=r", [], dtype=tl.int32, is_pure=False, pack=1)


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
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED or a.dtype != b.dtype:  # The interpreter cannot multiply in bfloat16.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def gated(value: tl.tensor, logit: tl.tensor) -> tl.tensor:
    """value * sigmoid(v), where logit is -v / ln 2: gate weights are packed with that factor."""
    root = tl.rsqrt(1.0 + tl.exp2(logit))  # Squaring this is cheaper than dividing.
    return value * root * root


@triton.jit
def packed_row(channel: tl.tensor) -> tl.tensor:
    return channel + channel // BLOCK * BLOCK


@triton.jit
def padded(columns: tl.tensor) -> tl.tensor:
    return (columns + (BLOCK - 1)) // BLOCK * BLOCK


@triton.jit
def locate(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr = BLOCK) -> tl.tuple:
    """A tile's line (batch element * rows + row), its first column, and its row and offset in the planes."""
    row_tiles = (columns + (WIDTH - 1)) // WIDTH
    line = tile // row_tiles
    column = (tile - line * row_tiles) * WIDTH
    element = line // rows
    return line, column, line - element * rows, element * padded(columns) + column


@triton.jit
def median(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def standardise(total: tl.tensor, squares: tl.tensor, eps: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The factor and shift, [rows, 1], that standardise rows with these sums.

    The sums are taken about an *origin* in the midst of the row. That is exact for a constant row, and a
    large offset cancels before anything is squared. An outlier as the origin would cost the variance 7 bits.
    """
    mean = total * (1.0 / COUNT)
    rstd = tl.rsqrt(squares * (1.0 / COUNT) - mean * mean + eps)
    return rstd[:, None], (-mean * rstd)[:, None]


@triton.jit
def find_moments(centred: tl.tuple, eps: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """`standardise`, for chunks of columns that have had an origin taken off."""
    total, squares = centred[0], centred[0] * centred[0]
    for chunk in tl.static_range(1, len(centred)):
        total, squares = total + centred[chunk], squares + centred[chunk] * centred[chunk]
    return standardise(tl.sum(total, 1), tl.sum(squares, 1), eps, COUNT)


@triton.jit
def normalise_chunk(centred: tl.tensor, moments: tl.tuple, gamma: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return (centred * moments[0] + moments[1]) * gamma + beta
