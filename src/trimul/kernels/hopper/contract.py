"""Pass 2 on Hopper: persistent, with tiles of 128 by 256 by 64.

    left, right -> load (1 warp) -> [ring of 4] <--ready, empty--> multiply -> [staging] -> product
                                                                   (2 warpgroups, of 64 rows each)

A stage is two blocks of left, [64, 64], and one of right, [256, 64] or if transposed [64, 256]. A descriptor
sees a row of every matrix as one row, and gives zeros beyond the last.
"""

from trimul.kernels.hopper.arithmetic import halves, mma_layout
from trimul.kernels.hopper.gluon import TMA, gl, gluon, hopper, tma_load
from trimul.kernels.hopper.memory import allocate_blocks, await_stage, begin, make_ring, release, store_block


@gluon.jit
def place_tile(tile: gl.tensor, sizes: gl.tuple) -> gl.tuple:
    """A tile's matrix, and its corner in that."""
    _, rows, columns, _ = sizes
    down, across = gl.cdiv(rows, 128), gl.cdiv(columns, 256)
    return tile // (down * across), tile // across % down * 128, tile % across * 256


@gluon.jit
def load_operands_role(inputs: gl.tuple, sources: gl.tuple, LEFT_TRANSPOSED: gl.constexpr) -> None:
    ring, lefts, sizes = inputs
    left, right, left_step, right_step = sources
    tiles, _, _, depth = sizes
    use = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        matrix, i, j = place_tile(tile, sizes)
        a, b = matrix * left_step, matrix * right_step
        for k in range(0, depth, 64):
            stage, ready = await_stage(ring, use, False)
            hopper.mbarrier.expect(ready, 2 * left.block_type.nbytes + right.block_type.nbytes)
            tma_load(right, (k, b + j) if stage.shape[0] == 64 else (j, b + k), ready, stage)
            for half in gl.static_range(2):
                corner = (k, a + i + half * 64) if LEFT_TRANSPOSED else (i + half * 64, a + k)
                tma_load(left, corner, ready, lefts.index((use & 3) * 2 + half))
            use += 1


@gluon.jit
def contract_role(inputs: gl.tuple, out: gl.tuple, HALF: gl.constexpr, LEFT_TRANSPOSED: gl.constexpr) -> None:
    ring, lefts, sizes = inputs
    tiles, _, columns, depth = sizes
    target, staging, step = out
    use, stored = 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        total = gl.zeros([64, 256], gl.float32, mma_layout(256))
        for k in range(0, depth, 64):
            a, b = lefts.index((use & 3) * 2 + HALF), await_stage(ring, use, True)[0]
            left = a.permute((1, 0)) if LEFT_TRANSPOSED else a
            right = b if b.shape[0] == 64 else b.permute((1, 0))
            total = hopper.warpgroup_mma(left, right, total, is_async=True)
            total = hopper.warpgroup_mma_wait(1, (total,))
            if k > 0:
                release(ring, use - 1)
            use += 1
        total = hopper.warpgroup_mma_wait(0, (total,))
        release(ring, use - 1)
        first, second = halves(total.to(staging.dtype))
        blocks = halves(first) + halves(second)
        matrix, i, j = place_tile(tile, sizes)
        for block in gl.static_range(4):
            if j + block * 64 < columns:  # Beyond that lies the next matrix.
                corner = (i + HALF * 64, matrix * step + j + block * 64)
                stored = store_block((target, staging), stored, blocks[block], corner, False)
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit(do_not_specialize=["tiles", "rows", "columns", "depth"])
def contract_hopper_kernel(
    left: TMA, right: TMA, out: TMA, tiles: gl.int32, rows: gl.int32, columns: gl.int32, depth: gl.int32,
    left_step: gl.int32, right_step: gl.int32, out_step: gl.int32, LEFT_TRANSPOSED: gl.constexpr,
) -> None:  # fmt: skip
    sizes = (tiles, rows, columns, depth)
    inputs = (make_ring(allocate_blocks(right, 4), 2), allocate_blocks(left, 8), sizes)
    upper, lower = (out, allocate_blocks(out, 2), out_step), (out, allocate_blocks(out, 2), out_step)
    begin()
    gl.warp_specialize([
        (contract_role, (inputs, upper, 0, LEFT_TRANSPOSED)),
        (contract_role, (inputs, lower, 1, LEFT_TRANSPOSED)),
        (load_operands_role, (inputs, (left, right, left_step, right_step), LEFT_TRANSPOSED)),
    ], [4, 1], [232, 40])  # fmt: skip
