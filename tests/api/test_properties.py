"""Combinations of shape, mask, layout and scale, which the other tests try one at a time."""

import pytest
import torch
from helpers import assert_accurate
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from inputs import LAYOUTS, Source, draw, pick
from paths import Outline, assert_path

# Kernels compile for each (dim, hidden, dtype of x), so those are fixed and the rest is drawn.
GPU_POOL = {  # with the projection and the finish that each takes on Hopper
    (128, 128, torch.float32): ("hopper", "hopper"),  # the leaderboard's narrow shape
    (384, 128, torch.float32): ("hopper", "hopper"),  # and its wide one
    (128, 128, torch.bfloat16): ("hopper", "hopper"),  # as models run
    (384, 128, torch.float16): ("hopper", "hopper"),  # half as many bytes to a row of x
    (64, 64, torch.float32): ("hopper", "hopper"),  # the smallest that the Hopper kernels take
    (128, 100, torch.float32): ("hopper", "portable"),  # padded channels
    (100, 40, torch.float32): ("portable", "portable"),  # padded both ways
}
POOL = pick(
    gpu=list(GPU_POOL),
    interpreter=[(56, 24, torch.float32), (70, 33, torch.float16)],  # within one chunk, and past it
)
EXAMPLES = pick(gpu=50, interpreter=6)

lengths = pick(
    gpu=st.integers(1, 200) | st.sampled_from([63, 64, 65, 127, 128, 129, 191, 192, 193]),  # edges of tiles
    interpreter=st.integers(1, 6),
)
layouts = st.sampled_from([torch.Tensor.contiguous, *LAYOUTS])


def powers_of_ten(low, high):
    return st.integers(low, high).map(lambda power: 10.0**power)


@st.composite
def masks(choose, batch, n):
    kind = choose(st.sampled_from(["fractional", "bool", "integer", "none"]))
    if kind == "none":
        return None
    shape = [1 if choose(st.integers(0, 3)) == 3 else size for size in (batch, n, n)]
    source = Source(choose(st.integers(0, 2**16)))
    keep = source.uniform(*shape) < choose(st.sampled_from([0.5, 0.9, 0.05, 1.0]))
    if kind == "bool":
        return keep
    levels = keep * source.integers(1, 8, *shape)
    return levels if kind == "integer" else levels / 7 * choose(powers_of_ten(-3, 2))


@pytest.mark.parametrize("form", GPU_POOL, ids=str)
def test_the_pool_takes_its_paths(form):
    project, finish = GPU_POOL[form]
    assert_path(Outline(*form, leaderboard=True), "hopper", project=project, finish=finish)


@pytest.mark.parametrize(("dim", "hidden", "dtype"), POOL, ids=str)
@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # Shrinking would take minutes, and the examples are short as they are.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(source=st.data())
def test_any_legal_input_is_accurate(dim, hidden, dtype, family, device, source):
    n, batch = (
        source.draw(lengths, label="N"),
        source.draw(st.integers(1, 3 if dim <= 128 else 2), label="batch"),
    )
    x, _, weights, config = draw(
        device, n, batch, (dim, hidden), source.draw(st.integers(0, 2**16), label="seed")
    )

    scale = source.draw(powers_of_ten(-2, 2 if dtype == torch.float16 else 12), label="scale of x")
    x = ((x + source.draw(st.sampled_from([0, 3, -100]), label="offset of x")) * scale).to(dtype)
    mask = source.draw(masks(batch, n), label="mask")

    for side in ("left", "right"):
        weights[f"{side}_proj.weight"] *= source.draw(powers_of_ten(-2, 4), label=f"scale of {side}")
    # Each norm's scale is taken back by the matrices after it, so that the result stays of order one.
    for norm, matrices in {
        "norm": ("left_proj", "right_proj", "left_gate", "right_gate", "out_gate"),
        "to_out_norm": ("to_out",),
    }.items():
        scale = source.draw(powers_of_ten(-6, 6), label=f"scale of {norm}")
        weights[f"{norm}.weight"] *= scale
        weights[f"{norm}.bias"] *= scale
        for name in matrices:
            weights[f"{name}.weight"] /= scale

    x = source.draw(layouts, label="layout of x")(x)
    mask = None if mask is None else source.draw(layouts, label="layout of the mask")(mask.to(device))
    lay_out = source.draw(layouts, label="layout of the weights")
    assert_accurate((x, mask, {name: lay_out(weight) for name, weight in weights.items()}, config))
