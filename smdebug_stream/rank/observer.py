"""Sends what is seen in a process that takes no steps: a driver's metrics, a generator's weights.

It is no rank, so no step waits for it. The bus gives what it sends a step by the time.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from typing import Any

import numpy as np
from msgspec.structs import replace

from ..events import rows as R
from ..events.records import PHASES
from ..protocol import wire
from ..protocol.link import Link, disabled
from ..protocol.messages import Outgoing, StepHead
from .kernels import numpy_reducer, reducer
from .lifecycle import roles
from .lifecycle.identity import is_loader_worker, who_am_i
from .logged import MAX_NAMES, Numbers
from .step.block import DISCARD
from .step.tensor_catalog import TensorCatalog
from .tracker_runs import TrackerRuns
from .transport.sender import Sender, event

DRIVER = "driver"
REPEAT_SECONDS = 0.005
"""The same value under the same name, this soon, is one metric that goes to a second tracker."""


class Observer:
    """One process's connection to the bus. Any thread may call it."""

    def __init__(self, link: Link) -> None:
        role = roles.given_role() or roles.actor_class() or DRIVER
        self.who = replace(who_am_i(), kind="side", role=role)
        self._names = TensorCatalog((*link.capture.exclude, "losses/*"))  # it has only scalars
        self._takes_scalars = link.capture.every.get("scalars") != 0
        self._sender = Sender(link, self.who, self._names.catalog)
        self._tracker_runs = TrackerRuns(self.emit)
        self._lock = threading.Lock()
        self._latest: dict[str, tuple[float, float]] = {}
        """By name, when it was last logged, and its value."""
        atexit.register(self._sender.close)

    def emit(self, kind: str, data: dict[str, Any]) -> None:
        self._sender.put(event(kind, data))

    def log(self, numbers: Numbers) -> None:
        now = time.time()
        with self._lock:
            self._tracker_runs.look()
            rows = [row for name, value in numbers if (row := self._row(name, value, now))]
            if rows:
                no_time: dict[str, Any] = {"duration": 0.0, "phases": (0.0,) * len(PHASES)}
                head = StepHead(mode="train", step=0, follows=True, start=now, **no_time)
                self._sender.put(Outgoing(head, wire.pack_rows(np.array(rows))))

    def after_fork(self) -> None:
        self._sender.after_fork()

    def _row(self, name: str, value: Any, now: float) -> list[float] | None:
        is_the_trackers = name.startswith("system/")
        if not self._takes_scalars or is_the_trackers or not isinstance(value, float):
            return None
        if name not in self._latest and len(self._latest) == MAX_NAMES:
            return None
        logged_at, earlier = self._latest.get(name, (0.0, 0.0))
        self._latest[name] = now, value
        entry = self._names.entry(f"scalars/{name}", (), "float64")
        if entry == DISCARD or (value == earlier and now - logged_at < REPEAT_SECONDS):
            return None
        cell, row = np.array(value), np.zeros((1, R.WIDTH))
        numpy_reducer.measure(cell.ctypes.data, 1, reducer.FLOAT64, False, row, 0)
        row[0, R.ENTRY] = entry
        return list(row[0])


_observer: Observer | None = None
_lock = threading.Lock()


def observer() -> Observer | None:
    """This process's, if it belongs to a monitored job that may have roles."""
    global _observer
    with _lock:
        if not _observer and roles.may_have_roles() and not disabled() and not is_loader_worker():
            link = Link.from_environment()
            _observer = Observer(link) if link else None
        return _observer


def _after_fork() -> None:
    global _observer, _lock
    if _observer:
        _observer.after_fork()
    _observer, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
