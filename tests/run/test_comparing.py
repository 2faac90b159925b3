"""--compare and --report. Nothing here depends on how long a call takes."""

import functools
import json
import os

import pytest
import torch
from host_helpers import build, every_host, inputs, patched
from inputs import random_dropout
from running import reports, run_script

from trimul.dispatch.frugal import Call
from trimul.hosts.layer import PatchedLayer
from trimul.run import measuring
from trimul.run.own_code import own_code
from trimul.run.tally import Cost, Kind, Tally, describe_gain, gain_of

JOB = """
import hashlib, os, random, sys
import numpy, torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from cuequivariance_torch.primitives import triangle
from inputs import normal, random_mask, random_weights, randomise
from openfold.model import triangular_multiplicative_update as host

combine = host.Shared._combine_projections

def as_a_library_might(self, a, b):
    if a.shape[-2] > 3:  # Patching tries it at N = 3.
        torch.rand(1), random.random(), numpy.random.rand()
        casting = torch.is_autocast_enabled("cpu")
        print("own code", a.shape[-2], casting, a.requires_grad, a.is_inference(), file=sys.stderr)
    if a.shape[-2] == 7:
        raise torch.OutOfMemoryError("none left")
    return combine(self, a, b)

host.Shared._combine_projections = as_a_library_might

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = host.TriangleMultiplicationIncoming(32, 16)

    def forward(self, z, mask):
        dropout = torch.rand(1, z.shape[1], 1, 1)
        z = z + dropout * self.layer(z, mask)
        return z

def at(n):
    return normal(1, n, n, 32), random_mask(1, n, n)

torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
blocks, found = randomise(nn.ModuleList([Block(), Block()])), []
with torch.inference_mode():
    with torch.autocast("cpu", torch.bfloat16):
        found += [block(*at(4)) for block in blocks for _ in range(3)]
    found += [blocks[0].layer(*at(n), inplace_safe=True, _add_with_inplace=True) for n in (5, 7)]
    found.append(blocks[0].layer(*at(16)))
    found.append(triangle.triangle_multiplicative_update(at(5)[0], **random_weights(32, 16)))

weight = blocks[0].layer.linear_z.weight
weight.register_hook(found.append)
z, mask = at(6)
for reentrant in True, False:
    checkpoint(blocks[0], z.requires_grad_(), mask, use_reentrant=reentrant).sum().backward()
found += [z.grad, weight.grad, torch.rand(1)]

digest = hashlib.sha1(b"".join(tensor.float().numpy().tobytes() for tensor in found))
print(digest.hexdigest(), random.random(), numpy.random.rand())
"""
CUEQUIVARIANCE = """
import sys

def triangle_multiplicative_update(x, direction="outgoing", mask=None, **options):
    print("their function", "precision" in options, file=sys.stderr)
    return 2 * x
"""
shared = pytest.mark.xdist_group("comparing")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The job's run and its process's record, without --compare and with it."""
    folder = tmp_path_factory.mktemp("comparing")
    (folder / "cuequivariance_torch" / "primitives").mkdir(parents=True)
    (folder / "cuequivariance_torch" / "__init__.py").write_text("__version__ = '0.0'")
    (folder / "cuequivariance_torch" / "primitives" / "triangle.py").write_text(CUEQUIVARIANCE)

    def job(*flags):
        run = run_script(folder, JOB, "--report", "report.json", "--max-workspace", "200KB", *flags)
        (process,) = json.loads((folder / "report.json").read_text())["processes"]
        return run, process

    return job(), job("--compare")


def kinds_at(process, n):
    return [kind for kind in process["kinds"] if kind["shape"][1] == n and "openfold" in kind["layer"]]


@shared
def test_comparing_changes_neither_results_nor_gradients_nor_random_state(jobs):
    (plain, _), (compared, _) = jobs
    assert compared.stdout == plain.stdout != ""
    assert plain.stderr.splitlines() == reports(plain), "the model's code ran without --compare"


@shared
def test_the_models_own_code_runs_in_the_jobs_modes_and_reaches_the_real_cuequivariance(jobs):
    _, (run, _) = jobs
    assert set(run.stderr.splitlines()) - set(reports(run)) == {
        # N, autocast, gradients and inference mode
        "own code 4 True False True",
        "own code 5 False False True",
        "own code 7 False False True",
        "own code 16 False False True",
        "own code 6 False False False",
        "own code 6 False True False",
        "their function False",
    }


@shared
def test_both_jobs_count_every_call_by_its_kind(jobs):
    for run, process in jobs:
        assert reports(run) == [process["line"]]
        assert "; 14 calls" in process["line"]
        assert process["calls"] == {"plain PyTorch": 14}
        (fused,) = kinds_at(process, 4)
        assert (fused["calls"], fused["residual"], fused["dropout_shape"]) == (6, True, [1, 4, 1, 1])
        assert (fused["dtype"], fused["update_dtype"]) == ("float32", "bfloat16")
        assert [(kind["calls"], kind["gradients"]) for kind in kinds_at(process, 6)] == [
            (1, []),
            (3, ["x", "weights"]),
        ]
        assert [kind["workspace_bound"] for n in (5, 16) for kind in kinds_at(process, n)] == [None, 200_000]
        assert process["versions"]["torch"] == torch.__version__
        assert process["versions"]["cuequivariance_torch"] == "0.0"


@shared
def test_the_estimate_is_each_kinds_cost_times_its_calls(jobs):
    (_, plain), (_, process) = jobs
    assert plain["comparison"] is None
    compared = [kind for kind in process["kinds"] if kind["theirs"]]
    assert [kind["backward_calls"] for kind in kinds_at(process, 6)] == [0, 2]
    assert kinds_at(process, 5)[0]["options"] == "inplace_safe=True, _add_with_inplace=True"
    for side, total in ("ours", "our_seconds"), ("theirs", "their_seconds"):
        forward = sum(kind["calls"] * kind[side]["forward_seconds"] for kind in compared)
        backward = sum(kind["backward_calls"] * kind[side]["backward_seconds"] for kind in compared)
        assert process["comparison"][total] == pytest.approx(forward + backward)
    assert " the 13 compared took " in process["line"]


@shared
def test_it_survives_the_models_code_running_out_of_memory(jobs):
    _, (_, process) = jobs
    (kind,) = kinds_at(process, 7)
    assert kind["ours"] and not kind["theirs"]
    assert "not compared: 1 call, because the model's own code ran out of memory" in process["line"]


FORMAT_1 = {
    "process": "pid finished line versions cards job_seconds comparing_seconds calls "
    "comparison kinds layers notes",
    "versions": "trimul python torch triton cuequivariance_torch cuda hip",
    "comparison": "calls slower_calls our_seconds their_seconds saved_seconds saved_share "
    "our_peak_bytes their_peak_bytes",
    "kind": "layer options direction shape hidden dtype update_dtype residual in_place dropout_shape "
    "gradients workspace_bound device card path reason calls backward_calls ours theirs not_compared",
    "cost": "forward_seconds backward_seconds warm_up_seconds peak_bytes",
    "layer": "name first_path residual_fused left_alone relative_error not_checked",
}


@shared
def test_the_report_keeps_the_keys_of_its_first_format(jobs):
    """Users' scripts read these. Keys may be added, and none may go."""
    _, (_, process) = jobs
    found = {
        "process": process,
        "versions": process["versions"],
        "comparison": process["comparison"],
        "kind": process["kinds"][0],
        "cost": process["kinds"][0]["theirs"],
        "layer": process["layers"][0],
    }
    for part, keys in FORMAT_1.items():
        assert set(keys.split()) <= found[part].keys(), part


