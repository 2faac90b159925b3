"""Pass 3 on Hopper, gate first: a persistent kernel with three roles.

counter -> load tiles (1 warp) -> [tile queue] <--ready, empty--> both other roles
product, then any stored gate --> [plane ring] <--ready, empty--> finish -> [staging] -> y
or x, to compute the gate ----------> [x ring] <--ready, empty--> (1 or 2 warpgroups)
weights -> load (1 warp) ------> [weight ring] <--ready, empty-->
"""

from trimul.kernels.common import CEILING, find_moments, normalise_chunk
from trimul.kernels.hopper.arithmetic import fast_sigmoid, multiply
from trimul.kernels.hopper.gluon import TMA, gl, gluon, hopper, sync_warps
from trimul.kernels.hopper.memory import (
    allocate_blocks,
    allocate_numbers,
    begin,
    locate_tile,
    make_ring,
    request_vectors,
    store_block,
)
from trimul.kernels.hopper.tiles import across, as_operand, feed, find_origin, pop, push, take


@gluon.jit
def load_tiles_role(sources: gl.tuple, work: gl.tuple, CHUNKS: gl.constexpr, BLOCKS: gl.constexpr) -> None:
    """CHUNKS is 0 if the gate is stored."""
    product, gate_source, next_tile = sources
    iteration, plane_use, tile = 0, 0, gl.program_id(0)
    while tile < work[1][3]:
        push(work, iteration, tile, product[0].block_type.shape[2])
        line, column, row, offset = locate_tile(tile, work[1], product[0].block_type.shape[2])
        if CHUNKS:
            feed(gate_source, iteration * CHUNKS, (line, column, 0), 2, CHUNKS)
        plane_use = feed(product, plane_use, (row, 0, offset), 1, BLOCKS)
        plane_use = plane_use if CHUNKS else feed(gate_source, plane_use, (row, 0, offset), 1, BLOCKS)
        iteration, tile = iteration + 1, gl.num_programs(0) + gl.atomic_add(next_tile, 1, sem="relaxed")
    push(work, iteration, tile, 64)  # This tells the others to stop.


@gluon.jit
def cycle_weights_role(
    sources: gl.tuple, queue: gl.tuple, CHUNKS: gl.constexpr, BLOCKS: gl.constexpr
) -> None:
    """Any gate's, and then the output projection's: once if they fit, and otherwise for each tile."""
    iteration, use = 0, 0
    while pop(queue, iteration)[0] >= 0:
        if iteration == 0 or sources[0][1][0].shape[0] < len(sources) * CHUNKS * BLOCKS:
            for block in range(BLOCKS if len(sources) > 1 else 0):
                use = feed(sources[0], use, (block * 64, 0), 1, CHUNKS)
            for chunk in range(CHUNKS):
                use = feed(sources[len(sources) - 1], use, (chunk * 64, 0), 1, BLOCKS)
        iteration += 1


@gluon.jit
def read_tile(source: gl.tuple, use: gl.tensor, eps: gl.tensor, scale: gl.tensor = None) -> gl.tuple:
    """Blocks of x, or with the mask's scale squared, of the product, less an origin; and their moments."""
    ring, table = source
    PLANES: gl.constexpr = scale is not None
    COUNT: gl.constexpr = table.shape[0] // (2 + PLANES)
    SHORT: gl.constexpr = ring[0].shape[0] < COUNT
    blocks: gl.tuple = ()
    for block in gl.static_range(COUNT):
        values = take(ring, use + block, PLANES, 1 if SHORT else COUNT * (block == COUNT - 1))
        blocks = blocks + (values * (across(table, block) * scale) if PLANES else values,)
    origin = find_origin(blocks[0])
    blocks = [values - origin for values in blocks]  # each [positions, 64]
    return blocks, find_moments(blocks, eps, 64 * COUNT)


@gluon.jit
def normalise_at(tile: gl.tuple, table: gl.shared_memory_descriptor, BLOCK: gl.constexpr) -> gl.tensor:
    """The norm's weight and bias end the table."""
    row: gl.constexpr = table.shape[0] - len(tile[0]) + BLOCK
    return normalise_chunk(tile[0][BLOCK], tile[1], across(table, row - len(tile[0])), across(table, row))


