"""The ops that torch.jit.trace records. Saved traces name them and their arguments: change neither.

Each is a whole eager call, autograd included. A trace has no guards, and is even checked with gradients
switched off, so nothing may be decided while it is recorded.
"""

import functools
from typing import Any

import torch

from trimul.dispatch.arguments import check_call
from trimul.dispatch.autograd import options_of
from trimul.dispatch.ops import OPTIONS, WEIGHTS, run_op
from trimul.problem.sizes import Variant
from trimul.problem.weights import Weights

# That tracer takes no list that holds a None, and follows a size only as a tensor.
TRACED = f"Tensor? mask, {WEIGHTS}, {OPTIONS}, Tensor? bound"


def run_traced(add: bool, x: torch.Tensor, mask: torch.Tensor | None, *arguments: Any) -> torch.Tensor:
    *weights, incoming, eps, ieee, output, bound = arguments
    return run_op(add, x, mask, weights, incoming, eps, ieee, output, None if bound is None else int(bound))


LIBRARY = torch.library.Library("trimul", "FRAGMENT")
LIBRARY.define(f"traced_update(Tensor x, {TRACED}) -> Tensor")
LIBRARY.define(f"traced_add_update(Tensor(a!) x, {TRACED}) -> Tensor(a!)")
LIBRARY.impl("traced_update", functools.partial(run_traced, False), "CompositeImplicitAutograd")
LIBRARY.impl("traced_add_update", functools.partial(run_traced, True), "CompositeImplicitAutograd")


def record_update(
    x: torch.Tensor,
    mask: torch.Tensor | None,
    weights: Weights,
    variant: Variant,
    bound: torch.Tensor | int | None,
) -> torch.Tensor:
    if not all(tensor is None or isinstance(tensor, torch.Tensor) for tensor in (mask, *weights)):
        check_call(x, mask, weights)  # The op checks the rest, where the tracer does not see the sizes.
    if isinstance(bound, int):
        bound = torch.full((), bound, dtype=torch.int64, device="cpu")
    op = torch.ops.trimul.traced_add_update if variant.in_place else torch.ops.trimul.traced_update
    return op(x, mask, *weights, *options_of(variant), bound)
