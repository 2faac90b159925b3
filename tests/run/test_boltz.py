"""The real `boltz predict`, with nothing downloaded. Its 140 layers take plain PyTorch, for speed."""

import numpy as np
from host_helpers import require
from predictions import SEQUENCE, checked_error, predict_twice

INPUT = f"{{version: 1, sequences: [{{protein: {{id: A, sequence: {SEQUENCE}, msa: empty}}}}]}}"
PREDICT = """predict protein.yaml --cache cache --accelerator cpu --num_workers 0 --seed 1
    --recycling_steps 0 --sampling_steps 2 --write_embeddings --out_dir"""


def trunk_pairs(folder):
    (path,) = folder.rglob("embeddings*.npz")
    return np.load(path)["z"]


def test_boltz_predict(tmp_path):
    require("boltz")
    (tmp_path / "protein.yaml").write_text(INPUT)
    result = predict_twice(tmp_path, "tiny_boltz", "boltz", PREDICT, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1)
    assert 1e-4 < checked_error(result.line, 140, "bfloat16") < 4e-3
    assert 0 < result.moved < np.inf

    # In bfloat16, rounding moves the atoms as far as a wrong layer does, so compare what they are made from.
    # Over six seeds, rounding changes it by 0.06 to 0.095, and one wrong direction in 128 by 0.18 or more.
    ours, theirs = trunk_pairs(tmp_path / "ours"), trunk_pairs(tmp_path / "theirs")
    assert 0 < np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < 0.14
