"""A task's side of `run --retries`: it reports to the bus, and starts the command again if told to.

`bus.control.retry_round` decides for all tasks. Any task may object, and then none starts again.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Literal

from ..errors import Error
from ..events.ranks import in_words
from ..protocol.channel import ask
from ..protocol.messages import LaunchStatus, TaskReport
from ..views import console
from .bus_client import (
    ANSWER_SECONDS,
    JOB_FINISH_SECONDS,
    LINGER_SECONDS,
    POLL_SECONDS,
    BusClient,
    StallTimer,
)
from .job.runner import JobRunner, report_errors

HEARTBEAT_SECONDS = 2.0
REPORTS_A_SECOND = 500
"""How often all tasks of a job may ask for the decision, together."""
STARTING_SECONDS = 60.0
"""How long a failed task waits for a bus that its job is still starting."""
LEFTOVER_SECONDS = 15.0
"""How long the ranks that outlive their command get to end."""
SUCCEEDED_SECONDS = 45.0
"""How long a task whose command succeeded stays, in case another task's fails."""
DECISION_SECONDS = 180.0
VERDICT_SECONDS = 5.0


class Retrier:
    """Launches the command up to `retries` more times, together with the job's other tasks."""

    def __init__(
        self,
        runner: JobRunner,
        client: BusClient,
        retries: int,
        tasks: Callable[[], int],
        *,
        quiet: bool = False,
    ) -> None:
        """A `quiet` task shares the leader's log, and so prints only what the bus can't know."""
        self._runner = runner
        self._client = client
        self._retries = retries
        self._tasks = tasks
        self._may_be_starting: Callable[[], bool] = lambda: False
        self._quiet = quiet
        self._id = os.urandom(8).hex()
        self._retry = 0
        self._state: Literal["running", "draining", "ready"] = "running"
        self._objection = "" if retries else "a task was started without --retries"
        self._answered_at: float | None = None
        self._stall = StallTimer()
        self._reporting = threading.Lock()

    def run(
        self, launch: Callable[[], None], may_be_starting: Callable[[], bool] | None = None
    ) -> None:
        """Call `launch`, and again for as long as the bus says so.

        `may_be_starting` tells whether a bus that has never answered is worth waiting for.
        """
        self._may_be_starting = may_be_starting or self._may_be_starting
        self._report()
        threading.Thread(target=self._send_heartbeats, name="retries", daemon=True).start()
        while self._state == "running":
            launch()
            self._state = "draining"
            if self._retries:
                report_errors(self._await_the_decision)

    def await_verdict(self) -> list[str]:
        """Tell the bus that this task is done, and wait a little for the verdict of a failure."""
        self._state = "ready"
        deadline = time.monotonic() + VERDICT_SECONDS
        while (status := self._report()) and self._runner.failed and status.stage != "over":
            if time.monotonic() > deadline:
                break
            self._sleep()
        return status.verdict if status else []

    def _send_heartbeats(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            status = self._report() if self._state == "running" else None
            if status and (status.retry, status.stage) == (self._retry, "ending"):
                self._runner.end_for_retry()

    def _report(self) -> LaunchStatus | None:
        with self._reporting, contextlib.suppress(Error):  # an older report must not come later
            report = TaskReport(
                task=self._id,
                host=socket.gethostname(),
                tasks=self._tasks(),
                retry=self._retry,
                attempt=self._runner.first_attempt,
                state=self._state,
                failed=self._runner.failed,
                signalled=self._runner.was_signalled,
                objection=self._objection,
            )
            if answer := ask(self._client.link, report, ANSWER_SECONDS):
                if self._answered_at is None or report.state == "running":
                    self._stall = StallTimer()
                self._stall.update(answer)
                self._answered_at = time.monotonic()
                self._runner.first_attempt = max(answer.launch.attempt, report.attempt)
                return answer.launch
        return None

    def _await_the_decision(self) -> None:
        """Return in the state "running" if the command is to start again."""
        ended_at = time.monotonic()
        status, has_announced = LaunchStatus(), False
        while True:
            self._objection = self._own_objection(ended_at, status) or self._drain(ended_at)
            answer = self._report()
            status = answer or status
            if self._objection or status.objection or status.stage == "over":
                break
            if not has_announced and (status.stage == "pausing" or status.retry > self._retry):
                has_announced = True
                self._announce(status.verdict)
            if status.retry <= self._retry:
                self._sleep()
            elif not self._runner.told_to_end:
                with self._reporting:
                    self._retry, self._state = status.retry, "running"
                return
        has_failed = (
            self._runner.failed or status.verdict or status.stage not in ("running", "over")
        )
        if has_failed and not (self._quiet and answer):
            console.say(f"no retry: {self._objection or status.objection}")

    def _announce(self, verdict: list[str]) -> None:
        if self._quiet:
            return
        if verdict:
            console.show(verdict)
        console.say(f"retry {self._retry + 1} of {self._retries}: starting the command again")

    def _own_objection(self, ended_at: float, status: LaunchStatus) -> str:
        host, now = socket.gethostname(), time.monotonic()
        if name := self._runner.told_to_end:
            return f"`run` on {host} got {name}"
        if self._retry >= self._retries:
            return f"--retries {self._retries} is used up"
        patience = JOB_FINISH_SECONDS
        if self._answered_at is None and self._runner.failed and self._may_be_starting():
            patience = STARTING_SECONDS
        elif self._answered_at is None and not self._runner.failed and self._tasks() == 1:
            patience = 0
        if now - max(ended_at, self._answered_at or 0) > patience:
            return f"the bus does not answer {host}, so triage can't tell why the job ended"
        has_none_failed = status.stage == "running" and not self._runner.failed
        if has_none_failed and now - ended_at > SUCCEEDED_SECONDS:
            return f"the command on {host} had finished long before"
        if now - ended_at > DECISION_SECONDS:
            return f"{host} got no decision in {DECISION_SECONDS:g} s"
        return ""

    def _drain(self, ended_at: float) -> str:
        """Become ready if the launch has left nothing on this host. Returns any objection."""
        if self._state == "ready":
            return ""
        client, host, waited = self._client, socket.gethostname(), time.monotonic() - ended_at
        ranks = client.agent.running_ranks()
        if ranks or (pids := self._runner.leftovers()):
            self._stall.reset()
            if waited > LEFTOVER_SECONDS:
                who = in_words(ranks) if ranks else f"process {pids[0]}"
                return f"the command has left {who} running on {host}"
        elif client.agent.unsent(waited < LINGER_SECONDS) or not client.all_requests_sent:
            if self._answered_at and self._stall.seconds > JOB_FINISH_SECONDS:
                return "the run is not being stored, so triage can't tell why the job ended"
        else:
            self._state = "ready"
        return ""

    def _sleep(self) -> None:
        time.sleep(min(max(self._tasks() / REPORTS_A_SECOND, POLL_SECONDS), HEARTBEAT_SECONDS))
