"""The trial of a run that is on disk or S3, and `create_trial`, which waits for one.

Saving takes a moment, so a trial waits for what the hooks of its own process have saved.
"""

from __future__ import annotations

import functools
import os
import time
from collections import Counter

from ..errors import Error
from ..events.rows import Array
from ..job_log import log
from ..store.files.storage import storage_at
from ..store.manifest import may_be_a_run
from ..store.run import Run
from .exceptions import MissingCollectionFiles, SMDebugNotImplementedError
from .saving import progress
from .saving.index import SAVED, SavedTensor
from .trial import POLL_SECONDS, StepRange, Trial

BACKOFF_FACTOR = 2
"""After reading the run, a trial leaves it alone for this many times as long as the reading took.
A loop of calls then spends at most a third of its time on reading."""
OWN_WRITES_SECONDS = 60.0
"""How long a trial waits for its own process's values while none of them comes."""


class StoredTrial(Trial):
    """A trial that reads a run's files, on disk or S3."""

    def __init__(self, name: str, path: str, range_steps: StepRange | None = None) -> None:
        super().__init__(name, path, range_steps)
        self._run = Run(path)
        self._events_taken = 0
        self._events_by_writer = Counter[str]()
        self._next_read = 0.0
        self.refresh_data()

    def maybe_refresh(self, name: str | None = None) -> None:
        if not self.dynamic_refresh:
            return
        if time.monotonic() >= self._next_read or self._lacking(self._sent_from_here()):
            super().maybe_refresh(name)

    def refresh_data(self) -> None:
        self._read()
        sent = self._sent_from_here()
        deadline = time.monotonic() + OWN_WRITES_SECONDS
        while (lacking := self._lacking(sent)) and not self._index.ended:
            if time.monotonic() > deadline:
                log.warning("smdebug_stream: the latest values are not yet stored in %s", self.path)
                for each in lacking:
                    each.is_overdue = True
                return
            time.sleep(POLL_SECONDS)
            before = sum(self._events_by_writer[each.writer] for each in lacking)
            self._read()
            if sum(self._events_by_writer[each.writer] for each in lacking) > before:
                deadline = time.monotonic() + OWN_WRITES_SECONDS

    def _sent_from_here(self) -> dict[progress.SaverProgress, int]:
        """How many events each saver of this process has sent to the run."""
        sent = {}
        for each in progress.writing_to(self._run.location, self._events_by_writer):
            if flush := each.flush:
                flush()
            if self._events_by_writer[each.writer] >= each.events_sent:
                each.is_overdue = False
            if not each.is_overdue:
                sent[each] = each.events_sent
        return sent

    def _lacking(self, sent: dict[progress.SaverProgress, int]) -> list[progress.SaverProgress]:
        return [each for each in sent if self._events_by_writer[each.writer] < sent[each]]

    def _read(self) -> None:
        began = time.monotonic()
        ended = self._run.finished  # asked first: if it has ended, the events below are all there
        events = self._run.events(SAVED)
        for event in events[self._events_taken :]:
            self._events_by_writer[event.data.get("writer", "")] += 1
            step = event.data.get("step")  # a header has none
            if step is None or self._in_range(step):
                self._index.add(event)
        self._events_taken = len(events)
        self._index.ended = ended
        now = time.monotonic()
        self._next_read = now + BACKOFF_FACTOR * (now - began)

    def _in_range(self, step: int) -> bool:
        first, end = self.range_steps or (None, None)
        return (first or 0) <= step and (end is None or step < end)

    def _load(self, item: SavedTensor) -> Array | None:
        key = item.key
        try:
            return self._run.tensor(
                item.saved["stored"],
                key.step,
                rank=item.rank,
                mode=key.mode,
                batch=key.batch,
                attempt=key.attempt,
            )
        except KeyError:
            return None


def create_trial(
    path: str | os.PathLike[str],
    name: str | None = None,
    profiler: bool = False,
    output_dir: str | None = None,
    *,
    range_steps: StepRange | None = None,
    timeout: float = 600.0,
    check: bool = False,
    index_mode: bool = True,
    cache: bool = False,
    parallel: bool = False,
) -> Trial:
    """Open what a hook saved in a run, waiting up to `timeout` seconds for the job's first step.

    The folder of one of this process's hooks leads to the run that the hook records in.
    `output_dir` and the last four arguments are smdebug's, and have no effect.
    """
    if profiler:
        raise SMDebugNotImplementedError(
            "profiler data is in open_run(path).table('spans') and table('system')"
        )
    given = os.fspath(path)
    if not os.path.exists(given):
        given = given.strip()
    name = name or os.path.basename(given.rstrip("/"))
    deadline = time.monotonic() + timeout
    storages = functools.cache(storage_at)
    trial = None
    while True:
        location = progress.run_of(given)
        present = storages(location).names()
        if may_be_a_run(present):
            if trial is None or trial.path != location:
                trial = StoredTrial(name, location, range_steps)
            trial.refresh_data()
            if trial._index.collections:
                return trial
            if trial.loaded_all_steps:
                raise MissingCollectionFiles(
                    f"no hook saved collections in {location}; open_run reads its statistics"
                )
        elif "collections" in present:
            raise Error(
                f"smdebug wrote {location};"
                f" convert it with: smdebug-stream import {location} --out RUN"
            )
        if time.monotonic() > deadline:
            raise MissingCollectionFiles(
                f"no job has saved anything in {location} within {timeout:g} s"
            )
        time.sleep(POLL_SECONDS)
