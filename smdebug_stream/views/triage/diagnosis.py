"""Decides why one attempt ended. The first of these that holds is the cause:

1. A process failed by itself: an error of its own, a native crash, or the OOM killer.
2. A host went silent, or the job hung. Whatever then ended it is an effect.
3. A process was killed, left early, or lost its peers.
4. A rule stopped the job.
5. A signal ended it.
6. Its command failed, and no process said why.
7. The run's record ends while the job was running.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from math import inf
from typing import Any

from ...events.endings import signatures
from ...events.endings.exits import (
    CRASH_SIGNALS,
    Exit,
    FirstFailure,
    error_identity,
    has_failed_by_itself,
    is_the_cards_fault,
    signal_of,
)
from ...events.endings.signatures import Signature
from ...events.one_line import on_one_line
from ...events.ranks import hosts_in_words, in_words
from ...events.records import Alert
from ...store.run import Run
from .. import wording
from . import evidence, memory, stalls
from .ending import ACTIONS, Triage
from .history import AttemptHistory

CANT_RUN_STATUSES = (126, 127)
"""A shell's, for a command that is not executable, or not found."""
_ASKING_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGQUIT")
_START_AGAIN = "Start the job again from its last checkpoint."


def diagnose(attempt: AttemptHistory, run: Run | None = None) -> Triage:
    """Why the attempt ended. Without the stored `run`, a leak of memory can't be seen."""
    ending = _how_it_ended(attempt, run)
    corrupted = [each for each in attempt.open_alerts if each.rule == "silent_corruption"]
    if not corrupted:
        return ending
    # However the job has ended, it must not come back to that host.
    own = [each for each in corrupted if each.role == corrupted[0].role]
    is_its_stop = ending.error == "silent_corruption"
    note = ending.details[-1] if is_its_stop else f"later, {ending.finding}"
    return replace(
        _of_alert(attempt, "corruption", corrupted[0], note),
        ranks=tuple(sorted({rank for each in own for rank in each.ranks})),
        hosts=tuple(dict.fromkeys(str(each.evidence["host"]) for each in corrupted)),
    )


def _how_it_ended(attempt: AttemptHistory, run: Run | None) -> Triage:
    failure = attempt.tracker.first_failure()
    found = _of_failure(attempt, failure, run) if failure else None
    if found and failure and _is_its_own(failure.exit):
        return found
    ending = (
        found
        or _stop(attempt)
        or _preemption(attempt)
        or _failed_command(attempt)
        or _cut_off(attempt)
        or _ending("none", "the job ended well")
    )
    ending = stalls.explain(attempt, failure, ending)
    return replace(ending, role=attempt.role) if ending.ranks and not ending.role else ending


def _ending(cause: str, finding: str, details: Iterable[str] = (), **fields: Any) -> Triage:
    fields.setdefault("action", ACTIONS[cause])
    lines = tuple(map(on_one_line, filter(None, details)))
    return Triage(cause=cause, finding=on_one_line(finding), details=lines, **fields)


def _is_its_own(exit: Exit) -> bool:
    """Whether a hang can't explain this end. NCCL's watchdog aborts a rank that has timed out."""
    may_have_timed_out = exit.get("signal") == "SIGABRT" and not is_the_cards_fault(exit)
    return has_failed_by_itself(exit) and not may_have_timed_out


def _when(attempt: AttemptHistory, step: int | None) -> str:
    if step is not None:
        return f"at step {step}"
    if not attempt.tracker.next_step:
        return "before the first step"
    return f"after step {attempt.tracker.next_step - 1}"


def _hosts(attempt: AttemptHistory, ranks: Iterable[int]) -> tuple[str, ...]:
    known = {each["rank"]: each.get("host") for each in attempt.tracker.crashes} | attempt.hosts
    return tuple(dict.fromkeys(host for rank in ranks if (host := known.get(rank))))


def _who(attempt: AttemptHistory, role: str, ranks: tuple[int, ...], hosts: tuple[str, ...]) -> str:
    who = in_words(ranks) if ranks else "an actor" if role else "the job"
    if len(ranks) == attempt.tracker.world > 1:
        who = f"all {len(ranks):,} ranks"
    who = f"{who} of {role}" if role else who
    return f"{who} on {hosts_in_words(hosts)}" if hosts else who


