"""Feeds the stream to the operator actors, and passes what they find through the incident stage.

A *lane* is the rules of one operator actor: the built-in ones, or those of one file or package.

    AWAITED   Its actor has not come yet in this epoch.
    RUNNING   Its actor fetches records and brings results.
    HELD_UP   Its actor lives, but can't get on, as when the store is away. It keeps trying, and
              is RUNNING again when its cursor moves.
    RETIRED   Its actor's process keeps dying. It gets nothing more, and nobody waits for it.

A lane's results for each record go into the stream once. Its *cursor* says how far they have, and
is committed with them. An actor that restarts goes back to its last checkpoint, and drops the
results of the records before its cursor.
"""

from __future__ import annotations

import enum
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..events.catalog import TensorInfo
from ..events.records import Alert, Event, Metric
from ..protocol import wire
from ..protocol.commit_metadata import Checkpoint
from ..protocol.wire import Kind
from ..rules.incidents.findings import Finding
from ..rules.incidents.stage import IncidentStage, StageState
from ..store.write.writer import Recovered
from .actors import ArchiveRequest
from .lifecycle import Lifecycle
from .pages import Pages
from .settings import BusSettings
from .stream.buffer import Page, Stream
from .stream.sequencer import Sequencer

BUILT_IN = "built-in"
FOR_RULES = (Kind.CATALOG, Kind.STEP, Kind.DIGEST, Kind.EVENT, Kind.TENSOR)
MAX_CRASHES = 5
STUCK_TICKS = 30
BUSY_TICKS = 10
"""At a run's end, a user's lane that has not come back for this long is taken to be stuck."""
HELD_UP_TICKS = 8
"""A run that has ended waits this long for a lane that is held up."""
FEEDING = "feeding the rules"
ROUTINE_BACKLOG = 64
"""A lane is woken for records that are not urgent once this many wait."""


class WorkerState(enum.Enum):
    AWAITED = enum.auto()
    RUNNING = enum.auto()
    HELD_UP = enum.auto()
    RETIRED = enum.auto()


class Assignment(NamedTuple):
    """Where an operator actor is to begin."""

    checkpoint: Checkpoint
    cursor: int
    catalog: list[TensorInfo]


class WorkerResults(NamedTuple):
    """What a lane made of all records before `position`."""

    rule_worker: str
    position: int
    findings: list[Finding]
    records: list[Metric | Event]
    state: str | None = None
    """Its rules' state at that position, when a checkpoint is due."""


@dataclass
class RuleWorker:
    name: str
    rules: list[str]
    cursor: int
    checkpoint: Checkpoint
    state: WorkerState = WorkerState.AWAITED
    starts: int = 0
    """Of its actor's process, since it last made progress."""
    ticks_away: int = 0

    @property
    def label(self) -> str:
        if self.name == BUILT_IN:
            return "the built-in rules"
        return f"the rules {', '.join(self.rules)}"

    def is_worth_waiting_for(self, ticks_since_end: int) -> bool:
        """The built-in rules may take as long as they make progress. A user's have a limit."""
        if self.state is WorkerState.HELD_UP:
            return ticks_since_end < HELD_UP_TICKS
        if self.name == BUILT_IN or self.state is WorkerState.AWAITED:
            return self.ticks_away < 2 * STUCK_TICKS
        return self.ticks_away < BUSY_TICKS and ticks_since_end < STUCK_TICKS


def for_rules(page: Page) -> Page:
    return Page([each for each in page.messages if wire.kind_of(each) in FOR_RULES], page.after)


