"""Base classes for the rules that judge a host's GPUs from the profiler's system samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any

import numpy as np

from smdebug_stream import Alert, Event

from .._built_in import BuiltIn, Severity
from .._wording import and_more

Histograms = dict[str, np.ndarray]
"""By name, how many samples had each whole percentage."""
Problem = tuple[str, dict[str, Any]]
"""A message of three lines, and its evidence."""
PERCENTAGES = np.arange(101)
MICROSECONDS = 1e6


def percentile(histogram: np.ndarray, percent: float) -> int:
    return int(np.searchsorted(histogram.cumsum(), histogram.sum() * percent / 100))


def mean(histogram: np.ndarray) -> float:
    return float(histogram @ PERCENTAGES / histogram.sum())


@dataclass(kw_only=True)
class GpuRule(BuiltIn):
    """The base class that collects each host's samples in histograms, and judges them periodically.

    A GPU that has never been busy is taken to belong to another job, and is ignored.
    """

    on_by_default = True

    patience: int = 1000
    """Samples of a host before its first verdict."""
    scan_interval_us: int = 60_000_000
    """The least time between a host's verdicts."""
    severity: Severity = "info"
    """Of its alerts."""

    hosts: dict[str, dict[str, Any]] = field(default_factory=dict, init=False)
    """By name: samples `seen` in all, those `taken` `since` the last verdict, their `counts`, and
    the `gpus` that have worked."""
    ranks: dict[str, list[int]] = field(default_factory=dict, init=False)
    failing: list[str] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        percentages = {name: (0, 100) for name in vars(self) if "threshold" in name}
        self.require(patience=(1, inf), scan_interval_us=(0, inf), **percentages)
        if hasattr(self, "window"):
            self.require(window=(1, inf))

    def measure(self, samples: Mapping[str, float], gpus: list[str]) -> Mapping[str, float | None]:
        """The percentages to count from one sample of a host."""
        raise NotImplementedError

    def judge(self, counts: Histograms, host: dict[str, Any]) -> Problem | None:
        """`host` may hold the rule's own state."""
        raise NotImplementedError

    def on_event(self, event: Event) -> Iterator[Alert]:
        if event.kind == "join" and event.rank is not None:
            self.ranks.setdefault(event.data["host"], []).append(event.rank)
        if event.kind != "system":
            self.abstain("")
            return
        host = self._take_sample(event)
        if host is None:
            return
        has_waited = (event.time - host["since"]) * MICROSECONDS >= self.scan_interval_us
        if host["taken"] < getattr(self, "window", self.patience) or not has_waited:
            self.abstain("too few samples")
            return
        counts = host["counts"]
        host.update(counts={}, taken=0, since=event.time)
        problem = self.judge(counts, host) if counts else None
        if host["seen"] < self.patience:
            self.abstain("too few samples")
        else:
            yield from self._report(event, problem)

    def _take_sample(self, event: Event) -> dict[str, Any] | None:
        """Count one sample, and return its host's state, or None if it has no GPU in use."""
        samples = event.data["samples"]
        use = {
            key.removeprefix("gpu_percent/"): value
            for key, value in samples.items()
            if key.startswith("gpu_percent/")
        }
        if not use:
            self.abstain("" if self.hosts else "no GPU seen")
            return None
        fresh = {"seen": 0, "taken": 0, "since": event.time, "gpus": [], "counts": {}}
        host = self.hosts.setdefault(event.data["host"], fresh)
        host["gpus"] += [gpu for gpu, busy in use.items() if busy and gpu not in host["gpus"]]
        if not host["gpus"]:
            self.abstain("no GPU was in use")
            return None
        for key, value in self.measure(samples, host["gpus"]).items():
            if value is not None:
                histogram = host["counts"].setdefault(key, np.zeros(len(PERCENTAGES), np.int32))
                histogram[min(max(round(value), 0), 100)] += 1
        host["seen"] += 1
        host["taken"] += 1
        return host

    def _report(self, event: Event, problem: Problem | None) -> Iterator[Alert]:
        """One alert stands for all hosts, and lasts while any of them fails."""
        name = event.data["host"]
        self.failing = [other for other in self.failing if other != name]
        if problem:
            self.failing.insert(0, name)
            message, evidence = problem
            verdict, _, rest = message.partition("\n")
            yield self.alert(
                event,
                f"{verdict} on {and_more(self.failing, 'more hosts')}\n{rest}",
                key="hosts",
                severity=self.severity,
                ranks=self.ranks.get(name, ()),
                evidence=evidence | {"host": name},
            )
        elif not self.failing:
            yield self.resolve(event, "hosts")

    def on_end(self, event: Event) -> None:
        self.abstain("" if self.hosts else "no GPU seen")


@dataclass(kw_only=True)
class Bottleneck(GpuRule):
    """The base class of rules that count how often a GPU idles while something else is busy."""

    threshold: float = 50
    """The share of the time, in percent, from which it is reported."""
    gpu_threshold: float = 10
    """A GPU below this percentage is idle."""

    def busy(self, samples: Mapping[str, float]) -> bool:
        raise NotImplementedError

    def describe(self, share: float) -> str:
        raise NotImplementedError

    def measure(self, samples: Mapping[str, float], gpus: list[str]) -> Mapping[str, float | None]:
        idle = any(samples.get(f"gpu_percent/{gpu}", inf) < self.gpu_threshold for gpu in gpus)
        return {"stalled": 100 if idle and self.busy(samples) else 0}

    def judge(self, counts: Histograms, host: dict[str, Any]) -> Problem | None:
        share = mean(counts["stalled"])
        if share <= self.threshold:
            return None
        return self.describe(share), {"percent_of_time": share}
