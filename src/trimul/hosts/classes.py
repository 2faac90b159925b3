"""The class that a patched layer gets, which hands a call back to the host's own code when it has to."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from trimul.dispatch.call import Accuracy
from trimul.dispatch.notices import warn_at_users_line
from trimul.hosts.layer import PatchedLayer, in_backward_pass
from trimul.hosts.probe import is_named_by
from trimul.hosts.recognise import can_be_tried, path_of, reason_to_leave_out, replacement_for
from trimul.hosts.twins import NOT_OPTIONS
from trimul.hosts.wrappers import inner_class, set_inner_class
from trimul.runtime.compat import constant_when_traced
from trimul.runtime.limit import Limit, parse_limit

Forward = Callable[..., Any]

DECLINED: weakref.WeakSet[Any] = weakref.WeakSet()
"""The layers whose last call took the host's code. Checkpointing must repeat a call just as it ran."""


class Patched:
    """Mixed in ahead of a replacement."""

    trimul_tried: ClassVar[Forward | None]
    """The host's `forward` that passed its trial, or None if the trial is still to come."""
    trimul_refusals: ClassVar[tuple[type[Exception], ...]] = (NotImplementedError,)
    """After these, which are raised before anything has changed, the host's own code takes the call."""

    def trimul_decline(self, reason: str) -> None:
        warn_at_users_line(f"is using the model's own code, because {reason}")

    def trimul_count_declined(self) -> None:
        """It hears of each eager call that the host's own code takes."""

    def trimul_serve(self, ours: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return ours(self, *args, **kwargs)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        self.trimul_host.__setattr__(self, name, value)
        if name in NOT_OPTIONS or name == "__class__" or torch.compiler.is_dynamo_compiling():
            return
        if getattr(self, "trimul_tried", None) and is_named_by(self.trimul_host, name):
            try_again(self)

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        limit = (self.trimul_limit.text,) if self.trimul_limit else ()
        return new_layer, (self.trimul_host, self.trimul_precision, *limit), self.__getstate__()

    def __setstate__(self: Any, state: Any) -> None:
        self.trimul_host.__setstate__(self, state)
        if isinstance(self, PatchedLayer):
            try_again(self)  # The host that is installed here may be another than the one that was saved.


def new_layer(host: type, precision: Accuracy | bool, max_workspace: str | None = None) -> Any:
    """An empty patched layer. Pickles of format 1 give a bool, which says whether it is "ieee"."""
    if isinstance(precision, bool):
        precision = "ieee" if precision else "tf32"
    return object.__new__(patched_class(host, precision, parse_limit(max_workspace), tried=False))


new_layer.__module__ = "trimul.hosts"  # Pickles of patched models know it by that name.


def patched_class(host: Any, precision: Accuracy, limit: Limit | None, *mixins: type, tried: bool) -> Any:
    replacement: Any = replacement_for(host)
    if replacement is None:
        raise TypeError(f"{path_of(host)}, as installed here, is not a layer that trimul knows")
    return build_class(host, replacement, precision, limit, mixins, host.forward if tried else None)


@functools.cache
def build_class(
    host: Any,
    replacement: Any,
    precision: Accuracy,
    limit: Limit | None,
    mixins: tuple[type, ...],
    tried: Forward | None,
) -> type:
    members = {
        # Wrapping policies, hooks and other libraries' kernels look layers up by these names.
        "__module__": host.__module__,
        "__qualname__": host.__qualname__,
        "forward": guarded(replacement.forward),
        "trimul_host": host,
        "trimul_precision": precision,
        "trimul_limit": limit,
        "trimul_mixins": mixins,
        "trimul_tried": tried and staticmethod(tried),
    }
    return type(host.__name__, (*mixins, Patched, replacement, host), members)


@constant_when_traced
def decline_compiled() -> None:
    warn_at_users_line("is using the model's own code for some compiled calls; an eager call would say why")


def guarded(ours: Forward) -> Forward:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        theirs = self.trimul_host.forward
        eager = not torch.compiler.is_dynamo_compiling()
        if theirs is not self.trimul_tried:
            if not eager:
                decline_compiled()
                return theirs(self, *args, **kwargs)
            if try_again(self):
                kind: Any = inner_class(type(self))
                return kind.forward(self, *args, **kwargs)
        if eager and DECLINED and self in DECLINED:
            if in_backward_pass():
                self.trimul_count_declined()
                return theirs(self, *args, **kwargs)
            DECLINED.discard(self)
        try:
            return self.trimul_serve(ours, args, kwargs)
        except self.trimul_refusals as refusal:
            if eager:
                DECLINED.add(self)
                self.trimul_count_declined()
                self.trimul_decline(str(refusal))
            else:
                decline_compiled()
        return theirs(self, *args, **kwargs)

    return functools.wraps(ours)(forward)


def try_again(layer: Any) -> bool:
    """Give it the class that the host's present code deserves. False if a call would refuse its sublayers."""
    host = layer.trimul_host
    if reason := reason_to_leave_out(layer):
        layer.trimul_decline(reason)
        set_inner_class(layer, host)
        return True
    if not can_be_tried(layer):
        return False
    kind = patched_class(host, layer.trimul_precision, layer.trimul_limit, *layer.trimul_mixins, tried=True)
    set_inner_class(layer, kind)
    return True
