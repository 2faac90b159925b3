"""add_to_input and max_workspace_bytes, on the kernels and on plain PyTorch."""

import functools
import gc
import itertools
import re

import pytest
import torch
from allocations import on_allocation
from helpers import contracting_by_bmm
from inputs import (
    CUBLAS_N,
    GPU_FORMS,
    HOPPER_N,
    LAYOUTS,
    ODD,
    RESIDENT,
    RING,
    STORED,
    TILED,
    Form,
    normal,
    pick,
    random_mask,
    random_weights,
    strided,
)
from model_helpers import BOUNDS, DIRECTIONS, IEEE_BOUND, formula, relative_error
from paths import GPUS, Outline, assert_path, decision_for, path_of

from trimul import explain, triangle_multiplicative_update
from trimul.dispatch import workspace
from trimul.dispatch.cache import PLANS
from trimul.forward import chunked
from trimul.forward.chunked import Division
from trimul.kernels.rules.choose import choose_kernels
from trimul.problem.constants import TILE
from trimul.problem.sizes import Problem, Variant
from trimul.runtime import launch
from trimul.runtime.support import find_support

pytest.importorskip("triton")

USUAL = pick(gpu=RESIDENT, interpreter=ODD)
FORMS = pick(gpu=GPU_FORMS, interpreter=[ODD, TILED])
N = pick(gpu=CUBLAS_N, interpreter=5)
LINES = pick(gpu=TILE, interpreter=2)  # The interpreter needs no alignment, so it can have short blocks.
AMPLE = 2**40

each_direction = pytest.mark.parametrize("direction", DIRECTIONS)
each_form = pytest.mark.parametrize("form", FORMS, ids=str)
each_contraction = pytest.mark.parametrize("n", pick(gpu=[HOPPER_N, CUBLAS_N], interpreter=[N]))
with_and_without_adding = pytest.mark.parametrize("add", [False, True], ids=["update", "add"])


class Call:
    def __init__(self, device, direction="outgoing", form=USUAL, n=N, batch=(), **options):
        self.direction, self.options = direction, options
        self.x = normal(*batch, n, n, form.dim, device=device).to(form.dtype)
        self.mask = random_mask(*batch, n, n, device=device, dtype=torch.bool)
        self.weights = random_weights(form.dim, form.hidden, bias=form.bias, device=device, dtype=form.dtype)

    def __call__(self, add=False, bound=None):
        options = self.options | {"add_to_input": add, "max_workspace_bytes": bound}
        return triangle_multiplicative_update(self.x, self.direction, self.mask, **self.weights, **options)

    def check(self, add, bound, tolerance=None):
        before = self.x.clone()
        expected = formula(before, self.direction, self.mask, **self.weights)
        y = self(add, bound)
        assert y is self.x if add else y.is_contiguous() and torch.equal(self.x, before)
        tolerance = tolerance or 2 * BOUNDS[y.dtype]  # A norm over few channels magnifies rounding.
        assert relative_error(y, expected + before if add else expected) < tolerance
        return y

    def smallest_bound(self, add):
        with pytest.raises(ValueError, match=r"^max_workspace_bytes is 0; expected at least \d+") as refusal:
            self(add, 0)
        return int(re.search(r"at least (\d+)", str(refusal.value))[1])


@pytest.fixture(params=["kernels", "pytorch"])
def path(request):
    request.getfixturevalue("fastest_family" if request.param == "kernels" else "plain")
    return request.param


@pytest.fixture
def divide(monkeypatch):
    """A function that fixes how bounded calls are divided, whatever their bound."""

    def use(group=1, lines=LINES):
        monkeypatch.setattr(workspace, "divide", lambda *arguments: Division(group, lines))
        monkeypatch.setattr(workspace, "pytorch_lines", lambda *arguments: lines or N)
        PLANS.clear()

    yield use
    PLANS.clear()


def extra_bytes(call, device):
    """The most that a call allocates at once, and its result."""
    call()  # cuBLAS allocates a workspace of its own on first use, and keeps it.
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = call()
        return torch.cuda.max_memory_allocated() - before, result
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)), result


HOPPER_PATHS = {
    RESIDENT: dict(project="hopper", finish="hopper", gate="recomputed", late_norm=False),
    RING: dict(project="hopper", finish="hopper", gate="recomputed", late_norm=True),
    STORED: dict(project="hopper", finish="portable", gate="stored"),
    ODD: dict(project="portable", finish="portable", gate="stored", tiled=False),
    TILED: dict(project="portable", finish="portable", gate="recomputed", tiled=True),
}


