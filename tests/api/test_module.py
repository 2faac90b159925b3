"""`TriangleMultiplication`."""

import pytest
import torch
from inputs import DIM, HIDDEN, normal, random_mask, randomise
from model_helpers import BOUNDS, IEEE_BOUND, formula, relative_error, weights_of

from trimul import TriangleMultiplication


@pytest.mark.parametrize("bias", [False, True])
def test_the_modules_state_dict(bias):
    expected = {
        "norm_in.weight": (8,),
        "norm_in.bias": (8,),
        "p_in.weight": (12, 8),
        "g_in.weight": (12, 8),
        "norm_out.weight": (6,),
        "norm_out.bias": (6,),
        "p_out.weight": (8, 6),
        "g_out.weight": (8, 8),
    }
    if bias:
        expected |= {"p_in.bias": (12,), "g_in.bias": (12,), "p_out.bias": (8,), "g_out.bias": (8,)}
    state = TriangleMultiplication(8, 6, bias=bias, device="meta", dtype=torch.bfloat16).state_dict()
    assert {name: tensor.shape for name, tensor in state.items()} == expected
    assert {(tensor.device.type, tensor.dtype) for tensor in state.values()} == {("meta", torch.bfloat16)}


def test_the_modules_defaults():
    layer = TriangleMultiplication(8)
    assert (layer.p_out.weight.shape, layer.p_out.bias, layer.norm_in.eps) == ((8, 8), None, 1e-5)
    assert "direction='outgoing', precision=None" in repr(layer)


@pytest.mark.parametrize(
    ("direction", "bias", "eps", "precision"),
    [("outgoing", False, 1e-5, None), ("incoming", True, 0.5, "ieee")],
)
@torch.no_grad()
def test_the_module_computes_the_formula(device, family, direction, bias, eps, precision):
    layer = TriangleMultiplication(
        DIM, HIDDEN, direction, bias=bias, eps=eps, precision=precision, device=device
    )
    x, mask = normal(6, 6, DIM, device=device), random_mask(6, 6, device=device)
    expected = formula(x, direction, mask, eps=eps, **weights_of(randomise(layer)))
    assert relative_error(layer(x, mask), expected) <= (IEEE_BOUND if precision else BOUNDS[torch.float32])


@torch.no_grad()
def test_the_module_takes_the_memory_options(plain):
    layer, x = randomise(TriangleMultiplication(8, 6)), normal(5, 5, 8)
    update, total = layer(x), x.clone()
    assert relative_error(layer(x, max_workspace_bytes=2**13), update) <= IEEE_BOUND
    assert layer(total, add_to_input=True) is total
    assert relative_error(total, x + update) <= IEEE_BOUND
    with pytest.raises(ValueError, match=r"^max_workspace_bytes is 100; expected at least"):
        layer(x, max_workspace_bytes=100)
    with pytest.raises(TypeError, match=r"^add_to_input is 'yes'"):
        layer(x, add_to_input="yes")
    with pytest.raises(TypeError, match="positional"):
        layer(x, None, True)


def test_the_module_refuses_a_sublayer_that_it_would_skip(plain):
    layer = TriangleMultiplication(8)
    layer.p_out.register_forward_hook(print)
    with pytest.raises(ValueError, match=r"^sublayer 'p_out' is hooked"):
        layer(normal(5, 5, 8))


def test_the_module_trains(device, fastest_family):
    layer = randomise(TriangleMultiplication(DIM, HIDDEN, bias=True, device=device))
    x, mask = normal(6, 6, DIM, device=device).requires_grad_(), random_mask(6, 6, device=device)
    upstream = normal(6, 6, DIM, seed=2, device=device)
    layer(x, mask).backward(upstream)
    true_y = formula(x, mask=mask, **weights_of(layer))
    expected = torch.autograd.grad(true_y, [*layer.parameters()], upstream.double())
    for (name, parameter), gradient in zip(layer.named_parameters(), expected, strict=True):
        assert relative_error(parameter.grad, gradient) <= 3e-3, name


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("dim", 0, ValueError),
        ("dim", 1025, ValueError),
        ("dim", 8.0, TypeError),
        ("hidden_dim", 0, ValueError),
        ("hidden_dim", 513, ValueError),
        ("hidden_dim", "incoming", TypeError),
        ("direction", "in", ValueError),
        ("precision", "high", ValueError),
        ("eps", 0, ValueError),
    ],
)
def test_the_module_refuses_a_bad_argument(name, value, error):
    with pytest.raises(error, match=f"^{name} is "):
        TriangleMultiplication(**{"dim": 8, name: value})
