"""The serving task's part in a job of several hosts: it says where its bus is, and the token."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from pathlib import Path

import psutil

from ...protocol import network
from ...protocol.link import TOKEN, Link, split_address
from ...store.write.lease import Lease
from . import token_file
from .placement import TaskPlacement

MAX_ADDRESSES = 15
"""Of IPv4, and as many of IPv6."""
ASK_FOR_A_TOKEN = f"set {TOKEN} to the same secret on every host"


class Announcement:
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
        """Whether other hosts' tasks can't possibly join."""
        needs_one = self._placement.several_hosts and self._placement.tasks > 1
        return needs_one and not self._token_was_given and self._token_file is None

    def why_absent(self) -> str:
        """The likely cause, should a task not come."""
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
    """Which of them another host can use is not known here. It tries all."""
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
