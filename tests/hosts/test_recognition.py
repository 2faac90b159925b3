"""Which layers `patch` takes, what it says of the others, and `explain(model)`."""

import re
import warnings

import pytest
import torch
from host_helpers import DIM, MODULES, assert_alike, build, inputs, is_patched, patched, require
from model_helpers import IEEE_BOUND, relative_error
from torch import nn

from trimul import TriangleMultiplication, explain, patch
from trimul.hosts import new_layer

pytestmark = pytest.mark.xdist_group("hosts")

either_openfold = pytest.mark.parametrize("host", ["openfold", "openfold-fused"])


def edited_copy(host, forward):
    """A layer from a project that has copied OpenFold and edited `forward`, which may call `unedited`."""
    layer = build(host, "incoming")
    original = type(layer).__base__
    members = {"forward": forward, "unedited": original.forward, "__module__": original.__module__}
    layer.__class__ = type(original.__name__, (original,), members)
    return layer


def warning_about(layer):
    """It must be left out of a model, with one warning that names it and points at this file."""
    kind, model = type(layer), nn.ModuleDict({"known": build("openfold"), "odd": layer})
    with pytest.warns(RuntimeWarning) as seen:
        assert patch(model) == 1
    (warning,) = seen
    assert type(layer) is kind
    assert is_patched(model["known"])
    assert warning.filename == __file__
    assert str(warning.message).startswith(f"trimul leaves out odd ({kind.__name__}), because ")
    return str(warning.message)


@either_openfold
def test_a_copy_of_openfold_with_a_shorter_signature(plain, host):
    layer = edited_copy(host, lambda self, z, mask=None: self.unedited(z, mask))
    assert_alike(layer, patched(layer), *inputs())


@either_openfold
@pytest.mark.parametrize("switch", [False, True])
def test_a_copy_of_openfold_with_a_switch_for_cuequivariance(plain, host, switch):
    def forward(
        self,
        z,
        mask=None,
        inplace_safe=False,
        use_cuequivariance_multiplicative_update=False,
        _add_with_inplace=False,
        _inplace_chunk_size=256,
    ):
        if use_cuequivariance_multiplicative_update:
            return self.unedited(z, mask) + z * (inplace_safe and _add_with_inplace)
        return self.unedited(z, mask, inplace_safe=inplace_safe, _add_with_inplace=_add_with_inplace)

    layer = edited_copy(host, forward)
    for safe, add in ((False, True), (True, False), (True, True)):
        assert_alike(layer, patched(layer), *inputs(), safe, switch, add)


@either_openfold
@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, z, mask=None: self.unedited(z, mask).transpose(-2, -3), "another formula"),
        (lambda self, z, mask=None: self.unedited(z), "another formula"),
        (lambda self, z, mask=None: self.unedited(z, mask / z.shape[-2]), "another formula"),
        (lambda self, z, mask=None: self.absent, "could not be tried .*AttributeError"),
        (lambda self, z, mask=None, scale=1: self.unedited(z, mask) * scale, "takes scale"),
    ],
    ids=["swapped", "unmasked", "scaled", "failing", "argument"],
)
def test_a_copy_of_openfold_that_differs_is_left_out(host, forward, reason):
    layer = edited_copy(host, forward)
    assert re.search(reason, warning_about(layer))


def test_a_copy_of_openfold_with_more_parameters_is_left_out():
    layer = build("openfold")
    layer.shift = nn.Parameter(torch.zeros(DIM))
    assert "it has shift" in warning_about(layer)


def test_trying_a_copy_of_openfold_changes_nothing():
    layer, state = build("openfold").to("meta"), torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        assert patch(layer) == 1
    assert torch.equal(torch.get_rng_state(), state)
    assert all(isinstance(part, nn.Module) for part in layer._modules.values())


def test_a_subclass_that_changes_a_step_is_left_out():
    layer = build("protenix")

    class Swapped(type(layer)):
        def _combine_projections(self, a, b):
            return super()._combine_projections(b, a)

    expected = layer(*inputs())
    layer.__class__ = Swapped
    assert relative_error(layer(*inputs()), expected) > IEEE_BOUND
    assert "its own _combine_projections" in warning_about(layer)


def test_boltzgens_other_update_is_left_out():
    assert "does not know" in warning_about(require(MODULES["boltzgen"]).MiniTriangularUpdate(DIM))


def test_esms_own_backend_is_warned_of_until_the_advice_is_taken():
    block = require(MODULES["esm"]).PairUpdateBlock(DIM)
    block.tri_mul_in.set_kernel_backend("fused")
    with pytest.warns(RuntimeWarning, match=r"out tri_mul_in .*'fused'.*set_kernel_backend\(None\)"):
        patch(block)
    block.set_kernel_backend(None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert patch(block) == 2


def test_with_nothing_known_the_error_says_what_is_left_out():
    model = nn.Sequential(*(type("TriMul", (nn.Module,), {})() for _ in range(3)))
    with pytest.raises(ValueError, match=r"leaves out 0 \(TriMul\) and 2 more, because trimul does not know"):
        patch(model)


def test_a_warning_that_is_an_error_changes_nothing():
    model = nn.Sequential(build("openfold"), type("TriMul", (nn.Module,), {})())
    with warnings.catch_warnings(), pytest.raises(RuntimeWarning):
        warnings.simplefilter("error")
        patch(model)
    assert not is_patched(model[0])


def test_a_pickle_of_a_class_that_has_since_changed_is_refused():
    with pytest.raises(TypeError, match=r"Linear, as installed here, is not a layer that trimul knows"):
        new_layer(nn.Linear, False)


def test_explain_lists_each_layer_and_its_state():
    layer = build("openfold")
    hooked = patched(layer)
    hooked.linear_g.register_forward_hook(print)
    parts = {
        "a": layer,
        "b": patched(layer),
        "c": patched(layer, precision="ieee"),
        "d": hooked,
        "e": edited_copy("openfold", lambda self, z, mask=None: z),
        "f": TriangleMultiplication(8),
        "g": nn.Linear(2, 2),
    }
    model = nn.ModuleDict(parts)
    before = [type(part) for part in model.modules()]
    lines = explain(model).splitlines()
    assert lines.pop(3).startswith(
        "d (TriangleMultiplicationOutgoing): refused: sublayer 'd.linear_g' is hooked"
    )
    assert lines == [
        "a (TriangleMultiplicationOutgoing): known, and not patched",
        "b (TriangleMultiplicationOutgoing): patched",
        "c (TriangleMultiplicationOutgoing): patched, with precision 'ieee'",
        "e (TriangleMultiplicativeUpdate): left out, because it computes another formula",
        "f (TriangleMultiplication): trimul's own module",
        "The residual has been fused in 0 of 3, in the eager calls so far",
    ]
    assert [type(part) for part in model.modules()] == before
    assert explain(parts["g"]) == "Linear has no triangle multiplicative update"
