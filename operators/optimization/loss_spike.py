"""The `loss_spike` rule: finds sudden jumps of the loss, and follows them until it recovers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smdebug_stream import Alert, ChangeTracker, Event, Scope, Step

from .._built_in import BuiltIn, parameter
from ._lasting_jump import LastingJump
from ._weight_history import Restart, WeightHistory, summary_of

WARM_UP = 32
"""Steps before the first judgement. A level that lasts this long becomes the new baseline."""
FIRST_STEPS = 8
"""A series' starting value is its mean over this many steps."""
MAD_TO_SIGMA = 1.4826
"""Makes the median absolute deviation of normal values their standard deviation."""
TIMES_PAST_EXCESS = 3
"""A spike is this many times further above the median than the baseline's highest value."""
NOISE_SIGMAS = 5
"""A series is all noise if this many deviations make up its median."""
MIN_SHARE_OF_START = 0.02
"""A jump below this share of the starting value never counts."""
GRADIENT_JUMP = 10
"""A spike in the gradient norm alone must reach this multiple of its median."""
STILL_STEPS = 8
"""A frozen model that changes after this many steps is a refreshed target network, not an EMA."""
EXCUSED_STEPS = 10
MAX_RECOVERIES = 4
"""Spikes that are tracked separately. Later ones count as part of the last."""
MAX_CHANGES_NAMED = 2
TINY = 1e-300
NEAR_ZERO = 1e-3
"""A loss that starts below this, and below this share of the gradient norm, is a policy's."""
POLICY_JUMP = 1.0
"""The least that counts in such a loss, or in one of both signs. Its size measures nothing."""

LOSSES = slice(None, -1)
GRADIENT_NORM = -1
"""The series are each rank's loss, and last the gradient norm."""

LEVEL_STEPS = 16
"""The level before a spike is the median of so many steps. More would lag a falling loss."""
SMOOTHING_STEPS = 8
NOISE_MARGIN = 3
"""The margin above the old level, in multiples of the median change from step to step."""
MIN_MARGIN = 0.1
"""The smallest such margin, as a share of the level."""


def _recovery_ceilings(latest: np.ndarray, least_margin: np.ndarray) -> np.ndarray:
    """For each row of [series, step], the highest value that counts as being back."""
    level = np.median(latest, axis=1)
    noise = np.median(np.abs(np.diff(latest, axis=1)), axis=1)
    margins = [NOISE_MARGIN * noise, MIN_MARGIN * np.abs(level), least_margin]
    return np.asarray(level + np.max(margins, axis=0))


@dataclass
class Recovery:
    """Tracks a loss or gradient norm after one spike, until it is back at its earlier level."""

    series: list[int] = field(default_factory=list)
    """The indices of the series that have spiked."""
    ceilings: list[float] = field(default_factory=list)
    """For each, the highest value that counts as recovered."""
    excesses: list[float] = field(default_factory=list)
    """Their mean distance above their ceilings, at the latest steps since they last spiked."""
    steps_since_spike: int = 0
    steps_back: int = 0

    def spike(self, series: np.ndarray, ceilings: np.ndarray) -> None:
        """Record a spike in these series. One that has spiked before keeps its first ceiling."""
        is_new = ~np.isin(series, self.series)
        self.series += series[is_new].tolist()
        self.ceilings += ceilings[is_new].tolist()
        self.excesses = []
        self.steps_since_spike = self.steps_back = 0

    def is_back(self, values: np.ndarray) -> bool:
        """Record a step that has no spike, and return whether the series have recovered."""
        self.steps_since_spike += 1
        excess = values[self.series] - self.ceilings
        is_known = np.isfinite(excess)
        if is_known.any():
            self.excesses = [*self.excesses[1 - SMOOTHING_STEPS :], float(excess[is_known].mean())]
        is_back = bool(is_known.any() and np.median(self.excesses) <= 0)
        self.steps_back = self.steps_back + 1 if is_back else 0
        return is_back