@pytest.mark.parametrize("form", GPU_FORMS, ids=str)
def test_the_forms_and_lengths_take_their_paths(form):
    on_hopper = form._replace(dim=400) if form == TILED else form  # The interpreter's is too narrow for that.
    assert_path(Outline(*on_hopper, n=HOPPER_N), "hopper", contract="hopper", **HOPPER_PATHS[form])
    assert_path(Outline(*on_hopper, n=CUBLAS_N), "hopper", contract="cublas", **HOPPER_PATHS[form])
    assert_path(
        Outline(*form, n=CUBLAS_N), "portable", contract="cublas", project="portable", finish="portable"
    )
    on_an_a100 = path_of(decision_for(Outline(*form), GPUS["portable"]))
    assert (on_an_a100["gate"], on_an_a100["tiled"]) == ("recomputed", form.dim > 128)


@each_direction
@each_form
def test_it_adds_in_place(device, path, direction, form):
    Call(device, direction, form, batch=(2,)).check(add=True, bound=None)


@pytest.mark.gpu
@each_form
def test_adding_gives_the_same_bits_every_time(device, fastest_family, form):
    """Reading x slows the finish's reads of shared memory, which a refill must not overtake."""
    call = Call(device, form=form, batch=(2,))
    before, first = call.x.clone(), call.check(add=True, bound=None).clone()
    differing = torch.zeros((), dtype=torch.int64, device=device)
    for _ in range(500):
        call.x.copy_(before)
        differing += (call(add=True) != first).any()
    assert differing.item() == 0


@each_direction
@each_form
@each_contraction
@with_and_without_adding
def test_blocks_with_a_remainder(device, path, divide, direction, form, n, add):
    divide()
    Call(device, direction, form, n, batch=pick(gpu=(2,), interpreter=(2,) if add else ())).check(add, AMPLE)


@each_direction
def test_two_real_blocks_under_the_smallest_bound(device, fastest_family, direction):
    form, n = USUAL._replace(hidden=pick(gpu=USUAL.hidden, interpreter=4)), 66
    for name in GPUS:  # This is too short for cuBLAS, so each family takes its own contraction.
        assert_path(Outline(*form, n=n), name, contract=name)
    call = Call(device, direction, form, n)
    bound = call.smallest_bound(True)
    text = explain(call.x, direction, call.mask, **call.weights, add_to_input=True, max_workspace_bytes=bound)
    assert f"one operand whole, and the other {TILE} " in text
    call.check(True, bound)


@each_direction
@pytest.mark.parametrize("division", [(1, LINES), (2, 0)], ids=["blocks", "groups"])
def test_the_contraction_by_torch_bmm(device, fastest_family, divide, direction, division):
    divide(*division)
    n = pick(gpu=100, interpreter=3)
    with contracting_by_bmm():
        assert_path(Outline(*USUAL, n=n), fastest_family, contract="cublas")
        Call(device, direction, n=n, batch=(3,)).check(True, AMPLE)


@each_direction
def test_a_side_of_one_tile_beside_a_stored_gate(device, fastest_family, pretend, divide, direction):
    """Hopper's portable projection stores the gate, which here has more channels than either operand."""
    name, form = pick(gpu="portable", interpreter="interpreter"), Form(128, 64, torch.float32, False)
    pretend(name, "its Triton is too old", 132, 163 * 1024, wgmma=True)
    if device.type == "cuda" and find_support(device).smem_bytes < 163 * 1024:
        pytest.skip("needs as much shared memory as an A100 has")
    path = path_of(decision_for(Outline(*form)))
    assert (path["project"], path["project_channels"], path["gate"]) == ("portable", 64, "stored")
    call = Call(device, direction, form, n=pick(gpu=N, interpreter=3))
    bound = call.smallest_bound(True)
    text = explain(call.x, direction, call.mask, **call.weights, max_workspace_bytes=bound)
    assert "project:  portable kernel" in text
    divide()
    call.check(True, bound)


@each_direction
@each_contraction
@with_and_without_adding
def test_groups_with_a_remainder(device, fastest_family, divide, direction, n, add):
    divide(group=2, lines=0)
    Call(device, direction, n=pick(gpu=n, interpreter=3), batch=(1, 5)).check(add, AMPLE)


