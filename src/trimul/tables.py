"""The scratch tables that the packing kernel fills on every call, and that the passes read."""

from itertools import accumulate
from typing import NamedTuple

import torch

from trimul.launch import Pointer
from trimul.problem import TILE, Problem, ceil_div, round_up

MASK_RUN = 32
"""Tiles of the mask that a program packs at a time."""
MASK_SHARES = 512
"""The most programs that share the packing of the mask."""


class Tables(NamedTuple):
    """Where each table lies in their buffer."""

    # [projection_rows, padded_dim]. Runs of TILE value rows and their TILE gate rows, for left and then for
    # right; after them the output gate. The first LayerNorm's weight is folded in.
    projection: Pointer
    bias: Pointer  # [projection_rows]: with the first LayerNorm's bias projected into it
    output: Pointer  # [padded_dim, padded_hidden]: the output projection
    output_affine: Pointer  # [2, padded_dim]: what undoes the scaling of its rows, and its bias
    # [3, padded_hidden]: what undoes the scaling of left and right; the second LayerNorm's weight and bias.
    # If the output gate comes last, those two are folded into the output projection instead.
    product_affine: Pointer
    mask: Pointer  # [mask_tiles, TILE]
    mask_peaks: Pointer  # [MASK_SHARES]: the largest magnitude in each program's share of the mask
    mask_unit: Pointer  # [1]: what undoes the scaling of the mask. The projection writes this and the next.
    next_tile: Pointer  # [1]: the counter from which the Hopper finish deals out its tiles
    end: Pointer


def mask_shares(problem: Problem) -> int:
    return min(ceil_div(problem.mask_tiles, MASK_RUN), MASK_SHARES)


def lay_out_tables(problem: Problem, tensor: int) -> Tables:
    """The tables of a buffer that is a launch's `tensor`-th."""
    rows, dim, hidden = problem.projection_rows, problem.padded_dim, problem.padded_hidden
    contents = (
        (rows * dim, problem.operand),
        (rows, torch.float32),
        (dim * hidden, problem.operand),
        (2 * dim, torch.float32),
        (3 * hidden, torch.float32),
        (problem.mask_tiles * TILE, torch.float32),
        (MASK_SHARES, torch.float32),
        (1, torch.float32),
        (1, torch.int32),
        (0, torch.uint8),
    )
    offsets = accumulate((round_up(count * dtype.itemsize, 1024) for count, dtype in contents), initial=0)
    return Tables(*(Pointer(tensor, at, dtype) for at, (_, dtype) in zip(offsets, contents, strict=False)))


def window_tables(problem: Problem, tensor: int) -> Tables:
    """The same from the problem's first side and from the corner of its window."""
    tables, window = lay_out_tables(problem, tensor), problem.window
    row = 2 * problem.padded_hidden * problem.sides.start
    return tables._replace(
        projection=tables.projection.plus(row * problem.padded_dim),
        bias=tables.bias.plus(row),
        mask=tables.mask.plus(window.row * round_up(problem.n, TILE) + window.column),
    )


def corner_of(problem: Problem, tensor: int, dtype: torch.dtype) -> Pointer:
    """The corner of the window in x or y, which is a launch's `tensor`-th."""
    row, column, *_ = problem.window
    return Pointer(tensor, 0, dtype).plus((row * problem.n + column) * problem.dim)


def extents(problem: Problem) -> dict[str, int]:
    """The arguments from which a kernel finds its positions in x."""
    return {"n": problem.n, "rows": problem.window.rows, "columns": problem.window.columns}


def channel_of(problem: Problem, tensor: int, channel: int) -> Pointer:
    """A channel of the planes that are a launch's `tensor`-th."""
    return Pointer(tensor, 0, problem.operand).plus(channel * problem.planes.strides[1])
