"""--compare: timing the model's own code beside ours, on copies of a call's arguments.

Both run in a thread of their own, which takes over the job's stream, autocast and gradient mode, and none of
its dispatch modes or checkpointing. The weights are detached, so no hook or reducer hears of a gradient.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from trimul.dispatch.decision import wants_gradients
from trimul.dispatch.frugal import Call
from trimul.hosts.probe import is_importing, random_state_kept, warnings_ignored
from trimul.problem.weights import Weights
from trimul.run.ledger import LEDGER
from trimul.run.measuring import cost_of, memory_state_kept, wait_for
from trimul.run.observe import obstacle_to_repeating
from trimul.run.tally import OWN_CODE, Cost, Tally
from trimul.runtime.threads import unobserved

Forward = Callable[[], torch.Tensor]
Contender = Callable[[Call], Forward]
"""It prepares some code to serve a call. Only what it returns is timed."""


class Trial(threading.local):
    running = False  # In this thread, calls of cuEquivariance must reach it.


TRIAL = Trial()


class Modes(NamedTuple):
    """What torch keeps for each thread, and a call's cost depends on."""

    device: torch.device
    stream: torch.cuda.Stream | None
    autocast: torch.dtype | None
    gradients: bool
    inference: bool


def modes_on(device: torch.device) -> Modes:
    return Modes(
        device=device,
        stream=torch.cuda.current_stream(device) if device.type == "cuda" else None,
        autocast=torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None,
        gradients=torch.is_grad_enabled(),
        inference=torch.is_inference_mode_enabled(),
    )


@contextlib.contextmanager
def taking_over(modes: Modes) -> Iterator[None]:
    """For a thread that ends afterwards."""
    if modes.stream is not None:
        torch.cuda.set_device(modes.device)
        torch.cuda.set_stream(modes.stream)
    # The job's threads may share autocast's cache of weights, which leaving an outermost autocast clears.
    torch.autocast_increment_nesting()
    torch.set_autocast_cache_enabled(False)
    if modes.autocast is not None:
        torch.set_autocast_enabled(modes.device.type, True)
        torch.set_autocast_dtype(modes.device.type, modes.autocast)
    with (
        torch.inference_mode(modes.inference),
        torch.set_grad_enabled(modes.gradients),
        # Under checkpointing, autograd's own thread may be the one that is waiting for this.
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def compare(tally: Tally, call: Call, theirs: Contender) -> None:
    """Before the job's own call. What stands in the way may be gone by a later call of the kind."""
    tally.not_compared = obstacle_to_comparing(call)
    if tally.not_compared:
        return
    tally.tried = True
    wait_for(call.x.device)  # What is queued is the job's time.
    start = time.perf_counter()
    try:
        unobserved(run_trial, tally, call, theirs, modes_on(call.x.device))
    except Exception as error:  # The job does not depend on this.
        tally.not_compared = f"measuring raised {type(error).__name__}: {error}"
    LEDGER.comparing_seconds += time.perf_counter() - start
    LEDGER.save_with_record()


def obstacle_to_comparing(call: Call) -> str:
    if call.x.device.type not in ("cuda", "cpu"):
        return f"x is on {call.x.device.type}"
    # Another thread would wait for ever for a module that this one is still importing.
    return obstacle_to_repeating(call) or ("a module was being imported" if is_importing() else "")


def run_trial(tally: Tally, call: Call, theirs: Contender, modes: Modes) -> None:
    TRIAL.running = True
    with taking_over(modes), warnings_ignored(), generators_kept(modes), memory_state_kept(modes.device):
        tally.ours, tally.not_compared = attempt("trimul", lambda copy: copy.run, call)
        if tally.ours:
            tally.theirs, tally.not_compared = attempt(OWN_CODE, theirs, call)


@contextlib.contextmanager
def generators_kept(modes: Modes) -> Iterator[None]:
    """A kernel library may draw inputs with which to tune itself."""
    state = None if modes.stream is None else torch.cuda.get_rng_state(modes.device)
    try:
        with random_state_kept():
            yield
    finally:
        if state is not None:
            torch.cuda.set_rng_state(state, modes.device)


def attempt(name: str, contender: Contender, call: Call) -> tuple[Cost | None, str]:
    """Its cost, or why there is none. No error gets out, since its traceback would keep the buffers alive."""
    try:
        return measure(contender, copy_of(call)), ""
    except torch.OutOfMemoryError:
        return None, f"{name} ran out of memory beside a copy of x"
    except Exception as error:  # It is anybody's code.
        return None, f"{name} raised {type(error).__name__}: {error}"


def detached(tensor: Any) -> Any:
    return None if tensor is None else tensor.detach().requires_grad_(tensor.requires_grad)


def copy_of(call: Call) -> Call:
    """Either code may write to x. They only read the rest."""
    return call._replace(
        x=call.x.detach().clone().requires_grad_(wants_gradients((call.x,))),
        mask=detached(call.mask),
        weights=Weights._make(map(detached, call.weights)),
        dropout=detached(call.dropout),
    )


def measure(contender: Contender, call: Call) -> Cost:
    forward = contender(call)
    leaves = [tensor for tensor in call.tensors if tensor is not None and wants_gradients((tensor,))]
    both = functools.partial(both_passes, forward, leaves) if leaves else None
    return cost_of(call.x.device, forward, both)


def both_passes(forward: Forward, leaves: list[torch.Tensor]) -> None:
    y = forward()
    with torch.autocast(y.device.type, enabled=False):
        torch.autograd.grad(y, leaves, grad_outputs=y.detach(), allow_unused=True)
