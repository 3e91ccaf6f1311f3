"""Runs alert actions in the background, with timeouts and retries. Submitting never blocks.

An action is retried only after a try has ended in an error. A try that is merely slow may still
succeed, so it is given the time of the remaining tries instead.

urllib3's `Retry` counts the tries and sets the backoff. It is applied here, and not by an HTTP
client, since a user's function and a Teams error under status 200 are retried too.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Sequence

from urllib3.util import Retry

from ..events.records import SEVERITIES, Alert
from .actions import Action

FIRST_PAUSE = 0.5
MAX_PAUSE = 30.0
"""Seconds between two tries. Each pause is twice the last."""
STUCK_SECONDS = 300.0
"""How long the next alert waits for a try that has timed out, before running alongside it."""


class _Worker:
    """The thread and queue of one action. It decides which alerts the action runs for."""

    def __init__(self, action: Action, run: str, on_failure: Callable[[str], None]) -> None:
        self._action = action
        self._run = run
        self._on_failure = on_failure
        self._notified_level: dict[str, int] = {}
        """The highest severity at which each incident has been acted on."""
        self._awaiting_resolve: set[str] = set()
        self._open: dict[str, set[str]] = {}
        """By incident, its open alerts that are above `info` or that the action wants."""
        self.failure = ""
        """The first failure. Later ones are not reported."""
        self._latest_problem = ""
        self._latest_try: threading.Thread | None = None
        self._failure_lock = threading.Lock()
        self._to_do = 0
        self._done = 0
        self.queue: queue.SimpleQueue[Alert | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._work, name=f"action-{action.type}", daemon=True)
        self.thread.start()

    def submit(self, alert: Alert) -> None:
        """Queue an alert if it opens an incident, makes it more severe, or resolves it."""
        is_wanted = self._action.wants(alert)
        if not is_wanted and alert.severity == "info":
            return
        if alert.state == "firing":
            self._open.setdefault(alert.incident, set()).add(alert.id)
            if is_wanted:
                self._on_firing(alert)
        elif alert.incident in self._open:
            self._on_resolved(alert)

    @property
    def is_busy(self) -> bool:
        return self._done < self._to_do

    def give_up(self) -> None:
        """Record a failure, because the run is ending with work still queued."""
        self._fail(self._latest_problem or "it had not finished when the run ended")

    def _on_firing(self, alert: Alert) -> None:
        level = SEVERITIES.index(alert.severity)
        if level > self._notified_level.get(alert.incident, -1):
            self._notified_level[alert.incident] = level
            self._awaiting_resolve.add(alert.incident)
            self._put(alert)

    def _on_resolved(self, alert: Alert) -> None:
        still_open = self._open[alert.incident]
        still_open.discard(alert.evidence.get("resolves", ""))
        if still_open:
            return
        del self._open[alert.incident]
        if alert.incident in self._awaiting_resolve and self._action.runs_on_resolve:
            self._awaiting_resolve.remove(alert.incident)
            self._put(alert)

    def _put(self, alert: Alert) -> None:
        self._to_do += 1
        self.queue.put(alert)

    def _work(self) -> None:
        while (alert := self.queue.get()) is not None:
            for part in self._action.parts(alert, self._run):
                self._try_repeatedly(part)
                if self._latest_problem:
                    self._fail(self._latest_problem)
            self._done += 1

    def _fail(self, problem: str) -> None:
        with self._failure_lock:
            if self.failure:
                return
            self.failure = f"the {self._action.type} action failed: {problem}"
        self._on_failure(self.failure)

    def _try_repeatedly(self, work: Callable[[], None]) -> None:
        if self._latest_try:
            self._latest_try.join(STUCK_SECONDS)
        retries = self._action.retries
        retry = Retry(total=retries, backoff_factor=FIRST_PAUSE, backoff_max=MAX_PAUSE)
        while True:
            tries_left = retries + 1 - len(retry.history)
            self._latest_problem, try_again = self._try(work, tries_left * self._action.timeout)
            if not try_again or not retry.total:
                return
            retry = retry.increment()
            time.sleep(retry.get_backoff_time() or FIRST_PAUSE)  # urllib3's first pause is 0

    def _try(self, work: Callable[[], None], seconds: float) -> tuple[str, bool]:
        """Run `work` once. Return its error in words, or "", and whether to try again.

        A try that takes too long keeps running on its own thread.
        """
        outcome = f"no answer within {seconds:g} s", False

        def run() -> None:
            nonlocal outcome
            try:
                work()
                outcome = "", False
            except BaseException as error:
                outcome = self._action.describe(error), self._action.is_worth_retrying(error)

        self._latest_try = threading.Thread(target=run, daemon=True)
        self._latest_try.start()
        self._latest_try.join(min(seconds, threading.TIMEOUT_MAX))
        return outcome


class Dispatcher:
    """Passes each alert to all configured actions, each of which runs on its own thread."""

    def __init__(
        self, actions: Sequence[Action], run: str, on_failure: Callable[[str], None]
    ) -> None:
        self._workers = [_Worker(action, run, on_failure) for action in actions]

    @property
    def failures(self) -> list[str]:
        """A sentence for each action that has failed."""
        return [worker.failure for worker in self._workers if worker.failure]

    @property
    def has_actions(self) -> bool:
        return bool(self._workers)

    def submit(self, alert: Alert) -> None:
        for worker in self._workers:
            worker.submit(alert)

    def close(self, timeout: float = 20.0) -> bool:
        """Wait for the actions, and return whether all finished. Any other has failed."""
        deadline = time.monotonic() + timeout
        for worker in self._workers:
            worker.queue.put(None)
        for worker in self._workers:
            worker.thread.join(max(deadline - time.monotonic(), 0))
        unfinished = [worker for worker in self._workers if worker.is_busy]
        for worker in unfinished:
            worker.give_up()
        return not unfinished
