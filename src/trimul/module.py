"""The update as a layer."""

import torch
from torch import nn

from trimul.dispatch.call import model_variant, update, with_sum
from trimul.dispatch.checks import MAX_DIM, MAX_HIDDEN
from trimul.dispatch.notices import warn_of_global_hooks
from trimul.functional import check_keywords, checked_eps, is_incoming, parse_precision
from trimul.hosts.boltz import SUBLAYERS
from trimul.hosts.sublayers import read_eps, read_weights
from trimul.runtime.compat import has_global_hooks


class TriangleMultiplication(nn.Module):
    """`triangle_multiplicative_update` with its own parameters, which are named as Boltz names them.

    `hidden_dim` defaults to `dim`. `bias` is for the four linear layers; the norms always have one.
    """

    def __init__(
        self,
        dim: int,
        hidden_dim: int | None = None,
        direction: str = "outgoing",
        *,
        bias: bool = False,
        eps: float = 1e-5,
        precision: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = dim if hidden_dim is None else hidden_dim
        for name, size, limit in (("dim", dim, MAX_DIM), ("hidden_dim", hidden, MAX_HIDDEN)):
            if not isinstance(size, int):
                raise TypeError(f"{name} is {size!r}; expected an int")
            if not 1 <= size <= limit:
                raise ValueError(f"{name} is {size}; expected 1 to {limit}")
        is_incoming(direction)
        parse_precision(precision)
        self.direction, self.precision, eps = direction, precision, checked_eps(eps)
        self.norm_in = nn.LayerNorm(dim, eps, device=device, dtype=dtype)
        self.p_in = nn.Linear(dim, 2 * hidden, bias, device, dtype)
        self.g_in = nn.Linear(dim, 2 * hidden, bias, device, dtype)
        self.norm_out = nn.LayerNorm(hidden, eps, device=device, dtype=dtype)
        self.p_out = nn.Linear(hidden, dim, bias, device, dtype)
        self.g_out = nn.Linear(dim, dim, bias, device, dtype)

    def forward(
        self,
        x: torch.Tensor,
        mask: torch.Tensor | None = None,
        *,
        residual: bool = False,
        dropout_mask: torch.Tensor | None = None,
        add_to_input: bool = False,
        max_workspace_bytes: int | None = None,
    ) -> torch.Tensor:
        """The update of x, [..., N, N, dim]. The options are the function's."""
        incoming = is_incoming(self.direction)
        precision = parse_precision(self.precision)
        eps = checked_eps(read_eps(self, SUBLAYERS))
        check_keywords(residual, add_to_input, max_workspace_bytes)
        variant = with_sum(
            model_variant(x, incoming, eps, precision), x, dropout_mask, residual, add_to_input
        )
        if has_global_hooks():
            warn_of_global_hooks()
        return update(x, mask, read_weights(self, SUBLAYERS), variant, max_workspace_bytes, dropout_mask)

    def extra_repr(self) -> str:
        return f"direction={self.direction!r}, precision={self.precision!r}"
