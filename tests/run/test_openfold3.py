"""The real `run_openfold predict`, with nothing downloaded. Its layers take plain PyTorch, for speed."""

import json

from host_helpers import require
from predictions import SEQUENCE, checked_error, predict_twice

CHAIN = {"molecule_type": "protein", "chain_ids": ["A"], "sequence": SEQUENCE}
SETTINGS = """
pl_trainer_args: {accelerator: cpu}
data_module_args: {num_workers: 0}
model_update:
  # low_mem asserts that each template is freed. The MSA module's checks need a second device.
  presets: [predict, low_mem]
  custom:
    settings: {memory: {eval: {use_triton_triangle_kernels: false}}}
    architecture:
      shared: {num_recycles: 0, diffusion: {no_full_rollout_steps: 2}}
      template: {template_pair_stack: {no_blocks: 1}}
      msa: {msa_module: {no_blocks: 1}}
      pairformer: {no_blocks: 2}
      diffusion_module: {diffusion_transformer: {no_blocks: 1}}
      heads: {pairformer_embedding: {pairformer: {no_blocks: 1}}}
      # Longer steps overshoot, and two of them would leave little but noise to compare.
      sample_diffusion: {step_scale: 1.0}
"""
PREDICT = """predict --query_json protein.json --runner_yaml runner.yml --inference_ckpt_path random.pt
    --use_msa_server false --use_templates false --num_diffusion_samples 1 --output_dir"""
STAND_INS = {"wandb": ""}
"""It imports this, but only training calls it."""


def test_run_openfold_predict(tmp_path):
    require("openfold3")
    (tmp_path / "protein.json").write_text(json.dumps({"queries": {"protein": {"chains": [CHAIN]}}}))
    (tmp_path / "runner.yml").write_text(SETTINGS)
    variables = {"OPENFOLD_CACHE": tmp_path / "cache"}
    result = predict_twice(tmp_path, "tiny_openfold3", "run_openfold", PREDICT, STAND_INS, **variables)
    assert checked_error(result.line, 10, "float32") < 1e-5
    # Rounding moves the atoms by 1e-6 of their spread, and one wrong direction in the trunk by 0.005 or more.
    assert result.moved < 1e-4
    # One in the confidence head changes a pLDDT by 0.09 or more.
    assert result.confidence < 0.005
