"""Samples a host's use of its processors, memory, disks, network and GPUs."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from ...protocol.link import try_lock
from ...protocol.messages import Identity
from ..gpus import host_gpus, visible, with_instances

UNKNOWN_ORDER = (
    "The GPUs' samples are numbered as nvidia-smi does, and may include other jobs' GPUs: this host"
    " has several kinds, and CUDA's order of them is known only with CUDA_DEVICE_ORDER=PCI_BUS_ID."
)


class HostSampler:
    """Samples the host, if this rank holds the host's lock. Another takes over when it exits."""

    def __init__(self, spool: str, who: Identity, note: Callable[[str], None]) -> None:
        self._spool = spool
        self._who = who
        self._note = note
        self._lock = os.open(os.path.join(spool, "claim-system"), os.O_RDWR | os.O_CREAT, 0o600)
        self._last: dict[str, float] = {}
        self._gpus: GpuSampler | None = None

    def sample(self) -> dict[str, float]:
        """Take a sample. Rates are since the last call, so the first call returns nothing."""
        self._gpus = self._gpus or GpuSampler(
            self._spool, self._who.rank, self._who.world, self._note
        )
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
    """Read the raw counters. psutil's own rates keep state, which the script may be using too."""
    cpu = psutil.cpu_times()._asdict()
    counters = {
        "time": time.monotonic(),
        "idle": cpu.pop("idle"),
        "io_wait": cpu.pop("iowait", 0.0),
    }
    # Linux counts the time of virtual machines ("guest") under "user" already.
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


class GpuSampler:
    """Finds the job's GPUs among the host's, and samples their utilisation and memory.

    NVML, which gives the samples, counts all of a host's GPUs and ignores `CUDA_VISIBLE_DEVICES`.
    So each rank works out the UUIDs of those that CUDA shows it, and writes them to the spool
    folder. The rank that samples numbers them in order of first appearance, rank by rank. That is
    CUDA's numbering where all ranks see the same GPUs, and the local rank where each sees one.

    NVML asks the driver, and makes no CUDA context.
    """

    def __init__(self, spool: str, rank: int, world: int, note: Callable[[str], None]) -> None:
        self._folder = Path(spool)
        self._world = world
        self._handles: dict[str, Any] = {}
        try:
            import pynvml
        except ImportError:
            return
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            gpus = host_gpus(pynvml)
        except pynvml.NVMLError:
            return
        self._handles = {device.uuid: device.handle for device in with_instances(gpus)}
        own = visible(gpus, os.environ)
        if own is None:
            note(UNKNOWN_ORDER)
            own = gpus
        with contextlib.suppress(OSError):
            (self._folder / f"gpus-{rank}").write_text(" ".join(device.uuid for device in own))

    def sample(self) -> dict[str, float]:
        if not self._handles:
            return {}
        samples = {}
        for number, uuid in enumerate(self._job_uuids()):
            handle = self._handles.get(uuid)
            if handle is None:  # a cgroup hides it from this rank
                continue
            with contextlib.suppress(self._nvml.NVMLError):  # MIG, for one, gives no utilisation
                rates = self._nvml.nvmlDeviceGetUtilizationRates(handle)
                samples[f"gpu_percent/{number}"] = rates.gpu
            with contextlib.suppress(self._nvml.NVMLError):
                memory = self._nvml.nvmlDeviceGetMemoryInfo(handle)
                samples[f"gpu_memory_percent/{number}"] = 100 * memory.used / max(memory.total, 1)
        return samples

    def _job_uuids(self) -> list[str]:
        """Read the ranks' UUIDs. A rank beyond the world size is an earlier attempt's."""
        files = {int(file.name.removeprefix("gpus-")): file for file in self._folder.glob("gpus-*")}
        uuids = []
        for rank in sorted(files):
            if rank < self._world:
                uuids += files[rank].read_text().split()
        return list(dict.fromkeys(uuids))
