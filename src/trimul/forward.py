"""The three passes, in order."""

from collections.abc import Callable

import torch

from trimul.launch import Tensors
from trimul.problem import Problem
from trimul.tables import lay_out_tables

Pass = Callable[..., None]


class Forward:
    """The launches for one problem. It holds sizes and compiled code, and nothing of any call's values."""

    def __init__(self, problem: Problem, pack: Pass, project: Pass, contract: Pass, finish: Pass) -> None:
        self.problem = problem
        self.pack, self.project, self.contract, self.finish = pack, project, contract, finish
        self.operand = problem.operand
        self.sizes = lay_out_tables(problem, 0).end.offset, problem.planes.elements, problem.product.elements

    def __call__(self, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors) -> torch.Tensor:
        if not x.is_contiguous() or x.data_ptr() % 16:
            x = x.clone(memory_format=torch.contiguous_format)

        # Each buffer is allocated as late as it can be, so that the GPU is already at work.
        tables = x.new_empty(self.sizes[0], dtype=torch.uint8)
        self.pack(*weights, mask, tables)

        planes = x.new_empty(self.sizes[1], dtype=self.operand)  # left, right and any stored output gate
        self.project(x, tables, planes)

        product = planes.new_empty(self.sizes[2])
        self.contract(planes, product)

        gate_source = x if self.problem.regate else planes
        del planes  # Unless it holds the gate, y can have its memory.
        y = torch.empty_like(x, dtype=self.problem.variant.output)
        self.finish(product, gate_source, tables, y)
        return y
