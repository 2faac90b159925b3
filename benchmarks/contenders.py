"""What gets timed: trimul, other submissions and the baselines. A mode's contenders are its field."""

import importlib.util
import itertools
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

import reference
import trimul
from benchmarks.formula import then_summed
from benchmarks.measuring import progress
from benchmarks.model_cases import BASELINES, SLOW_SHARE, Baseline, ModelCase
from benchmarks.saved import OUR_NAMES, OURS, OURS_ALONE, OURS_IN_PLACE, Outcome
from benchmarks.settings import PrivateSettings
from trimul.harness.cases import Input
from trimul.harness.measure import Kernel
from trimul.harness.upload import load_submission

AS_CALLED = " as models call it"

Function = TypeVar("Function")
Update = Callable[..., torch.Tensor]
"""Takes the arguments of `trimul.triangle_multiplicative_update`."""


@dataclass
class Contender(Generic[Function]):
    load: Callable[[], Function]
    budget_share: float = 1.0  # Of the time that each clock allows a contender.
    settings: PrivateSettings = field(default_factory=PrivateSettings)

    @cached_property
    def kernel(self) -> Function:
        """Loaded on first use, which belongs inside `settings.applied()`: an import may change them."""
        return self.load()


ModelField = Mapping[str, Contender[Update]]


def report_failure(name: str, error: BaseException) -> Outcome:
    """The outcome of a contender that raised, for use in the handler. Only a GPU fault ends the run."""
    progress(traceback.format_exc() if name in OUR_NAMES else f"raised {type(error).__name__}: {error}")
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        sys.exit(f"{name} caused a GPU fault, after which this process can run nothing. Leave it out.")
    return Outcome("error", error=type(error).__name__)


def load_compiled() -> Kernel:
    @torch.compile(dynamic=False, fullgraph=True)
    def update(x: torch.Tensor, mask: torch.Tensor, weights: dict[str, torch.Tensor]) -> torch.Tensor:
        with torch.autocast(x.device.type, dtype=torch.float16):
            return reference.formula(x, mask, weights).float()

    def kernel(data: Input) -> torch.Tensor:
        x, mask, weights, _ = data
        return update(x, mask, weights)

    return kernel


def leaderboard_field(
    ours: Path, peers: Sequence[Path], baselines: Sequence[str]
) -> dict[str, Contender[Kernel]]:
    """The contenders by name, ours first. A peer is named after its file, with a number if that is taken."""
    built_in = {}
    if "compile" in baselines:
        built_in["torch.compile fp16"] = Contender(load_compiled, SLOW_SHARE)
    if "reference" in baselines:
        built_in["PyTorch reference"] = Contender(lambda: reference.ref_kernel, SLOW_SHARE)

    files = {OURS: Contender(partial(load_submission, ours))}
    for path in peers:
        names = itertools.chain([path.stem], (f"{path.stem} ({number})" for number in itertools.count(2)))
        name = next(name for name in names if name not in files and name not in built_in)
        files[name] = Contender(partial(load_submission, path))
    return files | built_in


def model_contender(baseline: Baseline, tf32: bool, best: bool = True) -> Contender[Update]:
    """On its best footing, or else as models call it."""

    def load() -> Update:
        update: Update = pkgutil.resolve_name(baseline.function)

        def alone(x: torch.Tensor, **arguments: Any) -> torch.Tensor:
            if best and baseline.autocast_precision and torch.is_autocast_enabled(x.device.type):
                arguments["precision"] = baseline.autocast_precision
            return update(x, **arguments)

        torch.backends.cuda.matmul.allow_tf32 = tf32  # A contender's settings hold only around its own calls.
        return alone if baseline.own_sum else then_summed(alone, one_pass=best)

    return Contender(load, baseline.budget_share)


def model_field(baselines: Sequence[str] | None) -> ModelField:
    """The contenders by name, ours first. None stands for every usual baseline that is installed."""
    found: dict[str, Contender[Update]] = {OURS: Contender(lambda: trimul.triangle_multiplicative_update)}
    usual = [flag for flag, baseline in BASELINES.items() if baseline.by_default]
    for flag, baseline in BASELINES.items():
        if flag not in (usual if baselines is None else baselines):
            continue
        if baselines is None and baseline.package and not importlib.util.find_spec(baseline.package):
            progress(f"Leaving out {baseline.name}: {baseline.package} is not installed")
        else:
            found[baseline.name] = model_contender(baseline, tf32=True)
            if baseline.autocast_precision:
                found[baseline.name + AS_CALLED] = model_contender(baseline, tf32=True, best=False)
    return found


def field_for(case: ModelCase, everyone: ModelField) -> ModelField:
    """ieee has contenders of its own. We have a second row for a sum, and in bfloat16 without gradients."""
    update = trimul.triangle_multiplicative_update
    others = {name: contender for name, contender in everyone.items() if name != OURS}
    if not case.autocast and case.form != "dropout":  # Models then give a baseline its best footing.
        others = {name: contender for name, contender in others.items() if not name.endswith(AS_CALLED)}
    ours = {OURS: everyone[OURS]}
    if case.precision == "ieee":
        pytorch = BASELINES["pytorch"]
        ours = {OURS: Contender(lambda: partial(update, precision="ieee"))}
        others = {pytorch.name: model_contender(pytorch, tf32=False)} if pytorch.name in everyone else {}
    if case.form != "alone":
        ours[OURS_ALONE] = ours[OURS]
    elif case.precision == "bfloat16" and not case.backward:
        ours[OURS_IN_PLACE] = Contender(lambda: partial(update, add_to_input=True))
    return ours | others
