"""From a decision to its plan."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trimul.dispatch.cache import Plan
from trimul.dispatch.decision import PATHS, Decision
from trimul.dispatch.pytorch import in_pytorch
from trimul.forward.passes import packed_densely
from trimul.forward.whole import plan_whole
from trimul.problem.weights import Weights
from trimul.runtime.launch import Tensors

WARNED: set[tuple[str, str]] = set()


def warn_once(path: str, reason: str, level: int) -> None:
    """`level` is the caller's own `stacklevel`."""
    if (path, reason) not in WARNED:
        warnings.warn(f"trimul is using {PATHS[path]}, because {reason}.", RuntimeWarning, level + 1)
        WARNED.add((path, reason))


def batch_strides(mask: torch.Tensor, x: torch.Tensor) -> tuple[int, ...] | None:
    """The mask's strides as a [batch, n, n], or None if it cannot be seen as one."""
    try:
        return mask.expand(x.shape[:-1]).view(-1, *x.shape[-3:-1]).stride()
    except RuntimeError:
        return None


def mask_strides(x: torch.Tensor, mask: torch.Tensor | None) -> tuple[int, ...]:
    """Those of the mask that `prepared` passes on."""
    rows, columns = x.shape[-3:-1]
    return (0, 0, 0) if mask is None else batch_strides(mask, x) or (rows * columns, columns, 1)


def prepared(
    run: Callable[..., Sequence[torch.Tensor]],
    x: torch.Tensor,
    mask: torch.Tensor | None,
    weights: Tensors,
    outputs: int | slice = 0,
) -> Callable[..., Any]:
    """A plan that gives `run` dense tensors, a mask with three strides and the right device."""
    contiguous = x.is_contiguous()
    dense = all(weight is None or weight.is_contiguous() for weight in weights)
    strided = mask is None or batch_strides(mask, x) is not None
    device = x.get_device() if x.is_cuda and torch.cuda.device_count() > 1 else -1

    def plan(x: torch.Tensor, mask: torch.Tensor | None, weights: Tensors) -> Any:
        if not contiguous or x.data_ptr() % 16:
            x = packed_densely(x)
        if not dense:
            weights = [None if weight is None else weight.contiguous() for weight in weights]
        if not strided and mask is not None:
            mask = mask.expand(x.shape[:-1]).contiguous()
        if device < 0 or device == torch.cuda.current_device():
            return run(x, mask, *weights)[outputs]
        with torch.cuda.device(device):  # Triton launches on the current device.
            return run(x, mask, *weights)[outputs]

    return plan


def plan_forward(
    decision: Decision, x: torch.Tensor, mask: torch.Tensor | None, weights: Weights, *saved: str
) -> Plan:
    """All of x at once. With `saved`, the plan returns a list: the result, and then those buffers."""
    if decision.kernels is None:
        return functools.partial(in_pytorch, decision.problem.variant)
    launches = plan_whole(decision.problem, decision.kernels, x, weights, mask_strides(x, mask), saved)
    return prepared(launches, x, mask, weights, slice(None) if saved else 0)
