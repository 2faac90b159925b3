"""The launches that differentiate a gated layer: one fused kernel, or one for each product."""

from collections.abc import Iterator
from typing import NamedTuple

from trimul.backward.context import Context, Layer, Norm
from trimul.backward.cublas import Matrix, cublas_product, dense
from trimul.backward.norms import norm_backward
from trimul.backward.partials import add_up, count_splits, partial_size, partials_of
from trimul.kernels.backward.configs import Fused, GemmTiles, HopperFused, HopperWide, Tiled, span
from trimul.kernels.backward.gate import gate_backward_kernel
from trimul.kernels.backward.layer import layer_backward_kernel
from trimul.kernels.backward.linear import input_gradient_kernel, weight_gradient_kernel
from trimul.kernels.launches import NO_DROPOUT, dropout_arguments, loop_count
from trimul.problem.sizes import ceil_div
from trimul.runtime.launch import NOTHING, Arguments, Launch, Pointer, Step


class Linear(NamedTuple):
    """The rows of a gated layer that follow one norm."""

    row: int
    outputs: int
    norm: Norm


def layer_backward(context: Context, layer: Layer) -> Iterator[Step]:
    """It gives the gradients of the folded layer, its inputs, and any norm's source that is complete."""
    choice = context.choice.layers
    if isinstance(choice, HopperFused):
        return fused_on_hopper(context, layer)
    if isinstance(choice, HopperWide):
        from trimul.backward.wide import wide_layer_steps

        return wide_layer_steps(context, layer, choice)
    return fused(context, layer, choice) if isinstance(choice, Fused) else tiled(context, layer, choice)


def gate_arguments(context: Context, layer: Layer) -> Arguments:
    return dict(
        context.layout(layer.planes) | (dropout_arguments(context.problem) if layer.result else NO_DROPOUT),
        normed=context.norm.normed,
        normed_product=layer.value_norm.normed if layer.result else NOTHING,
        weights=context.weights.plus(layer.row * context.problem.dim),
        bias=context.bias.plus(layer.row),
        grads=layer.grads,
        scales=layer.scales,
        scaled_mask=NOTHING if layer.result else context.scaled_mask,
        DIM=context.problem.dim,
        VALUE_INPUTS=layer.value_norm.width,
        OUTPUTS=layer.outputs,
        RESULT=layer.result,
    )


def fused_on_hopper(context: Context, layer: Layer) -> Iterator[Step]:
    from trimul.backward.hopper import hopper_steps

    splits = count_splits(context, context.num_sms)
    partials = partials_of(context, layer, splits) if layer.biases else NOTHING
    yield from hopper_steps(context, layer, splits, partials)
    if layer.biases:
        yield add_up(context, layer, partials, splits, partial_size(context, layer))


def fused(context: Context, layer: Layer, tiles: Fused) -> Iterator[Launch]:
    norm, splits = layer.value_norm, count_splits(context, context.num_sms * tiles.per_sm)
    through = norm.wanted and (layer.result or layer.last)
    out = norm.dsource if through else norm.dnormed if norm.wanted else NOTHING
    dnormed = context.norm.dnormed if context.norm.wanted else NOTHING
    partials = partials_of(context, layer, splits) if layer.biases else NOTHING
    yield context.launch(
        layer_backward_kernel,
        splits,
        tiles,
        **gate_arguments(context, layer),
        earlier=NOTHING if layer.result else dnormed,
        shift=norm.shift if through else NOTHING,
        rstd=norm.rstd if through else NOTHING,
        dresidual=norm.dresidual if through else NOTHING,
        x_out=dnormed if layer.result else out,
        product_out=out if layer.result else NOTHING,
        partials=partials,
        splits=splits,
        steps=loop_count(ceil_div(context.positions, tiles.positions * splits)),
        DIM_SPAN=span(context.problem.dim),
        VALUE_SPAN=span(norm.width),
        OUTPUT_SPAN=span(layer.outputs),
        POSITIONS=tiles.positions,
        WEIGHTS=layer.weights,
    )
    if layer.biases:
        yield add_up(context, layer, partials, splits, partial_size(context, layer))


