"""Patching a model's triangle updates in place, by changing each layer's class.

Each family of hosts has a file, with its class paths, its sublayers' names and its `forward`.
"""

import functools
import warnings
from typing import Any

from torch import nn

from trimul.functional import is_ieee
from trimul.hosts.layer import PatchedLayer
from trimul.hosts.recognise import HOSTS, host_of, is_ours, path_of, reason_to_leave_out, replacement_for
from trimul.hosts.survey import check_layer, describe_left_out, label_of, modules_of, triangle_layers
from trimul.hosts.wrappers import set_inner_class


@functools.cache
def patched_class(host: type, ieee: bool, *mixins: type) -> Any:
    replacement = replacement_for(host)
    if replacement is None:
        raise TypeError(f"{path_of(host)}, as installed here, is not a layer that trimul knows")
    # The host's name is kept, since wrapping policies and hooks look layers up by it.
    members = {"trimul_host": host, "trimul_ieee": ieee, "trimul_mixins": mixins}
    return type(host.__name__, (*mixins, PicklesAsPatched, replacement, host), members)


class PicklesAsPatched:
    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return new_layer, (self.trimul_host, self.trimul_ieee), self.__getstate__()


def new_layer(host: type, ieee: bool) -> Any:
    """An empty patched layer. Pickles of patched models refer to this function by name: do not move it."""
    return object.__new__(patched_class(host, ieee))


def patch(model: nn.Module, *, precision: str | None = None) -> int:
    """Run every triangle multiplicative update in `model` on trimul's kernels, and return how many there are.

    It knows the layers of Boltz, BoltzGen, OpenFold, OpenFold3, Protenix, OpenDDE, ESMFold and ESMFold2. It
    warns of any other triangle layer, and raises ValueError if it knows none. Parameters and `state_dict`
    stay as they are. If it raises, it has changed nothing.

    A layer's linear layers and norms are read and never called, so one that has an adapter or a hook, or is
    pruned or offloaded, is refused: here, or by the next call if that happens later.
    """
    ieee = is_ieee(precision)
    known, left_out = [], []
    for name, layer in triangle_layers(model).items():
        if is_ours(layer):
            continue
        if reason := reason_to_leave_out(layer):
            left_out.append((label_of(name, layer), reason))
        else:
            check_layer(name, layer)
            known.append(layer)
    remark = f"trimul leaves out {describe_left_out(left_out)}"
    if not known:
        raise ValueError(
            f"model, a {type(model).__name__}, has no triangle multiplicative update that trimul knows; "
            f"expected one from {HOSTS}" + (f". {remark}" if left_out else "")
        )
    if left_out:
        warnings.warn(f"{remark}.", RuntimeWarning, stacklevel=2)
    for layer in known:
        set_inner_class(layer, patched_class(host_of(layer), ieee, *getattr(layer, "trimul_mixins", ())))
    return len(known)


def unpatch(model: nn.Module) -> int:
    """Give every patched layer in `model` its own code back, and return how many there were."""
    patched = [layer for _, layer in modules_of(model) if isinstance(layer, PatchedLayer)]
    for layer in patched:
        set_inner_class(layer, host_of(layer))
    return len(patched)
