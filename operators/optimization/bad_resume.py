"""The `bad_resume` rule: finds state that was not restored when a job resumed from a checkpoint."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from smdebug_stream import Alert, Event, Scope, Step

from .._built_in import BuiltIn
from .._wording import and_more
from ._weight_history import IN_A_ROW, Restart, StepSummary, WeightHistory, summary_of

STEPS_OF_A_SPIKE = 50
"""A loss spike within this many steps of the resume counts as its effect."""
MIN_RATE_CHANGE = 0.1
MIN_LOSS_DROP = 0.3
"""The share by which the loss must have fallen, for its return to show that weights are new."""
MOSTLY = 0.8
"""The share of that fall which must be undone."""
MIN_BATCHES_LEFT = 8
"""With fewer batches left in the epoch, it may have ended, and the data rightly starts again."""


class _LostState(NamedTuple):
    """One thing that a resume has failed to restore, with the words for its alert."""

    what: str
    numbers: str
    advice: str
    tensor: str | None = None


@dataclass(kw_only=True)
class BadResume(BuiltIn):
    """Finds a resume that has lost weights, optimizer state, or its place in the schedule or data.

    It looks at the first three steps of a later attempt, or of a new optimizer that follows a
    load. Another model, other trained weights, or another rate after a clean end is fine-tuning.

    Example:
        >>> from smdebug_stream import Signals
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> def step(i, attempt, has_state):
        ...     signals = [Signals(optimizer_had_state=has_state)]
        ...     return make_step(i, {"weights/w": [1.0 + i]}, attempt=attempt, signals=signals)
        >>> before = [step(i, 0, i > 0) for i in range(10)]
        >>> after = [step(i, 1, i > 8) for i in range(8, 12)]
        >>> [alert] = run_rules(BadResume(), before + after)
        >>> alert.message.splitlines()[0]
        "the resume at step 8 has lost the optimizer's state"
    """

    on_by_default = True
    takes_digests = True
    explains = ("loss_spike", "roll_back")

    lineage: WeightHistory = field(default_factory=WeightHistory, init=False)
    restart: Restart | None = field(default=None, init=False)
    """The latest restart, which is the one being checked."""
    since: list[StepSummary] = field(default_factory=list, init=False)
    """The first steps after that restart."""
    lost: list[_LostState] = field(default_factory=list, init=False)
    """What was not restored. It stays lost, so its alert stays open."""

    def on_restart(self, earlier: Mapping[str, Any]) -> None:
        self.lineage.restart_from(msgspec.convert(earlier["lineage"], WeightHistory, strict=False))

    def on_event(self, event: Event) -> None:
        self.lineage.record_event(event)

    def on_step(self, step: Step) -> Iterator[Alert]:
        if step.mode != "train" or step.skipped or not len(step.ranks):
            self.abstain("")
            return
        if restart := self.lineage.follow(step):
            self.restart, self.since, self.lost = restart, [], []
        if not self.restart:
            self.abstain("no resume")
            return
        if len(self.since) < IN_A_ROW:
            self.since.append(summary_of(step))
            self.lost = _find_lost_state(self.restart, self.since)
        if self.lost:
            yield self._report(step, self.since[0].step, self.lost)

    def _report(self, step: Step, began: int, lost: list[_LostState]) -> Alert:
        is_recent = step.step - began < STEPS_OF_A_SPIKE
        return self.alert(
            step,
            f"the resume at step {began} has lost {' and '.join(each.what for each in lost)}\n"
            f"{'; '.join(each.numbers for each in lost)}\n"
            f"{' '.join(each.advice for each in lost)}",
            key=lost[-1].what,
            tensor=lost[0].tensor,
            phase="optimizer",
            evidence={"lost": [each.what for each in lost], "since_step": began},
            scope=Scope(began=began, spared_tensors=[] if is_recent else ["losses/loss"]),
        )


def _find_lost_state(restart: Restart, since: list[StepSummary]) -> list[_LostState]:
    now = since[0]
    if not restart.is_a_resume(now):
        return []
    if _starts_over(restart, now):
        has_later_optimizer = (now.optimizer_steps or 0) > (restart.first[0].optimizer_steps or 0)
        had_a_checkpoint = (
            restart.crashed and restart.has_saved and not restart.first[0].optimizer_steps
        )
        return [_weights(restart, now)] if has_later_optimizer or had_a_checkpoint else []
    if not (restart.source or restart.follows_last) and restart.is_nearer_the_start:
        return []  # perhaps new weights, of which nothing can be expected
    found = _optimizer(restart, now), _schedule(restart, since), _data(restart, since)
    return [loss for loss in found if loss]


def _starts_over(restart: Restart, now: StepSummary) -> bool:
    start, last = restart.first[0], restart.last
    if restart.source:
        return now.weights == start.weights != last.weights
    if restart.follows_last:
        return False
    if start.loss is None or last.loss is None or now.loss is None:
        return len(restart.back_at_start) == restart.moved > 0
    learnt = start.loss - last.loss
    has_forgotten = (
        learnt > MIN_LOSS_DROP * abs(start.loss) and now.loss - last.loss > MOSTLY * learnt
    )
    return bool(restart.back_at_start) or (has_forgotten and restart.is_nearer_the_start)


def _weights(restart: Restart, now: StepSummary) -> _LostState:
    names = restart.back_at_start
    numbers = f"{len(names)} of {restart.moved} trained weights have their first values again"
    if not names:
        numbers = "they are like those of the first step"
    elif len(names) < restart.moved:
        numbers += f": {and_more(names)}"
    if now.loss is not None and restart.last.loss is not None:
        numbers += f"; the loss is {now.loss:.4g}, and was {restart.last.loss:.4g}"
    advice = "Check that the checkpoint is found, and that strict=False hides no missing keys."
    return _LostState("weights", numbers, advice, names[0] if names else None)


def _optimizer(restart: Restart, now: StepSummary) -> _LostState | None:
    before = restart.before
    advice = "Save the optimizer's state with the weights, and load it too."
    if before.had_state and now.had_state is False:
        return _LostState(
            "the optimizer's state", "it had moments before, and has none now", advice
        )
    is_at_zero = now.optimizer_steps is not None and now.optimizer_steps <= 1
    if is_at_zero and (before.optimizer_steps or 0) > IN_A_ROW:
        numbers = f"its count of steps is {now.optimizer_steps}, and was {before.optimizer_steps}"
        return _LostState("the optimizer's state", numbers, advice)
    return None


def _schedule(restart: Restart, since: list[StepSummary]) -> _LostState | None:
    """Check the learning rate after the first step, which still has the loaded optimizer's rate."""
    if (
        len(since) < IN_A_ROW
        or len(restart.first) < IN_A_ROW
        or not (restart.source or restart.follows_last)
    ):
        return None
    rate, due = since[-1].rate, (restart.source[-1] if restart.source else restart.last).rate
    pairs = zip(since[1:], restart.first[1:], strict=True)
    if rate is None or due is None or any(now.rate != first.rate for now, first in pairs):
        return None
    if math.isclose(rate, due, rel_tol=MIN_RATE_CHANGE):
        return None
    numbers = f"the learning rate is {rate:.3g}, as at the start, where it had come to {due:.3g}"
    return _LostState("its place in the schedule", numbers, "Save and load the scheduler's state.")


def _data(restart: Restart, since: list[StepSummary]) -> _LostState | None:
    batches = [point.batch for point in since]
    if len(set(batches) - {0}) < IN_A_ROW or batches != [point.batch for point in restart.first]:
        return None
    if restart.source:
        is_wrong = restart.source[0].batch != batches[0]
    else:
        is_wrong = restart.follows_last and (restart.last.batches_left or 0) >= MIN_BATCHES_LEFT
    if not is_wrong:
        return None
    advice = "Restore the sampler's epoch, and skip the batches that were seen."
    return _LostState(
        "its place in the data", "the batches are those of the first steps again", advice
    )
