"""`trimul run`: patching every model that a command builds, with no edit to the command.

The launcher is `command`, `supervisor`, `lines` and `report`, which use only the standard library. It starts
the job with `startup/sitecustomize.py` on its path. In each Python process, that hands triangle layers to
`layers` and cuEquivariance's function to `redirect`. Both show a layer's first call to `observe` and give
every eager call to `serving`, and those write in the `ledger`.
"""

import re
import sys


def is_launcher() -> bool:
    """Whether this process is `python -m trimul run`, while Python imports the package to find `__main__`."""
    if sys.argv[:2] != ["-m", "run"] or len(sys.orig_argv) < len(sys.argv):
        return False
    module = sys.orig_argv[-len(sys.argv)]  # Flags may be joined to it, as in -umtrimul.
    return re.fullmatch(r"(-\w*m)?trimul", module) is not None
