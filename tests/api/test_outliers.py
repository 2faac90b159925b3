"""Values that a float16 scale could lose: centred outliers, and what the rest of the batch holds."""

import pytest
import torch
from helpers import need_memory
from inputs import normal, pick, random_mask, random_weights
from model_helpers import relative_error
from torch.nn.functional import layer_norm, linear

from trimul import triangle_multiplicative_update as update

LARGE = pytest.mark.xdist_group("large")
# N, C and H. At 256, Hopper's finish multiplies the raw product, and normalises afterwards.
GPU_SIZES = [(384, 128, 128), (384, 256, 256), pytest.param((1024, 128, 128), marks=LARGE)]
# With N = 2, the outlier's gradient is one sum of four terms, which nearly cancel.
each_size = pytest.mark.parametrize("size", pick(gpu=GPU_SIZES, interpreter=[(3, 64, 16)]), ids=str)
BOUND, GRADIENT_BOUND = 2e-3, 3e-3


def norm(name, values, w):
    return layer_norm(values, values.shape[-1:], w[f"{name}_weight"], w[f"{name}_bias"])


def product(x, mask, w):
    normed = norm("norm_in", x, w)
    both = linear(normed, w["p_in_weight"], w["p_in_bias"]) * mask[..., None]
    a, b = (both * linear(normed, w["g_in_weight"], w["g_in_bias"]).sigmoid()).chunk(2, -1)
    return normed, torch.einsum("...ikh,...jkh->...ijh", a, b)


def as_hosts_do(x, mask, **w):
    """In the dtype of its arguments, or autocast's."""
    normed, z = product(x, mask, w)
    gate = linear(normed, w["g_out_weight"], w["g_out_bias"]).sigmoid()
    return linear(norm("norm_out", z, w), w["p_out_weight"], w["p_out_bias"]) * gate


def doubled(call):
    return {name: tensor.double() for name, tensor in call.items()}


# Each of these changes an ordinary call.


def centred_by_the_first_norm(call, channel=3, size=1e3):
    call["x"][..., channel] += size
    call["norm_in_weight"].fill_(0.09 * size)
    call["norm_in_bias"] = -0.09 * size * layer_norm(call["x"], call["x"].shape[-1:]).mean((0, 1, 2))


def centred_in_the_first_channel(call, size=2e3):
    """Moments that were taken about this element would lose the variance's last bits."""
    centred_by_the_first_norm(call, channel=0, size=size)


def centred_and_huge(call):
    """Beyond what float16 planes can hold."""
    centred_in_the_first_channel(call, 1e4)


def centred_by_the_second_norm(call):
    """One channel of left and right is a large constant, so the product's is too."""
    hidden = len(call["norm_out_weight"])
    call["mask"].fill_(1)
    for name in ("p_in_weight", "g_in_weight"):
        call[name][[3, hidden + 3]] = 0
    call["g_in_bias"][[3, hidden + 3]] = 0
    call["p_in_bias"][[3, hidden + 3]] = 32
    z = product(call["x"], call["mask"], call)[1]
    normed = layer_norm(z, (hidden,)).flatten(0, 2)
    call["norm_out_weight"].fill_(1 / normed.std(0).median().item())
    call["norm_out_bias"] = -call["norm_out_weight"] * normed.mean(0)


def beside_a_large_mask(call):
    call["x"] = torch.cat([call["x"].flip(-1), call["x"]])
    call["mask"] = torch.cat([1e4 * call["mask"], call["mask"]])


def opposite_outliers(call):
    call["x"][..., 3] += 1e4
    call["x"][..., 5] -= 1e4
    call["norm_in_weight"].fill_(10)[[3, 5]] = 1e-3
    call["norm_in_bias"].zero_()


def shut_gates(call):
    call["g_in_bias"] -= 12
    call["p_in_weight"] *= 2.0**17
    call["p_in_bias"] *= 2.0**17


def channels_that_nearly_agree(call):
    """The product's mean is then many times its deviation."""
    for name in ("p_in_weight", "p_in_bias", "g_in_weight", "g_in_bias"):
        call[name] = call[name][:1] + call[name] / 16


CENTRED = (centred_by_the_first_norm, centred_in_the_first_channel, centred_by_the_second_norm)


def draw(size, device, change=None, batch=1):
    n, dim, hidden = size
    if device.type == "cuda":
        need_memory(36 * (n / 1024) ** 2 * dim / 128)
    call = random_weights(dim, hidden, bias=True, device=device)
    call |= {"x": normal(batch, n, n, dim, device=device), "mask": random_mask(batch, n, n, device=device)}
    if change:
        change(call)
    return call


def last_element(call):
    return call | {"x": call["x"][-1:], "mask": call["mask"][-1:]}


