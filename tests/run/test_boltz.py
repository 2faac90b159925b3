"""The real `boltz predict`, with nothing downloaded. Its 140 layers take plain PyTorch, for speed."""

import re
import shutil
import subprocess
import sys
import sysconfig

import torch
from host_helpers import require
from running import environment, reports, trimul_run

INPUT = "{version: 1, sequences: [{protein: {id: A, sequence: GSHMWKELCTVD, msa: empty}}]}"
OPTIONS = "--cache cache --accelerator cpu --num_workers 0 --seed 1 --recycling_steps 0 --sampling_steps 2"
VARIABLES = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1", "OMP_NUM_THREADS": "1"}


def atoms(folder):
    (path,) = folder.rglob("*.cif")
    structure = require("gemmi").read_structure(str(path))
    return torch.tensor([found.atom.pos.tolist() for found in structure[0].all()])


def test_boltz_predict(tmp_path):
    require("boltz")
    (tmp_path / "protein.yaml").write_text(INPUT)
    predict = ["predict", "protein.yaml", *OPTIONS.split(), "--out_dir"]
    unpatched = [sys.executable, "-m", "tiny_boltz", *predict, "theirs"]
    subprocess.run(unpatched, env=environment(**VARIABLES), cwd=tmp_path, check=True)

    boltz = shutil.which("boltz", path=sysconfig.get_path("scripts"))
    run = trimul_run("--check", boltz, *predict, "ours", variables=VARIABLES, cwd=tmp_path)
    (line,) = reports(run)
    assert line.startswith("trimul: 140 layers patched; 140 ran on plain PyTorch")
    error = re.search(r"error of 140 checked: (\S+) in bfloat16, at \w+\.\S*tri_mul", line)[1]
    assert 1e-4 < float(error) < 4e-3

    ours, theirs = atoms(tmp_path / "ours"), atoms(tmp_path / "theirs")
    # Rounding to bfloat16 moves the atoms by 0.006 of their spread, and one wrong direction by 0.08.
    assert 0 < (ours - theirs).norm() / (theirs - theirs.mean(0)).norm() < 0.02
