"""The backward pass, against the formula's gradients in float64.

On the GPU each new set of widths, dtypes, biases and frozen weights is compiled anew, so there are few.
"""

import dataclasses
import functools
import importlib
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from allocations import fresh_memory_holding
from gradient_helpers import (
    BF16,
    BOUNDS,
    DTYPE,
    F16,
    F32,
    IEEE,
    ODD,
    SHORT,
    WIDTHS,
    N,
    assert_close,
    assert_same_bits,
    backward_kernels,
    changed,
    draw,
    draw_upstream,
    fused_gradients,
    gradients_of,
    leaves_of,
    outline,
    true_gradients,
)
from helpers import contraction, need_memory, need_transformers
from inputs import (
    normal,
    pick,
    randomise,
    strided,
    transposed,
    unaligned,
)
from model_helpers import DIRECTIONS, IEEE_BOUND, formula, relative_error, short, weights_of
from paths import assert_path, decision_for
from torch import distributed
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from trimul import TriangleMultiplication, patch
from trimul import triangle_multiplicative_update as update
from trimul.dispatch import pytorch
from trimul.kernels.configs import CublasContract
from trimul.kernels.rules.choose import choose_backward
from trimul.kernels.rules.portable import is_roomy
from trimul.naive import naive_update
from trimul.runtime.support import find_support

pytestmark = pytest.mark.usefixtures("fastest_family")
gpu = pytest.mark.gpu
both_directions = pytest.mark.parametrize("direction", DIRECTIONS)


def check(call, upstream=None, function=update, bound=None):
    """The kernels' gradients, once they are known to be accurate."""
    upstream = draw_upstream(call) if upstream is None else upstream
    got = fused_gradients(call, upstream, function)
    assert_close(got, true_gradients(call, upstream), bound or BOUNDS[upstream.dtype])
    return got


def under_autocast(device, dtype, function=update):
    def call(*arguments, **options):
        with torch.autocast(device.type, dtype):
            return function(*arguments, **options)

    return call


# Paths


@pytest.mark.parametrize(
    ("name", "dtype", "layers", "contract"),
    [
        ("hopper", BF16, "hopper", "hopper"),
        ("hopper", F16, "hopper", "hopper"),
        ("hopper", F32, "tiled", "portable"),
        ("portable", BF16, None, "cublas"),  # Whether its layers are fused depends on the shared memory.
        ("portable", F32, "tiled", "portable"),
    ],
    ids=short,
)
def test_the_usual_call_takes_its_path_on_a_gpu(name, dtype, layers, contract):
    assert_path(outline(dtype=dtype), name, backward_contract=contract)
    if layers:
        assert_path(outline(dtype=dtype), name, backward=layers)


# Shapes and dtypes


@both_directions
@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
def test_every_gradient(device, direction, dtype):
    got = check(draw(device, batch=(2,), dtype=dtype, direction=direction))
    assert len(got) == 13


@gpu
def test_after_the_portable_forward_pass(device, use_family):
    use_family("portable")
    assert_path(outline(), "portable", project="portable", finish="portable")
    check(draw(device))


@pytest.mark.parametrize(
    ("batch", "n", "direction"),
    [
        ((), 1, "outgoing"),  # no batch axis, and every size is one
        ((2, 2), 2, "incoming"),  # two batch axes
        ((1,), 8, "outgoing"),  # no spare rows
        ((1,), 65, "incoming"),  # a second tile in each row, and several splits of each weight's gradient
        pytest.param((3,), 37, "outgoing", marks=gpu),
        pytest.param((2,), 128, "outgoing", marks=gpu),  # no padding
        pytest.param((2,), 129, "incoming", marks=gpu),  # one position in each row's third tile
        pytest.param((), 257, "outgoing", marks=gpu),  # and in its fifth
        pytest.param((1,), 384, "outgoing", marks=gpu),  # a split for every SM of an H100
    ],
    ids=str,
)
def test_length_and_batch(device, batch, n, direction):
    check(draw(device, n, batch, direction=direction) | {"mask": None})


