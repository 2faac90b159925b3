"""`residual` and `dropout_mask` without gradients, against the formula in float64."""

import io
import itertools

import pytest
import torch
from inputs import (
    LAYOUTS,
    ODD,
    RESIDENT,
    RING,
    STORED,
    TILED,
    Form,
    normal,
    pick,
    random_dropout,
    random_mask,
    random_weights,
    randomise,
)
from model_helpers import BOUNDS, DIRECTIONS, IEEE_BOUND, Recorder, formula, relative_error, short, weights_of
from paths import Outline, assert_path

from trimul import TriangleMultiplication, explain
from trimul import triangle_multiplicative_update as update
from trimul.dispatch import workspace
from trimul.dispatch.cache import PLANS
from trimul.forward.chunked import Division

F32, F16, BF16, F64 = torch.float32, torch.float16, torch.bfloat16, torch.float64
N = pick(gpu=133, interpreter=3)
SMALL = Form(21, 12, F32, True)
USUAL = pick(gpu=RESIDENT, interpreter=SMALL)
SHAPES = {  # by B, N and C
    "boltz": "BN11",
    "columns": "B1N1",
    "openfold": "B1NC",
    "esmfold": "BN1C",
    "whole": "BNNC",
    "unbatched": "NNC",
    "channels": "C",
    "scalar": "",
}


class Call:
    def __init__(self, device="cpu", shape="B1NC", form=USUAL, n=N, batch=(2,), direction="outgoing"):
        self.x = normal(*batch, n, n, form.dim, device=device).to(form.dtype)
        self.arguments = random_weights(
            form.dim, form.hidden, bias=form.bias, device=device, dtype=form.dtype
        )
        self.arguments |= {"direction": direction, "mask": random_mask(*batch, n, n, device=device)}
        sizes = {"B": batch, "N": (n,), "C": (form.dim,), "1": (1,)}
        self.shape = [size for axis in shape for size in sizes[axis]]
        self.dropout = random_dropout(*self.shape, 2, device=device, dtype=form.dtype)[..., 1].contiguous()
        if not shape:
            self.dropout.fill_(1.5)

    def __call__(self, function=update, **options):
        return function(self.x, **self.arguments | {"residual": True, "dropout_mask": self.dropout} | options)

    def check(self, bound=None, **options):
        before, dropout = self.x.clone(), options.get("dropout_mask", self.dropout)
        expected = formula(before, **self.arguments) * (1 if dropout is None else dropout)
        y = self(**options)
        assert y is self.x if options.get("add_to_input") else torch.equal(self.x, before)
        assert y is self.x or y.is_contiguous()
        if options.get("residual", True) or options.get("add_to_input"):
            # x would hide the update's error, unless rounding the sum outweighs it.
            hidden = before.double() * (y.element_size() > 2)
            y, expected = y - hidden, expected + before - hidden
        assert relative_error(y, expected) <= (bound or BOUNDS[before.dtype])


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_mask(device, family, shape):
    Call(device, SHAPES[shape]).check()


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_mask_in_plain_pytorch(plain, shape):
    Call(shape=SHAPES[shape], form=SMALL, n=3).check(IEEE_BOUND)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_either_works_alone(device, family, direction):
    call = Call(device, direction=direction, batch=())
    call.check(residual=False)
    call.check(dropout_mask=None)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["boltz", "openfold"])
@pytest.mark.parametrize("form", [RING, STORED, ODD, Form(256, 256, BF16, False)], ids=str)
def test_each_kind_of_finish(device, fastest_family, form, shape):
    claims = {"finish": "portable"} if form in (STORED, ODD) else {"late_norm": True}
    assert_path(Outline(*form, n=N), "hopper", **claims)
    Call(device, SHAPES[shape], form).check(2 * BOUNDS[form.dtype] if form == ODD else None)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("shape", ["whole", "unbatched", "esmfold"])
