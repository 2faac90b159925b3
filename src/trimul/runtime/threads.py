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
    outcomes: list[Future[Result]] = [Future()]  # An executor refuses work once the main thread has returned.

    def work() -> None:
        try:
            outcomes[0].set_result(function(*arguments))
        except BaseException as error:
            outcomes[0].set_exception(error)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    # An error's traceback leads back to the list. Left in it, it would keep the work's tensors alive.
    return outcomes.pop().result()
