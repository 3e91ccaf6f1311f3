"""Merges the ranks' frames into one stream of records: frames and the time go in, records come out.

Steps come from the shards as bundles, and all else as single frames. What becomes of each:

    a tensor or an event           a record, at once
    an excluded tensor             nothing, but its number counts as taken
    a step that is still open      it waits, and is in the "main" part when the step closes
    values that follow that step   they wait, and are a "follow" record after the main part
    either, once it has closed     a "late" part or a "follow" record, at once

`watermark` decides when a step closes. The shards drop frames that come twice.

Invariants:
- `delta` describes the records returned so far and nothing else. A machine restored from it, and
  offered every frame that its `Member`s don't have, carries on with no loss and no repeat.
- A frame for a closed step never reopens it.
- Deadlines run on a clock that stands still while the machine itself is not being run.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from ...events.records import Event, Record, StepKey, StepRecord
from ...events.serialization import from_builtins, to_builtins
from ...protocol.frames import EventFrame, Frame, StepFrame, TensorFrame
from ...protocol.messages import Identity
from ...store.commit_metadata import MergeDelta
from .bundles import Bundle, MergedStep, StepHeader
from .members import Member, Membership
from .watermark import AttemptWatermarks, Mark

MAX_TICK_SECONDS = 2.0
"""A longer pause between two calls of `advance` counts as this long."""
SPARED_STEPS = 2
"""The newest steps are exempt from limits on memory: ranks that keep pace have this many open."""

Merged = Record | MergedStep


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

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        saved: _MergeState = from_builtins(state or {}, _MergeState)
        self.members: dict[str, Member] = {}
        """By incarnation."""
        self._attempts = [AttemptWatermarks(each.world, each.closed) for each in saved.attempts]
        self._memberships = [Membership(each.world) for each in self._attempts]
        self.changes = 0
        """It rises whenever the state that `delta` describes may have changed."""
        self.membership_changes = 0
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
        """The latest attempt's ranks that are running, or that have not joined yet."""
        world = self._attempts[-1].world if self._attempts else 0
        ended = {rank for rank, member in self.ranks().items() if member.ended is not None}
        return set(range(world)) - ended

    def delta(self, known: int) -> MergeDelta:
        """An update for a stored copy of its state, which has `known` members."""
        members = list(self.members.values())
        attempts = [_SavedAttempt(each.world, each.closed()) for each in self._attempts]
        return MergeDelta(
            attempts=to_builtins(attempts),
            known=known,
            joined=to_builtins([[each.identity, each.attempt] for each in members[known:]]),
            through=[each.through for each in members],
            beyond={at: sorted(each.beyond) for at, each in enumerate(members) if each.beyond},
            ended={at: each.ended for at, each in enumerate(members) if each.ended is not None},
            offered=[each.offered for each in members],
        )

    def begin_attempt(self, number: int) -> None:
        """Make this the latest attempt, unless it has begun. Its first rank gives it a world size.

        A launch does so, since it is an attempt even if none of its processes becomes a rank.
        """
        while len(self._attempts) <= number:
            self._add_attempt(world=0)

    def join(self, who: Identity, connected: Container[str] = ()) -> list[Merged]:
        """Give a process its attempt. Raises `RankConflict` if a live process has its rank."""
        if who.incarnation in self.members:
            return []
        if who.role != "rank":
            self._admit(Member(who, self.attempt))
            return []
        if self._attempts and not self._attempts[-1].world:
            del self._attempts[-1], self._memberships[-1]
            self._add_attempt(who.world)
        elif not self._memberships or not self._memberships[-1].has_room_for(who, connected):
            self._add_attempt(who.world)
        self._admit(Member(who, self.attempt))
        data = {"world": who.world, "host": who.host, "pid": who.pid}
        if who.age:
            data["age"] = who.age
        joined = Event(
            kind="join", time=who.started, attempt=self.attempt, rank=who.rank, data=data
        )
        return [joined]

    def offer(self, incarnation: str, frame: Frame) -> list[Merged]:
        """Take any frame but a step's own, which comes in a bundle."""
        member = self.members[incarnation]
        member.offered = max(member.offered, frame.seq)
        self.changes += 1
        if isinstance(frame, StepFrame):
            step = self._attempts[member.attempt].open_step_of(frame, self._clock)
            if step is None:
                return [self._follow(member.attempt, frame)]
            step.follows.append(frame)
            return []
        member.take(frame.seq)
        if isinstance(frame, EventFrame) and frame.kind == "exit":
            return self._exit(member, frame)
        if isinstance(frame, EventFrame):
            return [self._event(member, frame)]
        if isinstance(frame, TensorFrame):
            return [replace(frame.chunk, attempt=member.attempt, rank=member.identity.rank)]
        return []

    def offer_bundles(self, bundles: Iterable[Bundle]) -> list[Merged]:
        """Take steps from a shard. Each rank's steps must come in order, with none left out."""
        records: list[Merged] = []
        attempts = set()
        for bundle in bundles:
            number, mode, step, batch = bundle.key
            members = self._memberships[number].members
            for rank, seq in zip(bundle.ranks, bundle.seqs, strict=True):
                member = members[rank]
                if seq > member.offered:
                    member.offered = seq
            self.changes += 1
            attempts.add(number)
            attempt = self._attempts[number]
            if open_step := attempt.deliver(bundle.ranks, mode, (step, batch), self._clock):
                open_step.bundles.append(bundle)
            else:
                records.append(self._merged([bundle], "late"))
        for number in sorted(attempts):
            records += self._close(number)
        return records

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

    def close_oldest(self) -> list[Merged]:
        """Close an old step without the ranks that it waits for, to free its memory."""
        for number, attempt in enumerate(self._attempts):
            for watermark in attempt.modes.values():
                if len(watermark.open) > SPARED_STEPS:
                    watermark.waiting_for().clear()
                    return self._close(number)
        return []

    def finish(self) -> list[Merged]:
        """Close every step with the frames that it has."""
        records: list[Merged] = []
        for number in range(len(self._attempts)):
            records += self._close(number, force=True)
        return records

    def _add_attempt(self, world: int) -> None:
        self._attempts.append(AttemptWatermarks(world))
        self._memberships.append(Membership(world))
        self.changes += 1
        self.membership_changes += 1

    def _admit(self, member: Member) -> None:
        self.members[member.identity.incarnation] = member
        self.changes += 1
        self.membership_changes += 1
        if not member.is_rank:
            return
        self._memberships[member.attempt].add(member)
        # A rank that ended with frames in open steps is waited for until it has resent them.
        if member.ended is not None and member.through >= member.offered:
            self._attempts[member.attempt].end(member.identity.rank)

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
            records.append(self._merged(step.bundles, "main"))
            records += [self._follow(attempt, frame) for frame in step.follows]
        return records

    def _merged(self, bundles: list[Bundle], part: Literal["main", "late"]) -> MergedStep:
        key = bundles[0].key
        membership = self._memberships[key.attempt]
        for bundle in bundles:
            for rank, seq in zip(bundle.ranks, bundle.seqs, strict=True):
                membership.members[rank].take(seq)
        self.changes += 1
        header = StepHeader(key, max(bundle.time for bundle in bundles), membership.world, part)
        return MergedStep(header, sorted(bundles, key=lambda bundle: bundle.ranks[0]))

    def _follow(self, attempt: int, frame: StepFrame) -> StepRecord:
        membership, report = self._memberships[attempt], frame.report
        membership.members[report.rank].take(frame.seq)
        self.changes += 1
        key = StepKey(attempt, frame.mode, frame.step, frame.batch)
        header = StepHeader(key, report.start + report.duration, membership.world, "follow")
        return header.record([frame])
