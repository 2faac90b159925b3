"""The two products that differentiate a linear layer, tiled for any width.

`grads` holds the gradients of its OUTPUTS by position, STRIDE apart. Its weights are [OUTPUTS, INPUTS].
"""

import triton
import triton.language as tl

from trimul.kernels.backward.common import (
    Indices,
    PlaneArray,
    find_run,
    in_matrix,
    in_transposed,
    load_tile,
    span_of,
    store_tile,
)
from trimul.kernels.backward.norm import load_normed_rows, store_source_gradient
from trimul.kernels.common import matmul


@triton.jit(do_not_specialize=["steps"])
def weight_gradient_kernel(
    # Read
    grads: tl.tensor,
    normed: tl.tensor,
    # Written
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    # Layout
    positions: tl.int32,
    steps: tl.int32,  # of DEPTH positions, in each split
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    PARTIAL_SIZE: tl.constexpr,  # from one split's partial to the next
    # One product's tile
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    WEIGHTS: tl.constexpr,
) -> None:
    """Each split of the positions gives its part of the bias's gradient, and of the WEIGHTS' or zeros."""
    DOWN: tl.constexpr = (OUTPUTS + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (INPUTS + COLUMNS - 1) // COLUMNS
    split = tl.program_id(0) // (DOWN * ACROSS)
    column = tl.program_id(0) % ACROSS * COLUMNS
    outputs = span_of(tl.program_id(0) // ACROSS % DOWN * ROWS, OUTPUTS, ROWS)
    inputs = span_of(column, INPUTS, COLUMNS)
    dweight = tl.zeros([ROWS, COLUMNS], tl.float32)
    dbias = tl.zeros([ROWS, 16], tl.float32)
    ones = tl.full([DEPTH, 16], 1.0, tl.float32).to(grads.dtype.element_ty)
    tl.assume(steps > 0)  # Otherwise ptxas makes every product wait for the one before.
    for step in range(steps):
        first = (split * steps + step) * DEPTH
        rows = Indices(tl.arange(0, DEPTH), tl.arange(0, DEPTH) < positions - first, first.to(tl.int64))
        grad = load_tile(in_transposed(grads, rows, outputs, STRIDE))
        dbias = matmul(grad, ones, dbias, PRECISION)
        if WEIGHTS:
            dweight = matmul(grad, load_tile(in_matrix(normed, rows, inputs, INPUTS)), dweight, PRECISION)
    store_tile(in_matrix(weight_partials + split * PARTIAL_SIZE, outputs, inputs, INPUTS), dweight, "ieee")
    if column == 0:  # Every column of the product with ones has the sums.
        store_tile(
            in_matrix(bias_partials + split * PARTIAL_SIZE, outputs, span_of(0, 1, 16), 1), dbias, "ieee"
        )


@triton.jit(do_not_specialize=["n"])
def input_gradient_kernel(
    # The product
    grads: tl.tensor,
    weights: tl.tensor,
    earlier: tl.tensor,  # or None
    # The norm, or None
    normed: tl.tensor,
    shift: tl.tensor,
    rstd: tl.tensor,
    dresidual: tl.tensor,  # what x's gradient gets besides, or None
    # Written
    out: tl.tensor,
    # Layout
    n: tl.int32,
    positions: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    # One product's tile
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    """`out` gets the gradient of `normed`, plus any `earlier` layers', which may lie in the same place.

    With `rstd`, a tile must span the INPUTS, and `out` gets the gradient of the norm's source instead.
    """
    INPUT_TILES: tl.constexpr = (INPUTS + CHANNELS - 1) // CHANNELS
    run = find_run(tl.program_id(0) // INPUT_TILES * POSITIONS, n, positions, POSITIONS)
    inputs = span_of(tl.program_id(0) % INPUT_TILES * CHANNELS, INPUTS, CHANNELS)
    acc = tl.zeros([POSITIONS, CHANNELS], tl.float32)
    for start in range(0, OUTPUTS, DEPTH):
        outputs = span_of(start, OUTPUTS, DEPTH)
        grad = load_tile(in_matrix(grads, run.by_position, outputs, STRIDE))
        acc = matmul(grad, load_tile(in_matrix(weights, outputs, inputs, INPUTS)), acc, PRECISION)
    if earlier is not None:
        acc += load_tile(in_matrix(earlier, run.by_position, inputs, INPUTS)).to(tl.float32)
    if rstd is None:
        store_tile(in_matrix(out, run.by_position, inputs, INPUTS), acc, "ieee")
    else:
        norm = load_normed_rows(normed, shift, rstd, run, inputs, INPUTS)
        target = PlaneArray(out, row_stride, channel_stride)
        store_source_gradient(target, acc, dresidual, norm, run, inputs, INPUTS, PRECISION, PRODUCT)
