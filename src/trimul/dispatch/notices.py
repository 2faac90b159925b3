"""The model variant's warnings of a slower path, which it reaches through any number of wrappers."""

import inspect
import traceback
from collections.abc import Callable

from trimul.dispatch.decision import PLAIN_PYTORCH, Decision
from trimul.dispatch.plans import WARNED, warn_once
from trimul.runtime.compat import constant_when_traced

NOT_THE_USERS = ("trimul", "torch", "contextlib", "")  # Generated code has no name.
LISTENERS: set[Callable[[str], None]] = set()


def divert_warnings(listener: Callable[[str], None]) -> None:
    """For a job that did not ask for trimul, and whose warnings may be errors."""
    LISTENERS.add(listener)


def warn_at_users_line(text: str) -> None:
    for listener in LISTENERS:
        listener(text)
    if LISTENERS or text in WARNED:
        return
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    levels = (level for level, name in enumerate(names, 1) if name.partition(".")[0] not in NOT_THE_USERS)
    warn_once(text, next(levels, 1))


def announce(decision: Decision) -> Decision:
    if decision.surprising:
        warn_at_users_line(f"is using {decision.summary}")
    return decision


@constant_when_traced
def warn_of_pytorch(reason: str) -> None:
    """A compiler calls this as it traces, so it leaves nothing in the graph."""
    warn_at_users_line(f"is using {PLAIN_PYTORCH}, because {reason}")


@constant_when_traced
def warn_of_global_hooks() -> None:
    warn_at_users_line("never calls a layer's sublayers, so global module hooks do not see them")
