"""The float64 reference that the correctness tests share, and their circumstances."""

import contextlib
import gc
import os
from unittest import mock

import pytest
import torch
from inputs import Data

from reference import formula
from trimul import custom_kernel
from trimul.dispatch import decision
from trimul.dispatch.cache import PLANS
from trimul.harness.measure import tolerance_used
from trimul.kernels.configs import CublasContract


def in_float64(data):
    """The result that `data` should give."""
    x, mask, weights, _ = Data(*data).map(torch.Tensor.double)
    return formula(x, x.new_ones(()) if mask is None else mask, weights)


def assert_accurate(data, y=None):
    """`y`, by default custom_kernel's result, uses at most half of the leaderboard's tolerance."""
    y = custom_kernel(data) if y is None else y
    assert y.dtype == torch.float32 and y.is_contiguous()
    used = tolerance_used(y, in_float64(data))
    assert used <= 0.5, f"{used:.3g} of the tolerance at x {tuple(y.shape)}"


def need_memory(gigabytes):
    """Skip the test unless the GPU has this much free."""
    gc.collect()
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0] / 1e9
    if free < gigabytes:
        pytest.skip(f"needs {gigabytes:.0f} GB of GPU memory, and {free:.0f} GB is free")


def need_transformers():
    """Skip the test if it is missing, unless the hosts are required."""
    if os.environ.get("TRIMUL_REQUIRE_HOSTS") != "1":
        pytest.importorskip("transformers", reason="needs transformers")


def contraction(config, bmm):
    """A contraction's configuration, changed to torch.bmm or to our own kernel."""
    ours = config.otherwise if isinstance(config, CublasContract) else config
    return CublasContract(ours) if bmm else ours


@contextlib.contextmanager
def contracting_by_bmm():
    """As for long rows on the GPU, which the interpreter would otherwise never try."""
    choose = decision.choose_kernels

    def with_bmm(*arguments):
        problem, kernels = choose(*arguments)
        return problem, kernels._replace(contract=contraction(kernels.contract, bmm=True))

    with mock.patch.object(decision, "choose_kernels", with_bmm), mock.patch.dict(PLANS, clear=True):
        yield


@contextlib.contextmanager
def setting(backend, **values):
    """Change some of torch.backends for a while. pytest's monkeypatch cannot put those back."""
    saved = {name: getattr(backend, name) for name in values}
    try:
        for name, value in values.items():
            setattr(backend, name, value)
        yield
    finally:
        for name, value in saved.items():
            setattr(backend, name, value)
