"""Launching a kernel with little work on the host.

A `Launch` fixes everything but the addresses once, and afterwards skips Triton's inspection of the arguments.
"""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from trimul.shortcuts import Runner, make_runner

Tensors = Sequence[torch.Tensor | None]

FIRST_LAUNCH = threading.Lock()
"""Triton's interpreter, and its loading of a new kernel, are not safe from several threads."""


class Pointer(NamedTuple):
    """A pointer into one of the tensors that a launch is called with."""

    tensor: int
    offset: int = 0  # in bytes
    dtype: torch.dtype | None = None  # None for the tensor as it is

    def plus(self, elements: int) -> "Pointer":
        assert self.dtype is not None
        return self._replace(offset=self.offset + elements * self.dtype.itemsize)

    def view(self, tensors: Tensors) -> torch.Tensor | None:
        whole = tensors[self.tensor]
        if whole is None or self.dtype is None:
            return whole
        flat = whole.detach().view(-1)
        return (flat if flat.dtype == self.dtype else flat.view(self.dtype))[
            self.offset // self.dtype.itemsize :
        ]


class Descriptor(NamedTuple):
    """A TMA descriptor of the array at `start`."""

    start: Pointer
    build: Callable[[Any], Any]


class Address(int):
    """All that a descriptor needs of its tensor."""

    data_ptr = int.__int__


def rebaser(runner: Runner, index: int, descriptor: Any) -> Callable[[int], list[Any]]:
    """From an address to the arguments for a checked descriptor's array there, with no more checks."""
    fields = {**vars(descriptor), "base": None}

    @functools.lru_cache(maxsize=16)  # The allocator keeps handing out the same few addresses.
    def rebase(address: int) -> list[Any]:
        return runner.expand(index, SimpleNamespace(**fields | {"base": Address(address)}))

    return rebase


@dataclass
class Launch:
    """A kernel whose parameters are descriptors, then pointers, then `constants`.

    Every call must bring tensors of the same dtypes, on the same device, and aligned to 16 bytes unless the
    kernel lists them in `do_not_specialize`. Those that were None on the first call must stay None.
    """

    kernel: Any
    programs: int
    pointers: Sequence[Pointer]
    constants: Mapping[str, Any]
    options: Mapping[str, Any]
    descriptors: Sequence[Descriptor] = ()
    compiled: Callable[[Tensors], None] | None = None

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        if self.compiled is not None:
            self.compiled(tensors)
            return
        descriptors = [build(start.view(tensors)) for start, build in self.descriptors]
        pointers = [pointer.view(tensors) for pointer in self.pointers]
        with FIRST_LAUNCH:
            # Triton's default for fusing multiplies and adds differs between releases.
            binary = self.kernel[(self.programs,)](
                *descriptors, *pointers, **self.constants, **self.options, enable_fp_fusion=True
            )
            if binary is not None:  # The interpreter compiles nothing.
                self.compiled = self.bind(binary, descriptors)

    def bind(self, binary: Any, descriptors: Sequence[Any]) -> Callable[[Tensors], None]:
        """A function that runs `binary` on other tensors. It keeps no tensor alive."""
        runner = make_runner(binary, self.programs)
        arrays = [
            (start.tensor, start.offset, rebaser(runner, index, descriptors[index]))
            for index, (start, _) in enumerate(self.descriptors)
        ]
        places = [(pointer.tensor, pointer.offset) for pointer in self.pointers]
        constants = [self.constants[name] for name in self.kernel.arg_names[len(arrays) + len(places) :]]

        def launch(tensors: Tensors) -> None:
            bases = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
            arguments = []
            for index, offset, rebase in arrays:
                arguments += rebase(bases[index] + offset)
            runner.run(arguments + [bases[index] + offset for index, offset in places] + constants)

        return launch
