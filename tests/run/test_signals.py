"""Signals and job control through `trimul run`. No job imports torch."""

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
from running import QUICKLY, environment, trimul_run

from trimul.run import supervisor

WAITS = "import os, sys; print(os.getpid(), flush=True); sys.stdin.read()"
LISTENS = """
import os, signal
awaited = signal.valid_signals()
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print(os.getpid(), flush=True)
while True:
    received = signal.sigwaitinfo(awaited)
    print(received.si_signo, received.si_pid, received.si_status, flush=True)
"""


@contextlib.contextmanager
def start(code, **options):
    """The launcher and its job's pid, once that is running. They are a process group, as under a shell."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    options = pipes | {"preexec_fn": os.setpgrp, "bufsize": 0} | options
    with subprocess.Popen([*QUICKLY, sys.executable, "-c", code], env=environment(), **options) as launcher:
        try:
            yield launcher, *next_line(launcher)
        finally:
            launcher.kill()


@contextlib.contextmanager
def start_on_a_terminal(code):
    """The launcher, which leads the session, and the terminal's other end."""

    def take_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    other_end, terminal = os.openpty()
    options = {"stdin": terminal, "start_new_session": True, "preexec_fn": take_terminal}
    with open(other_end, "wb", 0) as keyboard, open(terminal), start(code, **options) as (launcher, _):
        yield launcher, keyboard


def next_line(launcher):
    assert select.select([launcher.stdout], [], [], 30)[0], "the job is silent"
    return [int(word) for word in launcher.stdout.readline().split()]


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("T")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # A killed launcher leaves its folder behind.


def test_every_catchable_signal_reaches_the_job():
    with start(LISTENS) as (launcher, _):
        for number in sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}):
            launcher.send_signal(number)
            assert next_line(launcher)[:2] == [number, launcher.pid]


def test_a_queued_signal_keeps_its_value():
    with start(LISTENS) as (launcher, _):
        ctypes.CDLL(None).sigqueue(launcher.pid, int(signal.SIGRTMIN), ctypes.c_void_p(42))
        assert next_line(launcher) == [signal.SIGRTMIN, launcher.pid, 42]


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE, signal.SIGINT, signal.SIGRTMIN + 1]
)
def test_it_dies_of_the_signal_that_the_job_died_of(number):
    def allow_interrupts():  # A shell's background job inherits them ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    trimul_run("sh", "-c", f"kill -{int(number)} $$", status=-number, preexec_fn=allow_interrupts)


def test_killing_it_ends_the_job():
    with start(WAITS) as (launcher, _):
        launcher.kill()
        assert next_line(launcher) == []


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_it_stops_and_continues_with_the_job(send):
    with start(WAITS) as (launcher, job):
        for _ in range(2):
            send(launcher.pid, signal.SIGTSTP)
            wait_until(lambda: is_stopped(launcher.pid))
            assert is_stopped(job)
            assert os.WSTOPSIG(os.waitpid(launcher.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
            send(launcher.pid, signal.SIGCONT)
            wait_until(lambda: not is_stopped(job))
        launcher.stdin.close()
        assert launcher.wait(30) == 0


def test_a_second_request_to_stop_that_is_still_pending_does_not_stop_it_twice():
    code = """
import os, runpy, signal, sys
supervisor = runpy.run_path(sys.argv[1])
supervisor["hold_signals"]()
os.kill(os.getpid(), signal.SIGTSTP)
supervisor["take_default_action"](signal.SIGTSTP)
"""
    with subprocess.Popen(
        [sys.executable, "-c", code, supervisor.__file__], preexec_fn=os.setpgrp
    ) as process:
        try:
            wait_until(lambda: is_stopped(process.pid))
            process.send_signal(signal.SIGCONT)
            assert process.wait(10) == 0
        finally:
            process.kill()


def test_a_job_that_is_stopped_and_continued_by_its_own_pid_still_ends():
    with start(WAITS) as (launcher, job):
        os.kill(job, signal.SIGSTOP)
        wait_until(lambda: is_stopped(job))
        time.sleep(0.1)  # for the launcher to hear of it
        os.kill(job, signal.SIGCONT)
        launcher.stdin.close()
        assert launcher.wait(30) == 0


@pytest.mark.parametrize(
    ("key", "number"), [(b"\x03", signal.SIGINT), (b"\x1c", signal.SIGQUIT), (b"\x1a", signal.SIGTSTP)]
)
def test_a_key_reaches_the_job_once(key, number):
    with start_on_a_terminal(LISTENS) as (launcher, keyboard):
        keyboard.write(key)
        assert next_line(launcher)[:2] == [number, 0]  # from the kernel
        launcher.send_signal(signal.SIGRTMAX)  # Any other pending signal would come before it.
        assert next_line(launcher)[0] == signal.SIGRTMAX


def test_ctrl_c_reaches_a_job_that_makes_its_own_process_group_as_timeout_does():
    with start_on_a_terminal(f"import os; os.setpgrp(){LISTENS}") as (launcher, keyboard):
        keyboard.write(b"\x03")
        assert next_line(launcher)[0] == signal.SIGINT


def test_a_hangup_reaches_the_job():
    with start_on_a_terminal(LISTENS) as (launcher, keyboard):
        keyboard.close()
        assert next_line(launcher)[0] == signal.SIGHUP
