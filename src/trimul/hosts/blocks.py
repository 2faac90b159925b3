"""Whether the block that is calling a layer does nothing with the update but drop some out and add it."""

import inspect
from types import FrameType, FunctionType
from typing import Any

from torch import nn

from trimul.hosts.callers import CALL, module_running
from trimul.hosts.routes import Helper, HelperCall, Reference, read_helper, sites_at
from trimul.runtime.compat import calls_only_forward


def is_added_at_once(layer: nn.Module) -> bool:
    """For the call of this layer that is under way."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("trimul."):
        frame = frame.f_back
    return is_added_by_caller(layer, frame, of_layer=True)


def is_added_by_caller(layer: nn.Module, inner: FrameType | None, of_layer: bool) -> bool:
    """`inner` is the frame that called the layer's `forward`.

    With any hook or wrapper, that is not the frame just inside nn.Module's `__call__`.
    """
    call = inner and inner.f_back
    if call is None or call.f_code is not CALL or (frame := call.f_back) is None:
        return False
    sites = sites_at(frame.f_code, frame.f_lineno, of_layer)
    if not sites or (block := module_running(frame)) is None:
        return False
    routes = [site.route for site in sites if getattr(block, site.layer, None) is layer]
    for hop in routes[0] if len(routes) == 1 else ():
        if isinstance(hop, HelperCall):
            helper = find_helper(hop, block, frame.f_globals)
            if helper is None or helper.adds:
                return helper is not None
        else:
            return hop == "added" or is_added_by_caller(block, frame.f_back, of_layer=False)
    return False


def look_up(reference: Reference, owner: object, names: dict[str, Any]) -> Any:
    """What it refers to, or NotImplemented."""
    if reference.of_self:
        return getattr(owner, reference.name, NotImplemented)
    return names.get(reference.name, NotImplemented)


def find_helper(call: HelperCall, block: nn.Module, names: dict[str, Any]) -> Helper | None:
    """None unless it is a plain function or module that, as it is now set, does only what a helper may."""
    function = module = look_up(call.helper, block, names)
    skipped = 0  # parameters
    if isinstance(module, nn.Module) and calls_only_forward(module):
        function = type(module).forward
        skipped = 1
    if not isinstance(function, FunctionType):
        return None
    helper = read_helper(
        function.__code__, call.update + skipped, None if call.x is None else call.x + skipped
    )
    if helper and all(look_up(switch, module, function.__globals__) is False for switch in helper.switches):
        return helper
    return None
