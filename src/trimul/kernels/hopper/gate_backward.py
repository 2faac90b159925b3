"""A gated layer, computed again and differentiated as far as its value and logit: a persistent kernel.

    normed rows, then the gradient -> load (1 warp) -> [ring] <--full, empty--> gate -> [staging] -> dlinear

A program has two such pairs of roles, which take tiles of 64 positions in turn. It serves 64 of the layer's
outputs, whose weights are resident. Its neighbours serve the others and read the same rows, from L2.
"""

from typing import NamedTuple

from trimul.kernels.backward.gate import through_gate
from trimul.kernels.common import DROPOUT_STEPS, DropoutMask
from trimul.kernels.hopper.arithmetic import halves, mma_layout
from trimul.kernels.hopper.gate_last import (
    as_constants,
    consume_pairs,
    find_dropout,
    load_dropout_block,
    reinterpret,
    view_ring,
)
from trimul.kernels.hopper.gluon import TMA, Smem, gl, gluon, hopper, tma_load
from trimul.kernels.hopper.memory import (
    Ring,
    StagedOutput,
    Tiling,
    allocate_blocks,
    consumer_release,
    consumer_wait,
    end_prologue,
    locate_tile,
    make_barriers,
    make_ring,
    request_table,
    store_block,
)
from trimul.kernels.hopper.tiles import Source, channel_row, consume_block, produce_blocks


class GateShape(NamedTuple):
    """What is compiled in. A block is 64 channels wide."""

    result: bool  # The value comes from the product, and the gradient is dy. Otherwise it is in planes.
    c_blocks: int
    value_blocks: int  # of the value's inputs
    output_blocks: int
    dropout_width: int  # as in the finish
    stages: int  # of each ring


class GateSources(NamedTuple):
    normed: TMA
    value_normed: TMA
    grads: TMA


class GateLayer(NamedTuple):
    """The program's share of the layer."""

    weights: gl.tuple  # the result's logit's and value's; or an operand's, with both in each block
    loaded: Smem  # their barrier
    logit_bias: Smem
    value_bias: Smem
    scales: Smem  # of an operand's gradient, or ()
    scaled_mask: gl.tensor  # or ()
    dropout: DropoutMask  # or ()
    tiling: Tiling


class GateOutputs(NamedTuple):
    dlogit: TMA
    dvalue: TMA
    bias_partials: gl.tensor


class Share(NamedTuple):
    """What one warpgroup serves."""

    channel: gl.tensor  # the first of its outputs
    split: gl.tensor  # It takes this tile, and every `splits`-th after it.
    splits: gl.tensor


@gluon.jit
def find_share(WARPGROUP: gl.constexpr, SHAPE: gl.constexpr) -> Share:
    return Share(
        channel=gl.program_id(0) % SHAPE.output_blocks * 64,
        split=gl.program_id(0) // SHAPE.output_blocks * 2 + WARPGROUP,
        splits=gl.num_programs(0) // SHAPE.output_blocks * 2,
    )


@gluon.jit
def load_gate_role(
    sources: GateSources, ring: Ring, tiling: Tiling, WARPGROUP: gl.constexpr, SHAPE: gl.constexpr
) -> None:
    share = find_share(WARPGROUP, SHAPE)
    grads = Source(sources.grads, view_ring(ring, sources.grads))
    index = 0
    for tile in range(share.split, tiling.tiles, share.splits):
        index = produce_blocks(Source(sources.normed, ring), index, (0, tile * 64, 0), 2, SHAPE.c_blocks)
        place = locate_tile(tile, tiling)
        if SHAPE.result:
            value_normed = Source(sources.value_normed, ring)
            index = produce_blocks(value_normed, index, (0, tile * 64, 0), 2, SHAPE.value_blocks)
            index = produce_blocks(grads, index, (place.line, place.column, share.channel), 2, 1)
        else:
            index = produce_blocks(grads, index, (place.plane_row, share.channel, place.plane_offset), 1, 1)


