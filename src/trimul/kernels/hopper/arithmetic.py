"""The LayerNorm and the sigmoid of the Hopper kernels."""

from trimul.kernels.common import standardise
from trimul.kernels.hopper.gluon import gl, gluon


@gluon.jit
def fast_sigmoid(logit: gl.tensor) -> gl.tensor:
    """sigmoid(v), where logit is -v / ln 2. Unlike tanh.approx, it stays accurate for a gate nearly shut."""
    return gl.inline_asm_elementwise(
        "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
        "=r,r",
        [logit],
        dtype=gl.float32,
        is_pure=True,
        pack=1,
    )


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
    total = centred[0]
    squares = centred[0] * centred[0]
    for chunk in gl.static_range(1, len(chunks)):
        total += centred[chunk]
        squares += centred[chunk] * centred[chunk]
    scale, shift = standardise(gl.sum(total, 1), gl.sum(squares, 1), eps, 64 * len(chunks))
    normed: gl.tuple = ()
    for chunk in gl.static_range(len(chunks)):
        normed = normed + (centred[chunk] * scale[:, None] + shift[:, None],)
    return normed