@dataclass(kw_only=True)
class LossSpike(BuiltIn):
    """Finds a rank's loss far above its recent median, measured in median absolute deviations.

    One rank points to a batch, and all ranks to the optimizer. A noisy loss, as with small batches
    late in training, must jump by up to its starting value. A spike in the gradient norm alone is
    `info`. A new optimizer or attempt starts a new baseline, unless it resumes a recent step. A
    jump that comes as a target network is refreshed is expected, and a policy's loss, which is near
    0 by design, must jump by 1. The alert says what changed just before, and is resolved only once
    the loss is back to its level before the spike.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> losses = [[2.0, 2.1]] * 40 + [[2.0, 9.0]]
        >>> steps = [make_step(i, {"losses/loss": loss}) for i, loss in enumerate(losses)]
        >>> [alert] = run_rules(LossSpike(), steps)
        >>> alert.message.splitlines()[0]
        'the loss spiked on rank 1 at step 40'
    """

    on_by_default = True
    takes_digests = True
    explains = ("instability", "roll_back")

    window: int = parameter(128, at_least=WARM_UP, at_most=10_000)
    """Steps in the baseline. Spikes and NaNs are kept out of it."""
    deviations: float = parameter(10.0, at_least=1)
    """Robust standard deviations above the median."""
    min_jump: float = parameter(0.5, at_least=0)
    """The smallest jump that counts, as a share of the median."""
    clear_after: int = 20

    history: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    """The baselines, as ring buffers: [series, step]."""
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    """Values that have gone into each baseline."""
    streaks: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    """Spikes in a row."""
    first: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    """Starting values."""
    other_weights: int = field(default=0, init=False)
    still_steps: int = field(default=0, init=False)
    """Steps for which `other_weights` has not changed."""
    excused_steps: int = field(default=0, init=False)
    lineage: WeightHistory = field(default_factory=WeightHistory, init=False)
    tracker: ChangeTracker = field(default_factory=ChangeTracker, init=False)
    recoveries: dict[str, Recovery] = field(default_factory=dict, init=False)
    """By their alerts' keys, the spikes that are not over."""
    jump: LastingJump = field(default_factory=LastingJump, init=False)
    at_snapshot: list[np.ndarray] = field(default_factory=list, init=False)
    """Under `--roll-back`, the baselines as the last sound snapshot was taken."""
    last_return: int = field(default=-1, init=False)
    """The last step before the latest return."""
    has_followed_return: bool = field(default=True, init=False)

    def on_restart(self, earlier: Mapping[str, Any]) -> None:
        lineage = self.lineage
        self.load_state(earlier)
        lineage.restart_from(self.lineage)
        self.lineage = lineage
        self.recoveries, self.jump, self.at_snapshot = {}, LastingJump(), []
        self.last_return, self.has_followed_return = -1, True

    def on_event(self, event: Event) -> None:
        self.lineage.record_event(event)
        if event.kind == "snapshot":
            self.at_snapshot = [each.copy() for each in (self.history, self.counts, self.first)]
        elif event.kind == "roll_back" and event.data.get("last_step", -1) > self.last_return:
            self.last_return, self.has_followed_return = event.data["last_step"], False

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train" or step.skipped or not len(step.ranks):
            self.abstain("")
            return
        values = _series(step)
        self.tracker.follow(step)
        is_at_restart = self.lineage.is_at_restart(step)
        restart = self.lineage.follow(step)
        starts_anew = is_at_restart and not (restart and self._keeps_baseline(restart, step))
        if starts_anew or self.history.shape != (len(values), self.window):
            self._start_afresh(len(values))
        if not self.has_followed_return and step.step > self.last_return:
            self._follow_return()
        ready = (self.counts >= WARM_UP) & np.isfinite(values)
        medians, spiking = self._compare(values, ready)
        spiking &= not self._has_a_new_target(step)
        ceilings = self._ceilings(spiking)
        self._follow_jump(step, values, spiking, ready)
        self._learn(values, spiking)
        if not ready[LOSSES].any():
            has_loss = self.counts[LOSSES].any()
            self.abstain("too few steps with a finite loss" if has_loss else "no loss seen")
        norm, usual_norm = values[GRADIENT_NORM], medians[GRADIENT_NORM]
        key = None
        if spiking[LOSSES].any():
            key = self._remember_spike("loss", step, np.flatnonzero(spiking[LOSSES]), ceilings)
            yield self._report(step, key, values, medians, spiking, ready)
        elif spiking[GRADIENT_NORM] and norm > GRADIENT_JUMP * usual_norm:
            key = self._remember_spike("gradient", step, np.array([GRADIENT_NORM]), ceilings)
            yield self.alert(
                step,
                f"the gradient norm jumped at step {step.step}, and the loss did not\n"
                f"{norm:.4g}, against a usual {usual_norm:.4g}{self._changes_in_words()}\n"
                "If this recurs, clip gradients.",
                key=key,
                severity="info",
            )
        self._follow_recoveries(values, but=key)

    def _follow_jump(
        self, step: Step, values: np.ndarray, spiking: np.ndarray, ready: np.ndarray
    ) -> None:
        """Report harm if the loss has jumped and stays up, and doubt until that is known."""
        if spiking[LOSSES].any() and not self.jump.is_followed:
            follows_update = (spiking == ready)[LOSSES].all()
            ceilings = self._ceilings(ready)[LOSSES].tolist()
            self.jump = LastingJump(step.step, step.step - int(follows_update), ceilings)
        if self.jump.is_followed:
            self.jump.follow(values[LOSSES])
            finding = f"the loss has stayed up since its spike at step {self.jump.spiked_at}"
            self.report_harm(step, finding, began=self.jump.began, certain=self.jump.has_stayed)

    def _follow_return(self) -> None:
        """Go back to the baselines of the snapshot, whose loss may rightly be higher."""
        at_snapshot = self.at_snapshot
        self._start_afresh(len(self.history))
        if at_snapshot and at_snapshot[0].shape == self.history.shape:
            self.at_snapshot = at_snapshot
            self.history, self.counts, self.first = (each.copy() for each in at_snapshot)
        self.has_followed_return = True

    def _ceilings(self, spiking: np.ndarray) -> np.ndarray:
        """For each series that spikes, the value to which it must come back."""
        ceilings = np.full(len(spiking), np.nan)
        if spiking.any():
            places = (self.counts[spiking, None] + np.arange(-LEVEL_STEPS, 0)) % self.window
            latest = np.take_along_axis(self.history[spiking], places, axis=1)
            ceilings[spiking] = _recovery_ceilings(
                latest, MIN_SHARE_OF_START * abs(self.first[spiking])
            )
        return ceilings

    def _remember_spike(
        self, kind: str, step: Step, series: np.ndarray, ceilings: np.ndarray
    ) -> str:
        """Track a spike, and return its alert's key. One long after the last gets a new key."""
        earlier = [key for key in self.recoveries if key.startswith(kind)]
        key = earlier[-1] if earlier else kind
        if earlier and len(earlier) < MAX_RECOVERIES:
            if self.recoveries[key].steps_since_spike >= self.clear_after:
                key = f"{kind} at {step.step}"
        self.recoveries.setdefault(key, Recovery()).spike(series, ceilings[series])
        return key

    def _follow_recoveries(self, values: np.ndarray, but: str | None) -> None:
        for key, recovery in list(self.recoveries.items()):
            if key == but or not recovery.is_back(values):
                self.keep_open(key)
            elif recovery.steps_back >= self.clear_after:
                del self.recoveries[key]

    def _changes_in_words(self) -> str:
        """What changed before the spike, for the alert. A higher rate comes first."""
        changes = sorted(self.tracker.changes(), key=lambda change: not change.is_rate_rise)
        return "".join(f"; {change.text}" for change in changes[:MAX_CHANGES_NAMED])

    def _has_a_new_target(self, step: Step) -> bool:
        """Whether a target network was just refreshed, which changes what the loss measures."""
        self.excused_steps = max(self.excused_steps - 1, 0)
        mark = step.signals[0].other_weights
        if mark == self.other_weights:
            self.still_steps += 1
        elif mark is not None:
            if self.still_steps >= STILL_STEPS:
                self.excused_steps = EXCUSED_STEPS
            self.other_weights, self.still_steps = mark, 0
        return self.excused_steps > 0

    def _keeps_baseline(self, restart: Restart, step: Step) -> bool:
        """Whether the baseline still holds: an older checkpoint rightly has a higher loss."""
        if restart.source:
            is_recent = 0 <= restart.last.step - restart.source[0].step < min(self.window, WARM_UP)
        else:
            is_recent = restart.follows_last
        return is_recent and restart.is_a_resume(summary_of(step))

    def _start_afresh(self, series: int) -> None:
        self.history = np.full((series, self.window), np.nan)
        self.counts = np.zeros(series, int)
        self.streaks = np.zeros(series, int)
        self.first = np.zeros(series)
        self.jump, self.at_snapshot = LastingJump(), []

    def _compare(self, values: np.ndarray, ready: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each series' median, and whether its value is a spike.

        Only a value above all of its baseline can be a spike, so most medians are left NaN.
        """
        medians = np.full(len(values), np.nan)
        spiking = np.zeros(len(values), bool)
        highest = np.fmax.reduce(self.history, axis=1)
        # A jump is a share of the median at least, and the median is no less than the lowest.
        lowest = np.fmin.reduce(self.history, axis=1)
        may_jump = (lowest < 0) | (values > lowest * (1 + self.min_jump))
        for series in np.flatnonzero(ready & (values > highest) & may_jump):
            past = self.history[series][~np.isnan(self.history[series])]
            medians[series] = np.median(past)
            jump = values[series] - medians[series]
            spiking[series] = jump > self._least_jump(past, medians[series], self.first[series])
        return medians, spiking

    def _least_jump(self, past: np.ndarray, median: float, first: float) -> float:
        sigma = MAD_TO_SIGMA * float(np.median(np.abs(past - median)))
        noise = min(1.0, NOISE_SIGMAS * sigma / max(abs(median), TINY))
        starts_at_zero = abs(first) < NEAR_ZERO * min(self.first[GRADIENT_NORM], 1.0)
        return max(
            POLICY_JUMP * bool(starts_at_zero or past.min() < 0 < past.max()),
            self.deviations * sigma,
            TIMES_PAST_EXCESS * float(past.max() - median),
            self.min_jump * abs(median),
            max(noise, MIN_SHARE_OF_START) * abs(first),
        )

    def _learn(self, values: np.ndarray, spiking: np.ndarray) -> None:
        self.streaks = np.where(spiking, self.streaks + 1, 0)
        has_new_level = self.streaks >= WARM_UP
        self.history[has_new_level] = np.nan
        self.counts[has_new_level] = 0
        kept = np.flatnonzero(np.isfinite(values) & ~spiking)
        self.history[kept, self.counts[kept] % self.window] = values[kept]
        self.counts[kept] += 1
        early = kept[self.counts[kept] <= FIRST_STEPS]
        if len(early):
            self.first[early] = np.nanmean(self.history[early, :FIRST_STEPS], axis=1)

    def _report(
        self,
        step: Step,
        key: str,
        values: np.ndarray,
        medians: np.ndarray,
        spiking: np.ndarray,
        ready: np.ndarray,
    ) -> Alert:
        ranks = np.flatnonzero(spiking[LOSSES])
        others = values[LOSSES][ready[LOSSES] & ~spiking[LOSSES]]
        everyone = len(ranks) > 1 and not len(others)
        changes = self.tracker.changes()
        follows_rate = not len(others) and any(change.is_rate_rise for change in changes)
        worst = ranks[(values - medians)[ranks].argmax()]
        norm = values[GRADIENT_NORM]

        numbers = f"{values[worst]:.4g} on rank {worst}, against its usual {medians[worst]:.4g}"
        if len(others):
            numbers += f" and {np.median(others):.4g} on the others"
        if spiking[GRADIENT_NORM]:
            numbers += f"; the gradient norm went from {medians[GRADIENT_NORM]:.3g} to {norm:.3g}"
        numbers += self._changes_in_words()
        who = "all ranks" if everyone else self.name_ranks(ranks)
        if follows_rate:
            advice = "Look at the learning rate's schedule, and at whatever else sets it."
        elif everyone:
            advice = "Look at the last update: learning rate, clipping."
        else:
            advice = "Look at that batch and its labels."
        return self.alert(
            step,
            f"the loss spiked on {who} at step {step.step}\n{numbers}\n{advice}",
            key=key,
            ranks=() if everyone else ranks,
            tensor="losses/loss",
            phase="optimizer" if everyone or follows_rate else "input",
            evidence={
                "loss": values[worst],
                "median": medians[worst],
                "gradient_norm": norm,
                "changes": [change.text for change in changes],
            },
            save_batch_of=ranks,
            scope=Scope(),
        )


def _series(step: Step) -> np.ndarray:
    """Each rank's loss, and last the gradient norm. NaN where the step has no such value."""
    values = np.full(step.world_size + 1, np.nan)
    values[step.ranks] = step.loss
    if not step.missing:
        values[GRADIENT_NORM] = step.gradient_norm
    return values
