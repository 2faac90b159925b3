"""Twins of a layer and of its replacement, on the CPU and with the same random weights."""

from typing import Any

import torch
from torch import nn

from trimul.hosts.layer import Form, PatchedLayer
from trimul.hosts.sublayers import Sublayers, known_base, unbundled
from trimul.naive import naive_update
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights

BATCH = 2
N = 3
EPS = 1.0  # So large that the output norm cannot hide a product on another scale.
NOT_OPTIONS = {*vars(nn.Module()), "weight", "bias", "forward", "_old_forward", "_hf_hook"}
"""A module's attributes that a twin does not take: torch's own, and what accelerate adds."""


def options_of_module(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in NOT_OPTIONS}


class Unhooked:
    """A sublayer's twin. Calling it goes straight to `forward`, past any global hooks."""

    def __init__(self, twin: nn.Module) -> None:
        self.twin = twin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.twin.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.twin, name)


def twin_of(module: nn.Module, kind: type, **changes: Any) -> Any:
    twin: Any = object.__new__(kind)
    nn.Module.__init__(twin)
    vars(twin).update(options_of_module(module), **changes)  # No registration hook hears of these.
    return twin


class Twins:
    """One set of random weights, in twins of a layer's sublayers and as the formula takes them."""

    def __init__(self, layer: nn.Module, names: Sublayers) -> None:
        self.generator = torch.Generator().manual_seed(0)
        out: Any = layer.get_submodule(names.out)
        self.dim: int = out.out_features
        hidden: int = out.in_features
        self.parts = {name: twin_of(part, type(part)) for name, part in layer.named_children()}
        fields: dict[str, Any] = dict.fromkeys(Weights._fields)
        for field in "left", "left_gate", "right", "right_gate", "out_gate", "out":
            if name := getattr(names, field):
                part: Any = layer.get_submodule(name)
                fields[field] = self.normal(part.out_features, part.in_features) / part.in_features**0.5
                fields[f"{field}_bias"] = self.bias_like(part, part.out_features)
                kind = known_base(type(part), names.linears)
                self.parts[name] = twin_of(part, kind, weight=fields[field], bias=fields[f"{field}_bias"])
        for field, width in ("norm", self.dim), ("out_norm", hidden):
            part = layer.get_submodule(name := getattr(names, field))
            weight = fields[f"{field}_weight"] = self.normal(width)
            bias = fields[f"{field}_bias"] = self.bias_like(part, width)
            kind = known_base(type(part), names.norms)
            kind = nn.LayerNorm if kind.__name__ in names.gpu_only else kind
            self.parts[name] = twin_of(
                part, kind, weight=weight, bias=bias, eps=EPS, normalized_shape=(width,)
            )
        self.weights = Weights(**fields) if names.left_gate else unbundled(Weights(**fields))

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def bias_like(self, part: nn.Module, width: int) -> torch.Tensor | None:
        return None if getattr(part, "bias", None) is None else self.normal(width)

    def tolerance(self) -> float:
        """A global setting can make the CPU multiply float32 in bfloat16."""
        rows = self.normal(BATCH * N * N, self.dim)
        matrix = self.weights.left.T
        return 1e-4 + 20 * distance(rows @ matrix, rows.double() @ matrix.double())

    def update(self, x: torch.Tensor, mask: Mask, incoming: bool, form: Form = "result") -> torch.Tensor:
        update = naive_update(x, mask, self.weights, Variant(incoming, gate_last=True, eps=EPS))
        if form == "in place":
            return x.add_(update)
        return x + update if form == "sum" else update

    def host_twin(self, layer: nn.Module, host: type, training: bool) -> Any:
        for part in self.parts.values():
            part.training = training
        return twin_of(
            layer, host, training=training, **{name: Unhooked(p) for name, p in self.parts.items()}
        )

    def replacement_twin(self, layer: nn.Module, replacement: type[PatchedLayer]) -> Any:
        twin = replacement()
        vars(twin).update(options_of_module(layer), trimul_update=self.update)
        return twin


def distance(got: torch.Tensor, expected: torch.Tensor) -> float:
    return float((got - expected).norm() / expected.norm())
