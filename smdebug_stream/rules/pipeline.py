"""Runners and the incident stage in one process, for a stream that is at hand."""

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
    def __init__(self, lanes: Mapping[str, MakeRules], strict: bool = False) -> None:
        self._runners = {lane: Runner(make_rules, strict) for lane, make_rules in lanes.items()}
        explains = {lane: registry.effects_of(make_rules()) for lane, make_rules in lanes.items()}
        self.digest_lanes = {lane for lane in lanes if registry.take_digests(lanes[lane]())}
        self.needs_whole_steps = len(self.digest_lanes) < len(lanes)
        self._stage = IncidentStage(explains)
        self._position = 0

    @classmethod
    def of(cls, specs: Iterable[RuleSpec]) -> Pipeline:
        """With the lanes of a live run, so that ids and incidents come out the same."""
        lanes = registry.lanes(specs)
        return cls({lane: functools.partial(registry.make_all, lanes[lane]) for lane in lanes})

    def feed(self, item: Step | Event, digest: Step | None = None) -> list[Alert | Metric | Event]:
        """All that the item gives: alerts, metrics, and for an `end` the coverage."""
        alerts: list[Alert] = []
        records: list[Metric | Event] = []
        for lane, runner in self._runners.items():
            results = runner.feed(
                digest if digest and lane in self.digest_lanes else item, self._position
            )
            alerts += self._stage.offer(lane, results.findings, through=self._position + 1)
            records += results.records
        self._position += 1
        return [*alerts, *records]
