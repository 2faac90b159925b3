"""What `explain` says of a call."""

import enum
import re
from dataclasses import astuple

import pytest
import torch
from inputs import DIM, random_weights
from model_helpers import short
from paths import A100, H100

from trimul import explain

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
HOPPER = astuple(H100)
AMPERE = astuple(A100)


def explained(n=300, dim=128, hidden=128, x=None, **options):
    """The lines of the answer, by their labels."""
    x = torch.zeros(()).expand(n, n, dim) if x is None else x
    text = explain(x, **random_weights(dim, hidden), **options)
    return {label: rest.strip() for label, rest in (line.split(":", 1) for line in text.splitlines())}


@pytest.mark.parametrize(
    ("support", "call", "label", "answer"),
    [
        (HOPPER, {}, "project", "Hopper kernel"),
        (HOPPER, {}, "contract", "cuBLAS, which is faster above N = 256"),
        (HOPPER, {}, "finish", "Hopper kernel, computing the output gate from x"),
        (HOPPER, {}, "accuracy", "float16 operands summed in float32 (TF32-class)"),
        (HOPPER, {"n": 256}, "contract", "Hopper kernel, which is faster up to N = 256"),
        (AMPERE, {"n": 128}, "contract", "portable kernel, which is faster up to N = 128"),
        (HOPPER, {"dim": 384, "hidden": 384}, "finish", "Hopper kernel, computing the output gate from x"),
        (HOPPER, {"hidden": 512}, "project", "Hopper kernel"),
        (HOPPER, {"precision": "ieee"}, "contract", "portable kernel, because cuBLAS might use TF32"),
        (HOPPER, {"precision": "ieee"}, "accuracy", "float32 throughout"),
        (AMPERE, {}, "contract", "cuBLAS, which is faster above N = 128"),
    ],
)
def test_explain_names_the_kernel(pretend, no_launches, support, call, label, answer):
    pretend(*support)
    assert explained(**call)[label] == answer


@pytest.mark.parametrize(
    ("support", "call", "labels", "reason"),
    [
        (AMPERE, {}, ["project", "finish"], "A100 is not a Hopper GPU"),
        (HOPPER, {"dim": 96}, ["project", "finish"], "not 96"),
        (HOPPER, {"precision": "ieee"}, ["project", "finish"], "no full float32 mode"),
        (HOPPER, {"hidden": 500}, ["finish"], "a multiple of 64 up to 512, not 500"),
        (HOPPER, {"hidden": 32}, ["finish"], "a multiple of 64 up to 512, not 32"),
        (
            ("interpreter", "it is set"),
            {},
            ["project", "contract", "finish"],
            "interpreted, because it is set",
        ),
    ],
)
def test_explain_says_why_a_kernel_is_portable(pretend, no_launches, support, call, labels, reason):
    pretend(*support)
    lines = explained(**call)
    for label in labels:
        assert lines[label].startswith("portable kernel, ")
        assert lines[label].endswith(reason)


@pytest.mark.parametrize(
    ("support", "x", "reason"),
    [
        (("pytorch", "V100 is older than Ampere"), torch.ones(5, 5, 8), "V100 is older than Ampere"),
        (HOPPER, torch.ones(5, 5, 8, dtype=F64), "x is float64"),
        (HOPPER, torch.ones(0, 5, 5, 8), "x is empty"),
    ],
)
def test_explain_says_why_a_call_takes_plain_pytorch(pretend, no_launches, support, x, reason):
    pretend(*support)
    assert explain(x, **random_weights(8, 8)).startswith(f"plain PyTorch, because {reason}")


def test_explain_mentions_gradients_only_if_they_are_needed(pretend, no_launches):
    pretend(*HOPPER)
    x, weights = torch.ones(5, 5, 64, requires_grad=True), random_weights(64, 64)
    assert "gradients" in explain(x, **weights)
    with torch.no_grad():
        assert explain(x, **weights) == explain(x.detach(), **weights)
        assert "gradients" not in explain(x, **weights)


@pytest.mark.parametrize(
    ("n", "dtype", "precision", "cublas", "accuracy"),
    [
        (128, BF16, None, False, "bfloat16 operands summed in float32"),
        (300, F16, None, True, "bfloat16 operands summed in float32"),
        (300, F32, None, False, "TF32 operands summed in float32"),
        (300, BF16, "ieee", False, "float32 throughout"),
    ],
    ids=short,
)
def test_explain_describes_the_backward_pass(pretend, no_launches, n, dtype, precision, cublas, accuracy):
    pretend(*HOPPER)
    x = torch.zeros((), dtype=dtype, requires_grad=True).expand(n, n, 128)
    lines = explained(x=x, precision=precision)
    kernels, how = lines.pop("backward").split("; ")
    assert kernels.startswith("Hopper kernels" if how.startswith("bfloat16") else "portable kernels")
    assert ("cuBLAS" in kernels, how) == (cublas, accuracy)
    assert lines == explained(x=x.detach(), precision=precision)


