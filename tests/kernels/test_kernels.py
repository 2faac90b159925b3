"""Each pass against its twin in PyTorch. Buffers start as NaN, so whatever a pass fails to write shows."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import contraction
from inputs import Source, draw_fields, pick
from torch.nn.functional import layer_norm, linear, pad

from trimul.dispatch.decision import decide
from trimul.forward.whole import plan_whole, whole_schedule
from trimul.harness.measure import relative_error, tolerance_used
from trimul.kernels.configs import Finish, HopperContract, HopperFinish, HopperProject
from trimul.kernels.late_norm import launch_late_norm_pack
from trimul.kernels.rules.portable import portable_contract
from trimul.naive import naive_update
from trimul.problem.constants import TILE, Moment
from trimul.problem.sizes import Problem, Variant, round_up
from trimul.problem.tables import lay_out_tables, mask_splits, tables_buffer
from trimul.problem.weights import Weights
from trimul.runtime.launch import LaunchList
from trimul.runtime.support import Support

pytest.importorskip("triton")

from trimul.kernels.planner import plan_pass

BATCH = 2
N = pick(gpu=133, interpreter=3)
# As real models have it. The large eps would show one that was not passed on.
MODEL = Variant(incoming=True, gate_last=True, eps=0.1)
CASES = pick(
    gpu={
        "gate-recomputed": (128, 128, Variant()),
        "gate-stored": (384, 128, Variant()),
        "model-gate-recomputed": (128, 128, MODEL),
        "gate-stored-weights-not-resident": (384, 256, Variant()),
        "gate-recomputed-for-a-wide-product": (128, 256, Variant()),
        "model-odd-count-of-stored-gates": (192, 100, MODEL),
        "model-weights-not-resident": (256, 256, MODEL),
        "model-smem-blocks": (384, 384, MODEL),
        "smem-blocks-in-the-projection": (512, 128, Variant()),
        "tiled-odd-count-of-stored-gates": (400, 150, Variant()),
        "model-tiled": (400, 150, MODEL),
    },
    interpreter={
        "padded": (40, 24, Variant()),
        "model-gate-recomputed": (72, 24, MODEL),
        "tiled-odd-count-of-stored-gates": (130, 130, Variant()),
        "model-tiled": (136, 72, MODEL),
    },
)


def assert_close(got, want, share=2**-9):
    """By default within a few roundings to float16 of the largest value."""
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=share * want.abs().max().item())


def run(steps, device, **tensors):
    """One pass alone. A step serves only one launch list, so each is run once."""
    LaunchList(steps, list(tensors), {}, (), device)(*tensors.values())


def read_tables(problem, buffer):
    shapes = {
        "input_affine": (2, problem.padded_dim),
        "projection": (problem.projection_rows, problem.padded_dim),
        "bias": (problem.projection_rows,),
        "output": (problem.padded_dim, problem.padded_hidden),
        "output_affine": (2, problem.padded_dim),
        "product_affine": (5, problem.padded_hidden),
        "mask": (problem.batch, problem.n, round_up(problem.n, TILE)),
        "mask_amax": (problem.batch, mask_splits(problem)),
        "mask_scale": (problem.batch,),
        "next_tile": (),
    }
    pointers = lay_out_tables(problem)._asdict()
    return SimpleNamespace(
        **{name: pointers[name].view(buffer)[: math.prod(to)].view(to) for name, to in shapes.items()}
    )


def new_planes(problem, layout, device):
    """A buffer of NaN, and a view of it as [batch, n, padded n, channel]."""
    buffer = torch.full((layout.elements,), math.nan, dtype=problem.plane_dtype, device=device)
    rows = buffer.as_strided(layout.shape, layout.strides)[: problem.n]
    return buffer, rows.unflatten(2, (problem.batch, -1)).permute(2, 0, 3, 1)


def split_rows(problem, packed):
    """Rows in the packed projection's order, as (left, left gate, right, right gate, output gate)."""
    boundary = 4 * problem.padded_hidden
    runs = packed[:boundary].unflatten(0, (2, -1, 2, TILE))
    return *(runs[side, :, part].flatten(0, 1) for side in (0, 1) for part in (0, 1)), packed[boundary:]


