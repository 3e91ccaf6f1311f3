"""Runs the job for a task, reports its signals and status, and decides `run`'s exit status."""

from __future__ import annotations

import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...errors import STOPPED_STATUS, Error
from ...events.records import Event
from ...views import console
from ..bus_client import BusClient
from . import lossy_stderr
from .process import Job, environment, training_processes

CANT_START_STATUS = 126
"""As in a shell, which also gives 128 + N for death by signal N."""
SIGNAL_STATUS = 128
FAILING_RULES = ("reference", "skip_limit", "roll_back")
"""A stop for one of these rules sets the exit status, even if the job has ended by then."""


class JobRunner:
    """Runs the user's command, once or several times. Its properties are of the latest time."""

    def __init__(self, command: list[str]) -> None:
        self.first_attempt = 0
        """That of the latest launch. A stop for an earlier attempt is ignored."""
        self.was_signalled = False
        self._command = command
        self._link_file = Path()
        self._job = Job()
        self._status = CANT_START_STATUS
        self._failed_a_check = False
        self._ended_for_retry = False

    @property
    def failed(self) -> bool:
        return self._status != 0 or self._job.stopped

    @property
    def succeeded(self) -> bool:
        """Whether the job ran to its end. One that is preempted may also exit with 0."""
        return not self.failed and not self.was_signalled

    @property
    def told_to_end(self) -> str:
        """The name of a signal after which the command must not be started again, or ""."""
        if self._status in (-signal.SIGINT, SIGNAL_STATUS + signal.SIGINT):
            return "SIGINT"  # Ctrl-C misses us if the job has a process group of its own
        return self._job.told_to_end()

    def leftovers(self) -> list[int]:
        """The pids of training processes that the command has left running on this host."""
        return training_processes(self._link_file)

    def run(self, client: BusClient, link_file: Path, remote_address: str | None = None) -> None:
        """`remote_address` is the bus's, for ranks that the command starts on other hosts."""

        def on_signal(name: str) -> None:
            self.was_signalled = True
            client.report("signal", signal=name)

        self.was_signalled = self._ended_for_retry = False
        command, self._link_file = self._command, link_file
        ending: dict[str, Any] = {"host": socket.gethostname()}
        try:
            with environment(command, client.link, link_file, remote_address) as variables:
                self._status = self._job.run(
                    command, variables, on_signal=on_signal, rank_pids=client.agent.running_pids
                )
        except OSError as error:
            self._status = CANT_START_STATUS
            ending["error"] = f"can't run {command[0]!r}: {error.strerror}"
            console.say(f"error: {ending['error']}")
        if self._ended_for_retry:
            ending["ended_for_retry"] = True
        elif self._job.stopped:
            ending["stopped"] = True
        client.report("job", status=self._status, **ending)

    def stop(self, event: Event) -> None:
        """Carry out the bus's "stop" event."""
        if event.attempt < self.first_attempt:
            return
        job = self._job
        self._failed_a_check |= event.data.get("rule") in FAILING_RULES
        if job.running and not job.stopped:
            console.say(f"stopping the job for {event.data['reason']}")
        job.stop_within(0 if event.data["force"] else event.data["grace"])

    def end_for_retry(self) -> None:
        """End the command, since another task's has failed and all are to start again."""
        if self._job.running and not self._job.stopped and not self.was_signalled:
            console.say("ending the command, to start it again with the task that failed")
            self._ended_for_retry = True
            self._job.stop_within(0)

    def shut_down(self, finish: Callable[[], object], clean_up: Callable[[], None]) -> None:
        """Call `finish`, then `clean_up`. A first signal meanwhile warns, a second ends the wait.

        The job has ended, so no error here may take the place of its status.
        """
        thread = threading.Thread(target=report_errors, args=(finish,), daemon=True)
        thread.start()
        has_warned = False
        while thread.is_alive() and self._job.interruptions() < 2:
            thread.join(0.05)
            if self._job.interruptions() and not has_warned:
                has_warned = True
                console.say("finishing the run's files; interrupt again to leave them unfinished")
        report_errors(clean_up)

    def exit_status(self) -> int:
        """The exit status of `run`. If the job died of SIGINT, so does this process."""
        status = self._status
        if (self._job.stopped and not self._ended_for_retry) or self._failed_a_check:
            return STOPPED_STATUS
        if status == -signal.SIGINT:  # a shell leaves its loop only if its child *dies* of Ctrl-C
            lossy_stderr.flush()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        return status if status >= 0 else SIGNAL_STATUS - status


def report_errors(work: Callable[[], object]) -> None:
    """Do the work, and print any error instead of raising it."""
    try:
        work()
    except Exception as error:
        console.say(f"error: {error if isinstance(error, Error | OSError) else repr(error)}")
