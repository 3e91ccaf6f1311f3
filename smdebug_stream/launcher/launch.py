"""Sees a job from its start to the exit status of `run`, whichever bus it sends to."""

from __future__ import annotations

import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from ..errors import STOPPED_STATUS, Error
from ..events.records import Event
from ..views import console
from .bus_client import Client
from .job import lossy_stderr
from .job.environment import environment
from .job.process import Job

CANT_START_STATUS = 126
"""As a shell has it, and likewise 128 + N for death by signal N."""
SIGNAL_STATUS = 128

COUNT_AFTER_THE_END = ("reference", "skip_limit")
"""A stop for one of these rules sets the exit status, even if the job has ended by then."""


class Launched:
    def __init__(self) -> None:
        self._job = Job()
        self._status = CANT_START_STATUS
        self._was_signalled = False
        self._has_failed_its_test = False

    @property
    def succeeded(self) -> bool:
        """A job that is preempted may save its work and exit with 0, and is not done."""
        return self._status == 0 and not self._was_signalled and not self._job.stopped

    def run(
        self, command: list[str], client: Client, link_file: Path, remote_address: str | None = None
    ) -> None:
        """`remote_address` is the bus's, for ranks that the command starts on other hosts."""

        def on_signal(name: str) -> None:
            self._was_signalled = True
            client.report("signal", signal=name)

        try:
            with environment(command, client.link, link_file, remote_address) as variables:
                self._status = self._job.run(
                    command, variables, on_signal=on_signal, rank_pids=client.agent.running_pids
                )
        except OSError as error:
            console.say(f"error: can't run {command[0]!r}: {error.strerror}")
        else:
            client.report("job", status=self._status, host=socket.gethostname())

    def stop(self, event: Event) -> None:
        """Carry out the bus's "stop" event."""
        job = self._job
        self._has_failed_its_test |= event.data.get("rule") in COUNT_AFTER_THE_END
        if job.running and not job.stopped:
            console.say(f"stopping the job for {event.data['reason']}")
        job.stop_within(0 if event.data["force"] else event.data["grace"])

    def wind_up(self, finish: Callable[[], object], tidy: Callable[[], None]) -> None:
        """Finish the run, unless the user insists: one more signal gets a word, a second ends it.

        The job has ended, so no error here may take the place of its status.
        """
        thread = threading.Thread(target=_contained, args=(finish,), daemon=True)
        thread.start()
        has_warned = False
        while thread.is_alive() and self._job.interruptions() < 2:
            thread.join(0.05)
            if self._job.interruptions() and not has_warned:
                has_warned = True
                console.say("finishing the run's files; interrupt again to leave them unfinished")
        _contained(tidy)

    def leave(self) -> int:
        """The exit status of `run`."""
        status = self._status
        if self._job.stopped or self._has_failed_its_test:
            return STOPPED_STATUS
        if status == -signal.SIGINT:  # a shell leaves its loop only if its child *dies* of Ctrl-C
            lossy_stderr.flush()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        return status if status >= 0 else SIGNAL_STATUS - status


def _contained(work: Callable[[], object]) -> None:
    try:
        work()
    except Exception as error:
        console.say(f"error: {error if isinstance(error, Error | OSError) else repr(error)}")
