"""Pass 2 on Hopper: a persistent kernel whose tiles are 128 rows by COLUMNS, summed 64 terms at a time.

    left, right -> load (1 warp) --TMA--> [ring] --ready/empty--> multiply -> [staging] --TMA--> product
                                                                  (2 warpgroups, of 64 rows each)

A descriptor sees a row of every matrix as one row, and gives zeros beyond the last.
"""

from trimul.kernels.hopper.arithmetic import halves, mma_layout
from trimul.kernels.hopper.gluon import gl, gluon, hopper, sync_warps, tma_load
from trimul.kernels.hopper.memory import allocate_blocks, await_stage, begin, make_ring, signal, store_block


@gluon.jit
def place_tile(tile: gl.tensor, sizes: gl.tuple, COLUMNS: gl.constexpr) -> gl.tuple:
    """A tile's matrix, and its corner in that."""
    _, rows, columns, _ = sizes
    down, across = gl.cdiv(rows, 128), gl.cdiv(columns, COLUMNS)
    return tile // (down * across), tile // across % down * 128, tile % across * COLUMNS


@gluon.jit
def load_operands_role(inputs: gl.tuple, sources: gl.tuple, TRANSPOSED: gl.constexpr) -> None:
    ring, lefts, sizes = inputs
    left, right, left_step, right_step = sources
    tiles, _, _, depth = sizes
    use = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        matrix, i, j = place_tile(tile, sizes, right.block_type.shape[TRANSPOSED % 2])
        a, b = matrix * left_step, matrix * right_step
        for k in range(0, depth, 64):
            stage, ready = await_stage(ring, use, False)
            hopper.mbarrier.expect(ready, 2 * left.block_type.nbytes + right.block_type.nbytes)
            tma_load(right, (k, b + j) if TRANSPOSED % 2 else (j, b + k), ready, stage)
            for half in gl.static_range(2):
                corner = (k, a + i + half * 64) if TRANSPOSED // 2 else (i + half * 64, a + k)
                tma_load(left, corner, ready, lefts.index(use % ring[0].shape[0] * 2 + half))
            use += 1


@gluon.jit
def contract_role(
    inputs: gl.tuple, out: gl.tuple, step: gl.tensor, HALF: gl.constexpr, TRANSPOSED: gl.constexpr
) -> None:
    ring, lefts, sizes = inputs
    rights, _, empty = ring
    tiles, _, columns, depth = sizes
    STAGES: gl.constexpr = rights.shape[0]
    COLUMNS: gl.constexpr = rights.shape[1 + TRANSPOSED % 2]
    use, stored = 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        total = gl.zeros([64, COLUMNS], gl.float32, mma_layout(COLUMNS))
        for k in range(0, depth, 64):
            a, b = lefts.index(use % STAGES * 2 + HALF), await_stage(ring, use, True)[0]
            left, right = (
                a.permute((1, 0)) if TRANSPOSED // 2 else a,
                b if TRANSPOSED % 2 else b.permute((1, 0)),
            )
            total = hopper.warpgroup_mma_wait(1, (hopper.warpgroup_mma(left, right, total, is_async=True),))
            sync_warps()  # Every warp has now done with the stage before this one.
            hopper.mbarrier.arrive(empty.index((use + STAGES - 1) % STAGES), pred=k > 0)
            use += 1
        total = hopper.warpgroup_mma_wait(0, (total,))
        signal(empty.index((use - 1) % STAGES))
        blocks = halves(total.to(out[1].dtype))
        if COLUMNS == 256:
            blocks = halves(blocks[0]) + halves(blocks[1])
        matrix, i, j = place_tile(tile, sizes, COLUMNS)
        for block in gl.static_range(COLUMNS // 64):
            if j + block * 64 < columns:  # Beyond that lies the next matrix.
                stored = store_block(
                    out, stored, blocks[block], (i + HALF * 64, matrix * step + j + block * 64), False
                )
    hopper.tma.store_wait(0)  # Shared memory must outlive the last stores.


@gluon.jit(do_not_specialize=["tiles", "rows", "columns", "depth"])
def contract_hopper_kernel(
    left: hopper.tma.tensor_descriptor,
    right: hopper.tma.tensor_descriptor,
    out: hopper.tma.tensor_descriptor,
    tiles: gl.int32,
    rows: gl.int32,
    columns: gl.int32,
    depth: gl.int32,
    left_step: gl.int32,
    right_step: gl.int32,
    out_step: gl.int32,
    TRANSPOSED: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """TRANSPOSED is 2 for left, plus 1 for right. A stage is one block of right and two of left, [64, 64]."""
    ring = make_ring(allocate_blocks(right, STAGES), 2)
    inputs = (ring, allocate_blocks(left, 2 * STAGES), (tiles, rows, columns, depth))
    upper, lower = (out, allocate_blocks(out, 2)), (out, allocate_blocks(out, 2))
    begin()
    gl.warp_specialize(
        [
            (contract_role, (inputs, upper, out_step, 0, TRANSPOSED)),
            (contract_role, (inputs, lower, out_step, 1, TRANSPOSED)),
            (load_operands_role, (inputs, (left, right, left_step, right_step), TRANSPOSED)),
        ],
        [4, 1],
        [232, 40],  # registers; the first role gets the rest
    )
