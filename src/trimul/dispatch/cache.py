"""One plan for each signature: a call's types, shapes, strides, dtypes, devices."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from trimul.dispatch.decision import is_virtual, memory_obstacle
from trimul.runtime.compat import forward_level, is_transformed, make_guard

Plan = Callable[..., Any]
"""Called with (x, mask, weights), and for a model then with the dropout mask or None."""
Built = TypeVar("Built")

PLANS: dict[object, tuple[Callable[..., bool], Any, Any]] = {}
"""(guard, forward_level, plan) by signature. The latest is kept by options, and by options and shape, too."""
UNKNOWN: Any = lambda *tensors: False, None, None
MAX_PLANS = 8192
MALFORMED = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What looking up a plan may raise for arguments that the checks would refuse."""


def find_plan(options: object, tensors: tuple[Any, ...], build: Callable[..., Built], *call: Any) -> Built:
    """What `build(*call)` gave for these options and tensors of this signature, x first."""
    for tensor in tensors:
        if tensor is not None and tensor.is_nested:  # A guard would abort the process.
            raise TypeError("an argument is a nested tensor; expected a dense one")
    guard, level, plan = PLANS.get(options, UNKNOWN)
    if level == forward_level() and guard(*tensors):
        return plan
    guard, level, plan = entry = PLANS.get(key := (options, tensors[0].shape), UNKNOWN)
    if not (level == forward_level() and guard(*tensors)):
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), is_transformed(tensors)
        signature = key, modes, *map(signature_of, tensors)
        plan = PLANS.get(signature, UNKNOWN)[2] or build(*call)
        if len(PLANS) >= MAX_PLANS:
            PLANS.clear()
        guard = UNKNOWN[0] if memory_obstacle(tensors) else make_guard(tensors)  # It is blind to storage.
        PLANS[signature] = PLANS[key] = entry = guard, forward_level(), plan
    PLANS[options] = entry
    return plan


def signature_of(t: torch.Tensor | None) -> Hashable:
    return t is not None and (type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, is_virtual(t))
