"""Pass 3 on Hopper: a persistent kernel whose warps have three roles.

    counter -> load tiles (1 warp) -> [tile queue] <--ready, empty--> both other roles
    product, then any stored gate --> [plane ring] <--ready, empty--> finish -> [staging] -> y
    x, for gate and residual -----------> [x ring] <--ready, empty--> (1 or 2 warpgroups)
    weights -> load (1 warp) ------> [weight ring] <--ready, empty-->

Tiles are runs of 64 positions for each warpgroup, and are drawn from a counter, so that the whole GPU moves
through memory in order. The warpgroups are one role, since a second copy of its code would not fit the cache.
"""

from typing import NamedTuple

from trimul.kernels.common import CEILING
from trimul.kernels.hopper.arithmetic import (
    add_moments,
    fast_sigmoid,
    finish_moments,
    halves,
    mma_layout,
    multiply,
    normalise_chunk,
    widen,
)
from trimul.kernels.hopper.gluon import gl, gluon, hopper, sync_warps
from trimul.kernels.hopper.memory import (
    allocate_blocks,
    allocate_numbers,
    await_stage,
    begin,
    fill,
    locate_tile,
    make_ring,
    read_number,
    release,
    request_vectors,
    signal,
    store_block,
    write_number,
)


class FinishShape(NamedTuple):
    """All that is compiled in. Counts are of blocks, which are 64 wide."""

    chunks: int  # across x
    blocks: int  # across the product
    gate_last: bool
    biased: bool
    add: bool
    cycling: bool  # The weights do not all fit their ring.
    plane_stages: int
    x_stages: int  # none if the gate is stored
    staging: int
    weight_stages: int
    parked: int


@gluon.constexpr_function
def as_constants(shape: FinishShape) -> FinishShape:
    return FinishShape(*map(gl.constexpr, shape))


@gluon.constexpr_function
def count_reads(blocks: int, stages: int, planes: bool) -> int:
    """Between its moments and its norm, a tile stays in registers (0) or its ring (1), or comes again (2)."""
    return 0 if blocks <= (4 if planes else 2) else 1 if blocks <= stages else 2


@gluon.jit
def push(queue: gl.tuple, iteration: gl.tensor, tile: gl.tensor) -> None:
    stage, ready = await_stage(queue, iteration, False)
    write_number(stage, tile)
    signal(ready)


@gluon.jit
def pop(queue: gl.tuple, iteration: gl.tensor) -> gl.tensor:
    stage, empty = await_stage(queue, iteration, True)
    tile = read_number(stage)
    signal(empty)
    return tile


@gluon.jit
def feed(
    source: gl.tuple,
    use: gl.tensor,
    corner: gl.tuple,
    AXIS: gl.constexpr,
    COUNT: gl.constexpr,
    TIMES: gl.constexpr = 1,
) -> gl.tensor:
    """Load COUNT blocks along an axis, so many TIMES."""
    array, ring = source
    for block in range(TIMES * COUNT):
        fill(ring, use + block, array, corner[:AXIS] + (block % COUNT * 64,) + corner[AXIS:])
    return use + TIMES * COUNT


@gluon.jit
def load_tiles_role(
    sources: gl.tuple, queue: gl.tuple, next_tile: gl.tensor, sizes: gl.tuple, S: gl.constexpr
) -> None:
    product, gate_source = sources
    # x stays in its ring to be added, if it fits. Otherwise it comes again, from L2.
    X_TIMES: gl.constexpr = (
        1 + count_reads(S.chunks, S.x_stages, False) // 2 + (S.add and S.x_stages < S.chunks)
    )
    iteration, plane_use, x_use, tile = 0, 0, 0, gl.program_id(0)
    while tile < sizes[3]:
        push(queue, iteration, tile)
        line, column, row, offset = locate_tile(tile, sizes, product[0].block_type.shape[2])
        if S.x_stages and not S.gate_last:
            x_use = feed(gate_source, x_use, (line, column), 2, S.chunks, X_TIMES)
        plane_use = feed(
            product,
            plane_use,
            (row, offset),
            1,
            S.blocks,
            1 + count_reads(S.blocks, S.plane_stages, True) // 2,
        )
        if S.gate_last:
            x_use = feed(gate_source, x_use, (line, column), 2, S.chunks, X_TIMES)
        elif not S.x_stages:
            plane_use = feed(gate_source, plane_use, (row, offset), 1, S.blocks)
        iteration, tile = iteration + 1, gl.num_programs(0) + gl.atomic_add(next_tile, 1, sem="relaxed")
    push(queue, iteration, tile)  # This tells the others to stop.


