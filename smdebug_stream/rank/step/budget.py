"""Keeps the monitor's overhead within `capture.budget`, by reading tensors in rotation.

Two groups rotate: the outputs of inner layers, and the weights with their exchanged gradients. Each
tensor of a group is read once in the group's *period*, a power of two. Whether it is due depends
only on the step, the period and its index in the model. So ranks, or runs, that choose different
periods still share all that the longer period reads. Everything else is read at every step.

Steps are grouped in *rounds*, and the cost measured in one round sets the periods for the next. The
first round is short and reads everything, and each later one is twice as long, up to a limit.

A host and its GPU work in parallel, so each is held to the budget by itself. The host's cost is the
time in our hooks. The device's is measured by CUDA events around our work, on only a few steps of a
round, since events have a cost too.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, median
from typing import Any

from ...protocol.capture import OUTPUT_PERIODS, Capture
from .phases import Clock, HostClock

GPU_BUDGET, CPU_BUDGET = 0.02, 0.05
MIN_SECONDS = 0.0005
"""The default budget of a step is never less."""
PLANNED_ON_HOST, PLANNED_ON_DEVICE = 0.4, 0.9
"""How much of the budget to plan for. The host also pays for what no hook can time: the framework's
calling of the hooks, the sender's thread, and the caches that our reading has emptied."""
MIN_ROTATING_SHARE = 0.125
"""The rotation gets this much of the budget, even if what is read at every step leaves less."""
FIRST_ROUND, ROUND = 12, 256
WARM_UP_STEPS = 2
"""The steps at a round's start that are not measured. In the first round they build kernels."""
TIMED_STEPS = 4
MAX_WINDOWS = 8
_UNTIMED = contextlib.nullcontext()


class Stopwatch:
    """Adds up the time that a device spends on the monitor's work."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._spans: list[tuple[Any, Any]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        began = self._clock.stamp()
        yield
        self._spans.append((began, self._clock.stamp()))

    def ready(self) -> bool:
        return all(self._clock.passed(last) for _, last in reversed(self._spans))

    @cached_property
    def seconds(self) -> float:
        """The total. Read it only once `ready` is true."""
        return sum(self._clock.between(first, last) for first, last in self._spans)


def timed_by(stopwatch: Stopwatch | None) -> contextlib.AbstractContextManager[None]:
    return stopwatch.running() if stopwatch else _UNTIMED


@dataclass(slots=True)
class Turn:
    """One block's part of a group's rotation, and its cost, which the adapter fills in."""

    every: int = 1
    due: int = 0
    """A tensor is read if its index, modulo `every`, is this."""
    host: float = 0.0
    """Seconds."""
    device: Stopwatch | None = None

    @classmethod
    def at(cls, step: int, every: int) -> Turn:
        # Without this drift, a layer that runs only at every other step might never have its turn.
        drift = step // OUTPUT_PERIODS[-1]
        return cls(every, (step - drift) % every)


@dataclass(slots=True)
class StepCost:
    """What one block reads of each rotating group, and what the block costs."""

    outputs: Turn = field(default_factory=Turn)
    weights: Turn = field(default_factory=Turn)
    device_for_rest: Stopwatch | None = None
    on_settled: Callable[[StepCost, float, float], None] | None = None

    @property
    def rotates(self) -> bool:
        return self.outputs.every > 1 or self.weights.every > 1

    def ready(self) -> bool:
        watches = self.outputs.device, self.weights.device, self.device_for_rest
        return all(watch.ready() for watch in watches if watch)

    def settle(self, host: float, duration: float) -> dict[str, Any]:
        """Report the cost to the budget, and return it as fields of `StepHead`.

        Call it on any thread, once `ready` is true.
        """
        if self.on_settled:
            self.on_settled(self, host, duration)
        device = None
        if self.device_for_rest:
            watches = self.outputs.device, self.weights.device, self.device_for_rest
            device = sum(watch.seconds for watch in watches if watch)
        return {"outputs_every": self.outputs.every, "device_cost": device}


class Costs:
    """The monitor's seconds on a host or a device, at each measured step of a round."""

    def __init__(self, planned_share: float) -> None:
        self._planned_share = planned_share
        self.rest: deque[float] = deque(maxlen=ROUND)
        self.outputs: deque[float] = deque(maxlen=ROUND)
        """Estimates for reading every output: the step's time on outputs, times the period."""
        self.weights: deque[float] = deque(maxlen=FIRST_ROUND)
        """From the latest steps that read them all, in any round, since their sizes don't vary."""

    def clear(self) -> None:
        self.rest.clear()
        self.outputs.clear()

    def periods_within(self, seconds: float) -> tuple[int, int]:
        """The periods of the weights and the outputs. Weights may take up to half of the room."""
        if not self.rest:
            return 1, 1
        planned = self._planned_share * seconds
        room = max(planned - median(self.rest.copy()), MIN_ROTATING_SHARE * seconds)
        weights = median(self.weights.copy() or [0])
        outputs = fmean(self.outputs.copy() or [0])  # layers differ in size, and so do the turns
        of_weights = _period(weights, max(room / 2, room - outputs))
        return of_weights, _period(outputs, max(room / 2, room - weights / of_weights))


