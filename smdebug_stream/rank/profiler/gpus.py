"""Finds the job's GPUs among the host's, and samples them.

NVML, which gives the samples, counts all of a host's GPUs and ignores `CUDA_VISIBLE_DEVICES`. So
each rank works out the UUIDs of those that CUDA shows it, and leaves them in the spool folder. The
rank that samples numbers them in order of first appearance, rank by rank. That is CUDA's numbering
where all ranks see the same GPUs, and the local rank where each sees one.

NVML asks the driver, and makes no CUDA context.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

UNKNOWN_ORDER = (
    "The GPUs' samples are numbered as nvidia-smi does, and may include other jobs' GPUs: this host"
    " has several kinds, and CUDA's order of them is known only with CUDA_DEVICE_ORDER=PCI_BUS_ID."
)
_INDEX = re.compile(r"\+?\d+")
"""CUDA reads an entry's leading digits."""


class Device(NamedTuple):
    """A GPU, or one of the MIG instances into which it is divided."""

    uuid: str
    handle: Any = None
    model: str = ""
    instances: Sequence[Device] = ()
    old_name: str = ""
    """Of an instance, as in "MIG-GPU-…/1/0"."""


def visible(gpus: Sequence[Device], variables: Mapping[str, str]) -> list[Device] | None:
    """What CUDA shows, in its order, of these GPUs in the bus's order. None if that is unknown."""
    every_index = ",".join(map(str, range(len(gpus))))
    entries = variables.get("CUDA_VISIBLE_DEVICES", every_index).split(",")
    # By default CUDA puts the fastest first, by a guess of its own, and equals in the bus's order.
    all_alike = len({gpu.model for gpu in gpus}) <= 1
    order_is_known = all_alike or variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    found: list[Device] = []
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


def _named(entry: str, gpus: Sequence[Device]) -> list[Device]:
    """The beginning of a UUID will do."""
    if not entry.startswith(("GPU-", "MIG-")):
        return []
    return [
        device
        for device in _with_instances(gpus)
        if device.uuid.startswith(entry) or device.old_name == entry
    ]


def _with_instances(gpus: Sequence[Device]) -> list[Device]:
    return [device for gpu in gpus for device in (gpu, *gpu.instances)]


class Gpus:
    """Every rank of a host makes one, which tells the others of its GPUs."""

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
            gpus = self._of_the_host()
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
        for number, uuid in enumerate(self._of_the_job()):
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

    def _of_the_job(self) -> list[str]:
        """A rank beyond the world's size is of an earlier attempt."""
        files = {int(file.name.removeprefix("gpus-")): file for file in self._folder.glob("gpus-*")}
        uuids = []
        for rank in sorted(files):
            if rank < self._world:
                uuids += files[rank].read_text().split()
        return list(dict.fromkeys(uuids))

    def _of_the_host(self) -> list[Device]:
        """In the bus's order. Neither CUDA nor this counts one that the process may not use."""
        nvml = self._nvml
        by_place = {}
        for index in range(nvml.nvmlDeviceGetCount()):
            with contextlib.suppress(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                uuid = nvml.nvmlDeviceGetUUID(handle)
                gpu = Device(
                    uuid, handle, nvml.nvmlDeviceGetName(handle), self._instances(handle, uuid)
                )
                pci = nvml.nvmlDeviceGetPciInfo(handle)
                by_place[pci.domain, pci.bus, pci.device, index] = gpu
        return [by_place[place] for place in sorted(by_place)]

    def _instances(self, gpu: Any, gpu_uuid: str) -> list[Device]:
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
                instances.append(Device(nvml.nvmlDeviceGetUUID(handle), handle, old_name=old_name))
        return instances
