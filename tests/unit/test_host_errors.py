"""OOM kills and GPU errors. /proc, the cgroups and NVML are stand-ins with the real ones' forms."""

import ctypes
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pynvml
import pytest
from support import wait_until

from smdebug_stream.launcher.crashes.host_monitor import GpuMonitor, OomMonitor
from smdebug_stream.launcher.crashes.watcher import CrashWatcher
from smdebug_stream.protocol.link import NOWHERE, Link
from smdebug_stream.protocol.messages import Identity
from smdebug_stream.rank.crash import host_errors, process_file

VERSION_1 = "oom_kill_disable 0\nunder_oom 0\noom_kill {}\n"
VERSION_2 = "low 0\nhigh 0\nmax 12\noom 3\noom_kill {}\noom_group_kill 0\n"
SLURM_STEP = "system.slice/slurmstepd.scope/job_7/step_0"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A host with a clock, on which this process began at time 0."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def sample():
        counters = {host_errors.host_counter(), host_errors.cgroup_counter("self")}
        monitor.sample(counters - {None})

    def errors(started=0.0, **cuda):
        monkeypatch.setattr(process_file, "state", {"started": started, "cuda": cuda})
        return host_errors.of_this_process(str(tmp_path))

    monitor = OomMonitor(tmp_path)
    made = SimpleNamespace(now=1.0, folder=tmp_path, write=write, sample=sample, errors=errors)
    clock = SimpleNamespace(time=lambda: made.now, monotonic=time.monotonic)
    for module in (host_errors, sys.modules[OomMonitor.__module__]):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(host_errors, "PROC", tmp_path / "proc")
    monkeypatch.setattr(host_errors, "CGROUPS", tmp_path / "groups")
    return made


@pytest.mark.parametrize(
    ("own", "counter", "form"),
    [
        (f"0::/{SLURM_STEP}/user/task_0", f"{SLURM_STEP}/user/task_0/memory.events", VERSION_2),
        (f"0::/{SLURM_STEP}/user/task_0", f"{SLURM_STEP}/memory.events", VERSION_2),
        ("0::/", "memory.events", VERSION_2),  # a pod with a cgroup namespace
        ("4:memory:/slurm/job_7\n0::/", "memory/slurm/job_7/memory.oom_control", VERSION_1),
        ("5:cpu:/\n4:memory:/kubepods/pod1/c", "memory/memory.oom_control", VERSION_1),
    ],
)
def test_a_rise_in_the_cgroups_count_is_an_oom_kill(host, own, counter, form):
    host.write("proc/self/cgroup", own)
    host.write(f"groups/{counter}", form.format(2))
    host.sample()
    assert host.errors() == {"oom_killed": False}
    host.write(f"groups/{counter}", form.format(3))
    assert host.errors() == {"oom_killed": True}


@pytest.fixture
def killed_at_100(host):
    host.write("proc/self/cgroup", "0::/job")
    for host.now, count in ((1.0, 0), (100.0, 1)):
        host.write("groups/job/memory.events", VERSION_2.format(count))
        host.sample()
    return host


@pytest.mark.parametrize(
    ("started", "now", "expected"), [(0, 110, True), (0, 500, False), (105, 110, False)]
)
def test_only_a_recent_kill_in_the_life_of_the_process_counts(
    killed_at_100, started, now, expected
):
    killed_at_100.now = now
    assert killed_at_100.errors(started) == {"oom_killed": expected}


def test_another_jobs_kill_is_not_ours(host):
    host.write("proc/self/cgroup", "0::/jobs/ours")
    for count in (0, 1):
        host.write("groups/jobs/ours/memory.events", VERSION_2.format(0))
        host.write("groups/jobs/memory.events", VERSION_2.format(count))
        host.write("proc/vmstat", f"oom_kill {count}\n")
        host.sample()
    assert host.errors() == {"oom_killed": False}


def test_the_hosts_count_can_only_show_that_there_was_no_kill(host):
    assert host.errors() == {}
    host.write("proc/vmstat", "pgfault 9\noom_kill 4\nnuma_hit 1\n")
    host.sample()
    assert host.errors() == {"oom_killed": False}
    host.write("proc/vmstat", "pgfault 9\noom_kill 5\nnuma_hit 1\n")
    assert host.errors() == {}


