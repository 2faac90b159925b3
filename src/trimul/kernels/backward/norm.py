"""A LayerNorm computed again, and differentiated. The first one's source is x, the second's the PRODUCT."""

from typing import NamedTuple

import triton
import triton.language as tl

from trimul.kernels.backward.common import (
    Indices,
    PlaneArray,
    Run,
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


class NormedRows(NamedTuple):
    normed: tl.tensor  # [positions, channels]
    shift: tl.tensor  # [channels]
    rstd: tl.tensor  # [positions]


@triton.jit
def from_the_end() -> tl.tensor:
    """The program's tile. The kernels before and after go the other way, so each starts on what is in L2."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit(do_not_specialize=["n"])
def renormalise_kernel(
    # Read
    source: tl.tensor,
    scales: tl.tensor,  # of the PRODUCT's channels
    mask: tl.tensor,
    mask_scale: tl.tensor,
    shift: tl.tensor,
    # Written
    normed: tl.tensor,  # the standardised rows, plus `shift`
    rstd: tl.tensor,
    scaled_mask: tl.tensor,  # the mask times its scale, or None
    # Layout
    n: tl.int32,
    positions: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    # The norm
    eps: tl.float32,
    WIDTH: tl.constexpr,
    # A program's tile
    SPAN: tl.constexpr,
    POSITIONS: tl.constexpr,
    PRECISION: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    first = from_the_end() * POSITIONS
    run = find_run(first, n, positions, POSITIONS)
    channels = span_of(0, WIDTH, SPAN)
    real = run.in_x.exist
    used = channels.exist[None, :]
    scale = tl.load(mask_scale + first // (n * padded(n)))
    if scaled_mask is not None:
        run_mask = load_vector(mask, run.by_position)
    if PRODUCT:  # Whole runs, so that the loads are wide. The padding may hold anything.
        planes = PlaneArray(source, row_stride, channel_stride)
        rows = load_tile(in_planes(planes, run.in_planes, channels)).to(tl.float32)
        rows = tl.where(real[:, None], rows * (load_vector(scales, channels) * scale * scale)[None, :], 0.0)
    else:  # about a pivot, as in the forward pass
        pivot = tl.load(source + (run.in_x.base + run.in_x.offsets) * WIDTH, real, 0.0).to(tl.float32)
        rows = load_tile(in_matrix(source, run.in_x, channels, WIDTH)).to(tl.float32)
        rows = tl.where(used, rows - pivot[:, None], 0.0)
    rows = tl.where(used, rows - tl.sum(rows, 1)[:, None] * (1.0 / WIDTH), 0.0)
    row_rstd = tl.where(real, tl.rsqrt(tl.sum(rows * rows, 1) * (1.0 / WIDTH) + eps), 0.0)
    store_tile(in_vector(rstd, run.by_position), row_rstd, "ieee")
    rows = rows * row_rstd[:, None] + load_vector(shift, channels)[None, :]
    store_tile(in_matrix(normed, run.by_position, channels, WIDTH), rows, PRECISION)
    if scaled_mask is not None:
        store_tile(in_vector(scaled_mask, run.by_position), run_mask * scale, "ieee")


@triton.jit
def load_normed_rows(
    normed: tl.tensor, shift: tl.tensor, rstd: tl.tensor, run: Run, channels: Indices, WIDTH: tl.constexpr
) -> NormedRows:
    return NormedRows(
        normed=load_tile(in_matrix(normed, run.by_position, channels, WIDTH)),
        shift=load_vector(shift, channels),
        rstd=load_vector(rstd, run.by_position),
    )


@triton.jit
def store_source_gradient(
    out: PlaneArray,
    dnormed: tl.tensor,
    dresidual: tl.tensor,  # in x's layout, to add to dx, or None
    norm: NormedRows,
    run: Run,
    channels: Indices,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    PRODUCT: tl.constexpr,
    JOINED: tl.constexpr = False,
) -> None:
    """Take whole rows of `dnormed` back through the norm: to planes for the PRODUCT, and otherwise to dx.

    With the two sums JOINED, the compiler moves `dnormed` out of the layout of a product, where a row may lie
    across all the warps.
    """
    rows = norm.normed.to(tl.float32) - norm.shift[None, :]
    if JOINED:
        common, along = tl.split(tl.sum(tl.join(dnormed, dnormed * rows), 1) * (1.0 / WIDTH))
    else:
        common = tl.sum(dnormed, 1) * (1.0 / WIDTH)
        along = tl.sum(dnormed * rows, 1) * (1.0 / WIDTH)
    grad = (dnormed - common[:, None] - rows * along[:, None]) * norm.rstd[:, None]
    if dresidual is not None:
        grad += load_tile(in_matrix(dresidual, run.in_x, channels, WIDTH)).to(tl.float32)
    if PRODUCT:
        store_tile(in_planes(out, run.in_planes, channels), grad, PRECISION)
    else:
        store_tile(in_matrix(out.start, run.in_x, channels, WIDTH), grad, "ieee")


@triton.jit(do_not_specialize=["n"])
def norm_backward_kernel(
    # Read
    dnormed: tl.tensor,
    normed: tl.tensor,
    shift: tl.tensor,
    rstd: tl.tensor,
    dresidual: tl.tensor,  # or None
    # Written
    out: tl.tensor,
    # Layout
    n: tl.int32,
    positions: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    WIDTH: tl.constexpr,
    # A program's tile
    SPAN: tl.constexpr,
    POSITIONS: tl.constexpr,
    PRECISION: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    """For rows that the kernel which gives `dnormed` does not hold whole."""
    run = find_run(from_the_end() * POSITIONS, n, positions, POSITIONS)
    channels = span_of(0, WIDTH, SPAN)
    grad = load_tile(in_matrix(dnormed, run.by_position, channels, WIDTH)).to(tl.float32)
    norm = load_normed_rows(normed, shift, rstd, run, channels, WIDTH)
    target = PlaneArray(out, row_stride, channel_stride)
    store_source_gradient(target, grad, dresidual, norm, run, channels, WIDTH, PRECISION, PRODUCT)
