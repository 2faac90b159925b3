"""The gated layers on Hopper when no one kernel can hold them. Importing this needs Gluon.

A kernel for each layer gives the gradients of its logit and its value, as [channel, position]. Those of all
five linear layers after the first norm lie together, so that they take just two large products.
"""

from collections.abc import Iterator, Sequence

import torch

from trimul.backward.context import Context, Layer, Norm
from trimul.backward.cublas import Matrix, cublas_product, dense
from trimul.backward.norms import norm_backward
from trimul.backward.partials import add_up
from trimul.kernels.backward.configs import HopperWide, SourceGradient, span
from trimul.kernels.hopper.gate_backward import GateShape, gate_backward_hopper_kernel
from trimul.kernels.hopper.gate_last_launches import stage_channels
from trimul.kernels.hopper.launches import (
    describe,
    describe_pairs,
    describe_planes,
    describe_weights,
    persistent,
    tile_arguments,
)
from trimul.kernels.hopper.source_gradient import NormShape, source_gradient_hopper_kernel
from trimul.kernels.launches import NO_DROPOUT, dropout_arguments
from trimul.problem.gemm import Operand
from trimul.problem.sizes import ceil_div
from trimul.runtime.launch import NOTHING, Arguments, Descriptor, Launch, Pointer, Step


def dlinear_at(context: Context, row: int) -> Pointer:
    """The gradient of a folded row's output. The rows end their buffer, but for the result's values.

    Those begin it, followed by the gradient of the second norm's output if cuBLAS computes that. Both are
    spent before the planes take their place. Right's rows lie beyond the planes, which hold right's gradient,
    and left's rows overwrite them last.
    """
    rows = context.first_rows["result"] + context.problem.dim
    start = context.left.start
    if row == rows:
        return start
    (size,) = context.buffers[start.tensor].shape
    return start.plus(size - (rows - row) * context.positions)


def describe_matrix(start: Pointer, rows: int, columns: int) -> Descriptor:
    """In blocks of the shape that a ring's stages have."""
    return describe(start, (1, rows, columns), (rows * columns, columns, 1), (1, 64, 64))


def describe_like_x(context: Context, start: Pointer, dtype: torch.dtype) -> Descriptor:
    return describe_pairs(start, context.problem, 64, block=stage_channels(dtype))


def gate_launch(
    context: Context, layer: Layer, choice: HopperWide, partials: Pointer, programs: int
) -> Launch:
    problem, value_norm = context.problem, layer.value_norm

    def weights(row: int, norm: Norm) -> Descriptor:
        return describe_weights(context.weights.plus(row * problem.dim), layer.outputs, norm.width, (64, 64))

    def dlinear(row: int) -> Descriptor:
        return describe_weights(dlinear_at(context, row), layer.outputs, context.positions, (64, 64))

    if layer.result:
        grads = describe_like_x(context, layer.grads, problem.variant.output)
    else:
        grads = describe_planes(Operand(layer.grads, layer.planes), layer.outputs)
    dropout: Arguments = dropout_arguments(problem) if layer.result else dict(NO_DROPOUT)
    shape = GateShape(
        result=layer.result,
        c_blocks=problem.dim // 64,
        value_blocks=value_norm.width // 64,
        output_blocks=layer.outputs // 64,
        dropout_width=dropout.pop("DROPOUT_WIDTH"),
        stages=choice.result_stages if layer.result else choice.operand_stages,
    )
    arguments = dict(
        tile_arguments(problem, 64) | dropout,
        normed=describe_matrix(context.norm.normed, context.positions, problem.dim),
        value_normed=describe_matrix(value_norm.normed, context.positions, value_norm.width),
        logit_weights=weights(layer.row, context.norm),
        value_weights=weights(layer.row + layer.outputs, value_norm),
        grads=grads,
        dlogit=dlinear(layer.row),
        dvalue=dlinear(layer.row + layer.outputs),
        bias_partials=partials,
        bias=context.bias.plus(layer.row),
        scales=layer.scales,
        scaled_mask=NOTHING if layer.result else context.scaled_mask,
        n=problem.n,
        GATE_SHAPE=shape,
    )
    options = dict(num_warps=4, maxnreg=168, launch_pdl=True)
    return Launch(gate_backward_hopper_kernel, programs, arguments, options)


