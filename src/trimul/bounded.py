"""The same three passes in a bounded workspace: a few batch elements at a time, or failing that in blocks.

In blocks, one operand is projected whole. The other is then taken a block of lines at a time, rows if
outgoing and columns if incoming, and each block of the result depends on no other block of x.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from trimul.forward import Pass, packed_densely
from trimul.kernels.contract import Products, Stack
from trimul.kernels.pack import plan_pack
from trimul.launch import Tensors
from trimul.plan import contract_pass, finish_pass, project_pass, whole_products
from trimul.problem import TILE, Problem, Weights, Window, ceil_div
from trimul.support import Support
from trimul.tables import lay_out_tables
from trimul.tiles import Choice, choose
from trimul.workspace import too_small


class Schedule(NamedTuple):
    """How to serve one group of batch elements."""

    pack: Pass
    project_whole: Pass | None
    blocks: Sequence[tuple[Pass, Pass, Pass]]


def block_of(problem: Problem, first: int, lines: int) -> Problem:
    n = problem.n
    window = Window(0, first, n, lines) if problem.variant.incoming else Window(first, 0, lines, n)
    return replace(problem, batch=1, part=window, sides=range(1, 2))


def whole_operand(problem: Problem) -> Problem:
    return replace(problem, batch=1, sides=range(1))


def buffer_sizes(problem: Problem, group: int, lines: int) -> list[int]:
    """Bytes of the tables, the whole operand, the planes and the product. With no `lines`, no blocks."""
    part = block_of(problem, 0, min(lines, problem.n)) if lines else replace(problem, batch=group)
    elements = (
        whole_operand(problem).planes.elements if lines else 0,
        part.planes.elements,
        part.product.elements,
    )
    return [lay_out_tables(part, 0).end.offset, *(count * problem.operand.itemsize for count in elements)]


def divide(problem: Problem, bound: int, copies: int) -> tuple[int, int]:
    """The largest `group` and `lines` whose buffers, with the `copies`, fit the bound."""

    def need(group: int, lines: int) -> int:
        return copies + sum(buffer_sizes(problem, group, lines))

    def most(limit: int, size: Callable[[int], int]) -> int:
        return bisect.bisect_right(range(1, limit + 1), bound, key=size)

    if group := most(problem.batch, lambda group: need(group, 0)):
        return group, 0
    tiles = most(ceil_div(problem.n, TILE), lambda tiles: need(1, tiles * TILE))
    if not tiles:
        raise too_small(bound, min(need(1, 0), need(1, TILE)))
    return 1, (tiles // 2 * 2 or 1) * TILE  # cuBLAS's tiles are twice ours.


def plan_schedule(
    problem: Problem, support: Support, weights: Weights, strides: Sequence[int], lines: int
) -> Schedule:
    def passes(choice: Choice, products: Products) -> tuple[Pass, Pass, Pass]:
        return project_pass(choice, support), contract_pass(choice, products), finish_pass(choice, support)

    choice, incoming = choose(problem, support), problem.variant.incoming
    # The operand in blocks is packed second, next to the output gate that is projected with it.
    pack = plan_pack(problem, weights, strides, choice.pack_rows, swap=bool(lines) and not incoming)
    if not lines:
        return Schedule(pack, None, [passes(choice, whole_products(choice.problem))])
    whole = choose(whole_operand(problem), support)
    blocks = []
    for first in range(0, problem.n, lines):
        block = choose(block_of(problem, first, min(lines, problem.n - first)), support)
        stacks = [Stack(part.problem.planes, 0, incoming) for part in (block, whole)]
        left, right = reversed(stacks) if incoming else stacks
        _, _, rows, columns = block.problem.window
        products = Products(
            left, right, Stack(block.problem.product), problem.hidden, 1, rows, columns, problem.n
        )
        blocks.append(passes(block, products))
    return Schedule(pack, project_pass(whole, support), blocks)


class Bounded:
    """A route whose workspace, with `copies` bytes that are taken anyway, is at most `bound` bytes."""

    def __init__(
        self,
        problem: Problem,
        support: Support,
        weights: Weights,
        strides: Sequence[int],
        bound: int,
        copies: int,
    ) -> None:
        self.problem, self.strides = problem, strides
        self.group, lines = divide(problem, bound, copies)
        self.sizes = buffer_sizes(problem, self.group, lines)
        self.schedules = {
            batch: plan_schedule(replace(problem, batch=batch), support, weights, strides, lines)
            for batch in {self.group, problem.batch % self.group} - {0}
        }

    def __call__(self, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors) -> torch.Tensor:
        problem, variant = self.problem, self.problem.variant
        # Everything is allocated before anything is written, so running out of memory leaves x whole.
        x = packed_densely(x)
        y = x if variant.add else torch.empty_like(x, dtype=variant.output)
        tables = x.new_empty(self.sizes[0], dtype=torch.uint8)
        # Not slices of one buffer: the contraction counts from the start of each one's storage.
        whole, planes, product = (
            x.new_empty(size // problem.operand.itemsize, dtype=problem.operand) for size in self.sizes[1:]
        )

        shape = (problem.batch, problem.n, problem.n)
        sources, targets = (pairs.view(*shape, -1).split(self.group) for pairs in (x, y))
        masks = (
            [None] * len(sources) if mask is None else mask.as_strided(shape, self.strides).split(self.group)
        )
        for source, target, keep in zip(sources, targets, masks, strict=True):
            pack, project_whole, blocks = self.schedules[len(source)]
            pack(*weights, keep, tables)
            operands = planes, planes
            if project_whole is not None:
                project_whole(source, tables, whole)
                operands = (whole, planes) if variant.incoming else (planes, whole)
            for project, contract, finish in blocks:
                project(source, tables, planes)
                contract(*operands, product)
                finish(product, source if problem.regate else planes, tables, target)
        return y
