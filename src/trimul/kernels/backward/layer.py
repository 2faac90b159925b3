"""All of a narrow gated layer's backward pass in one persistent kernel: what gate.py and linear.py do.

A program keeps both weights in shared memory and their gradients in registers, and takes every `splits`-th
run of positions. The gradients of the logit and the value never reach global memory.
"""

import triton
import triton.language as tl

from trimul.kernels.backward.common import (
    PlaneArray,
    find_run,
    in_matrix,
    in_planes,
    load_dropout,
    load_tile,
    load_vector,
    narrow,
    span_of,
    store_tile,
)
from trimul.kernels.backward.gate import through_gate, unscale_gradient
from trimul.kernels.backward.norm import NormedRows, store_source_gradient
from trimul.kernels.common import DROPOUT_STEPS, DropoutMask, matmul


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return matmul(a, b, tl.zeros([a.shape[0], b.shape[1]], tl.float32), PRECISION)


@triton.jit(do_not_specialize=["n", "splits", "steps", *DROPOUT_STEPS])
def layer_backward_kernel(
    # The layer's inputs and parameters
    normed: tl.tensor,
    normed_product: tl.tensor,  # for the RESULT
    weights: tl.tensor,
    bias: tl.tensor,
    # Its output's gradient: dy for the RESULT, and otherwise planes
    grads: tl.tensor,
    scales: tl.tensor,
    scaled_mask: tl.tensor,
    dropout: tl.tensor,  # of the RESULT, or None
    # The gradient of `normed` from the layers so far, or None
    earlier: tl.tensor,
    # The norm through which to take the gradient of the value's input, or None
    shift: tl.tensor,
    rstd: tl.tensor,
    dresidual: tl.tensor,  # what x's gradient gets besides, or None
    # Written, or None
    x_out: tl.tensor,  # the gradient of `normed`, or of x
    product_out: tl.tensor,  # the gradient of `normed_product`, or of the product
    partials: tl.tensor,  # for each split: the weights' gradients (zeros unless WEIGHTS), then the biases'
    # Layout
    n: tl.int32,
    positions: tl.int32,
    splits: tl.int32,
    steps: tl.int32,  # runs in each split
    row_stride: tl.int64,
    channel_stride: tl.int64,
    dropout_batch_step: tl.int32,
    dropout_row_step: tl.int32,
    dropout_column_step: tl.int32,
    DROPOUT_WIDTH: tl.constexpr,
    # The layer's widths
    DIM: tl.constexpr,
    VALUE_INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    # A program's tiles
    DIM_SPAN: tl.constexpr,
    VALUE_SPAN: tl.constexpr,
    OUTPUT_SPAN: tl.constexpr,
    POSITIONS: tl.constexpr,
    PRECISION: tl.constexpr,
    RESULT: tl.constexpr,
    WEIGHTS: tl.constexpr,
) -> None:
    outputs = span_of(0, OUTPUTS, OUTPUT_SPAN)
    channels = span_of(0, DIM, DIM_SPAN)
    value_channels = span_of(0, VALUE_INPUTS, VALUE_SPAN)
    logit_weight = load_tile(in_matrix(weights, outputs, channels, DIM))
    value_weight = load_tile(in_matrix(weights + OUTPUTS * DIM, outputs, value_channels, VALUE_INPUTS))
    logit_bias = load_vector(bias, outputs)[:, None]
    value_bias = load_vector(bias + OUTPUTS, outputs)[:, None]
    if not RESULT:
        scale = load_vector(scales, outputs)
    if rstd is not None:
        norm_shift = load_vector(shift, value_channels)
    dlogit_weight = tl.zeros([OUTPUT_SPAN, DIM_SPAN], tl.float32)
    dvalue_weight = tl.zeros([OUTPUT_SPAN, VALUE_SPAN], tl.float32)
    # The biases' gradients are columns 0 and 1 of a product: a plain sum would go through shared memory.
    dbias = tl.zeros([OUTPUT_SPAN, 16], tl.float32)
    columns = tl.arange(0, 16)[None, :]
    column = columns + tl.zeros([POSITIONS, 16], tl.int32)
    for_logit = tl.where(column == 0, 1.0, 0.0).to(logit_weight.dtype)
    for_value = tl.where(column == 1, 1.0, 0.0).to(logit_weight.dtype)
    first = tl.program_id(0) * POSITIONS
    first_run = find_run(first, n, positions, POSITIONS)
    if RESULT:
        dy = load_tile(in_matrix(grads, first_run.in_x, outputs, OUTPUTS))
    if earlier is not None:
        so_far = load_tile(in_matrix(earlier, first_run.by_position, channels, DIM))
    tl.assume(steps > 0)  # Otherwise ptxas makes every product wait for the one before.
    for step in range(steps):
        # `ahead` equals `run`. The compiler prefetches its loads, and so computes it some steps early.
        ahead = find_run((step * splits + tl.program_id(0)) * POSITIONS, n, positions, POSITIONS)
        run = find_run(first, n, positions, POSITIONS)
        first += splits * POSITIONS
        following = find_run(first, n, positions, POSITIONS)
        rows = load_tile(in_matrix(normed, ahead.by_position, channels, DIM))  # [positions, channels]
        if RESULT:
            value_rows = load_tile(in_matrix(normed_product, ahead.by_position, value_channels, VALUE_INPUTS))
            grad = dy.to(tl.float32)
            if dropout is not None:
                layout = DropoutMask(dropout, dropout_batch_step, dropout_row_step, dropout_column_step, n)
                grad *= load_dropout(layout, run, outputs, DROPOUT_WIDTH)
        else:
            value_rows = rows
            grad = load_tile(
                in_planes(PlaneArray(grads, row_stride, channel_stride), ahead.in_planes, outputs)
            )
            grad = unscale_gradient(grad, scale, load_vector(scaled_mask, ahead.by_position))

        if rstd is not None:
            run_rstd = load_vector(rstd, run.by_position)

        # [outputs, positions], so that a short run still fills the tensor cores' rows.
        logit = multiply(logit_weight, tl.trans(rows), PRECISION) + logit_bias
        value = multiply(value_weight, tl.trans(value_rows), PRECISION) + value_bias
        dlogit, dvalue = through_gate(tl.trans(grad), logit, value)
        dlogit = narrow(dlogit, rows.dtype, PRECISION)
        dvalue = narrow(dvalue, rows.dtype, PRECISION)

        if x_out is not None:
            dnormed = multiply(tl.trans(logit_weight), dlogit, PRECISION)
            if not RESULT:
                dnormed = matmul(tl.trans(value_weight), dvalue, dnormed, PRECISION)
        if product_out is not None:
            dproduct = multiply(tl.trans(value_weight), dvalue, PRECISION)
        if partials is not None:
            dbias = matmul(dlogit, for_logit, dbias, PRECISION)
            dbias = matmul(dvalue, for_value, dbias, PRECISION)
        if WEIGHTS:
            dlogit_weight = matmul(dlogit, rows, dlogit_weight, PRECISION)
            dvalue_weight = matmul(dvalue, value_rows, dvalue_weight, PRECISION)

        if RESULT:
            dy = load_tile(in_matrix(grads, following.in_x, outputs, OUTPUTS))
        if rstd is not None:
            again = in_matrix(
                normed_product if RESULT else normed, run.by_position, value_channels, VALUE_INPUTS
            )
            rows_again = tl.load(again.pointers, again.exist, 0.0, cache_modifier=".cg")
            norm = NormedRows(rows_again, norm_shift, run_rstd)
        if x_out is not None:
            acc = tl.trans(narrow(dnormed, rows.dtype, "ieee")).to(tl.float32)
            if earlier is not None:
                acc += so_far.to(tl.float32)
                so_far = load_tile(in_matrix(earlier, following.by_position, channels, DIM))
            if RESULT or rstd is None:
                store_tile(in_matrix(x_out, run.by_position, channels, DIM), acc, "ieee")
            else:
                dx = PlaneArray(x_out, row_stride, channel_stride)
                store_source_gradient(
                    dx, acc, dresidual, norm, run, channels, DIM, PRECISION, PRODUCT=False, JOINED=True
                )
        if product_out is not None:
            acc = tl.trans(narrow(dproduct, rows.dtype, "ieee")).to(tl.float32)
            if rstd is None:
                store_tile(in_matrix(product_out, run.by_position, value_channels, VALUE_INPUTS), acc, "ieee")
            else:
                planes = PlaneArray(product_out, row_stride, channel_stride)
                store_source_gradient(
                    planes,
                    acc,
                    None,
                    norm,
                    run,
                    value_channels,
                    VALUE_INPUTS,
                    PRECISION,
                    PRODUCT=True,
                    JOINED=True,
                )

    if partials is not None:
        partials += tl.program_id(0) * (OUTPUTS * (DIM + VALUE_INPUTS + 2))
        store_tile(in_matrix(partials, outputs, channels, DIM), dlogit_weight, "ieee")
        partials += OUTPUTS * DIM
        store_tile(in_matrix(partials, outputs, value_channels, VALUE_INPUTS), dvalue_weight, "ieee")
        partials += OUTPUTS * VALUE_INPUTS
        tl.store(
            partials + columns * OUTPUTS + outputs.offsets[:, None],
            dbias,
            outputs.exist[:, None] & (columns < 2),
        )
