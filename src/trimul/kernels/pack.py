"""Pass 0: scale and round the weights to float16, and lay out the mask.

Every scale is a power of two, taken from a bound that holds for any x. docs/accuracy.md has the argument.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from trimul.kernels.common import (
    BLOCK,
    CEILING,
    INPUT_BETA,
    INPUT_GAMMA,
    LEFT_SCALE,
    OUTPUT_BIAS,
    OUTPUT_SCALE,
    PRODUCT_BETA,
    PRODUCT_GAMMA,
    PRODUCT_SCALE,
    RIGHT_SCALE,
    constant,
    gated,
    packed_row,
    padded,
    pdl_wait,
    reciprocal,
    scale_above,
)
from trimul.problem.weights import Weights

MASK_COLUMNS = constant(1024)  # at a time
TO_LOGIT = constant(-1 / math.log(2))


class FirstNorm(NamedTuple):
    gamma: tl.tensor
    beta: tl.tensor
    scale: tl.tensor  # The projection multiplies the norm's output divided by this.
    columns: tl.tensor


class LinearRows(NamedTuple):
    """Rows of a linear layer that follows the first norm. Each output lies within `radius` of `centre`."""

    weight: tl.tensor
    bias: tl.tensor
    centre: tl.tensor
    radius: tl.tensor


class ProjectionTable(NamedTuple):
    weights: tl.tensor
    bias: tl.tensor
    columns: tl.tensor
    width: tl.tensor


class MaskLayout(NamedTuple):
    batch_stride: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor
    height: tl.tensor
    n: tl.tensor


@triton.jit
def load_rows(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, shape: tl.tuple) -> tl.tensor:
    inside = (rows < shape[0])[:, None] & (columns < shape[1])[None, :]
    return tl.load(matrix + rows[:, None] * shape[1] + columns[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def load_vector(vector: tl.tensor, indices: tl.tensor, length: tl.tensor) -> tl.tensor:
    if vector is None:
        return tl.zeros(indices.shape, tl.float32)
    else:
        return tl.load(vector + indices, indices < length, 0.0).to(tl.float32)


@triton.jit
def load_linear(
    matrix: tl.tensor, bias: tl.tensor, norm: FirstNorm, rows: tl.tensor, shape: tl.tuple
) -> LinearRows:
    """A standardised row is no longer than sqrt(dim), which gives the radius.

    Its extra 1% and its last term cover rounding both factors to float16.
    """
    weight = load_rows(matrix, rows, norm.columns, shape)
    offset = load_vector(bias, rows, shape[0])
    spread = weight * norm.gamma[None, :]
    shift = weight * norm.beta[None, :]
    scale = scale_above(tl.max(tl.abs(spread), 1))
    small = spread * reciprocal(scale)[:, None]  # The squares of the weights themselves could overflow.
    radius = tl.sqrt(1.01 * shape[1] * tl.sum(small * small, 1)) * scale + tl.sum(tl.abs(shift), 1) * 2.0**-9
    return LinearRows(weight * norm.scale[None, :], offset, offset + tl.sum(shift, 1), radius)


@triton.jit
def store_rows(table: ProjectionTable, rows: tl.tensor, linear: LinearRows, factor: tl.tensor) -> None:
    pointers = table.weights + rows[:, None] * table.width + table.columns[None, :]
    tl.store(pointers, linear.weight * factor[:, None], (table.columns < table.width)[None, :])
    tl.store(table.bias + rows, linear.bias * factor)


@triton.jit
def store_gate(table: ProjectionTable, rows: tl.tensor, gate: LinearRows) -> tl.tensor:
    """Pack a gate, and return the largest value that it can take.

    A gate with weights beyond float16's range is a step function, and stays one when scaled down to fit.
    """
    factor = TO_LOGIT * tl.minimum(reciprocal(scale_above(tl.max(tl.abs(gate.weight), 1))) * CEILING, 1.0)
    store_rows(table, rows, gate, factor)
    return gated(1.0, (gate.centre + gate.radius) * factor)


@triton.jit
def store_operand(
    table: ProjectionTable, rows: tl.tensor, value: LinearRows, gate: LinearRows, limit: tl.tensor
) -> tl.tensor:
    """Pack left or right so that its planes stay within `limit`, and return the scale that they are in."""
    value_max = tl.abs(value.centre) + value.radius
    gate_max = store_gate(table, rows + BLOCK, gate)
    # The floor keeps the weights themselves in range when they make up for a gate that is nearly shut.
    floor = tl.maximum(value_max, tl.max(tl.abs(value.weight), 1)) * (1.0 / CEILING)
    scale = scale_above(tl.maximum(value_max * gate_max / limit, floor))
    store_rows(table, rows, value, reciprocal(scale))
    return scale


@triton.jit
def pack_mask(
    mask: tl.tensor, layout: MaskLayout, packed: tl.tensor, program: tl.tensor, splits: tl.tensor
) -> tl.tensor:
    """Copy every `splits`-th row of one batch element as float32, and return their finite amax."""
    n = layout.n
    element = (program // splits).to(tl.int64)
    row = program % splits
    amax = tl.zeros([MASK_COLUMNS], tl.float32)
    while row < layout.height:
        start = 0
        while start < n:
            columns = start + tl.arange(0, MASK_COLUMNS)
            values = (columns < n).to(tl.float32)
            if mask is not None:
                source = mask + element * layout.batch_stride + row * layout.row_stride
                values = tl.load(source + columns * layout.column_stride, columns < n, 0).to(tl.float32)
            target = packed + (element * layout.height + row) * padded(n) + columns
            tl.store(target, values, columns < padded(n))
            amax = tl.maximum(amax, tl.where(tl.abs(values) < float("inf"), tl.abs(values), 0.0))
            start += MASK_COLUMNS
        row += splits
    return tl.max(amax)


@triton.jit
def prefetch_pages(x: tl.tensor, pages: tl.tensor) -> None:
    """Bring the first pages of x, of 4096 bytes, into L2. Each thread takes one."""
    PTX: tl.constexpr = "{.reg .pred p; setp.lt.s32 p,$2,$3; @p cp.async.bulk.prefetch.L2.global [$1],4096;}"
    page = tl.program_id(0) + tl.num_programs(0) * tl.arange(0, 32)
    address = x.to(tl.int64) + page * 4096
    tl.inline_asm_elementwise(PTX, "=r,l,r,r", [address, page, pages], tl.int32, is_pure=False, pack=1)


PACK_SCALARS = ("batch_stride", "row_stride", "column_stride", "n", "height", "mask_splits", "pages", "swap")


@triton.jit(do_not_specialize=["x", "mask", *Weights._fields, *PACK_SCALARS])
def pack_kernel(
    # The call's tensors. Those that `Weights` may lack may be None, and so may the mask.
    x: tl.tensor,
    mask: tl.tensor,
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
    # The tables that it fills
    input_affine: tl.tensor,
    projection: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    output_affine: tl.tensor,
    product_affine: tl.tensor,
    packed_mask: tl.tensor,
    mask_amax: tl.tensor,
    # The mask's layout
    batch_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    n: tl.int32,
    height: tl.int32,
    mask_splits: tl.int32,
    # Options
    pages: tl.int32,  # of x to prefetch
    swap: tl.int32,  # 1 to pack right first, and left second
    limit: tl.float32,  # of an operand's magnitude in the planes
    # The layer
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATE_LAST: tl.constexpr,
    # A program's tile, and its launch
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Each program packs ROWS rows of the operands, the output gate or the output, or a split of the mask."""
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    PADDED_HIDDEN: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK * BLOCK
    GATES: tl.constexpr = DIM if GATE_LAST else HIDDEN
    INPUT_ROWS: tl.constexpr = PADDED_HIDDEN + (GATES + 2 * BLOCK - 1) // (2 * BLOCK) * (2 * BLOCK)
    if DEPENDENT:
        pdl_wait()
        prefetch_pages(x, pages)  # Memory is idle while a cold host launches the projection.
    if right is None:
        right = left + HIDDEN * DIM
        right_gate = left_gate + HIDDEN * DIM
        right_bias = None if left_bias is None else left_bias + HIDDEN
        right_gate_bias = None if left_gate_bias is None else left_gate_bias + HIDDEN
    first = tl.program_id(0) * ROWS
    columns = tl.arange(0, SPAN)

    if first < INPUT_ROWS:  # the layers that follow the first norm
        gamma = load_vector(norm_weight, columns, DIM)
        beta = load_vector(norm_bias, columns, DIM)
        norm_scale = scale_above(tl.abs(gamma) + tl.abs(beta) * (1.0 / 32))  # The norm then stays under 64.
        norm = FirstNorm(gamma, beta, norm_scale, columns)
        table = ProjectionTable(projection, bias, columns, PADDED_DIM)
        if first < PADDED_HIDDEN:  # left and right
            channels = first + tl.arange(0, ROWS)
            shift = swap * PADDED_HIDDEN
            a = load_linear(left, left_bias, norm, channels, (HIDDEN, DIM))
            a_gate = load_linear(left_gate, left_gate_bias, norm, channels, (HIDDEN, DIM))
            b = load_linear(right, right_bias, norm, channels, (HIDDEN, DIM))
            b_gate = load_linear(right_gate, right_gate_bias, norm, channels, (HIDDEN, DIM))
            a_scale = store_operand(table, packed_row(channels + shift), a, a_gate, limit)
            b_scale = store_operand(table, packed_row(channels + PADDED_HIDDEN - shift), b, b_gate, limit)
            tl.store(product_affine + PRODUCT_SCALE * PADDED_HIDDEN + channels, a_scale * b_scale)
            tl.store(product_affine + LEFT_SCALE * PADDED_HIDDEN + shift + channels, a_scale)
            tl.store(product_affine + RIGHT_SCALE * PADDED_HIDDEN - shift + channels, b_scale)
        else:  # the output gate
            gates = first - PADDED_HIDDEN + tl.arange(0, ROWS)
            gate = load_linear(out_gate, out_gate_bias, norm, gates, (GATES, DIM))
            store_gate(table, gates + 4 * PADDED_HIDDEN, gate)
            if first == PADDED_HIDDEN:
                inside = columns < PADDED_DIM
                factor = reciprocal(norm_scale)
                tl.store(input_affine + INPUT_GAMMA * PADDED_DIM + columns, gamma * factor, inside)
                tl.store(input_affine + INPUT_BETA * PADDED_DIM + columns, beta * factor, inside)

    elif first < INPUT_ROWS + PADDED_DIM:  # the second norm and the output projection
        outputs = first - INPUT_ROWS + tl.arange(0, ROWS)
        inside = columns < PADDED_HIDDEN
        gamma = load_vector(out_norm_weight, columns, HIDDEN)
        beta = load_vector(out_norm_bias, columns, HIDDEN)
        norm_scale = scale_above((HIDDEN**0.5 * tl.abs(gamma) + tl.abs(beta)) * (1.0 / CEILING))
        weight = load_rows(out, outputs, columns, (DIM, HIDDEN)) * norm_scale[None, :]
        offset = load_vector(out_bias, outputs, DIM)
        # The output gate is CEILING times too large, so whatever it multiplies is divided by CEILING.
        if first == INPUT_ROWS:
            factor = reciprocal(norm_scale) * (1.0 if GATE_LAST else 1.0 / CEILING)
            tl.store(product_affine + PRODUCT_GAMMA * PADDED_HIDDEN + columns, gamma * factor, inside)
            tl.store(product_affine + PRODUCT_BETA * PADDED_HIDDEN + columns, beta * factor, inside)
        scale = scale_above(tl.max(tl.abs(weight), 1) * (1.0 / CEILING))
        pointers = output + outputs[:, None] * PADDED_HIDDEN + columns[None, :]
        tl.store(pointers, weight * reciprocal(scale)[:, None], inside[None, :])
        scales = output_affine + OUTPUT_SCALE * PADDED_DIM + outputs
        tl.store(scales, scale * (1.0 / CEILING if GATE_LAST else 1.0))
        tl.store(output_affine + OUTPUT_BIAS * PADDED_DIM + outputs, offset * (1.0 / CEILING))

    else:  # the mask
        split = (first - INPUT_ROWS - PADDED_DIM) // ROWS
        layout = MaskLayout(batch_stride, row_stride, column_stride, height, n)
        tl.store(mask_amax + split, pack_mask(mask, layout, packed_mask, split, mask_splits))
