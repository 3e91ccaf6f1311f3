"""The coordinator, which connects the parts of the merge actor and handles the other actors' calls.

Recovery rests on one rule: the writer commits prefixes of the stream, each with metadata that says
what had gone into it. A new coordinator is handed the last commit's metadata, and begins a new
*epoch*. Ranks then resend what was not acknowledged, and rule workers go back to their checkpoints.
"""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import psutil
from msgspec.structs import replace

from ..events.catalog import Catalog
from ..events.records import json_safe
from ..events.roles import main_role
from ..masking import masked
from ..protocol.messages import (
    AskForFailure,
    AskStatus,
    FinishRun,
    FollowerHeartbeat,
    HostRequest,
    ReportEvent,
    ReportVerdict,
    SendToRanks,
    StopJob,
    TaskReport,
    Welcome,
)
from ..rules.registry import BUILT_IN
from ..store.commit_metadata import CommitMarker, CommitMetadata, MergeDelta, Piece
from ..store.write.shard_writer import Share
from ..store.write.writer import Recovered
from .actors import ActorProxy, PendingCall
from .archive import Archive, Pages
from .control.retry_round import RetryRound
from .error_log import ErrorLog
from .lifecycle import BusProgress, Followers, Lifecycle, Stage
from .merge.machine import Merge
from .rule_workers import Assignment, RuleWorkers, WorkerResults
from .settings import BusSettings
from .shard_handles import StartedShard
from .shard_manager import ShardManager
from .silent_hosts import SILENT_TICKS, SilentHosts
from .stream import Page, Sequencer, Stream

COMMIT_BYTES = 16 << 20
"""A commit is due at once when this much waits for the writer."""
FINISH_WAIT_SECONDS = 0.3
"""How long a request to finish the run waits for that. The host then asks again."""
FLUSH_SECONDS = 10.0
"""How long a failed launch's verdict waits for the rules, and then as long for the writer."""


class ActorLauncher(Protocol):
    """Starts the actors that a coordinator needs on demand, on Ray or in this process."""

    async def start_shard(self, number: int, epoch: str) -> StartedShard: ...

    def archive(self) -> ActorProxy[Archive]: ...


class Commit(NamedTuple):
    """What the writer is to store next: the stream's new records, and the state that follows."""

    messages: list[bytes]
    last: int
    """The position after the last record."""
    metadata: CommitMetadata
    delta: MergeDelta | None
    pieces: list[Piece]


