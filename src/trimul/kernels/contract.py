"""Pass 2: one matrix product for each channel and batch element."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from trimul.kernels.common import padded
from trimul.launch import Launch, Pointer
from trimul.problem import Planes, ceil_div, round_up
from trimul.support import interpreting
from trimul.tiles import ContractTiles


class Stack(NamedTuple):
    """Matrices in planes, from some element of their buffer on."""

    planes: Planes
    start: int = 0
    down: bool = False  # A product sums down their columns instead of along their rows.


class Products(NamedTuple):
    """out[i, j] sums left[i, k] * right[j, k] over k, with the indices of a stack that is `down` swapped.

    The padding of each row must be zeros. So must the spare rows, if just one of the stacks is `down`.
    """

    left: Stack
    right: Stack
    out: Stack
    channels: int
    batch: int
    rows: int
    columns: int
    depth: int

    def strides(self, stack: Stack) -> tuple[int, int]:
        """To the next matrix, of the next batch element or failing that the next channel; to the next row."""
        return stack.planes.strides[1] // self.batch, stack.planes.strides[0]


Contract = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]
"""Called with the buffers that hold left, right and out, each at the start of its storage."""


@triton.jit
def load_lines(
    matrix: tl.tensor, stride: tl.tensor, lines: tl.tensor, k: tl.tensor, sizes: tl.tuple, DOWN: tl.constexpr
) -> tl.tensor:
    count, depth = sizes
    if DOWN:
        values = tl.load(matrix + k.to(tl.int64) * stride + lines, (k < depth) & (lines < padded(count)), 0.0)
    else:
        values = tl.load(matrix + lines.to(tl.int64) * stride + k, lines < count, 0.0)
    return values


@triton.jit(do_not_specialize=["rows", "columns", "depth", "steps"])
def contract_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    depth: tl.int32,
    steps: tl.int32,
    left_step: tl.int64,
    left_stride: tl.int64,
    right_step: tl.int64,
    right_stride: tl.int64,
    out_step: tl.int64,
    out_stride: tl.int64,
    LEFT_DOWN: tl.constexpr,
    RIGHT_DOWN: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    matrix = (tl.program_id(0) // (down * across)).to(tl.int64)
    left += matrix * left_step
    right += matrix * right_step
    i = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(steps):
        k = step * DEPTH + tl.arange(0, DEPTH)
        a = load_lines(left, left_stride, i, k[None, :], (rows, depth), LEFT_DOWN)
        b = load_lines(right, right_stride, j, k[:, None], (columns, depth), RIGHT_DOWN)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    tl.store(
        out + matrix * out_step + i.to(tl.int64) * out_stride + j, total, (i < rows) & (j < padded(columns))
    )


def loop_count(count: int) -> object:
    """Before Triton 3.7, the interpreter cannot loop up to an ordinary argument under NumPy 2.4."""
    return tl.constexpr(count) if interpreting() else count


def plan_contract(
    products: Products, dtype: torch.dtype, tiles: ContractTiles, precision: Literal["ieee", "tf32"] = "ieee"
) -> Launch:
    """A `Contract` on our own kernel. `precision` matters only for float32."""
    stacks = dict(zip(("left", "right", "out"), products[:3], strict=True))
    per_matrix = ceil_div(products.rows, tiles.rows) * ceil_div(products.columns, tiles.columns)
    return Launch(
        contract_kernel,
        programs=products.channels * products.batch * per_matrix,
        pointers=[Pointer(index, 0, dtype).plus(stack.start) for index, stack in enumerate(stacks.values())],
        constants={
            "rows": products.rows,
            "columns": products.columns,
            "depth": products.depth,
            "steps": loop_count(ceil_div(products.depth, tiles.depth)),
            **{f"{name}_step": products.strides(stack)[0] for name, stack in stacks.items()},
            **{f"{name}_stride": products.strides(stack)[1] for name, stack in stacks.items()},
            "LEFT_DOWN": products.left.down,
            "RIGHT_DOWN": products.right.down,
            "PRECISION": precision,
            "ROWS": tiles.rows,
            "COLUMNS": tiles.columns,
            "DEPTH": tiles.depth,
        },
        options={"num_warps": tiles.warps, "num_stages": tiles.stages},
    )


def plan_cublas(products: Products, otherwise: Contract) -> Contract:
    """The same through torch.bmm, unless the user has told that to accumulate in float16."""
    count, rows, columns = products.channels * products.batch, *(round_up(size, 8) for size in products[5:7])
    # A sum down both stacks must stop short of the spare rows.
    depth = products.depth if products.left.down and products.right.down else round_up(products.depth, 8)

    def view(
        stack: Stack, height: int, width: int, turned: bool
    ) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        step, stride = products.strides(stack)
        strides = (step, 1, stride) if turned else (step, stride, 1)
        return (count, height, width), strides, stack.start

    a = view(products.left, rows, depth, products.left.down)
    b = view(products.right, depth, columns, not products.right.down)
    c = view(products.out, rows, columns, False)
    settings = torch.backends.cuda.matmul

    def contract(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        if settings.allow_fp16_accumulation:
            otherwise(left, right, out)
        else:
            torch.bmm(left.as_strided(*a), right.as_strided(*b), out=out.as_strided(*c))

    return contract
