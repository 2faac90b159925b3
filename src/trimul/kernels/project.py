"""Pass 1: LayerNorm, five projections, gates and mask. Reads x once and writes channel-major planes."""

import triton
import triton.language as tl

from trimul.kernels.common import (
    BLOCK,
    CEILING,
    SHARES,
    gated,
    locate,
    normalise,
    packed_row,
    padded,
    reciprocal,
    scale_above,
)


@triton.jit
def project_rows(normed: tl.tuple, weights: tl.tensor, bias: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """[rows, positions]: some rows of the packed projection against the chunks of normalised x."""
    CHUNK: tl.constexpr = normed[0].shape[1]
    total = tl.zeros([rows.shape[0], normed[0].shape[0]], tl.float32)
    for chunk in tl.static_range(len(normed)):
        columns = chunk * CHUNK + tl.arange(0, CHUNK)
        weight = tl.load(weights + rows[:, None] * (len(normed) * CHUNK) + columns[None, :])
        total = tl.dot(weight, tl.trans(normed[chunk]), total, input_precision="ieee")
    return total + tl.load(bias + rows)[:, None]


@triton.jit(do_not_specialize=["n", "rows", "columns", "shares"])
def project_kernel(
    x: tl.tensor,
    planes: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    mask_amax: tl.tensor,
    mask_scale: tl.tensor,
    next_tile: tl.tensor,
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    shares: tl.int32,
    eps: tl.float32,
    DIM: tl.constexpr,
    OPERANDS: tl.constexpr,
    GATES: tl.constexpr,
    CHUNK: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    start = tl.program_id(0) * POSITIONS
    line, column, row, offset = locate(start // BLOCK, rows, columns)
    steps = start % BLOCK + tl.arange(0, POSITIONS)
    x += (line.to(tl.int64) * n + column + steps) * DIM
    normed = normalise(x, column + steps < columns, eps, planes.dtype.element_ty, DIM, CHUNK)
    scale = scale_above(tl.max(tl.load(mask_amax + tl.arange(0, SHARES), tl.arange(0, SHARES) < shares, 0.0)))
    if tl.program_id(0) == 0:
        tl.store(mask_scale, scale)
        tl.store(next_tile, 0)
    keep = tl.load(mask + line * padded(n) + column + steps) * reciprocal(scale)
    planes += row.to(tl.int64) * row_stride + offset + steps[None, :]

    for first in range(0, OPERANDS, CHANNELS):  # left, then right
        channels = first + tl.arange(0, CHANNELS)
        value = project_rows(normed, weights, bias, packed_row(channels))
        logit = project_rows(normed, weights, bias, packed_row(channels) + BLOCK)
        tl.store(
            planes + channels.to(tl.int64)[:, None] * channel_stride, gated(value * keep[None, :], logit)
        )
    for first in range(OPERANDS, OPERANDS + GATES, CHANNELS):  # the output gate
        channels = first + tl.arange(0, CHANNELS)
        logit = project_rows(normed, weights, bias, channels + OPERANDS)
        tl.store(planes + channels.to(tl.int64)[:, None] * channel_stride, gated(CEILING, logit))
