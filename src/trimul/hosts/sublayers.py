"""Reading the weights of a layer's sublayers. The kernels never call those, so each must be a plain one."""

from typing import Any, NamedTuple

import torch

from trimul.hosts.wrappers import is_offloaded, is_only_placed
from trimul.problem.weights import Weights
from trimul.runtime.compat import constant_when_traced, look_inside


class Role(NamedTuple):
    """The classes that compute just what their weights say."""

    name: str
    classes: frozenset[tuple[str, str]]  # by module and name, so that no host is imported

    def including(self, *paths: str) -> "Role":
        more = {(module, name) for module, _, name in (path.rpartition(".") for path in paths)}
        return Role(self.name, self.classes | more)


LINEAR = Role("Linear", frozenset()).including("torch.nn.modules.linear.Linear")
NORM = Role("LayerNorm", frozenset()).including("torch.nn.modules.normalization.LayerNorm")


PLAIN_TYPES = (torch.nn.Parameter, type(None), torch.Tensor)
TRANSPARENT_TENSORS = ("Tensor", "TensorBase", "Parameter", "FakeTensor", "FunctionalTensor", "DTensor")
"""Those of torch's own classes whose operators give what their values say."""


class Sublayers(NamedTuple):
    """What a layer calls each of its sublayers, and the classes that they may have."""

    norm: str
    left: str
    out_gate: str
    out_norm: str
    out: str
    left_gate: str | None = None  # Without it, the second half of left's rows are the gates.
    right: str | None = None  # Without these two, left and its gate hold right's rows too.
    right_gate: str | None = None
    linears: Role = LINEAR
    norms: Role = NORM
    activation: str | None = None  # a module for the sigmoid, which a fork need not have
    gpu_only: tuple[str, ...] = ()  # the names of those norms' classes that cannot run on a CPU

    def roles(self) -> dict[str, Role]:
        linears = self.left, self.left_gate, self.right, self.right_gate, self.out_gate, self.out
        norms = dict.fromkeys((self.norm, self.out_norm), self.norms)
        return norms | dict.fromkeys(filter(None, linears), self.linears)


def read_sublayer(layer: Any, name: str, role: Role, path: str = "") -> tuple[Any, Any]:
    """Its weight, and its bias or None. `path` is what comes before its name in an error."""
    try:
        part, stored, hooked = look_inside(layer, name)
    except (KeyError, AttributeError):
        raise TypeError(f"sublayer '{path}{name}' is missing; expected a plain {role.name}") from None
    kind = type(part)
    known = (kind.__module__, kind.__name__) in role.classes
    if not known and not inherits_forward(kind, role):
        raise TypeError(
            f"sublayer '{path}{name}' is a {kind.__module__}.{kind.__name__}; expected a plain {role.name}, "
            "since trimul reads its weights and never calls it. Merge any adapter first"
        )
    if hooked or ("forward" in part.__dict__ and not is_only_placed(part)):
        raise interference(layer, part, f"{path}{name}", role)
    if known and "weight" in stored and "bias" in stored:
        return stored["weight"], stored["bias"]
    return part.weight, getattr(part, "bias", None)


def inherits_forward(kind: Any, role: Role) -> bool:
    """As the class of a parametrised sublayer does."""
    return any(
        (base.__module__, base.__name__) in role.classes and base.forward is kind.forward
        for base in kind.__mro__
    )


def known_base(kind: type, role: Role) -> type:
    return next(base for base in kind.__mro__ if (base.__module__, base.__name__) in role.classes)


def interference(layer: Any, part: Any, name: str, role: Role) -> ValueError:
    if is_offloaded(part):
        return ValueError(
            f"sublayer '{name}' is offloaded, and gets its weights only when called, which trimul never "
            "does. Load the model with a device_map that keeps this layer on a device, or give accelerate "
            f"preload_module_classes=[{type(layer).__name__!r}]"
        )
    return ValueError(
        f"sublayer '{name}' is hooked, pruned or wrapped; expected a plain {role.name}, since trimul reads "
        "its weights and never calls it. Hook or shard the whole layer, or make pruning permanent"
    )


def read_eps(layer: Any, names: Sublayers) -> float:
    first, second = look_inside(layer, names.norm)[0].eps, look_inside(layer, names.out_norm)[0].eps
    if first != second:
        raise ValueError(f"the layer's norms have eps {first} and {second}; expected the same")
    return first


def read_weights(layer: Any, names: Sublayers) -> Weights:
    linears, norms = names.linears, names.norms
    norm_weight, norm_bias = read_sublayer(layer, names.norm, norms)
    left, left_bias = read_sublayer(layer, names.left, linears)
    left_gate: Any = None  # until `unbundled` gives it
    left_gate_bias = None
    if names.left_gate is not None:
        left_gate, left_gate_bias = read_sublayer(layer, names.left_gate, linears)
    if names.right is None or names.right_gate is None:
        right = right_bias = right_gate = right_gate_bias = None
    else:
        right, right_bias = read_sublayer(layer, names.right, linears)
        right_gate, right_gate_bias = read_sublayer(layer, names.right_gate, linears)
    out_gate, out_gate_bias = read_sublayer(layer, names.out_gate, linears)
    out_norm_weight, out_norm_bias = read_sublayer(layer, names.out_norm, norms)
    out, out_bias = read_sublayer(layer, names.out, linears)
    # Each variable has its field's name. Sixteen keywords would slow every call.
    return Weights(
        norm_weight,
        norm_bias,
        left,
        left_gate,
        right,
        right_gate,
        out_gate,
        out_norm_weight,
        out_norm_bias,
        out,
        left_bias,
        left_gate_bias,
        right_bias,
        right_gate_bias,
        out_gate_bias,
        out_bias,
    )


def unbundled(weights: Weights) -> Weights:
    """For a layer whose `left` holds the gates too. These are views."""
    left, left_gate = weights.left.chunk(2)
    left_bias, left_gate_bias = (None, None) if weights.left_bias is None else weights.left_bias.chunk(2)
    return weights._replace(
        left=left, left_gate=left_gate, left_bias=left_bias, left_gate_bias=left_gate_bias
    )


def check_plain(weights: Weights) -> None:
    for weight in weights:
        if type(weight) not in PLAIN_TYPES and has_own_operators(type(weight)):
            raise NotImplementedError(f"a weight is a {type(weight).__name__}, which has its own operators")


@constant_when_traced
def has_own_operators(kind: type) -> bool:
    """As a quantised tensor does, whose linear layer need not be the product with its values."""
    subclasses = (base for base in kind.__mro__ if base.__name__ not in TRANSPARENT_TENSORS)
    return any(vars(base).keys() & {"__torch_function__", "__torch_dispatch__"} for base in subclasses)


def check_activation(layer: Any, names: Sublayers, path: str = "") -> None:
    if names.activation is None:
        return
    try:
        part, _, hooked = look_inside(layer, names.activation)
    except (KeyError, AttributeError):
        return
    if type(part) is not torch.nn.Sigmoid or hooked:
        state = "hooked" if hooked else f"a {type(part).__name__}"
        raise TypeError(f"sublayer '{path}{names.activation}' is {state}; expected a plain Sigmoid")


def check_sublayers(layer: Any, names: Sublayers, path: str = "") -> None:
    """Refuse what a call would. It computes nothing, since the weights may be sharded between calls."""
    for name, role in names.roles().items():
        if read_sublayer(layer, name, role, path)[0] is None:
            raise TypeError(f"sublayer '{path}{name}' has no weight; expected a {role.name} with one")
    read_eps(layer, names)
    check_activation(layer, names, path)
