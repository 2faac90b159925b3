"""Launch lists: their wiring and their buffers, which need no GPU, and their warm launches on one."""

import contextlib
import weakref
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_accurate
from inputs import draw, each_width

from trimul import custom_kernel
from trimul.dispatch.decision import decide
from trimul.forward.whole import plan_whole
from trimul.leaderboard import in_order
from trimul.problem.sizes import Variant
from trimul.problem.weights import Weights
from trimul.runtime import compat, launch
from trimul.runtime.launch import (
    NOTHING,
    Buffer,
    Descriptor,
    FastStart,
    HostStep,
    Launch,
    LaunchList,
    Pointer,
)

CPU = torch.device("cpu")
VECTOR = Buffer((4,), torch.float32)
ADDRESSES = 300  # more than a plan may remember


class Kernel:
    """What a launch needs of a Triton kernel."""

    arg_names = ("source", "target", "bias", "count")
    fn = SimpleNamespace(__name__="copy_kernel")

    def __getitem__(self, grid):
        return lambda *arguments, **options: "a binary"


def arguments(**changes):
    """In another order than the kernel's."""
    source = Descriptor(Pointer("x", 16, torch.float32), lambda base: SimpleNamespace(base=base))
    return {"count": 4, "bias": NOTHING, "target": Pointer("y", 8, torch.float32), "source": source} | changes


# Wiring


def test_a_missing_kernel_argument_fails_when_planning():
    with pytest.raises(TypeError, match=r"^copy_kernel lacks or does not take target$"):
        Launch(Kernel(), 1, {name: value for name, value in arguments().items() if name != "target"})


def test_an_unknown_kernel_argument_fails_when_planning():
    with pytest.raises(TypeError, match=r"^copy_kernel lacks or does not take cuont$"):
        Launch(Kernel(), 1, arguments(cuont=4))


def test_an_input_that_is_named_twice_fails_when_planning():
    with pytest.raises(TypeError, match=r"inputs must have distinct names, not x, x$"):
        LaunchList([], ["x", "x"], {}, (), CPU)


def test_a_scalar_in_place_of_a_pointer_fails_when_planning():
    with pytest.raises(TypeError, match=r"^copy_kernel must take descriptors, then pointers, then scalars"):
        Launch(Kernel(), 1, arguments(target=4))


@pytest.mark.parametrize(
    ("inputs", "buffer", "output", "host", "unknown"),
    [
        ([], "y", "y", "y", "x"),  # a descriptor's
        (["x"], "z", "z", "z", "y"),  # a pointer's
        (["x"], "y", "result", "y", "result"),
        (["x"], "y", "y", "work", "work"),
    ],
    ids=["input", "buffer", "output", "host step"],
)
def test_an_unknown_tensor_fails_when_planning(inputs, buffer, output, host, unknown):
    steps = [Launch(Kernel(), 1, arguments()), HostStep(print, [host])]
    with pytest.raises(TypeError, match=f"^a launch list has no tensor named {unknown}$"):
        LaunchList(steps, inputs, {buffer: VECTOR}, [output], CPU)


# Buffers


def test_buffers_are_allocated_late_and_freed_early(monkeypatch):
    made, alive = {}, []

    def allocator(shape, dtype, device):
        def allocate():
            tensor = torch.empty(shape, dtype=dtype, device=device)
            made["abcd"[shape[0] - 1]] = weakref.ref(tensor)
            return tensor

        return allocate

    def look(*tensors):
        alive.append("".join(name for name, tensor in sorted(made.items()) if tensor() is not None))

    monkeypatch.setattr(launch, "allocator", allocator)
    buffers = {name: Buffer((size,), torch.float32) for size, name in enumerate("abcd", 1)}
    steps = [HostStep(look, names) for names in ("xa", "ab", "c", "cd", "x")]
    launches = LaunchList(steps, ["x"], buffers, ["d", "b"], CPU)
    assert not made
    for _ in range(2):
        assert [len(output) for output in launches(torch.ones(1))] == [4, 2]
        look()
        assert alive == ["a", "ab", "bc", "bcd", "bd", ""]
        alive.clear()


# Lowering, with a launcher that only takes notes


@pytest.fixture
def lowered(monkeypatch):
    """A function that makes a warm launch, and the arguments and encoded addresses of every one so far."""
    started, encoded = [], []

    def encode(address):
        encoded.append(address)
        return ["descriptor 0", address]

    launcher = compat.Launcher(lambda *given: started.append(given), encoders=[encode])
    monkeypatch.setattr(launch, "make_launcher", lambda *_: launcher)
    launches = LaunchList([Launch(Kernel(), 1, arguments())], ["y", "x"], {}, [], CPU)
    launches(torch.ones(8), torch.ones(8))
    return (lambda x, y: launches.run(None, 7, [y, x])), started, encoded


