"""Merges the ranks' frames into one stream of records: frames and the time go in, records come out.

What becomes of a frame:

    a repeat                       nothing
    a tensor or an event           a record, at once
    an excluded tensor             nothing, but its number counts as taken
    a step that is still open      it is held, and is in the "main" record when the step closes
    values that follow that step   they are held, and are a "follow" record after the main one
    either, once it has closed     a "late" or a "follow" record, at once

Where ranks send to shards, their steps come as *bundles*: one step of some of a shard's ranks,
without repeats. Bundles are treated like frames, and come out as `Gathered`.

`watermark` decides when a step closes.

Invariants:
- Each frame goes into at most one record, however often it is offered.
- `state()` describes the records returned so far and nothing else. A machine restored from it,
  and offered again every frame past `Member.through`, carries on with no loss and no repeat.
- A frame for a closed step never reopens it.
- Open steps hold at most `byte_cap` bytes, unless a mode's last two alone are larger.
- Deadlines run on a clock that stands still while the machine itself is not being run.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct

from ...events.records import Event, Record, StepKey, StepRecord
from ...events.shard_steps import ShardStep
from ...protocol import wire
from ...protocol.frames import EventFrame, Frame, StepFrame, TensorFrame
from ...protocol.messages import Identity
from ...store.commit_metadata import MergeDelta
from .members import Member, Membership
from .watermark import AttemptWatermarks, Mark

MAX_TICK_SECONDS = 2.0
"""A longer pause between two calls of `advance` counts as this long."""
BYTE_CAP = 256 << 20
SPARED_STEPS = 2
"""The newest steps are never closed to save memory: ranks that keep pace have this many open."""


class Gathered(NamedTuple):
    """A merged step, or its late part, whose rows are still held by the shards."""

    world: int
    part: Literal["main", "late"]
    bundles: list[ShardStep]


Merged = Record | Gathered


class _SavedAttempt(NamedTuple):
    """One attempt's watermarks, as they are stored."""

    world: int
    closed: dict[str, Mark]
    """By mode, its last closed step."""


class _MergeState(Struct):
    """The merge's state, as it is stored in the commit metadata."""

    members: list[Member] = []
    attempts: list[_SavedAttempt] = []


