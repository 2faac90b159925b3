"""Saved results of every format, through --show.

Never update the samples. All but invented.json are a few shapes of real runs.
"""

import json
from pathlib import Path

import pytest
import torch

from benchmarks import ROOT, run, saved

HERE = Path(__file__).parent
INVENTED = HERE / "format_1" / "invented.json"


def holds(whole, part):
    """Whether every value of `part` is at the same place in `whole`."""
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize(
    ("version", "mode", "clocks", "row"),
    [
        (1, "leaderboard", ["warm"], "N256-B2-D128 | 221 | 395 | 622 | 2274 | 134 | 1.65x"),
        (1, "model", ["isolated"], "cuEquivariance, outgoing | 1213 | 1213 | 7.63x | 7.63x"),
        (1, "training", ["isolated"], "trimul, outgoing, biases | 3257 | 3257 | - | -"),
        (2, "leaderboard", ["ranked"], "N256-B2-D128 | 223 | 569 | 2277 | 134 | 1.67x"),
        (2, "model", ["isolated", "queued"], "cuEquivariance, outgoing | 49 | 269 | 115 | 1.29x | 0.78x"),
        (2, "training", ["isolated", "queued"], "trimul, outgoing, biases | 588 | 588 | - | -"),
    ],
)
def test_files_open_whole_and_name_their_clocks(version, mode, clocks, row, tmp_path, capsys):
    path = HERE / f"format_{version}" / f"{mode}.json"
    old = json.loads(path.read_text())
    results = saved.load(path)
    assert (old["format"], results.clock) == (version, clocks[0])
    saved.save(results, tmp_path / "new.json")
    assert holds(json.loads((tmp_path / "new.json").read_text()), old | {"format": saved.FORMAT})
    assert saved.load(tmp_path / "new.json") == results

    assert run.main(["--show", str(path)]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert f"| {row} |" in printed
    assert [name for name in saved.CLOCKS if f"{name} clock" in printed.lower()] == clocks
    assert ("queued" in printed) == ("queued" in clocks)


def test_the_leaderboards_tables(printed_rows):
    assert run.main(["--show", str(INVENTED)]) == 0
    rows = printed_rows()
    assert ["large", "400", "1200 (wrong)", "200", "2.00x"] in rows
    assert ["geometric mean", "200", "600", "100", "2.00x"] in rows
    assert ["small", "5 (5%)", "40 (40%, 2.00x)", "15 (15%, 1.50x)", "25 (25%, 1.25x)", "15 (15%)"] in rows
    assert ["other", "600", "3.00x", "inf", "wrong on 1 of 2"] in rows


def test_the_model_modes_tables(printed_rows):
    assert run.main(["--show", str(HERE / "format_2" / "model.json")]) == 0
    rows = printed_rows()
    assert ["cuEquivariance, outgoing", "378", "1064", "634", "4.70x", "3.55x"] in rows
    assert ["trimul / cuEquivariance, outgoing", "1.29", "0.46", "0.77", "-", "-"] in rows
    assert ["trimul add_to_input, outgoing", "63", "126", "89", "-", "-"] in rows
    assert ["trimul add_to_input / trimul, outgoing", "1.00", "1.01", "1.01", "-", "-"] in rows
    assert ["cuEquivariance, incoming", "autocast", "5.5e-03", "4.0x", "correct"] in rows


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/results/*.json")), ids=lambda path: path.stem)
def test_the_published_results_open(path):
    assert run.main(["--show", str(path)]) == 0


def test_show_draws_the_readmes_chart_only_when_asked_and_needs_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run.main(["--show", str(INVENTED)]) == 0
    assert not list(tmp_path.iterdir())
    assert run.main(["--show", str(INVENTED), "--chart"]) == 0
    chart = (tmp_path / "docs" / "benchmark.svg").read_text(encoding="utf-8")
    assert "Example card: time for one call on the warm clock" in chart


def changed(**fields):
    return json.dumps(json.loads(INVENTED.read_text()) | fields)


UNREADABLE = {
    "empty": ("", "not readable as JSON"),
    "other JSON": ("[]", "not a file of benchmark results"),
    "later format": (changed(format=3), "this release reads"),
    "no clock": (changed(format=2), "damaged"),
    "later clock": (changed(format=2, clock="sundial"), "this release reads"),
    "uneven": (changed().replace('"other":', '"another":', 1), "lacks"),
    "later mode": (changed(mode="other"), "this release reads"),
    "missing field": (changed(shapes=[{}]), "damaged"),
    "no shapes": (changed(shapes=[]), "lacks"),
}


@pytest.mark.parametrize(("text", "reason"), UNREADABLE.values(), ids=UNREADABLE)
def test_show_says_why_it_cannot_read_a_file(text, reason, tmp_path):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(SystemExit, match=reason):
        run.main(["--show", str(tmp_path / "bad.json"), "--chart", str(tmp_path / "chart.svg")])
