"""The recorder, which every framework's adapter tells when steps and their phases begin and end.

A *block* holds the statistics of one training step, or of one *inference* batch, which is a batch
of evaluation or prediction. `adapter.py` shows how an adapter drives the recorder, and
`recorder_base.py` has its components.

The state is which of the blocks `train` and `inference` are open. Both are, if the script evaluates
in the middle of a step.

| Call | `inference` | `train` |
|---|---|---|
| `begin_train` | ends | opens, unless it is open |
| `begin_inference` | ends, and the next opens | stays, with its clock paused |
| `end_inference` | ends | stays |
| `inference_was_training`, if `train` is not open | becomes `train` | |
| `end_step` | ends | ends, after opening if need be; the step advances |
| `restart` | ends | is dropped; the step goes back |

Invariants: a block is published once, as it ends. `timeline` is that of `inference` if it is open,
and else that of the training step, whose time begins as the step before it ends.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from ..errors import TrainingStopped
from ..job_log import log
from ..protocol.capture import COLLECTIONS
from ..protocol.link import Link
from ..protocol.messages import Heartbeat
from . import horovod
from .adapter import Adapter
from .lifecycle.identity import is_elastic_horovod
from .recorder_base import RecorderBase
from .step.block import USUAL_ROWS, Block
from .step.phases import Clock, HostClock, OwnTime, Timeline, Timestamp

SPARE_ROWS = 8
PATTERNS_CHECKED_AT = 20
"""The step at which a configured pattern that has matched no tensor is reported as a typo."""
_Adapter = TypeVar("_Adapter", bound=Adapter)


class Recorder(RecorderBase):
    """Opens a block for each training step or inference batch, times it, and publishes it."""

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.train: Block | None = None
        self.inference: Block | None = None
        self.forced_mode: str | None = None
        """The mode that the user has set, in place of the adapter's guess."""
        self.own_time = OwnTime()
        self.stop_due = False
        """Whether `stop_if_due` would raise."""
        self.on_begin: list[Callable[[Block], None]] = []
        """Called when a block opens, and again if it turns out to be a training step's."""
        self.on_restart: list[Callable[[], None]] = []
        """Called while things can still be sent to the attempt that is about to be left."""
        self.clock: Clock = HostClock()
        self.timeline = self._train_timeline = self._new_timeline()
        self._adapters: dict[object, Adapter] = {}
        self._trainer: Adapter | None = None
        """The adapter that began the latest training step."""
        self._is_unprotected = False
        self._between_steps = BetweenSteps()
        self._inference_idle_since: Timestamp | None = None
        self._rows_needed: dict[str, int] = {}
        """For each mode, the capacity of its next block, judged by its last."""
        if is_elastic_horovod():
            horovod.follow_resets(self)

    def adapter(self, kind: Callable[[Recorder], _Adapter]) -> _Adapter:
        """Get this recorder's one adapter of a class, which is made and attached on first use."""
        if kind not in self._adapters:
            adapter = self._adapters[kind] = kind(self)
            self.before_close.append(adapter.flush)
            self.on_close.append(adapter.close)
            adapter.attach()
        return cast(_Adapter, self._adapters[kind])

    @property
    def framework(self) -> str:
        """The framework that began the latest training step."""
        return self._trainer.framework if self._trainer else ""

    # Phases

    def use_clock(self, clock: Clock) -> None:
        """Time phases by this clock from here on. The call is ignored while a block is open."""
        if clock.name != self.clock.name and self.train is None and self.inference is None:
            self.clock = clock
            self.timeline = self._train_timeline = self._new_timeline()

    def enter(self, phase: str, at: Timestamp | None = None) -> None:
        """Begin a phase: now, or `at` an earlier moment that `timeline.now` gave."""
        self.heartbeat.phase = phase
        self._inference_idle_since = None
        self.timeline.enter(phase, at)

    @contextlib.contextmanager
    def timed(self, where: str) -> Iterator[None]:
        """Like `error_guard`, for work that holds up the job. Its time counts as the monitor's."""
        has_started = self.own_time.start()
        try:
            yield
        except Exception as error:
            self.fault(where, error)
        finally:
            if has_started:
                self.own_time.stop()

    def _new_timeline(self, phase: str = "input") -> Timeline:
        return Timeline(self.clock, self.own_time, phase)

    # Training steps

    def expect_step(self, trainer: Adapter) -> None:
        """Call on the training thread, before a graph runs that opens its step from another."""
        self._trainer = trainer
        self.heartbeat.thread = threading.get_ident()
        self.profiler.block_begins(trainer.framework, "train", self.step, 0)

    def begin_train(self, trainer: Adapter | None = None) -> Block:
        """Open the training step. Whatever evaluation came before it is over."""
        self._trainer = trainer or self._trainer
        self.end_inference(at=self._inference_idle_since)
        if self.train is None:
            self.train = self._open("train", 0)
        return self.train

    def end_step(self, skipped: bool = False) -> None:
        """End and publish the training step. `skipped`: a loss scaler left out the update."""
        block = self.begin_train()
        if self.session.who is None:
            self.start(has_trained=True)
        if self.framework not in ("torch", ""):
            self.cannot_skip(f"{self.framework}, only with PyTorch")
        block.skipped = skipped
        timeline = self.timeline
        timeline.end()
        self.train = None
        self.timeline = self._train_timeline = self._new_timeline()
        self.heartbeat.phase = "input"
        with self.error_guard("profiling a step"):
            self.profiler.step_ends(block.step)
        self.counter.advance()
        self._between_steps.step_ended(block)
        self._publish(block, timeline)
        if block.step == PATTERNS_CHECKED_AT:
            self._report_unmatched()
        self.stop_due |= self.gate.must_stop(block.step)

    def cannot_skip(self, what: str) -> None:
        """Under `--skip-non-finite`, stop the job as this step ends: it would run unprotected.

        `what` completes "--skip-non-finite does not work with ...".
        """
        if self.capture.skip_non_finite and not self._is_unprotected:
            self._is_unprotected = True
            self.emit("skip_limit", {"skips": 0, "unsupported": what})
            self.gate.commit(self.step, f"--skip-non-finite does not work with {what}")

    def stop_if_due(self) -> None:
        """Raise `TrainingStopped` if the ranks have agreed to stop at a step that has ended."""
        if not self.stop_due:
            return
        self.stop_due = False
        weights_finite = False
        with self.error_guard("checking the weights"):
            weights_finite = self._trainer is None or self._trainer.weights_finite()
        stopped = TrainingStopped(self.step - 1, self.gate.reason, weights_finite)
        if self.who and self.session.exit_handler:
            self.session.exit_handler.stopped()
            log.warning("smdebug_stream: rank %d: %s", self.who.rank, stopped)
        raise stopped

    def set_step(self, step: int) -> None:
        if step < self.step or self.train is not None:
            raise ValueError(
                f"the step can only move forward, between steps; it is {self.step} now"
            )
        self.end_inference()
        self.counter.jump_to(step)

    def restart(self, step: int) -> None:
        """Leave this attempt. The next block joins a new one, whose first step is `step`."""
        if not self.active:
            return
        with self.error_guard("ending an attempt"):
            self.end_inference()
            self._publish_following()
            for action in self.on_restart:
                action()
        self._leave_attempt()
        self.counter.restart_at(step)
        self.train = None
        self.stop_due = self._is_unprotected = False
        self.timeline = self._train_timeline = self._new_timeline()
        self.heartbeat.phase = "input"
        self._between_steps = BetweenSteps()

    # Inference batches

    def begin_inference(self, mode: str) -> Block:
        """Open the next batch of evaluation or prediction."""
        self.end_inference()
        self.inference = self._open(mode, self.counter.next_batch(mode))
        self.heartbeat.mode = mode
        self._train_timeline.enter("")
        self.timeline = self._new_timeline("forward")
        return self.inference

    def inference_may_be_over(self) -> None:
        """Note where the inference batch may have ended.

        If training comes next, the time from here on counts as that step's input phase.
        """
        self._inference_idle_since = self.timeline.now()

    def end_inference(self, at: Timestamp | None = None) -> None:
        """End and publish the open inference batch, if any: now, or `at` an earlier moment."""
        self._inference_idle_since = None
        block = self.inference
        if block is None:
            return
        timeline = self.timeline
        self.inference = None
        self.heartbeat.mode = "train"
        self.timeline = self._train_timeline
        timeline.end(at)
        self.enter("input", at)
        self._publish(block, timeline)

    def inference_was_training(self, trainer: Adapter) -> Block | None:
        """Make the open inference batch the training step, since a backward pass followed it."""
        block = self.inference
        if block is None or self.train is not None:
            return None
        self.inference = self._inference_idle_since = None
        self.train = block
        self._trainer = trainer
        self._train_timeline = self.timeline
        self.counter.take_back_batch(block.mode)
        block.mode = self.heartbeat.mode = "train"
        block.batch = 0
        self._announce(block)
        return block

    # Values that the user saves

    def block_for(self, entry: int) -> Block:
        """The block for a value that the user saves now."""
        if block := self.inference or self.train:
            return block
        if self._between_steps.is_repeat(entry):
            self._publish_following()
        return self._between_steps.block_for(entry)

    # Opening and publishing

    def _open(self, mode: str, batch: int) -> Block:
        if self.session.who is None:
            self.start()
        self._publish_following()
        block = None
        if mode == "train":
            block = self._between_steps.take_early()
            if self.session.exit_handler:
                self.session.exit_handler.clear_reason()
        if block is None:
            capacity = self._rows_needed.get(mode, USUAL_ROWS)
            block = Block(mode, self.step, batch, frozenset(), capacity)
        block.step = self.step
        block.serial = self.counter.next_serial()
        self._announce(block)
        return block

    def _announce(self, block: Block) -> None:
        """Let each component say what to record in a new block."""
        block.collections = self.capture.due(block.index)
        if threading.get_ident() == self.heartbeat.thread:  # not from inside a TensorFlow graph
            with self.error_guard("profiling a step"):
                self.profiler.block_begins(self.framework, block.mode, block.step, block.batch)
        with self.error_guard("beginning a step"):
            self.tensors.want(block)
            for action in self.on_begin:
                action(block)

    def _publish_following(self) -> None:
        if block := self._between_steps.take_following():
            self._publish(block, self._new_timeline(), follows=True)

    def _publish(self, block: Block, timeline: Timeline, follows: bool = False) -> None:
        if not follows:
            self._rows_needed[block.mode] = len(block.entries) + SPARE_ROWS
        timeline.end()
        cost = timeline.cost()
        group = self.declared_group or self.data_group
        self.publisher.publish(block, timeline, follows=follows, data_group=group, cost=cost)

    def _heartbeat(self) -> Heartbeat:
        return self.heartbeat.read(self.step, self.timeline)

    def _finish(self) -> None:
        super()._finish()
        self.end_inference()
        self._publish_following()
        self._publish_unfinished()
        if self.sender and self.step:
            self._report_unmatched()

    def _publish_unfinished(self) -> None:
        """Send the step in which the script raised an exception, since it may show why."""
        block, exit_handler = self.train, self.session.exit_handler
        if block and block.entries and exit_handler and exit_handler.reason()["how"] == "exception":
            self.train = None
            block.signals["unfinished"] = True
            self._publish(block, self.timeline)

    def _report_unmatched(self) -> None:
        for pattern in self.names.unmatched([need.pattern for need in self.capture.tensors]):
            self.note(f"The pattern {pattern!r} matches no tensor so far.", "pattern")


