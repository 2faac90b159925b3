"""The hosts' own layers, with random weights. A missing host is skipped, unless TRIMUL_REQUIRE_HOSTS=1."""

import copy
import importlib
import os
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from inputs import normal, random_mask, randomise
from model_helpers import DIRECTIONS, IEEE_BOUND, relative_error

from trimul import patch

STAND_INS = Path(__file__).parent / "stand_ins"
"""A folder for each package that PyPI does not have, or that needs a GPU."""

os.environ["LAYERNORM_TYPE"] = "torch"  # Otherwise importing Protenix builds a CUDA extension.
sys.path.append(str(STAND_INS / "openfold2"))  # Last, so that a real one is tested where it is installed.

MODULES = {
    "boltz": "boltz.model.layers.triangular_mult",
    "boltzgen": "boltzgen.model.layers.triangular",
    "openfold": "openfold.model.triangular_multiplicative_update",
    "openfold-fused": "openfold.model.triangular_multiplicative_update",
    "openfold3": "openfold3.core.model.layers.triangular_multiplicative_update",
    "openfold3-fused": "openfold3.core.model.layers.triangular_multiplicative_update",
    "protenix": "protenix.model.triangular.triangular",
    "opendde": "opendde.model.triangular.triangular",
    "esmfold": "transformers.models.esm.modeling_esmfold",
    "esmfold2": "transformers.models.esmfold2.modeling_esmfold2",
    "esm": "esm.models.esmfold2.layers",
}
OPENFOLDS = ("openfold", "openfold-fused", "openfold3", "openfold3-fused", "protenix", "esmfold")
BLOCKS = [host for host in MODULES if host not in ("openfold", "openfold-fused")]
DIM, N = 32, 5

every_host = pytest.mark.parametrize("host", MODULES)
both_directions = pytest.mark.parametrize("direction", DIRECTIONS)


def require(name):
    try:
        with warnings.catch_warnings():  # OpenFold3 changes the filters.
            return importlib.import_module(name)
    except ImportError as error:
        if os.environ.get("TRIMUL_REQUIRE_HOSTS") == "1":
            raise
        pytest.skip(f"cannot import {name}: {error}")


def build(host, direction="outgoing", dim=DIM, hidden=None):
    """A host's layer with random weights. Where the host allows, its hidden width differs from `dim`."""
    module, outgoing = require(MODULES[host]), direction == "outgoing"
    name = f"TriangleMultiplication{direction.title()}"
    if host.startswith("boltz"):
        layer = getattr(module, name)(dim)
    elif host == "esmfold":
        layer = module.EsmFoldTriangleMultiplicativeUpdate(SimpleNamespace(pairwise_state_dim=dim), outgoing)
    elif host == "esmfold2":
        config = SimpleNamespace(pairwise_hidden_size=dim, chunk_size=64)
        layer = module.EsmFold2TriangleMultiplicativeUpdate(config, outgoing)
    elif host == "esm":
        layer = module.TriangleMultiplicativeBlock(dim, hidden or dim // 2, direction)
    else:
        layer = getattr(module, "Fused" * host.endswith("fused") + name)(dim, hidden or dim // 2)
    return randomise(layer)


def build_block(host, dropout=0.0, dim=DIM, hidden=16):
    """A block, and a function of (block, z, mask, inplace_safe) that gives its z. Not all take `hidden`."""
    if host == "boltz":
        block = require("boltz.model.layers.pairformer").PairformerNoSeqLayer(dim, dropout, 8, 2)
        return block, lambda block, z, mask, safe: block(z, mask)
    if host == "boltzgen":
        block = require("boltzgen.model.layers.pairformer").PairformerNoSeqLayer(dim, dropout, 8, 2)
        return block, lambda block, z, mask, safe: block(z, mask)
    if host == "opendde":
        make = require("opendde.model.modules.pairformer").PairformerBlock
        block = make(c_z=dim, c_s=0, c_hidden_mul=hidden, c_hidden_pair_att=8, no_heads_pair=2)
        block.p_drop = dropout
        return block, lambda block, z, mask, safe: block(None, z, mask)[1]
    if host == "esm":
        block = require(MODULES[host]).PairUpdateBlock(dim)
        block.row_drop = require(MODULES[host]).DropoutResidual(dropout, batch_dim=1)
        return block, lambda block, z, mask, safe: block(z, mask)
    if host.startswith("openfold3"):
        make = require("openfold3.core.model.latent.base_blocks").PairBlock
        block = make(dim, hidden, 8, 2, "swiglu", 2, dropout, host.endswith("fused"), 1e9)
        return block, lambda block, z, mask, safe: block(z, mask, inplace_safe=safe)
    if host == "protenix":
        make = require("protenix.model.modules.pairformer").PairformerBlock
        block = make(
            c_z=dim, c_s=0, c_hidden_mul=hidden, c_hidden_pair_att=8, no_heads_pair=2, dropout=dropout
        )
        return block, lambda block, z, mask, safe: block(None, z, mask, inplace_safe=safe)[1]
    if host == "esmfold":
        config = SimpleNamespace(
            sequence_state_dim=16,
            pairwise_state_dim=dim,
            sequence_head_width=8,
            pairwise_head_width=8,
            dropout=dropout,
        )
        block = require(MODULES[host]).EsmFoldTriangularSelfAttentionBlock(config)
        return block, lambda block, z, mask, safe: block(
            normal(*z.shape[:2], 16, device=z.device), z, mask[:, 0]
        )[1]
    config = SimpleNamespace(pairwise_hidden_size=dim, pair_transition_intermediate_size=64, chunk_size=64)
    return require(MODULES[host]).EsmFold2PairUpdateLayer(config), lambda block, z, mask, safe: block(z, mask)


def patched(model, **options):
    model = copy.deepcopy(model)
    patch(model, **options)
    return model


def inputs(n=N, dim=DIM, batch=2, device="cpu"):
    return normal(batch, n, n, dim, device=device), random_mask(batch, n, n, device=device)


def is_patched(layer):
    return layer.forward.__module__.startswith("trimul.")


@torch.no_grad()
def assert_alike(layer, ours, z, *args, **kwargs):
    """The same result, the same z afterwards, and the same answer to whether the result is z."""
    their_z, our_z = z.clone(), z.clone()
    expected, got = layer(their_z, *args, **kwargs), ours(our_z, *args, **kwargs)
    assert got.dtype == expected.dtype, kwargs
    assert relative_error(got, expected) <= IEEE_BOUND, kwargs
    assert (got is our_z) == (expected is their_z), kwargs
    assert torch.equal(our_z, z) == torch.equal(their_z, z), kwargs
    assert relative_error(our_z, their_z) <= IEEE_BOUND, kwargs
