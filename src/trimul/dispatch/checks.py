"""What is refused, before anything is launched."""

import math
from collections.abc import Sequence

import torch

from trimul.problem.constants import TILE
from trimul.problem.sizes import round_up

MAX_DIM = 1024
MAX_HIDDEN = 512
MAX_POSITIONS = 2**30
"""The kernels count positions in 32 bits, and elements in 64."""
MAX_WIDTH = 2**19
"""cuBLAS takes the distance between a plane's rows, which spans the batch and all channels, in 32 bits."""
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(name: str, value: object, device: torch.device | None = None) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is {type(value).__name__}; expected a torch.Tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected {device}, where x is")
    return value


def check_floats(name: str, value: object, device: torch.device | None = None) -> torch.Tensor:
    tensor = check_tensor(name, value, device)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected float32, bfloat16, float16 or float64")
    return tensor


def check_weight(name: str, value: object, shape: Sequence[int], device: torch.device) -> None:
    got = check_floats(name, value, device).shape
    if got != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(got)}; expected {tuple(shape)}")


def check_fit(x: torch.Tensor, dim: int, weights: Sequence[torch.Tensor]) -> None:
    """x is to blame where the weights agree against it."""
    if x.shape[-1] != dim:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected a last size of {dim}, as in the weights")
    if all(x.device != weight.device == weights[0].device for weight in weights):
        raise ValueError(f"x is on {x.device}; expected {weights[0].device}, where the weights are")


def check_real(name: str, value: object, device: torch.device | None = None) -> torch.Tensor:
    mask = check_tensor(name, value, device)
    if mask.is_complex() or mask.is_quantized or (mask.is_floating_point() and mask.dtype not in FLOATS):
        raise TypeError(f"{name} has dtype {mask.dtype}; expected bool, an integer, or a float of 16+ bits")
    return mask


def check_broadcast(name: str, value: object, target: Sequence[int], device: torch.device) -> None:
    shape = tuple(check_real(name, value, device).shape)
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise ValueError(f"{name} has shape {shape}; expected one that broadcasts to {tuple(target)}")


def check_mask(value: object, x: torch.Tensor) -> None:
    if value is not None:
        check_broadcast("mask", value, x.shape[:-1], x.device)


def check_widths(dim: int, hidden: int, hidden_source: str) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise ValueError(f"x has dim {dim}; expected 1 to {MAX_DIM}")
    if not 1 <= hidden <= MAX_HIDDEN:
        raise ValueError(f"{hidden_source} gives a hidden width of {hidden}; expected 1 to {MAX_HIDDEN}")


def check_sizes(x: torch.Tensor, hidden: int, hidden_source: str) -> None:
    """x ends in [N, N, dim], and everything is within the kernels' limits."""
    *_, rows, columns, dim = x.shape
    if rows != columns:
        raise ValueError(f"x has shape {tuple(x.shape)}, which is {rows} by {columns}; expected a square")
    check_widths(dim, hidden, hidden_source)
    width = math.prod(x.shape[:-3]) * round_up(columns, TILE)
    if width > MAX_WIDTH or width * rows > MAX_POSITIONS:
        raise ValueError(
            f"x has shape {tuple(x.shape)}; expected batch * N at most {MAX_WIDTH} and batch * N * N at most "
            f"{MAX_POSITIONS}, with N rounded up to a multiple of {TILE}"
        )
