"""Trying a host's own `forward` against its replacement, on a few positions with random weights.

A class's path says only which replacement to try: forks keep the path, and programs assign to the class. The
trial runs on twins of the layer, on the CPU, and its verdict serves all layers of the same code and options.
"""

import contextlib
import functools
import inspect
import itertools
import random
import re
import threading
import traceback
import warnings
from collections.abc import Hashable, Iterator, Mapping
from types import CodeType
from typing import Any

import numpy
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from trimul.hosts.layer import PatchedLayer
from trimul.hosts.twins import BATCH, N, Twins, distance, options_of_module
from trimul.runtime.threads import unobserved

VERDICTS: dict[Hashable, bool] = {}
IGNORING = threading.Lock()
DRAWS = re.compile(r"dropout|^rand|^(bernoulli|normal|uniform|multinomial|poisson|exponential)_?$")
CUTS_GRADIENTS = ("detach", "detach_", "data", "register_hook")


def difference(layer: nn.Module, host: type, replacement: type[PatchedLayer]) -> str:
    """How the layer's own code differs from the replacement, if it does. Its sublayers must be plain."""
    key = fingerprint(layer, host), *(fingerprint(part, type(part)) for part in layer.children())
    if key not in VERDICTS:
        trial = functools.partial(computes_alike, layer, host, replacement)
        try:
            with warnings_ignored():
                # Another thread would wait for ever for a module that this one is still importing.
                VERDICTS[key] = trial() if is_importing() else unobserved(trial)
        except Deviation as deviation:
            return str(deviation)
        except Exception as error:  # It is anybody's code.
            return f"its forward could not be tried against the formula ({type(error).__name__}: {error})"
    return "" if VERDICTS[key] else "it computes another formula"


@contextlib.contextmanager
def warnings_ignored() -> Iterator[None]:
    """By one thread at a time. Two that overlapped would leave the job's warnings ignored for good."""
    with contextlib.ExitStack() as stack:
        if IGNORING.acquire(blocking=False):
            stack.callback(IGNORING.release)
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
        yield


def is_importing() -> bool:
    return any(
        frame.f_globals.get("__name__") == "importlib._bootstrap" for frame, _ in traceback.walk_stack(None)
    )


def members_of(kind: type) -> list[object]:
    return [
        member for base in kind.__mro__ if base not in nn.Module.__mro__ for member in vars(base).values()
    ]


def names_in(code: CodeType) -> set[str]:
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}.union(
        *inner
    )


def is_named_by(host: type, name: str) -> bool:
    """Whether the host's code could read an attribute of this name."""
    return any(name in names_in(member.__code__) for member in members_of(host) if inspect.isfunction(member))


def fingerprint(module: nn.Module, kind: type) -> Hashable:
    """Its attributes, its classes' members, and the globals that their functions name."""
    members = members_of(kind)
    functions = filter(inspect.isfunction, members)
    named = [function.__globals__.get(name) for function in functions for name in function.__code__.co_names]
    options = options_of_module(module)
    return kind, *options, *map(identity, (*options.values(), *members, *named))


def identity(value: object) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(identity, value))
    return value if isinstance(value, int | float | str) or inspect.isfunction(value) else id(value)


class Deviation(Exception):
    """The host does something that no comparison of results would show."""


class Watch(TorchFunctionMode):
    """It stops a host before it draws from torch's generator, or where it changes a gradient.

    A backward pass would show the latter too. But that starts autograd's threads, and the job could not fork.
    """

    def __init__(self, gradients: bool) -> None:
        super().__init__()
        self.gradients = gradients

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if DRAWS.search(name):
            raise Deviation(f"its forward calls {name}, which the formula does not")
        if self.gradients and (name in CUTS_GRADIENTS or not torch.is_grad_enabled()):
            raise Deviation("its gradients are not the formula's")
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """For the generators on the CPU. With other threads about, going back would repeat their draws."""
    # Python lists a thread that it did not start, such as autograd's, as a dummy and for ever.
    threads = [thread for thread in threading.enumerate() if not thread.name.startswith("Dummy-")]
    alone = len(threads) <= 2  # This one, and the one that waits for it.
    pythons = random.getstate()
    numpys = numpy.random.get_state()
    torchs = torch.get_rng_state()
    try:
        yield
    finally:
        if alone:
            random.setstate(pythons)
            numpy.random.set_state(numpys)
            torch.set_rng_state(torchs)


@random_state_kept()
@torch.enable_grad()
@torch.autocast("cpu", enabled=False)
def computes_alike(layer: nn.Module, host: Any, replacement: type[PatchedLayer]) -> bool:
    """In training and in eval: the same result, the same x afterwards, and whether the result is x."""
    twins = Twins(layer, replacement.trimul_sublayers)
    ours = twins.replacement_twin(layer, replacement)
    tolerance = twins.tolerance()
    x = twins.normal(BATCH, N, N, twins.dim)
    mask = twins.normal(BATCH, N, N).sigmoid()
    _self, _x, mask_parameter, *others = inspect.signature(host.forward).parameters.values()
    taken = {parameter.name for parameter in others}
    calls: list[tuple[tuple[torch.Tensor, ...], Mapping[str, Any]]] = [
        ((mask,), options) for options in replacement.trimul_trials if options.keys() <= taken
    ]
    if mask_parameter.default is not inspect.Parameter.empty:
        calls.append(((), {}))
    for training, (masks, options) in itertools.product((False, True), calls):
        our_x = x.clone()
        their_x = x.clone()
        expected = ours.forward(our_x, *masks, **options)
        theirs = twins.host_twin(layer, host, training)
        with Watch(gradients=training and not options):  # The options are for inference.
            got = host.forward(theirs, their_x, *map(torch.clone, masks), **options)
        if got.shape != expected.shape or (got is their_x) != (expected is our_x):
            return False
        if not (distance(got, expected) <= tolerance and distance(their_x, our_x) <= tolerance):
            return False
    return True
