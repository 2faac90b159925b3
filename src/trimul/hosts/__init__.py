"""Patching a model's triangle updates in place, by changing each layer's class.

Each family of hosts has a file, with its class paths, its sublayers' names and its `forward`.
"""

import warnings

from torch import nn

from trimul.functional import parse_precision
from trimul.hosts.classes import new_layer, patched_class
from trimul.hosts.layer import PatchedLayer
from trimul.hosts.recognise import HOSTS, host_of, is_ours, reason_to_leave_out
from trimul.hosts.survey import check_layer, describe_left_out, label_of, modules_of, triangle_layers
from trimul.hosts.wrappers import set_inner_class
from trimul.runtime.limit import parse_limit

__all__ = ["new_layer", "patch", "unpatch"]


def patch(model: nn.Module, *, precision: str | None = None, max_workspace: str | int | None = None) -> int:
    """Run every triangle multiplicative update in `model` on trimul's kernels, and return how many there are.

    It knows the layers of Boltz, BoltzGen, OpenFold, OpenFold3, Protenix, OpenDDE, ESMFold and ESMFold2, and
    first tries each one's own `forward` against the formula. It warns of any other triangle layer, and raises
    ValueError if it can take none. Parameters and `state_dict` stay as they are. If it raises, it has changed
    nothing. `precision` is the function's.

    `max_workspace` limits what a call without gradients allocates beyond its input and its result: a size
    such as "8GB", a multiple of the pair representation such as "1.5x", or an int of bytes. A layer that
    cannot meet it takes the least that works, with a warning. With or without it, such a call that runs out
    of memory tries again in less.

    A layer's linear layers and norms are read and never called, so one that has an adapter or a hook, or is
    pruned or offloaded, is refused: here, or by the next call if that happens later.
    """
    accuracy = parse_precision(precision)
    limit = parse_limit(max_workspace)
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
        mixins = getattr(layer, "trimul_mixins", ())
        set_inner_class(layer, patched_class(host_of(layer), accuracy, limit, *mixins, tried=True))
    return len(known)


def unpatch(model: nn.Module) -> int:
    """Give every patched layer in `model` its own code back, and return how many there were."""
    patched = [layer for _, layer in modules_of(model) if isinstance(layer, PatchedLayer)]
    for layer in patched:
        set_inner_class(layer, host_of(layer))
    return len(patched)
