"""A lease on a run's folder, so that only one host writes it, and the job's other tasks find it.

A host that begins or continues a run creates the next numbered `LeaseRecord`. That file is created
exclusively, so of all the hosts that want a number, one gets it. None is ever deleted, so a number
is never given twice.

The holder rewrites its record every few seconds. A host that wants the run watches the latest:

    its holder has left, or was a process of this host that is gone    the run is FREE
    it changes                                                         the run is LIVE
    nothing has changed yet                                            UNKNOWN, and then FREE

No two clocks are compared, so skew decides nothing. A suspended host looks like a dead one. What
it writes when it wakes is kept out of the run by fencing.py.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, Literal

from msgspec import Struct
from msgspec.structs import replace

from ...errors import Error
from ...events.serialization import from_builtins, to_builtins
from ...protocol.link import try_lock
from ..arrow.schemas import SCHEMAS
from ..files import fencing, layout
from ..files.storage import Storage
from ..manifest import find_manifest

RENEW_SECONDS = 2.0
LAPSE_SECONDS = 10.0
"""How long a record must stay unchanged before its holder counts as dead."""
LOOK_SECONDS = 0.25
LAST_WRITE_SECONDS = 2.0
_NAME = re.compile(r"(\d{6,})\.json")


class RunIsLive(Error):
    """Another process is writing the run."""


class Launch(Struct, frozen=True, kw_only=True):
    """One start of a job, as one of its *tasks* knows it. A task is one copy of `run`."""

    id: str = ""
    """The same for all its tasks. Empty if there is only one."""
    is_unique: bool = False
    """Whether no other launch, before or after, has this id."""
    task: int | None = None
    """This task's number, if the tasks have any."""
    job: str = ""
    """The scheduler's name for the job, which it keeps when it is started again."""
    restarts: int = 0
    """How often the job has been restarted, where the scheduler counts that."""
    is_retried: bool = False
    """Whether it may be started again, uncounted, after a launch that did not succeed."""


ALONE = Launch()


class LeaseRecord(Struct, frozen=True, kw_only=True):
    """A lease's file: who holds the run's lease, and how the job's other tasks reach its bus."""

    number: int
    holder: str = ""
    """The lease's random id. Empty if the file is just being made, or is damaged."""
    host: str = ""
    pid: int = 0
    launch: Launch = Launch()
    state: Literal["held", "left", "succeeded"] = "held"
    renewals: int = 0

    addresses: tuple[str, ...] = ()
    """Where other hosts may reach the bus."""
    has_token_file: bool = False
    unnamed_tasks: Literal["none", "maybe", "awaited"] = "none"
    """Whether the job has tasks that no launch id tells apart. `launcher.discovery` sets it."""

    @property
    def name(self) -> str:
        return f"{layout.CLAIMS}/{self.number:06}.json"

    def encode(self) -> bytes:
        return layout.encode_json(to_builtins(self))

    def is_by_another_task_of(self, launch: Launch) -> bool:
        is_this_task = launch.task is not None and launch.task == self.launch.task
        return bool(launch.id) and launch.id == self.launch.id and not is_this_task

    def is_of_an_earlier_start_of(self, launch: Launch) -> bool:
        if not launch.job or launch.job != self.launch.job:
            return False
        if launch.restarts != self.launch.restarts:
            return launch.restarts > self.launch.restarts
        return launch.is_retried and self.state != "succeeded"


def latest_record(storage: Storage) -> LeaseRecord | None:
    matches = filter(None, map(_NAME.fullmatch, storage.names(layout.CLAIMS)))
    number = max((int(match[1]) for match in matches), default=None)
    return None if number is None else _read_record(storage, number)


def _read_record(storage: Storage, number: int) -> LeaseRecord:
    unreadable = LeaseRecord(number=number)
    try:
        content = layout.read_json(storage, unreadable.name) or {}
        record: LeaseRecord = from_builtins(content | {"number": number}, LeaseRecord)
    except ValueError:
        return unreadable
    return record


class _Liveness(enum.Enum):
    """Whether a run's latest record still has a living holder."""

    FREE = enum.auto()
    LIVE = enum.auto()
    UNKNOWN = enum.auto()


