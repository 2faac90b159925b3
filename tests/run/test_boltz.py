"""The real `boltz predict`, with nothing downloaded. Its 140 layers take plain PyTorch, for speed.

The tests of the other models' commands use the helpers here.
"""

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
INPUT = f"{{version: 1, sequences: [{{protein: {{id: A, sequence: {SEQUENCE}, msa: empty}}}}]}}"
PREDICT = """predict protein.yaml --cache cache --accelerator cpu --num_workers 0 --seed 1
    --recycling_steps 0 --sampling_steps 2 --out_dir"""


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
    """The worst layer's error, from a line that must say that every layer was patched, called and checked."""
    assert line.startswith(f"trimul: {layers} layers patched; {layers} ran on plain PyTorch")
    found = re.search(rf"error of {layers} checked: (\S+) in {dtype}, at \w+\.\S*tri_mul", line)
    assert found, line
    return float(found[1])


def test_boltz_predict(tmp_path):
    require("boltz")
    (tmp_path / "protein.yaml").write_text(INPUT)
    result = predict_twice(tmp_path, "tiny_boltz", "boltz", PREDICT, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1)
    assert 1e-4 < checked_error(result.line, 140, "bfloat16") < 4e-3
    # Rounding to bfloat16 moves the atoms by 0.006 of their spread, and one wrong direction by 0.08.
    assert 0 < result.moved < 0.02
