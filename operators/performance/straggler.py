"""The `straggler` rule: finds the slow rank that the others wait for."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from smdebug_stream import Alert, Event, Step

from .._built_in import BuiltIn, parameter
from .._wording import in_ms

ADVICE = {
    "input": "Check its data loader, its storage, and whatever it alone does between steps.",
    "forward": "Check its device for throttling or another process, and the size of its batches.",
    "backward": "Check its device for throttling or another process, and the size of its batches.",
    "optimizer": "Check its device, and whatever it alone does between backward and the update.",
}
CHANGING_SHARE = 0.75
"""The last rank keeps changing if none is late for this share of `persistence`."""
SECONDS_FOR_A_NEW_BYTE = 3e-9
"""What the first touch of memory may take on a virtual machine: 3 ms a megabyte."""
FUNCTION_SHARE = 0.3
"""One function is named if it accounts for more than this share of the gap."""

WORK = ("input", "forward", "backward", "optimizer")
REFERENCE = 0.75
"""Ranks are compared with the one at this quantile of waits, which works even if most are slow."""

# The columns of the lateness table, which has one row for each rank
GAP = 0
"""Seconds that the rank waited less than the reference did."""
OWN_GAP = 1
"""What remains of the gap if the scheduler is blamed for all that it could have caused."""
LIMIT = 2
"""The gap above which the rank is late."""
DURATION = 3
DESCHEDULED = 4
OWN_WORK = slice(5, 5 + len(WORK))
USUAL_WORK = slice(OWN_WORK.stop, OWN_WORK.stop + len(WORK))
"""Seconds in each phase of WORK: the rank's, and the median of the ranks that were on time."""
COLUMNS = USUAL_WORK.stop

WARM_UP_STEPS, FIRST_STEPS = 2, 8
MIN_GROWTH = 1.5
"""A pipeline stage is late only from this multiple of its expected work, as growth is uneven."""
UNEVEN = 1.5
"""A stage with this multiple of the next busiest stage's work gets an `info` alert."""

Profile = Mapping[str, Any]
"""The data of a `profile` event."""
ProfileRow = Mapping[str, Any]
"""One entry of a profile's `functions`."""


