"""Chooses the address that a bus listens on, and reserves its port."""

from __future__ import annotations

import contextlib
import os
import socket
from dataclasses import dataclass, replace

from ...bus.ingest.listener import tls_context
from ...errors import Error
from ...protocol import network, sagemaker
from ...protocol.link import DEFAULT_PORT, TOKEN, shared_token
from .placement import TaskPlacement


class ReservedPort:
    """Holds a port without listening, so that it stays ours while the merge actor restarts."""

    def __init__(self, host: str, number: int) -> None:
        with contextlib.ExitStack() as sockets:
            # The merge actor binds the port a second time, and so could another `run`. The UDP
            # port of the same number can be bound only once, so it is the lock. It is never read.
            if number:
                lock = network.bind(network.reached_at(host), number, socket.SOCK_DGRAM)
                sockets.enter_context(lock)
            holder = sockets.enter_context(network.bind(host, number))
            self.number: int = holder.getsockname()[1]
            self._sockets = sockets.pop_all()

    def close(self) -> None:
        self._sockets.close()


@dataclass(frozen=True, kw_only=True)
class ListenSettings:
    """The settings of a bus's listener: its address, its token and its TLS files."""

    host: str = network.LOOPBACK
    port: int = 0
    """0 for any that is free."""
    or_any_port: bool = False
    """Whether to fall back to a free port if `port` is taken."""
    token: str = ""
    """Empty for a new, random one."""
    tls_cert: str = ""
    tls_key: str = ""

    @classmethod
    def for_a_job(cls) -> ListenSettings:
        """Loopback, unless the other hosts of a SageMaker job will join."""
        if sagemaker.cluster() is None:
            return cls()
        token = shared_token("a SageMaker job of several hosts")
        return cls(host=network.everywhere(), port=DEFAULT_PORT, token=token)

    @classmethod
    def for_a_placement(cls, place: TaskPlacement) -> ListenSettings:
        if place.is_alone:
            return cls()
        host = network.everywhere() if place.several_hosts else network.LOOPBACK
        return cls(host=host, port=place.port, or_any_port=True, token=os.environ.get(TOKEN, ""))

    @property
    def loopback(self) -> bool:
        return network.is_loopback(self.host)

    def address_from_here(self, port: int) -> str:
        scheme = "tls://" if self.tls_cert else ""
        return scheme + network.join(network.reached_at(self.host), port)

    def reserve(self) -> ReservedPort:
        """Reserve the port. Raises `Error` for anything that would keep the bus from listening."""
        if self.tls_cert:
            try:
                tls_context(self.tls_cert, self.tls_key)
            except OSError as error:
                problem = f"can't use the certificate {self.tls_cert} and its key: {error}"
                raise Error(problem) from None
        try:
            return ReservedPort(self.host, self.port)
        except OSError as error:
            if self.or_any_port and self.port:
                return replace(self, port=0).reserve()
            raise network.cant_listen(self.host, self.port, error) from None


LOOPBACK = ListenSettings()
