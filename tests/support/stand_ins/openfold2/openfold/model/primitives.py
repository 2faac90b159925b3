"""As in OpenFold 2, these have a `forward` of their own, so they are known only by their paths."""

from torch import nn


class Linear(nn.Linear):
    def forward(self, x):
        return super().forward(x)


class LayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x)
