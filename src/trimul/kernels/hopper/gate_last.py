"""What the kernels of a layer that gates last share: blocks of x, the dropout mask, and the output gate."""

from trimul.kernels.common import CEILING, DropoutMask, dropout_at
from trimul.kernels.hopper.arithmetic import fast_sigmoid, halves, materialise, mma_layout, quarters
from trimul.kernels.hopper.gluon import TMA, Smem, gl, gluon
from trimul.kernels.hopper.memory import Ring, StagedOutput, store_block
from trimul.kernels.hopper.tiles import consume_block
from trimul.runtime.compat import reinterpreter

reinterpret = reinterpreter(Smem)


@gluon.constexpr_function
def as_constants(record: type, shape: tuple) -> tuple:
    return record(*map(gl.constexpr, shape))


@gluon.jit
def view_ring(ring: Ring, like: TMA) -> Ring:
    """The same stages and barriers, for another descriptor's blocks."""
    stages = reinterpret(ring.stages, like.dtype, [ring.stages.shape[0]] + like.block_type.shape, like.layout)
    return Ring(stages, ring.full, ring.empty)


@gluon.jit
def side_by_side(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    """The inverse of `halves`."""
    both = gl.join(first, second).permute((0, 2, 1)).reshape([first.shape[0], 2 * first.shape[1]])
    return gl.convert_layout(both, mma_layout(both.shape[1], gl.num_warps()), True)


@gluon.jit
def eighths(values: gl.tensor) -> gl.tuple:
    first, second = halves(values)
    return quarters(first) + quarters(second)


@gluon.jit
def add_to_sums(sums: gl.tensor, squares: gl.tensor, centred: gl.tensor) -> gl.tuple:
    """Add a block's values and their squares to sums of [positions, 8]."""
    parts = eighths(centred)
    for part in gl.static_range(8):
        sums += parts[part]
        squares += parts[part] * parts[part]
    return sums, squares


@gluon.jit
def row_totals(sums: gl.tensor) -> gl.tensor:
    """From sums of a few columns, which take few registers."""
    return gl.convert_layout(gl.sum(sums, 1), gl.SliceLayout(1, mma_layout(64, gl.num_warps())), True)


@gluon.jit
def consume_pairs(ring: Ring, index: gl.tensor, RELEASE: gl.constexpr = 1) -> gl.tensor:
    """A block of x or its like, as float32 [positions, 64]. It frees the RELEASE blocks that end with it.

    In float32 a block takes two stages.
    """
    if ring.stages.shape[3] == 32:
        low = consume_block(ring, index, False, 0)
        high = consume_block(ring, index + 1, False, 2 * RELEASE)
        return side_by_side(low, high)
    else:
        return consume_block(ring, index, False, RELEASE)


@gluon.jit
def store_pairs(out: StagedOutput, stored: gl.tensor, values: gl.tensor, corner: gl.tuple) -> gl.tensor:
    """`store_block` for x's like. In float32 a block goes in two halves, each as large as a staging block."""
    line, column, channel = corner
    parts = halves(values) if out.staging.dtype == gl.float32 else (values,)
    for part in gl.static_range(len(parts)):
        stored = store_block(out, stored, parts[part], (line, column, channel + 32 * part), TRANSPOSE=False)
    return stored


@gluon.jit
def apply_sigmoid(logits: gl.tuple, STEP: gl.constexpr, STEPS: gl.constexpr) -> gl.tuple:
    """An overlap. Over the STEPS it turns four quarters of logits into gates."""
    done: gl.tuple = ()
    for quarter in gl.static_range(4):
        part = logits[quarter]
        if quarter * STEPS // 4 == STEP:
            part = materialise(fast_sigmoid(part, CEILING))
        done = done + (part,)
    return done


@gluon.jit
def join_quarters(parts: gl.tuple) -> gl.tensor:
    return side_by_side(side_by_side(parts[0], parts[1]), side_by_side(parts[2], parts[3]))


@gluon.constexpr_function
def vector_layout(vector: int, warps: int) -> gl.NVMMADistributedLayout | gl.DistributedLinearLayout:
    """An accumulator's layout, except that a thread may hold 4 or 8 neighbouring channels in place of 2."""
    if vector == 2:
        return mma_layout(64, warps)
    # The channel's bits that pick a register, and a lane. Between one size and the next, one pair swaps.
    in_thread, in_quad = {4: ((1, 2, 16, 32), (8, 4)), 8: ((1, 2, 4, 32), (8, 16))}[vector]
    return gl.DistributedLinearLayout(
        reg_bases=[[0, channel] for channel in in_thread] + [[8, 0]],
        lane_bases=[[0, channel] for channel in in_quad] + [[1, 0], [2, 0], [4, 0]],
        warp_bases=[[16 << bit, 0] for bit in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[16 * warps, 64],
    )


@gluon.jit
def from_vectors_of_8(values: gl.tensor) -> gl.tensor:
    """Convert to an accumulator's layout by two shuffles in each quad. One conversion would need scratch."""
    values = materialise(gl.convert_layout(values, vector_layout(4, gl.num_warps())))
    return gl.convert_layout(values, mma_layout(64, gl.num_warps()))


@gluon.jit
def find_dropout(
    dropout: DropoutMask,
    line: gl.tensor,
    column: gl.tensor,
    columns: gl.tensor,
    WIDTH: gl.constexpr,
    VECTOR: gl.constexpr = 2,  # channels in a thread's load
) -> gl.tensor:
    """Pointers to a tile's mask, [positions, 1]. The padding gets the last column's."""
    positions = gl.arange(0, 16 * gl.num_warps(), gl.SliceLayout(1, vector_layout(VECTOR, gl.num_warps())))
    return dropout_at(dropout, line, gl.minimum(column + positions, columns - 1), WIDTH)[:, None]


@gluon.jit
def load_dropout_block(rows: gl.tensor, channel: gl.tensor) -> gl.tensor:
    """64 channels of a mask that has them."""
    return gl.load(rows + channel + gl.arange(0, 64, gl.SliceLayout(0, rows.type.layout))[None, :])
