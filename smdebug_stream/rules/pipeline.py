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

    def __init__(self, rule_workers: Mapping[str, MakeRules], strict: bool = False) -> None:
        self._runners = {
            rule_worker: Runner(make_rules, strict)
            for rule_worker, make_rules in rule_workers.items()
        }
        explains = {
            rule_worker: registry.effects_of(make_rules())
            for rule_worker, make_rules in rule_workers.items()
        }
        self.digest_rule_workers = {
            rule_worker
            for rule_worker in rule_workers
            if registry.take_digests(rule_workers[rule_worker]())
        }
        self.needs_whole_steps = len(self.digest_rule_workers) < len(rule_workers)
        self._stage = IncidentStage(explains)
        self._position = 0

    @classmethod
    def of(cls, specs: Iterable[RuleSpec]) -> Pipeline:
        """Group the rules into workers as a live run does, to get the same ids and incidents."""
        rule_workers = registry.rule_workers(specs)
        return cls(
            {
                rule_worker: functools.partial(registry.make_all, rule_workers[rule_worker])
                for rule_worker in rule_workers
            }
        )

    def feed(self, item: Step | Event, digest: Step | None = None) -> list[Alert | Metric | Event]:
        """The alerts and metrics for one item. An `end` event also gives the `coverage` event."""
        alerts: list[Alert] = []
        records: list[Metric | Event] = []
        for rule_worker, runner in self._runners.items():
            results = runner.feed(
                digest if digest and rule_worker in self.digest_rule_workers else item,
                self._position,
            )
            alerts += self._stage.offer(rule_worker, results.findings, through=self._position + 1)
            records += results.records
        self._position += 1
        return [*alerts, *records]
