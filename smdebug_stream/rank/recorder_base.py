"""Builds the recorder's components, and takes them from joining a run to closing.

| Component | Its job |
|---|---|
| `session` | This process's identity, its sender, and its exit event |
| `counter` | The numbers of steps and batches |
| `names` | The catalog of tensors |
| `publisher`, `tensors` | Sending a block's statistics, and its full tensors |
| `profiler` | Spans, system samples and detailed profiles |
| `heartbeat`, `gate` | What a heartbeat says, and at which step the rank stops |
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..events.ranks import to_label
from ..protocol import messages
from ..protocol.capture import Capture
from ..protocol.link import Link
from ..protocol.messages import Heartbeat, Identity, RankCommand, Reply
from . import patching
from .full_tensors import FullTensors
from .kernels import best_reducer, numpy_reducer
from .lifecycle import ray_actors
from .lifecycle.heartbeat import HeartbeatSource
from .lifecycle.identity import who_am_i
from .lifecycle.session import Session, SessionState
from .lifecycle.stopping import StopGate
from .notes import Notes
from .profiler.rank_profiler import Profiler
from .publisher import Publisher
from .step.process_stats import time_checkpoints
from .step.step_counter import StepCounter
from .step.tensor_names import Names
from .transport.sender import Sender

NO_NUMBA = "Numba is missing, so CPU statistics cost several times more: add the `fast` extra."


class RecorderBase:
    """The half of `Recorder` that owns its components and their life cycle, and knows no steps."""

    def __init__(self, link: Link) -> None:
        self.counter = StepCounter(on_new_optimizer=lambda: self.emit("new_optimizer", {}))
        self.session = Session(link, self.counter, self.close, self._close_at_once)
        self.emit: Callable[[str, dict[str, Any]], None] = self.session.emit
        self._notes = Notes(self.emit)
        self.note = self._notes.note
        self.fault = self._notes.fault
        self.error_guard = self._notes.error_guard

        self.names = Names(link.capture.exclude)
        self.heartbeat = HeartbeatSource()
        self.gate = StopGate()
        self.tensors = FullTensors(self.session, self._notes, self.names)
        self.publisher = Publisher(
            self.session, self.heartbeat, self.tensors, self.names.loss, self._notes
        )
        self.profiler = Profiler(link, link.capture.profile, lambda: self.step, self._notes)

        self.before_publish = self.publisher.before_publish
        self.before_close: list[Callable[[], None]] = []
        """Called in order, while things can still be sent."""
        self.on_close: list[Callable[[], None]] = []
        """Called after the sender has closed, in reverse order."""
        self.data_group = ""
        """The data-parallel group that the adapter has learnt of."""
        self.location = ""
        """Where the run is stored, if this process has started or joined it by its folder."""
        self.is_superseded = False
        """Whether it was closed only to let another folder's run record: see `process.py`."""
        self.goes_on = False
        """Whether it resumes a run that was superseded."""
        self._declared_group = ""
        self._is_closing = False
        patching.report_missing(self.note)
        time_checkpoints()
        if "ray" in sys.modules:
            actor = ray_actors.RayActorExit(self.session, self.heartbeat)
            self.before_publish.append(lambda _: actor.remove_exit_event())
            self.on_close.append(actor.close)

    @property
    def active(self) -> bool:
        """Whether anything should be recorded."""
        return self.session.active

    @property
    def capture(self) -> Capture:
        return self.session.capture

    @property
    def sender(self) -> Sender | None:
        return self.session.sender

    @property
    def who(self) -> Identity | None:
        """None until the process has joined the run."""
        return self.session.who

    @property
    def world(self) -> int:
        return (self.session.who or who_am_i()).world

    @property
    def step(self) -> int:
        """The training step that is under way, or comes next."""
        return self.counter.step

    @property
    def declared_group(self) -> str:
        """The data-parallel group that the user has declared."""
        if not self._declared_group and self.capture.data_parallel:
            return to_label(range(self.world))
        return self._declared_group

    def declare_group(self, ranks: Iterable[int]) -> None:
        self._declared_group = to_label(ranks)

    def start(self, has_trained: bool = False) -> Identity:
        """Join the run if it is time to, and return this process's identity, joined or not.

        The first block calls it. By then the launcher and the script have set the rank up.
        """
        session = self.session
        if session.who is None and session.may_join(has_trained):
            self._join()
        return session.who or who_am_i()

    def _join(self) -> None:
        commands = CommandHandler(
            self.session, self._notes, self.gate, self.publisher, self.tensors, self.profiler
        )
        who = self.session.join(self.names.catalog, self._heartbeat, commands.handle)
        self.heartbeat.progress()
        if self.session.state is SessionState.JOINED:
            with self.error_guard("starting the profiler"):
                self.profiler.start(who)
        if best_reducer() is numpy_reducer.measure:
            self.note(NO_NUMBA, "cost")

    def _leave_attempt(self) -> None:
        """Leave the attempt, and drop the requests that the bus made during it."""
        self.profiler.close_windows()
        self.session.leave(self.heartbeat.phase)
        self.tensors.close()
        self.gate = StopGate()
        self.data_group = ""

    def _heartbeat(self) -> Heartbeat:
        """Called on the sender's thread."""
        return self.heartbeat.read(self.step)

    def close(self) -> None:
        if self._is_closing or self.session.is_inherited:
            return
        self._is_closing = True
        with self.error_guard("closing"):
            if self.active:
                self._finish()
        with self.error_guard("closing the profiler"):
            self.profiler.close()
        self.session.close(self.heartbeat.phase)
        with self.error_guard("closing"):
            self.tensors.close()
        while self.on_close:
            with self.error_guard("closing"):
                self.on_close.pop()()

    def _close_at_once(self) -> None:
        """Close, sending only what is queued: the script may be exiting from a stuck framework."""
        if not self._is_closing and not self.session.is_inherited:
            self._is_closing = True
            self.session.close(self.heartbeat.phase)

    def _finish(self) -> None:
        """Send what is still open."""
        for action in self.before_close:
            action()

    def forget(self) -> None:
        """Let go of the parent's resources after a fork.

        If the parent had joined the run, the child records nothing.
        """
        self.on_close.clear()
        self.session.forget()
        if self.sender:
            self.tensors.forget()
            self.profiler.forget()


@dataclass
class CommandHandler:
    """Carries out the commands that the bus sends to a rank.

    It runs on the sender's thread, so it touches none of the job's tensors. It only stores
    requests, on which the training thread acts as the next step begins or ends.
    """

    session: Session
    notes: Notes
    gate: StopGate
    publisher: Publisher
    tensors: FullTensors
    profiler: Profiler

    def handle(self, command: RankCommand) -> Reply | None:
        match command:
            case messages.Configure():
                self.session.capture = command.capture
                self.profiler.configure(command.capture.profile)
            case messages.PromiseStep():
                return Reply(promise=self.gate.promise())
            case messages.StopAt():
                self.gate.commit(command.step, command.reason)
                if (exit_handler := self.session.exit_handler) and exit_handler.stopped_exit:
                    exit_handler.stopped_exit.grace = command.grace
            case messages.SendTensor():
                self.tensors.ask(command)
            case messages.SendBatch():
                self.publisher.send_batch(command)
            case messages.StartProfile():
                with self.notes.error_guard("taking a request for a profile"):
                    self.profiler.request(command.window, command.request, command.automatic)
        return None
