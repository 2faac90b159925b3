"""Time a Boltz-2 Pairformer layer and an ESMFold2 pair layer, with their default kernels and patched."""

import argparse
import copy
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.measuring import describe_machine, require_kernels, time_in_turns, with_progress
from benchmarks.tables import table
from trimul import patch
from trimul.harness.measure import relative_error

CALLS = 4  # in a row, as in a trunk, so that the host can run ahead of the GPU
ROUNDS = 3
MOST_DRIFT = 0.03  # Two bfloat16 computations of a block differ by about 1e-2.
BOLTZ_SINGLE_WIDTH = 384


class Block(NamedTuple):
    title: str
    packages: tuple[str, ...]
    width: int
    dtype: torch.dtype  # of the pair representation
    lengths: tuple[int, ...]
    build: Callable[[int], nn.Module]  # from the width
    call: Callable[[nn.Module, Tensor, Tensor], Tensor]  # from the pair representation and its mask


class Row(NamedTuple):
    title: str
    n: int
    default_us: float
    patched_us: float
    drift: float  # the relative difference between the two changes to the pair representation


def build_boltz(width: int) -> nn.Module:
    pairformer = importlib.import_module("boltz.model.layers.pairformer")
    return pairformer.PairformerLayer(BOLTZ_SINGLE_WIDTH, width, v2=True)


def call_boltz(layer: nn.Module, z: Tensor, mask: Tensor) -> Tensor:
    """As `boltz predict` does: under autocast, and on a GPU with cuEquivariance's kernels."""
    single = z.new_ones(*z.shape[:2], BOLTZ_SINGLE_WIDTH)
    with torch.autocast(z.device.type, torch.bfloat16):
        return layer(single, z, mask[:, 0], mask, use_kernels=z.is_cuda)[1]


def build_esmfold2(width: int) -> nn.Module:
    """As transformers loads it in bfloat16, which leaves the norms in float32."""
    modeling = importlib.import_module("transformers.models.esmfold2.modeling_esmfold2")
    sizes = {"pairwise_hidden_size": width, "pair_transition_intermediate_size": 4 * width, "chunk_size": 64}
    layer = modeling.EsmFold2PairUpdateLayer(SimpleNamespace(**sizes))
    for part in layer.modules():
        if isinstance(part, nn.Linear):
            part.bfloat16()
    return layer


BLOCKS = {
    "boltz": Block(
        title="Boltz-2 Pairformer layer",
        packages=("boltz", "cuequivariance_torch"),
        width=128,
        dtype=torch.float32,
        lengths=(384, 768, 1536),
        build=build_boltz,
        call=call_boltz,
    ),
    "esmfold2": Block(
        title="ESMFold2 pair layer",
        packages=("transformers",),
        width=256,
        dtype=torch.bfloat16,
        lengths=(384, 768),
        build=build_esmfold2,
        call=lambda layer, z, mask: layer(z, mask),
    ),
}


@torch.no_grad()
def with_random_weights(layer: nn.Module) -> nn.Module:
    """In eval. Many weights start at zero, which would hide a wrong result."""
    for parameter in layer.parameters():
        if parameter.dim() == 2:
            parameter.normal_(std=parameter.shape[1] ** -0.5)
    return layer.eval()


@torch.no_grad()
def measure(block: Block, device: str) -> Iterator[Row]:
    torch.manual_seed(0)
    default = with_random_weights(block.build(block.width).to(device))
    patched = copy.deepcopy(default)
    patch(patched)
    for n in block.lengths:
        yield measure_length(block, (default, patched), n, device)


def measure_length(block: Block, layers: Sequence[nn.Module], n: int, device: str) -> Row:
    z = torch.randn(1, n, n, block.width, device=device, dtype=block.dtype)
    mask = torch.ones(1, n, n, device=device)

    def in_a_row(layer: nn.Module) -> None:
        for _ in range(CALLS):
            block.call(layer, z, mask)

    theirs, ours = (block.call(layer, z, mask).float() - z for layer in layers)  # This also warms them up.
    default_us, patched_us = (us / CALLS for us in time_in_turns(in_a_row, layers, ROUNDS))
    return Row(block.title, n, default_us, patched_us, relative_error(ours, theirs))


def report(blocks: Sequence[Block], device: str) -> bool:
    """Print the table, and say whether every patched block agreed with its default."""
    rows = with_progress(row for block in blocks for row in measure(block, device))
    cells = [["Block", "N", "default, µs", "patched, µs", "speed-up", "drift"]]
    for title, n, theirs, ours, drift in rows:
        verdict = f"{drift:.1e}" + (" WRONG" if drift > MOST_DRIFT else "")
        cells.append([title, str(n), f"{theirs:.0f}", f"{ours:.0f}", f"{theirs / ours:.2f}", verdict])
    print(table(cells))
    return all(row.drift <= MOST_DRIFT for row in rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python benchmarks/blocks.py", description=__doc__)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--lengths", nargs="+", type=int, metavar="N", help="in place of each block's own")
    arguments = parser.parse_args(argv)
    if min(arguments.lengths or [1]) < 1:
        parser.error("--lengths must be positive")
    require_kernels()
    for name in arguments.blocks:
        if missing := [package for package in BLOCKS[name].packages if not importlib.util.find_spec(package)]:
            sys.exit(f"The {name} block needs {' and '.join(missing)}. Install that, or choose --blocks.")
    blocks = [BLOCKS[name] for name in arguments.blocks]
    if arguments.lengths:
        blocks = [block._replace(lengths=tuple(arguments.lengths)) for block in blocks]
    print(f"{describe_machine()}\n", flush=True)
    return 0 if report(blocks, "cuda") else 1


if __name__ == "__main__":
    sys.exit(main())
