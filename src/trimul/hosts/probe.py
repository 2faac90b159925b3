"""Trying a host's own `forward` against its replacement, on a few positions with random weights.

A class's path says only which replacement to try: forks keep the path, and programs assign to the class. The
trial runs on twins of the layer, on the CPU, and its verdict serves all layers of the same code and options.
"""

import contextlib
import inspect
import itertools
import random
import warnings
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import nn

from trimul.hosts.layer import PatchedLayer
from trimul.hosts.sublayers import Sublayers, known_base, unbundled
from trimul.naive import naive_update
from trimul.problem.sizes import Variant
from trimul.problem.weights import Mask, Weights
from trimul.runtime.threads import unobserved

BATCH = 2
N = 3
EPS = 1.0  # So large that the output norm cannot hide a product on another scale.
NOT_OPTIONS = {*vars(nn.Module()), "weight", "bias", "forward", "_old_forward", "_hf_hook"}
"""A module's attributes that a twin does not take: torch's own, and what accelerate adds."""
VERDICTS: dict[Hashable, str] = {}


def difference(layer: nn.Module, host: type, replacement: type[PatchedLayer]) -> str:
    """How the layer's own code differs from the replacement, if it does. Its sublayers must be plain."""
    key = fingerprint(layer, host), *(fingerprint(part, type(part)) for part in layer.children())
    if key not in VERDICTS:
        with random_state_kept(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            VERDICTS[key] = unobserved(try_host, layer, host, replacement)
    return VERDICTS[key]


def options_of_module(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in NOT_OPTIONS}


def fingerprint(module: nn.Module, kind: type) -> Hashable:
    """Its attributes, its classes' members, and the globals that their functions name."""
    classes = [base for base in kind.__mro__ if base not in nn.Module.__mro__]
    members = [member for base in classes for member in vars(base).values()]
    functions = filter(inspect.isfunction, members)
    named = [function.__globals__.get(name) for function in functions for name in function.__code__.co_names]
    options = options_of_module(module)
    return kind, *options, *map(identity, (*options.values(), *members, *named))


def identity(value: object) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(identity, value))
    return value if isinstance(value, int | float | str) or inspect.isfunction(value) else id(value)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """A fork's `forward` may draw from any of these."""
    pythons = random.getstate()
    numpys = numpy.random.get_state()
    torchs = unobserved(torch.get_rng_state)
    try:
        yield
    finally:
        random.setstate(pythons)
        numpy.random.set_state(numpys)
        unobserved(torch.set_rng_state, torchs)


class Unhooked:
    """A sublayer's twin. Calling it goes straight to `forward`, past any global hooks."""

    def __init__(self, twin: nn.Module) -> None:
        self.twin = twin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.twin.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.twin, name)


def twin_of(module: nn.Module, kind: type, **changes: Any) -> Any:
    twin: Any = object.__new__(kind)
    nn.Module.__init__(twin)
    vars(twin).update(options_of_module(module), **changes)  # No registration hook hears of these.
    return twin


class Trial:
    """One set of random weights, in twins of a layer's sublayers and as the formula takes them."""

    def __init__(self, layer: nn.Module, names: Sublayers) -> None:
        self.generator = torch.Generator().manual_seed(0)
        out: Any = layer.get_submodule(names.out)
        self.dim: int = out.out_features
        hidden: int = out.in_features
        self.parts = {name: twin_of(part, type(part)) for name, part in layer.named_children()}
        fields: dict[str, Any] = dict.fromkeys(Weights._fields)
        for field in "left", "left_gate", "right", "right_gate", "out_gate", "out":
            if name := getattr(names, field):
                part: Any = layer.get_submodule(name)
                fields[field] = self.normal(part.out_features, part.in_features) / part.in_features**0.5
                fields[f"{field}_bias"] = self.bias_like(part, part.out_features)
                kind = known_base(type(part), names.linears)
                self.parts[name] = twin_of(part, kind, weight=fields[field], bias=fields[f"{field}_bias"])
        for field, width in ("norm", self.dim), ("out_norm", hidden):
            part = layer.get_submodule(name := getattr(names, field))
            weight = fields[f"{field}_weight"] = self.normal(width)
            bias = fields[f"{field}_bias"] = self.bias_like(part, width)
            kind = known_base(type(part), names.norms)
            kind = nn.LayerNorm if kind.__name__ in names.gpu_only else kind
            self.parts[name] = twin_of(
                part, kind, weight=weight, bias=bias, eps=EPS, normalized_shape=(width,)
            )
        self.weights = Weights(**fields) if names.left_gate else unbundled(Weights(**fields))

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def bias_like(self, part: nn.Module, width: int) -> torch.Tensor | None:
        return None if getattr(part, "bias", None) is None else self.normal(width)

    def tolerance(self) -> float:
        """A global setting can make the CPU multiply float32 in bfloat16."""
        rows = self.normal(BATCH * N * N, self.dim)
        matrix = self.weights.left.T
        return 1e-4 + 20 * distance(rows @ matrix, rows.double() @ matrix.double())

    def update(self, x: torch.Tensor, mask: Mask, incoming: bool, add: bool = False) -> torch.Tensor:
        update = naive_update(x, mask, self.weights, Variant(incoming, gate_last=True, eps=EPS))
        return x.add_(update) if add else update

    def host_twin(self, layer: nn.Module, host: type, training: bool) -> Any:
        for part in self.parts.values():
            part.training = training
        return twin_of(
            layer, host, training=training, **{name: Unhooked(p) for name, p in self.parts.items()}
        )

    def replacement_twin(self, layer: nn.Module, replacement: type[PatchedLayer]) -> Any:
        twin = replacement()
        vars(twin).update(options_of_module(layer), trimul_update=self.update)
        return twin


def distance(got: torch.Tensor, expected: torch.Tensor) -> float:
    return float((got - expected).norm() / expected.norm())


def try_host(layer: nn.Module, host: Any, replacement: type[PatchedLayer]) -> str:
    try:
        with torch.no_grad():
            return "" if computes_alike(layer, host, replacement) else "it computes another formula"
    except Exception as error:  # It is anybody's code.
        return f"its forward could not be tried against the formula ({type(error).__name__}: {error})"


def computes_alike(layer: nn.Module, host: Any, replacement: type[PatchedLayer]) -> bool:
    """In training and in eval: the same result, the same x afterwards, and whether the result is x."""
    trial = Trial(layer, replacement.trimul_sublayers)
    ours = trial.replacement_twin(layer, replacement)
    tolerance = trial.tolerance()
    x = trial.normal(BATCH, N, N, trial.dim)
    mask = trial.normal(BATCH, N, N).sigmoid()
    _self, _x, mask_parameter, *others = inspect.signature(host.forward).parameters.values()
    taken = {parameter.name for parameter in others}
    calls: list[tuple[tuple[torch.Tensor, ...], Mapping[str, Any]]] = [
        ((mask,), options) for options in replacement.trimul_trials if options.keys() <= taken
    ]
    if mask_parameter.default is not inspect.Parameter.empty:
        calls.append(((), {}))
    for training, (masks, options) in itertools.product((False, True), calls):
        our_x = x.clone()
        their_x = x.clone()
        expected = ours.forward(our_x, *masks, **options)
        got = host.forward(
            trial.host_twin(layer, host, training), their_x, *map(torch.clone, masks), **options
        )
        if got.shape != expected.shape or (got is their_x) != (expected is our_x):
            return False
        if not (distance(got, expected) <= tolerance and distance(their_x, our_x) <= tolerance):
            return False
    return True