@gluon.jit
def multiply_rows(ring: Ring, first: gl.tensor, weights: Smem) -> gl.tensor:
    """The ring's next blocks, by as many blocks of [outputs, 64]."""
    BLOCKS: gl.constexpr = weights.shape[0]
    OUTPUTS: gl.constexpr = weights.shape[1]
    acc = hopper.warpgroup_mma_init(gl.zeros([64, OUTPUTS], gl.float32, mma_layout(OUTPUTS)))
    for block in range(BLOCKS):  # Unrolled, every weight's address would take registers.
        rows = consumer_wait(ring, first + block).block.reshape([64, 64])
        acc = hopper.warpgroup_mma(rows, weights.index(block).permute((1, 0)), acc, is_async=True)
        hopper.warpgroup_mma_wait(1, (acc,))  # The stage before has then been read.
        if block > 0:
            consumer_release(ring, first + block - 1)
    product = hopper.warpgroup_mma_wait(0, (acc,))
    consumer_release(ring, first + BLOCKS - 1)
    return product


@gluon.jit
def add_row_pairs(values: gl.tensor) -> gl.tensor:
    """As [warps, 8, 64]. A thread holds two rows of an accumulator, 8 apart, so no value leaves it."""
    return gl.sum(values.reshape([4, 2, 8, 64]), 1)


@gluon.jit
def store_column_sums(target: gl.tensor, sums: gl.tensor) -> None:
    totals = gl.sum(gl.sum(sums, 1), 0)
    gl.store(target + gl.arange(0, 64, totals.type.layout), totals)


