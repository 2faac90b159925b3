"""From a decision to its plan."""

import contextlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from trimul.dispatch.cache import Plan
from trimul.dispatch.decision import Decision
from trimul.dispatch.dropout import dense_dropout, is_ready
from trimul.dispatch.pytorch import in_pytorch
from trimul.forward.passes import packed_densely
from trimul.forward.whole import plan_whole
from trimul.problem.weights import Mask, Weights
from trimul.runtime.launch import Tensors, address_of

WARNED: set[str] = set()


def warn_once(text: str, level: int) -> None:
    """`text` follows the word "trimul". `level` is the caller's own `stacklevel`."""
    if text not in WARNED:
        warnings.warn(f"trimul {text}.", RuntimeWarning, level + 1)
        WARNED.add(text)


def batch_strides(mask: torch.Tensor, x: torch.Tensor) -> tuple[int, ...] | None:
    """The mask's strides as a [batch, n, n], or None if it cannot be seen as one."""
    try:
        return mask.expand(x.shape[:-1]).view(-1, *x.shape[-3:-1]).stride()
    except RuntimeError:
        return None


def mask_strides(x: torch.Tensor, mask: Mask) -> tuple[int, ...]:
    """Those of the mask that `prepared` passes on."""
    rows, columns = x.shape[-3:-1]
    return (0, 0, 0) if mask is None else batch_strides(mask, x) or (rows * columns, columns, 1)


def prepared(run: Callable[[list[Any]], None], x: torch.Tensor, mask: Mask, weights: Tensors) -> Plan:
    """A plan that gives `run` dense tensors, a mask with three strides and the right device.

    `run` turns its list of inputs into a list of outputs. The plan returns that, or its only one.
    """
    strided = mask is None or batch_strides(mask, x) is not None
    ready = strided and x.is_contiguous() and all(w is None or w.is_contiguous() for w in weights)
    if x.is_cuda and torch.cuda.device_count() > 1:
        run = partial(on_device, x.get_device(), run)

    def plan(x: torch.Tensor, mask: Mask, weights: Tensors) -> Any:
        if not ready or address_of(x) % 16:
            x = packed_densely(x)
            weights = [None if w is None else w.contiguous() for w in weights]
            mask = mask if mask is None or strided else mask.expand(x.shape[:-1]).contiguous()
        run(tensors := [x, mask, *weights])
        return tensors if len(tensors) > 1 else tensors[0]

    return plan


def with_dropout(plan: Plan, decision: Decision, x: torch.Tensor, dropout: Mask) -> Plan:
    """A `prepared` plan, made to take the dropout mask or None. Plain PyTorch's takes it as it is."""
    if decision.kernels is None:
        return plan
    layout = decision.problem.variant.dropout
    if dropout is None or layout is None:
        return lambda x, mask, weights, _: plan(x, mask, weights)
    ready = is_ready(dropout, x, layout)

    def taking_dropout(x: torch.Tensor, mask: Mask, weights: Tensors, dropout: torch.Tensor) -> Any:
        if not ready or address_of(dropout) % 16:
            dropout = dense_dropout(dropout, x, layout)
        return plan(x, mask, (*weights, dropout))

    return taking_dropout


def on_device(device: int, run: Callable[[list[Any]], None], tensors: list[Any]) -> None:
    """Triton launches on the current device."""
    with contextlib.nullcontext() if device == torch.cuda.current_device() else torch.cuda.device(device):
        run(tensors)


def plan_forward(decision: Decision, x: torch.Tensor, mask: Mask, weights: Weights, *saved: str) -> Plan:
    """All of x at once. With `saved`, the plan returns a list: the result, and then those buffers."""
    if decision.kernels is None:
        return partial(in_pytorch, decision.problem.variant)
    launches = plan_whole(decision.problem, decision.kernels, x, mask_strides(x, mask), saved)
    return prepared(launches.enter, x, mask, weights)
