"""What `triangle_multiplicative_update` computes, against the formula in float64."""

import itertools
import math

import pytest
import torch
from inputs import CUBLAS_N, DIM, HIDDEN, LINEAR_BIASES, normal, random_mask, random_weights
from model_helpers import BOUNDS, DIRECTIONS, IEEE_BOUND, formula, relative_error, short
from paths import GPUS, Outline, assert_path

from trimul import triangle_multiplicative_update

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def check(x, direction, mask, weights, *, precision=None, dtype=None, **options):
    """Call the function, and hold it to the bound for its result's dtype."""
    y = triangle_multiplicative_update(x, direction, mask, **weights, **options, precision=precision)
    assert (y.dtype, y.device, y.is_contiguous()) == (dtype or x.dtype, x.device, True)
    error = relative_error(y, formula(x, direction, mask, **weights, **options))
    assert error <= (IEEE_BOUND if precision == "ieee" else BOUNDS[y.dtype]), (direction, x.shape)


@pytest.fixture(params=["highest", "high"])
def matmul_precision(request):
    """PyTorch's global choice between float32 and TF32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(request.param)
    yield
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("bias", [False, True])
def test_both_directions(device, family, bias):
    x, mask = normal(1, 7, 7, DIM, device=device), random_mask(1, 7, 7, device=device)
    weights = random_weights(bias=bias, device=device)
    originals = [tensor.clone() for tensor in (x, mask, *weights.values())]
    for direction in DIRECTIONS:
        check(x, direction, mask, weights)
    assert all(map(torch.equal, originals, (x, mask, *weights.values())))


def test_some_biases_without_the_others(device, family):
    weights = random_weights(bias=True, device=device)
    del weights["p_in_bias"], weights["g_out_bias"]
    check(normal(6, 6, DIM, device=device), "outgoing", None, weights)


@pytest.mark.parametrize("bias", LINEAR_BIASES)
def test_each_bias_goes_to_its_own_layer(plain, bias):
    weights = random_weights(8, 8) | {bias: random_weights(8, 8, bias=True)[bias]}
    check(normal(5, 5, 8), "outgoing", None, weights, precision="ieee")


@pytest.mark.parametrize(
    ("leading", "mask_shape", "mask_dtype"),
    [
        ((), (5, 5), torch.bool),
        ((2,), (5, 5), torch.int64),
        ((2,), (2, 1, 5), F32),
        ((2, 2), (2, 1, 5, 5), F32),
        ((1, 2), (1, 1, 5, 5), F32),
    ],
    ids=short,
)
def test_leading_dimensions_and_masks_that_broadcast(device, family, leading, mask_shape, mask_dtype):
    mask = random_mask(*mask_shape, device=device, dtype=mask_dtype)
    mask.view(-1)[:2] = torch.tensor([1, 0])
    check(normal(*leading, 5, 5, DIM, device=device), "incoming", mask, random_weights(device=device))


def test_strided_arguments_and_a_fractional_mask(device, family):
    x = normal(6, 6, 2 * DIM, device=device)[..., ::2].transpose(0, 1)
    mask = normal(6, 6, seed=1, device=device).sigmoid().T
    weights = random_weights(device=device)
    weights["p_in_weight"] = weights["p_in_weight"].T.contiguous().T
    check(x, "outgoing", mask, weights)


@pytest.mark.parametrize(
    ("dtype", "matrices", "vectors"),
    [(BF16, BF16, BF16), (F16, F16, F16), (BF16, F32, F32), (F16, BF16, F32), (F32, BF16, F16)],
    ids=short,
)
def test_dtypes(device, family, dtype, matrices, vectors):
    weights = random_weights(bias=True, device=device)
    weights = {name: w.to(matrices if w.dim() == 2 else vectors) for name, w in weights.items()}
    x = normal(7, 7, DIM, device=device).to(dtype)
    check(x, "outgoing", random_mask(7, 7, device=device), weights)


@pytest.mark.parametrize(("dtype", "cast"), [(F32, BF16), (F32, F16), (F16, BF16)], ids=short)
def test_autocast_decides_the_dtype(device, family, dtype, cast):
    x, mask = normal(7, 7, DIM, device=device).to(dtype), random_mask(7, 7, device=device)
    weights = random_weights(device=device)
    with torch.autocast(device.type, cast):
        check(x, "outgoing", mask, weights, dtype=cast)


def test_autocast_is_read_on_every_call(plain):
    x, weights = normal(5, 5, 8), random_weights(8, 8)
    for cast in (None, BF16, F16, None):
        with torch.autocast("cpu", cast, enabled=cast is not None):
            check(x, "outgoing", None, weights, dtype=cast)


def test_eps_reaches_both_norms(device, family):
    x, mask = normal(6, 6, DIM, device=device), random_mask(6, 6, device=device)
    check(x, "outgoing", mask, random_weights(device=device), eps=0.5)


def test_ieee_is_float32_whatever_the_global_flag(device, family, matmul_precision):
    weights = random_weights(bias=True, device=device)
    for gpu in GPUS:  # At this length the default precision contracts with cuBLAS, which obeys the flag.
        call = Outline(DIM, HIDDEN, bias=True, n=CUBLAS_N)
        assert_path(call, gpu, contract="cublas")
        assert_path(call._replace(ieee=True), gpu, contract="portable")
    for n, direction in itertools.product((37, CUBLAS_N) if device.type == "cuda" else (6,), DIRECTIONS):
        x, mask = normal(n, n, DIM, device=device), random_mask(n, n, device=device)
        check(x, direction, mask, weights, precision="ieee")


@pytest.mark.parametrize("side", ["in", "out"])
def test_ieee_is_accurate_where_the_gates_are_nearly_shut(device, fastest_family, side):
    weights = random_weights(bias=True, device=device)
    weights[f"g_{side}_bias"] -= 30
    for part in ("weight", "bias"):
        weights[f"p_{side}_{part}"] *= math.exp(30)
    x, mask = normal(6, 6, DIM, device=device), random_mask(6, 6, device=device)
    assert 0.1 < formula(x, "outgoing", mask, **weights).std() < 10
    check(x, "outgoing", mask, weights, precision="ieee")


@pytest.mark.gpu
def test_ieee_is_float32_in_plain_pytorch_too(device, plain, matmul_precision):
    x = normal(64, 64, DIM, device=device)
    check(x, "outgoing", None, random_weights(device=device), precision="ieee")


def large_operands(device):
    """Weights that put a and b near 40, with signs that differ between channels."""
    weights = random_weights(bias=True, device=device)
    weights["p_in_bias"] = 40 * weights["p_in_bias"].sign()
    weights["g_in_bias"] += 10
    assert torch.finfo(F16).max < 64 * 38 * 38
    return {name: weight.half() for name, weight in weights.items()}


def test_float16_does_not_overflow_in_the_contraction(device, family):
    x = normal(64, 64, DIM, device=device).half()
    check(x, "outgoing", torch.ones(64, 64, device=device), large_operands(device))


@pytest.mark.parametrize("autocast", [False, True])
def test_float16_does_not_overflow_in_plain_pytorch(device, plain, autocast):
    x = normal(64, 64, DIM, device=device).half()
    with torch.autocast(device.type, F16, enabled=autocast):
        check(x, "incoming", None, large_operands(device))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("autocast", [False, True])
def test_float64_stays_float64(device, direction, autocast):
    x, mask = normal(2, 5, 5, DIM, device=device, dtype=F64), random_mask(2, 5, 5, device=device)
    weights = random_weights(bias=True, device=device)
    with torch.autocast(device.type, BF16, enabled=autocast):
        y = triangle_multiplicative_update(x, direction, mask, **weights)
    assert y.dtype == F64
    assert relative_error(y, formula(x, direction, mask, **weights)) <= 1e-13


@pytest.mark.parametrize("shape", [(0, 5, 5, 8), (2, 0, 0, 8)])
def test_an_empty_x_gives_an_empty_result(device, shape):
    x = torch.empty(shape, device=device, dtype=BF16)
    y = triangle_multiplicative_update(x, **random_weights(8, 4, device=device))
    assert (y.shape, y.dtype) == (shape, BF16)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_gradients(device, fastest_family, direction):
    call = {"x": normal(1, 6, 6, DIM, device=device), **random_weights(bias=True, device=device)}
    names, leaves = list(call), [tensor.requires_grad_() for tensor in call.values()]
    call |= {"direction": direction, "mask": random_mask(1, 6, 6, device=device)}
    y, expected = triangle_multiplicative_update(**call), formula(**call)
    assert relative_error(y, expected) <= BOUNDS[F32]

    upstream = normal(*y.shape, seed=2, device=device)
    gradients = torch.autograd.grad(y, leaves, upstream)
    true_gradients = torch.autograd.grad(expected, leaves, upstream.double())
    for name, gradient, true_gradient in zip(names, gradients, true_gradients, strict=True):
        assert relative_error(gradient, true_gradient) <= 3e-3, name


def test_a_call_without_gradients_does_not_take_them_from_the_next(device):
    x = normal(1, 5, 5, DIM, device=device).requires_grad_()
    call = {"mask": random_mask(1, 5, 5, device=device), **random_weights(device=device)}
    with torch.no_grad():
        assert not triangle_multiplicative_update(x, **call).requires_grad
    assert triangle_multiplicative_update(x, **call).requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "hidden", "dtype"),
    [(64, 64, BF16), (64, 128, F32), (128, 128, F32), (128, 128, BF16), (256, 256, F32), (256, 256, BF16)],
    ids=short,
)
def test_the_hosts_sizes(device, family, dim, hidden, dtype):
    weights = random_weights(dim, hidden, device=device, dtype=dtype)
    # One test for all of these, or several workers would compile the same kernels at once.
    for n, direction in itertools.product((37, 149, 300), DIRECTIONS):
        batch = 1 if n == 300 else 2
        x = normal(batch, n, n, dim, device=device, dtype=dtype)
        check(x, direction, random_mask(batch, n, n, device=device), weights)
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("n", "dim", "hidden"),
    [
        (2897, 128, 128),  # the least N at which a and b together have more than 2^31 elements
        (2200, 448, 64),  # x has more, and so has the first norm's output, which the portable kernels store
    ],
)
def test_huge(device, family, direction, n, dim, hidden):
    if torch.cuda.get_device_properties(device).total_memory < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    x, mask = normal(1, n, n, dim, device=device, dtype=BF16), random_mask(1, n, n, device=device)
    weights = random_weights(dim, hidden, device=device, dtype=BF16)
    rows = [0, 63, 64, 1448, 2047, 2048, n - 17, n - 1]
    y = triangle_multiplicative_update(x, direction, mask, **weights)
    finite = all(part.isfinite().all() for part in y.split(256, 1))
    y = y[:, rows]
    expected = formula(x, direction, mask, rows=rows, **weights)
    del x
    torch.cuda.empty_cache()
    assert finite
    for index, row in enumerate(rows):
        assert relative_error(y[:, index], expected[:, index]) <= BOUNDS[BF16], row
