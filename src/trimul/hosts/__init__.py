"""Patching a model's triangle updates in place.

A layer is recognised by where its `forward` was defined, so no host is imported, and a subclass with a
`forward` of its own is left alone. Patching changes the layer's class and nothing else.
"""

import functools
from typing import Any

from torch import nn

from trimul.functional import is_ieee
from trimul.hosts.boltz import BoltzIncoming, BoltzOutgoing
from trimul.hosts.esmfold2 import EsmFold2Layer
from trimul.hosts.layer import PatchedLayer
from trimul.hosts.openfold import EsmFoldLayer, FusedOpenFold3Layer, OpenFold3Layer, ProtenixLayer

BOLTZ = "boltz.model.layers.triangular_mult"
OPENFOLD3 = "openfold3.core.model.layers.triangular_multiplicative_update"
REPLACEMENTS: dict[str, type[PatchedLayer]] = {
    f"{BOLTZ}.TriangleMultiplicationOutgoing": BoltzOutgoing,
    f"{BOLTZ}.TriangleMultiplicationIncoming": BoltzIncoming,
    f"{OPENFOLD3}.TriangleMultiplicativeUpdate": OpenFold3Layer,
    f"{OPENFOLD3}.FusedTriangleMultiplicativeUpdate": FusedOpenFold3Layer,
    "protenix.model.triangular.triangular.TriangleMultiplicativeUpdate": ProtenixLayer,
    "transformers.models.esm.modeling_esmfold.EsmFoldTriangleMultiplicativeUpdate": EsmFoldLayer,
    "transformers.models.esmfold2.modeling_esmfold2.EsmFold2TriangleMultiplicativeUpdate": EsmFold2Layer,
}


def replacement_for(host: type) -> type[PatchedLayer] | None:
    owner = next(base for base in host.__mro__ if "forward" in vars(base))
    return REPLACEMENTS.get(f"{owner.__module__}.{owner.__qualname__}")


@functools.cache
def patched_class(host: type, ieee: bool) -> Any:
    replacement = replacement_for(host)
    assert replacement is not None

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_layer, (host, ieee), layer.__getstate__()

    # The host's name is kept, since wrapping policies and hooks look layers up by it.
    members = {"trimul_host": host, "trimul_ieee": ieee, "__reduce_ex__": reduce}
    return type(host.__name__, (replacement, host), members)


def new_layer(host: type, ieee: bool) -> Any:
    """An empty patched layer. Pickles of patched models refer to this function by name: do not move it."""
    return object.__new__(patched_class(host, ieee))


def layers_of(model: nn.Module) -> list[tuple[str, Any]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}; expected a torch.nn.Module")
    return list(model.named_modules())


def patch(model: nn.Module, *, precision: str | None = None) -> int:
    """Run every triangle multiplicative update in `model` on trimul's kernels, and return how many there are.

    It knows the layers of Boltz, OpenFold3, Protenix, ESMFold and ESMFold2, and raises ValueError if it finds
    none. Parameters and `state_dict` stay as they are. If it raises, it has changed nothing.

    A layer's linear layers and norms are read and never called, so one that has an adapter or a hook, or is
    pruned, is refused: here, or by the next call if that happens later.
    """
    ieee = is_ieee(precision)
    changes = []
    for name, layer in layers_of(model):
        host = layer.trimul_host if isinstance(layer, PatchedLayer) else type(layer)
        if replacement_for(host) is None:
            continue
        if "forward" in vars(layer):
            raise ValueError(f"model's layer {name!r} has had its forward replaced; patch before wrapping it")
        trial = new_layer(host, ieee)
        vars(trial).update(vars(layer))
        trial.trimul_weights(f"{name}." if name else "")  # These refuse what a call would get wrong.
        trial.trimul_eps()
        changes.append((layer, type(trial)))
    if not changes:
        raise ValueError(
            f"model, a {type(model).__name__}, has no triangle multiplicative update that trimul knows; "
            "expected one from Boltz, OpenFold3, Protenix, ESMFold or ESMFold2"
        )
    for layer, patched in changes:
        layer.__class__ = patched
    return len(changes)


def unpatch(model: nn.Module) -> int:
    """Give every patched layer in `model` its own code back, and return how many there were."""
    patched: list[Any] = [layer for _, layer in layers_of(model) if isinstance(layer, PatchedLayer)]
    for layer in patched:
        layer.__class__ = layer.trimul_host
    return len(patched)