@gluon.jit
def cycle_weights_role(sources: gl.tuple, queue: gl.tuple, tiles: gl.tensor, S: gl.constexpr) -> None:
    """In the order of their use: once if they fit, and otherwise for each tile."""
    gate, output = sources
    iteration, use = 0, 0
    while pop(queue, iteration) < tiles:
        if S.cycling or iteration == 0:
            for block in range(S.blocks if S.x_stages and not S.gate_last else 0):
                use = feed(gate, use, (block * 64,), 1, S.chunks)
            for chunk in range(S.chunks):
                if S.gate_last:
                    use = feed(gate, use, (chunk * 64,), 1, S.chunks)
                use = feed(output, use, (chunk * 64,), 1, S.blocks)
        iteration += 1


@gluon.jit
def take(ring: gl.tuple, use: gl.tensor, PLANES: gl.constexpr, RELEASE: gl.constexpr = 1) -> gl.tensor:
    """A ring's `use`-th block, as float32 [positions, 64 channels]. Then it frees the last RELEASE blocks."""
    stage = await_stage(ring, use, True)[0]
    block = stage.reshape([stage.shape[1], stage.shape[2]])
    values = (block.permute((1, 0)) if PLANES else block).load(mma_layout(64, gl.num_warps()))
    if RELEASE:
        hopper.fence_async_shared()  # Otherwise the copy engine can refill a stage before a slow read of it.
        release(ring, use + 1 - RELEASE, RELEASE)
    return widen(values)


@gluon.jit
def across(table: gl.shared_memory_descriptor, row: gl.tensor) -> gl.tensor:
    return table.index(row).load(gl.SliceLayout(0, mma_layout(64, gl.num_warps())))[None, :]


@gluon.jit
def pinned(values: gl.tensor) -> gl.tensor:
    """Both compilers would put off computing these until their use: an impure move and a branch stop them."""
    PACK: gl.constexpr = 32 // values.dtype.primitive_bitwidth
    values = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, PACK)
    never: gl.constexpr = "{ .reg .pred p; L: mov.u32 $0, %clock_hi; setp.eq.u32 p, $0, -1; @p bra.uni L; }"
    gl.inline_asm_elementwise(never, "=r", [], gl.int32, False, 1)
    return values


@gluon.jit
def as_operand(chunk: gl.tensor) -> gl.tensor:
    return gl.convert_layout(pinned(chunk.to(gl.float16)), gl.DotOperandLayout(0, chunk.type.layout, 2), True)


@gluon.jit
def read(source: gl.tuple, use: gl.tensor, BLOCK: gl.constexpr, KEEP: gl.constexpr) -> gl.tensor:
    """A block of x, from (ring, table); or of the product, from (ring, table, the mask's scale squared)."""
    COUNT: gl.constexpr = source[1].shape[0] // len(source)
    FREED: gl.constexpr = 1 if source[0][0].shape[0] < COUNT else COUNT * (BLOCK == COUNT - 1)
    values = take(source[0], use + BLOCK, len(source) > 2, 0 if KEEP else FREED)
    return values * (across(source[1], BLOCK) * source[2]) if len(source) > 2 else values


@gluon.jit
def survey(source: gl.tuple, use: gl.tensor, eps: gl.tensor, HOLD: gl.constexpr) -> gl.tuple:
    """A tile's origin and moments; its blocks, if they stay in registers; and the use at which it is last."""
    COUNT: gl.constexpr = source[1].shape[0] // len(source)
    READS: gl.constexpr = count_reads(COUNT, source[0][0].shape[0], len(source) > 2)
    blocks: gl.tuple = ()
    sums: gl.tuple = ()
    for block in gl.static_range(COUNT):
        values = read(source, use, block, READS == 1 or HOLD)
        if block == 0:
            origin = values
            for _ in gl.static_range(3):  # Summed in pairs, equal values have an exact mean.
                first, second = halves(origin)
                origin = first + second
            origin = gl.sum(origin, 1)[:, None] * (1.0 / 64)
            origin = gl.convert_layout(origin, values.type.layout, True)
        blocks, sums = blocks + (values - origin,), add_moments(sums, values - origin)
    return origin, finish_moments(sums, eps, 64 * COUNT), () if READS else blocks, use + READS // 2 * COUNT


