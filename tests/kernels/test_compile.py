"""Every kernel compiles for the GPUs that it is meant for, and fits them. None of this needs a GPU."""

import itertools

import pytest
import torch
from ahead_of_time import HAS_HOPPER, NO_HOPPER, TARGETS, Call, compile_call, start_compiler

from benchmarks.stand_in import CARDS, Card, compile_as
from trimul.kernels import configs
from trimul.kernels.configs import (
    CublasContract,
    GateLastFinish,
    HopperFinish,
    HopperProject,
    WideFinish,
)
from trimul.kernels.rules.choose import choose_backward, choose_kernels
from trimul.runtime.release import triton_release

pytest.importorskip("triton")

TENSOR_MEMORY = 512  # columns
LONG = Call(n=200, cublas=False)  # the largest tiles of the contraction
EVERY_OPTION = Call(dtype=torch.bfloat16, model=True, incoming=True, biases=True, mask=None)

# The widths of real models: two programs to an SM; again; the wide finish.
SQUARE = [
    EVERY_OPTION._replace(dim=64, hidden=64, add=True),
    *(Call(dim, dim, dtype=torch.bfloat16, model=True, mask=torch.bool) for dim in (128, 256)),
]
SPILL_BYTES = 0 if triton_release() < (3, 9) else 128  # 3.9's ptxas keeps a few addresses on the stack.
PORTABLE_SPILL_BYTES = 256
SPILLS_BOUNDED = ("sm_80", "sm_89", "sm_100", "sm_120")
IEEE = Call(model=True, incoming=True, ieee=True, biases=True, residual=True)
BOLTZ = Call(model=True, autocast=True, residual=True, dropout=torch.float32)
OPENFOLD = Call(dtype=torch.bfloat16, model=True, residual=True, dropout=torch.bfloat16, by_channel=True)

