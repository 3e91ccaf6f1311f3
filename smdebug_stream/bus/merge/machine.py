"""Merges the ranks' frames into one stream of records: frames and the time go in, records come out.

Steps come from the shards as bundles, and all else as single frames. What becomes of each:

    a tensor or an event           a record, at once
    an excluded tensor             nothing, but its number counts as taken
    a step that is still open      it waits, and is in the "main" part when the step closes
    values that follow that step   they wait, and are a "follow" record after the main part
    either, once it has closed     a "late" part or a "follow" record, at once
    a driver's or a generator's    it waits until `aligning` can tell its step

Each role's ranks are merged apart from the others'.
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
from math import inf
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from ...events.records import Event, Record, StepKey, StepRecord
from ...events.roles import MAX_ROLES, main_role
from ...events.serialization import from_builtins, to_builtins
from ...protocol.frames import EventFrame, Frame, StepFrame, TensorFrame
from ...protocol.messages import Identity
from ...store.commit_metadata import MergeDelta
from .aligning import StepEnds, WaitingFrames
from .bundles import Bundle, MergedStep, StepHeader
from .members import GroupKey, JoinRefused, Member, Membership
from .watermark import AttemptWatermarks, Mark

MAX_TICK_SECONDS = 2.0
"""A longer pause between two calls of `advance` counts as this long."""
SPARED_STEPS = 2
"""The newest steps are exempt from limits on memory: ranks that keep pace have this many open."""

Merged = Record | MergedStep


class _SavedGroup(NamedTuple):
    """One group's watermarks, as they are stored."""

    world: int
    closed: dict[str, Mark]
    """By mode, its last closed step."""
    key: GroupKey | None = None
    """Before there were roles, a group's place in the list was its attempt."""


class _MergeState(Struct):
    """The merge's state, as it is stored in the commit metadata."""

    members: list[Member] = []
    attempts: list[_SavedGroup] = []


class _Group:
    """The ranks of one role in one attempt, and how far their steps have come."""

    def __init__(self, key: GroupKey, world: int, closed: dict[str, Mark] | None = None) -> None:
        self.attempt, self.role = key
        self.ranks = Membership(world)
        self.steps = AttemptWatermarks(world, closed)
        self.ends = StepEnds()


