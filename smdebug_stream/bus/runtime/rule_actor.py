"""A rule worker: the actor that runs one group of rules over the stream, and retries on errors."""

from __future__ import annotations

import functools
import logging
import math
import threading
import time

from ...events.assembler import Assembler
from ...events.records import Event, Metric
from ...events.step import Step
from ...protocol import codec, wire
from ...protocol.roll_back import HarmReport
from ...rules.incidents.findings import Finding
from ...rules.registry import make_all
from ...rules.runner import Runner
from ..actors import ActorProxy, ActorUnavailable
from ..coordinator import Coordinator
from ..error_log import ErrorLog, describe
from ..rule_workers import Assignment, WorkerResults, for_rules
from ..settings import BusSettings
from ..stream import Page
from .merge_actor import CoordinatorProxy, MergeService

log = logging.getLogger("smdebug_stream")

CHECKPOINT_SECONDS = 20.0
RANKS_OF_A_SMALL_STATE = 512
"""Rules' state grows with the ranks, so a job of n times as many saves it n times less often."""
ARCHIVE_SECONDS = 20.0
"""A read of the store that takes longer is reported, so that the rules aren't blamed as stuck."""
FIRST_PAUSE, MAX_PAUSE = 0.5, 30.0
MIN_ROUND_SECONDS = 0.01
"""A quick job's steps are fetched in batches, since each round wakes two processes."""
MAX_ROUND_SECONDS = 1.0
"""Slow rules return results this often, even within a page, so that they don't count as stuck."""


def run_rule_worker(
    settings: BusSettings, worker: str, merge: ActorProxy[MergeService], stop: threading.Event
) -> None:
    """The actor's main loop. It starts again from the last checkpoint after any error."""
    errors = ErrorLog()
    is_new_process = True
    pause = FIRST_PAUSE
    while not stop.is_set():
        try:
            coordinator = CoordinatorProxy.connect(merge)
            assignment = coordinator.call_blocking(Coordinator.attach, worker, is_new_process)
            is_new_process = False
            if assignment is None:
                return
            try:
                _RuleWorkerRun(settings, assignment).follow(coordinator, stop)
            except ActorUnavailable:
                raise
            except Exception as error:  # not a rule's error, since the runner contains those
                was_running = _report_blocked(coordinator, worker, error)
                pause = FIRST_PAUSE if was_running else min(2 * pause, MAX_PAUSE)
                stop.wait(pause)
        except ActorUnavailable:
            stop.wait(0.1)
        except Exception as error:
            errors.add(f"running the actor of {worker}", error)
            stop.wait(FIRST_PAUSE)


def _report_blocked(coordinator: CoordinatorProxy, worker: str, error: Exception) -> bool:
    """Report an error that keeps the worker from going on. Returns False if it was blocked."""
    was_running = coordinator.call_blocking(Coordinator.report_blocked, worker, describe(error))
    if was_running:
        log.warning("smdebug_stream: the actor of %s is held up", worker, exc_info=error)
    return was_running


class _RuleWorkerRun:
    """Runs a worker's rules from a checkpoint on, until the epoch ends or an error occurs."""

    def __init__(self, settings: BusSettings, assignment: Assignment) -> None:
        self._start = assignment.checkpoint
        self._cursor = assignment.cursor
        self._assembler = Assembler(assignment.catalog)
        self._runner = Runner(
            functools.partial(make_all, settings.rule_workers[self._start.rule_worker])
        )
        if self._start.state:
            self._runner.load(self._start.state)
        elif self._start.earlier:
            self._runner.inherit(self._start.earlier)
        self._saved_at = time.monotonic()
        self._world = 0

    def follow(self, coordinator: CoordinatorProxy, stop: threading.Event) -> None:
        results = WorkerResults(self._start.rule_worker, self._start.position, [], [])
        with coordinator.direct() as direct:
            while not stop.is_set():
                page = direct.call_blocking(Coordinator.exchange, results)
                page = page or self._read_back(results.position, coordinator, stop)
                began = time.monotonic()
                results = self._evaluate(page, deadline=began + MAX_ROUND_SECONDS)
                if not results.findings and not results.records:
                    stop.wait(began + MIN_ROUND_SECONDS - time.monotonic())

    def _read_back(
        self, position: int, coordinator: CoordinatorProxy, stop: threading.Event
    ) -> Page:
        """Fetch a page from the store. On failure it is empty, and so is asked for again."""
        call = coordinator.call_blocking(Coordinator.read_back, self._start.rule_worker, position)
        while not call.wait(ARCHIVE_SECONDS):
            slow = TimeoutError(f"the store has not answered for {ARCHIVE_SECONDS:g} s")
            _report_blocked(coordinator, self._start.rule_worker, slow)
        try:
            return for_rules(call.result())
        except Exception as error:
            _report_blocked(coordinator, self._start.rule_worker, error)
            stop.wait(FIRST_PAUSE)
            return Page([], position)

    def _evaluate(self, page: Page, deadline: float) -> WorkerResults:
        findings: list[Finding] = []
        records: list[Metric | Event] = []
        want_everything: set[tuple[str, str]] = set()
        harms: list[HarmReport] = []
        last_trained = None
        position = page.after
        for packet in map(wire.decode, page.messages):
            item = self._assembler.feed(codec.decode(packet))
            if isinstance(item, Step):
                self._world = item.world_size
            if isinstance(item, Step | Event):
                output = self._runner.feed(item, packet.seq)
                if isinstance(item, Event) and item.kind == "end":  # the run may be resumed
                    self._saved_at = -math.inf
                if packet.seq >= self._cursor:  # those of earlier records are in the stream already
                    findings += output.findings
                    records += output.records
                    want_everything.update(output.want_everything)
                    harms += output.harms
                    if isinstance(item, Step) and item.mode == "train":
                        last_trained = item.attempt, item.step
            if time.monotonic() > deadline:
                position = packet.seq + 1
                break
        worker, state = self._start.rule_worker, self._state_if_due()
        wanted = tuple(want_everything)
        return WorkerResults(
            worker, position, findings, records, state, wanted, tuple(harms), last_trained
        )

    def _state_if_due(self) -> str | None:
        """A checkpoint, if one is due. It is put off while full tensors wait for their step."""
        interval = CHECKPOINT_SECONDS * max(self._world / RANKS_OF_A_SMALL_STATE, 1)
        if time.monotonic() - self._saved_at < interval or self._assembler.holds_tensors:
            return None
        self._saved_at = time.monotonic()
        return self._runner.save()
