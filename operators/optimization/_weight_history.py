"""Keeps a short history of the weights, to tell a resumed training from a fresh start.

A *restart* is the first step of a later attempt, or of a new optimizer. `WeightHistory` keeps a
`StepSummary` of the first steps, the latest ones and those after each checkpoint. At a restart it
looks the current weights up in that history. Ranks read all weights at a restart, and a step that
had only some of them is known by one weight that had just changed.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from smdebug_stream import Event, Stats, Step

from .._rotation import period_of
from .._steps import mean_loss, merged_view

IN_A_ROW = 3
"""Steps that are kept from the start, and from each checkpoint."""
LATEST, CHECKPOINTS = 256, 32
NEAR = 3
"""Weights within this many times the last step's change count as continuing from that step."""
TINY = 1e-12


class StepSummary(NamedTuple):
    """A summary of one training step. What is unknown is None."""

    step: int
    weights: int
    """A fingerprint of all weights. 0 if they were read in rotation."""
    batch: int
    """A fingerprint of the first rank's inputs."""
    loss: float | None
    rate: float | None
    optimizer_steps: int | None
    had_state: bool | None
    batches_left: int | None
    one_weight: tuple[int, int] | None = None
    """In a rotation, the index and fingerprint of a weight that differed from its last reading."""


class Restart(NamedTuple):
    """How the weights at a restart relate to the earlier training of the same model."""

    crashed: bool
    """Whether the earlier attempt ended abnormally."""
    may_have_loaded: bool
    """Whether a checkpoint may have been loaded."""
    has_saved: bool
    first: list[StepSummary]
    last: StepSummary
    source: list[StepSummary]
    """The step that had these very weights, and those after it, as far as they are kept."""
    follows_last: bool
    """Whether the weights are within a few updates of the last step's."""
    is_nearer_the_start: bool
    back_at_start: list[str]
    """The weights that had moved, and have their first values again."""
    moved: int

    @property
    def before(self) -> StepSummary:
        """The step that training resumes from, or the last known step if that was not found."""
        return self.source[0] if self.source else self.last

    def is_a_resume(self, now: StepSummary) -> bool:
        """Whether this continues the same training, and is not a new stage such as fine-tuning."""
        if not self.may_have_loaded:
            return False
        rate = self.before.rate
        has_same_rate = rate is not None and bool(
            np.isclose(now.rate or 0, rate, rtol=0.01, atol=0)
        )
        return self.crashed or bool(now.optimizer_steps) or has_same_rate


