"""The `reward_collapse` rule: finds, in the metrics that an RL job logs, that it can't learn."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Alert, Event, Scope, Step

from .._built_in import BuiltIn, parameter
from .._steps import merged_view

NAMES = {
    "reward": r"(raw_|episode_)?rewards?|score[_/]mean|objective/scores|episod(e|ic)_return|ep_rew",
    "spread": r"((within_)?group_)?rewards?[_/]std|std_rewards?|advantages/max|raw_advantages_abs",
    "flat_groups": r"frac_reward_zero_std",
    "entropy": r"(policy_|approx_)?entropy|actor/entropy_loss",
    "kl": r"(policy_)?kl(_loss|_div|_divergence|_penalty)?",
    "log_prob_gap": r"sampling_logp_difference/mean|rollout_train_logprobs_abs_diff_mean",
    "prob_gap": r"rollout_probs_diff_mean",
}
"""How each kind of metric's name ends in TRL, verl, OpenRLHF, SkyRL, NeMo-RL and plain loops."""
_MEAN = "(mean|avg|average)"
_NOT_OF_TRAINING = re.compile(r"(^|/)(eval|val|test|time|timing)")
"""verl's `timing_s/reward` is no reward."""
READINGS = 3
"""A fault must show in so many. A metric's starting level is the mean of as many."""
RECENT = 10
NO_SPREAD = 1e-8
ALL_GROUPS = 0.999
ENTROPY_LEFT = 0.02
KL_LIMIT, KL_GROWTH = 10.0, 20.0
GAP_LIMITS = {"log_prob_gap": 0.5, "prob_gap": 0.1}
"""Engines that differ only in rounding are some tens of times closer than this."""
SOLVED, IMPROVED = 0.9, 0.25
"""Shares of the way from the reward's starting level to its best."""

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


@functools.lru_cache(4096)
def _kind_of(name: str) -> str | None:
    name = name.removeprefix("scalars/").lower().removesuffix("_step")
    if _NOT_OF_TRAINING.search(name):
        return None
    for kind, end in NAMES.items():
        if re.search(f"(^|/|train_)({_MEAN}_)?({end})([_/]{_MEAN})?$", name):
            return kind
    return None


@dataclass
class LoggedSeries:
    """The readings of one metric. The first name and rank that give its kind are followed."""

    name: str
    rank: int | None
    first: list[float] = field(default_factory=list)
    recent: list[float] = field(default_factory=list)
    highest: float = 0.0
    bad_readings: int = 0
    """In a row."""
    bad_since: int = 0
    """The step after the last healthy reading."""
    read_at: int = 0

    def add(self, step: int, value: float, is_bad: bool) -> None:
        self.highest = max(self.highest, value) if self.first else value
        self.first = [*self.first, value][:READINGS]
        self.recent = [*self.recent[1 - RECENT :], value]
        self.bad_readings = self.bad_readings + 1 if is_bad else 0
        self.bad_since, self.read_at = self.bad_since if is_bad else step + 1, step

    @property
    def start(self) -> float:
        return float(np.mean(self.first))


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

    series: dict[str, LoggedSeries] = field(default_factory=dict, init=False)
    """By kind."""

    def on_event(self, event: Event) -> None:
        if event.kind == "new_optimizer":
            self.series = {}
        elif event.kind == "scalars":
            for name, value in event.data.items():
                self._add(name, event.rank, event.step or 0, float(value))

    def on_step(self, step: Step) -> Iterator[Alert]:
        scalars = merged_view(step).select("scalars/*")
        for column, name in enumerate(scalars.names):
            if _kind_of(name) and not scalars.non_finite[:, column].any():
                values = scalars.mean[scalars.present[:, column], column]
                self._add(name, None, step.step, float(values.mean()))
        if step.mode != "train":
            self.abstain("")
        elif "reward" not in self.series:
            self.abstain("no rewards are logged")
        elif len(self.series) == 1:
            self.abstain("no spread of rewards, entropy or KL is logged")
        elif alert := next(filter(None, (self._judge(step, kind) for kind in WORDS)), None):
            yield alert

    def _add(self, name: str, rank: int | None, step: int, value: float) -> None:
        kind = _kind_of(name)
        if kind is None or not math.isfinite(value):
            return
        series = self.series.setdefault(kind, LoggedSeries(name, rank, bad_since=step))
        if series.name == name and (None in (series.rank, rank) or series.rank == rank):
            series.add(step, value, _is_bad(kind, value, series))

    def _judge(self, step: Step, kind: str) -> Alert | None:
        series, reward = self.series.get(kind), self.series["reward"]
        if not series or series.bad_readings < READINGS:
            return None
        if series.read_at + 1 - series.bad_since < self.num_steps:
            return None
        level = float(np.mean(reward.recent[-series.bad_readings :]))
        room = reward.highest - reward.start
        progress = (level - reward.start) / room if room > 0 else 0.0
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


def _is_bad(kind: str, value: float, series: LoggedSeries) -> bool:
    if kind == "spread":
        return abs(value) <= NO_SPREAD
    if kind == "flat_groups":
        return value >= ALL_GROUPS
    if kind in GAP_LIMITS:
        return value > GAP_LIMITS[kind]
    if len(series.first) < READINGS:
        return False
    if kind == "entropy":
        return 0 <= value < ENTROPY_LEFT * series.start
    return kind == "kl" and value > max(KL_LIMIT, KL_GROWTH * series.start)
