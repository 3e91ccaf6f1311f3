"""Makes each signal reach the job once, as it would have if the job had been started in our place.

The job stays in our process group, so the terminal and `kill -- -PGID` reach it by themselves.

    sent to             the job is                          so we
    us alone            anywhere                            pass it on
    every process       anywhere                            do nothing
    our group           in our group                        do nothing
    our group           in its own, and we lead ours        pass it on to the job's group
    our group           in its own, and we don't lead ours  do nothing

The last two are for commands such as `timeout`, which make themselves a group's leader. In our
place such a job would have stayed in the group if it led it already, and left it otherwise.

When Ctrl-Z or the terminal stops the job, we stop too, since we are whom the shell waits for.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections import deque
from collections.abc import Callable

from . import terminal
from .signal_witness import Witness

_OUR_OWN = {
    *(signal.SIGKILL, signal.SIGSTOP),  # these can't be caught
    *(signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ),  # these tell of what we ourselves did
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS),
}
_RELAYED = signal.valid_signals() - _OUR_OWN
_STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_OF_A_TERMINAL = {signal.SIGWINCH, *_STOPPING}
"""In a terminal, these say nothing of why a job might end. Elsewhere, they may be a warning."""
_FIRST_QUEUED = getattr(signal, "SIGRTMIN", signal.NSIG)
"""Lower signals that come close together count as one."""
FORGET_SECONDS = 1.0


class SignalRelay:
    """Make it just before the job starts, on the main thread, and call `follow` just after."""

    def __init__(self, on_signal: Callable[[str], None]) -> None:
        self._on_signal = on_signal
        self._received: deque[int] = deque()
        self._job = 0
        self._command: list[str] = []
        self._beside: Witness | None = None
        self._apart: Witness | None = None
        """One outside our group, once the job has left that."""
        self._asked_to_stop = False
        self._lent_terminal = False
        self._forgot_at = time.monotonic()

        # The job inherits what is ignored, as under nohup. It may yet set a handler of its own.
        self._ignored = {each for each in _RELAYED if signal.getsignal(each) == signal.SIG_IGN}
        self._catch(_RELAYED - self._ignored)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the job's status is lost

    def follow(self, job: int, command: list[str]) -> None:
        self._job = job
        self._command = command
        self._catch(self._ignored)
        self._beside = self._new_witness()

    def relay(self) -> None:
        """Call it often while the job runs, and never once its pid has been given up."""
        has_left = self._job_has_left_our_group()
        if has_left and self._apart is None:
            self._apart = self._new_witness(outside_our_group=True)
        while self._received:
            self._pass_on(self._received.popleft())
        if has_left and terminal.lend_to(self._job):
            self._lent_terminal = True
            os.killpg(self._job, signal.SIGCONT)  # it may have been stopped for reading too soon
        self._stop_with_the_job()
        if time.monotonic() - self._forgot_at > FORGET_SECONDS and not self._received:
            self._forgot_at = time.monotonic()
            for witness in filter(None, (self._beside, self._apart)):
                witness.forget_old()

    def job_has_ended(self) -> None:
        while self._received:  # the job may have died of one of these
            self._report(self._received.popleft())
        for witness in filter(None, (self._beside, self._apart)):
            witness.dismiss()
        if self._lent_terminal:
            terminal.take_back_from(self._job)
        for number in _STOPPING - self._ignored:
            signal.signal(number, signal.SIG_DFL)

    def interruptions(self) -> int:
        """How often we have been asked to end, since the job did."""
        return sum(number in _ENDING - self._ignored for number in self._received.copy())

    def _catch(self, numbers: set[signal.Signals]) -> None:
        for number in numbers:
            signal.signal(number, lambda received, _: self._received.append(received))

    def _new_witness(self, outside_our_group: bool = False) -> Witness | None:
        """With none, every signal is passed on: twice is better than never."""
        try:
            return Witness(self._command, outside_our_group)
        except OSError:
            return None

    def _job_has_left_our_group(self) -> bool:
        """And would not have, in our place."""
        we_lead_it = os.getpgrp() == os.getpid()
        return we_lead_it and os.getpgid(self._job) == self._job

    def _pass_on(self, number: int) -> None:
        self._report(number)
        if number in _STOPPING or number == signal.SIGCONT:
            self._asked_to_stop = number in _STOPPING
        to_a_crowd = self._beside is not None and self._beside.got(number)
        while to_a_crowd and number < _FIRST_QUEUED and number in self._received.copy():
            self._received.remove(number)  # the witness has counted them as one
        with contextlib.suppress(PermissionError):  # the job has become another user
            if not to_a_crowd:
                os.kill(self._job, number)
            elif self._job_has_left_our_group() and not (self._apart and self._apart.got(number)):
                os.killpg(self._job, number)

    def _report(self, number: int) -> None:
        if number not in _OF_A_TERMINAL or not _has_terminal():
            is_named = number < _FIRST_QUEUED
            self._on_signal(signal.Signals(number).name if is_named else f"signal {number}")

    def _stop_with_the_job(self) -> None:
        """Not if it alone was stopped, by a debugger say: nobody would think to continue us."""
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


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
