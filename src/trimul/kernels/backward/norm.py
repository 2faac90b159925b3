"""A LayerNorm computed again, and the gradient through a linear layer and the LayerNorm before it.

Both serve either norm. The first one's source is x, and the second one's is the product, in planes.
"""

import triton
import triton.language as tl

from trimul.kernels.backward.common import find_channels, find_positions, narrow, within
from trimul.kernels.common import padded


@triton.jit
def load_source(
    source: tl.tuple,
    first: tl.tensor,
    sizes: tl.tuple,
    WIDTH: tl.constexpr,
    POSITIONS: tl.constexpr,
    SPAN: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> tl.tensor:
    """[positions, channels] as they are stored. The product's padding may hold anything."""
    values, stride, channel_stride = source
    n, positions = sizes
    pairs, places, real = find_positions(first, n, stride, POSITIONS)
    live = (first + tl.arange(0, POSITIONS) < positions)[:, None]
    channels = tl.arange(0, SPAN)[None, :]
    used = live & within(channels, WIDTH, SPAN)
    if PRODUCT:  # Whole runs, so that the loads are wide.
        return tl.load(values + places[:, None] + channels.to(tl.int64) * channel_stride, used, 0.0)
    else:
        return tl.load(values + pairs[:, None] * WIDTH + channels, used & real[:, None], 0.0)


@triton.jit
def load_row(vector: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, SPAN)
    return tl.load(vector + channels, within(channels, WIDTH, SPAN), 0.0).to(tl.float32)[None, :]


@triton.jit
def unscale(
    product: tl.tensor,
    scales: tl.tensor,
    mask_scale: tl.tensor,
    real: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    scale = tl.load(mask_scale)
    return tl.where(real[:, None], product * (load_row(scales, WIDTH, SPAN) * scale * scale), 0.0)


@triton.jit(do_not_specialize=["n"])
def renormalise_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    mask_scale: tl.tensor,
    norm: tl.tensor,
    moments: tl.tensor,
    normed: tl.tensor,
    n: tl.int32,
    positions: tl.int32,
    source_stride: tl.int64,
    source_channel_stride: tl.int64,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    POSITIONS: tl.constexpr,
    PRECISION: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    """`norm` is the weight and then the bias. `moments` gets every mean, and then every 1 / deviation."""
    first = tl.program_id(0) * POSITIONS
    steps = first + tl.arange(0, POSITIONS)
    pairs, _, real = find_positions(first, n, source_stride, POSITIONS)
    channels = tl.arange(0, SPAN)[None, :]
    used = within(channels, WIDTH, SPAN)
    source = (values, source_stride, source_channel_stride)
    rows = load_source(source, first, (n, positions), WIDTH, POSITIONS, SPAN, PRODUCT).to(tl.float32)
    if PRODUCT:
        origin = 0.0
        rows = unscale(rows, scales, mask_scale + first // (n * padded(n)), real, WIDTH, SPAN)
    else:  # as in the forward pass
        origin = tl.load(values + pairs * WIDTH, real, 0.0).to(tl.float32)
        rows = tl.where(used, rows - origin[:, None], 0.0)
    mean = tl.sum(rows, 1) * (1.0 / WIDTH)
    rows = tl.where(used, rows - mean[:, None], 0.0)
    rstd = tl.rsqrt(tl.sum(rows * rows, 1) * (1.0 / WIDTH) + eps)
    tl.store(moments + steps, origin + mean)
    tl.store(moments + positions + steps, rstd)
    rows *= rstd[:, None] * load_row(norm, WIDTH, SPAN)
    rows += load_row(norm + WIDTH, WIDTH, SPAN)
    normed += steps.to(tl.int64)[:, None] * WIDTH + channels
    tl.store(normed, narrow(rows, normed.dtype.element_ty, PRECISION), used)


@triton.jit(do_not_specialize=["n"])
def norm_backward_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    mask_scale: tl.tensor,
    norm: tl.tensor,
    moments: tl.tensor,
    weights: tl.tensor,
    grads: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    n: tl.int32,
    positions: tl.int32,
    source_stride: tl.int64,
    source_channel_stride: tl.int64,
    stride: tl.int64,
    slot_stride: tl.int64,
    channel_stride: tl.int64,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    POSITIONS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    """`grads` are the gradients of the linear layer's OUTPUTS, and `weights` is its [OUTPUTS, WIDTH].

    For x the grads are planes, and for the PRODUCT they are by position. `out` gets the gradient of the
    source, as x or as planes. `partials` gets this program's share of the gradients of the norm's weight and
    bias. Either of those may be None.
    """
    first = tl.program_id(0) * POSITIONS
    steps = first + tl.arange(0, POSITIONS)
    pairs, places, real = find_positions(first, n, stride, POSITIONS)
    live = (steps < positions)[:, None]
    channels = tl.arange(0, SPAN)[None, :]
    used = within(channels, WIDTH, SPAN)

    # These arrive while the product is computed.
    source = (values, source_stride, source_channel_stride)
    stored = load_source(source, first, (n, positions), WIDTH, POSITIONS, SPAN, PRODUCT)
    mean = tl.load(moments + steps, steps < positions, 0.0)[:, None]
    rstd = tl.load(moments + positions + steps, steps < positions, 0.0)[:, None]

    grad = tl.zeros([POSITIONS, SPAN], tl.float32)
    for start in range(0, OUTPUTS, DEPTH):
        outputs = start + tl.arange(0, DEPTH)
        exist = within(outputs, OUTPUTS, DEPTH)
        if PRODUCT:
            block = grads + steps.to(tl.int64)[:, None] * OUTPUTS + outputs[None, :]
        else:
            block = (
                grads
                + places[:, None]
                + find_channels(outputs, (slot_stride, channel_stride), HIDDEN)[None, :]
            )
        weight = tl.load(weights + outputs[:, None] * WIDTH + channels, exist[:, None] & used, 0.0)
        weight = narrow(weight, weight.dtype, PRECISION)
        grad = tl.dot(tl.load(block, live & exist[None, :], 0.0), weight, grad, input_precision=PRECISION)

    rows = stored.to(tl.float32)
    if PRODUCT:
        rows = unscale(rows, scales, mask_scale + first // (n * padded(n)), real, WIDTH, SPAN)
    rows = tl.where(used, (rows - mean) * rstd, 0.0)
    if partials is not None:
        partials += tl.program_id(0).to(tl.int64) * (2 * WIDTH) + channels
        tl.store(partials, tl.sum(grad * rows, 0)[None, :], used)
        tl.store(partials + WIDTH, tl.sum(grad, 0)[None, :], used)
    if out is not None:
        grad *= load_row(norm, WIDTH, SPAN)
        common = tl.sum(grad, 1)[:, None] * (1.0 / WIDTH)
        along = tl.sum(grad * rows, 1)[:, None] * (1.0 / WIDTH)
        grad = (grad - common - rows * along) * rstd
        if not PRODUCT:
            tl.store(out + pairs[:, None] * WIDTH + channels, grad, live & real[:, None] & used)
        else:
            out += places[:, None] + channels.to(tl.int64) * channel_stride
            tl.store(out, narrow(grad, out.dtype.element_ty, PRECISION), live & used)
