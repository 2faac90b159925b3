"""Which layers are known, and why another triangle layer is left out.

A layer is known by where its `forward` was defined, so no host is imported.
"""

import functools
import inspect
import re
from typing import Any

from torch import nn

from trimul.hosts import boltz, esmfold2, openfold, openfold3, protenix
from trimul.hosts.layer import PatchedLayer
from trimul.hosts.probe import follows_formula
from trimul.hosts.wrappers import inner_class

FAMILIES = boltz, esmfold2, openfold, openfold3, protenix
REPLACEMENTS = {path: choices for family in FAMILIES for path, choices in family.REPLACEMENTS.items()}
HOSTS = "Boltz, BoltzGen, OpenFold, OpenFold3, Protenix, OpenDDE, ESMFold or ESMFold2"
OUR_MODULE = "trimul.module.TriangleMultiplication"
TRIANGLE_NAME = re.compile(r"Tri(angle|angular)?_?[Mm]ul|Triang(le|ular)Update")
UNKNOWN = "trimul does not know its class"


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def host_of(layer: nn.Module) -> type:
    """Its class, were it neither patched nor sharded."""
    kind = inner_class(type(layer))
    return getattr(kind, "trimul_host", kind)


def forward_owner(host: type) -> type:
    return next(base for base in host.__mro__ if "forward" in vars(base))


def overridden_helpers(host: type) -> list[str]:
    """Methods that the inherited `forward` may call, and that a subclass has changed."""
    owner = forward_owner(host)
    helpers = (name for name, _ in inspect.getmembers(owner, inspect.isfunction) if name.startswith("_"))
    return [h for h in helpers if not hasattr(nn.Module, h) and getattr(host, h) is not getattr(owner, h)]


def arguments_of(kind: Any) -> set[str]:
    return set(inspect.signature(kind.forward).parameters)


@functools.lru_cache(maxsize=1024)
def replacement_for(host: type) -> type[PatchedLayer] | None:
    choices = REPLACEMENTS.get(path_of(forward_owner(host)), [])
    if not choices or overridden_helpers(host):
        return None
    return next((choice for choice in choices if arguments_of(host) <= arguments_of(choice)), None)


def is_ours(layer: nn.Module) -> bool:
    return any(path_of(base) == OUR_MODULE for base in type(layer).__mro__)


def is_triangle_layer(layer: nn.Module) -> bool:
    """Going by its name, whether or not it is known. Of nested ones, the innermost is the layer."""

    def is_named_so(module: nn.Module) -> bool:
        return any(TRIANGLE_NAME.search(base.__name__) for base in type(module).__mro__)

    if not is_named_so(layer):
        return False
    holder = any(is_named_so(part) for part in layer.modules() if part is not layer)
    return not holder or bool(esmfold2.bypass(layer))


def reason_to_leave_out(layer: nn.Module) -> str:
    """Why a triangle layer's own code may compute something other than ours. Empty if it is the same."""
    host = host_of(layer)
    replacement = replacement_for(host)
    if replacement is not None:
        return difference_of_copy(layer, host, replacement) if replacement.trimul_vendored else ""
    if choices := REPLACEMENTS.get(path_of(forward_owner(host))):
        if helpers := overridden_helpers(host):
            return f"it has its own {', '.join(helpers)}"
        extra = sorted(arguments_of(host) - arguments_of(choices[-1]))
        return f"its forward takes {', '.join(extra)}, which trimul does not know"
    if any(path_of(base) in REPLACEMENTS for base in host.__mro__):
        return "it has its own forward"
    return esmfold2.bypass(layer) or UNKNOWN


def difference_of_copy(layer: nn.Module, host: type, replacement: type[PatchedLayer]) -> str:
    names = replacement.trimul_sublayers
    if extra := {name.split(".")[0] for name, _ in layer.named_parameters()} - set(names.roles()):
        return f"it has {', '.join(sorted(extra))}, which the formula has not"
    try:
        return "" if follows_formula(layer, host, names) else "it computes another formula"
    except Exception as error:  # It is anybody's code.
        return f"its forward could not be tried against the formula ({type(error).__name__}: {error})"