class Nvml:
    """Three cards, of which the last has no ECC."""

    def __init__(self):
        self.events, self.ecc, self.registered = [], {0: 7, 1: 0}, []

    def __getattr__(self, name):
        real = getattr(pynvml, name)
        if not callable(real) or name == "NVMLError":
            return real
        return {
            "nvmlInit": lambda: None,
            "nvmlDeviceGetCount": lambda: 3,
            "nvmlDeviceGetHandleByIndex": self.handle,
            "nvmlDeviceGetUUID": lambda card: f"GPU-{self.index(card)}",
            "nvmlDeviceGetName": lambda card: "H100",
            "nvmlDeviceGetPciInfo": lambda card: SimpleNamespace(domain=0, bus=0, device=0),
            "nvmlDeviceGetMaxMigDeviceCount": lambda card: 0,
            "nvmlEventSetCreate": lambda: self.registered,
            "nvmlDeviceRegisterEvents": lambda card, kind, to: to.append((self.index(card), kind)),
            "nvmlEventSetWait_v2": self.wait,
            "nvmlDeviceGetTotalEccErrors": self.ecc_errors,
        }[name]

    def handle(self, index):
        return ctypes.cast(index + 1, pynvml.c_nvmlDevice_t)

    def index(self, card):
        return ctypes.cast(card, ctypes.c_void_p).value - 1

    def wait(self, registered, milliseconds):
        if not self.events:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        index, xid = self.events.pop(0)
        assert (index, pynvml.nvmlEventTypeXidCriticalError) in registered
        return pynvml.c_nvmlEventData_t(device=self.handle(index), eventData=xid)

    def ecc_errors(self, card, kind, counter):
        if self.index(card) not in self.ecc:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return self.ecc[self.index(card)]


def test_a_process_gets_the_errors_of_its_own_cards_in_its_own_life(host):
    nvml = Nvml()
    monitor = GpuMonitor(host.folder, nvml)
    assert not monitor.poll()
    assert host.errors() == {}  # the first card's count is from before the job

    nvml.events, nvml.ecc[1] = [(1, 48), (2, 79), (1, 48), (1, 63)], 2
    while monitor.poll():
        pass
    second = {"device": "GPU-1", "xids": [48, 63], "uncorrected_ecc": 2}
    third = {"device": "GPU-2", "xids": [79], "uncorrected_ecc": 0}
    assert host.errors() == {"gpus": [second, third]}
    assert host.errors(CUDA_VISIBLE_DEVICES="0,1") == {"gpus": [second]}
    assert host.errors(CUDA_VISIBLE_DEVICES="0") == host.errors(started=2.0) == {}


HOLDS_A_FILE = """
import subprocess
import sys
from smdebug_stream.rank.crash import process_file
process_file.start(sys.argv[1])
process_file.joined(sys.argv[1], rank=0, incarnation="a", thread=0)
print(flush=True)
sys.stdin.read()
"""


def test_the_agent_blames_the_oom_killer_for_a_sigkill_though_nvml_hangs(host, monkeypatch):
    stop, is_in_nvml = threading.Event(), threading.Event()
    hanging = SimpleNamespace(NVMLError=pynvml.NVMLError)
    hanging.nvmlInit = lambda: (is_in_nvml.set(), stop.wait(100), Nvml().wait([], 0))
    monkeypatch.setitem(sys.modules, "pynvml", hanging)
    crashes = CrashWatcher(Link(address=NOWHERE, token="", spool=str(host.folder)), stop)
    command = [sys.executable, "-c", HOLDS_A_FILE, host.folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        rank.stdout.readline()
        host.now = time.time()
        host.write(f"proc/{rank.pid}/cgroup", "0::/job")
        host.write("groups/job/memory.events", VERSION_2.format(0))
        crashes.poll()
        wait_until(is_in_nvml.is_set)
        host.write("groups/job/memory.events", VERSION_2.format(1))
        rank.kill()
        who = Identity(incarnation="a", rank=0, world=1, pid=rank.pid)
        death = wait_until(lambda: (found := crashes.death_of(who)).get("signal") and found)
    stop.set()
    assert (death["signal"], death["oom_killed"]) == ("SIGKILL", True)
