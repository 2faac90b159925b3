"""Tensors and modes in which an address does not tell the whole story."""

import pytest
import torch
from helpers import assert_accurate
from inputs import DIM, draw, normal, random_mask, random_weights, transposed, unaligned
from model_helpers import IEEE_BOUND, formula, relative_error, weights_of
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

from trimul import TriangleMultiplication, custom_kernel, explain
from trimul import triangle_multiplicative_update as update
from trimul.leaderboard import leaderboard_update

pytestmark = pytest.mark.usefixtures("families")
GRADIENT_BOUND = 3e-3


@pytest.fixture
def call(device):
    return {"x": normal(3, 3, DIM, device=device), **random_weights(device=device)}


def assert_gradient(call, got, upstream):
    (want,) = torch.autograd.grad(formula(**call), call["x"], upstream.double())
    assert relative_error(got, want) <= GRADIENT_BOUND


def test_a_lazily_negated_x(call, device):
    update(**call)  # Its plan must not be reused.
    negated = call | {"x": torch._neg_view(call["x"])}
    assert relative_error(update(**negated), formula(**call | {"x": -call["x"]})) <= IEEE_BOUND
    data = draw(device, 3)
    assert_accurate(data._replace(x=-data.x), custom_kernel(data._replace(x=torch._neg_view(data.x))))


def test_explain_agrees_with_the_call_on_a_lazily_negated_x(call, fastest_family):
    negated = call | {"x": torch._neg_view(call["x"])}
    assert explain(**call).startswith("project:")
    update(**call)
    assert explain(**negated).startswith("plain PyTorch, because a Tensor among the arguments")
    with pytest.raises(AssertionError, match="the call took plain PyTorch"):
        update(**negated)


def test_a_weight_that_wraps_others(call):
    weight = call["p_out_weight"]
    wrapped = call | {"p_out_weight": TwoTensor(weight, 2 * weight)}
    assert relative_error(update(**wrapped).b, 2 * formula(**call)) <= IEEE_BOUND
    assert "TwoTensor" in explain(**wrapped)


def test_a_bound_is_refused_where_it_would_drop_a_tangent(call):
    x = call.pop("x")
    with pytest.raises(ValueError, match=r"^max_workspace_bytes is given under torch.func"):
        torch.func.jvp(lambda x: update(x, **call, max_workspace_bytes=2**30), (x,), (x,))


def test_custom_kernel_gives_a_tangent(device):
    data = draw(device, 3)
    custom_kernel(data)
    with forward_ad.dual_level():
        dual = data._replace(x=forward_ad.make_dual(data.x, data.x.flip(-1)))
        got, want = (
            forward_ad.unpack_dual(y).tangent for y in (custom_kernel(dual), leaderboard_update(*dual[:3]))
        )
    assert relative_error(got, want) <= IEEE_BOUND


@pytest.mark.parametrize("lay_out", [transposed, unaligned])
def test_saved_tensors_that_come_back_in_another_layout(call, lay_out):
    x = call["x"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lay_out):
        y = update(**call)
    assert_gradient(call, torch.autograd.grad(y, x, x.detach())[0], x.detach())


def test_upstream_gradients_without_memory(call):
    x = call["x"].requires_grad_()
    assert not torch.autograd.grad(update(**call).sgn().sum(), x)[0].any()
    upstreams = normal(2, *x.shape, seed=3, device=x.device)
    (batched,) = torch.autograd.grad(update(**call), x, upstreams, is_grads_batched=True)
    assert_gradient(call, batched[1], upstreams[1])


def test_training_with_a_mask_from_inference_mode(call, device):
    x = call["x"].requires_grad_()
    with torch.inference_mode():
        mask = random_mask(3, 3, device=device, dtype=torch.bool)
    (got,) = torch.autograd.grad(update(**call, mask=mask), x, x.detach())
    assert_gradient(call | {"mask": mask.clone()}, got, x.detach())


def test_an_eps_that_float32_rounds_to_zero_is_refused(call):
    with pytest.raises(ValueError, match=r"^eps is 1e-50"):
        update(**call, eps=1e-50)


def test_the_module_takes_eps_from_its_norms(call, device):
    layer = TriangleMultiplication(DIM, len(call["norm_out_weight"]), device=device).requires_grad_(False)
    layer.norm_in.eps = layer.norm_out.eps = 0.5
    assert relative_error(layer(call["x"]), formula(call["x"], eps=0.5, **weights_of(layer))) <= 9e-4


def test_ieee_serves_an_outlier_that_the_first_norm_cancels(call):
    call["x"][..., 5] += 1e4
    call["norm_in_weight"].fill_(1e4 / DIM**0.5)[5] = 0
    call["norm_in_bias"].fill_(1e4 / (DIM * (DIM - 1)) ** 0.5)[5] = 0
    assert relative_error(update(**call, precision="ieee"), formula(**call)) <= 9e-4
