"""Every kernel compiles for the GPUs that it is meant for, and fits them. None of this needs a GPU."""

import itertools
from dataclasses import replace

import pytest
import torch
from ahead_of_time import HAS_HOPPER, NO_HOPPER, TARGETS, Call, compile_call, start_compiler

from trimul.kernels.configs import (
    CublasContract,
    GateFirstFinish,
    GateLastFinish,
    HopperFinish,
    HopperProject,
)
from trimul.kernels.rules.choose import choose_kernels
from trimul.runtime.release import triton_release

pytest.importorskip("triton")

TENSOR_MEMORY = 512  # columns
LONG = Call(n=200, cublas=False)  # the largest tiles of the contraction
EVERY_OPTION = Call(dtype=torch.bfloat16, model=True, incoming=True, biases=True, mask=None)

# The widths of real models: two programs to an SM; again; weights through the ring; smem blocks.
SQUARE = [
    EVERY_OPTION._replace(dim=64, hidden=64, add=True),
    *(Call(dim, dim, dtype=torch.bfloat16, model=True, mask=torch.bool) for dim in (128, 256, 384)),
]
SPILL_BYTES = 0 if triton_release() < (3, 9) else 128  # 3.9's ptxas keeps a few addresses on the stack.
BOLTZ = Call(model=True, autocast=True, residual=True, dropout=torch.float32)
OPENFOLD = Call(dtype=torch.bfloat16, model=True, residual=True, dropout=torch.bfloat16, by_channel=True)

# A call takes seconds to compile, so each rule goes to the targets where it comes closest to not fitting.
CALLS = {
    "hopper": [
        Call(),  # three warpgroups, with resident weights; the finish computes the gate
        Call(384, mask=torch.int64),  # two warpgroups, with weights that are not resident; the gate is stored
        *SQUARE,
        BOLTZ,
        OPENFOLD,
        Call(384, 384, model=True, add=True),  # x does not fit the ring
        Call(192, 100, model=True, biases=True),  # the fullest shared memory, and then the portable finish
    ],
    "sm_90": [LONG, Call(768), Call(40, 24, model=True, incoming=True, ieee=True)],
    "sm_80": [EVERY_OPTION._replace(n=200, cublas=False), Call(1024, 512), Call(320, 320, ieee=True)],
    "sm_86": [LONG, OPENFOLD, Call(512, 256), Call(256, 128, ieee=True)],
    "sm_100": [LONG, Call(192, 64, dtype=torch.float16, model=True)],
    "gfx942": [LONG, Call(1024, 512), Call(320, 64, ieee=True)],
}


def label(call):
    changed = [f"{name}={value}" for name, value in call._asdict().items() if value != getattr(Call(), name)]
    return ",".join(changed).replace("torch.", "") or "leaderboard"


def on(target, *values, name):
    """A family's tests stay on one pytest-xdist worker, so that what they share is compiled once."""
    marks = [pytest.mark.xdist_group("compile-hopper" if target == "hopper" else "compile-portable")]
    if target == "hopper" and not HAS_HOPPER:
        marks.append(pytest.mark.skip(reason=NO_HOPPER))
    return pytest.param(target, *values, marks=marks, id=f"{target}-{name}")


@pytest.fixture(scope="session")
def build():
    with start_compiler() as compiler:

        def build(target, call):
            try:
                return compiler.submit(compile_call, target, call).result()
            except RuntimeError as error:
                if "Set 'TRITON_HIP_LLD_PATH'" in str(error):
                    pytest.skip("this Triton release needs ROCm's linker, ld.lld, which is not installed")
                raise

        yield build


@pytest.mark.parametrize(
    ("target", "call"), [on(target, call, name=label(call)) for target in CALLS for call in CALLS[target]]
)
def test_a_call_compiles_and_fits(build, target, call):
    _, kernels = choose_kernels(call.problem, TARGETS[target].support)
    project, contract = (name + "_hopper" * (target == "hopper") for name in ("project", "contract"))
    finishes = {GateFirstFinish: "finish_hopper", GateLastFinish: "finish_gate_last"}
    names = "pack", project, contract, finishes.get(type(kernels.finish), "finish")
    binaries = build(target, call)
    assert [binary.name for binary in binaries] == [f"{name}_kernel" for name in names]
    assert_fit(binaries, target)
    if target == "hopper" and call.hidden % 64 == 0:
        assert_no_spills(binaries)
        two_can_share = binaries[-1].shared_memory <= 113 * 1024
        assert two_can_share or kernels.finish.warpgroups == 2


def assert_no_spills(binaries):
    assert {binary.name: binary.spill_bytes for binary in binaries if binary.spill_bytes > SPILL_BYTES} == {}


def assert_fit(binaries, target):
    for binary in binaries:
        assert binary.arch == TARGETS[target].arch
        assert binary.shared_memory <= TARGETS[target].shared_memory, binary.name
        assert binary.tensor_memory <= TENSOR_MEMORY, binary.name
        # The Hopper projection's early loads rely on this order: see test_pdl.py.
        dependent = target == "hopper" and any(
            name in binary.name for name in ("pack", "hopper", "gate_last")
        )
        assert binary.dependent_launch == (("wait", "launch_dependents") if dependent else ()), binary.name


