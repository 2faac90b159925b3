"""The second norm's statistics in the wide finish, summed a block at a time from the raw product.

A bfloat16 product is summed by the tensor cores, as it is: its own rounding hides whatever a pivot would
save. That takes a third of the instructions, and keeps the widest finish within the instruction cache. A
float16 product lacks the range to take its channels' scales, so it is widened and summed about a pivot.
"""

from typing import NamedTuple

from trimul.kernels.common import RowStats
from trimul.kernels.hopper.arithmetic import halves, materialise, mma_layout, quarters, widen
from trimul.kernels.hopper.gate_last import add_to_sums, eighths, row_totals
from trimul.kernels.hopper.gluon import gl, gluon


class ProductSums(NamedTuple):
    """For a tile. In bfloat16 the sums are `warp_mma`'s accumulators, and otherwise `add_to_sums`'s."""

    mask_scale: gl.tensor  # squared, since the product has it twice
    pivot: gl.tensor  # or ()
    sums: gl.tensor
    squares: gl.tensor


@gluon.jit
def warp_mma(a: gl.tensor, b: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """acc + a bᵀ, for each warp's own 16 rows of these [positions, 16] tensors. a and b are bfloat16."""
    PTX: gl.constexpr = """
        mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
            {$0, $1, $2, $3}, {$8, $9, $10, $11}, {$12, $14}, {$16, $17, $18, $19};
        mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
            {$4, $5, $6, $7}, {$8, $9, $10, $11}, {$13, $15}, {$20, $21, $22, $23};"""
    CONSTRAINTS: gl.constexpr = "=f,=f,=f,=f,=f,=f,=f,=f,r,r,r,r,r,r,r,r,f,f,f,f,f,f,f,f"
    return gl.inline_asm_elementwise(PTX, CONSTRAINTS, [a, b, acc], gl.float32, is_pure=True, pack=8)


@gluon.jit
def times_in_bfloat16(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Two to an instruction. It is exact here, since every scale is a power of two."""
    factors = [a.to(gl.bfloat16), b.to(gl.bfloat16)]
    return gl.inline_asm_elementwise("mul.bf16x2 $0, $1, $2;", "=r,r,r", factors, gl.bfloat16, True, pack=2)


@gluon.jit
def start_plain_sums(mask_scale: gl.tensor) -> ProductSums:
    zeros = gl.zeros([64, 16], gl.float32, mma_layout(16))
    return ProductSums(mask_scale, (), zeros, zeros)


@gluon.jit
def start_pivoted_sums(first: gl.tensor, channel_scales: gl.tensor, mask_scale: gl.tensor) -> ProductSums:
    """The pivot is the mean of the first 8 channels, summed in pairs to be exact for a constant row."""
    samples = eighths(widen(first) * (channel_scales * mask_scale))[0]
    zeros = gl.zeros([64, 8], gl.float32, mma_layout(8))
    return ProductSums(mask_scale, row_totals(samples)[:, None] * (1.0 / 8), zeros, zeros)


@gluon.jit
def add_block(so_far: ProductSums, raw: gl.tensor, channel_scales: gl.tensor) -> ProductSums:
    sums = so_far.sums
    squares = so_far.squares
    if raw.dtype == gl.bfloat16:
        parts = quarters(times_in_bfloat16(raw, times_in_bfloat16(channel_scales, so_far.mask_scale)))
        ones = gl.full([64, 16], 1, gl.bfloat16, mma_layout(16))
        for part in gl.static_range(4):
            sums = warp_mma(parts[part], ones, sums)  # Each column is the rows' sums,
            squares = warp_mma(parts[part], parts[part], squares)  # and the diagonal their squares'.
    else:
        centred = widen(raw) * (channel_scales * so_far.mask_scale) - so_far.pivot
        sums, squares = add_to_sums(sums, squares, centred)
    return ProductSums(so_far.mask_scale, so_far.pivot, materialise(sums), materialise(squares))


@gluon.jit
def late_stats(z: ProductSums, eps: gl.tensor, HIDDEN: gl.constexpr) -> RowStats:
    """For the raw product in its channels' scales, with no pivot taken off."""
    if z.sums.shape[1] == 16:
        rows = gl.arange(0, 64, gl.SliceLayout(1, mma_layout(16)))[:, None]
        diagonal = rows % 16 == gl.arange(0, 16, gl.SliceLayout(0, mma_layout(16)))[None, :]
        mean = row_totals(halves(z.sums)[0])[:, None] * (1.0 / 8 / HIDDEN)
        variance = row_totals(gl.where(diagonal, z.squares, 0.0))[:, None] * (1.0 / HIDDEN) - mean * mean
        constant = variance <= mean * mean * 2.0**-20  # This is less than rounding to bfloat16 adds.
    else:
        offset = row_totals(z.sums)[:, None] * (1.0 / HIDDEN)
        variance = row_totals(z.squares)[:, None] * (1.0 / HIDDEN) - offset * offset
        mean = z.pivot + offset
        constant = variance == 0
    # A constant row is zero once standardised, but its two terms would cancel only nearly.
    rstd = gl.where(constant, 0.0, gl.rsqrt(variance + eps))
    return RowStats(rstd=rstd * z.mask_scale, shift=-mean * rstd)
