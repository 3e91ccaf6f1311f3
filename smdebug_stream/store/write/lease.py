"""A lease on a run's folder, so that only one host writes it, and the job's other tasks find it.

The holder rewrites its `Claim` every few seconds. A host that wants the run watches the latest:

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
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from msgspec.structs import replace

from ...errors import Error
from ...protocol.link import try_lock
from ..files import fencing, layout
from ..files.storage import Storage
from . import claim as claims
from .claim import Claim, Launch
from .writer import check_location, check_room

RENEW_SECONDS = 2.0
LAPSE_SECONDS = 10.0
"""How long a claim must stay unchanged before its holder counts as dead."""
LOOK_SECONDS = 0.25
LAST_WRITE_SECONDS = 2.0
ALONE = Launch()


class _Liveness(enum.Enum):
    """Whether a run's latest claim still has a living holder."""

    FREE = enum.auto()
    LIVE = enum.auto()
    UNKNOWN = enum.auto()


class _RunWatcher:
    """Polls a run's folder, to learn what it holds and whether anyone is writing it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.claim: Claim | None = None
        self._changed_at: float | None = None
        self._has_changed = False
        self.look()

    def look(self) -> None:
        # A claim is made before all else and read after it, so a run is never seen without it.
        self.present = self._storage.names()
        self.manifest = layout.find_manifest(self._storage)
        before, self.claim = self.claim, claims.latest(self._storage)
        if self._changed_at is None or self.claim != before:
            self._has_changed = self._changed_at is not None
            self._changed_at = time.monotonic()

    def liveness(self) -> _Liveness:
        has_lapsed = time.monotonic() - (self._changed_at or 0) > LAPSE_SECONDS
        if self.claim is None or self.claim.state != "held" or has_lapsed:
            return _Liveness.FREE
        return _Liveness.LIVE if self._has_changed and self.claim.holder else _Liveness.UNKNOWN


class Lease:
    """One host's exclusive right to write a run. A thread renews it, from `take` to `release`."""

    def __init__(self, storage: Storage, folder: Path) -> None:
        """`folder` is this host's private one for the run, for a lock and the last holder's id."""
        self.storage = storage
        self.holder = os.urandom(8).hex()
        self.met: Claim | None = None
        """The claim that `take` found another task of the job to hold."""
        self.may_have_unnamed_tasks = False
        """Set it before `take`, so that no other host sees the claim without it."""
        self.is_run_removed = False
        self._say: Callable[[str], None] = lambda text: None
        self._folder = folder
        self._holder_file = folder / "holder"
        self._lock: BinaryIO | None = None
        self._claim: Claim | None = None
        self._changing = threading.Lock()
        self._write_now = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)

    @property
    def launch_id(self) -> str:
        return self._claim.launch.id if self._claim else ""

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
            if self._claim is None:
                self._unlock()

    def announce(self, **fields: Any) -> None:
        """Change these fields of the claim, for other hosts to read. It doesn't wait."""
        with self._changing:
            if self._claim and self._claim.state == "held":
                self._claim = replace(self._claim, **fields)
        self._write_now.set()

    def release(self, job_succeeded: bool = False) -> None:
        """Give up the lease, once nothing more is written. It may be called again."""
        if self._claim and self._claim.state == "held":
            self.announce(state="succeeded" if job_succeeded else "left")
            self._thread.join(LAST_WRITE_SECONDS)
        self._unlock()

    def _take(self, resume: bool, launch: Launch, wait: float | None) -> bool:
        watcher = _RunWatcher(self.storage)
        began = time.monotonic()
        has_warned = False
        while True:
            claim, liveness, waited = watcher.claim, watcher.liveness(), time.monotonic() - began
            is_due = wait is not None and waited >= wait
            has_lock = is_due and self._try_to_lock()
            if has_lock and claim and self._was_this_hosts(claim):
                liveness = _Liveness.FREE

            is_same_job = (
                _is_of_the_same_job(claim, launch, resume)
                if liveness is not _Liveness.FREE
                else False
            )
            is_sure = liveness is _Liveness.LIVE or (launch.is_unique and not resume)
            if is_same_job and is_sure:
                self.met = claim
                return False
            may_be_same_job = is_same_job or (is_same_job is None and waited < LAPSE_SECONDS)
            if not may_be_same_job:
                if is_due and not has_lock and (not launch.id or waited > 2 * LAPSE_SECONDS):
                    raise Error(
                        f"{self.storage.location} is being written by another smdebug-stream"
                        " process; choose another folder"
                    )
                self._refuse_unless_it_may_follow(watcher, liveness, launch, resume)

            if liveness is _Liveness.FREE:
                if wait is None:
                    return False
                if has_lock and self._claim_the_next(claim, launch):
                    return True
            elif not has_warned and not may_be_same_job:
                has_warned = True
                self._say(
                    f"{self.storage.location} is not finished; looking for up to"
                    f" {LAPSE_SECONDS:g} s whether it is live"
                )
            time.sleep(LOOK_SECONDS)
            watcher.look()

    def _refuse_unless_it_may_follow(
        self, watcher: _RunWatcher, liveness: _Liveness, launch: Launch, resume: bool
    ) -> None:
        claim = watcher.claim
        continues = resume or bool(claim and claim.is_of_an_earlier_start_of(launch))
        check_room(self.storage.location, watcher.present, watcher.manifest, continues)
        if claim and liveness is _Liveness.LIVE:
            who = f"process {claim.pid} on {claim.host}"
            raise Error(
                f"{self.storage.location} is still being written, by {who};"
                " wait for that job to end, or choose another folder"
            )

    def _claim_the_next(self, last: Claim | None, launch: Launch) -> bool:
        claim = Claim(
            number=last.number + 1 if last else 0,
            holder=self.holder,
            host=socket.gethostname(),
            pid=os.getpid(),
            launch=launch,
            unnamed_tasks="maybe" if self.may_have_unnamed_tasks else "none",
        )
        try:
            self.storage.create(claim.name, claim.encode())
        except FileExistsError:  # perhaps by our own request, which was sent twice
            if claims.read(self.storage, claim.number).holder != self.holder:
                return False
        self._claim = claim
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

    def _was_this_hosts(self, claim: Claim) -> bool:
        return self._holder_file.exists() and self._holder_file.read_text() == claim.holder

    def _keep_renewing(self) -> None:
        is_held = True
        while is_held:
            self._write_now.wait(RENEW_SECONDS)
            self._write_now.clear()
            with self._changing:
                assert self._claim
                claim = self._claim = replace(self._claim, renewals=self._claim.renewals + 1)
            is_held = claim.state == "held"
            with contextlib.suppress(OSError):  # the writer reports the store's trouble
                self._renew(claim)

    def _renew(self, claim: Claim) -> None:
        if claims.read(self.storage, claim.number).holder == self.holder:
            self.storage.put(claim.name, claim.encode())
        elif not self.is_run_removed and not self.storage.names(fencing.MANIFESTS):
            self.is_run_removed = True
            self._say(f"{self.storage.location} has been removed, so nothing more is stored")


def _is_of_the_same_job(claim: Claim | None, launch: Launch, resume: bool) -> bool | None:
    """Whether another task of this launch made it. None if that can't be told yet."""
    if claim is None:
        return False
    if not claim.holder:
        return None
    if claim.is_by_another_task_of(launch):
        return True
    if resume or claim.host == socket.gethostname():
        return False
    return {"none": False, "maybe": None, "awaited": True}[claim.unnamed_tasks]