# The longest N for each family's own contraction, and the shortest for cuBLAS's.
each_side_of_the_switch = pytest.mark.parametrize(
    ("name", "n", "contract"),
    [
        ("portable", 128, "portable"),
        ("portable", 129, "cublas"),
        ("hopper", 256, "hopper"),
        ("hopper", 257, "cublas"),
    ],
)


@each_side_of_the_switch
def test_where_both_passes_switch_to_cublas(name, n, contract):
    assert_path(outline(n=n), name, contract=contract, backward_contract=contract)


@gpu
@both_directions
@each_side_of_the_switch
def test_either_side_of_the_switch_to_cublas(device, use_family, name, n, contract, direction):
    use_family(name)
    assert_path(outline(n=n), name, contract=contract, backward_contract=contract)
    check(draw(device, n, direction=direction))


LAYERS_ON_HOPPER = {
    (ODD, BF16): dict(backward="fused"),
    ((64, 128), BF16): dict(backward="fused", backward_per_sm=1),
    ((136, 130), F32): dict(backward="tiled"),
    ((64, 64), BF16): dict(backward="fused", backward_per_sm=2),  # Two programs share an SM.
    ((136, 144), BF16): dict(backward="tiled", backward_input_gradient=None),  # cuBLAS takes that.
    ((256, 256), BF16): dict(backward="wide", backward_source_gradients=2),
    ((384, 384), BF16): dict(backward="wide", backward_source_gradients=0),
    ((512, 512), BF16): dict(backward="wide", backward_operand_stages=3),  # the shortest rings
    ((448, 64), BF16): dict(backward="wide"),  # The result's values need more room than the planes leave.
    ((64, 192), BF16): dict(backward="wide"),
}
"""The path of each GPU case of `test_widths_and_missing_biases`."""


@pytest.mark.parametrize(("widths", "dtype"), LAYERS_ON_HOPPER, ids=short)
def test_other_widths_take_their_layers(widths, dtype):
    assert_path(outline(widths, dtype), "hopper", **LAYERS_ON_HOPPER[widths, dtype])


@pytest.mark.parametrize(
    ("widths", "dtype", "biases"),
    [
        (ODD, DTYPE, ("g_in_bias", "p_out_bias")),
        (pick(gpu=(64, 128), interpreter=(16, 72)), DTYPE, ()),
        pytest.param((136, 130), F32, ("p_in_bias", "g_out_bias"), id="wide"),
        pytest.param((64, 64), BF16, (), marks=gpu),
        pytest.param((256, 256), BF16, (), marks=gpu),
        pytest.param((384, 384), BF16, (), marks=gpu),
        pytest.param((136, 144), BF16, ("p_in_bias",), marks=gpu),
        pytest.param((512, 512), BF16, (), marks=gpu),
        pytest.param((448, 64), BF16, ("p_in_bias", "g_out_bias"), marks=gpu),
        pytest.param((64, 192), BF16, ("g_in_bias", "p_out_bias"), marks=gpu),
    ],
    ids=short,
)
def test_widths_and_missing_biases(device, widths, dtype, biases):
    assert device.type != "cuda" or (widths, dtype) in LAYERS_ON_HOPPER
    check(draw(device, pick(gpu=N, interpreter=2), widths=widths, dtype=dtype, biases=biases))


@pytest.mark.parametrize(
    ("widths", "dtype"),
    [
        ((257, 16), F32),
        ((16, 257), F32),
        pytest.param((1024, 512), BF16, marks=gpu),  # the limits
        pytest.param((1024, 512), F32, marks=gpu),
    ],
    ids=short,
)
def test_widths_above_256(device, widths, dtype):
    check(draw(device, SHORT, widths=widths, dtype=dtype))


def test_float16(device):
    check(draw(device, dtype=F16))


def test_bfloat16_with_norms_in_float32(device):
    call = draw(device, SHORT, dtype=BF16)
    for name in ("norm_in_weight", "norm_in_bias", "norm_out_weight", "norm_out_bias"):
        call = changed(call, name, torch.Tensor.float)
    check(call)


