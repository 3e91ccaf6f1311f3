"""Gives every record its position in the run's one stream, and notes who should be woken for it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from ...events.catalog import Catalog, TensorInfo
from ...events.records import Alert, CatalogRecord, DigestRecord, Event, StepRecord
from ...masking import masked
from ...protocol import codec, wire
from ...store.commit_metadata import Checkpoint, CommitMarker
from ..lifecycle import Lifecycle
from ..merge.machine import Gathered, Merge, Merged
from ..shards.placements import Placements
from ..waiters import Waiters
from .buffer import Stream

ROUTINE_EVENTS = ("tick", "spans", "system")
"""These wake nobody. They go with the next record that does, or within a second."""
MAX_NOTICES = 1000


class Sequencer:
    """Appends records to the stream. Everything that enters the stream goes through it."""

    def __init__(self, stream: Stream, merge: Merge, catalog: Catalog, run: Lifecycle) -> None:
        self.catalog = catalog
        self.latest_step = 0
        self.placements = Placements()
        self.notices: deque[tuple[int, bytes]] = deque()
        """The latest alerts and "stop" events, with their positions. Hosts wait only for these,
        and a subscriber that skips ahead still gets them."""
        self.notices_from = stream.end
        self.noticed = Waiters()

        # Each is the position after the last record that some reader should get at once.
        self.urgent_for_rules = stream.end
        self.urgent_for_hosts = stream.end
        self.urgent_for_writer = 0

        self._stream = stream
        self._merge = merge
        self._run = run

    def publish(self, *records: Merged) -> None:
        for record in records:
            position = self._stream.end
            if isinstance(record, Gathered):
                record = self.placements.place(record, position, self.catalog)
            message = codec.encode(record, position)
            self._stream.append(message)
            after = position + 1
            if isinstance(record, DigestRecord) or (
                isinstance(record, StepRecord) and record.part == "main"
            ):
                self.latest_step = record.key.step
                self.urgent_for_rules = after
            elif isinstance(record, Event) and record.kind not in ROUTINE_EVENTS:
                self.urgent_for_rules = self.urgent_for_hosts = after
                if record.kind == "exit":  # its process waits until it is stored
                    self.urgent_for_writer = after
                elif record.kind == "stop":
                    self._give_notice(position, message)
            elif isinstance(record, Alert):
                self.urgent_for_hosts = after
                self._give_notice(position, message)

    def event(self, kind: str, data: Mapping[str, Any], at: float | None = None) -> None:
        """Publish an event of the bus's or a host's own, unless the run has ended."""
        if self._run.open:
            when = time.time() if at is None else at
            attempt = self._merge.attempt
            self.publish(
                Event(kind=kind, time=when, attempt=attempt, step=self.latest_step, data=data)
            )

    def fault(self, where: str, error: str) -> None:
        self.event("fault", {"where": where, "error": masked(error)})

    def intern(self, entries: list[TensorInfo]) -> list[int]:
        """Their indices in the run's catalog. Those that are new to it are published."""
        known = len(self.catalog)
        indices = [self.catalog.intern(entry) for entry in entries]
        if len(self.catalog) > known:
            self.publish(CatalogRecord(self.catalog.entries[known:]))
        return indices

    def keep(self, state: Checkpoint | CommitMarker) -> None:
        """Have the writer store some state. It takes a position, but no reader sees it."""
        self._stream.append(wire.encode(wire.Kind.STATE, state, seq=self._stream.end))

    def _give_notice(self, position: int, message: bytes) -> None:
        self.notices.append((position, message))
        if len(self.notices) > MAX_NOTICES:
            self.notices_from = self.notices.popleft()[0] + 1
        self.noticed.notify()
