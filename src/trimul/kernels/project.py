"""Pass 1: LayerNorm, five projections, gates and mask, from x to planes."""

import triton
import triton.language as tl

from trimul.kernels.common import (
    BLOCK,
    CEILING,
    SHARES,
    find_moments,
    gated,
    locate,
    matmul,
    median,
    normalise_chunk,
    packed_row,
    padded,
    reciprocal,
    rounded,
    scale_above,
)


@triton.jit
def normalise(
    x: tl.tensor, real: tl.tensor, norm: tl.tuple, dtype: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """LayerNorm of the rows at pointers `x`, as a tuple of [rows, CHUNK] pieces."""
    affine, eps = norm
    CHUNKS: tl.constexpr = (DIM + CHUNK - 1) // CHUNK
    a, b, c = tl.load(x, real, 0.0), tl.load(x + 1 % DIM, real, 0.0), tl.load(x + 2 % DIM, real, 0.0)
    origin = median(a.to(tl.float32), b.to(tl.float32), c.to(tl.float32))[:, None]
    columns = tl.arange(0, CHUNK)[None, :]
    pieces: tl.tuple = ()
    for first in tl.static_range(0, DIM, CHUNK):
        used = columns < DIM - first
        piece = tl.load(x[:, None] + first + columns, real[:, None] & used, 0.0).to(tl.float32) - origin
        pieces = pieces + (tl.where(used, piece, 0.0) if first + CHUNK > DIM else piece,)
    moments = find_moments(pieces, eps, DIM)
    normed: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        gamma = tl.load(affine + chunk * CHUNK + columns)
        beta = tl.load(affine + (CHUNKS + chunk) * CHUNK + columns)
        normed = normed + (normalise_chunk(pieces[chunk], moments, gamma, beta).to(dtype),)
    return normed


@triton.jit
def project_rows(inputs: tl.tuple, rows: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """[rows, positions]: rows of the packed projection, from (chunks of normalised x, weights, any bias)."""
    normed, weights = inputs[0], inputs[1]
    CHUNK: tl.constexpr = normed[0].shape[1]
    total = tl.zeros([rows.shape[0], normed[0].shape[0]], tl.float32)
    for chunk in tl.static_range(len(normed)):
        columns = chunk * CHUNK + tl.arange(0, CHUNK)
        weight = tl.load(weights + rows[:, None] * (len(normed) * CHUNK) + columns[None, :])
        total = matmul(weight, tl.trans(normed[chunk]), total, PRECISION)
    return total + tl.load(inputs[2] + rows)[:, None] if len(inputs) > 2 else total


@triton.jit(do_not_specialize=["n", "rows", "columns", "shares"])
def project_kernel(
    x: tl.tensor, planes: tl.tensor, input_affine: tl.tensor, weights: tl.tensor, bias: tl.tensor,
    mask: tl.tensor, mask_amax: tl.tensor, mask_scale: tl.tensor, n: tl.int32, rows: tl.int32,
    columns: tl.int32, row_stride: tl.int64, channel_stride: tl.int64, shares: tl.int32, eps: tl.float32,
    DIM: tl.constexpr, OPERANDS: tl.constexpr, GATES: tl.constexpr,
    CHUNK: tl.constexpr, POSITIONS: tl.constexpr, CHANNELS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes POSITIONS positions of one batch element."""
    positions = rows * padded(columns)
    programs = tl.cdiv(positions, POSITIONS)
    element, start = tl.program_id(0) // programs, tl.program_id(0) % programs * POSITIONS
    steps = start + tl.arange(0, POSITIONS)
    line, column, row, offset = locate((element * positions + steps) // BLOCK, rows, columns)
    column, live = column + steps % BLOCK, steps < positions
    x += (line.to(tl.int64) * n + column) * DIM
    real = live & (column < columns)
    normed = normalise(x, real, (input_affine, eps), weights.dtype.element_ty, DIM, CHUNK)
    share = tl.arange(0, SHARES)
    scale = scale_above(tl.max(tl.load(mask_amax + element * shares + share, share < shares, 0.0)))
    tl.store(mask_scale + element, scale, start == 0)
    keep = tl.load(mask + line * padded(n) + column, live, 0.0) * reciprocal(scale)
    planes += (row.to(tl.int64) * row_stride + offset + steps % BLOCK)[None, :]
    inputs = (normed, weights) if bias is None else (normed, weights, bias)

    for first in range(0, OPERANDS, CHANNELS):  # left, then right
        channels = first + tl.arange(0, CHANNELS)
        value = project_rows(inputs, packed_row(channels), PRECISION) * keep[None, :]
        value = gated(value, project_rows(inputs, packed_row(channels) + BLOCK, PRECISION))
        targets = planes + channels.to(tl.int64)[:, None] * channel_stride
        tl.store(targets, rounded(value, planes.dtype.element_ty), live[None, :])
    for first in range(OPERANDS, OPERANDS + GATES, CHANNELS):  # the output gate
        channels = first + tl.arange(0, CHANNELS)
        value = gated(CEILING, project_rows(inputs, channels + OPERANDS, PRECISION))
        targets = planes + channels.to(tl.int64)[:, None] * channel_stride
        tl.store(targets, rounded(value, planes.dtype.element_ty), live[None, :])
