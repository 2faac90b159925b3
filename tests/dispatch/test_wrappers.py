"""What people wrap a model in: modes of autograd, torch.jit.trace and compilers."""

import io
import warnings

import pytest
import torch
from inputs import DIM, HIDDEN, normal, pick, random_mask, randomise
from model_helpers import BOUNDS, IEEE_BOUND, Recorder, formula, relative_error, weights_of
from torch._dynamo import compiled_autograd

from trimul import TriangleMultiplication
from trimul.dispatch.plans import WARNED

WIDTHS = pick(gpu=(DIM, HIDDEN), interpreter=(16, 16))
pytestmark = [
    pytest.mark.xdist_group("compile"),
    pytest.mark.filterwarnings("error::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated"),
]


@pytest.fixture
def layer(device):
    return randomise(TriangleMultiplication(*WIDTHS, device=device))


@pytest.fixture
def small():
    """For plain PyTorch."""
    return randomise(TriangleMultiplication(8, 6))


def pair(n, device="cpu", dim=WIDTHS[0]):
    return normal(1, n, n, dim, device=device), random_mask(1, n, n, device=device)


def expected(layer, x, mask=None):
    return formula(x, mask=mask, **weights_of(layer))


def assert_gradients(layer, x, mask, got):
    """Those of the result's sum."""
    want = torch.autograd.grad(expected(layer, x, mask).sum(), [*layer.parameters()])
    for gradient, true_gradient in zip(got, want, strict=True):
        assert relative_error(gradient, true_gradient) <= 3e-3


# Inference mode


def test_gradients_switched_on_in_inference_mode_are_not_recorded(layer, device, fastest_family):
    x, mask = pair(2, device)
    assert layer(x, mask).requires_grad  # Its plan must not be reused,
    with torch.inference_mode(), torch.enable_grad():
        results = layer(x, mask), layer(x.clone(), mask.clone())
    assert layer(x, mask).requires_grad  # and nor must those.
    for y in results:
        assert not y.requires_grad and relative_error(y, expected(layer, x, mask)) <= BOUNDS[torch.float32]


def test_gradients_switched_on_in_inference_mode_do_not_bar_the_memory_options(small, plain):
    x, _ = pair(5, dim=8)
    want = x + expected(small, x)
    with torch.inference_mode(), torch.enable_grad():
        small(x, add_to_input=True, max_workspace_bytes=2**20)
    assert relative_error(x, want) <= IEEE_BOUND
    with pytest.raises(ValueError, match=r"^add_to_input overwrites x"):
        small(x, add_to_input=True, max_workspace_bytes=2**20)


def test_compiled_code_runs_with_gradients_switched_on_in_inference_mode(layer, device, fastest_family):
    compiled = torch.compile(layer, fullgraph=True, backend=Recorder())
    with torch.inference_mode(), torch.enable_grad():
        x, mask = pair(2, device)
        assert relative_error(compiled(x, mask), expected(layer, x, mask)) <= BOUNDS[torch.float32]


# torch.jit.trace


@pytest.mark.parametrize("gradients", [False, True])
def test_a_trace_passes_its_check_and_is_saved_and_serves_other_lengths(small, plain, gradients):
    with torch.set_grad_enabled(gradients):
        traced = torch.jit.trace(small, pair(3, dim=8))
    torch.jit.save(traced, file := io.BytesIO())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    for n in (3, 5, 5, 5):  # The executor optimises after some calls.
        x, mask = pair(n, dim=8)
        y = loaded(x, mask)
        assert torch.equal(y, small(x, mask))
        assert_gradients(small, x, mask, torch.autograd.grad(y.sum(), [*loaded.parameters()]))


def test_a_trace_takes_the_kernels_with_and_without_gradients(layer, device, fastest_family):
    with torch.no_grad():
        traced = torch.jit.trace(layer, pair(1, device), check_trace=False)
        x, mask = pair(2, device)
        assert relative_error(traced(x, mask), expected(layer, x, mask)) <= BOUNDS[torch.float32]
    assert_gradients(layer, x, mask, torch.autograd.grad(traced(x, mask).sum(), [*layer.parameters()]))


