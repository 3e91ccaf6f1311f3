"""Takes snapshots and returns to them, at the right moments of the training loop.

A snapshot is taken as a step begins, when all optimizers of the last one have stepped. A return is
made as the agreed step ends, so that the script evaluates and saves sound weights. It is made again
as the next step begins, and after any other optimizer's update in that step: what the script had
computed before the return may still reach the weights, as a GAN's generated batch does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...protocol.roll_back import ReturnPlan
from ...rank.lifecycle.returning import OutOfStep
from ...rank.recorder import Recorder
from ...rank.step.block import StepBlock
from ...rank.step.budget import Stopwatch
from ..guard import ScriptException
from ..model.models import Models
from ..record.parameters import Parameters
from .host_memory import HostBuffer, NoRoom, check_room
from .snapshot import Snapshot
from .state import CannotRestore, TrainingState

STEPS_READ_WHOLE = 2
"""From a snapshot on, all weights are read in so many steps, so that the rules can vouch for it."""


@dataclass
class _Slot:
    """The memory for one of the two snapshots, and what it holds."""

    buffer: HostBuffer = field(default_factory=HostBuffer)
    snapshot: Snapshot | None = None
    step: int | None = None
    batches: int = 0
    """How many had been trained on by then."""


class SnapshotKeeper:
    """Holds a rank's two snapshots. Its methods do nothing without `--roll-back`."""

    def __init__(self, recorder: Recorder, models: Models, parameters: Parameters) -> None:
        self.state = TrainingState(models)
        self._recorder = recorder
        self._parameters = parameters
        self._slots = _Slot(), _Slot()
        self._batches = 0
        self._size_with_room = 0
        self.forget()

    def forget(self) -> None:
        """Start again with a first snapshot, as a new attempt does."""
        self._layout: object = None
        self._first: _Slot | None = None
        """A model's first snapshot, until it has been checked."""
        self._always_non_finite: set[str] = set()
        self._unreported: tuple[_Slot, Stopwatch] | None = None
        self._returning_to: Snapshot | None = None

    def close(self) -> None:
        for slot in self._slots:
            slot.snapshot = None
            slot.buffer.free()

    def repeat_return(self) -> None:
        """Call it as a step begins, and after an optimizer's update that doesn't end the step."""
        if self._returning_to:
            self._restore(self._returning_to)

    def step_has_begun(self, block: StepBlock) -> None:
        """Take a snapshot if one is due. The step's weights must have been read."""
        if not self._recorder.is_rolling_back:
            return
        with self._stopping_on_error():
            self._report_snapshot(block)
            layout = self.state.layout()
            if layout is not None and layout != self._layout:
                self.forget()
                self._layout = layout
                self._first = self._take(block, is_first=True)
                self._recorder.returns.first_snapshot_taken(block.step)
            elif layout is not None and block.step == self._recorder.returns.snapshot_step:
                stopwatch = Stopwatch(self._recorder.clock)
                with stopwatch.running():
                    self._unreported = self._take(block, is_first=False), stopwatch

    def step_has_ended(self, block: StepBlock | None) -> None:
        recorder, self._returning_to = self._recorder, None
        if not recorder.is_rolling_back:
            return
        if block:
            self._batches += block.signals.get("forward_passes") or 1
        if block and self._first and self._first.step == block.step:
            with self._stopping_on_error():  # only now do the optimizers have their state
                self._check_set_up()
        try:
            plan = recorder.returns.plan_for(recorder.step - 1)
        except OutOfStep as error:
            recorder.stop_alone(str(error))
            return
        except Exception as error:  # a signal handler has raised it, as we waited
            raise ScriptException from error
        if plan:
            self._carry_out(plan)

    def _take(self, block: StepBlock, is_first: bool) -> _Slot:
        kept = self._recorder.returns.snapshot_begins(is_first)
        slot = next(each for each in self._slots if kept is None or each.step != kept)
        for each in self._slots if is_first else [slot]:
            each.snapshot = each.step = None
        snapshot = Snapshot(self.state)
        self._check_room(snapshot.size)
        snapshot.copy_to(slot.buffer)
        slot.snapshot, slot.step, slot.batches = snapshot, block.step, self._batches
        self._parameters.record_other_weights(block)
        return slot

    def _report_snapshot(self, block: StepBlock) -> None:
        """Tell the bus of the latest snapshot, once the device has checked it. It never waits."""
        if self._first and self._first.snapshot:
            if not self._first.snapshot.is_checked():
                return
            self._always_non_finite, self._first = set(self._first.snapshot.non_finite()), None
        if self._unreported is None:
            return
        slot, stopwatch = self._unreported
        assert slot.snapshot and slot.step is not None
        if block.step < slot.step + STEPS_READ_WHOLE:
            with stopwatch.running():
                self._parameters.record_other_weights(block)
        elif stopwatch.ready() and slot.snapshot.is_checked():
            self._unreported = None
            names = (
                each for each in slot.snapshot.non_finite() if each not in self._always_non_finite
            )
            self._recorder.returns.snapshot_checked(
                slot.step, stopwatch.seconds, slot.snapshot.size, next(names, "")
            )

    def _check_set_up(self) -> None:
        if not self.state.optimizers():
            raise CannotRestore("weights that no optimizer updates")
        self._check_room(Snapshot(self.state).size)

    def _check_room(self, size: int) -> None:
        if size > self._size_with_room:
            held = sum(slot.buffer.size for slot in self._slots)
            check_room(len(self._slots) * size - held, self._recorder.world)
            self._size_with_room = size

    def _carry_out(self, plan: ReturnPlan) -> None:
        slot = next((each for each in self._slots if each.step == plan.snapshot), None)
        if slot is None or slot.snapshot is None:
            self._recorder.stop_alone("the model changed as the ranks went back to their snapshot")
        elif self._restore(slot.snapshot):
            with self._recorder.error_guard("zeroing the gradients"):
                self.state.zero_gradients()
            self._returning_to, self._unreported = slot.snapshot, None
            self._recorder.returns.has_returned()
            data = plan.harm.as_event_data(
                "returned",
                snapshot=plan.snapshot,
                last_step=plan.last_step,
                number=plan.number,
                batches=self._batches - slot.batches,
            )
            self._recorder.emit("roll_back", data)

    def _restore(self, snapshot: Snapshot) -> bool:
        """If it fails, the other ranks have other weights, so this one must not train on."""
        try:
            snapshot.restore()
        except Exception as error:
            self._recorder.fault("restoring a snapshot", error)
            self._recorder.stop_alone(f"its snapshot could not be restored: {error}")
            return False
        return True

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        """Stop a job that can't be protected, so that no one counts on it."""
        try:
            yield
        except CannotRestore as error:
            self._recorder.cannot_roll_back(f"--roll-back does not work with {error}")
        except NoRoom as error:
            self._recorder.cannot_roll_back(f"--roll-back has no room: {error}", on_all_ranks=False)
        except Exception as error:
            self._recorder.fault("taking a snapshot", error)
            self._recorder.cannot_roll_back(
                f"no snapshot can be taken: {error}", on_all_ranks=False
            )
