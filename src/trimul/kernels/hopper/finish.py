"""Pass 3 on Hopper, with the gate before the output projection: a persistent kernel with three roles.

    counter -> load tiles (1 warp) -> [tile queue] <--full, empty--> both other roles
    product, then any stored gate --> [plane ring] <--full, empty--> finish -> [staging] -> y
    or x, to compute the gate ----------> [x ring] <--full, empty--> (1 or 2 warpgroups)
    weights -> load (1 warp) ------> [weight ring] <--full, empty-->

The gate is either GATE_FROM_X, or was stored by the projection.
"""

from typing import NamedTuple

from trimul.kernels.common import (
    CEILING,
    INPUT_BETA,
    INPUT_GAMMA,
    OUTPUT_SCALE,
    PRODUCT_BETA,
    PRODUCT_GAMMA,
    PRODUCT_SCALE,
    RowStats,
    apply_norm,
    row_stats,
)
from trimul.kernels.hopper.arithmetic import WeightBlocks, fast_sigmoid, multiply
from trimul.kernels.hopper.gluon import TMA, Smem, gl, gluon, hopper, sync_warps
from trimul.kernels.hopper.memory import (
    Ring,
    StagedOutput,
    Tiling,
    allocate_blocks,
    allocate_messages,
    end_prologue,
    locate_tile,
    make_ring,
    request_table,
    store_block,
)
from trimul.kernels.hopper.tiles import (
    Scheduler,
    Source,
    as_operand,
    channel_row,
    consume_block,
    draw_tile,
    find_pivot,
    pop_tile,
    produce_blocks,
    push_tile,
)


class GateFirstRings(NamedTuple):
    queue: Ring
    planes: Ring
    x: Ring
    weights: Ring


class GateFirstTables(NamedTuple):
    """In shared memory, as [rows * blocks, 64]."""

    input_affine: Smem  # or () if the gate is stored
    product_affine: Smem
    output_affine: Smem


class CentredTile(NamedTuple):
    blocks: gl.tuple  # each [positions, 64], less the pivot
    stats: RowStats