def test_a_warm_launch_gets_addresses_in_the_kernels_order(lowered):
    run, started, _ = lowered
    x, y = torch.ones(2, 8)
    run(x, y)
    assert started == [(1, 1, 1, 7, "descriptor 0", x.data_ptr() + 16, y.data_ptr() + 8, 0, 4)]


def test_only_recent_descriptors_are_remembered(lowered):
    run, _, encoded = lowered
    y, *inputs = torch.ones(1 + ADDRESSES, 8)
    for x in (*inputs, inputs[-1]):
        run(x, y)
    assert len(encoded) == ADDRESSES
    run(inputs[0], y)
    assert len(encoded) == ADDRESSES + 1


# The fast start


def pair(first=(), second=(), third=(), fresh="ab"):
    """Two launches that suit a fast start, but for these changes, and then two more."""

    def step(pointers):
        kernel = Kernel()
        array = Descriptor(pointers.pop("array_at", Pointer("a", 4, torch.float32)), lambda base: base)
        kernel.arg_names = "array", *pointers, "count"
        return Launch(kernel, 3, {"array": array, **pointers, "count": 4})

    x, w, a, b, c = map(Pointer, "xwabc")
    steps = [dict(x=x, w=w, a=a) | dict(first), dict(x=x, b=b) | dict(second)]
    steps += [dict(w=w) | dict(third), dict(array_at=b, c=c)]
    return LaunchList(
        map(step, steps), "xw", dict.fromkeys(f"{fresh}c", VECTOR), "c", CPU, FastStart("a", "b")
    )


@pytest.fixture(params=[True, False], ids=["flat", "tuple"])
def started(request, monkeypatch):
    """What a launcher was given. Each buffer has the same address on every call."""
    calls = []
    launcher = compat.Launcher(
        lambda *given: calls.append(given), ("fixed",), request.param, [lambda at: [-at]]
    )
    monkeypatch.setattr(launch, "make_launcher", lambda *_: launcher)
    monkeypatch.setattr(launch, "allocator", lambda *_: torch.ones(4).detach)
    return calls


UNFIT = {
    "inputs out of order": {"first": {"x": Pointer("w"), "w": Pointer("x")}},
    "a part of an input": {"first": {"w": Pointer("w", 4, torch.float32)}},
    "both buffers at once": {"first": {"a": Pointer("b")}},
    "another input": {"second": {"x": Pointer("w")}},
    "x twice": {"second": {"again": Pointer("x")}},
    "a descriptor of x": {"second": {"array_at": Pointer("x")}},
    "a third buffer": {"second": {"early": Pointer("c")}},
    "a buffer to free": {"third": {"array_at": Pointer("b")}},
}


@pytest.mark.parametrize("change", UNFIT)
def test_launches_that_do_not_suit_a_declared_fast_start_fail_when_planning(change):
    with pytest.raises(TypeError, match=r"^a fast start's launch must "):
        pair(**UNFIT[change])


@pytest.mark.parametrize("buffers", ["ab", "ba"])
def test_a_fast_start_gives_the_launchers_what_the_loop_would(started, buffers):
    launches = pair(fresh=buffers)
    assert not launches.starts_fast
    launches(torch.ones(4), torch.ones(4))
    assert launches.starts_fast
    for queue, (x, w) in zip((7, 7, 8), torch.ones(3, 2, 4), strict=True):
        started.clear()
        for launches.starts_fast in (True, False):
            launches.run(None, queue, [x, w])
        assert len(started) == 8 and started[:4] == started[4:]
        assert {call[:5] for call in started} == {(3, 1, 1, queue, "fixed")}


def test_a_fast_start_encodes_projects_descriptors_only_after_packs_launch(monkeypatch):
    """In a new thread, that launch is what makes a CUDA context current."""
    events = []
    launcher = compat.Launcher(
        lambda *_: events.append("launch"), encoders=[lambda _: events.append("encode") or []]
    )
    launchers = iter([launcher._replace(encoders=[]), *[launcher] * 3])
    monkeypatch.setattr(launch, "make_launcher", lambda *_: next(launchers))
    launches = pair()
    for _ in range(2):
        launches(torch.ones(4), torch.ones(4))
    assert events[:3] == ["launch", "encode", "launch"]


def test_a_fast_start_remembers_a_bounded_number_of_addresses_and_no_buffer(started, monkeypatch):
    rows, made = iter(torch.ones(3 * ADDRESSES, 4)), []

    def allocate():
        made.append(weakref.ref(tensor := next(rows).detach()))
        return tensor

    monkeypatch.setattr(launch, "allocator", lambda *_: allocate)
    launches = pair()
    for _ in range(ADDRESSES):
        launches(torch.ones(4), torch.ones(4))
    assert 0 < len(launches.known_starts) <= launch.KNOWN_ADDRESSES
    assert all(tensor() is None for tensor in made)


