"""Pass 1: LayerNorm, five projections, gates and mask, from x to planes."""

import triton
import triton.language as tl

from trimul.kernels.common import (
    BLOCK,
    CEILING,
    INPUT_BETA,
    INPUT_GAMMA,
    MAX_SPLITS,
    apply_norm,
    gated,
    locate,
    matmul,
    median,
    packed_row,
    padded,
    reciprocal,
    rounded,
    row_stats,
    scale_above,
)


@triton.jit
def normalise(
    x: tl.tensor,
    real: tl.tensor,
    affine: tl.tensor,
    eps: tl.tensor,
    dtype: tl.constexpr,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """LayerNorm of the rows at pointers `x`, as a tuple of [rows, DEPTH] blocks."""
    BLOCKS: tl.constexpr = (DIM + DEPTH - 1) // DEPTH
    a = tl.load(x, real, 0.0)
    b = tl.load(x + 1 % DIM, real, 0.0)
    c = tl.load(x + 2 % DIM, real, 0.0)
    pivot = median(a.to(tl.float32), b.to(tl.float32), c.to(tl.float32))[:, None]
    columns = tl.arange(0, DEPTH)[None, :]
    centred: tl.tuple = ()
    for first in tl.static_range(0, DIM, DEPTH):
        used = columns < DIM - first
        values = tl.load(x[:, None] + first + columns, real[:, None] & used, 0.0).to(tl.float32) - pivot
        if first + DEPTH > DIM:
            values = tl.where(used, values, 0.0)
        centred = centred + (values,)
    stats = row_stats(centred, eps, DIM)
    normed: tl.tuple = ()
    for block in tl.static_range(BLOCKS):
        gamma = tl.load(affine + (INPUT_GAMMA * BLOCKS + block) * DEPTH + columns)
        beta = tl.load(affine + (INPUT_BETA * BLOCKS + block) * DEPTH + columns)
        normed = normed + (apply_norm(centred[block], stats, gamma, beta).to(dtype),)
    return normed


@triton.jit
def project_rows(
    normed: tl.tuple, weights: tl.tensor, bias: tl.tensor, rows: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """[rows, positions]: these rows of the packed projection, of the blocks of normalised x."""
    POSITIONS: tl.constexpr = normed[0].shape[0]
    DEPTH: tl.constexpr = normed[0].shape[1]
    acc = tl.zeros([rows.shape[0], POSITIONS], tl.float32)
    for block in tl.static_range(len(normed)):
        columns = block * DEPTH + tl.arange(0, DEPTH)
        weight = tl.load(weights + rows[:, None] * (len(normed) * DEPTH) + columns[None, :])
        acc = matmul(weight, tl.trans(normed[block]), acc, PRECISION)
    if bias is not None:
        acc += tl.load(bias + rows)[:, None]
    return acc


@triton.jit(do_not_specialize=["n", "rows", "columns", "mask_splits"])
def project_kernel(
    x: tl.tensor,
    planes: tl.tensor,
    # Tables
    input_affine: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,  # or None
    mask: tl.tensor,
    mask_amax: tl.tensor,
    mask_scale: tl.tensor,  # written here
    # The window of x, and the strides of the planes
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    mask_splits: tl.int32,
    # The layer
    eps: tl.float32,
    DIM: tl.constexpr,
    OPERANDS: tl.constexpr,  # channels of left and right together
    GATES: tl.constexpr,  # channels of the output gate to store
    # One product's tile
    DEPTH: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes POSITIONS positions of one batch element."""
    positions = rows * padded(columns)
    programs = tl.cdiv(positions, POSITIONS)
    element = tl.program_id(0) // programs
    start = tl.program_id(0) % programs * POSITIONS
    position = start + tl.arange(0, POSITIONS)
    place = locate((element * positions + position) // BLOCK, rows, columns)
    column = place.column + position % BLOCK
    live = position < positions  # in the planes, if only as padding
    x += (place.line.to(tl.int64) * n + column) * DIM
    real = live & (column < columns)
    normed = normalise(x, real, input_affine, eps, weights.dtype.element_ty, DIM, DEPTH)

    split = tl.arange(0, MAX_SPLITS)
    amax = tl.load(mask_amax + element * mask_splits + split, split < mask_splits, 0.0)
    scale = scale_above(tl.max(amax))
    tl.store(mask_scale + element, scale, start == 0)
    scaled_mask = tl.load(mask + place.line * padded(n) + column, live, 0.0) * reciprocal(scale)

    planes += (place.plane_row.to(tl.int64) * row_stride + place.plane_offset + position % BLOCK)[None, :]
    for first in range(0, OPERANDS, CHANNELS):  # left, then right
        channels = first + tl.arange(0, CHANNELS)
        value = project_rows(normed, weights, bias, packed_row(channels), PRECISION) * scaled_mask[None, :]
        value = gated(value, project_rows(normed, weights, bias, packed_row(channels) + BLOCK, PRECISION))
        targets = planes + channels.to(tl.int64)[:, None] * channel_stride
        tl.store(targets, rounded(value, planes.dtype.element_ty), live[None, :])
    for first in range(OPERANDS, OPERANDS + GATES, CHANNELS):  # the output gate
        channels = first + tl.arange(0, CHANNELS)
        value = gated(CEILING, project_rows(normed, weights, bias, channels + OPERANDS, PRECISION))
        targets = planes + channels.to(tl.int64)[:, None] * channel_stride
        tl.store(targets, rounded(value, planes.dtype.element_ty), live[None, :])
