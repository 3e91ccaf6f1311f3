"""Stops all ranks at one step, which a `StepAgreement` finds.

That step is named in a command and in a "stop" event. If a rank does not answer in time, or the
request says not to ask, no step is named, and the hosts use signals at once. A job with no live
rank may be saving its work, so it gets its grace period. A launch of the job has one round: later
requests change nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ...events.records import json_safe
from ...protocol.messages import PrepareStop, RankCommand, StopAt, StopJob
from .agreement import StepAgreement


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
        self.has_begun = False
        self._agreement: StepAgreement | None = None

    def begin(self, request: StopJob, live_ranks: set[int]) -> None:
        if self.has_begun:
            return
        self.has_begun = True
        decide = partial(self._decide, request, live_ranks)
        if request.force or not live_ranks:
            decide(None)
        else:
            self._agreement = StepAgreement(live_ranks, self._ask, decide)
            self.tick()

    def tick(self) -> None:
        if self._agreement:
            self._agreement.tick()

    def promise(self, rank: int, step: int) -> None:
        if self._agreement:
            self._agreement.promise(rank, step)

    def _ask(self, rank: int) -> None:
        self._tell(rank, PrepareStop())

    def _decide(self, request: StopJob, ranks: set[int], step: int | None) -> None:
        reason = json_safe(request.reason)
        for rank in ranks:
            self._tell(rank, StopAt(step=step, reason=reason, grace=request.grace))
        data = {"reason": reason, "grace": request.grace, "step": step}
        data["force"] = request.force or (step is None and bool(ranks))
        self._publish_event("stop", data)
