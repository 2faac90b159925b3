"""`patch` and `unpatch`, against the hosts' own installed classes.

A host that is missing is skipped, unless TRIMUL_REQUIRE_HOSTS=1. Tests of wiring take plain PyTorch.
"""

import copy
import inspect
import io
import itertools
import pickle
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from host_helpers import (
    BLOCKS,
    DIM,
    MODULES,
    OPENFOLDS,
    N,
    assert_alike,
    both_directions,
    build,
    build_block,
    every_host,
    inputs,
    is_patched,
    patched,
    require,
)
from inputs import normal, random_mask, randomise
from model_helpers import BOUNDS, DIRECTIONS, IEEE_BOUND, Recorder, formula, relative_error
from outside import run_python
from torch import nn
from torch.nn.utils import parametrizations, prune

from trimul import TriangleMultiplication, patch, unpatch

# The hosts are slow to import, so one worker runs them all.
pytestmark = pytest.mark.xdist_group("hosts")


def in_place_options(chunks=(256, 2, None)):
    for safe, add, chunk in itertools.product((False, True), (False, True), chunks):
        yield {"inplace_safe": safe, "_add_with_inplace": add, "_inplace_chunk_size": chunk}


# Values


@every_host
@both_directions
@torch.no_grad()
def test_a_layer_on_the_kernels(device, family, host, direction):
    n, dim, hidden = (37, 64, 128) if device.type == "cuda" else (N, DIM, 16)
    layer = build(host, direction, dim, hidden).to(device)
    z, mask = inputs(n, dim, 1, device)
    got = patched(layer)(z, mask)
    assert got.dtype == z.dtype
    assert relative_error(got, layer(z, mask)) <= BOUNDS[torch.float32]


@every_host
@both_directions
def test_masks(plain, host, direction):
    layer, (z, mask) = build(host, direction), inputs()
    masks = [mask, mask.bool(), mask.long(), 0.5 * mask, mask[:1]]
    for mask in masks if host.startswith("boltz") else [*masks, None]:
        assert_alike(layer, patched(layer), z, mask)


@pytest.mark.parametrize("host", OPENFOLDS)
@pytest.mark.parametrize("inplace_safe", [False, True])
def test_templates_and_no_batch(plain, host, inplace_safe):
    layer = build(host)
    for z, mask in ((normal(2, 3, N, N, DIM), random_mask(2, 1, N, N)), (normal(N, N, DIM), None)):
        assert_alike(layer, patched(layer), z, mask, inplace_safe=inplace_safe)


@pytest.mark.parametrize("host", OPENFOLDS)
@both_directions
def test_in_place_options(plain, host, direction):
    layer, (z, mask) = build(host, direction), inputs()
    for options in in_place_options():
        # Only the fused layer can work in place without chunks: the others raise TypeError.
        if host.endswith("fused") or not options["inplace_safe"] or options["_inplace_chunk_size"]:
            assert_alike(layer, patched(layer), z, mask, **options)


@pytest.mark.parametrize("host", OPENFOLDS)
@torch.inference_mode()
def test_adding_in_place_on_the_kernels(device, family, host):
    n, dim, hidden = (37, 64, 128) if device.type == "cuda" else (N, DIM, 16)
    layer, (z, mask) = build(host, "incoming", dim, hidden).to(device), inputs(n, dim, 1, device)
    ours = z.clone().transpose(1, 2)  # as OpenFold3's blocks leave it
    assert patched(layer)(ours, mask, inplace_safe=True, _add_with_inplace=True) is ours
    z = z.transpose(1, 2)
    assert relative_error(ours - z, layer(z, mask)) <= BOUNDS[torch.float32]


@pytest.fixture
def library_calls(monkeypatch):
    """Stand the formula in for cuEquivariance, and list the calls that reach it."""
    calls = []

    def triangle_multiplicative_update(x, **arguments):
        calls.append(arguments)
        return formula(x, **arguments).to(x.dtype)

    stand_in = SimpleNamespace(triangle_multiplicative_update=triangle_multiplicative_update)
    monkeypatch.setitem(sys.modules, "cuequivariance_torch.primitives.triangle", stand_in)
    return SimpleNamespace(calls=calls, function=triangle_multiplicative_update)


