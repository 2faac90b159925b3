"""Measure long sequences in place under a memory bound, and fail if a figure misses its target."""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import formula
from benchmarks.measuring import Figure, describe_machine, report_figures, require_kernels, time_in_turns
from benchmarks.model_cases import DIRECTIONS
from trimul import triangle_multiplicative_update
from trimul.harness.measure import relative_error, time_once

CARD_GB = 80
ROUNDS = 9
SAMPLED_ROWS = 16
# Rounding x plus the update to bfloat16 is one error. A bfloat16 result also has bfloat16 planes, for their
# range, and rounding those is another. On an H100 both together are 1.14 times the first.
MOST_ERROR_RATIO = 1.25


class Sizes(NamedTuple):
    medium: int = 2048
    long: int = 10240
    width: int = 128  # both dim and hidden
    bound: float = 1.5  # times the size of x
    piece: int = 128  # lines of x that the reference takes at a time


class Case:
    """Inputs in bfloat16. Nothing as large as x is ever drawn in another dtype."""

    def __init__(self, n: int, direction: str, sizes: Sizes, device: str) -> None:
        self.direction = direction
        self.name = f"N = {n}, {direction}"
        generator = torch.Generator(device).manual_seed(n)

        def normal(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(generator=generator)

        width = sizes.width
        self.x = normal(n, n, width)
        self.mask = normal(n, n) > -0.67
        self.bound = int(sizes.bound * self.x.nbytes)
        self.weights: dict[str, Any] = {}
        for side, rows in (("in", 2 * width), ("out", width)):
            self.weights[f"norm_{side}_weight"] = 1 + 0.2 * normal(width)
            self.weights[f"norm_{side}_bias"] = 0.2 * normal(width)
            self.weights |= {f"{part}_{side}_weight": normal(rows, width) / width**0.5 for part in "pg"}

    def add_update(self, bound: int | None) -> torch.Tensor:
        return triangle_multiplicative_update(
            self.x, self.direction, self.mask, **self.weights, add_to_input=True, max_workspace_bytes=bound
        )

    def in_float32(self, rows: torch.Tensor, piece: int) -> torch.Tensor:
        """Some rows of the update, by plain PyTorch, a piece of its columns at a time."""
        incoming = self.direction == "incoming"
        w = {name: weight.float() for name, weight in self.weights.items()}

        def project(lines: torch.Tensor | slice, columns: bool) -> tuple[torch.Tensor, ...]:
            index = (slice(None), lines) if columns else (lines,)
            return formula.project(self.x[index].float(), self.mask[index], w)

        left = project(rows, incoming)[1]
        pieces = [
            formula.contract(left, project(slice(first, first + piece), incoming)[2], self.direction)
            for first in range(0, len(self.x), piece)
        ]
        return formula.finish(torch.cat(pieces, 1), project(rows, False)[0], w)


def peak_bytes(call: Callable[[], object]) -> int:
    """The most that was allocated during a call, with all that was there before."""
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated()


def measure_medium(case: Case, sizes: Sizes) -> Iterator[Figure | str]:
    """Both calls are in place."""
    bounds = case.bound, None
    for bound in bounds:
        case.add_update(bound)
    before = torch.cuda.memory_allocated()
    extra, extra_unbounded = (
        (peak_bytes(functools.partial(case.add_update, bound)) - before) / case.x.nbytes for bound in bounds
    )
    ms, ms_unbounded = (us / 1e3 for us in time_in_turns(case.add_update, bounds, ROUNDS))
    yield Figure(f"{case.name}: extra memory over x", extra, sizes.bound)
    yield Figure(f"{case.name}: time over the unbounded call's", ms / ms_unbounded, 1.6)
    yield (
        f"{case.name}: {ms:.2f} ms under the bound; without it {ms_unbounded:.2f} ms, "
        f"and extra memory of {extra_unbounded:.2f} times x."
    )


def measure_long(case: Case, sizes: Sizes) -> Iterator[Figure | str]:
    """The update is read back as the change in x, so even an exact one has the error of rounding that sum."""
    n = len(case.x)
    rows = torch.linspace(0, n - 1, min(n, SAMPLED_ROWS), device=case.x.device).round().long()
    before = case.x[rows].float()
    update = case.in_float32(rows, sizes.piece)
    torch.cuda.empty_cache()
    peak = peak_bytes(functools.partial(case.add_update, case.bound))
    error = relative_error(case.x[rows].float() - before, update)
    rounding = relative_error((before + update).bfloat16().float() - before, update)
    seconds = time_once(case.add_update, case.bound) / 1e6
    yield Figure(f"{case.name}: peak memory in GB, x included", peak / 1e9, CARD_GB)
    yield Figure(f"{case.name}: error over that of rounding alone", error / rounding, MOST_ERROR_RATIO)
    yield (
        f"{case.name}: {seconds:.3f} s. On {len(rows)} rows the update's relative error is {error:.2e}; "
        f"rounding x plus the float32 update to bfloat16 gives {rounding:.2e}."
    )


def measure(sizes: Sizes, device: str) -> Iterator[Figure | str]:
    """Figures, and remarks on them."""
    for n, measure_case in ((sizes.medium, measure_medium), (sizes.long, measure_long)):
        for direction in DIRECTIONS:
            torch.cuda.empty_cache()  # Small tensors must not settle in the last case's large blocks.
            yield from measure_case(Case(n, direction, sizes, device), sizes)


def report(sizes: Sizes, device: str) -> bool:
    caption = f"bfloat16, C = H = {sizes.width}, in place, with a bound of {sizes.bound:g} times x."
    return report_figures(caption, measure(sizes, device))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python benchmarks/long.py", description=__doc__)
    parser.add_argument(
        "--medium", type=int, default=Sizes().medium, help="N at which the bound's cost is timed"
    )
    parser.add_argument("--long", type=int, default=Sizes().long, help="N that must fit, and is checked")
    arguments = parser.parse_args(argv)
    require_kernels()
    print(describe_machine())
    return 0 if report(Sizes(medium=arguments.medium, long=arguments.long), "cuda") else 1


if __name__ == "__main__":
    sys.exit(main())
