"""The merge actor as the other actors see it, and the handle through which they call it."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from ...store.write.shard_writer import Share
from ...store.write.writer import Recovered
from ..actors import ActorLauncher, ArchiveRequest, LocalActorLauncher
from ..coordinator import Commit, Coordinator
from ..rule_workers import Assignment, WorkerResults
from ..server import Server
from ..settings import BusSettings
from ..shard_manager import ShardLost
from ..stream.buffer import Page

START_SECONDS = 2.0
"""How long one call waits for the writer to start the hub."""


class MergeActor:
    """It is empty until the writer hands it what the store holds, and again after a crash,
    its own or a shard's."""

    def __init__(self, settings: BusSettings, actor_launcher: ActorLauncher | None = None) -> None:
        self._settings = settings
        self._actor_launcher = actor_launcher or LocalActorLauncher(settings)
        self._coordinator: Coordinator | None = None
        self._server: Server | None = None
        self._last_losses: deque[str] = deque(maxlen=2)
        """Why the last epochs ended."""

    async def epoch(self, wait: float = 0.0) -> str | None:
        deadline = asyncio.get_running_loop().time() + wait
        while self._coordinator is None and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.02)
        return self._coordinator.epoch if self._coordinator else None

    async def start(self, recovered: Recovered) -> str:
        if self._coordinator is None:
            coordinator = Coordinator(
                self._settings, recovered, self._actor_launcher, self._end_the_epoch
            )
            if recovered.position > coordinator.run.origin:
                coordinator.sequencer.event("recovered", {})
            if len(self._last_losses) == 2 and len(set(self._last_losses)) == 1:
                coordinator.sequencer.fault("running a shard", f"again, {self._last_losses[0]}")
            self._server = await Server(coordinator).start()
            self._coordinator = coordinator
            if coordinator.run.open:
                coordinator.shard_manager.start_those_asked_for()
        return self._coordinator.epoch

    async def in_epoch(self, epoch: str, method: str, *arguments: Any) -> tuple[bool, Any]:
        """Whether that is still the epoch and, if so, what one of the methods below returns."""
        if self._coordinator is None or self._coordinator.epoch != epoch:
            return False, None
        try:
            return True, await getattr(self, f"_{method}")(self._coordinator, *arguments)
        except ShardLost:
            return False, None

    async def close(self) -> None:
        self._end_the_epoch()

    def _end_the_epoch(self, why: str = "") -> None:
        if why:
            self._last_losses.append(why)
        if self._coordinator and self._server:
            self._server.close()
            self._coordinator.shard_manager.dismiss()
        self._coordinator = self._server = None

    async def _attach(
        self, coordinator: Coordinator, rule_worker: str, is_new: bool
    ) -> Assignment | None:
        return coordinator.rule_workers.attach(rule_worker, is_new)

    async def _report_held_up(
        self, coordinator: Coordinator, rule_worker: str, problem: str
    ) -> bool:
        return coordinator.rule_workers.hold_up(rule_worker, problem)

    async def _exchange(
        self, coordinator: Coordinator, results: WorkerResults
    ) -> Page | ArchiveRequest:
        return await coordinator.exchange(results)

    async def _next_commit(
        self, coordinator: Coordinator, stored: int, members: int, linger: float
    ) -> Commit | str:
        return await coordinator.next_commit(stored, members, linger)

    async def _flush(
        self, coordinator: Coordinator, shares: list[Share]
    ) -> dict[str, str] | str | None:
        return await coordinator.shard_manager.flush(shares)

    async def _report_writing(self, coordinator: Coordinator, problem: str | None) -> None:
        coordinator.progress.writing_fails = problem is not None
        if problem is None:
            coordinator.sequencer.event("fault", {"where": "writing", "over": True})
        else:
            coordinator.sequencer.fault("writing", problem)

    async def _report_fault(self, coordinator: Coordinator, where: str, problem: str) -> None:
        coordinator.sequencer.fault(where, problem)

    async def _mark_finished(self, coordinator: Coordinator) -> None:
        coordinator.mark_finished()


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

    def attach(self, rule_worker: str, is_new: bool) -> Assignment | None:
        return self._in_epoch("attach", rule_worker, is_new)

    def report_held_up(self, rule_worker: str, problem: str) -> bool:
        """Whether that is news."""
        return self._in_epoch("report_held_up", rule_worker, problem)

    def exchange(self, results: WorkerResults) -> Page | ArchiveRequest:
        return self._in_epoch("exchange", results)

    def next_commit(self, stored: int, members: int, linger: float) -> Commit:
        return _unless_a_problem(self._in_epoch("next_commit", stored, members, linger))

    def flush(self, shares: list[Share]) -> dict[str, str] | None:
        return _unless_a_problem(self._in_epoch("flush", shares))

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
