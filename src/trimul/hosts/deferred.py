"""An update that waits for its block to multiply it by a dropout mask and add it to x."""

from collections.abc import Callable
from typing import Any

import torch

from trimul.dispatch.call import with_sum
from trimul.dispatch.checks import check_broadcast
from trimul.dispatch.decision import dropout_obstacle, is_virtual
from trimul.dispatch.frugal import Call
from trimul.problem.weights import Mask

AS_IN_X = ("shape", "size", "ndim", "dim", "device", "is_cuda")
DESCRIPTIONS = (*AS_IN_X, "dtype", "new_ones")
"""What a block may ask of the update without its being computed."""


class DeferredUpdate:
    """It is no tensor, so a layer returns one only to code that is known to need no more than this."""

    def __init__(self, call: Call, run: Callable[[Call], torch.Tensor], dropout: Mask = None) -> None:
        self.x = call.x
        self.call = call  # of the update alone
        self.run = run
        self.dropout = dropout

    def __getattr__(self, name: str) -> Any:
        if name not in AS_IN_X:
            raise AttributeError(f"trimul's deferred update has no {name}")
        return getattr(self.x, name)

    @property
    def dtype(self) -> torch.dtype:
        return with_sum(self.call.variant, self.x, self.dropout).output

    def new_ones(self, *size: Any, dtype: torch.dtype | None = None, **options: Any) -> torch.Tensor:
        return self.x.new_ones(*size, dtype=dtype or self.dtype, **options)

    def compute(self, residual: bool) -> torch.Tensor:
        call = self.call
        variant = with_sum(call.variant, self.x, self.dropout, residual)
        return self.run(Call(self.x, call.mask, call.weights, variant, self.dropout))

    def __mul__(self, factor: Any) -> Any:
        if self.dropout is None and is_dropout_mask(factor, self.x):
            return DeferredUpdate(self.call, self.run, factor)
        return self.compute(residual=False) * factor

    def __add__(self, other: Any) -> Any:
        if other is not self.x:
            return self.compute(residual=False) + other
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
