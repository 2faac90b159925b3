"""Pass 3 on Hopper, with the gate after the output projection: a persistent kernel with two roles.

    counter -> load (1 warp) -> [tile queue] <--full, empty--> finish -> [staging] -> y
    product, x, weights -------------> [ring] <--full, empty--> (1 or 2 warpgroups)

All that a tile needs passes through the one ring, in the order in which it is read, so that no stage waits
idle for its turn. *Resident* weights fit beside the ring, and are loaded once instead. A dropout mask goes
straight to the registers: most are small enough to stay in L2, and the ring has no stage to spare.
"""

from typing import NamedTuple

from trimul.kernels.common import (
    CEILING,
    DROPOUT_STEPS,
    INPUT_BETA,
    OUTPUT_BIAS,
    OUTPUT_SCALE,
    PRODUCT_BETA,
    PRODUCT_SCALE,
    DropoutMask,
    RowStats,
    apply_norm,
    dropout_at,
    stats_of_sums,
)
from trimul.kernels.hopper.arithmetic import (
    WeightBlocks,
    fast_sigmoid,
    halves,
    materialise,
    mma_layout,
    multiply_overlapped,
    quarters,
)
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
    QueuedTile,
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
from trimul.runtime.compat import reinterpreter

reinterpret = reinterpreter(Smem)


class FinishShape(NamedTuple):
    """What is compiled in. A block is 64 channels wide."""

    gate_stages: int  # of weights, for one block of the result. A stage holds two blocks of inputs.
    output_stages: int
    residual: bool
    dropout_width: int  # 0 without a mask, 1 if a position's channels share it, and otherwise x's
    biased: bool
    # As in GateLastFinish
    stages: int
    resident: bool
    staging: int
    smem_blocks: int


class NormShape(NamedTuple):
    """What is compiled in about one norm, and where its tile waits between the row stats and the norm."""

    product: bool  # Its input is the product, and not x.
    blocks: int
    stages_per_block: int
    gamma_row: int  # in its table
    beta_row: int
    in_registers: bool
    reloaded: bool  # It fits neither the registers nor the ring, so it comes a second time, from L2.
    kept: bool  # It stays in the ring after the norm too, as the residual.


class GateLastSources(NamedTuple):
    product: Source
    x: Source
    gate_weights: Source
    output_weights: Source


class GateLastRings(NamedTuple):
    """Unless the weights are resident, the last three are views of the same stages."""

    queue: Ring
    planes: Ring
    x: Ring
    weights: Ring


class GateLastTables(NamedTuple):
    """In shared memory, as [rows * blocks, 64]."""

    input_affine: Smem
    gate_bias: Smem  # or ()
    product_affine: Smem
    output_affine: Smem


class NormInput(NamedTuple):
    ring: Ring
    affine: Smem
    scale: gl.tensor  # for the product, the square of the mask's; for x, ()


class MeasuredTile(NamedTuple):
    pivot: gl.tensor
    stats: RowStats
    centred: gl.tuple  # its blocks less the pivot, if they stay in registers
    first: gl.tensor  # the pipeline index of its first block, when it last comes


class PendingStore(NamedTuple):
    """A finished block of the result."""

    out: StagedOutput
    stored: gl.tensor  # blocks so far, this one included
    block: gl.tensor
    line: gl.tensor
    column: gl.tensor
    channel: gl.tensor  # negative if there is no such block yet


@gluon.constexpr_function
def as_constants(record: type, shape: tuple) -> tuple:
    return record(*map(gl.constexpr, shape))


@gluon.jit
def view_ring(ring: Ring, like: TMA) -> Ring:
    """The same stages and barriers, for another descriptor's blocks."""
    stages = reinterpret(ring.stages, like.dtype, [ring.stages.shape[0]] + like.block_type.shape, like.layout)
    return Ring(stages, ring.full, ring.empty)