def test_autocast_whether_or_not_it_covers_the_backward_pass(device):
    call = draw(device, dtype=F32, direction="incoming")
    upstream = draw_upstream(call, BF16)
    outside = check(call, upstream, under_autocast(device, BF16))
    with torch.autocast(device.type, BF16):
        assert_same_bits(fused_gradients(call, upstream), outside)


@both_directions
def test_ieee(device, direction):
    call = draw(device, widths=ODD, dtype=F32, direction=direction)
    check(call, function=functools.partial(update, precision="ieee"), bound=IEEE_BOUND)


def test_eps(device):
    check(draw(device, SHORT) | {"eps": 0.5})


MASKS = {
    "bool": lambda mask: mask.bool(),
    "real-valued": lambda mask: 300 * mask * normal(*mask.shape, seed=3, device=mask.device),
    "one row for all": lambda mask: mask[0, 0] + 0.5,
}


@pytest.mark.parametrize("kind", MASKS)
def test_masks(device, kind):
    call = draw(device, batch=pick(gpu=(2,), interpreter=(1,)), direction="incoming")
    check(call | {"mask": MASKS[kind](call["mask"])})


def test_nothing_flows_through_a_mask_of_zeros(device):
    call = draw(device, SHORT)
    call["mask"].zero_()
    upstream = draw_upstream(call)
    got, expected = fused_gradients(call, upstream), true_gradients(call, upstream)
    for name in ("p_in_weight", "p_in_bias", "g_in_weight", "g_in_bias", "norm_out_weight"):
        assert not expected.pop(name).any() and not got[name].any(), name
    assert_close(got, expected, BOUNDS[DTYPE])


@gpu
@pytest.mark.xdist_group("large")
def test_offsets_beyond_32_bits(device):
    """Only a few residues are unmasked, so that the formula can take them as a problem of their own."""
    need_memory(32)
    n = 2897
    residues = torch.linspace(0, n - 1, 70, device=device).long()
    among = (slice(None), residues[:, None], residues)
    small = draw(device, len(residues))
    upstream = draw_upstream(small)

    def spread(values):
        whole = values.new_zeros(1, n, n, *values.shape[3:])
        whole[among] = values
        return whole

    got = fused_gradients(changed(small, "x", spread) | {"mask": spread(small["mask"])}, spread(upstream))
    inside = got["x"][among]
    got["x"][among] = 0
    assert not got["x"].any()
    assert_close(got | {"x": inside}, true_gradients(small, upstream), BOUNDS[DTYPE])


# Range


@pytest.mark.parametrize("scale", [1e-20, 1e20])
@pytest.mark.parametrize("dtype", pick(gpu=[F32, BF16], interpreter=[BF16]), ids=short)
def test_tiny_and_huge_incoming_gradients(device, dtype, scale):
    call = draw(device, dtype=dtype)
    check(call, draw_upstream(call, scale=scale))


@pytest.mark.parametrize("scale", [2.0**-22, 2.0**13])
def test_incoming_gradients_at_either_end_of_float16(device, scale):
    call = draw(device, dtype=F32)
    check(call, draw_upstream(call, F16, scale), under_autocast(device, F16))


def test_an_overflow_upstream_reaches_every_gradient(device):
    """That is how a loss scaler learns to skip the step."""
    call = draw(device, SHORT, dtype=F32) | {"mask": None}
    upstream = draw_upstream(call, F16)
    upstream[0, -1, -1, -1] = math.inf
    got = fused_gradients(call, upstream, under_autocast(device, F16))
    assert not [name for name, gradient in got.items() if gradient.isfinite().all()]


@pytest.mark.parametrize(
    "scales",
    [
        {"x": 1e6, "p_in_weight": 1e5, "norm_out_weight": 1e3, "p_out_weight": 1e5},
        {"x": 1e-3, "p_in_weight": 1e-4, "p_in_bias": 1e-4, "p_out_weight": 1e-8, "p_out_bias": 1e-8},
    ],
    ids=["large", "small"],
)
def test_values_beyond_float16(device, scales):
    call = draw(device)
    for name, scale in scales.items():
        call = changed(call, name, functools.partial(torch.mul, other=scale))
    check(call)


