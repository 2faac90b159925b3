"""An update that waits for its block to multiply it by a dropout mask and add it to x."""

from collections.abc import Callable
from typing import Any

import torch

from trimul.dispatch.call import update, with_sum
from trimul.dispatch.checks import check_broadcast
from trimul.dispatch.decision import dropout_obstacle, is_virtual
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights

AS_IN_X = ("shape", "size", "ndim", "dim", "device", "is_cuda")
DESCRIPTIONS = (*AS_IN_X, "dtype", "new_ones")
"""What a block may ask of the update without its being computed."""


class DeferredUpdate:
    """It is no tensor, so a layer returns one only to code that is known to need no more than this."""

    def __init__(
        self,
        x: torch.Tensor,
        mask: Mask,
        weights: Weights,
        variant: Variant,
        on_fusing: Callable[[], None],
        dropout: Mask = None,
    ) -> None:
        self.x = x
        self.mask = mask
        self.weights = weights
        self.variant = variant  # of the update alone
        self.on_fusing = on_fusing
        self.dropout = dropout

    def __getattr__(self, name: str) -> Any:
        if name not in AS_IN_X:
            raise AttributeError(f"trimul's deferred update has no {name}")
        return getattr(self.x, name)

    @property
    def dtype(self) -> torch.dtype:
        return with_sum(self.variant, self.x, self.dropout).output

    def new_ones(self, *size: Any, dtype: torch.dtype | None = None, **options: Any) -> torch.Tensor:
        return self.x.new_ones(*size, dtype=dtype or self.dtype, **options)

    def compute(self, residual: bool) -> torch.Tensor:
        variant = with_sum(self.variant, self.x, self.dropout, residual)
        return update(self.x, self.mask, self.weights, variant, dropout=self.dropout)

    def __mul__(self, factor: Any) -> Any:
        if self.dropout is None and is_dropout_mask(factor, self.x):
            return DeferredUpdate(self.x, self.mask, self.weights, self.variant, self.on_fusing, factor)
        return self.compute(residual=False) * factor

    def __add__(self, other: Any) -> Any:
        if other is not self.x:
            return self.compute(residual=False) + other
        self.on_fusing()
        return self.compute(residual=True)

    __rmul__ = __mul__
    __radd__ = __add__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For a tensor on the left. Otherwise torch would first raise a TypeError, which is slow."""
        tensor, deferred = args
        return {"add": cls.__add__, "mul": cls.__mul__}[function.__name__.strip("_")](deferred, tensor)


def is_dropout_mask(factor: Any, x: torch.Tensor) -> bool:
    """Whether the kernels can take it as one."""
    try:
        check_broadcast("dropout_mask", factor, x.shape, x.device)
    except (TypeError, ValueError):
        return False
    return type(factor) is torch.Tensor and not dropout_obstacle(factor) and not is_virtual(factor)
