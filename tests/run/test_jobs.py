"""Python jobs under `trimul run`. Each takes seconds to start, so each shows several things."""

import json
import os
import re
import textwrap

import pytest
import torch
from host_helpers import build, is_patched
from model_helpers import BOUNDS, IEEE_BOUND
from running import reports, run_script

PRELUDE = """
import copy, os, subprocess, sys, warnings
import torch
from torch import nn

nn.Sequential(nn.Linear(1, 1))
assert "trimul" not in sys.modules, "it was imported with nothing to patch"

from inputs import normal, random_mask, random_weights, randomise
from model_helpers import formula, relative_error
from openfold.model import triangular_multiplicative_update as host

warnings.simplefilter("ignore")
torch.set_grad_enabled(False)
z, mask = normal(1, 5, 5, 32), random_mask(1, 5, 5)

class Model(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)
        randomise(self)

    def forward(self, z=z, **options):
        return [layer(z.clone(), mask, **options) for layer in self.layers]

def layer():
    return host.TriangleMultiplicationIncoming(32, 16)

def own_code(layer, mask=mask):
    return host.TriangleMultiplicativeUpdate.forward(layer, z, mask)
"""
PLAIN = "plain PyTorch, because the tensors are on cpu, not on a CUDA or ROCm GPU"
OWN_CODE = "the model's own code"
UNFUSED = "residual fused in 0"
INTERPRETER = "Triton's interpreter, because TRITON_INTERPRET is set"


def job(folder, source, *flags, **variables):
    return run_script(folder, PRELUDE + textwrap.dedent(source), *flags, **variables)


def worst_error(line):
    count, error, dtype, where = re.search(r"error of (\d+) checked: (\S+) in (\w+), at (\S+)", line).groups()
    return int(count), float(error), dtype, where


@pytest.mark.parametrize(
    ("flags", "allowed", "full"),
    [
        ([], False, True),
        ([], True, False),
        (["--precision", "tf32"], False, False),
        (["--precision", "ieee"], True, True),
    ],
    ids=["torch's default", "torch allows TF32", "tf32", "ieee"],
)
def test_the_kernels_run_and_check_reports_their_true_error(tmp_path, flags, allowed, full):
    pytest.importorskip("triton")
    least, most = (0, IEEE_BOUND) if full else (IEEE_BOUND, BOUNDS[torch.float32])
    source = f"""
        model = Model(layer())
        torch.backends.cuda.matmul.allow_tf32 = {allowed}
        (total,) = model(inplace_safe=True, _add_with_inplace=True)
        print(relative_error(total - z, own_code(model.layers[0])))
    """
    run = job(tmp_path, source, "--check", *flags, TRITON_INTERPRET=1)
    (line,), measured = reports(run), float(run.stdout)
    assert line.startswith(
        f"trimul: 1 layer patched; 1 ran on {INTERPRETER}; residual fused in 1; 1 call; worst"
    )
    count, error, dtype, where = worst_error(line)
    assert (count, dtype, where) == (1, "float32", "layers.0")
    assert least < measured <= most
    assert error == pytest.approx(measured, rel=0.1, abs=1e-6)


def test_check_names_the_worst_layer_and_looks_only_at_first_calls(tmp_path):
    source = """
        model = Model(layer(), layer(), layer())
        model.layers[1].register_forward_pre_hook(lambda _, given: (given[0].bfloat16(), given[1]))
        model()
        model(z * torch.nan)
    """
    count, error, dtype, where = worst_error(*reports(job(tmp_path, source, "--check")))
    assert (count, dtype, where) == (3, "bfloat16", "layers.1")
    assert 1e-3 < error <= BOUNDS[torch.bfloat16]


