"""A layer is trusted for what it computes, and not for its class's path."""

import inspect
import pickle
import random
import subprocess
import sys
import threading
import types
from contextlib import nullcontext

import numpy
import pytest
import torch
from host_helpers import DIM, MODULES, assert_alike, build, every_host, inputs, is_patched, patched, require
from inputs import randomise
from model_helpers import Recorder
from running import environment
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from trimul import TriangleMultiplication, explain, patch
from trimul.dispatch.plans import WARNED
from trimul.hosts import probe
from trimul.runtime import compat

pytestmark = pytest.mark.xdist_group("hosts")


@pytest.fixture(autouse=True)
def forgetful():
    WARNED.clear()
    probe.VERDICTS.clear()


def fork(host, old, new):
    """The names in a copy of a host's module that has the same path, and one edit."""
    module = require(MODULES[host])
    source = inspect.getsource(module)
    assert old in source
    names = {"__name__": module.__name__}
    exec(source.replace(old, new), names)
    return names


def assert_left_out(layer, reason):
    with pytest.raises(ValueError, match=f"trimul leaves out .*, because .*{reason}"):
        patch(layer)
    assert not is_patched(layer)


def halved(original):
    def forward(self, x, mask, use_kernels=False):
        return 0.5 * original(self, x, mask)

    return forward


@pytest.mark.parametrize(
    ("host", "old", "new"),
    [
        ("boltz", "self.g_out(x_in).sigmoid()", "self.g_out(x_in).tanh()"),
        ("boltz", "bikd,bjkd->bijd", "bjkd,bikd->bijd"),
        ("boltz", "x * mask.unsqueeze(-1)", "x * mask[:1].unsqueeze(-1)"),
        ("boltz", "x_in = x", "x_in = 2 * x if self.training else x"),
        ("protenix", "p.sigmoid_()", "p.tanh_()"),
        ("protenix", "inplace_safe: bool = False", "inplace_safe: bool = True"),
        ("opendde", "self.layer_norm_out(x)", "self.layer_norm_out(x / 2)"),
    ],
    ids=["gate", "operands", "batch", "only in training", "only in place", "a default", "scale"],
)
def test_a_fork_keeps_its_own_code(host, old, new):
    widths = (DIM,) if host == "boltz" else (DIM, DIM)
    assert_left_out(fork(host, old, new)["TriangleMultiplicationOutgoing"](*widths).eval(), "another formula")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("self.g_out(x_in)", "self.g_out(x_in.detach())", "its gradients"),
        ("self.g_out(x_in)", "self.g_out(x_in.data)", "its gradients"),
        ("    def forward(", "    @torch.no_grad()\n    def forward(", "its gradients"),
        ("x_in = x", "x_in = nn.functional.dropout(x, 0.1, self.training)", "calls dropout"),
        ("x_in = x", "x_in = x + 0 * torch.randn_like(x)", "calls randn_like"),
    ],
)
def test_a_fork_that_cuts_a_gradient_or_draws_is_left_out(old, new, reason):
    layer = fork("boltz", old, new)["TriangleMultiplicationOutgoing"](DIM)
    state = torch.get_rng_state()
    assert_left_out(layer, reason)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_attribute_that_is_set_later_is_tried(plain):
    ours = patched(layer := build("openfold3"))
    ours.remark = "Its code never reads this."
    ours._outgoing = layer._outgoing = False
    assert is_patched(ours)
    layer._combine_projections = lambda a, b: a * b
    with pytest.warns(RuntimeWarning, match="own code, because it computes another formula"):
        ours._combine_projections = layer._combine_projections
    assert_alike(layer, ours, *inputs())


def test_a_fork_that_computes_the_same_is_taken(plain):
    kind = fork("boltz", "self.p_in(x) *", "nn.functional.linear(x, self.p_in.weight) *")
    layer = randomise(kind["TriangleMultiplicationIncoming"](DIM))
    assert_alike(layer, patched(layer), *inputs())


@every_host
def test_every_host_is_tried(host, monkeypatch):
    layer = build(host)
    monkeypatch.setattr(
        nn.Linear, "forward", lambda self, x: 2 * nn.functional.linear(x, self.weight, self.bias)
    )
    for part in layer.children():
        if isinstance(part, nn.Linear):
            monkeypatch.setattr(type(part), "forward", nn.Linear.forward)
    assert_left_out(layer, "another formula")


def test_another_order_of_arguments_is_left_out(monkeypatch):
    layer = build("esmfold")
    original = type(layer).forward

    def forward(self, z, mask=None, _add_with_inplace=False, inplace_safe=False):
        return original(self, z, mask, inplace_safe, _add_with_inplace)

    monkeypatch.setattr(type(layer), "forward", forward)
    assert_left_out(layer, "in another order")


