"""Keeps the monitor's cost within `capture.budget`, by reading layers' outputs in rotation.

All else is read at every step. Steps come in *rounds*, and what one round has cost sets how often
outputs are read in the next. The first is short, and reads them all.

A host and its GPU work side by side, so each is held to the budget by itself. The host's time is
that of the hooks. The device's is taken by marks around our work, on a few steps of a round, since
marks have a cost too.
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
"""Of the budget. An output costs the host more when fewer are read, since its caches go cold."""
FIRST_ROUND, ROUND = 12, 250
WARM_UP_STEPS = 2
"""Of a round. In the first, kernels are being built."""
TIMED_STEPS = 4
_UNTIMED = contextlib.nullcontext()


class Stopwatch:
    """The stretches of a device's time that were ours."""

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
        """Once it is `ready`."""
        return sum(self._clock.between(first, last) for first, last in self._spans)


def timed_by(stopwatch: Stopwatch | None) -> contextlib.AbstractContextManager[None]:
    return stopwatch.running() if stopwatch else _UNTIMED


@dataclass(slots=True)
class Account:
    """What one block may read, and what that has cost. The adapter fills it in."""

    outputs_every: int = 1
    host_for_outputs: float = 0.0
    """Seconds. Here and below, only the outputs that take turns count as outputs."""
    device_for_outputs: Stopwatch | None = None
    device_for_rest: Stopwatch | None = None
    on_settled: Callable[[Account, float, float], None] | None = None

    def ready(self) -> bool:
        watches = self.device_for_outputs, self.device_for_rest
        return all(watch.ready() for watch in watches if watch)

    def settle(self, host: float, duration: float) -> dict[str, Any]:
        """Once it is `ready`, on any thread. Returns its fields of `StepHead`."""
        if self.on_settled:
            self.on_settled(self, host, duration)
        device = None
        if self.device_for_rest and self.device_for_outputs:
            device = self.device_for_rest.seconds + self.device_for_outputs.seconds
        return {"outputs_every": self.outputs_every, "device_cost": device}


class Costs(NamedTuple):
    """Seconds of a host or of a device, at the steps that were measured."""

    rest: deque[float]
    all_outputs: deque[float]
    """What a step's outputs took, times its period."""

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
    """`open_account` is for the training thread. Accounts are settled later, on any."""

    def __init__(self) -> None:
        self._period = 1
        self._round_length = FIRST_ROUND
        self._steps_begun = 0
        """Of this round."""
        self._durations: deque[float] = deque(maxlen=ROUND)
        self._host = Costs.none_yet()
        self._device = Costs.none_yet()

    def open_account(self, is_training: bool, capture: Capture, clock: Clock) -> Account:
        on_gpu = not isinstance(clock, HostClock)
        share = capture.budget or (GPU_BUDGET if on_gpu else None)
        if "outputs" in capture.every or share is None:
            self._period = 1
            share = None
        if not is_training:
            return Account(self._period)
        if self._steps_begun >= self._round_length and self._host.rest:
            self._begin_round(share)
        account = Account(self._period)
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

    def _take(self, account: Account, host: float, duration: float) -> None:
        self._durations.append(duration)
        if account.device_for_rest:
            self._device.rest.append(account.device_for_rest.seconds)
        if account.device_for_outputs:
            seconds = account.device_for_outputs.seconds
            self._device.all_outputs.append(seconds * account.outputs_every)
        else:  # with marks, the host's time is not its usual one
            self._host.all_outputs.append(account.host_for_outputs * account.outputs_every)
            self._host.rest.append(host - account.host_for_outputs)
