"""The merge actor's side of the shards: it starts them, collects from them, and has them write."""

from __future__ import annotations

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from ..events.shard_steps import WHOLE_RANKS
from ..protocol.commit_metadata import Piece
from ..protocol.frames import in_place_of
from ..protocol.messages import Identity
from ..store.write.shard_writer import Share
from .actors import ActorLauncher, StartedShard, call
from .error_log import ErrorLog, describe
from .ingest.peers import Outpost, Peers
from .local_ingest import LocalSink
from .settings import BusSettings
from .shards.deliveries import Call, Delivery
from .stream.sequencer import Sequencer

log = logging.getLogger("smdebug_stream")

RANKS_A_HOST = 8
LATE_TICKS = 6
"""While a shard has not answered for this long, ranks' deadlines stand still."""
LOST_TICKS = 30


class ShardLost(Exception):
    """The epoch is over."""


@dataclass(eq=False)
class _Post:
    """One shard, from when it was asked for."""

    number: int
    started: asyncio.Future[StartedShard]
    outpost: Outpost
    ticks_unheard: int = 0
    is_short_of_room: bool = False
    entries_sent: int = 0
    has_post: asyncio.Event = field(default_factory=asyncio.Event)


def shard_of(who: Identity, asked_for: int | None) -> int | None:
    """None if the merge actor reads the job itself. Launchers number a host's ranks in a row."""
    shards = asked_for or math.ceil(who.world / WHOLE_RANKS)
    if shards == 1:
        return None
    block = math.ceil(who.world / shards)
    if block > RANKS_A_HOST:
        block += -block % RANKS_A_HOST
    return who.rank // block


