"""A stand-in with OpenFold 2's class paths, attributes and in-place behaviour."""

from functools import partialmethod

import torch
from openfold.model.primitives import LayerNorm, Linear
from torch import nn


class Shared(nn.Module):
    def __init__(self, c_z, c_hidden, _outgoing=True):
        super().__init__()
        self.c_z, self.c_hidden, self._outgoing = c_z, c_hidden, _outgoing
        self.linear_g, self.linear_z = Linear(c_z, c_z), Linear(c_hidden, c_z)
        self.layer_norm_in, self.layer_norm_out = LayerNorm(c_z), LayerNorm(c_hidden)
        for name, multiple in self.projections.items():
            setattr(self, name, Linear(c_z, multiple * c_hidden))

    def _combine_projections(self, a, b):
        return torch.einsum("...ikh,...jkh->...ijh" if self._outgoing else "...kih,...kjh->...ijh", a, b)

    def _update(self, z, mask):
        normed, keep = self.layer_norm_in(z), 1 if mask is None else mask[..., None]
        a, b = self._operands(normed)
        product = self._combine_projections(a * keep, b * keep)
        return self.linear_z(self.layer_norm_out(product)) * self.linear_g(normed).sigmoid()


class TriangleMultiplicativeUpdate(Shared):
    projections = dict.fromkeys(("linear_a_p", "linear_a_g", "linear_b_p", "linear_b_g"), 1)

    def _operands(self, z):
        return self.linear_a_p(z) * self.linear_a_g(z).sigmoid(), self.linear_b_p(z) * self.linear_b_g(
            z
        ).sigmoid()

    def forward(self, z, mask=None, inplace_safe=False, _add_with_inplace=False, _inplace_chunk_size=256):
        update = self._update(z, mask)
        if not inplace_safe:
            return update
        return z.add_(update) if _add_with_inplace else z.copy_(update)


class FusedTriangleMultiplicativeUpdate(Shared):
    projections = dict.fromkeys(("linear_ab_p", "linear_ab_g"), 2)

    def _operands(self, z):
        return (self.linear_ab_p(z) * self.linear_ab_g(z).sigmoid()).chunk(2, -1)

    def forward(self, z, mask=None, inplace_safe=False, _add_with_inplace=False, _inplace_chunk_size=256):
        update = self._update(z, mask)
        return z.add_(update) if inplace_safe and _add_with_inplace else update


class TriangleMultiplicationOutgoing(TriangleMultiplicativeUpdate):
    pass


class TriangleMultiplicationIncoming(TriangleMultiplicativeUpdate):
    __init__ = partialmethod(Shared.__init__, _outgoing=False)


class FusedTriangleMultiplicationOutgoing(FusedTriangleMultiplicativeUpdate):
    pass


class FusedTriangleMultiplicationIncoming(FusedTriangleMultiplicativeUpdate):
    __init__ = partialmethod(Shared.__init__, _outgoing=False)
