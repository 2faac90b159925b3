"""The products and the sigmoid of the Hopper kernels."""

from typing import NamedTuple

from trimul.kernels.hopper.gluon import Smem, gl, gluon, hopper
from trimul.kernels.hopper.memory import Ring, consumer_release, consumer_wait


class WeightBlocks(NamedTuple):
    """The weights of one product: blocks of [outputs, 64], one or two to a stage."""

    ring: Ring
    first: gl.tensor  # the pipeline index of their first stage
    arriving: gl.tensor  # Resident weights may not have landed yet. That is so for a consumer's first tile.


@gluon.constexpr_function
def mma_layout(columns: int, warps: int = 4) -> gl.NVMMADistributedLayout:
    """An accumulator, of 16 rows to a warp."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.jit
def halves(values: gl.tensor) -> gl.tuple:
    """An accumulator's first and second half of the columns. No value leaves its thread."""
    first, second = values.reshape([values.shape[0], 2, values.shape[1] // 2]).permute((0, 2, 1)).split()
    layout: gl.constexpr = mma_layout(first.shape[1], gl.num_warps())
    return gl.convert_layout(first, layout, True), gl.convert_layout(second, layout, True)


@gluon.jit
def quarters(values: gl.tensor) -> gl.tuple:
    first, second = halves(values)
    return halves(first) + halves(second)


@gluon.jit
def multiply_overlapped(
    operands: gl.tuple, weights: WeightBlocks, RESIDENT: gl.constexpr, OVERLAP: gl.constexpr, state: gl.tuple
) -> gl.tuple:
    """`multiply`, which calls `state = OVERLAP(state, block, blocks)` while each block's wgmma is in flight.

    It returns the product and the state.
    """
    ring = weights.ring
    OUTPUTS: gl.constexpr = ring.stages.shape[1]
    PER_STAGE: gl.constexpr = ring.stages.shape[2] // 64
    acc = gl.zeros([16 * gl.num_warps(), OUTPUTS], gl.float32, mma_layout(OUTPUTS, gl.num_warps()))
    if RESIDENT:
        for later in range((len(operands) + PER_STAGE - 1) // PER_STAGE if weights.arriving else 0):
            hopper.mbarrier.wait(ring.full.index(weights.first + later), 0)
    for block in gl.static_range(len(operands)):
        index = weights.first + block // PER_STAGE
        if block % PER_STAGE == 0:
            stage = ring.stages.index(index) if RESIDENT else consumer_wait(ring, index).block
        weight = stage.slice(block % PER_STAGE * 64, 64, dim=1) if PER_STAGE > 1 else stage
        acc = hopper.warpgroup_mma(
            operands[block], weight.permute((1, 0)), acc, use_acc=block > 0, is_async=True
        )
        if not RESIDENT and block > 0:
            acc = hopper.warpgroup_mma_wait(1, (acc,))  # The block before has then been read.
            if block % PER_STAGE == 0:
                consumer_release(ring, index - 1)
        if OVERLAP is not None:
            state = OVERLAP(state, block, len(operands))
    acc = hopper.warpgroup_mma_wait(0, (acc,))
    if not RESIDENT:
        consumer_release(ring, index)
    return acc, state


@gluon.jit
def multiply(operands: gl.tuple, weights: WeightBlocks, RESIDENT: gl.constexpr) -> gl.tensor:
    """Blocks of [positions, 64] by as many blocks of weights, as float32 [positions, outputs].

    RESIDENT weights were loaded once and stay in their stages. Others pass through the ring for each tile.
    """
    acc, _ = multiply_overlapped(operands, weights, RESIDENT, None, ())
    return acc


@gluon.jit
def unhoisted(blocks: Smem, INDEX: gl.constexpr, iteration: gl.tensor) -> Smem:
    """A block whose address seems to vary. Otherwise each wgmma's would be hoisted into its own register."""
    return blocks.index(INDEX + (iteration >> 30))


@gluon.jit
def smem_operands(room: Smem, COUNT: gl.constexpr, counter: gl.tensor) -> gl.tuple:
    """The first COUNT blocks, as left operands in a loop that has this counter."""
    operands: gl.tuple = ()
    for block in gl.static_range(COUNT):
        operands = operands + (unhoisted(room, block, counter),)
    return operands


@gluon.jit
def fast_sigmoid(logit: gl.tensor, SCALE: gl.constexpr) -> gl.tensor:
    """SCALE * sigmoid(v), where logit is -v / ln 2. Unlike tanh.approx, it suits a gate nearly shut."""
    odds = gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [logit], gl.float32, True, 1)
    divisor = odds * (1.0 / SCALE) + 1.0 / SCALE
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [divisor], gl.float32, True, 1)


@gluon.jit
def widen(values: gl.tensor) -> gl.tensor:
    """To float32."""
    if values.dtype == gl.bfloat16:  # The compiler's own conversion takes three instructions for each pair.
        PTX: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
        return gl.inline_asm_elementwise(PTX, "=r,=r,r", [values], gl.float32, is_pure=True, pack=2)
    else:
        return values.to(gl.float32)


@gluon.jit
def materialise(values: gl.tensor) -> gl.tensor:
    """Have these values computed here. Both compilers would otherwise sink that work to where they are used.

    An impure move stops LLVM, and a branch that is never taken stops ptxas.
    """
    PACK: gl.constexpr = 32 // values.dtype.primitive_bitwidth
    values = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, PACK)
    BRANCH: gl.constexpr = "{ .reg .pred p; L: mov.u32 $0, %clock_hi; setp.eq.u32 p, $0, -1; @p bra.uni L; }"
    gl.inline_asm_elementwise(BRANCH, "=r", [], gl.int32, is_pure=False, pack=1)
    return values
