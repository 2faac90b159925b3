"""Pass 2 on Hopper: persistent, with tiles of 128 by 256 by 64.

    left, right -> producer (1 warp) -> [ring of 4] <--full, empty--> consumers -> [staging] -> product
                                                                      (2 warpgroups, of 64 rows each)

A stage is two blocks of left, [64, 64], and one of right, [256, 64] or if transposed [64, 256]. A descriptor
sees a row of every matrix as one row, and gives zeros beyond the last.
"""

from typing import NamedTuple

from trimul.kernels.hopper.arithmetic import mma_layout, quarters
from trimul.kernels.hopper.gluon import TMA, Smem, gl, gluon, hopper, tma_load
from trimul.kernels.hopper.memory import (
    Ring,
    StagedOutput,
    allocate_blocks,
    consumer_release,
    consumer_wait,
    end_prologue,
    make_ring,
    producer_acquire,
    store_block,
)

CONTRACT_STAGES = gl.constexpr(4)  # a power of two


class GemmSizes(NamedTuple):
    tiles: gl.tensor  # of all the matrices
    rows: gl.tensor
    columns: gl.tensor
    depth: gl.tensor


class GemmTile(NamedTuple):
    matrix: gl.tensor
    row: gl.tensor
    column: gl.tensor


class GemmPipeline(NamedTuple):
    ring: Ring  # of right. Its barriers serve left too.
    lefts: Smem  # a block for each stage and consumer
    sizes: GemmSizes


class GemmSources(NamedTuple):
    left: TMA
    right: TMA
    left_step: gl.tensor  # columns to the next matrix
    right_step: gl.tensor


@gluon.jit
def find_gemm_tile(tile: gl.tensor, sizes: GemmSizes) -> GemmTile:
    down = gl.cdiv(sizes.rows, 128)
    across = gl.cdiv(sizes.columns, 256)
    return GemmTile(
        matrix=tile // (down * across), row=tile // across % down * 128, column=tile % across * 256
    )


@gluon.jit
def left_block(pipeline: GemmPipeline, index: gl.tensor, HALF: gl.constexpr) -> Smem:
    return pipeline.lefts.index((index & (CONTRACT_STAGES - 1)) * 2 + HALF)


@gluon.jit
def contract_producer(pipeline: GemmPipeline, sources: GemmSources, LEFT_TRANSPOSED: gl.constexpr) -> None:
    RIGHT_TRANSPOSED: gl.constexpr = pipeline.ring.stages.shape[1] == 64
    STAGE_BYTES: gl.constexpr = 2 * sources.left.block_type.nbytes + sources.right.block_type.nbytes
    index = 0
    for number in range(gl.program_id(0), pipeline.sizes.tiles, gl.num_programs(0)):
        tile = find_gemm_tile(number, pipeline.sizes)
        left_start = tile.matrix * sources.left_step
        right_start = tile.matrix * sources.right_step
        for k in range(0, pipeline.sizes.depth, 64):
            stage = producer_acquire(pipeline.ring, index)
            hopper.mbarrier.expect(stage.done, STAGE_BYTES)
            corner = (k, right_start + tile.column) if RIGHT_TRANSPOSED else (tile.column, right_start + k)
            tma_load(sources.right, corner, stage.done, stage.block)
            for half in gl.static_range(2):
                if LEFT_TRANSPOSED:
                    corner = (k, left_start + tile.row + half * 64)
                else:
                    corner = (tile.row + half * 64, left_start + k)
                tma_load(sources.left, corner, stage.done, left_block(pipeline, index, half))
            index += 1


@gluon.jit
def contract_consumer(
    pipeline: GemmPipeline,
    out: StagedOutput,
    out_step: gl.tensor,
    HALF: gl.constexpr,
    LEFT_TRANSPOSED: gl.constexpr,
) -> None:
    """It takes the upper or the lower HALF of each tile's rows."""
    RIGHT_TRANSPOSED: gl.constexpr = pipeline.ring.stages.shape[1] == 64
    index = 0
    stored = 0
    for number in range(gl.program_id(0), pipeline.sizes.tiles, gl.num_programs(0)):
        acc = gl.zeros([64, 256], gl.float32, mma_layout(256))
        for k in range(0, pipeline.sizes.depth, 64):
            a = left_block(pipeline, index, HALF)
            b = consumer_wait(pipeline.ring, index).block
            left = a.permute((1, 0)) if LEFT_TRANSPOSED else a
            right = b if RIGHT_TRANSPOSED else b.permute((1, 0))
            acc = hopper.warpgroup_mma(left, right, acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(1, (acc,))  # The stage before has then been read.
            if k > 0:
                consumer_release(pipeline.ring, index - 1)
            index += 1
        acc = hopper.warpgroup_mma_wait(0, (acc,))
        consumer_release(pipeline.ring, index - 1)

        blocks = quarters(acc.to(out.staging.dtype))
        tile = find_gemm_tile(number, pipeline.sizes)
        for block in gl.static_range(4):
            if tile.column + block * 64 < pipeline.sizes.columns:  # Beyond that lies the next matrix.
                corner = (tile.row + HALF * 64, tile.matrix * out_step + tile.column + block * 64)
                stored = store_block(out, stored, blocks[block], corner, TRANSPOSE=False)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit(do_not_specialize=["tiles", "rows", "columns", "depth"])
def contract_hopper_kernel(
    left: TMA,
    right: TMA,
    out: TMA,
    # GemmSizes
    tiles: gl.int32,
    rows: gl.int32,
    columns: gl.int32,
    depth: gl.int32,
    # Each array's step to the next matrix
    left_step: gl.int32,
    right_step: gl.int32,
    out_step: gl.int32,
    LEFT_TRANSPOSED: gl.constexpr,
) -> None:
    pipeline = GemmPipeline(
        ring=make_ring(allocate_blocks(right, CONTRACT_STAGES), CONSUMERS=2),
        lefts=allocate_blocks(left, 2 * CONTRACT_STAGES),
        sizes=GemmSizes(tiles, rows, columns, depth),
    )
    upper = StagedOutput(out, allocate_blocks(out, 2))
    lower = StagedOutput(out, allocate_blocks(out, 2))
    end_prologue()
    gl.warp_specialize(
        [
            (contract_consumer, (pipeline, upper, out_step, 0, LEFT_TRANSPOSED)),
            (contract_consumer, (pipeline, lower, out_step, 1, LEFT_TRANSPOSED)),
            (contract_producer, (pipeline, GemmSources(left, right, left_step, right_step), LEFT_TRANSPOSED)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )
