"""Patching and unpatching models that accelerate has spread, or that FSDP2 has sharded."""

import ast
import copy

import pytest
import torch.distributed as dist
from host_helpers import assert_alike, build, inputs, patched, require
from inputs import normal
from model_helpers import IEEE_BOUND, relative_error
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from trimul import patch, unpatch
from trimul.dispatch import frugal

pytestmark = pytest.mark.xdist_group("hosts")

either_order = pytest.mark.parametrize("patch_first", [True, False], ids=["patch first", "patch last"])


@pytest.fixture
def served(plain, monkeypatch):
    """A function that calls a layer, checks its result against another's, and says whether trimul ran."""
    calls, update = [], frugal.update
    monkeypatch.setattr(frugal, "update", lambda *arguments: calls.append(1) or update(*arguments))

    def call(layer, original):
        calls.clear()
        assert_alike(original, layer, *inputs())
        return bool(calls)

    return call


def two_layers(layer):
    return nn.ModuleDict({name: nn.Sequential(copy.deepcopy(layer)) for name in "ab"})


def spread(model, patch_first, **options):
    """With the hooks that two GPUs get."""
    if patch_first:
        patch(model)
    options = {"device_map": {"a": "cpu", "b": "cpu"}, "force_hooks": True} | options
    require("accelerate").dispatch_model(model, **options)
    if not patch_first:
        patch(model)
    return model["b"][0]


@either_order
@pytest.mark.parametrize("host", ["esmfold", "esmfold2", "openfold"])
def test_a_device_map(served, host, patch_first):
    original = build(host)
    layer = spread(two_layers(original), patch_first)
    assert all(hasattr(part, "_hf_hook") for part in layer.modules() if part.state_dict())
    assert served(layer, original)
    assert unpatch(layer) == 1
    assert not served(layer, original)


@either_order
def test_after_accelerates_hooks_are_removed(served, patch_first):
    original = build("esmfold")
    layer = spread(two_layers(original), patch_first)
    require("accelerate.hooks").remove_hook_from_submodules(layer)
    assert served(layer, original)
    unpatch(layer)
    assert not served(layer, original)
    patch(layer)
    assert served(layer, original)


def test_a_hook_of_ones_own_on_a_sublayer_is_refused_among_accelerates(plain):
    hooks, layer = require("accelerate.hooks"), spread(two_layers(build("esmfold")), True)
    hooks.add_hook_to_module(layer.linear_g, type("Mine", (hooks.ModelHook,), {})(), append=True)
    with pytest.raises(ValueError, match="'linear_g' is hooked"):
        layer(*inputs())


@either_order
def test_offloaded_weights_are_refused_with_advice_that_works(served, tmp_path, patch_first):
    original = build("esmfold")
    offload = {"device_map": {"a": "cpu", "b": "disk"}, "offload_dir": tmp_path, "main_device": "cpu"}
    with pytest.raises(ValueError, match=r"layer_norm_in' is offloaded.* device_map that keeps") as refusal:
        spread(two_layers(original), patch_first, **offload)(*inputs())

    advice = ast.literal_eval(str(refusal.value).partition("preload_module_classes=")[2])
    layer = spread(two_layers(original), patch_first, **offload, preload_module_classes=advice)
    assert layer.linear_z.weight.is_meta
    assert served(layer, original)

    kept = {"a.0": "disk", "b.0": "cpu"}
    model = two_layers(original)
    model["a"][0] = nn.Linear(2, 2)
    assert served(spread(model, patch_first, **offload | {"device_map": kept}), original)


@pytest.fixture
def mesh(tmp_path):
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@either_order
@pytest.mark.parametrize("host", ["boltz", "esmfold2", "protenix"])
def test_a_layer_that_fsdp2_has_sharded(served, mesh, host, patch_first):
    original = build(host)
    layer = fully_shard(patched(original) if patch_first else copy.deepcopy(original), mesh=mesh)
    assert patch(layer) == 1
    assert type(layer).__mro__[1] is FSDPModule  # FSDP finds the class beneath its own by position.
    assert served(layer, original)

    z, mask = inputs()
    for either in (layer, original):
        (either(z, mask) * normal(*z.shape, seed=2)).sum().backward()
    for ours, theirs in zip(layer.parameters(), original.parameters(), strict=True):
        assert relative_error(ours.grad.full_tensor(), theirs.grad) <= 10 * IEEE_BOUND

    assert unpatch(layer) == 1
    assert type(layer).__bases__ == (FSDPModule, type(original))
    assert not served(layer, original)
    layer.reshard()


def test_sharded_sublayers_are_refused_with_the_advice_to_shard_the_layer(mesh):
    layer = build("boltz")
    fully_shard(layer.p_in, mesh=mesh)
    with pytest.raises(ValueError, match=r"'p_in' is hooked.*shard the whole layer"):
        patch(layer)
