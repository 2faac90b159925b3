"""Standing between a job and whatever started it, so that signals and job control work as if nothing did."""

import contextlib
import ctypes
import errno
import os
import resource
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence

PR_SET_PDEATHSIG = 1
SI_QUEUE = -1
SI_KERNEL = 0x80

CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
FROM_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *STOPS}
"""The kernel sends these to a whole process group."""
FROM_HANGUP = {signal.SIGHUP, signal.SIGCONT}
"""The kernel sends these to a session's leader alone, and later to the foreground process group."""

LIBC = ctypes.CDLL(None)


def hold_signals() -> Callable[[], None]:
    """Block them all, for sigwaitinfo. The result undoes that in a child, between fork and exec."""
    launcher = os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
    on_sigchld = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, it never comes.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # The child must not raise KeyboardInterrupt.

    def in_child() -> None:
        LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # SIGKILL cannot be passed on.
        if os.getppid() != launcher:  # It came before the prctl.
            signal.raise_signal(signal.SIGKILL)
        signal.signal(signal.SIGCHLD, on_sigchld)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    return in_child


def start(
    command: Sequence[str], environment: Mapping[bytes, bytes], in_child: Callable[[], None]
) -> subprocess.Popen[bytes]:
    """As execvp does. Popen also restores SIGPIPE and SIGXFSZ, which Python ignores as it starts."""

    def spawn(program: str, arguments: Sequence[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            arguments, executable=program, env=environment, close_fds=False, preexec_fn=in_child
        )

    program = shutil.which(command[0]) or command[0]
    try:
        return spawn(program, command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return spawn("/bin/sh", ["/bin/sh", program, *command[1:]])  # a script with no #! line


def has_reached(job: int, received: signal.struct_siginfo) -> bool:
    """Whether the job sent this signal, or is known to have had it too."""
    if received.si_code != SI_KERNEL:
        return received.si_pid == job
    leads_session = os.getsid(0) == os.getpid()
    to_group = FROM_TERMINAL if leads_session else FROM_TERMINAL | FROM_HANGUP
    return received.si_signo in to_group and os.getpgid(job) == os.getpgrp()


def pass_on(job: int, received: signal.struct_siginfo) -> None:
    if received.si_code == SI_QUEUE:
        value = ctypes.c_void_p(received.si_status)  # si_status overlays si_value in siginfo_t.
        LIBC.sigqueue(job, received.si_signo, value)
        return
    with contextlib.suppress(PermissionError):  # The job may have become another user's.
        os.kill(job, received.si_signo)


def take_default_action(number: int) -> None:
    """Stop or die of this signal."""
    if number in CATCHABLE:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)  # While it is blocked, so that it and one that is pending act as one.
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, CATCHABLE & {number})
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def stop_with(job: int) -> None:
    """If the job is stopped, stop too, since a shell watches only the launcher."""
    state = os.waitid(os.P_PID, job, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    continued = signal.SIGCONT in signal.sigpending()  # Stopping would discard it.
    if state is not None and state.si_code == os.CLD_STOPPED and not continued:
        take_default_action(state.si_status)


def supervise(job: subprocess.Popen[bytes]) -> int:
    """Pass signals on to the job until it ends, and return its status as subprocess gives it."""
    # Whoever stops the job by its own pid will continue it that way, and would leave the launcher stopped.
    asked_to_stop = False
    while job.poll() is None:
        received = signal.sigwaitinfo(CATCHABLE)
        if received.si_signo != signal.SIGCHLD and not has_reached(job.pid, received):
            pass_on(job.pid, received)
        if received.si_signo in STOPS:
            asked_to_stop = True
        elif received.si_signo == signal.SIGCONT:
            asked_to_stop = False
        if asked_to_stop:
            stop_with(job.pid)
    return job.returncode


def end_as(status: int) -> int:
    """Die of the signal that the job died of, if it did. Otherwise, or as pid 1, return an exit status."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The launcher's core would replace the job's.
    take_default_action(-status)
    return 128 - status
