"""Each norm's weight and bias go into the linear layers after it, and their gradients come back out.

With normed = standardised + shift, and rest = beta - gamma * shift, a layer's output is

    (weight * gamma) normed + (bias + weight rest)

So gamma's and beta's gradients follow from the folded layers', and take no pass over the positions.

The folded rows are those of left's gate, left, right's gate, right, the output gate and the output.
"""

import triton
import triton.language as tl

from trimul.kernels.backward.common import in_matrix, load_tile, load_vector, narrow, span_of, store_tile


@triton.jit
def choose_shift(gamma: tl.tensor, beta: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """An outlier gives every standardised row much the same offset, which beta may be there to cancel.

    That must happen before the rows are rounded, while any other shift would only cost them bits. Such an
    offset is about sqrt(WIDTH) long and sums to zero, which tells its size in channels that gamma shuts.
    """
    shift = tl.where(beta * beta < WIDTH * gamma * gamma, beta / gamma, 0.0)
    if tl.sum(shift * shift) >= 2 * WIDTH:  # Leave out what is large only because its gamma is weak.
        shift = tl.where((shift * shift > 1) & (WIDTH * beta * beta < tl.sum(beta * beta)), 0.0, shift)
    squares, total = tl.sum(shift * shift), tl.sum(shift)
    return tl.where((squares + total * total > WIDTH / 2) & (squares < 2 * WIDTH), shift, 0.0)


@triton.jit
def find_norm(DIM: tl.constexpr, HIDDEN: tl.constexpr, PRODUCT: tl.constexpr) -> tl.tensor:
    """Where its weight starts in the joined vector. Its bias follows."""
    return 4 * HIDDEN + DIM * (5 * HIDDEN + DIM + (4 if PRODUCT else 2))


@triton.jit
def find_rows(
    rows: tl.tuple, channels: tl.tuple, DIM: tl.constexpr, HIDDEN: tl.constexpr, PRODUCT: tl.constexpr
) -> tl.tuple:
    """For folded rows of the layers after one norm: where their weights and biases are, folded and joined."""
    index, exist, _ = rows
    X_ROWS: tl.constexpr = 4 * HIDDEN + DIM
    LATER_BIASES: tl.constexpr = DIM * (X_ROWS + HIDDEN)  # The result's biases follow all the weights.
    if PRODUCT:
        folded, used = in_matrix(X_ROWS * DIM, rows, channels, HIDDEN)
        return (folded, X_ROWS + index), (4 * HIDDEN + folded, X_ROWS + LATER_BIASES + index), used
    else:
        part = index // HIDDEN  # When joined, the two gates come first.
        source = index + tl.where(part == 1, HIDDEN, tl.where(part == 2, -HIDDEN, 0))
        folded, used = in_matrix(0, rows, channels, DIM)
        joined = in_matrix(4 * HIDDEN, (source, exist, 0), channels, DIM)[0]
        return (folded, index), (joined, source + tl.where(part < 4, 0, LATER_BIASES)), used


@triton.jit
def fold_rows(
    tensors: tl.tuple,
    rows: tl.tuple,
    channels: tl.tuple,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    PRECISION: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    joined, weights, bias, shifts = tensors
    WIDTH: tl.constexpr = HIDDEN if PRODUCT else DIM
    norm = joined + find_norm(DIM, HIDDEN, PRODUCT)
    gamma, beta = load_vector(norm, channels), load_vector(norm + WIDTH, channels)
    # Rounded, so that a row of zeros stays exact.
    shift = narrow(choose_shift(gamma, beta, WIDTH), weights.dtype.element_ty, PRECISION).to(tl.float32)
    if tl.min(rows[0]) == 0:
        tl.store(shifts + (DIM if PRODUCT else 0) + channels[0], shift, channels[1])
    target, source, used = find_rows(rows, channels, DIM, HIDDEN, PRODUCT)
    weight = load_tile((joined + source[0], used))
    store_tile((weights + target[0], used), weight * gamma[None, :], PRECISION)
    offset = load_vector(joined, (source[1], rows[1], 0)) + tl.sum(
        weight * (beta - gamma * shift)[None, :], 1
    )
    tl.store(bias + target[1], offset, rows[1])


@triton.jit
def fold_kernel(
    joined: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    shifts: tl.tensor,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes ROWS rows. `shifts` gets the first norm's, and then the second's."""
    X_PROGRAMS: tl.constexpr = (4 * HIDDEN + DIM + ROWS - 1) // ROWS
    program, tensors = tl.program_id(0), (joined, weights, bias, shifts)
    if program < X_PROGRAMS:
        rows, channels = span_of(program * ROWS, 4 * HIDDEN + DIM, ROWS), span_of(0, DIM, SPAN)
        fold_rows(tensors, rows, channels, DIM, HIDDEN, PRECISION, False)
    else:
        rows, channels = span_of((program - X_PROGRAMS) * ROWS, DIM, ROWS), span_of(0, HIDDEN, SPAN)
        fold_rows(tensors, rows, channels, DIM, HIDDEN, PRECISION, True)


@triton.jit
def unfold_columns(
    tensors: tl.tuple,
    first: tl.tensor,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    joined, shifts, dweights, dbias, gradients = tensors
    WIDTH: tl.constexpr = HIDDEN if PRODUCT else DIM
    HEIGHT: tl.constexpr = DIM if PRODUCT else 4 * HIDDEN + DIM
    channels = span_of(first, WIDTH, COLUMNS)
    norm = find_norm(DIM, HIDDEN, PRODUCT)
    gamma, shift = (
        load_vector(joined + norm, channels),
        load_vector(shifts + (DIM if PRODUCT else 0), channels),
    )
    rest = load_vector(joined + norm + WIDTH, channels) - gamma * shift
    dgamma, dbeta = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, HEIGHT, ROWS):
        rows = span_of(start, HEIGHT, ROWS)
        source, target, used = find_rows(rows, channels, DIM, HIDDEN, PRODUCT)
        weight, dweight = load_tile((joined + target[0], used)), load_tile((dweights + source[0], used))
        sums = load_vector(dbias, (source[1], rows[1], 0))
        dgamma += weight * (dweight - sums[:, None] * shift[None, :])
        dbeta += weight * sums[:, None]
        dweight = dweight * gamma[None, :] + sums[:, None] * rest[None, :]
        store_tile((gradients + target[0], used), dweight, "ieee")
        if first == 0:
            store_tile((gradients + target[1], rows[1]), sums, "ieee")
    gradients += norm + channels[0]
    store_tile((gradients, channels[1]), tl.sum(dgamma, 0), "ieee")
    store_tile((gradients + WIDTH, channels[1]), tl.sum(dbeta, 0), "ieee")


@triton.jit
def unfold_kernel(
    joined: tl.tensor,
    shifts: tl.tensor,
    dweights: tl.tensor,
    dbias: tl.tensor,
    gradients: tl.tensor,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """From the folded layers' gradients to every parameter's. A program takes COLUMNS channels of a norm."""
    X_PROGRAMS: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    program, tensors = tl.program_id(0), (joined, shifts, dweights, dbias, gradients)
    if program < X_PROGRAMS:
        unfold_columns(tensors, program * COLUMNS, DIM, HIDDEN, ROWS, COLUMNS, False)
    else:
        unfold_columns(tensors, (program - X_PROGRAMS) * COLUMNS, DIM, HIDDEN, ROWS, COLUMNS, True)
