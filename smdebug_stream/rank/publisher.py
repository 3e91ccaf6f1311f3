"""Turns a finished step's block into frames, and queues them on the sender."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..events.rows import no_rows
from ..events.signals import NO_SIGNALS
from ..events.tensors import OFFERED
from ..protocol import wire
from ..protocol.messages import Outgoing, SendBatch, StepHead
from .full_tensors import BatchRing, FullTensors, SuspectBatches, chunks
from .lifecycle.heartbeat import HeartbeatSource, Work
from .lifecycle.session import Session, SessionState
from .notes import Notes
from .step.block import Block
from .step.phases import HostClock, Timeline
from .step.process_stats import Descheduling, Memory, take_checkpoint_seconds


class Publisher:
    """Completes each finished block with the process's counters and phase times, and sends it."""

    def __init__(
        self,
        session: Session,
        heartbeat: HeartbeatSource,
        tensors: FullTensors,
        loss_entry: int,
        notes: Notes,
    ) -> None:
        self.before_publish: list[Callable[[Block], None]] = []
        self._session = session
        self._error_guard = notes.error_guard
        self._heartbeat = heartbeat
        self._tensors = tensors
        self._ring = BatchRing()
        self._suspects = SuspectBatches(loss_entry)
        self._descheduling = Descheduling()
        self._memory = Memory()

    def publish(self, block: Block, timeline: Timeline, **fields: Any) -> None:
        """Send a block. `fields` are the fields of `StepHead` that it and its timeline lack.

        After an error, the step is sent with what it has. Without it the job would seem to hang.
        """
        sender = self._session.sender
        if sender is None or self._session.state is not SessionState.JOINED:
            return
        for action in self.before_publish:
            with self._error_guard("finishing a step"):
                action(block)
        if not fields.get("follows"):
            with self._error_guard("reading the process's counters"):
                fields["descheduled"] = self._descheduling.take()
                if block.mode == "train":
                    thread = self._heartbeat.thread
                    block.signals |= self._memory.read() | take_checkpoint_seconds(thread)
        self._heartbeat.progress()
        is_on_a_device = not isinstance(timeline.clock, HostClock)
        if is_on_a_device:
            self._heartbeat.expect(Work(block.step, block.mode, timeline))
        with self._error_guard("sending whole tensors"):
            if block.batch_copy:
                self._ring.keep(block.where, block.batch_copy)
            self._tensors.publish(block)
        if block.pending or is_on_a_device:
            build = functools.partial(self._frames, block, timeline, fields)
            sender.put_later(build, lambda: block.ready() and timeline.ready())
        else:  # here and now, since the sender's thread could wait a long time for the GIL
            sender.put(*self._frames(block, timeline, fields))

    def send_batch(self, request: SendBatch) -> None:
        """Send a past step's inputs, which an alert wants. Called on the sender's thread."""
        where = request.mode, request.step, request.batch
        if sender := self._session.sender:
            sender.put_later(lambda: chunks(self._ring.get(where), where, request.alert))

    def _frames(self, block: Block, timeline: Timeline, fields: dict[str, Any]) -> list[Outgoing]:
        rows, skipped, signals = no_rows(), block.skipped, NO_SIGNALS
        frames: list[Outgoing] = []
        with self._error_guard("finishing a step's statistics"):
            rows, skipped = block.finish()
            signals = block.finish_signals()
            if block.batch_copy and self._suspects.should_offer(rows, block.mode == "train"):
                frames += chunks(block.batch_copy, block.where, OFFERED)
        times = timeline.report()
        head = StepHead(
            mode=block.mode,
            step=block.step,
            batch=block.batch,
            samples=block.samples,
            skipped=skipped,
            signals=signals,
            **fields,
            **times,
            **block.account.settle(fields["cost"], times["duration"]),
        )
        return [*frames, Outgoing(head, wire.pack_rows(rows))]
