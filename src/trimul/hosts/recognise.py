"""Which layers are known, and why another triangle layer is left out.

A layer is known by where its `forward` was defined, so no host is imported. It is then given a trial.
"""

import functools
import inspect
import re
from typing import Any

from torch import nn

from trimul.hosts import boltz, esmfold2, openfold, openfold3, protenix
from trimul.hosts.layer import PatchedLayer
from trimul.hosts.probe import difference
from trimul.hosts.sublayers import Sublayers, check_sublayers
from trimul.hosts.wrappers import inner_class
from trimul.runtime.compat import look_inside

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


def arguments_of(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)


def takes_arguments_as(forward: Any, replacement: Any) -> bool:
    """Whether every call of a host's `forward` means the same to the replacement."""
    ours = arguments_of(replacement.forward)
    theirs = inspect.signature(forward).parameters
    positional = [name for name, parameter in theirs.items() if parameter.kind != parameter.KEYWORD_ONLY]
    return positional == ours[: len(positional)] and theirs.keys() <= set(ours)


def replacement_for(host: Any) -> type[PatchedLayer] | None:
    return replacement_with(host, host.forward) if inspect.isfunction(host.forward) else None


@functools.lru_cache(maxsize=1024)
def replacement_with(host: type, forward: Any) -> type[PatchedLayer] | None:
    """A program may assign another `forward` to the class, so that is part of the key."""
    choices = REPLACEMENTS.get(path_of(forward_owner(host)), [])
    if not choices or overridden_helpers(host):
        return None
    return next((choice for choice in choices if takes_arguments_as(forward, choice)), None)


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
    host: Any = host_of(layer)
    replacement: Any = replacement_for(host)
    if replacement is not None:
        if reason := replacement.trimul_rival() or extra_parts(layer, replacement.trimul_sublayers):
            return reason
        return difference(layer, host, replacement) if can_be_tried(layer) else ""
    choices: Any = REPLACEMENTS.get(path_of(forward_owner(host)))
    if choices and inspect.isfunction(host.forward):
        if helpers := overridden_helpers(host):
            return f"it has its own {', '.join(helpers)}"
        if extra := sorted(set(arguments_of(host.forward)) - set(arguments_of(choices[-1].forward))):
            return f"its forward takes {', '.join(extra)}, which trimul does not know"
        return "its forward takes its arguments in another order"
    if any(path_of(base) in REPLACEMENTS for base in host.__mro__):
        return "it has its own forward"
    return esmfold2.bypass(layer) or UNKNOWN


def extra_parts(layer: nn.Module, names: Sublayers) -> str:
    """A trial has no stand-in for other state, and the kernels would skip the hooks of any other sublayer."""
    extra = {name.split(".")[0] for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
    extra |= {
        name for name, part in layer.named_children() if list(part.children()) or look_inside(layer, name)[2]
    }
    if extra := extra - {*names.roles(), names.activation}:
        return f"it has {', '.join(sorted(extra))}, which the formula has not"
    activation = type(dict(layer.named_children()).get(names.activation or "", nn.Sigmoid()))
    return "" if activation is nn.Sigmoid else f"its {names.activation} is a {activation.__name__}"


def can_be_tried(layer: nn.Module) -> bool:
    """For a known layer. If not, every call refuses it."""
    replacement: Any = replacement_for(host_of(layer))
    try:
        check_sublayers(layer, replacement.trimul_sublayers)
    except (TypeError, ValueError):
        return False
    return True
