"""Pass 3 on Hopper, gating last, for weights that are resident: a persistent kernel with two roles.

    counter -> load (1 warp) -> [tile queue] <--full, empty--> finish -> [staging] -> y
    product, x ----------------------> [ring] <--full, empty--> (1 or 2 warpgroups)
    weights, once ----------------> [weights] --full---------->

A tile is normalised in registers. Its x stays in the ring if it is the residual. A dropout mask goes straight
to the registers: most are small enough to stay in L2, and the ring has no stage to spare.
"""

from typing import NamedTuple

from trimul.kernels.common import (
    DROPOUT_STEPS,
    INPUT_BETA,
    INPUT_GAMMA,
    OUTPUT_BIAS,
    OUTPUT_SCALE,
    PRODUCT_BETA,
    PRODUCT_GAMMA,
    PRODUCT_SCALE,
    DropoutMask,
    apply_norm,
    stats_of_sums,
)
from trimul.kernels.hopper.arithmetic import (
    WeightBlocks,
    materialise,
    mma_layout,
    multiply_overlapped,
    quarters,
)
from trimul.kernels.hopper.gate_last import (
    add_to_sums,
    apply_sigmoid,
    as_constants,
    consume_pairs,
    find_dropout,
    from_vectors_of_8,
    join_quarters,
    load_dropout_block,
    row_totals,
    view_ring,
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


class FinishShape(NamedTuple):
    """What is compiled in. A block is 64 channels wide."""

    c_blocks: int
    h_blocks: int
    x_stages: int  # for one block of x
    gate_stages: int  # of weights, for one block of the result. A stage holds two blocks of inputs.
    output_stages: int
    residual: bool
    dropout_width: int  # 0 without a mask, 1 if a position's channels share it, and otherwise x's
    dropout_vector: int  # channels of the mask in a thread's load: 2 or 8
    biased: bool
    # As in GateLastFinish
    stages: int
    staging: int


class GateLastSources(NamedTuple):
    product: Source
    x: Source
    gate_weights: Source
    output_weights: Source


class GateLastRings(NamedTuple):
    """Those of the planes and of x are views of the same stages."""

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
    """A tile of the product or of x, in the ring."""

    ring: Ring
    first: gl.tensor  # its first stage
    affine: Smem  # the norm's table
    scale: gl.tensor  # for the product, the square of the mask's; otherwise ()


class PendingStore(NamedTuple):
    """A finished block of the result."""

    out: StagedOutput
    stored: gl.tensor  # blocks so far, this one included
    block: gl.tensor
    line: gl.tensor
    column: gl.tensor
    channel: gl.tensor  # negative if there is no such block yet


@gluon.jit
def load_role(
    sources: GateLastSources, scheduler: Scheduler, next_tile: gl.tensor, SHAPE: gl.constexpr
) -> None:
    WIDTH: gl.constexpr = sources.product.descriptor.block_type.shape[2]
    iteration = 0
    index = 0
    tile = gl.program_id(0)
    while tile < scheduler.tiling.tiles:
        place = locate_tile(tile, scheduler.tiling, WIDTH)
        corner = (place.plane_row, 0, place.plane_offset)
        index = produce_blocks(sources.product, index, corner, 1, SHAPE.h_blocks)
        push_tile(scheduler, iteration, tile, WIDTH)
        index = produce_blocks(sources.x, index, (place.line, place.column, 0), 2, SHAPE.c_blocks)

        weight_index = 0
        for channel in range(0, 64 * SHAPE.c_blocks if iteration == 0 else 0, 64):
            weight_index = produce_blocks(sources.gate_weights, weight_index, (channel, 0), 1, SHAPE.c_blocks)
            weight_index = produce_blocks(
                sources.output_weights, weight_index, (channel, 0), 1, SHAPE.h_blocks
            )
        iteration += 1
        tile = draw_tile(next_tile)
    push_tile(scheduler, iteration, tile, WIDTH)  # This tells the other role to stop.


@gluon.jit
def read_product(source: NormInput, BLOCK: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    """A block of the product, in its true size. The last block frees them all."""
    RELEASE: gl.constexpr = SHAPE.h_blocks if SHAPE.h_blocks == BLOCK + 1 else 0
    values = consume_block(source.ring, source.first + BLOCK, True, RELEASE)
    return values * (channel_row(source.affine, PRODUCT_SCALE * SHAPE.h_blocks + BLOCK) * source.scale)


@gluon.jit
def read_x(source: NormInput, BLOCK: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    """A block of x. The last block frees them all, unless they are the residual."""
    RELEASE: gl.constexpr = SHAPE.c_blocks if SHAPE.c_blocks == BLOCK + 1 and not SHAPE.residual else 0
    return consume_pairs(source.ring, source.first + BLOCK * SHAPE.x_stages, RELEASE)


@gluon.jit
def normalise_tile(source: NormInput, eps: gl.tensor, PRODUCT: gl.constexpr, SHAPE: gl.constexpr) -> gl.tuple:
    """Read a tile, and return its norm as operands. Each block is summed before the next is waited for."""
    BLOCKS: gl.constexpr = SHAPE.h_blocks if PRODUCT else SHAPE.c_blocks
    GAMMA: gl.constexpr = PRODUCT_GAMMA if PRODUCT else INPUT_GAMMA
    BETA: gl.constexpr = PRODUCT_BETA if PRODUCT else INPUT_BETA
    sums = gl.zeros([16 * gl.num_warps(), 8], gl.float32, mma_layout(8, gl.num_warps()))
    squares = sums
    centred: gl.tuple = ()
    for block in gl.static_range(BLOCKS):
        values = read_product(source, block, SHAPE) if PRODUCT else read_x(source, block, SHAPE)
        if block == 0:
            pivot = find_pivot(values)
        centred = centred + (values - pivot,)
        sums, squares = add_to_sums(sums, squares, centred[block])
    stats = stats_of_sums(row_totals(sums), row_totals(squares), eps, 64 * BLOCKS)
    operands: gl.tuple = ()
    for block in gl.static_range(BLOCKS):
        gamma = channel_row(source.affine, GAMMA * BLOCKS + block)
        beta = channel_row(source.affine, BETA * BLOCKS + block)
        normed = apply_norm(centred[block], stats, gamma, beta).to(gl.float16)
        operands = operands + (as_operand(materialise(normed)),)
    return operands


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
def gate_last_role(
    out: StagedOutput,
    rings: GateLastRings,
    tables: GateLastTables,
    dropout: DropoutMask,  # or ()
    columns: gl.tensor,
    eps: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    hopper.async_copy.wait_group(0)
    sync_warps()  # Each thread copied a part of the tables.
    stored = 0
    iteration = 0
    index = 0
    tile = pop_tile(rings.queue, 0)
    while tile.line >= 0:
        # Positions in the padding may hold anything. Each row keeps to itself, and the store clips those.
        product = NormInput(rings.planes, index, tables.product_affine, tile.mask_scale * tile.mask_scale)
        z = normalise_tile(product, eps, PRODUCT=True, SHAPE=SHAPE)
        x_index = index + SHAPE.h_blocks
        x = normalise_tile(
            NormInput(rings.x, x_index, tables.input_affine, ()), eps, PRODUCT=False, SHAPE=SHAPE
        )
        index = x_index + SHAPE.c_blocks * SHAPE.x_stages

        if SHAPE.dropout_width:
            dropout_rows = find_dropout(
                dropout, tile.line, tile.column, columns, SHAPE.dropout_width, SHAPE.dropout_vector
            )
        if SHAPE.dropout_width == 1:
            factors = gl.load(dropout_rows)
        arriving = iteration == 0
        weight_index = 0
        result = gl.zeros([16 * gl.num_warps(), 64], out.staging.dtype, mma_layout(64, gl.num_warps()))
        for c_block in range(SHAPE.c_blocks):
            previous = PendingStore(out, stored, result, tile.line, tile.column, c_block * 64 - 64)
            if SHAPE.dropout_width > 1:  # The factors arrive during the products.
                factors = load_dropout_block(dropout_rows, c_block * 64)
            gate_weights = WeightBlocks(rings.weights, weight_index, arriving)
            logit, previous = multiply_overlapped(x, gate_weights, True, store_previous, previous)
            if SHAPE.biased:
                logit += channel_row(tables.gate_bias, c_block)
            logits = quarters(logit)

            output_weights = WeightBlocks(rings.weights, weight_index + SHAPE.gate_stages, arriving)
            update, gates = multiply_overlapped(z, output_weights, True, apply_sigmoid, logits)
            stored += 1
            weight_index = weight_index + SHAPE.gate_stages + SHAPE.output_stages
            update *= channel_row(tables.output_affine, OUTPUT_SCALE * SHAPE.c_blocks + c_block)
            if SHAPE.biased:
                update += channel_row(tables.output_affine, OUTPUT_BIAS * SHAPE.c_blocks + c_block)
            update *= join_quarters(gates)

            if SHAPE.dropout_vector == 8:
                factors = from_vectors_of_8(factors)
            if SHAPE.dropout_width:
                update *= factors.to(gl.float32)
            if SHAPE.residual:
                update += consume_pairs(rings.x, x_index + c_block * SHAPE.x_stages)
            result = update.to(result.dtype)
        store_pending(PendingStore(out, stored, result, tile.line, tile.column, SHAPE.c_blocks * 64 - 64))
        iteration += 1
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
    # The layer
    eps: gl.float32,
    FINISH_SHAPE: gl.constexpr,
    # The dropout mask's layout
    dropout_batch_step: gl.int32,
    dropout_row_step: gl.int32,
    dropout_column_step: gl.int32,
) -> None:
    SHAPE: gl.constexpr = as_constants(FinishShape, FINISH_SHAPE)
    queue = make_ring(allocate_messages(2), CONSUMERS=1)
    plane_ring = make_ring(allocate_blocks(product, SHAPE.stages), CONSUMERS=1)  # [64 channels, positions]
    x_ring = view_ring(plane_ring, x)  # [positions, 64 channels, or 32 in float32]
    WEIGHT_STAGES: gl.constexpr = SHAPE.c_blocks * (SHAPE.gate_stages + SHAPE.output_stages)
    weight_ring = make_ring(allocate_blocks(weights, WEIGHT_STAGES), CONSUMERS=1)  # [64, 128]
    end_prologue()

    OUTPUT_ROWS: gl.constexpr = (OUTPUT_BIAS if SHAPE.biased else OUTPUT_SCALE) + 1
    tables = GateLastTables(
        input_affine=request_table(input_affine, (INPUT_BETA + 1) * SHAPE.c_blocks, 64),
        gate_bias=request_table(gate_bias, SHAPE.c_blocks, 64) if SHAPE.biased else (),
        product_affine=request_table(product_affine, (PRODUCT_BETA + 1) * SHAPE.h_blocks, 64),
        output_affine=request_table(output_affine, OUTPUT_ROWS * SHAPE.c_blocks, 64),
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
            (gate_last_role, (out, rings, tables, dropout_mask, columns, eps, SHAPE)),
            (load_role, (sources, scheduler, next_tile, SHAPE)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )
