"""A gated layer's backward pass on Hopper, for a width of 128: two persistent kernels of one role each.

    x, product -> normalise -> [normed] -> logit, value -> gate -> [dlinear] -> dnormed -> norm -> [staging]
    or normed, for an operand -----^          dy, or planes ---^       '------> the weights' gradients

Two warpgroups take each tile of 64 positions together. The weights stay in shared memory, and their gradients
in half of the registers, which leaves none for a producer warp. So the same warps request an input's next
block as soon as there is room. No request directly follows a wgmma: its barrier would hold one warpgroup
until the tensor cores had taken the other's too.
"""

from typing import NamedTuple

from trimul.kernels.common import DROPOUT_STEPS, PRODUCT_SCALE, DropoutMask, Place, dropout_at
from trimul.kernels.hopper.arithmetic import fast_sigmoid, materialise, mma_layout, unhoisted, widen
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
from trimul.kernels.hopper.memory import (
    Tiling,
    allocate_blocks,
    end_prologue,
    locate_tile,
    make_barriers,
    request_table,
)
from trimul.kernels.pack import TO_LOGIT

BY_OUTPUT = gl.constexpr(mma_layout(64, 8))  # [128 outputs, 64 positions]
BY_POSITION = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 64, 16]))  # [64 positions, 128]
WHOLE_ROWS = gl.constexpr(gl.BlockedLayout([1, 2], [8, 4], [8, 1], [1, 0]))  # the same, a row to 4 threads
COALESCED = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [8, 1], [1, 0]))  # the same, a row to a warp

# The rows of `shifts`
X_SHIFT = gl.constexpr(0)
PRODUCT_SHIFT = gl.constexpr(1)
# The vectors by position that an operand's kernel keeps in shared memory. Each has two stages.
MASK_VECTOR = gl.constexpr(0)
RSTD_VECTOR = gl.constexpr(1)


class Inlet(NamedTuple):
    """A ring whose consumers are its producer too, so that it needs no `empty` barriers."""

    descriptor: TMA
    stages: Smem  # a power of two of them
    full: Smem


class Branches(NamedTuple):
    """Something that a gated layer has two of."""

    logit: gl.tensor | Smem
    value: gl.tensor | Smem


class LayerStorage(NamedTuple):
    weights: Smem  # [2, 128, 128]: the logit's, and then the value's
    biases: Branches
    dlinear: Branches  # each [1, 128 outputs, 64 positions]


class GatedLayer(NamedTuple):
    weights: Branches
    biases: Branches
    dlinear: Branches


@gluon.jit
def make_inlet(source: TMA, STAGES: gl.constexpr) -> Inlet:
    return Inlet(source, allocate_blocks(source, STAGES), make_barriers(STAGES, ARRIVALS=1))


@gluon.jit
def request(inlet: Inlet, index: gl.tensor, corner: gl.tuple, wanted: gl.tensor) -> None:
    stage = index & (inlet.stages.shape[0] - 1)
    hopper.mbarrier.expect(inlet.full.index(stage), inlet.descriptor.block_type.nbytes, pred=wanted)
    tma_load(inlet.descriptor, corner, inlet.full.index(stage), inlet.stages.index(stage), pred=wanted)


