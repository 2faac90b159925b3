"""Pass 1 on Hopper: a persistent kernel whose warps have three roles.

One warpgroup normalises tiles of 64 positions. Two or three others take turns at those: each holds its tile
in registers and multiplies it by every block of 128 packed rows, one *step* a block. While one gates and
stores a step, another has the tensor cores. A last warp loads the weights.
"""

from trimul.kernels.common import CEILING, SHARES, locate, padded, reciprocal, scale_above
from trimul.kernels.hopper.arithmetic import fast_sigmoid, normalise_chunks
from trimul.kernels.hopper.gluon import async_load, gl, gluon, hopper
from trimul.kernels.hopper.memory import (
    admit_next_kernel,
    allocate_blocks,
    await_last_kernel,
    await_ready,
    fill,
    load_vectors,
    make_barriers,
    make_ring,
    signal,
    store_block,
)


@gluon.jit
def count_iterations(tiles: gl.tensor) -> gl.tensor:
    return gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def tile_of(iteration: gl.tensor) -> gl.tensor:
    return iteration * gl.num_programs(0) + gl.program_id(0)


@gluon.jit
def first_step(iteration: gl.tensor, WARPGROUPS: gl.constexpr, STEPS: gl.constexpr) -> gl.tensor:
    """The weights pass by in a cycle, which a tile may join anywhere: the warpgroups join evenly apart."""
    return iteration // WARPGROUPS * STEPS + iteration % WARPGROUPS * (STEPS // WARPGROUPS)