class BetweenSteps:
    """Collects the values that the user saves while no step is open.

    Before the first step they belong to it. Later they are sent as a follow-up to the step that
    ended last. A name that is saved again for the same step goes under the next `batch` number, so
    that no row is stored twice.
    """

    def __init__(self) -> None:
        self._block: Block | None = None
        """The block that is being filled."""
        self._last: Block | None = None
        """The training step that ended last."""
        self._batch = 0
        self._saved: set[int] | None = None
        """The entries that this batch has. Computed on demand, since most steps never need it."""

    def step_ended(self, block: Block) -> None:
        self._last = block
        self._batch = 0
        self._saved = None

    def is_repeat(self, entry: int) -> bool:
        return self._last is not None and entry in self._entries_saved()

    def block_for(self, entry: int) -> Block:
        """The block for this entry. If it `is_repeat`, call `take_following` first."""
        if self.is_repeat(entry):
            self._batch += 1
            self._saved = set()
        if self._block is None:
            step = self._last.step if self._last else 0
            self._block = Block("train", step, self._batch, frozenset(COLLECTIONS))
        self._entries_saved().add(entry)
        return self._block

    def _entries_saved(self) -> set[int]:
        if self._saved is None:
            self._saved = set(self._last.entries if self._last else ())
        return self._saved

    def take_early(self) -> Block | None:
        return None if self._last else self._take()

    def take_following(self) -> Block | None:
        return self._take() if self._last else None

    def _take(self) -> Block | None:
        block, self._block = self._block, None
        return block
