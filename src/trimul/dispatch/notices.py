"""The model variant's warnings of a slower path, which it reaches through any number of wrappers."""

import inspect
import traceback

from trimul.dispatch.decision import PLAIN_PYTORCH, Decision
from trimul.dispatch.plans import warn_once
from trimul.runtime.compat import constant_when_traced

NOT_THE_USERS = ("trimul", "torch", "contextlib", "")  # Generated code has no name.


def warn_at_users_line(path: str, reason: str) -> None:
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    levels = (level for level, name in enumerate(names, 1) if name.partition(".")[0] not in NOT_THE_USERS)
    warn_once(path, reason, next(levels, 1))


def announce(decision: Decision) -> Decision:
    if decision.surprising:
        warn_at_users_line(decision.path, decision.reason)
    return decision


@constant_when_traced
def warn_of_pytorch(reason: str) -> None:
    """A compiler calls this as it traces, so it leaves nothing in the graph."""
    warn_at_users_line(PLAIN_PYTORCH, reason)
