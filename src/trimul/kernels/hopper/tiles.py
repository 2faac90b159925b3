"""What the finishes share: the queue of tiles, and the loading and reading of their blocks.

Tiles are runs of 64 positions for each warpgroup. They are drawn from a counter, so that the whole GPU moves
through memory in order. Except in the wide finish, the warpgroups are one role, since a second copy of the
code would not fit the cache.
"""

from typing import NamedTuple

from trimul.kernels.hopper.arithmetic import halves, mma_layout, widen
from trimul.kernels.hopper.gluon import TMA, Smem, gl, gluon, hopper
from trimul.kernels.hopper.memory import (
    Ring,
    Tiling,
    arrive,
    consumer_release,
    consumer_wait,
    locate_tile,
    produce_block,
    producer_acquire,
    read_message,
    write_message,
)


class Source(NamedTuple):
    """An array in global memory, and the ring into which its blocks are loaded."""

    descriptor: TMA
    ring: Ring


class Scheduler(NamedTuple):
    """What the producer needs to describe a tile to the consumers."""

    queue: Ring  # of messages, each a QueuedTile
    tiling: Tiling
    mask_scale: gl.tensor


class QueuedTile(NamedTuple):
    line: gl.tensor  # -1 once there are no more tiles
    column: gl.tensor
    mask_scale: gl.tensor


@gluon.jit
def push_tile(scheduler: Scheduler, iteration: gl.tensor, tile: gl.tensor, WIDTH: gl.constexpr) -> None:
    tiling = scheduler.tiling
    place = locate_tile(tile, tiling, WIDTH)
    scale = gl.load(scheduler.mask_scale + place.line // tiling.rows, tile < tiling.tiles)
    scale_bits = scale.to(gl.int32, bitcast=True)
    stage = producer_acquire(scheduler.queue, iteration)
    write_message(stage.block, place.line if tile < tiling.tiles else -1, place.column, scale_bits)
    arrive(stage.done)


@gluon.jit
def pop_tile(queue: Ring, iteration: gl.tensor) -> QueuedTile:
    stage = consumer_wait(queue, iteration)
    line, column, scale_bits = read_message(stage.block)
    arrive(stage.done)
    return QueuedTile(line, column, scale_bits.to(gl.float32, bitcast=True))


@gluon.jit
def draw_tile(next_tile: gl.tensor) -> gl.tensor:
    """A program's first tile is its own number, so the counter deals out those from the last program's on."""
    return gl.num_programs(0) + gl.atomic_add(next_tile, 1, sem="relaxed")


@gluon.jit
def produce_blocks(
    source: Source, index: gl.tensor, corner: gl.tuple, AXIS: gl.constexpr, BLOCKS: gl.constexpr
) -> gl.tensor:
    """Load BLOCKS times 64 along an axis. It returns the next pipeline index."""
    STEP: gl.constexpr = source.descriptor.block_type.shape[AXIS]
    for first in range(corner[AXIS], corner[AXIS] + 64 * BLOCKS, STEP):
        produce_block(source.ring, index, source.descriptor, corner[:AXIS] + (first,) + corner[AXIS + 1 :])
        index += 1
    return index


@gluon.jit
def consume_block(ring: Ring, index: gl.tensor, PLANES: gl.constexpr, RELEASE: gl.constexpr = 1) -> gl.tensor:
    """A block, as float32 [positions, channels]. Then it frees the RELEASE stages that end with this one."""
    stage = consumer_wait(ring, index).block
    block = stage.reshape([stage.shape[1], stage.shape[2]])
    if PLANES:
        block = block.permute((1, 0))
    values = block.load(mma_layout(block.shape[1], gl.num_warps()))
    if RELEASE:
        hopper.fence_async_shared()  # Otherwise the TMA can refill a stage before a slow read of it.
        consumer_release(ring, index + 1 - RELEASE, RELEASE)
    return widen(values)


@gluon.jit
def channel_row(table: Smem, row: gl.tensor) -> gl.tensor:
    """64 values of a table, as [1, channels]."""
    return table.index(row).load(gl.SliceLayout(0, mma_layout(64, gl.num_warps())))[None, :]


@gluon.jit
def find_pivot(block: gl.tensor) -> gl.tensor:
    """Each row's mean, [positions, 1]. It is summed in pairs, so that it is exact for a constant row."""
    sums = block
    for _ in gl.static_range(3):
        first, second = halves(sums)
        sums = first + second
    return gl.convert_layout(gl.sum(sums, 1)[:, None] * (1.0 / 64), block.type.layout, True)


@gluon.jit
def as_operand(block: gl.tensor) -> gl.tensor:
    """A 16-bit block as the left operand of a wgmma, in registers."""
    return gl.convert_layout(block, gl.DotOperandLayout(0, block.type.layout, 2), True)
