"""Feeds the stream to the rule workers, and passes their findings through the incident stage.

A *rule worker* is an actor that runs one group of rules: built-in ones, or those of one file or
package. This module is the merge actor's side, and `runtime.rule_actor` is the worker's.

    AWAITED   The worker has not attached yet in this epoch.
    RUNNING   It fetches records and returns results.
    BLOCKED   It is alive, but can't go on, as during an outage of the store. It keeps trying, and
              is RUNNING again when its cursor moves.
    RETIRED   Its process keeps dying. It gets nothing more, and nobody waits for it.

A worker's results for each record enter the stream exactly once. Its *cursor* says how far they
have, and is committed with them. A worker that restarts goes back to its last checkpoint, and drops
the results of the records before its cursor.
"""

from __future__ import annotations

import enum
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..events.catalog import TensorInfo
from ..events.records import Alert, Event, Metric
from ..events.serialization import from_builtins, to_builtins
from ..protocol import wire
from ..protocol.roll_back import HarmReport
from ..protocol.wire import Kind
from ..rules.incidents.findings import Finding
from ..rules.incidents.stage import IncidentStage, StageState
from ..rules.registry import BUILT_IN, is_built_in
from ..store.commit_metadata import Checkpoint
from ..store.write.writer import Recovered
from .actors import PendingCall
from .archive import Pages
from .settings import BusSettings
from .stream import Page, Sequencer

FOR_RULES = (Kind.CATALOG, Kind.STEP, Kind.DIGEST, Kind.EVENT, Kind.TENSOR)
MAX_CRASHES = 5
STUCK_TICKS = 30
BUSY_TICKS = 10
"""At a run's end, a worker of users' rules that has not called for this long counts as stuck."""
BLOCKED_TICKS = 8
"""A run that has ended waits this long for a blocked worker."""
FEEDING = "feeding the rules"
ROUTINE_BACKLOG = 64
"""A worker is woken for records that are not urgent once this many wait."""


class WorkerState(enum.Enum):
    """A rule worker's state, as the module's docstring describes it."""

    AWAITED = enum.auto()
    RUNNING = enum.auto()
    BLOCKED = enum.auto()
    RETIRED = enum.auto()


class Assignment(NamedTuple):
    """What a rule worker needs to start: its checkpoint, its cursor and the tensors' names."""

    checkpoint: Checkpoint
    cursor: int
    catalog: list[TensorInfo]


class WorkerResults(NamedTuple):
    """A rule worker's output for the records that it has processed, up to `position`."""

    rule_worker: str
    position: int
    findings: list[Finding]
    records: list[Metric | Event]
    state: str | None = None
    """Its rules' state at that position, when a checkpoint is due."""
    want_everything: tuple[tuple[str, str], ...] = ()
    """The rules that ask the ranks to read every tensor."""
    harms: tuple[HarmReport, ...] = ()
    last_trained: tuple[int, int] | None = None
    """The attempt and the number of the last training step among those records."""


@dataclass
class RuleWorker:
    """What the merge actor knows about one rule worker."""

    name: str
    rules: list[str]
    cursor: int
    checkpoint: Checkpoint
    state: WorkerState = WorkerState.AWAITED
    starts: int = 0
    """How often its process has started since it last made progress."""
    ticks_unheard: int = 0

    @property
    def label(self) -> str:
        if self.name == BUILT_IN:
            return "the built-in rules"
        return f"the rules {', '.join(self.rules)}"

    def is_worth_waiting_for(self, ticks_since_end: int) -> bool:
        """Whether an ended run waits for it. Only users' rules have a limit on the total time."""
        if self.state is WorkerState.BLOCKED:
            return ticks_since_end < BLOCKED_TICKS
        if is_built_in(self.name) or self.state is WorkerState.AWAITED:
            return self.ticks_unheard < 2 * STUCK_TICKS
        return self.ticks_unheard < BUSY_TICKS and ticks_since_end < STUCK_TICKS


def for_rules(page: Page) -> Page:
    return Page([each for each in page.messages if wire.kind_of(each) in FOR_RULES], page.after)


