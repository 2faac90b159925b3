"""What a backward pass is given, which a cast or a hook may have changed since the forward pass."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from trimul.dispatch.arguments import WEIGHT_NAMES
from trimul.dispatch.decision import is_virtual
from trimul.problem.sizes import Problem
from trimul.problem.tables import tables_buffer
from trimul.problem.weights import Mask, Weights
from trimul.runtime.compat import make_guard
from trimul.runtime.launch import Tensors

NAMES = ("x", "the saved product", "the saved tables", *WEIGHT_NAMES, "dropout_mask")


class Kind(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def __str__(self) -> str:
        return f"a {self.dtype} tensor of shape {self.shape} on {self.device}"


def kind_of(tensor: torch.Tensor | None) -> Kind | None:
    return None if tensor is None else Kind(tuple(tensor.shape), tensor.dtype, tensor.device)


class SavedCheck:
    """The backward kernels are compiled for these kinds of tensor, and read them by address."""

    def __init__(self, problem: Problem, x: torch.Tensor, weights: Weights, dropout: Mask) -> None:
        product = Kind((problem.product.elements,), problem.plane_dtype, x.device)
        tables = Kind(*tables_buffer(problem), x.device)
        self.expected = [kind_of(x), product, tables, *map(kind_of, weights), kind_of(dropout)]
        self.guard: Callable[..., bool] = lambda *tensors: False

    def __call__(
        self, x: torch.Tensor, product: torch.Tensor, tables: torch.Tensor, weights: Tensors, dropout: Mask
    ) -> None:
        tensors: Sequence[torch.Tensor | None] = (x, product, tables, *weights, dropout)
        # The guard does not see a storage that was freed, as FSDP's are between the passes.
        if self.guard(*tensors) and all(t.untyped_storage().data_ptr() for t in tensors if t is not None):
            return
        for name, tensor, expected in zip(NAMES, tensors, self.expected, strict=True):
            if kind_of(tensor) != expected:
                raise RuntimeError(
                    f"{name} is {kind_of(tensor)} in the backward pass; expected {expected}, as in the "
                    "forward pass. Do not cast or move a layer between the two"
                )
            if tensor is not None and is_virtual(tensor):
                raise RuntimeError(
                    f"{name} no longer holds its values in plain memory; expected it unchanged"
                )
        self.guard = make_guard(tensors)
