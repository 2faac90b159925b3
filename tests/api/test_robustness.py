"""Inputs and circumstances that the leaderboard never tries, each within half of its tolerance."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from allocations import fresh_memory_holding, on_allocation
from helpers import assert_accurate, contracting_by_bmm, in_float64, need_memory, setting
from inputs import GPU_N, GPU_NARROW, GPU_WIDE, LAYOUTS, NARROW, N, Source, draw, each_width, pick
from paths import GPUS, Outline, assert_path
from torch.nn.functional import layer_norm, linear

from trimul import custom_kernel
from trimul.harness.measure import tolerance_used
from trimul.runtime.launch import Launch

gpu = pytest.mark.gpu
PROJECTIONS = ("left_proj.weight", "right_proj.weight")
GATES = ("left_gate.weight", "right_gate.weight", "out_gate.weight")
NORM = ("norm.weight", "norm.bias")
OUT_NORM = ("to_out_norm.weight", "to_out_norm.bias")
# On the GPU, one length for the family's own contraction and one for cuBLAS's. Both are ragged.
OWN_N = 67
CUBLAS_N = 515
each_contraction = pytest.mark.parametrize("n", pick(gpu=[OWN_N, CUBLAS_N], interpreter=[3]))
LONGEST = {"portable": 128, "hopper": 512}  # for each family's own contraction


def outline(widths=GPU_NARROW, n=1):
    return Outline(*widths, n=n, leaderboard=True)


# Paths


@pytest.mark.parametrize("name", GPUS)
def test_the_lengths_take_their_contractions(name):
    for widths in (GPU_NARROW, GPU_WIDE):
        for n in (OWN_N, LONGEST[name]):
            assert_path(outline(widths, n), name, contract=name)
        for n in (LONGEST[name] + 1, CUBLAS_N):
            assert_path(outline(widths, n), name, contract="cublas")
        assert_path(outline(widths, GPU_N), name, contract="hopper" if name == "hopper" else "cublas")


def test_the_usual_widths_take_both_kinds_of_gate():
    assert_path(outline(GPU_NARROW), "hopper", project="hopper", finish="hopper", gate="recomputed")
    assert_path(outline(GPU_WIDE), "hopper", project="hopper", finish="hopper", gate="stored")


# Shapes


@pytest.mark.parametrize(
    ("batch", "n"),
    [
        (1, 1),  # every size and stride is one
        (3, 2),  # more batch elements than rows
        (1, 9),  # just past the 8 to which rows are padded
        (1, 65),  # one position in each row's second tile
        pytest.param(2, 63, marks=gpu),  # one position of padding
        pytest.param(2, 64, marks=gpu),  # none
        pytest.param(2, LONGEST["portable"], marks=gpu),
        pytest.param(2, LONGEST["portable"] + 1, marks=gpu),  # the shortest for cuBLAS in that family
        pytest.param(1, LONGEST["hopper"], marks=gpu),
        pytest.param(1, LONGEST["hopper"] + 1, marks=gpu),  # the same on Hopper
        pytest.param(8192, 1, marks=[gpu, pytest.mark.xdist_group("large")]),  # the largest batch
        pytest.param(1100, 15, marks=gpu),  # Each program passes through many batch elements.
    ],
)
def test_length_and_batch(batch, n, family, device):
    assert_accurate(draw(device, n, batch))


@pytest.mark.parametrize(("batch", "n"), [(0, 4), (2, 0), (0, 0)])
def test_empty_input_gives_an_empty_result(batch, n, fastest_family, device):
    data = draw(device, n, batch)
    y = custom_kernel(data)
    assert (y.shape, y.dtype, y.device) == (data.x.shape, torch.float32, device)


@pytest.mark.parametrize(
    "widths",
    [
        (1, 1),  # Both norms give their bias alone.
        (3, 17),  # less than any tile
        (100, 40),  # no powers of two
        (129, 65),  # one past a block of x, and one past a tile of channels
        pytest.param((577, 257), marks=gpu),  # the same, in the tiles for wide rows
        (1024, 24),  # the largest dim
        pytest.param((24, 512), marks=gpu),  # the largest hidden width
        pytest.param((1023, 511), marks=gpu),  # the most shared memory and registers, with padding
    ],
    ids=str,
)
def test_widths_that_only_the_portable_kernels_take(widths, fastest_family, device):
    assert_path(outline(widths), "hopper", project="portable", finish="portable")
    assert_accurate(draw(device, pick(gpu=67, interpreter=2), 1, widths))


@pytest.mark.parametrize("hidden", [2, 3])
def test_tiny_hidden_width(hidden, fastest_family, device):
    # A LayerNorm of two or three values magnifies any rounding wherever they nearly agree. Here they cannot:
    # right is left times a different factor in each channel, and left is positive.
    data = draw(device, widths=(NARROW[0], hidden))._replace(mask=None)
    weights = data.weights
    set_bias(weights, ["left_proj.weight"], 10)
    factors = torch.tensor([1, -1, 0.2], device=device)[:hidden, None]
    weights["right_proj.weight"] = weights["left_proj.weight"] * factors
    assert_accurate(data)


# What each pair of widths is here for. Weights that are not resident pass through a ring, for each tile.
HOPPER_CONFIGURATIONS = {
    # A subtile is a whole tile of x.
    (64, 64): dict(project_subtile_rows=64, project_resident=True, gate="recomputed", finish_warpgroups=1),
    # The finish recomputes an odd number of blocks of the gate.
    (64, 192): dict(project_resident=True, gate="recomputed", finish_warpgroups=2),
    # A step takes one stage of the weight ring, and the last step stores a single block of the gate.
    (64, 320): dict(project_resident=False, gate_blocks=5, finish="portable"),
    # The gate has fewer blocks than x.
    (128, 64): dict(gate="recomputed", finish_warpgroups=1),
    # The channels are padded.
    (128, 100): dict(gate="stored", finish="portable"),
    # The most resident weights beside three warpgroups.
    (128, 128): dict(project_warpgroups=3, project_resident=True, gate="recomputed", finish_resident=True),
    # The gate's weights and the output's share the finish's ring.
    (128, 256): dict(project_resident=False, gate="recomputed", finish_resident=False),
    # The most steps to a tile.
    (128, 512): dict(project_warpgroups=3, steps=20, finish="portable"),
    # Resident weights beside two warpgroups.
    (192, 64): dict(project_warpgroups=2, project_resident=True, gate_blocks=1),
    # The most blocks of the product in registers.
    (192, 256): dict(gate="stored", finish_resident=True),
    # Two programs of the finish share an SM.
    (256, 128): dict(project_resident=False, gate="stored", finish_warpgroups=1),
    # Neither pass has resident weights.
    (256, 256): dict(project_resident=False, gate="stored", finish_resident=False),
    # Above four blocks of x, the projection reloads the norm's weight.
    (320, 192): dict(project_row_threads=16, gate_blocks=3),
    # The most blocks of x in registers.
    (384, 128): dict(project_warpgroups=2, gate="stored"),
    # The weight ring is one stage deeper than a step's six.
    (384, 512): dict(project_weight_stages=7, steps=20, finish="portable"),
}
HOPPER_SIZES = (
    (1, 5),  # fewer tiles than SMs, and an odd number
    (3, 45),  # 135 tiles: of an H100's 132 programs, a few get a second
    (2, 100),  # a turn for every warpgroup
    (1, 259),  # every ring goes round several times
)
each_hopper_configuration = pytest.mark.parametrize("widths", HOPPER_CONFIGURATIONS, ids=str)


@each_hopper_configuration
def test_the_rules_give_each_hopper_configuration(widths):
    claims = dict(project="hopper", contract="hopper", finish="hopper") | HOPPER_CONFIGURATIONS[widths]
    for _, n in HOPPER_SIZES:
        assert_path(outline(widths, n), "hopper", **claims)


@gpu
@each_hopper_configuration
def test_hopper_configuration(widths, use_family, device):
    use_family("hopper")
    for batch, n in HOPPER_SIZES:
        assert_accurate(draw(device, n, batch, widths))


@gpu
def test_forty_new_lengths_compile_at_most_two_kernels(family, device, monkeypatch):
    binaries, run = set(), Launch.run

    def record(launch, *arguments):
        launcher = run(launch, *arguments)
        binaries.add(launcher.binary.hash)
        return launcher

    monkeypatch.setattr(Launch, "run", record)
    x, mask, weights, config = draw(device, 197)
    counts = []
    for n in range(37, 198, 4):
        custom_kernel((x[:, :n, :n].contiguous(), mask[:, :n, :n].contiguous(), weights, config))
        counts.append(len(binaries))
    assert 0 < counts[0] <= counts[-1] <= counts[0] + 2


def rows_in_float64(data, rows):
    """Some rows of the first batch element's result, without ever holding a whole plane."""
    x, mask = data.x[0], data.mask[0]
    w = {name: weight.double() for name, weight in data.weights.items()}

    def normed(part):
        return layer_norm(x[part].double(), x.shape[-1:], w["norm.weight"], w["norm.bias"])

    def operand(side, part):
        pairs = normed(part)
        gate = linear(pairs, w[f"{side}_gate.weight"]).sigmoid()
        return linear(pairs, w[f"{side}_proj.weight"]) * gate * mask[part][..., None]

    left = operand("left", rows)
    parts = [slice(first, first + 64) for first in range(0, len(x), 64)]
    z = torch.cat([torch.einsum("ikh,jkh->ijh", left, operand("right", part)) for part in parts], 1)
    z = layer_norm(z, z.shape[-1:], w["to_out_norm.weight"], w["to_out_norm.bias"])
    return linear(z * linear(normed(rows), w["out_gate.weight"]).sigmoid(), w["to_out.weight"])


