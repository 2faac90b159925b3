"""All of a narrow gated layer's backward pass in one persistent kernel: what gate.py and linear.py do.

A program keeps both weights in shared memory and their gradients in registers, and takes every `splits`-th
run of positions. The gradients of the logit and the value never reach global memory.
"""

import triton
import triton.language as tl

from trimul.kernels.backward.common import (
    find_run,
    in_matrix,
    in_planes,
    load_tile,
    load_vector,
    narrow,
    span_of,
    store_tile,
)
from trimul.kernels.backward.gate import through_gate, unscale_gradient
from trimul.kernels.backward.norm import store_source_gradient
from trimul.kernels.common import matmul


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return matmul(a, b, tl.zeros([a.shape[0], b.shape[1]], tl.float32), PRECISION)


@triton.jit(do_not_specialize=["n", "splits", "steps"])
def layer_backward_kernel(
    normed: tl.tensor,
    normed_product: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    grads: tl.tensor,
    scales: tl.tensor,
    keep: tl.tensor,
    earlier: tl.tensor,
    shift: tl.tensor,
    rstd: tl.tensor,
    x_out: tl.tensor,
    product_out: tl.tensor,
    partials: tl.tensor,
    n: tl.int32,
    positions: tl.int32,
    splits: tl.int32,
    steps: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    DIM: tl.constexpr,
    VALUE_INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DIM_SPAN: tl.constexpr,
    VALUE_SPAN: tl.constexpr,
    OUTPUT_SPAN: tl.constexpr,
    POSITIONS: tl.constexpr,
    PRECISION: tl.constexpr,
    RESULT: tl.constexpr,
    WEIGHTS: tl.constexpr,
) -> None:
    """`x_out` gets the gradient of `normed`, plus any `earlier` layers', and `product_out` the other input's.

    With `rstd`, that of the value's input goes on through its norm. `partials` gets each split's share of the
    gradients of the WEIGHTS, or else zeros, and then of the biases. Any output may be None.
    """
    outputs = span_of(0, OUTPUTS, OUTPUT_SPAN)
    channels, value_channels = span_of(0, DIM, DIM_SPAN), span_of(0, VALUE_INPUTS, VALUE_SPAN)
    logit_weight = load_tile(in_matrix(weights, outputs, channels, DIM))
    value_weight = load_tile(in_matrix(weights + OUTPUTS * DIM, outputs, value_channels, VALUE_INPUTS))
    logit_bias, value_bias = (
        load_vector(bias, outputs)[:, None],
        load_vector(bias + OUTPUTS, outputs)[:, None],
    )
    if not RESULT:
        scale = load_vector(scales, outputs)
    if rstd is not None:
        offsets = load_vector(shift, value_channels)
    logit_share = tl.zeros([OUTPUT_SPAN, DIM_SPAN], tl.float32)
    value_share = tl.zeros([OUTPUT_SPAN, VALUE_SPAN], tl.float32)
    # The biases' gradients are columns 0 and 1 of a product: a plain sum would go through shared memory.
    sums, columns = tl.zeros([OUTPUT_SPAN, 16], tl.float32), tl.arange(0, 16)[None, :]
    column = columns + tl.zeros([POSITIONS, 16], tl.int32)
    for_logit = tl.where(column == 0, 1.0, 0.0).to(logit_weight.dtype)
    for_value = tl.where(column == 1, 1.0, 0.0).to(logit_weight.dtype)
    first = tl.program_id(0) * POSITIONS
    opening = find_run(first, n, positions, POSITIONS)
    if RESULT:
        dy = load_tile(in_matrix(grads, opening[1], outputs, OUTPUTS))
    if earlier is not None:
        so_far = load_tile(in_matrix(earlier, opening[0], channels, DIM))
    tl.assume(steps > 0)  # Otherwise ptxas makes every product wait for the one before.
    for step in range(steps):
        ahead = find_run((step * splits + tl.program_id(0)) * POSITIONS, n, positions, POSITIONS)
        run = find_run(first, n, positions, POSITIONS)
        first += splits * POSITIONS
        following = find_run(first, n, positions, POSITIONS)
        rows = load_tile(in_matrix(normed, ahead[0], channels, DIM))  # [positions, channels]
        if RESULT:
            value_rows = load_tile(in_matrix(normed_product, ahead[0], value_channels, VALUE_INPUTS))
            grad = dy.to(tl.float32)
        else:
            value_rows = rows
            grad = load_tile(in_planes((grads, row_stride, channel_stride), ahead[2], outputs))
            grad = unscale_gradient(grad, scale, load_vector(keep, ahead[0]))

        if rstd is not None:
            factors = load_vector(rstd, run[0])

        # [outputs, positions], so that a short run still fills the tensor cores' rows.
        logit = multiply(logit_weight, tl.trans(rows), PRECISION) + logit_bias
        value = multiply(value_weight, tl.trans(value_rows), PRECISION) + value_bias
        dlogit, dvalue = through_gate(tl.trans(grad), logit, value)
        dlogit, dvalue = narrow(dlogit, rows.dtype, PRECISION), narrow(dvalue, rows.dtype, PRECISION)

        if x_out is not None:
            dnormed = multiply(tl.trans(logit_weight), dlogit, PRECISION)
            if not RESULT:
                dnormed = matmul(tl.trans(value_weight), dvalue, dnormed, PRECISION)
        if product_out is not None:
            dproduct = multiply(tl.trans(value_weight), dvalue, PRECISION)
        if partials is not None:
            sums = matmul(dvalue, for_value, matmul(dlogit, for_logit, sums, PRECISION), PRECISION)
        if WEIGHTS:
            logit_share = matmul(dlogit, rows, logit_share, PRECISION)
            value_share = matmul(dvalue, value_rows, value_share, PRECISION)

        if RESULT:
            dy = load_tile(in_matrix(grads, following[1], outputs, OUTPUTS))
        if rstd is not None:
            again = in_matrix(normed_product if RESULT else normed, run[0], value_channels, VALUE_INPUTS)
            norm = (tl.load(again[0], again[1], 0.0, cache_modifier=".cg"), offsets, factors)
        if x_out is not None:
            total = tl.trans(narrow(dnormed, rows.dtype, "ieee")).to(tl.float32)
            if earlier is not None:
                total += so_far.to(tl.float32)
                so_far = load_tile(in_matrix(earlier, following[0], channels, DIM))
            if RESULT or rstd is None:
                store_tile(in_matrix(x_out, run[0], channels, DIM), total, "ieee")
            else:
                store_source_gradient((x_out,), total, norm, run, channels, DIM, PRECISION, False, True)
        if product_out is not None:
            total = tl.trans(narrow(dproduct, rows.dtype, "ieee")).to(tl.float32)
            if rstd is None:
                store_tile(in_matrix(product_out, run[0], value_channels, VALUE_INPUTS), total, "ieee")
            else:
                planes = (product_out, row_stride, channel_stride)
                store_source_gradient(
                    planes, total, norm, run, value_channels, VALUE_INPUTS, PRECISION, True, True
                )

    if partials is not None:
        partials += tl.program_id(0) * (OUTPUTS * (DIM + VALUE_INPUTS + 2))
        store_tile(in_matrix(partials, outputs, channels, DIM), logit_share, "ieee")
        partials += OUTPUTS * DIM
        store_tile(in_matrix(partials, outputs, value_channels, VALUE_INPUTS), value_share, "ieee")
        partials += OUTPUTS * VALUE_INPUTS
        tl.store(
            partials + columns * OUTPUTS + outputs[0][:, None], sums, outputs[1][:, None] & (columns < 2)
        )
