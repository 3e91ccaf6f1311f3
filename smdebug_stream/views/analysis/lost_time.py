"""Splits a job's wall time into training and kinds of lost time, such as waiting for input.

It covers the first process's start to the last one's end, and each second is in one part. A step's
time is the mean over its ranks, and is split in this order:

    monitoring                 the monitor's own work, with the wait for the rank that had most
    evaluation, checkpoints    the longest that any rank took, since the others wait for it
    generation                 the mean
    training                   computing, and the exchange as the last rank to come saw it
    input                      the wait that all ranks had
    stragglers                 the rest: some ranks waited, and others did not

What an attempt's first step takes beyond a usual one is start-up, also if the monitor took it to
load its kernel. The same excess of a step that hung is the hang's. The time between two launches of
`run` is not the job's.
"""

from __future__ import annotations

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...events.records import PHASES, Event
from ...events.rows import Array
from ...store.attempts import join_attempts
from ...store.inspection import Inspection
from .. import wording
from ..triage.harm import is_a_return
from .facts import Facts, without_unfinished

TRAINING = "training"
STRAGGLERS = "waiting for stragglers"
INPUT = "waiting for input"
OTHER_ROLES = "waiting for input or for other roles"
EVALUATION = "evaluation"
GENERATION = "generation"
CHECKPOINTS = "checkpoints"
MONITORING = "monitoring"
HANGS = "hangs"
START_UP = "start-up"
REPEATED = "steps repeated after a restart"
UNDONE = "steps undone by a roll-back"
SHUT_DOWN = "shutting down"
ADVICE = {
    STRAGGLERS: "give the ranks equal work, or move off a slow host; `ui` compares the ranks",
    INPUT: "give the data loader more workers, or keep the data on faster storage",
    EVALUATION: "evaluate less often, or share the evaluation among all ranks",
    CHECKPOINTS: "save less often, or in the background",
    MONITORING: "read tensors less often, with `every` or `budget` under [capture]",
    HANGS: "`explain` shows where the ranks were stuck",
    REPEATED: "save checkpoints more often",
    UNDONE: "`explain` shows what harmed the job",
}
"""What a user can do about each kind of lost time. Every job has to start up and shut down."""
MIN_SHARE_LISTED = 0.005
MIN_SHARE_FOR_ADVICE = 0.05
MAX_START_UP_SECONDS = 1800
"""A process that was older when it began to train, such as a notebook, was not just starting up."""
_KEY = ["attempt", "step"]

Parts = dict[str, float]
"""Seconds by part, the largest first."""


def breakdown(run: Inspection, facts: Facts) -> Parts:
    """Split the run's wall time. It is empty if the run is damaged, or no step took any time."""
    if facts.damaged:
        return {}
    run = run.of_role()
    rows = run.table("steps", [*_KEY, "mode", "rank", "start", "duration", "cost", *PHASES])
    is_training = pc.equal(rows["mode"], "train")
    other_modes = rows.filter(pc.invert(is_training))
    steps = _by_step(run, without_unfinished(run, rows.filter(is_training)), other_modes)
    events = run.events("join", "exit", "end")
    attempts = sorted({*steps["attempt"].tolist(), *facts.attempts})
    trained = [attempt for attempt in attempts if attempt in steps["attempt"]]
    kept_steps = {each.attempt: each.steps for each in join_attempts(run.table)}
    total: Counter[str] = Counter()
    previous_end = None
    for attempt in attempts:
        own = {name: column[steps["attempt"] == attempt] for name, column in steps.items()}
        began, ended = _start_and_end([each for each in events if each.attempt == attempt], own)
        joined = min((each.time for each in events if each.attempt == attempt), default=began)
        if previous_end and not any(_is_end_between(each, previous_end, joined) for each in events):
            began = previous_end
        previous_end = ended
        if attempt not in trained:
            total.update({START_UP: ended - began})
            continue
        kept = int(np.isin(own["step"], kept_steps.get(attempt, ())).sum())
        hung, hangs_at_the_end = _hangs(facts, attempt)
        total.update(_within_steps(own, kept, hung, _undone(facts, attempt, own["step"])))
        total.update({START_UP: max(own["start"][0] - began, 0)})
        after = max(ended - own["end"][-1], 0)
        evaluating = min(_evaluation_after(other_modes, attempt, own["step"][-1]), after)
        total.update({EVALUATION: evaluating})
        total.update({HANGS if hangs_at_the_end else SHUT_DOWN: after - evaluating})
    if not steps["duration"].any():
        return {}
    if run.role:
        total[OTHER_ROLES] = total.pop(INPUT, 0)
    return {part: float(seconds) for part, seconds in total.most_common() if seconds > 0}


def shares(parts: Parts) -> dict[str, float]:
    """Each part's share of the whole time, without those too small to list."""
    whole = sum(parts.values())
    return {part: own / whole for part, own in parts.items() if own >= MIN_SHARE_LISTED * whole}


def advice(parts: Parts) -> str:
    """The largest loss that the user can reduce, and how. Empty if none is worth the trouble."""
    for part, share in shares(parts).items():
        if part in ADVICE and share >= MIN_SHARE_FOR_ADVICE:
            return f"{part} took {wording.duration(parts[part])}: {ADVICE[part]}"
    return ""


