"""The launches that differentiate a gated layer on Hopper. Importing this needs Gluon."""

from collections.abc import Iterator

import torch

from trimul.backward.context import Context, Layer
from trimul.kernels.hopper.launches import (
    describe,
    describe_pairs,
    describe_planes,
    describe_weights,
    persistent,
    tile_arguments,
)
from trimul.kernels.hopper.layer_backward import operand_backward_hopper_kernel, result_backward_hopper_kernel
from trimul.kernels.launches import dropout_arguments
from trimul.problem.gemm import Operand, product_operand
from trimul.runtime.launch import NOTHING, Arguments, Descriptor, HostStep, Pointer, Step

WIDTH = 128


def hopper_steps(context: Context, layer: Layer, splits: int, partials: Pointer) -> Iterator[Step]:
    problem, norm, tables = context.problem, context.norm, context.tables

    def by_position(start: Pointer) -> Descriptor:
        return describe(start, (context.positions, WIDTH), (WIDTH, 1), (64, WIDTH))

    def like_x(start: Pointer) -> Descriptor:
        return describe_pairs(start, problem, 64, WIDTH)

    def planes(operand: Operand) -> Descriptor:
        return describe_planes(operand, WIDTH, 64, WIDTH)

    arguments: Arguments = dict(
        tile_arguments(problem, 64),
        normed=by_position(norm.normed),
        weights=describe_weights(context.weights.plus(layer.row * WIDTH), 2 * WIDTH, WIDTH, (WIDTH, WIDTH)),
        bias=context.bias.plus(layer.row),
        shifts=context.shifts,
        mask_scale=tables.mask_scale,
        partials=partials,
        n=problem.n,
        WEIGHTS=layer.weights,
    )
    if layer.result:
        kernel = result_backward_hopper_kernel
        staged = problem.variant.dropout is not None or problem.variant.output.itemsize > 2
        arguments |= dict(
            dropout_arguments(problem),
            x=like_x(norm.source),
            product=planes(product_operand(problem)),
            dy=layer.grads if staged else like_x(layer.grads),
            dnormed=by_position(norm.dnormed),
            dproduct=planes(Operand(context.out_norm.dsource, problem.product)),
            product_affine=tables.product_affine,
            rstd=norm.rstd,
            eps=problem.variant.eps,
            STAGED=staged,
        )
    else:
        kernel = operand_backward_hopper_kernel
        dresidual = norm.dresidual if layer.last else NOTHING
        if dresidual != NOTHING and problem.variant.output != problem.dtype:  # It arrives in dx's own block.
            dresidual = context.buffer("dresidual", problem.batch * problem.n**2 * WIDTH, problem.dtype)
            yield HostStep(copy_flat, (dresidual.tensor, norm.dresidual.tensor))
        arguments |= dict(
            grads=planes(Operand(layer.grads, layer.planes)),
            earlier=by_position(norm.dnormed),
            out=like_x(norm.dsource) if layer.last else by_position(norm.dnormed),
            dresidual=NOTHING if dresidual == NOTHING else like_x(dresidual),
            dresidual_start=dresidual,
            scales=layer.scales,
            mask=tables.mask,
            rstd=norm.rstd if layer.last else NOTHING,
        )
    yield persistent(kernel, splits, arguments, warps=8, registers=255)


def copy_flat(target: torch.Tensor, source: torch.Tensor) -> None:
    target.copy_(source.view(-1))
