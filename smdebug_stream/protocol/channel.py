"""A client's connection to the bus."""

from __future__ import annotations

import contextlib
import select
import socket
import ssl
import time
from collections import deque

import msgspec

from .. import __version__
from ..errors import Error
from ..events.serialization import to_builtins
from . import wire
from .link import Link, split_address
from .messages import (
    ClockOffset,
    Credentials,
    Hello,
    HostRequest,
    PublisherHello,
    Refusal,
    Release,
    Welcome,
)
from .wire import Kind

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_BYTES_A_CALL = 256 << 10
_REQUEST_SECONDS = 3.0
_SHARD_SECONDS = 4.0


class Refused(Error):
    """The bus rejected the connection or the request. Trying again won't help."""


class OtherRelease(Refused):
    """The bus is of another release than this process."""


def wait_for(readable: list[int], writable: list[int], timeout: float) -> None:
    """Wait until a descriptor is ready. It uses poll(), since select() fails above 1023."""
    wanted = dict.fromkeys(readable, select.POLLIN)
    for descriptor in writable:
        wanted[descriptor] = wanted.get(descriptor, 0) | select.POLLOUT
    poller = select.poll()
    for descriptor, events in wanted.items():
        poller.register(descriptor, events)
    poller.poll(max(timeout, 0) * 1000)


def ask(link: Link, request: HostRequest, timeout: float = _REQUEST_SECONDS) -> Welcome | None:
    """The bus's answer to one request, or None if it can't be reached."""
    try:
        with Channel(link, request, timeout) as channel:
            return channel.welcome
    except OSError:
        return None


class Channel:
    """A TCP or TLS connection to the bus, which sends and receives whole messages.

    The constructor connects and does the handshake. A lost connection raises `OSError`.
    """

    def __init__(self, link: Link, hello: Hello, timeout: float = 5.0) -> None:
        link = link.latest()
        host, port, _ = split_address(link.address)
        self._link = link
        self._timeout = timeout
        self.heard = time.monotonic()
        """When the bus last sent anything."""
        self._connect(host, port, timeout)
        try:
            if isinstance(hello, PublisherHello):
                self._join(hello, host, port)
            else:
                self.welcome = self._shake_hands(hello)
        except BaseException:
            self.close()
            raise

    def _connect(self, host: str, port: int, timeout: float) -> None:
        """Open the socket. A shard shows the bus's certificate, so TLS checks the bus's name."""
        name, _, tls = split_address(self._link.address)
        self._socket = socket.create_connection((host, port), timeout)
        self._send_flags = 0 if tls else getattr(socket, "MSG_NOSIGNAL", 0)  # TLS takes no flags
        self._splitter = wire.Splitter()
        self._inbox: deque[bytes] = deque()
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls:
                context = _tls_context(self._link)
                self._socket = context.wrap_socket(self._socket, server_hostname=name)
            self._socket.setblocking(False)
        except ssl.SSLCertVerificationError as error:
            self.close()
            address = self._link.address
            problem = f"the certificate of {address} is not trusted: {error.verify_message}"
            raise Refused(problem) from None
        except BaseException:
            self.close()
            raise

    def _join(self, hello: PublisherHello, host: str, port: int) -> None:
        """Do a publisher's handshake, and move to its shard if the bus names one.

        The clock offset is measured against the first address, so all shards' ranks share a clock.
        """
        sent = time.time()
        self.welcome = self._shake_hands(hello)
        received = time.time()
        clocks_agree = sent <= self.welcome.time <= received
        offset = 0.0 if clocks_agree else self.welcome.time - (sent + received) / 2
        if self.welcome.shard:
            shard_host, shard_port = self.welcome.shard
            self.close()
            try:
                self._connect(shard_host or host, shard_port, _SHARD_SECONDS)
            except OSError:
                self._connect(host, port, self._timeout)
                hello = msgspec.structs.replace(hello, can_move=False)
            self._shake_hands(hello)
        self.send(ClockOffset(offset=offset).encode(), self._timeout)

    def _shake_hands(self, hello: Hello) -> Welcome:
        credentials = Credentials(token=self._link.token, role=hello.role, release=__version__)
        fields = to_builtins(hello) | to_builtins(credentials)
        self.send(wire.encode(Kind.HELLO, fields), self._timeout)
        answer = self.receive(self._timeout)
        if answer is None or answer.kind != Kind.WELCOME:
            raise TimeoutError("the bus did not answer")
        if (release := answer.read(Release).release) != __version__:
            raise OtherRelease(Refusal.for_releases(client=__version__, bus=release).reason)
        return answer.read(Welcome)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send_some(self, data: bytes | memoryview) -> int:
        """Send what fits without waiting, and return how much that was."""
        try:
            return self._socket.send(data[:_BYTES_A_CALL], self._send_flags)
        except _WOULD_BLOCK:
            return 0

    def send(self, data: bytes, timeout: float = 30.0) -> None:
        deadline = time.monotonic() + timeout
        rest = memoryview(data)
        while rest := rest[self.send_some(rest) :]:
            if time.monotonic() > deadline:
                raise TimeoutError("the bus is not reading")
            wait_for([], [self.fileno()], 0.2)

    def receive(self, timeout: float = 0.0) -> wire.Packet | None:
        """The next message, or None if none comes in time."""
        deadline = time.monotonic() + timeout
        while not self._inbox:
            try:
                data = self._socket.recv(_BYTES_A_CALL)
            except _WOULD_BLOCK:
                if time.monotonic() >= deadline:
                    return None
                wait_for([self.fileno()], [], deadline - time.monotonic())
                continue
            if not data:
                raise ConnectionResetError("the bus closed the connection")
            self.heard = time.monotonic()
            try:
                self._inbox.extend(self._splitter.feed(data))
            except wire.WireError as error:
                raise Refused(f"the other end is not a bus that we can talk to: {error}") from None
        packet = wire.decode(self._inbox.popleft())
        if packet.kind == Kind.REFUSED:
            refusal: Refusal = packet.read(Refusal)
            if refusal.other_release:
                raise OtherRelease(refusal.reason)
            raise Refused(f"the bus refused: {refusal.reason}")
        return packet

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.close()

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _tls_context(link: Link) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=link.tls_ca or None)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = not link.tls_any_name
    return context
