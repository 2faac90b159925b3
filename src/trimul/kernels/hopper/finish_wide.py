"""Pass 3 on Hopper, gating last, for weights that are too large to stay: a persistent kernel.

    counter -> load (1 warp) -> [tile queue] <--full, empty--> finish -> [staging] -> y
    x's moments ------------> [moments ring] <--full, empty--> (a role for each
    all that is large --------------> [ring] <--full, empty-->  of 2 warpgroups)

x, the product, the weights and a large dropout mask pass through the one ring, in the order in which they are
read, so that no stage waits idle for its turn. Each warpgroup takes half of a tile, at its own pace, so that
one has the tensor cores while the other does the rest.

Both norms cost few instructions: the projection hands on x's moments, and the product is multiplied raw and
normalised afterwards, as `late_norm.py` explains.
"""

from typing import NamedTuple

from trimul.kernels.common import (
    CEILING,
    DROPOUT_STEPS,
    INPUT_BETA,
    INPUT_GAMMA,
    OUTPUT_BIAS,
    OUTPUT_SCALE,
    PIVOT,
    PRODUCT_SCALE,
    RSTD,
    SHIFT,
    DropoutMask,
    RowStats,
    apply_norm,
    dropout_line,
    padded,
)
from trimul.kernels.hopper.arithmetic import (
    WeightBlocks,
    materialise,
    mma_layout,
    multiply,
    multiply_overlapped,
    quarters,
    smem_operands,
    widen,
)
from trimul.kernels.hopper.channel_tables import read_channels, request_channels
from trimul.kernels.hopper.gate_last import (
    apply_sigmoid,
    as_constants,
    find_dropout,
    join_quarters,
    load_dropout_block,
    reinterpret,
    side_by_side,
    store_pairs,
    view_ring,
)
from trimul.kernels.hopper.gluon import TMA, Smem, gl, gluon, hopper
from trimul.kernels.hopper.late_stats import (
    add_block,
    late_stats,
    start_pivoted_sums,
    start_plain_sums,
)
from trimul.kernels.hopper.memory import (
    Ring,
    StagedOutput,
    Tiling,
    allocate_blocks,
    allocate_messages,
    consumer_release,
    consumer_wait,
    end_prologue,
    locate_tile,
    make_ring,
    produce_block,
)
from trimul.kernels.hopper.tiles import (
    Scheduler,
    Source,
    as_operand,
    draw_tile,
    pop_tile,
    produce_blocks,
    push_tile,
)


class WideShape(NamedTuple):
    """What is compiled in. A block is 64 channels wide."""

    c_blocks: int
    h_blocks: int
    x_stages: int  # for one block of x
    gate_stages: int  # of weights, for one block of the result. A stage holds two blocks of inputs.
    output_stages: int
    residual: bool
    dropout_stages: int  # for one block of a mask that passes through the ring, or 0
    dropout_width: int  # of any other: 0 for none, 1 if a position's channels share it, and otherwise x's
    biased: bool  # the gate
    # As in WideFinish
    stages: int
    staging: int
    smem_blocks: int


class WideSources(NamedTuple):
    """The rings of all but the moments are views of the same stages."""

    moments: Source
    x: Source
    product: Source
    gate_weights: Source
    output_weights: Source
    dropout: gl.tuple  # a Source, or ()


class Half(NamedTuple):
    """A warpgroup's view of a ring whose stages hold 128 positions."""

    ring: Ring
    halves: Smem  # the same stages, as twice as many of 64 positions
    warpgroup: gl.tensor


class WideInputs(NamedTuple):
    """What a warpgroup reads."""

    moments: Half
    x: Half
    product: Half


class WideTables(NamedTuple):
    """In shared memory, as [rows * blocks, 64]."""

    input_affine: Smem
    gate_bias: Smem  # or ()
    product_scale: Smem
    output_affine: Smem
    row_sums: Smem


class RawProduct(NamedTuple):
    """A tile of the product."""

    operands: gl.tuple  # its last blocks, as they are stored. The others are in the warpgroup's room.
    stats: RowStats


