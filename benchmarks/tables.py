"""A run's results as Markdown, aligned so that it also reads well in a terminal."""

import math
from collections.abc import Sequence

from benchmarks.saved import CLOCKS, OURS, Outcome, Results, Shape

MISSING = "-"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading. The first column is aligned left, and the others right."""
    cells = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    first, *rest = (max(3, *map(len, column)) for column in zip(*cells, strict=True))
    cells.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in rest)])
    aligned = ([row[0].ljust(first), *map(str.rjust, row[1:], rest)] for row in cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in aligned)


def microseconds(value: float | None) -> str:
    return MISSING if value is None else f"{value:.0f}"


def ratio(above: float | None, below: float | None) -> str:
    return MISSING if above is None or below is None else f"{above / below:.2f}x"


def time_cell(outcome: Outcome, time_us: float | None) -> str:
    if outcome.status == "error":
        return outcome.error or "error"
    return microseconds(time_us) + (" (wrong)" if outcome.status == "wrong" else "")


def times(results: Results) -> str:
    names = results.contenders
    rows = [[f"Mean {results.clock} time, us", *names, "floor", f"{OURS} / floor"]]
    for shape in results.shapes:
        cells = [time_cell(shape.outcomes[name], shape.outcomes[name].mean_us) for name in names]
        floor = shape.total_floor_us
        rows.append([shape.label, *cells, microseconds(floor), ratio(shape.outcomes[OURS].mean_us, floor)])
    scores = [microseconds(results.score_us(name)) for name in names]
    floor = results.floor_us
    rows.append(["geometric mean", *scores, microseconds(floor), ratio(results.score_us(OURS), floor)])
    return table(rows)


def worst(outcomes: Sequence[Outcome], field: str, style: str) -> str:
    """The largest value of a field, over the calls that returned."""
    values = [getattr(outcome, field) for outcome in outcomes if outcome.status != "error"]
    return style.format(max(math.inf if value is None else value for value in values)) if values else MISSING


def verdict(outcomes: Sequence[Outcome]) -> str:
    statuses = [outcome.status for outcome in outcomes]
    faults = [f"{s} on {statuses.count(s)} of {len(statuses)}" for s in ("wrong", "error") if s in statuses]
    return ", ".join(faults) or "correct"


def summary(results: Results) -> str:
    rows = [
        ["Contender", f"{results.clock} geometric mean, us", f"{OURS}'s speed-up", "tolerance used", "result"]
    ]
    for name in results.contenders:
        score, outcomes = results.score_us(name), results.outcomes(name)
        speed_up = MISSING if name == OURS else ratio(score, results.score_us(OURS))
        used = worst(outcomes, "tolerance_used", "{:.2f}")
        rows.append([name, microseconds(score), speed_up, used, verdict(outcomes)])
    return table(rows)


def pass_cells(shape: Shape) -> dict[str, str]:
    total = shape.outcomes[OURS].mean_us
    if shape.passes_us is None or total is None:
        return {}
    parts = {**shape.passes_us, "host and gaps": total - sum(shape.passes_us.values())}
    cells = {}
    for name, part in parts.items():
        floor = f", {ratio(part, shape.floor_us[name])}" if name in shape.floor_us else ""
        cells[name] = f"{part:.0f} ({part / total:.0%}{floor})"
    return cells


def passes(results: Results) -> str:
    profiled = [(shape.label, cells) for shape in results.shapes if (cells := pass_cells(shape))]
    if not profiled:
        return "The passes were not profiled."
    rows = [["Shape", *profiled[0][1]], *([label, *cells.values()] for label, cells in profiled)]
    caption = (
        f"{OURS}'s passes, profiled in warm calls, in us "
        f"(share of the {results.clock} time, ratio to the pass's floor):"
    )
    return f"{caption}\n\n{table(rows)}"


def heading(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items() if version)
    lines = [f"{results.card}; {versions}; {results.date[:10]}."]
    if results.ceilings:
        lines.append(
            f"Ceilings: {results.ceilings.copy_bytes_per_s / 1e12:.2f} TB/s copy, "
            f"{results.ceilings.fp16_flop_per_s / 1e12:.0f} TFLOP/s fp16."
        )
    lines.append(f"{results.clock.capitalize()} clock: {CLOCKS[results.clock]}.")
    return "\n".join([*lines, f"Command: `{results.command}`"])


def render(results: Results) -> str:
    return "\n\n".join([heading(results), times(results), passes(results), summary(results)])