@dataclass(kw_only=True)
class Straggler(BuiltIn):
    """Finds a rank that keeps the others waiting, and the phase in which it loses the time.

    The gradient exchange makes step times equal, so waits are compared, each on its rank's own
    clock: the rank that arrives last waits least. The slowest rank and a usual one are then
    profiled, and a second alert names the function that they differ in. A rank with no replica,
    such as a pipeline's stage, is compared with its own first steps.

    Two things are only `info`, and blame no one: a last rank that keeps changing, and a gap that
    is no more than the time for which a busy host gave the ranks no processor.

    Example:
        >>> from smdebug_stream.testing import make_step, run_rules
        >>> phases = {"input": [0.01, 0.05], "sync": [0.041, 0.001]}
        >>> [alert] = run_rules(Straggler(), [make_step(i, phases=phases) for i in range(20)])
        >>> alert.message.splitlines()[0]
        'the job waits for rank 1, slow in input, as of step 19'
    """

    on_by_default = True
    takes_digests = True

    min_share: float = parameter(0.1, at_least=0, at_most=1)
    """The gap between waits, as a share of the step, from which a rank counts as late."""
    min_seconds: float = parameter(0.01, at_least=0)
    """Gaps below this never count."""
    window: int = parameter(20, at_least=1, at_most=10_000)
    """Steps that are looked at."""
    persistence: float = parameter(0.8, at_least=0.01, at_most=1)
    """The share of those on which the rank must be late."""
    clear_after: int = 20

    history: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    """The lateness tables of the last `window` steps: [step, rank, column]."""
    first_work: list[np.ndarray] = field(default_factory=list, init=False)
    """Each rank's work at the first steps, if some have no replica: see `_measure_stages`."""
    most_memory: np.ndarray = field(default_factory=lambda: np.zeros(0), init=False)
    """By rank, the most bytes that it has used."""
    seen: int = field(default=0, init=False)
    quiet: int = field(default=0, init=False)
    """Steps since a rank was last slow."""
    phase: str | None = field(default=None, init=False)
    """The phase in which that rank was slow."""
    profile: dict[str, Any] = field(default_factory=dict, init=False)
    """The first to arrive of the two profiles that were requested."""

    def on_step(self, step: Step) -> Iterator[Alert]:
        stages = _stage_rows(step)
        if not step.data_groups and not len(stages):
            self.abstain("no known data-parallel group")
            return
        if step.mode != "train" or not step.phases["sync"].any():
            self.abstain("no waits seen")
            return
        self._remember(step, stages)
        if len(stages) and self.seen == self.window:
            yield from self._remark_on_uneven_stages(step, step.ranks[stages])
        late = self.history[..., GAP] > self.history[..., LIMIT]
        often_late = np.flatnonzero(late.sum(axis=0) / len(late) >= self.persistence).tolist()
        slow = [rank for rank in often_late if _is_late_by_itself(self._late_steps(rank))]
        self.quiet = 0 if slow else self.quiet + 1
        if self.quiet == self.clear_after:
            yield self.resolve(step, "function")
        if often_late and self.seen < self.window:
            return
        if slow:
            yield self._report_slow(step, slow)
        elif often_late:
            self.keep_open("slow")
            yield self._report_busy_host(step, often_late)
        elif late.any() and self._last_rank_changes(late):
            yield self._report_changing(step, late)

    def on_event(self, event: Event) -> Iterator[Alert]:
        is_ours = event.kind == "profile" and event.data.get("automatic")
        if not is_ours or not self.phase or not event.data.get("steps"):
            return
        other = self.profile
        self.profile = {**event.data, "rank": event.rank}
        if other.get("request") == self.profile["request"] and self.quiet < self.clear_after:
            gaps = self.history[..., GAP].sum(axis=0)
            slow, usual = sorted([other, self.profile], key=lambda profile: -gaps[profile["rank"]])
            yield from self._name_the_function(event, slow, usual)

    def _remember(self, step: Step, stages: np.ndarray) -> None:
        limits = self.min_share, self.min_seconds
        now = _measure_replicas(step, *limits)
        if len(stages) and self.seen >= WARM_UP_STEPS:
            if len(self.first_work) < FIRST_STEPS:
                self.first_work.append(_work_by_phase(step))
            else:
                at_first = np.median(self.first_work, axis=0)
                now[step.ranks[stages]] = _measure_stages(step, stages, at_first, *limits)
        self._excuse_new_memory(step, now)
        if not self.history.size:
            self.history = np.zeros((self.window, *now.shape))
        self.history[self.seen % self.window] = now
        self.seen += 1

    def _excuse_new_memory(self, step: Step, now: np.ndarray) -> None:
        """Allow a rank extra time for memory that it has newly allocated.

        A cache that fills slows its rank only for a while, and a leak has a rule of its own.
        """
        if len(self.most_memory) != step.world_size:
            self.most_memory = np.full(step.world_size, np.nan)
        held = np.array([signals.memory for signals in step.signals], float)
        new = np.fmax(held - self.most_memory[step.ranks], 0)
        self.most_memory[step.ranks] = np.fmax(held, self.most_memory[step.ranks])
        now[step.ranks, LIMIT] += (new - new.min()) * SECONDS_FOR_A_NEW_BYTE

    def _late_steps(self, rank: int) -> np.ndarray:
        own = self.history[:, rank]
        return np.asarray(own[own[:, GAP] > own[:, LIMIT]])

    def _steps_since_onset(self, rank: int) -> int:
        """How far back the window's lasting lateness begins. A stray late step before is not it."""
        own = np.roll(self.history[:, rank], -self.seen, axis=0)[::-1]
        return int(np.cumsum(np.where(own[:, GAP] > own[:, LIMIT], 1.0, -1.5)).argmax())

    def _worst(self, ranks: list[int]) -> int:
        return ranks[self.history[:, ranks, GAP].sum(axis=0).argmax()]

    def _last_rank_changes(self, late: np.ndarray) -> bool:
        someone_is_late = late.any(axis=1).mean() >= self.persistence
        return bool(someone_is_late and late.mean(axis=0).max() < CHANGING_SHARE * self.persistence)

    def _report_slow(self, step: Step, slow: list[int]) -> Alert:
        worst = self._worst(slow)
        rows = self._late_steps(worst)
        index = np.median(rows[:, OWN_WORK] - rows[:, USUAL_WORK], axis=0).argmax()
        phase = self.phase = WORK[int(index)]
        typical = np.median(rows, axis=0)
        own = typical[OWN_WORK][index]
        usual = typical[USUAL_WORK][index]
        groups = (step.ranks[group] for group in step.data_groups if worst in step.ranks[group])
        group = next(groups, None)
        peers = np.setdiff1d(step.ranks if group is None else group, slow)
        beside = f"and {in_ms(usual, 1)} on the others, who"
        if group is None:
            beside = f"and should take {in_ms(usual, 1)}, going by its first steps; the others"
        return self.alert(
            step,
            f"the job waits for {self.name_ranks(slow)}, slow in {phase}, as of step {step.step}\n"
            f"{phase} takes {in_ms(own, 1)} on rank {worst} {beside} "
            f"wait {in_ms(typical[GAP])} of each {in_ms(typical[DURATION])} step\n"
            f"{ADVICE[phase]}",
            key="slow",
            ranks=slow,
            phase=phase,
            evidence={
                "gap_seconds": typical[GAP],
                "step_seconds": typical[DURATION],
                "own_seconds": own,
                "others_seconds": usual,
                "since_step": step.step - self._steps_since_onset(worst),
            },
            profile_of=[worst, *peers[:1]],
        )

    def _remark_on_uneven_stages(self, step: Step, ranks: np.ndarray) -> Iterator[Alert]:
        if not self.first_work:
            return
        work = np.median(self.first_work, axis=0)[ranks].sum(axis=1)
        second, most = np.sort(work)[-2:]
        if most > UNEVEN * second and most - second > self.min_seconds:
            yield self.alert(
                step,
                f"rank {ranks[work.argmax()]} has had the most work from the start\n"
                f"it works {in_ms(most)} a step, and no other stage more than {in_ms(second)}\n"
                "Move layers from it to the others. If it has no more to do, check its device.",
                key="uneven",
                severity="info",
                evidence={"work_seconds": dict(zip(ranks.tolist(), work, strict=True))},
            )

    def _report_busy_host(self, step: Step, ranks: list[int]) -> Alert:
        typical = np.median(self._late_steps(self._worst(ranks)), axis=0)
        gap = typical[GAP]
        return self.alert(
            step,
            f"the job waits for {self.name_ranks(ranks)} on a busy host, as of step {step.step}\n"
            f"the others wait {in_ms(gap)} a step, and the wait for a processor can explain that, "
            "so a slow rank can't be told\n"
            "Give each rank a core of its own: look for other processes, a CPU quota, "
            "or too many threads and loader workers.",
            key="busy host",
            severity="info",
            evidence={
                "late_ranks": ranks,
                "gap_seconds": gap,
                "descheduled_seconds": typical[DESCHEDULED],
            },
        )

    def _report_changing(self, step: Step, late: np.ndarray) -> Alert:
        if not _is_late_by_itself(self.history[late]):
            return self._report_busy_host(step, np.flatnonzero(late.any(axis=0)).tolist())
        gap = np.median(self.history[..., GAP].max(axis=1))
        return self.alert(
            step,
            f"a different rank is last on each step, as of step {step.step}\n"
            f"the others wait about {in_ms(gap)} for it\n"
            "Even out the batches (by length, say), "
            "and run garbage collection at the same steps on all ranks.",
            key="changing",
            severity="info",
        )

    def _name_the_function(self, event: Event, slow: Profile, usual: Profile) -> Iterator[Alert]:
        seconds, row = _largest_difference(slow, usual)
        gap = np.median(self.history[:, slow["rank"], GAP])
        if not row or seconds <= FUNCTION_SHARE * gap:
            return
        place = {name: row[name] for name in ("function", "file", "line")}
        function, file, line = place.values()
        numbers = f"it takes {in_ms(seconds)} a step more than on rank {usual['rank']}"
        if inside := row["inside"]:
            numbers += f", mostly inside {inside}"
        yield self.alert(
            event,
            f"rank {slow['rank']} loses the time in {function} ({os.path.basename(file)}:{line})\n"
            f"{numbers}, in a profile of {slow['steps']} steps\n"
            f"Look at {file}, line {line}.",
            key="function",
            severity="info",
            ranks=[slow["rank"]],
            phase=self.phase,
            evidence=place | {"extra_seconds": seconds},
        )


