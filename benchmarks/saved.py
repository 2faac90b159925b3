"""The results of a run, and their JSON file.

Every later release must read every earlier format: give a new field a default, or raise FORMAT and migrate.
A file holds its own floors and labels, so it reads the same when the code that made them changes.
"""

import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

FORMAT = 2
LEADERBOARD = "leaderboard"
MODES = (LEADERBOARD, "model", "training")
OURS = "trimul"
OURS_IN_PLACE = "trimul add_to_input"
OURS_ALONE = "trimul alone"  # In a table of sums, our update without its sum.
OUR_NAMES = (OURS, OURS_IN_PLACE, OURS_ALONE)

RANKED, WARM, ISOLATED, QUEUED = "ranked", "warm", "isolated", "queued"
CLOCKS = {
    RANKED: "one call on an idle GPU, with new inputs before it and the reference after it",
    WARM: "one warm call on an idle GPU, which is not how the leaderboard ranks",
    ISOLATED: "one warm call on an idle GPU, the host's time included",
    QUEUED: "calls that wait in line on the GPU, so without the host's time",
}

Status = Literal["correct", "wrong", "error"]


@dataclass(frozen=True)
class Outcome:
    """One contender on one shape. A wrong result still has its times; an error has none."""

    status: Status
    mean_us: float | None = None
    median_us: float | None = None
    repeats: int = 0
    tolerance_used: float | None = None  # None also stands for infinity, which JSON lacks.
    error: str | None = None  # Only the exception's type: its message may hold the machine's paths.
    # The model and training modes have these instead of `tolerance_used`.
    relative_error: float | None = None  # In training, the worst gradient's. None also stands for infinity.
    extra_memory: float | None = None  # The peak above what was held before the call, as a multiple of x.
    queued_us: float | None = None  # For one call; the median of the rounds.
    queued_calls: int | None = None  # In a round. 0 if the host never got ahead; None if not tried.


@dataclass(frozen=True)
class Shape:
    label: str
    case: dict[str, Any]  # The arguments of generate_input, or the fields of a ModelCase.
    floor_us: dict[str, float]  # By pass. Only the leaderboard mode has floors and ceilings.
    outcomes: dict[str, Outcome]  # By contender.
    passes_us: dict[str, float] | None = None  # Our kernels' time by pass, if it was profiled.

    @property
    def total_floor_us(self) -> float:
        return sum(self.floor_us.values())

    @property
    def table(self) -> tuple[str, str]:
        """Its form and its precision. A file without forms has only the update alone."""
        return self.case.get("form", "alone"), self.case.get("precision", "")


@dataclass(frozen=True)
class Ceilings:
    copy_bytes_per_s: float  # Bytes read plus bytes written.
    fp16_flop_per_s: float


@dataclass(frozen=True)
class Results:
    date: str  # ISO 8601, in UTC.
    command: str
    card: str
    versions: dict[str, str | None]
    ceilings: Ceilings | None
    shapes: list[Shape]
    clock: str  # That of every `mean_us` and `median_us`.
    mode: str = LEADERBOARD

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for shape in self.shapes for name in shape.outcomes))

    @property
    def floor_us(self) -> float:
        return statistics.geometric_mean(shape.total_floor_us for shape in self.shapes)

    def outcomes(self, name: str) -> list[Outcome]:
        """On the shapes that the contender ran: in the model mode, some run only in one precision."""
        return [shape.outcomes[name] for shape in self.shapes if name in shape.outcomes]

    def status(self, name: str) -> Status:
        """The contender's worst status over the shapes."""
        found = {outcome.status for outcome in self.outcomes(name)}
        return "error" if "error" in found else "wrong" if "wrong" in found else "correct"

    def score_us(self, name: str) -> float | None:
        return mean_of_all([outcome.mean_us for outcome in self.outcomes(name)])


def mean_of_all(values: Sequence[float | None]) -> float | None:
    """The geometric mean. None if a value is missing, since a mean over fewer would not compare."""
    return statistics.geometric_mean(filter(None, values)) if values and all(values) else None


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def file_name(results: Results) -> str:
    card = re.sub(r"[^a-z0-9]+", "-", results.card.lower()).strip("-")
    return f"{results.mode}-{card}-{datetime.fromisoformat(results.date):%Y%m%d-%H%M%S}.json"


def save(results: Results, path: Path) -> None:
    text = json.dumps({"format": FORMAT, "mode": results.mode, **asdict(results)}, indent=1, allow_nan=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", encoding="utf-8")


def migrate_format_1(fields: dict[str, Any]) -> None:
    """Format 1 timed only warm calls on an idle GPU, and a model case's dtype was also its precision."""
    if fields["mode"] == LEADERBOARD:
        fields["clock"] = WARM
        return
    fields["clock"] = ISOLATED
    for shape in fields["shapes"]:
        shape["case"]["precision"] = shape["case"]["dtype"]


def is_complete(results: Results) -> bool:
    """Whether we ran on every shape, and the shapes that share a table have the same contenders."""
    fields: dict[tuple[str, str], set[str]] = {}
    return bool(results.shapes) and all(
        set(shape.outcomes) == fields.setdefault(shape.table, {OURS, *shape.outcomes})
        for shape in results.shapes
    )


def load(path: Path) -> Results:
    """Read a saved run, or raise a ValueError that says why it cannot be read."""
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise ValueError(f"it is not readable as JSON ({error})") from error
    if not isinstance(fields, dict) or "format" not in fields:
        raise ValueError("it is not a file of benchmark results")
    version = fields.pop("format")
    mode = fields.get("mode")
    if version not in (1, FORMAT) or mode not in MODES:
        raise ValueError(
            f"it has format {version} and mode {mode!r}; this release reads formats 1 to {FORMAT} in {MODES}"
        )
    try:
        if version == 1:
            migrate_format_1(fields)
        for shape in fields["shapes"]:
            shape["outcomes"] = {name: Outcome(**outcome) for name, outcome in shape["outcomes"].items()}
        fields["shapes"] = [Shape(**shape) for shape in fields["shapes"]]
        fields["ceilings"] = Ceilings(**fields["ceilings"]) if mode == LEADERBOARD else None
        results = Results(**fields)
        complete = is_complete(results)
        known_clock = results.clock in CLOCKS
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"it is damaged, or from a later release ({error!r})") from error
    if not known_clock:
        raise ValueError(f"it has the clock {results.clock!r}; this release reads {', '.join(CLOCKS)}")
    if not complete:
        raise ValueError("it lacks some contender's results")
    return results
