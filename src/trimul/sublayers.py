"""Reading the weights of a layer's sublayers. The kernels never call those, so each must be a plain one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trimul.problem.weights import Weights


class Role(NamedTuple):
    name: str
    classes: frozenset[tuple[str, str]]  # by module and name, so that no host is imported


LINEAR = Role(
    "Linear",
    frozenset(
        [
            ("torch.nn.modules.linear", "Linear"),
            ("openfold3.core.model.primitives.linear", "Linear"),
            ("protenix.model.triangular.layers", "OpenfoldLinear"),
            ("transformers.models.esm.modeling_esmfold", "EsmFoldLinear"),
        ]
    ),
)
NORM = Role(
    "LayerNorm",
    frozenset(
        [
            ("torch.nn.modules.normalization", "LayerNorm"),
            ("openfold3.core.model.primitives.normalization", "LayerNorm"),
            ("protenix.model.triangular.layers", "OpenFoldLayerNorm"),
            ("protenix.model.layer_norm.layer_norm", "FusedLayerNorm"),
            ("transformers.models.esm.modeling_esmfold", "EsmFoldLayerNorm"),
            ("transformers.models.esmfold2.modeling_esmfold2", "EsmFold2LayerNorm"),
        ]
    ),
)

Names = Sequence[str | None]
"""A layer's names for its norm, left, its gate, right, its gate, output gate, output norm and output.

Right and its gate are None where they share left's sublayers.
"""


def read_sublayer(layer: Any, name: str | None, role: Role, path: str) -> tuple[Any, Any]:
    """Its weight and bias."""
    if name is None:
        return None, None
    # The dictionaries are read directly, since nn.Module's __getattr__ would double the cost of a call.
    part = layer._modules[name]
    kind, stored = type(part), part._parameters
    known = (kind.__module__, kind.__name__) in role.classes
    if not known and not inherits_forward(kind, role):
        raise TypeError(
            f"sublayer '{path}{name}' is a {kind.__module__}.{kind.__name__}; expected a plain {role.name}, "
            "since trimul reads its weights and never calls it. Merge any adapter first"
        )
    if (
        part._forward_pre_hooks
        or part._forward_hooks
        or part._backward_pre_hooks
        or part._backward_hooks
        or "forward" in part.__dict__
    ):
        raise ValueError(
            f"sublayer '{path}{name}' is hooked, pruned or wrapped; expected a plain {role.name}, since "
            "trimul reads its weights and never calls it. Hook the whole layer, or make pruning permanent"
        )
    if known and "weight" in stored and "bias" in stored:
        return stored["weight"], stored["bias"]
    return part.weight, part.bias


def inherits_forward(kind: Any, role: Role) -> bool:
    """As the class of a parametrised sublayer does."""
    return any(
        (base.__module__, base.__name__) in role.classes and base.forward is kind.forward
        for base in kind.__mro__
    )


def read_eps(layer: Any, names: Names) -> float:
    first, second = layer._modules[names[0]].eps, layer._modules[names[6]].eps
    if first != second:
        raise ValueError(f"the layer's norms have eps {first} and {second}; expected the same")
    return first


def read_weights(layer: Any, names: Names, path: str = "") -> Weights:
    """`path` is what comes before a sublayer's name in an error."""
    norm, norm_bias = read_sublayer(layer, names[0], NORM, path)
    left, left_bias = read_sublayer(layer, names[1], LINEAR, path)
    left_gate, left_gate_bias = read_sublayer(layer, names[2], LINEAR, path)
    right, right_bias = read_sublayer(layer, names[3], LINEAR, path)
    right_gate, right_gate_bias = read_sublayer(layer, names[4], LINEAR, path)
    out_gate, out_gate_bias = read_sublayer(layer, names[5], LINEAR, path)
    out_norm, out_norm_bias = read_sublayer(layer, names[6], NORM, path)
    out, out_bias = read_sublayer(layer, names[7], LINEAR, path)
    return Weights(
        norm, norm_bias, left, left_gate, right, right_gate, out_gate, out_norm, out_norm_bias, out,
        left_bias, left_gate_bias, right_bias, right_gate_bias, out_gate_bias, out_bias,
    )  # fmt: skip
