"""The backward pass of the model variant, in order. All it needs saved is x, the product and the tables."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch

from trimul.forward import Pass, packed_densely
from trimul.launch import Tensors
from trimul.parameters import GROUPS, join
from trimul.problem import TILE, Problem, Weights


class Buffer(IntEnum):
    """The tensors of a backward pass. A *slope* is a gradient at every position."""

    X = 0
    PRODUCT = 1
    TABLES = 2
    UPSTREAM = 3
    PARAMETERS = 4
    NORMED = 5  # x after the first norm, as planes
    WORK = 6  # planes, which `Slots` shares out
    MOMENTS = 7  # two numbers for each position, for the first norm and then for the second
    PARTIALS = 8  # each program's share of some parameters' gradients
    X_SLOPE = 9
    NONE = 10


class Slots(NamedTuple):
    """Channels of the work planes, in the order of their use. Later ones take over what is done with."""

    product: int  # after its norm, and then its slope
    result_slope: int
    result_logit_slope: int
    left: int
    right: int  # and then its slope
    left_slope: int
    logit_slopes: int  # From here on are now the slopes of all five projections, in their weights' order.
    end: int


def slots_of(problem: Problem) -> Slots:
    dim, hidden = problem.dim, problem.hidden
    result_slope = hidden if dim <= 3 * hidden else 4 * hidden + dim
    end = max(4 * hidden, result_slope) + dim
    return Slots(0, result_slope, 4 * hidden, hidden, 3 * hidden, 2 * hidden, 0, end)


class Wanted(NamedTuple):
    """The gradients that are asked for."""

    x: bool
    fields: frozenset[str]

    def any_of(self, *groups: str) -> bool:
        return any(field in self.fields for group in groups for field in GROUPS[group])

    @property
    def before_product(self) -> bool:
        return self.x or self.any_of("norm", "operands")


class Step(NamedTuple):
    """A launch that may leave `shares` partial sums for a range of the parameters."""

    launch: Pass
    shares: int
    start: int
    stop: int


@dataclass(frozen=True)
class Backward:
    """The launches for one problem. No sum uses atomics, so the same input gives the same bits."""

    problem: Problem
    dtype: torch.dtype
    wanted: Wanted
    renormalise: tuple[Pass, Pass]
    result: Step
    out_norm: Step
    regate: Pass
    contractions: tuple[Callable[..., None], ...]
    operands: Step
    norm: Step

    def __call__(
        self, x: torch.Tensor, saved: tuple[torch.Tensor, ...], weights: Tensors, upstream: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradient of x, or an empty tensor; and those of the parameters in float32, joined."""
        problem, wanted = self.problem, self.wanted
        parameters = join(Weights._make(weights), self.dtype)
        gradients = torch.zeros_like(parameters, dtype=torch.float32)
        planes = problem.lay_out(slots_of(problem).end)
        work = parameters.new_empty(planes.elements)
        if problem.n % 8:  # Some of the contractions sum over the spare rows.
            work.as_strided(planes.shape, planes.strides)[problem.n :].zero_()
        buffers: list[torch.Tensor | None] = [packed_densely(x), *saved, packed_densely(upstream), parameters]
        buffers += [parameters.new_empty(problem.lay_out(problem.dim).elements), work]
        buffers += [gradients.new_empty(4 * problem.tiles * TILE), None, None, None]

        def take(step: Step) -> None:
            partials = gradients.new_empty(step.shares, step.stop - step.start) if step.shares else None
            step.launch(*buffers[: Buffer.PARTIALS], partials, *buffers[Buffer.PARTIALS + 1 :])
            if partials is not None:
                torch.sum(partials, 0, out=gradients[step.start : step.stop])

        for renormalise in self.renormalise:
            renormalise(*buffers)
        take(self.result)
        if wanted.before_product or wanted.any_of("out_norm"):
            take(self.out_norm)
        if wanted.before_product:
            self.regate(*buffers)
            for contract in self.contractions:
                contract(work, work, work)
            take(self.operands)
        buffers[Buffer.NORMED] = None  # The slope of x can have its memory.
        buffers[Buffer.X_SLOPE] = x_slope = x.new_empty(x.shape if wanted.x else 0)
        if wanted.x or wanted.any_of("norm"):
            take(self.norm)
        return x_slope, gradients
