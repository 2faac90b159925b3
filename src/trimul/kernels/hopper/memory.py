"""How the Hopper kernels move blocks through shared memory: barriers, rings and descriptors."""

import math
from collections.abc import Sequence

import torch

from trimul.kernels.hopper.gluon import TensorDescriptor, gl, gluon, hopper, sync_warps, tma_load, tma_store
from trimul.launch import Descriptor, Pointer
from trimul.problem import Planes


@gluon.jit
def await_last_kernel() -> None:
    """A kernel launched with `launch_pdl` may start while the one before it is ending."""
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def admit_next_kernel() -> None:
    """Let such a kernel have each processor as soon as this one leaves it."""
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
def make_ring(slots: gl.shared_memory_descriptor, READERS: gl.constexpr) -> gl.tuple:
    """(slots, ready, empty). Every reader must wait for every use of the ring, in order."""
    return slots, make_barriers(slots.shape[0], 1), make_barriers(slots.shape[0], READERS)


@gluon.jit
def place_in_ring(use: gl.tensor, SLOTS: gl.constexpr) -> gl.tuple:
    use &= 0x7FFFFFFF  # Dividing is quicker when the compiler can see that it is not negative.
    return use % SLOTS, use // SLOTS & 1


@gluon.jit
def await_empty(ring: gl.tuple, use: gl.tensor) -> gl.tuple:
    """The slot for a ring's `use`-th block once it is free, and the barrier that says that it is full."""
    slots, ready, empty = ring
    slot, phase = place_in_ring(use, slots.shape[0])
    hopper.mbarrier.wait(empty.index(slot), phase ^ 1)
    return slots.index(slot), ready.index(slot)


@gluon.jit
def await_ready(ring: gl.tuple, use: gl.tensor) -> gl.tuple:
    """The slot of a ring's `use`-th block once it is full, and the barrier that says that it is free."""
    slots, ready, empty = ring
    slot, phase = place_in_ring(use, slots.shape[0])
    hopper.mbarrier.wait(ready.index(slot), phase)
    return slots.index(slot), empty.index(slot)


@gluon.jit
def fill(ring: gl.tuple, use: gl.tensor, source: hopper.tma.tensor_descriptor, corner: gl.tuple) -> None:
    slot, ready = await_empty(ring, use)
    hopper.mbarrier.expect(ready, source.block_type.nbytes)
    tma_load(source, corner, ready, slot)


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


def describe(
    start: Pointer, shape: Sequence[int], block: Sequence[int], strides: Sequence[int] | None = None
) -> Descriptor:
    """The array at `start`, contiguous unless it has `strides`, moved in swizzled blocks."""
    steps = list(strides or (math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def build(base: torch.Tensor) -> TensorDescriptor:
        layout = gl.NVMMASharedLayout(128, 8 * base.element_size(), len(shape))
        return TensorDescriptor(base, list(shape), steps, list(block), layout)

    return Descriptor(start, build)


def describe_planes(start: Pointer, planes: Planes) -> Descriptor:
    return describe(start, planes.shape, (1, 64, 64), planes.strides)