def result_and_gradients(function, call):
    """Of the last batch element, which alone has an upstream gradient."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in call.items() if name != "mask"}
    y = function(**call | leaves)[-1]
    upstream = normal(*y.shape, seed=2, device=y.device).to(y.dtype)
    gradients = dict(zip(leaves, torch.autograd.grad(y, [*leaves.values()], upstream), strict=True))
    return gradients | {"x": gradients["x"][-1], "y": y.detach()}


def assert_tf32_class(call, found):
    want = result_and_gradients(as_hosts_do, doubled(last_element(call)))
    errors = {name: relative_error(got, want[name]) for name, got in found.items()}
    assert errors.pop("y") <= BOUND
    assert {name: error for name, error in errors.items() if not error <= GRADIENT_BOUND} == {}


@each_size
@pytest.mark.parametrize("change", CENTRED)
def test_an_outlier_that_a_bias_centres_costs_no_accuracy(device, family, change, size):
    call = draw(size, device, change)
    assert_tf32_class(call, result_and_gradients(update, call))


@each_size
def test_no_bit_depends_on_another_batch_elements_x_or_mask(device, family, size):
    call = draw(size, device, batch=2)
    before = result_and_gradients(update, call)
    call["x"][0] = 1e3 * call["x"][0].flip(-1)
    call["mask"][0] *= 1e4
    after = result_and_gradients(update, call)
    assert [name for name in before if not torch.equal(before[name], after[name])] == []
    del before
    assert_tf32_class(call, after)


@each_size
@pytest.mark.parametrize(
    "change",
    [
        *CENTRED,
        centred_and_huge,
        beside_a_large_mask,
        opposite_outliers,
        shut_gates,
        channels_that_nearly_agree,
    ],
)
def test_bfloat16_and_ieee_are_no_worse_than_autocast(device, family, change, size):
    """It prints the table in docs/accuracy.md."""
    call = draw(size, device, change)
    want = as_hosts_do(**doubled(last_element(call)))
    with torch.autocast(device.type, torch.bfloat16):
        ours, theirs = update(**call)[-1:], as_hosts_do(**last_element(call))
    assert ours.dtype == theirs.dtype == torch.bfloat16
    errors = {
        "float32": relative_error(update(**call)[-1:], want),
        "ieee": relative_error(update(**call, precision="ieee")[-1:], want),
        "bfloat16": relative_error(ours, want),
        "autocast": relative_error(theirs, want),
    }
    print(*(f"{name} {error:.1e}" for name, error in errors.items()), sep=", ")
    assert errors["ieee"] <= errors["bfloat16"] <= errors["autocast"]


# The widest rows have sums that only just fit float32, and 448 is no power of two.
each_width = pytest.mark.parametrize(
    "size",
    pick(gpu=[(70, 128, 128), (70, 256, 256), (70, 512, 448), (70, 512, 512)], interpreter=[(3, 64, 16)]),
    ids=str,
)


def draw_with_equal_channels(size, device):
    call = draw(size, device)
    for name in ("p_in_weight", "p_in_bias", "g_in_weight", "g_in_bias"):
        call[name][1:] = call[name][0]
    return call


@pytest.mark.parametrize(
    "size", pick(gpu=[*GPU_SIZES, (70, 512, 448), (70, 512, 512)], interpreter=[(3, 64, 16)]), ids=str
)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_product_whose_channels_all_agree_leaves_only_the_second_norms_bias(device, family, autocast, size):
    call = draw_with_equal_channels(size, device)
    want = as_hosts_do(**doubled(call))
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        assert relative_error(update(**call), want) <= (4.3e-3 if autocast else BOUND)


@each_width
def test_one_channel_of_the_product_that_differs_by_a_few_roundings_is_not_lost(device, family, size):
    call = draw_with_equal_channels(size, device)
    for name in ("p_in_weight", "p_in_bias"):
        call[name][3] *= 1.02
    want = as_hosts_do(**doubled(call))
    with torch.autocast(device.type, torch.bfloat16):
        assert relative_error(update(**call), want) <= relative_error(as_hosts_do(**call), want)


@each_width
@pytest.mark.parametrize(
    ("mean", "deviation"), [(25, 0), (1e4, 0), (-1e30, 0), (100, 1), (1e4, 16), (2**12, 4)], ids=str
)
def test_bfloat16_rows_of_x_that_are_constant_or_far_from_zero(device, family, mean, deviation, size):
    call = {name: tensor.bfloat16() for name, tensor in draw(size, device).items()}
    call["x"][:, 1] = mean + deviation * call["x"][:, 1].float()
    centred = doubled(call)
    centred["x"] -= centred["x"][..., :1].clone()
    assert relative_error(update(**call)[:, 1], as_hosts_do(**centred)[:, 1]) <= 4.3e-3
