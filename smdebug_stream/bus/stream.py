"""The run's one numbered stream of records, as the merge actor has it in memory.

    0 ········· first ───────── committed ───────── end
      only on disk    in both         only in memory

A reader that asks for a position before `first` is served by the archive.
"""

from __future__ import annotations

import itertools
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..events.catalog import Catalog, TensorInfo
from ..events.records import Alert, CatalogRecord, DigestRecord, Event, Record, StepRecord
from ..events.roles import main_role
from ..masking import masked
from ..protocol import codec, wire
from ..protocol.wire import Kind
from ..store.commit_metadata import Checkpoint, CommitMarker
from .lifecycle import Lifecycle
from .merge.machine import Merge
from .waiters import Waiters

KEPT_RECORDS, KEPT_BYTES = 4096, 32 << 20
"""How much stays in memory of what is already stored."""
KEPT_FOR_RULES = 8
"""This many times as much is kept for rules that lag, since reading the store would slow them."""
MAX_UNCOMMITTED = 256 << 20
"""While more than this waits for the store, the bus stops reading, and the ranks spool."""
PAGE_RECORDS, PAGE_BYTES = 256, 16 << 20
ROUTINE_EVENTS = ("tick", "spans", "system")
"""Events that wake no reader. They go with the next record that does, or within a second."""
MAX_NOTICES = 1000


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
        self._messages: deque[bytes] = deque()
        self._kept_bytes = 0
        self.changed = Waiters()

    @property
    def congested(self) -> bool:
        return self.uncommitted_bytes > MAX_UNCOMMITTED

    def append(self, message: bytes) -> None:
        self._messages.append(message)
        self.uncommitted_bytes += len(message)
        self.end += 1
        self.changed.notify()

    def commit(self, position: int, rules_at: int) -> None:
        """Note that all before `position` is on disk, and drop what need not be kept of it."""
        newly_stored = self.since(self.committed)[: max(position - self.committed, 0)]
        size = sum(map(len, newly_stored))
        self.uncommitted_bytes -= size
        self._kept_bytes += size
        self.committed += len(newly_stored)
        while self.first < self.committed and self._keeps_too_much(rules_at):
            self._kept_bytes -= len(self._messages.popleft())
            self.first += 1
        self.changed.notify()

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


class Sequencer:
    """Gives every record its position in the stream, and notes who should be woken for it."""

    def __init__(self, stream: Stream, merge: Merge, catalog: Catalog, run: Lifecycle) -> None:
        self.stream = stream
        self.run = run
        self.catalog = catalog
        self.latest_steps: Counter[str] = Counter()
        """By role."""
        self.notices: deque[tuple[int, bytes]] = deque()
        """The latest alerts and "stop" events, with their positions. Hosts wait only for these,
        and a subscriber that skips ahead still gets them."""
        self.notices_from = stream.end
        self.noticed = Waiters()

        # Each is the position after the last record that this reader should get at once.
        self.urgent_for_rules = stream.end
        self.urgent_for_writer = 0

        self._merge = merge

    @property
    def latest_step(self) -> int:
        """That of the main role."""
        return self.latest_steps[main_role(self.latest_steps)]

    def publish(self, *records: Record) -> None:
        for record in records:
            position = self.stream.end
            message = codec.encode(record, position)
            self.stream.append(message)
            after = position + 1
            if isinstance(record, DigestRecord) or (
                isinstance(record, StepRecord) and record.part == "main"
            ):
                self.latest_steps[record.key.role] = record.key.step
                self.urgent_for_rules = after
            elif isinstance(record, Event) and record.kind not in ROUTINE_EVENTS:
                self.urgent_for_rules = after
                if record.kind == "exit":  # its process waits until it is stored
                    self.urgent_for_writer = after
                elif record.kind == "stop":
                    self._give_notice(position, message)
            elif isinstance(record, Alert):
                self._give_notice(position, message)

    def event(
        self,
        kind: str,
        data: Mapping[str, Any],
        at: float | None = None,
        rank: int | None = None,
        role: str = "",
    ) -> None:
        """Publish an event of the bus's or a host's own, unless the run has ended."""
        if self.run.open:
            when = time.time() if at is None else at
            step = self.latest_steps.get(role, self.latest_step)
            place: dict[str, Any] = {"attempt": self._merge.attempt, "role": role, "rank": rank}
            self.publish(Event(kind=kind, time=when, **place, step=step, data=data))

    def fault(self, where: str, error: str) -> None:
        self.event("fault", {"where": where, "error": masked(error)})

    def intern(self, entries: list[TensorInfo]) -> list[int]:
        """Return these tensors' indices in the run's catalog, and publish those that are new."""
        known = len(self.catalog)
        indices = [self.catalog.intern(entry) for entry in entries]
        if len(self.catalog) > known:
            self.publish(CatalogRecord(self.catalog.entries[known:]))
        return indices

    def store_state(self, state: Checkpoint | CommitMarker) -> None:
        """Have the writer store some state. It takes a position, but no reader sees it."""
        self.stream.append(wire.encode(Kind.STATE, state, seq=self.stream.end))

    def _give_notice(self, position: int, message: bytes) -> None:
        self.notices.append((position, message))
        if len(self.notices) > MAX_NOTICES:
            self.notices_from = self.notices.popleft()[0] + 1
        self.noticed.notify()
