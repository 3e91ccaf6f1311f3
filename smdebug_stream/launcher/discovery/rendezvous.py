"""How a job's `run` processes (tasks) on several hosts connect to one bus.

The task that serves the bus writes its addresses in the record of its lease on the run. The other
tasks, its followers, read them there and try each.
"""

from __future__ import annotations

import contextlib
import dataclasses
import ipaddress
import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import psutil
from msgspec.structs import replace

from ...errors import Error
from ...protocol import network
from ...protocol.channel import Refused, ask
from ...protocol.link import TOKEN, Link, live_link, split_address
from ...protocol.messages import FollowerHeartbeat
from ...store.files.storage import Storage
from ...store.write.lease import Lease, LeaseRecord, latest_record
from . import placement, token_file
from .placement import TaskPlacement

MAX_ADDRESSES = 15
"""How many IPv4 addresses are announced, and as many for IPv6."""
ASK_FOR_A_TOKEN = f"set {TOKEN} to the same secret on every host"
HEARTBEAT_SECONDS = 2.0
SEARCH_SECONDS = 0.5
ANSWER_SECONDS = 2.0
DETECT_POLL_SECONDS = 1.0
MAX_DETECT_SECONDS = 600.0
MAX_PROCESSES = 100


class Announcement:
    """Publishes the bus's addresses in the lease's record, and its token in a file if need be."""

    def __init__(self, placement: TaskPlacement, link: Link, lease: Lease) -> None:
        self._placement = placement
        self._token = link.token
        self._port = split_address(link.address)[1]
        self._token_was_given = os.environ.get(TOKEN) == link.token
        self._token_file: Path | None = None
        path = token_file.beside(lease.storage.location)
        must_hand_it_over = placement.tasks > 1 and not self._token_was_given
        if placement.several_hosts and must_hand_it_over and path:
            self._token_file = path if token_file.write(path, link.token) else None
        names = _own_names() if placement.several_hosts else [network.LOOPBACK]
        lease.announce(
            addresses=tuple(network.join(name, self._port) for name in names),
            has_token_file=self._token_file is not None,
        )

    @property
    def lacks_a_token(self) -> bool:
        """Whether the other hosts have no way to get the token, and so can't join."""
        needs_one = self._placement.several_hosts and self._placement.tasks > 1
        return needs_one and not self._token_was_given and self._token_file is None

    def why_absent(self) -> str:
        """The likely cause, should another task never connect."""
        if not self._placement.several_hosts:
            return "Start each with `run`, and the same --out."
        if self.lacks_a_token:
            return f"They had no token: {ASK_FOR_A_TOKEN}."
        blocked = f"port {self._port} of {socket.gethostname()} may be blocked"
        if self._token_was_given:
            return f"Their {TOKEN} may differ, or {blocked}."
        return (
            "They may not share --out and the folder that holds it: give one that all share,"
            f" or {ASK_FOR_A_TOKEN}. Otherwise {blocked}."
        )

    def address_for_remote_ranks(self) -> str:
        return network.join(_own_name_towards(self._placement.other_host), self._port)

    def withdraw(self) -> None:
        if self._token_file:
            token_file.remove(self._token_file, self._token)


def _own_names() -> list[str]:
    """This host's name and addresses. A follower tries all, since any may be unreachable."""
    entries = [entry for each in psutil.net_if_addrs().values() for entry in each]
    names = [socket.gethostname()]
    for family in socket.AF_INET, socket.AF_INET6:
        own = [ipaddress.ip_address(entry.address) for entry in entries if entry.family == family]
        usable = [str(each) for each in own if not each.is_loopback and not each.is_link_local]
        names += usable[:MAX_ADDRESSES]
    return names


def _own_name_towards(host: str) -> str:
    for family in (socket.AF_INET, socket.AF_INET6) if host else ():
        # The name may be of the other family, or an alias that only ssh knows.
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))  # chooses a route, and sends nothing
            return str(probe.getsockname()[0])
    return socket.gethostname()


