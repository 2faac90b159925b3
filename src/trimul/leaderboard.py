"""The entry point of GPU MODE's `trimul` problem."""

import numbers
import operator
from collections.abc import Mapping, Sequence

import torch

from trimul.dispatch.cache import MALFORMED, Plan, find_plan
from trimul.dispatch.checks import check_fit, check_floats, check_mask, check_sizes, check_weight
from trimul.dispatch.decision import decide_forward
from trimul.dispatch.plans import plan_forward, warn_once
from trimul.naive import naive_update
from trimul.problem.sizes import Variant
from trimul.problem.weights import Weights

Data = tuple[torch.Tensor, torch.Tensor | None, Mapping[str, torch.Tensor], Mapping[str, int]]

KEYS = {
    "norm_weight": "norm.weight",
    "norm_bias": "norm.bias",
    "left": "left_proj.weight",
    "left_gate": "left_gate.weight",
    "right": "right_proj.weight",
    "right_gate": "right_gate.weight",
    "out_gate": "out_gate.weight",
    "out_norm_weight": "to_out_norm.weight",
    "out_norm_bias": "to_out_norm.bias",
    "out": "to_out.weight",
}
"""What the leaderboard calls each field of `Weights`. It has no linear biases."""
SHAPES: dict[str, tuple[str, ...]] = dict.fromkeys(KEYS.values(), ("hidden_dim", "dim"))
SHAPES |= {"norm.weight": ("dim",), "norm.bias": ("dim",), "to_out.weight": ("dim", "hidden_dim")}
SHAPES |= {"to_out_norm.weight": ("hidden_dim",), "to_out_norm.bias": ("hidden_dim",)}
NO_BIASES = tuple(Weights._field_defaults.values())
in_order = operator.itemgetter(*(KEYS[field] for field in Weights._fields if field in KEYS))


def custom_kernel(data: Data) -> torch.Tensor:
    """The outgoing triangle multiplicative update of `(x, mask, weights, config)`, as a new float32 tensor.

    x is [batch, N, N, dim]. The mask is None or broadcasts to [batch, N, N]. Raises TypeError or ValueError
    for anything else, before any kernel is launched.
    """
    try:
        x, mask, named, config = data
        weights = in_order(named)
        dim, hidden = config["dim"], config["hidden_dim"]
        plan = find_plan((dim, hidden, type(dim), type(hidden)), (x, mask, *weights), plan_leaderboard, data)
    except MALFORMED:
        check_data(data)  # It says what is wrong, if the data is to blame.
        raise
    return plan(x, mask, weights + NO_BIASES)


def plan_leaderboard(data: Data) -> Plan:
    """Run once for each signature of the tensors: check, decide which kernels, and list their launches."""
    check_data(data)
    x, mask, named, _ = data
    weights = Weights(*in_order(named))
    decision = decide_forward(x, mask, weights, Variant())
    if decision.surprising:
        warn_once(f"is using {decision.summary}", 4)  # at the call of custom_kernel
    return plan_forward(decision, x, mask, weights)


def leaderboard_update(
    x: torch.Tensor, mask: torch.Tensor | None, named: Mapping[str, torch.Tensor]
) -> torch.Tensor:
    """The same in plain PyTorch and in x's dtype, to check against."""
    return naive_update(x, mask, Weights(*in_order(named)), Variant())


def check_data(data: Data) -> None:
    if not isinstance(data, Sequence) or len(data) != 4:
        got = f"has {len(data)} items" if isinstance(data, Sequence) else f"is {type(data).__name__}"
        raise TypeError(f"data {got}; expected the tuple (x, mask, weights, config)")
    x, mask, weights, config = data
    if check_floats("x", x).dim() != 4:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected [batch, N, N, dim]")
    for name, mapping, keys in (("weights", weights, SHAPES), ("config", config, ("dim", "hidden_dim"))):
        if not isinstance(mapping, Mapping):
            raise TypeError(f"{name} is {type(mapping).__name__}; expected a dict")
        if missing := [key for key in keys if key not in mapping]:
            raise ValueError(f"{name} lacks {', '.join(map(repr, missing))}; expected all of {list(keys)}")
    given = {key: check_floats(f"weights[{key!r}]", weights[key]) for key in SHAPES}
    for key in ("dim", "hidden_dim"):  # Blame the config if the weights agree among themselves.
        if not isinstance(config[key], numbers.Integral):
            raise TypeError(f"config[{key!r}] is {config[key]!r}; expected an int")
        heights = {given[name].shape[:1] for name, sizes in SHAPES.items() if sizes[0] == key}
        if len(heights) == 1 and (height := heights.pop()) and height[0] != config[key]:
            raise ValueError(f"config[{key!r}] is {config[key]}; expected {height[0]}, as in the weights")
    check_fit(x, config["dim"], list(given.values()))
    check_sizes(x, config["hidden_dim"], "config['hidden_dim']")
    check_mask(mask, x)
    for key, sizes in SHAPES.items():
        check_weight(f"weights[{key!r}]", weights[key], [config[size] for size in sizes], x.device)
