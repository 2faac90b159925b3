"""Which arguments `triangle_multiplicative_update` and `explain` take, and which they refuse."""

import enum
import inspect
import re

import pytest
import torch
from inputs import DIM, HIDDEN, LINEAR_BIASES, normal, pick, random_weights
from model_helpers import BOUNDS, IEEE_BOUND, formula, relative_error

from trimul import TriangleMultiplication, explain, triangle_multiplicative_update

NORM_BIASES = ("norm_in_bias", "norm_out_bias")
REQUIRED = tuple(name for name in random_weights(1, 1) if name not in NORM_BIASES)


def test_the_signature_is_cuequivariances():
    layers = ("norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out")
    parameters = inspect.signature(triangle_multiplicative_update).parameters.values()
    assert [(parameter.name, parameter.default) for parameter in parameters] == [
        *(("x", inspect.Parameter.empty), ("direction", "outgoing"), ("mask", None)),
        *((f"{layer}_{part}", None) for layer in layers for part in ("weight", "bias")),
        *(("eps", 1e-5), ("precision", None)),
        *(("residual", False), ("dropout_mask", None)),
        *(("add_to_input", False), ("max_workspace_bytes", None)),
    ]
    ours = [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
    assert ours == ["residual", "dropout_mask", "add_to_input", "max_workspace_bytes"]


@pytest.fixture(params=[triangle_multiplicative_update, explain], ids=lambda entry: entry.__name__)
def refuses(request, device, no_launches):
    """A function that checks what is raised once some arguments of a good call are changed."""

    def refuses(error, message, **changes):
        call = {"x": normal(2, 5, 5, 8, device=device), **random_weights(8, 6, bias=True, device=device)}
        changes = {k: v.to(device) if torch.is_tensor(v) and v.is_cpu else v for k, v in changes.items()}
        with pytest.raises(error, match=message):
            request.param(**call | changes)

    return refuses


@pytest.mark.parametrize("name", REQUIRED)
def test_a_missing_weight_is_refused(refuses, name):
    refuses(TypeError, f"^{name} is None", **{name: None})


@pytest.mark.parametrize("name", REQUIRED + NORM_BIASES + LINEAR_BIASES)
def test_a_bad_weight_is_refused(refuses, name):
    good = random_weights(8, 6, bias=True)[name]
    refuses(ValueError, f"^{name} has shape", **{name: good[None]})
    refuses(TypeError, f"^{name} has dtype torch.int64", **{name: good.long()})
    refuses(TypeError, f"^{name} is list", **{name: good.tolist()})
    refuses(ValueError, f"^{name} is on meta", **{name: good.to("meta")})
    refuses(ValueError, f"^{name} has shape", **{name: good[: len(good) // 2]})
    refuses(ValueError, f"^{name} has shape", **{name: good[..., 1:]})
    refuses(ValueError, f"^{name} has shape", **{name: good.sum()})


def test_norms_need_no_bias(device, family):
    dim, hidden = pick(gpu=(DIM, HIDDEN), interpreter=(32, 16))
    weights = random_weights(dim, hidden, device=device)
    zeros = {name: torch.zeros_like(weights.pop(name)) for name in NORM_BIASES}
    x, upstream = normal(2, 2, dim, device=device), normal(2, 2, dim, seed=2, device=device)
    leaves = [leaf.requires_grad_() for leaf in (x, *weights.values())]
    y, true_y = triangle_multiplicative_update(x, **weights), formula(x, **weights, **zeros)
    assert relative_error(y, true_y) <= BOUNDS[torch.float32]
    expected = torch.autograd.grad(true_y, leaves, upstream.double())
    for gradient, true_gradient in zip(torch.autograd.grad(y, leaves, upstream), expected, strict=True):
        assert relative_error(gradient, true_gradient) <= 3e-3


@pytest.mark.parametrize("bound", [None, 2**20])
def test_norms_need_no_bias_in_plain_pytorch(plain, bound):
    weights, x = random_weights(8, 6), normal(5, 5, 8)
    zeros = {name: torch.zeros_like(weights.pop(name)) for name in NORM_BIASES}
    y = triangle_multiplicative_update(x, **weights, max_workspace_bytes=bound)
    assert relative_error(y, formula(x, **weights, **zeros)) <= IEEE_BOUND


def test_every_precision_that_cuequivariance_documents_is_accepted(device, families):
    members = enum.IntEnum("TriMulPrecision", {"NONE": -1, "DEFAULT": 0, "TF32": 1, "TF32x3": 2, "IEEE": 3})
    call = {"x": normal(3, 3, DIM, device=device), **random_weights(device=device)}
    for precision in ("bfloat16", *members):
        ours = "ieee" if precision in (members.TF32x3, members.IEEE) else None
        assert explain(**call, precision=precision) == explain(**call, precision=ours)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("direction", "Outgoing", ValueError),
        ("direction", None, ValueError),
        ("direction", torch.ones(5, 5), ValueError),
        ("precision", "fp8", ValueError),
        ("precision", torch.float32, ValueError),
        ("eps", 0.0, ValueError),
        ("eps", -1e-5, ValueError),
        ("eps", float("nan"), ValueError),
        ("eps", "1e-5", TypeError),
        ("eps", None, TypeError),
        ("x", None, TypeError),
        ("x", [[[1.0]]], TypeError),
        ("x", torch.ones(5, 8), ValueError),
        ("x", torch.ones(4, 5, 8), ValueError),
        ("x", torch.ones(5, 5, 6), ValueError),
        ("x", torch.ones(5, 5, 2000), ValueError),
        ("x", torch.ones(5, 5, 8, device="meta"), ValueError),
        ("x", torch.ones(5, 5, 8, dtype=torch.int32), TypeError),
        ("mask", torch.ones(2, 5), ValueError),
        ("mask", torch.ones(2, 5, 5, 1), ValueError),
        ("mask", torch.ones(5, 5, device="meta"), ValueError),
        ("mask", 1.0, TypeError),
        ("add_to_input", 1, TypeError),
        ("max_workspace_bytes", 1e9, TypeError),
        ("max_workspace_bytes", True, TypeError),
        ("max_workspace_bytes", 100, ValueError),
    ],
)
def test_a_bad_argument_is_refused(refuses, name, value, error):
    refuses(error, f"^{name} (is|has) ", **{name: value})


def test_the_memory_options_are_refused_where_they_cannot_work(device, refuses):
    x = normal(5, 5, 8, device=device)
    with torch.inference_mode():
        frozen = x.clone()
    refuses(ValueError, "an inference tensor", x=frozen, add_to_input=True)
    refuses(ValueError, "elements share memory", x=x.expand(2, 5, 5, 8), add_to_input=True)
    refuses(
        ValueError, "^max_workspace_bytes is 100; expected at least", x=x.double(), max_workspace_bytes=100
    )
    x.requires_grad_()
    refuses(ValueError, "^add_to_input overwrites x", x=x, add_to_input=True)
    refuses(ValueError, "^max_workspace_bytes drops", x=x, max_workspace_bytes=2**30)


def test_the_advice_of_a_refusal_does_not_lead_to_another(plain):
    layer = TriangleMultiplication(8)
    with torch.inference_mode():
        x = normal(5, 5, 8)
    with pytest.raises(ValueError, match=r"expected torch.inference_mode\(\)$"):
        layer(x, add_to_input=True)  # torch.no_grad() would not be enough.
    with torch.inference_mode():
        layer(x, add_to_input=True)
    with pytest.raises(ValueError, match=r"under torch.func .*; expected None$"):
        torch.func.grad(lambda x: layer(x, max_workspace_bytes=2**20).sum())(x.clone())
    torch.func.grad(lambda x: layer(x, max_workspace_bytes=None).sum())(x.clone())


def test_explain_refuses_the_dtensors_that_the_function_does(no_launches, sharded):
    x, weights = normal(5, 5, 8), random_weights(8, 6)
    for changes in (
        {"x": sharded(x, 1)},
        {"x": sharded(x).requires_grad_()},
        {"x": x, "mask": sharded(torch.ones(5, 5))},
        {"mask": torch.ones(5, 5)},
        {"g_out_weight": sharded(weights["g_out_weight"])},
        {"max_workspace_bytes": 2**30},
    ):
        call = {"x": sharded(x), **weights} | changes
        with pytest.raises((TypeError, ValueError)) as refusal:
            triangle_multiplicative_update(**call)
        with pytest.raises(refusal.type, match=f"^{re.escape(str(refusal.value))}$"):
            explain(**call)
