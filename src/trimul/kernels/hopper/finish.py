"""Pass 3 on Hopper: a persistent kernel whose warps have three roles. Every block is 64 by 64.

    counter -> load tiles (1 warp) ------> [tile queue] ------------------> every other role
    product, any stored gate --TMA--> [a plane ring for each] --ready/empty--> finish -> [staging] --TMA--> y
    x, for gate and residual --TMA--> [an x ring for each] ----ready/empty--> (2 warpgroups)
    weights -> load (1 warp) --TMA--> [weight ring] -----------ready/empty--> both warpgroups

The loader draws pairs of neighbouring tiles from a counter, so that the whole GPU moves through memory in
order. A tile past the end reads zeros or padding, and its stores are clipped.
"""

from typing import NamedTuple

from trimul.kernels.common import CEILING, follow_last_kernel, standardise
from trimul.kernels.hopper.arithmetic import fast_sigmoid, find_moments, mma_layout, multiply, normalise_chunk
from trimul.kernels.hopper.gluon import gl, gluon, hopper
from trimul.kernels.hopper.memory import (
    allocate_blocks,
    allocate_numbers,
    await_stage,
    fill,
    load_vectors,
    locate_tile,
    make_ring,
    read_number,
    signal,
    store_block,
    write_number,
)


class FinishShape(NamedTuple):
    """All that is compiled in. Counts are of blocks."""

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
def count_reads(blocks: int, stages: int) -> int:
    """A wide tile is read twice, for its moments and to normalise it. Unless it fits its ring, it comes twice."""
    return 2 if blocks > max(2, stages) else 1


@gluon.constexpr_function
def as_constants(shape: FinishShape) -> FinishShape:
    return FinishShape(*map(gl.constexpr, shape))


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
    source: gl.tuple, places: gl.tuple, use: gl.tensor, COUNT: gl.constexpr, PLANES: gl.constexpr
) -> gl.tensor:
    """Load COUNT blocks of planes or x for each warpgroup, neighbours together: they share pages."""
    array, rings = source
    for block in range(COUNT):
        for group in gl.static_range(2):
            line, column, row, offset = places[group]
            fill(
                rings[group],
                use + block,
                array,
                (row, block * 64, offset) if PLANES else (line, column, block * 64),
            )
    return use + COUNT


@gluon.jit
def load_tiles_role(
    sources: gl.tuple, queue: gl.tuple, next_pair: gl.tensor, sizes: gl.tuple, S: gl.constexpr
) -> None:
    product, gate_source = sources
    iteration, plane_use, x_use, first = 0, 0, 0, 2 * gl.program_id(0)
    while first < sizes[3]:
        push(queue, iteration, first)
        places = (locate_tile(first, sizes), locate_tile(first + 1, sizes))
        if S.x_stages and not S.gate_last:
            x_use = feed(gate_source, places, x_use, S.chunks, False)
        for _ in range(count_reads(S.blocks, S.plane_stages)):
            plane_use = feed(product, places, plane_use, S.blocks, True)
        if S.gate_last:  # x stays in its ring to be added, if it fits. Otherwise it comes again, from L2.
            for _ in range(count_reads(S.chunks, S.x_stages) + (S.add and S.x_stages < S.chunks)):
                x_use = feed(gate_source, places, x_use, S.chunks, False)
        elif not S.x_stages:
            plane_use = feed(gate_source, places, plane_use, S.blocks, True)
        iteration += 1
        first = 2 * (gl.num_programs(0) + gl.atomic_add(next_pair, 1, sem="relaxed"))
    push(queue, iteration, first)  # This tells the others to stop.


@gluon.jit
def fill_row(
    ring: gl.tuple, use: gl.tensor, weights: gl.tensor, row: gl.tensor, COUNT: gl.constexpr
) -> gl.tensor:
    for block in range(COUNT):
        fill(ring, use + block, weights, (row * 64, block * 64))
    return use + COUNT


@gluon.jit
def cycle_weights_role(
    weights: gl.tuple, ring: gl.tuple, queue: gl.tuple, tiles: gl.tensor, S: gl.constexpr
) -> None:
    """In the order of their use: once if they fit, and otherwise for each pair of tiles."""
    gate, output = weights
    iteration, use = 0, 0
    while pop(queue, iteration) < tiles:
        if S.cycling or iteration == 0:
            for block in range(S.blocks if S.x_stages and not S.gate_last else 0):
                use = fill_row(ring, use, gate, block, S.chunks)
            for chunk in range(S.chunks):
                if S.gate_last:
                    use = fill_row(ring, use, gate, chunk, S.chunks)
                use = fill_row(ring, use, output, chunk, S.blocks)
        iteration += 1