@pytest.mark.parametrize(
    ("host", "hidden", "switch", "used"),
    [
        ("boltz", DIM, {"use_kernels": True}, True),
        ("boltzgen", DIM, {"use_kernels": True}, True),
        ("openfold3", 16, {"use_cueq_triangle_kernels": True}, True),
        ("openfold3-fused", 16, {"use_cueq_triangle_kernels": True}, True),
        ("protenix", DIM, {"triangle_multiplicative": "cuequivariance"}, True),
        ("protenix", 16, {"triangle_multiplicative": "cuequivariance"}, False),
    ],
)
@both_directions
def test_cuequivariance_branches(plain, library_calls, monkeypatch, host, hidden, switch, used, direction):
    layer, (z, mask) = build(host, direction, DIM, hidden), inputs()
    if host.startswith("openfold3"):  # It imports the function once, if it can.
        name = "triangle_multiplicative_update"
        monkeypatch.setattr(require(MODULES[host]), name, library_calls.function, raising=False)
    cases = [{}] if host.startswith("boltz") else [*in_place_options((256, None) if used else (256,))]
    for options in cases:
        assert_alike(layer, patched(layer), z, mask, **switch, **options)
    assert len(library_calls.calls) == len(cases) * used


@pytest.mark.parametrize("host", ["openfold3", "openfold3-fused"])
@both_directions
def test_openfold3s_triton_branch(plain, monkeypatch, host, direction):
    def linear(x, weight, bias=None, other=1.0, mask=1.0, add_tensor=0.0, apply_sigmoid=False):
        y = nn.functional.linear(x, weight, bias)
        return (y.sigmoid() if apply_sigmoid else y) * other * mask + add_tensor

    def layer_norm(x, weight, bias, eps):
        return nn.functional.layer_norm(x, weight.shape, weight, bias, eps)

    layer, (z, mask), module = build(host, direction), inputs(), require(MODULES[host])
    monkeypatch.setattr(module, "TRITON_AVAILABLE", True)
    monkeypatch.setattr(module, "triton_layernorm", layer_norm)
    monkeypatch.setattr(module, "triton_linear", linear)
    monkeypatch.setattr(module, "triton_linear_fused", linear)
    for options in in_place_options((256, 2)):
        options["use_triton_triangle_kernels"] = True
        if host == "openfold3-fused" and options["inplace_safe"] and options["_add_with_inplace"]:
            # Here the host computes z + update and drops it. Its callers expect the sum.
            with torch.no_grad():
                ours = z.clone()
                assert patched(layer)(ours, mask, **options) is ours
                assert relative_error(ours, z + layer(z, mask)) <= IEEE_BOUND
        else:
            assert_alike(layer, patched(layer), z, mask, **options)


def test_opendde_accepts_its_switch(plain):
    layer = build("opendde", hidden=DIM)
    assert_alike(layer, patched(layer), *inputs(), triangle_multiplicative="cuequivariance")


@pytest.mark.parametrize("host", ["protenix", "opendde"])
def test_an_unknown_implementation_is_still_refused(plain, host):
    layer = build(host, hidden=DIM)
    for either in (layer, patched(layer)):
        with pytest.raises(ValueError, match=r"triangle_multiplicative .*triton"):
            either(*inputs(), triangle_multiplicative="triton")


@every_host
@torch.no_grad()
def test_autocast_gives_the_hosts_dtype(plain, host):
    layer, (z, mask) = build(host), inputs()
    with torch.autocast("cpu", torch.bfloat16):
        got = patched(layer)(z, mask)
        assert got.dtype == layer(z, mask).dtype == torch.bfloat16
    assert relative_error(got, layer(z, mask)) <= BOUNDS[torch.bfloat16]


@every_host
def test_gradients_reach_the_hosts_parameters(plain, host):
    layer, (z, mask) = build(host, "incoming"), inputs()
    z.requires_grad_()
    got, expected = (
        torch.autograd.grad(either(z, mask), [z, *either.parameters()], normal(*z.shape, seed=2))
        for either in (patched(layer), layer)
    )
    assert all(relative_error(*pair) <= 3e-3 for pair in zip(got, expected, strict=True))


def test_adding_in_place_with_gradients(plain):
    layer, (z, mask) = build("esmfold"), inputs()
    ours = z.requires_grad_().clone()
    assert patched(layer)(ours, mask, inplace_safe=True, _add_with_inplace=True) is ours
    upstream = normal(*z.shape, seed=2)
    got, expected = (torch.autograd.grad(y, z, upstream)[0] for y in (ours, z + layer(z, mask)))
    assert relative_error(got, expected) <= IEEE_BOUND


@every_host
def test_the_layers_eps_is_used(plain, host):
    layer = build(host)
    for part in layer.children():
        if hasattr(part, "eps"):
            part.eps = 0.5
    assert_alike(layer, patched(layer), *inputs())


