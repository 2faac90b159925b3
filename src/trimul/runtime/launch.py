"""Launch lists: arguments are wired by name when planning, and flat when running."""

import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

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
    launcher: None = None

    def run(self, slots: Mapping[str, int], tensors: Tensors) -> None:
        self.function(*[tensors[slots[name]] for name in self.tensors])


class Lowered(NamedTuple):
    """A launch at known addresses, as the arguments of Triton's C launcher."""

    start: Callable[..., None]
    flat: bool  # as in Launcher
    fixed: tuple[Any, ...]  # the grid, the queue and the kernel
    head: tuple[Any, ...]  # the encoded descriptors
    tail: tuple[Any, ...]  # the pointers, and then the scalars


@dataclass
class Launch:
    """A kernel whose parameters are descriptors, then pointers, then scalars."""

    kernel: Any
    programs: int
    arguments: Mapping[str, Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    launcher: Launcher | None = None  # once it has run

    def __post_init__(self) -> None:
        if wrong := sorted(self.arguments.keys() ^ set(self.kernel.arg_names)):
            raise TypeError(f"{self.kernel.fn.__name__} lacks or does not take {', '.join(wrong)}")
        values = [self.arguments[name] for name in self.kernel.arg_names]
        self.descriptors = [value for value in values if isinstance(value, Descriptor)]
        self.pointers = [value for value in values if isinstance(value, Pointer)]
        self.scalars = [value for value in values if not isinstance(value, Descriptor | Pointer)]
        if not all(map(operator.is_, values, self.descriptors + self.pointers + self.scalars)):
            raise TypeError(f"{self.kernel.fn.__name__} must take descriptors, then pointers, then scalars")
        self.places = [descriptor.start for descriptor in self.descriptors] + self.pointers
        self.tensors = [place.tensor for place in self.places]
        self.lowered = lru_cache(KNOWN_ADDRESSES)(self.lower)

    def run(self, slots: Mapping[str, int], tensors: Tensors) -> Launcher | None:
        """Triton's ordinary launch, which inspects every argument. It finds any quicker way to launch."""
        descriptors = [build(start.view(tensors[slots[start.tensor]])) for start, build in self.descriptors]
        pointers = [pointer.view(tensors[slots[pointer.tensor]]) for pointer in self.pointers]
        start = partial(self.kernel[(self.programs,)], enable_fp_fusion=True)  # Releases differ in that.
        with ORDINARY_LAUNCH:
            binary = start(*descriptors, *pointers, *self.scalars, **self.options)  # None if interpreted
        self.launcher = self.launcher or (binary and make_launcher(binary, self.programs, descriptors))
        return self.launcher

    def lower(self, queue: int, *addresses: int) -> Lowered:
        """For `tensors` at these addresses."""
        launcher = cast(Launcher, self.launcher)
        at = [address + place.offset for address, place in zip(addresses, self.places, strict=True)]
        return Lowered(
            launcher.start,
            launcher.flat,
            fixed=(self.programs, 1, 1, queue, *launcher.fixed),
            head=tuple(part for index, encode in enumerate(launcher.encoders) for part in encode(at[index])),
            tail=(*at[len(self.descriptors) :], *self.scalars),
        )


Step = Launch | HostStep
Steps = Iterable[Step]


class ListedStep(NamedTuple):
    """A step of a launch list. Tensors are known by their slots."""

    fresh: dict[int, Callable[[], torch.Tensor]]  # the buffers to allocate before it
    step: Step
    pick: Callable[[list[int]], tuple[int, ...]]  # from every address to the queue and the step's own
    spent: list[int]  # the buffers to free after it


class FastStart(NamedTuple):
    """A schedule's word that it begins with pack and project, which write these two buffers.

    The GPU idles until the projection is launched, and on a cold host each Python object that is touched by
    then costs a cache miss. So these two launches take one lookup and no loop. For that, pack's leading
    pointers must be all the inputs, and project's the first input. Neither may use an input otherwise.
    """

    tables: str
    planes: str


class LaunchList:
    """Steps in order, called with `inputs`. It holds sizes and compiled code, and nothing of a call's values.

    A buffer is allocated for its first step, and freed after its last unless it is an output. Every call must
    bring tensors of the same dtypes and on the current device, aligned to 16 bytes unless a kernel lists them
    in `do_not_specialize`. A None must stay None. The first step has no descriptors: see `lower_project`.
    """

    def __init__(
        self,
        steps: Steps,
        inputs: Names,
        buffers: dict[str, Buffer],
        outputs: Names,
        device: torch.device,
        fast_start: FastStart | None = None,
    ) -> None:
        if len(set(inputs)) < len(inputs):
            raise TypeError(f"a launch list's inputs must have distinct names, not {', '.join(inputs)}")
        self.steps = list(steps)
        self.inputs = inputs
        names = dict.fromkeys((*inputs, *(fast_start or ()), *buffers, NOTHING.tensor))
        self.slots = {name: slot for slot, name in enumerate(names)}
        last = {name: index for index, step in enumerate(self.steps) for name in step.tensors}
        if unknown := sorted({*last, *outputs} - self.slots.keys()):
            raise TypeError(f"a launch list has no tensor named {', '.join(unknown)}")
        self.outputs = [self.slots[name] for name in outputs]

        self.stages: list[ListedStep] = []
        waiting = dict(buffers)
        for index, step in enumerate(self.steps):
            due = [name for name in waiting if name in step.tensors or name not in last]
            fresh = {self.slots[name]: allocator(*waiting.pop(name), device) for name in due}
            pick = operator.itemgetter(-1, *[self.slots[name] for name in step.tensors])  # The queue is last.
            spent = [self.slots[name] for name in buffers if last.get(name) == index and name not in outputs]
            self.stages.append(ListedStep(fresh, step, pick, spent))

        self.fast_start = fast_start
        self.starts_fast = False  # It does once both launches have run, and have a launcher.
        if fast_start:
            self.new_tables = self.check_fast_launch(self.stages[0], fast_start.tables, inputs)
            self.new_planes = self.check_fast_launch(self.stages[1], fast_start.planes, inputs[:1])
            self.known_starts: dict[tuple[int, int, int], tuple[Any, Any]] = {}
        self.enter, self.hooks = with_queue(self.run, device)

    def __call__(self, *inputs: Any) -> list[Any]:
        self.enter(tensors := list(inputs))
        return tensors

    def check_fast_launch(self, stage: ListedStep, buffer: str, leading: Names) -> Callable[[], torch.Tensor]:
        """It returns the allocator of the buffer."""
        launch = stage.step
        if not (
            isinstance(launch, Launch)
            and [(p.tensor, p.offset) for p in launch.pointers[: len(leading)]] == [(n, 0) for n in leading]
            and [name for name in launch.tensors if name in self.inputs] == list(leading)
        ):
            raise TypeError(
                f"a fast start's launch must lead with {', '.join(leading)}, and take no other input"
            )
        if list(stage.fresh) != [self.slots[buffer]] or stage.spent:
            raise TypeError(f"a fast start's launch must allocate {buffer} alone, and free nothing")
        return stage.fresh[self.slots[buffer]]

    def lower_fast_launch(self, index: int, inputs: int, key: tuple[int, int, int]) -> Lowered:
        """The key is the two buffers' addresses and the queue. The tail lacks the leading `inputs`."""
        tables, planes, queue = key
        addresses = [0] * len(self.inputs) + [tables, planes]
        addresses += [0] * (len(self.slots) - len(addresses)) + [queue]
        stage = self.stages[index]
        lowered = cast(Launch, stage.step).lower(*stage.pick(addresses))
        return lowered._replace(tail=lowered.tail[inputs:])

    def lower_project(self, key: tuple[int, int, int], pack: Iterable[Any]) -> Lowered:
        """Call it after pack's launch, which gives a new thread the CUDA context that descriptors need."""
        project = self.lower_fast_launch(1, inputs=1, key=key)
        if len(self.known_starts) >= KNOWN_ADDRESSES:
            self.known_starts.clear()
        self.known_starts[key] = tuple(pack), tuple(project)  # Python unpacks plain tuples faster.
        return project

    def run(self, _grid: Any, queue: int, tensors: list[Any]) -> None:
        """It turns the list of inputs into that of the outputs."""
        addresses = [0 if tensor is None else address_of(tensor) for tensor in tensors]
        enter = self.hooks.launch_enter_hook
        leave = self.hooks.launch_exit_hook
        try:
            hooked = enter.calls or leave.calls  # by a profiler
        except AttributeError:  # A chain of hooks was replaced by a function, or by None.
            hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)

        if fast := self.starts_fast and not hooked:
            tables = self.new_tables()
            planes = self.new_planes()
            key = address_of(tables), address_of(planes), queue
            pack, project = self.known_starts.get(key) or (
                self.lower_fast_launch(0, len(addresses), key),
                None,
            )
            start, flat, fixed, head, tail = pack
            start(*fixed, *head, *addresses, *tail) if flat else start(*fixed, (*head, *addresses, *tail))
            start, flat, fixed, head, tail = project or self.lower_project(key, pack)
            start(*fixed, *head, addresses[0], *tail) if flat else start(*fixed, (*head, addresses[0], *tail))
            tensors += tables, planes
            addresses += key[:2]
            del tables, planes  # Only `tensors` may keep them alive.

        addresses += [0] * (len(self.slots) - len(tensors)) + [queue]
        tensors += [None] * (len(self.slots) - len(tensors))
        for fresh, step, pick, spent in self.stages[2 if fast else 0 :]:
            for slot, allocate in fresh.items():
                tensors[slot] = allocate()
                addresses[slot] = address_of(tensors[slot])
            if step.launcher and not hooked:
                start, flat, fixed, head, tail = step.lowered(*pick(addresses))
                start(*fixed, *head, *tail) if flat else start(*fixed, head + tail)
            elif step.run(self.slots, tensors) and self.fast_start:
                self.starts_fast = all(launch.launcher for launch in self.steps[:2])
            for slot in spent:
                tensors[slot] = None
        tensors[:] = [tensors[slot] for slot in self.outputs]