@dataclass
class WeightHistory:
    """The history of one model's training: fingerprints and losses of selected steps."""

    model: int = 0
    """A hash of the weights' names."""
    index: dict[str, int] = field(default_factory=dict)
    """Each weight's place in `sizes` and `marks`."""
    trained: int = 0
    """A hash of which weights are trained."""
    first: list[StepSummary] = field(default_factory=list)
    latest: list[StepSummary] = field(default_factory=list)
    checkpoints: list[list[StepSummary]] = field(default_factory=list)
    sizes: list[np.ndarray] = field(default_factory=list)
    """Each weight's root mean square: at its first reading, the last but one, and the last."""
    marks: list[np.ndarray] = field(default_factory=list)
    """Each weight's fingerprint: at its first reading, and the last."""
    new_optimizers: list[int] = field(default_factory=list)
    """The upcoming steps at which a new optimizer begins."""
    is_restarted: bool = False
    endings: list[bool] = field(default_factory=list)
    """Holds True if some rank finished normally, and False if some rank did not."""

    def restart_from(self, earlier: WeightHistory) -> None:
        """Take over the previous attempt's history, as a new attempt begins."""
        vars(self).update(vars(earlier), new_optimizers=self.new_optimizers, is_restarted=True)

    def record_event(self, event: Event) -> None:
        if event.kind == "new_optimizer" and event.step is not None:
            self.new_optimizers = sorted({*self.new_optimizers, event.step})
        elif event.kind in ("exit", "signal"):
            self.endings = sorted({*self.endings, event.data.get("how") == "finished"})

    def is_at_restart(self, step: Step) -> bool:
        """A worker that joins an elastic job may make steps of its own, before it gets weights."""
        if self.is_restarted:
            return 0 not in step.missing
        return any(first <= step.step for first in self.new_optimizers)

    def follow(self, step: Step) -> Restart | None:
        """Record a training step. At a restart of the same model, return what is known of it."""
        weights = _weights_of(step)
        restart = None
        if self.is_at_restart(step):
            if self.latest and (self.model, self.trained) == _model_of(weights):
                restart = self._describe_restart(step, weights)
            if restart is None or not restart.is_a_resume(summary_of(step)):
                self.first, self.latest, self.checkpoints = [], [], []
            self.new_optimizers = [first for first in self.new_optimizers if first > step.step]
            self.is_restarted, self.endings = False, []
        if weights.names.size and not step.missing:
            self._remember(step, weights)
        return restart

    def _remember(self, step: Step, weights: Stats) -> None:
        point = summary_of(step)
        if period_of(step, "weights") == 1:
            self._read_all(weights)
        elif self.latest:
            point = point._replace(one_weight=self._read_some(weights))
        else:
            return
        if len(self.first) < IN_A_ROW:
            self.first.append(point)
        self.latest = [*self.latest[1 - LATEST :], point]
        for points in self.checkpoints[-IN_A_ROW:]:
            if len(points) < IN_A_ROW and points[-1].step == step.step - 1:
                points.append(point)
        if len(self.latest) > 1 and any(signals.save_seconds for signals in step.signals):
            self.checkpoints = [*self.checkpoints[1 - CHECKPOINTS :], [point]]

    def _read_all(self, weights: Stats) -> None:
        model, self.trained = _model_of(weights)
        sizes, marks = _sizes_of(weights), _fingerprints_of(weights)
        if model != self.model or not self.latest or not self.index:
            self.index = {name: place for place, name in enumerate(weights.names)}
        if model != self.model or not self.latest:
            self.model = model
            self.first, self.latest, self.checkpoints = [], [], []
            self.sizes, self.marks = [sizes] * 3, [marks] * 2
        self.sizes = [self.sizes[0], self.sizes[2], sizes]
        self.marks = [self.marks[0], marks]

    def _read_some(self, weights: Stats) -> tuple[int, int] | None:
        """Update the weights that were read. Returns the last that changed, for `one_weight`."""
        places = np.array([self.index.get(name, -1) for name in weights.names])
        is_known = places >= 0
        places, marks = places[is_known], _fingerprints_of(weights)[is_known]
        changed = np.flatnonzero(marks != self.marks[1][places])
        self.sizes = [each.copy() for each in self.sizes]  # they may be one array
        self.marks = [self.marks[0], self.marks[1].copy()]
        self.sizes[1][places] = self.sizes[2][places]
        self.sizes[2][places] = _sizes_of(weights)[is_known]
        self.marks[1][places] = marks
        return (int(places[changed[-1]]), int(marks[changed[-1]])) if len(changed) else None

    def _describe_restart(self, step: Step, weights: Stats) -> Restart:
        sizes, marks = _sizes_of(weights), _fingerprints_of(weights)
        first, before_last, last = self.sizes
        had_moved = self.marks[0] != self.marks[1]
        is_back = had_moved & (marks == self.marks[0])
        total = summary_of(step).weights
        source = self._points_from(lambda point: point.weights == total != 0)
        if not source and not is_back.any():
            each_weight = set(enumerate(marks.tolist()))
            source = self._points_from(lambda point: point.one_weight in each_weight)
        # In a rotation the last change spans many steps, so a weight that starts over may be near.
        is_near = _distance(sizes, last) <= NEAR * _distance(last, before_last)
        return Restart(
            crashed=self.is_restarted and self.endings != [True],
            may_have_loaded=self.is_restarted or any(each.load_seconds for each in step.signals),
            has_saved=bool(self.checkpoints),
            first=list(self.first),
            last=self.latest[-1],
            source=source,
            follows_last=is_near and not (is_back.any() and self.latest[-1].one_weight),
            is_nearer_the_start=_distance(sizes, first) < _distance(sizes, last),
            back_at_start=weights.names[is_back].tolist(),
            moved=int(had_moved.sum()),
        )

    def _points_from(self, is_source: Callable[[StepSummary], bool]) -> list[StepSummary]:
        for points in (self.latest, *reversed(self.checkpoints), self.first):
            places = [place for place, point in enumerate(points) if is_source(point)]
            if places:
                return points[places[-1] : places[-1] + IN_A_ROW]
        return []


# Two rules follow each step, and share what these functions work out.


@functools.lru_cache(maxsize=1)
def _weights_of(step: Step) -> Stats:
    return merged_view(step).select("weights/*")


@functools.lru_cache(maxsize=1)
def summary_of(step: Step) -> StepSummary:
    weights = _weights_of(step)
    signals, is_whole = step.signals[0], period_of(step, "weights") == 1
    return StepSummary(
        step=step.step,
        weights=int(_fingerprints_of(weights).sum(dtype=np.uint64)) if is_whole else 0,
        batch=int(step.select("inputs/*").fingerprint[0].sum(dtype=np.uint64)),
        loss=mean_loss(step),
        rate=max(signals.learning_rates, default=None),
        optimizer_steps=signals.optimizer_steps,
        had_state=signals.optimizer_had_state,
        batches_left=signals.batches_left,
    )


@functools.lru_cache(maxsize=1)
def _model_of(weights: Stats) -> tuple[int, int]:
    is_trained = weights.has("requires_grad", True) & weights.has("optimized", True)
    names = "\n".join(weights.names).encode(errors="replace")
    return zlib.crc32(names), zlib.crc32(is_trained.any(axis=0).tobytes())


@functools.lru_cache(maxsize=1)
def _fingerprints_of(weights: Stats) -> np.ndarray:
    """Each weight's largest fingerprint over ranks. For replicas, any world size gives the same."""
    return np.asarray(weights.fingerprint.max(axis=0))


@functools.lru_cache(maxsize=1)
def _sizes_of(weights: Stats) -> np.ndarray:
    """Each weight's root mean square, which is the same however it is replicated or sharded."""
    with np.errstate(all="ignore"):
        squares = (np.fmax(weights.l2, 0) ** 2).sum(axis=0) / weights.count.sum(axis=0)
    return np.asarray(np.sqrt(np.where(np.isfinite(squares), squares, 0)))


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    return float((np.abs(one - other) / (one + other + TINY)).sum())
