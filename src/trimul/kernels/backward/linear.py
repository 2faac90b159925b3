"""The two products that differentiate a linear layer, tiled for any width.

`grads` holds the gradients of its OUTPUTS by position, STRIDE apart. Its weights are [OUTPUTS, INPUTS].
"""

import triton
import triton.language as tl

from trimul.kernels.backward.common import find_run, in_matrix, load_tile, load_vector, span_of, store_tile
from trimul.kernels.backward.norm import store_source_gradient
from trimul.kernels.common import matmul


@triton.jit(do_not_specialize=["steps"])
def weight_gradient_kernel(
    grads: tl.tensor,
    normed: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    positions: tl.int32,
    steps: tl.int32,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    SHARE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    WEIGHTS: tl.constexpr,
) -> None:
    """Each split of the positions gives a share of the bias's gradient, and of the WEIGHTS' or else zeros.

    The shares are SHARE apart.
    """
    DOWN: tl.constexpr = (OUTPUTS + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (INPUTS + COLUMNS - 1) // COLUMNS
    split, column = tl.program_id(0) // (DOWN * ACROSS), tl.program_id(0) % ACROSS * COLUMNS
    outputs = span_of(tl.program_id(0) // ACROSS % DOWN * ROWS, OUTPUTS, ROWS)
    inputs = span_of(column, INPUTS, COLUMNS)
    share, sums = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, 16], tl.float32)
    ones = tl.full([DEPTH, 16], 1.0, tl.float32).to(grads.dtype.element_ty)
    tl.assume(steps > 0)  # Otherwise ptxas makes every product wait for the one before.
    for step in range(steps):
        first = (split * steps + step) * DEPTH
        rows = (tl.arange(0, DEPTH), tl.arange(0, DEPTH) < positions - first, first.to(tl.int64))
        grad = tl.trans(load_tile(in_matrix(grads, rows, outputs, STRIDE)))
        sums = matmul(grad, ones, sums, PRECISION)
        if WEIGHTS:
            share = matmul(grad, load_tile(in_matrix(normed, rows, inputs, INPUTS)), share, PRECISION)
    store_tile(in_matrix(weight_partials + split * SHARE, outputs, inputs, INPUTS), share, "ieee")
    if column == 0:  # Every column of the product with ones has the sums.
        store_tile(in_matrix(bias_partials + split * SHARE, outputs, span_of(0, 1, 16), 1), sums, "ieee")


@triton.jit(do_not_specialize=["n"])
def input_gradient_kernel(
    grads: tl.tensor,
    weights: tl.tensor,
    earlier: tl.tensor,
    normed: tl.tensor,
    shift: tl.tensor,
    rstd: tl.tensor,
    out: tl.tensor,
    n: tl.int32,
    positions: tl.int32,
    row_stride: tl.int64,
    channel_stride: tl.int64,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    """`out` gets the gradient of `normed`, plus any `earlier` layers', which may lie in the same place.

    With `rstd`, a tile must span the INPUTS, and `out` gets the gradient of the norm's source instead.
    """
    CHUNKS: tl.constexpr = (INPUTS + CHANNELS - 1) // CHANNELS
    run = find_run(tl.program_id(0) // CHUNKS * POSITIONS, n, positions, POSITIONS)
    inputs = span_of(tl.program_id(0) % CHUNKS * CHANNELS, INPUTS, CHANNELS)
    total = tl.zeros([POSITIONS, CHANNELS], tl.float32)
    for start in range(0, OUTPUTS, DEPTH):
        outputs = span_of(start, OUTPUTS, DEPTH)
        grad = load_tile(in_matrix(grads, run[0], outputs, STRIDE))
        total = matmul(grad, load_tile(in_matrix(weights, outputs, inputs, INPUTS)), total, PRECISION)
    if earlier is not None:
        total += load_tile(in_matrix(earlier, run[0], inputs, INPUTS)).to(tl.float32)
    if rstd is None:
        store_tile(in_matrix(out, run[0], inputs, INPUTS), total, "ieee")
    else:
        norm = (
            load_tile(in_matrix(normed, run[0], inputs, INPUTS)),
            load_vector(shift, inputs),
            load_vector(rstd, run[0]),
        )
        store_source_gradient(
            (out, row_stride, channel_stride), total, norm, run, inputs, INPUTS, PRECISION, PRODUCT
        )
