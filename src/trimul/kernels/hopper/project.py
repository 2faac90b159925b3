"""Pass 1 on Hopper: a persistent kernel with four roles.

    x -> [pieces] -> normalise (4 warps) -> [normed] --ready, for each--> multiply -> [staging] -> planes
    mask -> scale (1 warp) ---------> [keep, corner] <------empty------- (2 or 3 warpgroups)
    weights -> load (1 warp) ---------> [weight ring] <--ready, empty--> all of them

The multiplying warpgroups take tiles of 64 positions in turn. Each holds its tile in registers and multiplies
it by 128 packed rows a *step*. While one gates and stores a step, another has the tensor cores.
"""

from trimul.kernels.common import (
    CEILING,
    find_moments,
    median,
    normalise_chunk,
    padded,
    reciprocal,
    scale_above,
)
from trimul.kernels.hopper.arithmetic import (
    fast_sigmoid,
    halves,
    mma_layout,
    multiply,
    widen,
)
from trimul.kernels.hopper.gluon import TMA, async_load, gl, gluon, hopper, sync_warps
from trimul.kernels.hopper.memory import (
    allocate_blocks,
    allocate_numbers,
    await_stage,
    begin,
    fill,
    locate_tile,
    make_barriers,
    make_ring,
    read_numbers,
    request_vectors,
    signal,
    store_block,
    write_numbers,
)


@gluon.jit
def count_iterations(sizes: gl.tuple) -> gl.tensor:
    _, _, _, tiles, _ = sizes
    return gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def first_step(iteration: gl.tensor, WARPGROUPS: gl.constexpr, STEPS: gl.constexpr) -> gl.tensor:
    """The weights pass by in a cycle, which a tile may join anywhere: the warpgroups join evenly apart."""
    return iteration // WARPGROUPS * STEPS + iteration % WARPGROUPS * (STEPS // WARPGROUPS)


