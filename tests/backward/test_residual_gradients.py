"""The backward pass with `residual` and `dropout_mask`, against the formula's gradients in float64."""

import functools
import io

import pytest
import torch
from allocations import fresh_memory_holding
from gradient_helpers import (
    BF16,
    BOUNDS,
    F32,
    ODD,
    assert_close,
    assert_same_bits,
    draw,
    draw_upstream,
    fused_gradients,
    gradients_of,
    leaves_of,
    outline,
    true_gradients,
)
from inputs import normal, pick, random_dropout, randomise, strided
from model_helpers import IEEE_BOUND, formula, relative_error, weights_of
from paths import assert_path
from torch.utils.checkpoint import checkpoint

from trimul import TriangleMultiplication, explain
from trimul import triangle_multiplicative_update as update
from trimul.dispatch import pytorch
from trimul.naive import naive_update

pytestmark = pytest.mark.usefixtures("fastest_family")


@pytest.fixture
def plain_pytorch_allowed(fastest_family, monkeypatch):
    monkeypatch.setattr(pytorch, "naive_update", naive_update)


def summed(x, residual=False, dropout_mask=None, **arguments):
    y = formula(x, **arguments) * (1 if dropout_mask is None else dropout_mask.double())
    return x + y if residual else y


def draw_sum(device, shape="B1NC", residual=True, **options):
    call = draw(device, **options)
    x = call["x"]
    sizes = dict(zip("BNC1", (x.shape[0], x.shape[1], x.shape[-1], 1), strict=True))
    dropout = shape and random_dropout(*map(sizes.get, shape), device=device, dtype=x.dtype)
    return call | {"residual": residual, "dropout_mask": dropout}


def check(call, function=update, bound=None, result=None):
    upstream = draw_upstream(call, result)
    got = fused_gradients(call, upstream, function)
    assert all(got[name].dtype == leaf.dtype for name, leaf in leaves_of(call).items())
    assert_close(got, true_gradients(call, upstream, summed), bound or BOUNDS[call["x"].dtype])
    return got


@pytest.mark.parametrize(
    ("shape", "residual"), [("BN11", True), ("B1NC", True), ("N1C", True), ("B1NC", False), (None, True)]
)
def test_gradients(device, family, shape, residual):
    assert_path(outline(), "hopper", backward="hopper")
    check(draw_sum(device, shape, residual, batch=(2,), direction="incoming"))


@pytest.mark.parametrize("shape", ["BN11", "B1NC"])
def test_under_autocast_with_a_float32_sum(device, family, shape):
    check(draw_sum(device, shape, dtype=F32), torch.autocast(device.type, BF16)(update), BOUNDS[BF16])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype", "widths", "source_gradients"),
    [
        ("BN11", F32, (256, 256), 2),
        ("B1NC", BF16, (256, 256), 2),
        ("BN11", F32, (192, 320), 1),
        ("B1NC", BF16, (384, 384), 0),
    ],
    ids=str,
)
def test_wide_layers(device, shape, dtype, widths, source_gradients):
    assert_path(outline(widths, BF16), "hopper", backward="wide", backward_source_gradients=source_gradients)
    call = draw_sum(device, shape, dtype=dtype, widths=widths, batch=(2,))
    check(call, torch.autocast(device.type, BF16)(update), BOUNDS[BF16])


def test_a_float32_mask_beside_bfloat16(device):
    call = draw_sum(device, "BN11", dtype=BF16)
    check(call | {"dropout_mask": call["dropout_mask"].float()}, result=F32)


@pytest.mark.parametrize("widths", [ODD, (192, 16)], ids=["a tile spans x", "the norm has a pass"])
def test_one_kernel_for_each_product(device, widths):
    assert_path(outline(widths, F32, ieee=True), "portable", backward="tiled")
    ieee = functools.partial(update, precision="ieee")
    check(draw_sum(device, widths=widths, dtype=F32, n=pick(gpu=37, interpreter=2)), ieee, IEEE_BOUND)


