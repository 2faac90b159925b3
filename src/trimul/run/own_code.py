"""A patched layer's own code, as --compare runs it."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from trimul.dispatch.frugal import Call
from trimul.hosts.sublayers import known_base
from trimul.hosts.twins import Unhooked, twin_of
from trimul.problem.weights import Weights


@functools.cache
def parameter_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)


def options_of_call(
    forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """By name, those arguments of a layer's call that follow x and the mask."""
    _self, x, mask, *others = parameter_names(forward)
    given = {**dict(zip((x, mask, *others), args, strict=False)), **kwargs}
    return {name: given[name] for name in others if name in given}


def twin_with(layer: Any, weights: Weights) -> Any:
    """An unpatched layer with these weights. It has none of the job's hooks or parametrisations."""
    names = layer.trimul_sublayers
    fields = weights._asdict()
    if names.left_gate is None:
        fields["left"] = torch.cat([weights.left, weights.left_gate])
        if weights.left_bias is not None:
            fields["left_bias"] = torch.cat([fields["left_bias"], fields["left_gate_bias"]])
    roles = names.roles()
    parts = {name: twin_of(part, type(part)) for name, part in layer.named_children() if name not in roles}
    for field, name in names._asdict().items():
        if f"{field}_bias" in fields and name is not None:
            part = layer.get_submodule(name)
            weight = fields[field if field in fields else f"{field}_weight"]
            kind = known_base(type(part), roles[name])
            parts[name] = twin_of(part, kind, weight=weight, bias=fields[f"{field}_bias"])
    return twin_of(layer, layer.trimul_host, **{name: Unhooked(part) for name, part in parts.items()})


def own_code(
    layer: Any, options: Mapping[str, Any], block_adds: bool, call: Call
) -> Callable[[], torch.Tensor]:
    """With `block_adds`, the call's residual is one that the block handed over, and not the layer's own."""
    twin = twin_with(layer, call.weights)

    def forward() -> torch.Tensor:
        y = twin.forward(call.x, call.mask, **options)
        if call.dropout is not None:
            y = call.dropout * y
        return call.x + y if block_adds and call.variant.residual else y

    return forward
