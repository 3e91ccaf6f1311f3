"""Lists a host's GPUs through NVML, and finds those that CUDA shows to a process."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_INDEX = re.compile(r"\+?\d+")
"""CUDA reads an entry's leading digits."""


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
        for device in with_instances(gpus)
        if device.uuid.startswith(entry) or device.old_name == entry
    ]


def with_instances(gpus: Sequence[GpuDevice]) -> list[GpuDevice]:
    return [device for gpu in gpus for device in (gpu, *gpu.instances)]


def host_gpus(nvml: Any) -> list[GpuDevice]:
    """The host's GPUs in PCI order. Like CUDA, it skips those that the process may not use."""
    by_place = {}
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = nvml.nvmlDeviceGetUUID(handle)
            gpu = GpuDevice(
                uuid, handle, nvml.nvmlDeviceGetName(handle), _instances(nvml, handle, uuid)
            )
            pci = nvml.nvmlDeviceGetPciInfo(handle)
            by_place[pci.domain, pci.bus, pci.device, index] = gpu
    return [by_place[place] for place in sorted(by_place)]


def _instances(nvml: Any, gpu: Any, gpu_uuid: str) -> list[GpuDevice]:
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
            instances.append(GpuDevice(nvml.nvmlDeviceGetUUID(handle), handle, old_name=old_name))
    return instances
