"""A gated layer's backward pass on Hopper, for a width of 128: two persistent kernels of one role each.

    x, product -> normalise -> [normed] -> logit, value -> gate -> [dlinear] -> dnormed -> norm -> [staging]
    or normed, for an operand -----^          dy, or planes ---^       '------> the weights' gradients

Two warpgroups take each tile of 64 positions together. The weights stay in shared memory, and their gradients
in half of the registers, which leaves none for other roles. So an input is an *inlet*, (descriptor, stages,
barriers), whose next block is requested as soon as there is room. No request directly follows a product: its
barrier would hold one warpgroup until the tensor cores had taken the other's too.
"""

from trimul.kernels.hopper.arithmetic import fast_sigmoid, mma_layout, pinned, widen
from trimul.kernels.hopper.gluon import TMA, async_load, gl, gluon, hopper, sync_warps, tma_load, tma_store
from trimul.kernels.hopper.memory import allocate_blocks, begin, locate_tile, make_barriers, request_vectors
from trimul.kernels.pack import TO_LOGIT

BY_OUTPUT = gl.constexpr(mma_layout(64, 8))  # [128 outputs, 64 positions]
BY_POSITION = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 64, 16]))  # [64 positions, 128]
WHOLE_ROWS = gl.constexpr(gl.BlockedLayout([1, 2], [8, 4], [8, 1], [1, 0]))  # the same, a row to 4 threads


@gluon.jit
def make_inlet(source: TMA, STAGES: gl.constexpr) -> gl.tuple:
    return source, allocate_blocks(source, STAGES), make_barriers(STAGES, 1)


@gluon.jit
def request(inlet: gl.tuple, use: gl.tensor, corner: gl.tuple, wanted: gl.tensor) -> None:
    source, stages, ready = inlet
    stage = use & (stages.shape[0] - 1)
    hopper.mbarrier.expect(ready.index(stage), source.block_type.nbytes, pred=wanted)
    tma_load(source, corner, ready.index(stage), stages.index(stage), pred=wanted)


