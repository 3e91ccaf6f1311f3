"""Keeps the monitor's overhead within `capture.budget`, by reading only some layer outputs a step.

Layers take turns, so that each output is read once in a *period* of steps. All other tensors are
read at every step. Steps are grouped in *rounds*, and the cost measured in one round sets the
period for the next. The first round is short, and reads every output.

A host and its GPU work in parallel, so each is held to the budget by itself. The host's cost is the
time in our hooks. The device's is measured by CUDA events around our work, on only a few steps of a
round, since events have a cost too.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import Any, NamedTuple

from ...protocol.capture import OUTPUT_PERIODS, Capture
from .phases import Clock, HostClock

GPU_BUDGET = 0.02
PLANNED_SHARE = 0.9
"""How much of the budget to plan for. With fewer outputs read, cold caches make each cost more."""
FIRST_ROUND, ROUND = 12, 250
WARM_UP_STEPS = 2
"""The steps at a round's start that are not measured. In the first round they build kernels."""
TIMED_STEPS = 4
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
class StepCost:
    """One block's period for reading outputs, and its measured cost, which the adapter fills in."""

    outputs_every: int = 1
    host_for_outputs: float = 0.0
    """Seconds. Here and below, only the outputs that take turns count as outputs."""
    device_for_outputs: Stopwatch | None = None
    device_for_rest: Stopwatch | None = None
    on_settled: Callable[[StepCost, float, float], None] | None = None

    def ready(self) -> bool:
        watches = self.device_for_outputs, self.device_for_rest
        return all(watch.ready() for watch in watches if watch)

    def settle(self, host: float, duration: float) -> dict[str, Any]:
        """Report the cost to the budget, and return it as fields of `StepHead`.

        Call it on any thread, once `ready` is true.
        """
        if self.on_settled:
            self.on_settled(self, host, duration)
        device = None
        if self.device_for_rest and self.device_for_outputs:
            device = self.device_for_rest.seconds + self.device_for_outputs.seconds
        return {"outputs_every": self.outputs_every, "device_cost": device}


class Costs(NamedTuple):
    """The monitor's seconds on a host or a device, at each measured step of a round."""

    rest: deque[float]
    all_outputs: deque[float]
    """An estimate for reading every output: the step's time on outputs, times the period."""

    @classmethod
    def none_yet(cls) -> Costs:
        return cls(deque(maxlen=ROUND), deque(maxlen=ROUND))

    def period_within(self, seconds: float) -> int:
        rest, all_outputs = list(self.rest), list(self.all_outputs)
        if not rest or not any(all_outputs):
            return 1
        room = seconds - median(rest)
        needed = fmean(all_outputs)  # layers differ in size, and so do the steps of a rotation
        fitting = (period for period in OUTPUT_PERIODS if needed <= room * period)
        return next(fitting, OUTPUT_PERIODS[-1])


class Budget:
    """Chooses the period for reading layer outputs, from the costs of the last round.

    `open_account` is called on the training thread. Accounts are settled later, on any thread.
    """

    def __init__(self) -> None:
        self._period = 1
        self._round_length = FIRST_ROUND
        self._steps_begun = 0
        """The number of steps so far in this round."""
        self._durations: deque[float] = deque(maxlen=ROUND)
        self._host = Costs.none_yet()
        self._device = Costs.none_yet()

    def begin_step(self, is_training: bool, capture: Capture, clock: Clock) -> StepCost:
        on_gpu = not isinstance(clock, HostClock)
        share = capture.budget or (GPU_BUDGET if on_gpu else None)
        if "outputs" in capture.every or share is None:
            self._period = 1
            share = None
        if not is_training:
            return StepCost(self._period)
        if self._steps_begun >= self._round_length and self._host.rest:
            self._begin_round(share)
        account = StepCost(self._period)
        measured = self._steps_begun - WARM_UP_STEPS
        self._steps_begun += 1
        if measured >= 0:
            account.on_settled = self._take
        if on_gpu and 0 <= measured < TIMED_STEPS:
            account.device_for_rest = Stopwatch(clock)
        if on_gpu and 0 <= measured < max(TIMED_STEPS, self._period):
            account.device_for_outputs = Stopwatch(clock)
        return account

    def _begin_round(self, share: float | None) -> None:
        if share:
            seconds = PLANNED_SHARE * share * median(self._durations.copy())
            self._period = max(each.period_within(seconds) for each in (self._host, self._device))
        self._round_length = ROUND
        self._steps_begun = 0
        self._durations.clear()
        self._host = Costs.none_yet()
        self._device = Costs.none_yet()

    def _take(self, account: StepCost, host: float, duration: float) -> None:
        self._durations.append(duration)
        if account.device_for_rest:
            self._device.rest.append(account.device_for_rest.seconds)
        if account.device_for_outputs:
            seconds = account.device_for_outputs.seconds
            self._device.all_outputs.append(seconds * account.outputs_every)
        else:  # with marks, the host's time is not its usual one
            self._host.all_outputs.append(account.host_for_outputs * account.outputs_every)
            self._host.rest.append(host - account.host_for_outputs)
