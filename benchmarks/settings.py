"""Keep one contender's changes to PyTorch's global settings away from the others."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from utils import save_matmul_precision

Switch = tuple[Callable[[], Any], Callable[[Any], object]]  # How to read it, and how to write it.


def attribute(owner: object, name: str) -> Switch:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def set_default_device(device: torch.device) -> None:
    # Naming even the CPU installs a hook that slows every PyTorch call; None removes it.
    torch.set_default_device(None if device.type == "cpu" else device)


SWITCHES: list[Switch] = [
    attribute(torch.backends, "fp32_precision"),
    attribute(torch.backends.cudnn, "fp32_precision"),
    attribute(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    attribute(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    attribute(torch.backends.cuda.matmul, "allow_fp16_accumulation"),
    attribute(torch.backends.cudnn, "allow_tf32"),
    attribute(torch.backends.cudnn, "benchmark"),
    attribute(torch.backends.cudnn, "deterministic"),
    (torch.backends.cuda.preferred_blas_library, torch.backends.cuda.preferred_blas_library),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, set_default_device),
]


def value_of(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (AttributeError, RuntimeError):
        # Older releases lack some switches, and cuDNN's allow_tf32 raises once fp32_precision is in use.
        return None


def save() -> Callable[[], None]:
    """Return a function that puts the settings back to what they are now."""
    restore_precision = save_matmul_precision()
    values = [value_of(read) for read, _ in SWITCHES]

    def restore() -> None:
        for (read, write), value in zip(SWITCHES, values, strict=True):
            if value is not None and value_of(read) != value:  # Some switches warn whenever they are written.
                write(value)
        restore_precision()  # Last, because it may inherit from the switches above.

    return restore


class PrivateSettings:
    """What is set inside `applied()` holds in every later `applied()` of this object, and nowhere else."""

    def __init__(self) -> None:
        self._restore_own = save()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        restore_outer = save()
        self._restore_own()
        try:
            yield
        finally:
            self._restore_own = save()
            restore_outer()
