"""Follows the rewards, entropy and KL that an RL job logs, by their usual names."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass, field

import numpy as np

from smdebug_stream import Event, Step

from ._steps import merged_view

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
SOLVED = 0.9
"""The `progress` of the reward at which a task counts as solved."""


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

    def progress(self, level: float) -> float:
        """The share of the way from the starting level to the highest."""
        room = self.highest - self.start
        return (level - self.start) / room if room > 0 else 0.0


@dataclass
class RlMetrics:
    """A `LoggedSeries` for each kind of metric that the job logs."""

    series: dict[str, LoggedSeries] = field(default_factory=dict)

    def on_event(self, event: Event) -> None:
        if event.kind == "new_optimizer":
            self.series = {}
        elif event.kind == "scalars":
            for name, value in event.data.items():
                self._add(name, event.rank, event.step or 0, float(value))

    def on_step(self, step: Step) -> None:
        scalars = merged_view(step).select("scalars/*")
        for column, name in enumerate(scalars.names):
            if _kind_of(name) and not scalars.non_finite[:, column].any():
                values = scalars.mean[scalars.present[:, column], column]
                self._add(name, None, step.step, float(values.mean()))

    def is_solved(self) -> bool:
        """Whether the reward has risen, and its last reading is near its best."""
        reward = self.series.get("reward")
        return reward is not None and reward.progress(reward.recent[-1]) > SOLVED

    def _add(self, name: str, rank: int | None, step: int, value: float) -> None:
        kind = _kind_of(name)
        if kind is None or not math.isfinite(value):
            return
        series = self.series.setdefault(kind, LoggedSeries(name, rank, bad_since=step))
        if series.name == name and (None in (series.rank, rank) or series.rank == rank):
            series.add(step, value, _is_bad(kind, value, series))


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
