"""Each norm's weight and bias go into the linear layers after it, and their gradients come back out.

With normed = standardised + shift, and rest = beta - gamma * shift, a layer's output is

    (weight * gamma) normed + (bias + weight rest)

So gamma's and beta's gradients follow from the folded layers', and take no pass over the positions.

The folded rows are those of left's gate, left, right's gate, right, the output gate and the output.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from trimul.kernels.backward.common import (
    Indices,
    Tile,
    in_matrix,
    load_tile,
    load_vector,
    narrow,
    span_of,
    store_tile,
)
from trimul.kernels.common import constant

# The folded rows of the operands' layers, in parts of HIDDEN rows
LEFT_PART = constant(1)
RIGHT_GATE_PART = constant(2)
OPERAND_PARTS = constant(4)


class FoldArrays(NamedTuple):
    joined: tl.tensor
    weights: tl.tensor
    bias: tl.tensor
    shifts: tl.tensor


class UnfoldArrays(NamedTuple):
    joined: tl.tensor
    shifts: tl.tensor
    dweights: tl.tensor
    dbias: tl.tensor
    gradients: tl.tensor


class RowOffsets(NamedTuple):
    """Where some rows' weights and biases lie: among the folded layers, and in the joined vector."""

    folded_weights: tl.tensor
    folded_biases: tl.tensor
    joined_weights: tl.tensor
    joined_biases: tl.tensor
    exist: tl.tensor  # of the weights


