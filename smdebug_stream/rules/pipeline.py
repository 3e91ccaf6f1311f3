"""Runs rules and incident grouping in one process with no actors, for replay, import and tests."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from ..events.records import Alert, Event, Metric
from ..events.step import Step
from . import registry
from .incidents.stage import IncidentStage
from .registry import RuleSpec
from .runner import MakeRules, Runner


class Pipeline:
    """Takes steps and events one at a time, and returns the alerts that a live run would give."""

    def __init__(self, workers: Mapping[str, MakeRules], strict: bool = False) -> None:
        self._runners = {worker: Runner(make, strict) for worker, make in workers.items()}
        rules = {worker: make() for worker, make in workers.items()}
        self._digest_workers = {each for each in rules if registry.take_digests(rules[each])}
        self.needs_whole_steps = len(self._digest_workers) < len(workers)
        self._stage = IncidentStage({each: registry.effects_of(rules[each]) for each in rules})
        self._position = 0

    @classmethod
    def of(cls, specs: Iterable[RuleSpec]) -> Pipeline:
        """Group the rules into workers as a live run does, to get the same ids and incidents."""
        groups = registry.rule_workers(specs).items()
        return cls({worker: functools.partial(registry.make_all, own) for worker, own in groups})

    def feed(self, item: Step | Event, digest: Step | None = None) -> list[Alert | Metric | Event]:
        """The alerts and metrics for one item. An `end` event also gives the `coverage` event."""
        alerts: list[Alert] = []
        records: list[Metric | Event] = []
        for worker, runner in self._runners.items():
            given = digest if digest and worker in self._digest_workers else item
            results = runner.feed(given, self._position)
            alerts += self._stage.offer(worker, results.findings, through=self._position + 1)
            records += results.records
        self._position += 1
        return [*alerts, *records]