def test_the_wide_finish_finds_the_mask_for_each_block_of_a_bounded_call(
    device, use_family, shape, direction
):
    use_family("hopper")
    call = Call(device, SHAPES[shape], RING, n=200, direction=direction)
    assert_path(Outline(*RING, n=200), "hopper", late_norm=True)
    bound = 2**25
    assert "one operand whole" in call(explain, max_workspace_bytes=bound)
    call.check()
    call.check(max_workspace_bytes=bound)


@pytest.mark.gpu
def test_a_mask_and_a_residual_that_fill_the_widest_finishs_ring(device, use_family):
    use_family("hopper")
    form = Form(512, 512, F32, False)
    assert_path(Outline(*form, n=N), "hopper", late_norm=True, finish_stages=4)
    Call(device, form=form).check()


@pytest.mark.parametrize("shape", ["boltz", "whole"])
def test_the_tiled_finish(device, fastest_family, shape):
    form = TILED._replace(hidden=72)
    assert_path(Outline(*form, n=N), fastest_family, tiled=True)
    Call(device, SHAPES[shape], form).check()


@pytest.mark.parametrize("layout", [*LAYOUTS, lambda mask: mask.expand(2, N, N, -1)])
def test_a_mask_in_any_layout(device, fastest_family, layout):
    call = Call(device)
    expected = call()
    assert torch.equal(call(dropout_mask=layout(call.dropout)), expected)


def test_a_mask_that_only_some_of_the_batchs_axes_share(device, fastest_family):
    call = Call(device, batch=(2, 2))
    call.check(dropout_mask=call.dropout[:, :1])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64], ids=short)
def test_a_mask_of_whole_numbers(device, fastest_family, dtype):
    call = Call(device, "BN11", batch=(1,))
    call.check(dropout_mask=call.dropout.to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "dtype", "warpgroups"), [(128, F16, 2), (64, torch.int16, 1)])
def test_a_mask_of_16_bits_keeps_its_channels_in_order(device, use_family, width, dtype, warpgroups):
    """The Hopper finish loads such a mask in another layout, and shuffles it."""
    use_family("hopper")
    form = Form(width, width, BF16, False)
    result = torch.promote_types(BF16, dtype)
    assert_path(Outline(*form._replace(dtype=result), n=N), "hopper", finish_warpgroups=warpgroups)
    call = Call(device, "B1NC", form)
    call.check(dropout_mask=call.dropout.to(dtype))


def test_a_new_mask_of_the_same_shape_is_read(device, fastest_family):
    call = Call(device, "BN11", batch=(1,))
    call.check()
    call.dropout.mul_(-2)
    call.check()


def test_dropped_positions_keep_x_exactly(device, family):
    call = Call(device, batch=(1,))
    dropped = (call.dropout == 0).expand_as(call.x)
    assert dropped.any() and torch.equal(call()[dropped], call.x[dropped])


@pytest.mark.parametrize("autocast", [None, BF16, F16], ids=short)
@pytest.mark.parametrize("dtype", [F32, BF16, F16, F64], ids=short)
def test_the_result_has_the_dtype_that_pytorch_gives(plain, dtype, autocast):
    call = Call(form=SMALL._replace(dtype=dtype), n=2)
    masks = [call.dropout.to(kind) for kind in (F32, BF16, F16, F64, torch.bool, torch.int32)]
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        alone = call(residual=False, dropout_mask=None)
        for dropout, residual in itertools.product(
            [*masks, torch.tensor(2.0, dtype=F64), None], (False, True)
        ):
            product = alone if dropout is None else dropout * alone
            expected = call.x + product if residual else product
            assert call(residual=residual, dropout_mask=dropout).dtype == expected.dtype


@pytest.mark.parametrize("add", [False, True], ids=["new", "in place"])
def test_under_autocast_the_planes_are_bfloat16_and_the_sum_is_float32(device, family, add):
    call = Call(device, "BN11", USUAL._replace(dtype=F32), batch=(1,))
    with torch.autocast(device.type, BF16):
        assert "a bfloat16 contraction" in call(explain, add_to_input=add)
        call.check(BOUNDS[BF16], add_to_input=add)
        call.x += 1000  # bfloat16 would lose most of the update beside this.
        call.check(BOUNDS[BF16], add_to_input=add)


