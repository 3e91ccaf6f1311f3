"""Serves a run's latest state as Prometheus metrics. docs/views.md lists them."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ...events.catalog import matches
from ...events.records import PHASES
from ...events.stats import Stats
from ...events.step import Step, longest_period
from ...protocol import network
from ..analysis.live import PHASE_STEPS, RATE_STEPS, LiveState
from ..analysis.verdict import STATES

PREFIX = "smdebug_stream_"
STATISTICS = ("mean", "std", "l2", "nan_count", "inf_count")
MAX_BLAMED_RANKS = 64
NO_RANK = ""


def _gauge(name: str, text: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(PREFIX + name, text, float(value))


def _gauges(name: str, text: str, labels: list[str], values: Mapping[Any, Any]) -> Any:
    """Each key of `values` is a tuple, with one value for each label."""
    family = GaugeMetricFamily(PREFIX + name, text, labels=labels)
    for key, value in values.items():
        family.add_metric([str(label) for label in key], float(value))
    return family


class PrometheusExporter:
    """A Prometheus collector over a `LiveState`, with its HTTP server.

    One thread calls `take`, and the server's threads call `collect`.
    """

    def __init__(self, state: LiveState, tensors: tuple[str, ...]) -> None:
        self._state = state
        self._tensors = tensors
        self._lock = threading.Lock()
        self._latest: dict[str, Stats] = {}
        """For each tensor, the statistics of the last step at which it was read."""

    def serve(self, host: str, port: int) -> int:
        """Start the HTTP server, and return its port."""
        registry = CollectorRegistry()
        registry.register(self)  # type: ignore[arg-type]
        try:
            server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise network.cant_listen(host, port, error) from None
        return int(server.server_port)

    def take(self, item: object) -> None:
        with self._lock:
            self._state.take(item)
            if isinstance(item, Step) and (item.mode, item.role) == ("train", self._state.role):
                stats = item.select(*self._tensors)
                if longest_period(item) == 1:
                    self._latest.clear()
                self._latest |= dict.fromkeys(stats.names, stats)

    def collect(self) -> list[Any]:
        with self._lock:
            families = [*self._verdict(), *self._alerts(), self._rule_metrics(), self._system()]
            step = self._state.step
            if step is not None:
                families += [*self._progress(step), *self._ranks(step), self._statistics()]
            return families

    def _verdict(self) -> Iterator[Any]:
        verdict = self._state.verdict.now()
        states = {(state,): state == verdict.state for state in STATES}
        yield _gauges("verdict", "1 for the state that the run is in.", ["state"], states)
        yield _gauge("blind_spots", "Things that could not be seen.", len(verdict.blind_spots))
        yield _gauge("damaged_files", "Files that are lost or changed.", len(verdict.damaged))

    def _alerts(self) -> Iterator[Any]:
        labels = ["rule", "severity"]
        fired = CounterMetricFamily(PREFIX + "alerts", "Alerts that have fired.", labels=labels)
        for rule_and_severity, count in self._state.fired.items():
            fired.add_metric(rule_and_severity, count)
        yield fired

        firing: Counter[tuple[str, str, int | str, str]] = Counter()
        for alert in self._state.open.values():
            for rank in alert.ranks[:MAX_BLAMED_RANKS] or (NO_RANK,):
                firing[alert.rule, alert.severity, rank, alert.role] += 1
        text = "Open alerts, by the rank that they blame."
        labels += ["rank", "role"] if any(role for *_, role in firing) else ["rank"]
        values = {key[: len(labels)]: count for key, count in firing.items()}
        yield _gauges("open_alerts", text, labels, values)

    def _rule_metrics(self) -> Any:
        values = {
            (name, NO_RANK if rank is None else rank): value
            for (name, rank), value in self._state.metrics.items()
        }
        text = "The latest value of each rule's metric."
        return _gauges("rule_metric", text, ["name", "rank"], values)

    def _system(self) -> Any:
        values = {
            (host, name): value
            for host, samples in self._state.system.items()
            for name, value in samples.items()
        }
        return _gauges("system", "The latest sample of each host.", ["host", "name"], values)

    def _progress(self, step: Step) -> Iterator[Any]:
        pace = self._state.steps_per_second
        yield _gauge("step", "The latest training step.", step.step)
        yield _gauge("attempt", "How often the job has restarted.", step.attempt)
        yield _gauge("step_timestamp_seconds", "When the latest step ended.", step.time)
        yield _gauge("steps_per_second", f"Over the last {RATE_STEPS} steps.", pace)
        yield _gauge("gradient_norm", "Of the whole model.", self._state.norms[-1])

    def _ranks(self, step: Step) -> Iterator[Any]:
        losses = {(rank,): loss for rank, loss in zip(step.ranks, step.loss, strict=True)}
        yield _gauges("loss", "Each rank's training loss.", ["rank"], losses)
        times = {
            (rank, phase): seconds
            for rank, row in enumerate(self._state.phases)
            for phase, seconds in zip(PHASES, row, strict=True)
        }
        text = f"The mean of the last {PHASE_STEPS} steps."
        yield _gauges("phase_seconds", text, ["rank", "phase"], times)

    def _statistics(self) -> Any:
        values: dict[tuple[str, str], float] = {}
        for stats in dict.fromkeys(self._latest.values()):
            whole = stats.across_ranks()
            values |= {
                (tensor, statistic): value
                for statistic in STATISTICS
                for tensor, value in zip(whole.names, getattr(whole, statistic), strict=False)
                if self._latest[tensor] is stats
            }
        for name, by_rank in self._state.later_scalars.items():
            if matches(name, self._tensors):
                values.setdefault((name, "mean"), sum(by_rank.values()) / len(by_rank))
        return _gauges("tensor", "Statistics across the ranks.", ["tensor", "statistic"], values)