@pytest.mark.parametrize("host", ["boltz", "opendde", "esm"])
def test_norms_without_a_bias(plain, host):
    layer = build(host)
    for part in layer.children():
        if hasattr(part, "eps"):
            part.bias = None
    assert_alike(layer, patched(layer), *inputs())


@torch.no_grad()
def test_the_last_patch_decides_the_precision(device, family):
    layer = build("esmfold", dim=64 if device.type == "cuda" else DIM).to(device)
    z, mask = inputs(dim=layer.linear_z.in_features, batch=1, device=device)
    expected = copy.deepcopy(layer).double()(z.double(), mask)
    assert patch(layer) == patch(layer, precision="ieee") == 1
    assert relative_error(copy.deepcopy(layer)(z, mask), expected) <= IEEE_BOUND
    patch(layer)
    assert IEEE_BOUND < relative_error(layer(z, mask), expected) <= BOUNDS[torch.float32]


@both_directions
def test_a_boltz_layers_state_dict_loads_into_the_module(plain, direction):
    layer, ours = build("boltz", direction), TriangleMultiplication(DIM, direction=direction)
    ours.load_state_dict(layer.state_dict())
    assert_alike(layer, ours, *inputs())


# Whole blocks


@pytest.mark.parametrize("host", BLOCKS)
@torch.no_grad()
def test_a_whole_block(plain, host):
    (block, run), (z, mask) = build_block(host), inputs()
    ours = copy.deepcopy(randomise(block))
    assert patch(ours) == 2
    names = [name.removesuffix("._engine") for name, part in ours.named_modules() if is_patched(part)]
    assert names == ["tri_mul_out", "tri_mul_in"]
    for safe in (False, True):
        expected = run(block, z.clone(), mask, safe)
        assert relative_error(run(ours, z.clone(), mask, safe), expected) <= IEEE_BOUND
    assert unpatch(ours) == 2
    assert torch.equal(run(ours, z.clone(), mask, True), expected)


@every_host
@torch.no_grad()
def test_a_patched_layer_compiles_once_for_every_length(plain, host):
    layer, backend = patched(build(host, "incoming")), Recorder()
    options = {"inplace_safe": True, "_add_with_inplace": True} if host in OPENFOLDS else {}
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for n in (5, 7):
        with torch.autocast("cpu", torch.bfloat16, enabled=host in ("boltz", "protenix", "esmfold")):
            assert_alike(layer, compiled, *inputs(n), **options)
    assert backend.updates() == [1]


@pytest.mark.gpu
@torch.no_grad()
def test_a_patched_layer_compiles_with_inductor(device, family):
    from torch._inductor import config

    torch.compiler.reset()
    layer = build("esmfold", dim=64).to(device)
    compiled = torch.compile(patched(layer), fullgraph=True, dynamic=True)
    for n, stance in ((37, "default"), (149, "fail_on_recompile")):
        z, mask = inputs(n, 64, 1, device)
        expected = layer(z, mask)
        with config.patch(compile_threads=1), torch.compiler.set_stance(stance):
            assert relative_error(compiled(z, mask), expected) <= BOUNDS[torch.float32]


# What patching keeps


@every_host
@both_directions
def test_forward_has_the_hosts_signature(host, direction):
    def signature(layer):
        return [(p.name, p.kind, p.default) for p in inspect.signature(layer.forward).parameters.values()]

    layer = build(host, direction)
    assert signature(patched(layer)) == signature(layer)


@every_host
def test_patching_changes_only_the_class(host):
    layer = build(host)
    kind, text, attributes = type(layer), repr(layer), dict(vars(layer))
    parameters, state = dict(layer.named_parameters()), copy.deepcopy(layer.state_dict())
    assert patch(layer) == 1
    assert is_patched(layer)
    assert isinstance(layer, kind)
    assert (repr(layer), vars(layer)) == (text, attributes)
    assert [(name, id(p)) for name, p in layer.named_parameters()] == [
        (n, id(p)) for n, p in parameters.items()
    ]
    assert list(layer.state_dict()) == list(state)
    assert all(map(torch.equal, layer.state_dict().values(), state.values()))
    assert not is_patched(build(host))

    assert unpatch(layer) == 1
    assert type(layer) is kind
    assert vars(layer) == attributes
    assert unpatch(layer) == 0


