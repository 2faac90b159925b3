"""The hosts' own blocks hand their residual and their dropout to a patched layer, and compute the same."""

from functools import partial

import pytest
import torch
from host_helpers import BLOCKS, DIM, build, build_block, inputs, patched, require
from inputs import normal, pick, randomise
from model_helpers import BOUNDS, IEEE_BOUND, relative_error
from paths import Outline, assert_path
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from trimul import explain
from trimul.dispatch import call

pytestmark = pytest.mark.xdist_group("hosts")
every_block = pytest.mark.parametrize("host", BLOCKS)
GRADIENT_BOUND = 3e-3
KERNEL_WIDTHS = pick(gpu={"dim": 128, "hidden": 128}, interpreter={"dim": DIM, "hidden": 16})


@pytest.fixture
def calls(monkeypatch):
    """For each eager call of the update: whether it adds x, and the shape of its dropout mask or None."""
    found, run_eagerly = [], call.run_eagerly

    def record(x, mask, weights, variant, bound, dropout):
        found.append((variant.residual, dropout if dropout is None else tuple(dropout.shape)))
        return run_eagerly(x, mask, weights, variant, bound, dropout)

    monkeypatch.setattr(call, "run_eagerly", record)
    return found


def step(block, run, z, mask, gradients=False):
    """From one seed: the result, any gradients, and a draw that shows the random state afterwards."""
    torch.manual_seed(7)
    z = z.clone().requires_grad_(gradients)
    block.zero_grad()
    with torch.set_grad_enabled(gradients):
        found = {"z": run(block, z, mask, False)}
    if gradients:
        found["z"].backward(normal(*z.shape, seed=2, device=z.device))
        found["dz"] = z.grad
        found |= {name: weight.grad for name, weight in block.named_parameters() if "tri_mul" in name}
    return found, torch.rand(3, device=z.device)


def assert_steps_alike(got, expected, bound, gradient_bound):
    assert torch.equal(got[1], expected[1])
    for name, value in expected[0].items():
        assert got[0][name].dtype == value.dtype
        assert relative_error(got[0][name], value) <= (bound if name == "z" else gradient_bound), name


def masks_of(host, training, batch, n):
    if host.startswith("boltz"):
        return [(batch, n, 1, 1)] * 2
    if host == "esmfold":
        return [(batch, n, 1, DIM), (batch, 1, n, DIM)]
    return [(batch, 1, n, DIM) if training and host != "esmfold2" else None] * 2


@every_block
@pytest.mark.parametrize("training", [False, True], ids=["eval", "training"])
def test_a_block_is_fused_and_draws_the_same_masks(plain, calls, host, training):
    (block, run), (z, mask) = build_block(host, dropout=0.25), inputs()
    ours = patched(randomise(block).train(training))
    assert "fused in 0 of 2" in explain(ours)
    got = step(ours, run, z, mask, training)
    assert calls == [(True, shape) for shape in masks_of(host, training, *z.shape[:2])]
    assert_steps_alike(got, step(block, run, z, mask, training), IEEE_BOUND, 10 * IEEE_BOUND)
    assert "fused in 2 of 2" in explain(ours) and explain(ours).count("; residual fused") == 2


@every_block
def test_a_block_trains_on_the_kernels(device, fastest_family, calls, host):
    block, run = build_block(host, dropout=0.25, **KERNEL_WIDTHS)
    z, mask = inputs(pick(gpu=37, interpreter=4), KERNEL_WIDTHS["dim"], 1, device)
    for name, part in list(block.named_modules()):
        if isinstance(part, torch.nn.ReLU):  # Any rounding flips a few of its gradients from 0 to 1.
            block.set_submodule(name, torch.nn.Softplus())
    ours = patched(randomise(block).to(device).train())
    got = step(ours, run, z, mask, gradients=True)
    assert [residual for residual, _ in calls] == [True, True]
    assert_steps_alike(got, step(block, run, z, mask, gradients=True), BOUNDS[torch.float32], GRADIENT_BOUND)


@every_block
@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256])
@torch.no_grad()
def test_under_autocast_a_block_infers_on_each_familys_kernels(device, family, calls, host, dim):
    assert_path(Outline(dim, dim), family, project=family, finish=family)
    (block, run), (z, mask) = build_block(host, dim=dim, hidden=dim), inputs(37, dim, 1, device)
    ours = patched(randomise(block).to(device))
    with torch.autocast("cuda", torch.bfloat16):
        got, expected = run(ours, z, mask, False), run(block, z, mask, False)
    assert [residual for residual, _ in calls] == [True, True] and got.dtype == expected.dtype
    assert relative_error(got, expected) <= 4 * BOUNDS[torch.bfloat16]  # All of its other layers round too.


