"""Tracks a run's latest state in bounded memory, for `watch` and the Prometheus endpoint."""

from __future__ import annotations

import math
from collections import Counter, deque

import numpy as np

from ...events.records import PHASES, Alert, Event, Metric
from ...events.roles import as_seen_by, main_role, with_role
from ...events.rows import Array
from ...events.step import Step
from .verdict import LiveVerdict

TENSORS = ("losses/*", "gradients/*", "local_gradients/*")
"""The tensors that a subscription must include for `LiveState`."""
HISTORY_STEPS = 400
PHASE_STEPS = 20
RATE_STEPS = 50
MAX_ALERTS = 200
MAX_METRICS = 10_000


def has_gradients(step: Step) -> bool:
    return step.select("gradients/*").names.size > 0


def mean_loss(step: Step) -> float:
    """The mean over the ranks that have a loss. NaN if any of those is not finite."""
    if "losses/loss" not in step:
        return math.nan
    present = step["losses/loss"].present
    return float(step.loss[present].mean()) if present.any() else math.nan


def work_seconds(step: Step) -> Array:
    """Each rank's time in the step's phases, without its wait for the others."""
    return np.asarray(sum(seconds for phase, seconds in step.phases.items() if phase != "sync"))


class LiveState:
    """A run's recent losses, timings and open alerts, updated from a subscription's items."""

    def __init__(self, run: str | None = None, role: str | None = None) -> None:
        """Of several roles it shows the steps of one: `role`, or else the main one."""
        self._wanted = role
        self.role = role or ""
        self._roles: set[str] = set()
        self.verdict = LiveVerdict(run)
        self.step: Step | None = None
        """The latest training step."""
        self.losses: deque[float] = deque(maxlen=HISTORY_STEPS)
        self.norms: deque[float] = deque(maxlen=HISTORY_STEPS)
        self.open: dict[str, Alert] = {}
        """By id, the alerts that are neither resolved nor from before the job restarted."""
        self.fired: Counter[tuple[str, str]] = Counter()
        """How many alerts have fired, by rule and severity."""
        self.metrics: dict[tuple[str, int | None], float] = {}
        """The latest values, by name and rank."""
        self.later_scalars: dict[str, dict[int | None, float]] = {}
        """The latest values that were saved after their steps, by name and rank."""
        self.system: dict[str, dict[str, float]] = {}
        """Each host's latest samples."""
        self.exits: dict[int, str] = {}
        """How each rank ended, if it has."""
        self.idle = 0.0
        """Seconds since any rank made progress."""
        self._step_times: deque[tuple[int, float]] = deque(maxlen=RATE_STEPS)
        self._phases: deque[Array] = deque(maxlen=PHASE_STEPS)

    def take(self, item: object) -> None:
        self.verdict.take(item)
        if isinstance(item, Step) and self._wanted is None:
            self._roles.add(item.role)
            self.role = main_role(self._roles)
        if isinstance(item, Event):
            item = as_seen_by(self.role, item)
        match item:
            case Step(mode="train", role=self.role):
                self._take_step(item)
            case Alert(state="resolved"):
                self.open.pop(str(item.evidence.get("resolves")), None)
            case Alert():
                self.fired[item.rule, item.severity] += 1
                if len(self.open) < MAX_ALERTS:
                    self.open[item.id] = item
            case Metric():
                key = (
                    item.name if item.role == self.role else with_role(item.role, item.name),
                    item.rank,
                )
                if key in self.metrics or len(self.metrics) < MAX_METRICS:
                    self.metrics[key] = item.value
            case Event(kind="scalars"):
                for name, value in item.data.items():
                    if name in self.later_scalars or len(self.later_scalars) < MAX_METRICS:
                        self.later_scalars.setdefault(name, {})[item.rank] = value
            case Event(kind="system"):
                self.system[item.data["host"]] = item.data["samples"]
            case Event(kind="exit", rank=int(rank)):
                self.exits[rank] = str(item.data.get("how"))
            case Event(kind="tick"):
                self.idle = item.data.get("idle") or 0.0

    def _take_step(self, step: Step) -> None:
        last = self.step
        if last and last.role != step.role:
            self.losses.clear()
            self.norms.clear()
        if last and (last.role, last.attempt, last.world_size) != (
            step.role,
            step.attempt,
            step.world_size,
        ):
            self._phases.clear()
            self._step_times.clear()
            self.exits.clear()
            self.later_scalars.clear()
        self.open = {
            id: alert
            for id, alert in self.open.items()
            if alert.attempt >= step.attempt or alert.rule == "monitor"
        }
        self.step = step
        self.idle = 0.0
        self.losses.append(mean_loss(step))
        self.norms.append(step.gradient_norm)
        self._step_times.append((step.step, step.time))
        phases = np.full((step.world_size, len(PHASES)), np.nan)
        phases[step.ranks] = np.column_stack([step.phases[phase] for phase in PHASES])
        self._phases.append(phases)

    @property
    def steps_per_second(self) -> float:
        first, began = self._step_times[0]
        last, ended = self._step_times[-1]
        return (last - first) / (ended - began) if ended > began else math.nan

    @property
    def phases(self) -> Array:
        """[rank, phase]: mean seconds over the last steps. NaN for a rank that was in none."""
        recent = np.array(self._phases)
        with np.errstate(invalid="ignore"):
            return np.asarray(np.nansum(recent, axis=0) / np.isfinite(recent).sum(axis=0))

    @property
    def blamed(self) -> dict[int, Alert]:
        """By rank, the oldest open alert above `info` that blames it."""
        blamed: dict[int, Alert] = {}
        for alert in self.open.values():
            if alert.severity != "info" and alert.rule != "monitor" and alert.role == self.role:
                for rank in alert.ranks:
                    blamed.setdefault(rank, alert)
        return blamed