@triton.jit
def choose_shift(gamma: tl.tensor, beta: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """An outlier gives every standardised row much the same offset, which beta may be there to cancel.

    That must happen before the rows are rounded, while any other shift would only cost them bits. Such an
    offset is about sqrt(WIDTH) long and sums to zero, which tells its size in channels that gamma shuts.
    """
    shift = tl.where(beta * beta < WIDTH * gamma * gamma, beta / gamma, 0.0)
    if tl.sum(shift * shift) >= 2 * WIDTH:  # Leave out what is large only because its gamma is weak.
        shift = tl.where((shift * shift > 1) & (WIDTH * beta * beta < tl.sum(beta * beta)), 0.0, shift)
    squares = tl.sum(shift * shift)
    total = tl.sum(shift)
    return tl.where((squares + total * total > WIDTH / 2) & (squares < 2 * WIDTH), shift, 0.0)


@triton.jit
def find_norm(DIM: tl.constexpr, HIDDEN: tl.constexpr, PRODUCT: tl.constexpr) -> tl.tensor:
    """Where its weight starts in the joined vector. Its bias follows."""
    return 4 * HIDDEN + DIM * (5 * HIDDEN + DIM + (4 if PRODUCT else 2))


@triton.jit
def find_rows(
    rows: Indices, channels: Indices, DIM: tl.constexpr, HIDDEN: tl.constexpr, PRODUCT: tl.constexpr
) -> RowOffsets:
    """For folded rows of the layers after one norm."""
    row = rows.offsets
    X_ROWS: tl.constexpr = 4 * HIDDEN + DIM
    LATER_BIASES: tl.constexpr = DIM * (X_ROWS + HIDDEN)  # The result's biases follow all the weights.
    if PRODUCT:
        folded = in_matrix(X_ROWS * DIM, rows, channels, HIDDEN)
        return RowOffsets(
            folded_weights=folded.pointers,
            folded_biases=X_ROWS + row,
            joined_weights=4 * HIDDEN + folded.pointers,
            joined_biases=X_ROWS + LATER_BIASES + row,
            exist=folded.exist,
        )
    else:
        part = row // HIDDEN  # When joined, the two gates come first, so left and right's gate change places.
        joined_row = row + tl.where(part == LEFT_PART, HIDDEN, tl.where(part == RIGHT_GATE_PART, -HIDDEN, 0))
        folded = in_matrix(0, rows, channels, DIM)
        joined = in_matrix(4 * HIDDEN, Indices(joined_row, rows.exist, 0), channels, DIM)
        return RowOffsets(
            folded_weights=folded.pointers,
            folded_biases=row,
            joined_weights=joined.pointers,
            joined_biases=joined_row + tl.where(part < OPERAND_PARTS, 0, LATER_BIASES),
            exist=folded.exist,
        )


@triton.jit
def fold_rows(
    arrays: FoldArrays,
    rows: Indices,
    channels: Indices,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    PRECISION: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HIDDEN if PRODUCT else DIM
    norm = arrays.joined + find_norm(DIM, HIDDEN, PRODUCT)
    gamma = load_vector(norm, channels)
    beta = load_vector(norm + WIDTH, channels)
    # Rounded, so that a row of zeros stays exact.
    shift = narrow(choose_shift(gamma, beta, WIDTH), arrays.weights.dtype.element_ty, PRECISION).to(
        tl.float32
    )
    if tl.min(rows.offsets) == 0:
        tl.store(arrays.shifts + (DIM if PRODUCT else 0) + channels.offsets, shift, channels.exist)
    at = find_rows(rows, channels, DIM, HIDDEN, PRODUCT)
    weight = load_tile(Tile(arrays.joined + at.joined_weights, at.exist))
    store_tile(Tile(arrays.weights + at.folded_weights, at.exist), weight * gamma[None, :], PRECISION)
    bias = load_vector(arrays.joined, Indices(at.joined_biases, rows.exist, 0))
    bias += tl.sum(weight * (beta - gamma * shift)[None, :], 1)
    tl.store(arrays.bias + at.folded_biases, bias, rows.exist)


@triton.jit
def fold_kernel(
    joined: tl.tensor,
    # Written
    weights: tl.tensor,
    bias: tl.tensor,
    shifts: tl.tensor,  # the first norm's, and then the second's
    # The layer
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    # A program's tile
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    X_PROGRAMS: tl.constexpr = (4 * HIDDEN + DIM + ROWS - 1) // ROWS
    program = tl.program_id(0)
    arrays = FoldArrays(joined, weights, bias, shifts)
    if program < X_PROGRAMS:
        rows = span_of(program * ROWS, 4 * HIDDEN + DIM, ROWS)
        fold_rows(arrays, rows, span_of(0, DIM, SPAN), DIM, HIDDEN, PRECISION, PRODUCT=False)
    else:
        rows = span_of((program - X_PROGRAMS) * ROWS, DIM, ROWS)
        fold_rows(arrays, rows, span_of(0, HIDDEN, SPAN), DIM, HIDDEN, PRECISION, PRODUCT=True)


@triton.jit
def unfold_columns(
    arrays: UnfoldArrays,
    first: tl.tensor,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HIDDEN if PRODUCT else DIM
    HEIGHT: tl.constexpr = DIM if PRODUCT else 4 * HIDDEN + DIM
    channels = span_of(first, WIDTH, COLUMNS)
    norm = find_norm(DIM, HIDDEN, PRODUCT)
    gamma = load_vector(arrays.joined + norm, channels)
    shift = load_vector(arrays.shifts + (DIM if PRODUCT else 0), channels)
    rest = load_vector(arrays.joined + norm + WIDTH, channels) - gamma * shift
    dgamma = tl.zeros([ROWS, COLUMNS], tl.float32)
    dbeta = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, HEIGHT, ROWS):
        rows = span_of(start, HEIGHT, ROWS)
        at = find_rows(rows, channels, DIM, HIDDEN, PRODUCT)
        weight = load_tile(Tile(arrays.joined + at.joined_weights, at.exist))
        dweight = load_tile(Tile(arrays.dweights + at.folded_weights, at.exist))
        dbias = load_vector(arrays.dbias, Indices(at.folded_biases, rows.exist, 0))
        dgamma += weight * (dweight - dbias[:, None] * shift[None, :])
        dbeta += weight * dbias[:, None]
        dweight = dweight * gamma[None, :] + dbias[:, None] * rest[None, :]
        store_tile(Tile(arrays.gradients + at.joined_weights, at.exist), dweight, "ieee")
        if first == 0:
            store_tile(Tile(arrays.gradients + at.joined_biases, rows.exist), dbias, "ieee")
    targets = arrays.gradients + (norm + channels.offsets)
    store_tile(Tile(targets, channels.exist), tl.sum(dgamma, 0), "ieee")
    store_tile(Tile(targets + WIDTH, channels.exist), tl.sum(dbeta, 0), "ieee")


@triton.jit
def unfold_kernel(
    # Read
    joined: tl.tensor,
    shifts: tl.tensor,
    dweights: tl.tensor,
    dbias: tl.tensor,
    # Written
    gradients: tl.tensor,
    # The layer
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    # A program's tile
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """From the folded layers' gradients to every parameter's. A program takes COLUMNS channels of a norm."""
    X_PROGRAMS: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    arrays = UnfoldArrays(joined, shifts, dweights, dbias, gradients)
    if program < X_PROGRAMS:
        unfold_columns(arrays, program * COLUMNS, DIM, HIDDEN, ROWS, COLUMNS, PRODUCT=False)
    else:
        unfold_columns(arrays, (program - X_PROGRAMS) * COLUMNS, DIM, HIDDEN, ROWS, COLUMNS, PRODUCT=True)
