"""`precision="torch"` follows torch's own TF32 setting at the moment of each call."""

from dataclasses import astuple

import pytest
import torch
from helpers import setting
from host_helpers import build, inputs, patched
from inputs import DIM, normal, random_weights
from model_helpers import BOUNDS, IEEE_BOUND, Recorder, formula, relative_error
from paths import H100

from trimul import explain, triangle_multiplicative_update


def allowing_tf32(allowed):
    return setting(torch.backends.cuda.matmul, allow_tf32=allowed)


@pytest.mark.parametrize(
    ("precision", "dtype", "autocast", "allowed", "full"),
    [
        ("torch", torch.float32, False, False, True),
        ("torch", torch.float32, False, True, False),
        ("torch", torch.float32, True, False, False),
        ("torch", torch.bfloat16, False, False, False),
        (None, torch.float32, False, False, False),
        ("ieee", torch.float32, False, True, True),
    ],
)
@pytest.mark.parametrize("add", [False, True])
def test_which_calls_get_full_float32(pretend, precision, dtype, autocast, allowed, full, add):
    pretend(*astuple(H100))
    x = torch.zeros(5, 5, 64, dtype=dtype)
    with allowing_tf32(allowed), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        text = explain(x, **random_weights(64, 64), precision=precision, add_to_input=add)
    assert ("float32 throughout" in text) == full


@pytest.mark.parametrize("compiled", [False, True])
def test_the_setting_is_read_on_every_call(device, fastest_family, compiled):
    x, weights = normal(3, 3, DIM, device=device), random_weights(device=device)

    def call():
        return triangle_multiplicative_update(x, **weights, precision="torch")

    call = torch.compile(call, fullgraph=True, backend=Recorder()) if compiled else call
    for allowed in False, True:
        with allowing_tf32(allowed):
            error = relative_error(call(), formula(x, **weights))
        assert IEEE_BOUND < error <= BOUNDS[torch.float32] if allowed else error <= IEEE_BOUND


@torch.no_grad()
def test_patch_takes_it_too(device, fastest_family):
    layer = build("openfold").to(device)
    x, mask = inputs(n=3, batch=1, device=device)
    with allowing_tf32(False):
        assert relative_error(patched(layer, precision="torch")(x, mask), layer(x, mask)) <= IEEE_BOUND
        assert relative_error(patched(layer)(x, mask), layer(x, mask)) > IEEE_BOUND