@gluon.jit
def load_role(
    sources: GateLastSources,
    scheduler: Scheduler,
    next_tile: gl.tensor,
    SHAPE: gl.constexpr,
    X: gl.constexpr,
    PRODUCT: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = sources.product.descriptor.block_type.shape[2]
    iteration = 0
    index = 0
    tile = gl.program_id(0)
    while tile < scheduler.tiling.tiles:
        place = locate_tile(tile, scheduler.tiling, WIDTH)
        index = produce_blocks(
            sources.product, index, (place.plane_row, 0, place.plane_offset), 1, PRODUCT.blocks
        )
        push_tile(scheduler, iteration, tile, WIDTH)
        for _ in range(2 if X.reloaded else 1):
            index = produce_blocks(sources.x, index, (place.line, place.column, 0), 2, X.blocks)

        weight_index = 0 if SHAPE.resident else index
        for channel in range(0, 64 * X.blocks if not SHAPE.resident or iteration == 0 else 0, 64):
            weight_index = produce_blocks(sources.gate_weights, weight_index, (channel, 0), 1, X.blocks)
            weight_index = produce_blocks(
                sources.output_weights, weight_index, (channel, 0), 1, PRODUCT.blocks
            )
            if SHAPE.residual and not X.kept:  # The residual comes again, from L2.
                weight_index = produce_blocks(
                    sources.x, weight_index, (place.line, place.column, channel), 2, 1
                )
        if not SHAPE.resident:
            index = weight_index
        iteration += 1
        tile = draw_tile(next_tile)
    push_tile(scheduler, iteration, tile, WIDTH)  # This tells the other role to stop.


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
def read_block(
    source: NormInput, first: gl.tensor, NORM: gl.constexpr, BLOCK: gl.constexpr, RELEASE: gl.constexpr
) -> gl.tensor:
    """As float32 [positions, 64]. Then it frees the RELEASE blocks that end with this one."""
    if NORM.product:
        values = consume_block(source.ring, first + BLOCK, True, RELEASE)
        return values * (channel_row(source.affine, PRODUCT_SCALE * NORM.blocks + BLOCK) * source.scale)
    elif NORM.stages_per_block == 2:
        low = consume_block(source.ring, first + 2 * BLOCK, False, 0)
        high = consume_block(source.ring, first + 2 * BLOCK + 1, False, 2 * RELEASE)
        return side_by_side(low, high)
    else:
        return consume_block(source.ring, first + BLOCK, False, RELEASE)


@gluon.jit
def measure_tile(source: NormInput, first: gl.tensor, eps: gl.tensor, NORM: gl.constexpr) -> MeasuredTile:
    centred: gl.tuple = ()
    for block in gl.static_range(NORM.blocks):
        if NORM.reloaded:
            values = read_block(source, first, NORM, block, RELEASE=1)
        elif NORM.in_registers and not NORM.kept and block == NORM.blocks - 1:
            values = read_block(source, first, NORM, block, RELEASE=NORM.blocks)
        else:
            values = read_block(source, first, NORM, block, RELEASE=0)
        if block == 0:
            pivot = find_pivot(values)
            sums = gl.zeros([values.shape[0], 8], gl.float32, mma_layout(8, gl.num_warps()))
            squares = sums
        parts = eighths(values - pivot)  # Narrow sums take few registers.
        for part in gl.static_range(8):
            sums += parts[part]
            squares += parts[part] * parts[part]
        centred = centred + (values - pivot,)
    rows: gl.constexpr = gl.SliceLayout(1, mma_layout(64, gl.num_warps()))
    row_sums = gl.convert_layout(gl.sum(sums, 1), rows, True)
    row_squares = gl.convert_layout(gl.sum(squares, 1), rows, True)
    return MeasuredTile(
        pivot=pivot,
        stats=stats_of_sums(row_sums, row_squares, eps, 64 * NORM.blocks),
        centred=centred if NORM.in_registers else (),
        first=first + (NORM.blocks * NORM.stages_per_block if NORM.reloaded else 0),
    )


@gluon.jit
def normalise_block(
    source: NormInput, tile: MeasuredTile, NORM: gl.constexpr, BLOCK: gl.constexpr
) -> gl.tensor:
    """As float16 [positions, 64]."""
    if NORM.in_registers:
        centred = tile.centred[BLOCK]
    else:
        centred = read_block(source, tile.first, NORM, BLOCK, RELEASE=0 if NORM.kept else 1) - tile.pivot
    gamma = channel_row(source.affine, NORM.gamma_row * NORM.blocks + BLOCK)
    beta = channel_row(source.affine, NORM.beta_row * NORM.blocks + BLOCK)
    return apply_norm(centred, tile.stats, gamma, beta).to(gl.float16)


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
def store_pending(pending: PendingStore) -> None:
    corner = (pending.line, pending.column, pending.channel)
    store_block(pending.out, pending.stored - 1, pending.block, corner, TRANSPOSE=False)


@gluon.jit
def store_previous(pending: PendingStore, STEP: gl.constexpr, STEPS: gl.constexpr) -> PendingStore:
    """An overlap. It stores the previous block of the result, in one of the STEPS."""
    if STEP == STEPS // 4 and pending.channel >= 0:
        store_pending(pending)
    return pending


@gluon.jit
def find_dropout(
    dropout: DropoutMask, tile: QueuedTile, columns: gl.tensor, WIDTH: gl.constexpr
) -> gl.tensor:
    """Pointers to a tile's mask, [positions, 1]. The padding gets the last column's."""
    positions = gl.arange(0, 16 * gl.num_warps(), gl.SliceLayout(1, mma_layout(64, gl.num_warps())))
    return dropout_at(dropout, tile.line, gl.minimum(tile.column + positions, columns - 1), WIDTH)[:, None]


@gluon.jit
def gate_last_role(
    out: StagedOutput,
    rings: GateLastRings,
    tables: GateLastTables,
    z_blocks: Smem,  # the first blocks of the normalised product, if the registers cannot hold them all
    dropout: DropoutMask,  # or ()
    columns: gl.tensor,
    eps: gl.tensor,
    SHAPE: gl.constexpr,
    X: gl.constexpr,
    PRODUCT: gl.constexpr,
) -> None:
    hopper.async_copy.wait_group(0)
    sync_warps()  # Each thread copied a part of the tables.
    stored = 0
    iteration = 0
    index = 0
    tile = pop_tile(rings.queue, 0)
    while tile.line >= 0:
        # Positions in the padding may hold anything. Each row keeps to itself, and the store clips those.
        product_input = NormInput(rings.planes, tables.product_affine, tile.mask_scale * tile.mask_scale)
        product_tile = measure_tile(product_input, index, eps, PRODUCT)
        z: gl.tuple = ()
        for block in gl.static_range(PRODUCT.blocks):
            values = normalise_block(product_input, product_tile, PRODUCT, block)
            if block < SHAPE.smem_blocks:
                z_blocks.index(block).store(values)
                hopper.fence_async_shared()  # The tensor cores must see it. Each warp reads its own rows.
                z = z + (z_blocks.index(block),)
            else:
                z = z + (as_operand(materialise(values)),)

        x_input = NormInput(rings.x, tables.input_affine, ())
        x_tile = measure_tile(x_input, index + PRODUCT.blocks, eps, X)
        x: gl.tuple = ()
        for block in gl.static_range(X.blocks):
            x = x + (as_operand(materialise(normalise_block(x_input, x_tile, X, block))),)
        index = x_tile.first + X.blocks * X.stages_per_block

        if SHAPE.dropout_width:
            dropout_rows = find_dropout(dropout, tile, columns, SHAPE.dropout_width)
        if SHAPE.dropout_width == 1:
            factors = gl.load(dropout_rows)
        arriving = iteration == 0
        weight_index = 0 if SHAPE.resident else index
        result = gl.zeros([16 * gl.num_warps(), 64], out.staging.dtype, mma_layout(64, gl.num_warps()))
        for c_block in range(X.blocks):
            previous = PendingStore(out, stored, result, tile.line, tile.column, c_block * 64 - 64)
            gate_weights = WeightBlocks(rings.weights, weight_index, arriving)
            logit, previous = multiply_overlapped(x, gate_weights, SHAPE.resident, store_previous, previous)
            if SHAPE.biased:
                logit += channel_row(tables.gate_bias, c_block)
            logits = quarters(logit)

            if SHAPE.dropout_width > 1:  # They arrive during the product.
                channels = gl.arange(0, 64, gl.SliceLayout(0, mma_layout(64, gl.num_warps())))
                factors = gl.load(dropout_rows + c_block * 64 + channels[None, :])
            output_weights = WeightBlocks(rings.weights, weight_index + SHAPE.gate_stages, arriving)
            update, gates = multiply_overlapped(z, output_weights, SHAPE.resident, apply_sigmoid, logits)
            stored += 1
            weight_index = weight_index + SHAPE.gate_stages + SHAPE.output_stages
            update *= channel_row(tables.output_affine, OUTPUT_SCALE * X.blocks + c_block)
            if SHAPE.biased:
                update += channel_row(tables.output_affine, OUTPUT_BIAS * X.blocks + c_block)
            update *= side_by_side(side_by_side(gates[0], gates[1]), side_by_side(gates[2], gates[3]))

            if SHAPE.dropout_width:
                update *= factors.to(gl.float32)
            if X.kept:
                update += read_block(x_input, x_tile.first + c_block * X.stages_per_block, X, 0, RELEASE=1)
            elif SHAPE.residual:
                update += read_block(x_input, weight_index, X, 0, RELEASE=1)
                weight_index += X.stages_per_block
            result = update.to(result.dtype)
        store_pending(PendingStore(out, stored, result, tile.line, tile.column, X.blocks * 64 - 64))
        iteration += 1
        if not SHAPE.resident:
            index = weight_index
        tile = pop_tile(rings.queue, iteration)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "row_step", *DROPOUT_STEPS])
