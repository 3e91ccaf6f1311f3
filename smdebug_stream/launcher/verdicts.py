"""Triages each failed launch on the bus's host, for `--retries` and for notifications."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from ..errors import Error
from ..events.records import Alert
from ..masking import masked
from ..protocol.channel import ask
from ..protocol.link import Link
from ..protocol.messages import AskForFailure, ReportVerdict
from ..rules.actions import TRIAGE
from ..store.run import Run
from ..views.triage import Triage, triage

POLL_SECONDS = 0.5
FLUSH_SECONDS = 25.0
"""How long the bus may take to answer that a failed launch is stored."""
LEAVE_SECONDS = 2.0
MAX_REQUEST_CHARACTERS = 1200
"""Of a verdict's text. A request must fit in a handshake, however its characters are escaped."""
CANT_TELL = "so triage can't tell why the job ended"


class VerdictReporter:
    """Reports why a launch failed: to the bus when that asks, and once to the actions."""

    def __init__(self, link: Link, out: str, notify: Callable[[Alert], None]) -> None:
        self._link = link
        self._out = out
        self._notify = notify
        self._began = time.time()
        self._notified: set[int] = set()
        """The attempts whose verdicts have gone to the actions."""
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="verdicts", daemon=True)

    def start(self) -> None:
        """Judge each launch as it ends, and not only the last one."""
        self._thread.start()

    def stop(self) -> None:
        was_stopped = self._stopped.is_set()
        self._stopped.set()
        if self._thread.is_alive() and not was_stopped:  # it must not be inside pyarrow at exit
            self._thread.join(LEAVE_SECONDS)

    def notify_of_the_last(self) -> None:
        """Call it once the run is finished."""
        run = Run(self._out)
        self._notify_once(triage(run), self._ended_attempt(run))

    def _watch(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            with contextlib.suppress(Error):
                status = ask(self._link, AskForFailure(), FLUSH_SECONDS)
                if status and status.launch.stage == "judging" and not self._stopped.is_set():
                    self._judge(status.launch.is_stored)

    def _judge(self, is_stored: bool) -> None:
        if not is_stored:
            ask(self._link, ReportVerdict(objection=f"the run is not being stored, {CANT_TELL}"))
            return
        try:
            run = Run(self._out)
            verdict, attempt = triage(run), self._ended_attempt(run)
        except Exception as error:
            why = masked(str(error) or repr(error))[:MAX_REQUEST_CHARACTERS]
            ask(self._link, ReportVerdict(objection=f"the run can't be read ({why}), {CANT_TELL}"))
            return
        report = ReportVerdict(
            cause=verdict.cause,
            lines=_text(verdict)[:MAX_REQUEST_CHARACTERS].splitlines(),
            objection="" if verdict.action == "retry" else f"triage says {verdict.action}",
        )
        status = ask(self._link, report)
        if status and status.launch.stage != "ending":  # or it is judged again, on more evidence
            self._notify_once(verdict, attempt)

    def _ended_attempt(self, run: Run) -> int | None:
        """The last attempt in which something has ended since this bus began."""
        ends = run.events("job", "exit", "crash")
        return max((end.attempt for end in ends if end.time >= self._began), default=None)

    def _notify_once(self, verdict: Triage, attempt: int | None) -> None:
        if verdict.action == "none" or attempt is None or attempt in self._notified:
            return
        self._notified.add(attempt)
        name = f"{TRIAGE}-{attempt}"
        self._notify(
            Alert(
                id=name,
                incident=name,
                rule=TRIAGE,
                severity="critical",
                time=time.time(),
                attempt=attempt,
                step=verdict.step or 0,
                role=verdict.role,
                ranks=tuple(verdict.ranks),
                message=_text(verdict),
                evidence=masked(verdict.to_dict()),
            )
        )


def _text(verdict: Triage) -> str:
    text: str = masked(f"{verdict.label}\n{verdict.message}")
    return text
