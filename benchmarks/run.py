"""Check and time trimul beside other implementations."""

import argparse
import contextlib
import importlib.util
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import ROOT, model_cases, saved, stand_in, tables

DEVICE = "cuda"
LEADERBOARD_BASELINES = ("reference", "compile")
CHART_SUFFIXES = (".svg", ".png", ".pdf")

Case = TypeVar("Case")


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


def size(text: str) -> str:
    if not re.fullmatch(r"\d+/\d+", text):
        raise argparse.ArgumentTypeError(f"expected N/C, such as 512/128; got {text}")
    return text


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
        "--clock",
        choices=(saved.RANKED, saved.WARM),
        help=f"for the leaderboard. ranked (the default): {saved.CLOCKS[saved.RANKED]}; "
        f"warm: {saved.CLOCKS[saved.WARM]}. The other modes report both queued and isolated time",
    )
    parser.add_argument(
        "--sizes", type=size, nargs="+", metavar="N/C", help="only these of the mode's sizes, such as 512/128"
    )
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=model_cases.PRECISIONS,
        help="only these of a model or training run's precisions. autocast is float32 x and weights under "
        'bfloat16 autocast, mixed is the same with bfloat16 x, and ieee is float32 with precision="ieee"',
    )
    parser.add_argument(
        "--forms",
        nargs="+",
        choices=model_cases.FORMS,
        help="what a model or training run computes: "
        + "; ".join(f"{name} is {text}" for name, text in model_cases.FORMS.items())
        + f". By default, {' and '.join(model_cases.USUAL_FORMS)}",
    )
    parser.add_argument(
        "--directions",
        nargs="+",
        choices=model_cases.DIRECTIONS,
        help="only these of a model or training run's directions",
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
        f"fp16 autocast). For the other modes: {', '.join(model_cases.BASELINES)}. "
        "By default all that are installed but the last two, and none if no name follows",
    )
    parser.add_argument(
        "--as-card",
        choices=stand_in.CARDS,
        help="on a Hopper GPU, run the Triton code that this older card would get",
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
        nargs="?",
        const=ROOT / "docs" / "benchmark.svg",
        metavar="FILE",
        help="draw the chart, as .svg, .png or .pdf; with no FILE, over the README's docs/benchmark.svg",
    )
    parser.add_argument(
        "--show",
        type=existing_file,
        metavar="FILE",
        help="print saved results instead of measuring; needs no GPU",
    )
    args = parser.parse_args(argv)
    leaderboard = args.mode == saved.LEADERBOARD
    model_only = args.precisions or args.directions or args.forms
    choices = args.peer or args.output or args.clock or args.sizes or args.as_card or model_only
    if args.show and (choices or args.baselines is not None or not leaderboard):
        parser.error("--show measures nothing, so it takes no option but --chart")
    if not leaderboard and (args.peer or args.chart or args.clock):
        parser.error(f"--peer, --clock and --chart are for the leaderboard mode, not for --mode {args.mode}")
    if leaderboard and model_only:
        parser.error("--precisions, --directions and --forms are for the model and training modes")
    offered = LEADERBOARD_BASELINES if leaderboard else model_cases.BASELINES
    for name in args.baselines or ():
        if name not in offered:
            names = ", ".join(offered)
            parser.error(f"--baselines: invalid choice: {name!r} (the {args.mode} mode has {names})")
    return args


def command_line(args: argparse.Namespace) -> str:
    """The command that repeats this measurement, without this machine's paths."""
    words = ["python", "benchmarks/run.py"]
    if kernels := os.environ.get("TRIMUL_KERNELS"):
        words.insert(0, f"TRIMUL_KERNELS={kernels}")
    if args.mode != saved.LEADERBOARD:
        words += ["--mode", args.mode]
    if args.clock:
        words += ["--clock", args.clock]
    if args.as_card:
        words += ["--as-card", args.as_card]
    for option in ("sizes", "precisions", "directions", "forms"):
        if values := getattr(args, option):
            words += [f"--{option}", *values]
    for peer in args.peer:
        words += ["--peer", peer.name]
    if args.baselines is not None:
        words += ["--baselines", *args.baselines]
    return shlex.join(words)


def only(
    cases: Sequence[Case], option: str, wanted: Sequence[str] | None, key: Callable[[Case], str]
) -> Sequence[Case]:
    """The cases that an option asks for. Each of its values must match one."""
    if wanted is None:
        return cases
    offered = dict.fromkeys(map(key, cases))
    if unknown := [value for value in wanted if value not in offered]:
        sys.exit(f"{option}: no case of this run has {', '.join(unknown)}. Choose from {', '.join(offered)}.")
    return [case for case in cases if key(case) in wanted]


def measure(args: argparse.Namespace) -> saved.Results:
    # Imported late, so that --show and a mistyped argument do not wait for PyTorch.
    from benchmarks import contenders, leaderboard, measuring, model
    from trimul.harness.cases import BENCHMARKS

    measuring.require_gpu("Without it, --show FILE prints saved results.")
    if args.as_card:
        try:
            stand_in.stand_in_for(args.as_card)
        except ValueError as error:
            sys.exit(f"{error}.")
    command = command_line(args)
    if args.mode != saved.LEADERBOARD:
        cases = only(model_cases.CASES[args.mode], "--sizes", args.sizes, lambda case: f"{case.n}/{case.dim}")
        cases = only(cases, "--precisions", args.precisions, lambda case: case.precision)
        cases = only(cases, "--directions", args.directions, lambda case: case.direction)
        cases = only(cases, "--forms", args.forms or model_cases.USUAL_FORMS, lambda case: case.form)
        return model.measure(contenders.model_field(args.baselines), cases, DEVICE, args.mode, command)
    shapes = only(BENCHMARKS, "--sizes", args.sizes, lambda case: f"{case.seqlen}/{case.dim}")
    baselines = LEADERBOARD_BASELINES if args.baselines is None else args.baselines
    field = contenders.leaderboard_field(ROOT / "submission.py", args.peer, baselines)
    return leaderboard.measure(field, shapes, DEVICE, args.clock or saved.RANKED, command)


def draw_chart(results: saved.Results, path: Path) -> str:
    """Draw it if that is possible, and say what happened."""
    if results.mode != saved.LEADERBOARD:
        return "No chart: only the leaderboard mode has one."
    if importlib.util.find_spec("matplotlib") is None:
        return "No chart: matplotlib is not installed. Install it, then use --show FILE --chart."
    from benchmarks import chart

    chart.draw(results, path)
    return f"Drew {path}"


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    if args.show:
        try:
            results = saved.load(args.show)
        except ValueError as error:
            sys.exit(f"Cannot show {args.show}: {error}")
    else:
        # Standard output is for the tables, whatever a contender prints.
        with contextlib.redirect_stdout(sys.stderr):
            results = measure(args)
        output = args.output or ROOT / "benchmarks" / "results" / saved.file_name(results)
        saved.save(results, output)
        print(f"Saved {output}", file=sys.stderr)

    print(tables.render(results), flush=True)
    if any(results.status(name) != "correct" for name in saved.OUR_NAMES):
        print(f"{'No chart: ' if args.chart else ''}trimul was not correct on every shape.", file=sys.stderr)
        return 1
    if args.chart:
        print(draw_chart(results, args.chart), file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
