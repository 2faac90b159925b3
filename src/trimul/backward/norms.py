"""The launches of the kernels that serve a norm alone."""

from typing import Any

from trimul.backward.context import Context, Norm
from trimul.kernels.backward.configs import span
from trimul.kernels.backward.norm import norm_backward_kernel, renormalise_kernel
from trimul.kernels.configs import NormTiles
from trimul.runtime.launch import NOTHING, Launch


def norm_launch(context: Context, kernel: Any, norm: Norm, tiles: NormTiles, **arguments: Any) -> Launch:
    return context.launch(
        kernel,
        context.positions // tiles.positions,
        tiles,
        normed=norm.normed,
        shift=norm.shift,
        rstd=norm.rstd,
        WIDTH=norm.width,
        SPAN=span(norm.width),
        POSITIONS=tiles.positions,
        PRODUCT=norm.product,
        **context.layout(context.problem.product),
        **arguments,
    )


def renormalise(context: Context, norm: Norm) -> Launch:
    return norm_launch(
        context,
        renormalise_kernel,
        norm,
        context.choice.renormalise_product if norm.product else context.choice.norm,
        source=norm.source,
        scales=context.tables.product_affine if norm.product else NOTHING,
        **context.tables.named("mask", "mask_scale"),
        scaled_mask=NOTHING if norm.product else context.scaled_mask,
        eps=context.problem.variant.eps,
    )


def norm_backward(context: Context, norm: Norm) -> Launch:
    tiles = context.choice.out_norm if norm.product else context.choice.norm
    gradients = dict(dnormed=norm.dnormed, dresidual=norm.dresidual, out=norm.dsource)
    return norm_launch(context, norm_backward_kernel, norm, tiles, **gradients)
