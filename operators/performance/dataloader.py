"""The `dataloader` rule: compares a host's DataLoader workers with its cores."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from smdebug_stream import Alert, Event

from .._built_in import BuiltIn, Severity, parameter

SETTLING_SECONDS = 30.0
"""After this long with no change, all ranks are taken to have reported their loaders."""


@dataclass(kw_only=True)
class Dataloader(BuiltIn):
    """Finds a host that has too few or too many DataLoader processes for its cores.

    Each rank counts with its largest PyTorch loader. One without workers counts as one process.
    """

    min_threshold: float = parameter(70, at_least=0, at_most="max_threshold")
    """The fewest processes that are fine, as a percentage of the cores."""
    max_threshold: float = parameter(200, at_least=0)
    """The most processes that are fine, as a percentage of the cores."""
    severity: Severity = "warning"
    """The severity of its alerts."""

    hosts: dict[str, str] = field(default_factory=dict, init=False)
    """By rank."""
    workers: dict[str, dict[str, int]] = field(default_factory=dict, init=False)
    """By host and rank."""
    cores: dict[str, float] = field(default_factory=dict, init=False)
    changed: float | None = field(default=None, init=False)

    def on_event(self, event: Event) -> Iterator[Alert]:
        rank = str(event.rank)
        if event.kind == "join":
            self.hosts[rank] = event.data["host"]
        elif event.kind == "system" and event.data["samples"].get("cpu_count"):
            self.cores[event.data["host"]] = event.data["samples"]["cpu_count"]
        elif event.kind == "spans" and rank in self.hosts:
            self._count_workers(event, rank)
        if self.changed is not None and event.time - self.changed > SETTLING_SECONDS:
            yield from self.on_end(event)
        else:
            self.abstain("")

    def on_end(self, event: Event) -> Iterator[Alert]:
        self.changed = None
        hosts = [host for host in self.cores if host in self.workers]
        low, high = self.min_threshold, self.max_threshold
        wrong = [host for host in hosts if not low <= self._percent_of_cores(host) <= high]
        if not hosts:
            self.abstain("no DataLoader seen")
        elif wrong:
            yield self._report(event, wrong)
        else:
            yield self.resolve(event, "workers")

    def _count_workers(self, event: Event, rank: str) -> None:
        for span in event.data["spans"]:
            if span["category"] != "dataloader" or "workers" not in span["args"]:
                continue
            known = self.workers.setdefault(self.hosts[rank], {})
            count = max(span["args"]["workers"], 1)
            if count > known.get(rank, 0):
                known[rank] = count
                self.changed = event.time

    def _percent_of_cores(self, host: str) -> float:
        return 100 * sum(self.workers[host].values()) / self.cores[host]

    def _report(self, event: Event, hosts: list[str]) -> Alert:
        first = hosts[0]
        count = sum(self.workers[first].values())
        if self._percent_of_cores(first) < self.min_threshold:
            amount, advice = "few", "Raise num_workers, if the input phase is long."
        else:
            amount, advice = "many", "Lower num_workers."
        return self.alert(
            event,
            f"{first} has too {amount} DataLoader processes\n"
            f"it has {count} for {self.cores[first]:g} cores\n{advice}",
            key="workers",
            severity=self.severity,
            ranks=[int(rank) for host in hosts for rank in self.workers[host]],
            evidence={"host": first, "processes": count, "cores": self.cores[first]},
        )