class ShardManager:
    def __init__(
        self,
        settings: BusSettings,
        actor_launcher: ActorLauncher,
        epoch: str,
        sink: LocalSink,
        peers: Peers,
        sequencer: Sequencer,
        on_lost: Callable[[str], None],
    ) -> None:
        self.can_take: Callable[[], bool] = lambda: True
        self.is_reading = True
        self._asked_for = settings.shards
        self._actor_launcher = actor_launcher
        self._epoch = epoch
        self._sink = sink
        self._errors = ErrorLog(sink.fault)
        self._peers = peers
        self._sequencer = sequencer
        self._placements = sequencer.placements
        self._on_lost = on_lost
        self._posts: dict[int, _Post] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_over = False

    def start_those_asked_for(self) -> None:
        for number in range(self._asked_for or 0) if self._asked_for != 1 else ():
            self._post(number)

    @property
    def all_started(self) -> bool:
        return all(post.started.done() for post in self._posts.values())

    @property
    def is_short_of_room(self) -> bool:
        return any(post.is_short_of_room for post in self._posts.values())

    @property
    def hears_all(self) -> bool:
        """If not, some ranks' silence may be ours."""
        return self.all_started and not any(
            post.ticks_unheard >= LATE_TICKS
            or (post.is_short_of_room and post.number in self._placements.unwritten)
            for post in self._posts.values()
        )

    async def address_for(self, who: Identity) -> tuple[str, int] | None:
        number = shard_of(who, self._asked_for)
        if number is None:
            return None
        started = self._post(number).started
        shard = started.result() if started.done() else await asyncio.shield(started)
        return shard.host, shard.port

    def tick(self) -> None:
        for post in self._posts.values():
            post.ticks_unheard += post.started.done()
            if post.ticks_unheard >= LOST_TICKS:
                self._lose(post, f"it has not answered for {LOST_TICKS} s")

    async def write_pieces(self) -> str | None:
        """Of all that has been placed so far. Returns the problem, if the store has one."""
        orders = {shard: own[:] for shard, own in self._placements.unwritten.items()}
        stores = (self._write(self._posts[shard], "store", own) for shard, own in orders.items())
        problem = None
        for (shard, own), piece in zip(orders.items(), await asyncio.gather(*stores), strict=True):
            if isinstance(piece, Piece):
                self._placements.note_written(shard, len(own), piece)
            else:
                problem = piece
        return problem

    async def flush(self, shares: list[Share]) -> dict[str, str] | str | None:
        """As `Writer.delegate`, or the store's problem. A share may be of an earlier epoch's."""
        running = [post for post in self._posts.values() if post.started.done()]
        if not running:
            return None
        own_shares = defaultdict(list)
        for share in shares:
            post = self._posts.get(share.shard)
            own_shares[post if post in running else running[share.shard % len(running)]].append(
                share
            )
        results = await asyncio.gather(*(self._flush(*each) for each in own_shares.items()))
        lost: dict[str, str] = {}
        for result in (result for own in results for result in own):
            if isinstance(result, str):
                return result
            lost |= result
        return lost

    def dismiss(self) -> None:
        self._is_over = True
        for task in self._tasks:
            task.cancel()
        for post in self._posts.values():
            if post.started.done() and not post.started.cancelled():
                post.started.result().actor.end()
            post.started.cancel()

    def _post(self, number: int) -> _Post:
        if number not in self._posts:
            started = asyncio.get_running_loop().create_future()
            post = self._posts[number] = _Post(number, started, Outpost())
            post.outpost.wake = post.has_post.set
            self._peers.outposts.append(post.outpost)
            self._run(post, self._collect_from(post))
            self._run(post, self._send_post_to(post))
        return self._posts[number]

    def _run(self, post: _Post, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        def when_done(task: asyncio.Task[Any]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._lose(post, describe(error), error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(when_done)
        return task

    def _lose(self, post: _Post, why: str, error: BaseException | None = None) -> None:
        if not self._is_over:
            problem = f"shard {post.number} was lost: {why}"
            log.warning("smdebug_stream: %s", problem, exc_info=error)
            self._on_lost(problem)

    async def _call(self, post: _Post, method: str, *arguments: Any) -> Any:
        """For those who are not our own tasks, and so are not cancelled with them."""
        if self._is_over:
            raise ShardLost
        task = self._run(post, call(post.started.result().actor, method, *arguments))
        await asyncio.wait([task])
        if task.cancelled() or task.exception():
            raise ShardLost
        return task.result()

    async def _flush(self, post: _Post, shares: list[Share]) -> list[dict[str, str] | str]:
        return [await self._write(post, "flush", share) for share in shares]

    async def _write(self, post: _Post, method: str, order: Any) -> Any:
        """The shard's tables need the names of the tensors."""
        entries = self._sequencer.catalog.entries[post.entries_sent :]
        post.entries_sent += len(entries)
        return await self._call(post, method, order, entries)

    async def _collect_from(self, post: _Post) -> None:
        shard = await self._actor_launcher.start_shard(post.number, self._epoch)
        post.started.set_result(shard)
        answers: list[Any] = []
        while True:
            delivery = await call(shard.actor, "collect", answers, self.can_take(), self.is_reading)
            answers = self._take(post, delivery)

    async def _send_post_to(self, post: _Post) -> None:
        while await post.has_post.wait():
            post.has_post.clear()
            outpost = post.outpost
            commands, outpost.commands = outpost.commands, []
            acks, outpost.acks = outpost.acks, []
            await call(post.started.result().actor, "tell", commands, acks)

    def _take(self, post: _Post, delivery: Delivery) -> list[Any]:
        """Returns the answers to its questions."""
        post.ticks_unheard = 0
        post.is_short_of_room = delivery.is_short_of_room
        post.outpost.surveys = delivery.surveys
        self._pass_on(delivery.before)
        self._sink.offer_bundles(delivery.bundles, delivery.frames_from_spools)
        self._pass_on(delivery.after)
        for incarnation, is_connected in delivery.presence.items():
            self._peers.note(incarnation, post.outpost if is_connected else None)
        return [self._answer(post, question) for question in delivery.questions]

    def _pass_on(self, calls: list[Call]) -> None:
        """A frame that fails is dropped. In a new epoch it would only come and fail again."""
        for method, arguments in calls:
            try:
                getattr(self._sink, method)(*arguments)
            except Exception as error:
                self._errors.add("reading from a shard", error)
                if method == "offer":
                    incarnation, frame, _ = arguments
                    self._sink.offer(incarnation, in_place_of(frame.seq), False)

    def _answer(self, post: _Post, question: Call) -> Any:
        method, (subject,) = question
        try:
            answer = getattr(self._sink, method)(subject)
        except Exception as error:  # the shard raises it, for that publisher alone
            return error
        if isinstance(subject, Identity):  # at once, so that it misses no receipt
            self._peers.note(subject.incarnation, post.outpost)
        return answer