class BusFinder:
    """A follower's thread that finds the bus, sends it heartbeats, and finds it again if it moves.

    The job never waits for it. Its ranks spool their frames, and read the link file, which this
    thread updates, each time that they try to connect.
    """

    def __init__(
        self, link: Link, placement: TaskPlacement, storage: Storage, met: LeaseRecord | None
    ) -> None:
        """`met` is the lease record of the task that serves, if one has been seen."""
        self.trouble = "no other task of the job has started one"
        """Why the bus can't be reached. Empty while it can."""
        self.has_token_problem = False
        """Whether the cause is a missing or wrong token, which waiting won't fix."""
        self._link = link
        self._placement = placement
        self._storage = storage
        self._record = met
        self._heartbeat = FollowerHeartbeat(
            follower=os.urandom(8).hex(), host=socket.gethostname(), launch=placement.launch.id
        )
        self._trying: set[tuple[str, str]] = set()
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        threading.Thread(target=self._send_heartbeats, name="finder", daemon=True).start()

    def leave(self) -> None:
        self._stopped.set()
        if not self.trouble:
            with contextlib.suppress(Refused):
                ask(self._link, replace(self._heartbeat, leaves=True), ANSWER_SECONDS)

    def _send_heartbeats(self) -> None:
        while not self._stopped.is_set():
            if self.trouble or not self._answers(self._link):
                self._search()
            self._stopped.wait(SEARCH_SECONDS if self.trouble else HEARTBEAT_SECONDS)

    def _answers(self, link: Link) -> bool:
        try:
            return ask(link, self._heartbeat, ANSWER_SECONDS) is not None
        except Refused as error:
            self.trouble, self.has_token_problem = f"at {link.address}, {error}", True
        except (Error, ValueError):  # no address at all
            pass
        return False

    def _search(self) -> None:
        """Try each address on its own thread, and wait for none.

        A lost host's address takes long to fail, and a short job's new bus doesn't wait that long.
        """
        with contextlib.suppress(OSError, Error):
            self._read_the_lease()
        with self._lock:
            candidates = self._candidates()
            if self._record and self._record.state != "held":
                self.trouble = f"{self._record.host} has ended the run"
            elif candidates and not self.has_token_problem:
                tried = ", ".join(link.address for link in candidates)
                causes = "is that port blocked, or its host lost?"
                self.trouble = f"it does not answer at {tried}; {causes}"
            for link in candidates:
                if (link.address, link.token) not in self._trying:
                    self._trying.add((link.address, link.token))
                    threading.Thread(target=self._try, args=(link,), daemon=True).start()

    def _try(self, link: Link) -> None:
        answers = self._answers(link)
        with self._lock:
            self._trying.remove((link.address, link.token))
            if answers and self.trouble and not self._stopped.is_set():
                self._link = dataclasses.replace(self._link, address=link.address, token=link.token)
                with contextlib.suppress(OSError):  # the task is ending, and has removed its folder
                    self._link.save(Path(self._link.file))
                self.trouble, self.has_token_problem = "", False

    def _read_the_lease(self) -> None:
        record = latest_record(self._storage)
        if record is None:
            return
        is_the_same = self._record is not None and record.holder == self._record.holder
        if is_the_same or record.is_by_another_task_of(self._placement.launch):
            self._record = record

    def _candidates(self) -> list[Link]:
        record, placement = self._record, self._placement
        out = self._storage.location
        is_here = record is not None and record.host == socket.gethostname()
        if is_here and (local := live_link(out)):
            return [Link(address=local.address, token=local.token)]

        addresses = list(record.addresses) if record else []
        if placement.first_host and (record is None or record.launch.task == 0):
            port = split_address(addresses[0])[1] if addresses else placement.port
            addresses.append(network.join(placement.first_host, port))
        has_file = record is not None and record.has_token_file
        token = token_file.read(token_file.beside(out)) if has_file else os.environ.get(TOKEN)
        if token:
            return [Link(address=address, token=token) for address in dict.fromkeys(addresses)]
        if record and record.addresses and record.state == "held":
            self.trouble = f"this host has no token for it: {ASK_FOR_A_TOKEN}"
            self.has_token_problem = True
        return []


class MultiHostDetector:
    """Notices that a job has several hosts when only a script knows, as in `run -- bash train.sh`.

    Such a `run` serves alone, on loopback, and polls the processes that its job starts. If one of
    them is a launcher for several hosts, the bus is opened to the network, and any other host's
    `run` with the same --out counts as a follower. Polling ends when the first rank appears, since
    ranks begin to train only when all hosts have met. `LeaseRecord.unnamed_tasks` tells the other
    tasks the result.
    """

    def __init__(
        self,
        lease: Lease,
        has_ranks: Callable[[], bool],
        on_found: Callable[[TaskPlacement], None],
    ) -> None:
        self._lease = lease
        self._has_ranks = has_ranks
        self._on_found = on_found
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        threading.Thread(target=self._detect, name="hidden hosts", daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()

    def _detect(self) -> None:
        deadline = time.monotonic() + MAX_DETECT_SECONDS
        last: TaskPlacement | None = None
        is_open = False
        while not self._stopped.wait(DETECT_POLL_SECONDS) and not self._has_ranks():
            if is_open:
                continue
            if time.monotonic() > deadline:
                break
            found = _incomplete_launch()
            if found and found == last:  # a script may start all of a launch, one after another
                is_open = True
                self._open(found)
            last = found
        self._lease.announce(unnamed_tasks="none")

    def _open(self, found: TaskPlacement) -> None:
        with self._lock:
            if not self._stopped.is_set():
                self._lease.announce(unnamed_tasks="awaited")
                self._on_found(found)


def _incomplete_launch() -> TaskPlacement | None:
    """Find a multi-host launch among our descendants that has some of its tasks elsewhere."""
    by_launch: dict[str, dict[int | None, TaskPlacement]] = defaultdict(dict)
    for process in psutil.Process().children(recursive=True)[:MAX_PROCESSES]:
        with contextlib.suppress(psutil.Error, Error):
            found = placement.find(process.cmdline(), process.environ())
            if found.several_hosts and not found.one_log:  # mpirun starts the others by itself
                by_launch[found.launch.id][found.launch.task] = found
    for tasks in by_launch.values():
        first = next(iter(tasks.values()))
        if len(tasks) < first.tasks:
            return first
    return None
