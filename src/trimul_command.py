"""The entry point of the `trimul` script. It is outside the package, because importing that imports torch."""

import os
import runpy


def main() -> None:
    runpy.run_path(os.path.join(os.path.dirname(__file__), "trimul", "__main__.py"), run_name="__main__")
