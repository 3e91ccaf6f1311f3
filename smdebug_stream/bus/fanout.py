"""Sends the stream to one subscriber. However slow the subscriber is, nothing else waits for it.

A subscriber that asks for old records gets them from the store. One that wants steps, has caught
up, and then falls behind what is in memory, skips ahead and is told so. Alerts are never skipped.
A host wants only *notices*, which are alerts and "stop" events, and is woken for nothing else.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..events.records import CatalogRecord
from ..protocol import codec, wire
from ..protocol.messages import FeedNotice, FeedProgress, SubscriberHello
from ..protocol.wire import Kind
from .actors import PendingCall, R
from .coordinator import Coordinator
from .ingest.connection import Connection
from .stream import Page

NOTICE_SECONDS = 5.0
"""How often a host that waits for alerts is told that there are none. There may be thousands."""
PAUSE_SECONDS = 0.002
"""Between pages, so that records that come together are sent together. An alert ends it."""


async def serve_subscriber(
    coordinator: Coordinator, connection: Connection, hello: SubscriberHello
) -> None:
    position = await _start_position(coordinator, hello)
    committed = coordinator.stream.committed
    connection.send(replace(coordinator.welcome(), position=position, committed=committed).encode())
    if Kind.STEP in hello.kinds:
        connection.send(codec.encode(CatalogRecord(coordinator.sequencer.catalog.entries)))
    await _Feed(coordinator, connection, hello, position).run()


async def _start_position(coordinator: Coordinator, hello: SubscriberHello) -> int:
    stream = coordinator.stream
    asked = hello.position if hello.epoch in ("", coordinator.epoch) else hello.durable
    position = stream.end if asked is None else min(max(asked, 0), stream.end)
    if hello.from_origin:
        position = max(position, coordinator.run.origin)
    if hello.first_step and position < stream.first:
        first_file = coordinator.pages.position_of(hello.first_step)
        position = max(position, await _from_archive(coordinator, first_file))
    return position


async def _from_archive(coordinator: Coordinator, call: PendingCall[R]) -> R:
    try:
        return await call.result_async()
    except Exception as error:  # the subscriber will connect again
        coordinator.errors.add("reading the store for a subscriber", error)
        raise ConnectionError from error


class _Feed:
    """One subscriber's position in the stream, and the loop that sends it what comes next."""

    def __init__(
        self, coordinator: Coordinator, connection: Connection, hello: SubscriberHello, start: int
    ) -> None:
        self._coordinator = coordinator
        self._stream = coordinator.stream
        self._connection = connection
        self._position = start
        self._kinds = set(hello.kinds)
        if Kind.STEP in self._kinds:
            self._kinds |= {Kind.CATALOG, Kind.DIGEST}
        self._takes_digests = hello.digests or Kind.STEP not in self._kinds
        self._notices_only = hello.notices_only

    async def run(self) -> None:
        may_skip = False
        while not (self._coordinator.run.finished and self._position >= self._stream.end):
            if self._notices_only and self._position >= self._coordinator.sequencer.notices_from:
                await self._send_notices()
                continue
            await self._stream.changed.wait(self._has_records, 1.0)
            if may_skip and not self._is_in_memory():
                self._skip_ahead()
            may_skip = Kind.STEP in self._kinds and self._is_in_memory()
            await self._send_page()
            await self._wait_for_notice(self._stream.end, PAUSE_SECONDS)
        self._connection.send(FeedNotice(finished=True).encode())
        await self._connection.flush()

    def _is_in_memory(self) -> bool:
        return self._position >= self._stream.first

    def _has_records(self) -> bool:
        return self._coordinator.run.finished or self._stream.end > self._position

    def _skip_ahead(self) -> None:
        first = self._stream.first
        self._connection.send(FeedNotice(missed=first - self._position).encode())
        self._connection.send(b"".join(self._notices_before(first)))
        self._position = first

    def _notices_before(self, end: int) -> list[bytes]:
        notices = self._coordinator.sequencer.notices
        unsent = (message for position, message in notices if self._position <= position < end)
        return [message for message in unsent if wire.kind_of(message) in self._kinds]

    async def _wait_for_notice(self, start: int, timeout: float) -> None:
        """Wait until there is a notice at position `start` or later, or the run has finished."""
        sequencer = self._coordinator.sequencer

        def has_notices() -> bool:
            has_come = bool(sequencer.notices) and sequencer.notices[-1][0] >= start
            return has_come or self._coordinator.run.finished

        await sequencer.noticed.wait(has_notices, timeout)

    async def _send_notices(self) -> None:
        await self._wait_for_notice(self._position, NOTICE_SECONDS)
        if self._position >= self._coordinator.sequencer.notices_from:
            notices = self._notices_before(self._stream.end)
            self._position = self._stream.end
            await self._send(notices)

    async def _send_page(self) -> None:
        page = await self._coordinator.pages.starting_at(self._position, self._takes_digests)
        if not isinstance(page, Page):
            page = await _from_archive(self._coordinator, page)
        self._position = page.after
        await self._send([each for each in page.messages if wire.kind_of(each) in self._kinds])

    async def _send(self, messages: list[bytes]) -> None:
        ack = FeedProgress(committed=self._stream.committed).encode(seq=self._position)
        self._connection.send(b"".join([*messages, ack]))
        await self._connection.flush()
