"""Launch lists: kernels whose arguments are wired by name when planning, and are flat lists when running."""

import functools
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


class FlatArguments(dict[tuple[int, ...], tuple[Any, ...]]):
    """What a launcher takes, by the addresses of its launch's `tensors`. It keeps no tensor alive."""

    def __init__(self, launch: "Launch", launcher: Launcher) -> None:
        self.launch, self.launcher = launch, launcher

    def __missing__(self, addresses: tuple[int, ...]) -> tuple[Any, ...]:
        at, encoders = list(map(operator.add, addresses, self.launch.offsets)), self.launcher.encoders
        descriptors = [part for encode, start in zip(encoders, at, strict=False) for part in encode(start)]
        if len(self) >= KNOWN_ADDRESSES:
            self.clear()
        self[addresses] = flat = self.launcher.wrap(descriptors + at[len(encoders) :] + self.launch.scalars)
        return flat


@dataclass
class Launch:
    """A kernel whose parameters are descriptors, then pointers, then scalars."""

    kernel: Any
    programs: int
    arguments: Mapping[str, Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    lowered: tuple[Callable[..., None], FlatArguments, Callable[[list[int]], Any]] | None = None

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
        starts = [descriptor.start for descriptor in self.descriptors] + self.pointers
        self.tensors, self.offsets = [start.tensor for start in starts], [start.offset for start in starts]

    def run(self, slots: Mapping[str, int], tensors: Tensors) -> None:
        """Triton's ordinary launch, which inspects every argument. The first one leaves `lowered`."""
        descriptors = [build(start.view(tensors[slots[start.tensor]])) for start, build in self.descriptors]
        pointers = [pointer.view(tensors[slots[pointer.tensor]]) for pointer in self.pointers]
        with ORDINARY_LAUNCH:
            # Triton's default for fusing multiplies and adds differs between releases.
            binary = self.kernel[(self.programs,)](
                *descriptors, *pointers, *self.scalars, **self.options, enable_fp_fusion=True
            )
        # The interpreter compiles nothing.
        if (
            binary is not None
            and not self.lowered
            and (launcher := make_launcher(binary, self.programs, descriptors))
        ):
            pick = operator.itemgetter(*(slots[name] for name in (*self.tensors, NOTHING.tensor)))
            self.binary = binary  # which keeps it loaded
            self.lowered = launcher.start, FlatArguments(self, launcher), pick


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
        self.blanks, self.outputs = [None] * (len(buffers) + 1), [self.slots[name] for name in outputs]
        self.stages, waiting = [], dict(buffers)
        for index, step in enumerate(self.steps):
            due = [name for name in waiting if name in step.tensors or name not in last]
            fresh = [(self.slots[name], allocator(*waiting.pop(name), device)) for name in due]
            spent = [self.slots[name] for name in buffers if last.get(name) == index and name not in outputs]
            self.stages.append((fresh, step, spent))
        compiled = device.type == "cuda"
        self.enter = with_queue(self.run) if compiled else functools.partial(self.run, None)

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        tensors: list[Any] = [*inputs, *self.blanks]
        self.enter(tensors)
        return [tensors[slot] for slot in self.outputs]

    def run(self, queue: int | None, tensors: list[Any]) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        for fresh, step, spent in self.stages:
            for slot, allocate in fresh:
                tensors[slot] = allocate()
                addresses[slot] = tensors[slot].data_ptr()
            if step.lowered is None or queue is None:
                step.run(self.slots, tensors)
            else:
                start, arguments, pick = step.lowered
                start(queue, *arguments[pick(addresses)])
            for slot in spent:
                tensors[slot] = None
