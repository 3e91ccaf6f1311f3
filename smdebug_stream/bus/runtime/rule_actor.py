"""An operator actor: runs one lane's rules over the stream, and keeps trying on any trouble."""

from __future__ import annotations

import concurrent.futures
import functools
import logging
import math
import threading
import time

from ...events.assembler import Assembler
from ...events.records import Event, Metric
from ...events.step import Step
from ...protocol import codec, wire
from ...rules.incidents.findings import Finding
from ...rules.registry import make_all
from ...rules.runner import Runner
from ..actors import ArchiveRequest
from ..error_log import describe
from ..rule_workers import Assignment, WorkerResults, for_rules
from ..settings import BusSettings
from ..stream.buffer import Page
from .merge_actor import CallMerge, MergeAway, MergeHandle

log = logging.getLogger("smdebug_stream")

CHECKPOINT_SECONDS = 20.0
RANKS_OF_A_SMALL_STATE = 512
"""Rules' state grows with the ranks, so beyond these it is saved that much less often."""
ARCHIVE_SECONDS = 20.0
"""A slower store is reported, before the rules that wait for it could be taken as stuck."""
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
SHORTEST_ROUND = 0.01
"""A quick job's steps are fetched in batches, since a call between actors costs a millisecond."""
LONGEST_ROUND = 1.0
"""Slow rules come back this often, in the middle of a page, so that they are not taken as stuck."""


def run_rule_worker(
    settings: BusSettings, rule_worker: str, call: CallMerge, stop: threading.Event
) -> None:
    is_new = True
    pause = FIRST_PAUSE
    while not stop.is_set():
        try:
            merge = MergeHandle.once_started(call)
            assignment = merge.attach(rule_worker, is_new)
            is_new = False
            if assignment is None:
                return
            try:
                _RuleWorkerRun(settings, assignment).follow(merge, stop)
            except MergeAway:
                raise
            except Exception as error:  # no rule's, since the runner contains those
                is_news = _report(merge, rule_worker, error)
                pause = FIRST_PAUSE if is_news else min(2 * pause, LONGEST_PAUSE)
                stop.wait(pause)
        except MergeAway:
            stop.wait(0.1)
        except Exception:
            log.exception("smdebug_stream: an error in the actor of %s", rule_worker)
            stop.wait(FIRST_PAUSE)


def _report(merge: MergeHandle, rule_worker: str, error: Exception) -> bool:
    """Say that the lane is held up. Returns whether that is news."""
    is_news = merge.report_held_up(rule_worker, describe(error))
    if is_news:
        log.warning("smdebug_stream: the actor of %s is held up", rule_worker, exc_info=error)
    return is_news


class _RuleWorkerRun:
    """A lane's rules, from a checkpoint on, within one epoch."""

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

    def follow(self, merge: MergeHandle, stop: threading.Event) -> None:
        results = WorkerResults(self._start.rule_worker, self._start.position, [], [])
        while not stop.is_set():
            page = merge.exchange(results)
            if not isinstance(page, Page):
                page = self._read_back(page, results.position, merge, stop)
            began = time.monotonic()
            results = self._judge(page, deadline=began + LONGEST_ROUND)
            if not results.findings and not results.records:
                stop.wait(began + SHORTEST_ROUND - time.monotonic())

    def _read_back(
        self, ticket: ArchiveRequest, position: int, merge: MergeHandle, stop: threading.Event
    ) -> Page:
        """A page from the store. If that fails, an empty one, so that it is asked for again."""
        future = ticket.future()
        while not concurrent.futures.wait([future], ARCHIVE_SECONDS).done:
            slow = TimeoutError(f"the store has not answered for {ARCHIVE_SECONDS:g} s")
            _report(merge, self._start.rule_worker, slow)
        try:
            return for_rules(future.result())
        except Exception as error:
            _report(merge, self._start.rule_worker, error)
            stop.wait(FIRST_PAUSE)
            return Page([], position)

    def _judge(self, page: Page, deadline: float) -> WorkerResults:
        findings: list[Finding] = []
        records: list[Metric | Event] = []
        position = page.after
        for packet in map(wire.decode, page.messages):
            item = self._assembler.feed(codec.decode(packet))
            if isinstance(item, Step):
                self._world = item.world_size
            if isinstance(item, Step | Event):
                given = self._runner.feed(item, packet.seq)
                if isinstance(item, Event) and item.kind == "end":  # the run may be resumed
                    self._saved_at = -math.inf
                if packet.seq >= self._cursor:  # those of earlier records are in the stream already
                    findings += given.findings
                    records += given.records
            if time.monotonic() > deadline:
                position = packet.seq + 1
                break
        return WorkerResults(
            self._start.rule_worker, position, findings, records, self._state_if_due()
        )

    def _state_if_due(self) -> str | None:
        """Full tensors that wait for their step are in no checkpoint, so one waits for them."""
        interval = CHECKPOINT_SECONDS * max(self._world / RANKS_OF_A_SMALL_STATE, 1)
        if time.monotonic() - self._saved_at < interval or self._assembler.holds_tensors:
            return None
        self._saved_at = time.monotonic()
        return self._runner.save()