@gluon.jit
def load_tiles_role(
    product: Source,
    gate_source: Source,
    next_tile: gl.tensor,
    scheduler: Scheduler,
    C_BLOCKS: gl.constexpr,
    H_BLOCKS: gl.constexpr,
    GATE_FROM_X: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = product.descriptor.block_type.shape[2]
    iteration = 0
    index = 0  # in the plane ring
    tile = gl.program_id(0)
    while tile < scheduler.tiling.tiles:
        push_tile(scheduler, iteration, tile, WIDTH)
        place = locate_tile(tile, scheduler.tiling, WIDTH)
        if GATE_FROM_X:
            produce_blocks(gate_source, iteration * C_BLOCKS, (place.line, place.column, 0), 2, C_BLOCKS)
        index = produce_blocks(product, index, (place.plane_row, 0, place.plane_offset), 1, H_BLOCKS)
        if not GATE_FROM_X:
            index = produce_blocks(gate_source, index, (place.plane_row, 0, place.plane_offset), 1, H_BLOCKS)
        iteration += 1
        tile = draw_tile(next_tile)
    push_tile(scheduler, iteration, tile, 64)  # This tells the others to stop.


@gluon.jit
def load_finish_weights_role(
    gate_weights: Source,  # or () if the gate is stored
    output_weights: Source,
    queue: Ring,
    C_BLOCKS: gl.constexpr,
    H_BLOCKS: gl.constexpr,
    GATE_FROM_X: gl.constexpr,
    RESIDENT: gl.constexpr,
) -> None:
    """Resident weights are loaded once, and others for each tile."""
    iteration = 0
    index = 0
    while pop_tile(queue, iteration).line >= 0:
        if iteration == 0 or not RESIDENT:
            if GATE_FROM_X:
                for h_block in range(H_BLOCKS):
                    index = produce_blocks(gate_weights, index, (h_block * 64, 0), 1, C_BLOCKS)
            for c_block in range(C_BLOCKS):
                index = produce_blocks(output_weights, index, (c_block * 64, 0), 1, H_BLOCKS)
        iteration += 1


@gluon.constexpr_function
def stages_to_release(block: int, blocks: int, stages: int) -> int:
    """One release for the whole tile takes fewer barriers. It needs a ring that holds the whole tile."""
    if stages < blocks:
        return 1
    return blocks if block == blocks - 1 else 0


@gluon.jit
def centre(blocks: gl.tuple, eps: gl.tensor) -> CentredTile:
    pivot = find_pivot(blocks[0])
    centred = [values - pivot for values in blocks]
    return CentredTile(centred, row_stats(centred, eps, 64 * len(blocks)))


@gluon.jit
def read_x(ring: Ring, index: gl.tensor, C_BLOCKS: gl.constexpr) -> gl.tuple:
    blocks: gl.tuple = ()
    for block in gl.static_range(C_BLOCKS):
        values = consume_block(
            ring, index + block, False, stages_to_release(block, C_BLOCKS, ring.stages.shape[0])
        )
        blocks = blocks + (values,)
    return blocks


@gluon.jit
def read_product(
    ring: Ring, index: gl.tensor, affine: Smem, scale: gl.tensor, H_BLOCKS: gl.constexpr
) -> gl.tuple:
    """In its true scale. `scale` is the square of the mask's."""
    blocks: gl.tuple = ()
    for block in gl.static_range(H_BLOCKS):
        values = consume_block(
            ring, index + block, True, stages_to_release(block, H_BLOCKS, ring.stages.shape[0])
        )
        blocks = blocks + (values * (channel_row(affine, PRODUCT_SCALE * H_BLOCKS + block) * scale),)
    return blocks


@gluon.jit
def normalise_centred(
    tile: CentredTile, affine: Smem, BLOCK: gl.constexpr, GAMMA: gl.constexpr, BETA: gl.constexpr
) -> gl.tensor:
    gamma = channel_row(affine, GAMMA * len(tile.blocks) + BLOCK)
    beta = channel_row(affine, BETA * len(tile.blocks) + BLOCK)
    return apply_norm(tile.blocks[BLOCK], tile.stats, gamma, beta)


@gluon.jit
def gate_first_role(
    out: StagedOutput,
    rings: GateFirstRings,
    tables: GateFirstTables,
    eps: gl.tensor,
    C_BLOCKS: gl.constexpr,
    H_BLOCKS: gl.constexpr,
    GATE_FROM_X: gl.constexpr,
    RESIDENT: gl.constexpr,
) -> None:
    PLANE_BLOCKS: gl.constexpr = H_BLOCKS if GATE_FROM_X else 2 * H_BLOCKS  # of each tile
    hopper.async_copy.wait_group(0)
    sync_warps()  # Each thread copied a part of the tables.
    stored = 0
    iteration = 0
    index = 0  # in the weight ring
    tile = pop_tile(rings.queue, 0)
    while tile.line >= 0:
        arriving = iteration == 0
        x: gl.tuple = ()
        if GATE_FROM_X:
            x_tile = centre(read_x(rings.x, iteration * C_BLOCKS, C_BLOCKS), eps)
            for block in gl.static_range(C_BLOCKS):
                normed = normalise_centred(x_tile, tables.input_affine, block, INPUT_GAMMA, INPUT_BETA)
                x = x + (as_operand(normed.to(gl.float16)),)

        # Positions in the padding may hold anything. Each row keeps to itself, and the store clips those.
        first = iteration * PLANE_BLOCKS
        scale = tile.mask_scale * tile.mask_scale
        product = centre(read_product(rings.planes, first, tables.product_affine, scale, H_BLOCKS), eps)
        z: gl.tuple = ()
        for block in gl.static_range(H_BLOCKS):
            if GATE_FROM_X:
                logit = multiply(x, WeightBlocks(rings.weights, index, arriving), RESIDENT)
                gate = fast_sigmoid(logit, CEILING)
                index += C_BLOCKS
            else:
                gate = consume_block(rings.planes, (2 * iteration + 1) * H_BLOCKS + block, True)
            normed = normalise_centred(product, tables.product_affine, block, PRODUCT_GAMMA, PRODUCT_BETA)
            z = z + (as_operand((normed * gate).to(gl.float16)),)

        for c_block in range(C_BLOCKS):
            update = multiply(z, WeightBlocks(rings.weights, index + c_block * H_BLOCKS, arriving), RESIDENT)
            update *= channel_row(tables.output_affine, OUTPUT_SCALE * C_BLOCKS + c_block)
            stored = store_block(out, stored, update, (tile.line, tile.column, c_block * 64), TRANSPOSE=False)
        iteration += 1
        index = 0 if RESIDENT else index + C_BLOCKS * H_BLOCKS
        tile = pop_tile(rings.queue, iteration)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "row_step"])
