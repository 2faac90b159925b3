"""The real `protenix pred`, with nothing downloaded. On a CPU it is float32, and takes plain PyTorch."""

import json
import os
from pathlib import Path

import pytest
from host_helpers import require
from predictions import SEQUENCE, checked_error, predict_twice

INPUT = [{"name": "protein", "sequences": [{"proteinChain": {"sequence": SEQUENCE, "count": 1}}]}]
PREDICT = """pred --input protein.json --model_name protenix_tiny_default_v0.5.0 --use_msa false
    --cycle 1 --step 2 --sample 1 --trimul_kernel torch --triatt_kernel torch --out_dir"""
STAND_INS = {"esm": "FastaBatchedDataset = pretrained = None"}
"""It imports fair-esm, which this model never calls, and whose folder has the name of the esm package's."""


def require_its_runner():
    """OpenDDE's command is in a package called `runner` too, and whichever was installed last has it."""
    source = Path(require("runner").__file__).with_name("batch_inference.py").read_text()
    if "def protenix_cli" not in source:
        stop = pytest.fail if os.environ.get("TRIMUL_REQUIRE_HOSTS") == "1" else pytest.skip
        stop("OpenDDE has overwritten Protenix's command; tests/hosts-requirements.txt has the cure")


def test_protenix_pred(tmp_path):
    require("protenix")
    require_its_runner()
    (tmp_path / "protein.json").write_text(json.dumps(INPUT))
    variables = {"PROTENIX_ROOT_DIR": tmp_path / "cache", "LAYERNORM_TYPE": "torch"}
    result = predict_twice(tmp_path, "tiny_protenix", "protenix", PREDICT, STAND_INS, **variables)
    assert checked_error(result.line, 26, "float32") < 1e-5
    # Rounding moves the atoms by 1e-6 of their spread, and one wrong direction in the trunk by 0.007 or more.
    assert result.moved < 1e-4
    # One in the confidence head changes a pLDDT by 0.03 or more. The file has two decimals.
    assert result.confidence < 0.015
