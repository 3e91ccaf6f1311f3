"""Turns a finished step's block into frames, and queues them on the sender."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ..events.rows import no_rows
from ..events.signals import NO_SIGNALS
from ..protocol import wire
from ..protocol.messages import Outgoing, StepHead
from .checkpoints.wrappers import take_checkpoint_seconds
from .full_tensors import FullTensors
from .lifecycle.heartbeat import DeviceWork
from .lifecycle.session import Session, SessionState
from .step.block import StepBlock
from .step.phases import HostClock, Timeline
from .step.process_stats import Descheduling, Memory


class Publisher:
    """Completes each finished block with the process's counters and phase times, and sends it."""

    def __init__(self, session: Session, tensors: FullTensors) -> None:
        self.before_publish: list[Callable[[StepBlock], None]] = []
        self._session = session
        self._tensors = tensors
        self._descheduling = Descheduling()
        self._memory = Memory()

    def publish(self, block: StepBlock, timeline: Timeline, group: str, follows: bool) -> None:
        """Send a block. `group` is its data-parallel group, and `follows` is as in `StepHead`.

        After an error, the step is sent with what it has. Without it the job would seem to hang.
        """
        session = self._session
        sender, heartbeat = session.sender, session.heartbeat
        if sender is None or session.state is not SessionState.JOINED:
            return
        for action in self.before_publish:
            with session.error_guard("finishing a step"):
                action(block)
        descheduled = None
        if not follows:
            with session.error_guard("reading the process's counters"):
                descheduled = self._descheduling.take()
                if block.mode == "train":
                    block.signals |= self._memory.read() | take_checkpoint_seconds(heartbeat.thread)
        heartbeat.progress()
        is_on_a_device = not isinstance(timeline.clock, HostClock)
        if is_on_a_device:
            heartbeat.expect(DeviceWork(block.step, block.mode, timeline))
        if block.full or block.batch_copy:
            with session.error_guard("sending whole tensors"):
                self._tensors.publish(block)
        build = functools.partial(self._frames, block, timeline, group, follows, descheduled)
        if block.pending or is_on_a_device:
            sender.put_later(build, lambda: block.ready() and timeline.ready())
        else:  # here and now, since the sender's thread could wait a long time for the GIL
            sender.put(*build())

    def _frames(
        self,
        block: StepBlock,
        timeline: Timeline,
        group: str,
        follows: bool,
        descheduled: float | None,
    ) -> list[Outgoing]:
        rows, skipped, signals = no_rows(), block.skipped, NO_SIGNALS
        frames: list[Outgoing] = []
        with self._session.error_guard("finishing a step's statistics"):
            rows, skipped = block.finish()
            signals = block.finish_signals()
            if block.batch_copy:
                frames += self._tensors.suspect_batch(block, rows)
        cost, times = timeline.cost(), timeline.report()
        head = StepHead(
            mode=block.mode,
            step=block.step,
            batch=block.batch,
            follows=follows,
            samples=block.samples,
            skipped=skipped,
            signals=signals,
            data_group=group,
            descheduled=descheduled,
            cost=cost,
            **times,
            **block.account.settle(cost, times["duration"]),
        )
        return [*frames, Outgoing(head, wire.pack_rows(rows))]