@gluon.jit
def receive(inlet: Inlet, index: gl.tensor) -> Smem:
    STAGES: gl.constexpr = inlet.stages.shape[0]
    stage = index & (STAGES - 1)
    hopper.mbarrier.wait(inlet.full.index(stage), index // STAGES & 1)
    return as_matrix(inlet.stages.index(stage))


@gluon.jit
def as_matrix(block: Smem) -> Smem:
    return block.reshape([block.shape[1], block.shape[2]]) if len(block.shape) > 2 else block


@gluon.jit
def corner_in_x(place: Place) -> gl.tuple:
    return place.line, place.column, 0


@gluon.jit
def corner_in_planes(place: Place) -> gl.tuple:
    return place.plane_row, 0, place.plane_offset


@gluon.jit
def spread(table: Smem, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """A vector, repeated along an axis."""
    return gl.expand_dims(table.load(gl.SliceLayout(AXIS, LAYOUT)), AXIS)


@gluon.jit
def load_outputs(vector: gl.tensor) -> gl.tensor:
    return gl.load(vector + gl.arange(0, 128, gl.SliceLayout(1, BY_OUTPUT)))[:, None]


@gluon.jit
def load_layer(weights: Inlet, bias: gl.tensor) -> gl.tuple:
    """The layer, and then zeros for the gradients of its weights and of its biases."""
    for branch in gl.static_range(2):
        request(weights, branch, (branch * 128, 0), True)
    biases = Branches(logit=load_outputs(bias) * TO_LOGIT, value=load_outputs(bias + 128))
    dlogit = gl.allocate_shared_memory(weights.descriptor.dtype, [1, 128, 64], weights.descriptor.layout)
    dvalue = gl.allocate_shared_memory(weights.descriptor.dtype, [1, 128, 64], weights.descriptor.layout)
    dweight = gl.zeros([128, 128], gl.float32, mma_layout(128, 8))
    dbias = gl.zeros([128], gl.float32, gl.SliceLayout(1, BY_OUTPUT))
    for branch in gl.static_range(2):
        receive(weights, branch)
    storage = LayerStorage(weights.stages, biases, Branches(dlogit, dvalue))
    return storage, Branches(dweight, dweight), Branches(dbias, dbias)


@gluon.jit
def view_layer(storage: LayerStorage, iteration: gl.tensor) -> GatedLayer:
    weights = Branches(unhoisted(storage.weights, 0, iteration), unhoisted(storage.weights, 1, iteration))
    dlogit = unhoisted(storage.dlinear.logit, 0, iteration)
    dvalue = unhoisted(storage.dlinear.value, 0, iteration)
    return GatedLayer(weights, storage.biases, Branches(dlogit, dvalue))


@gluon.jit
def start_linear(weights: Branches, inputs: Branches) -> Branches:
    zeros = gl.zeros([128, 64], gl.float32, BY_OUTPUT)
    logit = hopper.warpgroup_mma(
        weights.logit, inputs.logit.permute((1, 0)), zeros, use_acc=False, is_async=True
    )
    value = hopper.warpgroup_mma(
        weights.value, inputs.value.permute((1, 0)), zeros, use_acc=False, is_async=True
    )
    return Branches(logit, value)


@gluon.jit
def finish_gate(layer: GatedLayer, started: Branches, grad: gl.tensor, dbias: Branches) -> Branches:
    """Store dlinear, and return the biases' gradients with it added."""
    logit = hopper.warpgroup_mma_wait(1, (started.logit,)) * TO_LOGIT + layer.biases.logit
    gate = fast_sigmoid(logit, 1.0)
    dvalue = grad * gate
    layer.dlinear.value.store(dvalue.to(layer.dlinear.value.dtype))
    dvalue_bias = dbias.value + gl.sum(dvalue, 1)
    dlogit = dvalue - dvalue * gate  # while the value's wgmma is in flight
    dlogit *= hopper.warpgroup_mma_wait(0, (started.value,)) + layer.biases.value
    layer.dlinear.logit.store(dlogit.to(layer.dlinear.logit.dtype))
    return Branches(logit=materialise(dbias.logit + gl.sum(dlogit, 1)), value=materialise(dvalue_bias))


@gluon.jit
def start_dnormed(dlinear: Smem, weight: Smem, acc: gl.tensor, USE_ACC: gl.constexpr) -> gl.tensor:
    return hopper.warpgroup_mma(dlinear.permute((1, 0)), weight, acc, use_acc=USE_ACC, is_async=True)


@gluon.jit
def start_dweights(dlinear: Branches, inputs: Branches, dweights: Branches) -> Branches:
    logit = hopper.warpgroup_mma(dlinear.logit, inputs.logit, dweights.logit, is_async=True)
    value = hopper.warpgroup_mma(dlinear.value, inputs.value, dweights.value, is_async=True)
    return Branches(logit, value)


@gluon.jit
def wait_for_dweights(started: Branches) -> Branches:
    logit, value = hopper.warpgroup_mma_wait(0, (started.logit, started.value))
    return Branches(logit, value)


@gluon.jit
def publish() -> None:
    """The tensor cores and the TMA may then read what the warps wrote, and replace what they read."""
    hopper.fence_async_shared()
    sync_warps()


@gluon.jit
def add_pairs(a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor) -> gl.tuple:
    return a + c, b + d


@gluon.jit
def source_gradient(dnormed: gl.tensor, normed: Smem, shift: Smem, rstd: Smem) -> gl.tensor:
    rows = widen(normed.load(BY_POSITION)) - spread(shift, 0, BY_POSITION)
    common, along = gl.reduce((dnormed, dnormed * rows), 1, add_pairs)  # One exchange between the warpgroups.
    inside = dnormed - common[:, None] * (1.0 / 128) - rows * (along[:, None] * (1.0 / 128))
    return inside * spread(rstd, 1, BY_POSITION)


@gluon.jit
def store_partials(weights: Inlet, partials: gl.tensor, dweights: Branches, dbias: Branches) -> None:
    """The kernel's epilogue. A program's partial is both weights' gradients, and then both biases'."""
    # Otherwise the compiler gives these barriers' memory to a sum. The GPU may still have them cached, and
    # write them back over it when it switches to another process.
    for branch in gl.static_range(2):
        hopper.mbarrier.invalidate(weights.full.index(branch))
    if partials is not None:
        partials += gl.program_id(0) * (2 * 128 * 129)
        rows = gl.arange(0, 128, gl.SliceLayout(1, mma_layout(128, 8)))[:, None]
        places = rows * 128 + gl.arange(0, 128, gl.SliceLayout(0, mma_layout(128, 8)))[None, :]
        for branch in gl.static_range(2):
            gl.store(partials + branch * 128 * 128 + places, dweights[branch])
            gl.store(
                partials + (256 + branch) * 128 + gl.arange(0, 128, dbias.logit.type.layout), dbias[branch]
            )
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit
def normalise_rows(rows: gl.tensor, shift: Smem, eps: gl.tensor, out: Smem) -> gl.tensor:
    """It returns rstd."""
    rows -= gl.sum(rows, 1)[:, None] * (1.0 / 128)
    rstd = gl.rsqrt(gl.sum(rows * rows, 1) * (1.0 / 128) + eps)
    out.store((rows * rstd[:, None] + spread(shift, 0, WHOLE_ROWS)).to(out.dtype))
    return rstd


@gluon.jit
def prefetch_tile(pairs: gl.tensor, place: Place, n: gl.tensor, wanted: gl.tensor) -> None:
    """Bring a tile of an array like x into L2."""
    PTX: gl.constexpr = (
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.lt.u32 p, $0, $3;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
    )
    address = (pairs + (place.line.to(gl.int64) * n + place.column) * 128).to(gl.int64)
    size = gl.minimum(n - place.column, 64) * (16 * pairs.dtype.element_ty.primitive_bitwidth)
    threads = wanted.to(gl.int32)
    gl.inline_asm_elementwise(PTX, "=r,l,r,r", [address, size, threads], gl.int32, is_pure=False, pack=1)


@gluon.jit
def load_dy(dy: gl.tensor, place: Place, n: gl.tensor) -> gl.tensor:
    columns = place.column + gl.arange(0, 64, gl.SliceLayout(1, COALESCED))[:, None]
    channels = gl.arange(0, 128, gl.SliceLayout(0, COALESCED))[None, :]
    return gl.load(dy + place.line.to(gl.int64) * n * 128 + (columns * 128 + channels), columns < n, 0.0)


@gluon.jit
def load_dropout(dropout: DropoutMask, place: Place, n: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    columns = place.column + gl.arange(0, 64, gl.SliceLayout(1, COALESCED))[:, None]
    pointers = dropout_at(dropout, place.line, columns, WIDTH)
    if WIDTH > 1:
        pointers += gl.arange(0, 128, gl.SliceLayout(0, COALESCED))[None, :]
    return gl.load(pointers, columns < n, 0)


@gluon.jit(do_not_specialize=["n", "tiles", "row_step", *DROPOUT_STEPS])
def result_backward_hopper_kernel(
    # Read
    x: TMA,
    product: TMA,
    weights: TMA,
    # Written
    normed: TMA,
    dnormed: TMA,
    dproduct: TMA,
    # The result's gradient
    dy: TMA,  # or a pointer, if it is STAGED
    dropout: gl.tensor,  # or None
    # Vectors that are read
    bias: gl.tensor,
    shifts: gl.tensor,
    product_affine: gl.tensor,
    mask_scale: gl.tensor,
    # Vectors that are written
    rstd: gl.tensor,
    partials: gl.tensor,  # or None
    # Tiling
    n: gl.int32,
    tiles: gl.int32,
    row_step: gl.int32,
    # The dropout mask's layout
    dropout_batch_step: gl.int32,
    dropout_row_step: gl.int32,
    dropout_column_step: gl.int32,
    DROPOUT_WIDTH: gl.constexpr,
    # The layer
    eps: gl.float32,
    WEIGHTS: gl.constexpr,  # Their gradients are wanted.
    STAGED: gl.constexpr,
) -> None:
    """It also computes both norms again, and leaves x's `normed` and `rstd` for the operands' layers.

    Shared memory has room for neither a float32 dy nor a dropout mask. So those are STAGED: they come through
    the registers during the norms, and only their product, in 16 bits, goes to shared memory.
    """
    x_in = make_inlet(x, 1)
    product_in = make_inlet(product, 1)
    if STAGED:
        dupdate = allocate_blocks(normed, 1).index(0)
    else:
        dy_in = make_inlet(dy, 1)
    weights_in = make_inlet(weights, 2)
    tiling = Tiling(n=n, rows=n, columns=n, tiles=tiles, row_step=row_step)
    dnormed_out = allocate_blocks(dnormed, 1).index(0)
    dproduct_out = allocate_blocks(dproduct, 1).index(0)
    normed_x = allocate_blocks(normed, 1)
    normed_product = allocate_blocks(normed, 1)
    product_rstd = gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    end_prologue()
    sync_warps()

    place = locate_tile(gl.program_id(0), tiling)
    request(x_in, 0, corner_in_x(place), True)
    request(product_in, 0, corner_in_planes(place), True)
    if not STAGED:
        request(dy_in, 0, corner_in_x(place), True)
    shift = request_table(shifts, PRODUCT_SHIFT + 1, 128)
    channel_scales = request_table(product_affine, PRODUCT_SCALE + 1, 128).index(PRODUCT_SCALE)
    storage, dweights, dbias = load_layer(weights_in, bias)
    hopper.async_copy.wait_group(0)
    sync_warps()  # Each thread copied a part of the tables.

    positions = gl.arange(0, 64, gl.SliceLayout(1, WHOLE_ROWS))
    for index in range(gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))):
        tile = index * gl.num_programs(0) + gl.program_id(0)
        layer = view_layer(storage, index)
        scale = gl.load(mask_scale + place.line // n)
        inputs = Branches(logit=unhoisted(normed_x, 0, index), value=unhoisted(normed_product, 0, index))
        if STAGED:
            tile_dy = load_dy(dy, place, n)
        if dropout is not None:
            layout = DropoutMask(dropout, dropout_batch_step, dropout_row_step, dropout_column_step, n)
            factors = load_dropout(layout, place, n, DROPOUT_WIDTH)

        rows = widen(receive(x_in, index).load(WHOLE_ROWS))
        if x.dtype == gl.float32:  # A pivot, so that a constant row has an exact mean.
            rows -= gl.max(rows, 1)[:, None]
        real = positions < n - place.column
        x_rstd = normalise_rows(rows, shift.index(X_SHIFT), eps, inputs.logit)
        gl.store(rstd + tile * 64 + positions, gl.where(real, x_rstd, 0.0))
        rows = widen(receive(product_in, index).permute((1, 0)).load(WHOLE_ROWS))
        rows *= spread(channel_scales, 0, WHOLE_ROWS) * (scale * scale)
        rows = gl.where(real[:, None], rows, 0.0)  # The padding may hold anything.
        product_rstd.store(normalise_rows(rows, shift.index(PRODUCT_SHIFT), eps, inputs.value))
        if dropout is not None:
            tile_dy = widen(tile_dy) * factors.to(gl.float32)
        if STAGED:
            dupdate.store(tile_dy.to(dupdate.dtype))
        corner = corner_in_planes(place)
        more = tile + gl.num_programs(0) < tiles
        place = locate_tile(tile + gl.num_programs(0), tiling)  # the next tile's
        publish()

        tma_store(normed, (tile * 64, 0), inputs.logit)
        request(x_in, index + 1, corner_in_x(place), more)
        request(product_in, index + 1, corner_in_planes(place), more)
        started = start_linear(layer.weights, inputs)
        if not STAGED:
            dupdate = receive(dy_in, index)
        grad = widen(dupdate.permute((1, 0)).load(BY_OUTPUT))
        dbias = finish_gate(layer, started, grad, dbias)
        hopper.tma.store_wait(1)  # The TMA has read both staging blocks.
        publish()

        if STAGED:
            prefetch_tile(dy, place, n, more)
        else:
            request(dy_in, index + 1, corner_in_x(place), more)
        zeros = gl.zeros([64, 128], gl.float32, BY_POSITION)
        of_product = start_dnormed(layer.dlinear.value, layer.weights.value, zeros, USE_ACC=False)
        of_x = start_dnormed(layer.dlinear.logit, layer.weights.logit, zeros, USE_ACC=False)
        if WEIGHTS:
            dweights = start_dweights(layer.dlinear, inputs, dweights)
        of_product, of_x = hopper.warpgroup_mma_wait(2 * WEIGHTS, (of_product, of_x))
        dnormed_out.store(of_x.to(dnormed_out.dtype))
        of_product = source_gradient(of_product, inputs.value, shift.index(PRODUCT_SHIFT), product_rstd)
        as_matrix(dproduct_out).permute((1, 0)).store(of_product.to(dproduct_out.dtype))
        if WEIGHTS:
            dweights = wait_for_dweights(dweights)
        hopper.tma.store_wait(0)  # The TMA has read `normed_x`, which the next tile replaces.
        publish()
        tma_store(dnormed, (tile * 64, 0), dnormed_out)
        tma_store(dproduct, corner, dproduct_out)
    store_partials(weights_in, partials, dweights, dbias)


@gluon.jit
def vector_stage(table: Smem, VECTOR: gl.constexpr, index: gl.tensor) -> Smem:
    return table.index(2 * VECTOR + (index & 1))


@gluon.jit
def request_by_position(
    table: Smem, index: gl.tensor, mask: gl.tensor, rstd: gl.tensor, tile: gl.tensor, wanted: gl.tensor
) -> None:
    """A tile's part of the mask, and of any `rstd`."""
    places = tile * 64 + gl.arange(0, 64, gl.BlockedLayout([1], [32], [8], [0]))
    async_load(vector_stage(table, MASK_VECTOR, index), mask + places, (places >= 0) & wanted)
    if rstd is not None:
        async_load(vector_stage(table, RSTD_VECTOR, index), rstd + places, (places >= 0) & wanted)
    hopper.async_copy.commit_group()


@gluon.jit(do_not_specialize=["n", "tiles", "row_step"])
def operand_backward_hopper_kernel(
    # Read
    normed: TMA,
    grads: TMA,  # the operand's, as planes
    weights: TMA,
    earlier: TMA,  # the gradient of `normed` from the layers so far
    # Written
    out: TMA,  # `earlier` plus this layer's part. Given `rstd`, x's gradient instead.
    # What x's gradient gets besides, in its dtype, or None
    dresidual: TMA,
    dresidual_start: gl.tensor,
    # Vectors that are read
    bias: gl.tensor,
    shifts: gl.tensor,
    scales: gl.tensor,  # of the other operand's channels
    mask: gl.tensor,
    mask_scale: gl.tensor,
    rstd: gl.tensor,  # or None
    # Vectors that are written
    partials: gl.tensor,  # or None
    # Tiling
    n: gl.int32,
    tiles: gl.int32,
    row_step: gl.int32,
    WEIGHTS: gl.constexpr,  # Their gradients are wanted.
) -> None:
    normed_in = make_inlet(normed, 2)
    grads_in = make_inlet(grads, 2)
    earlier_in = make_inlet(earlier, 2)
    weights_in = make_inlet(weights, 2)
    tiling = Tiling(n=n, rows=n, columns=n, tiles=tiles, row_step=row_step)
    if dresidual is None:
        staging = allocate_blocks(out, 1).index(0)
    else:  # There is no other room for it.
        dresidual_in = make_inlet(dresidual, 1)
        staging = dresidual_in.stages.index(0)
    vectors = gl.allocate_shared_memory(gl.float32, [4, 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    end_prologue()
    sync_warps()

    place = locate_tile(gl.program_id(0), tiling)
    request(normed_in, 0, (gl.program_id(0) * 64, 0), True)
    request(grads_in, 0, corner_in_planes(place), True)
    request(earlier_in, 0, (gl.program_id(0) * 64, 0), True)
    request_by_position(vectors, 0, mask, rstd, gl.program_id(0), True)
    if rstd is not None:
        shift = request_table(shifts, X_SHIFT + 1, 128).index(X_SHIFT)
    channel_scales = load_outputs(scales)
    storage, dweights, dbias = load_layer(weights_in, bias)
    hopper.async_copy.wait_group(0)
    sync_warps()  # Each thread copied a part of the tables.

    # Every program has a tile. Unless the compiler knows, it keeps a register for a path around the loop.
    own_tiles = gl.maximum(gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0)), 1)
    for index in range(own_tiles):
        tile = index * gl.num_programs(0) + gl.program_id(0)
        layer = view_layer(storage, index)
        scale = gl.load(mask_scale + place.line // n)
        following = tile + gl.num_programs(0)
        corner = (tile * 64, 0) if rstd is None else corner_in_x(place)
        more = following < tiles
        if dresidual is not None:
            prefetch_tile(dresidual_start, place, n, tile < tiles)
        place = locate_tile(following, tiling)
        request_by_position(vectors, index + 1, mask, rstd, following, more)
        request(normed_in, index + 1, (following * 64, 0), more)
        request(grads_in, index + 1, corner_in_planes(place), more)
        request(earlier_in, index + 1, (following * 64, 0), more)

        rows = receive(normed_in, index)
        planes = receive(grads_in, index)
        so_far = receive(earlier_in, index)
        inputs = Branches(logit=rows, value=rows)
        started = start_linear(layer.weights, inputs)
        # A contraction gave the gradient in the other operand's scale. The padding may hold anything.
        grad = widen(planes.load(BY_OUTPUT))
        tile_mask = spread(vector_stage(vectors, MASK_VECTOR, index), 0, BY_OUTPUT)
        grad = gl.where(tile_mask == 0, 0.0, grad * (tile_mask * scale) * channel_scales)
        if dresidual is not None:
            # Packed, it waits for the wgmma in half the registers. That rounds only under a soft mask.
            grad = widen(materialise(grad.to(planes.dtype)))
        dbias = finish_gate(layer, started, grad, dbias)
        acc = widen(so_far.load(BY_POSITION))
        hopper.tma.store_wait(0)  # The TMA has read the staging block.
        publish()

        if dresidual is not None:
            request(dresidual_in, index, corner, True)
        acc = start_dnormed(layer.dlinear.logit, layer.weights.logit, acc, USE_ACC=True)
        acc = start_dnormed(layer.dlinear.value, layer.weights.value, acc, USE_ACC=True)
        if WEIGHTS:
            dweights = start_dweights(layer.dlinear, inputs, dweights)
        acc = hopper.warpgroup_mma_wait(2 * WEIGHTS, (acc,))
        if rstd is not None:
            acc = source_gradient(acc, rows, shift, vector_stage(vectors, RSTD_VECTOR, index))
        if dresidual is not None:
            receive(dresidual_in, index)
            staging = unhoisted(dresidual_in.stages, 0, index)
            acc += widen(as_matrix(staging).load(BY_POSITION))
        as_matrix(staging).store(acc.to(staging.dtype))
        if WEIGHTS:
            dweights = wait_for_dweights(dweights)
        hopper.async_copy.wait_group(0)
        publish()
        tma_store(out, corner, staging)
    store_partials(weights_in, partials, dweights, dbias)
