"""Pass 1 on Hopper: a persistent kernel with five roles.

    x -> [subtiles] -> normalise (4 warps) -> [normed] --full, for each--> multiply -> [staging] -> planes
    mask -> scale (1 warp) ----------> [mask, corner] <------empty------ (2 or 3 warpgroups)
    weights -> load (1 warp) ----------> [weight ring] <--full, empty--> all of them
    for a wide finish: normalise ------> [moments] <--full, empty--> store (1 warp) -> x's moments

The multiplying warpgroups take tiles of 64 positions in turn. Each holds its tile, in registers as far as
they go, and multiplies it by 128 packed rows a *step*. While one gates and stores a step, another has the
tensor cores.
"""

from typing import NamedTuple

from trimul.kernels.common import (
    CEILING,
    INPUT_BETA,
    INPUT_GAMMA,
    MOMENTS,
    PIVOT,
    RSTD,
    SHIFT,
    RowStats,
    apply_norm,
    median,
    padded,
    reciprocal,
    row_stats,
    scale_above,
)
from trimul.kernels.hopper.arithmetic import (
    WeightBlocks,
    fast_sigmoid,
    halves,
    mma_layout,
    multiply,
    smem_operands,
    widen,
)
from trimul.kernels.hopper.gluon import TMA, Smem, async_load, gl, gluon, hopper, sync_warps
from trimul.kernels.hopper.memory import (
    Ring,
    StagedOutput,
    Tiling,
    allocate_blocks,
    allocate_messages,
    arrive,
    consumer_wait,
    end_prologue,
    locate_tile,
    make_barriers,
    make_ring,
    produce_block,
    read_message,
    request_table,
    store_block,
    write_message,
)


class SubtileSource(NamedTuple):
    """x, on its way in through cp.async. A subtile is a run of a tile's positions."""

    x: gl.tensor
    subtiles: Smem  # [stages * C_BLOCKS, positions, 64]
    tiling: Tiling


class Handover(NamedTuple):
    """One tile, on its way from the normalising and mask roles to a multiplying warpgroup."""

    normed: Smem  # [C_BLOCKS, 64 positions, 64]
    mask: Smem  # [64 positions]
    moments: gl.tuple  # x's, as [MOMENTS, 64 positions, 1], or () if the finish finds its own
    corner: Smem  # a message: the tile's row and offset in the planes
    full: Smem  # a barrier for each warpgroup, so that it cannot mistake another's phase for its own
    empty: Smem


class MaskTables(NamedTuple):
    mask: gl.tensor
    amax: gl.tensor
    scale: gl.tensor
    splits: gl.tensor


class OwnBlocks(NamedTuple):
    """A multiplying warpgroup's part of shared memory."""

    out: StagedOutput
    room: gl.tuple  # Smem for the first blocks of its tile if the registers cannot hold them all, or ()


class MultiplyInputs(NamedTuple):
    handover: Handover
    weights: Ring
    bias: Smem  # [STEPS, 128], or () if the layer has none
    tiling: Tiling
    steps: gl.tensor  # until the program's last tile is done


