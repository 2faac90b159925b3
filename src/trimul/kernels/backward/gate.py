"""A gated layer, value * sigmoid(logit), computed again and differentiated as far as its value and logit.

There are three. The logit always comes from x. So does the value of left and of right, while the RESULT's
comes from the product.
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
    span_of,
    store_tile,
)
from trimul.kernels.common import DROPOUT_STEPS, DropoutMask, matmul


@triton.jit
def unscale_gradient(grad: tl.tensor, scales: tl.tensor, scaled_mask: tl.tensor) -> tl.tensor:
    """An operand's gradient from before the mask. A contraction gave it in the other operand's scale."""
    grad = tl.where(scaled_mask[:, None] == 0, 0.0, grad.to(tl.float32))  # The padding may hold anything.
    return grad * scaled_mask[:, None] * scales[None, :]


@triton.jit
def through_gate(grad: tl.tensor, logit: tl.tensor, value: tl.tensor) -> tl.tuple:
    """(dlogit, dvalue)"""
    root = tl.rsqrt(1.0 + tl.exp2(logit * -1.4426950408889634))  # Squaring this is cheaper than dividing.
    gate = root * root
    dvalue = grad * gate
    return dvalue * (1.0 - gate) * value, dvalue


@triton.jit(do_not_specialize=["n", *DROPOUT_STEPS])
def gate_backward_kernel(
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
    # Written
    dlinear: tl.tensor,
    # Layout
    n: tl.int32,
    positions: tl.int32,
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
    # One product's tile
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    RESULT: tl.constexpr,
) -> None:
    """`weights`, `bias` and each position of `dlinear` hold the logit's part, and then the value's."""
    OUTPUT_TILES: tl.constexpr = (OUTPUTS + CHANNELS - 1) // CHANNELS
    run = find_run(tl.program_id(0) // OUTPUT_TILES * POSITIONS, n, positions, POSITIONS)
    outputs = span_of(tl.program_id(0) % OUTPUT_TILES * CHANNELS, OUTPUTS, CHANNELS)
    if RESULT:  # dy arrives while the products are computed.
        grad = load_tile(in_matrix(grads, run.in_x, outputs, OUTPUTS))
    else:
        grad = load_tile(in_planes(PlaneArray(grads, row_stride, channel_stride), run.in_planes, outputs))
    if dropout is not None:
        layout = DropoutMask(dropout, dropout_batch_step, dropout_row_step, dropout_column_step, n)
        grad = grad.to(tl.float32) * load_dropout(layout, run, outputs, DROPOUT_WIDTH)

    value_weights = weights + OUTPUTS * DIM
    logit = tl.zeros([POSITIONS, CHANNELS], tl.float32)
    value = tl.zeros([POSITIONS, CHANNELS], tl.float32)
    for start in range(0, DIM, DEPTH):
        inputs = span_of(start, DIM, DEPTH)
        rows = load_tile(in_matrix(normed, run.by_position, inputs, DIM))
        logit = matmul(rows, tl.trans(load_tile(in_matrix(weights, outputs, inputs, DIM))), logit, PRECISION)
        if not RESULT:
            weight = load_tile(in_matrix(value_weights, outputs, inputs, DIM))
            value = matmul(rows, tl.trans(weight), value, PRECISION)
    if RESULT:
        for start in range(0, VALUE_INPUTS, DEPTH):
            inputs = span_of(start, VALUE_INPUTS, DEPTH)
            rows = load_tile(in_matrix(normed_product, run.by_position, inputs, VALUE_INPUTS))
            weight = load_tile(in_matrix(value_weights, outputs, inputs, VALUE_INPUTS))
            value = matmul(rows, tl.trans(weight), value, PRECISION)
    else:
        grad = unscale_gradient(grad, load_vector(scales, outputs), load_vector(scaled_mask, run.by_position))

    logit += load_vector(bias, outputs)[None, :]
    value += load_vector(bias + OUTPUTS, outputs)[None, :]
    dlogit, dvalue = through_gate(grad.to(tl.float32), logit, value)
    store_tile(in_matrix(dlinear, run.by_position, outputs, 2 * OUTPUTS), dlogit, PRECISION)
    store_tile(in_matrix(dlinear + OUTPUTS, run.by_position, outputs, 2 * OUTPUTS), dvalue, PRECISION)
