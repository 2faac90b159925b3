"""The products and the sigmoid of the Hopper kernels."""

from trimul.kernels.hopper.gluon import gl, gluon, hopper
from trimul.kernels.hopper.memory import await_stage, release


@gluon.constexpr_function
def mma_layout(columns: int, warps: int = 4) -> gl.NVMMADistributedLayout:
    """An accumulator, of 16 rows to a warp."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.jit
def halves(values: gl.tensor) -> gl.tuple:
    first, second = values.reshape([values.shape[0], 2, values.shape[1] // 2]).permute((0, 2, 1)).split()
    layout: gl.constexpr = mma_layout(first.shape[1], gl.num_warps())
    return gl.convert_layout(first, layout, True), gl.convert_layout(second, layout, True)


@gluon.jit
def multiply(
    operands: gl.tuple,
    weights: gl.tuple,
    first: gl.tensor,
    CYCLING: gl.constexpr,
    MEANWHILE: gl.constexpr = None,
    state: gl.tuple = None,
) -> gl.tuple:
    """Operands of [positions, 64] by as many blocks of weights, [rows, 64], from the ring's `first` stage on.

    Weights that are not CYCLING stay where they are, and are waited for only while the warps are `fresh`. As
    each block is multiplied, a function may do other work MEANWHILE. Its `state` follows the product.
    """
    ring, fresh = weights
    stages, ready, _ = ring
    ROWS: gl.constexpr = stages.shape[1]
    GROUP: gl.constexpr = stages.shape[2] // 64  # blocks to a stage
    total = gl.zeros([16 * gl.num_warps(), ROWS], gl.float32, mma_layout(ROWS, gl.num_warps()))
    if not CYCLING:
        for later in range((len(operands) + GROUP - 1) // GROUP if fresh else 0):
            hopper.mbarrier.wait(ready.index(first + later), 0)
    for chunk in gl.static_range(len(operands)):
        use = first + chunk // GROUP
        if chunk % GROUP == 0:
            stage = await_stage(ring, use, True)[0] if CYCLING else stages.index(use)
        weight = (stage.slice(chunk % GROUP * 64, 64, dim=1) if GROUP > 1 else stage).permute((1, 0))
        total = hopper.warpgroup_mma(operands[chunk], weight, total, use_acc=chunk > 0, is_async=True)
        if CYCLING and chunk > 0 and chunk % GROUP == 0:
            total = hopper.warpgroup_mma_wait(1, (total,))
            release(ring, use - 1)
        if MEANWHILE is not None:
            state = MEANWHILE(state, chunk, len(operands))
    total = hopper.warpgroup_mma_wait(0, (total,))
    if CYCLING:
        release(ring, use)
    return (total,) if MEANWHILE is None else (total, state)


@gluon.jit
def fast_sigmoid(logit: gl.tensor, SCALE: gl.constexpr) -> gl.tensor:
    """SCALE * sigmoid(v), where logit is -v / ln 2. Unlike tanh.approx, it suits a gate nearly shut."""
    odds = gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [logit], gl.float32, True, 1)
    total = odds * (1.0 / SCALE) + 1.0 / SCALE
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [total], gl.float32, True, 1)


@gluon.jit
def widen(values: gl.tensor) -> gl.tensor:
    if values.dtype == gl.bfloat16:  # The compiler takes three instructions for each pair.
        text: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
        return gl.inline_asm_elementwise(text, "=r,=r,r", [values], gl.float32, True, 2)
    else:
        return values.to(gl.float32)


@gluon.jit
def pinned(values: gl.tensor) -> gl.tensor:
    """Both compilers would put off computing these until their use: an impure move and a branch stop them."""
    PACK: gl.constexpr = 32 // values.dtype.primitive_bitwidth
    values = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, PACK)
    never: gl.constexpr = "{ .reg .pred p; L: mov.u32 $0, %clock_hi; setp.eq.u32 p, $0, -1; @p bra.uni L; }"
    gl.inline_asm_elementwise(never, "=r", [], gl.int32, False, 1)
    return values
