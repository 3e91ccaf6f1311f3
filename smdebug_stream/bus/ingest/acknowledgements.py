"""Tells each publisher how far its frames are on disk, so that it can let go of them."""

from __future__ import annotations

from ..merge.machine import Merge
from .peers import Ack, Peers


class Acknowledgements:
    """Receipts are drawn up when the writer takes a commit, and count once it has stored it."""

    def __init__(self, merge: Merge, peers: Peers, position: int) -> None:
        self.frames_stored = 0
        self._merge = merge
        self._peers = peers
        self._drawn_up_at = -1
        self._drafts: dict[str, Ack] = {}
        self._stored = self._drafts
        self.writer_takes(position)
        self.writer_stored(position)

    def of(self, incarnation: str) -> Ack:
        return self._stored.get(incarnation, (0, False))

    def writer_takes(self, position: int) -> None:
        """A side has no end to store."""
        if self._drawn_up_at == self._merge.changes:
            return
        self._drawn_up_at = self._merge.changes
        self._drafts_position = position
        self._drafts = {
            incarnation: (each.through, each.ended is not None or each.identity.role != "rank")
            for incarnation, each in self._merge.members.items()
        }

    def writer_stored(self, position: int) -> None:
        if position < self._drafts_position or self._stored is self._drafts:
            return
        before, self._stored = self._stored, self._drafts
        self.frames_stored = sum(through for through, _ in self._stored.values())
        self._peers.acknowledge(
            each for each in self._stored.items() if before.get(each[0]) != each[1]
        )
