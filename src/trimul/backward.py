"""The backward pass of the model variant: its buffers, and how it runs. `plan_backward` has its steps.

All that it needs saved is x, the product and the tables.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch

from trimul.forward import Pass, packed_densely
from trimul.launch import Tensors
from trimul.parameters import GROUPS
from trimul.problem import Problem, ceil_div


class Buffer(IntEnum):
    """The tensors of a backward pass. A *slope* is a gradient at every position."""

    X = 0
    PRODUCT = 1
    TABLES = 2
    UPSTREAM = 3
    PARAMETERS = 4
    NORMED = 5  # x after the first norm, by position
    WORK = 6  # slots
    MOMENTS = 7  # two numbers for each position, for the first norm and then for the second
    PARTIALS = 8  # each program's share of some parameters' gradients
    GRADIENTS = 9  # of the parameters
    X_SLOPE = 10
    NONE = 11


class Slot:
    """The work buffer is slots, each with room for the product's planes. A ' marks a slope.

    after       0              1               2       3       4 and on
    renormalise normed product
    result      normed product result value'                   result logit'
    out_norm    product'                                       result logit'
    regate      product'       left                    right   result logit'
    contraction                                left'   right'  result logit'
    operands    left logit'    right logit'    left'   right'  result logit'

    In the last row, left' and right' are the slopes before the gates, so the slots follow the weights' order.
    """

    PRODUCT = LOGIT_SLOPES = 0
    LEFT = 1
    LEFT_SLOPE = 2
    RIGHT = 3
    RESULT_LOGIT_SLOPE = 4


def count_slots(problem: Problem) -> tuple[int, int]:
    """The first slot for the slope of the result's value, which is done with before LEFT, and the total."""
    each = ceil_div(problem.dim, problem.hidden)
    end = Slot.RESULT_LOGIT_SLOPE + each
    return (Slot.LEFT, end) if Slot.LEFT + each <= Slot.RESULT_LOGIT_SLOPE else (end, end + each)


class Wanted(NamedTuple):
    """The gradients that are asked for."""

    x: bool
    fields: frozenset[str]

    def any_of(self, *groups: str) -> bool:
        return any(field in self.fields for group in groups for field in GROUPS[group])

    @property
    def before_product(self) -> bool:
        return self.x or self.any_of("norm", "operands")


@dataclass(frozen=True)
class Backward:
    """The launches for one problem. No sum uses atomics, so the same input gives the same bits."""

    wanted: Wanted
    new: Mapping[Buffer, Callable[[], torch.Tensor]]
    join: Pass
    steps: Sequence[Pass]  # All but the first norm's. Each is called with every buffer.
    last_steps: Sequence[Pass]

    def __call__(
        self,
        x: torch.Tensor,
        weights: Tensors,
        product: torch.Tensor,
        tables: torch.Tensor,
        upstream: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradient of x, or an empty tensor; and those of the parameters, joined.

        No layout is assumed, since a hook on saved tensors may give them back in another.
        """
        parameters = self.new[Buffer.PARAMETERS]()
        self.join(*[None if weight is None else weight.contiguous() for weight in weights], parameters)
        buffers: list[torch.Tensor | None] = [
            *map(packed_densely, (x, product, tables, upstream)),
            parameters,
        ]
        buffers += [
            self.new[buffer]() for buffer in (Buffer.NORMED, Buffer.WORK, Buffer.MOMENTS, Buffer.PARTIALS)
        ]
        gradients = self.new[Buffer.GRADIENTS]()
        buffers += [gradients, None, None]
        for step in self.steps:
            step(*buffers)

        buffers[Buffer.NORMED] = None  # The slope of x can have its memory.
        buffers[Buffer.X_SLOPE] = x_slope = x.new_empty(x.shape if self.wanted.x else 0)
        for step in self.last_steps:
            step(*buffers)
        return x_slope, gradients
