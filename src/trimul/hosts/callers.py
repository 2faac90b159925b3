"""The modules that are being called. Nobody hands us the model, but it is on the stack while it runs.

Reading a frame's locals keeps them alive until it returns, even those that it deletes. So this reads only the
frames of nn.Module's `__call__`, which hold their arguments for that long anyway.
"""

import inspect
from collections.abc import Iterator
from types import FrameType

from torch import nn

CALL = nn.Module.__call__.__code__


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_modules() -> Iterator[nn.Module]:
    """Innermost first."""
    return (frame.f_locals["self"] for frame in frames_from(inspect.currentframe()) if frame.f_code is CALL)


def module_running(frame: FrameType) -> nn.Module | None:
    """The innermost around a frame. Not one beyond a checkpoint, whose second run will not have it."""
    for outer in frames_from(frame):
        if outer.f_code is CALL:
            return outer.f_locals["self"]
        if outer.f_globals.get("__name__") == "torch.utils.checkpoint":
            break
    return None
