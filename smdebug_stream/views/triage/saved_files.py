"""Works out which checkpoints a job saved, and what has become of their files.

All that the ranks saved at one step is one checkpoint. A path holds only its last save. Deletions
and changes by others are known only where this process sees the same files as the job did.
"""

from __future__ import annotations

import os
import socket
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from ...events.records import Event
from ...protocol.checkpoints import Save, is_within, stamp_of

MAX_FILES_NAMED = 2
DISK_SECONDS = 2.0
"""Time limit for looking at the files, since their file system may be what hung the job."""

Fate = Literal["kept", "failed", "unfinished", "overwritten", "deleted", "changed"]
_Stamp = tuple[int, int] | None


class Moment(NamedTuple):
    """When a checkpoint was saved: the last step that had begun, or -1 before the first."""

    attempt: int
    step: int


@dataclass(frozen=True, kw_only=True)
class SavedCheckpoint:
    """The files that a job saved at one step, and whether they are still there."""

    attempt: int
    step: int
    ranks: frozenset[int]
    fate: Fate
    paths: tuple[str, ...]
    """Those of its paths that have met this fate."""
    overwritten_at: Moment | None = None

    @property
    def moment(self) -> Moment:
        return Moment(self.attempt, self.step)

    @property
    def name(self) -> str:
        """Its one path, or the folder of its files with their first names."""
        if len({"://" in path for path in self.paths}) > 1:
            return " and ".join(self.paths[:MAX_FILES_NAMED])
        folder = "/".join(os.path.commonprefix([path.split("/") for path in self.paths]))
        if folder in self.paths:
            return folder
        names = [path.removeprefix(f"{folder}/") for path in self.paths]
        more = ", ..." if len(names) > MAX_FILES_NAMED else ""
        return f"{folder}/ ({', '.join(names[:MAX_FILES_NAMED])}{more})"


@dataclass
class _File:
    """One rank's last report of a path at one step, and what is known to have happened since."""

    rank: int
    host: str
    save: Save
    fate: Fate = "kept"
    overwritten_at: Moment | None = None


def saved_checkpoints(events: Iterable[Event]) -> list[SavedCheckpoint]:
    """A run's checkpoints, the oldest first, from its `checkpoint` and `join` events."""
    by_moment = _files_by_moment(events)
    files = [file for group in by_moment.values() for file in group]
    on_disk = _look_at([file.save.path for file in reversed(files) if file.save.is_local])
    hosts = {socket.gethostname()} | {
        file.host
        for file in files
        if file.save.stamp and file.save.stamp == on_disk.stamps.get(file.save.path)
    }
    _mark_overwritten(by_moment, on_disk.stamps)
    for file in files:
        if file.fate == "kept" and file.host in hosts:
            file.fate = on_disk.fate_of(file.save)
    return [
        _checkpoint(moment, group)
        for moment, group in by_moment.items()
        if any(file.save.contents == "weights" for file in group)
    ]


def _files_by_moment(events: Iterable[Event]) -> dict[Moment, list[_File]]:
    hosts: dict[tuple[int, int], str] = {}
    saves: dict[tuple[int, int, int], Save] = {}
    for event in events:
        who = event.attempt, event.rank or 0
        if event.kind == "join":
            hosts[who] = event.data.get("host", "")
        elif event.kind == "checkpoint":
            for save in msgspec.convert(event.data["saves"], list[Save]):
                saves[(*who, save.number)] = save
    groups: dict[Moment, dict[tuple[int, str], _File]] = defaultdict(dict)
    for (attempt, rank, _), save in sorted(saves.items()):
        file = _File(rank, hosts.get((attempt, rank), ""), save)
        groups[Moment(attempt, save.steps - 1)][rank, save.path] = file
    for group in groups.values():
        _share_renames([file.save for file in group.values()])
    return {moment: list(groups[moment].values()) for moment in sorted(groups)}


def _share_renames(saves: list[Save]) -> None:
    """Move all ranks' files of a step along with the folder that one of them has renamed."""
    for old, new in {save.renamed for save in saves if save.renamed}:
        for save in saves:
            if not save.renamed and is_within(save.path, old):
                save.path = new + save.path.removeprefix(old)


def _mark_overwritten(by_moment: dict[Moment, list[_File]], stamps: dict[str, _Stamp]) -> None:
    """A save overwrites its path, unless it did not end and left the file as it was."""
    holders: dict[str, list[_File]] = {}
    for moment, group in by_moment.items():
        writers = defaultdict(list)
        for file in group:
            save = file.save
            stamp = stamps.get(save.path) if save.state == "began" else save.stamp
            earlier = holders.get(save.path, [])
            is_intact = stamp and any(each.save.stamp == stamp for each in earlier)
            if save.state == "ended" or not is_intact:
                writers[save.path].append(file)
        for path, files in writers.items():
            for file in holders.get(path, []):
                file.fate, file.overwritten_at = "overwritten", moment
            holders[path] = files


def _checkpoint(moment: Moment, files: list[_File]) -> SavedCheckpoint:
    """A checkpoint is kept if every save ended, and each rank that saved weights still has some."""
    weights = [file for file in files if file.save.contents == "weights"]
    ranks_with_some = {file.rank for file in weights if file.fate == "kept"}
    lost = [file for file in weights if file.rank not in ranks_with_some]
    fate: Fate
    if concerned := [file for file in files if file.save.state != "ended"]:
        fate = "failed" if any(file.save.state == "failed" for file in concerned) else "unfinished"
    else:
        fate = lost[0].fate if lost else "kept"
        concerned = [file for file in files if file.fate == fate]
    return SavedCheckpoint(
        attempt=moment.attempt,
        step=moment.step,
        ranks=frozenset(file.rank for file in files),
        fate=fate,
        paths=tuple(dict.fromkeys(file.save.path for file in concerned)),
        overwritten_at=concerned[0].overwritten_at,
    )


class _OnDisk(NamedTuple):
    """What this host has at the paths that there was time to look at."""

    stamps: dict[str, _Stamp]
    missing: set[str]

    def fate_of(self, save: Save) -> Fate:
        if save.path in self.missing:
            return "deleted"
        then, now = save.stamp, self.stamps.get(save.path)
        # Some file systems round a time down once they have stored it.
        return "changed" if then and now and (now[0] != then[0] or now[1] > then[1]) else "kept"


def _look_at(paths: list[str]) -> _OnDisk:
    found = _OnDisk({}, set())

    def look() -> None:
        for path in dict.fromkeys(paths):
            found.stamps[path] = stamp_of(path)
            if _is_missing(path) and _is_missing(f"{path}.index"):  # TensorFlow's is a prefix
                found.missing.add(path)

    thread = threading.Thread(target=look, name="smdebug-stream-stat", daemon=True)
    thread.start()
    thread.join(DISK_SECONDS)
    return _OnDisk(dict(found.stamps), set(found.missing))


def _is_missing(path: str) -> bool:
    """False also if that can't be told, as for want of permission."""
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError)
    return False