@every_host
@torch.no_grad()
def test_weights_are_read_where_they_lie(plain, monkeypatch, host):
    layer, given = patched(build(host)), []
    monkeypatch.setattr("trimul.dispatch.frugal.update", lambda x, mask, weights, *_: given.extend(weights))
    layer(*inputs())
    storages = {weight.untyped_storage().data_ptr() for weight in given if weight is not None}
    assert storages == {parameter.untyped_storage().data_ptr() for parameter in layer.parameters()}


@every_host
def test_later_changes_to_the_weights_are_seen(plain, host):
    layer = build(host)
    ours = patched(layer)
    assert_alike(layer, ours, *inputs())
    for seed, assign in ((1, False), (2, True)):
        ours.load_state_dict(copy.deepcopy(randomise(layer, seed).state_dict()), assign=assign)
        assert_alike(layer, ours, *inputs())


@torch.no_grad()
def test_the_kernels_see_later_changes_to_the_weights(device, family):
    n, dim = (37, 64) if device.type == "cuda" else (N, DIM)
    layer, (z, mask) = build("esmfold", dim=dim).to(device), inputs(n, dim, 1, device)
    ours = patched(layer)
    ours(z, mask)
    for mine, theirs in zip(ours.parameters(), randomise(layer, 1).parameters(), strict=True):
        mine.data.copy_(theirs)  # This changes neither the address nor the version.
    assert relative_error(ours(z, mask), layer(z, mask)) <= BOUNDS[torch.float32]


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_pickle(model):
    return pickle.loads(pickle.dumps(model))


@every_host
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle, through_torch_save])
def test_a_copy_is_patched_and_independent(plain, host, duplicate):
    layer = build(host, "incoming")
    original = patched(layer, precision="ieee")
    twin = duplicate(original)
    assert type(twin) is type(original)
    unpatch(randomise(original, 1))
    assert is_patched(twin)
    assert_alike(layer, twin, *inputs())
    assert unpatch(twin) == 1
    assert type(twin) is type(layer)


def test_pickles_name_a_function_that_must_not_move():
    layer = patched(build("esmfold"))
    assert pickle.dumps(layer, protocol=0).startswith(b"ctrimul.hosts\nnew_layer\n")
    unpatch(layer)
    assert b"trimul" not in pickle.dumps(layer)


def test_hooks_on_the_layer_still_run(plain):
    layer, results = build("esmfold"), []
    layer.register_forward_hook(lambda layer, arguments, result: results.append(result))
    patch(layer)
    result = layer(*inputs())
    assert len(results) == 1
    assert results[0] is result


def test_patching_twice_is_patching_once():
    layer = build("esmfold")
    kind = type(layer)
    assert patch(layer) == 1
    once = type(layer)
    assert patch(layer) == 1
    assert type(layer) is once
    assert unpatch(layer) == 1
    assert type(layer) is kind


def test_every_layer_is_counted_once():
    layers = [build(host, direction) for host in MODULES for direction in DIRECTIONS]
    model = nn.Sequential(nn.ModuleList(layers), nn.Linear(2, 2), layers[0])
    assert patch(model) == 22
    assert all(map(is_patched, layers))
    assert unpatch(model) == 22
    assert not any(map(is_patched, layers))


def test_a_subclass_is_patched_unless_it_has_its_own_forward():
    heir, rebel = build("esmfold"), build("esmfold")

    class Heir(type(heir)):
        pass

    class Rebel(type(rebel)):
        def forward(self, z):
            return z

    heir.__class__, rebel.__class__ = Heir, Rebel
    with pytest.warns(RuntimeWarning, match=r"leaves out 1 \(Rebel\), because it has its own forward"):
        assert patch(nn.Sequential(heir, rebel)) == 1
    assert is_patched(heir)
    assert isinstance(heir, Heir)
    assert type(rebel) is Rebel


def test_a_parametrised_weight_is_followed(plain):
    layer = build("esmfold")
    parametrizations.weight_norm(layer.linear_z)
    ours = patched(randomise(layer))
    assert_alike(layer, ours, *inputs())
    assert_alike(layer, torch.compile(ours, fullgraph=True, backend=Recorder()), *inputs())


def test_a_weight_that_is_a_plain_attribute_is_followed(plain):
    """As FSDP and DataParallel leave it."""
    layer = build("esmfold")
    ours = patched(layer)
    del ours.linear_z.weight
    ours.linear_z.weight = layer.linear_z.weight.detach()
    assert_alike(layer, ours, *inputs())


# What is refused


