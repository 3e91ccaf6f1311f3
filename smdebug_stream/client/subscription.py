"""Follows a run from any process: from its bus if that can be reached, or else from its files."""

from __future__ import annotations

import os
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..errors import Error
from ..events.assembler import Assembler
from ..events.catalog import TensorInfo
from ..events.records import Alert, DigestRecord, Event, Metric, Record, StepRecord
from ..events.step import Step, is_unfinished
from ..protocol import codec
from ..protocol.channel import Channel
from ..protocol.link import Link, live_link
from ..protocol.messages import FeedNotice, FeedProgress, SubscriberHello
from ..protocol.wire import Kind, Packet
from ..store.files.storage import Storage, storage_at
from ..store.manifest import find_manifest
from ..store.snapshot import Form, Snapshot

REMEMBERED_ALERTS = 100_000
SILENCE_SECONDS = 30.0
"""The bus sends something every few seconds. After this long a silence, we reconnect."""
AWAIT_RUN_SECONDS, REREAD_SECONDS = 0.1, 0.5
"""The polling intervals for a run that has not begun, and for a growing run's files."""
READ_AHEAD = 256
"""How many items are read from the files at a time."""
_MAX_STEP = 2**62
_ADDRESS = re.compile(r"(tcp|tls)://.*|[^/]+:\d+")


@dataclass(frozen=True)
class Gap:
    """Training steps that a subscriber was too slow for. They are in the stored run.

    Alerts are never skipped.
    """

    steps: range
    attempt: int = 0
    role: str = ""


Item = Step | Alert | Metric | Event | Gap

_KIND_OF = {Alert: Kind.ALERT, Metric: Kind.METRIC, Event: Kind.EVENT}


class _ItemQueue:
    """Assembles records into the items that a subscriber asked for, and drops duplicates.

    Duplicates arise when a bus restarts, and sends again the records that were not yet stored.
    """

    def __init__(self, kinds: list[Kind], only: tuple[str, ...], first_step: int) -> None:
        self.ready: deque[Item] = deque()
        self._kinds = kinds
        self._only = only
        self._first_step = first_step
        self._assembler = Assembler(only=only)
        self._latest: dict[tuple[int, str, str], tuple[int, int]] = {}
        """By attempt, role and mode, the last step and batch that were given."""
        self._alert_ids: dict[str, None] = {}
        """A set that keeps its order."""
        self._told_of_gap: set[str] | None = None
        """Once records have been skipped, the roles whose `Gap` has been given since."""

    def restart(self, catalog: Iterable[TensorInfo] = ()) -> None:
        """Prepare for records from another source, which has a catalog of its own."""
        self._assembler = Assembler(catalog, self._only)

    def mark_gap(self) -> None:
        self._told_of_gap = set()

    def put(self, record: Record) -> None:
        item = self._assembler.feed(record)
        if item is None:
            return
        if isinstance(item, Step) and (is_unfinished(item) or not self._note_step(item)):
            return
        if isinstance(item, Alert) and not self._note_alert(item):
            return
        in_range = item.step is None or item.step >= self._first_step
        if in_range and _KIND_OF.get(type(item), Kind.STEP) in self._kinds:
            self.ready.append(item)

    def _note_step(self, step: Step) -> bool:
        """Remember a step, and return whether it is new."""
        latest = self._latest.get((step.attempt, step.role, step.mode))
        if latest is not None and (step.step, step.batch) <= latest:
            return False
        self._latest[step.attempt, step.role, step.mode] = step.step, step.batch
        told = self._told_of_gap
        if told is not None and step.role not in told and step.mode == "train":
            told.add(step.role)
            first_missed = latest[0] + 1 if latest else 0
            self.ready.append(Gap(range(first_missed, step.step), step.attempt, step.role))
        return True

    def _note_alert(self, alert: Alert) -> bool:
        """Remember an alert, and return whether it is new."""
        if alert.id in self._alert_ids:
            return False
        self._alert_ids[alert.id] = None
        if len(self._alert_ids) > REMEMBERED_ALERTS:
            del self._alert_ids[next(iter(self._alert_ids))]
        return True


def _is_address(run: object) -> bool:
    return isinstance(run, str) and bool(_ADDRESS.fullmatch(run)) and not os.path.exists(run)


def _is_large(record: Record) -> bool:
    return isinstance(record, DigestRecord | StepRecord) and record.world > READ_AHEAD


def link_to(run: str) -> Link | None:
    """The link to a run's live bus, from its address or its folder. None if it has no bus."""
    return Link.to(run) if _is_address(run) else live_link(run)


def subscribe(
    run: str | os.PathLike[str],
    *,
    tensors: str | Sequence[str] = (),
    start: int | None = None,
    metrics: bool = False,
    events: bool = False,
    token: str | None = None,
    timeout: float = 60.0,
    digests: bool = False,
) -> Subscription:
    """Iterate over a run's steps and alerts as they happen, until it ends.

    run: its folder, its `s3://` prefix, or its bus's address. An address needs `token`, or
        SMDEBUG_STREAM_TOKEN.
    tensors: patterns of the tensors to keep in each step.
    start: the first step wanted. By default it is the next one, or the first if the run is not
        live yet or any more.
    metrics, events: also give the rules' `Metric`s, and `Event`s.
    timeout: how long to wait for the run to begin, or for a lost bus to come back.
    digests: above 1,024 ranks, give steps with a `digest`, which come far sooner.
    """
    kinds = [Kind.STEP, Kind.ALERT]
    if metrics:
        kinds.append(Kind.METRIC)
    if events:
        kinds.append(Kind.EVENT)
    only = (tensors,) if isinstance(tensors, str) else tuple(tensors)
    source = Link.to(str(run), token) if _is_address(run) else os.fspath(run)
    subscription = Subscription(source, kinds, only, start, timeout, digests=digests)
    subscription.connect_if_up()
    return subscription


