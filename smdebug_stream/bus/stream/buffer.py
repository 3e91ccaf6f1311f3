"""The run's stream as the merge actor holds it: all that is not yet on disk, and a little more.

    0 ········· first ───────── committed ───────── end
      only on disk    in both         only in memory

A reader that asks for a position before `first` is served by the archive.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...protocol import wire
from ...protocol.wire import Kind
from ..waiters import Waiters

KEPT_RECORDS, KEPT_BYTES = 4096, 32 << 20
"""How much stays in memory of what is already stored."""
KEPT_FOR_RULES = 8
"""That many times more is kept for rules that lag, which reading it back would slow further."""
MAX_UNCOMMITTED = 256 << 20
"""While more than this waits for the store, the bus stops reading, and the ranks spool."""
PAGE_RECORDS, PAGE_BYTES = 256, 16 << 20


class Page(NamedTuple):
    """A batch of consecutive messages from the stream."""

    messages: list[bytes]
    after: int
    """The position from which to ask for the next page."""


class Stream:
    """The newest part of the stream, as encoded messages in memory."""

    def __init__(self, position: int) -> None:
        self.first = self.committed = self.end = position
        self.uncommitted_bytes = 0
        self.total_bytes = 0
        """The size of all that was appended in this epoch."""
        self._messages: deque[bytes] = deque()
        self._kept_bytes = 0
        self._waiters = Waiters()

    @property
    def congested(self) -> bool:
        return self.uncommitted_bytes > MAX_UNCOMMITTED

    def append(self, message: bytes) -> None:
        self._messages.append(message)
        self.uncommitted_bytes += len(message)
        self.total_bytes += len(message)
        self.end += 1
        self._waiters.notify()

    async def wait(self, condition: Callable[[], object], timeout: float) -> None:
        """Wait until `condition()` holds or the time is up. It is tested at each change."""
        await self._waiters.wait(condition, timeout)

    def commit(self, position: int, rules_at: int) -> None:
        """All before `position` is on disk, and the slowest rules have come to `rules_at`."""
        newly_stored = self.since(self.committed)[: max(position - self.committed, 0)]
        size = sum(map(len, newly_stored))
        self.uncommitted_bytes -= size
        self._kept_bytes += size
        self.committed += len(newly_stored)
        while self.first < self.committed and self._keeps_too_much(rules_at):
            self._kept_bytes -= len(self._messages.popleft())
            self.first += 1
        self._waiters.notify()

    def since(self, position: int) -> list[bytes]:
        """What is in memory from `position` on."""
        newest_first = itertools.islice(reversed(self._messages), max(self.end - position, 0))
        return list(newest_first)[::-1]

    def page(self, position: int, takes_digests: bool) -> Page:
        """Some of the messages in memory. It may end before a digest, and so be empty."""
        messages: Iterable[bytes] = self.since(position)
        if not takes_digests:
            messages = itertools.takewhile(lambda each: wire.kind_of(each) != Kind.DIGEST, messages)
        return page_of(enumerate(messages, position), position)

    def _keeps_too_much(self, rules_at: int) -> bool:
        times = KEPT_FOR_RULES if self.first >= rules_at else 1
        too_many = self.committed - self.first > times * KEPT_RECORDS
        return too_many or self._kept_bytes > times * KEPT_BYTES


def page_of(source: Iterable[tuple[int, bytes]], after_if_empty: int) -> Page:
    """Make a page of the first messages of `source`, which yields each with its position."""
    messages = []
    size = 0
    after = after_if_empty
    for position, message in source:
        after = position + 1
        if message:
            messages.append(message)
        size += len(message)
        if len(messages) >= PAGE_RECORDS or size >= PAGE_BYTES:
            break
    return Page(messages, after)
