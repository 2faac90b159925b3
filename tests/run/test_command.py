"""What passes through `trimul run`, and what it says when it cannot help. Only one job imports torch."""

import importlib.metadata
import json
import os
import signal
import subprocess
import sys

import pytest
from running import QUICKLY, TRIMUL_RUN, environment, reports, trimul_run

from trimul.__main__ import main
from trimul.run.lines import NOTHING

SCRIPT = (sys.executable, "-c", "from trimul_command import main; main()", "run")
"""What the installed `trimul` script does."""
LAUNCHERS = {"module": TRIMUL_RUN, "joined": (sys.executable, "-umtrimul", "run"), "script": SCRIPT}
each_launcher = pytest.mark.parametrize("launcher", LAUNCHERS.values(), ids=LAUNCHERS)
OPTIONS = ("sh", "-c", 'echo "$TRIMUL_RUN_CHECK,$TRIMUL_RUN_PRECISION"')


def test_arguments_input_output_and_status_pass_through():
    code = "import sys; print(sys.argv[1:], sys.stdin.read()); print('oops', file=sys.stderr); sys.exit(7)"
    arguments = ["--check", "-h", "--", "two words", "", "$HOME"]
    run = trimul_run(sys.executable, "-c", code, *arguments, launcher=TRIMUL_RUN, status=7, input="given")
    assert run.stdout == f"{arguments} given\n"
    first, last = run.stderr.splitlines()
    assert first == "oops"
    assert last.startswith("trimul: nothing was patched")


def test_a_command_need_not_be_python_and_keeps_its_open_files(tmp_path):
    with open(tmp_path / "log", "w") as log:
        script = f'echo "$TRIMUL_RUN_FOLDER" >&{log.fileno()}'
        run = trimul_run("--", "bash", "-c", script, pass_fds=[log.fileno()], variables={"TMPDIR": tmp_path})
    assert (tmp_path / "log").read_text().startswith(str(tmp_path / "trimul-run-"))
    assert os.listdir(tmp_path) == ["log"]
    assert len(reports(run)) == 1


@each_launcher
def test_the_launcher_imports_nothing_heavy(tmp_path, launcher):
    for name in ("torch", "triton", "numpy"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    path = os.pathsep.join([str(tmp_path), environment()["PYTHONPATH"]])
    trimul_run("true", launcher=launcher, variables={"PYTHONPATH": path})


def test_any_other_import_registers_the_operators(tmp_path):
    """Even in another package's `python -m other run`, which has the same sys.argv as the launcher."""
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "__init__.py").write_text("import trimul")
    (tmp_path / "other" / "__main__.py").write_text("import torch; torch.ops.trimul.update")
    trimul_run("-m", "trimul", "run", launcher=(sys.executable, "-m", "other", "run"), cwd=tmp_path)


@each_launcher
def test_the_job_inherits_cores_and_signals_as_it_would_alone(launcher):
    def as_a_scheduler_might():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    job = ("grep", "-E", "^(SigBlk|SigIgn|Cpus_allowed):", "/proc/self/status")
    for prepare in (None, as_a_scheduler_might):
        options = {"preexec_fn": prepare, "variables": {"OMP_PROC_BIND": "close", "OMP_PLACES": "cores"}}
        alone = trimul_run(*job, launcher=(), **options)
        assert trimul_run(*job, launcher=launcher, **options).stdout == alone.stdout


@each_launcher
def test_the_environment_gains_only_the_launchers_own_variables(tmp_path, launcher):
    """With no locale, Python sets LC_CTYPE for itself."""
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['ADDED'] = os.environ.pop('TAKEN')")
    path = os.fsencode(os.pathsep.join([str(tmp_path), environment()["PYTHONPATH"]]))
    given = {b"PATH": os.environb[b"PATH"], b"PYTHONPATH": path, b"TAKEN": b"a=b", b"BYTES": b"\xff\n"}
    printed = subprocess.run([*launcher, "env", "-0"], env=given, capture_output=True, check=True).stdout
    seen = dict(entry.split(b"=", 1) for entry in printed.split(b"\0")[:-1])
    seen[b"PYTHONPATH"] = seen[b"PYTHONPATH"].partition(b":")[2]
    assert {name: value for name, value in seen.items() if not name.startswith(b"TRIMUL_RUN_")} == given


@pytest.mark.parametrize("name", ["./job", "job"])
def test_a_script_with_no_interpreter_line_runs_under_sh(tmp_path, name):
    (tmp_path / "job").write_text('echo "$#: $1"; exit 3')
    (tmp_path / "job").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.environ["PATH"]])
    run = trimul_run(name, "two words", cwd=tmp_path, variables={"PATH": path}, status=3)
    assert run.stdout == "1: two words\n"