def new_normed(problem, device):
    """The first norm's buffer, of NaN, and a view of it as [batch, n, padded n, channel]."""
    buffer = torch.full(
        (problem.tiles * TILE * problem.padded_dim,), math.nan, dtype=problem.operand, device=device
    )
    return buffer, buffer.view(problem.batch, problem.n, -1, problem.padded_dim)


def norm_twin(problem, tables, x):
    affine = tables.input_affine[:, : problem.dim].double()
    return layer_norm(x.double(), (problem.dim,), *affine, problem.variant.eps)


def project_twin(problem, tables, x):
    """Left and right before the mask, and the output gate, from the packed weights."""
    normed = norm_twin(problem, tables, x)
    weights = split_rows(problem, tables.projection[:, : problem.dim].double())
    biases = split_rows(problem, tables.bias.double())
    left, left_gate, right, right_gate, gate = (
        linear(normed, weight, bias) for weight, bias in zip(weights, biases, strict=True)
    )
    return left / (1 + left_gate.exp2()), right / (1 + right_gate.exp2()), 2**15 / (1 + gate.exp2())


def finish_twin(problem, weights, z, gate):
    w = Weights._make(None if weight is None else weight.double() for weight in weights)
    z = layer_norm(z, (problem.hidden,), w.out_norm_weight, w.out_norm_bias, problem.variant.eps)
    gate = gate.double() / 2**15
    return linear(z, w.out, w.out_bias) * gate if problem.variant.gate_last else linear(z * gate, w.out)


@pytest.fixture(params=CASES)
def call(request, family, device):
    """A planned call whose weights have been packed."""
    dim, hidden, variant = CASES[request.param]
    source = Source(device=device)
    gates = dim if variant.gate_last else hidden
    x = source.normal(BATCH, N, N, dim)
    weights = Weights(**draw_fields(source, dim, hidden, gates, biases=variant.gate_last))
    mask = source.normal(BATCH, N, N).clamp(0, 1)
    mask[0, 0, 0] = 1
    mask[-1, -1, -1] = -3  # This element's scale is then 4, which only the last share of the mask can tell.
    decision = decide(x, mask, weights, variant)
    problem, kernels = decision.problem, decision.kernels
    assert problem.stores_normed or "tiled" not in request.param
    on_hopper = family == "hopper" and "tiled" not in request.param
    assert isinstance(kernels.project, HopperProject) == on_hopper
    assert isinstance(kernels.finish, HopperFinish) == (on_hopper and hidden % 64 == 0)
    buffer = torch.full(tables_buffer(problem).shape, 0xFF, dtype=torch.uint8, device=device)
    pack = plan_pass(kernels.pack, problem, mask.stride(), False)
    late = torch.full((dim + len(Moment) * problem.tiles * TILE,), math.nan, device=device)
    handed_on = {"late norm": late}
    run(pack, device, **weights._asdict(), x=x, mask=mask, tables=buffer)
    if problem.late_norm:
        torch.cuda.synchronize()  # In a call the projection lies between them, and waits.
        run([launch_late_norm_pack(problem)], device, **weights._asdict(), tables=buffer, **handed_on)
    return SimpleNamespace(
        problem=problem,
        kernels=kernels,
        project=plan_pass(kernels.project, problem, "planes"),
        x=x,
        mask=mask,
        weights=weights,
        buffer=buffer,
        tables=read_tables(problem, buffer),
        handed_on=handed_on,
        row_sums=late[:dim],
        moments=late[dim:].view(len(Moment), BATCH, N, -1, 1)[:, :, :, :N],
        normal=source.normal,
    )


def folded(weights, name):
    """A projection of the normalised x, with its bias as one more column."""
    weight, bias = getattr(weights, name).double(), getattr(weights, f"{name}_bias")
    offset = (weight * weights.norm_bias).sum(1) + (0 if bias is None else bias)
    return torch.cat([weight * weights.norm_weight, offset[:, None]], 1)


