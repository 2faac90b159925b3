"""Changing a layer's class beneath what accelerate and FSDP put around it."""

from types import MethodType
from typing import Any

from torch import nn

ACCELERATE = "accelerate.hooks"


def is_own_forward(module: nn.Module, function: object) -> bool:
    return (
        isinstance(function, MethodType)
        and function.__self__ is module
        and function.__func__ is type(module).forward
    )


def is_replaced(module: nn.Module) -> bool:
    """Whether a call goes to something other than its class's `forward`.

    accelerate's hooks come back to that, as `_old_forward`, and leave it on the instance when removed.
    """
    attributes = vars(module)
    if "forward" not in attributes:
        return False
    forward = attributes["forward"]
    if getattr(getattr(forward, "func", None), "__module__", None) == ACCELERATE:
        forward = attributes.get("_old_forward")
    return not is_own_forward(module, forward)


def accelerate_hooks(module: nn.Module) -> list[Any]:
    def flatten(hook: Any) -> list[Any]:
        return [leaf for part in hook.hooks for leaf in flatten(part)] if hasattr(hook, "hooks") else [hook]

    return flatten(module._hf_hook) if "_hf_hook" in vars(module) else []


def is_offloaded(module: nn.Module) -> bool:
    """Whether accelerate gives it its weights only for the length of a call."""
    return any(getattr(hook, "offload", False) for hook in accelerate_hooks(module))


def is_only_placed(module: nn.Module) -> bool:
    """Whether all that wraps it just moves its input to a device where its weights stay."""
    placing = all(type(hook).__name__ == "AlignDevicesHook" for hook in accelerate_hooks(module))
    return placing and not is_offloaded(module) and not is_replaced(module)


def inner_class(kind: type) -> type:
    """The class itself, or the one beneath the subclasses that FSDP and the like make up at run time."""
    patched = next((base for base in kind.__mro__ if "trimul_host" in vars(base)), None)
    if patched is not None:
        return patched
    made_up = len(kind.__bases__) == 2 and kind.__bases__[0].__module__.startswith("torch.distributed.")
    return inner_class(kind.__bases__[1]) if made_up else kind


def rebased(kind: type, old: type, new: type) -> type:
    """`kind`, with `new` in place of its ancestor `old`."""
    if kind is old:
        return new
    if not issubclass(kind, old):
        return kind
    bases: tuple[Any, ...] = tuple(rebased(base, old, new) for base in kind.__bases__)
    for sibling in bases[-1].__subclasses__():  # One class serves every layer, and unpatching finds FSDP's.
        if (sibling.__name__, sibling.__bases__) == (kind.__name__, bases):
            return sibling
    return type(kind.__name__, bases, dict(vars(kind)))


def set_inner_class(layer: nn.Module, new: type) -> None:
    held = [name for name in ("forward", "_old_forward") if is_own_forward(layer, vars(layer).get(name))]
    layer.__class__ = rebased(type(layer), inner_class(type(layer)), new)
    for name in held:
        vars(layer)[name] = MethodType(type(layer).forward, layer)