class _RunWatcher:
    """Polls a run's folder, to learn what it holds and whether anyone is writing it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.record: LeaseRecord | None = None
        self._changed_at: float | None = None
        self._has_changed = False
        self.poll()

    def poll(self) -> None:
        # A record is made before all else and read after it, so a run is never seen without it.
        self.present = self._storage.names()
        self.manifest = find_manifest(self._storage)
        before, self.record = self.record, latest_record(self._storage)
        if self._changed_at is None or self.record != before:
            self._has_changed = self._changed_at is not None
            self._changed_at = time.monotonic()

    def liveness(self) -> _Liveness:
        has_lapsed = time.monotonic() - (self._changed_at or 0) > LAPSE_SECONDS
        if self.record is None or self.record.state != "held" or has_lapsed:
            return _Liveness.FREE
        return _Liveness.LIVE if self._has_changed and self.record.holder else _Liveness.UNKNOWN


def is_being_written(storage: Storage) -> bool:
    """Whether a living process holds the run's lease. It may take LAPSE_SECONDS to find out."""
    watcher = _RunWatcher(storage)
    while (liveness := watcher.liveness()) is _Liveness.UNKNOWN:
        time.sleep(LOOK_SECONDS)
        watcher.poll()
    return liveness is _Liveness.LIVE


