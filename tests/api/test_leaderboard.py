"""custom_kernel from end to end, judged as the leaderboard judges it."""

import dataclasses

import pytest
import torch
from helpers import assert_accurate, need_memory, setting
from inputs import draw

from reference import check_implementation, generate_input, ref_kernel
from trimul import custom_kernel
from trimul.harness.cases import TESTS, draw_weights
from trimul.harness.measure import tolerance_used
from utils import set_seed

LARGE = 768


def official(case):
    marks = []
    if case.seqlen > 32 or case.nomask:  # The interpreter has time for the smallest case with a real mask.
        marks.append(pytest.mark.gpu)
    if case.seqlen >= LARGE:
        # Three groups of at most 16 GB each. They share out the Cauchy inputs, which are slow to draw.
        group = "large" if case.distribution == "normal" else f"large-cauchy-{case.dim // 768}"
        marks.append(pytest.mark.xdist_group(group))
    return pytest.param(case, marks=marks, id=f"{case.label}-{case.seed}")


def assert_passes(data, context):
    want = ref_kernel(data)
    y = custom_kernel(data)
    assert y.shape == want.shape
    # In pieces, because comparing all at once takes several times the memory of x.
    used = max(map(tolerance_used, y.split(64, 1), want.split(64, 1)))
    assert used <= 0.3, f"{context}: {used:.3g} of the tolerance"
    if y.shape[1] < LARGE:
        passed, report = check_implementation(data, y)
        assert passed, f"{context}: {report}"


@pytest.mark.parametrize("case", [official(case) for case in TESTS])
def test_official_case_passes_before_and_after_its_weights_change(case, device, families, use_family):
    if case.seqlen >= LARGE:
        need_memory(2 + 4 * case.bs * case.seqlen**2 * case.dim * 4 / 1e9)
    set_seed(case.seed)
    data = generate_input(**dataclasses.asdict(case), device=device)
    for family in families:
        use_family(family)
        assert_passes(data, family)
        for name, weight in draw_weights(case.dim, case.hiddendim, device).items():
            data[2][name].data.copy_(weight)  # Through .data, not even the version counter tells.
        assert_passes(data, f"{family}, with new weights")


def test_each_result_is_a_fresh_contiguous_float32_tensor(family, device):
    data, other = draw(device), draw(device, seed=1)
    first, second = custom_kernel(data), custom_kernel(other)
    assert_accurate(data, first)
    assert_accurate(other, second)
    for y in (first, second):
        assert y.device == device and not y.requires_grad
        assert y.untyped_storage().nbytes() == y.nbytes  # It keeps no scratch memory alive.
    tensors = (first, second, *data.tensors, *other.tensors)
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)


def test_inputs_are_left_unchanged(family, device):
    data = draw(device)
    custom_kernel(data)
    fresh = draw(device)
    assert all(map(torch.equal, data.tensors, fresh.tensors))
    assert data.weights.keys() == fresh.weights.keys() and data.config == fresh.config


def settings():
    matmul = torch.backends.cuda.matmul
    return {
        "precision": torch.get_float32_matmul_precision(),
        "tf32": (matmul.allow_tf32, torch.backends.cudnn.allow_tf32),
        "float16": (matmul.allow_fp16_accumulation, matmul.allow_fp16_reduced_precision_reduction),
        "bfloat16": matmul.allow_bf16_reduced_precision_reduction,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "dtype": torch.get_default_dtype(),
        "gradients": torch.is_grad_enabled(),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")),
        "random": torch.get_rng_state().tolist(),
    }


@pytest.mark.parametrize("allowed", [False, True])  # Both, in case an earlier call has set it for good.
def test_no_global_setting_changes(allowed, family, device):
    data = draw(device)
    flags = dict.fromkeys(["allow_fp16_accumulation", "allow_fp16_reduced_precision_reduction"], allowed)
    with setting(torch.backends.cuda.matmul, **flags), setting(torch.backends.cudnn, allow_tf32=allowed):
        before = settings()
        custom_kernel(data)
        assert settings() == before


def test_a_fall_back_to_pytorch_would_fail_these_tests(fastest_family, device):
    data = draw(device, n=2)
    data.x.requires_grad_()
    with pytest.raises(AssertionError, match="plain PyTorch instead of the kernels"):
        custom_kernel(data)