def packed_projections(call):
    """The same from the packed norm and projections, without their padding, which must be zeros."""
    problem, tables = call.problem, call.tables
    assert not tables.projection[:, problem.dim :].any()
    assert not tables.input_affine[:, problem.dim :].any()
    weight, (gamma, beta) = (
        tables.projection[:, : problem.dim].double(),
        tables.input_affine[:, : problem.dim],
    )
    rows = torch.cat([weight * gamma, (tables.bias + weight @ beta.double())[:, None]], 1)
    parts = {}
    for name, part in zip(Weights._fields[2:7], split_rows(problem, rows), strict=True):
        used = len(getattr(call.weights, name))
        assert not part[used:].any()
        parts[name] = part[:used]
    return parts


def test_pack_keeps_the_first_norm_and_the_projections_equivalent(call):
    def assert_same(name, got, want):
        """Each weight is rounded once, and the bias sums those."""
        torch.testing.assert_close(got[:, :-1], want[:, :-1], rtol=2**-10, atol=1e-5)
        terms = (getattr(call.weights, name) * call.weights.norm_bias).abs().sum(1)
        assert ((got - want)[:, -1].abs() <= 2**-10 * terms + 1e-5).all()

    packed = packed_projections(call)
    for name in ("left_gate", "right_gate", "out_gate"):
        assert_same(name, packed[name], folded(call.weights, name) / -math.log(2))
    scales = []
    for name in ("left", "right"):
        want = folded(call.weights, name)
        scales.append(2 ** (want.norm(dim=1) / packed[name].norm(dim=1)).log2().round())
        assert_same(name, packed[name] * scales[-1][:, None], want)
    want = torch.stack([math.prod(scales), *scales]).float()
    torch.testing.assert_close(call.tables.product_affine[[0, 3, 4], : call.problem.hidden], want)


def test_pack_scales_so_that_the_product_nearly_fills_float16_at_worst(call):
    packed = packed_projections(call)
    worst = call.problem.n
    for name in ("left", "right"):
        value, gate = packed[name], packed[f"{name}_gate"]
        reach, gate_reach = (math.sqrt(call.problem.dim) * rows[:, :-1].norm(dim=1) for rows in (value, gate))
        worst = worst * (value[:, -1].abs() + reach) / (1 + (gate[:, -1] - gate_reach).exp2())
    assert worst.max() <= 2**15
    assert worst.min() >= 2**12  # Rounding each side's scale up to a power of two may cost a bit.


def assert_packed_for_a_late_norm(call):
    """The sums take the weights as they were rounded."""
    tables, weights = call.tables, call.weights
    scale, bias = 2**15 * tables.output_affine.double()
    folded_out = tables.output.double() * scale[:, None] / tables.product_affine[0]
    assert_close(folded_out, weights.out * weights.out_norm_weight)
    assert_close(2**15 * call.row_sums, folded_out.sum(1), 2**-18)
    shift = (weights.out_norm_bias / weights.out_norm_weight).double()
    assert_close(bias, weights.out_bias + folded_out @ shift, 2**-16)


def test_pack_keeps_the_second_norm_and_the_output_projection_equivalent(call):
    dim, hidden, tables, weights = call.problem.dim, call.problem.hidden, call.tables, call.weights
    if call.problem.late_norm:
        return assert_packed_for_a_late_norm(call)
    out = (tables.output.float() * tables.output_affine[0, :, None])[:dim, :hidden]
    out = 2**15 * out  # which the output gate brings
    for row, vector in ((1, weights.out_norm_weight), (2, weights.out_norm_bias)):
        got = out * tables.product_affine[row, :hidden]
        torch.testing.assert_close(got, weights.out * vector, rtol=2**-10, atol=1e-6)
    if call.problem.variant.gate_last:
        torch.testing.assert_close(2**15 * tables.output_affine[1, :dim], weights.out_bias)
    assert not tables.output[dim:].any() and not tables.output[:, hidden:].any()


