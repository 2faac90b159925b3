"""The error that --check reports."""

import math

import pytest
import torch
from inputs import normal, random_mask, random_weights
from model_helpers import DIRECTIONS, formula
from torch.overrides import TorchFunctionMode

from trimul.dispatch import frugal
from trimul.dispatch.arguments import weights_by_name
from trimul.problem.sizes import Variant
from trimul.run import checking
from trimul.runtime.limit import parse_limit

N, DIM = 48, 8


class Largest(TorchFunctionMode):
    """Notes the most bytes behind any result."""

    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


def error_of(monkeypatch, spoil, direction="outgoing", **changed):
    """That of the float64 result after `spoil`."""
    x, mask, weights = normal(2, N, N, DIM), random_mask(2, N, N), random_weights(DIM, DIM) | changed
    before, result = x.clone(), spoil(formula(x, direction, mask, **weights).float())
    monkeypatch.setattr(frugal, "update", lambda *arguments: result)
    monkeypatch.setattr(checking, "BLOCK_BYTES", 2**17)
    variant = Variant(direction == "incoming", gate_last=True, residual=True, in_place=True)
    with Largest() as largest:
        error = checking.first_call_error(frugal.Call(x, mask, weights_by_name(weights), variant), None)
    assert largest.size == x.nbytes
    assert torch.equal(x, before)
    return error


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_it_is_the_relative_error_and_no_buffer_is_larger_than_x(monkeypatch, direction):
    assert error_of(monkeypatch, lambda y: y, direction) < 1e-6
    assert error_of(monkeypatch, lambda y: 1.01 * y, direction) == pytest.approx(0.01, rel=1e-3)


def test_a_nan_in_the_last_element_is_the_worst_error(monkeypatch):
    def spoil(y):
        y[-1, -1, -1, -1] = math.nan
        return y

    assert error_of(monkeypatch, spoil) == math.inf


def test_an_untrained_layers_zeros(monkeypatch):
    zeros = torch.zeros(DIM, DIM)
    assert error_of(monkeypatch, lambda y: y, p_out_weight=zeros) == 0
    assert error_of(monkeypatch, lambda y: y + 1, p_out_weight=zeros) == math.inf


def test_it_checks_the_schedule_that_the_limit_gives_the_job(plain, monkeypatch):
    bounds, update = [], frugal.update

    def record(x, mask, weights, variant, bound, dropout):
        bounds.append(bound)
        return update(x, mask, weights, variant, bound, dropout)

    monkeypatch.setattr(frugal, "update", record)
    x, weights = normal(2, N, N, DIM), weights_by_name(random_weights(DIM, DIM))
    call = frugal.Call(x, None, weights, Variant(gate_last=True, output=x.dtype))
    assert checking.first_call_error(call, parse_limit("4x")) < 1e-6
    assert bounds == [4 * x.nbytes]