def test_every_process_is_reached_and_reports_for_itself(tmp_path):
    source = """
        import multiprocessing

        def call(model, count):
            for each in model.layers[:count]:
                each(z, mask)

        if sys.argv[1:] == ["grandchild"]:
            layer()(z, mask)
            os._exit(0)
        elif __name__ == "__main__":
            torch.set_num_threads(1)
            model = Model(*(layer() for _ in range(4)))
            call(model, 4)
            for method, count in (("fork", 0), ("fork", 2), ("spawn", 3)):
                child = multiprocessing.get_context(method).Process(target=call, args=(model, count))
                child.start()
                child.join()
                assert child.exitcode == 0
            subprocess.run(["sh", "-c", '"$0" job.py grandchild; true', sys.executable], check=True)
    """
    lines = sorted(reports(job(tmp_path, source, "--report", "report.json")))
    assert lines == [
        f"trimul: 1 layer patched; 1 ran on {PLAIN}; {UNFUSED}; at least 1 call",
        f"trimul: 4 layers patched; 2 ran on {PLAIN}; 2 not called; {UNFUSED}; 2 calls",
        f"trimul: 4 layers patched; 3 ran on {PLAIN}; 1 not called; {UNFUSED}; 3 calls",
        f"trimul: 4 layers patched; 4 ran on {PLAIN}; {UNFUSED}; 4 calls",
    ]
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["format"], report["status"], report["calls"]) == (1, 0, {"plain PyTorch": 10})
    assert sorted(process["line"] for process in report["processes"]) == lines
    assert [process["finished"] for process in report["processes"]] == [True, True, True, False]


def test_a_loaded_model_is_patched_and_what_is_saved_does_not_need_trimul(tmp_path):
    torch.save(torch.nn.Sequential(build("openfold")), tmp_path / "before.pt")
    source = """
        model = torch.load("before.pt", weights_only=False)
        assert relative_error(copy.deepcopy(model)(z), own_code(model[0], None)) < 1e-5
        torch.save(model, "after.pt")
        with torch.serialization.safe_globals([set, *{type(part) for part in model[0].children()}]):
            with torch.serialization.safe_globals([nn.Sequential, host.TriangleMultiplicationOutgoing]):
                torch.load("after.pt", weights_only=True)

        import trimul
        print(trimul.explain(model))
        trimul.patch(model, precision="ieee")
        print(trimul.explain(copy.deepcopy(model)))
        model(z)
    """
    run = job(tmp_path, source)
    states = [line.partition(": ")[2] for line in run.stdout.splitlines() if line.startswith("0 (")]
    assert states == ["patched, with precision 'torch'", "patched, with precision 'ieee'"]
    assert reports(run) == [f"trimul: 4 layers patched; 2 ran on {PLAIN}; 2 not called; {UNFUSED}; 2 calls"]
    assert not is_patched(torch.load(tmp_path / "after.pt", weights_only=False)[0])


def test_layers_that_cannot_be_served_keep_their_own_code(tmp_path):
    source = """
        class Doubled(host.TriangleMultiplicationIncoming):
            def forward(self, z, mask):
                return 2 * super().forward(z, mask)

        model = Model(layer(), Doubled(32, 16), layer(), host.TriangleMultiplicationIncoming(32, 520))
        model.layers[2].linear_z.register_forward_hook(lambda _, given, y: 3 * y)  # after it was patched
        for got, each, factor in zip(model(), model.layers, (1, 2, 1, 1)):
            assert relative_error(got, factor * own_code(each)) < 1e-5

        class Final(host.TriangleMultiplicationIncoming):
            def __init_subclass__(cls):
                raise RuntimeError("no subclasses")

        Final(32, 16)(z, mask)
        shifted = layer()
        shifted.shift = nn.Parameter(torch.zeros(32))
        shifted(z, mask)
    """
    (line,) = reports(job(tmp_path, source))
    assert line.startswith(f"trimul: 1 layer patched; 1 ran on {PLAIN}; {UNFUSED}; ")
    assert f"; 3 calls: 2 on {OWN_CODE}, 1 on plain PyTorch; left alone: " in line
    assert "layers.1 (Doubled), because it has its own forward" in line
    assert "layers.2 (TriangleMultiplicationIncoming), because sublayer 'linear_z' is hooked" in line
    assert re.search(r"layers.3 \(\w+\), because [^;]*520", line)
    assert "TriangleMultiplicationIncoming, because it has shift" in line
    assert "Final, because it could not be patched (RuntimeError: no subclasses)" in line