# A call takes seconds to compile, so each rule goes to the targets where it comes closest to not fitting.
CALLS = {
    "hopper": [
        Call(),  # three warpgroups, with resident weights; the finish computes the gate
        Call(384, mask=torch.int64),  # two warpgroups, with weights that are not resident; the gate is stored
        *SQUARE,
        Call(384, 256),  # The finish's weights are not resident.
        BOLTZ,
        OPENFOLD,
        BOLTZ._replace(dim=512, hidden=512),  # Blocks wait in shared memory, in both kernels.
        OPENFOLD._replace(dim=256, hidden=256),  # The dropout mask passes through the ring.
        Call(192, 100, model=True, biases=True),  # the fullest shared memory, and then the portable finish
        Call(192, 128, model=True, biases=True),  # The moments leave room for one stage fewer.
    ],
    "sm_90": [LONG, IEEE, Call(512, 512, dtype=torch.bfloat16, model=True)],
    "sm_80": [
        EVERY_OPTION._replace(n=200, cublas=False, add=True),
        BOLTZ._replace(dim=384, hidden=384),
        IEEE,
    ],
    "sm_89": [BOLTZ, OPENFOLD, OPENFOLD._replace(dim=256, hidden=256), Call(256, 256), Call(1024, 512)],
    "sm_100": [LONG, IEEE._replace(dim=256, hidden=256)],
    "sm_120": [BOLTZ._replace(dim=64, hidden=64), EVERY_OPTION._replace(dim=512, hidden=512), Call(384)],
    "gfx942": [Call(256, 256, n=200, cublas=False), IEEE._replace(dim=320, hidden=24)],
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


KERNEL_NAMES = {
    configs.Pack: ["pack"],
    configs.Project: ["project"],
    configs.TiledProject: ["project_norm", "project_tiled"],
    configs.HopperProject: ["project_hopper"],
    configs.Contract: ["contract"],
    configs.CublasContract: ["contract"],  # These calls tell it to stand aside.
    configs.HopperContract: ["contract_hopper"],
    configs.Finish: ["finish"],
    configs.TiledFinish: ["finish_norm", "finish_tiled"],
    configs.GateFirstFinish: ["finish_hopper"],
    configs.GateLastFinish: ["finish_gate_last"],
    configs.WideFinish: ["finish_wide"],
}


@pytest.mark.parametrize(
    ("target", "call"), [on(target, call, name=label(call)) for target in CALLS for call in CALLS[target]]
)
def test_a_call_compiles_and_fits(build, target, call):
    problem, kernels = choose_kernels(call.problem, TARGETS[target].support)
    names = [name for config in kernels for name in KERNEL_NAMES[type(config)]]
    if problem.late_norm:  # It waits last, and so relies on the projection's wait.
        names.insert(names.index("project_hopper") + 1, "pack_late_norm")
    binaries = build(target, call)
    assert [binary.name for binary in binaries] == [f"{name}_kernel" for name in names]
    assert_fit(binaries, target)
    assert isinstance(kernels.project, HopperProject) == (target == "hopper")
    if call.dim % 64 == call.hidden % 64 == 0:  # Only the first norm's pivots are read one at a time.
        assert max(binary.narrow_accesses for binary in binaries if "pack" not in binary.name) <= 24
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
        if target in SPILLS_BOUNDED:
            assert binary.spill_bytes <= PORTABLE_SPILL_BYTES, binary.name
        assert binary.tensor_memory <= TENSOR_MEMORY, binary.name
        # The Hopper projection's early loads rely on this order: see test_pdl.py.
        dependent = target == "hopper" and any(
            name in binary.name for name in ("pack", "hopper", "gate_last", "wide")
        )
        assert binary.dependent_launch == (("wait", "launch_dependents") if dependent else ()), binary.name


TRAINING = EVERY_OPTION._replace(backward=True)
FUSED = ("renormalise", "layer_backward")
HOPPER_FUSED = ("result_backward_hopper", "operand_backward_hopper")
TILED = ("renormalise", "gate_backward", "weight_gradient", "input_gradient")
WIDE = (*TILED, "norm_backward")  # No tile spans a norm's row.
BY_CUBLAS = ("renormalise", "gate_backward", "weight_gradient", "norm_backward")
HOPPER_WIDE = ("renormalise", "gate_backward_hopper", "source_gradient_hopper")
BACKWARD_CALLS = [
    ("hopper", BOLTZ._replace(dim=256, hidden=256, backward=True), HOPPER_WIDE),
    ("hopper", Call(256, 256, model=True, autocast=True, backward=True), HOPPER_WIDE),  # float32 dx, alone
    ("hopper", BOLTZ._replace(dim=256, hidden=256, dtype=torch.bfloat16, backward=True), HOPPER_WIDE),
    ("hopper", TRAINING._replace(dim=384, hidden=192), (*HOPPER_WIDE, "norm_backward")),
    ("hopper", TRAINING._replace(dtype=torch.float32, autocast=True), HOPPER_FUSED),  # x takes most room
    ("sm_90", TRAINING, FUSED),  # the fullest shared memory
    ("sm_100", TRAINING, FUSED),  # all of the tensor memory
    ("sm_80", TRAINING._replace(residual=True), TILED),
    ("sm_89", TRAINING._replace(dim=512, hidden=512), BY_CUBLAS),
    ("sm_120", TRAINING._replace(dim=384, hidden=384, dtype=torch.float32, ieee=True), WIDE),
    ("gfx942", TRAINING._replace(dim=256, hidden=256, dtype=torch.float32), WIDE),
    ("sm_100", TRAINING._replace(dim=40, hidden=24, dtype=torch.float32), TILED),
]


@pytest.mark.parametrize(
    ("target", "call", "layers"), [on(*case, name=label(case[1])) for case in BACKWARD_CALLS]
)
def test_a_backward_pass_compiles_and_fits(build, target, call, layers):
    binaries = build(target, call)
    problem, _ = choose_kernels(call.problem, TARGETS[target].support)
    choice = choose_backward(problem, TARGETS[target].support, of_x=True)
    forward = KERNEL_NAMES[type(choice.project)] + KERNEL_NAMES[type(choice.contract)]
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
    assert_no_spills(binary for binary in binaries if "hopper" in binary.name)


def portable_rules(config):
    """A pass's kernel for its norm, its precision and its tiles are chosen apart."""
    fields = {name: value for name, value in vars(config).items() if name not in ("why", "fallback")}
    for name in ("norm", "precision"):
        yield config.pass_name, fields.pop(name, None)
    if type(config) is configs.Project:
        yield "depth", fields.pop("depth")
    yield type(config), *fields.values()


def rules(target, call):
    """What the rules decide for a call, apart from the counts that merely follow its sizes."""
    problem, kernels = choose_kernels(call.problem, TARGETS[target].support)
    project, finish = kernels.project, kernels.finish
    yield kernels.contract.otherwise if isinstance(kernels.contract, CublasContract) else kernels.contract
    if isinstance(project, HopperProject):
        yield "smem blocks in the projection", project.smem_blocks > 0
        yield from ((name, getattr(project, name)) for name in ("warpgroups", "subtile_rows", "staging"))
    else:
        yield from portable_rules(project)
    if isinstance(finish, HopperFinish):
        yield from (("finish", name, getattr(finish, name)) for name in ("warpgroups", "staging"))
        if isinstance(finish, WideFinish):
            yield "smem blocks", finish.smem_blocks > 0
        elif not isinstance(finish, GateLastFinish):
            weights = problem.dim * problem.hidden * (1 + problem.recompute_gate) // 64**2
            yield "resident", finish.weight_stages >= weights
        yield "recompute_gate and gate_last", problem.recompute_gate, call.model
    else:
        yield from portable_rules(finish)


@pytest.mark.parametrize("targets", [TARGETS, SPILLS_BOUNDED], ids=["all", "spills-bounded"])
def test_the_calls_reach_every_rule(targets):
    sizes = itertools.product(range(64, 1025, 64), range(64, 513, 64), (64, 200))
    options = [{}, {"model": True}, {"model": True, "dtype": torch.bfloat16}, {"model": True, "ieee": True}]
    calls = [Call(*size, **option) for size in sizes for option in options]
    possible = {rule for target in targets for call in calls for rule in rules(target, call)}
    reached = {rule for target in targets for call in CALLS[target] for rule in rules(target, call)}
    assert possible - reached == set()


@pytest.mark.parametrize("target", [on("sm_90", name="as-ada")])
def test_a_stand_in_compiles_the_older_cards_code_within_its_shared_memory(target):
    with start_compiler() as compiler:
        compiler.submit(compile_as, CARDS["ada"]).result()
        binaries = compiler.submit(compile_call, target, Call(64, 64)).result()
        assert {(binary.arch, binary.wgmma) for binary in binaries} == {(90, False)}
        _, _, contract, _ = binaries  # It takes 32 KiB, so Ada's SM holds three.
        assert 228 * 1024 // (contract.shared_memory + 1024) == 3
    with start_compiler() as compiler:
        compiler.submit(compile_as, Card("cramped", 8, 6, sm_bytes=4096)).result()
        with pytest.raises(RuntimeError, match="out of resource: shared memory"):
            compiler.submit(compile_call, target, Call(64, 64)).result()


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
