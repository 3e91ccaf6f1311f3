"""Phase times on a GPU."""

from __future__ import annotations

from . import streams
from .streams import DeviceEvent


class CudaClock:
    """It puts marks in the stream, since the host's clock sees only when work is launched."""

    name = "cuda"

    def __init__(self, index: int) -> None:
        """`index` is the device's."""
        self._index = index
        self._latest: DeviceEvent | None = None

    def stamp(self, reuse: DeviceEvent | None = None) -> DeviceEvent:
        if self._latest and streams.is_capturing():  # a new mark would join the script's graph
            return self._latest
        stream = streams.current(self._index)
        if reuse:
            reuse.move(stream)
            return reuse
        self._latest = DeviceEvent(stream, timed=True)
        return self._latest

    def passed(self, stamp: DeviceEvent) -> bool:
        return stamp.passed()

    def between(self, first: DeviceEvent, last: DeviceEvent) -> float:
        return streams.seconds_in([(first, last)])
