"""Reports each checkpoint that a rank saves, in `checkpoint` events.

A save is reported as it begins, as it ends, and whenever its file is renamed. Its last report
holds. The rank waits a moment for each to leave, so that a kill loses none.

A rank that saves more often than once a second soon runs out of allowance. Its reports then wait
for the next heartbeat, and only the latest for each path is sent.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import msgspec

from ...events.catalog import TensorInfo
from ...masking import masked
from ...protocol.checkpoints import Save, is_within, stamp_of
from ..lifecycle.session import Session
from . import wrappers
from .contents import Contents, contents_of

MAX_ALLOWANCE = 32
"""So many saves in quick succession are reported at once. One is added each second."""
MAX_HELD = 16
MAX_RENAMEABLE = 64
FLUSH_SECONDS = 0.02
PATH_PARAMETERS = (
    "f",
    "filename",
    "checkpoint_id",
    "save_directory",
    "path",
    "filepath",
    "file_prefix",
    "fname",
)
"""What the functions of the row "checkpoint.save" call the place to which they save."""
CONTENT_PARAMETERS = ("obj", "tensors")
"""What those of them that can save anything call it. The others always save a model."""
_GUARDED = "reporting a checkpoint"


class SaveReporter:
    """Turns the saves that the wrappers see, on any thread, into a session's events."""

    def __init__(
        self, session: Session, catalog: list[TensorInfo], steps_begun: Callable[[], int]
    ) -> None:
        self._session = session
        self._catalog = catalog
        self._steps_begun = steps_begun
        self._lock = threading.RLock()  # a signal handler may save
        self._numbers = itertools.count()
        self._recent: deque[Save] = deque(maxlen=MAX_RENAMEABLE)
        self._held: dict[int, Save] = {}
        self._sent_through = -1
        """The highest number of a save that has been reported."""
        self._allowance: float = MAX_ALLOWANCE
        self._allowed_at = time.monotonic()
        self._weight_names = {"weight", "bias"}
        self._entries_read = 0
        wrappers.follow_checkpoints(self)

    @contextlib.contextmanager
    def saving(self, arguments: Mapping[str, Any]) -> Iterator[list[Any]]:
        save, results = None, list[Any]()
        with self._session.error_guard(_GUARDED):
            save = self._begin(arguments) if self._session.active else None
        try:
            yield results
        finally:
            with self._session.error_guard(_GUARDED):
                if save:
                    self._returned(save, results, is_open=hasattr(arguments.get("f"), "write"))

    def renamed(self, source: object, target: object) -> None:
        with self._session.error_guard(_GUARDED):
            old, new = _path_of(source), _path_of(target)
            if not (self._session.active and old and new):
                return
            with self._lock:
                moved = [save for save in self._recent if is_within(save.path, old)]
                for save in moved:
                    save.path, save.renamed = new + save.path.removeprefix(old), (old, new)
                    save.stamp = save.stamp and stamp_of(save.path)
                replaced = [each for each in self._recent if each.path == new and each not in moved]
                for save in replaced if moved else ():
                    self._recent.remove(save)
            self._report(*moved)

    def send_held(self) -> None:
        """Send the reports that wait. The sender's thread calls this with each heartbeat."""
        if not self._held:
            return
        with self._session.error_guard(_GUARDED), self._lock:
            saves, self._held = list(self._held.values()), {}
            self._sent_through = max([self._sent_through, *(save.number for save in saves)])
            if saves:
                self._session.emit("checkpoint", {"saves": list(map(_as_sent, saves))})

    def leave_attempt(self) -> None:
        self.send_held()
        self._recent.clear()

    def _begin(self, arguments: Mapping[str, Any]) -> Save | None:
        contents: Contents | None = "weights"
        for name in CONTENT_PARAMETERS:
            if name in arguments:
                contents = contents_of(arguments[name], self._is_a_weight)
        path = contents and _path_of(_destination(arguments))
        if not contents or not path:
            return None
        wrappers.follow_renames()
        number, steps = next(self._numbers), self._steps_begun()
        save = Save(number=number, path=path, steps=steps, state="began", contents=contents)
        with self._lock:
            others = [each for each in self._recent if each.path != path]
            self._recent = deque([*others, save], MAX_RENAMEABLE)
        self._report(save)
        return save

    def _returned(self, save: Save, results: list[Any], is_open: bool) -> None:
        """End a save whose function has returned or raised, unless it goes on in the background."""
        upload = getattr(results[0], "upload_completion", results[0]) if results else None
        if isinstance(upload, Future):
            upload.add_done_callback(
                lambda done: self._end(save, not done.cancelled() and not done.exception())
            )
        else:
            self._end(save, bool(results), is_open)

    def _end(self, save: Save, has_succeeded: bool, is_open: bool = False) -> None:
        with self._session.error_guard(_GUARDED):
            save.stamp = None if is_open else stamp_of(save.path)
            save.state = "ended" if has_succeeded else "failed"
            self._report(save)

    def _report(self, *saves: Save) -> None:
        if not saves or not self._session.active:
            return
        with self._lock:
            for save in saves:
                self._hold(save)
            # Once a save is known to have begun, its end must not wait.
            is_due = saves[-1].number <= self._sent_through
            if saves[-1].state == "began":
                is_due = self._take_allowance()
        if is_due:
            self.send_held()
            if sender := self._session.sender:
                sender.flush(FLUSH_SECONDS)

    def _hold(self, save: Save) -> None:
        """Queue a save's report, in place of that of one to the same path that was never sent."""
        kept = [
            each
            for each in self._held.values()
            if each.path != save.path or each.number <= self._sent_through
        ]
        self._held = {each.number: each for each in [*kept, save][-MAX_HELD:]}

    def _take_allowance(self) -> bool:
        now = time.monotonic()
        self._allowance = min(self._allowance + now - self._allowed_at, MAX_ALLOWANCE)
        self._allowed_at = now
        is_allowed = self._allowance >= 1
        self._allowance -= is_allowed
        return is_allowed

    def _is_a_weight(self, key: str) -> bool:
        """Whether a key ends as the name of one of the job's weights does."""
        entries = self._catalog[self._entries_read :]
        self._entries_read += len(entries)
        names = [each.name for each in entries if each.name.startswith("weights/")]
        self._weight_names.update(map(_last_word, names))
        return _last_word(key) in self._weight_names


