"""Says which of a job's checkpoints is the last sound one, and which are spoilt.

A checkpoint is *spoilt* if it was saved after an update that harmed the weights, or by an attempt
that resumed from such weights. It is *doubtful* if that can't be told, and otherwise *sound*.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import pyarrow.compute as pc

from ...events.one_line import on_one_line
from ...events.ranks import in_words
from ...store import attempts
from ...store.run import Run
from .harm import Harm, find_harm
from .saved_files import Moment, SavedCheckpoint, saved_checkpoints

MAX_NAMED = 3
MAX_REASONS = 3
_EVENTS = ("checkpoint", "join", "exit", "dropped", "coverage")


class Soundness(NamedTuple):
    """Whether the weights of a step are fit to resume from, and if not, why."""

    level: Literal["sound", "doubtful", "spoilt"]
    reason: str = ""


SOUND = Soundness("sound")


@dataclass(frozen=True)
class Survey:
    """The checkpoints that a job was seen to save, the oldest first, and the soundness of each."""

    checkpoints: dict[SavedCheckpoint, Soundness]
    harms: list[Harm]
    has_restarted: bool
    may_lack_saves: bool

    def between(self, first: Moment, last: Moment) -> list[SavedCheckpoint]:
        """Those that were saved at these two steps, or between them."""
        return [each for each in self.checkpoints if first <= each.moment <= last]


def survey(run: Run) -> Survey:
    """Find a run's checkpoints, and judge each."""
    return _Surveyor(run).survey()


def last_sound(found: Survey) -> SavedCheckpoint | None:
    """The latest sound checkpoint that was saved to its end, and is not known to be gone."""
    latest_first = reversed(found.checkpoints.items())
    return next((each for each, how in latest_first if how == SOUND and each.fate == "kept"), None)


def describe(run: Run) -> list[str]:
    """Sentences of one line each. None if no checkpoint was seen, and no weights were harmed."""
    return [on_one_line(sentence) for sentence in _sentences(survey(run))]