@gluon.jit
def load_wide_role(
    sources: WideSources,
    scheduler: Scheduler,
    next_tile: gl.tensor,
    dropout: DropoutMask,
    SHAPE: gl.constexpr,
) -> None:
    tiling = scheduler.tiling
    iteration = 0
    index = 0
    tile = gl.program_id(0)
    while tile < tiling.tiles:
        place = locate_tile(tile, tiling, 128)
        position = place.line * padded(tiling.columns) + place.column
        produce_block(sources.moments.ring, iteration, sources.moments.descriptor, (0, position))
        index = produce_blocks(sources.x, index, (place.line, place.column, 0), 2, 1)
        push_tile(scheduler, iteration, tile, 128)  # This waits for a load, but a block is on its way.
        index = produce_blocks(sources.x, index, (place.line, place.column, 64), 2, SHAPE.c_blocks - 1)
        corner = (place.plane_row, 0, place.plane_offset)
        index = produce_blocks(sources.product, index, corner, 1, SHAPE.h_blocks)
        for channel in range(0, 64 * SHAPE.c_blocks, 64):
            index = produce_blocks(sources.gate_weights, index, (channel, 0), 1, SHAPE.c_blocks)
            index = produce_blocks(sources.output_weights, index, (channel, 0), 1, SHAPE.h_blocks)
            if SHAPE.dropout_stages:
                first = dropout_line(dropout, place.line) + place.column
                index = produce_blocks(sources.dropout[0], index, (0, first, channel), 2, 1)
            if SHAPE.residual:  # It comes again, from L2.
                index = produce_blocks(sources.x, index, (place.line, place.column, channel), 2, 1)
        iteration += 1
        tile = draw_tile(next_tile)
    push_tile(scheduler, iteration, tile, 128)  # This tells the other role to stop.


