"""Pass 3 on Hopper, with the gate after the output projection: a persistent kernel with three roles.

    counter -> load tiles (1 warp) -> [tile queue] <--ready, empty--> both other roles
    product ------------------------> [plane ring] <--ready, empty--> finish -> [staging] -> y
    x, for gate and residual -----------> [x ring] <--ready, empty--> (1 or 2 warpgroups)
    weights -> load (1 warp) ------> [weight ring] <--ready, empty-->

The upload leaves this out.
"""

from typing import Any, NamedTuple

from trimul.kernels.common import CEILING, normalise_chunk, padded, standardise
from trimul.kernels.configs import GateLastFinish
from trimul.kernels.hopper.arithmetic import fast_sigmoid, halves, mma_layout, multiply, pinned
from trimul.kernels.hopper.gluon import TMA, gl, gluon, hopper, sync_warps
from trimul.kernels.hopper.launches import launch_finish
from trimul.kernels.hopper.memory import (
    allocate_blocks,
    allocate_numbers,
    begin,
    make_ring,
    request_vectors,
    store_block,
)
from trimul.kernels.hopper.tiles import across, as_operand, feed, find_origin, pop, push, take
from trimul.kernels.launches import plan_pass
from trimul.problem.sizes import Problem
from trimul.problem.tables import lay_out_tables
from trimul.runtime.launch import NOTHING, Launch, Pointer


class FinishShape(NamedTuple):
    """What is compiled in. Counts are of blocks, which are 64 wide."""

    chunks: int  # across x
    blocks: int  # across the product
    cycling: bool  # The weights do not all fit their ring.
    plane_stages: int
    x_stages: int
    staging: int
    weight_stages: int
    weight_group: int
    pins: bool
    parked: int  # of the normalised product, which wait in shared memory
    add: bool
    biased: bool


@gluon.constexpr_function
def as_constants(shape: FinishShape) -> FinishShape:
    return FinishShape(*map(gl.constexpr, shape))


@gluon.constexpr_function
def count_reads(blocks: int, stages: int, planes: bool) -> int:
    """Between its moments and its norm, a tile stays in registers (0) or its ring (1), or comes again (2)."""
    return 0 if blocks <= (4 if planes else 2) else 1 if blocks <= stages else 2


