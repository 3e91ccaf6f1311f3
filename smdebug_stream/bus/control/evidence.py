"""Collects an alert's evidence: every tensor's statistics, batches, a full tensor, or profiles."""

from __future__ import annotations

from collections import Counter, OrderedDict
from dataclasses import replace

from ...events.records import Alert, StepKey, TensorChunk
from ...events.roles import with_role
from ...protocol.messages import ReadAll, SendBatch, SendTensor, StartProfile
from ...protocol.profiling import Window
from ...rules.runner import RunnerMonitor
from ..ingest.peers import PeerRegistry
from ..merge.machine import Merge
from ..stream import Sequencer

OFFERED_BYTES = 256 << 20
CHUNK_OVERHEAD = 1024
"""About what a chunk takes in memory beside its data."""
MAX_RANKS_ASKED = 4
PROFILED_STEPS = 10

COMMAND_SECONDS = 0.2
"""Time allowed for a command to reach the ranks."""
SPARE_STEPS = 2

READ_ALL_STEPS = 64
MAX_READ_ALL_SPACING = 32 * READ_ALL_STEPS
"""So a rule that never stops asking has every tensor read in 3% of the steps."""


class ReadAllSchedule:
    """Decides which requests to read every tensor are granted, in one attempt.

    Each rule backs off exponentially, so that an alert that flaps can't cancel the ranks' budget.
    A rule that has been quiet for long starts afresh.
    """

    def __init__(self, attempt: int) -> None:
        self.attempt = attempt
        self._granted: dict[str, tuple[int, int]] = {}
        """By rule, the step of its last grant, and how many steps must pass until its next."""

    def grant(self, rule: str, step: int) -> bool:
        last, spacing = self._granted.get(rule, (step, 0))
        if step < last + spacing:
            return False
        if not spacing or step > last + spacing + MAX_READ_ALL_SPACING:
            spacing = READ_ALL_STEPS
        self._granted[rule] = step, min(2 * spacing, MAX_READ_ALL_SPACING)
        return True


class Evidence:
    """Asks the ranks for an alert's evidence, and caches the batches that they send unasked."""

    def __init__(self, sequencer: Sequencer, merge: Merge, peers: PeerRegistry) -> None:
        self._sequencer = sequencer
        self._merge = merge
        self._peers = peers
        self._offers: OrderedDict[tuple[StepKey, int], list[TensorChunk]] = OrderedDict()
        """Batches that looked suspect to their own rank, by step and rank, oldest first."""
        self._offered_bytes = 0
        self._steps_at_last_tick: Counter[str] = Counter()
        self._steps_a_second: Counter[str] = Counter()
        """By role."""
        self._schedule = ReadAllSchedule(merge.attempt)

    def cache(self, chunk: TensorChunk) -> None:
        """Keep a chunk of a batch that a rank sent unasked, in case an alert asks for it."""
        self._offers.setdefault((chunk.key, chunk.rank), []).append(chunk)
        self._offered_bytes += _size(chunk)
        while self._offered_bytes > OFFERED_BYTES:
            _, oldest = self._offers.popitem(last=False)
            self._offered_bytes -= sum(map(_size, oldest))

    def tick(self) -> None:
        steps = self._sequencer.latest_steps.copy()
        self._steps_a_second = steps - self._steps_at_last_tick
        self._steps_at_last_tick = steps

    def request(self, alert: Alert) -> None:
        """Publish what is here already, and ask the ranks for the rest."""
        role = alert.role
        can_ask = alert.attempt == self._merge.roles().get(role)  # or its processes are gone
        is_a_problem = alert.state == "firing" and alert.severity != "info"
        if can_ask and is_a_problem and alert.rule != RunnerMonitor.name:
            self.read_all(alert.rule, role)
        if not alert.saves:
            return
        for rank in _asked(alert, "batch"):
            self._request_batch(alert, rank, can_ask)
        if not can_ask:
            return

        step = self.first_step_all_can_reach(role)
        if alert.tensor:
            for rank in _asked(alert, "tensor"):
                send = SendTensor(alert=alert.id, tensor=alert.tensor, step=step)
                self._peers.tell(rank, send, role)
        window = Window(kind="python", start=step, steps=PROFILED_STEPS)
        for rank in _asked(alert, "profile"):
            start = StartProfile(request=alert.id, automatic=True, window=window)
            self._peers.tell(rank, start, role)

    def read_all(self, rule: str, role: str = "") -> None:
        """Have all ranks read every tensor in the same steps, unless this rule asks too often."""
        if self._schedule.attempt != self._merge.attempt:
            self._schedule = ReadAllSchedule(self._merge.attempt)
        if self._schedule.grant(with_role(role, rule), self._sequencer.latest_steps[role]):
            command = ReadAll(step=self.first_step_all_can_reach(role), steps=READ_ALL_STEPS)
            self._peers.tell_all(command, role)

    def _request_batch(self, alert: Alert, rank: int, can_ask: bool) -> None:
        key = StepKey(alert.attempt, alert.mode, alert.step, alert.batch, alert.role)
        if offered := self._offers.get((key, rank)):
            self._sequencer.publish(*(replace(chunk, alert=alert.id) for chunk in offered))
        elif can_ask:
            command = SendBatch(alert=alert.id, mode=key.mode, step=key.step, batch=key.batch)
            self._peers.tell(rank, command, alert.role)

    def first_step_all_can_reach(self, role: str = "") -> int:
        """A step that no rank will have begun when the command arrives, so that all record it."""
        furthest = max(self._sequencer.latest_steps[role], self._peers.furthest_step(role))
        steps_meanwhile = int(self._steps_a_second[role] * COMMAND_SECONDS)
        return furthest + steps_meanwhile + SPARE_STEPS


def _asked(alert: Alert, what: str) -> list[int]:
    return alert.saves.get(what, [])[:MAX_RANKS_ASKED]


def _size(chunk: TensorChunk) -> int:
    return len(chunk.data) + CHUNK_OVERHEAD
