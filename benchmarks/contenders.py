"""What gets timed: our submission, other submissions, and the built-in baselines."""

import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Generic, TypeVar

import torch

import reference
from benchmarks.saved import OUR_NAMES, OURS, Outcome
from benchmarks.settings import PrivateSettings
from trimul.harness.cases import Input
from trimul.harness.measure import Kernel
from trimul.harness.upload import load_submission

Function = TypeVar("Function")

SLOW_SHARE = 0.2  # For PyTorch, whose calls are long and steady enough that a few will do.


@dataclass
class Contender(Generic[Function]):
    load: Callable[[], Function]
    budget_share: float = 1.0  # Of the time that each clock allows a contender.
    settings: PrivateSettings = field(default_factory=PrivateSettings)

    @cached_property
    def kernel(self) -> Function:
        """Loaded on first use, which belongs inside `settings.applied()`: an import may change them."""
        return self.load()


def progress(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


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


def gather(ours: Path, peers: Sequence[Path], baselines: Sequence[str]) -> dict[str, Contender[Kernel]]:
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
