"""The parameters on their way into one vector, and the adding up of the partial sums of their gradients."""

from typing import NamedTuple

import triton
import triton.language as tl

from trimul.kernels.common import constant
from trimul.problem.parameters import ORDER

JOIN_RUN = 1024
JOINED = constant(JOIN_RUN)


class Gathering(NamedTuple):
    """A program's run of the joined vector, as the fields go by."""

    places: tl.tensor  # counted from the next field's start
    found: tl.tensor


@triton.jit(do_not_specialize=ORDER)
def join_kernel(
    left_gate_bias: tl.tensor,
    right_gate_bias: tl.tensor,
    left_bias: tl.tensor,
    right_bias: tl.tensor,
    left_gate: tl.tensor,
    right_gate: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    out_gate: tl.tensor,
    out: tl.tensor,
    out_gate_bias: tl.tensor,
    out_bias: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    out_norm_weight: tl.tensor,
    out_norm_bias: tl.tensor,
    joined: tl.tensor,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """With zeros for the biases that are missing."""
    places = tl.program_id(0) * JOINED + tl.arange(0, JOINED)
    state = Gathering(places, tl.zeros([JOINED], tl.float32))
    state = take_pair(state, left_gate_bias, right_gate_bias, HIDDEN, HIDDEN)
    state = take_pair(state, left_bias, right_bias, HIDDEN, HIDDEN)
    state = take_pair(state, left_gate, right_gate, HIDDEN * DIM, HIDDEN * DIM)
    state = take_pair(state, left, right, HIDDEN * DIM, HIDDEN * DIM)
    state = take_pair(state, out_gate, out, DIM * DIM, DIM * HIDDEN)
    state = take_pair(state, out_gate_bias, out_bias, DIM, DIM)
    state = take_pair(state, norm_weight, norm_bias, DIM, DIM)
    state = take_pair(state, out_norm_weight, out_norm_bias, HIDDEN, HIDDEN)
    tl.store(joined + places, state.found, state.places < 0)


@triton.jit
def take_pair(
    state: Gathering, first: tl.tensor, second: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr
) -> Gathering:
    """Pick up whatever falls within the next two fields, and count places from beyond them."""
    places = state.places
    values = state.found
    if first is not None:
        values += tl.load(first + places, (places >= 0) & (places < FIRST), 0.0).to(tl.float32)
    places -= FIRST
    if second is not None:
        values += tl.load(second + places, (places >= 0) & (places < SECOND), 0.0).to(tl.float32)
    return Gathering(places - SECOND, values)


@triton.jit(do_not_specialize=["splits", "steps"])
def add_up_kernel(
    partials: tl.tensor,
    dweights: tl.tensor,
    dbias: tl.tensor,
    splits: tl.int32,
    steps: tl.int32,
    WIDTH: tl.constexpr,
    BIASES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The sum of [splits, WIDTH] over the splits. The last BIASES columns go to `dbias`."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(steps):
        rows = (step * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        sums += tl.load(
            partials + rows * WIDTH + columns[None, :], (rows < splits) & (columns < WIDTH)[None, :], 0.0
        )
    total = tl.sum(sums, 0)
    biases = columns - (WIDTH - BIASES)
    tl.store(dweights + columns, total, biases < 0)
    tl.store(dbias + biases, total, (biases >= 0) & (biases < BIASES))