@gluon.jit
def count_iterations(tiling: Tiling) -> gl.tensor:
    """How many tiles this program takes."""
    return gl.cdiv(tiling.tiles - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def first_step(iteration: gl.tensor, WARPGROUPS: gl.constexpr, STEPS: gl.constexpr) -> gl.tensor:
    """The weights pass through the ring in a cycle of STEPS, and a tile may start at any of them.

    Each warpgroup starts a fraction of the cycle after the last, so that their epilogues do not coincide.
    """
    return iteration // WARPGROUPS * STEPS + iteration % WARPGROUPS * (STEPS // WARPGROUPS)


@gluon.constexpr_function
def subtile_layout(bits: int, threads: int) -> gl.BlockedLayout:
    """So many threads to a row of 64, and up to 16 bytes to a thread."""
    each = min(128 // bits, 64 // threads)
    return gl.BlockedLayout([1, each], [32 // threads, threads], [4, 1], [1, 0])


@gluon.jit
def request_subtile(source: SubtileSource, subtile: gl.tensor, C_BLOCKS: gl.constexpr) -> None:
    """Start copying the program's `subtile`-th. Past the end of a row or of x, it is zeros."""
    ROWS: gl.constexpr = source.subtiles.shape[1]
    PER_TILE: gl.constexpr = 64 // ROWS
    STAGES: gl.constexpr = source.subtiles.shape[0] // C_BLOCKS
    layout: gl.constexpr = subtile_layout(source.subtiles.dtype.primitive_bitwidth, 8)
    tiling = source.tiling
    tile = subtile // PER_TILE * gl.num_programs(0) + gl.program_id(0)
    place = locate_tile(tile, tiling)
    columns = (
        place.column + subtile % PER_TILE * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    )
    x = source.x + (place.line.to(gl.int64) * tiling.n + columns) * (64 * C_BLOCKS)
    x += gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    for block in gl.static_range(C_BLOCKS):
        stage = source.subtiles.index(subtile % STAGES * C_BLOCKS + block)  # [ROWS, 64]
        async_load(stage, x + block * 64, (columns < tiling.columns) & (tile < tiling.tiles))
    hopper.async_copy.commit_group()


@gluon.jit
def hand_over_moments(moments: Smem, FIRST: gl.constexpr, pivot: gl.tensor, stats: RowStats) -> None:
    """Those of a subtile, which starts at the tile's position FIRST."""
    ROWS: gl.constexpr = pivot.shape[0]
    moments.index(PIVOT).slice(FIRST, ROWS).store(pivot)
    moments.index(RSTD).slice(FIRST, ROWS).store(stats.rstd)
    moments.index(SHIFT).slice(FIRST, ROWS).store(stats.shift)


@gluon.jit
def normalise_role(
    source: SubtileSource, handover: Handover, affine: gl.tensor, eps: gl.tensor, ROW_THREADS: gl.constexpr
) -> None:
    """It copies x ahead of time, and keeps what it can of the norm's weight and bias in registers."""
    subtiles = source.subtiles
    C_BLOCKS: gl.constexpr = handover.normed.shape[0]
    ROWS: gl.constexpr = subtiles.shape[1]
    PER_TILE: gl.constexpr = 64 // ROWS
    STAGES: gl.constexpr = subtiles.shape[0] // C_BLOCKS
    RELOAD_GAMMA: gl.constexpr = C_BLOCKS > 4  # The registers could not hold both it and beta.
    BETA_BLOCKS: gl.constexpr = 6  # nor more of beta than these
    layout: gl.constexpr = subtile_layout(subtiles.dtype.primitive_bitwidth, ROW_THREADS)
    affine += gl.arange(0, 64, gl.SliceLayout(0, layout))
    gammas: gl.tuple = ()
    for block in gl.static_range(C_BLOCKS):
        gammas = gammas + (gl.load(affine + (INPUT_GAMMA * C_BLOCKS + block) * 64)[None, :],)
    betas: gl.tuple = ()
    for block in gl.static_range(C_BLOCKS):
        betas = betas + (gl.load(affine + (INPUT_BETA * C_BLOCKS + block) * 64)[None, :],)

    for iteration in range(count_iterations(source.tiling)):
        for part in gl.static_range(PER_TILE):
            subtile = iteration * PER_TILE + part
            hopper.async_copy.wait_group(STAGES - 1)
            sync_warps()  # A thread reads what others copied.
            first = subtile % STAGES * C_BLOCKS
            samples = [subtiles.index(first).slice(column, 1, dim=1) for column in (0, 1, 2)]  # [ROWS, 1]
            a, b, c = [sample.load(layout).to(gl.float32) for sample in samples]
            pivot = median(a, b, c)
            centred: gl.tuple = ()
            for block in gl.static_range(C_BLOCKS):
                centred = centred + (widen(subtiles.index(first + block).load(layout)) - pivot,)
            sync_warps()  # No thread may copy over what another has yet to read.
            request_subtile(source, subtile + STAGES, C_BLOCKS)
            stats = row_stats(centred, eps, 64 * C_BLOCKS)
            if part == 0:
                hopper.mbarrier.wait(handover.empty, (iteration & 1) ^ 1)
            if len(handover.moments):
                hand_over_moments(handover.moments[0], part * ROWS, pivot, stats)
            for block in gl.static_range(C_BLOCKS):
                gamma = gammas[block]
                if RELOAD_GAMMA:
                    gamma = gl.load(affine + (INPUT_GAMMA * C_BLOCKS + block) * 64)[None, :]
                beta = betas[block]
                if block >= BETA_BLOCKS:
                    beta = gl.load(affine + (INPUT_BETA * C_BLOCKS + block) * 64)[None, :]
                values = apply_norm(centred[block], stats, gamma, beta)
                handover.normed.index(block).slice(part * ROWS, ROWS).store(values.to(gl.float16))
        arrive(handover.full.index(iteration % handover.full.shape[0]))
    hopper.async_copy.wait_group(0)


@gluon.jit
def mask_role(tables: MaskTables, handover: Handover, tiling: Tiling) -> None:
    """It hands over each tile's mask, in the scale of its batch element, and its corner in the planes."""
    lanes: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    element = -1
    scale = 1.0
    for iteration in range(count_iterations(tiling)):
        place = locate_tile(iteration * gl.num_programs(0) + gl.program_id(0), tiling)
        values = gl.load(
            tables.mask + (place.line * padded(tiling.n) + place.column + gl.arange(0, 64, lanes))
        )
        if place.line // tiling.rows != element:
            element = place.line // tiling.rows
            scale = 0.0
            for first in range(0, tables.splits, 256):
                split = first + gl.arange(0, 256, lanes)
                amax = gl.load(tables.amax + element * tables.splits + split, split < tables.splits, 0.0)
                scale = gl.maximum(scale, scale_above(gl.max(amax, 0)))
            gl.store(tables.scale + element, scale)
        hopper.mbarrier.wait(handover.empty, (iteration & 1) ^ 1)
        handover.mask.store(values * reciprocal(scale))
        # The offset fills the unused third place too: with one more live value, this role would spill.
        write_message(handover.corner, place.plane_row, place.plane_offset, place.plane_offset)
        arrive(handover.full.index(iteration % handover.full.shape[0]))


@gluon.jit
def store_moments_role(handover: Handover, moments: gl.tensor, tiling: Tiling) -> None:
    """A warp of its own, since a multiplying warpgroup's next fence would wait for these stores."""
    WARPGROUPS: gl.constexpr = handover.full.shape[0]
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, 1], [0, 1])
    for iteration in range(count_iterations(tiling)):
        tile = iteration * gl.num_programs(0) + gl.program_id(0)
        target = moments + tile * 64 + gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
        hopper.mbarrier.wait(handover.full.index(iteration % WARPGROUPS), iteration // WARPGROUPS & 1)
        for row in range(MOMENTS):
            gl.store(target, handover.moments[0].index(row).load(layout))
            target += 64 * tiling.tiles
        arrive(handover.empty)


@gluon.jit
def load_weights_role(
    weights: TMA, ring: Ring, steps: gl.tensor, C_BLOCKS: gl.constexpr, STEPS: gl.constexpr
) -> None:
    """Resident weights are loaded once. Others cycle through the ring, for all the warpgroups at once."""
    RESIDENT: gl.constexpr = ring.stages.shape[0] == STEPS * C_BLOCKS
    for index in range(STEPS * C_BLOCKS if RESIDENT else steps * C_BLOCKS):
        produce_block(ring, index, weights, (index // C_BLOCKS % STEPS * 128, index % C_BLOCKS * 64))


@gluon.jit
def skip_weights(ring: Ring, first: gl.tensor, last: gl.tensor) -> None:
    """Release stages that only other warpgroups need."""
    for index in range(first, last):
        arrive(consumer_wait(ring, index).done)


@gluon.jit
def multiply_role(
    own: OwnBlocks,
    inputs: MultiplyInputs,
    WARPGROUP: gl.constexpr,
    OPERAND_BLOCKS: gl.constexpr,
    GATE_BLOCKS: gl.constexpr,
    BIASED: gl.constexpr,
) -> None:
    """A step gives a block of left or right, from its values and gates, or two blocks of the output gate."""
    handover = inputs.handover
    out = own.out
    C_BLOCKS: gl.constexpr = handover.normed.shape[0]
    SMEM_BLOCKS: gl.constexpr = own.room[0].shape[0] if len(own.room) else 0
    WARPGROUPS: gl.constexpr = handover.full.shape[0]
    STEPS: gl.constexpr = OPERAND_BLOCKS + (GATE_BLOCKS + 1) // 2
    RESIDENT: gl.constexpr = inputs.weights.stages.shape[0] == STEPS * C_BLOCKS

    next_step = gl.minimum(first_step(WARPGROUP, WARPGROUPS, STEPS), inputs.steps)
    if not RESIDENT:
        skip_weights(inputs.weights, 0, next_step * C_BLOCKS)
    stored = 0
    for iteration in range(WARPGROUP, count_iterations(inputs.tiling), WARPGROUPS):
        hopper.mbarrier.wait(handover.full.index(WARPGROUP), iteration // WARPGROUPS & 1)
        row, offset, _ = read_message(handover.corner)
        mask = handover.mask.load(gl.SliceLayout(1, mma_layout(64)))[:, None]
        for c_block in gl.static_range(SMEM_BLOCKS):
            own.room[0].index(c_block).store(handover.normed.index(c_block).load(mma_layout(64)))
        if SMEM_BLOCKS:
            hopper.fence_async_shared()  # The tensor cores must see them. Each warp reads its own rows.
        normed: gl.tuple = ()
        for c_block in gl.static_range(SMEM_BLOCKS, C_BLOCKS):
            normed = normed + (
                handover.normed.index(c_block).load(gl.DotOperandLayout(0, mma_layout(128), 2)),
            )
        arrive(handover.empty)

        for step in range(next_step, next_step + STEPS):
            block = step % STEPS
            index = (block if RESIDENT else step) * C_BLOCKS
            operands = normed
            if SMEM_BLOCKS:
                operands = smem_operands(own.room[0], SMEM_BLOCKS, step) + normed
            acc = multiply(operands, WeightBlocks(inputs.weights, index, iteration == WARPGROUP), RESIDENT)
            if BIASED:
                acc += inputs.bias.index(block).load(gl.SliceLayout(0, mma_layout(128)))[None, :]
            first, second = halves(acc)  # [64 positions, 64 channels]
            if GATE_BLOCKS == 0 or block < OPERAND_BLOCKS:
                values = first * mask * fast_sigmoid(second, 1.0)
                stored = store_block(out, stored, values, (row, block * 64, offset), TRANSPOSE=True)
            else:
                channel = (2 * block - OPERAND_BLOCKS) * 64
                gates = fast_sigmoid(first, CEILING)
                stored = store_block(out, stored, gates, (row, channel, offset), TRANSPOSE=True)
                if GATE_BLOCKS % 2 == 0 or block < STEPS - 1:
                    gates = fast_sigmoid(second, CEILING)
                    stored = store_block(out, stored, gates, (row, channel + 64, offset), TRANSPOSE=True)
        next_step += STEPS
    if not RESIDENT:
        skip_weights(inputs.weights, next_step * C_BLOCKS, inputs.steps * C_BLOCKS)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "row_step", "mask_splits"])
def project_hopper_kernel(
    weights: TMA,
    planes: TMA,
    x: gl.tensor,
    moments: gl.tensor,  # written here, or None
    # Tables
    input_affine: gl.tensor,
    bias: gl.tensor,  # or None
    mask: gl.tensor,
    mask_amax: gl.tensor,
    mask_scale: gl.tensor,  # written here
    next_tile: gl.tensor,  # reset here, for the finish
    # Tiling
    n: gl.int32,
    rows: gl.int32,
    columns: gl.int32,
    tiles: gl.int32,
    row_step: gl.int32,
    mask_splits: gl.int32,
    # The layer, in blocks of 64 channels
    eps: gl.float32,
    C_BLOCKS: gl.constexpr,  # of x
    OPERAND_BLOCKS: gl.constexpr,  # of left and right together
    GATE_BLOCKS: gl.constexpr,  # of the output gate to store
    # HopperProject
    WARPGROUPS: gl.constexpr,
    REGISTERS: gl.constexpr,
    SUBTILE_ROWS: gl.constexpr,
    ROW_THREADS: gl.constexpr,
    X_STAGES: gl.constexpr,
    WEIGHT_STAGES: gl.constexpr,
    STAGING: gl.constexpr,
    SMEM_BLOCKS: gl.constexpr,
) -> None:
    STEPS: gl.constexpr = OPERAND_BLOCKS + (GATE_BLOCKS + 1) // 2
    tiling = Tiling(n, rows, columns, tiles, row_step)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    subtiles = gl.allocate_shared_memory(x.dtype.element_ty, [X_STAGES * C_BLOCKS, SUBTILE_ROWS, 64], plain)
    source = SubtileSource(x, subtiles, tiling)
    # These loads of x come before the PDL wait, which saves about a microsecond. That relies on two things.
    # The kernel before this one does not write these positions. And it lets this one start only after its own
    # wait, so all earlier kernels have completed. tests/kernels/test_pdl.py pins both.
    for subtile in range(X_STAGES):
        request_subtile(source, subtile, C_BLOCKS)

    normed = gl.allocate_shared_memory(gl.float16, [C_BLOCKS, 64, 64], weights.layout)
    tile_mask = gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = make_barriers(WARPGROUPS, ARRIVALS=2)
    empty = make_barriers(1, ARRIVALS=1 if moments is None else 2).index(0)
    tile_moments: gl.tuple = ()
    if moments is not None:
        tile_moments = (gl.allocate_shared_memory(gl.float32, [MOMENTS, 64, 1], plain),)
    handover = Handover(normed, tile_mask, tile_moments, allocate_messages(1).index(0), full, empty)
    ring = make_ring(allocate_blocks(weights, WEIGHT_STAGES), CONSUMERS=WARPGROUPS)  # [128, 64]
    rooms: gl.tuple = ()
    for _ in gl.static_range(WARPGROUPS):
        room: gl.tuple = ()
        if SMEM_BLOCKS:
            room = (gl.allocate_shared_memory(gl.float16, [SMEM_BLOCKS, 64, 64], weights.layout),)
        rooms = rooms + (room,)
    owns = [OwnBlocks(StagedOutput(planes, allocate_blocks(planes, STAGING)), room) for room in rooms]
    end_prologue()
    gl.store(next_tile, 0, gl.program_id(0) == 0)

    steps = first_step(count_iterations(tiling) - 1, WARPGROUPS, STEPS) + STEPS
    BIASED: gl.constexpr = bias is not None
    biases: Smem = ()
    if BIASED:
        biases = request_table(bias, STEPS, 128)
        hopper.async_copy.wait_group(0)
    inputs = MultiplyInputs(handover, ring, biases, tiling, steps)
    mask_tables = MaskTables(mask, mask_amax, mask_scale, mask_splits)
    # Without moments to store, the lists below are cut short of their last role.
    WORKERS: gl.constexpr = WARPGROUPS + (2 if moments is None else 3)
    if WARPGROUPS == 2:
        gl.warp_specialize(
            [
                (normalise_role, (source, handover, input_affine, eps, ROW_THREADS)),
                (multiply_role, (owns[0], inputs, 0, OPERAND_BLOCKS, GATE_BLOCKS, BIASED)),
                (multiply_role, (owns[1], inputs, 1, OPERAND_BLOCKS, GATE_BLOCKS, BIASED)),
                (load_weights_role, (weights, ring, steps, C_BLOCKS, STEPS)),
                (mask_role, (mask_tables, handover, tiling)),
                (store_moments_role, (handover, moments, tiling)),
            ][: 1 + WORKERS],
            worker_num_warps=[4, 4, 1, 1, 1][:WORKERS],
            worker_num_regs=[REGISTERS, REGISTERS, 24, 24, 24][:WORKERS],
        )
    else:
        gl.warp_specialize(
            [
                (normalise_role, (source, handover, input_affine, eps, ROW_THREADS)),
                (multiply_role, (owns[0], inputs, 0, OPERAND_BLOCKS, GATE_BLOCKS, BIASED)),
                (multiply_role, (owns[1], inputs, 1, OPERAND_BLOCKS, GATE_BLOCKS, BIASED)),
                (multiply_role, (owns[2], inputs, 2, OPERAND_BLOCKS, GATE_BLOCKS, BIASED)),
                (load_weights_role, (weights, ring, steps, C_BLOCKS, STEPS)),
                (mask_role, (mask_tables, handover, tiling)),
                (store_moments_role, (handover, moments, tiling)),
            ][: 1 + WORKERS],
            worker_num_warps=[4, 4, 4, 1, 1, 1][:WORKERS],
            worker_num_regs=[REGISTERS, REGISTERS, REGISTERS, 24, 24, 24][:WORKERS],
        )
