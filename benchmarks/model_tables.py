"""The results of the model and training modes as Markdown."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from benchmarks.saved import OURS, Results, Shape
from benchmarks.tables import MISSING, heading, microseconds, table, time_cell, verdict, worst

Variants = Mapping[str, Sequence[Shape]]
"""The same sizes for each direction, with or without biases."""


def by_dtype(results: Results) -> Mapping[str, Variants]:
    groups: dict[str, dict[str, list[Shape]]] = defaultdict(lambda: defaultdict(list))
    for shape in results.shapes:
        variant = shape.case["direction"] + (", biases" if shape.case["biases"] else "")
        groups[shape.case["dtype"]][variant].append(shape)
    return groups


def medians(name: str, shapes: Sequence[Shape]) -> list[float]:
    """Empty unless every shape has one, since a mean over fewer would not compare."""
    found = [time for shape in shapes if (time := shape.outcomes[name].median_us) is not None]
    return found if len(found) == len(shapes) else []


def time_cells(name: str, shapes: Sequence[Shape]) -> list[str]:
    own, ours = medians(name, shapes), medians(OURS, shapes)
    cells = [time_cell(shape.outcomes[name], shape.outcomes[name].median_us) for shape in shapes]
    cells.append(microseconds(statistics.geometric_mean(own) if own else None))
    if name == OURS or not own or not ours:
        return [*cells, MISSING, MISSING]
    speed_ups = [theirs / mine for theirs, mine in zip(own, ours, strict=True)]
    return [*cells, f"{statistics.geometric_mean(speed_ups):.2f}x", f"{min(speed_ups):.2f}x"]


def times(names: Sequence[str], variants: Variants) -> str:
    sizes = [f"{shape.case['n']}/{shape.case['dim']}" for shape in next(iter(variants.values()))]
    rows = [["N/C", *sizes, "geometric mean", f"{OURS}'s speed-up", "least speed-up"]]
    for variant, shapes in variants.items():
        rows += [[f"{name}, {variant}", *time_cells(name, shapes)] for name in names]
    return table(rows)


def summary(names: Sequence[str], groups: Mapping[str, Variants]) -> str:
    rows = [["Contender", "dtype", "relative error", "extra memory", "result"]]
    for dtype, variants in groups.items():
        for variant, shapes in variants.items():
            for name in names:
                outcomes = [shape.outcomes[name] for shape in shapes]
                error = worst(outcomes, "relative_error", "{:.1e}")
                memory = worst(outcomes, "extra_memory", "{:.1f}x")
                rows.append([f"{name}, {variant}", dtype, error, memory, verdict(outcomes)])
    return table(rows)


def render(results: Results) -> str:
    work, result = ("forward", "output")
    if results.mode == "training":
        work, result = ("forward plus backward", "gradients")
    groups = by_dtype(results)
    parts = [heading(results)]
    for dtype, variants in groups.items():
        note = " (the baselines may use TF32)" if dtype == "float32" else ""
        parts += [f"{dtype}{note}, {work}, median time in us:", times(results.contenders, variants)]
    caption = (
        f"The worst over the sizes. Error is that of the {result}, against true float32.\n"
        f"Memory is the peak above the call's inputs, {result} included, as a multiple of x."
    )
    return "\n\n".join([*parts, caption, summary(results.contenders, groups)])