@pytest.mark.parametrize("add", [False, True])
def test_a_trace_keeps_the_memory_options(small, plain, add):
    small.requires_grad_(False)
    for bound in (lambda x: 2**13, lambda x: 2**13 + x.numel()):

        def call(x, bound=bound):
            return small(x, add_to_input=add, max_workspace_bytes=bound(x))

        traced, (x, _) = torch.jit.trace(call, pair(3, dim=8)[0], check_trace=False), pair(5, dim=8)
        want = expected(small, x) + add * x
        y = traced(x)
        assert relative_error(y, want) <= IEEE_BOUND
        assert torch.equal(x, y) == add
        x, _ = pair(20, dim=8)
        with pytest.raises(RuntimeError, match=f"max_workspace_bytes is {bound(x)}; expected at least"):
            traced(x)


def test_tracing_refuses_what_an_eager_call_does(small, plain):
    with pytest.raises(ValueError, match=r"^x has shape \(1, 3, 3, 4\)"):
        torch.jit.trace(small, pair(3, dim=4))


# Compilers


def test_compiled_autograd_gives_the_gradients_of_an_eager_call(layer, device, fastest_family):
    backend, (x, mask) = Recorder(), pair(2, device)
    loss = layer(x, mask).sum()
    with compiled_autograd._enable(torch.compile(backend=backend, fullgraph=True)):
        loss.backward()
    assert_gradients(layer, x, mask, [parameter.grad for parameter in layer.parameters()])
    assert backend.updates() == [1]


class Bounded(torch.nn.Module):
    def __init__(self, layer, add):
        super().__init__()
        self.layer, self.add = layer, add

    def forward(self, x):
        bound = 2**12 + 3 * x.numel() * x.element_size() // 2
        return self.layer(x, add_to_input=self.add, max_workspace_bytes=bound)


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("tracer", ["compile", "export"])
@torch.no_grad()
def test_one_graph_serves_a_bound_that_depends_on_the_length(small, plain, tracer, add):
    backend, n = Recorder(), torch.export.Dim("n")
    if tracer == "compile":
        traced = torch.compile(Bounded(small, add), fullgraph=True, dynamic=True, backend=backend)
    else:
        example = pair(3, dim=8)[:1]
        traced = torch.export.export(Bounded(small, add), example, dynamic_shapes=[{1: n, 2: n}]).module()
    for length in (3, 4, 5):
        x, _ = pair(length, dim=8)
        want = expected(small, x) + add * x
        assert relative_error(traced(x), want) <= IEEE_BOUND
    assert backend.updates() == [1] * (tracer == "compile")


# Warnings


def our_warnings(function):
    WARNED.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
        function()
    return [warning for warning in caught if str(warning.message).startswith("trimul is using plain")]


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("wrapper", ["nothing", "compile", "trace"])
def test_a_slower_path_warns_once_at_the_callers_line(small, plain, wrapper, gradients):
    call = pair(3, dim=8)
    if wrapper == "compile":
        small = torch.compile(small, fullgraph=True, backend=Recorder())
    with torch.set_grad_enabled(gradients):
        (warning,) = our_warnings(
            lambda: torch.jit.trace(small, call) if wrapper == "trace" else small(*call)
        )
    assert "because TRIMUL_KERNELS is pytorch" in str(warning.message)
    assert warning.filename == __file__


def test_what_no_op_can_serve_warns_too(layer, device, families):
    x, mask = pair(2, device)
    compiled = torch.compile(layer, fullgraph=True, backend=Recorder())
    y = layer(x).sum()
    for reason, function in {
        "the mask needs a gradient": lambda: compiled(x, mask.clone().requires_grad_()),
        "torch.func": lambda: torch.func.vmap(layer)(x),
        "no second derivative": lambda: torch.autograd.grad(y, layer.p_in.weight, create_graph=True),
    }.items():
        (warning,) = our_warnings(function)
        assert reason in str(warning.message)
