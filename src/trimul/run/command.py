"""Run a command with trimul's kernels in every triangle multiplicative update that it builds."""

# This file runs as a script, with only the standard library.

import argparse
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

FOLDER = "TRIMUL_RUN_FOLDER"
"""Each process that has something to say keeps a file there, which holds its line until it has printed it."""
CHECK = "TRIMUL_RUN_CHECK"
PRECISION = "TRIMUL_RUN_PRECISION"

STARTUP = Path(__file__).resolve().parent / "startup"
FORWARDED = "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM"
PR_SET_PDEATHSIG = 1
NOTHING = (
    "trimul: nothing was patched, because no process met a triangle layer. It reaches a Python that has "
    "trimul installed and keeps PYTHONPATH"
)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="trimul run",
        usage="%(prog)s [--check] [--precision {tf32,ieee}] COMMAND ...",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="also compute each layer's first call in float32 PyTorch, and report the worst error",
    )
    parser.add_argument(
        "--precision", choices=("tf32", "ieee"), default="tf32", help="ieee is float32 throughout, and slower"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its arguments")
    options = parser.parse_args(argv)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.exit(
            2, "trimul run: no command was given; expected one, as in 'trimul run boltz predict x.yaml'\n"
        )
    if sys.platform != "linux":
        parser.exit(
            2, f"trimul run: this is {sys.platform}; expected Linux. Call trimul.patch(model) instead\n"
        )
    return options


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Pass signals on to the command until it ends, and return its status as subprocess gives it."""
    awaited = {signal.SIGCHLD, *(signal.Signals[name] for name in FORWARDED)}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, it never comes.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    prctl = ctypes.CDLL(None).prctl

    def in_child() -> None:
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # the one signal that cannot be passed on
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=in_child)
    while child.poll() is None:
        received = signal.sigwaitinfo(awaited)
        # A positive code is the kernel's, and a key such as Ctrl-C has reached the command too.
        from_keyboard = received.si_code > 0 and received.si_signo in (signal.SIGINT, signal.SIGQUIT)
        if received.si_signo != signal.SIGCHLD and not from_keyboard and received.si_pid != child.pid:
            child.send_signal(received.si_signo)
    return child.returncode


def die_of(number: int) -> None:
    import resource  # Not every platform has it.

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the command's.
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)


def say(line: str) -> None:
    """In one write, since processes may end together. A closed standard error is no reason to fail."""
    with contextlib.suppress(OSError):
        os.write(2, f"{line}\n".encode(errors="replace"))


def keep_line(name: str, text: str) -> None:
    """In a process of the job: leave its line for `trimul run` to print, or "" once it has printed it."""
    with contextlib.suppress(KeyError, OSError):  # The process may outlive the run, or be on another node.
        Path(os.environ[FOLDER], name).write_text(text, errors="replace")


def main(argv: Sequence[str]) -> int:
    options = parse(argv)
    with tempfile.TemporaryDirectory(prefix="trimul-run-", ignore_cleanup_errors=True) as folder:
        path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
        settings = {FOLDER: folder, CHECK: "1" if options.check else "", PRECISION: options.precision}
        try:
            status = supervise(options.command, os.environ | settings | {"PYTHONPATH": path})
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            why = "not found" if missing else error.strerror
            say(f"trimul run: cannot start {options.command[0]!r}: {why}")
            return 127 if missing else 126  # as a shell does
        # A process that was killed, or that multiprocessing forked, ends with its line unsaid.
        lines = [file.read_text(errors="replace") for file in sorted(Path(folder).glob("*"))]
    for line in filter(None, lines or [NOTHING]):
        say(line)
    if status < 0:
        die_of(-status)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
