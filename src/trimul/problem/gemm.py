"""A batch of matrix products between planes."""

from typing import NamedTuple

from trimul.problem.sizes import Planes, Problem
from trimul.runtime.launch import Pointer


class Operand(NamedTuple):
    """Matrices in planes: one for each batch element of each channel."""

    start: Pointer
    planes: Planes
    transposed: bool = False  # A product sums down their columns instead of along their rows.


class Gemm(NamedTuple):
    """out[i, j] sums left[i, k] * right[j, k] over k, with the indices of a transposed operand swapped.

    The padding of each row must be zeros. So must the spare rows, if just one operand is transposed.
    """

    left: Operand
    right: Operand
    out: Operand
    channels: int
    batch: int
    rows: int
    columns: int
    depth: int

    @property
    def operands(self) -> dict[str, Operand]:
        return {"left": self.left, "right": self.right, "out": self.out}

    def strides(self, operand: Operand) -> tuple[int, int]:
        """To the next matrix, and to the next row."""
        return operand.planes.strides[1] // self.batch, operand.planes.strides[0]


def operand_in(tensor: str, problem: Problem, channel: int = 0) -> Operand:
    """The projection's planes from a channel on."""
    start = Pointer(tensor, 0, problem.plane_dtype).plus(channel * problem.planes.strides[1])
    return Operand(start, problem.planes, problem.variant.incoming)


def product_operand(problem: Problem) -> Operand:
    return Operand(Pointer("product", 0, problem.plane_dtype), problem.product)


def product_gemm(problem: Problem, left: Operand, right: Operand) -> Gemm:
    """The contraction that gives the product in the problem's window."""
    out, window = product_operand(problem), problem.window
    return Gemm(left, right, out, problem.hidden, problem.batch, window.rows, window.columns, problem.n)
