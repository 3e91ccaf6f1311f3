"""One host's use of its processors, memory, disks, network and GPUs."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

import psutil

from ...protocol.link import try_lock
from ...protocol.messages import Identity
from .gpus import Gpus


class HostSampler:
    """Of a host's ranks, the one that holds a lock samples. Another takes over when it ends."""

    def __init__(self, spool: str, who: Identity, note: Callable[[str], None]) -> None:
        self._spool = spool
        self._who = who
        self._note = note
        self._lock = os.open(os.path.join(spool, "claim-system"), os.O_RDWR | os.O_CREAT, 0o600)
        self._last: dict[str, float] = {}
        self._gpus: Gpus | None = None

    def sample(self) -> dict[str, float]:
        """Rates are since the last call, so the first gives nothing."""
        self._gpus = self._gpus or Gpus(self._spool, self._who.rank, self._who.world, self._note)
        if not self._last and not try_lock(self._lock):
            return {}
        before = self._last
        self._last = _counters()
        if not before:
            return {}
        rise = {name: max(now - before.get(name, now), 0) for name, now in self._last.items()}
        samples = {
            "cpu_count": psutil.cpu_count() or 1,
            "memory_percent": psutil.virtual_memory().percent,
        }
        if cpu_seconds := rise["busy"] + rise["io_wait"] + rise["idle"]:
            samples["cpu_percent"] = 100 * rise["busy"] / cpu_seconds
            samples["io_wait_percent"] = 100 * rise["io_wait"] / cpu_seconds
        for name in rise:
            if name.endswith("_bytes"):
                samples[f"{name}_per_second"] = rise[name] / rise["time"]
        samples |= self._gpus.sample()
        return {name: round(value, 2) for name, value in samples.items()}

    def close(self) -> None:
        os.close(self._lock)


def _counters() -> dict[str, float]:
    """psutil's own rates keep state, which the script may be using too."""
    cpu = psutil.cpu_times()._asdict()
    counters = {
        "time": time.monotonic(),
        "idle": cpu.pop("idle"),
        "io_wait": cpu.pop("iowait", 0.0),
    }
    # A guest's time is part of the user's already.
    counters["busy"] = sum(seconds for name, seconds in cpu.items() if not name.startswith("guest"))
    with contextlib.suppress(OSError, NotImplementedError, ValueError):
        if disk := psutil.disk_io_counters(nowrap=False):
            counters |= {"disk_read_bytes": disk.read_bytes, "disk_write_bytes": disk.write_bytes}
    with contextlib.suppress(OSError):
        by_name = psutil.net_io_counters(pernic=True, nowrap=False)
        cards = [card for name, card in by_name.items() if name != "lo"]
        counters["network_sent_bytes"] = sum(card.bytes_sent for card in cards)
        counters["network_received_bytes"] = sum(card.bytes_recv for card in cards)
    return counters