@pytest.mark.parametrize("incoming", [False, True])
@pytest.mark.parametrize("recompute_gate", [False, True])
def test_the_division_fits_and_wastes_little(incoming, recompute_gate):
    problem = Problem(5, 1000, 128, 128, torch.bfloat16, Variant(incoming, True), recompute_gate)

    def need(group, lines):
        return 777 + chunked.workspace_bytes(problem, Division(group, lines))

    for division, just_under in {
        (5, 0): (4, 0),
        (2, 0): (1, 0),
        (1, 0): (1, 14 * TILE),
        (1, 4 * TILE): (1, 2 * TILE),
        (1, 2 * TILE): (1, TILE),
    }.items():
        assert chunked.divide(problem, need(*division), 777) == division
        assert chunked.divide(problem, need(*division) - 1, 777) == just_under
    assert chunked.divide(problem, AMPLE, 777) == (5, 0)
    assert chunked.divide(problem, need(1, TILE), 777) == (1, TILE)


@pytest.mark.parametrize("width", [64, 128, 256, 512])
def test_a_kernel_for_each_norm_takes_no_more_memory_than_a_stored_gate(width):
    stored = Problem(1, 1000, width, width, torch.bfloat16, Variant(gate_last=True))
    problem, _ = choose_kernels(stored, GPUS["portable"])
    assert problem.stores_normed == (width > 128)
    for division in Division(1, 0), Division(1, TILE):
        assert chunked.workspace_bytes(problem, division) <= chunked.workspace_bytes(stored, division)


MASKS = {
    "none": lambda mask: None,
    "weighted": lambda mask: mask * (300 * normal(*mask.shape, device=mask.device)),
    "shared by the batch": lambda mask: mask[0, 0],
    "shared by the inner batch": lambda mask: mask[:, :1],  # No three strides describe it.
    "of rows": lambda mask: mask[..., :1],
    "of columns": lambda mask: mask[0, 0, 0],
    "transposed": lambda mask: mask.mT,
    "strided, from an offset": lambda mask: torch.stack([~mask, mask], -1)[..., 1],
}


@pytest.mark.parametrize("kind", MASKS)
def test_masks(device, path, divide, kind):
    for direction, lines in zip(DIRECTIONS, (0, LINES), strict=True):
        divide(1 if lines else 3, lines)
        batch = (1, 1) if lines and "batch" not in kind else (2, 2 if "inner" in kind else 1)
        call = Call(device, direction, n=pick(gpu=N, interpreter=3), batch=batch)
        call.mask = MASKS[kind](call.mask)
        call.check(True, AMPLE)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bound", [None, AMPLE])
def test_it_adds_to_x_wherever_it_lies(device, path, divide, layout, bound):
    divide()
    call = Call(device, "incoming", n=pick(gpu=N, interpreter=3))
    call.x, call.weights = layout(call.x), {name: layout(weight) for name, weight in call.weights.items()}
    call.check(True, bound)
    if layout is strided:
        assert (call.x._base[..., 1] == 77).all()


@with_and_without_adding
def test_autocast_changes_the_update_but_not_x(device, path, divide, add):
    divide()
    with torch.autocast(device.type, torch.float16):
        y = Call(device, form=ODD).check(add, AMPLE)
    assert y.dtype == (torch.float32 if add else torch.float16)


@each_direction
def test_full_precision(device, path, divide, direction):
    divide()
    Call(device, direction, ODD, precision="ieee").check(True, AMPLE, IEEE_BOUND)


@each_direction
@pytest.mark.parametrize("bound", [None, AMPLE])
def test_float64_stays_float64(device, divide, direction, bound):
    divide()
    Call(device, direction, ODD._replace(dtype=torch.float64)).check(True, bound, 1e-12)


@with_and_without_adding
@pytest.mark.parametrize("shape", [{"n": 0}, {"batch": (0,)}], ids=str)
def test_an_empty_x_needs_no_workspace(device, add, shape):
    call = Call(device, **shape)
    assert call(add, 0).shape == call.x.shape


@with_and_without_adding
def test_the_smallest_bound_works_and_one_less_does_not(device, path, add):
    call = Call(device, batch=(2,))
    smallest, before = call.smallest_bound(add), call.x.clone()
    with pytest.raises(ValueError, match=f"is {smallest - 1}; expected at least {smallest} "):
        call(add, smallest - 1)
    assert torch.equal(call.x, before)
    call.check(add, smallest)


def test_a_copy_of_x_counts(device, fastest_family):
    call = Call(device)
    smallest = call.smallest_bound(True)
    call(True, smallest)
    call.x = LAYOUTS[2](call.x)  # Only its address tells it from the last one.
    assert call.smallest_bound(True) >= smallest + call.x.nbytes
    with pytest.raises(ValueError, match="expected at least"):
        call(True, smallest)


