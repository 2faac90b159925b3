"""benchmarks/long.py at tiny sizes on the CPU, with its clock and its memory readings mocked."""

import pytest
import torch
from model_helpers import DIRECTIONS, formula, relative_error

from benchmarks import long, measuring

TINY = long.Sizes(medium=9, long=21, width=16, bound=20, piece=8)


@pytest.fixture
def readings(plain, monkeypatch):
    """What the mocks report: a bounded call's time over an unbounded one's, and any call's extra bytes."""
    values = {"slowdown": 1.5, "extra": 1000}
    for module in (long, measuring):
        monkeypatch.setattr(
            module, "time_once", lambda call, bound: 1e3 * (values["slowdown"] if bound else 1)
        )
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 10**6)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 10**6 + values["extra"])
    return values


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_its_reference_is_the_formula(direction):
    case, rows = long.Case(TINY.long, direction, TINY, "cpu"), torch.tensor([0, 7, 20])
    expected = formula(case.x, direction, case.mask, **case.weights)[rows]
    assert relative_error(case.in_float32(rows, TINY.piece), expected) < 1e-5


@pytest.mark.parametrize(
    ("change", "missed"), [({}, 0), ({"slowdown": 1.7}, 2), ({"extra": 10**6}, 2), ({"extra": 81 * 10**9}, 4)]
)
def test_it_fails_when_a_target_is_missed(readings, capsys, change, missed):
    readings.update(change)
    assert long.report(TINY, "cpu") == (not missed)
    report = capsys.readouterr().out
    assert (report.count("MISSED |"), report.count("met |")) == (missed, 8 - missed)
    assert report.count("without it 1.00 ms") == report.count("relative error") == 2


def test_it_notices_a_slightly_wrong_update(readings, monkeypatch, capsys):
    in_float32 = long.Case.in_float32
    monkeypatch.setattr(long.Case, "in_float32", lambda *arguments: 1.005 * in_float32(*arguments))
    assert not long.report(TINY, "cpu")
    assert capsys.readouterr().out.count("MISSED |") == 2
