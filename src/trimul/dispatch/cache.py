"""A plan is built once for each signature: the types, shapes, strides, dtypes and devices of a call."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from trimul.dispatch.decision import is_virtual
from trimul.runtime.compat import is_transformed, make_guard
from trimul.runtime.launch import Tensors

Plan = Callable[[torch.Tensor, torch.Tensor | None, Tensors], Any]
"""Called with (x, mask, weights)."""
Built = TypeVar("Built")

PLANS: dict[Hashable, tuple[Callable[..., bool], Any]] = {}
"""Each plan with the guard of its tensors: under its signature, and the latest under a shorter key too."""
MAX_PLANS = 8192
MALFORMED = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What looking up a plan may raise for arguments that the checks would refuse."""


def find_plan(options: Hashable, tensors: tuple[Any, ...], build: Callable[..., Built], *call: Any) -> Built:
    """What `build(*call)` gave for these options and tensors of this signature, x first."""
    key = options, tensors[0].shape
    latest = PLANS.get(key)
    if latest is not None and latest[0](tensors):
        return latest[1]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), is_transformed(tensors)
    signature = key, modes, *map(signature_of, tensors)
    plan = known[1] if (known := PLANS.get(signature)) else build(*call)
    if len(PLANS) >= MAX_PLANS:
        PLANS.clear()
    PLANS[signature] = PLANS[key] = make_guard(tensors), plan
    return plan


def signature_of(t: torch.Tensor | None) -> Hashable:
    return t is not None and (type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad, is_virtual(t))
