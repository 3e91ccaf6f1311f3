"""Puts all ranks back to their last sound snapshot, when a rule reports that the job is harmed.

It is a two-phase commit, whose first phase is a `StepAgreement`. The ranks' side is
`rank/lifecycle/returning.py`.

| State | Event | Next state |
|---|---|---|
| training | harm, or `MAX_RETURNS` in a row have not helped | asking, or given up |
| asking | all ranks have promised, and hold a snapshot from before the harm | returning |
| asking | they have promised, and one holds none | given up |
| asking | a rank has not answered | training, or given up after `MAX_RETURNS` such rounds |
| returning | all ranks report that they have returned | training |

Each outcome is told in a "roll_back" event, which the rule of that name turns into an alert. The
ranks tell of a return themselves, since their events outlive a bus. `run` stops a job that is given
up.

Invariants:

- A rank that has promised trains no further until it has the decision. If none comes, it exits.
- Nothing here is stored. A bus that starts in the middle of a round waits for every rank's status.
  It then sends the waiting ranks the plan if any rank has it, and else calls the round off.
- Rules report harm at every step at which it lasts, so a report may be dropped.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial

from ...events.ranks import in_words
from ...protocol.messages import DecideReturn, PrepareReturn
from ...protocol.roll_back import HarmReport, ReturnPlan, SnapshotStatus
from .agreement import StepAgreement
from .snapshots import RunningJob, SnapshotSchedule, latest_sound

MAX_RETURNS = 3
HELPED_STEPS = 30
"""A return has helped if no harm begins within so many steps."""
STATUS_TICKS = 15
"""How long a harmed job waits for a rank's first status, which a new bus doesn't have at once."""


class RollBackControl:
    """Schedules the snapshots of one attempt, and carries out its returns."""

    def __init__(self, job: RunningJob, attempt: int, world: int) -> None:
        self.attempt = attempt
        self._job = job
        self._world = world
        self._schedule = SnapshotSchedule(job, attempt)
        self._statuses: dict[int, SnapshotStatus] = {}
        self._busy: set[int] = set()
        """The ranks that wait for a decision, or have yet to carry it out."""
        self._round = ""
        self._agreement: StepAgreement | None = None
        self._plan: ReturnPlan | None = None
        """The latest that was decided, here or by an earlier bus."""
        self._unanswered_rounds = 0
        self._has_given_up = False
        self._ticks = 0

    def hear(self, rank: int, status: SnapshotStatus) -> None:
        self._statuses[rank] = status
        if status.promise or (status.plan and not status.has_returned):
            self._busy.add(rank)
        else:
            self._busy.discard(rank)
        if status.plan and (not self._plan or status.plan.last_step > self._plan.last_step):
            self._follow(status.plan)
        if self._agreement and status.promise and status.promise.round == self._round:
            self._agreement.promise(rank, status.promise.step)

    def rules_have_seen(self, step: int | None, harms: Iterable[HarmReport]) -> None:
        """Take the rules' reports. `step` is the last that the built-in ones have seen."""
        for harm in harms:
            if harm.attempt == self.attempt:
                self._schedule.last_doubt = max(self._schedule.last_doubt, harm.step)
                self._mend(harm)
        if step is not None and self._has_heard_all and self._is_training:
            if found := self._schedule.advance(step, self._statuses):
                self._mend(found)

    def tick(self) -> None:
        self._ticks += 1
        if self._agreement:
            self._agreement.tick()
        elif self._has_heard_all:
            self._repeat_decisions()

    @property
    def _has_heard_all(self) -> bool:
        return len(self._statuses) == self._world

    @property
    def _is_training(self) -> bool:
        return not (self._agreement or self._busy or self._has_given_up)

    def _mend(self, harm: HarmReport) -> None:
        last = self._plan
        is_undone = last and harm.step <= last.last_step
        if not harm.is_certain or is_undone or not self._is_training or self._job.is_ending():
            return
        has_helped = not last or harm.began > last.last_step + HELPED_STEPS
        number = last.number + 1 if last and not has_helped else 1
        if not self._has_heard_all:
            if self._ticks > STATUS_TICKS:
                unheard = set(range(self._world)) - self._statuses.keys()
                self._give_up(harm, f"no snapshot is known of {in_words(unheard)}")
        elif number > MAX_RETURNS:
            self._give_up(harm, f"{MAX_RETURNS} returns in a row have not helped")
        else:
            self._round = os.urandom(6).hex()
            decide = partial(self._decide, harm, number)
            self._agreement = StepAgreement(set(self._statuses), self._ask, decide)
            self._agreement.tick()

    def _ask(self, rank: int) -> None:
        self._job.tell(rank, PrepareReturn(round=self._round))

    def _decide(self, harm: HarmReport, number: int, step: int | None) -> None:
        assert self._agreement
        silent, self._agreement = self._agreement.silent, None
        snapshot = latest_sound(self._statuses.values())
        lacking = [
            rank
            for rank, status in self._statuses.items()
            if snapshot not in (status.sound, status.candidate)
        ]
        plan = None
        if step is None:
            self._not_answered(harm, silent)
        elif snapshot is None or snapshot > harm.began:
            self._give_up(harm, "there is no snapshot from before the harm")
        elif lacking:
            self._give_up(harm, f"the snapshot of step {snapshot} is not on {in_words(lacking)}")
        else:
            plan = ReturnPlan(
                round=self._round, snapshot=snapshot, last_step=step, number=number, harm=harm
            )
            self._follow(plan)
        self._job.tell_all(DecideReturn(round=self._round, plan=plan))

    def _follow(self, plan: ReturnPlan) -> None:
        self._plan, self._unanswered_rounds = plan, 0
        self._schedule.restart_at(plan.last_step)

    def _repeat_decisions(self) -> None:
        """Answer the ranks that still wait: their connection was lost, or the bus that asked."""
        for rank in self._busy:
            if promise := self._statuses[rank].promise:
                plan = self._plan if self._plan and self._plan.round == promise.round else None
                self._job.tell(rank, DecideReturn(round=promise.round, plan=plan))

    def _not_answered(self, harm: HarmReport, silent: set[int]) -> None:
        self._unanswered_rounds += 1
        why = f"{in_words(silent)} did not answer"
        if self._unanswered_rounds >= MAX_RETURNS:
            self._give_up(harm, why)
        else:
            self._job.publish_event("roll_back", harm.as_event_data("postponed", why=why))

    def _give_up(self, harm: HarmReport, why: str) -> None:
        self._has_given_up = True
        self._job.publish_event("roll_back", harm.as_event_data("given_up", why=why))
