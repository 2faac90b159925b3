"""The products, the LayerNorm and the sigmoid of the Hopper kernels."""

from trimul.kernels.common import standardise
from trimul.kernels.hopper.gluon import gl, gluon, hopper, sync_warps
from trimul.kernels.hopper.memory import await_stage, signal


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    """A warpgroup's accumulator, [64, columns]."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def halves(values: gl.tensor) -> gl.tuple:
    first, second = gl.split(values.reshape([64, 2, values.shape[1] // 2]).permute((0, 2, 1)))
    layout: gl.constexpr = mma_layout(first.shape[1])
    return gl.convert_layout(first, layout, True), gl.convert_layout(second, layout, True)


@gluon.jit
def multiply(
    operands: gl.tuple, ring: gl.tuple, first: gl.tensor, fresh: gl.tensor, CYCLING: gl.constexpr
) -> gl.tensor:
    """[64, rows]: operands of [64, 64] by as many blocks of weights, [rows, 64], from the ring's `first` on.

    Weights that are not CYCLING stay where they are, and are waited for only while the warpgroup is `fresh`.
    """
    stages, ready, _ = ring
    ROWS: gl.constexpr = stages.shape[1]
    total = gl.zeros([64, ROWS], gl.float32, mma_layout(ROWS))
    empties: gl.tuple = ()
    for chunk in gl.static_range(len(operands)):
        if CYCLING:
            weight, empty = await_stage(ring, first + chunk, True)
            empties = empties + (empty,)
        else:
            hopper.mbarrier.wait(ready.index(first + chunk), 0, pred=fresh)
            weight = stages.index(first + chunk)
        total = hopper.warpgroup_mma(
            operands[chunk], weight.permute((1, 0)), total, use_acc=chunk > 0, is_async=True
        )
        if CYCLING and chunk > 0 and ROWS > 64:
            total = hopper.warpgroup_mma_wait(1, (total,))
            signal(empties[chunk - 1])
    total = hopper.warpgroup_mma_wait(0, (total,))
    if CYCLING:
        sync_warps()
        for chunk in gl.static_range(len(operands) - 1 if ROWS > 64 else 0, len(operands)):
            hopper.mbarrier.arrive(empties[chunk])
    return total


@gluon.jit
def fast_sigmoid(logit: gl.tensor, SCALE: gl.constexpr) -> gl.tensor:
    """SCALE * sigmoid(v), where logit is -v / ln 2. Unlike tanh.approx, it suits a gate nearly shut."""
    odds = gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [logit], gl.float32, True, 1)
    total = odds * (1.0 / SCALE) + 1.0 / SCALE
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [total], gl.float32, True, 1)


@gluon.jit
def find_moments(chunks: gl.tuple, eps: gl.tensor) -> gl.tuple:
    """(origin, rstd, shift) of float32 rows that are held as chunks of 64 columns."""
    origin = gl.max(chunks[0], 1)[:, None]
    total, squares = chunks[0] - origin, (chunks[0] - origin) * (chunks[0] - origin)
    for chunk in gl.static_range(1, len(chunks)):
        centred = chunks[chunk] - origin
        total, squares = total + centred, squares + centred * centred
    return (origin,) + standardise(gl.sum(total, 1), gl.sum(squares, 1), eps, 64 * len(chunks))


@gluon.jit
def normalise_chunk(chunk: gl.tensor, moments: gl.tuple, gamma: gl.tensor, beta: gl.tensor) -> gl.tensor:
    origin, rstd, shift = moments
    return ((chunk - origin) * rstd + shift) * gamma + beta
