"""A gated linear layer, value * sigmoid(logit), computed again and differentiated.

It serves both the operands, whose value and logit come from x, and the result, whose value comes from the
product. A program keeps the weights of a few channels, and takes every `splits`-th run of positions.
"""

import triton
import triton.language as tl

from trimul.kernels.backward.common import find_channels, find_positions, narrow, within


@triton.jit
def load_layer(
    weights: tl.tensor,
    bias: tl.tensor,
    channels: tl.tensor,
    exist: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    columns = tl.arange(0, SPAN)[None, :]
    weight = tl.load(weights + channels * WIDTH + columns, exist & within(columns, WIDTH, SPAN), 0.0)
    return narrow(weight, weight.dtype, PRECISION), tl.load(bias + channels, exist, 0.0).to(tl.float32)


@triton.jit
def load_inputs(
    normed: tl.tensor, steps: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """[positions, channels]"""
    channels = tl.arange(0, SPAN)[None, :]
    used = live & within(channels, WIDTH, SPAN)
    return tl.load(normed + steps.to(tl.int64)[:, None] * WIDTH + channels, used, 0.0)


@triton.jit
def sigmoid(logit: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(logit * -1.4426950408889634))  # Squaring this is cheaper than dividing.
    return root * root


@triton.jit
def is_live(first: tl.tensor, positions: tl.tensor) -> tl.tensor:
    return first + tl.zeros([1], tl.int32) < positions  # Some interpreters cannot broadcast a scalar mask.


@triton.jit
def apply_layer(layer: tl.tuple, inputs: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return tl.dot(layer[0], tl.trans(inputs), input_precision=PRECISION) + layer[1]


@triton.jit(do_not_specialize=["n", "splits", "steps"])
def recompute_operands_kernel(
    normed: tl.tensor,
    logit_weights: tl.tensor,
    logit_bias: tl.tensor,
    value_weights: tl.tensor,
    value_bias: tl.tensor,
    mask: tl.tensor,
    operands: tl.tensor,
    n: tl.int32,
    positions: tl.int32,
    splits: tl.int32,
    steps: tl.int32,
    stride: tl.int64,
    slot_stride: tl.int64,
    channel_stride: tl.int64,
    HIDDEN: tl.constexpr,
    DIM: tl.constexpr,
    DIM_SPAN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Left and right, unscaled, with an unused slot between them."""
    CHUNKS: tl.constexpr = (OUTPUTS + CHANNELS - 1) // CHANNELS
    channels = tl.program_id(0) % CHUNKS * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    exist = within(channels, OUTPUTS, CHANNELS)
    logit_layer = load_layer(logit_weights, logit_bias, channels, exist, DIM, DIM_SPAN, PRECISION)
    value_layer = load_layer(value_weights, value_bias, channels, exist, DIM, DIM_SPAN, PRECISION)
    operands += find_channels(channels + channels // HIDDEN * HIDDEN, (slot_stride, channel_stride), HIDDEN)
    for step in tl.range(steps, num_stages=STAGES):
        first = (step * splits + tl.program_id(0) // CHUNKS) * POSITIONS
        live = is_live(first, positions)
        run = first + tl.arange(0, POSITIONS)
        inputs = load_inputs(normed, run, live, DIM, DIM_SPAN)
        keep = tl.load(mask + run, live, 0.0)[None, :]
        gate = sigmoid(apply_layer(logit_layer, inputs, PRECISION))
        operand = narrow(apply_layer(value_layer, inputs, PRECISION) * keep * gate, inputs.dtype, PRECISION)
        tl.store(operands + find_positions(first, n, stride, POSITIONS)[1][None, :], operand, live & exist)


@triton.jit
def store_share(
    partials: tl.tensor, share: tl.tensor, channels: tl.tensor, exist: tl.tensor, WIDTH: tl.constexpr
) -> None:
    columns = tl.arange(0, share.shape[1])[None, :]
    tl.store(partials + channels * WIDTH + columns, share, exist & (columns < WIDTH))


@triton.jit(do_not_specialize=["n", "splits", "steps"])
def gate_backward_kernel(
    normed: tl.tensor,
    logit_weights: tl.tensor,
    logit_bias: tl.tensor,
    value_weights: tl.tensor,
    value_bias: tl.tensor,
    mask: tl.tensor,
    normed_product: tl.tensor,
    dy: tl.tensor,
    dlogits: tl.tensor,
    dvalues: tl.tensor,
    logit_partials: tl.tensor,
    logit_bias_partials: tl.tensor,
    value_partials: tl.tensor,
    value_bias_partials: tl.tensor,
    n: tl.int32,
    positions: tl.int32,
    splits: tl.int32,
    steps: tl.int32,
    stride: tl.int64,
    slot_stride: tl.int64,
    channel_stride: tl.int64,
    HIDDEN: tl.constexpr,
    DIM: tl.constexpr,
    DIM_SPAN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    VALUE_INPUTS: tl.constexpr,
    VALUE_SPAN: tl.constexpr,
    RESULT: tl.constexpr,
    WEIGHTS: tl.constexpr,
    BIASES: tl.constexpr,
) -> None:
    """The gradients of the logit and the value, and each split's share of those of the WEIGHTS and BIASES.

    For the RESULT, `dy` is laid out as x is, and `dvalues` by position. For the operands both are
    planes, and may be the same ones.
    """
    CHUNKS: tl.constexpr = (OUTPUTS + CHANNELS - 1) // CHANNELS
    split = tl.program_id(0) // CHUNKS
    channels = tl.program_id(0) % CHUNKS * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    exist = within(channels, OUTPUTS, CHANNELS)
    logit_layer = load_layer(logit_weights, logit_bias, channels, exist, DIM, DIM_SPAN, PRECISION)
    value_layer = load_layer(value_weights, value_bias, channels, exist, VALUE_INPUTS, VALUE_SPAN, PRECISION)
    logit_share = tl.zeros([CHANNELS, DIM_SPAN], tl.float32)
    value_share = tl.zeros([CHANNELS, VALUE_SPAN], tl.float32)
    logit_sums = tl.zeros([CHANNELS, 16], tl.float32)
    value_sums = tl.zeros([CHANNELS, 16], tl.float32)
    ones = tl.full([POSITIONS, 16], 1.0, tl.float32).to(normed.dtype.element_ty)
    tl.assume(steps > 0)  # Otherwise ptxas makes every product wait for the one before.
    for step in tl.range(steps, num_stages=STAGES):
        first = (step * splits + split) * POSITIONS
        live = is_live(first, positions)
        pairs, places, real = find_positions(first, n, stride, POSITIONS)
        planes = find_channels(channels, (slot_stride, channel_stride), HIDDEN) + places[None, :]
        run = first + tl.arange(0, POSITIONS)
        logit_inputs = load_inputs(normed, run, live, DIM, DIM_SPAN)
        if RESULT:
            value_inputs = load_inputs(normed_product, run, live, VALUE_INPUTS, VALUE_SPAN)
            row = tl.program_id(0) % CHUNKS * CHANNELS + tl.arange(0, CHANNELS)[None, :]
            used = live & real[:, None] & within(row, OUTPUTS, CHANNELS)
            grad = tl.trans(tl.load(dy + pairs[:, None] * OUTPUTS + row, used, 0.0)).to(tl.float32)
        else:
            value_inputs = logit_inputs
            keep = tl.load(mask + run, live, 0.0)[None, :]
            grad = tl.load(dy + planes, live & exist, 0.0).to(tl.float32)
            grad = tl.where(real[None, :], grad * keep, 0.0)  # The padding may hold anything.

        gate = sigmoid(apply_layer(logit_layer, logit_inputs, PRECISION))
        dvalue = grad * gate
        dlogit = dvalue * (1.0 - gate) * apply_layer(value_layer, value_inputs, PRECISION)
        dlogit = narrow(dlogit, logit_inputs.dtype, PRECISION)
        dvalue = narrow(dvalue, logit_inputs.dtype, PRECISION)
        if BIASES:  # As products, since a plain sum would take the grads through shared memory.
            logit_sums = tl.dot(dlogit, ones, logit_sums, input_precision=PRECISION)
            value_sums = tl.dot(dvalue, ones, value_sums, input_precision=PRECISION)
        if WEIGHTS:
            logit_share = tl.dot(dlogit, logit_inputs, logit_share, input_precision=PRECISION)
            value_share = tl.dot(dvalue, value_inputs, value_share, input_precision=PRECISION)
        tl.store(dlogits + planes, dlogit, live & exist)
        by_position = run.to(tl.int64)[None, :] * OUTPUTS + channels
        tl.store(dvalues + (by_position if RESULT else planes), dvalue, live & exist)

    if WEIGHTS or BIASES:
        start = split * (OUTPUTS * (DIM + VALUE_INPUTS + 2))
        store_share(logit_partials + start, logit_share, channels, exist, DIM)
        store_share(value_partials + start, value_share, channels, exist, VALUE_INPUTS)
        store_share(logit_bias_partials + start, logit_sums, channels, exist, 1)
        store_share(value_bias_partials + start, value_sums, channels, exist, 1)
