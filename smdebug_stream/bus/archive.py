"""The actor that reads the stream back from the store, for those who have fallen behind.

It is also where a step comes from in full, when the stream has only its digest.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator

from ..protocol import codec
from ..store.files.storage import storage_at
from ..store.snapshot import Form, Snapshot
from .stream.buffer import Page, page_of

MAX_READERS, READER_SECONDS = 8, 30.0
"""How many places in the store are held for readers, and how long. Each holds a file's records."""

_Placed = Iterator[tuple[int, bytes]]


class Archive:
    def __init__(self, out: str) -> None:
        self._out = out
        self._readers: dict[tuple[int, Form], _Placed] = {}
        """By the position that each has come to."""

    async def page(self, position: int, until: int, form: Form) -> Page:
        """All before `until` is stored, and from there on the asker is served from memory."""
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
        """Where the first stored file that reaches this step begins."""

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