def test_explain_says_which_gradients_take_plain_pytorch(pretend, no_launches):
    pretend(*HOPPER)
    text = explain(torch.ones(5, 5, 8), mask=torch.ones(5, 5, requires_grad=True), **random_weights(8, 8))
    assert text == "plain PyTorch, because the mask needs a gradient"


@pytest.mark.parametrize(("dim", "hidden"), [(384, 8), (1024, 512)])
def test_explain_gives_wide_gradients_to_the_kernels(pretend, no_launches, dim, hidden):
    pretend(*HOPPER)
    text = explain(torch.ones(5, 5, dim, requires_grad=True), **random_weights(dim, hidden))
    assert "plain PyTorch" not in text
    backward = r"backward: portable kernels for the gradients \(.+\); TF32 operands summed in float32"
    assert re.fullmatch(backward, text.splitlines()[-1])


@pytest.mark.parametrize(
    ("dim", "dtype", "needy", "reason"),
    [
        (128, F32, "x", "a bfloat16 or float16 update"),
        (64, BF16, "x", "both widths to be 128"),
        (128, BF16, "p_out_weight", "x's gradient"),
    ],
    ids=short,
)
def test_explain_says_why_the_backward_pass_is_portable(pretend, no_launches, dim, dtype, needy, reason):
    pretend(*HOPPER)
    call = {"x": torch.ones(5, 5, dim, dtype=dtype), **random_weights(dim, 128)}
    call[needy].requires_grad_()
    backward = rf"backward: portable kernels for the gradients \(.*{reason}.*\); .*"
    assert re.fullmatch(backward, explain(**call).splitlines()[-1])


@pytest.mark.parametrize(
    ("direction", "megabytes", "answer"),
    [
        ("outgoing", 1000, "everything at once"),
        ("outgoing", 200, "2 of the batch at a time"),
        ("outgoing", 60, "one operand whole, and the other 128 rows at a time"),
        ("incoming", 40, "one operand whole, and the other 64 columns at a time"),
    ],
)
def test_explain_says_how_a_bound_is_kept(pretend, no_launches, direction, megabytes, answer):
    pretend(*HOPPER)
    x, bound = torch.empty(3, 320, 320, 128, dtype=BF16), megabytes * 10**6
    line = explained(x=x, direction=direction, max_workspace_bytes=bound)["memory"]
    how, size = re.fullmatch(r"(.*), in at most (\d+) bytes", line).groups()
    assert how == answer
    assert int(size) <= bound
    assert explained(x=x, direction=direction, max_workspace_bytes=int(size))["memory"] == line


def test_explain_says_how_plain_pytorch_keeps_a_bound(plain, no_launches):
    text = explain(torch.ones(5, 5, 8), **random_weights(8, 6), max_workspace_bytes=2**13)
    assert text.splitlines() == [
        "plain PyTorch, because TRIMUL_KERNELS is pytorch",
        "memory:   one operand whole, and the other 2 rows at a time",
    ]


def test_explain_says_whether_adding_needs_a_copy(pretend, no_launches):
    pretend(*HOPPER)
    x = torch.zeros(5, 5, 128)
    assert explained(x=x, add_to_input=True)["in place"] == "the finish adds the update to x"
    assert "a copy" in explained(x=x.transpose(0, 1), add_to_input=True)["in place"]
    assert not {"in place", "memory", "sharded"} & explained(x=x).keys()
    assert not x.any()


def test_explain_gives_this_ranks_share(pretend, no_launches, sharded):
    pretend(*HOPPER)
    x = torch.zeros(5, 5, 128)
    lines = explained(x=sharded(x), mask=sharded(torch.ones(5, 5)), add_to_input=True)
    assert re.fullmatch(r"rank 2 of 3 .* 1 of 5 rows, .* 42 of 128 channels", lines.pop("sharded"))
    assert lines == explained(x=x, add_to_input=True)


def test_explain_describes_this_machine(device, families, no_launches):
    text = explain(torch.ones(5, 5, DIM, device=device), "incoming", None, **random_weights(device=device))
    kind = {"hopper": "Hopper kernel", "portable": "portable kernel, because"}
    assert text.startswith(f"project:  {kind.get(families[0], 'portable kernel, interpreted')}")


Precision = enum.Enum("Precision", ["DEFAULT", "TF32", "TF32x3", "IEEE"])
"""As cuEquivariance spells them."""


@pytest.mark.parametrize(
    ("precision", "full"),
    [
        *((name, False) for name in (None, "tf32", "default", Precision.DEFAULT, Precision.TF32)),
        *((name, True) for name in ("ieee", "IEEE", "tf32x3", Precision.TF32x3, Precision.IEEE)),
    ],
)
def test_the_names_of_precisions(pretend, precision, full):
    pretend(*HOPPER)
    assert (explained(precision=precision)["accuracy"] == "float32 throughout") == full