def test_pack_pads_the_mask_and_finds_its_amax(call):
    assert torch.equal(call.tables.mask, pad(call.mask, (0, -N % TILE)))
    assert call.tables.mask_amax.amax(1).tolist() == [1, 3]


def test_project(call, device):
    problem = call.problem
    buffer, planes = new_planes(problem, problem.planes, device)
    normed_buffer, normed = new_normed(problem, device)
    run(
        call.project,
        device,
        x=call.x,
        tables=call.buffer,
        planes=buffer,
        normed=normed_buffer,
        **call.weights._asdict(),
        **call.handed_on,
    )
    if problem.late_norm:
        pivot, rstd, shift = call.moments
        standardised = layer_norm(call.x.double(), (problem.dim,), eps=problem.variant.eps)
        assert_close((call.x - pivot) * rstd + shift, standardised, 2**-18)
    if problem.stores_normed:
        assert_close(normed[:, :, :N, : problem.dim], norm_twin(problem, call.tables, call.x))
        assert not normed[..., problem.dim :].any()

    left, right, gate = project_twin(problem, call.tables, call.x)
    operands = 2 * problem.padded_hidden
    assert call.tables.mask_scale.tolist() == [1, 4]
    assert call.tables.next_tile == 0 or not isinstance(call.kernels.finish, HopperFinish)
    keep = call.mask / call.tables.mask_scale[:, None, None]
    assert_close(planes[:, :, :N, :operands], torch.cat([left, right], -1) * keep[..., None])
    assert not planes[:, :, N:, :operands].any()  # The contraction sums over the padding.
    if problem.recompute_gate:
        assert planes.shape[-1] == operands
    else:
        assert_close(planes[:, :, :N, operands : operands + problem.gates], gate[..., : problem.gates])


def test_finish(call, device):
    check_finish(call, call.kernels.finish, device)
    if type(call.kernels.finish) is Finish and call.problem.recompute_gate:  # An A100 takes several steps.
        check_finish(call, replace(call.kernels.finish, outputs=32), device)


def check_finish(call, config, device):
    problem = call.problem
    product_buffer, product = new_planes(problem, problem.product, device)
    # In true units z is then about as large as the root of MODEL's eps, so a wrong scale shows too.
    call.tables.mask_scale.copy_(torch.tensor([2, 4]))
    scale = (
        call.tables.mask_scale.view(-1, 1, 1, 1) ** 2
        * call.tables.product_affine[0, : problem.hidden].double()
    )
    product[:, :, :N] = 0.3 * call.normal(BATCH, N, N, problem.hidden) / scale
    call.tables.next_tile.zero_()
    stored, planes = new_planes(problem, problem.planes, device)
    normed_buffer, normed = new_normed(problem, device)
    normed[:, :, :N] = pad(norm_twin(problem, call.tables, call.x), (0, -problem.dim % TILE))
    if problem.recompute_gate:
        gate = project_twin(problem, call.tables, call.x)[2][..., : problem.gates]
    else:
        gate = planes[:, :, :N, 2 * problem.padded_hidden :][..., : problem.gates]
        gate.copy_(2**15 * call.normal(*gate.shape).sigmoid())
    variance, mean = torch.var_mean(call.x, -1, correction=0, keepdim=True)
    rstd = (variance + problem.variant.eps).rsqrt()
    call.moments.copy_(torch.stack([mean + 1, rstd, rstd]))
    y = torch.full_like(call.x, math.nan)
    sources = dict(x=call.x, planes=stored, normed=normed_buffer, tables=call.buffer, **call.handed_on)
    run(plan_pass(config, problem, "planes"), device, product=product_buffer, y=y, **sources)
    assert_close(y, finish_twin(problem, call.weights, product[:, :, :N] * scale, gate))


