"""Finds what changed in a job's last few steps, such as its learning rate or its inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .one_line import on_one_line
from .rows import Array
from .step import Step

RECENT_STEPS = 16
"""How many recent steps are compared with as many steps before them."""
MIN_STEPS = 4
MAX_READINGS = 8
"""How many parameter groups, inputs or models are tracked."""
RATE, BATCH_SIZE, INPUT_SIZE = "the learning rate", "the batch size", "the root mean square of"
RATE_FACTOR, WEIGHTS_FACTOR, SIZE_FACTOR, SCALE_FACTOR = 1.5, 1.2, 2.0, 8.0
"""By how much a value must leave its earlier range."""


class Reading(NamedTuple):
    """The lowest and highest value over the ranks of one quantity, such as the batch size."""

    factor: float
    """By how much it must leave its earlier range, to count as a change."""
    lowest: float
    highest: float
    lowest_rank: int = 0
    highest_rank: int = 0


class Change(NamedTuple):
    """Something that changed at a step, described for an alert's message."""

    step: int
    text: str
    is_rate_rise: bool = False


@dataclass
class ChangeTracker:
    """Compares the latest training steps with those before them, and reports what has changed.

    Its fields are JSON types, so `vars` of it can be part of a rule's state.
    """

    steps: list[Any] = field(default_factory=list)
    """For each recent step: its number, its `Reading`s by name, and its circumstances."""
    weights: dict[str, list[Any]] = field(default_factory=dict)
    """Each weight's norm on rank 0 when it was last read, and whether it was trainable."""

    def follow(self, step: Step) -> None:
        if step.mode == "train" and len(step.ranks):
            readings = *_readings(step), *self._read_weights(step)
            known = {name: each for name, each in readings if math.isfinite(each.highest)}
            latest = step.step, known, list(_circumstances(step))
            self.steps = [*self.steps[1 - 2 * RECENT_STEPS :], latest]

    def _read_weights(self, step: Step) -> Iterator[tuple[str, Reading]]:
        """Totals over all weights. In a rotation, they need one step that had them all."""
        step = step.digest.specimens if step.digest else step
        weights, is_whole = step.select("weights/*"), step.signals[0].weights_every == 1
        if not weights.names.size or step.ranks[0] != 0 or not (is_whole or self.weights):
            return
        own = weights.present[0]
        values = np.stack([weights.l2[0], weights.has("requires_grad", True)[0]], axis=1)[own]
        read = dict(zip(weights.names[own].tolist(), values.tolist(), strict=True))
        self.weights = read if is_whole else self.weights | read
        norm = math.hypot(*(each[0] for each in self.weights.values()))
        trained = int(sum(each[1] for each in self.weights.values()))
        yield "the norm of the weights", Reading(WEIGHTS_FACTOR, norm, norm)
        yield "the number of trainable weights", Reading(1, trained, trained)

    def changes(self) -> list[Change]:
        """What changed, oldest first. Each is listed once, as are all groups' learning rates."""
        if len(self.steps) < MIN_STEPS:
            return []
        half = len(self.steps) // 2
        earlier, recent = self.steps[:half], self.steps[half:]
        usual = {text for _, _, circumstances in earlier for text in circumstances}
        found: dict[str, Change] = {}
        for place, (number, readings, circumstances) in enumerate(recent, half):
            for name, reading in readings.items():
                past = [Reading(*own[name]) for _, own, _ in earlier if name in own]
                last = self.steps[place - 1][1].get(name)
                before = [Reading(*last)] if last else past
                if past and (change := _compare(name, number, Reading(*reading), before[-1], past)):
                    found.setdefault(RATE if name.startswith(RATE) else name, change)
                elif name.startswith((BATCH_SIZE, INPUT_SIZE)) and place < len(self.steps) - 1:
                    found.pop(name, None)  # an odd batch, such as an epoch's last, that did no harm
            for text in circumstances:
                if text not in usual:
                    found.setdefault(text, Change(number, f"{text} at step {number}"))
        return list(found.values())


def _compare(
    name: str, step: int, now: Reading, before: Reading, past: list[Reading]
) -> Change | None:
    lowest, highest = min(each.lowest for each in past), max(each.highest for each in past)
    if now.highest > now.factor * highest:
        was, value, rank = min(before.highest, highest), now.highest, now.highest_rank
        is_on_all = now.lowest > highest
    elif now.lowest < lowest / now.factor:
        was, value, rank = max(before.lowest, lowest), now.lowest, now.lowest_rank
        is_on_all = now.highest < lowest
    else:
        return None
    where = "" if is_on_all else f" on rank {rank}"
    text = f"{on_one_line(name)} went from {_shown(was)} to {_shown(value)}{where} at step {step}"
    return Change(step, text, name.startswith(RATE) and value > was)


def _shown(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _readings(step: Step) -> Iterator[tuple[str, Reading]]:
    """The quantities to track. A digest gives its sampled ranks, one with the largest loss."""
    step = step.digest.specimens if step.digest else step
    signals = step.signals[0]
    for group, rate in enumerate(signals.learning_rates[:MAX_READINGS]):
        yield f"{RATE} of group {group}" if group else RATE, Reading(RATE_FACTOR, rate, rate)
    if scale := signals.loss_scale:
        yield "the loss scale", Reading(SCALE_FACTOR, scale, scale)
    if step.samples.all():
        yield BATCH_SIZE, _over_ranks(step, step.samples)
    inputs = step.select("inputs/*")
    with np.errstate(all="ignore"):
        sizes = inputs.l2 / np.sqrt(inputs.count)
    for name, of_ranks in zip(inputs.names[:MAX_READINGS], sizes.T, strict=False):
        if np.isfinite(of_ranks).any():
            yield f"{INPUT_SIZE} {name}", _over_ranks(step, of_ranks)


def _over_ranks(step: Step, values: Array) -> Reading:
    listed = values.tolist()
    known = [value for value in listed if not math.isnan(value)]
    ends = min(known), max(known)
    return Reading(SIZE_FACTOR, *ends, *(int(step.ranks[listed.index(end)]) for end in ends))


def _circumstances(step: Step) -> Iterator[str]:
    signals = step.signals[0]
    if signals.load_seconds:
        yield "a checkpoint was loaded"
    if signals.optimizer_had_state is False:
        yield "the optimizer had no state"
    if signals.kept_gradients:
        yield "gradients were not zeroed"
    for mode, models in ("train", signals.in_train_mode), ("eval", signals.in_eval_mode):
        for model in models[:MAX_READINGS]:
            yield f"{on_one_line(model)} trained in {mode}() mode"
