"""The second norm's statistics in the wide finish, summed a block at a time from the raw product.

A bfloat16 product is summed by the tensor cores, with no pivot: values of 8 bits that nearly agree have sums
and squares that float32 holds to the last bit or so. That takes a third of the instructions, and keeps the
widest finish within the instruction cache. A float16 product has too many bits for that, and too little range
to take its channels' scales. So it is widened, and summed about a pivot.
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
def plain_moments(z: ProductSums, HIDDEN: gl.constexpr) -> gl.tuple:
    """The mean and the variance. The latter's two terms may nearly cancel, so neither is rounded."""
    rows = gl.arange(0, 64, gl.SliceLayout(1, mma_layout(16)))[:, None]
    diagonal = rows % 16 == gl.arange(0, 16, gl.SliceLayout(0, mma_layout(16)))[None, :]
    squares = row_totals(gl.where(diagonal, z.squares, 0.0))[:, None]
    COPIES: gl.constexpr = 8  # of the sum, in half of the accumulator
    SHRINK: gl.constexpr = 32  # The sum's square then overflows no sooner than the sum of squares.
    total = row_totals(halves(z.sums)[0])[:, None] * (1.0 / COPIES / SHRINK)
    square = total * total
    rounding = gl.fma(total, total, -square)
    count = gl.full_like(squares, HIDDEN / SHRINK**2)
    spread = gl.fma(count, squares, -square) - rounding
    return total * (SHRINK / HIDDEN), spread * (SHRINK / HIDDEN) ** 2


@gluon.jit
def pivoted_moments(z: ProductSums, HIDDEN: gl.constexpr) -> gl.tuple:
    offset = row_totals(z.sums)[:, None] * (1.0 / HIDDEN)
    return z.pivot + offset, row_totals(z.squares)[:, None] * (1.0 / HIDDEN) - offset * offset


@gluon.jit
def late_stats(z: ProductSums, eps: gl.tensor, HIDDEN: gl.constexpr, PLAIN: gl.constexpr) -> RowStats:
    """For the raw product in its channels' scales. PLAIN sums are those with no pivot."""
    if PLAIN:
        mean, variance = plain_moments(z, HIDDEN)
    else:
        mean, variance = pivoted_moments(z, HIDDEN)
    # A constant row is zero once standardised, but its two terms would cancel only nearly.
    rstd = gl.where(variance <= 0, 0.0, gl.rsqrt(variance + eps))
    return RowStats(rstd=rstd * z.mask_scale, shift=-mean * rstd)
