"""Blocks on their way through shared memory: barriers, rings of stages, tables and staged stores."""

from typing import NamedTuple

from trimul.kernels.common import Place, locate, pdl_wait
from trimul.kernels.hopper.gluon import (
    TMA,
    Smem,
    async_load,
    gl,
    gluon,
    hopper,
    sync_warps,
    tma_load,
    tma_store,
)


class Tiling(NamedTuple):
    """The window of x that a kernel covers, as tiles of positions."""

    n: gl.tensor
    rows: gl.tensor
    columns: gl.tensor
    tiles: gl.tensor
    row_step: gl.tensor  # Not 0 if the planes keep each channel whole, as one long row for a descriptor.


class Ring(NamedTuple):
    """A pipeline. Its producer and each consumer count its blocks with a *pipeline index*, and miss none."""

    stages: Smem
    full: Smem  # a barrier for each stage, on which the producer arrives
    empty: Smem  # and one on which the consumers arrive


class Stage(NamedTuple):
    block: Smem
    done: Smem  # the barrier on which to arrive when done with the block


class StagedOutput(NamedTuple):
    descriptor: TMA
    staging: Smem  # blocks that wait for the TMA to store them


@gluon.jit
def locate_tile(tile: gl.tensor, tiling: Tiling, WIDTH: gl.constexpr = 64) -> Place:
    """`locate`, with the place in the planes as a descriptor sees it."""
    place = locate(tile, tiling.rows, tiling.columns, WIDTH)
    return Place(
        line=place.line,
        column=place.column,
        plane_row=place.plane_row * (tiling.row_step == 0),
        plane_offset=place.plane_offset + place.plane_row * tiling.row_step,
    )


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Smem:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], hopper.mbarrier.MBarrierLayout())
    for index in range(COUNT):
        hopper.mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def end_prologue() -> None:
    """Call it once the barriers are made, and before touching anything that an earlier kernel wrote."""
    hopper.fence_async_shared()  # The TMA must see the barriers initialised.
    pdl_wait()


@gluon.jit
def arrive(barrier: Smem) -> None:
    sync_warps()  # One thread arrives for all of the role's warps.
    hopper.mbarrier.arrive(barrier)


@gluon.jit
def allocate_blocks(like: TMA, COUNT: gl.constexpr) -> Smem:
    return gl.allocate_shared_memory(like.dtype, [COUNT] + like.block_type.shape, like.layout)


@gluon.jit
def allocate_messages(COUNT: gl.constexpr) -> Smem:
    """A message is three int32 values that one warp hands to other roles."""
    return gl.allocate_shared_memory(gl.int32, [COUNT, 4], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def write_message(message: Smem, a: gl.tensor, b: gl.tensor, c: gl.tensor) -> None:
    index = gl.arange(0, 4, gl.BlockedLayout([1], [32], [1], [0]))
    message.store(gl.where(index == 0, a, gl.where(index == 1, b, c)))


@gluon.jit
def read_message(message: Smem) -> gl.tuple:
    index = gl.arange(0, 4, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    numbers = message.load(index.type.layout)
    return [gl.sum(gl.where(index == wanted, numbers, 0), 0) for wanted in (0, 1, 2)]


@gluon.jit
def make_ring(stages: Smem, CONSUMERS: gl.constexpr) -> Ring:
    return Ring(stages, make_barriers(stages.shape[0], 1), make_barriers(stages.shape[0], CONSUMERS))


@gluon.jit
def wait_for_stage(ring: Ring, index: gl.tensor, PRODUCER: gl.constexpr) -> Stage:
    index &= 0x7FFFFFFF  # Dividing is quicker when the compiler can see that it is not negative.
    stage = index % ring.stages.shape[0]
    phase = index // ring.stages.shape[0] & 1
    if PRODUCER:
        hopper.mbarrier.wait(ring.empty.index(stage), phase ^ 1)
        return Stage(ring.stages.index(stage), ring.full.index(stage))
    else:
        hopper.mbarrier.wait(ring.full.index(stage), phase)
        return Stage(ring.stages.index(stage), ring.empty.index(stage))


@gluon.jit
def producer_acquire(ring: Ring, index: gl.tensor) -> Stage:
    return wait_for_stage(ring, index, PRODUCER=True)


@gluon.jit
def consumer_wait(ring: Ring, index: gl.tensor) -> Stage:
    return wait_for_stage(ring, index, PRODUCER=False)


@gluon.jit
def consumer_release(ring: Ring, index: gl.tensor, COUNT: gl.constexpr = 1) -> None:
    """Free COUNT stages, from that of `index` on."""
    sync_warps()  # One thread arrives for all of the role's warps.
    for later in gl.static_range(COUNT):
        hopper.mbarrier.arrive(ring.empty.index(((index + later) & 0x7FFFFFFF) % ring.stages.shape[0]))


@gluon.jit
def produce_block(ring: Ring, index: gl.tensor, source: TMA, corner: gl.tuple) -> None:
    stage = producer_acquire(ring, index)
    hopper.mbarrier.expect(stage.done, source.block_type.nbytes)
    tma_load(source, corner, stage.done, stage.block)


@gluon.jit
def table_slots(LENGTH: gl.constexpr) -> gl.tensor:
    return gl.arange(0, LENGTH, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def gather_table(first_row: gl.tensor, ROWS: gl.constexpr) -> Smem:
    """As `request_table`, from a pointer for each of the first row's `table_slots`."""
    LENGTH: gl.constexpr = first_row.shape[0]
    table = gl.allocate_shared_memory(gl.float32, [ROWS, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for row in range(ROWS):
        async_load(table.index(row), first_row + row * LENGTH)
    hopper.async_copy.commit_group()
    return table


@gluon.jit
def request_table(source: gl.tensor, ROWS: gl.constexpr, LENGTH: gl.constexpr) -> Smem:
    """Start copying a float32 [ROWS, LENGTH] table to shared memory, with cp.async."""
    return gather_table(source + table_slots(LENGTH), ROWS)


@gluon.jit
def store_block(
    out: StagedOutput, stored: gl.tensor, values: gl.tensor, corner: gl.tuple, TRANSPOSE: gl.constexpr
) -> gl.tensor:
    """Send a block of values out through the next staging block. `stored` counts them, and is returned."""
    STAGING: gl.constexpr = out.staging.shape[0]
    values = values.to(out.staging.dtype)
    block = out.staging.index(stored % STAGING)
    hopper.tma.store_wait(STAGING - 1)
    sync_warps()  # Only the thread that issued the block's last store knows that it has been read.
    if TRANSPOSE:
        block.reshape([64, 64]).permute((1, 0)).store(values)
    else:
        block.reshape(values.shape).store(values)
    hopper.fence_async_shared()  # The TMA must see every warp's writes.
    sync_warps()
    tma_store(out.descriptor, corner, block)
    return stored + 1
