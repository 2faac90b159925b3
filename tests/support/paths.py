"""Which kernels a call takes, so that a test that is named for a path fails once the rules send it elsewhere.

The rules need no GPU, so a claim about a GPU's path is checked on every machine.
"""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch

from trimul.dispatch import decision
from trimul.dispatch.arguments import weights_by_name
from trimul.kernels.backward.configs import Fused, HopperFused, HopperWide, Tiled
from trimul.kernels.configs import GateFirstFinish, HopperProject
from trimul.problem.sizes import Variant
from trimul.runtime.release import interpreting
from trimul.runtime.support import Support

H100 = Support("hopper", "", 132, 227 * 1024, wgmma=True)
A100 = Support("portable", "A100 is not a Hopper GPU", 108, 163 * 1024)
GPUS = {"hopper": H100, "portable": A100}

LABELS = {"Hopper kernel": "hopper", "portable kernel": "portable", "cuBLAS": "cublas"}
LAYERS = {HopperFused: "hopper", HopperWide: "wide", Fused: "fused", Tiled: "tiled"}


class Outline(NamedTuple):
    """As much of a call as its path depends on. The first four fields are those of a `Form`."""

    dim: int
    hidden: int
    dtype: torch.dtype = torch.float32  # of x, and of a model's result
    bias: bool = False
    n: int = 1
    leaderboard: bool = False
    ieee: bool = False
    gradients: tuple[str, ...] = ()  # the arguments that need one


def decision_for(call, support=None):
    """The decision on this machine, or on one with this `Support`. No tensor holds more than one element."""
    device = "cuda" if torch.cuda.is_available() and not interpreting() else "cpu"
    shapes = {"x": (1, call.n, call.n, call.dim), "p_out_weight": (call.dim, call.hidden)}
    if call.bias:
        shapes["p_out_bias"] = (call.dim,)
    tensors = {
        name: torch.zeros((), dtype=call.dtype, device=device).expand(shapes.get(name, ()))
        for name in (*shapes, *call.gradients)
    }
    for name in call.gradients:
        tensors[name].requires_grad_()
    variant = Variant() if call.leaderboard else Variant(gate_last=True, ieee=call.ieee, output=call.dtype)
    pretending = mock.patch.object(decision, "allowed_support", return_value=support)
    with pretending if support else contextlib.nullcontext(), torch.enable_grad():
        return decision.decide(tensors["x"], None, weights_by_name(tensors), variant)


def path_of(choice):
    """What a test may claim of a decision. That includes each pass's configuration, as in `finish_stages`."""
    problem, kernels = choice.problem, choice.kernels
    assert kernels, f"the call takes plain PyTorch, because {choice.reason}"
    path = {
        "gate": "recomputed" if problem.recompute_gate else "stored",
        "tiled": problem.stores_normed,
        "late_norm": problem.late_norm,
        "gate_blocks": problem.stored_gates // 64,
        "steps": problem.projection_steps,
    }
    for config in kernels:
        path[config.pass_name] = LABELS[config.label]
        path |= {f"{config.pass_name}_{field}": value for field, value in vars(config).items()}
    # These two kernels keep their weights resident if the ring has a stage for every block.
    c_blocks = problem.dim // 64
    if isinstance(kernels.project, HopperProject):
        path["project_resident"] = kernels.project.weight_stages == problem.projection_steps * c_blocks
    if isinstance(kernels.finish, GateFirstFinish):
        matrices = 2 if problem.recompute_gate else 1
        path["finish_resident"] = kernels.finish.weight_stages >= matrices * c_blocks * problem.hidden // 64
    if backward := choice.gradients:
        path["backward"] = LAYERS[type(backward.layers)]
        path["backward_contract"] = LABELS[backward.contract.label]
        path |= {f"backward_{field}": value for field, value in vars(backward.layers).items()}
        if isinstance(backward.layers, HopperWide):  # how many of the two norms take that kernel
            path["backward_source_gradients"] = bool(backward.layers.dx) + bool(backward.layers.dproduct)
    return path


def assert_path(call, family, **claims):
    """They hold on the family's GPU in GPUS, and on this machine too if its calls go to that family."""
    choices = [decision_for(call, GPUS[family])] if family in GPUS else []
    if (here := decision_for(call)).support.family == family:
        choices.append(here)
    assert choices, f"this machine's calls do not go to the {family} family"
    for choice in choices:
        path = path_of(choice)
        found = {name: path.get(name) for name in claims}
        assert found == claims, f"{call} on {choice.support} has {found}; expected {claims}"
