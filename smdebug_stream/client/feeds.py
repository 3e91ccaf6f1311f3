"""Iterators over a run's steps, alerts and events, for `watch` and the exporters.

Each yields None now and then while nothing happens, so that its consumer can redraw or stop.
"""

from __future__ import annotations

import time
from collections.abc import Iterator

from ..errors import Error
from ..events.assembler import Assembler
from ..events.records import Alert, CatalogRecord
from ..store.files.storage import storage_at
from ..store.inspection import Inspection
from ..store.manifest import find_manifest, read_manifest
from ..store.snapshot import Snapshot
from .subscription import Item, subscribe

RECENT_STEPS, RECENT_DIGESTS = 400, 40
POLL_SECONDS = 0.25
REREAD_SECONDS = 1.0


def recent(
    run: str, tensors: tuple[str, ...], timeout: float, digests: bool = False
) -> Iterator[Item | None]:
    """Yield all of a run's alerts, and its steps from a few hundred before the latest."""
    start, earlier = _recent_start(run)
    yield from earlier
    given = {alert.id for alert in earlier}
    with subscribe(
        run,
        tensors=tensors,
        start=start,
        metrics=True,
        events=True,
        timeout=timeout,
        digests=digests,
    ) as subscription:
        while not subscription.done:
            item = subscription.poll(POLL_SECONDS)
            if not (isinstance(item, Alert) and item.id in given):
                yield item


def _recent_start(run: str) -> tuple[int, list[Alert]]:
    """The first of the recent steps, and the alerts before it."""
    try:
        stored = Inspection(run)
        snapshot = stored.snapshot
        reach = RECENT_DIGESTS if snapshot.parts("digests") else RECENT_STEPS
        start = max((part.max_step for part in snapshot.parts("steps")), default=0) - reach
        if start > 0:
            return start, [alert for alert in stored.alerts() if alert.step < start]
    except Error:  # an address, or a run that has not begun
        pass
    return 0, []


def all_stored(run: str, timeout: float = 0) -> Iterator[Item | None]:
    """Yield everything in a run's files, full tensors too, until the run is finished."""
    storage = storage_at(run)
    deadline = time.monotonic() + timeout
    while find_manifest(storage) is None and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)

    assembler = Assembler()
    position = 0
    while True:
        finished = read_manifest(storage).get("finished")  # first, so no record is missed
        snapshot = Snapshot(storage)
        assembler.feed(CatalogRecord(snapshot.catalog.entries))  # the snapshot repairs it
        for _, record in snapshot.records(position):
            yield assembler.feed(record)
        if finished:
            return
        position = max(position, snapshot.end)
        yield None
        time.sleep(REREAD_SECONDS)
