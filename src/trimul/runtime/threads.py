"""Work of our own that the caller's job must not notice."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


def unobserved(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call it in a new thread, and wait for it.

    torch keeps its modes for each thread. So this call is outside the job's autocast, gradient mode, default
    device, tracer, checkpointing and dispatch modes. On a GPU it starts on the default device and stream.
    """
    outcome: Future[Result] = Future()  # An executor would refuse work once the main thread has returned.

    def work() -> None:
        try:
            outcome.set_result(function(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    return outcome.result()
