"""Running Python in another process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run_outside(folder, *arguments, **variables):
    """Run Python in `folder`, with no GPU and without the checkout on PYTHONPATH. It must succeed."""
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    kept = [path for path in (Path(p).resolve() for p in paths if p) if path not in (ROOT, ROOT / "src")]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, kept)), "CUDA_VISIBLE_DEVICES": "", **variables}
    run = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run


def run_python(code):
    """Run it in a new process that finds what this one does. It must succeed."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run
