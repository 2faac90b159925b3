"""The output projection, packed for a finish that multiplies the raw product and normalises afterwards.

With normed = (product - mean) * rstd, an output is

    rstd * (weight * gamma) product - mean * rstd * sum(weight * gamma) + (weight beta + bias)

The last two sums take the weights as they were rounded. So a mean or an outlier's offset that the formula
cancels, cancels here too.
"""

import torch
import triton
import triton.language as tl

from trimul.kernels.common import (
    CEILING,
    OUTPUT_BIAS,
    OUTPUT_SCALE,
    PRODUCT_SCALE,
    pdl_wait,
    reciprocal,
    scale_above,
)
from trimul.kernels.pack import load_vector
from trimul.problem.sizes import Problem, power_of_two
from trimul.problem.tables import lay_out_tables
from trimul.runtime.launch import Launch, Pointer

# The row sums share a buffer with x's moments, which is allocated before the projection is launched. They are
# written without a wait, and another thread's kernel might still be reading memory that was allocated later.
ROW_SUMS = Pointer("late norm", 0, torch.float32)


@triton.jit(do_not_specialize=["out_norm_weight", "out_norm_bias", "out", "out_bias"])
def pack_late_norm_kernel(
    # The call's tensors
    out_norm_weight: tl.tensor,
    out_norm_bias: tl.tensor,
    out: tl.tensor,
    out_bias: tl.tensor,  # or None
    # Tables
    product_affine: tl.tensor,
    output: tl.tensor,  # written here, in the planes' dtype
    output_affine: tl.tensor,  # written here
    row_sums: tl.tensor,  # written here
    # The layer
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """A program packs one row, on an SM that the Hopper projection has left while others finish.

    It does not wait for the projection, which reads none of what it writes. The planes' scales are from
    `pack_kernel`, which had completed before the projection let this start. They bypass L1, which only a
    wait would clear of the last call's.
    """
    row = tl.program_id(0)
    columns = tl.arange(0, SPAN)
    weight = load_vector(out + row * HIDDEN, columns, HIDDEN)
    gamma = load_vector(out_norm_weight, columns, HIDDEN)
    beta = load_vector(out_norm_bias, columns, HIDDEN)
    scales = product_affine + PRODUCT_SCALE * HIDDEN + columns
    exact = weight * gamma * tl.load(scales, columns < HIDDEN, 0.0, cache_modifier=".cg")
    HALF: tl.constexpr = output.dtype.element_ty == tl.float16
    scale = 1.0  # bfloat16 has the range, and its finish does without a scale.
    if HALF:
        scale = scale_above(tl.max(tl.abs(exact)) * (1.0 / CEILING))
        exact *= reciprocal(scale)
    packed = exact.to(output.dtype.element_ty)
    tl.store(output + row * HIDDEN + columns, packed, columns < HIDDEN)

    subnormal = tl.abs(exact) < (2.0**-14 if HALF else 2.0**-126)
    weight *= tl.where(subnormal, 1.0, tl.div_rn(packed.to(tl.float32), exact))
    bias = tl.sum(weight * beta)
    if out_bias is not None:
        bias += tl.load(out_bias + row).to(tl.float32)
    # The output gate is CEILING times too large.
    tl.store(output_affine + OUTPUT_SCALE * DIM + row, scale * (1.0 / CEILING))
    tl.store(output_affine + OUTPUT_BIAS * DIM + row, bias * (1.0 / CEILING))
    tl.store(row_sums + row, tl.sum(weight * gamma) * (1.0 / CEILING))
    pdl_wait()  # The next kernel waits for this one alone, so this must not end before the projection.


def moments_start(problem: Problem) -> Pointer:
    return ROW_SUMS.plus(problem.dim)


def late_norm_weights(problem: Problem) -> Pointer:
    """A wgmma's operands have one dtype, so the weights for the raw product have the planes'."""
    return lay_out_tables(problem).output._replace(dtype=problem.plane_dtype)


def launch_late_norm_pack(problem: Problem) -> Launch:
    arguments = dict(
        **{name: Pointer(name) for name in ("out_norm_weight", "out_norm_bias", "out", "out_bias")},
        **lay_out_tables(problem).named("product_affine", "output_affine"),
        output=late_norm_weights(problem),
        row_sums=ROW_SUMS,
        DIM=problem.dim,
        HIDDEN=problem.hidden,
        SPAN=power_of_two(problem.hidden),
    )
    return Launch(pack_late_norm_kernel, problem.dim, arguments, dict(launch_pdl=True, num_warps=1))