@gluon.constexpr_function
def piece_layout(bits: int, threads: int) -> gl.BlockedLayout:
    """So many threads to a row of 64, and up to 16 bytes to a thread."""
    each = min(128 // bits, 64 // threads)
    return gl.BlockedLayout([1, each], [32 // threads, threads], [4, 1], [1, 0])


@gluon.jit
def request_piece(source: gl.tuple, piece: gl.tensor, CHUNKS: gl.constexpr) -> None:
    """Start copying the program's `piece`-th run of positions. Past the end of a row or of x, it is zeros."""
    x, pieces, sizes = source
    n, _, columns, tiles, _ = sizes
    ROWS: gl.constexpr = pieces.shape[1]
    layout: gl.constexpr = piece_layout(pieces.dtype.primitive_bitwidth, 8)
    tile = piece // (64 // ROWS) * gl.num_programs(0) + gl.program_id(0)
    line, column, _, _ = locate_tile(tile, sizes)
    run = column + piece % (64 // ROWS) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    x += (line.to(gl.int64) * n + run) * (64 * CHUNKS)
    x += gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    for chunk in gl.static_range(CHUNKS):
        stage = pieces.index(piece % (pieces.shape[0] // CHUNKS) * CHUNKS + chunk)  # [ROWS, 64]
        async_load(stage, x + chunk * 64, (run < columns) & (tile < tiles))
    hopper.async_copy.commit_group()


@gluon.jit
def normalise_role(source: gl.tuple, handover: gl.tuple, inputs: gl.tuple, THREADS: gl.constexpr) -> None:
    """It copies x ahead of time. THREADS share a row, and keep the norm's weight and bias in registers."""
    _, pieces, sizes = source
    affine, eps = inputs
    normed, _, _, ready, empty = handover
    CHUNKS: gl.constexpr = normed.shape[0]
    ROWS: gl.constexpr = pieces.shape[1]
    AHEAD: gl.constexpr = pieces.shape[0] // CHUNKS
    layout: gl.constexpr = piece_layout(pieces.dtype.primitive_bitwidth, THREADS)
    affine += gl.arange(0, 64, gl.SliceLayout(0, layout))
    norm: gl.tuple = ()
    for row in gl.static_range(2 * CHUNKS):
        norm = norm + (gl.load(affine + row * 64)[None, :],)
    for iteration in range(count_iterations(sizes)):
        for part in gl.static_range(64 // ROWS):
            piece = iteration * (64 // ROWS) + part
            hopper.async_copy.wait_group(AHEAD - 1)
            sync_warps()  # A thread reads what others copied.
            first = piece % AHEAD * CHUNKS
            samples = [pieces.index(first).slice(column, 1, dim=1) for column in (0, 1, 2)]  # [ROWS, 1]
            a, b, c = [sample.load(layout).to(gl.float32) for sample in samples]
            origin = median(a, b, c)
            chunks: gl.tuple = ()
            for chunk in gl.static_range(CHUNKS):
                chunks = chunks + (widen(pieces.index(first + chunk).load(layout)) - origin,)
            sync_warps()  # They must not copy over what it has yet to read.
            request_piece(source, piece + AHEAD, CHUNKS)
            moments = find_moments(chunks, eps, 64 * CHUNKS)
            if part == 0:
                hopper.mbarrier.wait(empty, (iteration & 1) ^ 1)
            for chunk in gl.static_range(CHUNKS):
                gamma = norm[chunk] if CHUNKS <= 4 else gl.load(affine + chunk * 64)[None, :]  # No room.
                values = normalise_chunk(chunks[chunk], moments, gamma, norm[CHUNKS + chunk])
                normed.index(chunk).slice(part * ROWS, ROWS).store(values.to(gl.float16))
        # Each warpgroup has a barrier of its own, so that it cannot mistake another's phase for its own.
        signal(ready.index(iteration % ready.shape[0]))
    hopper.async_copy.wait_group(0)


@gluon.jit
def mask_role(masks: gl.tuple, handover: gl.tuple, sizes: gl.tuple) -> None:
    """It hands over each tile's mask, in the scale of its batch element, and its corner in the planes."""
    mask, mask_amax, mask_scale, shares = masks
    _, keep, corner, ready, empty = handover
    n, rows, _, _, _ = sizes
    lanes: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    element, scale = -1, 1.0
    for iteration in range(count_iterations(sizes)):
        line, column, row, offset = locate_tile(iteration * gl.num_programs(0) + gl.program_id(0), sizes)
        values = gl.load(mask + (line * padded(n) + column + gl.arange(0, 64, lanes)))
        if line // rows != element:
            element, scale = line // rows, 0.0
            for first in range(0, shares, 256):
                share = first + gl.arange(0, 256, lanes)
                amax = gl.load(mask_amax + element * shares + share, share < shares, 0.0)
                scale = gl.maximum(scale, scale_above(gl.max(amax, 0)))
            gl.store(mask_scale + element, scale)
        hopper.mbarrier.wait(empty, (iteration & 1) ^ 1)
        keep.store(values * reciprocal(scale))
        write_numbers(corner, row, offset, offset)  # With a third value this role would spill.
        signal(ready.index(iteration % ready.shape[0]))


@gluon.jit
def load_weights_role(
    weights: TMA, ring: gl.tuple, steps: gl.tensor, CHUNKS: gl.constexpr, STEPS: gl.constexpr
) -> None:
    """Weights that fit are loaded once. Otherwise they cycle through the ring, for all warpgroups at once."""
    for use in range(STEPS * CHUNKS if ring[0].shape[0] == STEPS * CHUNKS else steps * CHUNKS):
        fill(ring, use, weights, (use // CHUNKS % STEPS * 128, use % CHUNKS * 64))


@gluon.jit
def skip_weights(ring: gl.tuple, first: gl.tensor, last: gl.tensor) -> None:
    """Let stages go by that only other warpgroups need."""
    for use in range(first, last):
        signal(await_stage(ring, use, True)[1])


@gluon.jit
def multiply_role(
    out: gl.tuple, inputs: gl.tuple, WARPGROUP: gl.constexpr, PAIRS: gl.constexpr, GATES: gl.constexpr
) -> None:
    handover, ring, biases, sizes, steps = inputs
    normed, mask, corner, ready, empty = handover
    CHUNKS: gl.constexpr = normed.shape[0]
    WARPGROUPS: gl.constexpr = ready.shape[0]
    STEPS: gl.constexpr = PAIRS + (GATES + 1) // 2
    CYCLING: gl.constexpr = ring[0].shape[0] < STEPS * CHUNKS

    reached = gl.minimum(first_step(WARPGROUP, WARPGROUPS, STEPS), steps)
    if CYCLING:
        skip_weights(ring, 0, reached * CHUNKS)
    stored = 0
    for iteration in range(WARPGROUP, count_iterations(sizes), WARPGROUPS):
        hopper.mbarrier.wait(ready.index(WARPGROUP), iteration // WARPGROUPS & 1)
        row, offset, _ = read_numbers(corner)
        keep = mask.load(gl.SliceLayout(1, mma_layout(64)))[:, None]
        operands: gl.tuple = ()
        for chunk in gl.static_range(CHUNKS):
            operands = operands + (normed.index(chunk).load(gl.DotOperandLayout(0, mma_layout(128), 2)),)
        signal(empty)

        for step in range(reached, reached + STEPS):
            block = step % STEPS
            use = (step if CYCLING else block) * CHUNKS
            total = multiply(operands, (ring, iteration == WARPGROUP), use, CYCLING)[0]
            if len(biases) > 0:
                total += biases[0].index(block).load(gl.SliceLayout(0, mma_layout(128)))[None, :]
            first, second = halves(total)  # [64 positions, 64 channels]
            if GATES == 0 or block < PAIRS:  # left or right: values, then their gates
                values = first * keep * fast_sigmoid(second, 1.0)
                stored = store_block(out, stored, values, (row, block * 64, offset), True)
            else:  # output gates
                channel, gates = (2 * block - PAIRS) * 64, fast_sigmoid(first, CEILING)
                stored = store_block(out, stored, gates, (row, channel, offset), True)
                if GATES % 2 == 0 or block < STEPS - 1:
                    gates = fast_sigmoid(second, CEILING)
                    stored = store_block(out, stored, gates, (row, channel + 64, offset), True)
        reached += STEPS
    if CYCLING:
        skip_weights(ring, reached * CHUNKS, steps * CHUNKS)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "row_step", "shares"])
def project_hopper_kernel(
    weights: TMA, planes: TMA, x: gl.tensor, input_affine: gl.tensor, bias: gl.tensor, mask: gl.tensor,
    mask_amax: gl.tensor, mask_scale: gl.tensor, next_tile: gl.tensor, n: gl.int32, rows: gl.int32,
    columns: gl.int32, tiles: gl.int32, row_step: gl.int32, shares: gl.int32, eps: gl.float32,
    CHUNKS: gl.constexpr, PAIRS: gl.constexpr, GATES: gl.constexpr, WARPGROUPS: gl.constexpr,
    REGISTERS: gl.constexpr, PIECE_ROWS: gl.constexpr, ROW_THREADS: gl.constexpr,
    X_STAGES: gl.constexpr, WEIGHT_STAGES: gl.constexpr, STAGING: gl.constexpr,
) -> None:  # fmt: skip
    """CHUNKS, PAIRS and GATES count 64s: of x's columns, of left and right together, of stored gates."""
    STEPS: gl.constexpr = PAIRS + (GATES + 1) // 2
    sizes = (n, rows, columns, tiles, row_step)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    pieces = gl.allocate_shared_memory(x.dtype.element_ty, [X_STAGES * CHUNKS, PIECE_ROWS, 64], plain)
    for piece in range(X_STAGES):  # Before anything else, since these take longest to arrive.
        request_piece((x, pieces, sizes), piece, CHUNKS)
    normed = gl.allocate_shared_memory(gl.float16, [CHUNKS, 64, 64], weights.layout)
    keep = gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ready, empty = make_barriers(WARPGROUPS, 2), make_barriers(1, 1).index(0)
    handover = (normed, keep, allocate_numbers(1).index(0), ready, empty)
    ring = make_ring(allocate_blocks(weights, WEIGHT_STAGES), WARPGROUPS)  # [128, 64]
    outs: gl.tuple = ()
    for _ in gl.static_range(WARPGROUPS):
        outs = outs + ((planes, allocate_blocks(planes, STAGING)),)
    begin()  # The last kernel does not write these positions of x, and has itself waited for any that do.
    gl.store(next_tile, 0, gl.program_id(0) == 0)

    steps = first_step(count_iterations(sizes) - 1, WARPGROUPS, STEPS) + STEPS
    biases: gl.tuple = ()
    if bias is not None:
        biases = (request_vectors(bias, STEPS, 128),)
        hopper.async_copy.wait_group(0)
    inputs, masks = (handover, ring, biases, sizes, steps), (mask, mask_amax, mask_scale, shares)
    if WARPGROUPS == 2:
        gl.warp_specialize([
            (normalise_role, ((x, pieces, sizes), handover, (input_affine, eps), ROW_THREADS)),
            (multiply_role, (outs[0], inputs, 0, PAIRS, GATES)),
            (multiply_role, (outs[1], inputs, 1, PAIRS, GATES)),
            (load_weights_role, (weights, ring, steps, CHUNKS, STEPS)),
            (mask_role, (masks, handover, sizes)),
        ], [4, 4, 1, 1], [REGISTERS, REGISTERS, 24, 24])  # fmt: skip
    else:
        gl.warp_specialize([
            (normalise_role, ((x, pieces, sizes), handover, (input_affine, eps), ROW_THREADS)),
            (multiply_role, (outs[0], inputs, 0, PAIRS, GATES)),
            (multiply_role, (outs[1], inputs, 1, PAIRS, GATES)),
            (multiply_role, (outs[2], inputs, 2, PAIRS, GATES)),
            (load_weights_role, (weights, ring, steps, CHUNKS, STEPS)),
            (mask_role, (masks, handover, sizes)),
        ], [4, 4, 4, 1, 1], [REGISTERS, REGISTERS, REGISTERS, 24, 24])  # fmt: skip