@gluon.jit
def load_role(
    sources: gl.tuple, work: gl.tuple, next_tile: gl.tensor, S: gl.constexpr, X_TIMES: gl.constexpr
) -> None:
    product, x = sources
    iteration, plane_use, x_use, tile = 0, 0, 0, gl.program_id(0)
    while tile < work[1][3]:
        line, column, row, offset = push(work, iteration, tile, product[0].block_type.shape[2])
        for _ in range(1 + count_reads(S.blocks, S.plane_stages, True) // 2):
            plane_use = feed(product, plane_use, (row, offset), 1, S.blocks)
        for _ in range(X_TIMES):
            x_use = feed(x, x_use, (line, column), 2, S.chunks)
        iteration, tile = iteration + 1, gl.num_programs(0) + gl.atomic_add(next_tile, 1, sem="relaxed")
    push(work, iteration, tile, 64)  # This tells the others to stop.


@gluon.jit
def alternate_weights_role(sources: gl.tuple, queue: gl.tuple, S: gl.constexpr) -> None:
    """Each chunk's gate and then its projection: once if they fit, and otherwise for each tile."""
    gate, output = sources
    iteration, use = 0, 0
    while pop(queue, iteration)[0] >= 0:
        for chunk in range(S.chunks if S.cycling or iteration == 0 else 0):
            use = feed(output, feed(gate, use, (chunk * 64,), 1, S.chunks), (chunk * 64,), 1, S.blocks)
        iteration += 1


@gluon.jit
def read(source: gl.tuple, use: gl.tensor, BLOCK: gl.constexpr, KEEP: gl.constexpr) -> gl.tensor:
    """A block of x, from (ring, table); or of the product, from (ring, table, the mask's scale squared)."""
    COUNT: gl.constexpr = source[1].shape[0] // len(source)
    FREED: gl.constexpr = 1 if source[0][0].shape[0] < COUNT else COUNT * (BLOCK == COUNT - 1)
    values = take(source[0], use + BLOCK, len(source) > 2, 0 if KEEP else FREED)
    return values * (across(source[1], BLOCK) * source[2]) if len(source) > 2 else values


@gluon.jit
def quarters_of(values: gl.tensor) -> gl.tuple:
    first, second = halves(values)
    return halves(first) + halves(second)


@gluon.jit
def eighths(values: gl.tensor) -> gl.tuple:
    first, second = halves(values)
    return quarters_of(first) + quarters_of(second)


@gluon.jit
def survey(source: gl.tuple, use: gl.tensor, eps: gl.tensor, HOLD: gl.constexpr) -> gl.tuple:
    """A tile's origin and moments; its blocks, if they stay in registers; and the use at which it is last."""
    COUNT: gl.constexpr = source[1].shape[0] // len(source)
    READS: gl.constexpr = count_reads(COUNT, source[0][0].shape[0], len(source) > 2)
    blocks: gl.tuple = ()
    for block in gl.static_range(COUNT):
        values = read(source, use, block, READS == 1 or HOLD)
        if block == 0:
            origin = find_origin(values)
            total = gl.zeros([values.shape[0], 8], gl.float32, mma_layout(8, gl.num_warps()))
            squares = total
        parts = eighths(values - origin)  # Narrow sums take few registers.
        for index in gl.static_range(8):
            total, squares = total + parts[index], squares + parts[index] * parts[index]
        blocks = blocks + (values - origin,)
    rows: gl.constexpr = gl.SliceLayout(1, mma_layout(64, gl.num_warps()))
    sums = [gl.convert_layout(gl.sum(narrow, 1), rows, True) for narrow in (total, squares)]
    moments = standardise(sums[0], sums[1], eps, 64 * COUNT)
    return origin, moments, () if READS else blocks, use + READS // 2 * COUNT


@gluon.jit
def load_moments(moments: gl.tensor, line: gl.tensor, column: gl.tensor, columns: gl.tensor) -> gl.tuple:
    """As `survey` begins, from what the projection found."""
    run = column + gl.arange(0, 16 * gl.num_warps(), gl.SliceLayout(1, mma_layout(64, gl.num_warps())))
    pairs = moments + (line.to(gl.int64) * padded(columns) + run) * 2
    return gl.load(pairs, run < columns)[:, None], (gl.load(pairs + 1, run < columns)[:, None], 0.0), ()


@gluon.jit
def normalise_block(source: gl.tuple, tile: gl.tuple, BLOCK: gl.constexpr, HOLD: gl.constexpr) -> gl.tensor:
    """As float16 [positions, 64]."""
    origin, moments, blocks, use = tile
    COUNT: gl.constexpr = source[1].shape[0] // len(source)  # The norm's weight and bias end the table.
    centred = blocks[BLOCK] if len(blocks) > 0 else read(source, use, BLOCK, HOLD) - origin
    row: gl.constexpr = (len(source) - 2) * COUNT + BLOCK
    gamma, beta = across(source[1], row), across(source[1], row + COUNT)
    return normalise_chunk(centred, moments, gamma, beta).to(gl.float16)


@gluon.jit
def open_gate(quarters: gl.tuple, STEP: gl.constexpr, STEPS: gl.constexpr) -> gl.tuple:
    """Turn a step's share of the logits into gates."""
    done: gl.tuple = ()
    for index in gl.static_range(4):
        part = quarters[index]
        done = done + (pinned(fast_sigmoid(part, CEILING)) if index * STEPS // 4 == STEP else part,)
    return done


@gluon.jit
def open_gate2(quarters: gl.tuple, STEP: gl.constexpr, STEPS: gl.constexpr) -> gl.tuple:
    done: gl.tuple = ()
    for index in gl.static_range(4):
        part = quarters[index]
        done = done + (fast_sigmoid(part, CEILING) if index * STEPS // 4 == STEP else part,)
    return done


@gluon.jit
def store_last(state: gl.tuple, STEP: gl.constexpr, STEPS: gl.constexpr) -> gl.tensor:
    out, stored, update, corner = state
    if STEP == STEPS // 4 and corner[2] >= 0:
        store_block(out, stored - 1, update, corner, False)
    return state


@gluon.jit
def joined(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    both = gl.join(first, second).permute((0, 2, 1)).reshape([first.shape[0], 2 * first.shape[1]])
    return gl.convert_layout(both, mma_layout(both.shape[1], gl.num_warps()), True)


@gluon.jit
def gate_last_role(out: gl.tuple, rings: gl.tuple, inputs: gl.tuple, S: gl.constexpr) -> None:
    queue, plane_ring, x_ring, weight_ring, parking = rings
    input_affine, gate_bias, product_affine, output_affine, mask_scale, x_moments, columns, eps = inputs
    HOLD: gl.constexpr = S.add and S.x_stages >= S.chunks
    hopper.async_copy.wait_group(0)
    sync_warps()  # Each thread copied a part of the tables.
    stored, iteration, plane_use, x_use, use, tile = 0, 0, 0, 0, 0, pop(queue, 0)
    while tile[0] >= 0:
        element, line, column = tile
        scale, weights = gl.load(mask_scale + element), (weight_ring, iteration == 0)
        if len(x_moments) > 0:  # These arrive while the product is normalised, so nothing may wait with them.
            scale = pinned(scale)
            x_tile = load_moments(x_moments[0], line, column, columns) + (x_use,)

        # Positions in the padding may hold anything. Each row keeps to itself, and the store clips those.
        product = (plane_ring, product_affine, scale * scale)
        surveyed = survey(product, plane_use, eps, False)
        plane_use = surveyed[3] + S.blocks
        z: gl.tuple = ()
        for block in gl.static_range(S.blocks):
            values = normalise_block(product, surveyed, block, False)
            if block < S.parked:
                parking.index(block).store(values)
                hopper.fence_async_shared()  # The tensor cores must see it. Each warp reads its own rows.
            z = z + (parking.index(block) if block < S.parked else as_operand(pinned(values)),)

        if len(x_moments) == 0:
            x_tile = survey((x_ring, input_affine), x_use, eps, HOLD)
        x: gl.tuple = ()
        for chunk in gl.static_range(S.chunks):
            x = x + (as_operand(pinned(normalise_block((x_ring, input_affine), x_tile, chunk, HOLD))),)
        x_use = x_tile[3] + (S.add and not HOLD) * S.chunks  # where x is found to add it

        # While the tensor cores work on a gate, the last block is stored; while on an update, its gate opens.
        last = gl.zeros([16 * gl.num_warps(), 64], out[1].dtype, mma_layout(64, gl.num_warps()))
        for chunk in range(S.chunks):
            waiting = (out, stored, last, (line, column, chunk * 64 - 64))
            logit = multiply(x, weights, use, S.cycling, store_last, waiting)[0]
            logits = quarters_of(logit + across(gate_bias, chunk) if S.biased else logit)
            use += S.chunks // S.weight_group
            update, gate = multiply(z, weights, use, S.cycling, open_gate if S.pins else open_gate2, logits)
            update *= across(output_affine, chunk)
            if S.biased:
                update += across(output_affine, S.chunks + chunk)
            update *= joined(joined(gate[0], gate[1]), joined(gate[2], gate[3]))
            last = (update + take(x_ring, x_use + chunk, False) if S.add else update).to(last.dtype)
            stored, use = stored + 1, use + S.blocks // S.weight_group
        store_block(out, stored - 1, last, (line, column, S.chunks * 64 - 64), False)
        iteration, x_use, use = iteration + 1, x_use + S.chunks, use * S.cycling
        tile = pop(queue, iteration)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "row_step"])
def finish_gate_last_kernel(
    product: TMA, gate_source: TMA, gate_weights: TMA, weights: TMA, y: TMA,
    input_affine: gl.tensor, product_affine: gl.tensor, output_affine: gl.tensor, gate_bias: gl.tensor,
    mask_scale: gl.tensor, moments: gl.tensor, next_tile: gl.tensor,
    n: gl.int32, rows: gl.int32, columns: gl.int32, tiles: gl.int32, row_step: gl.int32, eps: gl.float32,
    SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    """The gate's source is x."""
    S: gl.constexpr = as_constants(SHAPE)
    # x stays in its ring to be added, if it fits. Otherwise it comes again, from L2.
    SURVEYS: gl.constexpr = count_reads(S.chunks, S.x_stages, False) // 2 if moments is None else 0
    X_TIMES: gl.constexpr = 1 + SURVEYS + (S.add and S.x_stages < S.chunks)
    queue, sizes = make_ring(allocate_numbers(2), 2), (n, rows, columns, tiles, row_step)
    weight_ring = make_ring(allocate_blocks(weights, S.weight_stages), 1)  # [64, 64]
    plane_ring = make_ring(allocate_blocks(product, S.plane_stages), 1)  # [64 channels, positions]
    x_ring = make_ring(allocate_blocks(gate_source, S.x_stages), 1)  # [positions, 64 channels]
    ROWS: gl.constexpr = 16 * gl.num_warps()
    parking = gl.allocate_shared_memory(gl.float16, [S.parked, ROWS, 64], weights.layout) if S.parked else ()
    begin()
    tables = (
        request_vectors(input_affine, 2 * S.chunks, 64),
        request_vectors(gate_bias, S.chunks, 64) if S.biased else (),
        request_vectors(product_affine, 3 * S.blocks, 64),
        request_vectors(output_affine, (1 + S.biased) * S.chunks, 64),
    )
    inputs = tables + (mask_scale, () if moments is None else (moments,), columns, eps)
    out, rings = (y, allocate_blocks(y, S.staging)), (queue, plane_ring, x_ring, weight_ring, parking)
    gl.warp_specialize([
        (gate_last_role, (out, rings, inputs, S)),
        (load_role, (((product, plane_ring), (gate_source, x_ring)), (queue, sizes), next_tile, S, X_TIMES)),
        (alternate_weights_role, (((gate_weights, weight_ring), (weights, weight_ring)), queue, S)),
    ], [1, 1], [24, 24])  # fmt: skip


@plan_pass.register
def plan_gate_last(config: GateLastFinish, problem: Problem, planes: str) -> Launch:
    sizes: dict[str, Any] = dict(chunks=problem.dim // 64, blocks=problem.hidden // 64)
    sizes["cycling"] = config.weight_stages * config.weight_group < sizes["chunks"] * (
        sizes["chunks"] + sizes["blocks"]
    )
    rings = {name: count for name, count in vars(config).items() if name in FinishShape._fields}
    arguments = dict(
        gate_bias=lay_out_tables(problem).bias.plus(4 * problem.hidden),
        moments=Pointer("moments") if problem.keeps_moments else NOTHING,
        SHAPE=FinishShape(**sizes, **rings, add=problem.variant.add, biased=problem.biased),
    )
    return launch_finish(finish_gate_last_kernel, config, problem, planes, **arguments)