def test_a_verdict_does_not_outlive_the_code_or_the_options_that_earned_it(monkeypatch):
    patched(build("esm"))
    turned = build("esm")
    turned._chunk_size = None
    turned._einsum_equation = turned._FLOW_TO_EINSUM["incoming"]
    assert_left_out(turned, "another formula")

    patched(layer := build("protenix"))
    module = require(MODULES["protenix"])
    permute = module.permute_final_dims
    monkeypatch.setattr(module, "permute_final_dims", lambda *given: 2 * permute(*given))
    assert_left_out(layer, "another formula")


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_forward_that_is_assigned_to_the_class_runs(plain, monkeypatch, when, compiled):
    layer = build("boltz")
    ours = patched(layer)
    expected = 0.5 * layer(*inputs())
    monkeypatch.setattr(type(layer), "forward", halved(type(layer).forward))
    if when == "before":
        assert_left_out(ours := layer, "another formula")
    call = torch.compile(ours, fullgraph=True, backend=Recorder()) if compiled else ours
    assert torch.allclose(call(*inputs()), expected)


def test_a_forward_that_is_assigned_later_and_computes_the_same_is_served(plain, monkeypatch):
    ours = patched(layer := build("boltz"))
    original = type(layer).forward
    monkeypatch.setattr(type(layer), "forward", lambda self, x, mask: original(self, x, mask))
    assert_alike(layer, ours, *inputs())
    assert is_patched(ours)


def test_a_pickle_that_meets_a_fork_gets_the_forks_code(plain, monkeypatch):
    stored = pickle.dumps(patched(layer := build("boltz")))
    monkeypatch.setattr(type(layer), "forward", halved(type(layer).forward))
    with pytest.warns(RuntimeWarning, match="the model's own code, because it computes another formula"):
        loaded = pickle.loads(stored)
    assert type(loaded) is type(layer)


def test_a_swapped_activation_is_left_out_and_a_hooked_one_is_refused(plain):
    ours = patched(layer := build("openfold3"))
    ours.sigmoid.register_forward_hook(print)
    with pytest.raises(TypeError, match=r"^sublayer 'sigmoid' is hooked; expected a plain Sigmoid"):
        ours(*inputs())
    layer.sigmoid = nn.Tanh()
    assert_left_out(layer, "its sigmoid is a Tanh")
    with pytest.warns(RuntimeWarning, match="its sigmoid is a Tanh"):
        ours.sigmoid = nn.Tanh()
    assert_alike(layer, ours, *inputs())


@pytest.mark.parametrize("extra", [lambda: nn.Sequential(nn.Tanh()), lambda: nn.BatchNorm1d(1, affine=False)])
def test_a_part_that_a_trial_cannot_copy_is_left_out(extra):
    layer = build("boltz")
    layer.extra = extra()
    assert_left_out(layer, "it has extra")


@pytest.mark.parametrize(("other", "alone"), [("Dummy-1", True), ("Thread-1", False)])
def test_a_trial_puts_back_what_the_host_draws_unless_other_threads_may_draw_too(monkeypatch, other, alone):
    threads = [threading.Thread(name=name) for name in ("MainThread", "trial", other)]
    monkeypatch.setattr(threading, "enumerate", lambda: threads)
    layer = build("boltz")
    original = type(layer).forward

    def forward(self, x, mask):
        return original(self, x, mask) + 0 * (random.random() + numpy.random.rand())

    def states():
        return torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[2]

    monkeypatch.setattr(type(layer), "forward", forward)
    before = states()
    assert patch(layer) == 1
    assert (states() == before) == alone


def test_a_trial_is_outside_the_jobs_modes_and_hooks():
    layer = build("protenix")
    called = []
    with (
        FlopCounterMode(display=False) as counter,
        nn.modules.module.register_module_forward_hook(called.append),
    ):
        assert patch(layer) == 1
    assert not called and not counter.get_total_flops()

    probe.VERDICTS.clear()
    layer = build("boltz")
    with FakeTensorMode():
        assert patch(layer) == 1


def test_one_trial_serves_every_layer_of_a_kind(monkeypatch):
    model = nn.ModuleList(build("boltz", direction) for direction in ("outgoing", "incoming") * 70)
    tried = []
    monkeypatch.setattr(probe, "computes_alike", lambda *given: tried.append(given) or True)
    assert patch(model) == 140
    assert len(tried) == 2


@every_host
def test_a_patched_class_has_its_hosts_names(host):
    layer = build(host)
    ours, theirs = type(patched(layer)), type(layer)
    assert (ours.__module__, ours.__qualname__) == (theirs.__module__, theirs.__qualname__)


