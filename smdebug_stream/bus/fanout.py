"""Sends the stream to one subscriber. However slow it is, nothing else waits for it.

A subscriber that asks for the past gets it from the store. One that wants steps, has caught up,
and then falls out of what is in memory, skips ahead and is told so. Alerts are never skipped.
"""

from __future__ import annotations

import asyncio
from typing import Any

from ..events.records import CatalogRecord
from ..protocol import codec, wire
from ..protocol.messages import Delivered, FeedNotice, SubscriberHello
from ..protocol.wire import Kind
from .actors import ArchiveRequest
from .coordinator import Coordinator
from .ingest.connection import Connection
from .stream.buffer import PAGE_RECORDS, Page

PILE_BYTES = 1 << 20
"""One that waits only for alerts is still moved past this much, or a page, while in memory."""
NOTICE_SECONDS = 5.0
"""A job may have thousands of hosts. Each hears this often that there is nothing for it."""
PAUSE_SECONDS = 0.002
"""Between pages, so that records that come together are sent together."""


async def serve_subscriber(
    coordinator: Coordinator, connection: Connection, hello: SubscriberHello
) -> None:
    position = await _where_to_begin(coordinator, hello)
    connection.send(
        coordinator.welcome(position=position, committed=coordinator.stream.committed).encode()
    )
    kinds = set(hello.kinds)
    if Kind.STEP in kinds:
        kinds |= {Kind.CATALOG, Kind.DIGEST}
        connection.send(codec.encode(CatalogRecord(coordinator.sequencer.catalog.entries)))
    await _Feed(coordinator, connection, kinds, position, hello).run()


async def _where_to_begin(coordinator: Coordinator, hello: SubscriberHello) -> int:
    stream = coordinator.stream
    asked = hello.position if hello.epoch in ("", coordinator.epoch) else hello.durable
    position = stream.end if asked is None else min(max(asked, 0), stream.end)
    if hello.from_origin:
        position = max(position, coordinator.run.origin)
    if hello.first_step and position < stream.first:
        first_file = await _from_the_archive(
            coordinator.actor_launcher.archive().submit("position_of", hello.first_step)
        )
        position = max(position, first_file)
    return position


async def _from_the_archive(ticket: ArchiveRequest) -> Any:
    try:
        return await asyncio.wrap_future(ticket.future())
    except Exception as error:  # the subscriber will connect again
        raise ConnectionError from error


class _Feed:
    def __init__(
        self,
        coordinator: Coordinator,
        connection: Connection,
        kinds: set[int],
        position: int,
        hello: SubscriberHello,
    ) -> None:
        self._takes_digests = hello.digests or Kind.STEP not in kinds
        self._notices_only = hello.notices_only
        self._coordinator = coordinator
        self._stream = coordinator.stream
        self._connection = connection
        self._kinds = kinds
        self._position = position
        self._wants_every_step = Kind.STEP in kinds or Kind.METRIC in kinds
        self._bytes_when_level = 0
        """The stream's size when this subscriber last had all of it."""

    async def run(self) -> None:
        may_skip = False
        while not (self._coordinator.run.finished and self._position >= self._stream.end):
            if self._notices_only and self._position >= self._coordinator.sequencer.notices_from:
                await self._send_notices()
                continue
            await self._stream.wait(self._has_news, 1.0)
            if may_skip and not self._is_in_memory():
                self._skip_ahead()
            may_skip = Kind.STEP in self._kinds and self._is_in_memory()
            await self._send_page()
            await asyncio.sleep(PAUSE_SECONDS)
        self._connection.send(FeedNotice(finished=True).encode())
        await self._connection.flush()

    def _is_in_memory(self) -> bool:
        return self._position >= self._stream.first

    def _has_news(self) -> bool:
        stream = self._stream
        if self._coordinator.run.finished or not self._is_in_memory():
            return True
        if self._wants_every_step:
            return stream.end > self._position
        return (
            self._coordinator.sequencer.urgent_for_hosts > self._position
            or stream.end - self._position >= PAGE_RECORDS
            or stream.total_bytes - self._bytes_when_level > PILE_BYTES
        )

    def _skip_ahead(self) -> None:
        first = self._stream.first
        self._connection.send(FeedNotice(missed=first - self._position).encode())
        self._connection.send(b"".join(self._notices_before(first)))
        self._position = first

    def _notices_before(self, end: int) -> list[bytes]:
        notices = self._coordinator.sequencer.notices
        unsent = (message for position, message in notices if self._position <= position < end)
        return [message for message in unsent if wire.kind_of(message) in self._kinds]

    async def _send_notices(self) -> None:
        sequencer = self._coordinator.sequencer

        def has_news() -> bool:
            is_unsent = bool(sequencer.notices) and sequencer.notices[-1][0] >= self._position
            return is_unsent or self._coordinator.run.finished

        await sequencer.noticed.wait(has_news, NOTICE_SECONDS)
        if self._position >= sequencer.notices_from:
            notices = self._notices_before(self._stream.end)
            self._position = self._stream.end
            await self._send(notices)

    async def _send_page(self) -> None:
        given = await self._coordinator.pages.starting_at(self._position, self._takes_digests)
        page = given if isinstance(given, Page) else await _from_the_archive(given)
        self._position = page.after
        if self._position >= self._stream.end:
            self._bytes_when_level = self._stream.total_bytes
        await self._send([each for each in page.messages if wire.kind_of(each) in self._kinds])

    async def _send(self, messages: list[bytes]) -> None:
        ack = Delivered(committed=self._stream.committed).encode(seq=self._position)
        self._connection.send(b"".join([*messages, ack]))
        await self._connection.flush()
