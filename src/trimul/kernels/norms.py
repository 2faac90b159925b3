"""Both LayerNorms: for a kernel that keeps their output in registers, and as kernels of their own.

A norm's own kernel writes *by position*: [position, channel], with both padded as in the planes.
"""

import triton
import triton.language as tl

from trimul.kernels.common import (
    BLOCK,
    INPUT_BETA,
    INPUT_GAMMA,
    MAX_SPLITS,
    PRODUCT_BETA,
    PRODUCT_GAMMA,
    PRODUCT_SCALE,
    apply_norm,
    locate_positions,
    median,
    padded,
    plane_offsets,
    row_stats,
    rows_in_x,
    scale_above,
)


@triton.jit
def load_past_l1(pointers: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """For a program's own tile, which would push the weights and tables that all programs read out of L1."""
    return tl.load(pointers, wanted, 0.0, cache_modifier=".cg")


@triton.jit
def normalise_x(
    x: tl.tensor,
    real: tl.tensor,
    affine: tl.tensor,
    eps: tl.tensor,
    dtype: tl.constexpr,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """LayerNorm of the rows at pointers `x`, as a tuple of [rows, DEPTH] blocks."""
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    a = tl.load(x, real, 0.0)
    b = tl.load(x + 1 % DIM, real, 0.0)
    c = tl.load(x + 2 % DIM, real, 0.0)
    pivot = median(a.to(tl.float32), b.to(tl.float32), c.to(tl.float32))[:, None]
    columns = tl.arange(0, DEPTH)[None, :]
    centred: tl.tuple = ()
    for first in tl.static_range(0, PADDED_DIM, DEPTH):
        used = columns < DIM - first
        values = load_past_l1(x[:, None] + first + columns, real[:, None] & used).to(tl.float32) - pivot
        if first + DEPTH > DIM:
            values = tl.where(used, values, 0.0)
        centred = centred + (values,)
    stats = row_stats(centred, eps, DIM)
    normed: tl.tuple = ()
    for block in tl.static_range(PADDED_DIM // DEPTH):
        gamma = tl.load(affine + INPUT_GAMMA * PADDED_DIM + block * DEPTH + columns)
        beta = tl.load(affine + INPUT_BETA * PADDED_DIM + block * DEPTH + columns)
        normed = normed + (apply_norm(centred[block], stats, gamma, beta).to(dtype),)
    return normed


@triton.jit
def normalise_product(
    z: tl.tensor, mask_scale: tl.tensor, affine: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr
) -> tl.tensor:
    """LayerNorm of [positions, channels] from the product's planes, in float32. Past HIDDEN it is zeros."""
    PADDED_HIDDEN: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK * BLOCK
    hidden = tl.arange(0, z.shape[1])
    used = hidden < HIDDEN
    channel_scales = tl.load(affine + PRODUCT_SCALE * PADDED_HIDDEN + hidden, used, 0.0)
    gamma = tl.load(affine + PRODUCT_GAMMA * PADDED_HIDDEN + hidden, used, 0.0)
    beta = tl.load(affine + PRODUCT_BETA * PADDED_HIDDEN + hidden, used, 0.0)
    z = z.to(tl.float32) * (channel_scales * mask_scale * mask_scale)[None, :]
    z -= tl.sum(z, 1)[:, None] * (1.0 / HIDDEN)
    if z.shape[1] > HIDDEN:
        z = tl.where(used[None, :], z, 0.0)
    z *= tl.rsqrt(tl.sum(z * z, 1)[:, None] * (1.0 / HIDDEN) + eps)
    return z * gamma[None, :] + beta[None, :]


@triton.jit
def find_mask_scale(mask_amax: tl.tensor, splits: tl.tensor, element: tl.tensor) -> tl.tensor:
    split = tl.arange(0, MAX_SPLITS)
    return scale_above(tl.max(tl.load(mask_amax + element * splits + split, split < splits, 0.0)))


@triton.jit(do_not_specialize=["n", "rows", "columns", "first_tile", "mask_splits"])
def project_norm_kernel(
    x: tl.tensor,
    normed: tl.tensor,  # from `first_tile` on
    # Tables
    input_affine: tl.tensor,
    mask_amax: tl.tensor,
    mask_scale: tl.tensor,  # written here
    # The window of x
    n: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    first_tile: tl.int32,
    mask_splits: tl.int32,
    # The layer
    eps: tl.float32,
    DIM: tl.constexpr,
    # A program's tile
    POSITIONS: tl.constexpr,  # at most BLOCK
) -> None:
    PADDED_DIM: tl.constexpr = (DIM + BLOCK - 1) // BLOCK * BLOCK
    start = tl.program_id(0) * POSITIONS
    first = first_tile * BLOCK + start
    if first % (rows * padded(columns)) == 0:
        element = first // (rows * padded(columns))
        tl.store(mask_scale + element, find_mask_scale(mask_amax, mask_splits, element))

    at = locate_positions(first, rows, columns, POSITIONS)
    x = rows_in_x(x, at, n, DIM)
    blocks = normalise_x(x, at.real, input_affine, eps, normed.dtype.element_ty, DIM, BLOCK)
    normed += start.to(tl.int64) * PADDED_DIM
    normed += tl.arange(0, POSITIONS)[:, None] * PADDED_DIM + tl.arange(0, BLOCK)[None, :]
    for block in tl.static_range(len(blocks)):
        tl.store(normed + block * BLOCK, blocks[block])


@triton.jit(do_not_specialize=["rows", "columns"])
def finish_norm_kernel(
    product: tl.tensor,
    normed: tl.tensor,
    # Tables
    product_affine: tl.tensor,
    mask_scale: tl.tensor,
    # The window, and the strides of the planes
    rows: tl.int32,
    columns: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    # The layer
    eps: tl.float32,
    HIDDEN: tl.constexpr,
    # A program's tile
    HIDDEN_SPAN: tl.constexpr,
    POSITIONS: tl.constexpr,  # at most BLOCK
) -> None:
    """Positions in the padding may hold anything, before and after."""
    PADDED_HIDDEN: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK * BLOCK
    first = tl.program_id(0) * POSITIONS
    at = locate_positions(first, rows, columns, POSITIONS)
    hidden = tl.arange(0, HIDDEN_SPAN)[None, :]
    product += plane_offsets(at, row_stride)[:, None]
    z = tl.load(product + hidden.to(tl.int64) * channel_stride, hidden < HIDDEN, 0.0)
    scale = tl.load(mask_scale + first // (rows * padded(columns)))
    z = normalise_product(z, scale, product_affine, eps, HIDDEN)
    normed += first.to(tl.int64) * PADDED_HIDDEN
    normed += tl.arange(0, POSITIONS)[:, None] * PADDED_HIDDEN + hidden
    tl.store(normed, z.to(normed.dtype.element_ty), hidden < PADDED_HIDDEN)
