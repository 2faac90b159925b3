"""Launch lists: arguments are wired by name when planning, and flat when running."""

import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from trimul.runtime.compat import Launcher, allocator, make_launcher, with_queue

Tensors = Sequence[torch.Tensor | None]
Arguments = dict[str, Any]
Sizes = Sequence[int]
Names = Sequence[str]

address_of = torch.Tensor.data_ptr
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

    def run(self, slots: Mapping[str, int], tensors: Tensors) -> None:
        self.function(*[tensors[slots[name]] for name in self.tensors])


@dataclass
class Launch:
    """A kernel whose parameters are descriptors, then pointers, then scalars."""

    kernel: Any
    programs: int
    arguments: Mapping[str, Any]
    options: Mapping[str, Any] = field(default_factory=dict)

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

    def run(self, slots: Mapping[str, int], tensors: Tensors) -> Launcher | None:
        """Triton's ordinary launch, which inspects every argument. It returns any quicker way to launch."""
        descriptors = [build(start.view(tensors[slots[start.tensor]])) for start, build in self.descriptors]
        pointers = [pointer.view(tensors[slots[pointer.tensor]]) for pointer in self.pointers]
        start = partial(self.kernel[(self.programs,)], enable_fp_fusion=True)  # Releases differ in that.
        with ORDINARY_LAUNCH:
            self.binary = start(*descriptors, *pointers, *self.scalars, **self.options)
        return self.binary and make_launcher(self.binary, self.programs, descriptors)  # None if interpreted

    def lower(self, launcher: Launcher, slots: Mapping[str, int]) -> tuple[Any, ...]:
        """Leading pointers to a run of whole tensors pass straight through. The rest is kept by address."""
        places = [(slots[pointer.tensor], pointer.offset) for pointer in self.pointers]
        first = places[0][0] if places else 0
        count = next((i for i, place in enumerate(places) if place != (first + i, 0)), len(places))
        arrays, parts = [descriptor.start for descriptor in self.descriptors], self.pointers[count:]
        key = operator.itemgetter(*{slots[pointer.tensor] for pointer in arrays + parts or [NOTHING]})
        self.loaded = self.binary  # Triton unloads one that nothing refers to.
        known: dict[Any, tuple[list[Any], list[Any]]] = {}

        def flatten(addresses: list[int]) -> tuple[list[Any], list[Any]]:
            at = [addresses[slots[pointer.tensor]] + pointer.offset for pointer in arrays + parts]
            head = [part for index, encode in enumerate(launcher.encoders) for part in encode(at[index])]
            if len(known) >= KNOWN_ADDRESSES:
                known.clear()
            return known.setdefault(key(addresses), (head, at[len(arrays) :] + self.scalars))

        return launcher.start, launcher.fixed, launcher.flat, known, key, flatten, slice(first, first + count)


Step = Launch | HostStep
Steps = Iterable[Step]


class LaunchList:
    """Steps in order, called with `inputs`. It holds sizes and compiled code, and nothing of a call's values.

    A buffer is allocated for its first step, so that the GPU is already at work, and is freed after its last
    unless it is an output. Every call must bring tensors of the same dtypes and on the current device,
    aligned to 16 bytes unless a kernel lists them in `do_not_specialize`. A None must stay None.
    """

    def __init__(
        self, steps: Steps, inputs: Names, buffers: dict[str, Buffer], outputs: Names, device: torch.device
    ) -> None:
        self.steps = list(steps)
        self.slots = {name: slot for slot, name in enumerate((*inputs, *buffers, NOTHING.tensor))}
        last = {name: index for index, step in enumerate(self.steps) for name in step.tensors}
        if unknown := sorted({*last, *outputs} - self.slots.keys()):
            raise TypeError(f"a launch list has no tensor named {', '.join(unknown)}")
        self.blanks, self.outputs = [None] * (len(buffers) + 1), [self.slots[name] for name in outputs]
        self.stages: list[list[Any]] = []
        waiting = dict(buffers)
        for index, step in enumerate(self.steps):
            due = [name for name in waiting if name in step.tensors or name not in last]
            fresh = tuple((self.slots[name], allocator(*waiting.pop(name), device)) for name in due)
            spent = [self.slots[name] for name in buffers if last.get(name) == index and name not in outputs]
            self.stages.append([fresh, None, step, tuple(spent)])
        self.enter, self.hooks = with_queue(self.run, device)

    def __call__(self, *inputs: Any) -> list[Any]:
        self.enter(tensors := list(inputs))
        return tensors

    def run(self, _grid: Any, queue: int, tensors: list[Any]) -> None:
        """It turns the list of inputs into that of the outputs."""
        # The host's caches are often cold. Each C function on the way to a launch then costs 2 to 4 µs.
        tensors += self.blanks
        addresses = [0 if tensor is None else address_of(tensor) for tensor in tensors]
        enter, leave = self.hooks.launch_enter_hook, self.hooks.launch_exit_hook
        try:
            hooked = enter.calls or leave.calls  # by a profiler
        except AttributeError:  # A chain of hooks was replaced by a function, or by None.
            hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
        for stage in self.stages:
            fresh, lowered, step, spent = stage
            for slot, allocate in fresh:
                tensors[slot] = allocate()
                addresses[slot] = address_of(tensors[slot])
            if lowered and not hooked:
                start, fixed, flat, known, key, flatten, passed = lowered
                head, tail = known.get(key(addresses)) or flatten(addresses)
                if flat:
                    start(queue, *fixed, *head, *addresses[passed], *tail)
                else:
                    start(queue, *fixed, (*head, *addresses[passed], *tail))
            elif (launcher := step.run(self.slots, tensors)) and not lowered:
                stage[1] = step.lower(launcher, self.slots)
            for slot in spent:
                tensors[slot] = None
        tensors[:] = [tensors[slot] for slot in self.outputs]
