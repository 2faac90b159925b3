"""Pass 3: LayerNorm over the channels, output gate and output projection, and any dropout and residual."""

import triton
import triton.language as tl

from trimul.kernels.common import (
    BLOCK,
    DROPOUT_STEPS,
    OUTPUT_BIAS,
    OUTPUT_SCALE,
    PRODUCT_BETA,
    PRODUCT_GAMMA,
    PRODUCT_SCALE,
    DropoutMask,
    dropout_at,
    locate,
    matmul,
    rounded,
)


@triton.jit(do_not_specialize=["n", "rows", "columns", *DROPOUT_STEPS])
def finish_kernel(
    product: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,  # x, or None. It may be y.
    dropout: tl.tensor,  # or None
    y: tl.tensor,
    # Tables
    weights: tl.tensor,
    output_affine: tl.tensor,
    product_affine: tl.tensor,
    mask_scale: tl.tensor,
    # The window of y, and the strides of the planes
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    product_stride: tl.int64,
    product_channel_stride: tl.int64,
    gate_stride: tl.int64,
    gate_channel_stride: tl.int64,
    # The dropout mask's layout
    dropout_batch_step: tl.int32,
    dropout_row_step: tl.int32,
    dropout_column_step: tl.int32,
    DROPOUT_WIDTH: tl.constexpr,
    # The layer
    eps: tl.float32,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    HIDDEN_SPAN: tl.constexpr,
    GATE_LAST: tl.constexpr,
    IN_PLACE: tl.constexpr,
    # One product's tile
    POSITIONS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    PADDED_HIDDEN: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK * BLOCK
    start = tl.program_id(0) * POSITIONS
    place = locate(start // BLOCK, rows, columns)
    position = start % BLOCK + tl.arange(0, POSITIONS)
    product += place.plane_row.to(tl.int64) * product_stride + place.plane_offset + position[:, None]
    gate += place.plane_row.to(tl.int64) * gate_stride + place.plane_offset + position[:, None]
    hidden = tl.arange(0, HIDDEN_SPAN)
    used = hidden < HIDDEN
    channels = hidden.to(tl.int64)[None, :]

    # Positions in the padding may hold anything. No row of the tile affects another, and they are not stored.
    z = tl.load(product + channels * product_channel_stride, used[None, :], 0.0).to(tl.float32)
    if not GATE_LAST:
        gates = tl.load(gate + channels * gate_channel_stride, used[None, :], 0.0)
    scale = tl.load(mask_scale + place.line // rows)
    channel_scales = tl.load(product_affine + PRODUCT_SCALE * PADDED_HIDDEN + hidden, used, 0.0)
    z *= (channel_scales * scale * scale)[None, :]
    z -= tl.sum(z, 1)[:, None] * (1.0 / HIDDEN)
    if HIDDEN < HIDDEN_SPAN:
        z = tl.where(used[None, :], z, 0.0)
    z *= tl.rsqrt(tl.sum(z * z, 1)[:, None] * (1.0 / HIDDEN) + eps)
    z *= tl.load(product_affine + PRODUCT_GAMMA * PADDED_HIDDEN + hidden, used, 0.0)[None, :]
    z += tl.load(product_affine + PRODUCT_BETA * PADDED_HIDDEN + hidden, used, 0.0)[None, :]
    if not GATE_LAST:
        z *= gates.to(tl.float32)
    operand = z.to(weights.dtype.element_ty)

    column = place.column + position[:, None]
    pair = (place.line.to(tl.int64) * n + column) * DIM
    if dropout is not None:
        layout = DropoutMask(dropout, dropout_batch_step, dropout_row_step, dropout_column_step, rows)
        factors = dropout_at(layout, place.line, column, DROPOUT_WIDTH)
    for first in range(0, DIM, OUTPUTS):
        outputs = first + tl.arange(0, OUTPUTS)
        offsets = outputs[None, :] * PADDED_HIDDEN + hidden[:, None]
        weight = tl.load(weights + offsets, (hidden < PADDED_HIDDEN)[:, None], 0.0)
        update = matmul(operand, weight, tl.zeros([POSITIONS, OUTPUTS], tl.float32), PRECISION)
        update *= tl.load(output_affine + OUTPUT_SCALE * PADDED_DIM + outputs)[None, :]
        if GATE_LAST:
            update += tl.load(output_affine + OUTPUT_BIAS * PADDED_DIM + outputs)[None, :]
            update *= tl.load(gate + outputs.to(tl.int64)[None, :] * gate_channel_stride).to(tl.float32)
        real = (column < columns) & (outputs < DIM)[None, :]
        if DROPOUT_WIDTH > 1:
            update *= tl.load(factors + outputs[None, :], real).to(tl.float32)
        elif DROPOUT_WIDTH == 1:
            update *= tl.load(factors, column < columns).to(tl.float32)
        if residual is not None:
            update += tl.load(residual + pair + outputs[None, :], real).to(tl.float32)
        if IN_PLACE:
            tl.debug_barrier()  # Several threads may read an element that one of them writes.
        tl.store(y + pair + outputs[None, :], rounded(update, y.dtype.element_ty), real)
