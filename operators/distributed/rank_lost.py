"""The `rank_lost` rule: finds the rank whose crash brought the job down."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from smdebug_stream import Alert, Event, ExitTracker, Scope, Step

from .._built_in import BuiltIn

SETTLE_TICKS = 3
"""Exits that come within this many seconds of the first are weighed together."""
SILENCE_TICKS = 15
"""Ranks that have only lost a peer wait this long for the news that its host has gone silent."""
MAX_EXITS_LISTED = 20
MAX_ERROR_LENGTH = 300


@dataclass(kw_only=True)
class RankLost(BuiltIn):
    """Finds a rank whose process ended with an exception, or was killed.

    The first to go is the cause. Ranks that then lose their peer, or that the launcher ends, are
    not. A rank that is only unreachable is not lost, nor is one that the user or an alert stopped.
    A signal to the job excuses what follows it, unless training goes on and a rank then dies.
    `triage` finds the first failure with the same `ExitTracker`.

    Example:
        >>> from smdebug_stream import Event
        >>> from smdebug_stream.testing import run_rules
        >>> crash = {"how": "exception", "error": "KeyError: 'label'"}
        >>> exit = Event(kind="exit", time=9, rank=1, step=40, data=crash)
        >>> [alert] = run_rules(RankLost(), [exit])
        >>> alert.message.splitlines()[0]
        "at step 40, rank 1 ended with KeyError: 'label'"
    """

    on_by_default = True
    takes_digests = True
    explains = ("hang",)

    tracker: ExitTracker = field(default_factory=ExitTracker, init=False)
    ticks: int = field(default=0, init=False)
    """Ticks since the first rank went down."""
    told: bool = field(default=False, init=False)

    def on_step(self, step: Step) -> None:
        self.tracker.world = step.world_size
        if step.mode == "train":
            self.tracker.trained(step.step, step.time, step.missing)

    def on_event(self, event: Event) -> Iterator[Alert]:
        self.tracker.take(event)
        if event.kind == "tick" and self.tracker.has_lost_a_rank:
            self.ticks += 1
            if self.ticks >= SETTLE_TICKS:
                yield from self._report(event, may_wait=self.ticks < SILENCE_TICKS)

    def on_end(self, event: Event) -> Iterator[Alert]:
        yield from self._report(event, may_wait=False)

    def _report(self, event: Event, may_wait: bool) -> Iterator[Alert]:
        tracker = self.tracker
        failure = tracker.first_failure() if tracker.has_lost_a_rank and not self.told else None
        if failure is None or "of_role" in failure.exit:  # these ranks only followed that one
            return
        first, named, followed = failure.exit, failure.ranks, failure.followed
        blamed = [] if failure.has_lost_a_peer else named
        verdict, advice = _in_words(first)
        if failure.has_lost_a_peer and tracker.silent_hosts:
            host, blamed = min(tracker.silent_hosts.items())
            named, followed = blamed, sorted({*named, *followed} - set(blamed))
            verdict, advice = (
                f"went silent, with all of {self.name_hosts([host])}",
                "Check that host.",
            )
        elif failure.has_lost_a_peer and may_wait and len(tracker.exits) < tracker.world:
            return
        who = self.name_ranks(named) if named else "a process of the job"
        others = "no other rank has gone down so far"
        if len(named) == tracker.world > 1:
            who, others = f"all {len(named)} ranks", "all failed alike, so no one rank is the cause"
        if followed:
            others = f"{self.name_ranks(followed)} went down afterwards"
        step = failure.began if failure.step is None else failure.step
        self.told = True
        yield self.alert(
            event,
            f"at step {step}, {who} {verdict}\n{others}\n{advice}",
            key="lost",
            severity="critical",
            step=step,
            ranks=blamed,
            phase=first.get("phase"),
            evidence={"exits": sorted(tracker.exits, key=itemgetter("time"))[:MAX_EXITS_LISTED]},
            scope=Scope(began=failure.began),
        )


def _in_words(exit: dict[str, Any]) -> tuple[str, str]:
    """What happened, and where, or else what to try."""
    line = exit.get("line")
    if exit["how"] == "finished":
        return "left while the others still needed it", "Check that all ranks get as many batches."
    if exit["how"] == "exception":
        verdict = f"ended with {exit['reason'][:MAX_ERROR_LENGTH]}"
        return verdict, f"It was raised at {line}." if line else "See the job's own output."
    if exit.get("oom_killed"):
        return "was killed by the kernel's OOM killer", "Ask for more memory, or use less."
    verdict = f"was killed by {exit['signal']}" if "signal" in exit else "was killed"
    if exit.get("status") and "signal" not in exit:
        verdict = f"exited with status {exit['status']}"
    return verdict, f"It was at {line}." if line else "`smdebug-stream triage` says what to do."
