"""Tells whether the kernel's OOM killer struck, or a GPU had errors, just before a process ended.

The host's agent keeps the history of both in the spool folder (`launcher/crashes/host_monitor.py`).
So a failing rank makes no call of NVML, which can hang on a broken card.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import msgspec

from ...events.failure import Failure, GpuErrors
from ..gpus import GpuDevice, visible
from . import process_file
from .process_state import ProcessState

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
OOM_KILLS_FILE, GPU_ERRORS_FILE = "oom-kills.json", "gpu-errors.json"
OOM_SECONDS = 60.0
"""A large process takes many seconds to die."""
GPU_SECONDS = 3600.0
"""A job may hang on a broken card until a collective times out."""

OomHistory = dict[str, list[tuple[float, int]]]
"""By a counter's file, each new count, with the time at which it was first read."""


class GpuHistory(msgspec.Struct):
    """One card, and its errors with their times."""

    uuid: str
    model: str
    xids: list[tuple[float, int]] = []
    uncorrected_ecc: list[tuple[float, int]] = []
    """How much the count rose by."""


def of_this_process(spool_folder: str) -> Failure:
    """The fields `oom_killed` and `gpus` for a rank that is failing, as far as they are known."""
    if not process_file.state:
        return {}
    return of_process(Path(spool_folder), process_file.state, cgroup_counter("self"))


def of_process(folder: Path, process: ProcessState, counter: Path | None) -> Failure:
    """The same for any process. `counter` is its `cgroup_counter`."""
    found: Failure = {}
    now, started = time.time(), process["started"]
    with contextlib.suppress(OSError, msgspec.DecodeError):
        history = msgspec.json.decode((folder / OOM_KILLS_FILE).read_bytes(), type=OomHistory)
        since = max(started, now - OOM_SECONDS)
        if (has_risen := _has_risen(history, counter, since)) is not None:
            found["oom_killed"] = has_risen
        elif _has_risen(history, host_counter(), since) is False:  # a rise may be another job's
            found["oom_killed"] = False
    with contextlib.suppress(OSError, msgspec.DecodeError):
        cards = msgspec.json.decode((folder / GPU_ERRORS_FILE).read_bytes(), type=list[GpuHistory])
        if errors := _gpu_errors(cards, process["cuda"], max(started, now - GPU_SECONDS)):
            found["gpus"] = errors
    return found


def cgroup_counter(pid: int | str) -> Path | None:
    """The file that counts the OOM kills in a process's memory cgroup, of version 1 or 2.

    That is the nearest group upwards that has the file. A group may lack the memory controller, and
    a container may see its own group at the root, under the host's name for it.
    """
    with contextlib.suppress(OSError, ValueError):
        for line in (PROC / str(pid) / "cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if "memory" in controllers.split(","):
                root, file = CGROUPS / controllers, "memory.oom_control"
            elif not controllers:
                root, file = CGROUPS, "memory.events"
            else:
                continue
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents):
                if oom_kills(root / group / file) is not None:
                    return root / group / file
    return None


def host_counter() -> Path:
    return PROC / "vmstat"


def oom_kills(counter: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return int(counter.read_text().partition("oom_kill ")[2].partition("\n")[0])
    return None


def _has_risen(history: OomHistory, counter: Path | None, since: float) -> bool | None:
    counts = history.get(str(counter))
    if not counter or not counts:
        return None
    before = max((count for at, count in counts if at <= since), default=counts[0][1])
    return (oom_kills(counter) or counts[-1][1]) > before  # the group may have been removed


def _gpu_errors(cards: list[GpuHistory], cuda: dict[str, str], since: float) -> list[GpuErrors]:
    """The errors of the cards that the process is known to see."""
    devices = [GpuDevice(card.uuid, card, card.model) for card in cards]
    found: list[GpuErrors] = []
    for device in visible(devices, cuda) or ():
        xids = list(dict.fromkeys(xid for at, xid in device.handle.xids if at >= since))
        ecc = sum(rise for at, rise in device.handle.uncorrected_ecc if at >= since)
        if xids or ecc:
            found.append({"device": device.uuid, "xids": xids, "uncorrected_ecc": ecc})
    return found
