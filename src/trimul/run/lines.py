"""Getting each process's line to standard error, even if the process ends before it can print it."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

FOLDER = "TRIMUL_RUN_FOLDER"
"""Each process that has something to say keeps a file there, which holds its line until it has printed it.

Files with a suffix are for --report. It is set throughout a job, and is empty if no folder could be made.
"""
PLACES = (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm")
"""Where the folder may go. tempfile's own list ends with the working folder, which is the job's."""
NOTHING = (
    "trimul: nothing was patched, because no process met a triangle layer. It reaches a Python that has "
    "trimul installed and keeps PYTHONPATH"
)


def say(line: str) -> None:
    """In one write, since processes may end together. A closed standard error is no reason to fail."""
    if sys.__stderr__ is None:  # It was closed from the start, so descriptor 2 may now be any file.
        return
    with contextlib.suppress(OSError):
        os.write(2, f"{line}\n".encode(errors="replace"))


def keep_line(name: str, text: str) -> None:
    """In a process of the job: leave its line for `trimul run` to print, or "" once it has printed it."""
    if folder := os.environ.get(FOLDER):
        with contextlib.suppress(OSError):  # The process may outlive the run, or be on another node.
            Path(folder, name).write_text(text, encoding="utf-8", errors="replace")


def make_folder() -> str:
    for place in filter(None, PLACES):
        with contextlib.suppress(OSError):
            return tempfile.mkdtemp(prefix="trimul-run-", dir=os.path.abspath(place))
    return ""


@contextlib.contextmanager
def folder_for_lines() -> Iterator[str]:
    """A value for `FOLDER`."""
    folder = make_folder()
    try:
        yield folder
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def unsaid_lines(folder: str) -> list[str]:
    """Those of processes that were killed, or that multiprocessing forked. `NOTHING` if none had a line."""
    if not folder:
        return []
    try:
        files = sorted(file for file in Path(folder).iterdir() if not file.suffix)
        kept = [file.read_text(encoding="utf-8", errors="replace") for file in files]
    except OSError:  # The job has cleared the temporary folder, so what it patched is not known.
        return []
    return list(filter(None, kept)) if kept else [NOTHING]