def test_calls_of_cuequivariance_get_ours_and_its_other_functions_stay(tmp_path):
    source = """
        import cuequivariance_torch as cuet
        from cuequivariance_torch.primitives import triangle

        class TriangleMultiplication(nn.Module):
            def __init__(self, function):
                super().__init__()
                self.function, self.weights = function, random_weights(32, 16)

            def forward(self, z, mask):
                return self.function(z, "incoming", mask=mask, **self.weights, eps=0.5)

        class Mixer(nn.Module):
            forward = TriangleMultiplication.forward
            function, weights = staticmethod(cuet.triangle_multiplicative_update), random_weights(32, 16)

        functions = cuet.triangle_multiplicative_update, triangle.triangle_multiplicative_update
        model = Model(*map(TriangleMultiplication, functions), Mixer())
        want = formula(z, "incoming", mask, eps=0.5, **random_weights(32, 16))
        assert all(relative_error(got, want) < 1e-5 for got in model() + model())
        print(cuet.triangle_attention(), cuet.triangle_multiplicative_update(z), sep=", ")
    """
    run = job(tmp_path, source, "--check")
    assert run.stdout == "their attention, their update\n"
    (line,) = reports(run)
    assert line.startswith(f"trimul: 3 layers redirected from cuEquivariance; 3 ran on {PLAIN}; ")
    assert f"; 7 calls: 6 on plain PyTorch, 1 on {OWN_CODE}; left alone: " in line
    assert re.search(r"left alone: a caller outside any module, because norm_in_weight[^;]*;", line)
    assert worst_error(line)[0] == 3


def test_a_compiled_model_is_served_in_one_graph(tmp_path):
    source = """
        import cuequivariance_torch as cuet
        from model_helpers import Recorder

        model, weights, backend = Model(layer(), layer()), random_weights(32, 16), Recorder()
        model.layers[1].linear_z.register_forward_hook(lambda _, given, y: 3 * y)

        @torch.compile(fullgraph=True, backend=backend)
        def everything(z):
            return *model(z), cuet.triangle_multiplicative_update(z, mask=mask, **weights)

        wanted = *map(own_code, model.layers), formula(z, mask=mask, **weights)
        assert all(relative_error(*pair) < 1e-5 for pair in zip(everything(z), wanted, strict=True))
        print(backend.updates())
    """
    run = job(tmp_path, source, "--compare", "--max-workspace", "1GB")
    assert run.stdout == "[2]\n"
    assert "it does not limit the workspace of calls inside torch.compile" in reports(run)[0]
    assert "calls inside torch.compile are served, but neither counted nor checked" in reports(run)[0]


def test_watching_changes_nothing_in_the_job(tmp_path):
    source = """
        import functools, weakref
        from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
        from torch.utils.flop_counter import FlopCounterMode

        warnings.simplefilter("error", RuntimeWarning)

        class Deleting(Model):
            def forward(self):
                large = torch.empty(10)
                alive = weakref.ref(large)
                self.layers[0](z, mask)
                del large
                assert alive() is None, "a deleted tensor was kept alive"

        Deleting(layer())()
        trace = torch.jit.trace(randomise(layer()), (z, mask))  # It checks a second trace against the first.
        program = torch.export.export(layer(), (z, mask))
        assert "trimul" not in f"{trace.inlined_graph}{program.graph}"

        def flops(model):
            with FlopCounterMode(display=False) as counter:
                model()
            return counter.get_total_flops()

        model = Model(layer())
        assert flops(model) == flops(model)

        model = Model(layer(), nn.Linear(32, 32, bias=False))
        block = lambda z: model.layers[1](z + model.layers[0](z, mask)).square().sum()
        keep = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        with torch.enable_grad():
            losses = [checkpoint(block, z, use_reentrant=False, context_fn=keep) for _ in range(2)]
            assert torch.equal(*(torch.autograd.grad(loss, model.layers[1].weight)[0] for loss in losses))
        model.layers[0](z.double(), mask)
    """
    (line,) = reports(job(tmp_path, source, "--check", "--compare"))
    assert "global module hooks" in line
    assert "it was traced or exported" in line
    assert worst_error(line)[0] == 3
    assert " the 6 compared took " in line
    assert "; it is using plain PyTorch, because x is float64" in line


