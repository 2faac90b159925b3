"""The real `boltz predict`, with nothing downloaded. Its 140 layers take plain PyTorch, for speed."""

from host_helpers import require
from predictions import SEQUENCE, checked_error, predict_twice

INPUT = f"{{version: 1, sequences: [{{protein: {{id: A, sequence: {SEQUENCE}, msa: empty}}}}]}}"
PREDICT = """predict protein.yaml --cache cache --accelerator cpu --num_workers 0 --seed 1
    --recycling_steps 0 --sampling_steps 2 --out_dir"""


def test_boltz_predict(tmp_path):
    require("boltz")
    (tmp_path / "protein.yaml").write_text(INPUT)
    result = predict_twice(tmp_path, "tiny_boltz", "boltz", PREDICT, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1)
    assert 1e-4 < checked_error(result.line, 140, "bfloat16") < 4e-3
    # Rounding to bfloat16 moves the atoms by 0.006 of their spread, and one wrong direction by 0.08.
    assert 0 < result.moved < 0.02
