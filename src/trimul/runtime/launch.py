"""Launch lists: kernels whose arguments are wired by name when planning, and are flat lists when running."""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from trimul.runtime.compat import Launcher, Tensors, allocator, make_launcher, with_queue

KNOWN_ADDRESSES = 64  # for each launch. The allocator keeps handing out the same few.
ORDINARY_LAUNCH = threading.Lock()
"""Triton's interpreter, and its loading of a new kernel, are not safe from several threads."""


class Pointer(NamedTuple):
    """A pointer into one of a launch list's tensors."""

    tensor: str
    offset: int = 0  # in bytes
    dtype: torch.dtype | None = None  # None for the tensor as it is

    @property
    def element(self) -> int:
        assert self.dtype is not None
        return self.offset // self.dtype.itemsize

    def plus(self, elements: int) -> "Pointer":
        assert self.dtype is not None
        return self._replace(offset=self.offset + elements * self.dtype.itemsize)

    def view(self, whole: torch.Tensor | None) -> Any:
        if whole is None or self.dtype is None:
            return whole
        return whole.detach().view(-1).view(self.dtype)[self.element :]


NOTHING = Pointer("nothing")
"""The kernel gets None."""


class Descriptor(NamedTuple):
    """A TMA descriptor of the array at `start`."""

    start: Pointer
    build: Callable[[torch.Tensor], Any]


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class HostStep(NamedTuple):
    """Work that is not a kernel of ours, called with the tensors that it names."""

    function: Callable[..., object]
    tensors: Sequence[str]
    lowered: None = None

    def run(self, slots: Mapping[str, int], tensors: Tensors) -> None:
        self.function(*[tensors[slots[name]] for name in self.tensors])


@dataclass
class Launch:
    """A kernel whose parameters are descriptors, then pointers, then scalars."""

    kernel: Any
    programs: int
    arguments: Mapping[str, Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    lowered: tuple[Any, ...] | None = None

    def __post_init__(self) -> None:
        names = self.kernel.arg_names
        if wrong := sorted(self.arguments.keys() ^ set(names)):
            raise TypeError(f"{self.kernel.fn.__name__} lacks or does not take {', '.join(wrong)}")
        values = [self.arguments[name] for name in names]
        self.descriptors = [value for value in values if isinstance(value, Descriptor)]
        self.pointers = [value for value in values if isinstance(value, Pointer)]
        self.scalars = [value for value in values if not isinstance(value, Descriptor | Pointer)]
        if not all(map(operator.is_, values, self.descriptors + self.pointers + self.scalars)):
            raise TypeError(f"{self.kernel.fn.__name__} must take descriptors, then pointers, then scalars")
        self.tensors = [start.tensor for start in (*(d.start for d in self.descriptors), *self.pointers)]

    def run(self, slots: Mapping[str, int], tensors: Tensors) -> None:
        """Triton's ordinary launch, which inspects every argument. The first one leaves `lowered`."""
        descriptors = [build(start.view(tensors[slots[start.tensor]])) for start, build in self.descriptors]
        pointers = [pointer.view(tensors[slots[pointer.tensor]]) for pointer in self.pointers]
        with ORDINARY_LAUNCH:
            # Triton's default for fusing multiplies and adds differs between releases.
            binary = self.kernel[(self.programs,)](
                *descriptors, *pointers, *self.scalars, **self.options, enable_fp_fusion=True
            )
        if binary is not None and not self.lowered:  # The interpreter compiles nothing.
            self.binary, launcher = binary, make_launcher(binary, self.programs, descriptors)
            self.lowered = launcher and self.lower(launcher, slots)

    def lower(self, launcher: Launcher, slots: Mapping[str, int]) -> tuple[Any, ...]:
        """Leading pointers to whole tensors pass straight through. The rest is kept flat, by address."""
        whole = list(itertools.takewhile(lambda pointer: not pointer.offset, self.pointers))
        arrays, parts = [descriptor.start for descriptor in self.descriptors], self.pointers[len(whole) :]
        names, scalars = list({pointer.tensor for pointer in arrays + parts}), self.scalars

        @functools.lru_cache(KNOWN_ADDRESSES)
        def flatten(*addresses: int) -> tuple[list[Any], list[Any]]:
            at = [addresses[names.index(pointer.tensor)] + pointer.offset for pointer in arrays + parts]
            encoded = [encode(start) for encode, start in zip(launcher.encoders, at, strict=False)]
            return [*itertools.chain(*encoded)], at[len(arrays) :] + scalars

        passed, keyed = (
            picker([slots[pointer.tensor] for pointer in whole]),
            picker([slots[n] for n in names]),
        )
        return launcher.start, launcher.fixed, launcher.flat, flatten, keyed, passed


def picker(slots: Sequence[int]) -> Callable[[list[int]], Sequence[int]]:
    """An itemgetter that gives a sequence however few the slots."""
    return operator.itemgetter(*slots if len(slots) > 1 else [slice(sum(slots), sum(slots) + len(slots))])


Step = Launch | HostStep


class LaunchList:
    """Steps in order, called with `inputs`. It holds sizes and compiled code, and nothing of a call's values.

    A buffer is allocated for its first step, so that the GPU is already at work, and is freed after its last
    unless it is an output. Every call must bring tensors of the same dtypes and on the current device,
    aligned to 16 bytes unless a kernel lists them in `do_not_specialize`. A None must stay None.
    """

    def __init__(
        self,
        steps: Iterable[Step],
        inputs: Sequence[str],
        buffers: Mapping[str, Buffer],
        outputs: Sequence[str],
        device: torch.device,
    ) -> None:
        self.steps = list(steps)
        self.slots = {name: slot for slot, name in enumerate((*inputs, *buffers, NOTHING.tensor))}
        last = {name: index for index, step in enumerate(self.steps) for name in step.tensors}
        if unknown := sorted({*last, *outputs} - self.slots.keys()):
            raise TypeError(f"a launch list has no tensor named {', '.join(unknown)}")
        self.blanks, self.zeros = [None] * (len(buffers) + 1), [0] * (len(buffers) + 1)
        self.outputs = [self.slots[name] for name in outputs]
        self.stages, waiting = [], dict(buffers)
        for index, step in enumerate(self.steps):
            due = [name for name in waiting if name in step.tensors or name not in last]
            fresh = [(self.slots[name], allocator(*waiting.pop(name), device)) for name in due]
            spent = [self.slots[name] for name in buffers if last.get(name) == index and name not in outputs]
            self.stages.append((fresh, step, spent))
        compiled = device.type == "cuda"
        self.enter = with_queue(self.run) if compiled else functools.partial(self.run, None)

    def __call__(self, *inputs: Any) -> list[Any]:
        self.enter(tensors := list(inputs))
        return tensors

    def run(self, queue: int | None, tensors: list[Any]) -> None:
        """It turns the list of inputs into that of the outputs."""
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors] + self.zeros
        tensors += self.blanks
        for fresh, step, spent in self.stages:
            for slot, allocate in fresh:
                tensors[slot] = allocate()
                addresses[slot] = tensors[slot].data_ptr()
            if step.lowered is None or queue is None:
                step.run(self.slots, tensors)
            else:
                start, fixed, flat, flatten, keyed, passed = step.lowered
                head, tail = flatten(*keyed(addresses))
                arguments = (*head, *passed(addresses), *tail)
                start(queue, *fixed, *(arguments if flat else (arguments,)))
            for slot in spent:
                tensors[slot] = None
        tensors[:] = [tensors[slot] for slot in self.outputs]
