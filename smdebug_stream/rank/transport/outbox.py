"""The retransmission buffer: frames that the bus has not yet acknowledged as stored.

Invariants:
- A frame that has been given a number is never dropped. It leaves when the bus acknowledges it.
- Every frame in the spool is older than every frame in memory, so the spool is sent first.
- The catalog's entries go ahead of the frames that use them, both in the spool and on the wire.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from ...events.catalog import TensorInfo
from ...protocol import wire
from ...protocol.messages import CatalogPage, Outgoing
from .spool import Spool

MEMORY_BYTES = 32 << 20
SPOOL_BYTES = 1 << 30
MAX_SECONDS_IN_MEMORY = 5.0
_BYTES_PER_TAKE = 1 << 20
_ENTRIES_PER_PAGE = 2000


class _Numbered(NamedTuple):
    """An encoded frame, with its sequence number and the time at which it was added."""

    seq: int
    added: float
    data: bytes


class Outbox:
    """Numbers frames and keeps them until acknowledged: the newest in memory, the rest on disk."""

    def __init__(
        self, spool: Spool | None, catalog: list[TensorInfo], spool_bytes: int = SPOOL_BYTES
    ) -> None:
        """`catalog` may grow while the outbox is in use."""
        self._spool = spool
        self._catalog = catalog
        self._spool_bytes = spool_bytes
        self._last_seq = 0
        self._acknowledged = 0

        self._sent: deque[_Numbered] = deque()
        self._unsent: deque[_Numbered] = deque()
        self._bytes_in_memory = 0
        self._entries_sent = 0

        self._spooled_through = 0
        self._entries_spooled = 0
        self._spool_cursor = spool.start if spool else 0
        """The spool has been sent up to this byte."""

    @property
    def delivered(self) -> bool:
        return self._acknowledged == self._last_seq

    @property
    def full(self) -> bool:
        """Whether new frames must be dropped."""
        if self._bytes_in_memory > MEMORY_BYTES:
            return True
        return self._spool is not None and self._spool.size > self._spool_bytes

    @property
    def between_messages(self) -> bool:
        """Whether `take` has stopped at a message's end. It may cut the spool at any byte."""
        return self._spool is None or self._spool_cursor in (self._spool.start, self._spool.size)

    def add(self, frame: Outgoing, now: float) -> None:
        """Number and keep a frame. Raises, using no number, if it won't encode or is too large."""
        data = frame.head.encode(frame.body, self._last_seq + 1)
        wire.read_header(data, wire.MAX_FRAME_BYTES)
        self._last_seq += 1
        self._unsent.append(_Numbered(self._last_seq, now, data))
        self._bytes_in_memory += len(data)
        if self._bytes_in_memory > MEMORY_BYTES:
            self.spill()

    def rewind(self) -> None:
        """Mark every unacknowledged frame as unsent, for a new connection."""
        self._unsent.extendleft(reversed(self._sent))
        self._sent.clear()
        self._entries_sent = 0
        self._spool_cursor = self._spool.start if self._spool else 0

    def take(self) -> bytes:
        """The next bytes to send."""
        if self._spool and self._spool_cursor < self._spool.size:
            data = self._spool.read(self._spool_cursor)
            self._spool_cursor += len(data)
            return data
        pages, self._entries_sent = self._catalog_from(self._entries_sent)
        parts = [pages]
        size = 0
        while self._unsent and size < _BYTES_PER_TAKE:
            frame = self._unsent.popleft()
            self._sent.append(frame)
            parts.append(frame.data)
            size += len(frame.data)
        return b"".join(parts)

    def acknowledge(self, seq: int) -> None:
        self._acknowledged = max(self._acknowledged, seq)
        for frames in (self._sent, self._unsent):
            while frames and frames[0].seq <= seq:
                self._bytes_in_memory -= len(frames.popleft().data)
        spool = self._spool
        if spool is None or spool.size == spool.start:
            return
        if seq >= self._spooled_through and self.between_messages:
            spool.empty()
            self._spool_cursor = spool.start
            self._entries_spooled = 0

    def overdue(self, now: float) -> bool:
        """Whether a frame has waited so long that it belongs on disk."""
        frames = self._sent or self._unsent
        return bool(frames) and now - frames[0].added > MAX_SECONDS_IN_MEMORY

    def spill(self) -> bool:
        """Move what is in memory to the spool. False if the disk won't take it."""
        frames = [*self._sent, *self._unsent]
        if not frames:
            return True
        if self._spool is None:
            return False
        pages, entries = self._catalog_from(self._entries_spooled)
        try:
            self._spool.append(b"".join([pages, *(frame.data for frame in frames)]))
        except OSError:
            return False
        self._spooled_through = frames[-1].seq
        self._entries_spooled = entries
        self._sent.clear()
        self._unsent.clear()
        self._bytes_in_memory = 0
        return True

    def _catalog_from(self, start: int) -> tuple[bytes, int]:
        """The messages that describe the entries from `start` on, and where they end."""
        end = len(self._catalog)
        pages = [
            CatalogPage(start=at, entries=self._catalog[at : min(at + _ENTRIES_PER_PAGE, end)])
            for at in range(start, end, _ENTRIES_PER_PAGE)
        ]
        return b"".join(page.encode() for page in pages), end
