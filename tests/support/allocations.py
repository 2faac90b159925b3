"""Watching, spoiling or refusing the uninitialised memory that a call asks for."""

import contextlib
from unittest import mock

import torch

from trimul.dispatch.cache import PLANS
from trimul.runtime.compat import GUARDS

ALLOCATORS = (
    (torch, "empty"),
    (torch, "empty_like"),
    (torch.Tensor, "new_empty"),
    (GUARDS, "_empty_strided_cuda"),
)


@contextlib.contextmanager
def on_allocation(hook):
    """Within it, `hook` is called with each new uninitialised tensor and the name of its allocator."""

    def hooked(name, allocate):
        def allocate_and_tell(*arguments, **options):
            tensor = allocate(*arguments, **options)
            # The interpreter makes empty ones of its own, and planning takes strides from meta ones.
            if tensor.numel() and not tensor.is_meta:
                hook(tensor, name)
            return tensor

        return allocate_and_tell

    with contextlib.ExitStack() as stack:
        for owner, name in ALLOCATORS:
            stack.enter_context(mock.patch.object(owner, name, hooked(name, getattr(owner, name))))
        stack.enter_context(mock.patch.dict(PLANS, clear=True))  # They hold on to their allocators.
        yield


@contextlib.contextmanager
def fresh_memory_holding(byte):
    """Yields a list with the allocator's name for each tensor that it has filled."""
    filled = []

    def fill(tensor, name):
        tensor.view(-1).view(torch.uint8).fill_(byte)
        filled.append(name)

    with on_allocation(fill):
        yield filled