@gluon.constexpr_function
def halved_shape(stages: list[int], axis: int) -> list[int]:
    count, *_, rows, columns = stages
    return [2 * count, rows // 2, columns] if axis == 0 else [2 * count, rows, columns // 2]


@gluon.constexpr_function
def matrix_layout(like: gl.NVMMASharedLayout) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(like.swizzle_byte_width, like.element_bitwidth, 2)


@gluon.jit
def halve(source: Source, AXIS: gl.constexpr, warpgroup: gl.tensor) -> Half:
    """The positions run along AXIS of the source's blocks."""
    like = source.descriptor
    SHAPE: gl.constexpr = halved_shape(source.ring.stages.shape, AXIS)
    layout: gl.constexpr = matrix_layout(like.layout)
    return Half(source.ring, reinterpret(source.ring.stages, like.dtype, SHAPE, layout), warpgroup)


@gluon.jit
def halve_rows(source: Source, warpgroup: gl.tensor) -> Half:
    """For a ring of one unswizzled stage. Each half of each of its rows is then a block."""
    like = source.descriptor
    SHAPE: gl.constexpr = [2 * like.block_type.shape[0], 1, 64]
    return Half(source.ring, reinterpret(source.ring.stages, like.dtype, SHAPE, like.layout), warpgroup)


@gluon.jit
def wait_for_half(half: Half, index: gl.tensor) -> Smem:
    consumer_wait(half.ring, index)
    return half.halves.index((index & 0x7FFFFFFF) % half.ring.stages.shape[0] * 2 + half.warpgroup)


@gluon.jit
def release_stages(ring: Ring, index: gl.tensor, COUNT: gl.constexpr) -> None:
    hopper.fence_async_shared()  # Otherwise the TMA can refill a stage before a slow read of it.
    consumer_release(ring, index, COUNT)


@gluon.jit
def read_moment(moments: Half, ROW: gl.constexpr) -> gl.tensor:
    """As [positions, 1]."""
    values = moments.halves.index(2 * ROW + moments.warpgroup).reshape([64])
    return values.load(gl.SliceLayout(1, mma_layout(64)))[:, None]


@gluon.jit
def release_run(
    half: Half, first: gl.tensor, BLOCK: gl.constexpr, BLOCKS: gl.constexpr, EACH: gl.constexpr
) -> None:
    """After reading one of BLOCKS, of EACH stages. Fences are slow, so a third of the ring goes at once."""
    RUN: gl.constexpr = max(half.ring.stages.shape[0] // (3 * EACH), 1)
    if BLOCK % RUN == RUN - 1 or BLOCK == BLOCKS - 1:
        release_stages(half.ring, first + BLOCK // RUN * RUN * EACH, (BLOCK % RUN + 1) * EACH)


@gluon.jit
def read_half(x: Half, index: gl.tensor) -> gl.tensor:
    """A block of x or its like, as [positions, 64]. In float32 it takes two stages."""
    WIDTH: gl.constexpr = x.halves.shape[2]
    values = wait_for_half(x, index).load(mma_layout(WIDTH))
    if WIDTH == 32:
        values = side_by_side(values, wait_for_half(x, index + 1).load(mma_layout(WIDTH)))
    return values


@gluon.jit
def without_pivot(pivot: gl.tensor, stats: RowStats) -> RowStats:
    """The stats that standardise a bfloat16 row with no pivot taken off, to within 2^-11.

    Of rows with up to 512 values of 8 bits, only a constant one can be 2^13 deviations from zero. That one is
    zero once standardised.
    """
    rstd = gl.where(gl.abs(pivot * stats.rstd) > 2.0**13, 0.0, stats.rstd)
    return RowStats(rstd=rstd, shift=stats.shift - pivot * rstd)


@gluon.jit
def take_x(
    inputs: WideInputs, affine: Smem, iteration: gl.tensor, first: gl.tensor, SHAPE: gl.constexpr
) -> gl.tuple:
    """A tile of x, normalised, as operands in registers."""
    consumer_wait(inputs.moments.ring, iteration)
    pivot = read_moment(inputs.moments, PIVOT)
    stats = RowStats(rstd=read_moment(inputs.moments, RSTD), shift=read_moment(inputs.moments, SHIFT))
    PIVOTED: gl.constexpr = inputs.x.halves.dtype != gl.bfloat16
    if not PIVOTED:
        stats = without_pivot(pivot, stats)
    x: gl.tuple = ()
    for block in gl.static_range(SHAPE.c_blocks):
        raw = read_half(inputs.x, first + block * SHAPE.x_stages)
        release_run(inputs.x, first, block, SHAPE.c_blocks, SHAPE.x_stages)
        gamma = read_channels(affine, INPUT_GAMMA * SHAPE.c_blocks + block)
        beta = read_channels(affine, INPUT_BETA * SHAPE.c_blocks + block)
        values = widen(raw) - pivot if PIVOTED else widen(raw)
        normed = apply_norm(values, stats, gamma, beta).to(gl.float16)
        x = x + (as_operand(materialise(normed)),)
    consumer_release(inputs.moments.ring, iteration)  # x's fence has covered these reads.
    return x


@gluon.jit
def read_product(product: Half, index: gl.tensor) -> gl.tensor:
    """A block, as [positions, 64]."""
    return wait_for_half(product, index).permute((1, 0)).load(mma_layout(64))


@gluon.jit
def take_product(
    product: Half,
    first: gl.tensor,
    room: Smem,
    scales: Smem,
    mask_scale: gl.tensor,
    eps: gl.tensor,
    SHAPE: gl.constexpr,
) -> RawProduct:
    """Blocks for which there are no registers go to the room."""
    IN_REGISTERS: gl.constexpr = SHAPE.h_blocks - SHAPE.smem_blocks
    PLAIN: gl.constexpr = product.halves.dtype == gl.bfloat16
    squared = mask_scale * mask_scale
    if PLAIN:
        sums = start_plain_sums(squared)
    else:
        sums = start_pivoted_sums(read_product(product, first), read_channels(scales, 0), squared)
    if SHAPE.smem_blocks:
        for block in range(SHAPE.smem_blocks):
            raw = read_product(product, first + block)
            room.index(block).store(raw)
            # Its fence also lets the tensor cores see what is in the room. Each warp reads its own rows.
            release_stages(product.ring, first + block, 1)
            sums = add_block(sums, raw, read_channels(scales, block))
    first += SHAPE.smem_blocks
    operands: gl.tuple = ()
    for later in gl.static_range(IN_REGISTERS):
        raw = read_product(product, first + later)
        release_run(product, first, later, IN_REGISTERS, EACH=1)
        sums = add_block(sums, raw, read_channels(scales, SHAPE.smem_blocks + later))
        operands = operands + (as_operand(raw),)
    return RawProduct(operands, late_stats(sums, eps, 64 * SHAPE.h_blocks, PLAIN))


@gluon.jit
def opaque(index: gl.tensor) -> gl.tensor:
    """The move hides where an index came from. Otherwise the addresses that follow would hold registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [index], gl.int32, is_pure=False, pack=1)


@gluon.jit
def weights_at(source: Source, index: gl.tensor) -> WeightBlocks:
    return WeightBlocks(source.ring, opaque(index), arriving=())


@gluon.jit
def wide_role(
    out: StagedOutput,
    queue: Ring,
    sources: WideSources,
    tables: WideTables,
    room: Smem,  # for the first blocks of the product, or ()
    dropout: DropoutMask,  # or ()
    columns: gl.tensor,
    eps: gl.tensor,
    WARPGROUP: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    inputs = WideInputs(
        moments=halve_rows(sources.moments, WARPGROUP),
        x=halve(sources.x, 0, WARPGROUP),
        product=halve(sources.product, 1, WARPGROUP),
    )
    SUM_STAGES: gl.constexpr = SHAPE.dropout_stages + (SHAPE.x_stages if SHAPE.residual else 0)
    # Where the registers allow, one instruction takes the last factor and adds the residual.
    FUSED_SUM: gl.constexpr = SHAPE.residual and SUM_STAGES + SHAPE.smem_blocks == 1
    SCALED: gl.constexpr = sources.output_weights.descriptor.dtype == gl.float16  # the weights' rows
    stored = 0
    iteration = 0
    index = 0
    tile = pop_tile(queue, 0)
    while tile.line >= 0:
        # Positions in the padding may hold anything. Each row keeps to itself, and the store clips those.
        column = tile.column + 64 * WARPGROUP
        if SHAPE.dropout_width:
            dropout_rows = find_dropout(dropout, tile.line, column, columns, SHAPE.dropout_width)
        if SHAPE.dropout_width == 1:
            factors = gl.load(dropout_rows)
        x = take_x(inputs, tables.input_affine, iteration, index, SHAPE)
        index += SHAPE.c_blocks * SHAPE.x_stages
        product = take_product(inputs.product, index, room, tables.product_scale, tile.mask_scale, eps, SHAPE)
        index += SHAPE.h_blocks
        stats = product.stats
        rstd = stats.rstd if SCALED else stats.rstd * (1.0 / CEILING)  # The gate is that much too large.

        for step in range(SHAPE.c_blocks):
            c_block = opaque(step)
            logit = multiply(x, weights_at(sources.gate_weights, index), RESIDENT=False)
            index += SHAPE.gate_stages
            if SHAPE.biased:
                logit += read_channels(tables.gate_bias, c_block)
            if SHAPE.dropout_width > 1:  # They arrive during the product.
                factors = load_dropout_block(dropout_rows, c_block * 64)
            z = smem_operands(room, SHAPE.smem_blocks, index) + product.operands
            output_weights = weights_at(sources.output_weights, index)
            update, gates = multiply_overlapped(z, output_weights, False, apply_sigmoid, quarters(logit))
            index += SHAPE.output_stages
            if SCALED:
                update *= read_channels(tables.output_affine, OUTPUT_SCALE * SHAPE.c_blocks + c_block)
            bias = read_channels(tables.output_affine, OUTPUT_BIAS * SHAPE.c_blocks + c_block)
            update = update * rstd + (read_channels(tables.row_sums, c_block) * stats.shift + bias)
            if FUSED_SUM:
                update = materialise(update)
            update *= join_quarters(gates)

            if SHAPE.dropout_width:
                update *= factors.to(gl.float32)
            if SHAPE.dropout_stages:
                update = materialise(update)  # One term at a time takes the fewest registers.
                update *= widen(read_half(halve(sources.dropout[0], 0, WARPGROUP), index))
            if SHAPE.residual:
                if not FUSED_SUM:
                    update = materialise(update)
                update += widen(read_half(inputs.x, index + SHAPE.dropout_stages))
            result = materialise(update.to(out.staging.dtype))
            stored = store_pairs(out, stored, result, (tile.line, column, c_block * 64))
            if SUM_STAGES:  # The store's fence has covered their reads.
                consumer_release(sources.x.ring, index, SUM_STAGES)
            index += SUM_STAGES
        iteration += 1
        tile = pop_tile(queue, iteration)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "row_step", *DROPOUT_STEPS])
def finish_wide_kernel(
    product: TMA,
    x: TMA,
    moments: TMA,
    gate_weights: TMA,
    weights: TMA,
    y: TMA,
    dropout_blocks: TMA,  # or None, unless the mask passes through the ring
    dropout: gl.tensor,  # or None
    # Tables
    input_affine: gl.tensor,
    product_affine: gl.tensor,
    output_affine: gl.tensor,
    row_sums: gl.tensor,
    gate_bias: gl.tensor,
    mask_scale: gl.tensor,
    next_tile: gl.tensor,
    # Tiling
    n: gl.int32,
    rows: gl.int32,
    columns: gl.int32,
    tiles: gl.int32,
    row_step: gl.int32,
    # The dropout mask's layout
    dropout_batch_step: gl.int32,
    dropout_row_step: gl.int32,
    dropout_column_step: gl.int32,
    # The layer
    eps: gl.float32,
    WIDE_SHAPE: gl.constexpr,
) -> None:
    SHAPE: gl.constexpr = as_constants(WideShape, WIDE_SHAPE)
    queue = make_ring(allocate_messages(2), CONSUMERS=2)
    ring = make_ring(allocate_blocks(product, SHAPE.stages), CONSUMERS=2)  # [64 channels, 128 positions]
    sources = WideSources(
        moments=Source(moments, make_ring(allocate_blocks(moments, 1), CONSUMERS=2)),  # [rows, positions]
        x=Source(x, view_ring(ring, x)),  # [positions, 64 channels, or 32 in float32]
        product=Source(product, ring),
        gate_weights=Source(gate_weights, view_ring(ring, gate_weights)),  # [64, 128]
        output_weights=Source(weights, view_ring(ring, weights)),
        dropout=(Source(dropout_blocks, view_ring(ring, dropout_blocks)),) if SHAPE.dropout_stages else (),
    )
    first_room: Smem = ()
    second_room: Smem = ()
    if SHAPE.smem_blocks:
        first_room = gl.allocate_shared_memory(product.dtype, [SHAPE.smem_blocks, 64, 64], weights.layout)
        second_room = gl.allocate_shared_memory(product.dtype, [SHAPE.smem_blocks, 64, 64], weights.layout)
    first_out = StagedOutput(y, allocate_blocks(y, SHAPE.staging))
    second_out = StagedOutput(y, allocate_blocks(y, SHAPE.staging))
    end_prologue()

    tables = WideTables(
        input_affine=request_channels(input_affine, (INPUT_BETA + 1) * SHAPE.c_blocks),
        gate_bias=request_channels(gate_bias, SHAPE.c_blocks) if SHAPE.biased else (),
        product_scale=request_channels(product_affine + PRODUCT_SCALE * 64 * SHAPE.h_blocks, SHAPE.h_blocks),
        output_affine=request_channels(output_affine, (OUTPUT_BIAS + 1) * SHAPE.c_blocks),
        row_sums=request_channels(row_sums, SHAPE.c_blocks),
    )
    hopper.async_copy.wait_group(0)
    scheduler = Scheduler(queue, Tiling(n, rows, columns, tiles, row_step), mask_scale)
    dropout_mask: gl.tuple = ()
    if dropout is not None:
        dropout_mask = DropoutMask(dropout, dropout_batch_step, dropout_row_step, dropout_column_step, rows)
    gl.warp_specialize(
        [
            (
                wide_role,
                (first_out, queue, sources, tables, first_room, dropout_mask, columns, eps, 0, SHAPE),
            ),
            (
                wide_role,
                (second_out, queue, sources, tables, second_room, dropout_mask, columns, eps, 1, SHAPE),
            ),
            (load_wide_role, (sources, scheduler, next_tile, dropout_mask, SHAPE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