class RuleWorkers:
    def __init__(
        self,
        settings: BusSettings,
        recovered: Recovered,
        run: Lifecycle,
        stream: Stream,
        pages: Pages,
        sequencer: Sequencer,
        on_alert: Callable[[Alert], None],
    ) -> None:
        self._run = run
        self._stream = stream
        self._pages = pages
        self._digest_rule_workers = settings.digest_rule_workers
        self._sequencer = sequencer
        self._on_alert = on_alert
        saved = wire.typed(recovered.metadata.incidents or {}, StageState)
        self._stage = IncidentStage(settings.explains, saved)
        self._rule_workers: dict[str, RuleWorker] = {}
        for name, specs in settings.rule_workers.items():
            cursor = recovered.metadata.cursors.get(name, run.origin)
            fresh = Checkpoint(rule_worker=name, position=run.origin)
            checkpoint = recovered.checkpoints.get(name, fresh)
            self._rule_workers[name] = RuleWorker(
                name, [spec.name for spec in specs], cursor, checkpoint
            )

    @property
    def all_started(self) -> bool:
        return all(
            rule_worker.state is not WorkerState.AWAITED
            for rule_worker in self._rule_workers.values()
        )

    def cursors(self) -> dict[str, int]:
        return {name: rule_worker.cursor for name, rule_worker in self._rule_workers.items()}

    def incidents(self) -> dict[str, Any]:
        return wire.untyped(self._stage.state())

    def slowest(self, default: int) -> int:
        return min((rule_worker.cursor for rule_worker in self._active()), default=default)

    def attach(self, name: str, is_new: bool) -> Assignment | None:
        """An actor begins, in a new process or its old one. None says that it has nothing to do."""
        rule_worker = self._rule_workers[name]
        if rule_worker.state is WorkerState.RETIRED:
            return None
        rule_worker.starts += is_new
        if rule_worker.starts > MAX_CRASHES:
            rule_worker.state = WorkerState.RETIRED
            problem = "keep crashing their process and are set aside; the others go on"
            self._sequencer.fault("running rules", f"{rule_worker.label} {problem}")
            self._announce(self._stage.retire(name))
            return None
        if rule_worker.state is not WorkerState.HELD_UP:
            rule_worker.state = WorkerState.RUNNING
            rule_worker.ticks_away = 0
        if self._run.closed:
            return None
        return Assignment(
            rule_worker.checkpoint, rule_worker.cursor, self._sequencer.catalog.entries[:]
        )

    def hold_up(self, name: str, problem: str) -> bool:
        """A lane can't get on, through no fault of its rules. Returns whether that is news."""
        rule_worker = self._rule_workers[name]
        if rule_worker.state is not WorkerState.RUNNING:
            return False
        rule_worker.state = WorkerState.HELD_UP
        outlook = f"it is tried again, and {rule_worker.label} will catch up"
        self._sequencer.fault(FEEDING, f"{problem}; {outlook}")
        return True

    def take(self, results: WorkerResults) -> None:
        rule_worker = self._rule_workers[results.rule_worker]
        if rule_worker.state is WorkerState.HELD_UP and results.position > rule_worker.cursor:
            rule_worker.state = WorkerState.RUNNING
            if all(each.state is not WorkerState.HELD_UP for each in self._rule_workers.values()):
                self._sequencer.event("fault", {"where": FEEDING, "over": True})
        if rule_worker.state is WorkerState.RUNNING:
            rule_worker.ticks_away = 0
        if self._run.closed:
            return
        self._announce(
            self._stage.offer(rule_worker.name, results.findings, through=results.position)
        )
        self._sequencer.publish(*results.records)
        if results.position > rule_worker.cursor:
            rule_worker.cursor = results.position
            rule_worker.starts = 0
        if results.state is not None:
            rule_worker.checkpoint = Checkpoint(
                rule_worker=rule_worker.name, position=results.position, state=results.state
            )
            self._sequencer.keep(rule_worker.checkpoint)

    async def next_page(self, rule_worker: str, position: int) -> Page | ArchiveRequest:
        """It waits up to a second for records that rules see."""

        def has_work() -> bool:
            if self._sequencer.urgent_for_rules > position:
                return True
            return self._stream.end > position + ROUTINE_BACKLOG

        await self._stream.wait(has_work, 1.0)
        page = await self._pages.starting_at(position, rule_worker in self._digest_rule_workers)
        return for_rules(page) if isinstance(page, Page) else page

    def tick(self) -> None:
        for rule_worker in self._rule_workers.values():
            rule_worker.ticks_away += 1
            if rule_worker.ticks_away != STUCK_TICKS:
                continue
            self._announce(self._stage.retire(rule_worker.name))  # until it comes back
            if rule_worker.state is WorkerState.RUNNING:
                problem = f"have not come back for {STUCK_TICKS} s; the others go on"
                self._sequencer.fault("running rules", f"{rule_worker.label} {problem}")

    def only_users_are_behind(self) -> bool:
        """Whether a run that has ended is waiting for users' rules alone, which are at work."""
        return all(
            rule_worker.name != BUILT_IN and rule_worker.state is WorkerState.RUNNING
            for rule_worker in self._behind()
        )

    def wind_up(self, ticks_since_end: int, attempt: int) -> bool:
        """Whether the run may close. If so, rules that did not reach its end are marked as such."""
        behind = self._behind()
        if any(rule_worker.is_worth_waiting_for(ticks_since_end) for rule_worker in behind):
            return False
        unfinished = {"checked": False, "reason": "", "failed": False, "unfinished": True}
        for rule_worker in behind:
            self._announce(self._stage.retire(rule_worker.name))
            data = dict.fromkeys(rule_worker.rules, unfinished)
            event = Event(kind="coverage", time=time.time(), attempt=attempt, data=data)
            self._sequencer.publish(event)
        return True

    def _announce(self, alerts: list[Alert]) -> None:
        if self._run.closed:
            return
        for alert in alerts:
            self._sequencer.publish(alert)
            self._on_alert(alert)

    def _behind(self) -> list[RuleWorker]:
        assert self._run.ended_at is not None
        return [
            rule_worker for rule_worker in self._active() if rule_worker.cursor < self._run.ended_at
        ]

    def _active(self) -> list[RuleWorker]:
        return [
            rule_worker
            for rule_worker in self._rule_workers.values()
            if rule_worker.state is not WorkerState.RETIRED
        ]
