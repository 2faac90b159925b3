"""Private entry points of torch and Triton that save host time. Each has an ordinary way to fall back on.

The GPU idles until the projection is launched, so every microsecond before that counts in full.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from trimul.support import triton_release

GUARDS = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
"""What torch.compile's own generated code uses to check its inputs and to allocate."""
DIRECT_RELEASES = ((3, 6), (3, 7))
"""The Triton releases whose C launcher has been called directly on a GPU."""


def recogniser(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors have the same shapes, strides, dtypes, devices and `requires_grad`.

    It may say no when they do, and keeps no tensor alive.
    """
    if GUARDS is None or not hasattr(GUARDS, "TensorGuards"):
        return lambda *others: False
    return GUARDS.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def allocator(elements: int, dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """A function that makes an uninitialised vector. `device` must be the current one when it is called."""
    if device.type == "cuda" and GUARDS is not None and hasattr(GUARDS, "_empty_strided_cuda"):
        return partial(GUARDS._empty_strided_cuda, (elements,), (1,), dtype)
    return partial(torch.empty, elements, dtype=dtype, device=device)


class Runner(NamedTuple):
    run: Callable[[list[Any]], None]  # takes the kernel's arguments
    expand: Callable[[int, Any], list[Any]]  # the arguments that stand for the kernel's i-th descriptor


def make_runner(binary: Any, programs: int) -> Runner:
    grid, launcher = (programs, 1, 1), binary.run
    if (
        triton_release() not in DIRECT_RELEASES
        or binary.metadata.target.backend != "cuda"
        or launcher.global_scratch_size
        or launcher.profile_scratch_size
    ):
        ordinary = binary[grid]
        return Runner(lambda arguments: ordinary(*arguments), lambda index, descriptor: [descriptor])

    from triton.backends.nvidia.driver import make_tensordesc_arg

    in_c = launcher.launch
    if inspect.isfunction(in_c):  # a wrapper that would encode every descriptor again on each launch
        in_c = inspect.getclosurevars(in_c).nonlocals["launcher"]
    kernel = binary.function, launcher.launch_cooperative_grid, launcher.launch_pdl
    no_scratch, no_hooks = (None, None), (None, None, None)
    fixed: tuple[Any, ...]
    if flat := triton_release() == (3, 6):
        fixed = (*kernel, *no_scratch, binary.packed_metadata, *no_hooks)
    else:
        types = launcher.arg_annotations, launcher.kernel_signature
        fixed = (*kernel, binary.packed_metadata, *no_hooks, *no_scratch, *types)

    def start(*given: Any) -> None:
        in_c(*given[:4], *fixed, *(given[-1] if flat else given[-1:]))

    # Triton's own runner still says where the launch goes. It passes that after the grid.
    stand_in = SimpleNamespace(
        run=start,
        function=None,
        packed_metadata=None,
        launch_metadata=lambda *_: None,
        _init_handles=binary._init_handles,  # This also keeps the binary loaded.
    )
    return Runner(
        type(binary).__getitem__(stand_in, grid),
        lambda index, descriptor: make_tensordesc_arg(descriptor, binary.metadata.tensordesc_meta[index]),
    )
