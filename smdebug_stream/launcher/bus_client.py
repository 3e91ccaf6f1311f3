"""A launcher's connection to the bus: it receives alerts, and sends job events and spools."""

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
from ..protocol.messages import AskStatus, HostRequest, ReportEvent, Welcome
from ..protocol.wire import Kind
from .spool_agent import SpoolAgent
from .startup_agent import StartupAgent

JOB_FINISH_SECONDS = 12.0
"""How long a bus that makes no progress may delay a finished job. Cleanup takes a little more."""
SERVE_FINISH_SECONDS = 90.0
"""The same limit where no job is waiting, as under `serve`."""
ANSWER_SECONDS = 1.0
LINGER_SECONDS = 5.0
"""How long the ranks that outlive their job's command are still watched."""
POLL_SECONDS = 0.2
RETRY_SECONDS = 0.1
NEXT_BUS_SECONDS = 1.0
LEAVE_SECONDS = 2.0


class StallTimer:
    """Measures the time since the bus last made progress."""

    def __init__(self) -> None:
        self._highest: dict[int, int] = {}
        """The maximum of each progress counter. A bus that keeps restarting repeats its counts."""
        self._since = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since

    def update(self, status: Welcome | None) -> None:
        for index, count in enumerate(status.progress if status else ()):
            if count > self._highest.get(index, 0):
                self._highest[index] = count
                self.reset()

    def reset(self) -> None:
        self._since = time.monotonic()


class BusClient:
    """Subscribes to the bus's alerts, delivers requests with retries, and runs a `SpoolAgent`."""

    def __init__(
        self, link: Link, on_alert: Callable[[Alert], None], on_stop: Callable[[Event], None]
    ) -> None:
        self.link = link
        self.agent = SpoolAgent(link)
        self._on_alert = on_alert
        self._on_stop = on_stop
        self._requests: deque[tuple[float, HostRequest]] = deque()
        """Those not yet delivered, each with the time when it was made."""
        self._wake = threading.Event()
        self._closed = False
        self._startup_agent = StartupAgent(link.spool, self.tell)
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
    def all_requests_sent(self) -> bool:
        return not self._requests

    def drain(self, timeout: float, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Wait until the bus has all of this host's frames. False if it stalls for `timeout` s."""
        linger_until = time.monotonic() + LINGER_SECONDS
        stall = StallTimer()
        while self.agent.unsent(time.monotonic() < linger_until) or not self.all_requests_sent:
            if stall.seconds > timeout or give_up():
                return False
            time.sleep(POLL_SECONDS)
            try:
                stall.update(ask(self.link, AskStatus(), ANSWER_SECONDS))
            except Refused:
                return False
        return True

    def close(self, wait: float = 0.0) -> None:
        """With `wait`, first give the last alerts that long to arrive."""
        self._listener.join(wait)
        was_closed, self._closed = self._closed, True
        self._wake.set()
        self.agent.stop()
        self._startup_agent.stop()
        if not was_closed:  # a thread that is inside pyarrow as Python exits aborts the process
            self._listener.join(LEAVE_SECONDS)

    def _deliver(self) -> None:
        while not self._closed:
            self._wake.wait(RETRY_SECONDS if self._requests else None)
            self._wake.clear()
            while self._requests and self._try_to_send(*self._requests[0]):
                self._requests.popleft()

    def _try_to_send(self, made: float, request: HostRequest) -> bool:
        """Return whether the request needs no retry: the bus has answered it or refused it."""
        if isinstance(request, ReportEvent):
            request = msgspec.structs.replace(request, ago=time.monotonic() - made)
        with contextlib.suppress(Error):
            return ask(self.link, request) is not None
        return True

    def _listen(self) -> None:
        self._listen_to_the_end()
        while self.link.file and not self._closed:  # a follower may outlive one bus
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