@gluon.jit
def take(ring: gl.tuple, use: gl.tensor, PLANES: gl.constexpr, RELEASE: gl.constexpr = True) -> gl.tensor:
    """A ring's `use`-th block, as [positions, channels]."""
    stage, empty = await_stage(ring, use, True)
    values = (stage.reshape([64, 64]).permute((1, 0)) if PLANES else stage.reshape([64, 64])).load(
        mma_layout(64)
    )
    if RELEASE:
        hopper.fence_async_shared()  # Otherwise the copy engine can refill the stage before a slow read of it.
        signal(empty)
    return values.to(gl.float32)


@gluon.jit
def across(table: gl.shared_memory_descriptor, row: gl.tensor) -> gl.tensor:
    return table.index(row).load(gl.SliceLayout(0, mma_layout(64)))[None, :]


@gluon.jit
def as_operand(chunk: gl.tensor) -> gl.tensor:
    """Both compilers would put off the rounding, and spill its inputs: it is impure, and a branch follows."""
    chunk = gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [chunk], gl.float16, False, 2)
    never: gl.constexpr = "{ .reg .pred p; L: mov.u32 $0, %clock_hi; setp.eq.u32 p, $0, -1; @p bra.uni L; }"
    gl.inline_asm_elementwise(never, "=r", [], gl.int32, False, 1)
    return gl.convert_layout(chunk, gl.DotOperandLayout(0, mma_layout(64), 2), True)


@gluon.jit
def read(source: gl.tuple, use: gl.tensor, block: gl.tensor, RELEASE: gl.constexpr) -> gl.tensor:
    """A block of x, from (ring, norm); or of the product, unscaled, from (ring, norm, the mask's scale squared)."""
    values = take(source[0], use + block, len(source) > 2, RELEASE)
    return values * (across(source[1], block) * source[2]) if len(source) > 2 else values


@gluon.jit
def survey(
    source: gl.tuple, use: gl.tensor, eps: gl.tensor, COUNT: gl.constexpr, HOLD: gl.constexpr
) -> gl.tuple:
    """A tile's moments; its blocks, if there are registers for them; and the use at which to find them again."""
    AGAIN: gl.constexpr = count_reads(COUNT, source[0][0].shape[0]) - 1
    if COUNT <= 2:
        blocks: gl.tuple = ()
        for block in gl.static_range(COUNT):
            blocks = blocks + (read(source, use, block, not HOLD),)
        return find_moments(blocks, eps), blocks, use
    else:
        values = read(source, use, 0, AGAIN)
        origin = gl.max(values, 1)[:, None]
        total, squares = values - origin, (values - origin) * (values - origin)
        for later in range(1, COUNT):
            values = read(source, use, later, AGAIN) - origin
            total, squares = total + values, squares + values * values
        moments = (origin,) + standardise(gl.sum(total, 1), gl.sum(squares, 1), eps, 64 * COUNT)
        return moments, (), use + AGAIN * COUNT


@gluon.jit
def normalise_block(source: gl.tuple, tile: gl.tuple, BLOCK: gl.constexpr, HOLD: gl.constexpr) -> gl.tensor:
    moments, blocks, use = tile
    values = blocks[BLOCK] if len(blocks) > 0 else read(source, use, BLOCK, not HOLD)
    COUNT: gl.constexpr = source[1].shape[0] // len(source)  # The norm's weight and bias end the table.
    gamma = across(source[1], (len(source) - 2) * COUNT + BLOCK)
    return normalise_chunk(values, moments, gamma, across(source[1], (len(source) - 1) * COUNT + BLOCK))