def test_openddes_layers_are_left_to_its_own_kernels_unless_those_are_off(monkeypatch):
    layer = build("opendde")
    monkeypatch.setitem(sys.modules, "opendde_kernel", types.ModuleType("opendde_kernel"))
    monkeypatch.delenv("OPENDDE_KERNEL", raising=False)
    assert_left_out(layer, "opendde-kernel serves it; set OPENDDE_KERNEL=0")
    assert "opendde-kernel" in explain(layer)
    assert patch(build("protenix")) == 1
    monkeypatch.setenv("OPENDDE_KERNEL", "0")
    assert patch(layer) == 1


class Rounding(torch.Tensor):
    """A weight whose linear layer rounds its input, as with dynamic quantisation."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            return function(args[0].round(), args[1].as_subclass(torch.Tensor), *args[2:])
        return super().__torch_function__(function, types, args, kwargs or {})


@pytest.mark.parametrize(("host", "name"), [("boltz", "p_in"), ("esmfold2", "proj_bundle")])
def test_a_weight_with_its_own_operators_gets_the_hosts_code(plain, host, name):
    ours = patched(layer := build(host))
    for each in layer, ours:
        part = each.get_submodule(name)
        part.weight = nn.Parameter(part.weight.detach().as_subclass(Rounding))
    with pytest.warns(RuntimeWarning, match="own code, because a weight is a Rounding"):
        assert_alike(layer, ours, *inputs())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_global_hook_still_sees_and_changes_the_sublayers(plain, compiled):
    ours = patched(layer := build("boltz"))
    untouched = layer(*inputs())

    def doubling(module, given, result):
        return 2 * result if isinstance(module, nn.Linear) else None

    call = torch.compile(lambda *given: ours(*given), backend=Recorder()) if compiled else ours
    with nn.modules.module.register_module_forward_hook(doubling):
        assert torch.allclose(call(*inputs()), layer(*inputs()), atol=1e-5)
    assert any(("compiled calls" if compiled else "global module hooks") in text for text in WARNED)
    assert torch.allclose(ours(*inputs()), untouched, atol=1e-5)
    assert is_patched(ours)


@pytest.mark.parametrize("hooked", ["forward", "backward"])
def test_checkpointing_repeats_a_call_in_the_way_that_it_ran(plain, hooked):
    ours = patched(layer := build("boltz"))
    x, mask = inputs()
    (expected,) = torch.autograd.grad(layer(x.requires_grad_(), mask).sum(), x)

    def hook_for(name):
        return (
            nn.modules.module.register_module_forward_hook(lambda *_: None)
            if name == hooked
            else nullcontext()
        )

    with hook_for("forward"):
        y = checkpoint(ours, x, mask, use_reentrant=False)
    with hook_for("backward"):
        y.sum().backward()
    assert torch.allclose(x.grad, expected, atol=1e-4)


def test_patching_works_during_an_import_and_after_the_main_thread_has_returned(tmp_path):
    require(MODULES["boltz"])
    (tmp_path / "model.py").write_text(f"""if True:
        import threading, trimul
        from {MODULES["boltz"]} import TriangleMultiplicationOutgoing as Layer

        def forward(self, x, mask):
            from model import original
            return original(self, x, mask)

        def later():
            threading.main_thread().join()
            print(trimul.patch(Layer(16)))

        original, Layer.forward = Layer.forward, forward
        print(trimul.patch(Layer(8)))
        threading.Thread(target=later).start()
    """)
    command = [sys.executable, "-c", "import model"]
    run = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=120
    )
    assert run.stdout == "1\n1\n", run.stderr


def test_our_own_module_says_that_global_hooks_miss_its_sublayers(plain):
    assert all(isinstance(hooks, dict) for hooks in compat.GLOBAL_HOOKS)
    layer = TriangleMultiplication(DIM)
    with (
        nn.modules.module.register_module_forward_pre_hook(lambda *given: None),
        pytest.warns(RuntimeWarning, match="global module hooks do not see them"),
    ):
        layer(*inputs())


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_a_patched_layer_exports_to_onnx(tmp_path, device, dynamo):
    require("onnxscript" if dynamo else "onnx")
    layer = build("boltz").to(device)
    x, mask = inputs(device=device)
    torch.onnx.export(patched(layer), (x, mask), tmp_path / "layer.onnx", dynamo=dynamo)
    evaluator = require("onnx.reference").ReferenceEvaluator(str(tmp_path / "layer.onnx"))
    (y,) = evaluator.run(
        None, dict(zip(evaluator.input_names, (x.cpu().numpy(), mask.cpu().numpy()), strict=True))
    )
    assert torch.allclose(torch.from_numpy(y), layer(x, mask).cpu(), atol=1e-4)
