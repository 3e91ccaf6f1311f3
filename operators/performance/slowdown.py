"""The `slowdown` rule: finds that the whole job's steps have become slower."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Alert, Event, Step

from .._built_in import BuiltIn, parameter
from .._rotation import period_of
from .._steps import merged_view
from .._wording import in_ms

PHASES = ("input", "forward", "backward", "sync", "optimizer")
SYNC = PHASES.index("sync")
TIME, OWN_TIME, INPUTS, PASSES, TRAINED = range(len(PHASES), len(PHASES) + 5)
"""The columns of a step's row, after those with each phase's seconds.

TIME is the step's seconds, and the last three measure its work. OWN_TIME is TIME less all that
waiting for a processor could have caused. It is an underestimate, so it is never the baseline.
"""
WARM_UP_STEPS = 5
STRETCH_STEPS = 15
"""Steps are judged in stretches of this many, by their median."""
USUAL_STRETCHES = 3
"""The baseline is the lowest median time of this many stretches in a row."""
SLOW_STRETCHES = 3
MIN_SLOW_SECONDS = 1.5
REMARK_FACTOR, REMARK_STRETCHES = 1.3, 60
NEW_LOAD = 1.5
"""Inputs that change by this factor are a new kind of step, with a usual time of its own."""
ADVICE = {
    "input": "Look at the loader and its storage, and for a list or a log that grows.",
    "forward": "Look for throttling, denormal numbers, or a cache that grows.",
    "backward": "Look for a graph that is kept from step to step, or for throttling.",
    "sync": "Look at the network, and at what else is using it.",
    "optimizer": "Look for denormal numbers, swapping, or work after the backward pass.",
}


@dataclass(kw_only=True)
class Slowdown(BuiltIn):
    """Finds that all ranks take far longer for a step than they did earlier in this attempt.

    Each phase counts as on the rank where it is shortest, so a straggler doesn't show. Medians
    leave out checkpoints and compilation. Larger inputs, more micro-batches or more trained weights
    excuse a slower step, and so does waiting for a processor. A lasting 1.3 times is `info`.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> waits = [0.01] * 50 + [0.3] * 50
        >>> phases = [{"input": [wait] * 2, "forward": [0.1] * 2} for wait in waits]
        >>> steps = [make_step(i, phases=each) for i, each in enumerate(phases)]
        >>> [alert] = run_rules(Slowdown(), steps)
        >>> alert.message.splitlines()[0]
        'steps take 3.6 times as long as before, in input, as of step 94'
    """

    on_by_default = True
    takes_digests = True

    factor: float = parameter(2.0, at_least=1.05)
    """How many times as long as usual the steps must take, for 45 steps."""
    min_seconds: float = parameter(0.015, at_least=0)
    """The least extra time in a step that counts."""
    clear_after: int = 30

    steps: int = field(default=0, init=False)
    rows: list[list[float]] = field(default_factory=list, init=False)
    """One row for each step of the current stretch."""
    stretches: list[list[float]] = field(default_factory=list, init=False)
    """The median rows of the last few stretches."""
    usual: list[float] = field(default_factory=list, init=False)
    trained: dict[str, int] = field(default_factory=dict, init=False)
    """The size of each gradient, when it was last read."""
    slow: int = field(default=0, init=False)
    slower: int = field(default=0, init=False)
    """Stretches in a row that are over `factor`, and over REMARK_FACTOR."""
    before: dict[str, float] = field(default_factory=dict, init=False)
    """By an open alert's key, the seconds that a step took before it. A new baseline keeps them."""

    def on_event(self, event: Event) -> None:
        if event.kind == "new_optimizer":
            self.steps = 0
            self._start_afresh()

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train" or step.missing or step.skipped:
            self.abstain("")
            return
        self.steps += 1
        is_saving = any(signals.save_seconds for signals in step.signals)
        gradients = merged_view(step).select("gradients/*")
        read = dict(
            zip(gradients.names.tolist(), gradients.count.max(axis=0).tolist(), strict=True)
        )
        self.trained = self.trained | read if period_of(step, "gradients") > 1 else read
        if self.steps > WARM_UP_STEPS and not is_saving:
            self.rows.append(_row_of(step, sum(self.trained.values())))
        if len(self.rows) == STRETCH_STEPS:
            self._end_stretch(np.median(self.rows, axis=0))
        if not self.usual:
            self.abstain("too few steps")
            return
        slow_seconds = self.slow * STRETCH_STEPS * self.stretches[-1][TIME]
        for key, seconds in list(self.before.items()):
            if self.stretches[-1][OWN_TIME] >= min(REMARK_FACTOR, self.factor) * seconds:
                self.keep_open(key)
            else:
                del self.before[key]
        is_slow = self.slow >= SLOW_STRETCHES and slow_seconds >= MIN_SLOW_SECONDS
        if is_slow or self.slower >= REMARK_STRETCHES:
            severity = "warning" if is_slow else "info"
            self.before.setdefault(severity, self.usual[TIME])
            yield self._report(step, severity)

    def _start_afresh(self) -> None:
        self.rows, self.stretches, self.usual = [], [], []
        self.slow = self.slower = 0

    def _end_stretch(self, latest: np.ndarray) -> None:
        if self.usual and not _has_like_load(latest, np.array(self.usual)):
            self._start_afresh()
        self.rows = []
        self.stretches = [*self.stretches[1 - USUAL_STRETCHES :], latest.tolist()]
        if len(self.stretches) == USUAL_STRETCHES:
            middle = sorted(self.stretches, key=lambda row: row[TIME])[USUAL_STRETCHES // 2]
            if not self.usual or middle[TIME] < self.usual[TIME]:
                self.usual = middle
        if self.usual:
            larger = max(latest[INPUTS] / max(self.usual[INPUTS], 1), 1)
            expected = self.usual[TIME] * larger**2  # as attention's cost grows with length
            is_material = latest[OWN_TIME] - expected >= self.min_seconds
            is_slow = is_material and latest[OWN_TIME] >= self.factor * expected
            is_slower = is_material and latest[OWN_TIME] >= REMARK_FACTOR * expected
            self.slow = self.slow + 1 if is_slow else 0
            self.slower = self.slower + 1 if is_slower else 0

    def _report(self, step: Step, severity: str) -> Alert:
        latest, usual = self.stretches[-1], self.usual
        place = int(np.subtract(latest, usual)[:TIME].argmax())
        phase = PHASES[place]
        times = latest[TIME] / max(usual[TIME], 1e-6)
        return self.alert(
            step,
            f"steps take {times:.1f} times as long as before, in {phase}, as of step {step.step}\n"
            f"{in_ms(latest[TIME])} against {in_ms(usual[TIME])}, on all ranks; "
            f"{phase} went from {in_ms(usual[place])} to {in_ms(latest[place])}\n{ADVICE[phase]}",
            key=severity,
            severity=severity,
            phase=phase,
            evidence={"seconds": latest[TIME], "usual_seconds": usual[TIME]},
        )


def _row_of(step: Step, trained: int) -> list[float]:
    seconds = np.array([step.phases[phase] for phase in PHASES])
    delays = np.fmax(step.descheduled, 0)
    work = seconds.sum(axis=0) - seconds[SYNC]
    time = work.min() + seconds[SYNC].min()
    own_time = max((work - delays).min(), 0) + max(seconds[SYNC].min() - delays.max(), 0)
    inputs = step.select("inputs/*").count.sum()
    passes = max(signals.backward_passes or 0 for signals in step.signals)
    return list(map(float, [*seconds.min(axis=1), time, own_time, inputs, passes, trained]))


def _has_like_load(one: np.ndarray, other: np.ndarray) -> bool:
    sizes = sorted([one[INPUTS], other[INPUTS]])
    trained = sorted([one[TRAINED], other[TRAINED]])
    has_like_inputs = sizes[1] <= NEW_LOAD * sizes[0]
    return bool(
        has_like_inputs and one[PASSES] == other[PASSES] and trained[1] <= 1.05 * trained[0]
    )