@each_direction
@pytest.mark.parametrize(("add", "awkward"), [(True, False), (False, True)], ids=["add", "awkward update"])
def test_the_bound_is_kept(device, path, direction, add, awkward):
    n = pick(gpu=520, interpreter=2) if path == "kernels" else pick(gpu=130, interpreter=20)
    call = Call(device, direction, n=n, batch=(2, 2) if awkward else ())
    if awkward:  # Everything that has to be copied.
        call.x, call.mask = strided(call.x), call.mask[:, :1]
        call.weights = {name: strided(weight) for name, weight in call.weights.items()}
    smallest = call.smallest_bound(add)
    for factor in (1,) if n == 2 else (1, 1.5, 4):
        bound = int(factor * smallest)
        extra, y = extra_bytes(functools.partial(call, add, bound), device)
        assert smallest / 8 < extra - (0 if add else y.nbytes) <= bound


@pytest.mark.parametrize("bound", [None, AMPLE])
def test_running_out_of_memory_leaves_x_whole(device, fastest_family, divide, bound):
    """No allocation follows a write to x, so none can fail after one."""
    divide()
    call, whole = Call(device, batch=(2,), n=pick(gpu=N, interpreter=3)), []
    before = call.x.clone()
    with on_allocation(lambda tensor, allocator: whole.append(torch.equal(call.x, before))):
        call(True, bound)
    assert len(whole) >= (3 if bound else 2) and all(whole) and not torch.equal(call.x, before)


@pytest.mark.parametrize("successes", range(4))
def test_each_buffer_may_be_the_one_that_fails(device, fastest_family, divide, monkeypatch, successes):
    divide()
    call, count, new_empty = Call(device), itertools.count(), torch.Tensor.new_empty
    before = call.x.clone()

    def scarce(*arguments, **options):
        if next(count) == successes:
            raise torch.OutOfMemoryError("none left")
        return new_empty(*arguments, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", scarce)
    with pytest.raises(torch.OutOfMemoryError, match=r"^none left"):
        call(True, AMPLE)
    assert torch.equal(call.x, before)


def test_an_ordinary_call_that_runs_out_of_memory_gives_advice(device, fastest_family, monkeypatch):
    def none_left():
        raise torch.OutOfMemoryError("none left")

    monkeypatch.setattr(launch, "allocator", lambda *arguments: none_left)
    with pytest.raises(
        torch.OutOfMemoryError, match=r"(?s)^none left.*add_to_input=True.*max_workspace_bytes"
    ):
        Call(device)()


@pytest.mark.parametrize("bound", [None, AMPLE])
def test_an_earlier_graph_learns_that_x_has_changed(device, path, bound):
    call = Call(device, n=pick(gpu=N, interpreter=2))
    loss = (call.x * torch.ones_like(call.x, requires_grad=True)).sum()
    call(True, bound)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_is_written_only_in_inference_mode(device, path):
    with torch.inference_mode():
        call = Call(device, n=pick(gpu=N, interpreter=2))
        call.check(True, AMPLE)
    with pytest.raises(ValueError, match=r"expected torch\.inference_mode"):
        call(True, AMPLE)


@pytest.mark.parametrize("options", [(True, None), (False, AMPLE), (True, AMPLE)], ids=str)
@pytest.mark.parametrize("needy", ["x", "mask", "p_in_weight"])
def test_it_is_refused_where_autograd_needs_more(device, plain, options, needy):
    call = Call(device)
    call.mask = call.mask.float()
    (vars(call) | call.weights)[needy].requires_grad_()
    with torch.no_grad():
        call.check(*options)
    before = call.x.clone()
    with pytest.raises(ValueError, match=r"autograd needs; expected torch\.no_grad"):
        call(*options)
    assert torch.equal(call.x, before)


def test_an_expanded_x_cannot_be_added_to(device):
    call = Call(device)
    call.x = call.x.expand(2, *call.x.shape)
    with pytest.raises(ValueError, match="share memory"):
        call(True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ((1, None), TypeError, "add_to_input is 1"),
        ((False, 1e9), TypeError, "max_workspace_bytes is 1000000000.0"),
        ((False, True), TypeError, "max_workspace_bytes is True"),
        ((False, -1), ValueError, "max_workspace_bytes is -1"),
    ],
)
def test_bad_options_are_refused(device, options, error, message):
    with pytest.raises(error, match=message):
        Call(device)(*options)


@with_and_without_adding
def test_under_torch_compile(device, plain, add):
    call = Call(device)
    expected = formula(call.x, mask=call.mask, **call.weights) + add * call.x.double()
    torch.compiler.reset()
    y = torch.compile(call.__call__, backend="aot_eager", fullgraph=True)(add, AMPLE)
    assert relative_error(call.x if add else y, expected) < BOUNDS[y.dtype]
