"""The linear layers after a norm and then the norm, differentiated in one persistent kernel.

    dlinear, then normed rows and any dresidual -> load (1 warp) -> [ring] -> gradient -> [staging] -> dsource
    weights -> load (1 warp) -> [ring] ------------------------------------------^

Two warpgroups take a tile of 64 positions each, with a ring of their own, and share the weights. A whole row
of the norm's gradient stays in the accumulator, which limits the width to 256.
"""

from typing import NamedTuple

from trimul.kernels.hopper.arithmetic import halves, materialise, mma_layout
from trimul.kernels.hopper.gate_last import (
    as_constants,
    consume_pairs,
    eighths,
    row_totals,
    store_pairs,
    view_ring,
)
from trimul.kernels.hopper.gluon import TMA, Smem, gl, gluon, hopper
from trimul.kernels.hopper.memory import (
    Ring,
    StagedOutput,
    Tiling,
    allocate_blocks,
    consumer_release,
    consumer_wait,
    end_prologue,
    locate_tile,
    make_ring,
    produce_block,
    request_table,
    store_block,
)
from trimul.kernels.hopper.tiles import Source, channel_row, consume_block, produce_blocks


class NormShape(NamedTuple):
    """What is compiled in. A block is 64 channels wide."""

    product: bool  # The norm's source is the product, in planes. Otherwise it is x.
    blocks: int  # of the norm's width
    output_blocks: int  # of the linear layers together
    stages: int  # of each warpgroup's ring: at least `blocks`
    weight_stages: int
    staging: int


class NormSources(NamedTuple):
    dlinear: TMA
    normed: TMA
    dresidual: TMA  # or ()


class NormRings(NamedTuple):
    """What one warpgroup consumes."""

    weights: Ring
    own: Ring
    dresidual: Ring  # a view of its own stages, or ()


class NormTables(NamedTuple):
    shift: Smem  # a row for each block
    rstd: gl.tensor


@gluon.jit
def pairs_of_tiles(tiling: Tiling) -> gl.tensor:
    return (tiling.tiles + 1) // 2


@gluon.jit
def own_tile(pair: gl.tensor, tiling: Tiling, WARPGROUP: gl.constexpr) -> gl.tensor:
    """If the last pair lacks a tile, both warpgroups write the same values to the other."""
    return gl.minimum(2 * pair + WARPGROUP, tiling.tiles - 1)


@gluon.jit
def load_weights_role(weights: TMA, ring: Ring, tiling: Tiling, SHAPE: gl.constexpr) -> None:
    index = 0
    for _ in range(gl.program_id(0), pairs_of_tiles(tiling), gl.num_programs(0)):
        for block in range(SHAPE.output_blocks):
            produce_block(ring, index, weights, (block * 64, 0))
            index += 1


@gluon.jit
def load_tiles_role(
    sources: NormSources, rings: NormRings, tiling: Tiling, WARPGROUP: gl.constexpr, SHAPE: gl.constexpr
) -> None:
    index = 0
    for pair in range(gl.program_id(0), pairs_of_tiles(tiling), gl.num_programs(0)):
        tile = own_tile(pair, tiling, WARPGROUP)
        dlinear = Source(sources.dlinear, rings.own)
        index = produce_blocks(dlinear, index, (0, 0, tile * 64), 1, SHAPE.output_blocks)
        index = produce_blocks(Source(sources.normed, rings.own), index, (0, tile * 64, 0), 2, SHAPE.blocks)
        if len(rings.dresidual):
            place = locate_tile(tile, tiling)
            dresidual = Source(sources.dresidual, rings.dresidual)
            index = produce_blocks(dresidual, index, (place.line, place.column, 0), 2, SHAPE.blocks)


@gluon.jit
def split_blocks(values: gl.tensor) -> gl.tuple:
    if values.shape[1] == 64:
        return (values,)
    else:
        first, second = halves(values)
        return split_blocks(first) + split_blocks(second)


@gluon.jit
def multiply_dlinear(
    rings: NormRings, first: gl.tensor, first_weight: gl.tensor, BLOCKS: gl.constexpr
) -> gl.tuple:
    """The gradient of the norm's output, in blocks, from the rings' next BLOCKS stages."""
    SPAN: gl.constexpr = rings.weights.stages.shape[2]
    acc = hopper.warpgroup_mma_init(gl.zeros([64, SPAN], gl.float32, mma_layout(SPAN)))
    for block in range(BLOCKS):
        dlinear = consumer_wait(rings.own, first + block).block.reshape([64, 64])
        weight = consumer_wait(rings.weights, first_weight + block).block
        acc = hopper.warpgroup_mma(dlinear.permute((1, 0)), weight, acc, is_async=True)
        hopper.warpgroup_mma_wait(1, (acc,))  # The stages before have then been read.
        if block > 0:
            consumer_release(rings.own, first + block - 1)
            consumer_release(rings.weights, first_weight + block - 1)
    dnormed = hopper.warpgroup_mma_wait(0, (acc,))
    consumer_release(rings.own, first + BLOCKS - 1)
    consumer_release(rings.weights, first_weight + BLOCKS - 1)
    return split_blocks(dnormed)