def _is_late_by_itself(late_steps: np.ndarray) -> bool:
    """Whether, on most of these steps, the rank would have been late on an idle host too."""
    return bool(np.median(late_steps[:, OWN_GAP] - late_steps[:, LIMIT]) > 0)


def _start_table(
    phases: np.ndarray, wait: np.ndarray, descheduled: np.ndarray, min_share: float, least: float
) -> np.ndarray:
    """A lateness table with the columns that need no comparison between ranks."""
    table = np.empty((len(wait), COLUMNS))
    table[:, DURATION] = phases.sum(axis=1) + wait
    table[:, LIMIT] = np.maximum(min_share * table[:, DURATION], least)
    table[:, DESCHEDULED] = descheduled
    table[:, OWN_WORK] = phases
    return table


def _measure_replicas(step: Step, min_share: float, min_seconds: float) -> np.ndarray:
    """The lateness table of one step: how late each rank came to the gradient all-reduce.

    It is [rank of the world, column]. A rank that is missing, or in no group, has zeros.
    """
    table = np.zeros((step.world_size, COLUMNS))
    computed = step.phases["forward"] + step.phases["backward"] > 0
    for group in step.data_groups:
        # A rank that ran out of data under DDP.join only shadows the others.
        rows = group[computed[group]] if computed[group].any() else group
        table[step.ranks[rows]] = _measure_group(step, rows, min_share, min_seconds)
    return table


