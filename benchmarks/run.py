"""Check and time trimul beside other implementations."""

import argparse
import importlib.util
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
if __name__ == "__main__":
    # Use the checkout's code, installed or not, and let peers import task, utils and reference.
    sys.path[:0] = [str(ROOT), str(ROOT / "src")]

from benchmarks import model_tables, saved, tables  # noqa: E402

BASELINES = {
    saved.LEADERBOARD: ("reference", "compile"),
    "model": ("pytorch", "cuequivariance"),
    "training": ("pytorch", "cuequivariance"),
}
CHART_SUFFIXES = (".svg", ".png", ".pdf")


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"no such file: {text}")
    return Path(text)


def writable_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file name, but {text} is a folder")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"no such folder: {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"no permission to write {text}")
    return path


def chart_file(text: str) -> Path:
    if Path(text).suffix not in CHART_SUFFIXES:
        raise argparse.ArgumentTypeError(f"expected a name ending in {', '.join(CHART_SUFFIXES)}; got {text}")
    return writable_file(text)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python benchmarks/run.py", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--mode",
        choices=saved.MODES,
        default=saved.LEADERBOARD,
        help="leaderboard (the default): submission.py on the leaderboard's 7 shapes; "
        "model: triangle_multiplicative_update without gradients; training: the same, forward plus backward",
    )
    parser.add_argument(
        "--peer",
        type=existing_file,
        action="append",
        default=[],
        metavar="FILE",
        help="also run this file's custom_kernel; may be repeated",
    )
    parser.add_argument(
        "--baselines",
        nargs="*",
        metavar="NAME",
        help="built-in contenders. For the leaderboard: reference (float32 PyTorch), compile (torch.compile, "
        "fp16 autocast). For the other modes: pytorch, cuequivariance. "
        "By default all that are installed, and none if no name follows",
    )
    parser.add_argument(
        "--output",
        type=writable_file,
        metavar="FILE",
        help="where to save the results (default: a new file in benchmarks/results/)",
    )
    parser.add_argument(
        "--chart",
        type=chart_file,
        metavar="FILE",
        help="where to draw the chart, as .svg, .png or .pdf (default: docs/benchmark.svg; none with --show)",
    )
    parser.add_argument(
        "--show",
        type=existing_file,
        metavar="FILE",
        help="print saved results instead of measuring; needs no GPU",
    )
    args = parser.parse_args(argv)
    leaderboard = args.mode == saved.LEADERBOARD
    if args.show and (args.peer or args.output or args.baselines is not None or not leaderboard):
        parser.error("--show measures nothing, so it takes no --mode, --peer, --baselines or --output")
    if not leaderboard and (args.peer or args.chart):
        parser.error(f"--peer and --chart are for the leaderboard mode, not for --mode {args.mode}")
    for name in args.baselines or ():
        if name not in BASELINES[args.mode]:
            choices = ", ".join(BASELINES[args.mode])
            parser.error(f"--baselines: invalid choice: {name!r} (the {args.mode} mode has {choices})")
    return args


def command_line(args: argparse.Namespace) -> str:
    """The command that repeats this measurement, without this machine's paths."""
    words = ["python", "benchmarks/run.py"]
    if args.mode != saved.LEADERBOARD:
        words += ["--mode", args.mode]
    for peer in args.peer:
        words += ["--peer", peer.name]
    if args.baselines is not None:
        words += ["--baselines", *args.baselines]
    return shlex.join(words)


def measure(args: argparse.Namespace) -> saved.Results:
    # Imported late, so that --show and a mistyped argument do not wait for PyTorch.
    import torch

    from benchmarks import contenders, leaderboard, model
    from trimul.harness.cases import BENCHMARKS

    if not torch.cuda.is_available():
        sys.exit("No GPU found: the benchmark needs one. Without it, --show FILE prints saved results.")
    if os.environ.get("TRITON_INTERPRET") == "1":
        sys.exit("TRITON_INTERPRET is set, so this would time Triton's interpreter. Unset it.")
    if args.mode != saved.LEADERBOARD:
        return model.measure(model.gather(args.baselines), args.mode, "cuda", command_line(args))
    baselines = BASELINES[args.mode] if args.baselines is None else args.baselines
    field = contenders.gather(ROOT / "submission.py", args.peer, baselines)
    return leaderboard.measure(field, BENCHMARKS, "cuda", command_line(args))


def draw_chart(results: saved.Results, path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print("No chart: matplotlib is not installed. Install it, then use --show.", file=sys.stderr)
        return
    from benchmarks import chart

    chart.draw(results, path)
    print(f"Drew {path}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    if args.show:
        try:
            results = saved.load(args.show)
        except ValueError as error:
            sys.exit(f"Cannot show {args.show}: {error}")
    else:
        results = measure(args)
        output = args.output or ROOT / "benchmarks" / "results" / saved.file_name(results)
        saved.save(results, output)
        print(f"Saved {output}", file=sys.stderr)

    correct = results.status(saved.OURS) == "correct"
    if results.mode != saved.LEADERBOARD:
        print(model_tables.render(results), flush=True)
        if args.chart:
            print("No chart: only the leaderboard mode has one.", file=sys.stderr)
        return 0 if correct else 1

    print(tables.render(results), flush=True)
    if not correct:
        print("No chart: trimul was not correct on every shape.", file=sys.stderr)
        return 1
    if args.chart or not args.show:
        draw_chart(results, args.chart or ROOT / "docs" / "benchmark.svg")
    return 0


if __name__ == "__main__":
    sys.exit(main())