@gluon.jit
def through_norm(
    dnormed: gl.tuple, ring: Ring, first: gl.tensor, shift: Smem, rstd: gl.tensor, BLOCKS: gl.constexpr
) -> gl.tuple:
    """The normed rows are read twice from the ring's next BLOCKS stages, since the registers are full."""
    common = gl.zeros([64, 8], gl.float32, mma_layout(8))
    along = common
    for block in gl.static_range(BLOCKS):
        rows = consume_block(ring, first + block, False, RELEASE=0) - channel_row(shift, block)
        grads, products = eighths(dnormed[block]), eighths(dnormed[block] * rows)
        for part in gl.static_range(8):
            common += grads[part]
            along += products[part]
    scale = rstd * (1.0 / (64 * BLOCKS))
    common = (row_totals(common) * scale)[:, None]
    along = (row_totals(along) * scale)[:, None]
    dsource: gl.tuple = ()
    for block in gl.static_range(BLOCKS):
        rows = consume_block(ring, first + block, False) - channel_row(shift, block)
        dsource = dsource + (materialise(dnormed[block] * rstd[:, None] - common - rows * along),)
    return dsource


@gluon.jit
def gradient_role(
    rings: NormRings,
    tables: NormTables,
    out: StagedOutput,
    tiling: Tiling,
    WARPGROUP: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    index = 0
    weight_index = 0
    stored = 0
    for pair in range(gl.program_id(0), pairs_of_tiles(tiling), gl.num_programs(0)):
        tile = own_tile(pair, tiling, WARPGROUP)
        rstd = gl.load(tables.rstd + tile * 64 + gl.arange(0, 64, gl.SliceLayout(1, mma_layout(64))))
        dnormed = multiply_dlinear(rings, index, weight_index, SHAPE.output_blocks)
        index += SHAPE.output_blocks
        weight_index += SHAPE.output_blocks
        dsource = through_norm(dnormed, rings.own, index, tables.shift, rstd, SHAPE.blocks)
        index += SHAPE.blocks

        place = locate_tile(tile, tiling)
        for block in gl.static_range(SHAPE.blocks):
            grad = dsource[block]
            if len(rings.dresidual):
                grad += consume_pairs(rings.dresidual, index)
                index += 64 // rings.dresidual.stages.shape[3]
            if SHAPE.product:
                corner = (place.plane_row, block * 64, place.plane_offset)
                stored = store_block(out, stored, grad, corner, TRANSPOSE=True)
            else:
                stored = store_pairs(out, stored, grad, (place.line, place.column, block * 64))
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit
def make_norm_rings(weights: Ring, normed: TMA, dresidual: TMA, STAGES: gl.constexpr) -> NormRings:
    own = make_ring(allocate_blocks(normed, STAGES), CONSUMERS=1)
    view: gl.tuple = () if dresidual is None else view_ring(own, dresidual)
    return NormRings(weights, own, dresidual=view)


@gluon.jit(do_not_specialize=["n", "tiles", "row_step"])
def source_gradient_hopper_kernel(
    # The linear layers
    dlinear: TMA,  # [output, position]
    weights: TMA,
    # The norm
    normed: TMA,
    dsource: TMA,  # written
    dresidual: TMA,  # what x's gradient gets besides, or None
    # Tables
    shift: gl.tensor,
    rstd: gl.tensor,
    # Tiling
    n: gl.int32,
    tiles: gl.int32,
    row_step: gl.int32,
    NORM_SHAPE: gl.constexpr,
) -> None:
    SHAPE: gl.constexpr = as_constants(NormShape, NORM_SHAPE)
    gl.static_assert(SHAPE.stages >= SHAPE.blocks, "a ring must hold a whole tile of normed rows")
    weight_ring = make_ring(allocate_blocks(weights, SHAPE.weight_stages), CONSUMERS=2)
    first = make_norm_rings(weight_ring, normed, dresidual, SHAPE.stages)
    second = make_norm_rings(weight_ring, normed, dresidual, SHAPE.stages)
    first_out = StagedOutput(dsource, allocate_blocks(dsource, SHAPE.staging))
    second_out = StagedOutput(dsource, allocate_blocks(dsource, SHAPE.staging))
    end_prologue()

    tables = NormTables(request_table(shift, SHAPE.blocks, 64), rstd)
    hopper.async_copy.wait_group(0)
    tiling = Tiling(n, n, n, tiles, row_step)
    sources = NormSources(dlinear, normed, () if dresidual is None else dresidual)
    gl.warp_specialize(
        [
            (gradient_role, (first, tables, first_out, tiling, 0, SHAPE)),
            (gradient_role, (second, tables, second_out, tiling, 1, SHAPE)),
            (load_tiles_role, (sources, first, tiling, 0, SHAPE)),
            (load_tiles_role, (sources, second, tiling, 1, SHAPE)),
            (load_weights_role, (weights, weight_ring, tiling, SHAPE)),
        ],
        worker_num_warps=[4, 1, 1, 1],
        worker_num_regs=[232, 40, 40, 40],
    )