@pytest.mark.parametrize(
    ("outliers", "shut", "weak"),
    [(3, True, 0), (1, True, 1), (1, False, 3)],
    ids=["several-shut", "shut-beside-a-weak-channel", "open-beside-weak-channels"],
)
def test_outliers_that_the_norms_bias_centres(device, outliers, shut, weak):
    """A weak channel has a bias many times its weight, as an outlier's has, but nothing to cancel."""
    call = draw(device, dtype=F32)
    x, gamma, beta = (call[name].detach() for name in ("x", "norm_in_weight", "norm_in_bias"))
    x[..., :outliers] += 1e3
    deviation, mean = torch.std_mean(torch.nn.functional.layer_norm(x, gamma.shape), (0, 1, 2))
    gamma.fill_(1 / deviation.median())
    beta.copy_(-gamma * mean)
    if shut:
        gamma[:outliers], beta[:outliers] = 1e-3, 0.1
    gamma[10 : 10 + weak], beta[10 : 10 + weak] = 0.02, 0.018 * math.sqrt(len(gamma))
    check(call)


# Memory


@pytest.mark.parametrize("layout", pick(gpu=[strided, transposed, unaligned], interpreter=[strided]))
def test_layouts(device, layout):
    call = draw(device)
    for name in leaves_of(call):
        call = changed(call, name, layout)
    call["mask"], upstream = layout(call["mask"]), layout(draw_upstream(call))
    check(call, upstream)


def test_an_expanded_upstream(device):
    """It is what a sum or a mean hands back."""
    call = draw(device, SHORT)
    check(call, draw_upstream(call)[:, :1, :1].expand_as(call["x"]))


def test_repeats_give_the_same_bits_and_change_no_input(device):
    call = draw(device, pick(gpu=301, interpreter=N))
    upstream, leaves = draw_upstream(call), leaves_of(call)
    inputs = leaves | {"mask": call["mask"], "upstream": upstream}
    before = {name: tensor.detach().clone() for name, tensor in inputs.items()}
    first = check(call, upstream)
    y = update(**call)
    y.detach().fill_(math.nan)  # A caller may overwrite the result, as an in-place residual does.
    for _ in range(pick(gpu=50, interpreter=2)):  # What was saved must survive each of these.
        again = torch.autograd.grad(y, [*leaves.values()], upstream, retain_graph=True)
        assert_same_bits(dict(zip(leaves, again, strict=True)), first)
    assert_same_bits(inputs, before)


KEEP_BUSY = """
import torch
torch.cuda.synchronize()
print(flush=True)
while True:
    torch.cuda._sleep(200_000)
    torch.cuda.synchronize()
"""


