"""benchmarks/jobs.py: the parts that need no GPU."""

import json
from pathlib import Path

import pytest
from outside import ROOT, run_outside

from benchmarks import jobs

COUNT = """
import sys
sys.path[:0] = sys.argv[1:]
from benchmarks import jobs
from trimul.run.ledger import LEDGER
jobs.COUNTED_CALLS = 10
(figure,) = jobs.measure_counting()
print(sum(tally.calls for tally in LEDGER.tallies.values()))
"""


def test_it_times_the_real_counter_and_leaves_no_exit_line(tmp_path):
    (tmp_path / "count.py").write_text(COUNT)
    run = run_outside(tmp_path, "count.py", ROOT, ROOT / "src")
    assert run.stdout == "50\n"  # in five repeats
    assert "trimul:" not in run.stderr


@pytest.mark.parametrize(("estimate", "met"), [(0.0119, True), (0.0121, False), (0.0079, False)])
def test_the_estimate_is_judged_against_the_timed_saving_of_one_pass(monkeypatch, estimate, met):
    def run_job(line, env):
        if "--report" not in line:
            return b"0.05\n"
        comparison = {"saved_seconds": estimate * (1 + jobs.STACK_PASSES)}
        report = Path(line[line.index("--report") + 1])
        report.write_text(json.dumps({"processes": [{"comparison": comparison}]}))
        return b"0.04\n"

    monkeypatch.setattr(jobs.subprocess, "check_output", run_job)
    figure, _ = jobs.measure_estimate()
    assert figure.met == met
