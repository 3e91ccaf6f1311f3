"""Finds who held up a job whose ranks timed out or lost a peer, or that was ended as it waited.

That is a host that went silent, or whom an open `hang` or `step_mismatch` alert blames, or a rank
that never came to its first forward pass.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...events.ranks import hosts_in_words, in_words
from ...events.records import Alert, Event
from .. import wording

EVENT_KINDS = ("join", "exit", "job", "host", "startup")
"""The kinds that `find_stall` reads."""
SILENCE_SECONDS = 10.0
"""How far off the time of a `host` event may be."""
STUCK_SECONDS = 30.0
"""A starting rank that has done no work for this long was stuck, whatever ended the job."""
MEASURED_SECONDS = 5.0
"""A rank can't be told to be at work until the others have waited for it this long."""


@dataclass(frozen=True, kw_only=True)
class Stall:
    """Why a job stood still. `lines` are the finding, the evidence and the advice."""

    cause: str
    """Empty if the job was only starting slowly, so that `lines` are a remark and no verdict."""
    action: str = "retry"
    ranks: Sequence[int] = ()
    hosts: Sequence[str] = ()
    step: int | None = None
    lines: Sequence[str]


def find_stall(
    events: Sequence[Event], alerts: Sequence[Alert], ended_at: float, by_signal: bool = False
) -> Stall | None:
    """Look at one attempt, which began to end at `ended_at`.

    `by_signal` is whether it was ended from outside, and not by a rank's error or by an alert.
    """
    # A scheduler that ends the job silences hosts too.
    silent_by = ended_at + (-SILENCE_SECONDS if by_signal else SILENCE_SECONDS)
    return (
        _silent_hosts(events, silent_by)
        or _from_alerts(events, alerts)
        or _never_joined(events, ended_at, by_signal)
    )


def _silent_hosts(events: Sequence[Event], by: float) -> Stall | None:
    latest = {each.data["host"]: each for each in events if each.kind == "host"}
    ended = {each.rank for each in events if each.kind == "exit"}
    reported = {each.data.get("host") for each in events if each.kind == "job"}
    silent = [
        each
        for host, each in sorted(latest.items())
        if each.data["silent"] and each.time <= by and host not in reported
        if ended.isdisjoint(each.data["ranks"])
    ]
    if not silent:
        return None
    hosts = [each.data["host"] for each in silent]
    ranks = sorted(rank for rank, host in _hosts_of_ranks(events).items() if host in hosts)
    step = silent[0].step if silent[0].data["ranks"] else None
    when = "before the first step" if step is None else f"at step {step}"
    return Stall(
        cause="network",
        ranks=ranks,
        hosts=hosts,
        step=step,
        lines=[
            f"{hosts_in_words(hosts)} went silent {when}"
            + (f", with {in_words(ranks)}" if ranks else ""),
            "Nothing more was heard from any process there, so it died or was cut off.",
            "Start the job again. If it recurs, have that host and its network checked.",
        ],
    )


def _from_alerts(events: Sequence[Event], alerts: Sequence[Alert]) -> Stall | None:
    latest = {(alert.rule, alert.key): alert for alert in alerts}
    firing = {key: alert for key, alert in latest.items() if alert.state == "firing"}
    hang = firing.get(("hang", "hang"))
    # A rank that is out of step explains a wait only if there was one.
    skipped = firing.get(("step_mismatch", "backward"))
    alert = firing.get(("step_mismatch", "stopped")) or (skipped if hang else None) or hang
    if alert is None:
        return None
    cause = alert.evidence.get("cause") if alert is hang else "collectives"
    hosts = _hosts_of_ranks(events)
    return Stall(
        cause="network" if cause == "host" else "hang",
        action="fix" if cause == "collectives" else "retry",
        ranks=alert.ranks,
        hosts=sorted({hosts[rank] for rank in alert.ranks if rank in hosts}),
        step=alert.step,
        lines=wording.message(alert).splitlines(),
    )


def _never_joined(events: Sequence[Event], until: float, by_signal: bool) -> Stall | None:
    starting, ended = _starting_ranks(events, until)
    joins = {each.rank for each in events if each.kind == "join"}
    left = {each.rank for each in events if each.kind == "exit" and each.time < until}
    joined = joins - left
    starting = {rank: each for rank, each in starting.items() if rank not in joined}
    waiting = {rank: each for rank, each in starting.items() if each["waits_in"]}
    behind = {rank: each for rank, each in starting.items() if rank not in waiting}
    if any(each.step for each in events if each.kind == "exit" and each.rank in joined):
        return None  # the job has trained without them
    worlds = [each["world"] for each in waiting.values()]
    unseen = sorted(set(range(max(worlds, default=0))) - starting.keys() - joined)

    lines = []
    if waiting:
        first = waiting[min(waiting)]
        lines = [f"Waiting in {first['waits_in']} at {first['line']}: {in_words(waiting)}."]
    if unseen:
        has_ended = ended.issuperset(unseen)
        finding = "ended before joining" if has_ended else "never joined, and was never seen"
        advice = "Check that every host starts its ranks, the world size, and the address."
        return Stall(
            cause="" if by_signal else "launch",
            action="fix",
            ranks=unseen,
            lines=[f"{in_words(unseen)} {finding}", *lines, advice],
        )
    if not behind:
        return None

    waited = max((each["unchanged"] for each in waiting.values()), default=MEASURED_SECONDS)
    working = {rank: each for rank, each in behind.items() if not each["idle"]}
    if working and waited >= MEASURED_SECONDS:
        behind, state, cause = working, "still at work", "" if by_signal else "launch"
        advice = "Raise the process group's timeout, or do that work before the job starts."
    else:
        idle = min(each["idle"] for each in behind.values())
        state = f"stuck, with no use of CPU or I/O for {wording.duration(idle)},"
        cause = "" if by_signal and idle < STUCK_SECONDS else "hang"
        advice = "Start the job again. If it recurs, see what that line waits for."
    hosts = sorted({each["host"] for each in behind.values()})
    return Stall(
        cause=cause,
        action="fix" if cause == "launch" else "retry",
        ranks=sorted(behind),
        hosts=hosts,
        lines=[
            f"{in_words(behind)} on {hosts_in_words(hosts)} never came to the first forward pass",
            f"It was {state} at {behind[min(behind)]['line']}.",
            *lines,
            *([advice] if cause else []),
        ],
    )


def _starting_ranks(
    events: Sequence[Event], until: float
) -> tuple[dict[int, Mapping[str, Any]], set[int]]:
    """By rank, the last report on each that was starting at that time; and those that had ended."""
    latest: dict[tuple[str, int], Event] = {}
    for each in events:
        if each.kind == "startup" and each.time <= until:
            latest[each.data["host"], each.data["pid"]] = each
    starting, ended = {}, set()
    for each in sorted(latest.values(), key=lambda each: (bool(each.data.get("world")), each.time)):
        assert each.rank is not None
        if "gone" not in each.data:
            starting[each.rank] = each.data
        elif each.data["gone"] == "ended":
            ended.add(each.rank)
    return starting, ended


def _hosts_of_ranks(events: Sequence[Event]) -> dict[int, str]:
    placed = (
        each for each in events if each.kind in ("join", "startup") and each.data.get("world")
    )
    return {each.rank: each.data["host"] for each in placed if each.rank is not None}
