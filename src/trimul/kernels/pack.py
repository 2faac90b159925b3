"""Pass 0: fold, scale and round the weights to float16, and copy the mask to the planes' layout.

Every scale is a power of two, taken from a bound that holds for any x. docs/accuracy.md has the argument.
"""

import math

import triton
import triton.language as tl

from trimul.kernels.common import (
    BLOCK,
    CEILING,
    constant,
    gated,
    packed_row,
    reciprocal,
    scale_above,
)
from trimul.problem.constants import MASK_RUN
from trimul.problem.weights import Weights

RUN = constant(MASK_RUN)
TO_LOGIT = constant(-1 / math.log(2))


@triton.jit
def load_rows(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    inside = (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :]
    return tl.load(matrix + rows[:, None] * COLUMNS + columns[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def load_vector(vector: tl.tensor, indices: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    if vector is None:
        values = tl.zeros(indices.shape, tl.float32)
    else:
        values = tl.load(vector + indices, indices < LENGTH, 0.0).to(tl.float32)
    return values


@triton.jit
def fold(
    matrix: tl.tensor, bias: tl.tensor, norm: tl.tuple, rows: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr
) -> tl.tuple:
    """Rows of a projection, with the affine step of the LayerNorm before it folded in: (weight, bias, reach).

    A normalised row is no longer than sqrt(DIM), so every output lies within `reach` of the bias. The
    extra 1% covers rounding both to float16.
    """
    gamma, beta, columns = norm
    weight = load_rows(matrix, rows, columns, ROWS, DIM)
    offset = load_vector(bias, rows, ROWS) + tl.sum(weight * beta[None, :], 1)
    weight *= gamma[None, :]
    scale = scale_above(tl.max(tl.abs(weight), 1))
    small = weight * reciprocal(scale)[:, None]  # The squares of the weights themselves could overflow.
    return weight, offset, tl.sqrt(1.01 * DIM * tl.sum(small * small, 1)) * scale


@triton.jit
def store_rows(
    tables: tl.tuple, rows: tl.tensor, folded: tl.tuple, factor: tl.tensor, PADDED_DIM: tl.constexpr
) -> None:
    projection, bias, columns = tables
    pointers = projection + rows[:, None] * PADDED_DIM + columns[None, :]
    tl.store(pointers, folded[0] * factor[:, None], (columns < PADDED_DIM)[None, :])
    tl.store(bias + rows, folded[1] * factor)


@triton.jit
def store_gate(tables: tl.tuple, rows: tl.tensor, folded: tl.tuple, PADDED_DIM: tl.constexpr) -> tl.tensor:
    """Pack a gate, and return the most that it can open.

    A gate with weights beyond float16's range is a step function, and stays one when scaled down to fit.
    """
    factor = TO_LOGIT * tl.minimum(reciprocal(scale_above(tl.max(tl.abs(folded[0]), 1))) * CEILING, 1.0)
    store_rows(tables, rows, folded, factor, PADDED_DIM)
    return gated(1.0, (folded[1] + folded[2]) * factor)


@triton.jit
def store_operand(
    tables: tl.tuple,
    rows: tl.tensor,
    value: tl.tuple,
    gate: tl.tuple,
    limit: tl.tensor,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor:
    """Pack left or right so that its planes stay within `limit`, and return the scale they are in."""
    opening = store_gate(tables, rows + BLOCK, gate, PADDED_DIM)
    # The floor keeps the weights themselves in range when they make up for a gate that is nearly shut.
    scale = scale_above((tl.abs(value[1]) + value[2]) * tl.maximum(opening / limit, 1.0 / CEILING))
    store_rows(tables, rows, value, reciprocal(scale), PADDED_DIM)
    return scale


@triton.jit
def pack_mask(
    mask: tl.tensor,
    strides: tl.tuple,
    packed: tl.tensor,
    share: tl.tensor,
    shares: tl.tensor,
    sizes: tl.tuple,
) -> tl.tensor:
    """Copy every `shares`-th run of tiles as float32, and return the largest finite magnitude in them."""
    n, height, row_tiles, tiles = sizes
    amax = tl.zeros([RUN, BLOCK], tl.float32)
    first = share * RUN
    while first < tiles:
        tile = first + tl.arange(0, RUN)[:, None]
        row = tile // row_tiles
        column = (tile % row_tiles) * BLOCK + tl.arange(0, BLOCK)[None, :]
        real = (tile < tiles) & (column < n)
        if mask is None:
            values = real.to(tl.float32)
        else:
            source = (row // height).to(tl.int64) * strides[0] + (row % height).to(tl.int64) * strides[1]
            values = tl.load(mask + source + column.to(tl.int64) * strides[2], real, 0).to(tl.float32)
        tl.store(packed + tile * BLOCK + tl.arange(0, BLOCK)[None, :], values, tile < tiles)
        amax = tl.maximum(amax, tl.where(tl.abs(values) < float("inf"), tl.abs(values), 0.0))
        first += shares * RUN
    return tl.max(amax)


@triton.jit(
    do_not_specialize=[
        *Weights._fields,
        *("mask", "batch_stride", "row_stride", "column_stride", "n", "height", "row_tiles", "tiles"),
    ]
)
def pack_kernel(
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    left: tl.tensor,
    left_gate: tl.tensor,
    right: tl.tensor,
    right_gate: tl.tensor,
    out_gate: tl.tensor,
    out_norm_weight: tl.tensor,
    out_norm_bias: tl.tensor,
    out: tl.tensor,
    left_bias: tl.tensor,
    left_gate_bias: tl.tensor,
    right_bias: tl.tensor,
    right_gate_bias: tl.tensor,
    out_gate_bias: tl.tensor,
    out_bias: tl.tensor,
    mask: tl.tensor,
    projection: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    output_affine: tl.tensor,
    product_affine: tl.tensor,
    packed_mask: tl.tensor,
    mask_amax: tl.tensor,
    batch_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    n: tl.int32,
    height: tl.int32,
    row_tiles: tl.int32,
    tiles: tl.int32,
    limit: tl.float32,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATE_LAST: tl.constexpr,
    DIM_SPAN: tl.constexpr,
    HIDDEN_SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program packs ROWS rows of one part of the weights, or a share of the mask."""
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    PADDED_HIDDEN: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK * BLOCK
    GATES: tl.constexpr = DIM if GATE_LAST else HIDDEN
    INPUT_ROWS: tl.constexpr = PADDED_HIDDEN + (GATES + 2 * BLOCK - 1) // (2 * BLOCK) * (2 * BLOCK)
    first = tl.program_id(0) * ROWS
    if first < INPUT_ROWS:
        columns = tl.arange(0, DIM_SPAN)
        norm = (load_vector(norm_weight, columns, DIM), load_vector(norm_bias, columns, DIM), columns)
        tables = (projection, bias, columns)
        if first < PADDED_HIDDEN:
            channels = first + tl.arange(0, ROWS)
            a = fold(left, left_bias, norm, channels, HIDDEN, DIM)
            a_gate = fold(left_gate, left_gate_bias, norm, channels, HIDDEN, DIM)
            b = fold(right, right_bias, norm, channels, HIDDEN, DIM)
            b_gate = fold(right_gate, right_gate_bias, norm, channels, HIDDEN, DIM)
            a_scale = store_operand(tables, packed_row(channels), a, a_gate, limit, PADDED_DIM)
            b_scale = store_operand(
                tables, packed_row(channels + PADDED_HIDDEN), b, b_gate, limit, PADDED_DIM
            )
            tl.store(product_affine + channels, a_scale * b_scale)
        else:
            gates = first - PADDED_HIDDEN + tl.arange(0, ROWS)
            gate = fold(out_gate, out_gate_bias, norm, gates, GATES, DIM)
            store_gate(tables, gates + 4 * PADDED_HIDDEN, gate, PADDED_DIM)
    elif first < INPUT_ROWS + PADDED_DIM:
        outputs = first - INPUT_ROWS + tl.arange(0, ROWS)
        hidden = tl.arange(0, HIDDEN_SPAN)
        gamma = load_vector(out_norm_weight, hidden, HIDDEN)
        beta = load_vector(out_norm_bias, hidden, HIDDEN)
        weight = load_rows(out, outputs, hidden, DIM, HIDDEN)
        inside = hidden < PADDED_HIDDEN
        # Whatever the output gate multiplies takes back its factor of CEILING.
        if GATE_LAST:
            offset = load_vector(out_bias, outputs, DIM) + tl.sum(weight * beta[None, :], 1)
            weight *= gamma[None, :]
        else:
            offset = tl.zeros([ROWS], tl.float32)
            norm_scale = scale_above((HIDDEN**0.5 * tl.abs(gamma) + tl.abs(beta)) * (1.0 / CEILING))
            weight *= norm_scale[None, :]
            if first == INPUT_ROWS:
                factor = reciprocal(norm_scale) * (1.0 / CEILING)
                tl.store(product_affine + PADDED_HIDDEN + hidden, gamma * factor, inside)
                tl.store(product_affine + 2 * PADDED_HIDDEN + hidden, beta * factor, inside)
        scale = scale_above(tl.max(tl.abs(weight), 1) * (1.0 / CEILING))
        pointers = output + outputs[:, None] * PADDED_HIDDEN + hidden[None, :]
        tl.store(pointers, weight * reciprocal(scale)[:, None], inside[None, :])
        tl.store(output_affine + outputs, scale * (1.0 / CEILING if GATE_LAST else 1.0))
        tl.store(output_affine + PADDED_DIM + outputs, offset * (1.0 / CEILING))
    else:
        share = tl.program_id(0) - (INPUT_ROWS + PADDED_DIM) // ROWS
        shares = tl.num_programs(0) - (INPUT_ROWS + PADDED_DIM) // ROWS
        strides = (batch_stride, row_stride, column_stride)
        amax = pack_mask(mask, strides, packed_mask, share, shares, (n, height, row_tiles, tiles))
        tl.store(mask_amax + share, amax)