class Merge:
    """The state machine that joins all ranks' frames for a step into one record."""

    def __init__(self, state: dict[str, Any] | None = None, byte_cap: int = BYTE_CAP) -> None:
        saved: _MergeState = wire.typed(state or {}, _MergeState)
        self.members: dict[str, Member] = {}
        """By incarnation."""
        self._attempts = [AttemptWatermarks(each.world, each.closed) for each in saved.attempts]
        self._memberships = [Membership(each.world) for each in self._attempts]
        self.changes = 0
        """It rises whenever `state()` may have changed."""
        self.membership_changes = 0
        self._held: set[tuple[int, int, int]] = set()
        """The attempt, rank and number of each frame that waits in an open step."""
        self._held_bytes = 0
        self._byte_cap = byte_cap
        self._clock = 0.0
        self._last_tick: float | None = None
        for member in saved.members:
            self._admit(member)

    @property
    def attempt(self) -> int:
        return max(len(self._attempts) - 1, 0)

    def ranks(self) -> dict[int, Member]:
        """The members of the latest attempt."""
        return self._memberships[-1].members if self._memberships else {}

    def ranks_not_ended(self) -> set[int]:
        """Of the latest attempt. Those that have not joined yet are among them."""
        world = self._attempts[-1].world if self._attempts else 0
        ended = {rank for rank, member in self.ranks().items() if member.ended is not None}
        return set(range(world)) - ended

    def state(self) -> dict[str, Any]:
        return self.delta(known=0).applied_to(None)

    def delta(self, known: int) -> MergeDelta:
        """An update for a copy of `state()` that was made when there were `known` members."""
        members = list(self.members.values())
        attempts = [_SavedAttempt(each.world, each.closed()) for each in self._attempts]
        return MergeDelta(
            attempts=wire.untyped(attempts),
            known=known,
            joined=wire.untyped([[each.identity, each.attempt] for each in members[known:]]),
            through=[each.through for each in members],
            beyond={at: sorted(each.beyond) for at, each in enumerate(members) if each.beyond},
            ended={at: each.ended for at, each in enumerate(members) if each.ended is not None},
            offered=[each.offered for each in members],
        )

    def join(self, who: Identity, connected: Container[str] = ()) -> list[Merged]:
        """Give a process its attempt. Raises `RankConflict` if a live process has its rank."""
        if who.incarnation in self.members:
            return []
        if who.role != "rank":
            self._admit(Member(who, self.attempt))
            return []
        if not self._memberships or not self._memberships[-1].has_room_for(who, connected):
            self._attempts.append(AttemptWatermarks(who.world))
            self._memberships.append(Membership(who.world))
        self._admit(Member(who, self.attempt))
        data = {"world": who.world, "host": who.host, "pid": who.pid}
        if who.age:
            data["age"] = who.age
        joined = Event(
            kind="join", time=who.started, attempt=self.attempt, rank=who.rank, data=data
        )
        return [joined]

    def offer(self, incarnation: str, frame: Frame) -> list[Merged]:
        member = self.members[incarnation]
        member.offered = max(member.offered, frame.seq)
        self.changes += 1
        if isinstance(frame, StepFrame):
            return self._step(member, frame)
        is_repeat = member.has(frame.seq)
        member.take(frame.seq)
        if isinstance(frame, EventFrame) and frame.kind == "exit":
            return self._exit(member, frame)  # even a repeat: a restored machine waits for it
        if is_repeat:
            return []
        if isinstance(frame, EventFrame):
            return [self._event(member, frame)]
        if isinstance(frame, TensorFrame):
            return [replace(frame.chunk, attempt=member.attempt, rank=member.identity.rank)]
        return []

    def offer_bundles(self, bundles: Iterable[ShardStep]) -> list[Merged]:
        """Take steps from a shard. Each rank's steps must come in order, with none left out."""
        records: list[Merged] = []
        attempts = set()
        for bundle in bundles:
            number, mode, *mark = bundle.key
            members = self._memberships[number].members
            for rank, seq in zip(bundle.ranks, bundle.seqs, strict=True):
                member = members[rank]
                if seq > member.offered:
                    member.offered = seq
            attempts.add(number)
            attempt = self._attempts[number]
            if step := attempt.deliver(bundle.ranks, mode, (mark[0], mark[1]), self._clock):
                step.bundles.append(bundle)
            else:
                records.append(self._gathered([bundle], "late"))
        for number in sorted(attempts):
            records += self._close(number)
        return records

    def vanish(self, incarnation: str, time: float, data: dict[str, Any]) -> list[Merged]:
        """Note that a process has ended and all its frames were offered. It may lack an exit."""
        exit_frame = EventFrame(seq=0, kind="exit", time=time, data=data)
        return self._exit(self.members[incarnation], exit_frame)

    def advance(self, now: float, is_buffer_full: bool = False) -> list[Merged]:
        """Move the clock, and close the steps whose deadline has passed.

        A step stays in a shard's memory until it closes, so one slow rank could fill that. While
        `is_buffer_full`, a slow rank gets the same deadline as one that has stopped sending.
        """
        if self._last_tick is not None:
            self._clock += min(max(now - self._last_tick, 0.0), MAX_TICK_SECONDS)
        self._last_tick = now
        records: list[Merged] = []
        for number, attempt in enumerate(self._attempts):
            attempt.expire(self._clock, also_the_slow=is_buffer_full)
            records += self._close(number)
        return records

    def finish(self) -> list[Merged]:
        """Close every step with the frames that it has."""
        records: list[Merged] = []
        for number in range(len(self._attempts)):
            records += self._close(number, force=True)
        return records

    def _admit(self, member: Member) -> None:
        self.members[member.identity.incarnation] = member
        self.changes += 1
        self.membership_changes += 1
        if not member.is_rank:
            return
        self._memberships[member.attempt].add(member)
        # One that has ended with frames still held is waited for, until it has sent them again.
        if member.ended is not None and member.through >= member.offered:
            self._attempts[member.attempt].end(member.identity.rank)

    def _step(self, member: Member, frame: StepFrame) -> list[Merged]:
        if not member.is_rank:
            raise ValueError("only a rank may send steps")
        key = member.attempt, member.identity.rank, frame.seq
        if member.has(frame.seq) or key in self._held:
            return []
        records: list[Merged] = []
        if self._attempts[member.attempt].offer(member.identity.rank, frame, self._clock):
            self._held.add(key)
            self._held_bytes += frame.rows.nbytes
        else:
            part: Literal["late", "follow"] = "follow" if frame.follows else "late"
            records.append(self._record(member.attempt, [frame], part))
        records += self._close(member.attempt)
        if self._held_bytes > self._byte_cap:
            records += self._evict()
        return records

    def _exit(self, member: Member, frame: EventFrame) -> list[Merged]:
        if not member.is_rank:
            return []
        self._attempts[member.attempt].end(member.identity.rank)
        records = self._close(member.attempt)
        if member.ended is None:
            member.ended = frame.time
            self._memberships[member.attempt].note_end(frame.time)
            self.changes += 1
            self.membership_changes += 1
            records.append(self._event(member, frame))
        return records

    def _event(self, member: Member, frame: EventFrame) -> Event:
        of_the_host = frame.kind == "system"
        return Event(
            kind=frame.kind,
            time=frame.time,
            attempt=self.attempt if of_the_host else member.attempt,
            rank=None if of_the_host else member.identity.rank,
            step=frame.step,
            data=frame.data,
        )

    def _close(self, attempt: int, force: bool = False) -> list[Merged]:
        records: list[Merged] = []
        for step in self._attempts[attempt].close(force):
            for frame in (*step.frames.values(), *step.follows):
                self._held.discard((attempt, frame.report.rank, frame.seq))
                self._held_bytes -= frame.rows.nbytes
            by_rank = [step.frames[rank] for rank in sorted(step.frames)]
            if step.bundles:
                records.append(self._gathered(step.bundles, "main"))
            else:
                records.append(self._record(attempt, by_rank, "main"))
            records += [self._record(attempt, [frame], "follow") for frame in step.follows]
        return records

    def _evict(self) -> list[Merged]:
        """Close the oldest steps, without the ranks that they wait for, until the rest fits."""
        records: list[Merged] = []
        for number, attempt in enumerate(self._attempts):
            for watermark in attempt.modes.values():
                while self._held_bytes > self._byte_cap and len(watermark.open) > SPARED_STEPS:
                    watermark.waiting_for().clear()
                    records += self._close(number)
        return records

    def _gathered(self, bundles: list[ShardStep], part: Literal["main", "late"]) -> Gathered:
        membership = self._memberships[bundles[0].key.attempt]
        for bundle in bundles:
            for rank, seq in zip(bundle.ranks, bundle.seqs, strict=True):
                membership.members[rank].take(seq)
        self.changes += 1
        return Gathered(membership.world, part, sorted(bundles, key=lambda bundle: bundle.ranks[0]))

    def _record(
        self, attempt: int, frames: list[StepFrame], part: Literal["main", "late", "follow"]
    ) -> StepRecord:
        for frame in frames:
            self._memberships[attempt].members[frame.report.rank].take(frame.seq)
        self.changes += 1
        return StepRecord(
            key=StepKey(attempt, frames[0].mode, frames[0].step, frames[0].batch),
            time=max(frame.report.start + frame.report.duration for frame in frames),
            world=self._attempts[attempt].world,
            part=part,
            reports=[frame.report for frame in frames],
            counts=np.array([len(frame.rows) for frame in frames]),
            rows=np.concatenate([frame.rows for frame in frames]),
        )
