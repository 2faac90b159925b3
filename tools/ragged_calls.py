"""Run every kernel on ragged shapes, for compute-sanitizer to watch. docs/development.md has the command."""

import sys
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "src"))

import trimul
from trimul.harness.cases import Case, draw

# Hopper with the gate computed again, Hopper with it stored, and portable.
WIDTHS = ((128, 128), (384, 128), (100, 40))
LENGTHS = (1, 37, 133)  # The last is long enough for the portable family's cuBLAS.


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("No GPU found: compute-sanitizer needs one.")
    warnings.filterwarnings("ignore", "trimul is using")
    for dim, hidden in WIDTHS:
        for n in LENGTHS:
            trimul.custom_kernel(draw(Case(n, 2, dim, hidden, nomask=False), "cuda"))
    # These bounds are too small for all of x at once.
    for dim, hidden, direction, bound in (
        (128, 128, "incoming", 2**26),
        (256, 256, "outgoing", 2**27 + 2**25),
        (100, 40, "outgoing", 2**25 + 2**23),
    ):
        layer = trimul.TriangleMultiplication(dim, hidden, direction, device="cuda", dtype=torch.bfloat16)
        for n in LENGTHS[1:]:
            x = torch.randn(1, n, n, dim, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            layer(x).sum().backward()
        with torch.no_grad():
            x = torch.randn(1, 333, 333, dim, device="cuda", dtype=torch.bfloat16)
            layer(x, add_to_input=True, max_workspace_bytes=bound)
    torch.cuda.synchronize()
    print("Every call returned.")


if __name__ == "__main__":
    main()
