"""What is particular to wide layers on Hopper, whose products all read one buffer."""

from unittest import mock

import pytest
import torch
from allocations import fresh_memory_holding
from gradient_helpers import (
    BF16,
    BOUNDS,
    F16,
    F32,
    assert_close,
    assert_same_bits,
    draw,
    draw_upstream,
    fused_gradients,
    leaves_of,
    outline,
    true_gradients,
)
from model_helpers import DIRECTIONS
from paths import assert_path

from trimul import triangle_multiplicative_update as update

pytestmark = pytest.mark.gpu
WIDE = (256, 256)


@pytest.fixture(autouse=True)
def on_hopper(use_family):
    use_family("hopper")
    assert_path(outline(WIDE, BF16), "hopper", backward="wide")


def check(call, upstream, function=update):
    got = fused_gradients(call, upstream, function)
    assert_close(got, true_gradients(call, upstream), BOUNDS[BF16])
    return got


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("batch", "n"), [((), 1), ((2,), 3), ((1,), 64), ((2,), 133), ((), 259)], ids=str)
def test_the_same_bits_whatever_fresh_memory_holds(device, batch, n, direction):
    call = draw(device, n, batch, widths=WIDE, dtype=BF16, direction=direction) | {"mask": None}
    upstream = draw_upstream(call)
    with fresh_memory_holding(0x00):
        clean = check(call, upstream)
    with fresh_memory_holding(0xFF):  # NaN in any float
        assert_same_bits(fused_gradients(call, upstream), clean)


@pytest.mark.parametrize("cast", [BF16, F16], ids=str)
def test_an_autocast_that_covers_the_backward_pass_does_not_reach_cublas(device, cast):
    call = draw(device, widths=WIDE, dtype=F32)
    upstream = draw_upstream(call, cast)
    outside = check(call, upstream, torch.autocast(device.type, cast)(update))
    with torch.autocast(device.type, cast):
        assert_same_bits(fused_gradients(call, upstream), outside)


@pytest.mark.parametrize(
    ("wanted", "rows"),
    [
        ("x", []),
        ("p_out_weight+g_out_bias", [256, 256]),
        ("g_in_weight+p_in_bias", [1024]),
        ("norm_in_bias+p_out_bias", []),
        ("norm_in_weight", [256, 1280]),
    ],
)
def test_frozen_weights_skip_their_products(device, wanted, rows):
    call = draw(device, widths=WIDE, dtype=BF16)
    for name, leaf in leaves_of(call).items():
        leaf.requires_grad_(name in wanted.split("+"))
    upstream = draw_upstream(call)
    with fresh_memory_holding(0xFF), mock.patch.object(torch, "mm", wraps=torch.mm) as mm:
        got = fused_gradients(call, upstream)
    assert_close(got, true_gradients(call, upstream), BOUNDS[BF16])
    targets = [product.kwargs["out"] for product in mm.call_args_list]
    assert [len(target) for target in targets if target.dtype == F32] == rows