def _of_failure(attempt: AttemptHistory, failure: FirstFailure, run: Run | None) -> Triage:
    exit, ranks = failure.exit, tuple(failure.ranks)
    kind, errors = _kind_of(exit, has_trained=bool(attempt.tracker.next_step))
    hosts = _hosts(attempt, ranks) or tuple(filter(None, [exit.get("host")]))
    if kind.cause == "gpu_fault" and len(hosts) > 1:  # the error spreads, and one card is enough
        hosts = _hosts(attempt, [exit["rank"]])
        ranks = tuple(rank for rank in ranks if attempt.hosts.get(rank) in hosts)
    details = [*map(evidence.shortened, errors[:1])]
    details += [f"which led to {evidence.shortened(error)}" for error in errors[1:]]
    details += evidence.describe(exit, kind.cause)
    advice = kind.advice
    if kind.cause in ("gpu_memory", "host_memory") and kind is not signatures.SHARED_MEMORY:
        held = []
        if run and exit["is_rank"]:
            held = memory.readings(run, attempt.number, exit["rank"], kind.cause == "gpu_memory")
        lines, better_advice = memory.explain(exit, held)
        details, advice = details + lines, better_advice or advice
    if failure.followed and not failure.has_lost_a_peer:
        details.append(f"{in_words(failure.followed)} went down because of it")
    elif failure.followed and kind.cause != "hang":
        details.append(f"{in_words(failure.followed)} went down too, and no rank failed by itself")
    details += _earlier_alerts(attempt, exit["time"])
    if attempt.tracker.jobs and not attempt.tracker.failed_job and not _stop(attempt):
        details.append("the command exited with status 0 all the same")
    role = exit.get("actor") or exit.get("of_role", attempt.role if ranks else "")
    who = _who(attempt, role, ranks, hosts)
    if kind.cause == "hang":  # those that timed out are its victims
        waited = {each["rank"] for each in attempt.tracker.exits if each.get("role") == "timeout"}
        others = tuple(attempt.hosts.keys() - waited)
        ranks = others if len(others) == 1 else ()
        hosts = _hosts(attempt, ranks)
        details += [f"only rank {rank} did not time out, so it held the job up" for rank in ranks]
    if kind.cause == "preempted" and (failure.followed or len(ranks) > 1):
        details.append("`run` itself got no signal")
    return _ending(
        kind.cause,
        f"{_when(attempt, failure.step)}, {who} {kind.finding}{evidence.place(exit)}",
        details,
        advice=advice,
        ranks=ranks,
        role=role,
        hosts=hosts,
        step=attempt.step if failure.step is None else failure.step,
        error=error_identity(exit)[0],
    )


def _kind_of(exit: Exit, has_trained: bool) -> tuple[Signature, tuple[str, ...]]:
    """The kind of a first failure, and the errors to show for it."""
    error = ""
    story: tuple[str, ...] = ()
    if exit["how"] == "exception":
        kind, error, story = signatures.recognize(exit)
    elif exit["how"] == "finished":
        advice = "Check that all ranks get as many batches, and that none returns early."
        kind = _kind("script", "left while the others still needed it", advice)
    else:
        kind = _kind_of_death(exit.get("signal"), exit.get("status"))
    is_killed = kind is signatures.WORKER_DIED or kind.cause == "killed"
    if exit.get("oom_killed") and is_killed:
        kind = signatures.HOST_MEMORY
    elif is_the_cards_fault(exit):
        kind = signatures.GPU_FAULT
    elif kind is signatures.WRITE_FAILED and evidence.is_disk_full(exit):
        kind = signatures.DISK_FULL
    elif "Bus error" in error and evidence.has_ample_shared_memory(exit):
        kind = signatures.WORKER_DIED
    elif kind.cause == "launch" and has_trained and exit["is_rank"]:
        cause = "network" if kind.role == "timeout" else "script"
        kind = _kind(cause, kind.finding, kind.advice)
    elif error == "SystemExit: 2" and not has_trained:
        advice = "Check its arguments: argparse exits with this status."
        kind = _kind("launch", "exited with status 2", advice)
    elif kind is signatures.SCRIPT:
        kind = _kind("script", f"raised {error.partition(':')[0].rpartition('.')[2]}", kind.advice)
    return kind, story


def _kind(cause: str, finding: str, advice: str) -> Signature:
    return Signature(cause=cause, finding=finding, advice=advice, source="")


def _kind_of_death(signal: str | None, status: int | None = None) -> Signature:
    if signal in CRASH_SIGNALS:
        advice = "Start the job again. If it recurs, suspect the native library called there."
        return _kind("native_crash", f"crashed in native code with {signal}", advice)
    if signal in _ASKING_SIGNALS:
        return _kind("preempted", f"was ended by {signal}", _START_AGAIN)
    if status and not signal:
        return _kind("unknown", f"exited with status {status}", "See the job's own output.")
    advice = "Start the job again. The scheduler's log or dmesg may say who killed it."
    return _kind("killed", f"was killed by {signal}" if signal else "was killed", advice)


def _earlier_alerts(attempt: AttemptHistory, time: float) -> list[str]:
    """The critical alert that was open as the job failed, since it may be the deeper cause."""
    return [
        f"before that, {alert.rule} had found: {wording.verdict(alert)}"
        for alert in attempt.open_alerts
        if alert.severity == "critical" and alert.rule not in ("rank_lost", "monitor")
        if alert.time <= time
    ][:1]


