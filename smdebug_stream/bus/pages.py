"""Gives a reader the stream's next page, or a ticket for it if it must come from the store."""

from __future__ import annotations

from .actors import Crew, Ticket
from .stream.buffer import Page, Stream


class Pages:
    def __init__(self, stream: Stream, crew: Crew) -> None:
        self._stream = stream
        self._crew = crew

    async def starting_at(self, position: int, takes_digests: bool) -> Page | Ticket:
        stream = self._stream
        until = stream.first
        if position >= stream.first:
            page = stream.page(position, takes_digests)
            if page.after > position or position >= stream.end:
                return page
            await stream.wait(lambda: stream.committed > position, 1.0)  # it is at a digest
            if stream.committed <= position:
                return page
            until = position + 1
        form = "digest" if takes_digests else "whole"
        return self._crew.archive().submit("page", position, until, form)
