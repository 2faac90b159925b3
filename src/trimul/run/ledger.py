"""What this process has met, and the line that it prints as it exits."""

import atexit
import math
import os
import platform
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass
from multiprocessing.util import Finalize, register_after_fork
from typing import Any

import torch

from trimul.hosts.survey import describe_left_out
from trimul.run.command import REPORT, STARTED
from trimul.run.lines import keep_line, say
from trimul.run.report import keep_record
from trimul.run.tally import (
    Kind,
    Tally,
    calls_by_path,
    counted,
    describe_calls,
    describe_gain,
    describe_uncompared,
    gain_of,
)
from trimul.runtime.version import installed_version

REPORTING = bool(os.environ.get(REPORT))
JOB_STARTED = float(os.environ.get(STARTED) or time.time())
SAVE_EVERY_S = 1.0
SAVING_SHARE = 1e-3
"""Counts are saved in case the process is killed, but so seldom as to take at most this share of its time."""


@dataclass
class Entry:
    """One layer."""

    label: str
    patched: bool = False
    redirected: bool = False  # It called cuEquivariance's function.
    left_alone: str = ""  # why its own code served some call
    has_rival: bool = False  # Another library serves it, so even its calls of cuEquivariance are left alone.
    kernels: str = ""  # those of its first call
    fused: bool = False  # Some call had its residual fused.
    error: float | None = None
    dtype: str = ""
    unchecked: str = ""  # why --check has no error for it

    def record(self) -> dict[str, Any]:
        infinite = self.error is not None and math.isinf(self.error)  # JSON has no such number.
        return {
            "name": self.label,
            "first_path": self.kernels or None,
            "residual_fused": self.fused,
            "left_alone": self.left_alone or None,
            "relative_error": sys.float_info.max if infinite else self.error,
            "not_checked": self.unchecked or None,
        }


def versions() -> dict[str, str | None]:
    """It imports nothing, so a library that the job has not imported has None."""
    libraries = "torch", "triton", "cuequivariance_torch"
    return {
        "trimul": installed_version(),
        "python": platform.python_version(),
        **{name: getattr(sys.modules.get(name), "__version__", None) for name in libraries},
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
    }


