"""`explain`, the warning and `trimul run` report one decision."""

import warnings
from dataclasses import astuple

import pytest
import torch
from inputs import random_weights
from paths import H100

from trimul import explain
from trimul.dispatch.arguments import weights_by_name
from trimul.dispatch.decision import decide
from trimul.dispatch.frugal import Call
from trimul.dispatch.notices import announce
from trimul.dispatch.plans import WARNED
from trimul.kernels.backward.configs import HopperFused, HopperWide
from trimul.kernels.rules.choose import choose_backward
from trimul.problem.sizes import Problem, Variant
from trimul.run.ledger import Entry
from trimul.run.observe import observe

HOPPER = astuple(H100)
MODEL = Variant(gate_last=True, output=torch.bfloat16)


@pytest.mark.parametrize(
    ("dim", "hidden", "path", "portable"),
    [
        (128, 128, "its Hopper kernels", []),
        (128, 40, "its Hopper kernels with a portable finish", ["finish"]),
        (40, 128, "its portable kernels", ["project", "finish"]),
    ],
)
def test_they_agree_on_which_passes_fall_back_and_why(pretend, monkeypatch, dim, hidden, path, portable):
    pretend(*HOPPER)
    monkeypatch.setattr("trimul.run.observe.LEDGER.save", lambda: None)
    x, named = torch.zeros(5, 5, dim, dtype=torch.bfloat16), random_weights(dim, hidden)
    decision = decide(x, None, weights_by_name(named), MODEL)
    assert decision.path == path
    assert decision.reason.endswith("not 40") == bool(portable)

    lines = [line for line in explain(x, **named).splitlines() if "portable" in line]
    assert lines == [f"{name + ':':<10}portable kernel, because {decision.reason}" for name in portable]

    entry = Entry("layer")
    observe(entry, Call(x, None, weights_by_name(named), MODEL), None)
    assert entry.kernels == (f"{path}, because {decision.reason}" if portable else path)

    WARNED.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        announce(decision)
    expected = [f"trimul is using {entry.kernels}."] if portable else []
    assert [str(warning.message) for warning in caught] == expected


@pytest.mark.parametrize(("width", "fused"), [(128, True), (64, False)])
def test_it_covers_the_backward_pass(pretend, width, fused):
    pretend(*HOPPER)
    x, named = torch.zeros(5, 5, width, dtype=torch.bfloat16), random_weights(width, width)
    assert decide(x, None, weights_by_name(named), MODEL).gradients is None
    backward = decide(x.requires_grad_(), None, weights_by_name(named), MODEL).gradients
    assert isinstance(backward.layers, HopperFused) == fused
    assert bool(backward.fallback) != fused
    assert backward.fallback in explain(x, **named).splitlines()[-1]


@pytest.mark.parametrize("width", [128, 256])
def test_a_float64_result_gets_no_hopper_backward_kernel(width):
    """The TMA cannot load its gradient."""
    variant = MODEL._replace(output=torch.float64, update=torch.bfloat16)
    backward = choose_backward(Problem(1, 5, width, width, torch.bfloat16, variant), H100, of_x=True)
    assert not isinstance(backward.layers, HopperFused | HopperWide)
    assert backward.fallback == "the Hopper kernels take no float64"


@pytest.mark.parametrize(("release", "wide"), [("2.7.1+cu126", False), ("2.8.0", True), ("2.11.0", True)])
def test_the_wide_backward_pass_needs_a_torch_with_mixed_products(monkeypatch, release, wide):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(release))
    backward = choose_backward(Problem(1, 5, 256, 256, torch.bfloat16, MODEL), H100, of_x=True)
    assert isinstance(backward.layers, HopperWide) == wide
    assert ("torch 2.8" in backward.fallback) != wide
