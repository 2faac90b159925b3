"""A call does not trust what it, or an earlier call, was given before."""

import importlib
import threading

import pytest
import torch
from inputs import DIM, HIDDEN, draw, normal, pick, randomise
from model_helpers import BOUNDS, relative_error
from torch.autograd.graph import saved_tensors_hooks

import trimul
from trimul import TriangleMultiplication
from trimul.dispatch import workspace
from trimul.dispatch.cache import PLANS
from trimul.forward.chunked import Division

N = pick(gpu=37, interpreter=2)


@pytest.fixture
def layer(device, fastest_family):
    return randomise(TriangleMultiplication(DIM, HIDDEN, device=device, dtype=torch.bfloat16))


@pytest.fixture
def x(device):
    return normal(N, N, DIM, device=device, dtype=torch.bfloat16).requires_grad_()


def empty_out(layer):
    layer.p_out.weight.data = layer.p_out.weight.new_empty(0)


def free_a_flat_parameter(layer):
    weight = layer.p_in.weight
    weight.data = torch.cat([weight.detach()] * 2)[len(weight) :]
    weight.untyped_storage().resize_(0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda layer: layer.float(), r"^norm_in_weight is a torch.float32 .*; expected a torch.bfloat16"),
        (lambda layer: layer.g_in.half(), r"^g_in_weight is a torch.float16 "),
        (empty_out, r"^p_out_weight is .* shape \(0,\)"),
        (lambda layer: layer.p_in.weight.untyped_storage().resize_(0), r"^p_in_weight no longer holds"),
        (free_a_flat_parameter, r"^p_in_weight no longer holds"),
    ],
    ids=["widened", "same size", "partitioned", "freed", "freed view"],
)
def test_a_weight_that_changes_between_the_passes_is_refused(layer, x, spoil, message):
    y = layer(x)
    torch.autograd.grad(y, x, x.detach(), retain_graph=True)  # The next check is a warm one.
    spoil(layer)
    with pytest.raises(RuntimeError, match=message):
        torch.autograd.grad(y, x, x.detach())


def test_a_weight_that_is_cast_and_cast_back_gives_the_same_gradient(layer, x):
    y = layer(x)
    (before,) = torch.autograd.grad(y, x, x.detach(), retain_graph=True)
    layer.float().bfloat16()
    assert torch.equal(torch.autograd.grad(y, x, x.detach())[0], before)


@pytest.mark.parametrize("name", ["x", "the saved product", "the saved tables"])
def test_a_hook_that_gives_back_another_dtype_is_refused(layer, x, name):
    def is_named(tensor):
        if tensor.dim() != 1 or tensor.numel() < 1000:
            return name == "x" and tensor.shape == x.shape
        return name == ("the saved tables" if tensor.dtype == torch.uint8 else "the saved product")

    with saved_tensors_hooks(
        lambda tensor: tensor.float() if is_named(tensor) else tensor, lambda kept: kept
    ):
        y = layer(x)
    with pytest.raises(RuntimeError, match=f"^{name} is a torch.float32"):
        y.backward(x.detach())


@pytest.mark.parametrize("alias", ["mask", "weight"])
@torch.no_grad()
def test_an_argument_that_is_a_view_of_x_is_read_before_x_is_written(layer, device, monkeypatch, alias):
    monkeypatch.setattr(workspace, "divide", lambda *arguments: Division(group=1, lines=0))
    monkeypatch.setattr("trimul.dispatch.cache.PLANS", type(PLANS)())
    x = normal(2, N, N, DIM, device=device, dtype=torch.bfloat16)
    mask = x[:1, ..., 0] if alias == "mask" else None
    if alias == "weight":
        layer.norm_in.weight.data = x[0, 0, 0]
    expected = x + layer(x, mask)
    assert layer(x, mask, add_to_input=True, max_workspace_bytes=2**30) is x
    assert relative_error(x, expected) < 2 * BOUNDS[x.dtype]


def test_an_argument_beside_x_in_one_storage_is_not_copied():
    x, mask = torch.zeros(2, 4, 4, 8)
    assert workspace.apart_from_x(x, mask, None) == ([mask, None], 0)


@pytest.mark.gpu
@pytest.mark.parametrize("entry", ["trimul", "submission"])
def test_a_warm_call_can_be_a_threads_first_use_of_cuda(device, entry):
    custom_kernel = importlib.import_module(entry).custom_kernel
    data = draw(device)
    expected = trimul.custom_kernel(data)
    custom_kernel(data)
    torch.empty(
        2**28, dtype=torch.uint8, device=device
    )  # The threads' buffers come from the allocator's cache.
    held = []
    for step in range(8):  # Each call gets addresses that the plan has not seen.
        held.append(torch.empty(11 * 2**20 + 2**16 * step, dtype=torch.uint8, device=device))
        results = []
        thread = threading.Thread(target=lambda results=results: results.append(custom_kernel(data)))
        thread.start()
        thread.join()
        assert len(results) == 1 and torch.equal(results[0], expected)
