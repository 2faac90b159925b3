"""Pass 3 on Hopper, with the gate after the output projection: a persistent kernel with two roles.

    counter -> load (1 warp) -> [tile queue] <--ready, empty--> finish -> [staging] -> y
    product, x, weights -------------> [ring] <--ready, empty--> (1 or 2 warpgroups)

All that a tile needs passes through the one ring, in the order of its use, so that no room waits idle for its
turn. Weights that fit beside the ring are loaded once instead. The upload leaves this kernel out.
"""

from typing import NamedTuple

from trimul.kernels.common import CEILING, normalise_chunk, standardise
from trimul.kernels.configs import GateLastFinish
from trimul.kernels.hopper.arithmetic import fast_sigmoid, halves, mma_layout, multiply, pinned
from trimul.kernels.hopper.gluon import TMA, gl, gluon, hopper, sync_warps
from trimul.kernels.hopper.launches import describe_pairs, launch_finish
from trimul.kernels.hopper.memory import (
    allocate_blocks,
    allocate_numbers,
    begin,
    locate_tile,
    make_ring,
    request_vectors,
    store_block,
)
from trimul.kernels.hopper.tiles import across, as_operand, feed, find_origin, pop, push, take
from trimul.kernels.launches import plan_pass, window_corner
from trimul.problem.sizes import Problem, ceil_div
from trimul.problem.tables import lay_out_tables
from trimul.runtime.compat import reinterpreter
from trimul.runtime.launch import Launch

reinterpret = reinterpreter(gl.shared_memory_descriptor)


class FinishShape(NamedTuple):
    """What is compiled in. A block is 64 wide."""

    chunks: int  # blocks across x
    blocks: int  # across the product
    x_parts: int  # stages to a block of x
    gate_stages: int  # of weights for a block of the result, two blocks to a stage
    output_stages: int
    stages: int
    cycling: bool
    staging: int
    parked: int
    add: bool
    biased: bool


@gluon.constexpr_function
def as_constants(shape: FinishShape) -> FinishShape:
    return FinishShape(*map(gl.constexpr, shape))


@gluon.constexpr_function
def count_reads(blocks: int, parts: int, stages: int) -> int:
    """Between its moments and its norm, a tile stays in registers (0) or the ring (1), or comes again (2)."""
    return 0 if blocks <= 4 else 1 if blocks * parts <= stages else 2


@gluon.jit
def view_ring(ring: gl.tuple, like: TMA) -> gl.tuple:
    """The same stages and barriers, for another descriptor's blocks."""
    stages, ready, empty = ring
    return (
        reinterpret(stages, like.dtype, [stages.shape[0]] + like.block_type.shape, like.layout),
        ready,
        empty,
    )