@pytest.mark.parametrize(
    ("arguments", "seen"),
    [
        ([], ",torch"),
        (["--precision", "tf32"], ",tf32"),
        (["--check", "--precision", "ieee", *TRIMUL_RUN], "1,ieee"),
        (["--check", "--precision", "ieee", *TRIMUL_RUN, "--precision", "torch"], "1,torch"),
        (["--precision", "tf32", *TRIMUL_RUN, "--check"], "1,tf32"),
    ],
)
def test_outer_options_hold_unless_the_inner_gives_its_own(arguments, seen):
    run = trimul_run(*arguments, *OPTIONS)
    assert run.stdout == f"{seen}\n"
    assert reports(run) == [NOTHING]


def test_an_outer_run_keeps_its_limit_its_comparing_and_its_report(tmp_path):
    script = """echo "$TRIMUL_RUN_COMPARE,$TRIMUL_RUN_MAX_WORKSPACE,$TRIMUL_RUN_REPORT"
        for process in 1 2; do echo '{"calls": {"path": 3}}' > "$TRIMUL_RUN_FOLDER/$process.json"; done
        exit 7"""
    outer = "--compare", "--max-workspace", "1.5x", "--report", "report.json"
    run = trimul_run(*outer, *QUICKLY, "/bin/sh", "-c", script, cwd=tmp_path, status=7)
    assert run.stdout == "1,1.5x,1\n"
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["status"], report["calls"], len(report["processes"])) == (7, {"path": 6}, 2)


def test_a_job_that_met_no_layer_and_was_killed_has_a_report_without_its_arguments(tmp_path):
    trimul_run("--report", "report.json", "/bin/sh", "-c", "kill -9 $$", cwd=tmp_path, status=-9)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report.pop("seconds") > 0
    assert report == {"format": 1, "program": "sh", "status": -9, "calls": {}, "processes": []}


@pytest.mark.parametrize(
    ("removed", "message"), [("out", "cannot write the report"), ("$TRIMUL_RUN_FOLDER", "there is no report")]
)
def test_a_report_that_is_lost_leaves_the_jobs_status_alone(tmp_path, removed, message):
    (tmp_path / "out").mkdir()
    run = trimul_run("--report", "out/report.json", "sh", "-c", f'rmdir "{removed}"', cwd=tmp_path)
    assert message in reports(run)[-1]


def test_the_help_leads_with_run_and_there_is_a_version(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["trimul", "--help"])
    with pytest.raises(SystemExit):
        main()
    assert capsys.readouterr().out.startswith("usage: trimul run ")
    monkeypatch.setattr(sys, "argv", ["trimul", "--version"])
    assert main() == 0
    installed = [found.version for found in importlib.metadata.distributions(name="trimul")]
    assert capsys.readouterr().out.startswith(f"trimul {installed[0] if installed else '(not installed'}")


def test_a_temporary_folder_that_cannot_be_used_is_passed_over(tmp_path):
    assert reports(trimul_run("true", variables={"TMPDIR": tmp_path / "absent"})) == [NOTHING]


def test_a_job_may_clear_the_temporary_folder(tmp_path):
    run = trimul_run("sh", "-c", 'rmdir "$TRIMUL_RUN_FOLDER"', variables={"TMPDIR": tmp_path})
    assert run.stderr == ""


def test_a_closed_standard_error_stays_closed():
    trimul_run("sh", "-c", "test ! -e /proc/$$/fd/2", preexec_fn=lambda: os.close(2))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "no command was given"),
        (["--check"], 2, "no command was given"),
        (["./absent", "predict"], 127, "cannot start './absent': not found"),
        ([__file__], 126, "Permission denied"),
        (["--max-workspace", "8", "true"], 2, "--max-workspace is '8'; expected a positive size such as 8GB"),
        (["--report", "/", "true"], 2, "--report is '/', but it is a folder"),
        (["--report", f"{__file__}/report.json", "true"], 2, "its folder does not exist"),
    ],
)
def test_a_command_that_cannot_start_gets_one_line(arguments, status, message):
    (line,) = trimul_run(*arguments, status=status).stderr.splitlines()
    assert line.startswith("trimul run: ")
    assert message in line


def test_a_bad_precision_is_refused():
    assert "invalid choice: 'full'" in trimul_run("--precision", "full", "true", status=2).stderr
