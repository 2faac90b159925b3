"""The passes, in order, for the whole, chunked and sharded schedules."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from trimul.kernels.configs import Kernels
from trimul.problem.constants import TILE, Moment
from trimul.problem.gemm import Gemm
from trimul.problem.sizes import Problem
from trimul.problem.tables import tables_buffer
from trimul.problem.weights import INPUTS
from trimul.runtime.launch import Buffer, Names, Sizes, Step, Steps


class Block(NamedTuple):
    """A part of the result, and what it takes."""

    projections: Mapping[str, Problem]  # by the name of their planes; the last one covers the block
    gemm: Gemm


class Schedule(NamedTuple):
    problem: Problem
    blocks: Sequence[Block]
    swap: bool = False  # Right is packed first, and left second.
    after: Mapping[str, Sequence[Step]] = {}  # what follows the pass that writes a buffer


def passes(schedule: Schedule, kernels: Kernels, strides: Sizes) -> Steps:
    """The launches of a call, whose mask has these strides. Planes are [row, channel, column]."""
    from trimul.kernels.planner import plan_pass

    # Pack: weights, mask -> tables. Rounds the weights, in scales at which float16 cannot overflow.
    yield from plan_pass(kernels.pack, schedule.problem, strides, schedule.swap)
    yield from schedule.after.get("tables", ())
    for block in schedule.blocks:
        # Project: x -> planes of left and right. LayerNorm, projections, gates and mask.
        for planes, part in block.projections.items():
            if part.tiles:
                yield from plan_pass(kernels.project, part, planes)
            yield from schedule.after.get(planes, ())

        # Contract: left, right -> product. One matrix product for each channel.
        if block.gemm.channels:
            yield from plan_pass(kernels.contract, block.gemm)
        yield from schedule.after.get(block.gemm.out.start.tensor, ())

        # Finish: product, and x or the stored gate -> y. LayerNorm, output gate and output projection.
        if part.tiles:
            yield from plan_pass(kernels.finish, part, planes)


def pass_inputs(problem: Problem) -> Names:
    return (*INPUTS, "dropout") if problem.variant.dropout else INPUTS


def pass_buffers(problem: Problem) -> dict[str, Buffer]:
    """What the passes write for a problem, apart from the result."""
    buffers = {
        "planes": Buffer((problem.planes.elements,), problem.plane_dtype),
        "product": Buffer((problem.product.elements,), problem.plane_dtype),
    }
    buffers[problem.tables_tensor] = tables_buffer(problem)
    if problem.late_norm:
        buffers["late norm"] = Buffer((problem.dim + len(Moment) * problem.tiles * TILE,), torch.float32)
    return buffers | normed_buffer(problem)


def normed_buffer(problem: Problem) -> dict[str, Buffer]:
    size = problem.tiles * TILE * problem.padded_dim
    return {"normed": Buffer((size,), problem.operand)} if problem.stores_normed else {}


def result_buffer(problem: Problem, x: torch.Tensor) -> dict[str, Buffer]:
    return {} if problem.variant.in_place else {"y": Buffer(tuple(x.shape), problem.variant.output)}


def is_dense(x: torch.Tensor) -> bool:
    """Whether the kernels can read x where it lies."""
    return x.is_contiguous() and not x.data_ptr() % 16


def packed_densely(x: torch.Tensor) -> torch.Tensor:
    return x if is_dense(x) else x.clone(memory_format=torch.contiguous_format)