@gluon.jit
def receive(inlet: gl.tuple, use: gl.tensor) -> gl.shared_memory_descriptor:
    _, stages, ready = inlet
    stage = use & (stages.shape[0] - 1)
    hopper.mbarrier.wait(ready.index(stage), use // stages.shape[0] & 1)
    return as_matrix(stages.index(stage))


@gluon.jit
def as_matrix(block: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return block.reshape([block.shape[1], block.shape[2]]) if len(block.shape) > 2 else block


@gluon.jit
def spread(table: gl.shared_memory_descriptor, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """A vector, repeated along an axis."""
    return gl.expand_dims(table.load(gl.SliceLayout(AXIS, LAYOUT)), AXIS)


@gluon.jit
def load_outputs(vector: gl.tensor) -> gl.tensor:
    return gl.load(vector + gl.arange(0, 128, gl.SliceLayout(1, BY_OUTPUT)))[:, None]


@gluon.jit
def open_layer(weights: gl.tuple, bias: gl.tensor, like: TMA) -> gl.tuple:
    """The layer, as (weights, biases, room for dlinear), and zeros for its gradients. Each is a pair."""
    for part in gl.static_range(2):
        request(weights, part, (part * 128, 0), True)
    biases = load_outputs(bias) * TO_LOGIT, load_outputs(bias + 128)
    dlinear = [gl.allocate_shared_memory(like.dtype, [1, 128, 64], like.layout) for _ in (0, 1)]
    share = gl.zeros([128, 128], gl.float32, mma_layout(128, 8))
    sums = gl.zeros([128], gl.float32, gl.SliceLayout(1, BY_OUTPUT))
    for part in gl.static_range(2):
        receive(weights, part)
    return (weights[1], biases, dlinear), (share, share), (sums, sums)


@gluon.jit
def afresh(blocks: gl.shared_memory_descriptor, index: gl.constexpr, use: gl.tensor) -> gl.tensor:
    """A block whose address seems to vary. Otherwise each product's would be kept in registers throughout."""
    return blocks.index(index + (use >> 30))


@gluon.jit
def view_layer(layer: gl.tuple, use: gl.tensor) -> gl.tuple:
    weights, biases, dlinear = layer
    return (afresh(weights, 0, use), afresh(weights, 1, use)), biases, [afresh(d, 0, use) for d in dlinear]


@gluon.jit
def start_linear(layer: gl.tuple, inputs: gl.tuple) -> gl.tuple:
    zeros = gl.zeros([128, 64], gl.float32, BY_OUTPUT)
    logit = hopper.warpgroup_mma(layer[0][0], inputs[0].permute((1, 0)), zeros, use_acc=False, is_async=True)
    value = hopper.warpgroup_mma(layer[0][1], inputs[1].permute((1, 0)), zeros, use_acc=False, is_async=True)
    return logit, value


@gluon.jit
def finish_gate(layer: gl.tuple, started: gl.tuple, grad: gl.tensor, sums: gl.tuple) -> gl.tuple:
    """Store dlinear, and add it to the biases' gradients."""
    _, biases, dlinear = layer
    gate = fast_sigmoid(hopper.warpgroup_mma_wait(1, (started[0],)) * TO_LOGIT + biases[0], 1.0)
    dvalue = grad * gate
    dlinear[1].store(dvalue.to(dlinear[1].dtype))
    of_value, slope = sums[1] + gl.sum(dvalue, 1), dvalue - dvalue * gate
    dlogit = slope * (hopper.warpgroup_mma_wait(0, (started[1],)) + biases[1])
    dlinear[0].store(dlogit.to(dlinear[0].dtype))
    return pinned(sums[0] + gl.sum(dlogit, 1)), pinned(of_value)


@gluon.jit
def start_dnormed(layer: gl.tuple, PART: gl.constexpr, total: gl.tensor, ADD: gl.constexpr) -> gl.tensor:
    grad = layer[2][PART].permute((1, 0))
    return hopper.warpgroup_mma(grad, layer[0][PART], total, use_acc=ADD, is_async=True)


@gluon.jit
def start_shares(layer: gl.tuple, inputs: gl.tuple, shares: gl.tuple) -> gl.tuple:
    logit = hopper.warpgroup_mma(layer[2][0], inputs[0], shares[0], is_async=True)
    return logit, hopper.warpgroup_mma(layer[2][1], inputs[1], shares[1], is_async=True)


@gluon.jit
def publish() -> None:
    """The tensor cores and the copy engine may then read what the warps wrote, and replace what they read."""
    hopper.fence_async_shared()
    sync_warps()


@gluon.jit
def add_pairs(a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor) -> gl.tuple:
    return a + c, b + d


@gluon.jit
def source_gradient(dnormed: gl.tensor, normed: gl.shared_memory_descriptor, norm: gl.tuple) -> gl.tensor:
    shift, rstd = norm
    rows = widen(normed.load(BY_POSITION)) - spread(shift, 0, BY_POSITION)
    common, along = gl.reduce((dnormed, dnormed * rows), 1, add_pairs)  # One exchange between the warpgroups.
    inside = dnormed - common[:, None] * (1.0 / 128) - rows * (along[:, None] * (1.0 / 128))
    return inside * spread(rstd, 1, BY_POSITION)


@gluon.jit
def close_layer(weights: gl.tuple, partials: gl.tensor, shares: gl.tuple, sums: gl.tuple) -> None:
    # Otherwise the compiler gives these barriers' memory to a sum. The GPU may still have them cached, and
    # write them back over it when it switches to another process.
    for part in gl.static_range(2):
        hopper.mbarrier.invalidate(weights[2].index(part))
    if partials is not None:
        partials += gl.program_id(0) * (2 * 128 * 129)
        rows = gl.arange(0, 128, gl.SliceLayout(1, mma_layout(128, 8)))[:, None]
        places = rows * 128 + gl.arange(0, 128, gl.SliceLayout(0, mma_layout(128, 8)))[None, :]
        for part in gl.static_range(2):
            gl.store(partials + part * 128 * 128 + places, shares[part])
            gl.store(partials + (256 + part) * 128 + gl.arange(0, 128, sums[0].type.layout), sums[part])
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit
def normalise_rows(
    rows: gl.tensor, shift: gl.shared_memory_descriptor, eps: gl.tensor, out: gl.shared_memory_descriptor
) -> gl.tensor:
    """It returns rstd."""
    rows -= gl.sum(rows, 1)[:, None] * (1.0 / 128)
    rstd = gl.rsqrt(gl.sum(rows * rows, 1) * (1.0 / 128) + eps)
    out.store((rows * rstd[:, None] + spread(shift, 0, WHOLE_ROWS)).to(out.dtype))
    return rstd


@gluon.jit(do_not_specialize=["n", "tiles", "row_step"])
def result_backward_hopper_kernel(
    x: TMA, product: TMA, grads: TMA, weights: TMA, normed: TMA, dnormed: TMA, dproduct: TMA,
    bias: gl.tensor, shifts: gl.tensor, scales: gl.tensor, mask_scale: gl.tensor, rstd: gl.tensor,
    partials: gl.tensor, n: gl.int32, tiles: gl.int32, row_step: gl.int32, eps: gl.float32,
    WEIGHTS: gl.constexpr,
) -> None:  # fmt: skip
    """It also computes both norms again, and leaves x's `normed` and `rstd` for the operands' layers."""
    x_in, product_in, grads_in = make_inlet(x, 1), make_inlet(product, 1), make_inlet(grads, 1)
    weights_in, sizes = make_inlet(weights, 2), (n, n, n, tiles, row_step)
    x_out, product_out = allocate_blocks(dnormed, 1).index(0), allocate_blocks(dproduct, 1).index(0)
    both = allocate_blocks(normed, 1), allocate_blocks(normed, 1)
    product_rstd = gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    begin()
    sync_warps()
    line, column, row, offset = locate_tile(gl.program_id(0), sizes)
    request(x_in, 0, (line, column, 0), True)
    request(product_in, 0, (row, 0, offset), True)
    request(grads_in, 0, (line, column, 0), True)
    shift, units = request_vectors(shifts, 2, 128), request_vectors(scales, 1, 128).index(0)
    stored, shares, sums = open_layer(weights_in, bias, weights)
    hopper.async_copy.wait_group(0)
    sync_warps()  # Each thread copied a part of the tables.

    steps = gl.arange(0, 64, gl.SliceLayout(1, WHOLE_ROWS))
    for use in range(gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))):
        tile, layer = use * gl.num_programs(0) + gl.program_id(0), view_layer(stored, use)
        scale, inputs = gl.load(mask_scale + line // n), [afresh(blocks, 0, use) for blocks in both]
        rows = widen(receive(x_in, use).load(WHOLE_ROWS))
        if x.dtype == gl.float32:  # An origin, so that a constant row has an exact mean.
            rows -= gl.max(rows, 1)[:, None]
        real, x_rstd = steps < n - column, normalise_rows(rows, shift.index(0), eps, inputs[0])
        gl.store(rstd + tile * 64 + steps, gl.where(real, x_rstd, 0.0))
        rows = widen(receive(product_in, use).permute((1, 0)).load(WHOLE_ROWS))
        rows *= spread(units, 0, WHOLE_ROWS) * (scale * scale)
        rows = gl.where(real[:, None], rows, 0.0)  # The padding may hold anything.
        product_rstd.store(normalise_rows(rows, shift.index(1), eps, inputs[1]))
        corner, more = (row, 0, offset), tile + gl.num_programs(0) < tiles
        line, column, row, offset = locate_tile(tile + gl.num_programs(0), sizes)
        publish()

        tma_store(normed, (tile * 64, 0), inputs[0])
        request(x_in, use + 1, (line, column, 0), more)
        request(product_in, use + 1, (row, 0, offset), more)
        started = start_linear(layer, inputs)
        grad = widen(receive(grads_in, use).permute((1, 0)).load(BY_OUTPUT))
        sums = finish_gate(layer, started, grad, sums)
        hopper.tma.store_wait(1)  # The staging blocks are free.
        publish()

        request(grads_in, use + 1, (line, column, 0), more)
        zeros = gl.zeros([64, 128], gl.float32, BY_POSITION)
        of_product, of_x = start_dnormed(layer, 1, zeros, False), start_dnormed(layer, 0, zeros, False)
        if WEIGHTS:
            shares = start_shares(layer, inputs, shares)
        of_product, of_x = hopper.warpgroup_mma_wait(2 * WEIGHTS, (of_product, of_x))
        x_out.store(of_x.to(x_out.dtype))
        of_product = source_gradient(of_product, inputs[1], (shift.index(1), product_rstd))
        as_matrix(product_out).permute((1, 0)).store(of_product.to(product_out.dtype))
        if WEIGHTS:
            shares = hopper.warpgroup_mma_wait(0, shares)
        hopper.tma.store_wait(0)  # So is `normed`.
        publish()
        tma_store(dnormed, (tile * 64, 0), x_out)
        tma_store(dproduct, corner, product_out)
    close_layer(weights_in, partials, shares, sums)


@gluon.jit
def request_by_position(
    table: gl.shared_memory_descriptor, use: gl.tensor, vectors: gl.tuple, tile: gl.tensor, wanted: gl.tensor
) -> None:
    """A tile's part of each vector. Even and odd uses have a row each."""
    places = tile * 64 + gl.arange(0, 64, gl.BlockedLayout([1], [32], [8], [0]))
    for index in gl.static_range(len(vectors)):
        async_load(table.index(2 * index + (use & 1)), vectors[index] + places, (places >= 0) & wanted)
    hopper.async_copy.commit_group()


@gluon.jit(do_not_specialize=["n", "tiles", "row_step"])
def operand_backward_hopper_kernel(
    normed: TMA, grads: TMA, weights: TMA, earlier: TMA, out: TMA, bias: gl.tensor, shifts: gl.tensor,
    scales: gl.tensor, mask: gl.tensor, mask_scale: gl.tensor, rstd: gl.tensor, partials: gl.tensor,
    n: gl.int32, tiles: gl.int32, row_step: gl.int32, WEIGHTS: gl.constexpr,
) -> None:  # fmt: skip
    """`out` gets the gradient of `normed`, plus the `earlier` layers'. With `rstd` it gets x's instead."""
    normed_in, grads_in, earlier_in = make_inlet(normed, 2), make_inlet(grads, 2), make_inlet(earlier, 2)
    weights_in, sizes = make_inlet(weights, 2), (n, n, n, tiles, row_step)
    staging, vectors = allocate_blocks(out, 1).index(0), (mask,) if rstd is None else (mask, rstd)
    table = gl.allocate_shared_memory(gl.float32, [4, 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    begin()
    sync_warps()
    line, column, row, offset = locate_tile(gl.program_id(0), sizes)
    request(normed_in, 0, (gl.program_id(0) * 64, 0), True)
    request(grads_in, 0, (row, 0, offset), True)
    request(earlier_in, 0, (gl.program_id(0) * 64, 0), True)
    request_by_position(table, 0, vectors, gl.program_id(0), True)
    shift = () if rstd is None else request_vectors(shifts, 1, 128).index(0)
    units = load_outputs(scales)
    stored, shares, sums = open_layer(weights_in, bias, weights)
    hopper.async_copy.wait_group(0)
    sync_warps()  # Each thread copied a part of the tables.

    for use in range(gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))):
        tile, layer = use * gl.num_programs(0) + gl.program_id(0), view_layer(stored, use)
        scale, following = gl.load(mask_scale + line // n), tile + gl.num_programs(0)
        corner, more = (tile * 64, 0) if rstd is None else (line, column, 0), following < tiles
        line, column, row, offset = locate_tile(following, sizes)
        request_by_position(table, use + 1, vectors, following, more)
        request(normed_in, use + 1, (following * 64, 0), more)
        request(grads_in, use + 1, (row, 0, offset), more)
        request(earlier_in, use + 1, (following * 64, 0), more)
        rows, planes, so_far = receive(normed_in, use), receive(grads_in, use), receive(earlier_in, use)
        started = start_linear(layer, (rows, rows))
        # A contraction gave it in the other operand's scale. The padding may hold anything.
        grad, keep = widen(planes.load(BY_OUTPUT)), spread(table.index(use & 1), 0, BY_OUTPUT)
        sums = finish_gate(layer, started, gl.where(keep == 0, 0.0, grad * (keep * scale) * units), sums)
        total = widen(so_far.load(BY_POSITION))
        hopper.tma.store_wait(0)  # The staging block is free.
        publish()

        total = start_dnormed(layer, 1, start_dnormed(layer, 0, total, True), True)
        if WEIGHTS:
            shares = start_shares(layer, (rows, rows), shares)
        total = hopper.warpgroup_mma_wait(2 * WEIGHTS, (total,))
        if rstd is not None:
            total = source_gradient(total, rows, (shift, table.index(2 + (use & 1))))
        as_matrix(staging).store(total.to(staging.dtype))
        if WEIGHTS:
            shares = hopper.warpgroup_mma_wait(0, shares)
        hopper.async_copy.wait_group(0)
        publish()
        tma_store(out, corner, staging)
    close_layer(weights_in, partials, shares, sums)
