"""Which GPUs are sampled, under which numbers. NVML is a stand-in with the real one's names."""

import sys
from types import SimpleNamespace

import pynvml
import pytest

from smdebug_stream.protocol.messages import Identity
from smdebug_stream.rank.profiler.system import UNKNOWN_ORDER, HostSampler
from smdebug_stream.views.analysis.blind_spots import is_about_extras


def card(uuid, bus, percent, model="H100", instances=(), allowed=True):
    """`percent` of its memory is in use, by which a sample shows whose it is."""
    return SimpleNamespace(**locals())


def refuse(code):
    raise pynvml.NVMLError(code)


def nvml(cards):
    def instance(gpu, slot):
        return dict(gpu.instances).get(slot) or refuse(pynvml.NVML_ERROR_NOT_FOUND)

    def utilisation(device):
        if device.uuid.startswith("MIG"):
            refuse(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=device.percent)

    def handle(index):
        return cards[index] if cards[index].allowed else refuse(pynvml.NVML_ERROR_NO_PERMISSION)

    calls = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetUUID": lambda device: device.uuid,
        "nvmlDeviceGetName": lambda device: device.model,
        "nvmlDeviceGetPciInfo": lambda gpu: SimpleNamespace(domain=0, bus=gpu.bus, device=0),
        "nvmlDeviceGetMaxMigDeviceCount": lambda gpu: 7 if gpu.instances else 0,
        "nvmlDeviceGetMigDeviceHandleByIndex": instance,
        "nvmlDeviceGetGpuInstanceId": lambda device: device.bus,
        "nvmlDeviceGetComputeInstanceId": lambda device: 0,
        "nvmlDeviceGetUtilizationRates": utilisation,
        "nvmlDeviceGetMemoryInfo": lambda device: SimpleNamespace(used=device.percent, total=100),
    }
    assert all(hasattr(pynvml, name) for name in calls)
    return SimpleNamespace(NVMLError=pynvml.NVMLError, **calls)


FOUR = [
    card("GPU-aa1", 1, 10),
    card("GPU-aa2", 2, 20),
    card("GPU-b3", 3, 30),
    card("GPU-c4", 4, 40),
]
MIXED = [card("GPU-a", 1, 10, model="T400"), card("GPU-b", 2, 20)]
PARTS = [(0, card("MIG-e1", 5, 11)), (2, card("MIG-f2", 6, 12))]
DIVIDED = [card("GPU-a", 1, 10, instances=PARTS)]


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Gives the percentage of each GPU's memory by its number, for ranks that see `visible`."""

    def sample(cards, *visible, order=None):
        monkeypatch.setitem(sys.modules, "pynvml", nvml(cards))
        samplers = []
        for rank, devices in enumerate(visible):
            for name, value in {
                "CUDA_VISIBLE_DEVICES": devices,
                "CUDA_DEVICE_ORDER": order,
            }.items():
                monkeypatch.delenv(name, raising=False)
                if value is not None:
                    monkeypatch.setenv(name, value)
            who = Identity(incarnation="a", rank=rank, world=len(visible))
            samplers.append(HostSampler(str(tmp_path), who, sample.notes.append))
            samplers[-1].sample()
        sample.latest = samplers[0].sample()
        for sampler in samplers:
            sampler.close()
        memory = (name.partition("gpu_memory_percent/")[2] for name in sample.latest)
        return {int(n): sample.latest[f"gpu_memory_percent/{n}"] for n in memory if n}

    sample.notes = []
    return sample


@pytest.mark.parametrize(
    ("cards", "visible", "expected"),
    [
        (FOUR, None, [10, 20, 30, 40]),
        (FOUR, "", []),
        (FOUR, "-1", []),
        (FOUR, "NoDevFiles", []),
        (FOUR, "2,1", [30, 20]),
        (FOUR, "3, 0", [40, 10]),
        (FOUR, "0,2,-1,1", [10, 30]),
        (FOUR, "1,4,2", [20]),
        (FOUR, "GPU-c4,GPU-aa2", [40, 20]),
        (FOUR, "GPU-b,GPU-aa,GPU-c", [30]),  # the second could be either of two
        (FOUR[::-1], "0,1", [10, 20]),
        ([card("GPU-z", 0, 99, allowed=False), *FOUR], "0", [10]),
        (MIXED, "GPU-b", [20]),
        (DIVIDED, "MIG-f2", [12]),
        (DIVIDED, "MIG-GPU-a/6/0", [12]),
        (DIVIDED, None, [11]),
        ([], None, []),
    ],
)
def test_the_gpus_that_cuda_shows_are_sampled_under_its_numbers(host, cards, visible, expected):
    assert host(cards, visible, visible) == dict(enumerate(expected))
    busy = [value for name, value in host.latest.items() if name.startswith("gpu_percent/")]
    assert busy == ([] if cards is DIVIDED else expected)
    assert host.notes == []


def test_ranks_that_see_a_gpu_each_are_all_sampled_but_not_those_of_an_earlier_attempt(host):
    assert host(FOUR, "3", "1", "0") == {0: 40, 1: 20, 2: 10}
    assert host(FOUR, "2", "1") == {0: 30, 1: 20}


def test_the_order_of_unlike_gpus_is_not_guessed(host):
    assert host(MIXED, "1", order="PCI_BUS_ID") == {0: 20} and host.notes == []
    assert host(MIXED, "1") == {0: 10, 1: 20}
    assert host.notes == [UNKNOWN_ORDER] and is_about_extras(UNKNOWN_ORDER)
