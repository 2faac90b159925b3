"""A product of two matrices in the backward pass's buffers, by cuBLAS."""

from typing import NamedTuple

import torch

from trimul.runtime.launch import HostStep, Pointer


class Matrix(NamedTuple):
    """Its buffer must begin its storage."""

    start: Pointer
    shape: tuple[int, int]
    strides: tuple[int, int]

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.start, self.shape[::-1], self.strides[::-1])


def dense(start: Pointer, rows: int, columns: int) -> Matrix:
    return Matrix(start, (rows, columns), (columns, 1))


def cublas_product(first: Matrix, second: Matrix, target: Matrix, add: bool = False) -> HostStep:
    """With `add`, the target keeps what it holds. A target that is wider than the factors needs torch 2.8."""
    matrices = first, second, target
    a, b, c = [(matrix.shape, matrix.strides, matrix.start.element) for matrix in matrices]
    wider = {} if target.start.dtype == first.start.dtype else {"out_dtype": target.start.dtype}

    def multiply(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        if add:
            out.as_strided(*c).addmm_(left.as_strided(*a), right.as_strided(*b))
        else:
            torch.mm(left.as_strided(*a), right.as_strided(*b), **wider, out=out.as_strided(*c))

    return HostStep(multiply, [matrix.start.tensor for matrix in matrices])
