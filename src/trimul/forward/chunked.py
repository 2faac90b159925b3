"""The schedule for a bounded workspace: a few batch elements at a time, or failing that in blocks.

In blocks, one operand is projected whole. The other is then taken a block of lines at a time, rows if
outgoing and columns if incoming, and each block of the result depends on no other block of x.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from trimul.forward.passes import Block, Schedule, pass_buffers, pass_inputs, passes
from trimul.forward.whole import whole_schedule
from trimul.kernels.configs import Kernels
from trimul.problem.constants import TILE
from trimul.problem.gemm import operand_in, product_gemm
from trimul.problem.sizes import Problem, Window, ceil_div
from trimul.runtime.launch import Buffer, LaunchList


class Division(NamedTuple):
    group: int  # batch elements at a time
    lines: int  # in a block, or 0 for no blocks


def too_small(bound: int, smallest: int) -> ValueError:
    return ValueError(f"max_workspace_bytes is {bound}; expected at least {smallest} for this call")


def block_of(problem: Problem, first: int, lines: int) -> Problem:
    n, lines = problem.n, min(lines, problem.n - first)
    window = Window(0, first, n, lines) if problem.variant.incoming else Window(first, 0, lines, n)
    return replace(problem, batch=1, part=window, sides=range(1, 2))


def whole_operand(problem: Problem, lines: int) -> Problem:
    return replace(problem, batch=1, sides=range(1), slab=block_of(problem, 0, lines).tiles)


def chunked_buffers(problem: Problem, division: Division) -> dict[str, Buffer]:
    if not division.lines:
        return pass_buffers(replace(problem, batch=division.group))
    whole = pass_buffers(whole_operand(problem, division.lines))["planes"]
    return pass_buffers(block_of(problem, 0, division.lines)) | {"whole": whole}


def workspace_bytes(problem: Problem, division: Division) -> int:
    return sum(
        math.prod(shape) * dtype.itemsize for shape, dtype in chunked_buffers(problem, division).values()
    )


def divide(problem: Problem, bound: int, copies: int) -> Division:
    """The largest division whose buffers, with the `copies` bytes that are taken anyway, fit the bound."""

    def need(group: int, lines: int) -> int:
        return copies + workspace_bytes(problem, Division(group, lines))

    def most(limit: int, size: Callable[[int], int]) -> int:
        return bisect.bisect_right(range(1, limit + 1), bound, key=size)

    if group := most(problem.batch, lambda group: need(group, 0)):
        return Division(group, 0)
    tiles = most(ceil_div(problem.n, TILE), lambda tiles: need(1, tiles * TILE))
    if not tiles:
        raise too_small(bound, min(need(1, 0), need(1, TILE)))
    return Division(1, (tiles // 2 * 2 or 1) * TILE)  # The contraction's tiles are twice ours.


def chunked_schedule(problem: Problem, lines: int) -> Schedule:
    if not lines:
        return whole_schedule(problem)
    whole, incoming, blocks = whole_operand(problem, lines), problem.variant.incoming, []
    for first in range(0, problem.n, lines):
        part = block_of(problem, first, lines)
        operands = operand_in("planes", part), operand_in("whole", whole)
        gemm = product_gemm(part, *(reversed(operands) if incoming else operands))
        blocks.append(Block({"planes": part} if first else {"whole": whole, "planes": part}, gemm))
    # The operand in blocks is packed second, next to the output gate that is projected with it.
    return Schedule(problem, blocks, swap=not incoming)


class Chunked:
    """It turns a list of `pass_inputs` into a list of the result."""

    def __init__(
        self,
        problem: Problem,
        kernels: Kernels,
        division: Division,
        strides: Sequence[int],
        device: torch.device,
    ) -> None:
        self.problem, self.group, self.strides = problem, division.group, strides
        self.buffers = chunked_buffers(problem, division)
        self.launches = {}
        for batch in {self.group, problem.batch % self.group} - {0}:
            steps = passes(chunked_schedule(replace(problem, batch=batch), division.lines), kernels, strides)
            inputs = *pass_inputs(problem), *self.buffers, "y"
            self.launches[batch] = LaunchList(steps, inputs, {}, (), device)

    def __call__(self, tensors: list[Any]) -> None:
        problem, variant = self.problem, self.problem.variant
        given = dict(zip(pass_inputs(problem), tensors, strict=True))
        x, mask = given["x"], given["mask"]
        # Everything is allocated before anything is written, so running out of memory leaves x whole.
        y = x if variant.in_place else torch.empty_like(x, dtype=variant.output)
        buffers = [x.new_empty(shape, dtype=dtype) for shape, dtype in self.buffers.values()]

        shape = (problem.batch, problem.n, problem.n)
        batched = {"x": x.view(*shape, -1)}
        if mask is not None:
            batched["mask"] = mask.as_strided(shape, self.strides)
        if variant.dropout and variant.dropout.by_batch:
            # A group's part may not be aligned to 16 bytes, but no load is wider than one position's values.
            batched["dropout"] = given["dropout"].view(problem.batch, -1)
        targets = y.view(*shape, -1)
        for first in range(0, problem.batch, self.group):
            group = slice(first, first + self.group)
            inputs = given | {name: tensor[group] for name, tensor in batched.items()}
            self.launches[len(inputs["x"])](*inputs.values(), *buffers, targets[group])
        tensors[:] = [y]