def _by_step(run: Inspection, rows: pa.Table, other_modes: pa.Table) -> dict[str, Array]:
    """Columns with a value for each training step, in order. `rows` are the training rows."""
    of_a_rank = [*_KEY, "rank"]
    rows = rows.join(other_modes.group_by(of_a_rank).aggregate([("cost", "sum")]), of_a_rank)
    seconds = {phase: rows[phase].to_numpy() for phase in PHASES}
    start, duration = rows["start"].to_numpy(), rows["duration"].to_numpy()
    cost = rows["cost"].to_numpy() + rows["cost_sum"].fill_null(0).to_numpy()
    in_no_phase = np.maximum(duration - sum(seconds.values()), 0)
    # Only the monitor's cost outside the phases delayed the step. The rest overlapped with a
    # GPU's work, or was counted in the phases, as in runs that release 0.1 stored.
    ours = np.minimum(cost, in_no_phase)
    columns = {
        "start": (start, "mean"),
        "end": (start + duration, "mean"),
        "duration": (duration, "mean"),
        "work": (seconds["forward"] + seconds["backward"] + seconds["optimizer"], "mean"),
        "sync": (seconds["sync"], "min"),
        "input": (seconds["input"], "min"),
        "evaluation": (in_no_phase - ours, "max"),
        "ours": (ours, "mean"),
        "max_ours": (ours, "max"),
    }
    table = pa.table({key: rows[key] for key in _KEY} | {n: c for n, (c, _) in columns.items()})
    merged = table.group_by(_KEY).aggregate([(name, how) for name, (_, how) in columns.items()])
    saves = run.table("signals", [*_KEY, "save_seconds"])
    saves = saves.filter(pc.greater(saves["save_seconds"], 0))
    merged = merged.join(saves.group_by(_KEY).aggregate([("save_seconds", "max")]), _KEY)
    tokens = run.table("more_signals", [*_KEY, "generation_seconds"])
    merged = merged.join(tokens.group_by(_KEY).aggregate([("generation_seconds", "mean")]), _KEY)
    merged = merged.sort_by([(key, "ascending") for key in _KEY])
    found = {name: merged[f"{name}_{how}"].to_numpy() for name, (_, how) in columns.items()}
    found["saving"] = merged["save_seconds_max"].fill_null(0).to_numpy()
    found["generation"] = merged["generation_seconds_mean"].fill_null(0).to_numpy()
    return found | {key: merged[key].to_numpy() for key in _KEY}


def _within_steps(
    steps: dict[str, Array], kept: int, hung: list[int], is_undone: Array
) -> dict[str, float]:
    """Split one attempt's steps. All but the first `kept` were repeated by a later attempt."""
    left = steps["duration"].copy()
    parts: dict[str, Array] = {}

    def take(part: str, seconds: Array) -> None:
        taken = np.clip(seconds, 0, left)
        parts[part] = parts.get(part, 0) + taken
        left[:] -= taken

    positions = np.arange(len(left))
    take(REPEATED, left * (positions >= kept))
    take(UNDONE, left * is_undone * (positions > 0))
    loading = np.maximum(steps["ours"] - np.median(steps["ours"]), 0) * (positions == 0)
    take(START_UP, loading)
    take(MONITORING, steps["ours"] - loading)
    take(EVALUATION, steps["evaluation"])
    take(CHECKPOINTS, steps["saving"])
    take(GENERATION, steps["generation"])
    excess = left - np.median(steps["duration"] - steps["ours"] - steps["generation"])
    start_up = np.clip(excess * (positions == 0), 0, left)
    take(START_UP, start_up)
    take(HANGS, excess * np.isin(steps["step"], hung))
    take(TRAINING, steps["work"] + steps["sync"] - steps["generation"])
    take(INPUT, steps["input"] - steps["saving"] - start_up - parts[HANGS])
    waited = steps["max_ours"] - steps["ours"]
    take(START_UP, waited * (loading > 0))
    take(MONITORING, waited * (loading == 0))
    take(STRAGGLERS, left.copy())
    return {part: seconds.sum() for part, seconds in parts.items()}


def _start_and_end(events: list[Event], steps: dict[str, Array]) -> tuple[float, float]:
    ages = [event.data.get("age", 0) for event in events]
    times = [
        event.time - (age if age < MAX_START_UP_SECONDS else 0)
        for event, age in zip(events, ages, strict=True)
        if event.kind != "end" and event.time
    ]
    times += [*steps["start"][:1], *steps["end"][-1:]]
    return min(times, default=0.0), max(times, default=0.0)


def _is_end_between(event: Event, earlier: float, later: float) -> bool:
    return event.kind == "end" and earlier <= event.time <= later


def _hangs(facts: Facts, attempt: int) -> tuple[list[int], bool]:
    """The steps that hung, and whether the attempt ended in a hang."""
    alerts = [
        alert
        for alert in facts.alerts.values()
        if (alert.rule, alert.attempt) == ("hang", attempt) and alert.severity != "info"
    ]
    steps = [alert.step for alert in alerts if alert.state == "firing"]
    return steps, bool(alerts) and alerts[-1].state == "firing"


def _undone(facts: Facts, attempt: int, steps: Array) -> Array:
    """A mask of the steps that `--roll-back` has undone."""
    is_undone = np.zeros(len(steps), bool)
    for alert in filter(is_a_return, facts.alerts.values()):
        if alert.attempt == attempt:
            first, last = alert.evidence["snapshot"], alert.evidence["last_step"]
            is_undone |= (first <= steps) & (steps <= last)
    return is_undone


def _evaluation_after(other_modes: pa.Table, attempt: int, last_step: int) -> float:
    is_after = pc.and_(
        pc.equal(other_modes["attempt"], attempt), pc.greater(other_modes["step"], last_step)
    )
    by_rank = other_modes.filter(is_after).group_by("rank").aggregate([("duration", "sum")])
    return float(pc.max(by_rank["duration_sum"]).as_py() or 0)