def finish_hopper_kernel(
    product: TMA,
    gate_source: TMA,  # x if there are X_STAGES, and otherwise the stored gate
    gate_weights: TMA,
    weights: TMA,
    y: TMA,
    # Tables
    input_affine: gl.tensor,
    product_affine: gl.tensor,
    output_affine: gl.tensor,
    mask_scale: gl.tensor,
    next_tile: gl.tensor,
    # Tiling
    n: gl.int32,
    rows: gl.int32,
    columns: gl.int32,
    tiles: gl.int32,
    row_step: gl.int32,
    # The layer, in blocks of 64 channels
    eps: gl.float32,
    C_BLOCKS: gl.constexpr,  # of x
    H_BLOCKS: gl.constexpr,  # of the product
    # GateFirstFinish
    X_STAGES: gl.constexpr,
    WEIGHT_STAGES: gl.constexpr,
    STAGING: gl.constexpr,
) -> None:
    GATE_FROM_X: gl.constexpr = X_STAGES > 0
    RESIDENT: gl.constexpr = (2 if GATE_FROM_X else 1) * C_BLOCKS * H_BLOCKS <= WEIGHT_STAGES
    queue = make_ring(allocate_messages(2), CONSUMERS=2)
    weight_ring = make_ring(allocate_blocks(weights, WEIGHT_STAGES), CONSUMERS=1)  # [64, 64]
    plane_ring = make_ring(allocate_blocks(product, 2), CONSUMERS=1)  # [64 channels, positions]
    gate_ring = make_ring(allocate_blocks(gate_source, X_STAGES), CONSUMERS=1) if GATE_FROM_X else plane_ring
    end_prologue()

    tables = GateFirstTables(
        input_affine=request_table(input_affine, (INPUT_BETA + 1) * C_BLOCKS, 64) if GATE_FROM_X else (),
        product_affine=request_table(product_affine, (PRODUCT_BETA + 1) * H_BLOCKS, 64),
        output_affine=request_table(output_affine, (OUTPUT_SCALE + 1) * C_BLOCKS, 64),
    )
    out = StagedOutput(y, allocate_blocks(y, STAGING))
    rings = GateFirstRings(queue=queue, planes=plane_ring, x=gate_ring, weights=weight_ring)
    scheduler = Scheduler(queue, Tiling(n, rows, columns, tiles, row_step), mask_scale)
    products = Source(product, plane_ring)
    gates = Source(gate_source, gate_ring)
    for_gate = Source(gate_weights, weight_ring) if GATE_FROM_X else ()
    for_output = Source(weights, weight_ring)
    gl.warp_specialize(
        [
            (gate_first_role, (out, rings, tables, eps, C_BLOCKS, H_BLOCKS, GATE_FROM_X, RESIDENT)),
            (load_tiles_role, (products, gates, next_tile, scheduler, C_BLOCKS, H_BLOCKS, GATE_FROM_X)),
            (
                load_finish_weights_role,
                (for_gate, for_output, queue, C_BLOCKS, H_BLOCKS, GATE_FROM_X, RESIDENT),
            ),
        ],
        worker_num_warps=[1, 1],
        worker_num_regs=[24, 24],
    )
