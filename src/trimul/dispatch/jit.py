"""The ops that torch.jit.trace records. Saved traces name them and their arguments: change neither.

Each is a whole eager call, autograd included. A trace has no guards, and is even checked with gradients
switched off, so nothing may be decided while it is recorded.
"""

import functools
from typing import Any

import torch

from trimul.dispatch.arguments import check_call
from trimul.dispatch.autograd import options_of, sum_options_of
from trimul.dispatch.ops import OPTIONS, SUM, WEIGHTS, run_op
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights

# That tracer takes no list that holds a None, and follows a size only as a tensor.
TRACED = f"Tensor? mask, {WEIGHTS}, {OPTIONS}, Tensor? bound"


def run_traced(add: bool, x: torch.Tensor, mask: torch.Tensor | None, *arguments: Any) -> torch.Tensor:
    weights = arguments[: len(Weights._fields)]
    incoming, eps, ieee, output, bound, *sum_options = arguments[len(weights) :]
    bound = None if bound is None else int(bound)
    return run_op(add, x, mask, weights, incoming, eps, ieee, output, bound, *sum_options)


LIBRARY = torch.library.Library("trimul", "FRAGMENT")
for prefix, schema in ("traced", TRACED), ("traced_sum", f"{TRACED}, {SUM}"):
    LIBRARY.define(f"{prefix}_update(Tensor x, {schema}) -> Tensor")
    LIBRARY.define(f"{prefix}_add_update(Tensor(a!) x, {schema}) -> Tensor(a!)")
    LIBRARY.impl(f"{prefix}_update", functools.partial(run_traced, False), "CompositeImplicitAutograd")
    LIBRARY.impl(f"{prefix}_add_update", functools.partial(run_traced, True), "CompositeImplicitAutograd")


def record_update(
    x: torch.Tensor,
    mask: torch.Tensor | None,
    weights: Weights,
    variant: Variant,
    bound: torch.Tensor | int | None,
    dropout: Mask,
) -> torch.Tensor:
    if not all(tensor is None or isinstance(tensor, torch.Tensor) for tensor in (mask, *weights)):
        check_call(x, mask, weights)  # The op checks the rest, where the tracer does not see the sizes.
    if isinstance(bound, int):
        bound = torch.full((), bound, dtype=torch.int64, device="cpu")
    ops = torch.ops.trimul
    if sum_options := sum_options_of(variant, dropout):
        op = ops.traced_sum_add_update if variant.in_place else ops.traced_sum_update
    else:
        op = ops.traced_add_update if variant.in_place else ops.traced_update
    return op(x, mask, *weights, *options_of(variant), bound, *sum_options)