def test_the_passes_together_give_the_formula(call):
    want = naive_update(call.x.double(), call.mask, call.weights, call.problem.variant)
    launches = plan_whole(call.problem, call.kernels, call.x, call.mask.stride())
    (y,) = launches(call.x, call.mask, *call.weights)
    assert tolerance_used(y, want) <= 0.5


@pytest.mark.parametrize("incoming", [False, True], ids=["outgoing", "incoming"])
@pytest.mark.parametrize("library", ["triton", "cublas", pytest.param("hopper", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("batch", "n"),
    [
        (2, 1),  # a single term
        (1, 64),  # no padding at all
        (2, 67),  # several tiles and steps, the last ragged
        (2, 131),  # the larger tiles, whose last reaches past the padding
        pytest.param(1, 1001, marks=pytest.mark.gpu),  # many more steps than the pipeline has stages
        pytest.param(1, 2049, marks=pytest.mark.gpu),  # the layout that keeps each plane whole
    ],
)
@pytest.mark.parametrize(
    "output", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str
)
def test_contract(batch, n, library, incoming, output, device, fastest_family):
    if library == "hopper" and (fastest_family != "hopper" or n > 2048):
        pytest.skip("needs a Hopper GPU, and planes that keep a row's channels together")
    hidden = 3
    # With recompute_gate there are no planes for the gate, which saves memory.
    problem = Problem(
        batch, n, 64, hidden, torch.float32, Variant(incoming, output=output), recompute_gate=True
    )
    buffer, planes = new_planes(problem, problem.planes, device)
    left, right = Source().normal(2, batch, n, n, hidden).to(device, problem.plane_dtype)
    for first, operand in ((0, left), (problem.padded_hidden, right)):
        planes[..., first : first + hidden] = pad(operand, (0, 0, 0, -n % TILE))
    product_buffer, product = new_planes(problem, problem.product, device)

    config = contraction(
        portable_contract(problem, Support("portable"), problem.operand, 128), library == "cublas"
    )
    if library == "hopper":
        config = HopperContract(num_sms=4)  # so few that each takes several tiles
    (block,) = whole_schedule(problem).blocks
    run(plan_pass(config, block.gemm), device, planes=buffer, product=product_buffer)

    equation = "bkih,bkjh->bijh" if incoming else "bikh,bjkh->bijh"
    want = torch.einsum(equation, left.double(), right.double())
    assert_close(product[:, :, :n], want, 2**-8 if output == torch.bfloat16 else 2**-9)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "hidden", "dtype"),
    [
        (64, 128, torch.bfloat16),
        (128, 128, torch.float32),  # x stays in the ring to be added, two stages to a block
        (192, 192, torch.float16),  # the last stage of each row of weights is half empty
        (256, 256, torch.bfloat16),  # x comes again among the weights
        (256, 256, torch.float32),
        (320, 64, torch.bfloat16),
        (64, 320, torch.bfloat16),  # one block of the result
        (384, 384, torch.bfloat16),  # part of the product waits in shared memory
        (448, 192, torch.float32),  # part of x waits there in the projection
        (512, 512, torch.bfloat16),  # the shortest ring
    ],
    ids=str,
)
def test_the_hopper_finish_adds_at_every_width(dim, hidden, dtype, use_family, device):
    use_family("hopper")
    source = Source(device=device)
    weights = Weights(**draw_fields(source, dim, hidden, dim, biases=True))
    for batch, n in ((1, 5), (3, 150)):  # fewer tiles than SMs, and several for each
        x, mask = source.normal(batch, n, n, dim).to(dtype), source.normal(batch, n, n).clamp(0, 1)
        variant = MODEL._replace(output=dtype, residual=True, in_place=True)
        want = x + naive_update(x.double(), mask, weights, variant)
        decision = decide(x, mask, weights, variant)
        assert isinstance(decision.kernels.finish, HopperFinish)
        (y,) = plan_whole(decision.problem, decision.kernels, x, mask.stride())(x, mask, *weights)
        assert y is x and relative_error(y, want) <= (4.3e-3 if dtype == torch.bfloat16 else 1e-3)