def test_a_float32_mask_widens_a_bfloat16_result(device, family):
    call = Call(device, "BN11", USUAL._replace(dtype=BF16), batch=(1,))
    assert call(dropout_mask=call.dropout.float()).dtype == F32
    call.check(dropout_mask=call.dropout.float())


@pytest.mark.gpu
def test_ieee(device, fastest_family):
    Call(device, form=SMALL).check(IEEE_BOUND, precision="ieee")


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0)])
def test_an_empty_x(shape):
    call = Call(form=SMALL, n=shape[1], batch=shape[:1])
    assert call().shape == call.x.shape


def test_the_module_takes_them(plain):
    layer, x, dropout = (
        randomise(TriangleMultiplication(8, 6)),
        normal(2, 3, 3, 8),
        random_dropout(2, 3, 1, 1),
    )
    expected = x + dropout * formula(x, **weights_of(layer))
    assert relative_error(layer(x, residual=True, dropout_mask=dropout), expected) <= IEEE_BOUND


# In place, and in bounded memory


@pytest.fixture(params=["kernels", "pytorch"])
def path(request):
    request.getfixturevalue("fastest_family" if request.param == "kernels" else "plain")


@pytest.mark.parametrize("residual", [False, True])
def test_in_place(device, path, residual):
    Call(device, batch=(1,)).check(add_to_input=True, residual=residual)


@pytest.mark.parametrize("bound", [None, 2**40])
def test_a_mask_that_lies_within_x_is_read_before_x_is_written(device, path, bound):
    call = Call(device, batch=(1,))
    call.check(add_to_input=True, dropout_mask=call.x[:, :1], max_workspace_bytes=bound)


@pytest.mark.parametrize(
    ("direction", "shape", "lines", "add"),
    [
        ("outgoing", "BN11", True, True),
        ("incoming", "B1NC", True, False),
        ("incoming", "NN1", True, True),
        ("outgoing", "B1NC", False, True),
    ],
)
def test_in_blocks_and_in_groups_of_the_batch(device, path, monkeypatch, direction, shape, lines, add):
    lines = pick(gpu=64, interpreter=2) * lines
    monkeypatch.setattr(workspace, "divide", lambda *arguments: Division(1 if lines else 2, lines))
    monkeypatch.setattr(workspace, "pytorch_lines", lambda *arguments: lines or N)
    PLANS.clear()
    Call(device, shape, batch=(2 if lines else 3,), direction=direction).check(
        add_to_input=add, max_workspace_bytes=2**39
    )
    PLANS.clear()


def test_a_copy_of_the_mask_counts_against_the_bound(device, fastest_family):
    call = Call(device, "BNNC")

    def least(dropout):
        with pytest.raises(ValueError, match="expected at least") as refusal:
            call(dropout_mask=dropout, max_workspace_bytes=0)
        return int(str(refusal.value).split()[-4])

    for layout in LAYOUTS:
        assert least(layout(call.dropout)) >= least(call.dropout) + call.dropout.nbytes


# Refusals


@pytest.mark.parametrize("function", [update, explain])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_mask": 0.25}, TypeError, "dropout_mask is float"),
        ({"dropout_mask": torch.ones(2, 3, 3)}, ValueError, r"dropout_mask has shape \(2, 3, 3\); .*3, 21\)"),
        ({"dropout_mask": torch.ones(1, 2, 3, 1, 1)}, ValueError, "dropout_mask has shape"),
        ({"dropout_mask": torch.ones(21, dtype=torch.cfloat)}, TypeError, "dropout_mask has dtype"),
        ({"dropout_mask": torch.ones(21).to(torch.float8_e5m2)}, TypeError, "dropout_mask has dtype"),
        ({"dropout_mask": torch.ones(21, device="meta")}, ValueError, "dropout_mask is on meta"),
        ({"dropout_mask": torch.ones(21).to_sparse()}, TypeError, "dropout_mask is a sparse"),
        ({"dropout_mask": torch.ones(21, requires_grad=True), "add_to_input": True}, ValueError, "autograd"),
        ({"residual": torch.ones(21)}, TypeError, "residual is Tensor; expected True"),
        ({"residual": 1}, TypeError, "residual is int"),
    ],
)
def test_a_bad_argument_is_refused_by_name(no_launches, function, options, error, message):
    call = Call(form=SMALL, n=3)
    before = call.x.clone()
    with pytest.raises(error, match=message):
        call(function, **options)
    assert torch.equal(call.x, before)


