"""What passes through `trimul run`, and what it says when it cannot help. Few of these import torch."""

import fcntl
import os
import select
import signal
import subprocess
import sys
import termios
import venv

import pytest
from running import QUICKLY, TRIMUL_RUN, environment, reports, trimul_run

WAITS = "import os, sys; print(os.getpid(), flush=True); sys.stdin.read()"


def start(code, **options):
    """It is running once this returns."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    job = subprocess.Popen(
        [*QUICKLY, sys.executable, "-c", code], env=environment(), text=True, **pipes | options
    )
    assert job.stdout.readline()
    return job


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


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"])
def test_a_signal_reaches_the_command(name):
    with start(f"import signal, sys; signal.signal(signal.{name}, lambda *_: sys.exit(42)); {WAITS}") as job:
        job.send_signal(signal.Signals[name])
        assert job.wait(30) == 42


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE])
def test_it_dies_of_the_signal_that_the_command_died_of(number):
    trimul_run("sh", "-c", f"kill -{int(number)} $$", status=-number)


def test_killing_it_ends_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with start(WAITS) as job:
        job.kill()
        assert select.select([job.stdout], [], [], 30)[0], "the command still holds its output open"


def test_ctrl_c_reaches_the_command_once():
    code = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print(flush=True)
senders = [signal.sigwaitinfo([signal.SIGINT]).si_pid]
while another := signal.sigtimedwait([signal.SIGINT], 0.5):
    senders.append(another.si_pid)
print(senders)
"""
    keyboard, terminal = os.openpty()
    take_terminal = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    with start(code, stdin=terminal, **take_terminal) as job:
        os.write(keyboard, b"\x03")
        assert job.communicate(timeout=30)[0] == "[0]\n"  # only the kernel
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "no command was given"),
        (["--check"], 2, "no command was given"),
        (["./absent", "predict"], 127, "cannot start './absent': not found"),
        ([__file__], 126, "Permission denied"),
    ],
)
def test_a_command_that_cannot_start_gets_one_line(arguments, status, message):
    (line,) = trimul_run(*arguments, status=status).stderr.splitlines()
    assert line.startswith("trimul run: ")
    assert message in line


def test_a_bad_precision_is_refused():
    assert "invalid choice: 'full'" in trimul_run("--precision", "full", "true", status=2).stderr


def test_an_existing_sitecustomize_still_runs_and_nothing_heavy_is_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs ran'); mark = 5")
    code = "import sys, sitecustomize; print(sitecustomize.mark, {'torch', 'trimul'} & set(sys.modules))"
    run = trimul_run(sys.executable, "-c", code, variables={"PYTHONPATH": tmp_path})
    assert run.stdout == "theirs ran\n5 set()\n"


def test_a_python_without_trimul_gets_one_line_and_runs_its_job(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "torch.py").touch()
    python = tmp_path / "other" / "bin" / "python"
    run = trimul_run(python, "-c", "import torch; print('done')", cwd=tmp_path, variables={"PYTHONPATH": ""})
    assert run.stdout == "done\n"
    assert run.stderr == f"trimul: nothing was patched, because trimul is not installed in {python}\n"