@gluon.jit
def normalise_x(source: gl.tuple, use: gl.tensor, eps: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Its operands, and the use at which to find x to add it."""
    HOLD: gl.constexpr = S.add and S.x_stages >= S.chunks
    tile = survey(source, use, eps, S.chunks, HOLD)
    operands: gl.tuple = ()
    for chunk in gl.static_range(S.chunks):
        operands = operands + (as_operand(normalise_block(source, tile, chunk, HOLD)),)
    return operands, tile[2] + (S.add and not HOLD) * S.chunks


@gluon.jit
def compute_gate(
    x: gl.tuple, weights: gl.tuple, use: gl.tensor, block: gl.tensor, S: gl.constexpr
) -> gl.tensor:
    ring, fresh, bias = weights
    logit = multiply(x, ring, use, fresh, S.cycling)
    return fast_sigmoid(logit + across(bias, block) if S.biased else logit, CEILING)


@gluon.jit
def finish_role(
    out: gl.tuple, rings: gl.tuple, inputs: gl.tuple, S: gl.constexpr, GROUP: gl.constexpr
) -> None:
    queue, weight_ring, tables, mask_scale, sizes, eps = inputs
    input_affine, gate_bias, product_affine, output_affine = tables
    plane_ring, x_ring, parking = rings
    _, rows, _, tiles, _ = sizes
    stored, iteration, plane_use, x_use, use, first = 0, 0, 0, 0, 0, pop(queue, 0)
    while first < tiles:
        line, column, _, _ = locate_tile(first + GROUP, sizes)
        scale = gl.load(mask_scale + line // rows, first + GROUP < tiles, 1.0)
        product, gating = (
            (plane_ring, product_affine, scale * scale),
            (weight_ring, iteration == 0, gate_bias),
        )
        if S.x_stages and not S.gate_last:
            x, x_use = normalise_x((x_ring, input_affine), x_use, eps, S)

        # Positions in the padding may hold anything. Each row keeps to itself, and the store clips those.
        tile = survey(product, plane_use, eps, S.blocks, False)
        plane_use = tile[2] + S.blocks
        z: gl.tuple = ()
        for block in gl.static_range(S.blocks):
            values = normalise_block(product, tile, block, False)
            if not S.x_stages:
                values *= take(plane_ring, plane_use, True)
                plane_use += 1
            elif not S.gate_last:
                values *= compute_gate(x, gating, use, block, S)
                use += S.chunks
            if block < S.parked:
                parking.index(block).store(values.to(gl.float16))
                hopper.fence_async_shared()  # The tensor cores must see it. Each warp reads its own rows.
            z = z + (parking.index(block) if block < S.parked else as_operand(values),)
        if S.gate_last:
            x, x_use = normalise_x((x_ring, input_affine), x_use, eps, S)

        for chunk in range(S.chunks):
            if S.gate_last:
                gate = compute_gate(x, gating, use, chunk, S)
                use += S.chunks
            update = multiply(z, weight_ring, use, iteration == 0, S.cycling) * across(output_affine, chunk)
            use += S.blocks
            if S.biased:
                update += across(output_affine, S.chunks + chunk)
            if S.gate_last:
                update *= gate
            if S.add:
                update += take(x_ring, x_use + chunk, False)
            stored = store_block(out, stored, update, (line, column, chunk * 64), False)
        iteration, x_use, use = iteration + 1, x_use + S.chunks, use * S.cycling
        first = pop(queue, iteration)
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
    next_pair: gl.tensor,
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
    queue = make_ring(allocate_numbers(2), 3)
    weight_ring = make_ring(allocate_blocks(weights, S.weight_stages), 2)
    rings: gl.tuple = ()
    outs: gl.tuple = ()
    for _ in gl.static_range(2):
        plane_ring = make_ring(allocate_blocks(product, S.plane_stages), 1)
        source_ring = make_ring(allocate_blocks(gate_source, S.x_stages), 1) if S.x_stages else plane_ring
        rings = rings + ((plane_ring, source_ring, allocate_blocks(weights, S.parked) if S.parked else ()),)
        outs = outs + ((y, allocate_blocks(y, S.staging)),)
    follow_last_kernel()
    tables = (
        load_vectors(input_affine, 2 * S.chunks, 64) if S.x_stages else (),
        load_vectors(gate_bias, S.chunks, 64) if S.biased else (),
        load_vectors(product_affine, 3 * S.blocks, 64),
        load_vectors(output_affine, (1 + S.biased) * S.chunks, 64),
    )
    sizes = (n, rows, columns, tiles, row_step)
    inputs = (queue, weight_ring, tables, mask_scale, sizes, eps)
    sources = ((product, (rings[0][0], rings[1][0])), (gate_source, (rings[0][1], rings[1][1])))
    gl.warp_specialize(
        [
            (finish_role, (outs[0], rings[0], inputs, S, 0)),
            (finish_role, (outs[1], rings[1], inputs, S, 1)),
            (load_tiles_role, (sources, queue, next_pair, sizes, S)),
            (cycle_weights_role, ((gate_weights, weights), weight_ring, queue, tiles, S)),
        ],
        [4, 1, 1],
        [240, 24, 24],  # registers; the first role gets the rest
    )