@gluon.jit
def load_role(sources: gl.tuple, work: gl.tuple, next_tile: gl.tensor, S: gl.constexpr) -> None:
    product, x, gate, output = sources
    WIDTH: gl.constexpr = product[0].block_type.shape[2]
    iteration, use, tile = 0, 0, gl.program_id(0)
    while tile < work[1][3]:
        line, column, row, offset = locate_tile(tile, work[1], WIDTH)
        use = feed(product, use, (row, 0, offset), 1, S.blocks)
        push(work, iteration, tile, WIDTH)
        for _ in range(1 + count_reads(S.chunks, S.x_parts, S.stages) // 2):
            use = feed(x, use, (line, column, 0), 2, S.chunks)
        slot = use if S.cycling else 0
        for first in range(0, 64 * S.chunks if S.cycling or iteration == 0 else 0, 64):
            slot = feed(output, feed(gate, slot, (first, 0), 1, S.chunks), (first, 0), 1, S.blocks)
            if S.cycling and S.add:  # x cannot stay in the ring, so it comes again, from L2.
                slot = feed(x, slot, (line, column, first), 2, 1)
        use = slot if S.cycling else use
        iteration, tile = iteration + 1, gl.num_programs(0) + gl.atomic_add(next_tile, 1, sem="relaxed")
    push(work, iteration, tile, WIDTH)  # This tells the other role to stop.


@gluon.jit
def joined(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    both = gl.join(first, second).permute((0, 2, 1)).reshape([first.shape[0], 2 * first.shape[1]])
    return gl.convert_layout(both, mma_layout(both.shape[1], gl.num_warps()), True)


@gluon.jit
def read(source: gl.tuple, use: gl.tensor, BLOCK: gl.constexpr, RELEASE: gl.constexpr) -> gl.tensor:
    """A block of x, from (ring, table); or of the product, from (ring, table, the mask's scale squared)."""
    if len(source) > 2:
        return take(source[0], use + BLOCK, True, RELEASE) * (across(source[1], BLOCK) * source[2])
    elif source[0][0].dtype == gl.float32:
        first = take(source[0], use + 2 * BLOCK, False, 0)
        return joined(first, take(source[0], use + 2 * BLOCK + 1, False, 2 * RELEASE))
    else:
        return take(source[0], use + BLOCK, False, RELEASE)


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
    PARTS: gl.constexpr = source[0][0].dtype.primitive_bitwidth // 16
    READS: gl.constexpr = count_reads(COUNT, PARTS, source[0][0].shape[0])
    blocks: gl.tuple = ()
    for block in gl.static_range(COUNT):
        values = read(source, use, block, READS // 2 if READS or HOLD else COUNT * (block == COUNT - 1))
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
    return origin, moments, () if READS else blocks, use + READS // 2 * COUNT * PARTS


@gluon.jit
def normalise_block(source: gl.tuple, tile: gl.tuple, BLOCK: gl.constexpr, HOLD: gl.constexpr) -> gl.tensor:
    """As float16 [positions, 64]."""
    origin, moments, blocks, use = tile
    COUNT: gl.constexpr = source[1].shape[0] // len(source)  # The norm's weight and bias end the table.
    centred = blocks[BLOCK] if len(blocks) > 0 else read(source, use, BLOCK, 0 if HOLD else 1) - origin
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
def store_last(state: gl.tuple, STEP: gl.constexpr, STEPS: gl.constexpr) -> gl.tensor:
    out, stored, update, corner = state
    if STEP == STEPS // 4 and corner[2] >= 0:
        store_block(out, stored - 1, update, corner, False)
    return state


@gluon.jit
def gate_last_role(out: gl.tuple, rings: gl.tuple, inputs: gl.tuple, S: gl.constexpr) -> None:
    queue, plane_ring, x_ring, weight_ring, parking = rings
    input_affine, gate_bias, product_affine, output_affine, eps = inputs
    HOLD: gl.constexpr = S.add and not S.cycling  # x stays in the ring to be added.
    hopper.async_copy.wait_group(0)
    sync_warps()  # Each thread copied a part of the tables.
    stored, iteration, use, tile = 0, 0, 0, pop(queue, 0)
    while tile[0] >= 0:
        line, column, scale = tile
        # Positions in the padding may hold anything. Each row keeps to itself, and the store clips those.
        product, x_source = (plane_ring, product_affine, scale * scale), (x_ring, input_affine)
        surveyed = survey(product, use, eps, False)
        z: gl.tuple = ()
        for block in gl.static_range(S.blocks):
            values = normalise_block(product, surveyed, block, False)
            if block < S.parked:
                parking.index(block).store(values)
                hopper.fence_async_shared()  # The tensor cores must see it. Each warp reads its own rows.
            z = z + (parking.index(block) if block < S.parked else as_operand(pinned(values)),)

        x_tile = survey(x_source, use + S.blocks, eps, HOLD)
        x: gl.tuple = ()
        for chunk in gl.static_range(S.chunks):
            x = x + (as_operand(pinned(normalise_block(x_source, x_tile, chunk, HOLD))),)
        use = x_tile[3] + S.chunks * S.x_parts

        # While the tensor cores work on a gate, the last block is stored; while on an update, its gate opens.
        weights, slot = (weight_ring, iteration == 0), use if S.cycling else 0
        last = gl.zeros([16 * gl.num_warps(), 64], out[1].dtype, mma_layout(64, gl.num_warps()))
        for chunk in range(S.chunks):
            waiting = (out, stored, last, (line, column, chunk * 64 - 64))
            logit = multiply(x, weights, slot, S.cycling, store_last, waiting)[0]
            logits = quarters_of(logit + across(gate_bias, chunk) if S.biased else logit)
            update, gate = multiply(z, weights, slot + S.gate_stages, S.cycling, open_gate, logits)
            stored, slot = stored + 1, slot + S.gate_stages + S.output_stages
            update *= across(output_affine, chunk)
            if S.biased:
                update += across(output_affine, S.chunks + chunk)
            update *= joined(joined(gate[0], gate[1]), joined(gate[2], gate[3]))
            if S.add:
                update += read(x_source, x_tile[3] + chunk * S.x_parts if HOLD else slot, 0, 1)
                slot += S.cycling * S.x_parts
            last = update.to(last.dtype)
        store_block(out, stored - 1, last, (line, column, S.chunks * 64 - 64), False)
        iteration, use, tile = iteration + 1, slot if S.cycling else use, pop(queue, iteration + 1)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit(do_not_specialize=["n", "rows", "columns", "tiles", "row_step"])
def finish_gate_last_kernel(
    product: TMA, x: TMA, gate_weights: TMA, weights: TMA, y: TMA,
    input_affine: gl.tensor, product_affine: gl.tensor, output_affine: gl.tensor, gate_bias: gl.tensor,
    mask_scale: gl.tensor, next_tile: gl.tensor,
    n: gl.int32, rows: gl.int32, columns: gl.int32, tiles: gl.int32, row_step: gl.int32, eps: gl.float32,
    SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    S: gl.constexpr = as_constants(SHAPE)
    queue = make_ring(allocate_numbers(2), 1)
    plane_ring = make_ring(allocate_blocks(product, S.stages), 1)  # [64 channels, positions]
    x_ring = view_ring(plane_ring, x)  # [positions, 64 channels, or 32 in float32]
    if S.cycling:
        weight_ring = view_ring(plane_ring, weights)  # [64, 128]
    else:
        weight_ring = make_ring(allocate_blocks(weights, S.chunks * (S.gate_stages + S.output_stages)), 1)
    ROWS: gl.constexpr = 16 * gl.num_warps()
    parking = gl.allocate_shared_memory(gl.float16, [S.parked, ROWS, 64], weights.layout) if S.parked else ()
    begin()
    inputs = (
        request_vectors(input_affine, 2 * S.chunks, 64),
        request_vectors(gate_bias, S.chunks, 64) if S.biased else (),
        request_vectors(product_affine, 3 * S.blocks, 64),
        request_vectors(output_affine, (1 + S.biased) * S.chunks, 64),
        eps,
    )
    out, rings = (y, allocate_blocks(y, S.staging)), (queue, plane_ring, x_ring, weight_ring, parking)
    sources = (product, plane_ring), (x, x_ring), (gate_weights, weight_ring), (weights, weight_ring)
    gl.warp_specialize([
        (gate_last_role, (out, rings, inputs, S)),
        (load_role, (sources, (queue, (n, rows, columns, tiles, row_step), mask_scale), next_tile, S)),
    ], [1], [24])  # fmt: skip


@plan_pass.register
def plan_gate_last(config: GateLastFinish, problem: Problem, planes: str) -> Launch:
    parts = problem.dtype.itemsize // 2
    shape = FinishShape(
        chunks=problem.dim // 64,
        blocks=problem.hidden // 64,
        x_parts=parts,
        gate_stages=ceil_div(problem.dim, 128),
        output_stages=ceil_div(problem.hidden, 128),
        add=problem.variant.add,
        biased=problem.biased,
        **{name: count for name, count in vars(config).items() if name in FinishShape._fields},
    )
    x = describe_pairs(window_corner(problem), problem, 64 * config.warpgroups, 64 // parts)
    gate_bias = lay_out_tables(problem).bias.plus(4 * problem.hidden)
    return launch_finish(finish_gate_last_kernel, config, problem, 128, x=x, gate_bias=gate_bias, SHAPE=shape)
