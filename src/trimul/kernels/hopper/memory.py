"""How the Hopper kernels move blocks through shared memory: barriers and rings."""

from trimul.kernels.hopper.gluon import gl, gluon, hopper, sync_warps, tma_load, tma_store


@gluon.jit
def await_last_kernel() -> None:
    """A kernel launched with `launch_pdl` may start while the one before it is ending."""
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def admit_next_kernel() -> None:
    """Let such a kernel have each SM as soon as this one leaves it."""
    text: gl.constexpr = "griddepcontrol.launch_dependents; // $0"
    gl.inline_asm_elementwise(text, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], hopper.mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        hopper.mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def signal(barrier: gl.shared_memory_descriptor) -> None:
    sync_warps()  # One thread arrives for all of the role's warps.
    hopper.mbarrier.arrive(barrier)


@gluon.jit
def make_ring(stages: gl.shared_memory_descriptor, READERS: gl.constexpr) -> gl.tuple:
    """(stages, ready, empty). Every reader must wait for every use of the ring, in order."""
    return stages, make_barriers(stages.shape[0], 1), make_barriers(stages.shape[0], READERS)


@gluon.jit
def place_in_ring(use: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    use &= 0x7FFFFFFF  # Dividing is quicker when the compiler can see that it is not negative.
    return use % STAGES, use // STAGES & 1


@gluon.jit
def await_empty(ring: gl.tuple, use: gl.tensor) -> gl.tuple:
    """The stage for a ring's `use`-th block once it is free, and the barrier that says that it is full."""
    stages, ready, empty = ring
    stage, phase = place_in_ring(use, stages.shape[0])
    hopper.mbarrier.wait(empty.index(stage), phase ^ 1)
    return stages.index(stage), ready.index(stage)


@gluon.jit
def await_ready(ring: gl.tuple, use: gl.tensor) -> gl.tuple:
    """The stage of a ring's `use`-th block once it is full, and the barrier that says that it is free."""
    stages, ready, empty = ring
    stage, phase = place_in_ring(use, stages.shape[0])
    hopper.mbarrier.wait(ready.index(stage), phase)
    return stages.index(stage), empty.index(stage)


@gluon.jit
def fill(ring: gl.tuple, use: gl.tensor, source: hopper.tma.tensor_descriptor, corner: gl.tuple) -> None:
    stage, ready = await_empty(ring, use)
    hopper.mbarrier.expect(ready, source.block_type.nbytes)
    tma_load(source, corner, ready, stage)


@gluon.jit
def allocate_blocks(like: hopper.tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(like.dtype, [COUNT, 1, 64, 64], like.layout)


@gluon.jit
def load_vectors(source: gl.tensor, COUNT: gl.constexpr, LENGTH: gl.constexpr) -> gl.shared_memory_descriptor:
    """A float32 [COUNT, LENGTH] table in shared memory."""
    table = gl.allocate_shared_memory(gl.float32, [COUNT, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    columns = gl.arange(0, LENGTH, gl.BlockedLayout([1], [32], [4], [0]))
    rows: gl.tuple = ()
    for row in gl.static_range(COUNT):  # All the loads first, so that their latencies overlap.
        rows = rows + (gl.load(source + row * LENGTH + columns),)
    for row in gl.static_range(COUNT):
        table.index(row).store(rows[row])
    return table


@gluon.jit
def store_block(
    target: hopper.tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    stored: gl.tensor,
    values: gl.tensor,
    corner: gl.tuple,
    TRANSPOSE: gl.constexpr,
) -> gl.tensor:
    """Send [64, 64] values out through the next staging block. `stored` counts them, and is returned."""
    values = values.to(staging.dtype)
    block = staging.index(stored % staging.shape[0])
    hopper.tma.store_wait(staging.shape[0] - 1)
    sync_warps()  # Only the thread that issued the block's last store knows that it has been read.
    if TRANSPOSE:
        block.reshape([64, 64]).permute((1, 0)).store(values)
    else:
        block.reshape([64, 64]).store(values)
    hopper.fence_async_shared()  # The copy engine must see every warp's writes.
    sync_warps()
    tma_store(target, corner, block)
    return stored + 1
