"""Has a loop that hears many peers read them in batches.

To wake a process costs more than to read a rank's message, and a thousand ranks send theirs one
after another. So while they come thick and fast, a loop that has read them all stands still for a
moment, and lets the next ones gather.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque

BUSY_ARRIVALS, BUSY_SECONDS = 32, 0.05
"""It is busy when so many have come in this time."""
PAUSE_SECONDS = 0.005


class ReadBatcher:
    def __init__(self) -> None:
        self._arrivals = deque([-math.inf], maxlen=BUSY_ARRIVALS)
        self._has_news = False
        self._is_watching = False

    def note_arrival(self) -> None:
        now = time.monotonic()
        self._arrivals.append(now)
        self._has_news = True
        if not self._is_watching and now - self._arrivals[0] < BUSY_SECONDS:
            self._is_watching = True
            asyncio.get_running_loop().call_soon(self._watch)

    def _watch(self) -> None:
        """Once in each of the loop's rounds, until one has brought nothing."""
        if self._has_news:
            self._has_news = False
            asyncio.get_running_loop().call_soon(self._watch)
        else:
            self._is_watching = False
            time.sleep(PAUSE_SECONDS)