def tiled(context: Context, layer: Layer, choice: Tiled) -> Iterator[Step]:
    outputs, tiles = layer.outputs, choice.gate
    dlinear = context.buffer(f"dlinear of {layer.name}", context.positions * 2 * outputs)
    channels = min(tiles.columns, span(outputs))
    yield context.launch(
        gate_backward_kernel,
        ceil_div(context.positions, tiles.rows) * ceil_div(outputs, channels),
        tiles,
        **gate_arguments(context, layer),
        dlinear=dlinear,
        POSITIONS=tiles.rows,
        CHANNELS=channels,
        DEPTH=tiles.depth,
    )
    linears = [Linear(0, 2 * outputs, context.norm)]
    if layer.result:
        linears = [Linear(0, outputs, context.norm), Linear(outputs, outputs, context.out_norm)]
    if layer.biases:
        yield from weight_gradients(context, layer, linears, dlinear, choice.weight_gradient)
    for linear in linears:
        if linear.norm.wanted and choice.input_gradient:
            yield from input_gradient(context, layer, linear, dlinear, choice.input_gradient)
        elif linear.norm.wanted:
            yield from input_gradient_by_cublas(context, layer, linear, dlinear)


def weight_gradients(
    context: Context, layer: Layer, linears: list[Linear], dlinear: Pointer, tiles: GemmTiles
) -> Iterator[Launch]:
    blocks = [
        ceil_div(each.outputs, tiles.rows) * ceil_div(each.norm.width, tiles.columns) for each in linears
    ]
    splits = count_splits(context, context.num_sms * tiles.per_sm // max(blocks))
    partials = partials_of(context, layer, splits)
    size = partial_size(context, layer)
    for linear, count in zip(linears, blocks, strict=True):
        yield context.launch(
            weight_gradient_kernel,
            splits * count,
            tiles,
            grads=dlinear.plus(linear.row),
            normed=linear.norm.normed,
            weight_partials=partials.plus(linear.row * context.problem.dim),
            bias_partials=partials.plus(size - 2 * layer.outputs + linear.row),
            positions=context.positions,
            steps=loop_count(ceil_div(context.positions, tiles.depth * splits)),
            OUTPUTS=linear.outputs,
            INPUTS=linear.norm.width,
            STRIDE=2 * layer.outputs,
            PARTIAL_SIZE=size,
            ROWS=min(tiles.rows, span(linear.outputs)),
            COLUMNS=min(tiles.columns, span(linear.norm.width)),
            DEPTH=tiles.depth,
            WEIGHTS=layer.weights,
        )
    yield add_up(context, layer, partials, splits, size)


def input_gradient(
    context: Context, layer: Layer, linear: Linear, dlinear: Pointer, tiles: GemmTiles
) -> Iterator[Launch]:
    norm = linear.norm
    complete = norm.product or layer.last
    channels = min(tiles.columns, span(norm.width))
    through = complete and channels >= norm.width
    yield context.launch(
        input_gradient_kernel,
        ceil_div(context.positions, tiles.rows) * ceil_div(norm.width, channels),
        tiles,
        **context.layout(context.problem.product),
        grads=dlinear.plus(linear.row),
        weights=context.weights.plus((layer.row + linear.row) * context.problem.dim),
        earlier=NOTHING if layer.result else norm.dnormed,
        normed=norm.normed if through else NOTHING,
        shift=norm.shift if through else NOTHING,
        rstd=norm.rstd if through else NOTHING,
        dresidual=norm.dresidual if through else NOTHING,
        out=norm.dsource if through else norm.dnormed,
        OUTPUTS=linear.outputs,
        INPUTS=norm.width,
        STRIDE=2 * layer.outputs,
        POSITIONS=tiles.rows,
        CHANNELS=channels,
        DEPTH=tiles.depth,
        PRODUCT=norm.product,
    )
    if complete and not through:
        yield norm_backward(context, norm)


def input_gradient_by_cublas(
    context: Context, layer: Layer, linear: Linear, dlinear: Pointer
) -> Iterator[Step]:
    norm = linear.norm
    weights = context.weights.plus((layer.row + linear.row) * context.problem.dim)
    yield cublas_product(
        Matrix(dlinear.plus(linear.row), (context.positions, linear.outputs), (2 * layer.outputs, 1)),
        dense(weights, linear.outputs, norm.width),
        dense(norm.dnormed, context.positions, norm.width),
        add=not layer.result,
    )
    if norm.product or layer.last:
        yield norm_backward(context, norm)
