"""What both finishes share: the queue of tiles, and reading their blocks.

Tiles are runs of 64 positions for each warpgroup. They are drawn from a counter, so that the whole GPU moves
through memory in order. The warpgroups are one role, since a second copy of its code would not fit the cache.
"""

from trimul.kernels.hopper.arithmetic import halves, mma_layout, widen
from trimul.kernels.hopper.gluon import gl, gluon, hopper
from trimul.kernels.hopper.memory import (
    await_stage,
    fill,
    locate_tile,
    read_numbers,
    release,
    signal,
    write_numbers,
)


@gluon.jit
def push(work: gl.tuple, iteration: gl.tensor, tile: gl.tensor, WIDTH: gl.constexpr) -> None:
    """Queue a tile's line, which is -1 past the last, its column and its mask's scale."""
    queue, sizes, mask_scale = work
    line, column, _, _ = locate_tile(tile, sizes, WIDTH)
    scale = gl.load(mask_scale + line // sizes[1], tile < sizes[3]).to(gl.int32, bitcast=True)
    stage, ready = await_stage(queue, iteration, False)
    write_numbers(stage, line if tile < sizes[3] else -1, column, scale)
    signal(ready)


@gluon.jit
def pop(queue: gl.tuple, iteration: gl.tensor) -> gl.tuple:
    stage, empty = await_stage(queue, iteration, True)
    line, column, scale = read_numbers(stage)
    signal(empty)
    return line, column, scale.to(gl.float32, bitcast=True)


@gluon.jit
def feed(
    source: gl.tuple, use: gl.tensor, corner: gl.tuple, AXIS: gl.constexpr, COUNT: gl.constexpr
) -> gl.tensor:
    """Load COUNT times 64 along an axis, from a descriptor into its ring."""
    for first in range(corner[AXIS], corner[AXIS] + 64 * COUNT, source[0].block_type.shape[AXIS]):
        fill(source[1], use, source[0], corner[:AXIS] + (first,) + corner[AXIS + 1 :])
        use += 1
    return use


@gluon.jit
def take(ring: gl.tuple, use: gl.tensor, PLANES: gl.constexpr, RELEASE: gl.constexpr = 1) -> gl.tensor:
    """A ring's `use`-th block, as float32 [positions, channels]. Then it frees the last RELEASE blocks."""
    stage = await_stage(ring, use, True)[0]
    block = stage.reshape([stage.shape[1], stage.shape[2]])
    block = block.permute((1, 0)) if PLANES else block
    values = block.load(mma_layout(block.shape[1], gl.num_warps()))
    if RELEASE:
        hopper.fence_async_shared()  # Otherwise the copy engine can refill a stage before a slow read of it.
        release(ring, use + 1 - RELEASE, RELEASE)
    return widen(values)


@gluon.jit
def across(table: gl.shared_memory_descriptor, row: gl.tensor) -> gl.tensor:
    return table.index(row).load(gl.SliceLayout(0, mma_layout(64, gl.num_warps())))[None, :]


@gluon.jit
def find_origin(block: gl.tensor) -> gl.tensor:
    """Each row's mean, [positions, 1]. Summed in pairs, equal values have an exact one."""
    sums = block
    for _ in gl.static_range(3):
        first, second = halves(sums)
        sums = first + second
    return gl.convert_layout(gl.sum(sums, 1)[:, None] * (1.0 / 64), block.type.layout, True)


@gluon.jit
def as_operand(block: gl.tensor) -> gl.tensor:
    return gl.convert_layout(block.to(gl.float16), gl.DotOperandLayout(0, block.type.layout, 2), True)
