"""The launches of the kernels that serve a norm alone."""

from typing import Any

from trimul.backward.context import Context, Norm
from trimul.kernels.backward.heuristics import span
from trimul.kernels.backward.norm import norm_backward_kernel, renormalise_kernel
from trimul.runtime.launch import NOTHING, Launch


def norm_launch(context: Context, kernel: Any, norm: Norm, **arguments: Any) -> Launch:
    return context.launch(
        kernel,
        context.positions // norm.tiles.positions,
        norm.tiles,
        normed=norm.normed,
        shift=norm.shift,
        rstd=norm.rstd,
        WIDTH=norm.width,
        SPAN=span(norm.width),
        POSITIONS=norm.tiles.positions,
        PRODUCT=norm.product,
        **context.layout(context.problem.product),
        **arguments,
    )


def renormalise(context: Context, norm: Norm) -> Launch:
    return norm_launch(
        context,
        renormalise_kernel,
        norm,
        source=norm.source,
        scales=context.tables.product_affine if norm.product else NOTHING,
        mask_scale=context.tables.mask_scale if norm.product else NOTHING,
        eps=context.problem.variant.eps,
    )


def norm_backward(context: Context, norm: Norm) -> Launch:
    return norm_launch(context, norm_backward_kernel, norm, dnormed=norm.dnormed, out=norm.dsource)
