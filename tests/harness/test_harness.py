"""The leaderboard's harness: its inputs, its reference, and what its check accepts and rejects."""

import itertools
import math
import random

import pytest
import torch

import utils
from reference import TriMul, check_implementation, generate_input, ref_kernel

SPEC = dict(seqlen=6, bs=2, dim=32, hiddendim=16, seed=7, nomask=False, distribution="normal")


def generate(**changes):
    utils.set_seed(1)
    return generate_input(**SPEC | changes)


@pytest.fixture
def restored_precision():
    restore = utils.save_matmul_precision()
    yield
    restore()


@pytest.mark.parametrize("distribution", ["normal", "cauchy"])
def test_check_accepts_the_reference(distribution):
    data = generate(distribution=distribution)
    passed, message = check_implementation(data, ref_kernel(data))
    assert passed is True
    assert isinstance(message, str)


@pytest.mark.parametrize(("tolerances", "passes"), [(0.9, True), (1.1, False), (-1.1, False)])
def test_one_element_decides_the_check(tolerances, passes):
    data = generate()
    output = ref_kernel(data)
    output[1, 2, 3, 4] += tolerances * (2e-2 + 2e-2 * output[1, 2, 3, 4].abs())
    passed, message = check_implementation(data, output)
    assert passed is passes
    assert ("(1, 2, 3, 4)" in message) is not passes
    assert "\n" not in message


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_check_rejects_a_non_finite_element(value):
    data = generate()
    output = ref_kernel(data)
    output[0, 0, 0, 0] = value
    assert check_implementation(data, output)[0] is False


def test_check_rejects_a_wrong_shape_that_would_broadcast():
    data = generate(bs=1)
    passed, message = check_implementation(data, ref_kernel(data)[0])
    assert passed is False
    assert "shape" in message


def test_check_rejects_an_ignored_mask():
    data = x, mask, weights, config = generate()
    assert check_implementation(data, ref_kernel((x, torch.ones_like(mask), weights, config)))[0] is False


def test_reference_is_the_sum_over_k_written_out():
    data = x, mask, weights, _ = generate(seqlen=3)
    w = {name.removesuffix(".weight"): weight.double() for name, weight in weights.items()}

    def normalise(row, name):
        return (row - row.mean()) / (row.var(correction=0) + 1e-5).sqrt() * w[name] + w[f"{name}.bias"]

    def edge(side, *place):
        row = normalise(x[place].double(), "norm")
        return w[f"{side}_proj"] @ row * mask[place] * (w[f"{side}_gate"] @ row).sigmoid()

    got = ref_kernel(data)
    assert got.dtype == torch.float32
    for b, i, j in itertools.product(range(2), range(3), range(3)):
        total = sum(edge("left", b, i, k) * edge("right", b, j, k) for k in range(3))
        gate = (w["out_gate"] @ normalise(x[b, i, j].double(), "norm")).sigmoid()
        want = w["to_out"] @ (normalise(total, "to_out_norm") * gate)
        torch.testing.assert_close(got[b, i, j].double(), want, rtol=1e-4, atol=1e-4)


def test_module_loads_the_weights_and_agrees():
    data = x, mask, weights, config = generate()
    module = TriMul(**config).to(x.device)
    module.load_state_dict(weights)
    with utils.full_float32(x.device):
        torch.testing.assert_close(module(x, mask), ref_kernel(data))


def test_reference_ignores_and_keeps_reduced_precision(restored_precision):
    data = generate()
    want = ref_kernel(data)
    torch.set_float32_matmul_precision("medium")
    with torch.autocast(want.device.type):
        assert torch.equal(ref_kernel(data), want)
        assert torch.is_autocast_enabled(want.device.type)
    with utils.full_float32(want.device):
        assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.get_float32_matmul_precision() == "medium"


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs PyTorch 2.9")
def test_reference_ignores_and_keeps_the_per_backend_switch(restored_precision):
    data = generate()
    want = ref_kernel(data)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert torch.equal(ref_kernel(data), want)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("distribution", ["normal", "cauchy"])
def test_inputs_are_drawn_in_the_leaderboards_order(distribution):
    x, mask, weights, config = generate(distribution=distribution)
    device = x.device
    assert device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert config == {"dim": 32, "hidden_dim": 16}

    utils.set_seed(1)
    seeded = torch.Generator(device).manual_seed(SPEC["seed"])
    if distribution == "cauchy":
        assert torch.equal(x.cpu(), torch.distributions.Cauchy(0, 2).sample((2, 6, 6, 32)))
    else:
        assert torch.equal(x, torch.randn(2, 6, 6, 32, generator=seeded, device=device))
    assert mask.dtype == torch.int64
    assert torch.equal(mask, torch.randint(0, 2, (2, 6, 6), generator=seeded, device=device))
    projections = ("left_proj", "right_proj", "left_gate", "right_gate", "out_gate")
    for name, shape, divisor in [
        ("norm.weight", (32,), 1),
        ("norm.bias", (32,), 1),
        *((f"{projection}.weight", (16, 32), 4.0) for projection in projections),
        ("to_out_norm.weight", (16,), 1),
        ("to_out.weight", (32, 16), math.sqrt(32)),
        ("to_out_norm.bias", (16,), 1),
    ]:
        assert torch.equal(weights.pop(name), torch.randn(shape, device=device) / divisor), name
    assert not weights


def test_no_mask_is_float_ones_on_the_chosen_device():
    x, mask, weights, _ = generate(nomask=True, device="cpu")
    torch.testing.assert_close(mask, torch.ones(2, 6, 6))
    assert {tensor.device for tensor in (x, *weights.values())} == {utils.get_device(use_cuda=False)}


def test_non_finite_values_pass_only_where_they_are_expected():
    expected = torch.tensor([math.nan, math.inf, -math.inf])
    assert utils.verbose_allclose(expected.clone(), expected)[0]
    for received in (-expected, torch.zeros(3)):
        assert not utils.verbose_allclose(received, expected, rtol=1.0)[0]


def test_allequal_lists_only_the_first_differences():
    zeros = torch.zeros(10)
    assert utils.verbose_allequal(zeros, zeros.clone()) == (True, [])
    passed, lines = utils.verbose_allequal(zeros + 1e-20, zeros, max_print=2)
    assert not passed
    assert [lines[0], *lines[3:]] == ["10 of 10 elements are wrong", "8 not shown"]


def test_set_seed_repeats_every_generator():
    numpy = pytest.importorskip("numpy")

    def draws(seed):
        utils.set_seed(seed)
        return random.random(), numpy.random.rand(), torch.rand(1).item()

    assert draws(3) == draws(3)
    assert not set(draws(3)) & set(draws(4))


def test_cudnn_settings_come_back_after_an_error():
    cudnn = torch.backends.cudnn
    before = cudnn.allow_tf32, cudnn.deterministic
    with pytest.raises(ZeroDivisionError), utils.DisableCuDNNTF32():
        assert (cudnn.allow_tf32, cudnn.deterministic) == (False, True)
        raise ZeroDivisionError
    assert (cudnn.allow_tf32, cudnn.deterministic) == before
