"""A LayerNorm computed again, and the gradient through a linear layer and the LayerNorm before it.

Both serve either norm. The first one's source is x, and the second one's is the product, in planes.
"""

import triton
import triton.language as tl

from trimul.kernels.backward.common import find_positions, narrow, within


@triton.jit
def standardised(
    source: tl.tuple, first: tl.tensor, sizes: tl.tuple, WIDTH: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tuple:
    """[positions, channels] at zero mean and unit variance, and the factor that gave each that variance."""
    values, units, mask_unit, stride, channel_stride, eps = source
    n, positions = sizes
    pairs, places, real = find_positions(first, n, stride, SHAPE[0])
    real &= (first + tl.arange(0, SHAPE[0])) < positions
    channels = tl.arange(0, SHAPE[1])[None, :]
    used = within(channels, WIDTH, SHAPE[1])
    if units is None:
        values += pairs[:, None] * WIDTH
        origin = tl.load(values, real[:, None], 0.0).to(tl.float32)  # as in the forward pass
        rows = tl.load(values + channels, real[:, None] & used, 0.0).to(tl.float32) - origin
    else:
        # Whole runs are loaded, padding and all, so that the loads are wide.
        live = (first + tl.arange(0, SHAPE[0]) < positions)[:, None]
        rows = tl.load(values + places[:, None] + channels.to(tl.int64) * channel_stride, live & used, 0.0)
        unit = tl.load(mask_unit)
        rows = tl.where(real[:, None], rows.to(tl.float32), 0.0) * (
            tl.load(units + channels, used, 0.0) * unit * unit
        )
    rows = tl.where(used, rows, 0.0)
    rows = tl.where(used, rows - tl.sum(rows, 1)[:, None] * (1.0 / WIDTH), 0.0)
    factor = tl.rsqrt(tl.sum(rows * rows, 1) * (1.0 / WIDTH) + eps)[:, None]
    return rows * factor, factor


@triton.jit(do_not_specialize=["n"])
def renormalise_kernel(
    values: tl.tensor,
    units: tl.tensor,
    mask_unit: tl.tensor,
    norm: tl.tensor,
    normed: tl.tensor,
    n: tl.int32,
    positions: tl.int32,
    source_stride: tl.int64,
    source_channel_stride: tl.int64,
    stride: tl.int64,
    channel_stride: tl.int64,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    POSITIONS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`norm` is the weight and then the bias. POSITIONS divides a tile."""
    first = tl.program_id(0) * POSITIONS
    source = (values, units, mask_unit, source_stride, source_channel_stride, eps)
    rows, _ = standardised(source, first, (n, positions), WIDTH, (POSITIONS, SPAN))
    channels = tl.arange(0, SPAN)[None, :]
    used = within(channels, WIDTH, SPAN)
    rows = rows * tl.load(norm + channels, used).to(tl.float32) + tl.load(norm + WIDTH + channels, used).to(
        tl.float32
    )
    places = find_positions(first, n, stride, POSITIONS)[1][:, None] + channels.to(tl.int64) * channel_stride
    tl.store(normed + places, narrow(rows, normed.dtype.element_ty, PRECISION), used)


@triton.jit(do_not_specialize=["n"])
def norm_backward_kernel(
    values: tl.tensor,
    units: tl.tensor,
    mask_unit: tl.tensor,
    norm: tl.tensor,
    weights: tl.tensor,
    slopes: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    n: tl.int32,
    positions: tl.int32,
    source_stride: tl.int64,
    source_channel_stride: tl.int64,
    stride: tl.int64,
    channel_stride: tl.int64,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    POSITIONS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`slopes` are the gradients of the linear layer's OUTPUTS, and `weights` is its [OUTPUTS, WIDTH].

    `out` gets the gradient of the source, laid out as x is, or for the product as `slopes` are. `partials`
    gets this program's share of the gradients of the norm's weight and bias. Either may be None.
    """
    first = tl.program_id(0) * POSITIONS
    pairs, places, real = find_positions(first, n, stride, POSITIONS)
    live = (first + tl.arange(0, POSITIONS) < positions)[:, None]
    channels = tl.arange(0, SPAN)[None, :]
    used = within(channels, WIDTH, SPAN)
    slope = tl.zeros([POSITIONS, SPAN], tl.float32)
    for start in range(0, OUTPUTS, DEPTH):
        outputs = start + tl.arange(0, DEPTH)
        exist = within(outputs, OUTPUTS, DEPTH)
        block = slopes + places[:, None] + outputs.to(tl.int64)[None, :] * channel_stride
        weight = tl.load(weights + outputs[:, None] * WIDTH + channels, exist[:, None] & used, 0.0)
        weight = narrow(weight, weight.dtype, PRECISION)
        slope = tl.dot(tl.load(block, live & exist[None, :], 0.0), weight, slope, input_precision=PRECISION)

    source = (values, units, mask_unit, source_stride, source_channel_stride, eps)
    rows, factor = standardised(source, first, (n, positions), WIDTH, (POSITIONS, SPAN))
    if partials is not None:
        partials += tl.program_id(0).to(tl.int64) * (2 * WIDTH) + channels
        tl.store(partials, tl.sum(slope * rows, 0)[None, :], used)
        tl.store(partials + WIDTH, tl.sum(slope, 0)[None, :], used)
    if out is not None:
        slope *= tl.load(norm + channels, used, 0.0).to(tl.float32)
        mean = tl.sum(slope, 1)[:, None] * (1.0 / WIDTH)
        along = tl.sum(slope * rows, 1)[:, None] * (1.0 / WIDTH)
        slope = (slope - mean - rows * along) * factor
        if units is None:
            tl.store(out + pairs[:, None] * WIDTH + channels, slope, live & real[:, None] & used)
        else:
            out += places[:, None] + channels.to(tl.int64) * channel_stride
            tl.store(out, narrow(slope, out.dtype.element_ty, PRECISION), live & used)
