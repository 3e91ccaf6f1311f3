"""How a host tells a starting rank that waits, works or is stuck; and the bus a silent host."""

import socket
from types import SimpleNamespace

import pytest

from smdebug_stream.bus.merge.members import Member
from smdebug_stream.bus.silent_hosts import SILENT_TICKS, SilentHosts
from smdebug_stream.launcher.startup_agent import IdleTimer, not_ranks, waits_in
from smdebug_stream.protocol.messages import Identity

C10D = "/env/torch/distributed/distributed_c10d.py"


@pytest.mark.parametrize(
    ("calls", "name"),
    [
        ([f"{C10D}:1 in barrier"], "barrier"),
        (
            ["/env/torch/nn/parallel/distributed.py:1 in __init__", f"{C10D}:1 in _verify"],
            "DistributedDataParallel()",
        ),
        (["/env/jax/_src/distributed.py:1 in initialize"], "jax.distributed.initialize"),
        ([f"{C10D}:1 in <module>"], ""),
        (["/env/torch/distributed/checkpoint/filesystem.py:1 in read_data"], ""),
        (["/env/horovod/runner/run_task.py:1 in main", "data.py:1 in load"], ""),
    ],
)
def test_a_wait_for_other_ranks_is_told_from_the_stack(calls, name):
    assert waits_in(["train.py:1 in main", *calls]) == name


@pytest.mark.parametrize(
    ("cores", "bytes_per_second", "is_idle"),
    [(0, 0, True), (0.004, 20, True), (0.03, 0, False), (0, 5000, False)],
    ids=["blocked", "polls a lock", "lists a remote folder", "a slow download"],
)
def test_polling_is_no_work_but_a_trickle_is(cores, bytes_per_second, is_idle):
    timer = IdleTimer()
    for second in range(0, 600, 2):
        timer.update(3 + round(cores * second, 2), 1e8 + bytes_per_second * second, elapsed=2)
    assert timer.seconds > 590 if is_idle else timer.seconds < 10


def process(*ancestors, is_rank=False, **facts):
    return SimpleNamespace(ancestors=set(ancestors), is_rank=is_rank, facts=facts)


def test_launchers_and_helpers_are_no_ranks():
    assert not_ranks({1: process(stack=["/env/torch/distributed/run.py:9 in main"])}) == {1}
    assert not_ranks({1: process(), 2: process(1, is_spawned=True)}) == {1}
    assert not_ranks({1: process(is_rank=True), 2: process(1, is_spawned=True)}) == {2}
    lightning = {1: process(is_rank=True, rank=0), 2: process(1, rank=1), 3: process(1, rank=0)}
    assert not_ranks(lightning) - {1} == {3}


def members(hosts):
    return [
        Member(Identity(incarnation=str(rank), rank=rank, world=len(hosts), host=host), 0)
        for rank, host in enumerate(hosts)
    ]


def changes(hosts, ranks, quiet, heard=()):
    found = []
    for _ in range(SILENT_TICKS + 1):
        for host in heard:
            hosts.hear(host, leaves=False)
        found += [data for _, data in hosts.tick(ranks, [ranks[rank] for rank in quiet])]
    return found


def test_a_host_is_silent_when_its_agent_and_all_its_ranks_are():
    hosts, ranks = SilentHosts(), members(["a", "a", "b", "b"])
    assert changes(hosts, ranks, quiet=[2, 3], heard="ab") == []
    assert changes(hosts, ranks, quiet=[2], heard="a") == []
    assert changes(hosts, ranks, [2, 3], "a") == [{"host": "b", "silent": True, "ranks": [2, 3]}]
    assert changes(hosts, ranks, [2, 3], "ab") == [{"host": "b", "silent": False, "ranks": []}]


def test_a_host_that_has_left_is_not_silent_and_nor_is_the_buss_own():
    hosts = SilentHosts()
    hosts.hear("b", leaves=False)
    hosts.hear("b", leaves=True)
    assert changes(hosts, members([socket.gethostname()] * 2), quiet=[0, 1]) == []


def test_a_host_without_an_agent_needs_two_quiet_ranks():
    [change] = changes(SilentHosts(), members(["a", "b", "c", "c"]), quiet=[1, 2, 3])
    assert change["host"] == "c"
