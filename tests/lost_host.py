"""In namespaces of its own: a job on two hosts, of which the second dies or is cut off."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from support import JOBS, THREADS, started, wait_until

import smdebug_stream as ss

assert os.getpid() == 1, "this changes mounts and routes, so it must have namespaces of its own"
folder, how = Path(sys.argv[1]), sys.argv[2]
ADDRESSES = {"node-a": "10.77.0.1", "node-b": "10.77.0.2"}


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


def has_trained():
    with contextlib.suppress(ss.Error):
        return len(ss.open_run(folder / "run").table("steps", ["step"])) > 10


subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
for host in ADDRESSES:
    ip(f"netns add {host}")
ip("-n node-a link add eth0 type veth peer eth0 netns node-b")
for host, address in ADDRESSES.items():
    for line in ("link set lo up", "link set eth0 up", f"addr add {address}/24 dev eth0"):
        ip(f"-n {host} {line}")
names = "".join(f"{address} {host}\n" for host, address in ADDRESSES.items())
(folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
(folder / "monitor.toml").write_text("[rules.hang]\nmin_seconds = 15\n")

with contextlib.ExitStack() as stack:
    tasks = []
    for number, host in enumerate(ADDRESSES):
        on_host = f"ip netns exec {host} unshare --uts --pid --fork --kill-child --mount-proc"
        named = ["sh", "-c", f'hostname {host} && "$@"', "sh"]
        run = ["smdebug-stream", "run", "--out", folder / "run"]
        if how == "is cut off":
            run += ["--config", folder / "monitor.toml", "--stop-on", "hang"]
        script = [sys.executable, JOBS / "ddp.py", "--steps", 100_000, "--pause", 0.1]
        variables = THREADS | {
            "RANK": str(number),
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "node-a",
            "MASTER_PORT": "29500",
            "GLOO_SOCKET_IFNAME": "eth0",
            "SMDEBUG_STREAM_TOKEN": "shared secret",
            "SMDEBUG_STREAM_HOME": f"/run/{host}",
        }
        command = [*on_host.split(), *named, *run, "--", *script]
        tasks.append(stack.enter_context(started(command, variables)))
    try:
        wait_until(has_trained, 150)
        if how == "dies":
            tasks[1].kill()  # and with it every process of that host
        else:
            ip("-n node-b route add blackhole 10.77.0.1")
        assert tasks[0].wait(120) == (1 if how == "dies" else 86)
    finally:
        print(*(task.log() for task in tasks), sep="\n")
