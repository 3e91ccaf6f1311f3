"""Gives a reader the stream's next page, or a ticket for it if it must come from the store."""

from __future__ import annotations

from .actors import ActorLauncher, ArchiveRequest
from .stream.buffer import Page, Stream


class Pages:
    def __init__(self, stream: Stream, actor_launcher: ActorLauncher) -> None:
        self._stream = stream
        self._actor_launcher = actor_launcher

    async def starting_at(self, position: int, takes_digests: bool) -> Page | ArchiveRequest:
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
        return self._actor_launcher.archive().submit("page", position, until, form)
