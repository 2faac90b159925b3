"""What the tests of the backward pass share: their calls, their bounds and the true gradients."""

import contextlib
import functools
from unittest import mock

import torch
from inputs import (
    LINEAR_BIASES,
    normal,
    pick,
    random_mask,
    random_weights,
)
from model_helpers import IEEE_BOUND, formula, relative_error
from paths import Outline

from trimul import triangle_multiplicative_update as update
from trimul.runtime.launch import Launch, LaunchList

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
BOUNDS = {F32: 3e-3, F16: 1.5e-2, BF16: 1.5e-2}
"""The most relative error that any gradient may have, by the dtype of the result."""
GPU_N = 133  # ragged, and no multiple of 8
GPU_WIDTHS = (128, 128)
N = pick(gpu=GPU_N, interpreter=3)
SHORT = pick(gpu=37, interpreter=2)
WIDTHS = pick(gpu=GPU_WIDTHS, interpreter=(24, 16))
ODD = (59, 17)  # Both are padded within a tile, and neither's rows are aligned.
# A GPU fuses each layer only in 16 bits. The interpreter does in float32 too, whose bound is tighter.
DTYPE = pick(gpu=BF16, interpreter=F32)
IEEE = F32, functools.partial(update, precision="ieee"), IEEE_BOUND  # a dtype, a function and its bound


def outline(widths=GPU_WIDTHS, dtype=BF16, n=GPU_N, gradients=("x",), ieee=False):
    """By default, of what `draw` gives on the GPU."""
    return Outline(*widths, dtype, bias=True, n=n, ieee=ieee, gradients=tuple(gradients))


def draw(device, n=N, batch=(1,), widths=WIDTHS, dtype=DTYPE, direction="outgoing", biases=LINEAR_BIASES):
    """Keyword arguments for the update, with a gradient wanted for x and every weight."""
    weights = random_weights(*widths, bias=True, device=device, dtype=dtype)
    tensors = {name: weights[name] for name in weights if name in biases or name not in LINEAR_BIASES}
    tensors["x"] = normal(*batch, n, n, widths[0], device=device).to(dtype)
    mask = random_mask(*batch, n, n, device=device)
    return {"direction": direction, "mask": mask, **{name: t.requires_grad_() for name, t in tensors.items()}}


def draw_upstream(call, dtype=None, scale=1.0):
    x = call["x"]
    return (scale * normal(*x.shape, seed=2, device=x.device)).to(dtype or x.dtype)


def leaves_of(call):
    return {name: value for name, value in call.items() if torch.is_tensor(value) and value.requires_grad}


def changed(call, name, change):
    return call | {name: change(call[name].detach()).requires_grad_()}


def in_float64(call):
    return call | {name: leaf.detach().double().requires_grad_() for name, leaf in leaves_of(call).items()}


def gradients_of(function, call, upstream):
    leaves = leaves_of(call)
    for leaf in leaves.values():
        leaf.grad = None
    y = function(**call)
    assert y.dtype == upstream.dtype
    y.backward(upstream)
    return {name: leaf.grad for name, leaf in leaves.items()}


@contextlib.contextmanager
def backward_kernels():
    """Yields the launches of fused backward passes within it, and fails if there are none."""
    launches, run = [], LaunchList.__call__

    def record(launch_list, *tensors):
        results = run(launch_list, *tensors)
        steps = [step for step in launch_list.steps if isinstance(step, Launch)]
        if any(step.kernel.fn.__module__.startswith("trimul.kernels.backward.") for step in steps):
            launches.extend(steps)
        return results

    with mock.patch.object(LaunchList, "__call__", record):
        yield launches
    assert launches, "no backward kernel ran"


def fused_gradients(call, upstream, function=update):
    with backward_kernels():
        return gradients_of(function, call, upstream)


def true_gradients(call, upstream, function=formula):
    return gradients_of(function, in_float64(call), upstream.double())


def assert_close(got, expected, bound):
    errors = {name: relative_error(got[name], gradient) for name, gradient in expected.items()}
    assert not {name: f"{error:.2e}" for name, error in errors.items() if not error <= bound}


def assert_same_bits(got, expected):
    assert not [name for name, gradient in expected.items() if not torch.equal(got[name], gradient)]