def test_the_reference_for_sampled_rows_agrees_with_the_whole(device):
    data = draw(device, 70)  # It works in two parts.
    torch.testing.assert_close(rows_in_float64(data, [0, 69]), in_float64(data)[0, [0, 69]])


@gpu
@pytest.mark.xdist_group("large")
def test_huge_length_whose_offsets_pass_32_bits(families, use_family, device):
    need_memory(40)
    n, source = 4133, Source(device=device, drawn_on=device)
    data = draw(device, 1)._replace(x=source.normal(1, n, n, NARROW[0]), mask=source.integers(0, 2, 1, n, n))
    # The ends; and where offsets in x and y pass 2^31 and 2^32 bytes, then 2^31 elements.
    rows = [0, 1014, 1015, 2029, 2030, 4059, 4060, n - 1]
    want = rows_in_float64(data, rows)
    for family in families:
        use_family(family)
        torch.cuda.empty_cache()
        y = custom_kernel(data)
        finite, used = y.sum().isfinite().item(), tolerance_used(y[0, rows], want)
        del y
        assert finite and used <= 0.5, family


# Masks


def fractions(mask):
    return mask * Source(1, mask.device).uniform(*mask.shape)


def counts(mask):
    return mask.long() * Source(1, mask.device).integers(1, 6, *mask.shape)