@pytest.mark.parametrize("model", [nn.Linear(2, 2), nn.Sequential(), TriangleMultiplication(8)])
def test_a_model_without_a_known_layer_is_refused(model):
    with pytest.raises(ValueError, match="has no triangle multiplicative update"):
        patch(model)
    assert unpatch(model) == 0


@pytest.mark.parametrize("function", [patch, unpatch])
def test_only_a_module_is_accepted(function):
    with pytest.raises(TypeError, match=r"^model is dict"):
        function({})


def test_a_bad_precision_is_refused():
    layer = build("esmfold")
    with pytest.raises(ValueError, match=r"^precision is 'full'"):
        patch(layer, precision="full")
    assert not is_patched(layer)


class Adapter(nn.Linear):
    """As low-rank adapters are often written: `weight` is there, and is not the whole story."""

    def forward(self, x):
        return super().forward(x) + x


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda layer: setattr(layer, "linear_z", Adapter(DIM, DIM)), TypeError, "Adapter"),
        (lambda layer: setattr(layer, "linear_z", nn.Sequential(layer.linear_z)), TypeError, "Sequential"),
        (lambda layer: setattr(layer, "layer_norm_in", nn.RMSNorm(DIM, 1e-5)), TypeError, "RMSNorm"),
        (lambda layer: setattr(layer.layer_norm_out, "eps", 1e-3), ValueError, "eps"),
        (
            lambda layer: setattr(layer, "forward", partial(layer.forward)),
            ValueError,
            "'1' has had its forward",
        ),
        (lambda layer: setattr(layer.linear_g, "forward", torch.neg), ValueError, "'1.linear_g'"),
        (lambda layer: layer.linear_g.register_forward_hook(print), ValueError, "'1.linear_g'"),
        (lambda layer: prune.identity(layer.linear_z, "weight"), ValueError, "'1.linear_z'"),
    ],
    ids=["adapter", "sequence", "norm", "eps", "wrapped", "wrapped sublayer", "hooked sublayer", "pruned"],
)
def test_a_layer_that_would_be_wrong_is_refused_and_nothing_changes(spoil, error, message):
    model = nn.Sequential(*(build("esmfold") for _ in range(3)))
    spoil(model[1])
    kinds = [type(part) for part in model.modules()]
    with pytest.raises(error, match=message):
        patch(model)
    assert [type(part) for part in model.modules()] == kinds


def test_a_norm_in_place_of_a_linear_layer_is_refused():
    layer = build("esmfold")
    layer.linear_g = nn.LayerNorm(DIM)
    with pytest.raises(TypeError, match=r"^sublayer 'linear_g' .* expected a plain Linear"):
        patch(layer)


def test_a_norm_without_a_weight_or_a_missing_sublayer_is_refused():
    layer = build("openfold3")
    layer.layer_norm_in = nn.LayerNorm(DIM, elementwise_affine=False)
    with pytest.raises(TypeError, match=r"^sublayer 'layer_norm_in' has no weight"):
        patch(layer)
    layer.layer_norm_in = None
    with pytest.raises(TypeError, match=r"^sublayer 'layer_norm_in' is missing"):
        patch(layer)


def test_pruning_after_patching_is_refused_until_it_is_permanent(plain):
    layer = build("esmfold")
    ours = patched(layer)
    for either in (layer, ours):
        prune.l1_unstructured(either.linear_z, "weight", 0.5)
    with pytest.raises(ValueError, match="'linear_z' is hooked, pruned or wrapped"):
        ours(*inputs())
    prune.remove(ours.linear_z, "weight")
    assert_alike(layer, ours, *inputs())


def test_an_adapter_added_after_patching_is_refused(plain):
    layer = patched(build("esmfold"))
    layer(*inputs())
    layer.linear_a_p = Adapter(DIM, DIM)
    with pytest.raises(TypeError, match="Adapter"):
        layer(*inputs())


# Imports

PACKAGES = {module.split(".")[0] for module in MODULES.values()}
LOADED = f"print(*sorted({PACKAGES} & set(sys.modules)))"


def test_no_host_is_imported_but_the_one_in_use(tmp_path):
    torch.save(patched(build("boltz")), file := tmp_path / "layer.pt")
    lines = (
        "import sys, torch, trimul",
        LOADED,
        f"layer = torch.load({str(file)!r}, weights_only=False)",
        "print(trimul.unpatch(layer), trimul.patch(layer))",
        LOADED,
    )
    assert run_python("\n".join(lines)).stdout.splitlines() == ["", "1 1", "boltz"]
