"""The merge actor as the other actors see it, and the handle through which they call it."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from ...store.write.shard_writer import Share
from ...store.write.writer import Recovered
from ..actors import Crew, LocalCrew, Ticket
from ..coordinator import Commit, Hub
from ..rule_workers import Assignment, Results
from ..server import Server
from ..settings import BusSettings
from ..shard_manager import ShardLost
from ..stream.buffer import Page

START_SECONDS = 2.0
"""How long one call waits for the writer to start the hub."""


class MergeActor:
    """It is empty until the writer hands it what the store holds, and again after a crash,
    its own or a shard's."""

    def __init__(self, settings: BusSettings, crew: Crew | None = None) -> None:
        self._settings = settings
        self._crew = crew or LocalCrew(settings)
        self._hub: Hub | None = None
        self._server: Server | None = None
        self._last_losses: deque[str] = deque(maxlen=2)
        """Why the last epochs ended."""

    async def epoch(self, wait: float = 0.0) -> str | None:
        deadline = asyncio.get_running_loop().time() + wait
        while self._hub is None and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.02)
        return self._hub.epoch if self._hub else None

    async def start(self, recovered: Recovered) -> str:
        if self._hub is None:
            hub = Hub(self._settings, recovered, self._crew, self._end_the_epoch)
            if recovered.position > hub.run.origin:
                hub.sequencer.event("recovered", {})
            if len(self._last_losses) == 2 and len(set(self._last_losses)) == 1:
                hub.sequencer.fault("running a shard", f"again, {self._last_losses[0]}")
            self._server = await Server(hub).start()
            self._hub = hub
            if hub.run.open:
                hub.fleet.start_those_asked_for()
        return self._hub.epoch

    async def in_epoch(self, epoch: str, method: str, *arguments: Any) -> tuple[bool, Any]:
        """Whether that is still the epoch and, if so, what one of the methods below returns."""
        if self._hub is None or self._hub.epoch != epoch:
            return False, None
        try:
            return True, await getattr(self, f"_{method}")(self._hub, *arguments)
        except ShardLost:
            return False, None

    async def close(self) -> None:
        self._end_the_epoch()

    def _end_the_epoch(self, why: str = "") -> None:
        if why:
            self._last_losses.append(why)
        if self._hub and self._server:
            self._server.close()
            self._hub.fleet.dismiss()
        self._hub = self._server = None

    async def _attach(self, hub: Hub, lane: str, is_new: bool) -> Assignment | None:
        return hub.lanes.attach(lane, is_new)

    async def _report_held_up(self, hub: Hub, lane: str, problem: str) -> bool:
        return hub.lanes.hold_up(lane, problem)

    async def _exchange(self, hub: Hub, results: Results) -> Page | Ticket:
        return await hub.exchange(results)

    async def _next_commit(
        self, hub: Hub, stored: int, members: int, linger: float
    ) -> Commit | str:
        return await hub.next_commit(stored, members, linger)

    async def _seal(self, hub: Hub, shares: list[Share]) -> dict[str, str] | str | None:
        return await hub.fleet.seal(shares)

    async def _report_writing(self, hub: Hub, problem: str | None) -> None:
        hub.progress.writing_fails = problem is not None
        if problem is None:
            hub.sequencer.event("fault", {"where": "writing", "over": True})
        else:
            hub.sequencer.fault("writing", problem)

    async def _report_fault(self, hub: Hub, where: str, problem: str) -> None:
        hub.sequencer.fault(where, problem)

    async def _mark_finished(self, hub: Hub) -> None:
        hub.mark_finished()


class MergeAway(Exception):
    """The merge actor has died, or has begun another epoch. The caller starts over."""


CallMerge = Callable[..., Any]
"""Calls a method of `MergeActor` by name, on Ray or across threads. It may raise `MergeAway`."""


class MergeHandle:
    """Calls the merge actor within one epoch. Every method may raise `MergeAway`."""

    def __init__(self, call: CallMerge, epoch: str) -> None:
        self._call = call
        self._epoch = epoch

    @classmethod
    def starting(cls, call: CallMerge, recover: Callable[[], Recovered]) -> MergeHandle:
        """For the writer, which starts a hub if there is none."""
        return cls(call, call("epoch") or call("start", recover()))

    @classmethod
    def once_started(cls, call: CallMerge) -> MergeHandle:
        epoch = call("epoch", START_SECONDS)
        if epoch is None:
            raise MergeAway
        return cls(call, epoch)

    def attach(self, lane: str, is_new: bool) -> Assignment | None:
        return self._in_epoch("attach", lane, is_new)

    def report_held_up(self, lane: str, problem: str) -> bool:
        """Whether that is news."""
        return self._in_epoch("report_held_up", lane, problem)

    def exchange(self, results: Results) -> Page | Ticket:
        return self._in_epoch("exchange", results)

    def next_commit(self, stored: int, members: int, linger: float) -> Commit:
        return _unless_a_problem(self._in_epoch("next_commit", stored, members, linger))

    def seal(self, shares: list[Share]) -> dict[str, str] | None:
        return _unless_a_problem(self._in_epoch("seal", shares))

    def report_writing(self, problem: str | None) -> None:
        """None says that the store works again."""
        self._in_epoch("report_writing", problem)

    def report_fault(self, where: str, problem: str) -> None:
        self._in_epoch("report_fault", where, problem)

    def mark_finished(self) -> None:
        self._in_epoch("mark_finished")

    def _in_epoch(self, method: str, *arguments: Any) -> Any:
        current, result = self._call("in_epoch", self._epoch, method, *arguments)
        if not current:
            raise MergeAway
        return result


def _unless_a_problem(result: Any) -> Any:
    """A shard's trouble with the store comes as a text, since Ray would wrap an exception."""
    if isinstance(result, str):
        raise OSError(result)
    return result