def _measure_group(
    step: Step, rows: np.ndarray, min_share: float, min_seconds: float
) -> np.ndarray:
    phases = np.array([step.phases[phase] for phase in WORK]).T[rows]
    work = phases.sum(axis=1)
    # The monitor's time counts as waiting, so that no rank is late through it.
    sync = step.phases["sync"][rows]
    wait = sync + np.clip(step.duration[rows] - work - sync, 0, step.cost[rows])
    descheduled = np.fmax(step.descheduled[rows], 0)
    reference = np.argsort(wait)[int(REFERENCE * len(rows))]
    gap = wait[reference] - wait

    # The scheduler widens a gap in two ways. It holds up the late rank's work. And it wakes the
    # reference late, which shows as a wait that the late rank's extra work doesn't account for.
    unaccounted = gap - (work - work[reference])
    woken_late = np.clip(unaccounted, 0, descheduled[reference])

    table = _start_table(phases, wait, descheduled, min_share, min_seconds)
    table[:, GAP] = gap
    table[:, OWN_GAP] = gap - descheduled - woken_late
    on_time = np.sort(phases[gap <= table[:, LIMIT]], axis=0)  # np.median takes ten times as long
    table[:, USUAL_WORK] = (on_time[(len(on_time) - 1) // 2] + on_time[len(on_time) // 2]) / 2
    return table


def _stage_rows(step: Step) -> np.ndarray:
    """The rows of ranks that wait for others but have no replica, if there are two or more."""
    is_stage = step.phases["sync"] > 0
    for group in step.data_groups:
        is_stage[group] = False
    return np.flatnonzero(is_stage) if is_stage.sum() > 1 else np.zeros(0, int)


def _work_by_phase(step: Step) -> np.ndarray:
    """Seconds of work, [rank of the world, phase of `WORK`]."""
    work = np.zeros((step.world_size, len(WORK)))
    work[step.ranks] = np.stack([step.phases[phase] for phase in WORK], axis=1)
    return work


def _measure_stages(
    step: Step, rows: np.ndarray, at_first: np.ndarray, min_share: float, min_seconds: float
) -> np.ndarray:
    """The lateness table's rows for ranks that have no replica, such as pipeline stages.

    Their work differs by design. So each is compared with its own first steps (`at_first`, from
    `_work_by_phase`), scaled by how much the work of all has grown, as with longer sequences.
    """
    phases = _work_by_phase(step)[step.ranks[rows]]
    work = phases.sum(axis=1)
    first_phases = at_first[step.ranks[rows]]
    growth = work / np.maximum(first_phases.sum(axis=1), min_seconds / 100)
    expected = first_phases * max(np.sort(growth)[(len(rows) - 1) // 2], 1.0)
    excess = work - expected.sum(axis=1)
    wait = step.phases["sync"][rows]
    descheduled = np.nan_to_num(step.descheduled[rows])

    table = _start_table(phases, wait, descheduled, min_share, min_seconds)
    has_grown = work >= MIN_GROWTH * expected.sum(axis=1)
    table[:, GAP] = np.where(has_grown, np.minimum(excess, wait.max() - wait), 0)
    table[:, OWN_GAP] = np.minimum(table[:, GAP], excess - descheduled)
    table[:, USUAL_WORK] = expected
    return table


def _largest_difference(slow: Profile, usual: Profile) -> tuple[float, ProfileRow]:
    """The extra seconds a step of the function that slows the rank most, and its worst line.

    Times are compared line by line, or one rank's wait in a loop would cancel the other's work.
    """
    theirs = {_place(row): row["seconds"] / usual["steps"] for row in usual.get("functions", ())}
    by_function = defaultdict(list)
    for row in slow.get("functions", ()):
        extra = row["seconds"] / slow["steps"] - theirs.get(_place(row), 0)
        if extra > 0:
            by_function[row["function"], row["file"]].append((extra, row))
    seconds = itemgetter(0)
    totals = [(sum(map(seconds, own)), max(own, key=seconds)[1]) for own in by_function.values()]
    return max(totals, key=seconds, default=(0.0, {}))


def _place(row: ProfileRow) -> tuple[Any, ...]:
    return row["function"], row["file"], row["line"], row["inside"]
