"""Starting commands under `trimul run`."""

import os
import subprocess
import sys
import textwrap

from host_helpers import STAND_INS
from outside import ROOT

from trimul.run import command

TRIMUL_RUN = (sys.executable, "-m", "trimul", "run")
QUICKLY = (sys.executable, "-I", "-S", command.__file__)
"""What that turns into, without the package on its path."""


def environment(**variables):
    """With the checkout, the tests' helpers and the stand-ins on the path, and with no GPU."""
    path = [ROOT / "src", ROOT / "tests" / "support", *STAND_INS.iterdir(), os.environ.get("PYTHONPATH")]
    kept = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    ours = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, path))), "CUDA_VISIBLE_DEVICES": ""}
    return kept | ours | {name: str(value) for name, value in variables.items()}


def trimul_run(*arguments, launcher=QUICKLY, status=0, variables=None, **options):
    options = {"capture_output": True, "text": True, "timeout": 300} | options
    run = subprocess.run([*launcher, *arguments], env=environment(**variables or {}), **options)
    assert run.returncode == status, run.stderr
    return run


def run_script(folder, source, *flags, **variables):
    (folder / "job.py").write_text(textwrap.dedent(source))
    return trimul_run(*flags, sys.executable, "job.py", cwd=folder, variables=variables)


def reports(run):
    return [line for line in run.stderr.splitlines() if line.startswith("trimul")]
