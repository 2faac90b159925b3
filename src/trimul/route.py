"""The way from a call's tensors to the kernels, or to plain PyTorch. It is worked out once for each form."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from trimul.launch import Tensors
from trimul.naive import naive_update
from trimul.problem import Problem, Variant, Weights
from trimul.shortcuts import recogniser
from trimul.support import Support, find_support, warn_once
from trimul.tiles import Choice, choose, hopper_obstacle

Route = Callable[[torch.Tensor, torch.Tensor | None, Tensors], torch.Tensor]
"""Called with (x, mask, weights)."""
Result = TypeVar("Result")

ROUTES: dict[Hashable, tuple[Callable[..., bool], Any]] = {}
"""Each route with a quick test for its tensors, under the whole form of its call and under an outline."""
MAX_ROUTES = 8192
MALFORMED = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What looking up a route may raise for arguments that the checks would refuse."""


def is_transformed() -> bool:
    """Under torch.func or forward-mode differentiation, which the kernels would go around."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


TRANSFORMED = "the kernels cannot serve torch.func or forward-mode differentiation"


def is_virtual(tensor: torch.Tensor) -> bool:
    """Whether its values are other than those at its address, as for a wrapper or a lazy negation."""
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return wrapper or tensor.is_neg() or tensor._is_zerotensor() or not torch._C._has_storage(tensor)


def unreadable(tensors: Iterable[torch.Tensor | None]) -> str:
    """Why the kernels cannot read these real tensors, if they cannot."""
    kinds = [type(tensor).__name__ for tensor in tensors if tensor is not None and is_virtual(tensor)]
    return f"a {kinds[0]} among the arguments does not hold its values in plain memory" if kinds else ""


def find_route(
    options: Hashable, tensors: tuple[Any, ...], plan: Callable[..., Result], *call: Any
) -> Result:
    """The route that `plan(*call)` gave for tensors of this form, x first, and these options."""
    given = [tensor for tensor in tensors if tensor is not None]
    outline = (options, torch.is_grad_enabled(), is_transformed(), tensors[0].shape, *map(type, tensors))
    latest = ROUTES.get(outline)
    if latest is not None and latest[0](*given):
        return latest[1]
    form = (outline, *[(t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.is_neg()) for t in given])
    known = ROUTES.get(form)
    route = plan(*call) if known is None else known[1]
    if len(ROUTES) >= MAX_ROUTES:
        ROUTES.clear()
    ROUTES[form] = ROUTES[outline] = recogniser(given), route
    return route


def wants_gradients(tensors: Iterable[torch.Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def without_autocast(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    device = x.device.type
    casting = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if casting else contextlib.nullcontext()


def wide_dtype(x: torch.Tensor, variant: Variant) -> torch.dtype:
    """float32 at least, since float16 overflows in the contraction long before the result would."""
    if variant.ieee and x.is_cuda:  # Whether float32 products use TF32 depends on a global setting.
        return torch.float64
    return torch.promote_types(x.dtype, torch.float32)


def in_pytorch(
    variant: Variant, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors
) -> torch.Tensor:
    with without_autocast(x):
        update = naive_update(x.to(wide_dtype(x, variant)), mask, Weights._make(weights), variant)
        return (update + x if variant.add else update).to(variant.output).contiguous()


def describe_problem(x: torch.Tensor, weights: Weights, variant: Variant) -> Problem:
    hidden = weights.out_norm_weight.shape[0]
    return Problem(math.prod(x.shape[:-3]), x.shape[-2], x.shape[-1], hidden, x.dtype, variant)


def batch_strides(mask: torch.Tensor, x: torch.Tensor) -> tuple[int, ...] | None:
    """The mask's strides as a [batch, n, n], or None if it cannot be seen as one."""
    try:
        return mask.expand(x.shape[:-1]).view(-1, *x.shape[-3:-1]).stride()
    except RuntimeError:
        return None


def find_kernels(x: torch.Tensor, weights: Weights, variant: Variant) -> tuple[Choice, Support] | None:
    """The kernels for a checked call, or None if it takes plain PyTorch. A slower path warns."""
    if x.numel() == 0:
        return None
    support = find_support(x.device)
    if support.family == "pytorch":
        warn_once("plain PyTorch", support.reason)
        return None
    problem = describe_problem(x, weights, variant)
    if reason := support.reason or (not variant.ieee and hopper_obstacle(problem)):
        warn_once(
            "Triton's interpreter" if support.family == "interpreter" else "its portable kernels", reason
        )
    return choose(problem, support), support


def mask_strides(x: torch.Tensor, mask: torch.Tensor | None) -> tuple[int, ...]:
    """Those of the mask that `prepared` passes on."""
    rows, columns = x.shape[-3:-1]
    return (0, 0, 0) if mask is None else batch_strides(mask, x) or (rows * columns, columns, 1)


def prepared(
    run: Callable[..., Result], x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors
) -> Callable[..., Result]:
    """`run`, given dense weights, a mask with three strides and the right device for tensors of this form."""
    dense = all(weight is None or weight.is_contiguous() for weight in weights)
    strided = mask is None or batch_strides(mask, x) is not None
    device = x.get_device() if x.is_cuda and torch.cuda.device_count() > 1 else -1
    if dense and strided and device < 0:
        return run

    def prepare(x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors, *more: Any) -> Result:
        if not dense:
            weights = [None if weight is None else weight.contiguous() for weight in weights]
        if mask is not None and not strided:
            mask = mask.expand(x.shape[:-1]).contiguous()
        if device < 0 or device == torch.cuda.current_device():
            return run(x, mask, weights, *more)
        with torch.cuda.device(device):  # Triton launches on the current device.
            return run(x, mask, weights, *more)

    return prepare


def choose_route(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant) -> Route:
    """For checked tensors of this form, without gradients."""
    kernels = find_kernels(x, weights, variant)
    if kernels is None:
        return functools.partial(in_pytorch, variant)

    from trimul.plan import plan_forward  # Only now is Triton known to be there.

    return prepared(plan_forward(*kernels, weights, mask_strides(x, mask)), x, mask, weights)