class Subscription:
    """An iterator over a run's items, which reconnects by itself and repeats no step or alert."""

    def __init__(
        self,
        source: Link | str,
        kinds: list[Kind],
        only: tuple[str, ...],
        start: int | None,
        timeout: float,
        position: int | None = None,
        *,
        digests: bool = False,
        notices_only: bool = False,
    ) -> None:
        """`source` is a bus, or a run's location. Without `start` or `position`, it begins now."""
        self._source = source
        self._kinds = kinds
        self._digests = digests
        self._notices_only = notices_only
        self._start = start
        self._timeout = timeout
        self._items = _ItemQueue(kinds, only, start or 0)
        self._ended = False
        self._last_heard = time.monotonic()

        self._channel: Channel | None = None
        self._epoch = ""
        self._position = position if start is None else 0
        self._durable = self._position or 0
        """Stream positions up to here are committed, so they survive a restart of the bus."""

        self._out = source if isinstance(source, str) else ""
        self._has_read_files = False
        self._from_files: Iterator[tuple[int, Record]] | None = None

    def __iter__(self) -> Iterator[Item]:
        return self

    def __next__(self) -> Item:
        while (item := self.poll(1.0)) is None:
            if self.done:
                raise StopIteration
        return item

    @property
    def done(self) -> bool:
        return self._ended and not self._items.ready

    def poll(self, timeout: float = 0.0) -> Item | None:
        """The next item, or None if none comes in time or the run is `done`."""
        deadline = time.monotonic() + timeout
        ready = self._items.ready
        while not ready and not self._ended:
            if self._channel or self.connect_if_up():
                if self._receive(max(deadline - time.monotonic(), 0)):
                    continue
            else:
                self._without_bus(deadline)
            if time.monotonic() >= deadline:
                break
        return ready.popleft() if ready else None

    def close(self) -> None:
        self._ended = True
        self._disconnect()

    def __enter__(self) -> Subscription:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # From the bus

    def connect_if_up(self) -> bool:
        link = self._source if isinstance(self._source, Link) else live_link(self._source)
        self._channel = self._connect(link) if link else None
        if self._channel is None:
            self._position = self._position or 0  # a run that isn't live yet is read from its start
            if link and isinstance(self._source, str):  # its launcher is alive, so a bus will come
                self._last_heard = time.monotonic()
            return False
        welcome = self._channel.welcome
        self._items.restart()
        self._from_files = None
        self._epoch = welcome.epoch
        self._position = welcome.position
        self._durable = min(welcome.position, welcome.committed)
        self._out = self._out or welcome.out
        return True

    def _connect(self, link: Link) -> Channel | None:
        hello = SubscriberHello(
            kinds=list(self._kinds),
            position=self._position,
            epoch=self._epoch,
            durable=self._durable,
            first_step=self._start,
            from_origin=self._start is None,
            digests=self._digests,
            notices_only=self._notices_only,
        )
        try:
            return Channel(link, hello)
        except OSError:
            return None

    def _receive(self, timeout: float) -> bool:
        """Handle the next message from the bus, and return whether one came in time."""
        assert self._channel
        try:
            packet = self._channel.receive(timeout)
        except OSError:
            self._disconnect()
            return False
        if packet is None:
            if time.monotonic() - self._channel.heard > SILENCE_SECONDS:
                self._disconnect()
            return False
        self._last_heard = time.monotonic()
        self._take(packet)
        return True

    def _take(self, packet: Packet) -> None:
        if packet.kind == Kind.ACK:
            self._position = packet.seq
            self._durable = min(packet.seq, packet.read(FeedProgress).committed)
        elif packet.kind == Kind.COMMAND:
            notice: FeedNotice = packet.read(FeedNotice)
            if notice.missed:
                self._items.mark_gap()
            if notice.finished:
                self.close()
        else:
            self._items.put(codec.decode(packet))

    def _disconnect(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    # From the files

    def _without_bus(self, deadline: float) -> None:
        self._from_files = self._from_files or self._open_files()
        for position, record in self._from_files or ():
            self._position = self._durable = position + 1
            self._last_heard = time.monotonic()
            self._items.put(record)
            if len(self._items.ready) >= READ_AHEAD or _is_large(record):
                return
        self._from_files = None
        if self._ended or self._items.ready:
            return
        if time.monotonic() - self._last_heard > self._timeout:
            where = self._source.address if isinstance(self._source, Link) else self._source
            raise Error(f"nothing has been heard from a run at {where} for {self._timeout:g} s")
        pause = REREAD_SECONDS if self._has_read_files else AWAIT_RUN_SECONDS
        time.sleep(max(min(deadline - time.monotonic(), pause), 0))

    def _open_files(self) -> Iterator[tuple[int, Record]] | None:
        """Open the stored records. None while a bus is expected, or the run has not begun."""
        by_location = isinstance(self._source, str)
        if not self._out or (by_location and live_link(self._out)):
            return None
        storage = storage_at(self._out)
        manifest = find_manifest(storage)
        if manifest is None:
            return None
        finished = bool(manifest.get("finished"))
        if not finished and not by_location:
            return None
        self._has_read_files = True
        return self._read_files(storage, finished)

    def _read_files(self, storage: Storage, finished: bool) -> Iterator[tuple[int, Record]]:
        snapshot = Snapshot(storage)
        self._items.restart(snapshot.catalog.entries)
        form: Form = "digest" if self._digests or Kind.STEP not in self._kinds else "whole"
        yield from snapshot.records(self._durable, range(self._start or 0, _MAX_STEP), form=form)
        self._position = self._durable = max(self._durable, snapshot.end)
        self._ended = finished