def source_gradient_launch(context: Context, norm: Norm, rows: range, config: SourceGradient) -> Launch:
    """From the gradients of these folded rows' outputs."""
    problem, positions = context.problem, context.positions

    if norm.product:
        dsource = describe_planes(Operand(norm.dsource, problem.product), norm.width)
    else:
        dsource = describe_like_x(context, norm.dsource, problem.dtype)
    dresidual = describe_like_x(context, norm.dresidual, problem.variant.output)
    weights = context.weights.plus(rows.start * problem.dim)
    shape = NormShape(norm.product, norm.width // 64, len(rows) // 64, **vars(config))
    arguments = dict(
        tile_arguments(problem, 64),
        dlinear=describe_matrix(dlinear_at(context, rows.start), len(rows), positions),
        weights=describe_weights(weights, len(rows), norm.width, (64, span(norm.width))),
        normed=describe_matrix(norm.normed, positions, norm.width),
        dresidual=NOTHING if norm.dresidual == NOTHING else dresidual,
        dsource=dsource,
        shift=norm.shift,
        rstd=norm.rstd,
        n=problem.n,
        NORM_SHAPE=shape,
    )
    programs = min(context.num_sms, ceil_div(problem.tiles, 2))
    return persistent(source_gradient_hopper_kernel, programs, arguments, warps=4, registers=168)


def wide_layer_steps(context: Context, layer: Layer, choice: HopperWide) -> Iterator[Step]:
    """All of a layer's work but the products that follow the first norm."""
    blocks = layer.outputs // 64
    groups = min(max(context.num_sms // blocks, 1), ceil_div(context.problem.tiles, 2))
    splits = 2 * groups  # one for each warpgroup
    size = 2 * layer.outputs
    partials = context.floats(f"bias partials of {layer.name}", splits * size)
    yield gate_launch(context, layer, choice, partials, programs=groups * blocks)
    if layer.biases:
        yield add_up(context, layer, partials, splits, size)
    if layer.result:
        rows = range(layer.row + layer.outputs, layer.row + 2 * layer.outputs)
        yield from linear_products(context, context.out_norm, rows, [(layer, rows)], choice.dproduct)


def first_norm_products(context: Context, layers: Sequence[Layer], choice: HopperWide) -> Iterator[Step]:
    """For the layers that were differentiated, in the order of their rows."""
    end = context.first_rows["result"] + context.problem.dim
    parts = [(layer, range(layer.row, min(layer.row + 2 * layer.outputs, end))) for layer in layers]
    return linear_products(context, context.norm, range(end), parts, choice.dx)


def linear_products(
    context: Context,
    norm: Norm,
    rows: range,
    parts: Sequence[tuple[Layer, range]],
    together: SourceGradient | None,
) -> Iterator[Step]:
    """The gradients of the weights of these folded rows, and of the norm that they follow."""

    def among_weights(start: Pointer, some: range) -> Matrix:
        return dense(start.plus(some.start * context.problem.dim), len(some), norm.width)

    def dlinear(some: range) -> Matrix:
        return dense(dlinear_at(context, some.start), len(some), context.positions)

    for layer, part in parts:
        if layer.biases and not layer.weights:  # Unfolding them must not depend on fresh memory.
            yield context.zero(
                context.dweights.plus(part.start * context.problem.dim), len(part) * norm.width
            )
    if trained := [part for layer, part in parts if layer.weights]:
        some = range(trained[0].start, trained[-1].stop)
        normed = dense(norm.normed, context.positions, norm.width)
        yield cublas_product(dlinear(some), normed, among_weights(context.dweights, some))
    if norm.wanted and together:
        yield source_gradient_launch(context, norm, rows, together)
    elif norm.wanted:
        dnormed = dense(norm.dnormed, context.positions, norm.width)
        yield cublas_product(dlinear(rows).transposed, among_weights(context.weights, rows), dnormed)
        yield norm_backward(context, norm)