@gpu
@pytest.mark.xdist_group("large")
def test_the_same_bits_while_another_process_shares_the_gpu(device):
    """The GPU then switches between the two in the midst of a kernel, if that takes milliseconds."""
    need_memory(24)
    call = draw(device, 2304)
    upstream = draw_upstream(call)
    first = fused_gradients(call, upstream)
    with subprocess.Popen([sys.executable, "-c", KEEP_BUSY], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline(), "the other process did not start"
            for _ in range(10):
                assert_same_bits(fused_gradients(call, upstream), first)
        finally:
            other.kill()


@pytest.mark.parametrize("name", ["x", "p_in_weight"])
def test_an_input_overwritten_before_the_backward_pass_is_refused(device, name):
    call = draw(device, SHORT)
    y = update(**call)
    call[name].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(draw_upstream(call))


@pytest.mark.parametrize(
    ("direction", "bmm", "odd", "kind"),
    [
        ("outgoing", False, False, DTYPE),
        ("incoming", False, True, DTYPE),
        ("outgoing", True, True, BF16),
        ("incoming", True, False, BF16),
        ("outgoing", True, True, "ieee"),
        ("incoming", True, True, "ieee"),
    ],
    ids=short,
)
def test_nothing_depends_on_fresh_memory(device, monkeypatch, direction, bmm, odd, kind):
    """The contraction is forced, so that a CPU also checks the views that torch.bmm is given.

    That needs planes and gradients of one dtype, which a float32 call has only with "ieee".
    """

    def forced(*arguments):
        choice = choose_backward(*arguments)
        return dataclasses.replace(choice, contract=contraction(choice.contract, bmm))

    monkeypatch.setattr("trimul.dispatch.decision.choose_backward", forced)
    options = {"widths": ODD, "biases": ("g_in_bias", "p_out_bias")} if odd else {}
    n = pick(gpu=N if bmm else 67, interpreter=2)
    dtype, function, bound = IEEE if kind == "ieee" else (kind, update, None)
    call = draw(device, n, pick(gpu=(2,), interpreter=(1,)), dtype=dtype, direction=direction, **options)
    decision = decision_for(outline(ODD if odd else WIDTHS, dtype, n, ieee=kind == "ieee"))
    assert isinstance(decision.gradients.contract, CublasContract) == bmm
    upstream = draw_upstream(call)
    with fresh_memory_holding(0x00):
        clean = check(call, upstream, function, bound)
    with fresh_memory_holding(0xFF) as filled:  # NaN in any float

        def forward(**call):
            y = function(**call)
            filled.clear()
            return y

        assert_same_bits(fused_gradients(call, upstream, forward), clean)
    assert len(filled) >= 3  # in the backward pass: its work, and the gradients of x and the parameters


@gpu
def test_extra_memory_is_at_most_nine_times_the_input(device):
    call = draw(device, 384)
    upstream = draw_upstream(call)
    first = fused_gradients(call, upstream)  # cuBLAS takes its workspaces. Kept, so that nothing is freed.
    torch.cuda.empty_cache()  # A cached block may be larger than what it is handed out for.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    second = fused_gradients(call, upstream)
    assert (torch.cuda.max_memory_allocated() - before) / call["x"].nbytes <= 9
    assert_same_bits(second, first)


# Frozen weights


TO_OPERANDS = {"dproduct", "planes", "dleft"}
TO_X = TO_OPERANDS | {"dnormed x", "dx"}
# Which layers sum their biases' gradients, and whether their weights' too; and which buffers are needed.
FROZEN = {
    "x": ({}, TO_X),
    "p_out_weight+g_out_bias": ({"result": True}, set()),
    "norm_out_weight": ({"result": True}, set()),
    "g_in_weight+p_in_bias": ({"left": True, "right": True}, TO_OPERANDS),
    "norm_in_bias+p_out_bias": ({"result": False, "left": False, "right": False}, TO_OPERANDS),
}


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "tiled"])
@pytest.mark.parametrize("wanted", FROZEN)
def test_frozen_weights_skip_their_work(device, wanted, fused):
    (sums, needed), wanted = FROZEN[wanted], wanted.split("+")
    dtype, function, bound = (
        (DTYPE, update, None) if fused else pick(gpu=(F32, update, None), interpreter=IEEE)
    )
    fused_layers = "hopper" if "x" in wanted else "fused"  # The Hopper kernels always give x's gradient.
    on_gpu = outline(dtype=BF16 if fused else F32, gradients=wanted)
    assert_path(on_gpu, "hopper", backward=fused_layers if fused else "tiled")
    if fused and device.type == "cuda" and not is_roomy(find_support(device)):
        pytest.skip("the fused layers need more shared memory than this GPU has")
    call = draw(device, pick(gpu=N, interpreter=2), dtype=dtype)
    for name, leaf in leaves_of(call).items():
        leaf.requires_grad_(name in wanted)
    with backward_kernels() as launches:
        assert set(check(call, function=function, bound=bound)) == set(wanted)
    names = [launch.kernel.fn.__name__ for launch in launches]
    assert ("gate_backward_kernel" not in names) == fused
    assert sum(name.startswith("project") and "norm" not in name for name in names) == ("planes" in needed)
    assert (names.count("add_up_kernel"), "unfold_kernel" in names) == (len(sums), bool(sums))
    used = {name for launch in launches for name in launch.tensors}
    assert used & TO_X == needed
    assert "dproduct" in needed or "dnormed product" not in used
    summing = {
        (name.removeprefix("partials of "), launch.arguments["WEIGHTS"])
        for launch in launches
        for name in launch.tensors
        if name.startswith("partials of ") and "WEIGHTS" in launch.arguments
    }
    assert summing == set(sums.items())
    assert any(sums.values()) == any(launch.arguments.get("WEIGHTS") for launch in launches)


