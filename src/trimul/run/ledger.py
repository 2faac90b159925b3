"""What this process has met, and the line that it prints as it exits."""

import atexit
import os
import time
from collections import Counter
from dataclasses import dataclass

from trimul.hosts.survey import describe_left_out
from trimul.run.command import keep_line, say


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


def layers(count: int) -> str:
    return f"{count} layer{'s' * (count != 1)}"


class Ledger:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.compiled = False
        self.notes: list[str] = []  # what trimul would otherwise have warned of
        self.file_name = ""  # It has one once this process has met a layer.

    def add(self, entry: Entry) -> Entry:
        self.entries.append(entry)
        return entry

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.save()

    def line(self) -> str:
        served = [
            entry for entry in self.entries if entry.kernels or (entry.patched and not entry.left_alone)
        ]
        redirected = sum(entry.redirected for entry in served)
        counts = {"patched": len(served) - redirected, "redirected from cuEquivariance": redirected}
        parts = [" and ".join(f"{layers(count)} {how}" for how, count in counts.items() if count)]
        if not served:
            parts = ["no eager call was served" if self.compiled else "nothing was patched"]
        for kernels, count in Counter(entry.kernels for entry in served).items():
            parts.append(f"{count} ran on {kernels}" if kernels else f"{count} not called")
        if any(entry.kernels and not entry.redirected for entry in served):
            parts.append(f"residual fused in {sum(entry.fused for entry in served)}")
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

    def save(self) -> None:
        """Call this after any change. `trimul run` prints the saved line of a process that could not."""
        self.file_name = self.file_name or f"{time.time_ns()}-{os.getpid()}"
        keep_line(self.file_name, self.line())

    def report(self) -> None:
        if self.file_name:
            say(self.line())
            keep_line(self.file_name, "")

    def after_fork(self) -> None:
        """A child has its parent's layers and none of its calls. It is silent unless it makes its own."""
        self.file_name = ""
        self.compiled = False
        self.notes.clear()
        for entry in self.entries:
            entry.kernels, entry.error, entry.unchecked = "", None, ""
            entry.fused = False


LEDGER = Ledger()
atexit.register(LEDGER.report)
os.register_at_fork(after_in_child=LEDGER.after_fork)
