"""--report: each process keeps a record beside its line, and the launcher joins them in one document."""

import contextlib
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from trimul.run.lines import FOLDER, say

FORMAT = 1
"""A later release may add a key without changing this number."""
SUFFIX = ".json"
Records = dict[str, dict[str, Any]]
"""By the name of each one's file, earliest first."""


def obstacle_to_writing(path: Path) -> str:
    if os.path.isdir(path):
        return "it is a folder"
    if not os.path.isdir(path.parent):
        return "its folder does not exist"
    return "" if os.access(path if os.path.exists(path) else path.parent, os.W_OK) else "it is not writable"


def keep_record(name: str, record: dict[str, Any], writer: int = 0) -> None:
    """In one step, since the process may be killed. Each thread gives its own `writer`."""
    if folder := os.environ.get(FOLDER):
        with contextlib.suppress(OSError):  # The process may outlive the run, or be on another node.
            draft = Path(folder, f"{name}.{writer}")
            draft.write_text(json.dumps(record), encoding="utf-8")
            draft.replace(Path(folder, name + SUFFIX))


def kept_records(folder: str) -> Records | None:
    """None if there was no folder, or the job has cleared it."""
    if not folder:
        return None
    try:
        files = sorted(file for file in Path(folder).iterdir() if file.suffix == SUFFIX)
        return {file.stem: json.loads(file.read_text(encoding="utf-8")) for file in files}
    except OSError:
        return None


def write_report(path: Path, program: str, status: int, seconds: float, records: Records | None) -> None:
    """It has the program's name alone, since arguments may hold a password, and reports get passed around."""
    if records is None:
        say("trimul run: there is no report, because the job had no temporary folder or removed it")
        return
    calls: Counter[str] = Counter()
    for record in records.values():
        calls.update(record["calls"])
    document = {
        "format": FORMAT,
        "program": os.path.basename(program),
        "status": status,
        "seconds": seconds,
        "calls": calls,
        "processes": list(records.values()),
    }
    try:
        path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        say(f"trimul run: cannot write the report to {str(path)!r}: {error.strerror}")