class RuleWorkers:
    """Serves records to all rule workers, tracks their health, and turns findings into alerts."""

    def __init__(
        self,
        settings: BusSettings,
        recovered: Recovered,
        sequencer: Sequencer,
        pages: Pages,
        on_alert: Callable[[Alert], None],
    ) -> None:
        self._run = run = sequencer.run
        self._stream = sequencer.stream
        self._pages = pages
        self._digest_workers = settings.digest_rule_workers
        self._sequencer = sequencer
        self._on_alert = on_alert
        saved = from_builtins(recovered.metadata.incidents or {}, StageState)
        self._stage = IncidentStage(settings.explains, saved)
        self._workers: dict[str, RuleWorker] = {}
        for name, specs in settings.rule_workers.items():
            cursor = recovered.metadata.cursors.get(name, run.origin)
            fresh = Checkpoint(rule_worker=name, position=run.origin)
            checkpoint = recovered.checkpoints.get(name, fresh)
            self._workers[name] = RuleWorker(
                name, [spec.name for spec in specs], cursor, checkpoint
            )

    @property
    def all_started(self) -> bool:
        return all(worker.state is not WorkerState.AWAITED for worker in self._workers.values())

    def cursors(self) -> dict[str, int]:
        return {name: worker.cursor for name, worker in self._workers.items()}

    def incidents(self) -> dict[str, Any]:
        return to_builtins(self._stage.state())

    def slowest(self, default: int) -> int:
        return min((worker.cursor for worker in self._active()), default=default)

    def attach(self, name: str, is_new_process: bool) -> Assignment | None:
        """Register a worker that starts or starts over. None tells it to exit."""
        worker = self._workers[name]
        if worker.state is WorkerState.RETIRED:
            return None
        worker.starts += is_new_process
        if worker.starts > MAX_CRASHES:
            worker.state = WorkerState.RETIRED
            problem = "keep crashing their process and are set aside; the others go on"
            self._sequencer.fault("running rules", f"{worker.label} {problem}")
            self._publish_alerts(self._stage.retire(name))
            return None
        if worker.state is not WorkerState.BLOCKED:
            worker.state = WorkerState.RUNNING
            worker.ticks_unheard = 0
        if self._run.closed:
            return None
        return Assignment(worker.checkpoint, worker.cursor, self._sequencer.catalog.entries[:])

    def mark_blocked(self, name: str, problem: str) -> bool:
        """Note that a worker can't go on, through no fault of its rules. False if that is known."""
        worker = self._workers[name]
        if worker.state is not WorkerState.RUNNING:
            return False
        worker.state = WorkerState.BLOCKED
        outlook = f"it is tried again, and {worker.label} will catch up"
        self._sequencer.fault(FEEDING, f"{problem}; {outlook}")
        return True

    def apply_results(self, results: WorkerResults) -> None:
        worker = self._workers[results.rule_worker]
        if worker.state is WorkerState.BLOCKED and results.position > worker.cursor:
            worker.state = WorkerState.RUNNING
            if all(each.state is not WorkerState.BLOCKED for each in self._workers.values()):
                self._sequencer.event("fault", {"where": FEEDING, "over": True})
        if worker.state is WorkerState.RUNNING:
            worker.ticks_unheard = 0
        if self._run.closed:
            return
        self._publish_alerts(
            self._stage.offer(worker.name, results.findings, through=results.position)
        )
        self._sequencer.publish(*results.records)
        if results.position > worker.cursor:
            worker.cursor = results.position
            worker.starts = 0
        if results.state is not None:
            worker.checkpoint = Checkpoint(
                rule_worker=worker.name, position=results.position, state=results.state
            )
            self._sequencer.store_state(worker.checkpoint)

    async def next_page(self, worker: str, position: int) -> Page | None:
        """Wait up to a second for the rules' next records. None if they are not in memory."""

        def has_work() -> bool:
            if self._sequencer.urgent_for_rules > position:
                return True
            return self._stream.end > position + ROUTINE_BACKLOG

        await self._stream.changed.wait(has_work, 1.0)
        page = await self._pages.from_memory(position, worker in self._digest_workers)
        return page and for_rules(page)

    def stored_page(self, worker: str, position: int) -> PendingCall[Page]:
        return self._pages.from_store(position, worker in self._digest_workers)

    def tick(self) -> None:
        for worker in self._workers.values():
            worker.ticks_unheard += 1
            if worker.ticks_unheard != STUCK_TICKS:
                continue
            self._publish_alerts(self._stage.retire(worker.name))  # until it comes back
            if worker.state is WorkerState.RUNNING:
                problem = f"have not come back for {STUCK_TICKS} s; the others go on"
                self._sequencer.fault("running rules", f"{worker.label} {problem}")

    def only_users_are_behind(self) -> bool:
        """Whether a run that has ended is waiting for users' rules alone, which are at work."""
        return all(
            not is_built_in(worker.name) and worker.state is WorkerState.RUNNING
            for worker in self._behind()
        )

    def try_finish(self, ticks_since_end: int, attempt: int) -> bool:
        """Whether the run may close. If so, rules that did not reach its end are marked as such."""
        behind = self._behind()
        if any(worker.is_worth_waiting_for(ticks_since_end) for worker in behind):
            return False
        unfinished = {"checked": False, "reason": "", "failed": False, "unfinished": True}
        for worker in behind:
            self._publish_alerts(self._stage.retire(worker.name))
            data = dict.fromkeys(worker.rules, unfinished)
            event = Event(kind="coverage", time=time.time(), attempt=attempt, data=data)
            self._sequencer.publish(event)
        return True

    def _publish_alerts(self, alerts: list[Alert]) -> None:
        if self._run.closed:
            return
        for alert in alerts:
            self._sequencer.publish(alert)
            self._on_alert(alert)

    def _behind(self) -> list[RuleWorker]:
        assert self._run.ended_at is not None
        return [worker for worker in self._active() if worker.cursor < self._run.ended_at]

    def _active(self) -> list[RuleWorker]:
        return [
            worker for worker in self._workers.values() if worker.state is not WorkerState.RETIRED
        ]
