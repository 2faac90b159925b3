"""The calls of each kind, what --compare has measured of them, and both in words."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trimul.runtime.limit import in_words

OWN_CODE = "the model's own code"


class Kind(NamedTuple):
    """What some calls share, so that they cost the same. The report has these names."""

    layer: str
    options: str  # the other arguments of the model's call, which are known only with --compare
    direction: str
    shape: tuple[int, ...]
    hidden: int
    dtype: str
    update_dtype: str
    residual: bool
    in_place: bool
    dropout_shape: tuple[int, ...] | None
    gradients: tuple[str, ...]  # "x", "weights", both or neither
    workspace_bound: int | None
    device: str
    card: str | None
    path: str
    reason: str  # why that is not the fastest path


class Cost(NamedTuple):
    """Of one call. The report has these names."""

    forward_seconds: float
    backward_seconds: float
    warm_up_seconds: float  # with any compiling and tuning
    peak_bytes: int | None  # beyond what was allocated before it. It is known only on a GPU.


@dataclass
class Tally:
    kind: Kind
    calls: int = 0
    backward_calls: int = 0  # counted only with --compare
    tried: bool = False  # --compare has timed it, or has failed to.
    ours: Cost | None = None
    theirs: Cost | None = None
    not_compared: str = ""

    def seconds(self, cost: Cost) -> float:
        return self.calls * cost.forward_seconds + self.backward_calls * cost.backward_seconds

    def record(self) -> dict[str, Any]:
        return self.kind._asdict() | {
            "calls": self.calls,
            "backward_calls": self.backward_calls if self.tried else None,
            "ours": self.ours and self.ours._asdict(),
            "theirs": self.theirs and self.theirs._asdict(),
            "not_compared": self.not_compared or None,
        }


class Gain(NamedTuple):
    """Over the calls that were compared. The report has these names."""

    calls: int
    slower_calls: int
    our_seconds: float
    their_seconds: float
    saved_seconds: float
    saved_share: float  # of the time that the job would have taken with the model's own code
    our_peak_bytes: int | None
    their_peak_bytes: int | None


def gain_of(tallies: Sequence[Tally], job_seconds: float) -> Gain | None:
    """`job_seconds` leaves out the time that comparing took."""
    compared = [(tally, tally.ours, tally.theirs) for tally in tallies if tally.ours and tally.theirs]
    if not compared:
        return None
    our_seconds = sum(tally.seconds(ours) for tally, ours, _ in compared)
    their_seconds = sum(tally.seconds(theirs) for tally, _, theirs in compared)
    slower = [tally for tally, ours, theirs in compared if tally.seconds(ours) > tally.seconds(theirs)]
    other_seconds = max(job_seconds - our_seconds, 0.0)
    return Gain(
        calls=sum(tally.calls for tally, _, _ in compared),
        slower_calls=sum(tally.calls for tally in slower),
        our_seconds=our_seconds,
        their_seconds=their_seconds,
        saved_seconds=their_seconds - our_seconds,
        saved_share=(their_seconds - our_seconds) / (other_seconds + their_seconds),
        our_peak_bytes=highest_peak([ours for _, ours, _ in compared]),
        their_peak_bytes=highest_peak([theirs for _, _, theirs in compared]),
    )


def highest_peak(costs: Sequence[Cost]) -> int | None:
    return max((cost.peak_bytes for cost in costs if cost.peak_bytes is not None), default=None)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def calls_by_path(tallies: Sequence[Tally], declined: int) -> Counter[str]:
    paths = Counter({OWN_CODE: declined})
    for tally in tallies:
        paths[tally.kind.path] += tally.calls
    return +paths


def describe_calls(paths: Counter[str]) -> str:
    total = counted(paths.total(), "call")
    if len(paths) == 1 and OWN_CODE not in paths:  # The line has named that path already.
        return total
    return f"{total}: " + ", ".join(f"{count} on {path}" for path, count in paths.most_common())


def describe_seconds(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


def describe_gain(gain: Gain) -> list[str]:
    times = (
        f"the {gain.calls} compared took {describe_seconds(gain.our_seconds)} "
        f"against an estimated {describe_seconds(gain.their_seconds)} in {OWN_CODE}"
    )
    change = f"{describe_seconds(abs(gain.saved_seconds))}, or {abs(gain.saved_share):.1%} of the job"
    if gain.saved_seconds < 0:
        parts = [f"trimul was SLOWER: {times}, which added {change}"]
    else:
        parts = [f"{times}, which saved {change}"]
        if gain.slower_calls:
            parts.append(f"trimul was SLOWER in {gain.slower_calls} of them")
    if gain.our_peak_bytes is not None and gain.their_peak_bytes is not None:
        ours = in_words(gain.our_peak_bytes)
        parts.append(f"a call's peak memory was {ours} against {in_words(gain.their_peak_bytes)}")
    return parts


def describe_uncompared(tallies: Sequence[Tally]) -> list[str]:
    reasons: Counter[str] = Counter()
    for tally in tallies:
        if tally.not_compared:
            reasons[tally.not_compared] += tally.calls
    return [f"not compared: {counted(count, 'call')}, because {why}" for why, count in reasons.items()]