class Ledger:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.compiled = False
        self.notes: list[str] = []  # what trimul would otherwise have warned of
        self.tallies: dict[Kind, Tally] = {}
        self.declined = 0  # calls that went to the model's own code
        self.comparing_seconds = 0.0
        self.file_name = ""  # It has one once this process has met a layer.
        self.save_due = 0.0  # when the counts are next to be saved
        self.finished = False

    def add(self, entry: Entry) -> Entry:
        self.entries.append(entry)
        return entry

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.save()

    def tally_of(self, kind: Kind) -> Tally:
        if kind not in self.tallies and all(known.path != kind.path for known in list(self.tallies)):
            self.save_due = 0.0  # Even a process that is about to be killed should tell of a new path.
        return self.tallies.get(kind) or self.tallies.setdefault(kind, Tally(kind))

    def count(self, tally: Tally | None) -> None:
        """One more call of this kind. None stands for the model's own code."""
        if tally is None:
            self.declined += 1
        else:
            tally.calls += 1
        if time.monotonic() > self.save_due:
            self.save_with_record()

    def job_seconds(self) -> float:
        return time.time() - JOB_STARTED - self.comparing_seconds

    def describe_tallies(self) -> list[str]:
        tallies = list(self.tallies.values())
        paths = calls_by_path(tallies, self.declined)
        if not paths:
            return []
        parts = [describe_calls(paths) if self.finished else f"at least {describe_calls(paths)}"]
        if gain := gain_of(tallies, self.job_seconds()):
            parts += describe_gain(gain)
        return parts + describe_uncompared(tallies)

    def line(self) -> str:
        served = [
            entry for entry in self.entries if entry.kernels or (entry.patched and not entry.left_alone)
        ]
        redirected = sum(entry.redirected for entry in served)
        counts = {"patched": len(served) - redirected, "redirected from cuEquivariance": redirected}
        parts = [" and ".join(f"{counted(count, 'layer')} {how}" for how, count in counts.items() if count)]
        if not served:
            parts = ["no eager call was served" if self.compiled else "nothing was patched"]
        for kernels, count in Counter(entry.kernels for entry in served).items():
            parts.append(f"{count} ran on {kernels}" if kernels else f"{count} not called")
        if any(entry.kernels and not entry.redirected for entry in served):
            parts.append(f"residual fused in {sum(entry.fused for entry in served)}")
        parts += self.describe_tallies()
        told = {f"is using {entry.kernels}" for entry in served}
        parts += [f"it {note}" for note in self.notes if note not in told]
        if self.compiled:
            parts.append("calls inside torch.compile are served, but neither counted nor checked")
        if left := [(entry.label, entry.left_alone) for entry in self.entries if entry.left_alone]:
            parts.append(f"left alone: {describe_left_out(left)}")
        if checked := [entry for entry in served if entry.error is not None]:
            worst = max(checked, key=lambda entry: entry.error or 0.0)
            parts.append(
                f"worst relative error of {len(checked)} checked: {worst.error:.1e} in {worst.dtype}, "
                f"at {worst.label}"
            )
        if unchecked := [(entry.label, entry.unchecked) for entry in served if entry.unchecked]:
            parts.append(f"not checked: {describe_left_out(unchecked)}")
        return " ".join(f"trimul: {'; '.join(parts)}".split())

    def record(self) -> dict[str, Any]:
        """This process's part of the report."""
        tallies = list(self.tallies.values())
        gain = gain_of(tallies, self.job_seconds())
        return {
            "pid": os.getpid(),
            "finished": self.finished,
            "line": self.line(),
            "versions": versions(),
            "cards": sorted({tally.kind.card for tally in tallies if tally.kind.card}),
            "job_seconds": self.job_seconds(),
            "comparing_seconds": self.comparing_seconds,
            "calls": calls_by_path(tallies, self.declined),
            "comparison": gain and gain._asdict(),
            "kinds": [tally.record() for tally in tallies],
            "layers": [entry.record() for entry in self.entries],
            "notes": self.notes,
        }

    def save(self) -> None:
        """Call this after any change but a count. `trimul run` prints the line if the process cannot."""
        self.file_name = self.file_name or f"{time.time_ns()}-{os.getpid()}"
        keep_line(self.file_name, "" if self.finished else self.line())

    def save_with_record(self) -> None:
        """This takes longer, so a count waits until it is due."""
        start = time.monotonic()
        self.save()
        if REPORTING:
            keep_record(self.file_name, self.record(), writer=threading.get_ident())
        end = time.monotonic()
        self.save_due = end + max(SAVE_EVERY_S, (end - start) / SAVING_SHARE)

    def finish(self) -> None:
        if self.file_name and not self.finished:
            self.finished = True
            say(self.line())
            self.save_with_record()

    def finish_with_worker(self) -> None:
        """A process that multiprocessing forks skips atexit. It runs the finalizers that it made itself."""
        Finalize(None, self.finish, exitpriority=0)

    def after_fork(self) -> None:
        """A child has its parent's layers and none of its calls. It is silent unless it makes its own."""
        self.file_name = ""
        self.finished = False
        self.save_due = 0.0
        self.compiled = False
        self.notes.clear()
        self.tallies.clear()
        self.declined = 0
        self.comparing_seconds = 0.0
        for entry in self.entries:
            entry.kernels, entry.error, entry.unchecked = "", None, ""
            entry.fused = False


LEDGER = Ledger()
atexit.register(LEDGER.finish)
LEDGER.finish_with_worker()
register_after_fork(LEDGER, Ledger.finish_with_worker)
os.register_at_fork(after_in_child=LEDGER.after_fork)