def test_a_layer_beyond_the_kernels_keeps_its_own_code_under_any_tracer(tmp_path):
    source = """
        import contextlib, threading
        from model_helpers import Recorder

        class Halved(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                if function is nn.functional.linear:
                    return function(args[0], args[1].as_subclass(torch.Tensor) / 2, *args[2:])
                return super().__torch_function__(function, types, args, kwargs or {})

        wide, quantised = Model(host.TriangleMultiplicationIncoming(32, 520), layer()).layers
        quantised.linear_z.weight = nn.Parameter(quantised.linear_z.weight.as_subclass(Halved))
        calls = torch.compile(wide, fullgraph=True, backend=Recorder()), torch.jit.trace(wide, (z, mask))
        assert all(relative_error(call(z, mask), own_code(wide)) < 1e-5 for call in calls)
        assert torch.equal(quantised(z, mask), own_code(quantised))

        edited = Model(layer())
        combine = nn.Linear.forward
        nn.Linear.forward = lambda self, x: 2 * combine(self, x)
        assert torch.equal(edited()[0], own_code(edited.layers[0]))
        nn.Linear.forward = combine

        kind = type(wide)
        wide.lock = threading.Lock()
        with contextlib.suppress(TypeError):
            copy.deepcopy(wide)
        assert type(wide) is kind, "a copy that failed left it unpatched"

        # This one has no parent, so nothing has tried it by the time that it is compiled.
        fork = randomise(layer())
        fork.sigmoid = torch.nn.Tanh()
        compiled = torch.compile(lambda: fork(z, mask), backend=Recorder())
        assert relative_error(compiled(), own_code(fork)) < 1e-5
    """
    (line,) = reports(job(tmp_path, source))
    assert "own code for some compiled calls" in line and "a weight is a Halved" in line


def test_a_caller_of_cuequivariance_that_casts_its_weights_is_one_layer_and_its_fallback_shows(tmp_path):
    source = """
        import cuequivariance_torch as cuet

        class Casting(nn.Module):
            weights = random_weights(32, 16)

            def forward(self, z):
                cast = {name: weight.clone() for name, weight in self.weights.items()}
                return cuet.triangle_multiplicative_update(z, **cast), cast

        casting = Casting()
        kept = [casting(z) for _ in range(5)]
        casting(z.double())
        print(relative_error(kept[0][0], formula(z, **casting.weights)))
    """
    pytest.importorskip("triton")
    run = job(tmp_path, source, TRITON_INTERPRET=1)
    assert reports(run) == [
        f"trimul: 1 layer redirected from cuEquivariance; 1 ran on {INTERPRETER}; "
        "6 calls: 5 on Triton's interpreter, 1 on plain PyTorch; "
        "it is using plain PyTorch, because x is float64, and the kernels compute in float32"
    ]
    assert float(run.stdout) <= IEEE_BOUND  # As theirs does, it follows torch's setting.


@pytest.mark.gpu
def test_check_follows_the_jobs_stream_on_a_gpu(tmp_path):
    source = """
        model, x = Model(layer()).cuda(), torch.zeros(1, 5, 5, 32, device="cuda")
        values, on_gpu = z.cuda(), mask.cuda()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda", torch.bfloat16):
            x.fill_(torch.nan)
            torch.cuda._sleep(10**9)
            x.copy_(values)  # A check on another stream would still see the NaNs.
            model.layers[0](x, on_gpu)
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    count, error, dtype, _ = worst_error(
        *reports(job(tmp_path, source, "--check", CUDA_VISIBLE_DEVICES=visible))
    )
    assert (count, dtype) == (1, "bfloat16")
    assert 1e-3 < error <= 2 * BOUNDS[torch.bfloat16]
