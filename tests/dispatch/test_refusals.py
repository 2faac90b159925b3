"""What custom_kernel refuses, and what it says: the argument, what came, and what was expected."""

import pytest
import torch
from inputs import draw, pick

from trimul import custom_kernel
from trimul.leaderboard import SHAPES
from trimul.runtime.launch import Launch

ELSEWHERE = pick(gpu="cpu", interpreter="meta")
FLOATS = "float32, bfloat16, float16 or float64"


def with_x(change):
    return lambda data: data._replace(x=change(data.x))


def with_mask(change):
    return lambda data: data._replace(mask=change(data.mask))


def with_weight(name, change):
    return lambda data: data._replace(weights=data.weights | {name: change(data.weights[name])})


def with_config(**entries):
    return lambda data: data._replace(config=data.config | entries)


def without(field, key):
    return lambda data: data._replace(**{field: {k: v for k, v in getattr(data, field).items() if k != key}})


def with_widths(dim, hidden):
    """Tensors and a config that agree with each other."""

    def change(data):
        config = {"dim": dim, "hidden_dim": hidden}
        weights = {name: data.x.new_zeros([config[size] for size in sizes]) for name, sizes in SHAPES.items()}
        return data.x.new_zeros(2, 3, 3, dim), data.mask, weights, config

    return change


def with_size(batch, n):
    """An x that takes no memory."""
    return lambda data: data._replace(x=data.x[0, 0, 0].expand(batch, n, n, -1), mask=None)


