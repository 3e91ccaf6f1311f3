"""Thins a run that nobody is writing, for `smdebug-stream prune`."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from ...errors import Error
from ...protocol.disk import DiskLimits
from ...protocol.link import link_path
from .. import old_formats
from ..files import inventory
from ..files.storage import Storage
from ..manifest import read_manifest
from .lease import LAPSE_SECONDS, LOOK_SECONDS, Launch, Lease, RunIsLive, latest_record
from .retention import OVER_SIZE
from .writer import take_over


class Pruned(NamedTuple):
    """A run's size before and after pruning, and why it is still too large, if it is."""

    before: int
    after: int
    problem: str = ""


def prune(storage: Storage, keep_size: int, say: Callable[[str], None] = print) -> Pruned:
    """Thin a run down to `keep_size` bytes, under its lease. Raises `Error` if the run is live."""
    manifest = read_manifest(storage)
    last = latest_record(storage)
    # The lease goes on naming the job, so that a scheduler's restart still continues the run.
    launch = Launch(job=last.launch.job, restarts=last.launch.restarts) if last else Launch()
    lease = Lease(storage, link_path(storage.location).parent)
    try:
        if manifest["format"] in old_formats.FORMATS and not manifest.get("finished"):
            _check_old_writer_is_gone(storage, say)
        lease.take(True, launch, say=say)
    except RunIsLive:
        raise Error(
            f"{storage.location} is still being written, and a live run can't be pruned. Wait for"
            " its job to end. To bound a run while it is live, give --keep-size to `run` or `serve`"
        ) from None
    try:
        manifest = read_manifest(storage)
        is_old = manifest["format"] in old_formats.FORMATS
        old_files = old_formats.private_files(storage) if is_old else {}
        before = inventory.total_size(storage) + sum(old_files.values())
        if before <= keep_size:
            return Pruned(before, before)
        # A full disk is a common reason to prune, and no reason to drop more than was asked.
        writer = take_over(storage, manifest, lease.holder, DiskLimits(keep_size, keep_free=0))
        writer.upgrade()
        storage.delete(sorted(old_files))
        writer.retention.finish()
        problem = writer.retention.problems.get(OVER_SIZE, "")
        return Pruned(before, inventory.total_size(storage), problem)
    finally:
        lease.release(job_succeeded=bool(last and last.state == "succeeded"))


def _check_old_writer_is_gone(storage: Storage, say: Callable[[str], None]) -> None:
    """Watch an unfinished run of an earlier release, whose writer holds no lease of today's."""
    say(f"{storage.location} is not finished; looking for {LAPSE_SECONDS:g} s whether it is live")
    before = storage.versions(old_formats.CHANGING)
    deadline = time.monotonic() + LAPSE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(LOOK_SECONDS)
        if storage.versions(old_formats.CHANGING) != before:
            raise RunIsLive(storage.location)
