"""The `reward_collapse` rule: finds, in the metrics that an RL job logs, that it can't learn."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Alert, Event, Scope, Step

from .._built_in import BuiltIn, parameter
from .._rl_metrics import READINGS, SOLVED, RlMetrics

IMPROVED = 0.25
"""A share of the way from the reward's starting level to its best."""

_FLAT = (
    "no group of answers has had any spread in its rewards",
    "Check the grader, and that prompts are neither all too hard nor cut off.",
)
_GAP = (
    "the trainer and the generator have disagreed on probabilities",
    "Check that the generator gets the weights, and compare temperature and precision.",
)
WORDS = {
    "spread": _FLAT,
    "flat_groups": _FLAT,
    "entropy": ("the policy's entropy has been near 0", "Lower the rate, or add an entropy bonus."),
    "kl": ("the policy has run far from its reference", "Lower the rate, or raise the KL penalty."),
    "log_prob_gap": _GAP,
    "prob_gap": _GAP,
}


@dataclass(kw_only=True)
class RewardCollapse(BuiltIn):
    """Finds that rewards have no spread, entropy is gone, KL runs away, or the generator disagrees.

    It reads the metrics that the script logs, by their usual names, and only if a reward is among
    them. A task that is solved stays quiet. Low entropy or a high KL is `info` while the reward is
    well above where it began.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> def step(i):
        ...     reward = [0.4 * (i < 30)]
        ...     return make_step(i, {"scalars/reward": reward, "scalars/reward_std": reward})
        >>> [alert] = run_rules(RewardCollapse(), map(step, range(50)))
        >>> alert.message.splitlines()[0]
        'no group of answers has had any spread in its rewards since step 30'
    """

    on_by_default = True
    takes_digests = True
    explains = ("no_signal", "vanishing_gradient", "unchanged_tensor", "loss_spike")

    num_steps: int = parameter(20, at_least=1)
    """How long a fault must last."""
    clear_after: int = 20

    metrics: RlMetrics = field(default_factory=RlMetrics, init=False)

    def on_event(self, event: Event) -> None:
        self.metrics.on_event(event)

    def on_step(self, step: Step) -> Iterator[Alert]:
        self.metrics.on_step(step)
        if step.mode != "train":
            self.abstain("")
        elif "reward" not in self.metrics.series:
            self.abstain("no rewards are logged")
        elif len(self.metrics.series) == 1:
            self.abstain("no spread of rewards, entropy or KL is logged")
        elif alert := next(filter(None, (self._judge(step, kind) for kind in WORDS)), None):
            yield alert

    def _judge(self, step: Step, kind: str) -> Alert | None:
        series, reward = self.metrics.series.get(kind), self.metrics.series["reward"]
        if not series or series.bad_readings < READINGS:
            return None
        if series.read_at + 1 - series.bad_since < self.num_steps:
            return None
        level = float(np.mean(reward.recent[-series.bad_readings :]))
        progress = reward.progress(level)
        is_doubtful = kind in ("entropy", "kl") and progress > IMPROVED
        if WORDS[kind] is _FLAT:
            if progress > SOLVED:
                return None
            is_doubtful = 0 < level >= reward.highest  # it may have been solved from the start
        verdict, advice = WORDS[kind]
        return self.alert(
            step,
            f"{verdict} since step {series.bad_since}\n"
            f"{series.name.removeprefix('scalars/')} is {series.recent[-1]:.3g}, and began at "
            f"{series.start:.3g}; the reward is {level:.3g}, and began at {reward.start:.3g}\n"
            f"{advice}",
            key="remark" if is_doubtful else "rewards",
            severity="info" if is_doubtful else "warning",
            tensor=series.name,
            evidence={"since_step": series.bad_since, "value": series.recent[-1], "reward": level},
            scope=Scope(began=series.bad_since),
        )
