"""Keeps the history of a host's OOM kills and GPU errors, for `rank/crash/host_errors.py`."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
from pathlib import Path
from typing import Any

import msgspec

from ...rank.crash import host_errors
from ...rank.crash.host_errors import GpuHistory, OomHistory
from ...rank.gpus import host_gpus

MAX_ENTRIES = 100
"""Of each history, the latest."""
ECC_SECONDS = 5.0
"""How long a wait for an event lasts. ECC counts are read after each."""
MILLISECONDS = 1000


class OomMonitor:
    """Samples the counters of OOM kills. Any thread may call it."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / host_errors.OOM_KILLS_FILE
        self._history: OomHistory = {}
        self._lock = threading.Lock()

    def sample(self, counters: set[Path]) -> None:
        with self._lock:
            has_changed = False
            for counter in counters:
                count, counts = host_errors.oom_kills(counter), self._history.get(str(counter), [])
                if count is not None and (not counts or counts[-1][1] != count):
                    self._history[str(counter)] = [*counts, (time.time(), count)][-MAX_ENTRIES:]
                    has_changed = True
            if has_changed:
                _save(self._file, self._history)


class GpuMonitor:
    """Listens for NVML's Xid events, which it tells only to those who wait, and reads ECC counts.

    NVML can hang on a broken card. So `run` belongs in a daemon thread that nothing waits for.
    """

    def __init__(self, folder: Path, nvml: Any) -> None:
        """Raises `NVMLError` if the host has no driver."""
        self._file = folder / host_errors.GPU_ERRORS_FILE
        self._nvml = nvml
        nvml.nvmlInit()
        gpus = host_gpus(nvml)
        self._cards = [GpuHistory(gpu.uuid, gpu.model) for gpu in gpus]
        # The errors of a card that MIG has divided may be those of another job's instance.
        self._watched = {
            _address(gpu.handle): (gpu.handle, card)
            for gpu, card in zip(gpus, self._cards, strict=True)
            if not gpu.instances
        }
        self._ecc_counts: dict[str, int] = {}
        self._events = nvml.nvmlEventSetCreate()
        for handle, _ in self._watched.values():
            with contextlib.suppress(nvml.NVMLError):
                nvml.nvmlDeviceRegisterEvents(
                    handle, nvml.nvmlEventTypeXidCriticalError, self._events
                )
        self._read_ecc_counts()

    @classmethod
    def run(cls, folder: Path, stop: threading.Event) -> None:
        try:
            import pynvml
        except ImportError:
            return
        with contextlib.suppress(pynvml.NVMLError):
            monitor = cls(folder, pynvml)
            while not stop.is_set():
                began = time.monotonic()
                if not monitor.poll():  # a wait may also fail at once
                    stop.wait(began + ECC_SECONDS - time.monotonic())

    def poll(self) -> bool:
        """Wait a while for an event, and note all new errors. Returns whether an event came."""
        has_event = False
        with contextlib.suppress(self._nvml.NVMLError, KeyError):
            event = self._nvml.nvmlEventSetWait_v2(self._events, int(ECC_SECONDS * MILLISECONDS))
            _, card = self._watched[_address(event.device)]  # a lost card no longer gives its UUID
            others = [entry for entry in card.xids if entry[1] != event.eventData]
            card.xids = [*others, (time.time(), event.eventData)]
            has_event = True
            _save(self._file, self._cards)
        self._read_ecc_counts()
        return has_event

    def _read_ecc_counts(self) -> None:
        nvml = self._nvml
        for handle, card in self._watched.values():
            with contextlib.suppress(nvml.NVMLError):  # it has no ECC, or is lost
                count = nvml.nvmlDeviceGetTotalEccErrors(
                    handle, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
                )
                rise = count - self._ecc_counts.get(card.uuid, count)
                self._ecc_counts[card.uuid] = count
                if rise > 0:
                    rises = [*card.uncorrected_ecc, (time.time(), rise)]
                    card.uncorrected_ecc = rises[-MAX_ENTRIES:]
                    _save(self._file, self._cards)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _save(file: Path, history: object) -> None:
    with contextlib.suppress(OSError):
        draft = file.with_suffix(".draft")
        draft.write_bytes(msgspec.json.encode(history))
        draft.replace(file)