def prefixes(mask):
    """As models pad: each batch element has a length of its own."""
    n = mask.shape[-1]
    real = torch.arange(n, device=mask.device) < torch.tensor([[n - 1], [n // 2]], device=mask.device)
    return real[:, :, None] & real[:, None, :]


MASKS = {
    "none": lambda mask: None,
    "bool": torch.Tensor.bool,
    "uint8-past-the-sign-bit": lambda mask: (50 * counts(mask)).byte(),
    "int32-negative": lambda mask: counts(mask).int() - 2,
    "int64-above-one": counts,
    "float16": lambda mask: fractions(mask).half(),
    "bfloat16": lambda mask: fractions(mask).bfloat16(),
    "float64": lambda mask: fractions(mask).double(),
    "fractional": fractions,
    "past-float16": lambda mask: 1e6 * fractions(mask),
    "small-enough-that-eps-matters": lambda mask: 0.03 * fractions(mask),
    "all-zero": torch.zeros_like,
    "prefixes": prefixes,
    "scalar": lambda mask: mask.new_tensor(0.03),
    "one-for-the-batch": lambda mask: mask[0],
    "one-for-all-rows": lambda mask: mask[:, :1],
    "one-for-all-columns": lambda mask: mask[:, :, :1],
    "expanded": lambda mask: mask[:1, :1].expand_as(mask),
}


@pytest.mark.parametrize("kind", MASKS)
def test_mask(kind, family, device):
    data = draw(device, pick(gpu=N, interpreter=3), batch=2)
    assert_accurate(data._replace(mask=MASKS[kind](data.mask)))


def test_tiny_mask_that_the_projections_make_up_for(family, device):
    data = draw(device)
    scale(data.weights, {PROJECTIONS: 1e9})
    assert_accurate(data._replace(mask=1e-9 * fractions(data.mask)))


def test_batch_element_whose_mask_is_a_hundredth_of_the_others(family, device):
    data = draw(device, batch=2)
    scale(data.weights, {PROJECTIONS: 100})
    data.mask[1] *= 0.01
    assert_accurate(data)


# Layouts and dtypes


@pytest.mark.parametrize("lay_out", LAYOUTS)
def test_layout_does_not_change_a_bit(lay_out, family, device):
    data = draw(device, pick(gpu=N, interpreter=2), batch=2)
    want = custom_kernel(data)  # First, so that anything it assumes about alignment is remembered.
    assert_accurate(data, want)
    laid_out = data.map(lay_out)
    for field in ("x", "mask", "weights"):
        assert torch.equal(custom_kernel(data._replace(**{field: getattr(laid_out, field)})), want), field


X_VIEWS = {
    "rows-and-columns-swapped": lambda x: x.transpose(1, 2),
    "one-for-the-batch": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("view", X_VIEWS)
def test_view_of_x(view, family, device):
    data = draw(device, pick(gpu=N, interpreter=3), batch=2)
    assert_accurate(data._replace(x=X_VIEWS[view](data.x)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_dtype(dtype, family, device):
    data = draw(device)
    data.x.mul_(1000)  # Its squares are then beyond float16.
    assert_accurate(data._replace(x=data.x.to(dtype)))
    assert_accurate(data._replace(weights=data.map(lambda tensor: tensor.to(dtype)).weights))


# Scales. The tolerance is partly absolute, so whatever scales the result is taken back elsewhere. Likewise
# for the gates' logits: a gate that is a step function differs at any two precisions.


def scale(weights, factors):
    for names, factor in factors.items():
        for name in [names] if isinstance(names, str) else names:
            weights[name] *= factor


def set_bias(weights, names, bias):
    """The projections have no biases, but a channel of the norm that is always one gives them some."""
    weights["norm.weight"][0], weights["norm.bias"][0] = 0, 1
    for name in names:
        weights[name][:, 0] = bias


SCALES = {
    "projections-x32": {PROJECTIONS: 32},
    "projections-x1e4": {PROJECTIONS: 1e4},
    "projections-x1e-4": {PROJECTIONS: 1e-4},
    # Above, the product drowns in eps. Here the norm's weight brings it back.
    "projections-x1e-4-magnified": {PROJECTIONS: 1e-4, "to_out_norm.weight": 1e4},
    "projections-small-enough-that-eps-matters": {PROJECTIONS: 0.03},
    "projections-zero": {PROJECTIONS: 0},
    "left-x1e12-right-x1e-12": {"left_proj.weight": 1e12, "right_proj.weight": 1e-12},
    "gates-x4": {GATES: 4},
    "gates-x1e-6": {GATES: 1e-6},
    "norm-x1e8": {NORM: 1e8, GATES: 1e-8},
    "norm-x1e-8": {NORM: 1e-8, PROJECTIONS + GATES: 1e8},
    "norm-weight-x1e4": {"norm.weight": 1e4, GATES: 1e-4},
    "norm-bias-x1e4": {"norm.bias": 1e4, GATES: 1e-4},
    "norm-weight-zero": {"norm.weight": 0},
    "out-norm-x1e8": {OUT_NORM: 1e8, "to_out.weight": 1e-8},
    "out-norm-x1e-8": {OUT_NORM: 1e-8, "to_out.weight": 1e8},
    "out-norm-weight-x1e6": {"to_out_norm.weight": 1e6, "to_out.weight": 1e-6},
    "out-norm-bias-x1e6": {"to_out_norm.bias": 1e6, "to_out.weight": 1e-6},
    "all-zero": {NORM + PROJECTIONS + GATES + OUT_NORM + ("to_out.weight",): 0},
}


@pytest.mark.parametrize("kind", SCALES)
def test_scaled_weights(kind, family, device):
    data = draw(device)
    scale(data.weights, SCALES[kind])
    assert_accurate(data)


def spread(count, device):
    """Factors from 1e-6 to 1e6: more than any one scale could fit into float16."""
    return torch.logspace(-6, 6, count)[Source().permutation(count)].to(device)


@pytest.mark.parametrize("where", ["norm", "projections", "out-norm"])
def test_channels_of_very_different_scales(where, family, device):
    data = draw(device)
    dim, hidden = (spread(width, device) for width in NARROW)
    factors = {
        "norm": {NORM: dim, PROJECTIONS + GATES: 1 / dim},
        "projections": {"left_proj.weight": hidden[:, None], "right_proj.weight": 1 / hidden[:, None]},
        "out-norm": {OUT_NORM: hidden, "to_out.weight": 1 / hidden},
    }
    scale(data.weights, factors[where])
    assert_accurate(data)


def test_outputs_of_very_different_scales(family, device):
    data = draw(device)
    factors = spread(NARROW[0], device)
    weights = data.weights | {"to_out.weight": data.weights["to_out.weight"] * factors[:, None]}
    assert_accurate(data, custom_kernel(data._replace(weights=weights)) / factors)


# Up to the limits in docs/accuracy.md. test_values.py goes past them with precision="ieee".
@pytest.mark.parametrize(
    ("gates", "logit"), [("operands", -4), ("operands", -8), *(("output", logit) for logit in (-4, -12, -18))]
)
def test_nearly_shut_gates_that_other_weights_make_up_for(gates, logit, family, device):
    data = draw(device)
    set_bias(data.weights, GATES[:2] if gates == "operands" else GATES[2:], logit)
    # A gate this far shut is exp(logit + noise), and the noise alone opens it tenfold and more.
    scale(data.weights, {PROJECTIONS if gates == "operands" else "to_out.weight": math.exp(-logit) / 10})
    assert_accurate(data)


def test_gates_that_are_fully_shut_or_fully_open(family, device):
    data = draw(device)
    set_bias(data.weights, GATES, torch.tensor([1e6, -1e6], device=device).repeat(NARROW[1] // 2))
    assert_accurate(data)


def test_input_that_reaches_the_bound_on_the_product(family, device):
    # Every position lies along every row of both projections, and the gates are open.
    data = draw(device)._replace(mask=None)
    direction = data.x[0, 0, 0] - data.x[0, 0, 0].mean()
    data.x[:] = direction
    data.weights["norm.weight"].fill_(1)
    data.weights["norm.bias"].zero_()
    for name in PROJECTIONS:
        data.weights[name][:] = direction * torch.linspace(100, 200, NARROW[1], device=device)[:, None]
    for name in GATES[:2]:
        data.weights[name][:] = direction
    assert_accurate(data)


def with_outliers(x):
    x[:, ::2, :, 0] = 1e6  # The portable kernels take their moments about a row's first element.
    x[:, :, ::2, -1] = -1e6
    return x


def with_constant_rows(x):
    x[:, ::2] = 1e4 * x[:, ::2, :, :1]
    return x


X_VALUES = {
    "offset-1000": lambda x: x + 1000,
    "offset-of-its-own-in-each-row": lambda x: x + 1e5 * x[..., :1],
    "scale-1e15": lambda x: x * 1e15,
    "small-enough-that-eps-matters": lambda x: x * 3e-3,
    "scale-1e-30": lambda x: x * 1e-30,
    "heavy-tails": lambda x: x / x.flip(-1),  # Cauchy
    "outliers": with_outliers,
    "constant-rows": with_constant_rows,
    "zero": torch.zeros_like,
}


@each_width
@pytest.mark.parametrize("kind", X_VALUES)
def test_values_of_x(kind, widths, family, device):
    data = draw(device, widths=widths)
    assert_accurate(data._replace(x=X_VALUES[kind](data.x)))


@each_width
@each_contraction
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("field", ["x", "mask"])
def test_non_finite_value_spreads_as_far_as_in_pytorch(field, value, n, widths, family, device):
    data = draw(device, n, 3, widths)
    # The two ends of the middle batch element, which lie next to the others in memory.
    getattr(data, field)[1].view(-1)[[0, -1]] = value
    y, want = custom_kernel(data), in_float64(data)
    finite = want.isfinite()
    assert y[[0, 2]].isfinite().all() and not y[1].isfinite().all()
    assert torch.equal(y.isfinite(), finite)
    assert tolerance_used(y[finite], want[finite]) <= 0.5


@pytest.mark.parametrize("name", ["norm.bias", "left_proj.weight", "right_gate.weight", "to_out.weight"])
def test_nan_in_a_weight_shows(name, family, device):
    data = draw(device, pick(gpu=N, interpreter=2))
    data.weights[name].view(-1)[1] = math.nan
    assert torch.equal(custom_kernel(data).isnan(), in_float64(data).isnan())


# Circumstances


@each_contraction
@pytest.mark.parametrize(
    "widths", pick(gpu=[NARROW, (384, 128), (128, 100), (100, 40)], interpreter=[NARROW]), ids=str
)
def test_nothing_depends_on_fresh_memory(widths, n, family, device):
    data = draw(device, n, pick(gpu=2, interpreter=1), widths)
    results = []
    for byte in (0x00, 0xFF, 0x7B):  # in any float: zero, NaN, and huge
        with fresh_memory_holding(byte) as poisoned:
            results.append(custom_kernel(data))
        assert len(poisoned) >= 3  # the product with the tables, the planes and the result
    assert_accurate(data, results[0])
    assert torch.equal(results[1], results[0]) and torch.equal(results[2], results[0])


@each_width
def test_repeats_give_the_same_bits(widths, family, device):
    data = draw(device, pick(gpu=301, interpreter=N), widths=widths)
    first = custom_kernel(data)
    assert_accurate(data, first)
    differing = torch.zeros((), dtype=torch.int64, device=device)
    for _ in range(pick(gpu=1000, interpreter=1)):
        y = custom_kernel(data)
        differing += (y.view(torch.int32) != first.view(torch.int32)).any()
        y.fill_(math.nan)  # The next result may get this memory, and must not find itself there.
    assert differing.item() == 0


@gpu
@each_contraction
def test_side_stream(n, family, device):
    data = draw(device, n)
    late = data.map(torch.zeros_like)
    stream = torch.cuda.Stream()
    custom_kernel(late)  # Planned on the default stream, which must not be remembered.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        custom_kernel(late)  # Allocating for a new stream may synchronise, so get that over with.
        torch.cuda._sleep(10**8)  # A kernel on any other stream would run before its input is there.
        for target, source in zip(late.tensors, data.tensors, strict=True):
            target.copy_(source)
        y = custom_kernel(late)
    stream.synchronize()
    assert_accurate(data, y)


def test_threads_that_all_make_their_first_call_at_once(family, device):
    # Two share a signature and two differ. On the GPU, the first pair uses cuBLAS and the second does not.
    lengths = pick(gpu=[CUBLAS_N, CUBLAS_N, OWN_N, 40], interpreter=[2, 2, 3, 1])
    inputs = [draw(device, n, seed=seed) for seed, n in enumerate(lengths)]
    streams = [torch.cuda.Stream() if device.type == "cuda" else None for _ in inputs]
    start = threading.Barrier(len(inputs))

    def work(data, stream):
        start.wait()
        if stream is None:
            return [custom_kernel(data)]
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            results = [custom_kernel(data) for _ in range(10)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(len(inputs)) as pool:
        for data, results in zip(inputs, list(pool.map(work, inputs, streams)), strict=True):
            assert_accurate(data, results[0])
            assert all(torch.equal(y, results[0]) for y in results[1:])


@gpu
@each_width
@each_contraction
def test_graph_replays_with_new_values(n, widths, family, device):
    data = draw(device, n, widths=widths)
    custom_kernel(data)  # Neither compiling nor starting cuBLAS can be captured.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # This also fails if the call ever waits for the GPU.
        y = custom_kernel(data)
    for seed, factor in ((1, 1e4), (2, 1)):  # No scale may have been fixed at capture.
        new = draw(device, n, widths=widths, seed=seed)
        scale(new.weights, {PROJECTIONS: factor})
        new.mask.mul_(1 / factor)
        for target, source in zip(data.tensors, new.tensors, strict=True):
            target.copy_(source)
        graph.replay()
        assert_accurate(new, y)


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_that_is_not_the_current_one(family, device):
    other = torch.device("cuda", (device.index + 1) % torch.cuda.device_count())
    for place in (device, other, other, device):
        data = draw(place)
        y = custom_kernel(data)
        assert y.device == place and torch.cuda.current_device() == device.index
        assert_accurate(data, y)


@gpu
def test_cublas_is_avoided_once_it_may_accumulate_in_float16(family, device, monkeypatch):
    data = draw(device, CUBLAS_N)
    calls, bmm = [], torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda *arguments, **options: calls.append(bmm(*arguments, **options)))
    custom_kernel(data)
    assert len(calls) == 1
    with setting(torch.backends.cuda.matmul, allow_fp16_accumulation=True):
        y = custom_kernel(data)
    assert len(calls) == 1
    assert_accurate(data, y)


def test_our_contraction_stands_in_for_torch_bmm_then(fastest_family, device, monkeypatch):
    monkeypatch.setattr(torch, "bmm", lambda *_, **__: pytest.fail("it was called"))
    data = draw(device)
    with contracting_by_bmm(), setting(torch.backends.cuda.matmul, allow_fp16_accumulation=True):
        y = custom_kernel(data)
    monkeypatch.undo()
    assert_accurate(data, y)


@pytest.mark.parametrize("mode", ["autocast", "no_grad", "inference_mode"])
def test_mode_of_pytorch(mode, family, device):
    data = draw(device)
    if mode == "autocast":
        context = torch.autocast(device.type, torch.bfloat16)
    else:  # The weights of a module ask for gradients even where none will be taken.
        data = data._replace(weights={name: torch.nn.Parameter(w) for name, w in data.weights.items()})
        context = getattr(torch, mode)()
    with context:
        y = custom_kernel(data)
    assert_accurate(data, y)


def assert_whole_and_working(data, original):
    assert all(map(torch.equal, data.tensors, original.tensors))
    assert_accurate(data)


@pytest.mark.parametrize("failing", range(3), ids=["product and tables", "planes", "result"])
def test_allocation_that_fails_in_the_first_call(failing, family, device):
    data = draw(device, pick(gpu=N, interpreter=2))
    original = data.map(torch.clone)
    allocations = []

    def fail_once(tensor, allocator):
        allocations.append(tensor.shape)
        if len(allocations) == failing + 1:
            raise torch.OutOfMemoryError("no room")

    with on_allocation(fail_once):
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            custom_kernel(data)
        assert_whole_and_working(data, original)


@gpu
def test_running_out_of_gpu_memory(family, device):
    data = draw(device, 301)  # Its planes take 50 MB or more.
    original = data.map(torch.clone)
    need_memory(1)  # This also empties the allocator's cache.
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**25) / total)
    ballast = []
    try:
        # The allocator may still have large gaps beside live tensors.
        with pytest.raises(torch.OutOfMemoryError):
            for _ in range(torch.cuda.memory_reserved() // 2**24 + 4):
                ballast.append(torch.empty(2**24, dtype=torch.uint8, device=device))
        del ballast[-2:]  # room for the product and its tables, but not for left and right
        with pytest.raises(torch.OutOfMemoryError):
            custom_kernel(data)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        ballast.clear()
    assert_whole_and_working(data, original)
