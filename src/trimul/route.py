"""The way from a call's tensors to the kernels, or to plain PyTorch. It is worked out once for each form."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable

import torch

from trimul.launch import Tensors
from trimul.naive import naive_update
from trimul.problem import Problem, Variant, Weights
from trimul.support import find_support, warn_once
from trimul.tiles import choose, hopper_obstacle

Route = Callable[[torch.Tensor, torch.Tensor | None, Tensors], torch.Tensor]
"""Called with (x, mask, weights)."""

ROUTES: dict[Hashable, Route] = {}
"""For each form of call that has passed its checks: its shapes, strides, dtypes, devices and options."""
MAX_ROUTES = 4096
MALFORMED = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What looking up a route may raise for arguments that the checks would refuse."""


def forms(tensors: Iterable[torch.Tensor | None]) -> list[Hashable]:
    return [None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors]


def remember(form: Hashable, route: Route) -> Route:
    if len(ROUTES) >= MAX_ROUTES:
        ROUTES.clear()
    ROUTES[form] = route
    return route


def wants_gradients(tensors: Iterable[torch.Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def in_pytorch(
    variant: Variant, x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors
) -> torch.Tensor:
    """In float32 at least, since float16 overflows in the contraction long before the result would."""
    device = x.device.type
    casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if casting else contextlib.nullcontext():
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return naive_update(wide, mask, Weights._make(weights), variant).to(variant.output).contiguous()


def describe_problem(x: torch.Tensor, weights: Weights, variant: Variant) -> Problem:
    return Problem(
        x.shape[:-3].numel(), x.shape[-2], x.shape[-1], len(weights.out_norm_weight), x.dtype, variant
    )


def batch_strides(mask: torch.Tensor, x: torch.Tensor) -> tuple[int, ...] | None:
    """The mask's strides as a [batch, n, n], or None if it cannot be seen as one."""
    try:
        return mask.expand(x.shape[:-1]).view(-1, *x.shape[-3:-1]).stride()
    except RuntimeError:
        return None


def choose_route(x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, variant: Variant) -> Route:
    """For checked tensors of this form, without gradients."""
    if x.numel() == 0:
        return functools.partial(in_pytorch, variant)
    support = find_support(x.device)
    if support.family == "pytorch":
        warn_once("plain PyTorch", support.reason)
        return functools.partial(in_pytorch, variant)

    from trimul.plan import plan_forward  # Only now is Triton known to be there.

    problem = describe_problem(x, weights, variant)
    if reason := support.reason or (not variant.ieee and hopper_obstacle(problem)):
        warn_once(
            "Triton's interpreter" if support.family == "interpreter" else "its portable kernels", reason
        )

    strides = (0, 0, 0) if mask is None else batch_strides(mask, x)
    forward = plan_forward(
        choose(problem, support), support, weights, strides or (problem.n**2, problem.n, 1)
    )
    dense = all(weight is None or weight.is_contiguous() for weight in weights)
    device = x.get_device() if x.is_cuda and torch.cuda.device_count() > 1 else -1
    if dense and strides and device < 0:
        return forward

    def prepare(x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors) -> torch.Tensor:
        if not dense:
            weights = [None if weight is None else weight.contiguous() for weight in weights]
        if mask is not None and not strides:
            mask = mask.expand(x.shape[:-1]).contiguous()
        with torch.cuda.device(device):  # Triton launches on the current device. -1 leaves that alone.
            return forward(x, mask, weights)

    return prepare
