"""Run every kernel on ragged shapes, for compute-sanitizer to watch. docs/development.md has the command."""

import argparse
import sys
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import stand_in  # First, since it puts the checkout's trimul on the path.

# isort: split
import trimul
from trimul.harness.cases import Case, draw

# The comments give the paths on Hopper, which tests/forward/test_ragged_calls.py asserts.
LEADERBOARD_WIDTHS = (
    (128, 128),  # The finish recomputes the gate.
    (384, 128),  # The projection stores the gate.
    (100, 40),  # the portable projection and finish
    (400, 40),  # the tiled projection, which stores the gate
)
LEADERBOARD_LENGTHS = (1, 37, 133, 515)  # cuBLAS takes the last.
MODELS = (  # dim, hidden, direction, and a bound that is too small for all of x at BOUNDED_LENGTH
    (128, 128, "incoming", 2**26),  # resident weights in the finish, and the Hopper backward kernels
    (256, 256, "outgoing", 2**27 + 2**25),  # the wide finish, and every wide backward kernel of Hopper's
    (512, 448, "incoming", 2**28 + 2**25),  # blocks that wait in shared memory, and cuBLAS for dx
    (100, 40, "outgoing", 2**25 + 2**23),  # the portable projection and finish, and fused backward layers
    (400, 72, "incoming", 2**27),  # the tiled projection and finish, with slabs
)
MODEL_LENGTHS = (37, 133, 259)  # cuBLAS takes the last, in both passes.
BOUNDED_LENGTH = 333
IEEE_WIDTHS = (100, 40)  # Only full float32 takes the portable contraction in the forward pass.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--as-card", choices=stand_in.CARDS, help="on a Hopper GPU, run this older card's code"
    )
    card = parser.parse_args().as_card
    if not torch.cuda.is_available():
        sys.exit("No GPU found: compute-sanitizer needs one.")
    if card:
        stand_in.stand_in_for(card)
    warnings.filterwarnings("ignore", "trimul is using")
    for dim, hidden in LEADERBOARD_WIDTHS:
        for n in LEADERBOARD_LENGTHS:
            trimul.custom_kernel(draw(Case(n, 2, dim, hidden, nomask=False), "cuda"))
    for dim, hidden, direction, bound in MODELS:
        layer = trimul.TriangleMultiplication(dim, hidden, direction, device="cuda", dtype=torch.bfloat16)
        for n in MODEL_LENGTHS:
            x = torch.randn(1, n, n, dim, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            layer(x).sum().backward()
            for dropout in x.new_ones(1, 1, n, dim), torch.ones(1, n, 1, 1, device="cuda"):
                layer(x, residual=True, dropout_mask=dropout).sum().backward()
        with torch.no_grad():
            x = torch.randn(1, BOUNDED_LENGTH, BOUNDED_LENGTH, dim, device="cuda", dtype=torch.bfloat16)
            layer(x, add_to_input=True, max_workspace_bytes=bound)
            layer(x, dropout_mask=x.new_ones(x.shape[-2:]), add_to_input=True, max_workspace_bytes=bound)
    with torch.no_grad():
        layer = trimul.TriangleMultiplication(*IEEE_WIDTHS, precision="ieee", device="cuda")
        for n in MODEL_LENGTHS:
            layer(torch.randn(1, n, n, IEEE_WIDTHS[0], device="cuda"))
    torch.cuda.synchronize()
    print("Every call returned.")


if __name__ == "__main__":
    main()
