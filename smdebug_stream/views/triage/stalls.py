"""Finds who held up a job whose ranks timed out or lost a peer, or that was ended as it waited.

That is a host that went silent, or whom an open `hang` or `step_mismatch` alert blames, or a rank
that never came to its first forward pass.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import inf
from typing import Any

from ...events.endings.exits import LATE_SECONDS, FirstFailure
from ...events.ranks import hosts_in_words, in_words
from ...events.records import Event
from .. import wording
from .ending import ACTIONS, Triage
from .history import AttemptHistory

SILENCE_SECONDS = 10.0
"""How far off the time of a `host` event may be."""
STUCK_SECONDS = 30.0
"""A starting rank that has done no work for this long was stuck, whatever ended the job."""
MEASURED_SECONDS = 5.0
"""A rank can't be told to be at work until the others have waited for it this long."""


def explain(attempt: AttemptHistory, failure: FirstFailure | None, ending: Triage) -> Triage:
    """The stall that led to `ending`, or else `ending`. No process has failed by itself."""
    if ending.cause == "none":
        return ending
    tracker = attempt.tracker
    signalled_at = (
        tracker.signals[-1]["time"] if ending.cause == "preempted" and tracker.signals else inf
    )
    ended_at = min(
        failure.exit["time"] if failure else inf,
        tracker.failed_job["time"] if tracker.failed_job else inf,
        tracker.stopped_at,
        signalled_at,
    )
    role = failure.exit.get("role") if failure else None
    is_a_victim = role in ("peer", "timeout") or ending.cause in ("native_crash", "unknown")
    # A scheduler that ends the job silences hosts too.
    silent_by = ended_at + (SILENCE_SECONDS if is_a_victim else -SILENCE_SECONDS)
    found = _silent_hosts(attempt, silent_by) or _of_alerts(attempt, ended_at, is_a_victim)
    if found is None and not tracker.next_step:
        has_timed_out = role == "timeout"
        found = _never_joined(attempt, ended_at, ending, has_timed_out)
    return found or ending


def _verdict(cause: str, finding: str, details: Iterable[str], **fields: Any) -> Triage:
    fields.setdefault("action", ACTIONS[cause])
    return Triage(cause=cause, finding=finding, details=tuple(details), **fields)


def _hosts_of_ranks(attempt: AttemptHistory) -> dict[int, str]:
    starting = {
        each.rank: each.data["host"]
        for each in attempt.events
        if each.kind == "startup" and each.rank is not None and each.data.get("world")
    }
    return starting | attempt.hosts


def _silent_hosts(attempt: AttemptHistory, by: float) -> Triage | None:
    latest = {each.data["host"]: each for each in attempt.events if each.kind == "host"}
    ended = {exit["rank"] for exit in attempt.tracker.exits}
    reported = {job.get("host") for job in attempt.tracker.jobs}
    hosts = tuple(
        host
        for host, each in sorted(latest.items())
        if each.data["silent"] and each.time <= by
        if host not in reported and ended.isdisjoint(each.data["ranks"])
    )
    if not hosts:
        return None
    ranks = tuple(sorted(rank for rank, host in _hosts_of_ranks(attempt).items() if host in hosts))
    when = "before the first step" if attempt.step is None else f"at step {attempt.step}"
    with_ranks = f", with {in_words(ranks)}" if ranks else ""
    return _verdict(
        "network",
        f"{when}, {hosts_in_words(hosts)} went silent{with_ranks}",
        ["nothing more was heard from any process there, so it died or was cut off"],
        advice="Start the job again. If it recurs, have that host and its network checked.",
        ranks=ranks,
        hosts=hosts,
        step=attempt.step,
        error="silent host",
    )


def _of_alerts(attempt: AttemptHistory, until: float, is_a_victim: bool) -> Triage | None:
    alerts = {(alert.rule, alert.key): alert for alert in attempt.open_alerts}
    hang = alerts.get(("hang", "hang"))
    if hang and hang.time > until + LATE_SECONDS:  # it hung as it was being ended
        hang = None
    # A rank that is out of step explains a wait only if there was one.
    skipped = alerts.get(("step_mismatch", "backward")) if hang or is_a_victim else None
    alert = alerts.get(("step_mismatch", "stopped")) or skipped or hang
    if alert is None:
        return None
    cause = alert.evidence.get("cause") if alert is hang else "collectives"
    finding, *details = wording.message(alert).split("\n")
    hosts = _hosts_of_ranks(attempt)
    return _verdict(
        "network" if cause == "host" else "hang",
        wording.hang_in_the_past(finding),
        details,
        action="fix" if cause == "collectives" else "retry",
        ranks=alert.ranks,
        hosts=tuple(sorted({hosts[rank] for rank in alert.ranks if rank in hosts})),
        step=None if attempt.step is None else alert.step,
        error=alert.rule,
    )


