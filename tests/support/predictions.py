"""Running a real model's command with and without `trimul run`, and comparing its predictions."""

import re
import shutil
import subprocess
import sys
import sysconfig
from typing import NamedTuple

import torch
from host_helpers import require
from running import environment, reports, trimul_run

SEQUENCE = "GSHMWKELCTVD"


class Comparison(NamedTuple):
    line: str
    """What `trimul run --check` said at the end."""
    moved: float
    """How far the atoms are from the unpatched run's, relative to their spread."""
    confidence: float
    """The largest change in an atom's pLDDT, out of 100."""


def read_atoms(folder, run):
    """Each atom's position and pLDDT. The commands log a failed prediction, and still exit with 0."""
    paths = list(folder.rglob("*.cif"))
    assert run.returncode == 0 and len(paths) == 1, run.stdout + run.stderr
    structure = require("gemmi").read_structure(str(paths[0]))
    atoms = torch.tensor([[*found.atom.pos.tolist(), found.atom.b_iso] for found in structure[0].all()])
    return atoms[:, :3], atoms[:, 3]


def predict_twice(folder, tiny, command, arguments, stand_ins=None, **variables):
    """Unpatched through the module `tiny`, which makes up the downloads, and then under `trimul run`.

    The output folder is added to `arguments`. `stand_ins` has the source of modules to replace, by name.
    """
    (folder / "stand_ins").mkdir()
    for name, source in (stand_ins or {}).items():
        (folder / "stand_ins" / f"{name}.py").write_text(source)
    variables["PYTHONPATH"] = f"{folder / 'stand_ins'}:{environment()['PYTHONPATH']}"
    variables["OMP_NUM_THREADS"] = "1"
    options = {"cwd": folder, "capture_output": True, "text": True, "timeout": 600}

    unpatched = [sys.executable, "-m", tiny, *arguments.split(), "theirs"]
    run = subprocess.run(unpatched, env=environment(**variables), **options)
    theirs, their_confidence = read_atoms(folder / "theirs", run)

    script = shutil.which(command, path=sysconfig.get_path("scripts"))
    run = trimul_run("--check", script, *arguments.split(), "ours", variables=variables, **options)
    ours, our_confidence = read_atoms(folder / "ours", run)

    (line,) = reports(run)
    moved = (ours - theirs).norm() / (theirs - theirs.mean(0)).norm()
    return Comparison(line, moved.item(), (our_confidence - their_confidence).abs().max().item())


def checked_error(line, layers, dtype):
    """The worst layer's error, from a line that must say that every layer was patched, fused and checked."""
    assert line.startswith(f"trimul: {layers} layers patched; {layers} ran on plain PyTorch")
    assert f"; residual fused in {layers};" in line, line
    found = re.search(rf"error of {layers} checked: (\S+) in {dtype}, at \w+\.\S*tri_mul", line)
    assert found, line
    return float(found[1])
