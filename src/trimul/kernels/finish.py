"""Pass 3: LayerNorm over the channels, output gate and output projection, and any dropout and residual.

`finish_kernel` keeps a normalised tile on the SM, and takes every output in turn. For a tile that is too wide
for that, `finish_tiled_kernel` is two ordinary products that follow a kernel for each norm.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from trimul.kernels.common import (
    BLOCK,
    CEILING,
    DROPOUT_STEPS,
    OUTPUT_BIAS,
    OUTPUT_SCALE,
    DropoutMask,
    Positions,
    dropout_at,
    gated,
    half_matmul,
    locate_positions,
    matmul,
    padded,
    plane_offsets,
    rounded,
    rows_in_x,
)
from trimul.kernels.norms import load_past_l1, normalise_product, normalise_x


@triton.jit
def multiply_blocks(blocks: tl.tuple, weights: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    """[positions, outputs], from blocks of [positions, inputs] and those rows of the weights."""
    DEPTH: tl.constexpr = blocks[0].shape[1]
    weights += outputs[None, :] * (len(blocks) * DEPTH) + tl.arange(0, DEPTH)[:, None]
    acc = tl.zeros([blocks[0].shape[0], outputs.shape[0]], tl.float32)
    for block in tl.static_range(len(blocks)):
        acc = half_matmul(blocks[block], tl.load(weights + block * DEPTH), acc)
    return acc


@triton.jit
def output_gate(logit: tl.tensor, bias: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    if bias is not None:
        logit += tl.load(bias + outputs)[None, :]
    return gated(CEILING, logit)


@triton.jit
def output_row(affine: tl.tensor, ROW: tl.constexpr, outputs: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """[1, outputs], from a row of the output projection's table."""
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    return tl.load(affine + ROW * PADDED_DIM + outputs)[None, :]


@triton.jit
def find_factors(
    dropout: tl.tensor, steps: tl.tuple, rows: tl.tensor, at: Positions, WIDTH: tl.constexpr
) -> tl.tensor:
    """Pointers to the dropout mask for these positions, if there is one."""
    if dropout is None:
        return 0
    else:
        batch_step, row_step, column_step = steps
        layout = DropoutMask(dropout, batch_step, row_step, column_step, rows)
        return dropout_at(layout, at.line, at.column + at.inside, WIDTH)


@triton.jit
def store_result(
    update: tl.tensor,
    y: tl.tensor,
    residual: tl.tensor,  # or None
    factors: tl.tensor,  # pointers to the dropout mask, if DROPOUT_WIDTH is not 0
    at: Positions,
    n: tl.tensor,
    outputs: tl.tensor,
    DIM: tl.constexpr,
    DROPOUT_WIDTH: tl.constexpr,
    IN_PLACE: tl.constexpr,
) -> None:
    real = at.real[:, None]
    if DIM % BLOCK:
        real &= (outputs < DIM)[None, :]
    if DROPOUT_WIDTH > 1:
        update *= tl.load(factors[:, None] + outputs[None, :], real).to(tl.float32)
    elif DROPOUT_WIDTH == 1:
        update *= tl.load(factors, at.real).to(tl.float32)[:, None]
    if residual is not None:
        update += tl.load(rows_in_x(residual, at, n, DIM)[:, None] + outputs[None, :], real).to(tl.float32)
    if IN_PLACE:
        tl.debug_barrier()  # Several threads may read an element that one of them writes.
    tl.store(rows_in_x(y, at, n, DIM)[:, None] + outputs[None, :], rounded(update, y.dtype.element_ty), real)


