"""Gets a job's tasks to agree on whether to start it again. The tasks' side is `launcher.retries`.

A *task* is one `run` process, and a *launch* is one start of all tasks' commands. Each task reports
its state every few seconds, and is answered with the launch's stage:

    running   No command has failed.
    failed    One has. The others get `GATHER_TICKS` to end by themselves.
    judging   The bus's host is to triage the run, and to report the verdict.
    ending    The verdict is `retry`, but some commands still wait for the one that failed. Their
              tasks end them, and the launch is judged again.
    pausing   The next launch begins shortly, unless a task objects.
    over      No launch follows.

Invariants:
- The next launch begins only if every task is present, has ended its command, and has no objection.
- No command is ended unless the verdict is `retry`, no task objects, and no step is being made.
- A restarted bus learns all that it needs from the tasks' next reports.
"""

from __future__ import annotations

from collections.abc import Callable

from ...protocol.messages import LaunchStage, LaunchStatus, ReportVerdict, TaskReport
from ..lifecycle import SILENT_TICKS

GATHER_TICKS = 10
TRAINING_TICKS = 30
"""The limit instead while steps still come, since those may be a backlog."""
ENDING_TICKS = 45
PAUSE_TICKS = 3
STALLED_TICKS = 5
"""A job that has made no step for this many seconds is not going on without its failed task."""


class RetryRound:
    """The state of the current launch, as the module's docstring describes it."""

    _stage: LaunchStage
    _objection: str
    _tasks: dict[str, TaskReport]
    _expected: int
    """How many tasks the job has, at least."""
    _ended_in: int
    """The attempt in which a command last ended."""

    def __init__(
        self,
        latest_step: Callable[[], tuple[int, int]],
        has_live_ranks: Callable[[], bool],
        begin_attempt: Callable[[int], None],
    ) -> None:
        """`latest_step` gives an attempt and a step."""
        self._latest_step = latest_step
        self._has_live_ranks = has_live_ranks
        self._begin_attempt = begin_attempt
        self._ticks = self._stepped_at = self._joined_at = 0
        self._last_step = (0, 0)
        self.attempt = 0
        """The launch's first attempt."""
        self._reset(retry=0)

    @property
    def status(self) -> LaunchStatus:
        return LaunchStatus(
            retry=self._retry,
            attempt=self.attempt,
            stage=self._stage,
            verdict=self._verdict,
            objection=self._objection,
        )

    def hear(self, report: TaskReport) -> None:
        if report.retry > self._retry:
            self._begin_launch(report.retry, report.attempt)
        elif self._is_of_a_new_job(report):
            self._begin_launch(report.retry, self._ended_in + 1)
        elif report.retry < self._retry:
            return  # the answer tells it to start
        if report.task not in self._tasks:
            self._joined_at = self._ticks
        self._tasks[report.task] = report
        self._heard_at[report.task] = self._ticks
        self._expected = max(self._expected, report.tasks)
        self._objection = self._objection or report.objection
        if report.state == "running":
            return
        self._ended_in = self._latest_step()[0]
        if report.failed and self._stage == "running":
            self._enter("failed")
        if len(self._tasks) == 1:  # with thousands, a look at all is left to the next tick
            self._advance()

    def judge(self, verdict: ReportVerdict) -> None:
        if self._stage != "judging":
            return
        self._verdict = verdict.lines
        self._objection = self._objection or verdict.objection or self._obstacle(verdict)
        if self._objection:
            self._enter("over")
        elif self._not("ready"):
            self._has_ended_commands = True
            self._enter("ending")
        else:
            self._enter("pausing")

    def tick(self) -> None:
        """Called once a second."""
        self._ticks += 1
        if not self._tasks:
            return
        if (step := self._latest_step()) != self._last_step:
            self._last_step, self._stepped_at = step, self._ticks
        for task, heard_at in list(self._heard_at.items()):
            if self._ticks - heard_at >= SILENT_TICKS:
                self._lose(task)
        self._advance()

    @property
    def _is_training(self) -> bool:
        return self._ticks - self._stepped_at < STALLED_TICKS

    def _reset(self, retry: int) -> None:
        self._retry = retry
        self._tasks = {}
        self._heard_at: dict[str, int] = {}
        """For the tasks that have not gone silent."""
        self._expected = 0
        self._ended_in = self.attempt
        self._verdict = []
        self._objection = ""
        self._has_ended_commands = False
        self._enter("running")

    def _begin_launch(self, retry: int, attempt: int) -> None:
        self.attempt = attempt
        self._begin_attempt(attempt)
        self._reset(retry)

    def _enter(self, stage: LaunchStage) -> None:
        self._stage, self._entered_at = stage, self._ticks

    def _is_of_a_new_job(self, report: TaskReport) -> bool:
        """Whether this task was started after the last job's end, as under `serve`."""
        if report.task in self._tasks or report.state != "running":
            return False
        has_ended = self._stage == "over" or all(
            task.state != "running" for task in self._tasks.values()
        )
        return report.retry < self._retry or (has_ended and len(self._tasks) >= self._expected > 0)

    def _lose(self, task: str) -> None:
        if self._heard_at.pop(task) <= self._joined_at:  # a newer task may have taken its place
            del self._tasks[task]
        else:
            self._objection = self._objection or f"`run` on {self._tasks[task].host} went silent"

    def _not(self, *states: str) -> list[str]:
        """The tasks that are still heard, and are in none of these states."""
        return [task for task in self._heard_at if self._tasks[task].state not in states]

    def _advance(self) -> None:
        waited = self._ticks - self._entered_at
        has_all = len(self._tasks) >= self._expected
        is_settled = not self._not("ready") and not self._has_live_ranks()
        gather = TRAINING_TICKS if self._is_training else GATHER_TICKS
        match self._stage:
            case "running" if has_all and not self._not("draining", "ready"):
                self._objection = self._objection or "the job's other tasks have finished"
                self._enter("over")
            case "failed" if has_all and is_settled:
                self._enter("judging")
            case "failed" if waited >= gather and not self._not("running", "ready"):
                self._enter("judging")
            case "ending" if is_settled or waited >= ENDING_TICKS:
                self._enter("judging")
            case "pausing" if self._objection or not has_all:
                self._objection = self._objection or self._absent()
                self._enter("over")
            case "pausing" if waited >= PAUSE_TICKS and self._all_heard_after(self._entered_at):
                self._begin_launch(self._retry + 1, self._latest_step()[0] + 1)

    def _all_heard_after(self, tick: int) -> bool:
        return all(heard_at > tick for heard_at in self._heard_at.values())

    def _absent(self) -> str:
        return f"only {len(self._tasks)} of the job's {self._expected} tasks were heard from"

    def _obstacle(self, verdict: ReportVerdict) -> str:
        """Why the job can't be started again, although its verdict is `retry`."""
        if verdict.cause == "preempted" and any(task.signalled for task in self._tasks.values()):
            return "the job ended on a signal that was sent to `run`"
        if len(self._tasks) < self._expected:
            return self._absent()
        if not (unended := self._not("ready")):
            return "ranks are still running" if self._has_live_ranks() else ""
        host = self._tasks[unended[0]].host
        if self._has_ended_commands:
            return f"the command on {host} does not end"
        if any(self._tasks[task].signalled for task in unended):
            return "a task has had a signal, and may be saving its work"
        if self._is_training:
            return f"the job is still training on {host}"
        return ""
