"""A rank's half of `--roll-back`: it takes the bus's commands, and reports its snapshots.

`bus/control/roll_back.py` has the protocol. The adapter holds the snapshots, and asks here on the
training thread what is due. Commands come on the sender's thread.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ...errors import Error
from ...protocol import messages
from ...protocol.messages import RankCommand, Reply
from ...protocol.roll_back import ReturnPlan, ReturnPromise, SnapshotStatus
from .stopping import StepGate

MAX_DECISION_SECONDS = 60.0
"""How long a rank waits for the decision on a return. A bus that has died is back well before."""


class OutOfStep(Error):
    """This rank can't tell whether the others have returned, so it must not train on."""


class ReturnAgent:
    """Keeps a rank's `SnapshotStatus` for one attempt, and sends it whenever it changes."""

    def __init__(self, send: Callable[[Reply], None], current_step: Callable[[], int]) -> None:
        self.snapshot_step: int | None = None
        """The step at whose beginning the bus wants a snapshot."""
        self._send = send
        self._current_step = current_step
        self._status: SnapshotStatus | None = None
        self._lock = threading.RLock()
        self._gate = StepGate(MAX_DECISION_SECONDS)

    # On the sender's thread

    def on_command(self, command: RankCommand) -> None:
        with self._lock:
            status = self._status
            match command:
                case messages.Configure() if status:  # a new connection, perhaps to a new bus
                    self._update()
                case messages.TakeSnapshot():
                    self._keep(command.keep)
                    self.snapshot_step = command.step
                case messages.KeepSnapshot():
                    self._keep(command.step)
                case messages.PrepareReturn():
                    self.snapshot_step = None
                    step = max(self._gate.promise(), self._current_step())
                    self._update(promise=ReturnPromise(command.round, step))
                case messages.DecideReturn() if status and status.promise:
                    if status.promise.round == command.round:
                        self._take_decision(command.plan)

    def _keep(self, step: int | None) -> None:
        if self._status and step is not None and step == self._status.candidate:
            self._update(sound=step, candidate=None, plan=None, has_returned=False)

    def _take_decision(self, plan: ReturnPlan | None) -> None:
        if plan:
            self._update(promise=None, plan=plan, has_returned=False)
        else:
            self._update(promise=None)
        self._gate.commit(plan.last_step if plan else None)

    # On the training thread

    def snapshot_begins(self, is_first: bool) -> int | None:
        """Give up the candidate, or for a new model both snapshots. Returns the one to keep."""
        with self._lock:
            if self._status is None:
                return None
            self._update(
                sound=None if is_first else self._status.sound, candidate=None, non_finite=""
            )
            return self._status.sound

    def first_snapshot_taken(self, step: int) -> None:
        self._update(sound=step)

    def snapshot_checked(self, step: int, seconds: float, size: int, non_finite: str) -> None:
        self._update(candidate=step, seconds=seconds, size=size, non_finite=non_finite)

    def plan_for(self, step: int) -> ReturnPlan | None:
        """Call as `step` ends. It may wait for the bus, and may raise `OutOfStep`."""
        is_due = self._gate.is_due(step)
        if self._gate.has_timed_out:
            raise OutOfStep("the bus did not say whether the other ranks go back to their snapshot")
        with self._lock:
            plan = self._status.plan if self._status and is_due else None
        if plan and plan.last_step != step:
            raise OutOfStep(f"the other ranks went back to their snapshot at step {plan.last_step}")
        return plan

    def has_returned(self) -> None:
        self._gate.commit(None)
        self._update(has_returned=True, candidate=None, non_finite="")

    def _update(self, **changes: Any) -> None:
        with self._lock:
            self._status = replace(self._status or SnapshotStatus(), **changes)
            self._send(Reply(snapshots=self._status))
