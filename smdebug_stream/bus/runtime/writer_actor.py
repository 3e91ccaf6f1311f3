"""The writer actor, which pulls commits from the merge actor and stores them until the run closes.

After any error it starts over from what the store holds. Nothing is lost meanwhile, since the ranks
keep their frames until they are stored. Once another writer has taken over the run, it stops.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time

from ...errors import Error
from ...protocol import codec, wire
from ...store import log_format
from ...store.commit_metadata import Checkpoint, CommitMarker
from ...store.files.fencing import Token, WriterFenced
from ...store.files.storage import storage_at
from ...store.write.writer import Writer
from ..actors import ActorProxy, ActorUnavailable
from ..coordinator import Coordinator
from ..error_log import ErrorLog
from ..settings import BusSettings
from .merge_actor import CoordinatorProxy, MergeService

log = logging.getLogger("smdebug_stream")

RETRY_SECONDS = 1.0
THINNING_SECONDS = 0.5
"""The time for thinning between two commits, since rules see a step only once it is stored."""
RECOVERY_SECONDS = 5.0
"""Writing counts as working again after this long without an error. A nearly full disk accepts a
small commit now and then, which is not worth reporting."""


class WriterLoop:
    """The writer actor's main loop, with its retries."""

    def __init__(
        self,
        settings: BusSettings,
        merge: ActorProxy[MergeService],
        stop: threading.Event,
        logs_to_terminal: bool = False,
    ) -> None:
        """With `logs_to_terminal`, a store failure such as a full disk gets no traceback."""
        self._out = settings.out
        self._holder = settings.holder
        self._limits = settings.disk
        self._merge = merge
        self._stop = stop
        self._logs_to_terminal = logs_to_terminal
        self._errors = ErrorLog()
        self._writer: Writer | None = None
        self._token: Token | None = None
        self._coordinator: CoordinatorProxy | None = None
        self._failed_at: float | None = None
        """The time of the latest failure, until writing works again."""
        self._has_reported_undeleted = False
        self._reported_limits: set[str] = set()
        """The problems with disk space that have been reported, and are not over."""

    def run(self) -> None:
        while not self._stop.is_set():
            try:
                self._write_until_closed()
            except ActorUnavailable:
                if self._writer and self._writer.is_flushing:
                    self._discard_writer()
                self._stop.wait(0.1)
            except WriterFenced as error:
                self._failed_at = None
                self._fail(error, "nothing more is stored from here")
                self._stop.wait()
            except Exception as error:
                self._fail(error, "it is tried again, and nothing is lost meanwhile")
                self._stop.wait(RETRY_SECONDS)

    def _write_until_closed(self) -> None:
        storage = storage_at(self._out)
        writer = self._writer = self._writer or Writer(
            storage, self._holder, self._token, self._limits
        )
        self._token = writer.token
        coordinator = self._coordinator = CoordinatorProxy.start(self._merge, writer.recovered)
        writer.flush_on_shards = lambda shares: coordinator.call_blocking(
            Coordinator.flush_shards, shares
        )
        is_thinning = False
        while not writer.metadata.closed:
            linger = 0.0 if is_thinning else storage.commit_seconds
            members = len((writer.metadata.merge or {}).get("members", ()))
            commit = coordinator.call_blocking(
                Coordinator.next_commit, writer.position, members, linger
            )
            if commit.last > writer.position:
                entries = [_to_log_entry(message) for message in commit.messages]
                _, last, metadata, delta, pieces = commit
                writer.commit(entries, last, metadata, metadata.closed, delta, pieces)
                self._report_recovery(coordinator)
            if not writer.metadata.closed:
                is_thinning = writer.thin(THINNING_SECONDS)
                self._report_limits(coordinator, writer.retention.problems)
            if writer.undeleted and not self._has_reported_undeleted:
                coordinator.call_blocking(Coordinator.report_fault, "deleting", writer.undeleted)
                self._has_reported_undeleted = True
        writer.finish()
        while not self._stop.is_set():  # a merge actor that restarts now must still hear of it
            coordinator.call_blocking(Coordinator.mark_finished)
            self._stop.wait(0.5)

    def _report_limits(self, coordinator: CoordinatorProxy, problems: dict[str, str]) -> None:
        for where in problems.keys() - self._reported_limits:
            coordinator.call_blocking(Coordinator.report_fault, where, problems[where])
            self._reported_limits.add(where)
        for where in self._reported_limits - problems.keys():
            coordinator.call_blocking(Coordinator.report_fault_over, where)
            self._reported_limits.remove(where)

    def _report_recovery(self, coordinator: CoordinatorProxy) -> None:
        if self._failed_at is not None and time.monotonic() - self._failed_at > RECOVERY_SECONDS:
            self._failed_at = None
            coordinator.call_blocking(Coordinator.report_writing_works)

    def _fail(self, error: Exception, outlook: str) -> None:
        starts_outage = self._failed_at is None
        self._failed_at = time.monotonic()
        is_plain = self._logs_to_terminal and isinstance(error, OSError | Error)
        needs_traceback = not is_plain and self._errors.is_new(error)
        if starts_outage or needs_traceback:
            exc_info = error if needs_traceback else None
            log.warning(
                "smdebug_stream: can't write to %s: %s", self._out, error, exc_info=exc_info
            )
        self._discard_writer()
        if self._coordinator and starts_outage:
            with contextlib.suppress(ActorUnavailable):
                problem = f"{error}; {outlook}"
                self._coordinator.call_blocking(Coordinator.report_writing_fails, problem)

    def _discard_writer(self) -> None:
        if self._writer:
            self._writer.discard()
            self._writer = None


def _to_log_entry(message: bytes) -> log_format.LogEntry:
    """Convert a message of the stream from the network's format to the store's."""
    packet = wire.decode(message)
    if packet.kind != wire.Kind.STATE:
        return log_format.encode(codec.decode(packet), packet.seq)
    kind = CommitMarker if "ledger" in packet.meta else Checkpoint
    return log_format.encode(packet.read(kind), packet.seq)