@every_block
@torch.inference_mode()
def test_under_autocast_a_block_keeps_its_dtype(plain, calls, host):
    (block, run), (z, mask) = build_block(host), inputs()
    ours = patched(randomise(block))
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = run(ours, z, mask, False), run(block, z, mask, False)
    assert [residual for residual, _ in calls] == [True, True] and got.dtype == expected.dtype
    assert relative_error(got, expected) <= 4 * BOUNDS[torch.bfloat16]  # All of its other layers round too.


@pytest.mark.parametrize("host", ["boltz", "openfold3", "protenix"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_is_fused_both_times(plain, calls, host, reentrant):
    (block, run), (z, mask) = build_block(host, dropout=0.25), inputs()
    ours = patched(randomise(block).train())

    def checkpointed(*arguments):
        return checkpoint(run, *arguments, use_reentrant=reentrant)

    got = step(ours, checkpointed, z, mask, gradients=True)
    assert [residual for residual, _ in calls] == [True] * 4
    assert_steps_alike(got, step(block, run, z, mask, gradients=True), IEEE_BOUND, 10 * IEEE_BOUND)


@pytest.mark.parametrize("selective", [False, True])
def test_a_hook_that_goes_between_the_passes_does_not_upset_a_checkpoint(
    fastest_family, device, calls, selective
):
    (block, run), (z, mask) = build_block("boltz", dropout=0.25), inputs(3, DIM, 1, device)
    ours = patched(randomise(block).to(device).train())
    contexts = partial(create_selective_checkpoint_contexts, [])
    options = {"context_fn": contexts} if selective else {}

    def hooked_once(*arguments):
        with ours.tri_mul_in.register_forward_hook(lambda *_: None):
            return checkpoint(run, *arguments, use_reentrant=False, **options)

    got = step(ours, hooked_once, z, mask, gradients=True)
    assert [residual for residual, _ in calls] == ([] if selective else [True, False, True, True])
    assert_steps_alike(got, step(block, run, z, mask, gradients=True), BOUNDS[torch.float32], GRADIENT_BOUND)


@torch.no_grad()
def test_protenixs_default_inference_is_fused_and_leaves_z_be(plain, calls):
    make = require("protenix.model.modules.pairformer").PairformerBlock
    block = randomise(make(c_z=DIM, c_s=0, c_hidden_mul=DIM, c_hidden_pair_att=8, no_heads_pair=2))
    z, _ = inputs()
    before = z.clone()
    _, got = patched(block)(None, z, None, triangle_multiplicative="cuequivariance", inplace_safe=True)
    assert calls == [(True, None)] * 2 and torch.equal(z, before)
    assert relative_error(got, block(None, z, None)[1]) <= IEEE_BOUND


@torch.no_grad()
def test_a_layers_own_sum_keeps_the_layout_of_z(plain):
    z = inputs()[0].transpose(1, 2)
    options = {"triangle_multiplicative": "cuequivariance", "inplace_safe": True, "_add_with_inplace": True}
    layer = build("protenix", hidden=DIM)
    got, expected = patched(layer)(z, **options), z + layer(z)
    assert got.stride() == expected.stride() and relative_error(got, expected) <= IEEE_BOUND


@pytest.mark.parametrize("host", ["protenix", "opendde"])
def test_a_hosts_own_dropout_kernel_gets_the_real_update(plain, calls, monkeypatch, host):
    (block, run), (z, mask) = build_block(host, dropout=0.25), inputs()
    monkeypatch.setattr(require(f"{host}.model.modules.fused_ops"), "TRITON_FUSED_OPS_AVAILABLE", True)
    step(patched(randomise(block).train()), run, z, mask)
    assert calls == [(False, None)] * 2


@pytest.mark.parametrize(
    ("host", "name"),
    [
        ("boltz", "tri_mul_out"),
        ("openfold3", "ps_dropout_row_layer"),
        ("esmfold", "row_drop"),
        ("esm", "tri_mul_in"),
    ],
)
def test_a_hook_sees_the_real_update(plain, host, name):
    (block, run), (z, mask) = build_block(host, dropout=0.25), inputs()

    def first_seen(block):
        seen = []
        block.get_submodule(name).register_forward_hook(lambda module, arguments, result: seen.append(result))
        step(block, run, z, mask)
        return seen[0]

    ours, theirs = first_seen(patched(randomise(block).train())), first_seen(block)
    assert type(ours) is torch.Tensor and relative_error(ours, theirs) <= IEEE_BOUND


@torch.no_grad()
def test_a_compiled_block_computes_the_same(plain):
    (block, run), (z, mask) = build_block("esmfold2"), inputs()
    torch.compiler.reset()
    compiled = torch.compile(patched(randomise(block)), fullgraph=True, backend="aot_eager")
    assert relative_error(run(compiled, z, mask, False), run(block, z, mask, False)) <= IEEE_BOUND