# The good input is x [2, 3, 3, 64] with a hidden width of 32.
# Each entry is (how to spoil it, the error, the argument, what came, what was expected).
REFUSALS = {
    "data-none": (lambda data: None, TypeError, "data", "NoneType", "(x, mask, weights, config)"),
    "data-short": (lambda data: data[:3], TypeError, "data", "3 items", "(x, mask, weights, config)"),
    "data-long": (lambda data: (*data, 0), TypeError, "data", "5 items", "(x, mask, weights, config)"),
    "x-none": (with_x(lambda x: None), TypeError, "x", "NoneType", "torch.Tensor"),
    "x-array": (with_x(lambda x: x.cpu().numpy()), TypeError, "x", "ndarray", "torch.Tensor"),
    "x-sparse": (with_x(torch.Tensor.to_sparse), TypeError, "x", "sparse", "dense"),
    "x-integer": (with_x(torch.Tensor.int), TypeError, "x", "int32", FLOATS),
    "x-bool": (with_x(torch.Tensor.bool), TypeError, "x", "bool", FLOATS),
    "x-complex": (with_x(torch.Tensor.cfloat), TypeError, "x", "complex64", FLOATS),
    "x-unbatched": (with_x(lambda x: x[0]), ValueError, "x", "(3, 3, 64)", "[batch, N, N, dim]"),
    "x-five-axes": (with_x(lambda x: x[None]), ValueError, "x", "(1, 2, 3, 3, 64)", "[batch, N, N, dim]"),
    "x-not-square": (with_x(lambda x: x[:, :2]), ValueError, "x", "(2, 2, 3, 64)", "square"),
    "x-empty-not-square": (with_x(lambda x: x[:, :0]), ValueError, "x", "(2, 0, 3, 64)", "square"),
    "x-narrow": (with_x(lambda x: x[..., :8]), ValueError, "x", "(2, 3, 3, 8)", "64, as in the weights"),
    "x-elsewhere": (with_x(lambda x: x.to(ELSEWHERE)), ValueError, "x", ELSEWHERE, "where the weights"),
    "mask-list": (with_mask(torch.Tensor.tolist), TypeError, "mask", "list", "torch.Tensor"),
    "mask-sparse": (with_mask(torch.Tensor.to_sparse), TypeError, "mask", "sparse", "dense"),
    "mask-complex": (with_mask(torch.Tensor.cfloat), TypeError, "mask", "complex64", "bool, an integer"),
    "mask-short": (with_mask(lambda mask: mask[:, :, :2]), ValueError, "mask", "(2, 3, 2)", "(2, 3, 3)"),
    "mask-of-residues": (with_mask(lambda mask: mask[:, 0]), ValueError, "mask", "(2, 3)", "(2, 3, 3)"),
    "mask-four-axes": (with_mask(lambda m: m[..., None]), ValueError, "mask", "(2, 3, 3, 1)", "(2, 3, 3)"),
    "mask-elsewhere": (with_mask(lambda mask: mask.to(ELSEWHERE)), ValueError, "mask", ELSEWHERE, "where x"),
    "weights-list": (lambda data: data._replace(weights=[]), TypeError, "weights", "list", "dict"),
    "config-none": (lambda data: data._replace(config=None), TypeError, "config", "NoneType", "dict"),
    "config-no-dim": (without("config", "dim"), ValueError, "config", "lacks 'dim'", "'hidden_dim'"),
    "config-no-hidden": (without("config", "hidden_dim"), ValueError, "config", "'hidden_dim'", "'dim'"),
    "config-dim": (with_config(dim=128), ValueError, "config['dim']", "128", "64"),
    "config-hidden": (with_config(hidden_dim=16), ValueError, "config['hidden_dim']", "16", "32"),
    "config-string": (with_config(dim="64"), TypeError, "config['dim']", "'64'", "an int"),
    "config-unhashable": (with_config(dim=[64]), TypeError, "config['dim']", "[64]", "an int"),
    # It is equal to the int, and has the same hash.
    "config-float": (with_config(dim=64.0), TypeError, "config['dim']", "64.0", "an int"),
    "dim-zero": (with_widths(0, 32), ValueError, "x", "dim 0", "1 to 1024"),
    "dim-past-limit": (with_widths(1025, 32), ValueError, "x", "dim 1025", "1 to 1024"),
    "hidden-zero": (with_widths(64, 0), ValueError, "config['hidden_dim']", "of 0", "1 to 512"),
    "hidden-past-limit": (with_widths(64, 513), ValueError, "config['hidden_dim']", "513", "1 to 512"),
    "n-past-limit": (with_size(1, 2**15 + 1), ValueError, "x", "(1, 32769, 32769, 64)", str(2**30)),
    "batch-past-limit": (with_size(2**13 + 1, 3), ValueError, "x", "(8193, 3, 3, 64)", str(2**19)),
}
for name, sizes in SHAPES.items():
    argument = f"weights[{name!r}]"
    shape = tuple({"dim": 64, "hidden_dim": 32}[size] for size in sizes)
    short = (shape[0] - 1, *shape[1:])
    REFUSALS |= {
        f"{name}-missing": (without("weights", name), ValueError, "weights", f"lacks {name!r}", name),
        f"{name}-short": (with_weight(name, lambda w: w[1:]), ValueError, argument, str(short), str(shape)),
        f"{name}-none": (with_weight(name, lambda w: None), TypeError, argument, "NoneType", "torch.Tensor"),
        f"{name}-integer": (with_weight(name, torch.Tensor.long), TypeError, argument, "int64", FLOATS),
        f"{name}-elsewhere": (
            with_weight(name, lambda w: w.to(ELSEWHERE)), ValueError, argument, ELSEWHERE, "where x"
        ),
    }  # fmt: skip
    if len(shape) == 2:  # It has the right number of elements.
        flipped = with_weight(name, lambda w: w.T.contiguous())
        REFUSALS[f"{name}-transposed"] = (flipped, ValueError, argument, str(shape[::-1]), str(shape))


@pytest.fixture
def launches(fastest_family, monkeypatch):
    """The kernels that would have been launched. None is compiled or run."""
    launched = []
    monkeypatch.setattr(Launch, "run", lambda launch, *_: launched.append(launch.kernel))
    return launched


@pytest.mark.parametrize("served", [False, True], ids=["first-call", "after-a-good-call"])
@pytest.mark.parametrize("name", REFUSALS)
def test_refusal_says_what_is_wrong_and_launches_nothing(name, served, launches, device):
    spoil, error, argument, came, expected = REFUSALS[name]
    data = draw(device, n=3, batch=2, widths=(64, 32))
    spoilt = spoil(data)
    if served:  # Later calls of the same signature skip the checks.
        custom_kernel(data)
        assert launches
        launches.clear()

    for _ in range(2):  # A refused signature must not be remembered as a good one.
        with pytest.raises(error) as refusal:
            custom_kernel(spoilt)
        complaint, _, remedy = str(refusal.value).partition("; expected ")
        assert complaint.startswith(f"{argument} ")
        assert came in complaint
        assert expected in remedy
    assert not launches

    custom_kernel(data)
    assert launches


def test_the_largest_batch_is_not_refused(launches, device):
    data = draw(device, n=1, widths=(64, 32))
    y = custom_kernel(with_size(2**13, 1)(data))
    assert launches and y.shape == (2**13, 1, 1, 64)
