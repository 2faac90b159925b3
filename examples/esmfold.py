"""Patch the trunk of transformers' ESMFold, and report the speed-up and the drift. The weights are random."""

import argparse
import importlib
import time
from collections.abc import Sequence

import torch
import transformers
from transformers.models.esm.configuration_esm import TrunkConfig
from transformers.models.esm.modeling_esmfold import EsmFoldingTrunk

import trimul

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_trunk(blocks: int) -> EsmFoldingTrunk:
    with torch.device(DEVICE):
        trunk = EsmFoldingTrunk(TrunkConfig(num_blocks=blocks))
    # ESMFold's own initialisation zeroes the triangle updates' outputs, which would hide any error in them.
    # They get the largest weights here, so that they make up much of the result.
    for name, layer in trunk.blocks.named_modules():
        if isinstance(layer, torch.nn.Linear):
            gain = 1.0 if "tri_mul" in name else 0.5
            torch.nn.init.normal_(layer.weight, std=gain * layer.in_features**-0.5)
            if layer.bias is not None:
                torch.nn.init.normal_(layer.bias, std=0.02)
    return trunk.eval()


def draw_inputs(config: TrunkConfig, length: int) -> dict[str, torch.Tensor]:
    with torch.device(DEVICE):
        return {
            "seq_feats": torch.randn(1, length, config.sequence_state_dim),
            "pair_feats": torch.randn(1, length, length, config.pairwise_state_dim),
            "true_aa": torch.randint(20, (1, length)),
            "residx": torch.arange(length)[None],
            "mask": torch.ones(1, length),
        }


@torch.no_grad()
def run(
    trunk: EsmFoldingTrunk, inputs: dict[str, torch.Tensor], precision: str
) -> tuple[torch.Tensor, float]:
    """The final pair representation of one pass without recycling, and the seconds that it took."""
    torch.backends.cuda.matmul.allow_tf32 = precision != "float32"
    synchronize = torch.get_device_module(DEVICE).synchronize
    with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bfloat16 autocast"):
        blocks, trunk.blocks = trunk.blocks, trunk.blocks[:1]  # One block compiles all that the rest need.
        trunk(**inputs, no_recycles=0)
        trunk.blocks = blocks
        synchronize()
        start = time.perf_counter()
        pair = trunk(**inputs, no_recycles=0)["s_z"]
        synchronize()
        return pair, time.perf_counter() - start


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 700], metavar="N", help="residues")
    parser.add_argument("--blocks", type=int, default=48, help="the trunk's depth (default: ESMFold's 48)")
    args = parser.parse_args(argv)
    if min(args.blocks, *args.lengths) < 1:
        parser.error("--lengths and --blocks must be at least 1")

    torch.manual_seed(0)
    trunk = build_trunk(args.blocks)
    card = "CPU"
    if DEVICE == "cuda":
        card = f"{torch.cuda.get_device_name()}; triton {importlib.import_module('triton').__version__}"
    print(f"{card}; torch {torch.__version__}; transformers {transformers.__version__}.")
    print(f"{args.blocks} blocks. Drift is the pair representation's relative error against true float32.\n")
    print("| N | precision | unpatched, s | patched, s | speed-up | unpatched drift | patched drift |")
    print("| --: | --- | --: | --: | --: | --: | --: |")
    for length in args.lengths:
        # Unchunked, triangle attention holds 32 N^3 bytes: 11 GB at N = 700.
        trunk.set_chunk_size(128 if length > 1000 else None)
        inputs = draw_inputs(trunk.config, length)
        exact, _ = run(trunk, inputs, "float32")
        for precision in ("float32 with TF32", "bfloat16 autocast"):
            own, own_s = run(trunk, inputs, precision)
            trimul.patch(trunk)
            patched, patched_s = run(trunk, inputs, precision)
            trimul.unpatch(trunk)
            own_drift, drift = ((pair - exact).norm() / exact.norm() for pair in (own, patched))
            times = f"{own_s:.3f} | {patched_s:.3f} | {own_s / patched_s:.2f}x"
            print(f"| {length} | {precision} | {times} | {own_drift:.1e} | {drift:.1e} |", flush=True)


if __name__ == "__main__":
    main()
