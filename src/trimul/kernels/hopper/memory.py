"""Blocks on their way through shared memory: barriers and rings."""

from trimul.kernels.common import follow_last_kernel, locate
from trimul.kernels.hopper.gluon import TMA, async_load, gl, gluon, hopper, sync_warps, tma_load, tma_store


@gluon.jit
def locate_tile(tile: gl.tensor, sizes: gl.tuple, WIDTH: gl.constexpr = 64) -> gl.tuple:
    """`locate` for descriptors, which see planes that keep each channel whole as one long row."""
    _, rows, columns, _, row_step = sizes
    line, column, row, offset = locate(tile, rows, columns, WIDTH)
    return line, column, row * (row_step == 0), offset + row * row_step


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], hopper.mbarrier.MBarrierLayout())
    for index in range(COUNT):
        hopper.mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def begin() -> None:
    """Once the barriers are made, and before anything that an earlier kernel wrote is touched."""
    hopper.fence_async_shared()  # The copy engine must see them initialised.
    follow_last_kernel()


@gluon.jit
def signal(barrier: gl.shared_memory_descriptor) -> None:
    sync_warps()  # One thread arrives for all of the role's warps.
    hopper.mbarrier.arrive(barrier)


@gluon.jit
def allocate_blocks(like: TMA, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(like.dtype, [COUNT] + like.block_type.shape, like.layout)


@gluon.jit
def allocate_numbers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [COUNT, 4], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def write_numbers(place: gl.shared_memory_descriptor, a: gl.tensor, b: gl.tensor, c: gl.tensor) -> None:
    index = gl.arange(0, 4, gl.BlockedLayout([1], [32], [1], [0]))
    place.store(gl.where(index == 0, a, gl.where(index == 1, b, c)))


@gluon.jit
def read_numbers(place: gl.shared_memory_descriptor) -> gl.tuple:
    index = gl.arange(0, 4, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    numbers = place.load(index.type.layout)
    return [gl.sum(gl.where(index == wanted, numbers, 0), 0) for wanted in (0, 1, 2)]


@gluon.jit
def make_ring(stages: gl.shared_memory_descriptor, READERS: gl.constexpr) -> gl.tuple:
    """(stages, ready, empty). Every reader must wait for every use of the ring, in order."""
    return stages, make_barriers(stages.shape[0], 1), make_barriers(stages.shape[0], READERS)


@gluon.jit
def await_stage(ring: gl.tuple, use: gl.tensor, FULL: gl.constexpr) -> gl.tuple:
    """The stage of a ring's `use`-th block once it is FULL, or else free; and its other barrier."""
    stages, ready, empty = ring
    use &= 0x7FFFFFFF  # Dividing is quicker when the compiler can see that it is not negative.
    stage, phase = use % stages.shape[0], use // stages.shape[0] & 1
    hopper.mbarrier.wait((ready if FULL else empty).index(stage), phase if FULL else phase ^ 1)
    return stages.index(stage), (empty if FULL else ready).index(stage)


@gluon.jit
def release(ring: gl.tuple, use: gl.tensor, COUNT: gl.constexpr = 1) -> None:
    stages, _, empty = ring
    sync_warps()  # One thread arrives for all of the role's warps.
    for later in gl.static_range(COUNT):
        hopper.mbarrier.arrive(empty.index(((use + later) & 0x7FFFFFFF) % stages.shape[0]))


@gluon.jit
def fill(ring: gl.tuple, use: gl.tensor, source: TMA, corner: gl.tuple) -> None:
    stage, ready = await_stage(ring, use, False)
    hopper.mbarrier.expect(ready, source.block_type.nbytes)
    tma_load(source, corner, ready, stage)


@gluon.jit
def request_vectors(
    source: gl.tensor, COUNT: gl.constexpr, LENGTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Start copying a float32 [COUNT, LENGTH] table to shared memory."""
    table = gl.allocate_shared_memory(gl.float32, [COUNT, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    source += gl.arange(0, LENGTH, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    for row in range(COUNT):
        async_load(table.index(row), source + row * LENGTH)
    hopper.async_copy.commit_group()
    return table


@gluon.jit
def store_block(
    out: gl.tuple, stored: gl.tensor, values: gl.tensor, corner: gl.tuple, TRANSPOSE: gl.constexpr
) -> gl.tensor:
    """Send a block of values out through the next staging block. `stored` counts them, and is returned."""
    target, staging = out
    values, block = values.to(staging.dtype), staging.index(stored % staging.shape[0])
    hopper.tma.store_wait(staging.shape[0] - 1)
    sync_warps()  # Only the thread that issued the block's last store knows that it has been read.
    (block.reshape([64, 64]).permute((1, 0)) if TRANSPOSE else block.reshape(values.shape)).store(values)
    hopper.fence_async_shared()  # The copy engine must see every warp's writes.
    sync_warps()
    tma_store(target, corner, block)
    return stored + 1
