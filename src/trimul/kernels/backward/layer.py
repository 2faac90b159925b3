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
from trimul.kernels.backward.linear import store_bias_share
from trimul.kernels.backward.norm import store_source_gradient
from trimul.kernels.common import matmul


@triton.jit(do_not_specialize=["n", "splits", "steps"])
def layer_backward_kernel(
    normed: tl.tensor,
    normed_product: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    grads: tl.tensor,
    scales: tl.tensor,
    mask: tl.tensor,
    mask_scale: tl.tensor,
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
    STAGES: tl.constexpr,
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
    logit_share = tl.zeros([OUTPUT_SPAN, DIM_SPAN], tl.float32)
    value_share = tl.zeros([OUTPUT_SPAN, VALUE_SPAN], tl.float32)
    logit_sums, value_sums = tl.zeros([OUTPUT_SPAN, 16], tl.float32), tl.zeros([OUTPUT_SPAN, 16], tl.float32)
    ones = tl.full([POSITIONS, 16], 1.0, tl.float32).to(normed.dtype.element_ty)
    tl.assume(steps > 0)  # Otherwise ptxas makes every product wait for the one before.
    for step in tl.range(steps, num_stages=STAGES):
        run = find_run((step * splits + tl.program_id(0)) * POSITIONS, n, positions, POSITIONS)
        rows = load_tile(in_matrix(normed, run[0], channels, DIM))  # [positions, channels]
        if RESULT:
            value_rows = load_tile(in_matrix(normed_product, run[0], value_channels, VALUE_INPUTS))
            grad = load_tile(in_matrix(grads, run[1], outputs, OUTPUTS)).to(tl.float32)
        else:
            value_rows = rows
            grad = load_tile(in_planes((grads, row_stride, channel_stride), run[2], outputs))
            grad = unscale_gradient(grad, scale, (mask, mask_scale), run, n)

        # [outputs, positions], so that a short run still fills the tensor cores' rows.
        logit = matmul(logit_weight, tl.trans(rows), None, PRECISION) + logit_bias
        value = matmul(value_weight, tl.trans(value_rows), None, PRECISION) + value_bias
        dlogit, dvalue = through_gate(tl.trans(grad), logit, value)
        dlogit, dvalue = narrow(dlogit, rows.dtype, PRECISION), narrow(dvalue, rows.dtype, PRECISION)

        if x_out is not None:
            dnormed = matmul(tl.trans(logit_weight), dlogit, None, PRECISION)
            if not RESULT:
                dnormed = matmul(tl.trans(value_weight), dvalue, dnormed, PRECISION)
        if product_out is not None:
            dproduct = matmul(tl.trans(value_weight), dvalue, None, PRECISION)
        if partials is not None:  # As products, since a plain sum would take them through shared memory.
            logit_sums = matmul(dlogit, ones, logit_sums, PRECISION)
            value_sums = matmul(dvalue, ones, value_sums, PRECISION)
        if WEIGHTS:
            logit_share = matmul(dlogit, rows, logit_share, PRECISION)
            value_share = matmul(dvalue, value_rows, value_share, PRECISION)

        if x_out is not None:
            total = tl.trans(dnormed)
            if earlier is not None:
                total += load_tile(in_matrix(earlier, run[0], channels, DIM)).to(tl.float32)
            if RESULT or rstd is None:
                store_tile(in_matrix(x_out, run[0], channels, DIM), total, "ieee")
            else:
                norm = (rows, shift, rstd)
                store_source_gradient((x_out,), total, norm, run, channels, DIM, PRECISION, False)
        if product_out is not None:
            total = tl.trans(dproduct)
            if rstd is None:
                store_tile(in_matrix(product_out, run[0], value_channels, VALUE_INPUTS), total, "ieee")
            else:
                planes = (product_out, row_stride, channel_stride)
                norm = (value_rows, shift, rstd)
                store_source_gradient(planes, total, norm, run, value_channels, VALUE_INPUTS, PRECISION, True)

    if partials is not None:
        partials += tl.program_id(0) * (OUTPUTS * (DIM + VALUE_INPUTS + 2))
        store_tile(in_matrix(partials, outputs, channels, DIM), logit_share, "ieee")
        partials += OUTPUTS * DIM
        store_tile(in_matrix(partials, outputs, value_channels, VALUE_INPUTS), value_share, "ieee")
        partials += OUTPUTS * VALUE_INPUTS
        store_bias_share(partials, logit_sums, outputs)
        store_bias_share(partials + OUTPUTS, value_sums, outputs)