@pytest.mark.xdist_group("hosts")
@every_host
@torch.no_grad()
def test_what_is_timed_is_the_models_own_sum(plain, monkeypatch, host):
    theirs, (z, mask), calls = build(host, "incoming"), inputs(), []
    ours = patched(theirs)
    monkeypatch.setattr(PatchedLayer, "trimul_run", lambda self, call: calls.append(call))
    ours(z, mask)
    (alone,) = calls
    dropout = random_dropout(2, 5, 1, 1)
    call = Call(z, mask, alone.weights, alone.variant._replace(residual=True), dropout)
    assert torch.equal(own_code(ours, {}, True, call)(), z + dropout * theirs(z, mask))
    assert len(calls) == 1


def tally(calls, ours, theirs):
    kind = Kind._make([None] * len(Kind._fields))
    return Tally(kind, calls, ours=Cost(ours, 0, 0, 450 * 10**6), theirs=Cost(theirs, 0, 0, 19 * 10**8))


@pytest.mark.parametrize(
    ("tallies", "words"),
    [
        (
            [tally(1000, 0.01, 0.035)],
            "the 1000 compared took 10 s against an estimated 35 s in the model's own code, "
            "which saved 25 s, or 20.0% of the job",
        ),
        (
            [tally(1000, 0.03, 0.01)],
            "trimul was SLOWER: the 1000 compared took 30 s against an estimated 10 s in the model's own "
            "code, which added 20 s, or 25.0% of the job",
        ),
        (
            [tally(1000, 0.01, 0.036), tally(100, 0.02, 0.01)],
            "the 1100 compared took 12 s against an estimated 37 s in the model's own code, "
            "which saved 25 s, or 20.0% of the job; trimul was SLOWER in 100 of them",
        ),
    ],
    ids=["faster", "slower", "both"],
)
def test_the_words_for_a_job_of_100_seconds(tallies, words):
    memory = "a call's peak memory was 450.00 MB against 1.90 GB"
    assert "; ".join(describe_gain(gain_of(tallies, 100))) == f"{words}; {memory}"


