"""Pass 3 on Hopper: a persistent kernel of two computing warpgroups and a loading warp.

The weights stay in shared memory. Everything else reaches a warpgroup in blocks of 64 by 64: the product
and then the stored output gate through one ring, or x, to compute the gate from, through another. The loader
draws pairs of neighbouring tiles from a counter, so that the whole GPU moves through memory in order, and
tells each warpgroup its tile in a tile_queue.
"""

from trimul.kernels.common import CEILING, locate
from trimul.kernels.hopper.arithmetic import fast_sigmoid, normalise_chunks
from trimul.kernels.hopper.gluon import gl, gluon, hopper, tma_load
from trimul.kernels.hopper.memory import (
    allocate_blocks,
    await_empty,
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
def push(tile_queue: gl.tuple, iteration: gl.tensor, tile: gl.tensor) -> None:
    stage, ready = await_empty(tile_queue, iteration)
    stage.store(gl.full([1], tile, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    signal(ready)


@gluon.jit
def pop(tile_queue: gl.tuple, iteration: gl.tensor) -> gl.tensor:
    stage, empty = await_ready(tile_queue, iteration)
    tile = gl.max(stage.load(gl.BlockedLayout([1], [32], [4], [0])), 0)
    signal(empty)
    return tile


@gluon.jit
def feed(
    source: hopper.tma.tensor_descriptor,
    rings: gl.tuple,
    places: gl.tuple,
    use: gl.tensor,
    COUNT: gl.constexpr,
    PLANES: gl.constexpr,
) -> None:
    """Load COUNT blocks of planes or x for each warpgroup, neighbours together: they share pages."""
    for block in range(COUNT):
        for group in gl.static_range(len(rings)):
            line, column, row, offset, real = places[group]
            if real:
                corner = (row, block * 64, offset) if PLANES else (line, column, block * 64)
                fill(rings[group], use + block, source, corner)


@gluon.jit
def take(ring: gl.tuple, use: gl.tensor, mma: gl.constexpr, PLANES: gl.constexpr) -> gl.tensor:
    """A ring's `use`-th block, as float32 [positions, channels]."""
    stage, empty = await_ready(ring, use)
    block = stage.reshape([64, 64])
    values = block.permute((1, 0)).load(mma) if PLANES else block.load(mma)
    hopper.fence_async_shared()  # Otherwise the copy engine can refill the stage before a slow read of it.
    signal(empty)
    return values.to(gl.float32)


@gluon.jit
def load_role(
    sources: gl.tuple,
    rings: gl.tuple,
    next_tile: gl.tensor,
    sizes: gl.tuple,
    BLOCKS: gl.constexpr,
    GATE_BLOCKS: gl.constexpr,
    RECOMPUTE_GATE: gl.constexpr,
) -> None:
    product, gate_source = sources
    plane_rings, x_rings, tile_queues = rings
    _, rows, columns, tiles = sizes
    WARPGROUPS: gl.constexpr = len(tile_queues)
    iteration = 0
    first = WARPGROUPS * gl.program_id(0)
    while first < tiles:
        places: gl.tuple = ()
        for group in gl.static_range(WARPGROUPS):
            push(
                tile_queues[group], iteration, first + group
            )  # A tile past the end tells the warpgroup to stop.
            line, column, row, offset = locate(first + group, rows, columns)
            places = places + ((line, column, row, offset, first + group < tiles),)
        if RECOMPUTE_GATE:
            feed(gate_source, x_rings, places, iteration * GATE_BLOCKS, GATE_BLOCKS, False)
            feed(product, plane_rings, places, iteration * BLOCKS, BLOCKS, True)
        else:
            use = iteration * (BLOCKS + GATE_BLOCKS)
            feed(product, plane_rings, places, use, BLOCKS, True)
            feed(gate_source, plane_rings, places, use + BLOCKS, GATE_BLOCKS, True)
        iteration += 1
        first = WARPGROUPS * (gl.num_programs(0) + gl.atomic_add(next_tile, 1, sem="relaxed"))
    for group in gl.static_range(WARPGROUPS):
        push(tile_queues[group], iteration, tiles)


@gluon.jit
def across(table: gl.shared_memory_descriptor, row: gl.tensor, mma: gl.constexpr) -> gl.tensor:
    return table.index(row).load(gl.SliceLayout(0, mma))[None, :]


@gluon.jit
def as_operand(chunk: gl.tensor, mma: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(chunk.to(gl.float16), gl.DotOperandLayout(0, mma, 2), assert_trivial=True)


@gluon.jit
def start_product(
    operands: gl.tuple,
    weights: gl.shared_memory_descriptor,
    block: gl.tensor,
    total: gl.tensor,
    ADD: gl.constexpr,
) -> hopper.warpgroup_mma_accumulator:
    """Start multiplying the operands by the `block`-th 64 rows of the weights."""
    for part in gl.static_range(len(operands)):
        weight = weights.index(block * len(operands) + part).permute((1, 0))
        total = hopper.warpgroup_mma(operands[part], weight, total, use_acc=ADD or part > 0, is_async=True)
    return total


@gluon.jit
def compute_gates(
    ring: gl.tuple, gating: gl.tuple, iteration: gl.tensor, eps: gl.tensor, mma: gl.constexpr
) -> gl.tuple:
    """The output gate from x, as float16 blocks."""
    weights, bias = gating
    GATES: gl.constexpr = bias.shape[0]
    CHUNKS: gl.constexpr = weights.shape[0] // GATES
    x: gl.tuple = ()
    for chunk in gl.static_range(CHUNKS):
        x = x + (take(ring, iteration * CHUNKS + chunk, mma, False),)
    x = normalise_chunks(x, eps)
    operands: gl.tuple = ()
    for chunk in gl.static_range(CHUNKS):
        operands = operands + (as_operand(x[chunk], mma),)
    logits: gl.tuple = ()
    for block in gl.static_range(GATES):
        logits = logits + (
            start_product(operands, weights, block, across(bias, block, mma).broadcast_to([64, 64]), True),
        )
    gates: gl.tuple = ()
    for block in gl.static_range(GATES):
        logit = hopper.warpgroup_mma_wait((GATES - 1 - block) * CHUNKS, (logits[block],))
        gates = gates + (fast_sigmoid(logit, CEILING).to(gl.float16),)
    return gates


@gluon.jit
def gate_block(
    computed: gl.tuple, ring: gl.tuple, first: gl.tensor, block: gl.constexpr, mma: gl.constexpr
) -> gl.tensor:
    if len(computed) > 0:
        return computed[block].to(gl.float32)
    else:
        return take(ring, first + block, mma, True)


@gluon.jit
def load_residual(
    x: gl.tensor, line: gl.tensor, column: gl.tensor, sizes: gl.tuple, DIM: gl.constexpr, mma: gl.constexpr
) -> gl.tensor:
    run = column + gl.arange(0, 64, gl.SliceLayout(1, mma))
    starts = (line.to(gl.int64) * sizes[0] + run) * DIM
    return gl.load(
        x + starts[:, None] + gl.arange(0, 64, gl.SliceLayout(0, mma))[None, :], (run < sizes[2])[:, None]
    )


@gluon.jit
def finish_role(
    y: hopper.tma.tensor_descriptor,
    inputs: gl.tuple,
    rings: gl.tuple,
    staging: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
    GATE_LAST: gl.constexpr,
    ADD: gl.constexpr,
) -> None:
    weights, weights_ready, product_affine, output_affine, gating, x, sizes, eps = inputs
    ring, tile_queue = rings[0][GROUP], rings[2][GROUP]
    _, rows, columns, tiles = sizes
    BLOCKS: gl.constexpr = product_affine.shape[0] // (1 if GATE_LAST else 3)
    CHUNKS: gl.constexpr = output_affine.shape[0] // 2
    STORED_GATES: gl.constexpr = 0 if len(gating) > 0 else CHUNKS if GATE_LAST else BLOCKS
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    hopper.mbarrier.wait(weights_ready, 0)
    stored = 0
    iteration = 0
    tile = pop(tile_queue, iteration)
    while tile < tiles:
        gates: gl.tuple = ()
        if len(gating) > 0:
            gates = compute_gates(rings[1][GROUP], gating, iteration, eps, mma)
        use = iteration * (BLOCKS + STORED_GATES)

        # Positions in the padding may hold anything. Each row keeps to itself, and the store clips those.
        scaled: gl.tuple = ()
        for block in gl.static_range(BLOCKS):
            scaled = scaled + (take(ring, use + block, mma, True),)
        z: gl.tuple = ()
        for block in gl.static_range(BLOCKS):  # Within the loop above, the scales would crowd the registers.
            z = z + (scaled[block] * across(product_affine, block, mma),)
        z = normalise_chunks(z, eps)
        operands: gl.tuple = ()
        for block in gl.static_range(BLOCKS):
            normed = z[block]
            if not GATE_LAST:
                normed *= across(product_affine, BLOCKS + block, mma)
                normed += across(product_affine, 2 * BLOCKS + block, mma)
                normed *= gate_block(gates, ring, use + BLOCKS, block, mma)
            operands = operands + (as_operand(normed, mma),)

        place = locate(tile, rows, columns)
        line, column = place[0], place[1]
        for chunk in gl.static_range(CHUNKS):
            if ADD:
                residual = load_residual(x + chunk * 64, line, column, sizes, 64 * CHUNKS, mma)
            total = start_product(operands, weights, chunk, gl.zeros([64, 64], gl.float32, mma), False)
            scale = across(output_affine, chunk, mma)
            update = hopper.warpgroup_mma_wait(0, (total,)) * scale
            if GATE_LAST:
                update += across(output_affine, CHUNKS + chunk, mma)
                update *= gate_block(gates, ring, use + BLOCKS, chunk, mma)
            if ADD:
                update += residual.to(gl.float32)
            stored = store_block(y, staging, stored, update, (line, column, chunk * 64), False)
        iteration += 1
        tile = pop(tile_queue, iteration)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit
def load_resident(
    source: hopper.tma.tensor_descriptor,
    ready: gl.shared_memory_descriptor,
    DOWN: gl.constexpr,
    ACROSS: gl.constexpr,
) -> gl.shared_memory_descriptor:
    blocks = gl.allocate_shared_memory(gl.float16, [DOWN * ACROSS, 64, 64], source.layout)
    hopper.mbarrier.expect(ready, DOWN * ACROSS * source.block_type.nbytes)
    for index in range(DOWN * ACROSS):
        tma_load(source, [index // ACROSS * 64, index % ACROSS * 64], ready, blocks.index(index))
    return blocks


@gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles"])
def finish_hopper_kernel(
    product: hopper.tma.tensor_descriptor,
    gate_source: hopper.tma.tensor_descriptor,
    y: hopper.tma.tensor_descriptor,
    weights: hopper.tma.tensor_descriptor,
    gate_weights: hopper.tma.tensor_descriptor,
    x: gl.tensor,
    gate_bias: gl.tensor,
    output_affine: gl.tensor,
    product_affine: gl.tensor,
    mask_scale: gl.tensor,
    next_tile: gl.tensor,
    n: gl.int32,
    rows: gl.int32,
    columns: gl.int32,
    tiles: gl.int32,
    eps: gl.float32,
    CHUNKS: gl.constexpr,
    BLOCKS: gl.constexpr,
    GATE_LAST: gl.constexpr,
    RECOMPUTE_GATE: gl.constexpr,
    ADD: gl.constexpr,
    PLANE_STAGES: gl.constexpr,
    X_STAGES: gl.constexpr,
    STAGING: gl.constexpr,
) -> None:
    GATES: gl.constexpr = CHUNKS if GATE_LAST else BLOCKS
    ready = make_barriers(1, 2 if RECOMPUTE_GATE else 1).index(0)
    resident = load_resident(weights, ready, CHUNKS, BLOCKS)
    gating: gl.tuple = ()
    if RECOMPUTE_GATE:
        gating = (load_resident(gate_weights, ready, GATES, CHUNKS), load_vectors(gate_bias, GATES, 64))
    product_table = load_vectors(product_affine, BLOCKS * (1 if GATE_LAST else 3), 64)
    output_table = load_vectors(output_affine, 2 * CHUNKS, 64)
    plane_rings: gl.tuple = ()
    x_rings: gl.tuple = ()
    tile_queues: gl.tuple = ()
    staging: gl.tuple = ()
    for _ in gl.static_range(2):
        plane_rings = plane_rings + (make_ring(allocate_blocks(product, PLANE_STAGES), 1),)
        if RECOMPUTE_GATE:
            x_rings = x_rings + (make_ring(allocate_blocks(gate_source, X_STAGES), 1),)
        letters = gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        tile_queues = tile_queues + (make_ring(letters, 1),)
        staging = staging + (allocate_blocks(y, STAGING),)
    # So far this one has read only what pack wrote, and project admits no kernel until pack has ended.
    await_last_kernel()
    scale = gl.load(mask_scale)
    for block in gl.static_range(BLOCKS):
        scales = product_table.index(block)
        scales.store(scales.load(gl.BlockedLayout([1], [32], [4], [0])) * scale * scale)

    sizes = (n, rows, columns, tiles)
    rings = (plane_rings, x_rings, tile_queues)
    inputs = (resident, ready, product_table, output_table, gating, x, sizes, eps)
    GATE_BLOCKS: gl.constexpr = CHUNKS if RECOMPUTE_GATE else GATES
    gl.warp_specialize(
        [
            (finish_role, (y, inputs, rings, staging[0], 0, GATE_LAST, ADD)),
            (finish_role, (y, inputs, rings, staging[1], 1, GATE_LAST, ADD)),
            (
                load_role,
                ((product, gate_source), rings, next_tile, sizes, BLOCKS, GATE_BLOCKS, RECOMPUTE_GATE),
            ),
        ],
        [4, 1],
        [232, 40],  # registers; the first role gets the rest
    )