@triton.jit(do_not_specialize=["n", "rows", "columns", *DROPOUT_STEPS])
def finish_kernel(
    product: tl.tensor,
    gate: tl.tensor,  # or None, if it is computed from x
    x: tl.tensor,  # or None, if the gate is stored
    residual: tl.tensor,  # x, or None. It may be y.
    dropout: tl.tensor,  # or None
    y: tl.tensor,
    # Tables
    weights: tl.tensor,
    gate_weights: tl.tensor,
    gate_bias: tl.tensor,  # or None
    input_affine: tl.tensor,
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
    POSITIONS: tl.constexpr,  # at most BLOCK
    OUTPUTS: tl.constexpr,
) -> None:
    """Positions in the padding may hold anything. No position affects another, and those are not stored."""
    PADDED_HIDDEN: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK * BLOCK
    start = tl.program_id(0) * POSITIONS
    at = locate_positions(start, rows, columns, POSITIONS)
    scale = tl.load(mask_scale + start // (rows * padded(columns)))
    hidden = tl.arange(0, HIDDEN_SPAN)
    channels = hidden.to(tl.int64)[None, :]
    used = (hidden < HIDDEN)[None, :]
    product += plane_offsets(at, product_stride)[:, None]
    z = load_past_l1(product + channels * product_channel_stride, used)
    if gate is None:
        x = rows_in_x(x, at, n, DIM)
        normed = normalise_x(x, at.real, input_affine, eps, weights.dtype.element_ty, DIM, BLOCK)
        if OUTPUTS >= DIM:  # x is then spent before the product takes its place in shared memory.
            every = tl.arange(0, OUTPUTS)
            logit = multiply_blocks(normed, gate_weights, every)
            gates = output_gate(logit, gate_bias, every).to(weights.dtype.element_ty)
    else:
        gate += plane_offsets(at, gate_stride)[:, None]
    if not GATE_LAST:
        gates = tl.load(gate + channels * gate_channel_stride, used, 0.0)
    z = normalise_product(z, scale, product_affine, eps, HIDDEN)
    if not GATE_LAST:
        z *= gates.to(tl.float32)
    operand = z.to(weights.dtype.element_ty)

    dropout_steps = dropout_batch_step, dropout_row_step, dropout_column_step
    factors = find_factors(dropout, dropout_steps, rows, at, DROPOUT_WIDTH)
    for first in range(0, DIM, OUTPUTS):
        outputs = first + tl.arange(0, OUTPUTS)
        offsets = outputs[None, :] * PADDED_HIDDEN + hidden[:, None]
        weight = tl.load(weights + offsets, (hidden < PADDED_HIDDEN)[:, None], 0.0)
        scales = output_row(output_affine, OUTPUT_SCALE, outputs, DIM)  # Early, to overlap the product.
        update = half_matmul(operand, weight, tl.zeros([POSITIONS, OUTPUTS], tl.float32)) * scales
        if gate_bias is not None:
            update += output_row(output_affine, OUTPUT_BIAS, outputs, DIM)
        if gate is None and OUTPUTS >= DIM:
            update *= gates.to(tl.float32)
        elif gate is None:
            update *= output_gate(multiply_blocks(normed, gate_weights, outputs), gate_bias, outputs)
        elif GATE_LAST:
            update *= tl.load(gate + outputs.to(tl.int64)[None, :] * gate_channel_stride).to(tl.float32)
        store_result(update, y, residual, factors, at, n, outputs, DIM, DROPOUT_WIDTH, IN_PLACE)


class Operands(NamedTuple):
    """Pointers to the first step of a product: [positions, depth] by [depth, outputs]."""

    normed: tl.tensor
    weights: tl.tensor
    live: tl.tensor  # [positions, 1]


@triton.jit
def find_operands(
    normed: tl.tensor,
    first: tl.tensor,
    live: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> Operands:
    depths = tl.arange(0, DEPTH)
    normed += first.to(tl.int64) * WIDTH
    normed += tl.arange(0, live.shape[0])[:, None] * WIDTH + depths[None, :]
    return Operands(normed, weights + (outputs[None, :] * WIDTH + depths[:, None]), live[:, None])


@triton.jit
def multiply_step(
    operands: Operands, depth: tl.tensor, acc: tl.tensor, WIDTH: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """A step past WIDTH adds zeros."""
    exists = depth + tl.zeros([1, 1], tl.int32) < WIDTH  # a tensor, for Triton 3.3's interpreter
    rows = tl.load(operands.normed + depth, operands.live & exists, 0.0)
    return matmul(rows, tl.load(operands.weights + depth, exists, 0.0), acc, PRECISION)


@triton.jit(do_not_specialize=["n", "rows", "columns", "tiles", *DROPOUT_STEPS])
def finish_tiled_kernel(
    normed_x: tl.tensor,  # by position
    normed_product: tl.tensor,
    residual: tl.tensor,  # x, or None. It may be y.
    dropout: tl.tensor,  # or None
    y: tl.tensor,
    # Tables
    weights: tl.tensor,
    gate_weights: tl.tensor,
    gate_bias: tl.tensor,  # or None
    output_affine: tl.tensor,
    # The window of y
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    tiles: tl.int32,
    # The dropout mask's layout
    dropout_batch_step: tl.int32,
    dropout_row_step: tl.int32,
    dropout_column_step: tl.int32,
    DROPOUT_WIDTH: tl.constexpr,
    # The layer
    DIM: tl.constexpr,
    PADDED_HIDDEN: tl.constexpr,
    IN_PLACE: tl.constexpr,
    # A program's tile
    POSITIONS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The gate comes last. Neighbouring programs share their positions, which so stay in L2."""
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    first = tl.program_id(0) // (PADDED_DIM // OUTPUTS) * POSITIONS
    outputs = tl.program_id(0) % (PADDED_DIM // OUTPUTS) * OUTPUTS + tl.arange(0, OUTPUTS)
    at = locate_positions(first, rows, columns, POSITIONS, tiles)

    of_gate = find_operands(normed_x, first, at.live, gate_weights, outputs, PADDED_DIM, DEPTH)
    of_update = find_operands(normed_product, first, at.live, weights, outputs, PADDED_HIDDEN, DEPTH)
    logit = tl.zeros([POSITIONS, OUTPUTS], tl.float32)
    update = tl.zeros([POSITIONS, OUTPUTS], tl.float32)
    for depth in range(0, max(PADDED_DIM, PADDED_HIDDEN), DEPTH):  # One loop fills its pipeline only once.
        logit = multiply_step(of_gate, depth, logit, PADDED_DIM, PRECISION)
        update = multiply_step(of_update, depth, update, PADDED_HIDDEN, PRECISION)
    update *= output_row(output_affine, OUTPUT_SCALE, outputs, DIM)
    if gate_bias is not None:
        update += output_row(output_affine, OUTPUT_BIAS, outputs, DIM)
    update *= output_gate(logit, gate_bias, outputs)

    dropout_steps = dropout_batch_step, dropout_row_step, dropout_column_step
    factors = find_factors(dropout, dropout_steps, rows, at, DROPOUT_WIDTH)
    store_result(update, y, residual, factors, at, n, outputs, DIM, DROPOUT_WIDTH, IN_PLACE)
