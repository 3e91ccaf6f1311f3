"""Says why a job ended, and what its scheduler should do."""

from __future__ import annotations

import socket
from dataclasses import replace

import psutil
import pyarrow.compute as pc

from ...errors import Error
from ...store import attempts
from ...store.files.storage import storage_at
from ...store.inspection import Inspection
from ...store.run import Run, with_steps_of
from ...store.write.lease import is_being_written
from . import checkpoints
from .diagnosis import diagnose
from .ending import Triage
from .history import AttemptHistory, JobHistory

__all__ = ["JobHistory", "Triage", "diagnose", "is_running", "triage"]

REPEATS = 3
"""The same failure at the same step in so many attempts running will not go away by itself."""
UNSENT_STEPS = 2
"""A rank that is killed may not have sent its last steps."""
CLOCK_SECONDS = 5.0
_RECORDS_OF_THE_END = ("events/", "log/")


def triage(run: Run, history: JobHistory | None = None) -> Triage:
    """Judge the run's last attempt by what is stored so far, as if the job had ended."""
    history = history or JobHistory.of(run)
    *earlier, last = history.attempts
    run = with_steps_of(run, last.role)
    ending = diagnose(last, run)
    damaged = run.damage.files if isinstance(run, Inspection) else {}
    lost = [name for name in damaged if any(part in name for part in _RECORDS_OF_THE_END)]
    if lost and not history.has_an_end:
        raise Error(f"{run.location} is damaged ({min(lost)}), so the job's end can't be told")
    if ending.cause == "none":
        return _with_earlier_failures(ending, earlier)
    if ending.action != "fix" and _is_repeated(run, ending, [*earlier, last][-REPEATS:]):
        repeated = f"it has failed in this way at this step in {REPEATS} attempts running"
        advice = "Starting it again will not help: look at what that step reads or does."
        ending = replace(ending, action="fix", details=(*ending.details, repeated), advice=advice)
    return replace(ending, details=(*ending.details, *checkpoints.describe(run)))


def is_running(run: Run) -> bool:
    """Whether the job is still going. If its monitor may be dead, that takes seconds to tell."""
    if run.finished:
        return False
    last = JobHistory.of(run).attempts[-1]
    if last.tracker.failed_job or (last.tracker.jobs and not last.running_ranks):
        return False
    return _has_a_rank_here(last) or is_being_written(storage_at(run.location))


def _has_a_rank_here(attempt: AttemptHistory) -> bool:
    """Whether one of its ranks is alive on this host. A job outlives a monitor that is killed."""
    running = set(attempt.running_ranks)
    for event in attempt.events:
        is_here = event.kind == "join" and event.data.get("host") == socket.gethostname()
        if is_here and event.rank in running and event.data.get("pid"):
            try:
                process = psutil.Process(event.data["pid"])
                is_the_same = process.create_time() <= event.time + CLOCK_SECONDS
                if is_the_same and process.status() != psutil.STATUS_ZOMBIE:
                    return True
            except psutil.Error:
                continue
    return False


def _with_earlier_failures(ending: Triage, earlier: list[AttemptHistory]) -> Triage:
    before = diagnose(earlier[-1]) if earlier else ending
    if before.cause == "none":
        return ending
    return replace(ending, details=(f"the attempt before had failed: {before.finding}",))


def _is_repeated(run: Run, ending: Triage, latest: list[AttemptHistory]) -> bool:
    if len(latest) < REPEATS:
        return False
    endings = [*map(diagnose, latest[:-1]), ending]
    if len({(each.cause, each.error, each.step is None) for each in endings}) > 1:
        return False
    if ending.step is None:
        return True
    shifts = _shifts(run, has_saved=ending.cause == "preempted")
    steps = [
        (each.step or 0) + shifts.get(attempt.number, 0)
        for each, attempt in zip(endings, latest, strict=True)
    ]
    is_inexact = ending.cause in ("native_crash", "killed")
    return max(steps) - min(steps) <= (UNSENT_STEPS if is_inexact else 0)


def _shifts(run: Run, has_saved: bool) -> dict[int, int]:
    """By attempt, what to add to its steps' numbers, which may begin at 0 after a restart.

    An attempt whose first weights were never seen has begun afresh, unless it loaded them.
    """
    signals = run.table("signals", ["attempt", "load_seconds"])
    loaded = set(signals.filter(pc.greater(signals["load_seconds"], 0))["attempt"].to_pylist())
    ranges = [history[-1] for history in attempts.histories(run.table) if history]
    return {
        each.attempt: each.shift
        for each in ranges
        if each.is_matched or has_saved or each.attempt in loaded
    }
