"""Forwards signals to the job, so that it gets each exactly once, as it would without `run`.

The job stays in our process group, so the terminal and `kill -- -PGID` reach it by themselves.

    sent to             the job is                          so we
    us alone            anywhere                            pass it on
    every process       anywhere                            do nothing
    our group           in our group                        do nothing
    our group           in its own, and we lead ours        pass it on to the job's group
    our group           in its own, and we don't lead ours  do nothing

The last two are for commands such as `timeout`, which make themselves a group's leader. In our
place such a job would have stayed in the group if it led it already, and left it otherwise.

When Ctrl-Z or the terminal stops the job, we stop too, since the shell waits for us.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import stat
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable

_NOT_RELAYED = {
    *(signal.SIGKILL, signal.SIGSTOP),  # these can't be caught
    *(signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ),  # these tell of what we ourselves did
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS),
}
_RELAYED = signal.valid_signals() - _NOT_RELAYED
_STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_OF_A_TERMINAL = {signal.SIGWINCH, *_STOPPING}
"""In a terminal, these say nothing of why a job might end. Elsewhere, they may be a warning."""
_HARMLESS = {signal.SIGCONT, *_OF_A_TERMINAL}
_FIRST_QUEUED = getattr(signal, "SIGRTMIN", signal.NSIG)
"""The kernel merges repeats of a pending signal below this number, and queues the others."""
FORGET_SECONDS = 1.0
ANSWER_SECONDS = 10.0
_FORGET = 0
_INPUT, _OUTPUT = 0, 1


class SignalRelay:
    """Catches this process's signals, and forwards those that did not reach the job as well.

    On the main thread, call `prepare` just before each start of the job, and `follow` just after.
    """

    def __init__(self, on_signal: Callable[[str], None]) -> None:
        self._on_signal = on_signal
        self._received: deque[int] = deque()
        self._ending_signal: int | None = None
        self._job = 0
        self._command: list[str] = []
        self._group_probe: SignalProbe | None = None
        self._outside_probe: SignalProbe | None = None
        """A probe outside our process group, once the job has left that."""
        self._asked_to_stop = False
        self._lent_terminal = False
        self._forgot_at = time.monotonic()

        # The job inherits what is ignored, as under nohup. It may yet set a handler of its own.
        self._ignored = {each for each in _RELAYED if signal.getsignal(each) == signal.SIG_IGN}

    def prepare(self) -> None:
        for number in self._ignored:
            signal.signal(number, signal.SIG_IGN)
        for received in self._received.copy():
            if received in _HARMLESS | self._ignored:  # it came between two starts
                self._received.remove(received)
        self._outside_probe = None
        self._asked_to_stop = self._lent_terminal = False
        self._catch(_RELAYED - self._ignored)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the job's status is lost

    def follow(self, job: int, command: list[str]) -> None:
        self._job = job
        self._command = command
        self._catch(self._ignored)
        self._group_probe = self._new_probe()

    def relay(self) -> None:
        """Forward waiting signals. Call often while the job runs, and never after it is reaped."""
        has_left = self._job_has_left_our_group()
        if has_left and self._outside_probe is None:
            self._outside_probe = self._new_probe(outside_our_group=True)
        while self._received:
            self._pass_on(self._received.popleft())
        if has_left and _lend_terminal(self._job):
            self._lent_terminal = True
            os.killpg(self._job, signal.SIGCONT)  # it may have been stopped for reading too soon
        self._stop_with_the_job()
        if time.monotonic() - self._forgot_at > FORGET_SECONDS and not self._received:
            self._forgot_at = time.monotonic()
            for probe in filter(None, (self._group_probe, self._outside_probe)):
                probe.forget_old()

    def job_has_ended(self) -> None:
        while self._received:  # the job may have died of one of these
            self._report(self._received.popleft())
        for probe in filter(None, (self._group_probe, self._outside_probe)):
            probe.close()
        if self._lent_terminal:
            _take_terminal_back(self._job)
        for number in _STOPPING - self._ignored:
            signal.signal(number, signal.SIG_DFL)

    def interruptions(self) -> int:
        """How many terminating signals this process has received since the job ended."""
        return sum(number in _ENDING - self._ignored for number in self._received.copy())

    def told_to_end(self) -> str:
        """The name of a signal that asked us to end, or that came when no job could take it."""
        unheeded = [each for each in self._received.copy() if each not in _HARMLESS | self._ignored]
        number = self._ending_signal or next(iter(unheeded), None)
        return _name(number) if number else ""

    def _catch(self, numbers: set[signal.Signals]) -> None:
        for number in numbers:
            signal.signal(number, lambda received, _: self._received.append(received))

    def _new_probe(self, outside_our_group: bool = False) -> SignalProbe | None:
        """None if it can't start. Then every signal is forwarded: twice is better than never."""
        try:
            return SignalProbe(self._command, outside_our_group)
        except OSError:
            return None

    def _job_has_left_our_group(self) -> bool:
        """Whether the job has a process group of its own only because we lead ours."""
        we_lead_it = os.getpgrp() == os.getpid()
        return we_lead_it and os.getpgid(self._job) == self._job

    def _pass_on(self, number: int) -> None:
        self._report(number)
        if number in _STOPPING or number == signal.SIGCONT:
            self._asked_to_stop = number in _STOPPING
        was_broadcast = self._group_probe is not None and self._group_probe.got(number)
        while was_broadcast and number < _FIRST_QUEUED and number in self._received.copy():
            self._received.remove(number)  # the probe has counted them as one
        with contextlib.suppress(PermissionError):  # the job has become another user
            if not was_broadcast:
                os.kill(self._job, number)
            elif self._job_has_left_our_group() and not (
                self._outside_probe and self._outside_probe.got(number)
            ):
                os.killpg(self._job, number)

    def _report(self, number: int) -> None:
        if number in _ENDING - self._ignored:
            self._ending_signal = number
        if number not in _OF_A_TERMINAL or not _has_terminal():
            self._on_signal(_name(number))

    def _stop_with_the_job(self) -> None:
        """Suspend this process if Ctrl-Z or the terminal has suspended the job.

        Not if the job alone was stopped, by a debugger say: nobody would think to continue us.
        """
        stopped = None
        with contextlib.suppress(ChildProcessError):  # it has just ended
            stopped = os.waitid(os.P_PID, self._job, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
        if stopped is None or self._received:
            return
        by_its_terminal = self._lent_terminal and stopped.si_status in _STOPPING
        if not (self._asked_to_stop or by_its_terminal):
            return
        self._asked_to_stop = False
        if stopped.si_status == signal.SIGSTOP:
            signal.raise_signal(signal.SIGSTOP)
        else:
            handler = signal.signal(stopped.si_status, signal.SIG_DFL)
            signal.raise_signal(stopped.si_status)
            signal.signal(stopped.si_status, handler)


def _name(number: int) -> str:
    return signal.Signals(number).name if number < _FIRST_QUEUED else f"signal {number}"


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


# A scheduler signals processes one by one, so the probe gives it a moment. A signal that only
# the probe got is dropped the second time that it is seen, or it would answer for a later one.
_PROBE_PROGRAM = """
import os, signal
seen = set()
while question := os.read(0, 1):
    if question[0]:
        os.write(1, b"y" if signal.sigtimedwait(question, 0.1) else b"n")
        seen.discard(question[0])
    else:
        for stale in seen:
            signal.sigtimedwait([stale], 0)
        seen = signal.sigpending()
"""


class SignalProbe:
    """A helper process that tells whether a signal was sent to us alone, or to the job as well.

    The kernel doesn't say which. So this process runs beside the job with all signals blocked, and
    whatever was sent to the whole process group, or to every process of a control group, is pending
    there. It carries the job's command line, so that tools which pick processes by that pick it
    too.
    """

    def __init__(self, command: list[str], outside_our_group: bool = False) -> None:
        # Python goes by another path, which no pattern that is meant for `run` alone can match.
        python = "/proc/self/exe" if sys.platform == "linux" else sys.executable
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._process = subprocess.Popen(
                [python, "-I", "-S", "-c", _PROBE_PROGRAM, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                cwd="/",
                start_new_session=outside_our_group,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def got(self, number: int) -> bool:
        """Whether it has had this signal since it was last asked. False if it can't answer."""
        answers = self._process.stdout
        assert answers
        self._send(number)
        if not select.select([answers], [], [], ANSWER_SECONDS)[0]:
            self._process.kill()  # or its late answer would be taken for the next one
            return False
        return answers.read(1) == b"y"

    def forget_old(self) -> None:
        """Drop signals that only the probe got. Call it about once a second, while we have none."""
        self._send(_FORGET)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _send(self, byte: int) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(bytes([byte]))


def _lend_terminal(group: int) -> bool:
    """Make the job's own process group the terminal's foreground one, and say if that worked.

    Started in our place, the job would have kept the terminal. It is not lent unless we hold it,
    nor in a pipeline, whose other commands may need it.
    """
    try:
        in_a_pipeline = stat.S_ISFIFO(os.fstat(_OUTPUT).st_mode)
    except OSError:
        return False
    return not in_a_pipeline and _move_terminal(os.getpgrp(), group)


def _take_terminal_back(group: int) -> None:
    _move_terminal(group, os.getpgrp())


def _move_terminal(holder: int, to: int) -> bool:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])  # or we would be stopped
    try:
        if os.tcgetpgrp(_INPUT) != holder:
            return False
        os.tcsetpgrp(_INPUT, to)
    except OSError:  # there is no terminal, or the group is in another session
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return True
