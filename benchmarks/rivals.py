"""The open Triton rivals, behind the arguments of `trimul.triangle_multiplicative_update`."""

import importlib
import os
from functools import lru_cache
from typing import Any

import torch

FLASH_PAIRFORMER = "opendde_kernel._vendor.fpf_trimul"
FLASH_ORDER = (
    "norm_in_weight",
    "norm_in_bias",
    "p_in_weight",
    "g_in_weight",
    "norm_out_weight",
    "norm_out_bias",
    "p_out_weight",
    "g_out_weight",
)


def esm_fused(
    x: torch.Tensor,
    direction: str,
    residual: bool = False,
    dropout_mask: torch.Tensor | None = None,
    **arguments: torch.Tensor,
) -> torch.Tensor:
    if not residual or x.dtype != torch.bfloat16:
        raise NotImplementedError("esm's fused kernels always add the residual, in bfloat16")
    kernels = importlib.import_module("esm.models.esmfold2.kernels.trimul_with_residual")
    return kernels.triangle_multiplicative_update_with_residual(x, direction, x, dropout_mask, **arguments)


@lru_cache(1)  # Models keep its packed weights from call to call, and so do the queued calls.
def pack_flash_weights(dtype: torch.dtype, *weights: torch.Tensor) -> Any:
    kernels = importlib.import_module(f"{FLASH_PAIRFORMER}.kernels")
    return kernels.pack_weights(*(weight.to(dtype) if weight.dim() == 2 else weight for weight in weights))


def flash_pairformer(
    x: torch.Tensor,
    direction: str,
    mask: torch.Tensor,
    residual: bool = False,
    dropout_mask: torch.Tensor | None = None,
    **weights: torch.Tensor,
) -> torch.Tensor:
    """In its fast mode, for a batch of one."""
    if torch.is_grad_enabled() or dropout_mask is not None:
        raise NotImplementedError("FlashPairformer's kernels have no backward pass, and no dropout")
    os.environ["FPF_TRIMUL_MODE"] = "fast"  # It reads this as it is imported.
    tiles = importlib.import_module(f"{FLASH_PAIRFORMER}.trimul")
    kernels = importlib.import_module(f"{FLASH_PAIRFORMER}.kernels")
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else x.dtype
    packed = pack_flash_weights(dtype, *(weights[name] for name in FLASH_ORDER))
    config = tiles._select_cfg(dtype, *x.shape[-2:])
    y = kernels.trimul_forward(x[0], direction, mask[0], packed, residual=residual, cfg=config, cdt=dtype)
    return y[None]
