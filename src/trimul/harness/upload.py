"""Find the file that would be uploaded to the leaderboard, and load such files."""

import importlib.util
import itertools
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

from trimul.harness.measure import Kernel

PACKAGE = Path(__file__).resolve().parents[1]

_module_numbers = itertools.count()


def find_upload(folder: Path) -> Path | None:
    """Where submission.py belongs, if `folder` is the top of a clone or lies in this package's own clone.

    The file gets run, so no other folder above is searched.
    """
    folder = folder.resolve()
    for root in (folder, *folder.parents):
        source = root / "src" / "trimul"
        if source == PACKAGE or (root == folder and source.is_dir() and (root / "pyproject.toml").is_file()):
            return root / "submission.py"
    return None


def load_submission(path: Path) -> Kernel:
    # A module name of its own, since many peers are called submission.py.
    loader = SourceFileLoader(f"contender_{next(_module_numbers)}", str(path.resolve()))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[loader.name] = module  # dataclasses and torch.compile look the module up there.
    loader.exec_module(module)
    kernel: Kernel = module.custom_kernel
    return kernel