class Coordinator:
    """The merge actor's state for one epoch.

    Its async methods are called by the rule workers and the writer, through a `CoordinatorProxy`,
    and by the server.
    """

    def __init__(
        self,
        settings: BusSettings,
        recovered: Recovered,
        launcher: ActorLauncher,
        on_lost: Callable[[str], None],
    ) -> None:
        """`on_lost` is told when a shard has failed, and must end the epoch."""
        self.settings = settings
        self.epoch = os.urandom(6).hex()
        self.errors = ErrorLog()
        self.run = Lifecycle(recovered.metadata)
        self.stream = Stream(recovered.position)
        self.pages = Pages(self.stream, launcher.archive)
        self._merge = Merge(recovered.metadata.merge)
        self.sequencer = Sequencer(self.stream, self._merge, Catalog(recovered.catalog), self.run)
        start_shard = partial(launcher.start_shard, epoch=self.epoch)
        self.shards = ShardManager(
            settings, self.epoch, self._merge, self.sequencer, start_shard, on_lost
        )
        self._rule_workers = RuleWorkers(
            settings, recovered, self.sequencer, self.pages, self.shards.evidence.request
        )
        self._followers = Followers(settings.launch)
        self._hosts = SilentHosts()
        self._progress = BusProgress()
        self._ticks_since_end = 0
        self._committing = asyncio.Lock()
        self._delta_given = self._merge.changes, recovered.position
        """The merge's `changes` when the writer last got a delta, and the position storing that."""
        self._retries = RetryRound(self._latest_step, self._has_live_ranks, self._begin_launch)
        is_resumed = recovered.position > 0 and recovered.metadata.holder != settings.holder
        if settings.launches_the_job and is_resumed and self.run.open:
            self._begin_launch(self._merge.attempt + 1)

    def welcome(self) -> Welcome:
        return self.settings.welcome(self.epoch)

    def tick(self) -> None:
        """Called once a second."""
        self._followers.tick()
        self.shards.evidence.tick()
        self._rule_workers.tick()
        self._progress.tick(
            self.run.stage is Stage.DRAINING and self._rule_workers.only_users_are_behind()
        )
        # A rank's silence says nothing while the bus is not reading, or while Ctrl-Z has stopped
        # `run` and its job, which leaves Ray running.
        reading = not self.stream.congested and not _is_stopped(self.settings.owner)
        self.shards.tick(reading)
        if not self.run.open:
            self._ticks_since_end += 1
            self._close_if_done()
        elif reading and self.shards.all_responsive:
            overdue = self._merge.advance(time.monotonic(), self.shards.is_buffer_full)
            self.shards.publish(overdue)
            self._publish_tick()
            self.shards.stop_round.tick()
            if roll_back := self.shards.roll_back:
                roll_back.tick()
            self._retries.tick()

    def _publish_tick(self) -> None:
        by_role = self.shards.peers.tick_data()
        quiet = [
            self._merge.ranks(role)[rank]
            for role, data in by_role.items()
            for rank in (*data.get("silent", ()), *data.get("unreachable", ()))
        ]
        for role, change in self._hosts.tick(self._merge.all_ranks(), quiet):
            at = time.time() - SILENT_TICKS * change["silent"]
            self.sequencer.event("host", change, at, role=role)
        data = by_role.pop("", {})
        self.sequencer.event("tick", data | {"roles": by_role} if by_role else data)

    # Calls from the rule workers

    async def attach(self, worker: str, is_new_process: bool) -> Assignment | None:
        return self._rule_workers.attach(worker, is_new_process)

    async def exchange(self, results: WorkerResults) -> Page | None:
        """Take a worker's results, and return its next records. None if it must `read_back`."""
        self._rule_workers.apply_results(results)
        for rule, role in results.want_everything:
            self.shards.evidence.read_all(rule, role)
        if self.run.open and (roll_back := self.shards.roll_back):
            attempt, step = results.last_trained or (None, None)
            is_current = results.rule_worker == BUILT_IN and attempt == roll_back.attempt
            roll_back.rules_have_seen(step if is_current else None, results.harms)
        self._close_if_done()
        return await self._rule_workers.next_page(results.rule_worker, results.position)

    async def read_back(self, worker: str, position: int) -> PendingCall[Page]:
        return self._rule_workers.stored_page(worker, position)

    async def report_blocked(self, worker: str, problem: str) -> bool:
        return self._rule_workers.mark_blocked(worker, problem)

    # Calls from the writer

    async def next_commit(self, stored: int, members: int, linger: float) -> Commit:
        """Acknowledge all before position `stored`, and return the rest within `linger` seconds.

        `members` is the number of processes in the metadata that the writer has stored. Raises
        `ShardWriteError` if a shard can't write its part.
        """
        self.shards.writer_stored(stored)
        self.stream.commit(stored, rules_at=self._rule_workers.slowest(default=stored))

        def is_due() -> bool:
            if self.run.closed or self.sequencer.urgent_for_writer > stored:
                return True
            return self.stream.uncommitted_bytes > COMMIT_BYTES

        await self.stream.changed.wait(is_due, linger)
        async with self._committing:  # a writer that has died may have left its call behind
            return await self._commit(stored, members)

    async def _commit(self, stored: int, members: int) -> Commit:
        end = self.stream.end
        self.shards.acks.writer_takes(end)
        self._progress.writer_takes(self.stream.uncommitted_bytes)
        placed = enumerate(self.stream.since(stored), stored)
        messages = [message for at, message in placed if at not in self.shards.stored_by_shards]
        metadata, delta = self._metadata(), self._delta(stored, members)
        return Commit(messages, end, metadata, delta, await self.shards.write_pieces())

    def _delta(self, stored: int, members: int) -> MergeDelta | None:
        changes, position = self._delta_given
        if changes == self._merge.changes and position <= stored:
            return None
        self._delta_given = self._merge.changes, max(self.stream.end, stored + 1)
        return self._merge.delta(known=members)

    async def flush_shards(self, shares: list[Share]) -> dict[str, str] | None:
        return await self.shards.flush(shares)

    async def report_writing_fails(self, problem: str) -> None:
        self._progress.writing_fails = True
        self.sequencer.fault("writing", problem)

    async def report_writing_works(self) -> None:
        self._progress.writing_fails = False
        await self.report_fault_over("writing")

    async def report_fault(self, where: str, problem: str) -> None:
        self.sequencer.fault(where, problem)

    async def report_fault_over(self, where: str) -> None:
        self.sequencer.event("fault", {"where": where, "over": True})

    async def mark_finished(self) -> None:
        self.run.finish()
        self.shards.acks.writer_takes(self.stream.end)
        self.shards.acks.writer_stored(self.stream.end)
        self.sequencer.noticed.notify()
        self.stream.commit(self.stream.end, rules_at=self.stream.end)

    # Requests from the hosts

    async def handle_request(self, request: HostRequest) -> Welcome:
        """Carry out a request of `run` or `serve`. Returns the run's status."""
        is_stored = False
        match request:
            case ReportEvent():
                at = time.time() - request.ago
                data = json_safe(masked(request.data))
                self.sequencer.event(request.kind, data, at, request.rank)
            case StopJob() if request.attempt is None or request.attempt >= self._retries.attempt:
                live = {role: self._merge.ranks_not_ended(role) for role in self._merge.roles()}
                self.shards.stop_round.begin(request, live)
            case TaskReport() if self.run.open:
                self._retries.hear(request)
                self._hosts.hear(request.host, leaves=request.state != "running")
            case AskForFailure() if self._retries.status.stage == "judging":
                is_stored = await self._flush()
            case ReportVerdict():
                self._retries.judge(request)
            case FinishRun():
                self._end(request)
                await self.stream.changed.wait(lambda: self.run.finished, FINISH_WAIT_SECONDS)
            case FollowerHeartbeat():
                self._followers.hear(request)
                self._hosts.hear(request.host, request.leaves)
            case SendToRanks():
                role = self._role_of(request)
                for rank in self._merge.ranks(role) if request.ranks is None else request.ranks:
                    self.shards.peers.tell(rank, request.command, role)
        # There may be thousands of followers, and they don't need the list of ranks.
        is_heartbeat = isinstance(request, FollowerHeartbeat | TaskReport | AskForFailure)
        members = {} if is_heartbeat else self._merge.ranks(self._role_of(request))
        launch = replace(self._retries.status, is_stored=is_stored)
        if not self.run.open:
            launch = replace(
                launch, stage="over", objection=launch.objection or "the run has ended"
            )
        return replace(
            self.welcome(),
            ready=self._rule_workers.all_started and self.shards.all_started,
            finished=self.run.finished,
            progress=self._progress_counts(),
            ranks=[rank for rank, member in members.items() if member.ended is None],
            awaited_followers=self._followers.present(),
            launch=launch,
        )

    def _role_of(self, request: HostRequest) -> str:
        """The role that a request names, or else the main one among those that are running."""
        if isinstance(request, AskStatus | SendToRanks) and request.role_of_ranks is not None:
            return request.role_of_ranks
        return main_role(role for role in self._merge.roles() if self._merge.ranks_not_ended(role))

    def _begin_launch(self, attempt: int) -> None:
        self._merge.begin_attempt(attempt)
        self.shards.stop_round.reset()

    def _latest_step(self) -> tuple[int, int]:
        return self._merge.attempt, self.sequencer.latest_step

    def _has_live_ranks(self) -> bool:
        live = (each.identity for each in self._merge.all_ranks() if each.ended is None)
        return any(who.incarnation in self.shards.peers.shard_of for who in live)

    async def _flush(self) -> bool:
        """Let the rules catch up, and return whether all is then stored, with their alerts."""
        due, changed = self.sequencer.urgent_for_rules, self.stream.changed
        await changed.wait(lambda: self._rule_workers.slowest(due) >= due, FLUSH_SECONDS)
        end = self.sequencer.urgent_for_writer = self.stream.end
        changed.notify()
        await changed.wait(lambda: self.stream.committed >= end, FLUSH_SECONDS)
        return self.stream.committed >= end

    def _end(self, request: FinishRun) -> None:
        """Close the last steps and end the run, unless frames are still to come."""
        if not self.run.open or not self.shards.peers.drained.issuperset(request.spools):
            return
        all_sent = all(member.has_sent_all for member in self._merge.all_ranks())
        if request.wait_for_peers and (not all_sent or self._followers.may_come(request.followers)):
            return
        if absent := self._followers.absent(request.followers):
            text = f"{absent} of the job's {request.followers + 1} tasks never reached the bus."
            self.sequencer.event("note", {"text": f"{text} {request.why_absent}", "about": "hosts"})
        self.shards.publish(self._merge.finish())
        self.sequencer.event("end", {})
        self.run.end(self.stream.end)
        self._close_if_done()

    def _progress_counts(self) -> list[int]:
        counts = [self.shards.frames_from_spools, self._progress.busy_ticks]
        counts += [len(self.shards.peers.drained), self.shards.acks.frames_stored]
        if not self.run.open:  # until then, the ticks alone would keep these rising
            counts += [self.stream.committed, sum(self._rule_workers.cursors().values())]
        return counts

    def _close_if_done(self) -> None:
        if self.run.stage is not Stage.DRAINING:
            return
        if self._rule_workers.try_finish(self._ticks_since_end, self._merge.attempt):
            self.run.close()
            marker = CommitMarker(metadata=self._metadata())
            self.sequencer.store_state(marker)  # so that there is a last commit

    def _metadata(self) -> CommitMetadata:
        return CommitMetadata(
            incidents=self._rule_workers.incidents(),
            cursors=self._rule_workers.cursors(),
            origin=self.run.origin,
            ended_at=self.run.ended_at,
            holder=self.settings.holder,
            closed=self.run.closed,
        )


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False
