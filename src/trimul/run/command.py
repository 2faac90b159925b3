"""Run a command with trimul's kernels in every triangle multiplicative update that it builds."""

import argparse
import os
import sys
import time
import types
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__":  # An empty package stands in for trimul's __init__, which imports torch.
    sys.modules["trimul"] = types.ModuleType("trimul")
    sys.modules["trimul"].__path__ = [str(Path(__file__).resolve().parents[1])]

from trimul.run.lines import FOLDER, folder_for_lines, keep_line, say, unsaid_lines
from trimul.run.report import keep_record, kept_records, obstacle_to_writing, write_report
from trimul.runtime.limit import parse_limit

CHECK = "TRIMUL_RUN_CHECK"
COMPARE = "TRIMUL_RUN_COMPARE"
MAX_WORKSPACE = "TRIMUL_RUN_MAX_WORKSPACE"
PRECISION = "TRIMUL_RUN_PRECISION"
REPORT = "TRIMUL_RUN_REPORT"
STARTED = "TRIMUL_RUN_STARTED"
PRECISIONS = ("torch", "tf32", "ieee")

STARTUP = Path(__file__).resolve().parent / "startup"


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="trimul run",
        usage="%(prog)s [OPTIONS] COMMAND ...",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="also compute each layer's first call in float32 PyTorch, and report the worst error",
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="also time the model's own code, once for each kind of call, and report the time saved",
    )
    parser.add_argument(
        "--report",
        metavar="FILE",
        type=Path,
        help="write the calls, any comparison, the card and the versions as one JSON document",
    )
    parser.add_argument(
        "--max-workspace",
        metavar="SIZE",
        help="limit what a layer takes without gradients, beyond its input and its result: "
        "a size such as 8GB, or a multiple of the pair representation such as 1.5x",
    )
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="torch",
        help="with torch, the default, float32 outside autocast follows torch's own TF32 setting; "
        "tf32 is TF32-class accuracy whatever that setting; ieee is float32 throughout, and slower",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its arguments")
    if FOLDER in os.environ:  # This is inside another `trimul run`, whose options hold.
        parser.set_defaults(
            check=bool(os.environ.get(CHECK)),
            compare=bool(os.environ.get(COMPARE)),
            max_workspace=os.environ.get(MAX_WORKSPACE) or None,
            precision=os.environ.get(PRECISION, "torch"),
        )
    options = parser.parse_args(argv)
    try:
        parse_limit(options.max_workspace, "--max-workspace")
    except ValueError as error:
        parser.exit(2, f"trimul run: {error}\n")
    if options.report and (obstacle := obstacle_to_writing(options.report)):
        parser.exit(
            2, f"trimul run: --report is {str(options.report)!r}, but {obstacle}; expected a file to write\n"
        )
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


def given_environment() -> dict[bytes, bytes]:
    """As it was at exec. Since then Python may have set LC_CTYPE, and a sitecustomize anything."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return dict(os.environb)
    environment: dict[bytes, bytes] = {}
    for entry in entries:
        name, equals, value = entry.partition(b"=")
        if name and equals:
            environment.setdefault(name, value)
    return environment


def job_environment(options: argparse.Namespace, folder: str, started: float) -> dict[bytes, bytes]:
    environment = given_environment()
    given_path = os.fsdecode(environment.get(b"PYTHONPATH", b""))
    entries = given_path.split(os.pathsep) if given_path else []
    others = [entry for entry in entries if entry != str(STARTUP)]
    settings = {
        "PYTHONPATH": os.pathsep.join([str(STARTUP), *others]),
        FOLDER: folder,
        CHECK: "1" if options.check else "",
        COMPARE: "1" if options.compare else "",
        MAX_WORKSPACE: options.max_workspace or "",
        PRECISION: options.precision,
        REPORT: "1" if options.report else os.environ.get(REPORT, ""),
        STARTED: str(started),
    }
    return environment | {os.fsencode(name): os.fsencode(value) for name, value in settings.items()}


def run(options: argparse.Namespace) -> int:
    from trimul.run import supervisor  # It needs Linux.

    in_child = supervisor.hold_signals()
    keep_line(f"launcher-{os.getpid()}", "")  # An outer `trimul run` leaves the reporting to this one.
    started = time.time()
    with folder_for_lines() as folder:
        try:
            job = supervisor.start(options.command, job_environment(options, folder, started), in_child)
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            why = "not found" if missing else error.strerror
            say(f"trimul run: cannot start {options.command[0]!r}: {why}")
            return 127 if missing else 126  # as a shell does
        status = supervisor.supervise(job)
        lines = unsaid_lines(folder)
        records = kept_records(folder)
    for line in lines:
        say(line)
    for name, record in (records or {}).items():  # for the report of an outer `trimul run`
        keep_record(name, record)
    if options.report:
        write_report(options.report, options.command[0], status, time.time() - started, records)
    return supervisor.end_as(status)


def main(argv: Sequence[str]) -> int:
    options = parse(argv)
    if not sys.flags.no_site:
        # Start afresh, without the threads of any .pth file or sitecustomize: they would take signals.
        isolation = "-s" if "PYTHONHOME" in os.environ else "-I"  # -I would ignore that variable.
        os.execve(sys.executable, [sys.executable, isolation, "-S", __file__, *argv], given_environment())
    return run(options)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
