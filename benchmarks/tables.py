"""Results as Markdown, aligned so that they also read well in a terminal."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from benchmarks import saved
from benchmarks.model_cases import FORMS
from benchmarks.saved import CLOCKS, ISOLATED, OUR_NAMES, OURS, OURS_IN_PLACE, QUEUED, Outcome, Results, Shape

Variants = Mapping[str, Sequence[Shape]]
"""The same sizes for each direction, with or without biases."""

MISSING = "-"
PRECISION_NOTES = {
    "autocast": " (float32 x and weights under bfloat16 autocast)",
    "mixed": " (bfloat16 x and float32 weights under bfloat16 autocast)",
    "float32": " (the baselines may use TF32)",
    "ieee": ' (float32 with precision="ieee", beside PyTorch without TF32)',
}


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


def worst(outcomes: Sequence[Outcome], field: str, style: str) -> str:
    """The largest value of a field, over the calls that returned."""
    values = [getattr(outcome, field) for outcome in outcomes if outcome.status != "error"]
    return style.format(max(math.inf if value is None else value for value in values)) if values else MISSING


def verdict(outcomes: Sequence[Outcome]) -> str:
    statuses = [outcome.status for outcome in outcomes]
    faults = [f"{s} on {statuses.count(s)} of {len(statuses)}" for s in ("wrong", "error") if s in statuses]
    return ", ".join(faults) or "correct"


def machine(card: str, versions: Mapping[str, str | None]) -> str:
    software = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    return f"{card}; {software}"


def heading(results: Results) -> str:
    lines = [f"{machine(results.card, results.versions)}; {results.date[:10]}."]
    if results.ceilings:
        lines.append(
            f"Ceilings: {results.ceilings.copy_bytes_per_s / 1e12:.2f} TB/s copy, "
            f"{results.ceilings.fp16_flop_per_s / 1e12:.0f} TFLOP/s fp16."
        )
    lines.append(f"{results.clock.capitalize()} clock: {CLOCKS[results.clock]}.")
    return "\n".join([*lines, f"Command: `{results.command}`"])


def leaderboard_times(results: Results) -> str:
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


def leaderboard_summary(results: Results) -> str:
    rows = [
        ["Contender", f"{results.clock} geometric mean, us", f"{OURS}'s speed-up", "tolerance used", "result"]
    ]
    for name in results.contenders:
        score = results.score_us(name)
        outcomes = results.outcomes(name)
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


def by_table(results: Results) -> Mapping[tuple[str, str], Variants]:
    groups: dict[tuple[str, str], dict[str, list[Shape]]] = defaultdict(lambda: defaultdict(list))
    for shape in results.shapes:
        variant = shape.case["direction"] + (", biases" if shape.case["biases"] else "")
        groups[shape.table][variant].append(shape)
    return groups


def times_us(name: str, shapes: Sequence[Shape], clock: str) -> list[float | None]:
    outcomes = [shape.outcomes[name] for shape in shapes]
    return [outcome.queued_us if clock == QUEUED else outcome.median_us for outcome in outcomes]


def ratios(above: str, below: str, shapes: Sequence[Shape], clock: str) -> list[float | None]:
    pairs = zip(times_us(above, shapes, clock), times_us(below, shapes, clock), strict=True)
    return [top / bottom if top and bottom else None for top, bottom in pairs]


def time_cells(name: str, shapes: Sequence[Shape], clock: str) -> list[str]:
    own = times_us(name, shapes, clock)
    cells = [time_cell(shape.outcomes[name], time_us) for shape, time_us in zip(shapes, own, strict=True)]
    cells.append(microseconds(saved.mean_of_all(own)))
    speed_ups = ratios(name, OURS, shapes, clock)
    if name in OUR_NAMES or None in speed_ups:
        return [*cells, MISSING, MISSING]
    return [*cells, f"{saved.mean_of_all(speed_ups):.2f}x", f"{min(filter(None, speed_ups)):.2f}x"]


def ratio_cells(above: str, below: str, shapes: Sequence[Shape], clock: str) -> list[str]:
    values = ratios(above, below, shapes, clock)
    values.append(saved.mean_of_all(values))
    return [*(MISSING if value is None else f"{value:.2f}" for value in values), MISSING, MISSING]


def model_times(variants: Variants, clock: str) -> str:
    """Each contender's times, and under them ours over each peer's."""
    first = next(iter(variants.values()))
    sizes = [f"{shape.case['n']}/{shape.case['dim']}" for shape in first]
    names = list(first[0].outcomes)
    pairs = [(name, OURS) if name == OURS_IN_PLACE else (OURS, name) for name in names if name != OURS]
    rows = [["N/C", *sizes, "geometric mean", f"{OURS}'s speed-up", "least speed-up"]]
    for variant, shapes in variants.items():
        rows += [[f"{name}, {variant}", *time_cells(name, shapes, clock)] for name in names]
        rows += [[f"{' / '.join(pair)}, {variant}", *ratio_cells(*pair, shapes, clock)] for pair in pairs]
    return table(rows)


def model_summary(groups: Mapping[tuple[str, str], Variants]) -> str:
    rows = [["Contender", "precision", "relative error", "extra memory", "result"]]
    for (form, precision), variants in groups.items():
        kind = precision if form == "alone" else f"{precision}, {form}"
        for variant, shapes in variants.items():
            for name in shapes[0].outcomes:
                outcomes = [shape.outcomes[name] for shape in shapes]
                error = worst(outcomes, "relative_error", "{:.1e}")
                memory = worst(outcomes, "extra_memory", "{:.1f}x")
                rows.append([f"{name}, {variant}", kind, error, memory, verdict(outcomes)])
    return table(rows)


def queue_notes(results: Results) -> list[str]:
    """How many calls each contender queued. Empty if the run had no queued clock."""
    notes = []
    for name in results.contenders:
        tried = [each.queued_calls for each in results.outcomes(name) if each.queued_calls is not None]
        if counts := sorted(set(tried) - {0}):
            span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
            notes.append(f"- {name}: {span} calls in a round.")
        if 0 in tried:
            notes.append(
                f"- {name}: no time on {tried.count(0)} of {len(tried)}, as the host never got ahead."
            )
    return [f"Queued clock: {CLOCKS[QUEUED]}.", *notes] if notes else []


def render_model(results: Results) -> str:
    training = results.mode == "training"
    work = "forward plus backward" if training else "forward"
    result = "gradients" if training else "output"
    groups = by_table(results)
    notes = queue_notes(results)
    parts = ["\n".join([heading(results), *notes])]
    for (form, precision), variants in groups.items():
        kind = f"{FORMS.get(form, form)}: {precision}{PRECISION_NOTES.get(precision, '')}"
        for clock in (QUEUED, ISOLATED) if notes else (ISOLATED,):
            title = f"{kind}, {work}, {clock}, median time in us:"
            parts += [title, model_times(variants, clock)]
    exception = " (float64 for ieee)" if any(precision == "ieee" for _, precision in groups) else ""
    caption = (
        f"The worst over the sizes. Error is that of the {result}, against true float32{exception}.\n"
        f"Memory is the peak above the call's inputs, {result} included, as a multiple of x."
    )
    if OURS_IN_PLACE in results.contenders:
        caption += "\nWith add_to_input, the output is x plus the update."
    return "\n\n".join([*parts, caption, model_summary(groups)])


def render(results: Results) -> str:
    if results.mode != saved.LEADERBOARD:
        return render_model(results)
    parts = [heading(results), leaderboard_times(results), passes(results), leaderboard_summary(results)]
    return "\n\n".join(parts)