class Lease:
    """One host's exclusive right to write a run. A thread renews it, from `take` to `release`."""

    def __init__(self, storage: Storage, folder: Path) -> None:
        """`folder` is this host's private one for the run, for a lock and the last holder's id."""
        self.storage = storage
        self.holder = os.urandom(8).hex()
        self.met: LeaseRecord | None = None
        """The record that `take` found another task of the job to hold."""
        self.may_have_unnamed_tasks = False
        """Set it before `take`, so that no other host sees the record without it."""
        self.is_run_removed = False
        self._say: Callable[[str], None] = lambda text: None
        self._folder = folder
        self._holder_file = folder / "holder"
        self._lock: BinaryIO | None = None
        self._record: LeaseRecord | None = None
        self._changing = threading.Lock()
        self._write_now = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)

    @property
    def launch_id(self) -> str:
        return self._record.launch.id if self._record else ""

    def take(
        self,
        resume: bool,
        launch: Launch = ALONE,
        *,
        wait: float | None = 0.0,
        say: Callable[[str], None] = lambda text: None,
    ) -> bool:
        """Try to get the lease. False if another task of the job is to have it.

        Other tasks get `wait` seconds to take it first. With None, it is always left to them.
        Raises `Error` if this job may not write there.
        """
        where = self.storage.location
        check_location(where)
        self._say = say
        deadline = time.monotonic() + (wait or 0) + 3 * LAPSE_SECONDS
        try:
            while True:
                try:
                    return self._take(resume, launch, wait)
                except OSError as error:
                    if error.errno != errno.ESTALE or time.monotonic() > deadline:
                        why = error.strerror or error
                        raise Error(f"can't write a run to {where}: {why}") from None
                time.sleep(LOOK_SECONDS)  # an NFS client's cache may be out of date for seconds
        finally:
            if self._record is None:
                self._unlock()

    def announce(self, **fields: Any) -> None:
        """Change these fields of the record, for other hosts to read. It doesn't wait."""
        with self._changing:
            if self._record and self._record.state == "held":
                self._record = replace(self._record, **fields)
        self._write_now.set()

    def release(self, job_succeeded: bool = False) -> None:
        """Give up the lease, once nothing more is written. It may be called again."""
        if self._record and self._record.state == "held":
            self.announce(state="succeeded" if job_succeeded else "left")
            self._thread.join(LAST_WRITE_SECONDS)
        self._unlock()

    def _take(self, resume: bool, launch: Launch, wait: float | None) -> bool:
        watcher = _RunWatcher(self.storage)
        began = time.monotonic()
        has_warned = False
        while True:
            record, liveness, waited = watcher.record, watcher.liveness(), time.monotonic() - began
            is_due = wait is not None and waited >= wait
            has_lock = is_due and self._try_to_lock()
            if has_lock and record and self._was_this_hosts(record):
                liveness = _Liveness.FREE

            is_free = liveness is _Liveness.FREE
            is_same_job = False if is_free else _is_of_the_same_job(record, launch, resume)
            is_sure = liveness is _Liveness.LIVE or (launch.is_unique and not resume)
            if is_same_job and is_sure:
                self.met = record
                return False
            may_be_same_job = is_same_job or (is_same_job is None and waited < LAPSE_SECONDS)
            if not may_be_same_job:
                if is_due and not has_lock and (not launch.id or waited > 2 * LAPSE_SECONDS):
                    raise RunIsLive(
                        f"{self.storage.location} is being written by another smdebug-stream"
                        " process; choose another folder"
                    )
                self._check_may_continue(watcher, liveness, launch, resume)

            if is_free:
                if wait is None:
                    return False
                if has_lock and self._create_next_record(record, launch):
                    return True
            elif not has_warned and not may_be_same_job:
                has_warned = True
                self._say(
                    f"{self.storage.location} is not finished; looking for up to"
                    f" {LAPSE_SECONDS:g} s whether it is live"
                )
            time.sleep(LOOK_SECONDS)
            watcher.poll()

    def _check_may_continue(
        self, watcher: _RunWatcher, liveness: _Liveness, launch: Launch, resume: bool
    ) -> None:
        record = watcher.record
        continues = resume or bool(record and record.is_of_an_earlier_start_of(launch))
        check_room(self.storage.location, watcher.present, watcher.manifest, continues)
        if record and liveness is _Liveness.LIVE:
            who = f"process {record.pid} on {record.host}"
            raise RunIsLive(
                f"{self.storage.location} is still being written, by {who};"
                " wait for that job to end, or choose another folder"
            )

    def _create_next_record(self, last: LeaseRecord | None, launch: Launch) -> bool:
        record = LeaseRecord(
            number=last.number + 1 if last else 0,
            holder=self.holder,
            host=socket.gethostname(),
            pid=os.getpid(),
            launch=launch,
            unnamed_tasks="maybe" if self.may_have_unnamed_tasks else "none",
        )
        try:
            self.storage.create(record.name, record.encode())
        except FileExistsError:  # perhaps by our own request, which was sent twice
            if _read_record(self.storage, record.number).holder != self.holder:
                return False
        self._record = record
        with contextlib.suppress(OSError):
            self._holder_file.write_text(self.holder)
        self._thread.start()
        return True

    def _try_to_lock(self) -> bool:
        if self._lock is None:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._lock = (self._folder / "host.lock").open("wb")
        return try_lock(self._lock)

    def _unlock(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None

    def _was_this_hosts(self, record: LeaseRecord) -> bool:
        return self._holder_file.exists() and self._holder_file.read_text() == record.holder

    def _keep_renewing(self) -> None:
        is_held = True
        while is_held:
            self._write_now.wait(RENEW_SECONDS)
            self._write_now.clear()
            with self._changing:
                assert self._record
                record = self._record = replace(self._record, renewals=self._record.renewals + 1)
            is_held = record.state == "held"
            with contextlib.suppress(OSError):  # the writer reports the store's trouble
                self._renew(record)

    def _renew(self, record: LeaseRecord) -> None:
        if _read_record(self.storage, record.number).holder == self.holder:
            self.storage.put(record.name, record.encode())
        elif not self.is_run_removed and not self.storage.names(fencing.MANIFESTS):
            self.is_run_removed = True
            self._say(f"{self.storage.location} has been removed, so nothing more is stored")


def _is_of_the_same_job(record: LeaseRecord | None, launch: Launch, resume: bool) -> bool | None:
    """Whether another task of this launch made the record. None if that can't be told yet."""
    if record is None:
        return False
    if not record.holder:
        return None
    if record.is_by_another_task_of(launch):
        return True
    if resume or record.host == socket.gethostname():
        return False
    return {"none": False, "maybe": None, "awaited": True}[record.unnamed_tasks]


def check_location(where: str) -> None:
    """Refuse a path that is not UTF-8, since it goes into messages, alerts and requests."""
    try:
        where.encode()
    except UnicodeEncodeError:
        raise Error(
            f"can't write a run to {where!a}: that path is not UTF-8; give --out one that is"
        ) from None


def check_room(
    where: str, present: list[str], manifest: dict[str, Any] | None, resume: bool
) -> None:
    """Refuse a folder that holds a run, unless to resume it, or that has a table's name in use."""
    if manifest is None:
        taken = sorted(set(present) & {*SCHEMAS, layout.CHECKSUMS})
        if taken:
            raise Error(f"{where} has a {taken[0]!r} of its own; choose another folder")
    elif not resume:
        advice = "choose another folder, or continue it with --resume"
        raise Error(f"{where} already holds a run; {advice}")