@gluon.constexpr_function
def piece_layout(bits: int) -> gl.BlockedLayout:
    """Eight threads to a row, and 16 bytes to a thread."""
    return gl.BlockedLayout([1, 128 // bits], [4, 8], [4, 1], [1, 0])


@gluon.jit
def request_piece(
    x: gl.tensor, pieces: gl.shared_memory_descriptor, piece: gl.tensor, sizes: gl.tuple, CHUNKS: gl.constexpr
) -> None:
    """Start copying the program's `piece`-th run of positions. Past the end of a row or of x, it is zeros."""
    n, rows, columns, tiles = sizes
    ROWS: gl.constexpr = pieces.shape[1]
    layout: gl.constexpr = piece_layout(pieces.dtype.primitive_bitwidth)
    tile = tile_of(piece // (64 // ROWS))
    line, column, _, _ = locate(tile, rows, columns)
    run = column + piece % (64 // ROWS) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    real = ((run < columns) & (tile < tiles))[:, None]
    starts = (line.to(gl.int64) * n + run) * (64 * CHUNKS)
    x += starts[:, None] + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    for chunk in gl.static_range(CHUNKS):
        stage = pieces.index(piece % (pieces.shape[0] // CHUNKS) * CHUNKS + chunk)
        async_load(stage, x + chunk * 64, real)
    hopper.async_copy.commit_group()


@gluon.jit
def normalise_role(
    x: gl.tensor, pieces: gl.shared_memory_descriptor, handover: gl.tuple, sizes: gl.tuple, eps: gl.tensor
) -> None:
    """Each thread copies its own elements of x ahead of time, so loads stay in flight while it computes."""
    normed, ready, empty = handover
    CHUNKS: gl.constexpr = normed.shape[0]
    ROWS: gl.constexpr = pieces.shape[1]
    AHEAD: gl.constexpr = pieces.shape[0] // CHUNKS
    layout: gl.constexpr = piece_layout(pieces.dtype.primitive_bitwidth)
    for iteration in range(count_iterations(sizes[3])):
        for part in gl.static_range(64 // ROWS):
            piece = iteration * (64 // ROWS) + part
            hopper.async_copy.wait_group(AHEAD - 1)
            chunks: gl.tuple = ()
            for chunk in gl.static_range(CHUNKS):
                chunks = chunks + (pieces.index(piece % AHEAD * CHUNKS + chunk).load(layout).to(gl.float32),)
            request_piece(x, pieces, piece + AHEAD, sizes, CHUNKS)
            chunks = normalise_chunks(chunks, eps)
            if part == 0:
                hopper.mbarrier.wait(empty, (iteration & 1) ^ 1)
            for chunk in gl.static_range(CHUNKS):
                normed.index(chunk).slice(part * ROWS, ROWS).store(chunks[chunk].to(gl.float16))
        # Each warpgroup has a barrier of its own, so that it cannot mistake another's phase for its own.
        signal(ready.index(iteration % ready.shape[0]))
    hopper.async_copy.wait_group(0)


@gluon.jit
def load_weights_role(
    weights: hopper.tma.tensor_descriptor,
    ring: gl.tuple,
    steps: gl.tensor,
    CHUNKS: gl.constexpr,
    STEPS: gl.constexpr,
) -> None:
    """Weights that fit are loaded once. Otherwise they cycle through the ring, for all warpgroups at once."""
    for use in range(STEPS * CHUNKS if ring[0].shape[0] == STEPS * CHUNKS else steps * CHUNKS):
        fill(ring, use, weights, (use // CHUNKS % STEPS * 128, use % CHUNKS * 64))


@gluon.jit
def skip_weights(ring: gl.tuple, first: gl.tensor, last: gl.tensor) -> None:
    """Let stages go by that only other warpgroups need."""
    for use in range(first, last):
        signal(await_ready(ring, use)[1])


@gluon.jit
def multiply(
    operands: gl.tuple, ring: gl.tuple, step: gl.tensor, total: gl.tensor, STEPS: gl.constexpr
) -> gl.tensor:
    """Add the product of the operands and the weights of the program's `step`-th step to `total`."""
    CHUNKS: gl.constexpr = len(operands)
    if ring[0].shape[0] == STEPS * CHUNKS:
        for chunk in gl.static_range(CHUNKS):
            weight = ring[0].index(step % STEPS * CHUNKS + chunk)
            total = hopper.warpgroup_mma(operands[chunk], weight.permute((1, 0)), total, is_async=True)
        total = hopper.warpgroup_mma_wait(0, (total,))
    else:
        empties: gl.tuple = ()
        for chunk in gl.static_range(CHUNKS):
            weight, empty = await_ready(ring, step * CHUNKS + chunk)
            empties = empties + (empty,)
            total = hopper.warpgroup_mma(operands[chunk], weight.permute((1, 0)), total, is_async=True)
            if chunk > 0:
                total = hopper.warpgroup_mma_wait(1, (total,))
                signal(empties[chunk - 1])
        total = hopper.warpgroup_mma_wait(0, (total,))
        signal(empties[CHUNKS - 1])
    return total


@gluon.jit
def multiply_role(
    planes: hopper.tma.tensor_descriptor,
    inputs: gl.tuple,
    staging: gl.shared_memory_descriptor,
    WARPGROUP: gl.constexpr,
    PAIRS: gl.constexpr,
    GATES: gl.constexpr,
) -> None:
    handover, weight_ring, biases, mask, mask_factor, sizes, steps = inputs
    normed, ready, empty = handover
    n, rows, columns, tiles = sizes
    CHUNKS: gl.constexpr = normed.shape[0]
    WARPGROUPS: gl.constexpr = ready.shape[0]
    STEPS: gl.constexpr = biases.shape[0]
    CYCLING: gl.constexpr = weight_ring[0].shape[0] < STEPS * CHUNKS
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    half: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])

    reached = gl.minimum(first_step(WARPGROUP, WARPGROUPS, STEPS), steps)
    if CYCLING:
        skip_weights(weight_ring, 0, reached * CHUNKS)
    else:
        for use in range(STEPS * CHUNKS):
            await_ready(weight_ring, use)
    stored = 0
    for iteration in range(WARPGROUP, count_iterations(tiles), WARPGROUPS):
        line, column, row, offset = locate(tile_of(iteration), rows, columns)
        keep = gl.load(mask + line * padded(n) + column + gl.arange(0, 64, gl.SliceLayout(1, half)))
        hopper.mbarrier.wait(ready.index(WARPGROUP), iteration // WARPGROUPS & 1)
        operands: gl.tuple = ()
        for chunk in gl.static_range(CHUNKS):
            operands = operands + (normed.index(chunk).load(gl.DotOperandLayout(0, mma, 2)),)
        signal(empty)

        for step in range(reached, reached + STEPS):
            block = step % STEPS
            bias = biases.index(block).load(gl.SliceLayout(0, mma))
            total = multiply(operands, weight_ring, step, bias[None, :].broadcast_to([64, 128]), STEPS)
            first, second = gl.split(total.reshape([64, 2, 64]).permute((0, 2, 1)))
            first = gl.convert_layout(first, half, assert_trivial=True)
            second = gl.convert_layout(second, half, assert_trivial=True)
            if GATES == 0 or block < PAIRS:  # left or right: 64 values, then their gates
                values = first * (keep * mask_factor)[:, None] * fast_sigmoid(second, 1.0)
                stored = store_block(planes, staging, stored, values, (row, block * 64, offset), True)
            else:  # 128 output gates
                channel = (2 * block - PAIRS) * 64
                stored = store_block(
                    planes, staging, stored, fast_sigmoid(first, CEILING), (row, channel, offset), True
                )
                if GATES % 2 == 0 or block < STEPS - 1:
                    corner = (row, channel + 64, offset)
                    stored = store_block(planes, staging, stored, fast_sigmoid(second, CEILING), corner, True)
        reached += STEPS
    if CYCLING:
        skip_weights(weight_ring, reached * CHUNKS, steps * CHUNKS)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "shares"])
def project_hopper_kernel(
    weights: hopper.tma.tensor_descriptor,
    planes: hopper.tma.tensor_descriptor,
    x: gl.tensor,
    bias: gl.tensor,
    mask: gl.tensor,
    mask_amax: gl.tensor,
    mask_scale: gl.tensor,
    next_tile: gl.tensor,
    n: gl.int32,
    rows: gl.int32,
    columns: gl.int32,
    tiles: gl.int32,
    shares: gl.int32,
    eps: gl.float32,
    CHUNKS: gl.constexpr,
    PAIRS: gl.constexpr,
    GATES: gl.constexpr,
    WARPGROUPS: gl.constexpr,
    PIECE_ROWS: gl.constexpr,
    X_STAGES: gl.constexpr,
    WEIGHT_STAGES: gl.constexpr,
    STAGING: gl.constexpr,
) -> None:
    """CHUNKS, PAIRS and GATES count 64s: of x's columns, of left and right together, of stored gates."""
    STEPS: gl.constexpr = PAIRS + (GATES + 1) // 2
    sizes = (n, rows, columns, tiles)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    pieces = gl.allocate_shared_memory(x.dtype.element_ty, [X_STAGES * CHUNKS, PIECE_ROWS, 64], plain)
    for piece in range(X_STAGES):  # Before anything else, since these take longest to arrive.
        request_piece(x, pieces, piece, sizes, CHUNKS)
    await_last_kernel()  # It does not write these positions of x.
    admit_next_kernel()

    share = gl.arange(0, SHARES, gl.BlockedLayout([4], [32], [4], [0]))
    amax = gl.load(mask_amax + share, share < shares, 0.0)
    biases = load_vectors(bias, STEPS, 128)
    scale = scale_above(gl.max(amax, 0))
    if gl.program_id(0) == 0:
        gl.store(mask_scale, scale)
        gl.store(next_tile, 0)

    normed = gl.allocate_shared_memory(gl.float16, [CHUNKS, 64, 64], weights.layout)
    handover = (normed, make_barriers(WARPGROUPS, 1), make_barriers(1, 1).index(0))
    weight_stages = gl.allocate_shared_memory(gl.float16, [WEIGHT_STAGES, 128, 64], weights.layout)
    weight_ring = make_ring(weight_stages, WARPGROUPS)
    staging: gl.tuple = ()
    for _ in gl.static_range(WARPGROUPS):
        staging = staging + (allocate_blocks(planes, STAGING),)

    steps = first_step(count_iterations(tiles) - 1, WARPGROUPS, STEPS) + STEPS
    inputs = (handover, weight_ring, biases, mask, reciprocal(scale), sizes, steps)
    if WARPGROUPS == 2:
        gl.warp_specialize(
            [
                (normalise_role, (x, pieces, handover, sizes, eps)),
                (multiply_role, (planes, inputs, staging[0], 0, PAIRS, GATES)),
                (multiply_role, (planes, inputs, staging[1], 1, PAIRS, GATES)),
                (load_weights_role, (weights, weight_ring, steps, CHUNKS, STEPS)),
            ],
            [4, 4, 1],
            [192, 192, 24],  # registers; the first role gets the rest
        )
    else:
        gl.warp_specialize(
            [
                (normalise_role, (x, pieces, handover, sizes, eps)),
                (multiply_role, (planes, inputs, staging[0], 0, PAIRS, GATES)),
                (multiply_role, (planes, inputs, staging[1], 1, PAIRS, GATES)),
                (multiply_role, (planes, inputs, staging[2], 2, PAIRS, GATES)),
                (load_weights_role, (weights, weight_ring, steps, CHUNKS, STEPS)),
            ],
            [4, 4, 4, 1],
            [128, 128, 128, 24],
        )
