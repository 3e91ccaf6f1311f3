"""Every server and client over IPv6, on loopback or in network namespaces."""

import re
import socket
import sys
from urllib.request import ProxyHandler, build_opener

import pytest
from support import JOBS, THREADS, alarms, assert_stored_once, close_all, started, wait_until
from test_hosts import isolated

import smdebug_stream as ss
from smdebug_stream.launcher.discovery.listening import ListenSettings
from smdebug_stream.protocol.link import Link, split_address

TWO_HOSTS = """
set -e; PATH=$PATH:/usr/sbin
mount -t tmpfs tmpfs /run; ip netns add b
ip link add eth0 up type veth peer eth0 netns b
ip link set lo up; ip addr add fd77::1/64 dev eth0 nodad
ip -n b link set lo up; ip -n b link set eth0 up; ip -n b addr add fd77::2/64 dev eth0 nodad
export PET_NNODES=2 PET_RDZV_ENDPOINT=[fd77::1]:29400
PET_NODE_RANK=1 ip netns exec b unshare --uts sh -c 'hostname b; "$@"' - \
    smdebug-stream run --out run -- "$@" 1 2 meeting &
PET_NODE_RANK=0 unshare --uts sh -c 'hostname a; "$@"' - \
    smdebug-stream run --out run --shards 2 -- "$@" 0 2 meeting
wait $!
"""


def test_two_hosts_that_have_only_ipv6_make_one_run(tmp_path):
    command = isolated("sh", "-c", TWO_HOSTS, "-", sys.executable, JOBS / "made_up_rank.py")
    with started(command, THREADS, cwd=tmp_path) as process:
        assert process.wait(250) == 0, process.log()
    assert_stored_once(ss.open_run(tmp_path / "run"), 2, 20)
    assert [(alert.step, alert.rule) for alert in alarms(tmp_path / "run")] == [
        (10, "replica_divergence")
    ]


def test_a_bus_on_all_interfaces_and_its_shards_take_both_families(bus):
    running = bus(listen=ListenSettings(host="::", token="secret"), shards=2)
    port = split_address(running.link.address)[1]
    feed = ss.subscribe(f"[::1]:{port}", token="secret")
    ranks = []
    for number, host in enumerate(["[::1]", "127.0.0.1"]):
        running.link = Link.to(f"{host}:{port}", "secret")
        ranks.append(running.rank(number, 2))
        ranks[-1].step(0)
    assert next(feed).ranks.tolist() == [0, 1]
    close_all(ranks)


@pytest.mark.parametrize("command", [["ui", "--listen"], ["export", "--prometheus"]])
def test_a_server_prints_an_address_that_works(bus, command):
    with started(["smdebug-stream", command[0], bus().out, command[1], "[::1]:0"]) as process:
        url = wait_until(lambda: re.search(r"http://\S+(?=\n)", process.log()))[0]
        assert url.startswith("http://[::1]:")
        assert build_opener(ProxyHandler({})).open(url, timeout=60).status == 200


def test_a_name_may_have_only_an_ipv6_address(monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("::1", *a, **k))
    port = ListenSettings(host="localhost").reserve()
    with pytest.raises(OSError, match="in use"), socket.socket(socket.AF_INET6) as other:
        other.bind(("::1", port.number))
    port.close()


def test_errors_show_how_to_write_an_ipv6_address():
    with pytest.raises(ss.Error, match=r"\[fd00::1\]:7461"):
        split_address("::1:7461")
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ss.Error, match=rf"can't listen on \[::1\]:{port}"):
            ListenSettings(host="::1", port=port).reserve()