def test_a_fast_start_frees_a_buffer_after_its_last_step(started, monkeypatch):
    made, alive = [], []

    def allocate():
        alive.append(sum(tensor() is not None for tensor in made))
        made.append(weakref.ref(tensor := torch.ones(4)))
        return tensor

    monkeypatch.setattr(launch, "allocator", lambda *_: allocate)
    launches = pair()
    for _ in range(2):
        launches(torch.ones(4), torch.ones(4))
    assert alive == [0, 1, 1] * 2


def test_a_hook_sends_a_fast_start_through_tritons_ordinary_launch(started, ordinary):
    launches = pair()
    launches(torch.ones(4), torch.ones(4))
    assert launches.starts_fast
    launches.hooks.launch_exit_hook = print
    launches(torch.ones(4), torch.ones(4))
    assert len(ordinary) == 8 and not started


@pytest.mark.parametrize("saved", [(), ("product", "tables")], ids=["inference", "training"])
@pytest.mark.parametrize("gate_last", [False, True])
def test_the_whole_schedule_declares_a_fast_start(gate_last, saved, family, device):
    x, mask, named, _ = draw(device, 5)
    weights = Weights(*in_order(named))
    decision = decide(x, mask, weights, Variant(gate_last=gate_last))
    launches = plan_whole(decision.problem, decision.kernels, x, mask.stride(), saved)
    assert launches.fast_start == FastStart("tables" if saved else "product", "planes")


# On a GPU

each_contraction = pytest.mark.parametrize("n", [67, 515])  # ours, and cuBLAS's


@pytest.fixture
def ordinary(monkeypatch):
    """The kernels that have gone through Triton's ordinary launch, by name."""
    names, run = [], Launch.run

    def record(step, *given):
        names.append(step.kernel.fn.__name__)
        return run(step, *given)

    monkeypatch.setattr(Launch, "run", record)
    return names


@pytest.mark.gpu
@each_width
@each_contraction
def test_the_direct_launcher_gives_the_same_bits_as_tritons(n, widths, family, device, ordinary):
    data = draw(device, n, 2, widths)
    first = custom_kernel(data)
    assert_accurate(data, first)
    assert ordinary
    ordinary.clear()
    # Other values pass through the scratch memory first, so a launch that did nothing would show.
    other = draw(device, n, 2, widths, seed=1)
    assert_accurate(other)
    assert torch.equal(custom_kernel(data.map(torch.clone)), first)
    assert not ordinary


@contextlib.contextmanager
def hooked(name):
    """Yields the names of the kernels for which one of Triton's launch hooks is called."""
    chain, names = getattr(pytest.importorskip("triton.knobs").runtime, name), []
    if not hasattr(chain, "add"):
        pytest.skip("this Triton has no chains of hooks")

    def hook(metadata):
        names.append(metadata.get()["name"])

    chain.add(hook)
    try:
        yield names
    finally:
        chain.remove(hook)


@pytest.mark.gpu
@each_contraction
@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
def test_a_hook_fires_on_every_launch_while_it_is_set(hook, n, family, device, ordinary):
    data = draw(device, n)
    want = custom_kernel(data)
    kernels = list(ordinary)
    assert len(kernels) >= 3
    custom_kernel(data)
    with hooked(hook) as seen:
        results = [custom_kernel(data), custom_kernel(data)]
    assert seen == 2 * kernels
    ordinary.clear()
    results.append(custom_kernel(data))
    assert seen == 2 * kernels and not ordinary
    assert all(torch.equal(y, want) for y in results)


@pytest.mark.gpu
def test_a_plan_remembers_a_bounded_number_of_descriptors(use_family, device, monkeypatch):
    use_family("hopper")
    encoded = []

    def make_launcher(*arguments):
        def recording(encode):
            return lambda address: encoded.append(address) or encode(address)

        launcher = compat.make_launcher(*arguments)
        return launcher._replace(encoders=list(map(recording, launcher.encoders)))

    monkeypatch.setattr(launch, "make_launcher", make_launcher)
    data = draw(device, 5)  # At this width the finish reads x through a descriptor.
    want = custom_kernel(data)
    copies = [data._replace(x=data.x.clone()) for _ in range(ADDRESSES)]
    for _ in range(2):  # By the second round each has been forgotten.
        encoded.clear()
        assert all(torch.equal(custom_kernel(copy), want) for copy in copies)
        assert {copy.x.data_ptr() for copy in copies} <= set(encoded)
    encoded.clear()
    for _ in range(100):
        custom_kernel(data)
    assert encoded.count(data.x.data_ptr()) <= 10  # A recent one is not encoded again.