@gluon.jit
def normalise_block(source: gl.tuple, tile: gl.tuple, BLOCK: gl.constexpr, HOLD: gl.constexpr) -> gl.tensor:
    origin, moments, blocks, use = tile
    COUNT: gl.constexpr = source[1].shape[0] // len(source)  # The norm's weight and bias end the table.
    centred = blocks[BLOCK] if len(blocks) > 0 else read(source, use, BLOCK, HOLD) - origin
    row: gl.constexpr = (len(source) - 2) * COUNT + BLOCK
    return normalise_chunk(centred, moments, across(source[1], row), across(source[1], row + COUNT))


@gluon.jit
def normalise_x(source: gl.tuple, use: gl.tensor, eps: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Its operands, and the use at which to find x to add it."""
    HOLD: gl.constexpr = S.add and S.x_stages >= S.chunks
    tile = survey(source, use, eps, HOLD)
    operands: gl.tuple = ()
    for chunk in gl.static_range(S.chunks):
        operands = operands + (as_operand(normalise_block(source, tile, chunk, HOLD)),)
    return operands, tile[3] + (S.add and not HOLD) * S.chunks


@gluon.jit
def open_gate(quarters: gl.tuple, STEP: gl.constexpr, STEPS: gl.constexpr) -> gl.tuple:
    """Turn a step's share of the logits into gates."""
    done: gl.tuple = ()
    for index in gl.static_range(4):
        part = quarters[index]
        done = done + (pinned(fast_sigmoid(part, CEILING)) if index * STEPS // 4 == STEP else part,)
    return done


@gluon.jit
def store_last(state: gl.tuple, STEP: gl.constexpr, STEPS: gl.constexpr) -> gl.tensor:
    out, stored, update, corner = state
    if STEP == STEPS // 4 and corner[2] >= 0:
        store_block(out, stored - 1, update, corner, False)
    return state


@gluon.jit
def joined(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    both = gl.join(first, second).permute((0, 2, 1)).reshape([first.shape[0], 2 * first.shape[1]])
    return gl.convert_layout(both, mma_layout(both.shape[1], gl.num_warps()), True)


@gluon.jit
def finish_role(out: gl.tuple, rings: gl.tuple, inputs: gl.tuple, S: gl.constexpr) -> None:
    queue, plane_ring, x_ring, weight_ring, parking = rings
    input_affine, gate_bias, product_affine, output_affine, mask_scale, sizes, eps = inputs
    _, rows, _, tiles, _ = sizes
    hopper.async_copy.wait_group(0)
    sync_warps()  # Each thread copied a part of the tables.
    stored, iteration, plane_use, x_use, use, tile = 0, 0, 0, 0, 0, pop(queue, 0)
    while tile < tiles:
        line, column, _, _ = locate_tile(tile, sizes, out[1].shape[2])
        scale, weights = gl.load(mask_scale + line // rows), (weight_ring, iteration == 0)
        if S.x_stages and not S.gate_last:
            x, x_use = normalise_x((x_ring, input_affine), x_use, eps, S)

        # Positions in the padding may hold anything. Each row keeps to itself, and the store clips those.
        product = (plane_ring, product_affine, scale * scale)
        surveyed = survey(product, plane_use, eps, False)
        plane_use = surveyed[3] + S.blocks
        z: gl.tuple = ()
        for block in gl.static_range(S.blocks):
            values = normalise_block(product, surveyed, block, False)
            if not S.x_stages:
                values, plane_use = values * take(plane_ring, plane_use, True), plane_use + 1
            elif not S.gate_last:
                values *= fast_sigmoid(multiply(x, weights, use, S.cycling)[0], CEILING)
                use += S.chunks
            if block < S.parked:
                parking.index(block).store(values.to(gl.float16))
                hopper.fence_async_shared()  # The tensor cores must see it. Each warp reads its own rows.
            z = z + (parking.index(block) if block < S.parked else as_operand(values),)
        if S.gate_last:
            x, x_use = normalise_x((x_ring, input_affine), x_use, eps, S)

        # While the tensor cores work on a gate, the last block is stored; while on an update, its gate opens.
        last = gl.zeros([16 * gl.num_warps(), 64], out[1].dtype, mma_layout(64, gl.num_warps()))
        for chunk in range(S.chunks):
            if S.gate_last:
                logit = multiply(
                    x,
                    weights,
                    use,
                    S.cycling,
                    store_last,
                    (out, stored, last, (line, column, chunk * 64 - 64)),
                )[0]
                first, second = halves(logit + across(gate_bias, chunk) if S.biased else logit)
                use += S.chunks
                update, gate = multiply(z, weights, use, S.cycling, open_gate, halves(first) + halves(second))
                update *= across(output_affine, chunk)
                if S.biased:
                    update += across(output_affine, S.chunks + chunk)
                update *= joined(joined(gate[0], gate[1]), joined(gate[2], gate[3]))
                last = (update + take(x_ring, x_use + chunk, False) if S.add else update).to(last.dtype)
            else:
                update = multiply(z, weights, use, S.cycling)[0] * across(output_affine, chunk)
                store_block(out, stored, update, (line, column, chunk * 64), False)
            stored, use = stored + 1, use + S.blocks
        if S.gate_last:
            store_block(out, stored - 1, last, (line, column, S.chunks * 64 - 64), False)
        iteration, x_use, use = iteration + 1, x_use + S.chunks, use * S.cycling
        tile = pop(queue, iteration)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "row_step"])
def finish_hopper_kernel(
    product: hopper.tma.tensor_descriptor,
    gate_source: hopper.tma.tensor_descriptor,
    y: hopper.tma.tensor_descriptor,
    weights: hopper.tma.tensor_descriptor,
    gate_weights: hopper.tma.tensor_descriptor,
    input_affine: gl.tensor,
    gate_bias: gl.tensor,
    output_affine: gl.tensor,
    product_affine: gl.tensor,
    mask_scale: gl.tensor,
    next_tile: gl.tensor,
    n: gl.int32,
    rows: gl.int32,
    columns: gl.int32,
    tiles: gl.int32,
    row_step: gl.int32,
    eps: gl.float32,
    SHAPE: gl.constexpr,
) -> None:
    """The gate's source is x if there are `x_stages`, and otherwise its planes."""
    S: gl.constexpr = as_constants(SHAPE)
    queue = make_ring(allocate_numbers(2), 2)
    weight_ring = make_ring(allocate_blocks(weights, S.weight_stages), 1)  # [64, 64]
    plane_ring = make_ring(allocate_blocks(product, S.plane_stages), 1)  # [64 channels, positions]
    x_ring = make_ring(allocate_blocks(gate_source, S.x_stages), 1) if S.x_stages else plane_ring
    parking = (
        gl.allocate_shared_memory(gl.float16, [S.parked, 16 * gl.num_warps(), 64], weights.layout)
        if S.parked
        else ()
    )
    begin()
    sizes = (n, rows, columns, tiles, row_step)
    tables = (
        request_vectors(input_affine, 2 * S.chunks, 64) if S.x_stages else (),
        request_vectors(gate_bias, S.chunks, 64) if S.biased else (),
        request_vectors(product_affine, 3 * S.blocks, 64),
        request_vectors(output_affine, (1 + S.biased) * S.chunks, 64),
    )
    out, rings = (y, allocate_blocks(y, S.staging)), (queue, plane_ring, x_ring, weight_ring, parking)
    gl.warp_specialize(
        [
            (finish_role, (out, rings, tables + (mask_scale, sizes, eps), S)),
            (load_tiles_role, (((product, plane_ring), (gate_source, x_ring)), queue, next_tile, sizes, S)),
            (cycle_weights_role, (((gate_weights, weight_ring), (weights, weight_ring)), queue, tiles, S)),
        ],
        [1, 1],
        [24, 24],  # registers; the first role gets the rest
    )
