"""Stops all ranks at one step, which a `StepAgreement` finds.

That step is named in a command and in a "stop" event. If a rank does not answer in time, or the
request says not to ask, no step is named, and the hosts use signals at once. A job with no live
rank may be saving its work, so it gets its grace period. A launch of the job has one round: later
requests change nothing. Of several roles only one is stopped, and its driver then ends the others.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ...events.records import json_safe
from ...events.roles import main_role
from ...protocol.messages import PrepareStop, RankCommand, StopAt, StopJob
from .agreement import StepAgreement


class StopRound:
    """Asks each rank for the first step that it can stop at, and then tells all the latest."""

    def __init__(
        self,
        tell: Callable[[int, RankCommand, str], None],
        publish_event: Callable[[str, dict[str, Any]], None],
    ) -> None:
        self._tell = tell
        self._publish_event = publish_event
        self.reset()

    def reset(self) -> None:
        """Forget any request, since the job is launched again."""
        self.has_begun = False
        self._agreement: StepAgreement | None = None
        self._role = ""

    def begin(self, request: StopJob, live_ranks: Mapping[str, set[int]]) -> None:
        """`live_ranks` is by role."""
        if self.has_begun:
            return
        self.has_begun = True
        live = [role for role, ranks in live_ranks.items() if ranks]
        self._role = request.role_of_ranks if request.role_of_ranks in live else main_role(live)
        ranks = live_ranks.get(self._role, set())
        decide = partial(self._decide, request, ranks)
        if request.force or not ranks:
            decide(None)
        else:
            self._agreement = StepAgreement(ranks, self._ask, decide)
            self.tick()

    def tick(self) -> None:
        if self._agreement:
            self._agreement.tick()

    def promise(self, rank: int, step: int, role: str = "") -> None:
        if self._agreement and role == self._role:
            self._agreement.promise(rank, step)

    def _ask(self, rank: int) -> None:
        self._tell(rank, PrepareStop(), self._role)

    def _decide(self, request: StopJob, ranks: set[int], step: int | None) -> None:
        reason = json_safe(request.reason)
        for rank in ranks:
            self._tell(rank, StopAt(step=step, reason=reason, grace=request.grace), self._role)
        data = {"reason": reason, "grace": request.grace, "step": step}
        data["force"] = request.force or (step is None and bool(ranks))
        self._publish_event("stop", data)