def test_with_frozen_weights(device):
    call = draw_sum(device)
    check(call | {name: leaf.detach() for name, leaf in leaves_of(call).items() if name != "x"})


def test_with_a_frozen_x(device):
    call = draw_sum(device)
    check(call | {"x": call["x"].detach()})


def test_the_same_bits_whatever_fresh_memory_holds_and_however_the_mask_lies(device):
    call = draw_sum(device)
    upstream = draw_upstream(call)
    expected = fused_gradients(call, upstream)
    with fresh_memory_holding(0xFF):
        got = fused_gradients(call | {"dropout_mask": strided(call["dropout_mask"])}, strided(upstream))
    assert_same_bits(got, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    call = draw_sum(device)
    upstream = draw_upstream(call)

    def checkpointed(x, **arguments):
        return checkpoint(functools.partial(update, **arguments), x, use_reentrant=reentrant)

    assert_same_bits(fused_gradients(call, upstream, checkpointed), fused_gradients(call, upstream))


def test_a_hook_may_give_an_expanded_mask_back_whole(device):
    call = draw_sum(device)
    call["dropout_mask"] = call["dropout_mask"].expand_as(call["x"])
    check(call, lambda **call: saving_copies(update, **call))


def saving_copies(function, **call):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.contiguous(), lambda saved: saved):
        return function(**call)


def test_a_mask_that_changes_between_the_passes_is_noticed(device):
    call = draw_sum(device)
    y = update(**call)
    call["dropout_mask"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    y = update(**call)
    call["dropout_mask"].data = call["dropout_mask"].double()
    with pytest.raises(RuntimeError, match=r"dropout_mask is a torch\.float64 tensor"):
        y.sum().backward()


def test_a_mask_from_inference_mode(device):
    call = draw_sum(device)
    with torch.inference_mode():
        call["dropout_mask"] = call["dropout_mask"].clone()
    check(call)


def test_a_mask_that_needs_a_gradient_gets_one(device, plain_pytorch_allowed):
    call = draw_sum(device, dtype=F32)
    call["dropout_mask"].requires_grad_()
    assert explain(**call) == "plain PyTorch, because the dropout mask needs a gradient"
    upstream = draw_upstream(call)
    assert_close(gradients_of(update, call, upstream), true_gradients(call, upstream, summed), BOUNDS[F32])


def test_a_second_derivative(device, plain_pytorch_allowed):
    call = draw_sum(device, dtype=F32, n=3)

    def curvature(function, x):
        (slope,) = torch.autograd.grad(function(**call | {"x": x}).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    expected = curvature(summed, call["x"].detach().double().requires_grad_())
    assert relative_error(curvature(update, call["x"]), expected) <= 2 * BOUNDS[F32]


@pytest.mark.parametrize("shape", ["B1NC", None])
def test_compiled(device, shape):
    torch.compiler.reset()
    call = draw_sum(device, shape)
    upstream = draw_upstream(call)
    compiled = torch.compile(update, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(fused_gradients(call, upstream, compiled), fused_gradients(call, upstream))


def test_an_exported_program_trains(device):
    call, file = draw_sum(device), io.BytesIO()
    x, options = call["x"], {"residual": True, "dropout_mask": call["dropout_mask"]}
    hidden = call["p_out_weight"].shape[1]
    layer = randomise(TriangleMultiplication(x.shape[-1], hidden, bias=True)).to(device, x.dtype)
    torch.export.save(torch.export.export(layer, (x,), options), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    upstream = normal(*x.shape, seed=2, device=device).to(x.dtype)
    (got,) = torch.autograd.grad(loaded(x, **options), x, upstream)
    (expected,) = torch.autograd.grad(summed(x, **options, **weights_of(layer)), x, upstream.double())
    assert relative_error(got, expected) <= BOUNDS[x.dtype]
