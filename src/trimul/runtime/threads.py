"""Work of our own that the caller's job must not notice."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


def unobserved(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call it in a new thread, and wait for it.

    torch keeps its modes for each thread. So this call is outside the job's autocast, gradient mode, default
    device, tracer, checkpointing and dispatch modes. On a GPU it starts on the default device and stream.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()
