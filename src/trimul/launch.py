"""Launching a kernel with little work on the host.

The GPU idles until the projection is launched, so that time counts in full. A `Launch` fixes everything
but the addresses once, and afterwards skips Triton's inspection of the arguments.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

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
        return whole.detach().view(-1).view(torch.uint8)[self.offset :].view(self.dtype)


class Descriptor(NamedTuple):
    """A TMA descriptor of the array at `start`."""

    start: Pointer
    build: Callable[[Any], Any]


class Address(int):
    """All that a descriptor needs of its tensor."""

    data_ptr = int.__int__


class Rebased:
    """A checked descriptor's fields at another address, made without running the checks again."""

    def __init__(self, fields: dict[str, Any], address: int) -> None:
        self.__dict__ = {**fields, "base": Address(address)}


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
        run = binary[(self.programs, 1, 1)]
        templates = [
            (start.tensor, start.offset, {**vars(descriptor), "base": None})
            for (start, _), descriptor in zip(self.descriptors, descriptors, strict=True)
        ]
        places = [(pointer.tensor, pointer.offset) for pointer in self.pointers]
        constants = [self.constants[name] for name in self.kernel.arg_names[len(templates) + len(places) :]]

        def launch(tensors: Tensors) -> None:
            bases = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
            run(
                *[Rebased(fields, bases[index] + offset) for index, offset, fields in templates],
                *[bases[index] + offset for index, offset in places],
                *constants,
            )

        return launch
