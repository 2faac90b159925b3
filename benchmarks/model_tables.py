"""The results of the model and training modes as Markdown."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from benchmarks.saved import CLOCKS, ISOLATED, OUR_NAMES, OURS, OURS_IN_PLACE, QUEUED, Outcome, Results, Shape
from benchmarks.tables import MISSING, heading, microseconds, table, time_cell, verdict, worst

Variants = Mapping[str, Sequence[Shape]]
"""The same sizes for each direction, with or without biases."""

PRECISION_NOTES = {
    "autocast": " (float32 x and weights under bfloat16 autocast)",
    "float32": " (the baselines may use TF32)",
    "ieee": ' (float32 with precision="ieee", beside PyTorch without TF32)',
}


def by_precision(results: Results) -> Mapping[str, Variants]:
    groups: dict[str, dict[str, list[Shape]]] = defaultdict(lambda: defaultdict(list))
    for shape in results.shapes:
        variant = shape.case["direction"] + (", biases" if shape.case["biases"] else "")
        groups[shape.case["precision"]][variant].append(shape)
    return groups


def time_us(outcome: Outcome, clock: str) -> float | None:
    return outcome.queued_us if clock == QUEUED else outcome.median_us


def all_times(name: str, shapes: Sequence[Shape], clock: str) -> list[float]:
    """Empty unless every shape has one, since a mean over fewer would not compare."""
    found = [time for shape in shapes if (time := time_us(shape.outcomes[name], clock)) is not None]
    return found if len(found) == len(shapes) else []


def time_cells(name: str, shapes: Sequence[Shape], clock: str) -> list[str]:
    own, ours = all_times(name, shapes, clock), all_times(OURS, shapes, clock)
    cells = [time_cell(shape.outcomes[name], time_us(shape.outcomes[name], clock)) for shape in shapes]
    cells.append(microseconds(statistics.geometric_mean(own) if own else None))
    if name in OUR_NAMES or not own or not ours:
        return [*cells, MISSING, MISSING]
    speed_ups = [theirs / mine for theirs, mine in zip(own, ours, strict=True)]
    return [*cells, f"{statistics.geometric_mean(speed_ups):.2f}x", f"{min(speed_ups):.2f}x"]


def ratio_cells(above: str, below: str, shapes: Sequence[Shape], clock: str) -> list[str]:
    pairs = [[time_us(shape.outcomes[name], clock) for name in (above, below)] for shape in shapes]
    ratios = [top / bottom if top and bottom else None for top, bottom in pairs]
    mean = statistics.geometric_mean(filter(None, ratios)) if all(ratios) else None
    return [*(MISSING if ratio is None else f"{ratio:.2f}" for ratio in (*ratios, mean)), MISSING, MISSING]


def times(variants: Variants, clock: str) -> str:
    """Each contender's times, and under them ours over each peer's."""
    first = next(iter(variants.values()))
    sizes, names = [f"{shape.case['n']}/{shape.case['dim']}" for shape in first], list(first[0].outcomes)
    pairs = [(name, OURS) if name == OURS_IN_PLACE else (OURS, name) for name in names if name != OURS]
    rows = [["N/C", *sizes, "geometric mean", f"{OURS}'s speed-up", "least speed-up"]]
    for variant, shapes in variants.items():
        rows += [[f"{name}, {variant}", *time_cells(name, shapes, clock)] for name in names]
        rows += [[f"{' / '.join(pair)}, {variant}", *ratio_cells(*pair, shapes, clock)] for pair in pairs]
    return table(rows)


def summary(groups: Mapping[str, Variants]) -> str:
    rows = [["Contender", "precision", "relative error", "extra memory", "result"]]
    for precision, variants in groups.items():
        for variant, shapes in variants.items():
            for name in shapes[0].outcomes:
                outcomes = [shape.outcomes[name] for shape in shapes]
                error = worst(outcomes, "relative_error", "{:.1e}")
                memory = worst(outcomes, "extra_memory", "{:.1f}x")
                rows.append([f"{name}, {variant}", precision, error, memory, verdict(outcomes)])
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


def render(results: Results) -> str:
    work, result = ("forward", "output")
    if results.mode == "training":
        work, result = ("forward plus backward", "gradients")
    groups, notes = by_precision(results), queue_notes(results)
    parts = ["\n".join([heading(results), *notes])]
    for precision, variants in groups.items():
        for clock in (QUEUED, ISOLATED) if notes else (ISOLATED,):
            title = f"{precision}{PRECISION_NOTES.get(precision, '')}, {work}, {clock}, median time in us:"
            parts += [title, times(variants, clock)]
    exception = " (float64 for ieee)" if "ieee" in groups else ""
    caption = (
        f"The worst over the sizes. Error is that of the {result}, against true float32{exception}.\n"
        f"Memory is the peak above the call's inputs, {result} included, as a multiple of x."
    )
    if OURS_IN_PLACE in results.contenders:
        caption += "\nWith add_to_input, the output is x plus the update."
    return "\n\n".join([*parts, caption, summary(groups)])