def finish_gate_last_kernel(
    product: TMA,
    x: TMA,
    gate_weights: TMA,
    weights: TMA,
    y: TMA,
    dropout: gl.tensor,  # or None
    # Tables
    input_affine: gl.tensor,
    product_affine: gl.tensor,
    output_affine: gl.tensor,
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
    FINISH_SHAPE: gl.constexpr,
    X_NORM: gl.constexpr,
    PRODUCT_NORM: gl.constexpr,
) -> None:
    SHAPE: gl.constexpr = as_constants(FinishShape, FINISH_SHAPE)
    X: gl.constexpr = as_constants(NormShape, X_NORM)
    PRODUCT: gl.constexpr = as_constants(NormShape, PRODUCT_NORM)
    POSITIONS: gl.constexpr = 16 * gl.num_warps()
    queue = make_ring(allocate_messages(2), CONSUMERS=1)
    plane_ring = make_ring(allocate_blocks(product, SHAPE.stages), CONSUMERS=1)  # [64 channels, positions]
    x_ring = view_ring(plane_ring, x)  # [positions, 64 channels, or 32 in float32]
    if SHAPE.resident:
        WEIGHT_STAGES: gl.constexpr = X.blocks * (SHAPE.gate_stages + SHAPE.output_stages)
        weight_ring = make_ring(allocate_blocks(weights, WEIGHT_STAGES), CONSUMERS=1)  # [64, 128]
    else:
        weight_ring = view_ring(plane_ring, weights)
    z_blocks: Smem = ()
    if SHAPE.smem_blocks:
        z_blocks = gl.allocate_shared_memory(gl.float16, [SHAPE.smem_blocks, POSITIONS, 64], weights.layout)
    end_prologue()

    OUTPUT_ROWS: gl.constexpr = (OUTPUT_BIAS if SHAPE.biased else OUTPUT_SCALE) + 1
    tables = GateLastTables(
        input_affine=request_table(input_affine, (INPUT_BETA + 1) * X.blocks, 64),
        gate_bias=request_table(gate_bias, X.blocks, 64) if SHAPE.biased else (),
        product_affine=request_table(product_affine, (PRODUCT_BETA + 1) * PRODUCT.blocks, 64),
        output_affine=request_table(output_affine, OUTPUT_ROWS * X.blocks, 64),
    )
    out = StagedOutput(y, allocate_blocks(y, SHAPE.staging))
    rings = GateLastRings(queue=queue, planes=plane_ring, x=x_ring, weights=weight_ring)
    sources = GateLastSources(
        product=Source(product, plane_ring),
        x=Source(x, x_ring),
        gate_weights=Source(gate_weights, weight_ring),
        output_weights=Source(weights, weight_ring),
    )
    scheduler = Scheduler(queue, Tiling(n, rows, columns, tiles, row_step), mask_scale)
    dropout_mask: gl.tuple = ()
    if dropout is not None:
        dropout_mask = DropoutMask(dropout, dropout_batch_step, dropout_row_step, dropout_column_step, rows)
    gl.warp_specialize(
        [
            (gate_last_role, (out, rings, tables, z_blocks, dropout_mask, columns, eps, SHAPE, X, PRODUCT)),
            (load_role, (sources, scheduler, next_tile, SHAPE, X, PRODUCT)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )
