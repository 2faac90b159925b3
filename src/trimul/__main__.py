"""The `trimul` command, which is also `python -m trimul`."""

import os
import runpy
import sys


def main() -> int:
    if sys.argv[1:2] == ["run"]:
        del sys.argv[1]
        # By its path, because importing it would import the package, and so torch. It ends the process.
        runpy.run_path(os.path.join(os.path.dirname(__file__), "run", "command.py"), run_name="__main__")

    from trimul.harness import check

    return check.main()


if __name__ == "__main__":
    sys.exit(main())
