"""Finds, among a run's alerts, the steps whose updates harmed the weights.

A straggler, a hang or a crash harms none. Nor does a weight that merely fails to learn.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...events.records import Alert

SPOIL = ("non_finite", "replica_divergence", "loss_spike", "bad_resume", "stale_gradients")
MAY_SPOIL = (
    *("instability", "dead_relu", "wrong_mode", "exploding_tensor", "step_mismatch"),
    *("gradient_exchange", "silent_corruption"),
)
SPOIL_WHILE_THEY_LAST = ("non_finite", "replica_divergence")
"""If one of these is resolved, the script has replaced the weights, but not what it had saved."""
RECOVERY_STEPS = 20
"""A loss spike is resolved after so many good steps, so a later one may have been passing."""


class Harm(NamedTuple):
    """A stretch of one attempt's steps after each of which the weights were, or may be, bad."""

    rule: str
    attempt: int
    found_at: int
    """The step of the alert."""
    first: int
    end: float
    """Infinite if the alert was never resolved."""
    is_certain: bool

    def covers(self, attempt: int, step: int) -> bool:
        return attempt == self.attempt and self.first <= step < self.end


def find_harm(alerts: list[Alert], last_steps: Mapping[int, int]) -> Iterator[Harm]:
    """`last_steps` has each attempt's last stored step."""
    ends = {each.evidence.get("resolves"): each.step for each in alerts if each.state == "resolved"}
    returns = list(filter(is_a_return, alerts))
    for alert in returns:
        began, end = alert.evidence["began"], alert.evidence["last_step"]
        yield Harm(alert.evidence["rule"], alert.attempt, alert.step, began, end, True)
    for alert in filter(_harms_weights, alerts):
        if any(_undoes(each, alert) for each in returns) and not _has_given_up(alerts, alert):
            continue
        end = ends.get(alert.id, math.inf)
        if end < math.inf and alert.rule not in SPOIL_WHILE_THEY_LAST:
            continue
        steps_after = last_steps.get(alert.attempt, 0) - alert.step
        may_be_passing = alert.rule == "loss_spike" and steps_after < RECOVERY_STEPS
        is_certain = alert.rule in SPOIL and end == math.inf and not may_be_passing
        yield Harm(alert.rule, alert.attempt, alert.step, _first_step(alert), end, is_certain)


def is_a_return(alert: Alert) -> bool:
    """Whether the alert says that `--roll-back` has put the ranks back to a snapshot."""
    return alert.rule == "roll_back" and alert.evidence.get("outcome") == "returned"


def _undoes(roll_back: Alert, alert: Alert) -> bool:
    """Whether a return went back to before an alert. What is saved as it is made is sound."""
    undone = range(roll_back.evidence["snapshot"], roll_back.evidence["last_step"] + 1)
    return roll_back.attempt == alert.attempt and alert.step in undone


def _has_given_up(alerts: list[Alert], alert: Alert) -> bool:
    """Whether `--roll-back` has failed in this alert's incident, so that the harm came back."""
    own = (each for each in alerts if (each.rule, each.incident) == ("roll_back", alert.incident))
    return any(each.severity == "critical" for each in own)


def _harms_weights(alert: Alert) -> bool:
    if alert.state != "firing" or alert.severity == "info" or alert.mode != "train":
        return False
    if alert.rule == "non_finite":
        return alert.severity == "critical"  # or else the update was skipped
    if alert.rule == "step_mismatch":
        return alert.key == "backward"  # or else the job could go no further
    return alert.rule in SPOIL or alert.rule in MAY_SPOIL


def onset(alert: Alert) -> int:
    """The step at which the fault began. A rule may need many more to be sure of it."""
    began = alert.evidence.get("since_step")
    return min(began, alert.step) if isinstance(began, int) else alert.step


def _first_step(alert: Alert) -> int:
    """The first step whose update did harm. Weights are read as a step begins, one step later."""
    blames_the_last_update = alert.rule in ("non_finite", "loss_spike") and (
        alert.phase == "optimizer"
    )
    return onset(alert) - (blames_the_last_update or alert.rule == "replica_divergence")