TRAINING = EVERY_OPTION._replace(backward=True)
FUSED = ("renormalise", "layer_backward")
HOPPER_FUSED = ("result_backward_hopper", "operand_backward_hopper")
TILED = ("renormalise", "gate_backward", "weight_gradient", "input_gradient")
WIDE = (*TILED, "norm_backward")  # No tile spans a norm's row.
BACKWARD_CALLS = [
    ("hopper", TRAINING._replace(dtype=torch.float32, autocast=True), HOPPER_FUSED),  # x takes most room
    ("sm_90", TRAINING, FUSED),  # the fullest shared memory
    ("sm_100", TRAINING, FUSED),  # all of the tensor memory
    ("sm_86", TRAINING._replace(dim=256, hidden=256), WIDE),
    ("gfx942", TRAINING._replace(dim=256, hidden=256, dtype=torch.float32), WIDE),
    ("sm_100", TRAINING._replace(dim=40, hidden=24, dtype=torch.float32), TILED),
]


@pytest.mark.parametrize(
    ("target", "call", "layers"), [on(*case, name=label(case[1])) for case in BACKWARD_CALLS]
)
def test_a_backward_pass_compiles_and_fits(build, target, call, layers):
    binaries = build(target, call)
    forward = (name + "_hopper" * (target == "hopper") for name in ("project", "contract"))
    kernels = ("join", "fold", *layers, "add_up", *forward, "unfold")
    assert {binary.name for binary in binaries} == {f"{kernel}_kernel" for kernel in kernels}
    assert_fit(binaries, target)
    assert_no_spills(binary for binary in binaries if "hopper" in binary.name)


@pytest.mark.parametrize(
    ("target", "call"),
    [
        on("hopper", BOLTZ, name="boltz"),
        on("hopper", OPENFOLD, name="openfold"),
        on("sm_90", OPENFOLD, name="openfold"),
    ],
)
def test_a_backward_pass_with_the_residual_compiles_and_fits(build, target, call):
    binaries = build(target, call._replace(backward=True))
    assert_fit(binaries, target)
    if target == "hopper":
        *others, last = (binary for binary in binaries if "hopper" in binary.name)
        assert_no_spills(others)
        # Adding the residual's gradient leaves it up to six registers short, depending on the release.
        assert last.name == "operand_backward_hopper_kernel" and last.spill_bytes <= SPILL_BYTES + 24


def rules(target, call):
    """What the rules decide for a call, apart from the counts that merely follow its sizes."""
    problem, kernels = choose_kernels(call.problem, TARGETS[target].support)
    project, finish = kernels.project, kernels.finish
    yield kernels.contract.otherwise if isinstance(kernels.contract, CublasContract) else kernels.contract
    if isinstance(project, HopperProject):
        yield from ((name, getattr(project, name)) for name in ("warpgroups", "subtile_rows", "staging"))
    else:
        yield from (replace(project, depth=0, precision="ieee"), ("depth", project.depth), project.precision)
    if isinstance(finish, HopperFinish):
        yield from (("finish", name, getattr(finish, name)) for name in ("warpgroups", "staging"))
        if isinstance(finish, GateLastFinish):
            yield from (("smem blocks", finish.smem_blocks > 0), ("resident", finish.resident))
            yield "x fits the ring", finish.stages >= problem.dim // 64 * problem.dtype.itemsize // 2
        else:
            weights = problem.dim * problem.hidden * (1 + problem.recompute_gate) // 64**2
            yield "resident", finish.weight_stages >= weights
        yield "recompute_gate and gate_last", problem.recompute_gate, call.model
    else:
        yield replace(finish, precision="ieee")


def test_the_calls_reach_every_rule():
    sizes = itertools.product(range(64, 1025, 64), range(64, 513, 64), (64, 200))
    options = [{}, {"model": True}, {"model": True, "dtype": torch.bfloat16}, {"ieee": True}]
    calls = [Call(*size, **option) for size in sizes for option in options]
    possible = {rule for target in TARGETS for call in calls for rule in rules(target, call)}
    reached = {rule for target in CALLS for call in CALLS[target] for rule in rules(target, call)}
    assert possible - reached == set()


# Triton specialises on an integer that is 1 or a multiple of 16. At 129, cuBLAS takes over the contraction.
@pytest.mark.parametrize(
    ("target", "first"), [on(target, n, name=n) for target in ("hopper", "sm_90") for n in (1, 99, 240)]
)
def test_forty_new_lengths_compile_at_most_twice(build, target, first):
    seen = {binary.identity for binary in build(target, Call(n=first))}
    compiled = []
    for n in range(first + 1, first + 41):
        for binary in build(target, Call(n=n)):
            if binary.identity not in seen:
                seen.add(binary.identity)
                compiled.append((n, binary.name))
        assert len(compiled) <= 2
