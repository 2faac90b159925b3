"""The three passes, in order."""

from collections.abc import Callable

import torch

from trimul.launch import Tensors
from trimul.problem import Problem
from trimul.shortcuts import allocator
from trimul.tables import lay_out_tables

Pass = Callable[..., None]


def is_dense(x: torch.Tensor) -> bool:
    """Whether the kernels can read x where it lies."""
    return x.is_contiguous() and not x.data_ptr() % 16


def packed_densely(x: torch.Tensor) -> torch.Tensor:
    return x if is_dense(x) else x.clone(memory_format=torch.contiguous_format)


class Forward:
    """The launches for one problem. It holds sizes and compiled code, and nothing of any call's values."""

    def __init__(
        self, problem: Problem, device: torch.device, pack: Pass, project: Pass, contract: Pass, finish: Pass
    ) -> None:
        self.problem = problem
        self.pack, self.project, self.contract, self.finish = pack, project, contract, finish
        self.new_tables = allocator(lay_out_tables(problem, 0).end.offset, torch.uint8, device)
        self.new_planes = allocator(problem.planes.elements, problem.operand, device)
        self.new_product = allocator(problem.product.elements, problem.operand, device)

    def __call__(self, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors) -> torch.Tensor:
        return self.run(x, mask, weights)[0]

    def run(self, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors) -> tuple[torch.Tensor, ...]:
        """The result, and the product and the tables that it came from."""
        x = packed_densely(x)

        # Each buffer is allocated as late as it can be, so that the GPU is already at work.
        tables = self.new_tables()
        self.pack(*weights, mask, tables)

        planes = self.new_planes()  # left, right and any stored output gate
        self.project(x, tables, planes)

        product = self.new_product()
        self.contract(planes, planes, product)

        gate_source = x if self.problem.regate else planes
        del planes  # Unless it holds the gate, y can have its memory.
        y = x if self.problem.variant.add else torch.empty_like(x, dtype=self.problem.variant.output)
        self.finish(product, gate_source, tables, y)
        return y, product, tables