def _of_alert(
    attempt: AttemptHistory, cause: str, alert: Alert, *note: str, **fields: Any
) -> Triage:
    finding, *details = wording.message(alert).split("\n")
    return _ending(
        cause,
        wording.hang_in_the_past(finding) if alert.rule == "hang" else finding,
        [*details, *note],
        ranks=alert.ranks,
        role=alert.role,
        hosts=tuple(alert.evidence.get("hosts", ())) or _hosts(attempt, alert.ranks),
        step=alert.step,
        error=alert.rule,
        **fields,
    )


def _stop(attempt: AttemptHistory) -> Triage | None:
    stops = [event for event in attempt.events if event.kind == "stop"]
    ends = [*attempt.tracker.exits, *attempt.tracker.jobs]
    if not stops and not any(end.get("how") == "stopped" or end.get("stopped") for end in ends):
        return None
    reason = stops[0].data["reason"] if stops else "an alert"
    for alert in attempt.alerts:
        if reason == f"{alert.rule} at step {alert.step}" and alert.state == "firing":
            cause = "hang" if alert.rule == "hang" else "training"
            return _of_alert(attempt, cause, alert, f"the job was stopped for {reason}")
    advice = "`smdebug-stream explain` has the details."
    return _ending(
        "training", f"the job was stopped for {reason}", advice=advice, step=attempt.step
    )


def _preemption(attempt: AttemptHistory) -> Triage | None:
    tracker = attempt.tracker
    job = tracker.failed_job
    # A job that says nothing of a signal has ended for it only if it soon stopped training.
    is_abrupt = tracker.has_lost_a_rank or bool(
        job and (tracker.crashes or signal_of(job["status"]))
    )
    # After the last rank has finished, a signal matters only if the command then fails.
    ends = [*tracker.exits, *(tracker.jobs if job or not tracker.exits else ())] or tracker.signals
    times = sorted(end["time"] for end in ends)
    name = None
    for time in times[:1] + times[-1:]:
        signal = tracker.signal_before(time, is_on_purpose=is_abrupt)
        if signal and (is_abrupt or signal["time"] <= times[-1]):
            name = signal.get("signal", "a signal")
    # The workers of torch.multiprocessing get SIGINT when their parent is killed.
    is_killed = job and signal_of(job["status"]) == "SIGKILL"
    if not is_killed and any(
        end["how"] == "interrupted" for end in tracker.exits + tracker.crashes
    ):
        name = name or ("SIGINT" if tracker.exits or tracker.failed_job else None)
    if name is None:
        return None
    how = "was interrupted by SIGINT (Ctrl-C)" if name == "SIGINT" else f"was ended by {name}"
    details = [
        f"as it ended, rank {exit['rank']} raised {evidence.shortened(exit['reason'])}"
        for exit in tracker.exits
        if exit.get("role") == "own" and exit["cause"] not in ("preempted", "unknown")
    ][:1]
    if tracker.jobs and not job and not is_abrupt:
        details.append("it exited with status 0, but so soon that it has probably not finished")
    details += _earlier_alerts(attempt, inf)
    finding = f"{_when(attempt, attempt.step)}, the job {how}"
    return _ending("preempted", finding, details, advice=_START_AGAIN, step=attempt.step)


def _failed_command(attempt: AttemptHistory) -> Triage | None:
    job = attempt.tracker.failed_job
    if job is None:
        return None
    status, hosts = job["status"], tuple(filter(None, [job.get("host")]))
    kind = _kind_of_death(signal_of(status), status)
    if "error" in job or (status in CANT_RUN_STATUSES and attempt.step is None):
        kind = _kind("launch", "could not be started", "Check the command's path and permissions.")
    where = f" on {hosts[0]}" if hosts else ""
    has_finished = attempt.tracker.exits and not attempt.running_ranks
    when = _when(attempt, None if has_finished else attempt.step)
    details = [job.get("error", ""), "all its ranks had finished" if has_finished else ""]
    if kind.cause == "launch" and "error" not in job:
        details.append(f"its status was {status}, a shell's for a command that it can't run")
    return _ending(
        kind.cause,
        f"{when}, the command{where} {kind.finding}",
        details,
        advice=kind.advice,
        hosts=hosts,
        step=attempt.step,
        error=kind.finding,
    )


def _cut_off(attempt: AttemptHistory) -> Triage | None:
    tracker = attempt.tracker
    has_ended = tracker.jobs or (tracker.exits and not attempt.running_ranks)
    if has_ended or (tracker.next_step and not attempt.hosts):  # or imported, with no events
        return None
    return _ending(
        "killed",
        f"{_when(attempt, attempt.step)}, the job and its monitor were killed together",
        ["nothing of the job's end was stored, as after a SIGKILL to all, or the loss of the host"],
        advice="Start the job again. The scheduler's log may say who killed it.",
        step=attempt.step,
    )
