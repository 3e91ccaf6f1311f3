"""The recorder, which every framework's adapter tells when steps and their phases begin and end.

A *block* holds the statistics of one training step, or of one *inference* batch, which is a batch
of evaluation or prediction. `adapter.py` shows how an adapter drives the recorder. Its base class,
`Session`, joins the run and sends events.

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
import functools
import sys
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from ..errors import STOPPED_STATUS, TrainingStopped
from ..events.ranks import to_label
from ..job_log import log
from ..protocol import messages
from ..protocol.link import Link
from ..protocol.messages import Heartbeat, Identity, RankCommand, Reply
from . import patching
from .adapter import Adapter
from .checkpoints.reporter import SaveReporter
from .full_tensors import FullTensors
from .kernels import best_reducer, numpy_reducer
from .lifecycle.identity import who_am_i
from .lifecycle.ray_actors import RayActorExit
from .lifecycle.returning import ReturnAgent
from .lifecycle.session import ErrorGuard, Session, SessionState
from .lifecycle.stopping import StepGate
from .profiler.rank_profiler import Profiler
from .publisher import Publisher
from .step.block import USUAL_ROWS, BetweenSteps, StepBlock
from .step.budget import Budget
from .step.phases import Clock, HostClock, OverheadTimer, Timeline, Timestamp
from .step.tensor_catalog import TensorCatalog
from .tracker_runs import TrackerRuns

NO_NUMBA = "Numba is missing, so CPU statistics cost several times more: add the `fast` extra."
SPARE_ROWS = 8
PATTERNS_CHECKED_AT = 20
"""The step at which a configured pattern that has matched no tensor is reported as a typo."""
_Adapter = TypeVar("_Adapter", bound=Adapter)


class Recorder(Session):
    """Opens a block for each training step or inference batch, times it, and publishes it."""

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.names = TensorCatalog(link.capture.exclude)
        self.gate = StepGate()
        self.returns = ReturnAgent(self._reply, lambda: self.step)
        self.tensors = FullTensors(self, self.names)
        self.publisher = Publisher(self, self.tensors)
        self.profiler = Profiler(self)
        self.tracker_runs = TrackerRuns(self.emit)
        self.own_time = OverheadTimer()
        self.budget = Budget()
        """Only an adapter that reads in rotation asks it."""
        self.clock: Clock = HostClock()
        self.timeline = self._train_timeline = self._new_timeline()

        self.train: StepBlock | None = None
        self.inference: StepBlock | None = None
        self.forced_mode: str | None = None
        """The mode that the user has set, in place of the adapter's guess."""
        self.stop_due = False
        """Whether `stop_if_due` would raise."""
        self.data_group = ""
        """The data-parallel group that the adapter has found."""
        self.location = ""
        """Where the run is stored, if this process has started or joined it by its folder."""
        self.is_superseded = False
        """Whether it was closed only to let another folder's run record: see `process.py`."""
        self.is_resumed = False
        """Whether it continues a run that was superseded."""

        self.on_begin: list[Callable[[StepBlock], None]] = []
        """Called when a block opens, and again if it turns out to be a training step's."""
        self.before_publish = self.publisher.before_publish
        self.on_restart: list[Callable[[], None]] = []
        """Called before a restart, while things can still be sent to the old attempt."""
        self.before_close: list[Callable[[], None]] = []
        """Called in order, while things can still be sent."""
        self.on_close: list[Callable[[], None]] = []
        """Called after the sender has closed, in reverse order."""

        self._declared_group = ""
        self._adapters: dict[object, Adapter] = {}
        self._trainer: Adapter | None = None
        """The adapter that began the latest training step."""
        self._is_unprotected = False
        self._cannot_roll_back = False
        self._stops_alone = False
        self._between_steps = BetweenSteps()
        self._inference_idle_since: Timestamp | None = None
        self._rows_needed: dict[str, int] = {}
        """For each mode, the capacity of its next block, judged by its last."""

        patching.report_missing(self.note)
        self._saves = SaveReporter(
            self, self.names.catalog, steps_begun=lambda: self.step + (self.train is not None)
        )
        self.on_restart.append(self._saves.leave_attempt)
        self.before_close.append(self._saves.send_held)
        if "ray" in sys.modules:
            actor = RayActorExit(self)
            self.before_publish.append(lambda _: actor.remove_exit_event())
            self.on_close.append(actor.close)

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

    @property
    def declared_group(self) -> str:
        """The data-parallel group that the user has declared."""
        if not self._declared_group and self.capture.data_parallel:
            return to_label(range(self.world))
        return self._declared_group

    def declare_group(self, ranks: Iterable[int]) -> None:
        self._declared_group = to_label(ranks)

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

    def timed(self, where: str) -> contextlib.AbstractContextManager[None]:
        """Like `error_guard`, for work that delays the job. Its time counts as the monitor's."""
        return _TimedGuard(self, where)

    def _new_timeline(self, phase: str = "input") -> Timeline:
        return Timeline(self.clock, self.own_time, phase)

    # Training steps

    def expect_step(self, trainer: Adapter) -> None:
        """Call on the training thread, before a graph runs that opens its step from another."""
        self._trainer = trainer
        self.heartbeat.thread = threading.get_ident()
        self.profiler.block_begins(trainer.framework, "train", self.step, 0)

    def begin_train(self, trainer: Adapter | None = None) -> StepBlock:
        """Open the training step. Whatever evaluation came before it is over."""
        self._trainer = trainer or self._trainer
        if self.inference is not None:
            self.end_inference(at=self._inference_idle_since)
        self._inference_idle_since = None
        if self.train is None:
            self.train = self._open("train", 0)
        return self.train

    def end_step(self, skipped: bool = False) -> None:
        """End and publish the training step. `skipped`: a loss scaler left out the update."""
        block = self.begin_train()
        if self.who is None:
            self.start(has_trained=True)
        if self.framework not in ("torch", ""):
            self.cannot_skip(f"{self.framework}, only with PyTorch")
            self.cannot_roll_back(f"--roll-back works with PyTorch, not with {self.framework}")
        if self.who and self.who.role:
            self.cannot_roll_back("--roll-back does not work in a job with roles")
        block.skipped = skipped
        timeline = self.timeline
        timeline.end()
        self.train = None
        self.timeline = self._train_timeline = self._new_timeline()
        self.heartbeat.phase = "input"
        self.profiler.step_ends(block.step)
        self.counter.advance()
        self._between_steps.step_ended(block)
        self._publish(block, timeline)
        if block.step == PATTERNS_CHECKED_AT:
            self._report_unmatched()
        self.stop_due |= self.gate.is_due(block.step)

    def cannot_skip(self, what: str) -> None:
        """Under `--skip-non-finite`, stop the job as this step ends: it would run unprotected.

        `what` completes "--skip-non-finite does not work with ...".
        """
        if self.capture.skip_non_finite and not self._is_unprotected:
            self._is_unprotected = True
            self.emit("skip_limit", {"skips": 0, "unsupported": what})
            self.gate.decide(self.step, f"--skip-non-finite does not work with {what}")

    @property
    def is_rolling_back(self) -> bool:
        """Whether this rank keeps snapshots for `--roll-back`."""
        return self.capture.roll_back and not self._cannot_roll_back and self.sender is not None

    def cannot_roll_back(self, why: str, on_all_ranks: bool = True) -> None:
        """Under `--roll-back`, have the job stopped: it would run unprotected.

        If all ranks find the same, they stop at once. Otherwise the alert stops them together.
        """
        if self.is_rolling_back:
            self._cannot_roll_back = True
            self.emit("roll_back", {"outcome": "unprotected", "why": why})
            if on_all_ranks:
                self.gate.decide(self.step, why)
                self.stop_due |= self.train is None

    def stop_alone(self, why: str) -> None:
        """Stop before the next step, with a status at which the launcher ends the other ranks."""
        self.emit("roll_back", {"outcome": "rank_left", "why": why})
        self.gate.decide(self.step - 1, why)
        self.stop_due = self._stops_alone = self._cannot_roll_back = True

    def stop_if_due(self) -> None:
        """Raise `TrainingStopped` if the ranks have agreed to stop at a step that has ended."""
        if not self.stop_due:
            return
        self.stop_due = False
        weights_finite = False
        with self.error_guard("checking the weights"):
            weights_finite = self._trainer is None or self._trainer.weights_finite()
        stopped = TrainingStopped(self.step - 1, self.gate.reason, weights_finite)
        if self._stops_alone:
            stopped.code = STOPPED_STATUS
        if self.who and self.exit_handler:
            self.exit_handler.stopped()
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
        self.profiler.close_windows()
        self._leave()
        self.tensors.close()
        self.gate = StepGate()
        self.returns = ReturnAgent(self._reply, lambda: self.step)
        self.data_group = ""
        self.counter.restart_at(step)
        self.train = None
        self.stop_due = self._is_unprotected = self._cannot_roll_back = self._stops_alone = False
        self.timeline = self._train_timeline = self._new_timeline()
        self.heartbeat.phase = "input"
        self._between_steps = BetweenSteps()

    # Inference batches

    def begin_inference(self, mode: str) -> StepBlock:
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

    def inference_was_training(self, trainer: Adapter) -> StepBlock | None:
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
        self._configure(block)
        return block

    # Opening and publishing blocks

    def block_for(self, entry: int) -> StepBlock:
        """The block for a value that the user saves now."""
        open_block = self.inference or self.train
        return open_block or self._between_steps.block_for(entry, self._publish_following)

    def _open(self, mode: str, batch: int) -> StepBlock:
        if self.who is None:
            self.start()
        self._publish_following()
        block = None
        if mode == "train":
            # Values that were saved before the first step are part of it.
            block, self._between_steps.block = self._between_steps.block, None
            if self.exit_handler:
                self.exit_handler.clear_reason()
        if block is None:
            capacity = self._rows_needed.get(mode, USUAL_ROWS)
            block = StepBlock(mode, self.step, batch, frozenset(), capacity)
        block.step = self.step
        block.serial = self.counter.next_serial()
        self._configure(block)
        return block

    def _configure(self, block: StepBlock) -> None:
        """Set what to record in a new block, and tell the profiler and the listeners of it."""
        block.collections = self.capture.due(block.index)
        if threading.get_ident() == self.heartbeat.thread:  # not from inside a TensorFlow graph
            self.profiler.block_begins(self.framework, block.mode, block.step, block.batch)
        with self.error_guard("beginning a step"):
            self.tensors.want(block)
            for action in self.on_begin:
                action(block)

    def _publish_following(self) -> None:
        """Send the values that the user has saved since the last step ended."""
        between = self._between_steps
        if between.block and between.last_step:
            block, between.block = between.block, None
            self._publish(block, self._new_timeline(), follows=True)

    def _publish(self, block: StepBlock, timeline: Timeline, follows: bool = False) -> None:
        if not follows:
            self._rows_needed[block.mode] = len(block.entries) + SPARE_ROWS
        timeline.end()
        self.publisher.publish(block, timeline, self.declared_group or self.data_group, follows)

    def _publish_unfinished(self) -> None:
        """Send the step in which the script raised an exception, since it may show why."""
        block, exit_handler = self.train, self.exit_handler
        if block and block.entries and exit_handler and exit_handler.reason()["how"] == "exception":
            self.train = None
            block.signals["unfinished"] = True
            self._publish(block, self.timeline)

    def _report_unmatched(self) -> None:
        for pattern in self.names.unmatched([need.pattern for need in self.capture.tensors]):
            self.note(f"The pattern {pattern!r} matches no tensor so far.", "pattern")

    # Joining the run, and closing

    def start(self, has_trained: bool = False) -> Identity:
        """Join the run if it is time to, and return this process's identity, joined or not.

        The first block calls it. By then the launcher and the script have set the rank up.
        """
        if self.who is None and self._may_join(has_trained):
            on_command = functools.partial(self._on_command, self.gate, self.returns)
            who = self._join(self.names.catalog, self._heartbeat, on_command)
            self.heartbeat.progress()
            if self.state is SessionState.JOINED:
                with self.error_guard("starting the profiler"):
                    self.profiler.start(who)
                self.tracker_runs.look()
            if best_reducer() is numpy_reducer.measure:
                self.note(NO_NUMBA, "cost")
        return self.who or who_am_i()

    def close(self) -> None:
        if not self._begin_closing():
            return
        with self.error_guard("closing"):
            if self.active:
                self._flush()
        with self.error_guard("closing the profiler"):
            self.profiler.close()
        self._disconnect()
        self.on_close.append(self.tensors.close)
        while self.on_close:
            with self.error_guard("closing"):
                self.on_close.pop()()

    def _flush(self) -> None:
        """Send what is still open."""
        for action in self.before_close:
            action()
        self.end_inference()
        self._publish_following()
        self._publish_unfinished()
        if self.sender and self.step:
            self._report_unmatched()

    def after_fork(self) -> None:
        """In a forked child, release the parent's resources, and go silent if it had joined."""
        self.on_close.clear()
        super().after_fork()
        if self.sender:
            self.tensors.after_fork()
            self.profiler.stop_spans()

    # On the sender's thread

    def _heartbeat(self) -> Heartbeat:
        self._saves.send_held()
        return self.heartbeat.read(self.step, self.timeline)

    def _reply(self, reply: Reply) -> None:
        if sender := self.sender:
            sender.reply(reply)

    def _on_command(
        self, gate: StepGate, returns: ReturnAgent, command: RankCommand
    ) -> Reply | None:
        """Take a command from the bus. `gate` and `returns` are those of its attempt.

        This thread must not touch the job's tensors. So it only stores requests, on which the
        training thread acts as the next step begins or ends.
        """
        returns.on_command(command)
        match command:
            case messages.Configure():
                self.capture = command.capture
                self.profiler.request_configured()
            case messages.PrepareStop():
                return Reply(promise=gate.promise())
            case messages.StopAt():
                gate.commit(command.step, command.reason)
                if self.exit_handler and self.exit_handler.stopped_exit:
                    self.exit_handler.stopped_exit.grace = command.grace
            case messages.SendTensor():
                self.tensors.ask(command)
            case messages.SendBatch():
                self.tensors.send_batch(command)
            case messages.ReadAll():
                self.budget.read_all(command.step, command.steps)
            case messages.StartProfile():
                with self.error_guard("taking a request for a profile"):
                    self.profiler.request(command.window, command.request, command.automatic)
        return None


class _TimedGuard(ErrorGuard):
    """An error guard that also counts the time inside it as the monitor's."""

    _session: Recorder

    def __enter__(self) -> None:
        self._has_started = self._session.own_time.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        try:
            return error is not None and super().__exit__(kind, error, trace)
        finally:
            if self._has_started:
                self._session.own_time.stop()
