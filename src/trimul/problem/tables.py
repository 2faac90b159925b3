"""The scratch tables that pack fills on every call, and that the passes read."""

from typing import NamedTuple

import torch

from trimul.problem.constants import MAX_MASK_SPLITS, TILE, InputAffine, OutputAffine, ProductAffine
from trimul.problem.sizes import Problem, round_up
from trimul.runtime.launch import Buffer, Pointer


class Tables(NamedTuple):
    """Where each table lies in their buffer."""

    input_affine: Pointer  # [InputAffine, padded_dim]
    # [projection_rows, padded_dim]. Runs of TILE value rows and their TILE gate rows, for left and then for
    # right; after them the output gate.
    projection: Pointer
    bias: Pointer  # [projection_rows]
    output: Pointer  # [padded_dim, padded_hidden]: the output projection
    output_affine: Pointer  # [OutputAffine, padded_dim]
    product_affine: Pointer  # [ProductAffine, padded_hidden]
    mask: Pointer  # [batch, rows, padded columns]
    mask_amax: Pointer  # [batch, mask_splits]: the largest magnitude in each split of the mask
    mask_scale: Pointer  # [batch]. The projection writes this and the next.
    next_tile: Pointer  # [1]: the counter from which the Hopper finish deals out its tiles
    end: Pointer

    def named(self, *names: str) -> dict[str, Pointer]:
        return {name: getattr(self, name) for name in names}


def mask_splits(problem: Problem) -> int:
    return torch.sym_min(problem.height, MAX_MASK_SPLITS)


def lay_out_tables(problem: Problem) -> Tables:
    rows, dim, hidden = problem.projection_rows, problem.padded_dim, problem.padded_hidden
    contents = {
        "input_affine": (len(InputAffine) * dim, torch.float32),
        "projection": (rows * dim, problem.operand),
        "bias": (rows, torch.float32),
        "output": (dim * hidden, problem.operand),
        "output_affine": (len(OutputAffine) * dim, torch.float32),
        "product_affine": (len(ProductAffine) * hidden, torch.float32),
        "mask": (problem.batch * problem.height * round_up(problem.n, TILE), torch.float32),
        "mask_amax": (problem.batch * mask_splits(problem), torch.float32),
        "mask_scale": (problem.batch, torch.float32),
        "next_tile": (1, torch.int32),
        "end": (0, torch.uint8),
    }
    pointers = {}
    offset = 0 if problem.tables_apart else problem.product.elements * problem.plane_dtype.itemsize
    for name, (count, dtype) in contents.items():
        pointers[name] = Pointer(problem.tables_tensor, offset, dtype)
        offset = offset + round_up(count * dtype.itemsize, 1024)
    return Tables(**pointers)


def tables_buffer(problem: Problem) -> Buffer:
    dtype = torch.uint8 if problem.tables_apart else problem.plane_dtype
    return Buffer((lay_out_tables(problem).end.offset // dtype.itemsize,), dtype)


def window_tables(problem: Problem) -> Tables:
    """The tables from the problem's first side and from the corner of its window."""
    tables, window = lay_out_tables(problem), problem.window
    row = 2 * problem.padded_hidden * problem.sides.start
    projection, bias = tables.projection.plus(row * problem.padded_dim), tables.bias.plus(row)
    mask = tables.mask.plus(window.row * round_up(problem.n, TILE) + window.column)
    return tables._replace(projection=projection, bias=bias, mask=mask)
