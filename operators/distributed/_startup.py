"""Judges a job in which some ranks have not come to their first forward pass, for `hang`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

from smdebug_stream import Operator

from ._waiting import MIN_SECONDS, TIMEOUT_MARGIN, Standstill, is_left_to_wait, own_line

MAX_STACKS = 20
RENDEZVOUS = {"init_process_group", "hvd.init"}

StartupData = dict[str, Any]
"""The data of a process's latest `startup` event, with its `rank` and `time`."""


@dataclass
class RankPlace:
    """Where a rank is, whether it has joined the run or not."""

    rank: int
    idle: float
    """Seconds for which it has done no work."""
    line: str
    stack: list[str]
    waits_in: str = ""
    waited: float = 0.0
    timeout: float = 0.0


class StalledStart:
    """A snapshot of a starting job: which ranks wait, which hold them up, and which are unseen."""

    def __init__(
        self,
        reports: Iterable[StartupData],
        joined: Standstill,
        world: int,
        silent_hosts: Collection[str],
        now: float,
    ) -> None:
        """`joined` has the ranks that have joined, and `world` is theirs, or 0."""
        self._joined = joined
        self._ended = set(joined.left)
        self._hosts: dict[int, str] = {}
        """The silent hosts, by rank."""
        self._places = {rank: _place_of_joined(rank, joined, now) for rank in joined.beats}
        self._trains = bool(joined.beats)
        self._others: list[RankPlace] = []
        """Processes that can't say which rank they are."""
        for report in sorted(reports, key=lambda each: (not each.get("world"), -each["time"])):
            rank = report["rank"]
            if report.get("gone"):
                self._ended.add(rank)
            elif report["host"] in silent_hosts:
                self._hosts[rank] = report["host"]
            elif now - report["time"] > report["valid_for"]:
                continue
            elif rank not in self._places:
                self._places[rank] = _place_of_starting(report, now)
                self._trains |= report["trains"]
                world = max(world, report["world"])
            elif not report["world"]:
                self._others.append(_place_of_starting(report, now))
        places = [place for _, place in sorted(self._places.items())]
        self.waiting = [place for place in places if place.waits_in]
        self.stuck = [place for place in places if not place.waits_in]
        self.unseen = sorted(set(range(world)) - self._places.keys()) if self.waiting else []

    def hangs(self, slow_seconds: float) -> bool:
        """Whether those that hold the job up have done no work for too long.

        Of a rank that is not seen that can't be told, unless it has ended. It is reported when the
        others' timeout is about to end the job.
        """
        if not self._trains or any(is_left_to_wait(each.stack) for each in self._places.values()):
            return False
        waited = max((place.waited for place in self.waiting), default=0.0)
        left, timeout = self._first_timeout()
        if abs(left) <= max(TIMEOUT_MARGIN * timeout, MIN_SECONDS):
            return self.idle >= min(waited / 2, slow_seconds)
        if not self.unseen:
            return self.idle >= slow_seconds
        is_known = self._joined.waiting or {*self._ended, *self._hosts}.issuperset(self.unseen)
        return bool(is_known) and min(self.idle, waited) >= slow_seconds

    @property
    def idle(self) -> float:
        """Seconds without work. A rank that waits may spin, so its use of the CPU says nothing."""
        holding_up = [*self.stuck, *self._others] or ([] if self.unseen else self.waiting)
        return min((place.idle for place in holding_up), default=inf)

    @property
    def blamed(self) -> list[int]:
        stuck = [place.rank for place in self.stuck]
        all_alike = not self.waiting and len(stuck) > 1 and len(self.stacks()) == 1
        return [] if all_alike else self.unseen or stuck

    @property
    def silent_hosts(self) -> list[str]:
        return sorted({self._hosts[rank] for rank in self.unseen if rank in self._hosts})

    @property
    def cause(self) -> str:
        """As in the alert's evidence. Ranks that all wait, in different calls, can never meet."""
        calls = {place.waits_in for place in self.waiting}
        is_mismatch = len(calls) > 1 and not (self.stuck or self.unseen or calls & RENDEZVOUS)
        return "host" if self.silent_hosts else "collectives" if is_mismatch else "stuck"

    def stacks(self) -> list[dict[str, Any]]:
        """Each stack once, with the ranks that have it. Those that don't wait come first."""
        ranks: dict[tuple[str, ...], list[int]] = {}
        for place in [*self.stuck, *self.waiting]:
            ranks.setdefault(tuple(place.stack), []).append(place.rank)
        return [{"ranks": ranks[stack], "stack": stack} for stack in ranks][:MAX_STACKS]

    def in_words(self) -> tuple[str, str, str]:
        """The verdict, the numbers and the advice."""
        who = Operator.name_ranks(self.blamed) if self.blamed else "every rank"
        has = "have" if len(self.blamed) > 1 else "has"
        numbers = [] if self.unseen else [f"no use of CPU or I/O for {self.idle:.0f} s"]
        if self.waiting:
            first = self.waiting[0]
            ranks = [place.rank for place in self.waiting if place.waits_in == first.waits_in]
            call = f"{first.waits_in} at {first.line}" if first.line else first.waits_in
            numbers.append(f"waiting {first.waited:.0f} s in {call}: {Operator.name_ranks(ranks)}")
        if (left := self._first_timeout()[0]) < inf:
            numbers.append(f"it times out in {max(left, 0):,.0f} s")
        if self.unseen and self._ended.issuperset(self.unseen):
            verdict, advice = f"{who} {has} ended", "See its output."
        elif self.unseen:
            verdict = f"{who} {has} not joined"
            advice = "No such process was seen. Check that every host has started its part."
        elif self.stuck:
            verdict = f"{who} {has} not joined" if self.waiting else f"{who} {has} stopped"
            advice = f"It is at {self.stuck[0].line}."
        elif self.cause == "collectives":
            calls = sorted({place.waits_in for place in self.waiting})
            verdict = f"the ranks wait in different calls: {', '.join(calls)}"
            advice = "All ranks must make the same collectives, in the same order."
        else:
            verdict = f"every rank waits in {self.waiting[0].waits_in}"
            advice = "All ranks wait: look for collectives that don't match, or a broken network."
        return verdict, "; ".join(numbers), advice

    def _first_timeout(self) -> tuple[float, float]:
        """The seconds left of the timeout that comes first, and all of it."""
        timed = [place for place in self.waiting if place.timeout]
        return min(((each.timeout - each.waited, each.timeout) for each in timed), default=(inf, 0))


def _place_of_starting(report: Mapping[str, Any], now: float) -> RankPlace:
    return RankPlace(
        report["rank"],
        report["idle"],
        report["line"],
        report["stack"],
        waits_in=report["waits_in"],
        waited=report["unchanged"] + now - report["time"],
        timeout=report["timeout"],
    )


def _place_of_joined(rank: int, joined: Standstill, now: float) -> RankPlace:
    beat, call = joined.beats[rank], joined.pending.get(rank, {})
    idle = beat["idle"] + now - beat["time"]
    place = RankPlace(rank, idle, call.get("line") or own_line(beat), beat.get("stack", []))
    if rank in joined.waiting:
        place.waits_in, place.timeout = call.get("kind", "the exchange"), call.get("timeout", 0)
        place.waited = idle + place.timeout - call.get("deadline", 0) if place.timeout else idle
    elif joined.is_busy(rank):
        place.idle = 0.0
    return place