def test_thawing_a_weight_is_noticed(device):
    call = draw(device, SHORT)
    leaves = leaves_of(call)
    for wanted in (["p_out_weight", "p_out_bias"], leaves):
        for name, leaf in leaves.items():
            leaf.requires_grad_(name in wanted)
        check(call)


# Within a model


def module_call(device, dtype=DTYPE):
    """A module, and a call with its parameters under the function's names for them."""
    layer = randomise(TriangleMultiplication(*WIDTHS, "incoming", bias=True)).to(device, dtype)
    return layer, draw(device, SHORT, dtype=dtype, direction="incoming") | weights_of(layer)


@pytest.mark.xdist_group("hosts")
@both_directions
def test_a_patched_host_with_separate_left_and_right(device, direction):
    need_transformers()
    host = importlib.import_module("transformers.models.esm.modeling_esmfold")
    config = SimpleNamespace(pairwise_state_dim=WIDTHS[0])
    layer = randomise(host.EsmFoldTriangleMultiplicativeUpdate(config, direction == "outgoing")).to(device)
    patch(layer)
    sublayers = {
        "norm_in": ["layer_norm_in"],
        "p_in": ["linear_a_p", "linear_b_p"],
        "g_in": ["linear_a_g", "linear_b_g"],
        "norm_out": ["layer_norm_out"],
        "p_out": ["linear_z"],
        "g_out": ["linear_g"],
    }

    def reference(x, mask, **parameters):
        weights = {
            f"{name}_{kind}": torch.cat([parameters[f"{part}.{kind}"] for part in parts])
            for name, parts in sublayers.items()
            for kind in ("weight", "bias")
        }
        return formula(x, direction, mask, **weights)

    given = draw(device, dtype=F32)
    call = {"x": given["x"], "mask": given["mask"], **dict(layer.named_parameters())}
    upstream = draw_upstream(call)
    got = fused_gradients(call, upstream, lambda x, mask, **_: layer(x, mask))
    assert len(got) == 17
    assert_close(got, true_gradients(call, upstream, reference), BOUNDS[F32])


def test_a_weight_that_is_passed_twice(device):
    call = draw(device, SHORT)
    call["g_in_weight"] = call["p_in_weight"]
    upstream = draw_upstream(call)
    expected = true_gradients(call, upstream)
    expected["p_in_weight"] += expected.pop("g_in_weight")
    assert_close(fused_gradients(call, upstream), expected, BOUNDS[DTYPE])


def test_checkpointing_changes_no_bit(device):
    call = draw(device, SHORT, dtype=F32)
    upstream = draw_upstream(call, BF16)
    whole = fused_gradients(call, upstream, under_autocast(device, BF16))
    for reentrant in (False, True):

        def checkpointed(x, reentrant=reentrant, **rest):
            return checkpoint(functools.partial(update, **rest), x, use_reentrant=reentrant)

        assert_same_bits(fused_gradients(call, upstream, under_autocast(device, BF16, checkpointed)), whole)


