"""Helpers for addresses and sockets, for IPv4 and IPv6 alike. Hosts have no brackets."""

from __future__ import annotations

import contextlib
import ipaddress
import socket

from ..errors import Error

LOOPBACK = "127.0.0.1"
ALL_IPV4, ALL_INTERFACES = "0.0.0.0", "::"
"""A socket that `bind` makes on `ALL_INTERFACES` takes IPv4 as well as IPv6."""


def join(host: str, port: int) -> str:
    """Format an address, such as `node0:80` or `[fd00::1]:80`."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_address(host: str) -> bool:
    """Whether this is an IP address, and not a name."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def everywhere() -> str:
    """The host to bind for all of this machine's addresses. Its kernel may lack IPv6."""
    return ALL_INTERFACES if socket.has_dualstack_ipv6() else ALL_IPV4


def reached_at(host: str) -> str:
    """Where this machine connects to a server that has bound `host`. Containers often lack ::1."""
    return LOOPBACK if host in (ALL_IPV4, ALL_INTERFACES) else host


def bind(host: str, port: int, kind: socket.SocketKind = socket.SOCK_STREAM) -> socket.socket:
    """A bound socket that is not listening yet. Of a name's addresses, IPv4 is preferred."""
    family, *_, address = min(socket.getaddrinfo(host, port, type=kind), key=lambda each: each[0])
    with contextlib.ExitStack() as on_error:
        bound = on_error.enter_context(socket.socket(family, kind))
        if kind == socket.SOCK_STREAM:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.bind(address)
        on_error.pop_all()
    return bound


def cant_listen(host: str, port: int, error: OSError) -> Error:
    return Error(f"can't listen on {join(host, port)}: {error.strerror or error}")