def test_a_bad_mask_is_refused_after_a_good_one(plain):
    call = Call(form=SMALL, n=3)
    call()
    with pytest.raises(ValueError, match="dropout_mask has shape"):
        call(dropout_mask=call.dropout[..., :2])


def test_a_sharded_mask_needs_a_sharded_x(sharded):
    call = Call(shape="NN1", form=SMALL, n=3)
    with pytest.raises(TypeError, match="dropout_mask is a DTensor, and x is not"):
        call(dropout_mask=sharded(call.dropout))


def test_a_mask_whose_values_are_not_in_memory_is_still_right(device, families):
    call = Call(device, batch=(1,))
    negated = torch._neg_view(call.dropout)
    assert call(explain, dropout_mask=negated).startswith("plain PyTorch")
    call.check(dropout_mask=negated)


def test_explain_says_what_is_fused(device, fastest_family, no_launches):
    call = Call(device)
    assert "the finish multiplies by the dropout mask and adds x" in call(explain)
    assert "the finish adds x" in call(explain, dropout_mask=None)
    assert "fused" not in call(explain, dropout_mask=None, residual=False)


# Tracing


class Block(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layer, self.options = randomise(TriangleMultiplication(8, 6)).requires_grad_(False), options

    def forward(self, x, dropout):
        return self.layer(x, residual=True, dropout_mask=dropout, **self.options)


OPTIONS = [{}, {"add_to_input": True}, {"max_workspace_bytes": 2**30, "add_to_input": True}]


def block_inputs(n):
    return normal(2, n, n, 8), random_dropout(2, 1, n, 8)


def assert_like_eager(traced, block, n):
    got, expected = traced(*block_inputs(n)), block(*block_inputs(n))
    assert got.dtype == expected.dtype and torch.equal(got, expected)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_compiles_once_for_every_length(plain, options):
    block, backend = Block(**options), Recorder()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    with torch.autocast("cpu", BF16):
        for n in (3, 5):
            assert_like_eager(compiled, block, n)
    assert backend.updates() == [1]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_an_exported_program_is_saved_and_takes_other_lengths(plain, options):
    block, n, file = Block(**options), torch.export.Dim("n"), io.BytesIO()
    program = torch.export.export(block, block_inputs(3), dynamic_shapes=({1: n, 2: n}, {2: n}))
    torch.export.save(program, file)
    assert_like_eager(torch.export.load(io.BytesIO(file.getvalue())).module(), block, 5)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_trace_is_saved_and_takes_other_lengths(plain, options):
    block, file = Block(**options), io.BytesIO()
    torch.jit.save(torch.jit.trace(block, block_inputs(3), check_trace=False), file)
    assert_like_eager(torch.jit.load(io.BytesIO(file.getvalue())), block, 5)


def test_vmap_over_the_masks_alone(plain):
    block, (x, dropout) = Block(), block_inputs(3)
    masks = torch.stack([dropout, 1 - dropout])
    expected = torch.stack([block(x, mask) for mask in masks])
    assert relative_error(torch.vmap(block, (None, 0))(x, masks), expected) <= IEEE_BOUND


@pytest.mark.gpu
def test_a_cuda_graph_reads_new_masks(device, family):
    call, graph = Call(device), torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        y = call()
    call.dropout.copy_(call.dropout.flip(-2))
    graph.replay()
    assert torch.equal(y, call())
