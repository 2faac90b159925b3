"""Pass 1: LayerNorm, five projections, gates and mask, from x to planes.

`project_kernel` keeps a normalised tile on the SM, and takes every channel in turn. For a tile that is too
wide for that, `project_tiled_kernel` is an ordinary product that follows a kernel for the norm.
"""

import triton
import triton.language as tl

from trimul.kernels.common import (
    BLOCK,
    CEILING,
    Positions,
    gated,
    half_matmul,
    locate_positions,
    matmul,
    packed_row,
    padded,
    plane_offsets,
    reciprocal,
    rounded,
    rows_in_x,
)
from trimul.kernels.norms import find_mask_scale, normalise_x


@triton.jit
def project_rows(normed: tl.tuple, weights: tl.tensor, bias: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """[rows, positions]: these rows of the packed projection, of the blocks of normalised x."""
    POSITIONS: tl.constexpr = normed[0].shape[0]
    DEPTH: tl.constexpr = normed[0].shape[1]
    acc = tl.zeros([rows.shape[0], POSITIONS], tl.float32)
    for block in tl.static_range(len(normed)):
        columns = block * DEPTH + tl.arange(0, DEPTH)
        weight = tl.load(weights + rows[:, None] * (len(normed) * DEPTH) + columns[None, :])
        acc = half_matmul(weight, tl.trans(normed[block]), acc)
    if bias is not None:
        acc += tl.load(bias + rows)[:, None]
    return acc


@triton.jit
def load_mask(mask: tl.tensor, at: Positions, n: tl.tensor) -> tl.tensor:
    return tl.load(mask + (at.line * padded(n) + at.column) + at.inside, at.live, 0.0)


@triton.jit
def store_channels(
    planes: tl.tensor, channel_stride: tl.tensor, channels: tl.tensor, live: tl.tensor, values: tl.tensor
) -> None:
    """[channels, positions]. `planes` points to those positions in channel 0."""
    targets = planes[None, :] + channels.to(tl.int64)[:, None] * channel_stride
    tl.store(targets, rounded(values, planes.dtype.element_ty), live[None, :])


@triton.jit
def channel_zero(
    planes: tl.tensor, right: tl.tensor, channel: tl.tensor, channel_stride: tl.tensor, OPERANDS: tl.constexpr
) -> tl.tensor:
    """Where the planes would have to start, for this channel to land in its place."""
    if right is not None:
        # As integers, since Triton 3.6 for ROCm cannot choose between these pointers.
        for_right = (right - OPERANDS // 2 * channel_stride).to(tl.int64)
        address = tl.where(channel < OPERANDS // 2, planes.to(tl.int64), for_right)
        planes = tl.multiple_of(address.to(planes.dtype), 16)
    return planes


@triton.jit(do_not_specialize=["n", "rows", "columns", "mask_splits"])
def project_kernel(
    x: tl.tensor,
    planes: tl.tensor,
    right: tl.tensor,  # its planes, if they do not follow left's, or None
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
) -> None:
    """A program takes POSITIONS positions of one batch element."""
    tiles = rows * tl.cdiv(columns, BLOCK)
    programs = tl.cdiv(tiles * BLOCK, POSITIONS)
    element = tl.program_id(0) // programs
    start = tl.program_id(0) % programs * POSITIONS
    at = locate_positions(element * tiles * BLOCK + start, rows, columns, POSITIONS, (element + 1) * tiles)
    scale = find_mask_scale(mask_amax, mask_splits, element)
    tl.store(mask_scale + element, scale, start == 0)
    scaled_mask = load_mask(mask, at, n) * reciprocal(scale)

    x = rows_in_x(x, at, n, DIM)
    normed = normalise_x(x, at.real, input_affine, eps, weights.dtype.element_ty, DIM, DEPTH)

    offsets = plane_offsets(at, row_stride)
    for first in range(0, OPERANDS, CHANNELS):  # left, then right
        channels = first + tl.arange(0, CHANNELS)
        # The gate goes first, so that its arithmetic hides the wait for the value's weights.
        gate = gated(scaled_mask[None, :], project_rows(normed, weights, bias, packed_row(channels) + BLOCK))
        value = project_rows(normed, weights, bias, packed_row(channels)) * gate
        start_of_planes = channel_zero(planes, right, first, channel_stride, OPERANDS)
        store_channels(start_of_planes + offsets, channel_stride, channels, at.live, value)
    for first in range(OPERANDS, OPERANDS + GATES, CHANNELS):  # the output gate
        channels = first + tl.arange(0, CHANNELS)
        value = gated(CEILING, project_rows(normed, weights, bias, channels + OPERANDS))
        store_channels(planes + offsets, channel_stride, channels, at.live, value)


@triton.jit(do_not_specialize=["n", "rows", "columns", "first_tile", "tiles"])
def project_tiled_kernel(
    normed: tl.tensor,  # by position: `tiles` tiles, from `first_tile` on
    planes: tl.tensor,
    right: tl.tensor,  # its planes, if they do not follow left's, or None
    # Tables
    weights: tl.tensor,
    bias: tl.tensor,  # or None
    mask: tl.tensor,
    mask_scale: tl.tensor,
    # The window of x, and the strides of the planes
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    first_tile: tl.int32,
    tiles: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    # The layer
    PADDED_DIM: tl.constexpr,
    OPERANDS: tl.constexpr,  # channels of left and right together
    GATES: tl.constexpr,  # channels of the output gate to store
    # A program's tile
    DEPTH: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,  # at most BLOCK
    PRECISION: tl.constexpr,
) -> None:
    """A program multiplies two runs of packed rows, BLOCK apart: an operand and its gate, or the output gate.

    Neighbouring programs share their positions, which so stay in L2.
    """
    PROGRAMS: tl.constexpr = (OPERANDS + (GATES + 2 * BLOCK - 1) // (2 * BLOCK) * BLOCK) // CHANNELS
    start = tl.program_id(0) // PROGRAMS * POSITIONS
    first = tl.program_id(0) % PROGRAMS * CHANNELS
    channels = first + tl.arange(0, CHANNELS)
    weight_rows = packed_row(first) + tl.arange(0, CHANNELS)
    at = locate_positions(first_tile * BLOCK + start, rows, columns, POSITIONS, first_tile + tiles)
    scaled_mask = load_mask(mask, at, n) * reciprocal(tl.load(mask_scale + at.element, at.live, 1.0))

    depths = tl.arange(0, DEPTH)
    normed += start.to(tl.int64) * PADDED_DIM
    normed += tl.arange(0, POSITIONS)[None, :] * PADDED_DIM + depths[:, None]
    weights += weight_rows[:, None] * PADDED_DIM + depths[None, :]
    low = tl.zeros([CHANNELS, POSITIONS], tl.float32)
    high = tl.zeros([CHANNELS, POSITIONS], tl.float32)
    for depth in range(0, PADDED_DIM, DEPTH):
        block = tl.load(normed + depth, at.live[None, :], 0.0)  # [DEPTH, POSITIONS]
        low = matmul(tl.load(weights + depth), block, low, PRECISION)
        high = matmul(tl.load(weights + BLOCK * PADDED_DIM + depth), block, high, PRECISION)
    if bias is not None:
        low += tl.load(bias + weight_rows)[:, None]
        high += tl.load(bias + weight_rows + BLOCK)[:, None]

    planes = channel_zero(planes, right, first, channel_stride, OPERANDS) + plane_offsets(at, row_stride)
    if GATES == 0 or first < OPERANDS:
        store_channels(planes, channel_stride, channels, at.live, gated(low * scaled_mask[None, :], high))
    else:
        store_channels(planes, channel_stride, weight_rows - OPERANDS, at.live, gated(CEILING, low))
        if packed_row(first) + BLOCK < 2 * OPERANDS + GATES:
            store_channels(
                planes, channel_stride, weight_rows + BLOCK - OPERANDS, at.live, gated(CEILING, high)
            )
