"""A LayerNorm computed again, and differentiated. The first one's source is x, the second's the PRODUCT."""

import triton
import triton.language as tl

from trimul.kernels.backward.common import (
    find_run,
    in_matrix,
    in_planes,
    in_vector,
    load_tile,
    load_vector,
    span_of,
    store_tile,
)
from trimul.kernels.common import padded


@triton.jit(do_not_specialize=["n"])
def renormalise_kernel(
    source: tl.tensor,
    scales: tl.tensor,
    mask: tl.tensor,
    mask_scale: tl.tensor,
    shift: tl.tensor,
    normed: tl.tensor,
    rstd: tl.tensor,
    keep: tl.tensor,
    n: tl.int32,
    positions: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    POSITIONS: tl.constexpr,
    PRECISION: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    """`normed` gets the standardised rows, plus `shift`. Any `keep` gets the mask times its scale."""
    first = tl.program_id(0) * POSITIONS
    steps, pairs, places = find_run(first, n, positions, POSITIONS)
    channels = span_of(0, WIDTH, SPAN)
    real, used = pairs[1], channels[1][None, :]
    scale = tl.load(mask_scale + first // (n * padded(n)))
    if keep is not None:
        kept = load_vector(mask, steps)
    if PRODUCT:  # Whole runs, so that the loads are wide. The padding may hold anything.
        rows = load_tile(in_planes((source, row_stride, channel_stride), places, channels)).to(tl.float32)
        rows = tl.where(real[:, None], rows * (load_vector(scales, channels) * scale * scale)[None, :], 0.0)
    else:  # about an origin, as in the forward pass
        origin = tl.load(source + (pairs[2] + pairs[0]) * WIDTH, real, 0.0).to(tl.float32)
        rows = load_tile(in_matrix(source, pairs, channels, WIDTH)).to(tl.float32)
        rows = tl.where(used, rows - origin[:, None], 0.0)
    rows = tl.where(used, rows - tl.sum(rows, 1)[:, None] * (1.0 / WIDTH), 0.0)
    factor = tl.where(real, tl.rsqrt(tl.sum(rows * rows, 1) * (1.0 / WIDTH) + eps), 0.0)
    store_tile(in_vector(rstd, steps), factor, "ieee")
    rows = rows * factor[:, None] + load_vector(shift, channels)[None, :]
    store_tile(in_matrix(normed, steps, channels, WIDTH), rows, PRECISION)
    if keep is not None:
        store_tile(in_vector(keep, steps), kept * scale, "ieee")


@triton.jit
def store_source_gradient(
    out: tl.tuple,
    dnormed: tl.tensor,
    norm: tl.tuple,
    run: tl.tuple,
    channels: tl.tuple,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    PRODUCT: tl.constexpr,
    JOINED: tl.constexpr = False,
) -> None:
    """Take whole rows of `dnormed` back through the norm: to planes for the PRODUCT, and otherwise to dx.

    `norm` is those rows of normed, their shift and their rstd. With the two sums JOINED, the compiler moves
    `dnormed` out of the layout of a product, where a row may lie across all the warps.
    """
    normed, shift, rstd = norm
    rows = normed.to(tl.float32) - shift[None, :]
    if JOINED:
        common, along = tl.split(tl.sum(tl.join(dnormed, dnormed * rows), 1) * (1.0 / WIDTH))
    else:
        common, along = tl.sum(dnormed, 1) * (1.0 / WIDTH), tl.sum(dnormed * rows, 1) * (1.0 / WIDTH)
    grad = (dnormed - common[:, None] - rows * along[:, None]) * rstd[:, None]
    if PRODUCT:
        store_tile(in_planes(out, run[2], channels), grad, PRECISION)
    else:
        store_tile(in_matrix(out[0], run[1], channels, WIDTH), grad, "ieee")


@triton.jit(do_not_specialize=["n"])
def norm_backward_kernel(
    dnormed: tl.tensor,
    normed: tl.tensor,
    shift: tl.tensor,
    rstd: tl.tensor,
    out: tl.tensor,
    n: tl.int32,
    positions: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    POSITIONS: tl.constexpr,
    PRECISION: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    """For rows that the kernel which gives `dnormed` does not hold whole."""
    run = find_run(tl.program_id(0) * POSITIONS, n, positions, POSITIONS)
    channels = span_of(0, WIDTH, SPAN)
    grad = load_tile(in_matrix(dnormed, run[0], channels, WIDTH)).to(tl.float32)
    norm = (
        load_tile(in_matrix(normed, run[0], channels, WIDTH)),
        load_vector(shift, channels),
        load_vector(rstd, run[0]),
    )
    store_source_gradient(
        (out, row_stride, channel_stride), grad, norm, run, channels, WIDTH, PRECISION, PRODUCT
    )
