"""Trying a copied host's own `forward` against the formula, on a few positions with random weights."""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import layer_norm, linear

from trimul.hosts.sublayers import Sublayers
from trimul.naive import naive_update
from trimul.problem.sizes import Variant
from trimul.problem.weights import Weights

N = 3
EPS = 1.0  # So large that the output norm cannot hide a product on another scale.


@torch.no_grad()
def follows_formula(layer: Any, host: Any, names: Sublayers) -> bool:
    """For a layer with OpenFold's attributes. It, its weights and torch's random state are not touched."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    dim, hidden = layer.c_z, layer.c_hidden
    operand = (hidden if names.right else 2 * hidden, dim)
    shapes = dict.fromkeys(("left", "left_gate", "right", "right_gate"), operand)
    shapes |= {"out_gate": (dim, dim), "out": (dim, hidden)}
    fields: dict[str, Any] = dict.fromkeys(Weights._fields)
    stand_ins = {}
    for field, (rows, columns) in shapes.items():
        if name := getattr(names, field):
            fields[field], fields[f"{field}_bias"] = normal(rows, columns) / columns**0.5, normal(rows)
            stand_ins[name] = partial(linear, weight=fields[field], bias=fields[f"{field}_bias"])
    for field, width in (("norm", dim), ("out_norm", hidden)):
        weight, bias = fields[f"{field}_weight"], fields[f"{field}_bias"] = normal(width), normal(width)
        norm = partial(layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=EPS)
        stand_ins[getattr(names, field)] = norm

    twin = object.__new__(host)
    vars(twin).update(vars(layer), **stand_ins)  # These are found before its sublayers.
    x, mask = normal(1, N, N, dim), normal(1, N, N).sigmoid()
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        want = naive_update(x, mask, Weights(**fields), Variant(not layer._outgoing, True, EPS))
        return torch.allclose(host.forward(twin, x, mask), want, rtol=1e-3, atol=1e-3)