class Merge:
    """The state machine that joins all ranks' frames for a step into one record."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        saved: _MergeState = from_builtins(state or {}, _MergeState)
        self.members: dict[str, Member] = {}
        """By incarnation."""
        self.attempt = 0
        """The latest."""
        self.changes = 0
        """It rises whenever the state that `delta` describes may have changed."""
        self.membership_changes = 0
        self._groups: dict[GroupKey, _Group] = {}
        self._latest: dict[str, _Group] = {}
        """By role."""
        self._waiting = WaitingFrames()
        self._clock = 0.0
        self._last_tick: float | None = None
        for place, each in enumerate(saved.attempts):
            self._add_group(each.key or (place, ""), each.world, each.closed)
        for member in saved.members:
            self._admit(member)

    def roles(self) -> dict[str, int]:
        """The job's roles that train, each with its attempt. One may restart without the others."""
        return {
            role: group.attempt
            for role, group in self._latest.items()
            if group.attempt == self.attempt or (role and group.ranks.running())
        }

    def ranks(self, role: str = "") -> dict[int, Member]:
        """The members of a role's latest attempt."""
        return self._latest[role].ranks.members if role in self._latest else {}

    def all_ranks(self) -> list[Member]:
        return [member for role in self.roles() for member in self.ranks(role).values()]

    def ranks_not_ended(self, role: str = "") -> set[int]:
        """A role's ranks that are running, or that have not joined yet."""
        world = self._latest[role].ranks.world if role in self._latest else 0
        ended = {rank for rank, member in self.ranks(role).items() if member.ended is not None}
        return set(range(world)) - ended

    def delta(self, known: int) -> MergeDelta:
        """An update for a stored copy of its state, which has `known` members."""
        members = list(self.members.values())
        groups = [
            _SavedGroup(group.ranks.world, group.steps.closed(), key)
            for key, group in self._groups.items()
        ]
        return MergeDelta(
            attempts=to_builtins(groups),
            known=known,
            joined=to_builtins([[each.identity, each.attempt] for each in members[known:]]),
            through=[each.through for each in members],
            beyond={at: sorted(each.beyond) for at, each in enumerate(members) if each.beyond},
            ended={at: each.ended for at, each in enumerate(members) if each.ended is not None},
            offered=[each.offered for each in members],
        )

    def begin_attempt(self, number: int) -> None:
        """Make this the latest attempt, unless it has begun. It has no ranks until one joins.

        A launch does so, since it is an attempt even if none of its processes becomes a rank.
        """
        if number > self.attempt or not self._groups:
            self._add_group((number, ""), world=0)

    def join(self, who: Identity, connected: Container[str] = ()) -> list[Merged]:
        """Give a process its attempt. Raises `JoinRefused` if a live process has its rank."""
        if who.incarnation in self.members:
            return []
        who = self._with_role_of_its_class(who)
        if who.kind != "rank":
            self._admit(Member(who, self.roles().get(who.role, self.attempt)))
            return []
        if who.role not in self._latest and len(self._latest) >= MAX_ROLES:
            raise JoinRefused(f"a run may have at most {MAX_ROLES} roles")
        self._make_room_for(who, connected)
        self._admit(Member(who, self.attempt))
        data = {"world": who.world, "host": who.host, "pid": who.pid}
        if who.age:
            data["age"] = who.age
        place: dict[str, Any] = {"attempt": self.attempt, "role": who.role, "rank": who.rank}
        return [Event(kind="join", time=who.started, **place, data=data)]

    def offer(self, incarnation: str, frame: Frame) -> list[Merged]:
        """Take any frame but a step's own, which comes in a bundle."""
        member = self.members[incarnation]
        member.offered = max(member.offered, frame.seq)
        self.changes += 1
        if isinstance(frame, StepFrame | EventFrame) and _needs_a_step(member, frame):
            self._waiting.add(member, frame, self._clock)
            return self._align()
        if isinstance(frame, StepFrame):
            group = self._groups[member.group]
            step = group.steps.open_step_of(frame, self._clock)
            if step is None:
                return [self._follow(group, frame)]
            step.follows.append(frame)
            return []
        member.take(frame.seq)
        if isinstance(frame, EventFrame) and frame.kind == "exit":
            return self._exit(member, frame)
        if isinstance(frame, EventFrame):
            return [self._event(member, frame)]
        if isinstance(frame, TensorFrame):
            who = member.identity
            return [replace(frame.chunk, attempt=member.attempt, role=who.role, rank=who.rank)]
        return []

    def offer_bundles(self, bundles: Iterable[Bundle]) -> list[Merged]:
        """Take steps from a shard. Each rank's steps must come in order, with none left out."""
        records: list[Merged] = []
        keys = set()
        for bundle in bundles:
            attempt, mode, step, batch, role = bundle.key
            group = self._groups[attempt, role]
            members = group.ranks.members
            for rank, seq in zip(bundle.ranks, bundle.seqs, strict=True):
                member = members[rank]
                if seq > member.offered:
                    member.offered = seq
            self.changes += 1
            keys.add((attempt, role))
            if open_step := group.steps.deliver(bundle.ranks, mode, (step, batch), self._clock):
                open_step.bundles.append(bundle)
            else:
                records.append(self._merged(group, [bundle], "late"))
        for key in sorted(keys):
            records += self._close(self._groups[key])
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
        for group in self._groups.values():
            group.steps.expire(self._clock, also_the_slow=is_buffer_full)
            records += self._close(group)
        return records + self._align()

    def close_oldest(self) -> list[Merged]:
        """Close an old step without the ranks that it waits for, to free its memory."""
        for group in self._groups.values():
            for watermark in group.steps.modes.values():
                if len(watermark.open) > SPARED_STEPS:
                    watermark.waiting_for().clear()
                    return self._close(group)
        return []

    def finish(self) -> list[Merged]:
        """Close every step with the frames that it has."""
        records: list[Merged] = []
        for group in self._groups.values():
            records += self._close(group, force=True)
        return records + self._align(made_before=inf)

    def _with_role_of_its_class(self, who: Identity) -> Identity:
        """Actors of one class may disagree on whether there are other roles. The first decides."""
        for role in self.roles() if who.actor else ():
            first = next(iter(self.ranks(role).values()), None)
            if first and first.identity.actor == who.actor:
                return msgspec.structs.replace(who, role=role)
        return who

    def _make_room_for(self, who: Identity, connected: Container[str]) -> None:
        """See that the latest attempt has a group that this rank belongs to."""
        attempt = self.attempt
        if (launch := self._groups.get((attempt, ""))) and not launch.ranks.world:
            del self._groups[attempt, ""], self._latest[""]
        if own := self._groups.get((attempt, who.role)):
            if own.ranks.has_room_for(who, connected):
                return
            attempt += 1
        elif others := [each for each in self._latest.values() if each.attempt == attempt]:
            attempt += all(each.ranks.has_ended_by(who.started) for each in others)
        self._add_group((attempt, who.role), who.world)

    def _add_group(self, key: GroupKey, world: int, closed: dict[str, Mark] | None = None) -> None:
        group = self._groups[key] = self._latest[key[1]] = _Group(key, world, closed)
        self.attempt = max(self.attempt, group.attempt)
        self.changes += 1
        self.membership_changes += 1

    def _admit(self, member: Member) -> None:
        self.members[member.identity.incarnation] = member
        self.changes += 1
        self.membership_changes += 1
        if not member.is_rank:
            return
        group = self._groups[member.group]
        group.ranks.add(member)
        # A rank that ended with frames in open steps is waited for until it has resent them.
        if member.ended is not None and member.through >= member.offered:
            group.steps.end(member.identity.rank)

    def _exit(self, member: Member, frame: EventFrame) -> list[Merged]:
        if not member.is_rank:
            return []
        group = self._groups[member.group]
        group.steps.end(member.identity.rank)
        records = self._close(group)
        if member.ended is None:
            member.ended = frame.time
            group.ranks.note_end(frame.time)
            self.changes += 1
            self.membership_changes += 1
            records.append(self._event(member, frame))
        return records

    def _event(self, member: Member, frame: EventFrame) -> Event:
        event = Event(
            kind=frame.kind, time=frame.time, attempt=self.attempt, step=frame.step, data=frame.data
        )
        if frame.kind == "system":  # it is about the host
            return event
        who = member.identity
        return replace(event, attempt=member.attempt, role=who.role, rank=who.rank)

    def _close(self, group: _Group, force: bool = False) -> list[Merged]:
        records: list[Merged] = []
        for step in group.steps.close(force):
            merged = self._merged(group, step.bundles, "main")
            key, time, _, _ = merged.header
            if key.mode == "train":
                if self._waiting and group is self._main_group():
                    records += self._align(made_before=time)
                group.ends.add(time, key.step)
            records.append(merged)
            records += [self._follow(group, frame) for frame in step.follows]
        return records

    def _merged(
        self, group: _Group, bundles: list[Bundle], part: Literal["main", "late"]
    ) -> MergedStep:
        members = group.ranks.members
        for bundle in bundles:
            for rank, seq in zip(bundle.ranks, bundle.seqs, strict=True):
                members[rank].take(seq)
        self.changes += 1
        time = max(bundle.time for bundle in bundles)
        header = StepHeader(bundles[0].key, time, group.ranks.world, part)
        return MergedStep(header, sorted(bundles, key=lambda bundle: bundle.ranks[0]))

    def _follow(self, group: _Group, frame: StepFrame) -> StepRecord:
        group.ranks.members[frame.report.rank].take(frame.seq)
        self.changes += 1
        return _following(group, frame)

    def _main_group(self) -> _Group | None:
        """That of the main role, once it has trained."""
        roles = self.roles()
        group = self._latest[main_role(roles)] if roles else None
        return group if group and group.ends else None

    def _align(self, made_before: float = -inf) -> list[Merged]:
        """Make records of the frames whose step is known by now: see `aligning`."""
        if not self._waiting:
            return []
        self.changes += 1
        group = self._main_group()
        if group is None:
            self._waiting.acknowledge()
            return []
        records: list[Merged] = []
        for time, _, sender, frame in self._waiting.due(made_before, self._clock):
            sender.take(frame.seq)
            step = group.ends.step_at(time)
            if isinstance(frame, StepFrame):
                batch, report = group.ends.batch_for(step, frame), frame.report._replace(rank=0)
                placed = msgspec.structs.replace(frame, step=step, batch=batch, report=report)
                records.append(_following(group, placed))
            else:
                place: dict[str, Any] = {"attempt": group.attempt, "role": group.role, "step": step}
                records.append(Event(kind=frame.kind, time=time, **place, data=frame.data))
        return records


def _needs_a_step(sender: Member, frame: StepFrame | EventFrame) -> bool:
    return not sender.is_rank and (isinstance(frame, StepFrame) or frame.kind == "weights")


def _following(group: _Group, frame: StepFrame) -> StepRecord:
    key = StepKey(group.attempt, frame.mode, frame.step, frame.batch, group.role)
    time = frame.report.start + frame.report.duration
    return StepHeader(key, time, group.ranks.world, "follow").record([frame])
