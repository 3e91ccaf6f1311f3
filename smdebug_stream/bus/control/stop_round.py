"""Gets all ranks to agree on one step at which to stop. The ranks' side is `StopGate`.

After a request, every live rank is asked once a second for the first step that it can stop at. The
latest of those steps is then named, in a command and in a "stop" event.

If a rank does not answer in time, or the request says not to ask, no step is named, and the hosts
use signals at once. A job with no live rank may be saving its work, so it gets its grace period.
A launch of the job has one round: later requests change nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...events.records import json_safe
from ...protocol.messages import PrepareStop, RankCommand, StopAt, StopJob

PROMISE_TICKS = 6


class StopRound:
    """Asks each rank for the first step that it can stop at, and then tells all the latest."""

    def __init__(
        self,
        tell: Callable[[int, RankCommand], None],
        publish_event: Callable[[str, dict[str, Any]], None],
    ) -> None:
        self._tell = tell
        self._publish_event = publish_event
        self.reset()

    def reset(self) -> None:
        """Forget any request, since the job is launched again."""
        self._is_asking = False
        self._request: StopJob | None = None
        self._ranks: set[int] = set()
        self._promises: dict[int, int] = {}
        self._times_asked = 0

    def begin(self, request: StopJob, live_ranks: set[int]) -> None:
        if self._request is not None:
            return
        self._is_asking = True
        self._request = request
        self._ranks = live_ranks
        if request.force or not self._ranks:
            self._decide(None)
        else:
            self.tick()

    def tick(self) -> None:
        if not self._is_asking:
            return
        if self._times_asked == PROMISE_TICKS:
            self._decide(None)
            return
        self._times_asked += 1
        for rank in self._ranks - self._promises.keys():
            self._tell(rank, PrepareStop())

    def promise(self, rank: int, step: int) -> None:
        if not self._is_asking:
            return
        self._promises[rank] = step
        if self._promises.keys() >= self._ranks:
            self._decide(max(self._promises.values()))

    def _decide(self, step: int | None) -> None:
        assert self._request
        self._is_asking = False
        reason = json_safe(self._request.reason)
        for rank in self._ranks:
            self._tell(rank, StopAt(step=step, reason=reason, grace=self._request.grace))
        data = {"reason": reason, "grace": self._request.grace, "step": step}
        data["force"] = self._request.force or (step is None and bool(self._ranks))
        self._publish_event("stop", data)
