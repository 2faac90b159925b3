"""The products, the LayerNorm and the sigmoid of the Hopper kernels."""

from trimul.kernels.common import standardise
from trimul.kernels.hopper.gluon import gl, gluon, hopper
from trimul.kernels.hopper.memory import await_stage, signal


@gluon.constexpr_function
def mma_layout(columns: int, warps: int = 4) -> gl.NVMMADistributedLayout:
    """An accumulator, of 16 rows to a warp."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.jit
def halves(values: gl.tensor) -> gl.tuple:
    first, second = gl.split(values.reshape([64, 2, values.shape[1] // 2]).permute((0, 2, 1)))
    layout: gl.constexpr = mma_layout(first.shape[1])
    return gl.convert_layout(first, layout, True), gl.convert_layout(second, layout, True)


@gluon.jit
def multiply(
    operands: gl.tuple, ring: gl.tuple, first: gl.tensor, fresh: gl.tensor, CYCLING: gl.constexpr
) -> gl.tensor:
    """[positions, rows]: operands of [positions, 64] by as many blocks of weights, [rows, 64], from the ring's `first` on.

    Weights that are not CYCLING stay where they are, and are waited for only while the warpgroup is `fresh`.
    """
    stages, ready, _ = ring
    ROWS: gl.constexpr = stages.shape[1]
    total = gl.zeros([16 * gl.num_warps(), ROWS], gl.float32, mma_layout(ROWS, gl.num_warps()))
    if not CYCLING:
        for block in range(len(operands) if fresh else 0):
            hopper.mbarrier.wait(ready.index(first + block), 0)
    empties: gl.tuple = ()
    for chunk in gl.static_range(len(operands)):
        if CYCLING:
            weight, empty = await_stage(ring, first + chunk, True)
            empties = empties + (empty,)
        else:
            weight = stages.index(first + chunk)
        total = hopper.warpgroup_mma(
            operands[chunk], weight.permute((1, 0)), total, use_acc=chunk > 0, is_async=True
        )
        if CYCLING and chunk > 0:
            total = hopper.warpgroup_mma_wait(1, (total,))
            signal(empties[chunk - 1])
    total = hopper.warpgroup_mma_wait(0, (total,))
    if CYCLING:
        signal(empties[len(operands) - 1])
    return total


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
def add_moments(sums: gl.tuple, centred: gl.tensor) -> gl.tuple:
    """Sums and sums of squares, [rows, 64], with one more chunk of rows that have had an origin taken off."""
    return (sums[0] + centred, sums[1] + centred * centred) if len(sums) > 0 else (centred, centred * centred)


@gluon.jit
def finish_moments(sums: gl.tuple, eps: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    return standardise(gl.sum(sums[0], 1), gl.sum(sums[1], 1), eps, WIDTH)


@gluon.jit
def normalise_chunk(centred: gl.tensor, moments: gl.tuple, gamma: gl.tensor, beta: gl.tensor) -> gl.tensor:
    return (centred * moments[0] + moments[1]) * gamma + beta
