"""The `memory_growth` rule: finds a memory leak before the job runs out of memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter
from typing import Any

import numpy as np

from smdebug_stream import Alert, Step

from .._built_in import BuiltIn, parameter

WINDOWS = 10
WINDOW_STEPS = (12, 120, 1200)
"""A slower leak needs longer windows to show, so all of these are followed side by side."""
EVENNESS = 2.5
"""In a leak, every window's growth is within this factor of the mean growth."""
MIN_LATER_SHARE = 0.8
"""A leak's later growth is at least this share of its earlier growth. Less is a warm-up."""
MARGIN = 1.5
"""Memory that would last this many times as long as it is needed is enough."""
MEGABYTE = 1e6
PLACES = {"host": "memory", "GPU": "device_memory"}
"""The kinds of memory, each with its field of `Signals`."""


@dataclass(kw_only=True)
class MemoryGrowth(BuiltIn):
    """Finds a leak: a rank's host or GPU memory grows evenly with its steps, and will run out.

    The lowest reading of each window of steps counts, so batches in flight and checkpoints don't.
    Ten windows in a row must each grow by about as much, which a warm-up doesn't. It is reported
    if it runs out before about the end of the learning rate's schedule. During a loader's first
    epoch it may be a cache, and must run out before about that ends. Workers are not counted.

    Example:
        >>> from smdebug_stream import Signals
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> def signals(i):
        ...     return [Signals(memory=10**9 + i * rate, memory_left=10**10) for rate in (0, 10**7)]
        >>> steps = [make_step(i, signals=signals(i)) for i in range(132)]
        >>> [alert] = run_rules(MemoryGrowth(), steps)
        >>> alert.message.splitlines()[0]
        'the memory of rank 1 grows by 10 MB a step, and runs out within 1,000 steps'
    """

    on_by_default = True
    takes_digests = True

    min_megabytes: float = parameter(256.0, at_least=0)
    """The least growth over the ten windows."""
    horizon: int = parameter(20_000, at_least=1)
    """It is reported once memory would run out within this many steps, or sooner as above."""
    clear_after: int = 200

    ends_at: float = field(default=inf, init=False)
    """The step at which the schedule ends."""
    batches_left: float = field(default=inf, init=False)
    """Of the first epoch. It is 0 once that is over."""
    steps: int = field(default=0, init=False)
    lows: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    """Bytes, by length of window, window, place and rank. The last window is still going on."""
    rates: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    """Bytes a step, by length of window, place and rank. Zero where there is no even growth."""
    latest: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    """The bytes held and left, by place and rank. A GPU's are not read at every step."""
    leaks: dict[str, list[Any]] = field(default_factory=dict, init=False)
    """By place, the last that was found: its rank, step, bytes held, and bytes a step."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        held, left = _readings(step, ""), _readings(step, "_left")
        if np.isnan(held).all():
            self.abstain("no memory readings" if step.mode == "train" else "")
            return
        self._learn(step, held, left)
        steps_to_go = self._steps_of_growth(step)
        if self.steps < (WINDOWS + 1) * WINDOW_STEPS[0]:
            self.abstain("too few steps")
            return
        rates = self.rates.max(axis=0)[:, step.ranks]
        held, left = self.latest[:, :, step.ranks]
        is_leaking = (rates > 0) & (left <= rates * steps_to_go)
        for place, *numbers in zip(PLACES, is_leaking, rates, held, left, strict=True):
            if numbers[0].any():
                yield self._report(step, place, *numbers)
            elif self._is_still_growing(step, place):
                self.keep_open(place)

    def _steps_of_growth(self, step: Step) -> float:
        """For how many more steps memory may go on growing, with a margin."""
        signals = step.signals[0]
        if signals.steps_left is not None:
            self.ends_at = step.step + signals.steps_left
        if signals.batches_left is not None and self.batches_left:
            is_first_epoch = signals.batches_left < self.batches_left
            self.batches_left = signals.batches_left if is_first_epoch else 0
        ends = [self.ends_at - step.step, self.batches_left / (signals.batches or 1)]
        return min(self.horizon, *(MARGIN * steps if steps > 0 else inf for steps in ends))

    def _is_still_growing(self, step: Step, place: str) -> bool:
        """Whether a leak that was found has kept much of its pace since, evenly or not."""
        if place not in self.leaks:
            return False
        rank, since, held, rate = self.leaks[place]
        now = self.latest[0, list(PLACES).index(place), rank]
        return bool(now - held >= rate * (step.step - since) / EVENNESS)

    def _learn(self, step: Step, held: np.ndarray, left: np.ndarray) -> None:
        shape = len(WINDOW_STEPS), WINDOWS + 1, len(PLACES), step.world_size
        if self.lows.shape != shape:
            self.steps, self.leaks = 0, {}
            self.lows = np.full(shape, np.nan)
            self.rates = np.zeros((len(WINDOW_STEPS), *shape[2:]))
            self.latest = np.full((2, *shape[2:]), np.nan)
        known = self.latest[:, :, step.ranks]
        self.latest[:, :, step.ranks] = np.where(np.isnan(held), known, [held, left])
        self.steps += 1
        for scale, length in enumerate(WINDOW_STEPS):
            lows = self.lows[scale]
            lows[-1][:, step.ranks] = np.fmin(lows[-1][:, step.ranks], held)
            if self.steps % length == 0:
                self.rates[scale] = self._even_growth(lows) / length
                lows[:-1] = lows[1:]
                lows[-1] = np.nan

    def _even_growth(self, lows: np.ndarray) -> np.ndarray:
        """For each place and rank, the bytes that a window adds, or 0 if the growth is no leak."""
        growth = np.diff(lows, axis=0)
        mean = growth.mean(axis=0)
        is_even = ((growth > mean / EVENNESS) & (growth < mean * EVENNESS)).all(axis=0)
        earlier, later = (half.sum(axis=0) for half in np.split(growth, 2))
        is_even &= later >= MIN_LATER_SHARE * earlier
        return np.where(is_even & (mean * WINDOWS >= self.min_megabytes * MEGABYTE), mean, 0.0)

    def _report(
        self,
        step: Step,
        place: str,
        is_leaking: np.ndarray,
        rates: np.ndarray,
        held: np.ndarray,
        left: np.ndarray,
    ) -> Alert:
        ranks = step.ranks[is_leaking].tolist()
        rows = np.flatnonzero(is_leaking)
        worst = rows[np.argmin(left[rows] / rates[rows])]
        self.leaks[place] = [int(step.ranks[worst]), step.step, held[worst], rates[worst]]
        memory = "memory" if place == "host" else f"{place} memory"
        steps_left = int(left[worst] / rates[worst])
        numbers = f"rank {step.ranks[worst]} holds {held[worst] / MEGABYTE:,.0f} MB"
        if (others := held[~is_leaking & np.isfinite(held)]).size:
            numbers += f", the others about {np.median(others) / MEGABYTE:,.0f} MB"
        return self.alert(
            step,
            f"the {memory} of {self.name_ranks(ranks)} grows by {rates[worst] / MEGABYTE:.3g} MB "
            f"a step, and runs out within {steps_left:,} steps\n"
            f"{numbers}, and {left[worst] / MEGABYTE:,.0f} MB are left\n"
            "Look for a list or a sum that keeps each step's tensors. Keep loss.item(), not loss.",
            key=place,
            ranks=ranks,
            evidence={"bytes_a_step": rates[worst], "steps_left": steps_left},
        )


def _readings(step: Step, suffix: str) -> np.ndarray:
    """Bytes of memory, [place, rank]. NaN where there is no reading."""
    readings = np.full((len(PLACES), len(step.ranks)), np.nan)
    for row, name in zip(readings, PLACES.values(), strict=True):
        values = list(map(attrgetter(name + suffix), step.signals))
        if values.count(None) < len(values):  # NumPy is slow to turn None into NaN
            row[:] = values
    return readings
