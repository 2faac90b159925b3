"""The `trimul` command, which is also `python -m trimul`."""

import os
import sys

from trimul.harness import check
from trimul.run import command


def main() -> int:
    if sys.argv[1:2] != ["run"]:
        return check.main()
    # Start afresh, so that torch's memory and threads do not stay for as long as the user's job runs.
    os.execv(sys.executable, [sys.executable, "-I", "-S", command.__file__, *sys.argv[2:]])


if __name__ == "__main__":
    sys.exit(main())
