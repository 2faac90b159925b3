"""The README's chart: each contender's geometric mean, and its time on each shape."""

import itertools
import math
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from benchmarks.saved import OURS, Results

Style = tuple[str, str]  # Colour and marker: the marker serves readers who cannot tell the colours apart.
OUR_STYLE = ("#0072b2", "o")
PEER_STYLES = (("#e69f00", "s"), ("#009e73", "^"), ("#cc79a7", "D"), ("#777777", "v"), ("#d55e00", "P"))


def draw_scores(axes: Axes, results: Results, styles: dict[str, Style]) -> None:
    scores = {name: results.score_us(name) for name in styles}
    ours = scores[OURS]
    ranked = sorted(scores, key=lambda name: scores[name] or math.inf)
    for row, name in enumerate(ranked):
        score = scores[name]
        wrong = results.status(name) == "wrong"
        text = "raised an error" if score is None else f"{score:,.0f}"
        if score and ours and name != OURS:
            text += f"  ({score / ours:.2f}x{', wrong result' if wrong else ''})"
        bar = axes.barh(row, score or 0, 0.65, color=styles[name][0], alpha=0.4 if wrong else 1)
        axes.bar_label(bar, [text], padding=4, fontweight="bold" if name == OURS else "normal")
    axes.set_yticks(range(len(ranked)), ranked)
    axes.margins(x=0.7)  # Room for the longest bar's label.
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_title(f"Geometric mean of {len(results.shapes)} shapes, µs", loc="left")


def draw_shapes(axes: Axes, results: Results, styles: dict[str, Style]) -> None:
    rows = range(len(results.shapes))
    floors = [shape.total_floor_us for shape in results.shapes]
    axes.plot(floors, rows, "|", color="black", markersize=13, label="floor")
    for name, (colour, marker) in styles.items():
        times = [outcome.mean_us or math.nan for outcome in results.outcomes(name)]
        axes.plot(times, rows, marker, color=colour, label=name, zorder=3 if name == OURS else 2)
    axes.set_yticks(rows, [shape.label for shape in results.shapes])
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e8e8e8")
    axes.set_title("Each shape, µs (log scale)", loc="left")


def draw(results: Results, path: Path) -> None:
    peers = [name for name in results.contenders if name != OURS]
    styles = {OURS: OUR_STYLE, **dict(zip(peers, itertools.cycle(PEER_STYLES)))}
    # With a fixed salt and no date, the same results give the same SVG.
    with matplotlib.rc_context({"svg.hashsalt": OURS, "font.size": 10, "axes.titlesize": 10}):
        figure = Figure(figsize=(10, 3.9), layout="constrained", facecolor="white")
        left = figure.add_subplot(1, 2, 1)
        right = figure.add_subplot(1, 2, 2)
        draw_scores(left, results, styles)
        draw_shapes(right, results, styles)
        for axes in (left, right):
            axes.invert_yaxis()
            axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(f"{results.card}: time for one call on the {results.clock} clock, lower is better")
        figure.legend(loc="outside lower center", ncols=6, frameon=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=120, metadata={"Date": None} if path.suffix == ".svg" else None)