@gluon.jit
def finish_role(out: gl.tuple, sources: gl.tuple, queue: gl.tuple, inputs: gl.tuple) -> None:
    x_source, product, weight_ring = sources
    output_affine, eps = inputs
    CHUNKS: gl.constexpr = output_affine.shape[0]
    BLOCKS: gl.constexpr = product[1].shape[0] // 3
    STORED: gl.constexpr = len(x_source) == 0
    CYCLING: gl.constexpr = weight_ring[0].shape[0] < (2 - STORED) * CHUNKS * BLOCKS
    hopper.async_copy.wait_group(0)
    sync_warps()  # Each thread copied a part of the tables.
    stored, iteration, use, tile = 0, 0, 0, pop(queue, 0)
    while tile[0] >= 0:
        line, column, scale = tile
        weights = (weight_ring, iteration == 0)
        x: gl.tuple = ()
        if not STORED:
            x_tile = read_tile(x_source, iteration * CHUNKS, eps)
            for chunk in gl.static_range(CHUNKS):
                x = x + (as_operand(normalise_at(x_tile, x_source[1], chunk)),)
        # Positions in the padding may hold anything. Each row keeps to itself, and the store clips those.
        product_tile = read_tile(product, iteration * (1 + STORED) * BLOCKS, eps, scale * scale)
        z: gl.tuple = ()
        for block in gl.static_range(BLOCKS):
            if STORED:
                gate = take(product[0], (2 * iteration + 1) * BLOCKS + block, True)
            else:
                gate, use = fast_sigmoid(multiply(x, weights, use, CYCLING)[0], CEILING), use + CHUNKS
            z = z + (as_operand(normalise_at(product_tile, product[1], block) * gate),)
        for chunk in range(CHUNKS):
            update = multiply(z, weights, use + chunk * BLOCKS, CYCLING)[0] * across(output_affine, chunk)
            stored = store_block(out, stored, update, (line, column, chunk * 64), False)
        iteration, use, tile = iteration + 1, (use + CHUNKS * BLOCKS) * CYCLING, pop(queue, iteration + 1)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "row_step"])
def finish_hopper_kernel(
    product: TMA, gate_source: TMA, gate_weights: TMA, weights: TMA, y: TMA, input_affine: gl.tensor,
    product_affine: gl.tensor, output_affine: gl.tensor, mask_scale: gl.tensor, next_tile: gl.tensor,
    n: gl.int32, rows: gl.int32, columns: gl.int32, tiles: gl.int32, row_step: gl.int32, eps: gl.float32,
    CHUNKS: gl.constexpr, BLOCKS: gl.constexpr, X_STAGES: gl.constexpr, WEIGHT_STAGES: gl.constexpr,
    STAGING: gl.constexpr,
) -> None:  # fmt: skip
    """CHUNKS and BLOCKS count 64s across x and the product. The gate's source is x if there are X_STAGES."""
    work = (make_ring(allocate_numbers(2), 2), (n, rows, columns, tiles, row_step), mask_scale)
    weight_ring = make_ring(allocate_blocks(weights, WEIGHT_STAGES), 1)  # [64, 64]
    plane_ring = make_ring(allocate_blocks(product, 2), 1)  # [64 channels, positions]
    x_ring = make_ring(allocate_blocks(gate_source, X_STAGES), 1) if X_STAGES else plane_ring
    begin()
    x_source = (x_ring, request_vectors(input_affine, 2 * CHUNKS, 64)) if X_STAGES else ()
    sources = (x_source, (plane_ring, request_vectors(product_affine, 3 * BLOCKS, 64)), weight_ring)
    inputs = (request_vectors(output_affine, CHUNKS, 64), eps)
    arrays = ((product, plane_ring), (gate_source, x_ring), next_tile)
    matrices = ((gate_weights, weight_ring), (weights, weight_ring))[0 if X_STAGES else 1 :]
    gl.warp_specialize([
        (finish_role, ((y, allocate_blocks(y, STAGING)), sources, work[0], inputs)),
        (load_tiles_role, (arrays, work, CHUNKS if X_STAGES else 0, BLOCKS)),
        (cycle_weights_role, (matrices, work[0], CHUNKS, BLOCKS)),
    ], [1, 1], [24, 24])  # fmt: skip
