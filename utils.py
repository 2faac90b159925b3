"""Seeding, comparison and precision helpers, under the names that the leaderboard's harness offers."""

import contextlib
import importlib
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

Data = TypeVar("Data")


def set_seed(seed: int = 42) -> None:
    """Seed the global generators of Python, PyTorch (every device) and, if it is installed, NumPy."""
    random.seed(seed)
    torch.manual_seed(seed)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("numpy").random.seed(seed)


def get_device(use_cuda: bool = True) -> torch.device:
    """Return CUDA, else Apple's MPS, else the CPU; always the CPU if `use_cuda` is false."""
    if not use_cuda:
        return torch.device("cpu")
    for name, backend in (("cuda", torch.cuda), ("mps", torch.backends.mps)):
        if backend.is_available():
            return torch.device(name)
    print("This machine has no GPU that PyTorch can use, so the device is the CPU.")
    return torch.device("cpu")


def _describe_shapes(received: torch.Tensor, expected: torch.Tensor) -> list[str]:
    return [f"wrong shape: got {tuple(received.shape)}, expected {tuple(expected.shape)}"]


def _describe_elements(
    wrong: torch.Tensor, received: torch.Tensor, expected: torch.Tensor, max_print: int
) -> list[str]:
    places = wrong.nonzero()
    lines = [f"{len(places)} of {wrong.numel()} elements are wrong"]
    for place in map(tuple, places[:max_print].tolist()):
        lines.append(f"at {place}: got {received[place].item()}, expected {expected[place].item()}")
    if len(places) > max_print:
        lines.append(f"{len(places) - max_print} not shown")
    return lines


def verbose_allclose(
    received: torch.Tensor,
    expected: torch.Tensor,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    max_print: int = 5,
) -> tuple[bool, list[str]]:
    """Return whether `|received - expected| <= atol + rtol |expected|` everywhere, and a report.

    A NaN or an infinity passes only where `expected` has the same one.
    """
    if received.shape != expected.shape:
        return False, _describe_shapes(received, expected)
    got, want = received.detach().float(), expected.detach().float()
    wrong = ~torch.isclose(got, want, rtol=rtol, atol=atol, equal_nan=True)
    if wrong.any():
        return False, _describe_elements(wrong, received, expected, max_print)
    largest = (got - want).abs().max().item() if got.numel() else 0.0
    return True, [f"largest difference: {largest:.3g}"]


def verbose_allequal(
    received: torch.Tensor, expected: torch.Tensor, max_print: int = 5
) -> tuple[bool, list[str]]:
    """Return whether every element is equal, and a report that is empty if so."""
    if received.shape != expected.shape:
        return False, _describe_shapes(received, expected)
    wrong = received != expected
    if wrong.any():
        return False, _describe_elements(wrong, received, expected, max_print)
    return True, []


def match_reference(
    data: Data,
    output: torch.Tensor,
    reference: Callable[[Data], torch.Tensor],
    rtol: float = 1e-5,
    atol: float = 1e-8,
) -> tuple[bool, str]:
    """Return whether `output` is close to `reference(data)`, and a report."""
    close, lines = verbose_allclose(output, reference(data), rtol=rtol, atol=atol)
    # The leaderboard's log holds one value a line.
    return close, "; ".join(lines)


def make_match_reference(
    reference: Callable[[Data], torch.Tensor], **kwargs: float
) -> Callable[[Data, torch.Tensor], tuple[bool, str]]:
    """Return a `check(data, output)` that calls `match_reference` with this reference and tolerance."""

    def check(data: Data, output: torch.Tensor) -> tuple[bool, str]:
        return match_reference(data, output, reference, **kwargs)

    return check


class DisableCuDNNTF32:
    """Inside the block, cuDNN is deterministic and avoids TF32. For matrix products see `full_float32`."""

    def __enter__(self) -> "DisableCuDNNTF32":
        cudnn = torch.backends.cudnn
        self.allow_tf32, self.deterministic = cudnn.allow_tf32, cudnn.deterministic
        cudnn.allow_tf32, cudnn.deterministic = False, True
        return self

    def __exit__(self, *exception: object) -> None:
        cudnn = torch.backends.cudnn
        cudnn.allow_tf32, cudnn.deterministic = self.allow_tf32, self.deterministic


def save_matmul_precision() -> Callable[[], None]:
    """Return a function that puts the precision of float32 matrix products back to what it is now."""
    # PyTorch 2.9 added a switch for each backend beside the global one.
    backends: list[Any] = []
    if hasattr(torch.backends, "fp32_precision"):
        backends = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    saved = [(backend, backend.fp32_precision) for backend in backends]

    # Reading the global switch raises while a backend asks for less precision than it does.
    for backend in backends:
        backend.fp32_precision = "ieee"
    overall = torch.get_float32_matmul_precision()

    def restore() -> None:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in saved:
            # "none" inherits from torch.backends.fp32_precision: do not pin a value that was inherited.
            backend.fp32_precision = "none"
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision

    restore()
    return restore


@contextlib.contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """Inside the block, float32 products on `device` use neither TF32 nor autocast."""
    restore = save_matmul_precision()
    try:
        torch.set_float32_matmul_precision("highest")
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        restore()


def clear_l2_cache() -> None:
    """Push everything out of the GPU's L2 cache by writing 256 MiB. Without a GPU, do nothing."""
    if torch.cuda.is_available():
        torch.ones(256 << 20, dtype=torch.uint8, device="cuda")