@pytest.mark.gpu
def test_measuring_finds_a_peak_and_gives_the_job_its_own_back(device):
    allocate = functools.partial(torch.zeros, dtype=torch.uint8, device=device)
    with measuring.memory_state_kept(device):  # cuBLAS takes its workspace.
        pass
    torch.cuda.reset_peak_memory_stats()
    allocate(123_456_789)
    before = torch.cuda.max_memory_allocated()
    with measuring.memory_state_kept(device):
        costs = [
            measuring.cost_of(device, functools.partial(allocate, size), None) for size in (2**25, 2**28)
        ]
    assert [cost.peak_bytes for cost in costs] == pytest.approx([2**25, 2**28], abs=2**20)
    assert torch.cuda.max_memory_allocated() == before


ON_A_GPU = """
import torch
from host_helpers import build, inputs
from torch.utils.checkpoint import checkpoint

layer = torch.nn.Sequential(build("openfold", dim=128, hidden=128)).cuda()[0]
z, mask = inputs(n=128, dim=128, device="cuda")
with torch.autocast("cuda", torch.bfloat16):
    checkpoint(layer, z.clone().requires_grad_(), mask, use_reentrant=True).sum().backward()
with torch.no_grad():
    expected = layer(z, mask, inplace_safe=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = layer(z, mask)  # Its options make it a new kind.
graph.replay()
assert torch.equal(got, expected)
"""


@pytest.mark.gpu
def test_on_a_gpu_it_compares_inside_a_backward_pass_and_leaves_a_capture_alone(tmp_path):
    flags = "--compare", "--report", "report.json", "--precision", "tf32"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    (line,) = reports(run_script(tmp_path, ON_A_GPU, *flags, CUDA_VISIBLE_DEVICES=visible))
    assert " the 3 compared took " in line and "a call's peak memory was" in line
    assert "not compared: 1 call, because a CUDA graph was being captured" in line
    (process,) = json.loads((tmp_path / "report.json").read_text())["processes"]
    assert process["cards"] == [torch.cuda.get_device_name(0)]