class _Surveyor:
    """Judges the weights of any step of a run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._events = run.events(*_EVENTS)
        self._saved = saved_checkpoints(self._events)
        steps = run.table("steps", ["attempt", "mode", "rank", "step"])
        trained = steps.filter(pc.equal(steps["mode"], "train"))
        self._last_steps: dict[int, dict[int, int]] = defaultdict(dict)
        """By attempt and rank."""
        for row in trained.group_by(["attempt", "rank"]).aggregate([("step", "max")]).to_pylist():
            self._last_steps[row["attempt"]][row["rank"]] = row["step_max"]
        self._latest = {attempt: max(own.values()) for attempt, own in self._last_steps.items()}
        alerts = [alert for alert in run.alerts() if alert.role == (run.role or "")]
        self._harms = sorted(find_harm(alerts, self._latest), key=lambda harm: harm.first)
        self._has_restarted = any(event.attempt for event in self._events)
        self._finished = {
            (event.attempt, event.rank)
            for event in self._events
            if event.kind == "exit" and event.data.get("how") == "finished"
        }
        self._inherited: dict[int, Soundness] = {}

    def survey(self) -> Survey:
        judged = {}
        for before, each in zip([None, *self._saved], self._saved, strict=False):
            soundness = self._of_weights(each.moment)
            judged[each] = self._doubt(each, before) if soundness == SOUND else soundness
        joined, exited = (
            {(event.attempt, event.rank) for event in self._events if event.kind == kind}
            for kind in ("join", "exit")
        )
        may_lack_saves = bool(joined - exited) or any(e.kind == "dropped" for e in self._events)
        return Survey(judged, self._harms, self._has_restarted, may_lack_saves)

    def _of_weights(self, moment: Moment) -> Soundness:
        found = [self._at_start_of(moment.attempt)]
        for harm in self._harms:
            if harm.covers(*moment):
                when = _when(Moment(harm.attempt, harm.found_at), self._has_restarted)
                reason = f"because of the {harm.rule} alert {when}"
                found.append(Soundness("spoilt" if harm.is_certain else "doubtful", reason))
        return max(found, key=lambda each: (each.level == "spoilt", each != SOUND))

    def _at_start_of(self, attempt: int) -> Soundness:
        """The soundness of the weights with which an attempt began."""
        if attempt not in self._inherited:
            self._inherited[attempt] = self._inherited_by(attempt)
        return self._inherited[attempt]

    def _inherited_by(self, attempt: int) -> Soundness:
        earlier = [harm for harm in self._harms if harm.attempt < attempt]
        if not earlier:
            return SOUND
        if attempt in self._sources:
            source_attempt, step = self._sources[attempt]
            level, _ = self._of_weights(Moment(source_attempt, step - 1))
            when = _when(Moment(source_attempt, step - 1), has_restarted=True)
            reason = f"because attempt {attempt} resumed from {level} weights, saved {when}"
            return SOUND if level == "sound" else Soundness(level, reason)
        silent = [harm for harm in earlier if harm.rule != "non_finite"]  # a NaN would show again
        if any(harm.covers(*each.moment) for harm in silent for each in self._saved):
            return Soundness("doubtful", f"as it is not known what attempt {attempt} resumed from")
        return SOUND

    @cached_property
    def _sources(self) -> dict[int, tuple[int, int]]:
        return attempts.resumed_from(self._run.table)

    @cached_property
    def _was_checked(self) -> bool:
        """False if the rules have ended, and `non_finite` was off, or did not do its work."""
        reports = [event.data for event in self._events if event.kind == "coverage"]
        own = [report["non_finite"] for report in reports if "non_finite" in report]
        if any(each["failed"] or each.get("unfinished") for each in own):
            return False
        return not reports or any(each["checked"] for each in own)

    def _doubt(self, checkpoint: SavedCheckpoint, before: SavedCheckpoint | None) -> Soundness:
        """What the monitor missed of a checkpoint against which there is no alert."""
        under_way = self._latest.get(checkpoint.attempt, -1) + 1
        if checkpoint.step > under_way or not self._was_checked:
            return Soundness("doubtful", "as the steps before were not checked")
        usual = before.ranks if before and before.attempt == checkpoint.attempt else frozenset()
        last_steps = self._last_steps[checkpoint.attempt]
        others = usual - checkpoint.ranks
        absent = [rank for rank in others if (checkpoint.attempt, rank) not in self._finished]
        if gone := {rank for rank in absent if last_steps.get(rank, -1) <= checkpoint.step}:
            return Soundness("doubtful", f"as {in_words(gone)} saved no part this time")
        return SOUND


def _sentences(found: Survey) -> Iterator[str]:
    if not found.checkpoints:
        if any(harm.is_certain for harm in found.harms):
            yield "No checkpoint was seen, but the job may save in a way that is not recognized."
        return
    best = last_sound(found)
    if best:
        when = _when(best.moment, found.has_restarted)
        yield f"The last sound checkpoint is {best.name}, saved {when}."
    else:
        yield "None of the checkpoints that were seen is known to be sound and still there."
    later = [each for each in found.checkpoints if not best or each.moment > best.moment]
    incomplete = [each for each in later if each.fate in ("failed", "unfinished")]
    lost = [each for each in later if found.checkpoints[each] == SOUND and each not in incomplete]
    if lost:
        yield _about_lost(lost[-1], found, is_the_only_one=not best)
    if incomplete:
        last = incomplete[-1]
        how = "failed" if last.fate == "failed" else "was not seen to end"
        yield f"The save of {last.name} {_when(last.moment, found.has_restarted)} {how}."
    yield from _about_unsound(found)
    if found.may_lack_saves:
        yield "Not all of the job was seen, so there may have been later saves."


def _about_lost(lost: SavedCheckpoint, found: Survey, is_the_only_one: bool) -> str:
    what = f"it has since been {lost.fate}"
    if lost.overwritten_at:
        later = found.between(lost.overwritten_at, lost.overwritten_at)
        is_unsure = any(each.fate == "unfinished" for each in later)
        verb = "may have overwritten" if is_unsure else "overwrote"
        what = f"the save {_when(lost.overwritten_at, found.has_restarted)} {verb} it"
    which = "the last good one" if is_the_only_one else "sound too"
    return f"{lost.name}, saved {_when(lost.moment, found.has_restarted)}, was {which}, but {what}."


def _about_unsound(found: Survey) -> Iterator[str]:
    """A sentence for each of the latest reasons, with the checkpoints that are still there."""
    by_reason = defaultdict(list)
    for each, soundness in found.checkpoints.items():
        if soundness != SOUND and each.fate in ("kept", "changed"):
            by_reason[soundness].append(each)
    for (level, reason), group in list(by_reason.items())[-MAX_REASONS:]:
        named = [
            f"{each.name}, saved {_when(each.moment, found.has_restarted)}"
            for each in group[:MAX_NAMED]
        ]
        if len(group) > MAX_NAMED:
            named.append(f"and {len(group) - MAX_NAMED:,} more")
        label = "Spoilt" if level == "spoilt" else "Not known to be sound"
        yield f"{label}, {reason}: {'; '.join(named)}."


def _when(moment: Moment, has_restarted: bool) -> str:
    step = f"at step {moment.step}" if moment.step >= 0 else "before the first step"
    return f"{step} of attempt {moment.attempt}" if has_restarted else step
