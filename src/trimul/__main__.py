"""The `trimul` command, which is also `python -m trimul`."""

import argparse
import os
import runpy
import sys

USAGE = """\
trimul run [OPTIONS] COMMAND ...
       trimul [--help] [--version]"""
DESCRIPTION = """\
trimul run speeds up the triangle multiplicative updates of a model's command:

    trimul run boltz predict input.yaml
    trimul run --help

Alone, trimul checks its kernels against plain PyTorch and, on a GPU, times the
leaderboard's 7 shapes. In a clone it takes them from submission.py."""


def main() -> int:
    if sys.argv[1:2] == ["run"]:
        del sys.argv[1]
        # By its path, because importing it would import the package, and so torch. It ends the process.
        runpy.run_path(os.path.join(os.path.dirname(__file__), "run", "command.py"), run_name="__main__")

    parser = argparse.ArgumentParser(
        prog="trimul",
        usage=USAGE,
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show trimul's version and exit")
    if parser.parse_args().version:
        from trimul.runtime.version import installed_version

        print("trimul", installed_version() or "(not installed, so it has no version)")
        return 0

    from trimul.harness import check

    return check.main()


if __name__ == "__main__":
    sys.exit(main())
