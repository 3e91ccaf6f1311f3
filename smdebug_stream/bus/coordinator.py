"""Joins the parts of the merge actor, for one epoch, and does what concerns several of them.

Recovery rests on one rule: the writer commits prefixes of the stream, each with a ledger of what
had gone into it. A hub that starts is handed the last ledger, and begins a new *epoch*. Ranks then
resend what was not acknowledged, and operator actors go back to their last checkpoint.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from ..events.catalog import Catalog
from ..protocol.commit_metadata import CommitMarker, CommitMetadata, MergeDelta, Piece
from ..protocol.messages import FinishRun, Welcome
from ..store.write.writer import Recovered
from .actors import ActorLauncher, ArchiveRequest
from .control.evidence import Evidence
from .control.followers import Followers
from .control.progress import BusProgress
from .control.stop_round import StopRound
from .ingest.acknowledgements import Acknowledgements
from .ingest.peers import Peers
from .lifecycle import Lifecycle, Stage
from .local_ingest import LocalSink
from .merge.machine import Merge
from .pages import Pages
from .rule_workers import RuleWorkers, WorkerResults
from .settings import BusSettings
from .shard_manager import ShardManager
from .stream.buffer import Page, Stream
from .stream.sequencer import Sequencer

COMMIT_BYTES = 16 << 20
"""The writer is not kept waiting once this much is ready for it."""


class Commit(NamedTuple):
    messages: list[bytes]
    last: int
    """The position after them."""
    metadata: CommitMetadata
    news: MergeDelta | None
    pieces: list[Piece]


class Coordinator:
    def __init__(
        self,
        settings: BusSettings,
        recovered: Recovered,
        actor_launcher: ActorLauncher,
        on_lost: Callable[[str], None],
    ) -> None:
        """`on_lost` is told when a shard has failed, and must end the epoch."""
        self.settings = settings
        self.actor_launcher = actor_launcher
        self.epoch = os.urandom(6).hex()
        self.run = Lifecycle(recovered.metadata)
        self.stream = Stream(recovered.position)
        self.pages = Pages(self.stream, actor_launcher)
        self.merge = Merge(recovered.metadata.merge)
        self.sequencer = Sequencer(self.stream, self.merge, Catalog(recovered.catalog), self.run)
        self.peers = Peers(self.merge)
        self.followers = Followers(settings.launch)
        self.evidence = Evidence(self.sequencer, self.merge, self.peers)
        self.stop_round = StopRound(self.peers.tell, self.sequencer.event)
        self.rule_workers = RuleWorkers(
            settings,
            recovered,
            self.run,
            self.stream,
            self.pages,
            self.sequencer,
            self.evidence.request,
        )
        self.progress = BusProgress()
        self._acks = Acknowledgements(self.merge, self.peers, recovered.position)
        self.sink = LocalSink(
            run=self.run,
            stream=self.stream,
            merge=self.merge,
            sequencer=self.sequencer,
            peers=self.peers,
            acks=self._acks,
            evidence=self.evidence,
            stop_round=self.stop_round,
            progress=self.progress,
            welcome=self.welcome,
        )
        self.shard_manager = ShardManager(
            settings, actor_launcher, self.epoch, self.sink, self.peers, self.sequencer, on_lost
        )
        self.shard_manager.can_take = lambda: not self.stream.congested
        self._ticks_since_end = 0
        self._committing = asyncio.Lock()
        self._news_given = self.merge.changes, recovered.position
        """The merge's state that the writer was last given, and the position that stores it."""

    def welcome(self, **more: Any) -> Welcome:
        capture, out = self.settings.capture, self.settings.out
        return Welcome(time=time.time(), epoch=self.epoch, capture=capture, out=out, **more)

    def tick(self) -> None:
        """Once a second."""
        self.shard_manager.tick()
        self.followers.tick()
        self.evidence.tick()
        self.rule_workers.tick()
        self.progress.tick(
            self.run.stage is Stage.DRAINING and self.rule_workers.only_users_are_behind()
        )
        # A rank's silence says nothing while the bus is not reading, or while Ctrl-Z has stopped
        # `run` and its job, which leaves Ray running.
        reading = not self.stream.congested and not _is_stopped(self.settings.owner)
        self.peers.here.tick(reading)
        self.shard_manager.is_reading = reading
        if not self.run.open:
            self._ticks_since_end += 1
            self._close_if_done()
        elif reading and self.shard_manager.hears_all:
            overdue = self.merge.advance(time.monotonic(), self.shard_manager.is_short_of_room)
            self.sequencer.publish(*overdue)
            self.sequencer.event("tick", self.peers.survey())
            self.stop_round.tick()

    async def exchange(self, results: WorkerResults) -> Page | ArchiveRequest:
        """Take a lane's results, and give it the records that come next."""
        self.rule_workers.take(results)
        self._close_if_done()
        return await self.rule_workers.next_page(results.rule_worker, results.position)

    async def next_commit(self, stored: int, members: int, linger: float) -> Commit | str:
        """All before `stored` is on disk, with a ledger of so many members. Returns all after it
        within `linger` seconds, or what keeps a shard from writing its part."""
        self._acks.writer_stored(stored)
        self.sequencer.placements.writer_stored(stored)
        self.stream.commit(stored, rules_at=self.rule_workers.slowest(default=stored))

        def is_due() -> bool:
            if self.run.closed or self.sequencer.urgent_for_writer > stored:
                return True
            return self.stream.uncommitted_bytes > COMMIT_BYTES

        await self.stream.wait(is_due, linger)
        async with self._committing:  # a writer that has died may have left its call behind
            return await self._commit(stored, members)

    async def _commit(self, stored: int, members: int) -> Commit | str:
        end, placements = self.stream.end, self.sequencer.placements
        self._acks.writer_takes(end)
        self.progress.writer_takes(self.stream.uncommitted_bytes)
        placed = enumerate(self.stream.since(stored), stored)
        messages = [message for at, message in placed if at not in placements.left_to_shards]
        metadata, news = self._metadata(), self._news(stored, members)
        problem = await self.shard_manager.write_pieces() if placements.unwritten else None
        return problem or Commit(messages, end, metadata, news, placements.pieces())

    def _news(self, stored: int, members: int) -> MergeDelta | None:
        changes, position = self._news_given
        if changes == self.merge.changes and position <= stored:
            return None
        self._news_given = self.merge.changes, max(self.stream.end, stored + 1)
        return self.merge.news(known=members)

    def end(self, request: FinishRun) -> None:
        """Close the last steps and end the run, unless frames are still to come."""
        if not self.run.open or not self.peers.drained.issuperset(request.spools):
            return
        all_sent = all(member.has_sent_all for member in self.merge.ranks().values())
        if request.wait_for_peers and (not all_sent or self.followers.may_come(request.followers)):
            return
        if absent := self.followers.absent(request.followers):
            text = f"{absent} of the job's {request.followers + 1} tasks never reached the bus."
            self.sequencer.event("note", {"text": f"{text} {request.why_absent}", "about": "hosts"})
        self.sequencer.publish(*self.merge.finish())
        self.sequencer.event("end", {})
        self.run.end(self.stream.end)
        self._close_if_done()

    def mark_finished(self) -> None:
        self.run.finish()
        self._acks.writer_takes(self.stream.end)
        self._acks.writer_stored(self.stream.end)
        self.sequencer.noticed.notify()
        self.stream.commit(self.stream.end, rules_at=self.stream.end)

    def progress_counts(self) -> list[int]:
        counts = [*self.progress.counts(), len(self.peers.drained), self._acks.frames_stored]
        if not self.run.open:  # until then, the ticks alone would keep these rising
            counts += [self.stream.committed, sum(self.rule_workers.cursors().values())]
        return counts

    def _close_if_done(self) -> None:
        if self.run.stage is not Stage.DRAINING:
            return
        if self.rule_workers.wind_up(self._ticks_since_end, self.merge.attempt):
            self.run.close()
            self.sequencer.keep(
                CommitMarker(metadata=self._metadata())
            )  # so that there is a last commit

    def _metadata(self) -> CommitMetadata:
        return CommitMetadata(
            incidents=self.rule_workers.incidents(),
            cursors=self.rule_workers.cursors(),
            origin=self.run.origin,
            ended_at=self.run.ended_at,
            closed=self.run.closed,
        )


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False
