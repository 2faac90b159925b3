"""A model case's arguments, a call with them, and the result that it should give."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from benchmarks import formula
from benchmarks.model_cases import ModelCase
from utils import full_float32

Update = Callable[..., torch.Tensor]
"""Takes the arguments of `trimul.triangle_multiplicative_update`."""


@dataclass(frozen=True)
class Call:
    x: torch.Tensor
    direction: str
    mask: torch.Tensor
    weights: dict[str, torch.Tensor]
    dy: torch.Tensor | None  # The gradient of the output, in training.
    autocast: bool


def draw_weights(case: ModelCase, x: torch.Tensor) -> dict[str, torch.Tensor]:
    def normal(mean: float, deviation: float, *shape: int) -> torch.Tensor:
        return x.new_empty(shape).normal_(mean, deviation).requires_grad_(case.backward)

    dim, weights = case.dim, {}
    for name in ("norm_in", "norm_out"):
        weights[f"{name}_weight"] = normal(1, 0.1, dim)
        weights[f"{name}_bias"] = normal(0, 0.1, dim)
    for name, rows in (("p_in", 2 * dim), ("g_in", 2 * dim), ("p_out", dim), ("g_out", dim)):
        weights[f"{name}_weight"] = normal(0, dim**-0.5, rows, dim)
        if case.biases:
            weights[f"{name}_bias"] = normal(0, 0.1, rows)
    return weights


def draw(case: ModelCase, device: str) -> Call:
    torch.manual_seed(0)
    dtype, autocast = getattr(torch, case.dtype), case.precision == "autocast"
    x = torch.randn(1, case.n, case.n, case.dim, dtype=dtype, device=device, requires_grad=case.backward)
    mask = (torch.rand(1, case.n, case.n, device=device) > 0.1).to(dtype)
    dy = torch.randn_like(x, dtype=torch.bfloat16 if autocast else dtype) if case.backward else None
    return Call(x, case.direction, mask, draw_weights(case, x), dy, autocast)


def run(update: Update, call: Call) -> Sequence[torch.Tensor]:
    """The output, or in training the gradients of x and of every weight."""
    # Autocast is for the forward pass alone, and leaving it drops the weights that it has converted.
    with torch.autocast(call.x.device.type, torch.bfloat16) if call.autocast else contextlib.nullcontext():
        output = update(call.x, direction=call.direction, mask=call.mask, **call.weights)
    if call.dy is None:
        return (output,)
    return torch.autograd.grad(output, (call.x, *call.weights.values()), call.dy)


def expected(case: ModelCase, call: Call) -> Sequence[torch.Tensor]:
    """In true float32, or float64 for ieee, from the contenders' inputs: only their own error counts."""
    dtype = torch.float64 if case.precision == "ieee" else torch.float32
    dy = None if call.dy is None else call.dy.to(dtype)
    weights = {name: weight.to(dtype) for name, weight in call.weights.items()}
    with full_float32(call.x.device):
        return run(formula.update, replace(call, x=call.x.to(dtype), weights=weights, dy=dy, autocast=False))