@pytest.fixture
def process_group(monkeypatch, tmp_path):
    if not (distributed.is_available() and distributed.is_gloo_available()):
        pytest.skip("needs torch.distributed with gloo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_distributed_data_parallel(device, process_group):
    layer, call = module_call(device, F32)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    reduced = []

    def reduce(state, bucket):
        reduced.append(bucket.buffer().numel())
        return (
            distributed.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda f: f.value()[0])
        )

    model.register_comm_hook(None, reduce)
    for _ in range(2):  # The second step complains if the first left a parameter without its gradient.
        check(call, function=lambda x, mask, **_: model(x, mask))
    assert sum(reduced) == 2 * sum(parameter.numel() for parameter in layer.parameters())


@gpu
@pytest.mark.xdist_group("compile")
def test_inductor_under_autocast(device):
    from torch._inductor import config

    torch.compiler.reset()
    layer, call = module_call(device, F32)
    compiled = under_autocast(device, BF16, torch.compile(layer, fullgraph=True))
    try:
        with config.patch(compile_threads=1):  # A pool of processes would take longer to start.
            check(call, draw_upstream(call, BF16), lambda x, mask, **_: compiled(x, mask))
    finally:
        torch.compiler.reset()


# What the backward kernels leave to plain PyTorch


@pytest.fixture
def may_fall_back(fastest_family, monkeypatch):
    monkeypatch.setattr(pytorch, "naive_update", naive_update)


@pytest.mark.usefixtures("may_fall_back")
class TestPlainPyTorch:
    def test_second_derivatives(self, device):
        def penalty(function, **call):
            """The square takes the second pass through the kernels too."""
            return torch.autograd.grad(function(**call).square().sum(), call["x"], create_graph=True)[0]

        call = draw(device, SHORT, dtype=F32, direction="incoming")
        upstream = draw_upstream(call)
        got = fused_gradients(call, upstream, functools.partial(penalty, update))
        assert_close(got, true_gradients(call, upstream, functools.partial(penalty, formula)), BOUNDS[F32])

    @pytest.mark.parametrize("alone", [False, True])
    def test_the_masks_gradient(self, device, alone):
        call = draw(device, 5, dtype=F32)
        for leaf in leaves_of(call).values():
            leaf.requires_grad_(not alone)
        call = changed(call, "mask", lambda mask: mask + 0.5)
        upstream = draw_upstream(call)
        assert_close(gradients_of(update, call, upstream), true_gradients(call, upstream), BOUNDS[F32])

    def test_gradients_of_each_sample_with_torch_func(self, device):
        call = draw(device, 5, (2,), dtype=F32)
        upstream = draw_upstream(call)
        expected = true_gradients(call, upstream)
        weights = {name: leaf.detach() for name, leaf in leaves_of(call).items()}
        x = weights.pop("x")

        def loss(weights, x, mask, upstream):
            return (update(x, mask=mask, **weights) * upstream).sum()

        each = torch.func.vmap(torch.func.grad(loss, (0, 1)), (None, 0, 0, 0))
        of_weights, of_x = each(weights, x, call["mask"], upstream)
        assert_close({name: g.sum(0) for name, g in of_weights.items()} | {"x": of_x}, expected, BOUNDS[F32])

    def test_forward_mode(self, device):
        call = draw(device, 5, dtype=F32)
        x, tangent = call.pop("x").detach(), normal(1, 5, 5, WIDTHS[0], seed=3, device=device)
        _, expected = torch.func.jvp(functools.partial(formula, **call), (x.double(),), (tangent.double(),))
        with forward_ad.dual_level():
            got = forward_ad.unpack_dual(update(forward_ad.make_dual(x, tangent), **call)).tangent
        assert relative_error(got, expected) <= BOUNDS[F32]

    def test_an_empty_batch(self, device):
        call = draw(device, 5, (0,), dtype=F32)
        for name, gradient in gradients_of(update, call, draw_upstream(call)).items():
            assert gradient.shape == call[name].shape and not gradient.any(), name


def test_the_upload_has_no_backward_code():
    text = (Path(__file__).parents[2] / "submission.py").read_text().lower()
    assert not [
        word for word in ("backward", "autograd.function", "unfold", "renormalise_kernel") if word in text
    ]