@gluon.jit
def gate_role(
    layer: GateLayer,
    outputs: GateOutputs,
    ring: Ring,
    grads: Ring,  # a view of the same stages
    staging: Smem,
    WARPGROUP: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    share = find_share(WARPGROUP, SHAPE)
    logit_sums = add_row_pairs(gl.zeros([64, 64], gl.float32, mma_layout(64)))
    value_sums = logit_sums
    index = 0
    stored = 0
    hopper.mbarrier.wait(layer.loaded, 0)
    for tile in range(share.split, layer.tiling.tiles, share.splits):
        if SHAPE.result:
            if SHAPE.dropout_width:  # It arrives during the products.
                place = locate_tile(tile, layer.tiling)
                columns = layer.tiling.columns
                rows = find_dropout(layer.dropout, place.line, place.column, columns, SHAPE.dropout_width)
                factors = (
                    load_dropout_block(rows, share.channel) if SHAPE.dropout_width > 1 else gl.load(rows)
                )
            logit = multiply_rows(ring, index, layer.weights[0])
            index += SHAPE.c_blocks
            value = multiply_rows(ring, index, layer.weights[1])
            index += SHAPE.value_blocks
            grad = consume_pairs(grads, index)
            index += 64 // grads.stages.shape[3]
            if SHAPE.dropout_width:
                grad *= factors.to(gl.float32)
        else:
            positions = tile * 64 + gl.arange(0, 64, gl.SliceLayout(1, mma_layout(64)))
            mask = gl.load(layer.scaled_mask + positions)[:, None]
            logit, value = halves(multiply_rows(ring, index, layer.weights[0]))
            index += SHAPE.c_blocks
            grad = gl.where(
                mask == 0, 0.0, consume_block(grads, index, True)
            )  # The padding may hold anything.
            index += 1
            grad = grad * mask * channel_row(layer.scales, 0)

        logit += channel_row(layer.logit_bias, 0)
        value += channel_row(layer.value_bias, 0)
        dlogit, dvalue = through_gate(grad, logit, value)
        logit_sums += add_row_pairs(dlogit)
        value_sums += add_row_pairs(dvalue)
        corner = (share.channel, tile * 64)
        stored = store_block(StagedOutput(outputs.dlogit, staging), stored, dlogit, corner, TRANSPOSE=True)
        stored = store_block(StagedOutput(outputs.dvalue, staging), stored, dvalue, corner, TRANSPOSE=True)

    OUTPUTS: gl.constexpr = 64 * SHAPE.output_blocks
    partials = outputs.bias_partials + share.split * 2 * OUTPUTS + share.channel
    store_column_sums(partials, logit_sums)
    store_column_sums(partials + OUTPUTS, value_sums)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit
def request_weights(
    logit: TMA, value: TMA, channel: gl.tensor, loaded: Smem, SHAPE: gl.constexpr
) -> gl.tuple:
    """Start loading those of 64 outputs, as `GateLayer` has them."""
    hopper.mbarrier.expect(loaded, (SHAPE.c_blocks + SHAPE.value_blocks) * logit.block_type.nbytes)
    if SHAPE.result:
        of_logit = allocate_blocks(logit, SHAPE.c_blocks)
        of_value = allocate_blocks(value, SHAPE.value_blocks)
        for block in range(SHAPE.c_blocks):
            tma_load(logit, (channel, block * 64), loaded, of_logit.index(block))
        for block in range(SHAPE.value_blocks):
            tma_load(value, (channel, block * 64), loaded, of_value.index(block))
        return of_logit, of_value
    else:
        both = allocate_blocks(logit, 2 * SHAPE.c_blocks)
        for block in range(SHAPE.c_blocks):
            tma_load(logit, (channel, block * 64), loaded, both.index(2 * block))
            tma_load(value, (channel, block * 64), loaded, both.index(2 * block + 1))
        return (reinterpret(both, logit.dtype, [SHAPE.c_blocks, 128, 64], logit.layout),)


@gluon.jit(do_not_specialize=["n", "tiles", "row_step", *DROPOUT_STEPS])
def gate_backward_hopper_kernel(
    # The layer's inputs and weights
    normed: TMA,
    value_normed: TMA,
    logit_weights: TMA,
    value_weights: TMA,
    # Its output's gradient: dy for the result, and otherwise planes
    grads: TMA,
    # Written, as [channel, position]
    dlogit: TMA,
    dvalue: TMA,
    bias_partials: gl.tensor,  # [split, the logit's and then the value's]
    # Tables
    bias: gl.tensor,
    scales: gl.tensor,  # for an operand
    scaled_mask: gl.tensor,  # for an operand
    dropout: gl.tensor,  # of the result, or None
    # Tiling
    n: gl.int32,
    tiles: gl.int32,
    row_step: gl.int32,
    # The dropout mask's layout
    dropout_batch_step: gl.int32,
    dropout_row_step: gl.int32,
    dropout_column_step: gl.int32,
    GATE_SHAPE: gl.constexpr,
) -> None:
    SHAPE: gl.constexpr = as_constants(GateShape, GATE_SHAPE)
    loaded = make_barriers(1, ARRIVALS=1).index(0)
    first_ring = make_ring(allocate_blocks(normed, SHAPE.stages), CONSUMERS=1)
    second_ring = make_ring(allocate_blocks(normed, SHAPE.stages), CONSUMERS=1)
    first_staging = allocate_blocks(dlogit, 2)
    second_staging = allocate_blocks(dlogit, 2)
    end_prologue()

    channel = find_share(0, SHAPE).channel
    weights = request_weights(logit_weights, value_weights, channel, loaded, SHAPE)
    tiling = Tiling(n, n, n, tiles, row_step)
    dropout_mask: gl.tuple = ()
    if dropout is not None:
        dropout_mask = DropoutMask(dropout, dropout_batch_step, dropout_row_step, dropout_column_step, n)
    layer = GateLayer(
        weights=weights,
        loaded=loaded,
        logit_bias=request_table(bias + channel, 1, 64),
        value_bias=request_table(bias + 64 * SHAPE.output_blocks + channel, 1, 64),
        scales=() if SHAPE.result else request_table(scales + channel, 1, 64),
        scaled_mask=() if SHAPE.result else scaled_mask,
        dropout=dropout_mask,
        tiling=tiling,
    )
    hopper.async_copy.wait_group(0)
    sources = GateSources(normed, value_normed, grads)
    outputs = GateOutputs(dlogit, dvalue, bias_partials)
    gl.warp_specialize(
        [
            (gate_role, (layer, outputs, first_ring, view_ring(first_ring, grads), first_staging, 0, SHAPE)),
            (
                gate_role,
                (layer, outputs, second_ring, view_ring(second_ring, grads), second_staging, 1, SHAPE),
            ),
            (load_gate_role, (sources, first_ring, tiling, 0, SHAPE)),
            (load_gate_role, (sources, second_ring, tiling, 1, SHAPE)),
        ],
        worker_num_warps=[4, 1, 1],
        worker_num_regs=[232, 40, 40],
    )
