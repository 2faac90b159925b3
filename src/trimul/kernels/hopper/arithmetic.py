"""The LayerNorm and the sigmoid of the Hopper kernels."""

from trimul.kernels.common import standardise
from trimul.kernels.hopper.gluon import gl, gluon


@gluon.jit
def approximate(INSTRUCTION: gl.constexpr, values: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(INSTRUCTION, "=r,r", [values], dtype=gl.float32, is_pure=True, pack=1)


@gluon.jit
def fast_sigmoid(logit: gl.tensor, SCALE: gl.constexpr) -> gl.tensor:
    """SCALE * sigmoid(v), where logit is -v / ln 2. Unlike tanh.approx, it suits a gate nearly shut."""
    odds = approximate("ex2.approx.ftz.f32 $0, $1;", logit)
    return approximate("rcp.approx.ftz.f32 $0, $1;", odds * (1.0 / SCALE) + 1.0 / SCALE)


@gluon.jit
def normalise_chunks(chunks: gl.tuple, eps: gl.tensor) -> gl.tuple:
    """LayerNorm without weight or bias, of float32 rows that are held as chunks of 64 columns.

    Moments are taken about one of the row's elements. That is exact for a constant row, and a large offset
    cancels before anything is squared.
    """
    origin = gl.max(chunks[0], 1)[:, None]
    centred: gl.tuple = ()
    for chunk in gl.static_range(len(chunks)):
        centred = centred + (chunks[chunk] - origin,)
    if len(chunks) > 2 and chunks[0].shape[0] == 64:  # There are no registers for two more such chunks.
        total = gl.sum(centred[0], 1)
        squares = gl.sum(centred[0] * centred[0], 1)
        for chunk in gl.static_range(1, len(chunks)):
            total += gl.sum(centred[chunk], 1)
            squares += gl.sum(centred[chunk] * centred[chunk], 1)
    else:
        sums = centred[0]
        products = centred[0] * centred[0]
        for chunk in gl.static_range(1, len(chunks)):
            sums += centred[chunk]
            products += centred[chunk] * centred[chunk]
        total = gl.sum(sums, 1)
        squares = gl.sum(products, 1)
    rstd, shift = standardise(total, squares, eps, 64 * len(chunks))
    normed: gl.tuple = ()
    for chunk in gl.static_range(len(chunks)):
        normed = normed + (centred[chunk] * rstd[:, None] + shift[:, None],)
    return normed
