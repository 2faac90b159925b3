"""The modules that are being called. Nobody hands us the model, but it is on the stack while it runs."""

import inspect
import traceback
from collections.abc import Iterator

from torch import nn

CALL = nn.Module.__call__.__code__


def calling_modules() -> Iterator[nn.Module]:
    """Innermost first.

    Reading a frame's locals keeps them alive until it returns, even those that it deletes. So this reads only
    the frames of nn.Module's `__call__`, which hold their arguments for that long anyway.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is CALL:
            yield frame.f_locals["self"]
