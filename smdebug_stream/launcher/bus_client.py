"""A host's side of a run: it drains its spools, hears alerts, and tells the bus of the job."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from ..client.subscription import Subscription
from ..errors import Error
from ..events.records import Alert, Event
from ..protocol.channel import Refused, ask
from ..protocol.link import Link
from ..protocol.messages import AskStatus, HostRequest, ReportEvent
from ..protocol.wire import Kind
from .finishing import ANSWER_SECONDS, LINGER_SECONDS, Stall
from .spool_agent import Agent

POLL_SECONDS = 0.2
RETRY_SECONDS = 0.1
NEXT_BUS_SECONDS = 1.0
LEAVE_SECONDS = 2.0


class Client:
    def __init__(
        self, link: Link, on_alert: Callable[[Alert], None], on_stop: Callable[[Event], None]
    ) -> None:
        self.link = link
        self.agent = Agent(link)
        self._on_alert = on_alert
        self._on_stop = on_stop
        self._requests: deque[tuple[float, HostRequest]] = deque()
        """Those not yet delivered, each with the time when it was made."""
        self._wake = threading.Event()
        self._closed = False
        self._listener = threading.Thread(target=self._listen, name="listener", daemon=True)
        self._listener.start()
        threading.Thread(target=self._deliver, name="requests", daemon=True).start()

    def tell(self, request: HostRequest) -> None:
        """Send a request as soon as the bus can be reached."""
        self._requests.append((time.monotonic(), request))
        self._wake.set()

    def report(self, kind: Literal["job", "signal", "fault"], **data: Any) -> None:
        self.tell(ReportEvent(kind=kind, data=data))

    @property
    def told_all(self) -> bool:
        return not self._requests

    def drain(self, patience: float, is_hopeless: Callable[[], bool] = lambda: False) -> None:
        """Wait until the bus has all of this host's frames, or has got nowhere for this long."""
        linger_until = time.monotonic() + LINGER_SECONDS
        stall = Stall()
        while self.agent.unsent(time.monotonic() < linger_until) or not self.told_all:
            if stall.seconds > patience or is_hopeless():
                return
            time.sleep(POLL_SECONDS)
            try:
                stall.note(ask(self.link, AskStatus(), ANSWER_SECONDS))
            except Refused:
                return

    def close(self, wait: float = 0.0) -> None:
        """With `wait`, first give the last alerts that long to arrive."""
        self._listener.join(wait)
        was_closed, self._closed = self._closed, True
        self._wake.set()
        self.agent.stop()
        if not was_closed:  # a thread that is inside pyarrow as Python exits aborts the process
            self._listener.join(LEAVE_SECONDS)

    def _deliver(self) -> None:
        while not self._closed:
            self._wake.wait(RETRY_SECONDS if self._requests else None)
            self._wake.clear()
            while self._requests and self._try_to_send(*self._requests[0]):
                self._requests.popleft()

    def _try_to_send(self, made: float, request: HostRequest) -> bool:
        """Whether it is done with. One that the bus refuses is."""
        if isinstance(request, ReportEvent):
            request = msgspec.structs.replace(request, ago=time.monotonic() - made)
        with contextlib.suppress(Error):
            return ask(self.link, request) is not None
        return True

    def _listen(self) -> None:
        self._listen_to_the_end()
        while self.link.file and not self._closed:  # a guest may outlast one bus
            time.sleep(NEXT_BUS_SECONDS)
            with contextlib.suppress(Error):
                status = ask(self.link, AskStatus())
                if status and not status.finished:
                    self._listen_to_the_end()

    def _listen_to_the_end(self) -> None:
        kinds = [Kind.ALERT, Kind.EVENT]
        notices = Subscription(self.link, kinds, (), None, math.inf, position=0, notices_only=True)
        with notices as subscription:
            while not self._closed and not subscription.done:
                try:
                    item = subscription.poll(POLL_SECONDS)
                except (Error, OSError):
                    time.sleep(1)
                    continue
                if isinstance(item, Alert):
                    self._on_alert(item)
                elif isinstance(item, Event) and item.kind == "stop":
                    self._on_stop(item)