def _never_joined(
    attempt: AttemptHistory, until: float, ending: Triage, has_timed_out: bool
) -> Triage | None:
    """Unless the others have timed out, a rank that may only be slow is a detail of `ending`."""
    starting, ended = _starting_ranks(attempt, until)
    waiting = {rank: each for rank, each in starting.items() if each["waits_in"]}
    behind = {rank: each for rank, each in starting.items() if rank not in waiting}
    world = max([attempt.tracker.world, *(each["world"] for each in waiting.values())])
    unseen = tuple(sorted(set(range(world)) - starting.keys() - attempt.hosts.keys()))
    details = []
    if waiting:
        first = waiting[min(waiting)]
        details.append(f"{in_words(waiting)} waited in {first['waits_in']} at {first['line']}")

    if unseen and (waiting or has_timed_out):
        how = "ended without joining" if ended.issuperset(unseen) else "never joined"
        advice = "Check that every host starts its ranks, the world size, and the address and port."
        finding = f"before the first step, {in_words(unseen)} {how}"
        found = _verdict("launch", finding, details, advice=advice, ranks=unseen, error=how)
    elif behind:
        waited = max((each["unchanged"] for each in waiting.values()), default=inf)
        found = _held_up_by(behind, waited, details, ending.step)
    else:
        return None
    is_stuck = bool(behind) and min(each["idle"] for each in behind.values()) >= STUCK_SECONDS
    if has_timed_out or (is_stuck and not unseen and (waiting or attempt.hosts or _trains(behind))):
        return found
    if ending.cause == "preempted":
        return replace(ending, details=(*ending.details, found.finding, *found.details))
    return None


def _trains(reports: Mapping[int, Mapping[str, Any]]) -> bool:
    return any(each["trains"] for each in reports.values())


def _held_up_by(
    behind: Mapping[int, Mapping[str, Any]], waited: float, details: list[str], step: int | None
) -> Triage:
    """The verdict on starting ranks that waited for no other."""
    working = {rank: each for rank, each in behind.items() if not each["idle"]}
    if working and waited >= MEASURED_SECONDS:
        behind, cause, state = working, "launch", "still at work"
        advice = "Raise the process group's timeout, or do that work before the job starts."
    else:
        cause, state = "hang", "stuck"
        if idle := min(each["idle"] for each in behind.values()):
            details = [f"it had used no CPU and done no I/O for {wording.duration(idle)}", *details]
        advice = "Start the job again. If it recurs, see what that line waits for."
    hosts = tuple(sorted({each["host"] for each in behind.values()}))
    who = f"{in_words(behind)} on {hosts_in_words(hosts)}"
    line, was = behind[min(behind)]["line"], "were" if len(behind) > 1 else "was"
    return _verdict(
        cause,
        f"before the first step, {who} never joined, and {was} {state} at {line}",
        details,
        advice=advice,
        ranks=tuple(sorted(behind)),
        hosts=hosts,
        step=step,
        error=line,
    )


def _starting_ranks(
    attempt: AttemptHistory, until: float
) -> tuple[dict[int, Mapping[str, Any]], set[int]]:
    """By rank, the last report on each that was starting at that time; and those that had ended."""
    latest: dict[tuple[str, int], Event] = {}
    for each in attempt.events:
        if each.kind == "startup" and each.time <= until:
            latest[each.data["host"], each.data["pid"]] = each
    starting, ended = {}, set()
    for each in sorted(latest.values(), key=lambda each: (bool(each.data.get("world")), each.time)):
        if each.rank is None or each.rank in attempt.hosts:
            continue
        if "gone" not in each.data:
            starting[each.rank] = each.data
        elif each.data["gone"] == "ended":
            ended.add(each.rank)
    return starting, ended