def _period(needed: float, room: float) -> int:
    fitting = (period for period in OUTPUT_PERIODS if needed <= room * period)
    return next(fitting, OUTPUT_PERIODS[-1])


class Budget:
    """Chooses the periods of the rotation, from the costs of the last round.

    `begin_step` is called on the training thread. Steps are settled later, on any thread.
    """

    def __init__(self) -> None:
        self._weights_every = self._outputs_every = 1
        self._whole: deque[range] = deque(maxlen=MAX_WINDOWS)
        """Steps that read everything."""
        self._round_length = FIRST_ROUND
        self._steps_begun = 0
        """The number of steps so far in this round."""
        self._durations: deque[float] = deque(maxlen=ROUND)
        self._host = Costs(PLANNED_ON_HOST)
        self._device = Costs(PLANNED_ON_DEVICE)

    def read_all(self, first: int, steps: int) -> None:
        """Suspend the rotation for some training steps. Any thread may call it."""
        self._whole.append(range(first, first + steps))

    def begin_step(
        self,
        index: int,
        is_training: bool,
        capture: Capture,
        clock: Clock,
        small: Collection[str] = (),
    ) -> StepCost:
        """Plan the training step, or the evaluation batch, with this number.

        `small` has the collections that are so small that the default budget always reads them.
        """
        on_gpu = not isinstance(clock, HostClock)
        if is_training and self._steps_begun >= self._round_length and self._host.rest:
            self._begin_round(capture.budget, GPU_BUDGET if on_gpu else CPU_BUDGET)
        account = StepCost()
        if not (is_training and any(index in steps for steps in self._whole.copy())):
            whole = {*capture.every, *(() if capture.budget else small)}
            if "outputs" not in whole:
                account.outputs = Turn.at(index, self._outputs_every)
            if is_training and not {"weights", "gradients"} <= whole:
                account.weights = Turn.at(index, self._weights_every)
        if not is_training:
            return account
        measured = self._steps_begun - WARM_UP_STEPS
        self._steps_begun += 1
        if measured >= 0:
            account.on_settled = self._take
        if on_gpu and 0 <= measured < TIMED_STEPS:
            account.device_for_rest, account.weights.device = Stopwatch(clock), Stopwatch(clock)
        if on_gpu and 0 <= measured < max(TIMED_STEPS, account.outputs.every):
            account.outputs.device = Stopwatch(clock)
        return account

    def _begin_round(self, share: float | None, default_share: float) -> None:
        duration = median(self._durations.copy())
        seconds = share * duration if share else max(default_share * duration, MIN_SECONDS)
        periods = self._host.periods_within(seconds), self._device.periods_within(seconds)
        self._weights_every, self._outputs_every = map(max, *periods)
        # A round that missed some layers' turns would take those for free.
        whole_rotation = WARM_UP_STEPS + self._outputs_every + 1
        self._round_length = min(max(2 * self._round_length, whole_rotation), ROUND)
        self._steps_begun = 0
        self._durations.clear()
        self._host.clear()
        self._device.clear()

    def _take(self, account: StepCost, host: float, duration: float) -> None:
        self._durations.append(duration)
        outputs, weights = account.outputs, account.weights
        if account.device_for_rest:
            self._device.rest.append(account.device_for_rest.seconds)
        if weights.device and weights.every == 1:
            self._device.weights.append(weights.device.seconds)
        if outputs.device:
            self._device.outputs.append(outputs.device.seconds * outputs.every)
            return  # with events, the host takes longer than usual
        if weights.every == 1:
            self._host.weights.append(weights.host)
        self._host.outputs.append(outputs.host * outputs.every)
        self._host.rest.append(host - outputs.host - weights.host)