def _last_word(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[2]


def _destination(arguments: Mapping[str, Any]) -> object:
    if "save_dir" in arguments:  # DeepSpeed
        tag = arguments.get("tag")
        folder = f"global_step{arguments['self'].global_steps}" if tag is None else tag
        return f"{arguments['save_dir']}/{folder}"
    writer = arguments.get("storage_writer")
    places = *map(arguments.get, PATH_PARAMETERS), getattr(writer, "path", None)
    return next((place for place in places if place is not None), None)


def _path_of(place: Any) -> str | None:
    """The absolute path or the URL of a path or an open file, if it has one."""
    if hasattr(place, "write"):
        place = getattr(place, "full_name", None) or getattr(place, "name", None)  # fsspec's, io's
    try:
        path = os.fsdecode(os.readlink(f"/proc/self/fd/{place}") if type(place) is int else place)
        return path.rstrip("/") if "://" in path else os.path.abspath(os.path.expanduser(path))
    except (OSError, TypeError):
        return None


def _as_sent(save: Save) -> dict[str, Any]:
    """A save's report, with secrets masked, and with an escape for each byte that is no UTF-8."""
    paths = masked([save.path, *(save.renamed or ())])
    path, *renamed = (each.encode(errors="backslashreplace").decode() for each in paths)
    is_local = path == save.path and "://" not in path
    sent = msgspec.structs.replace(
        save, path=path, renamed=tuple(renamed) or None, is_local=is_local
    )
    return dict(msgspec.to_builtins(sent))
