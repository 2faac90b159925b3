"""A model's triangle layers, and the state of each."""

from collections.abc import Iterable

from torch import nn

from trimul.hosts.layer import FUSED, PatchedLayer
from trimul.hosts.recognise import host_of, is_ours, is_triangle_layer, reason_to_leave_out, replacement_for
from trimul.hosts.sublayers import check_sublayers
from trimul.hosts.wrappers import is_replaced


def modules_of(model: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}; expected a torch.nn.Module")
    return model.named_modules()


def triangle_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in modules_of(model) if is_triangle_layer(layer)}


def check_layer(name: str, layer: nn.Module) -> None:
    """Refuse a known layer that a call would get wrong."""
    if not isinstance(layer, PatchedLayer) and is_replaced(layer):
        raise ValueError(f"model's layer {name!r} has had its forward replaced; patch before wrapping it")
    replacement = replacement_for(host_of(layer))
    assert replacement is not None
    check_sublayers(layer, replacement.trimul_sublayers, f"{name}." if name else "")


def describe_left_out(layers: Iterable[tuple[str, str]]) -> str:
    """From each layer's label and its reason. Layers with the same reason go by the first of them."""
    labels: dict[str, list[str]] = {}
    for label, reason in layers:
        labels.setdefault(reason, []).append(label)
    return "; ".join(
        f"{first}{f' and {len(others)} more' if others else ''}, because {reason}"
        for reason, (first, *others) in labels.items()
    )


def label_of(name: str, layer: nn.Module) -> str:
    return f"{name} ({host_of(layer).__name__})" if name else host_of(layer).__name__


def state_of(name: str, layer: nn.Module) -> str:
    if is_ours(layer):
        return "trimul's own module"
    if reason := reason_to_leave_out(layer):
        return f"left out, because {reason}"
    try:
        check_layer(name, layer)
    except (TypeError, ValueError) as refusal:
        return f"refused: {refusal}"
    if isinstance(layer, PatchedLayer):
        precision = layer.trimul_precision
        state = "patched" if precision == "tf32" else f"patched, with precision {precision!r}"
        if layer.trimul_limit:
            state += f"; workspace limited to {layer.trimul_limit.text}"
        return f"{state}; residual fused" if layer in FUSED else state
    return "known, and not patched"


def explain_model(model: nn.Module) -> str:
    layers = triangle_layers(model)
    lines = [f"{label_of(name, layer)}: {state_of(name, layer)}" for name, layer in layers.items()]
    if patched := [layer for layer in layers.values() if isinstance(layer, PatchedLayer)]:
        fused = sum(layer in FUSED for layer in patched)
        lines.append(f"The residual has been fused in {fused} of {len(patched)}, in the eager calls so far")
    return "\n".join(lines) or f"{type(model).__name__} has no triangle multiplicative update"
