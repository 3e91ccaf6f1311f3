"""The writer actor: pulls commits from the merge actor and stores them, until the run is closed.

On any trouble it starts over from what the store holds. Nothing is lost meanwhile, since the ranks
keep their frames until they are stored. Once another writer has the run, it stops for good.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time

from ...store.files.fencing import Replaced, Token
from ...store.files.storage import storage_at
from ...store.write.writer import Writer
from ..settings import BusSettings
from .merge_actor import CallMerge, MergeAway, MergeHandle

log = logging.getLogger("smdebug_stream")

RETRY_SECONDS = 1.0
RECOVERY_SECONDS = 5.0


class WriterLoop:
    def __init__(self, settings: BusSettings, call: CallMerge, stop: threading.Event) -> None:
        self._out = settings.out
        self._holder = settings.holder
        self._call = call
        self._stop = stop
        self._writer: Writer | None = None
        self._token: Token | None = None
        self._merge: MergeHandle | None = None
        self._failed_at: float | None = None
        """The latest failure, until writing works again."""
        self._told_of_undeleted = False

    def run(self) -> None:
        while not self._stop.is_set():
            try:
                self._write_to_the_end()
            except MergeAway:
                if self._writer and self._writer.is_flushing:
                    self._discard_the_writer()
                self._stop.wait(0.1)
            except Replaced as error:
                self._failed_at = None
                self._fail(error, "nothing more is stored from here")
                self._stop.wait()
            except Exception as error:
                self._fail(error, "it is tried again, and nothing is lost meanwhile")
                self._stop.wait(RETRY_SECONDS)

    def _write_to_the_end(self) -> None:
        storage = storage_at(self._out)
        writer = self._writer = self._writer or Writer(storage, self._holder, self._token)
        self._token = writer.token
        merge = self._merge = MergeHandle.starting(self._call, writer.recovered)
        writer.delegate = merge.flush
        while not writer.metadata.closed:
            members = len((writer.metadata.merge or {}).get("members", ()))
            commit = merge.next_commit(writer.position, members, storage.commit_seconds)
            if commit.last > writer.position:
                flush = commit.metadata.closed
                writer.commit(
                    commit.messages, commit.last, commit.metadata, flush, commit.news, commit.pieces
                )
                self._recover(merge)
            if writer.undeleted and not self._told_of_undeleted:
                merge.report_fault("deleting", writer.undeleted)
                self._told_of_undeleted = True
        writer.finish()
        while not self._stop.is_set():  # a merge actor that restarts now must still hear of it
            merge.mark_finished()
            self._stop.wait(0.5)

    def _recover(self, merge: MergeHandle) -> None:
        """A nearly full disk takes a small commit now and then, which is not worth telling."""
        if self._failed_at is not None and time.monotonic() - self._failed_at > RECOVERY_SECONDS:
            self._failed_at = None
            merge.report_writing(None)

    def _fail(self, error: Exception, outlook: str) -> None:
        is_news = self._failed_at is None
        self._failed_at = time.monotonic()
        if is_news:
            log.warning("smdebug_stream: can't write to %s: %s", self._out, error)
        self._discard_the_writer()
        if self._merge and is_news:
            with contextlib.suppress(MergeAway):
                self._merge.report_writing(f"{error}; {outlook}")

    def _discard_the_writer(self) -> None:
        if self._writer:
            self._writer.discard()
            self._writer = None
