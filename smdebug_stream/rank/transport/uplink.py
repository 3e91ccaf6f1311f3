"""A process's non-blocking TCP connection to the bus, which reconnects whenever it is lost.

| State | Event | Next state |
|---|---|---|
| DOWN | `start_connecting` | CONNECTING |
| CONNECTING | the bus accepts, or can't be reached | ACCEPTED, or DOWN |
| ACCEPTED | `serve` | UP |
| UP | an error, or `SILENCE_SECONDS` without a message | DOWN |
| CONNECTING, UP | the bus refuses this process | REFUSED, for good |

Connecting has its own thread, since a frozen bus or a slow name server must not stall the spool.
Only that thread leaves CONNECTING. Every other transition is made on the sender's thread.
"""

from __future__ import annotations

import enum
import threading
from collections import deque
from collections.abc import Callable

from ...job_log import log
from ...protocol.channel import Channel, Refused
from ...protocol.link import Link
from ...protocol.messages import Configure, Heartbeat, Identity, PublisherHello, RankCommand, Reply
from ...protocol.wire import Kind, Packet
from .outbox import Outbox

HEARTBEAT_SECONDS = 1.0
RETRY_SECONDS = 0.25
SILENCE_SECONDS = 15.0
"""The bus sends something every few seconds. After this long with nothing, we reconnect."""

OnCommand = Callable[[RankCommand], Reply | None]


class UplinkState(enum.Enum):
    """The state of the connection. The module's docstring has the transitions."""

    DOWN = enum.auto()
    CONNECTING = enum.auto()
    ACCEPTED = enum.auto()
    UP = enum.auto()
    REFUSED = enum.auto()


class Uplink:
    """Writes frames and heartbeats to the bus, and reads its acknowledgements and commands."""

    def __init__(
        self,
        link: Link,
        who: Identity,
        outbox: Outbox,
        status: Callable[[], Heartbeat],
        on_command: OnCommand,
        wake: Callable[[], None],
    ) -> None:
        """`wake` asks the sender's thread to call `serve` soon."""
        self.state = UplinkState.DOWN
        self._link = link
        self._who = who
        self._outbox = outbox
        self._status = status
        self._on_command = on_command
        self._wake = wake
        self._channel: Channel | None = None
        self._unwritten = memoryview(b"")
        self._replies: deque[Reply] = deque()
        self._next_try = 0.0
        self._next_heartbeat = 0.0
        self._released = False

    def descriptors(self) -> tuple[list[int], list[int]]:
        """What to wait on: for reading, and for writing."""
        if self.state is not UplinkState.UP or self._channel is None:
            return [], []
        own = [self._channel.fileno()]
        return own, own if self._unwritten else []

    def start_connecting(self, now: float) -> None:
        """Begin to connect, unless the last try was a moment ago."""
        if self.state is not UplinkState.DOWN or now < self._next_try:
            return
        self.state = UplinkState.CONNECTING
        self._next_try = now + RETRY_SECONDS
        try:
            threading.Thread(target=self._connect, name="smdebug-stream-dial", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread once it is exiting
            self._connect()

    def serve(self, now: float) -> None:
        """Read what the bus has sent, and write what the socket will take."""
        if self.state not in (UplinkState.ACCEPTED, UplinkState.UP):
            return
        channel = self._channel
        assert channel
        try:
            if self.state is UplinkState.ACCEPTED:
                self.state = UplinkState.UP
                self._replies.clear()
                self._outbox.rewind()
                self._on_command(Configure(capture=channel.welcome.capture))
            self._read(channel, now)
            self._write(channel, now)
        except Refused as error:
            self.disconnect()
            self._give_up(error)
        except OSError:
            self.disconnect()

    def reply(self, reply: Reply) -> None:
        """Send a message ahead of the frames, from any thread. It is lost with the connection."""
        if self.state is UplinkState.UP:
            self._replies.append(reply)
            self._wake()

    def disconnect(self) -> None:
        if self.state is UplinkState.UP and self._channel:
            self._channel.close()
            self._channel = None
            self._unwritten = memoryview(b"")
            self._outbox.rewind()
            self.state = UplinkState.DOWN

    def release(self) -> None:
        """Close the socket for good, and one that is still connecting."""
        self._released = True
        if self._channel:
            self._channel.close()

    def _connect(self) -> None:
        try:
            self._channel = Channel(self._link, PublisherHello(identity=self._who))
        except Refused as error:
            self._give_up(error)
        except (OSError, ValueError):
            self.state = UplinkState.DOWN
        else:
            self.state = UplinkState.ACCEPTED
            if self._released:
                self._channel.close()
            self._wake()

    def _give_up(self, error: Refused) -> None:
        log.warning("smdebug_stream: rank %d is not monitored: %s", self._who.rank, error)
        self.state = UplinkState.REFUSED

    def _read(self, channel: Channel, now: float) -> None:
        while packet := channel.receive():
            if packet.kind == Kind.ACK:
                self._outbox.acknowledge(packet.seq)
            elif packet.kind == Kind.COMMAND:
                self._handle_command(packet)
        if now - channel.heard > SILENCE_SECONDS:
            raise TimeoutError

    def _handle_command(self, packet: Packet) -> None:
        if reply := self._on_command(packet.read(RankCommand)):
            self._replies.append(reply)

    def _write(self, channel: Channel, now: float) -> None:
        while True:
            if not self._unwritten:
                self._unwritten = memoryview(self._next_bytes(now))
            sent = channel.send_some(self._unwritten) if self._unwritten else 0
            if not sent:
                return
            self._unwritten = self._unwritten[sent:]

    def _next_bytes(self, now: float) -> bytes:
        if self._replies and self._outbox.between_messages:
            return self._replies.popleft().encode()
        data = self._outbox.take()
        if not data and now >= self._next_heartbeat:
            self._next_heartbeat = now + HEARTBEAT_SECONDS
            return self._status().encode()
        return data
