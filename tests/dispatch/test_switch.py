"""TRIMUL_KERNELS, the one switch that overrides the decision."""

from dataclasses import astuple

import pytest
import torch
from inputs import DIM, draw, normal, random_weights
from model_helpers import IEEE_BOUND, formula, relative_error
from paths import H100

from trimul import custom_kernel, explain
from trimul import triangle_multiplicative_update as update
from trimul.dispatch.plans import WARNED
from trimul.runtime.launch import Launch

HOPPER = astuple(H100)


@pytest.fixture(autouse=True)
def not_yet_warned():
    WARNED.clear()


@pytest.fixture
def call(device):
    return {"x": normal(3, 3, 128, device=device), **random_weights(128, 128, device=device)}


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that would have been launched. None is compiled or run."""
    pytest.importorskip("triton")
    names = []
    monkeypatch.setattr(Launch, "run", lambda launch, *_: names.append(launch.kernel.fn.__name__))
    return names


def test_empty_is_the_same_as_unset(call, pretend, ask_for, monkeypatch):
    pretend(*HOPPER)
    ask_for("")
    text = explain(**call)
    assert text.startswith("project:  Hopper kernel") and "TRIMUL_KERNELS" not in text
    monkeypatch.delenv("TRIMUL_KERNELS")
    assert explain(**call) == text


def test_portable_replaces_the_hopper_kernels_and_is_named(call, pretend, ask_for, launched):
    pretend(*HOPPER)
    ask_for("portable")
    lines = explain(**call).splitlines()
    assert "project:  portable kernel, because TRIMUL_KERNELS is portable" in lines
    assert "finish:   portable kernel, because TRIMUL_KERNELS is portable" in lines
    with pytest.warns(RuntimeWarning, match="using its portable kernels, because TRIMUL_KERNELS is portable"):
        update(**call)
    assert launched == ["pack_kernel", "project_kernel", "contract_kernel", "finish_kernel"]


@pytest.mark.parametrize("support", [("pytorch", "V100 is older than Ampere"), ("portable", "it is an A100")])
def test_portable_changes_nothing_on_a_slower_machine(call, pretend, ask_for, support):
    pretend(*support)
    text = explain(**call)
    ask_for("portable")
    assert explain(**call) == text and support[1] in text


def test_pytorch_replaces_every_kernel_and_is_named(call, ask_for, monkeypatch):
    monkeypatch.setattr(Launch, "run", lambda *_: pytest.fail("a kernel was launched"))
    ask_for("pytorch")
    assert explain(**call) == "plain PyTorch, because TRIMUL_KERNELS is pytorch"
    with pytest.warns(RuntimeWarning, match="using plain PyTorch, because TRIMUL_KERNELS is pytorch"):
        y = update(**call, precision="ieee")
    assert relative_error(y, formula(**call)) <= IEEE_BOUND
    custom_kernel(draw(y.device, 3))
    update(**call | {"x": call["x"].requires_grad_()}).sum().backward()


@pytest.mark.parametrize("value", ["hopper", "Portable", "1"])
def test_any_other_value_is_refused_by_every_entry_point(device, ask_for, launched, value):
    ask_for(value)
    x, weights, data = torch.ones(3, 3, DIM, device=device), random_weights(device=device), draw(device, 3)
    message = f"^TRIMUL_KERNELS is '{value}'; expected 'portable', 'pytorch' or nothing"
    for entry in (lambda: update(x, **weights), lambda: explain(x, **weights), lambda: custom_kernel(data)):
        with pytest.raises(ValueError, match=message):
            entry()
    assert not launched
