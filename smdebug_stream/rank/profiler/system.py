"""Samples a host's use of its processors, memory, disks, network and GPUs."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ...protocol.link import try_lock
from ...protocol.messages import Identity

UNKNOWN_ORDER = (
    "The GPUs' samples are numbered as nvidia-smi does, and may include other jobs' GPUs: this host"
    " has several kinds, and CUDA's order of them is known only with CUDA_DEVICE_ORDER=PCI_BUS_ID."
)
_INDEX = re.compile(r"\+?\d+")
"""CUDA reads an entry's leading digits."""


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


class GpuDevice(NamedTuple):
    """A GPU, or one of the MIG instances into which it is divided."""

    uuid: str
    handle: Any = None
    model: str = ""
    instances: Sequence[GpuDevice] = ()
    old_name: str = ""
    """A MIG instance's name in the older format, as in "MIG-GPU-…/1/0"."""


def visible(gpus: Sequence[GpuDevice], variables: Mapping[str, str]) -> list[GpuDevice] | None:
    """Of `gpus` in PCI order, those that CUDA shows, in its order. None if that is unknown."""
    every_index = ",".join(map(str, range(len(gpus))))
    entries = variables.get("CUDA_VISIBLE_DEVICES", every_index).split(",")
    # By default CUDA puts the fastest first, by a guess of its own, and equals in PCI order.
    all_alike = len({gpu.model for gpu in gpus}) <= 1
    order_is_known = all_alike or variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    found: list[GpuDevice] = []
    for entry in map(str.strip, entries):
        if index := _INDEX.match(entry):
            if not order_is_known:
                return None
            matches = list(gpus[int(index[0]) :][:1])
        else:
            matches = _named(entry, gpus)
        if len(matches) != 1:  # an invalid entry ends the list
            break
        [device] = matches
        found.append(device.instances[0] if device.instances else device)
    return found


def _named(entry: str, gpus: Sequence[GpuDevice]) -> list[GpuDevice]:
    """The devices that an entry of `CUDA_VISIBLE_DEVICES` names, by a UUID or its beginning."""
    if not entry.startswith(("GPU-", "MIG-")):
        return []
    return [
        device
        for device in _with_instances(gpus)
        if device.uuid.startswith(entry) or device.old_name == entry
    ]


def _with_instances(gpus: Sequence[GpuDevice]) -> list[GpuDevice]:
    return [device for gpu in gpus for device in (gpu, *gpu.instances)]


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
            gpus = self._host_gpus()
        except pynvml.NVMLError:
            return
        self._handles = {device.uuid: device.handle for device in _with_instances(gpus)}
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

    def _host_gpus(self) -> list[GpuDevice]:
        """The host's GPUs in PCI order. Like CUDA, it skips those that the process may not use."""
        nvml = self._nvml
        by_place = {}
        for index in range(nvml.nvmlDeviceGetCount()):
            with contextlib.suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                uuid = nvml.nvmlDeviceGetUUID(handle)
                gpu = GpuDevice(
                    uuid, handle, nvml.nvmlDeviceGetName(handle), self._instances(handle, uuid)
                )
                pci = nvml.nvmlDeviceGetPciInfo(handle)
                by_place[pci.domain, pci.bus, pci.device, index] = gpu
        return [by_place[place] for place in sorted(by_place)]

    def _instances(self, gpu: Any, gpu_uuid: str) -> list[GpuDevice]:
        nvml = self._nvml
        try:
            slots = nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)
        except nvml.NVMLError:
            return []
        instances = []
        for slot in range(slots):
            with contextlib.suppress(nvml.NVMLError):  # the slot is empty, or MIG is off
                handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)
                part = nvml.nvmlDeviceGetGpuInstanceId(handle)
                compute = nvml.nvmlDeviceGetComputeInstanceId(handle)
                old_name = f"MIG-{gpu_uuid}/{part}/{compute}"
                instances.append(
                    GpuDevice(nvml.nvmlDeviceGetUUID(handle), handle, old_name=old_name)
                )
        return instances
