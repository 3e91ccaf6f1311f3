"""Reads the stream back from the store, for rule workers and subscribers that have fallen behind.

It also supplies a step in full, when the stream in memory has only its digest.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator

from ..protocol import codec
from ..store.files.storage import storage_at
from ..store.snapshot import Form, Snapshot
from .actors import ActorProxy, PendingCall
from .stream import Page, Stream, page_of

MAX_READERS, READER_SECONDS = 8, 30.0
"""How many open iterators are kept between calls, and how long. Each holds a file's records."""

_Placed = Iterator[tuple[int, bytes]]


class Archive:
    """The actor that reads pages of the stream from the store. It starts on first use."""

    def __init__(self, out: str) -> None:
        self._out = out
        self._readers: dict[tuple[int, Form], _Placed] = {}
        """Open iterators, by the position that each has reached."""

    async def page(self, position: int, until: int, form: Form) -> Page:
        """The next records from `position` on. All before `until` must be in the store."""
        source = self._readers.pop((position, form), None) or self._read(position, until, form)
        page = await asyncio.to_thread(page_of, source, position)
        if page.messages and page.after < until:
            place = page.after, form
            self._readers[place] = source
            asyncio.get_running_loop().call_later(READER_SECONDS, self._readers.pop, place, None)
            if len(self._readers) > MAX_READERS:
                del self._readers[next(iter(self._readers))]
        return page

    async def position_of(self, step: int) -> int:
        """The position at which the first stored file that reaches this step begins."""

        def look() -> int:
            snapshot = Snapshot(storage_at(self._out))
            starts = (part.first for part in snapshot.parts("steps") if part.max_step >= step)
            return next(starts, snapshot.flushed)

        return await asyncio.to_thread(look)

    def _read(self, start: int, until: int, form: Form) -> _Placed:
        snapshot = Snapshot(storage_at(self._out))
        if snapshot.end < until:  # as when its disk is not mounted; no record may be passed over
            raise OSError(f"the store at {self._out} lacks records that were written to it")
        for position, record in snapshot.records(start, form=form):
            yield position, codec.encode(record, position)
        # The store's last positions may hold nothing public. An empty message moves past them.
        yield snapshot.end - 1, b""


class Pages:
    """Serves pages of the stream from the merge actor's memory, or else through the archive."""

    def __init__(self, stream: Stream, archive: Callable[[], ActorProxy[Archive]]) -> None:
        self._stream = stream
        self._archive = archive

    async def starting_at(self, position: int, takes_digests: bool) -> Page | PendingCall[Page]:
        """The next page, or a call to the archive, whose result the reader fetches by itself."""
        page = await self.from_memory(position, takes_digests)
        return page or self.from_store(position, takes_digests)

    async def from_memory(self, position: int, takes_digests: bool) -> Page | None:
        """The next page, or None if it must be read `from_store`."""
        stream = self._stream
        if position < stream.first:
            return None
        page = stream.page(position, takes_digests)
        if page.after > position or position >= stream.end:
            return page
        await stream.changed.wait(lambda: stream.committed > position, 1.0)  # it is at a digest
        return page if stream.committed <= position else None

    def from_store(self, position: int, takes_digests: bool) -> PendingCall[Page]:
        until = max(self._stream.first, position + 1)
        form: Form = "digest" if takes_digests else "whole"
        return self._archive().submit(Archive.page, position, until, form)

    def position_of(self, step: int) -> PendingCall[int]:
        return self._archive().submit(Archive.position_of, step)
