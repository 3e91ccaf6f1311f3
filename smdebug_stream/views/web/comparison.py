"""The answers for two runs side by side. Steps are numbered as `diff` numbers them."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future, wait

from ...client.diff import Comparison, diff
from ...errors import Error
from ...store.attempts import Stretch, line_up
from .. import wording
from ..analysis import cards
from ..charts import figures, tracks
from ..charts.binning import StepRange
from ..charts.tracks import Rows
from ..console import printable
from .questions import Question, Unanswerable
from .run_views import TRACK_OF, Answer, narrowed
from .watched import IDLE_FACTOR, Watched

PATIENCE_SECONDS = 0.5
"""After this the page is told to ask again."""
MAX_KEPT = 32


class _Diff:
    """One comparison of two runs as they are stored, on a thread of its own."""

    def __init__(
        self, one: Watched, other: Watched, tolerance: float | None, turn: threading.Lock
    ) -> None:
        self.versions = one.stored_version, other.stored_version
        self.result: Future[Comparison] = Future()
        self._rests_until = 0.0
        runs = one.now().run, other.now().run

        def work() -> None:
            try:
                with turn:
                    began = time.monotonic()
                    found = diff(*runs, tolerance=tolerance)
                ended = time.monotonic()
                self._rests_until = ended + IDLE_FACTOR * (ended - began)
                if found.same and any(run.damage.files for run in runs):
                    raise Error("one of the runs is damaged, so it can't be told")
                self.result.set_result(found)
            except Exception as error:
                self.result.set_exception(error)

        threading.Thread(target=work, daemon=True).start()

    def is_due_again(self, one: Watched, other: Watched) -> bool:
        """Runs that still grow are compared that much less often than it takes."""
        if not self.result.done():
            return False
        is_growing = not all(each.now().facts.finished for each in (one, other))
        if is_growing and time.monotonic() < self._rests_until:
            return False
        has_changed = self.versions != (one.stored_version, other.stored_version)
        return has_changed or isinstance(self.result.exception(), OSError)


class Comparisons:
    """Equal runs are read to their ends, so this is done beside the requests, one at a time."""

    def __init__(self) -> None:
        self._diffs: dict[object, _Diff] = {}
        self._lock = threading.Lock()
        self._turn = threading.Lock()

    def difference(self, one: Watched, other: Watched, asked: Question) -> Answer:
        result = self._result(one, other, asked.tolerance, may_renew=True)
        span = _whole_span(one, other)._asdict()
        level, title, details = _in_words(result, asked.tolerance)
        return {
            "span": span,
            "level": level,
            "title": cards.sentence(title),
            "details": details,
            "basis": f"{other.stored_version} {title}",  # the charts are drawn anew as it changes
        }

    def chart(self, one: Watched, other: Watched, asked: Question) -> Answer:
        span = narrowed(_whole_span(one, other), asked)
        rows = [_history(each, TRACK_OF[asked.chart]) for each in (one, other)]
        unit = "lowest to highest rank" if asked.chart == "loss" else ""
        if asked.chart in ("throughput", "phases"):
            rates = [figures.throughput(each) for each in rows]
            rows, unit = [own for own, _ in rates], " and ".join({own for _, own in rates} - {""})
        series = [[0, 1]] if asked.chart == "loss" else [[0]]
        figure = figures.overlay(
            [figures.grid_of(own, span, series) for own in rows], span, [asked.run, asked.other]
        )
        result = self._result(one, other, asked.tolerance)
        found = result.result().difference if result.done() and not result.exception() else None
        marks = [(found.step, "first difference")] if found else []
        return {"figure": figures.marked(figure, marks), "aside": unit}

    def _result(
        self, one: Watched, other: Watched, tolerance: float | None, may_renew: bool = False
    ) -> Future[Comparison]:
        key = one.id, other.id, tolerance
        with self._lock:
            known = self._diffs.get(key)
            if known is None or (may_renew and known.is_due_again(one, other)):
                known = self._diffs[key] = _Diff(one, other, tolerance, self._turn)
                if len(self._diffs) > MAX_KEPT:
                    del self._diffs[next(iter(self._diffs))]
            return known.result


def _in_words(result: Future[Comparison], tolerance: float | None) -> tuple[str, str, list[str]]:
    """Its level, its title and its details."""
    if not wait([result], PATIENCE_SECONDS).done:
        return "pending", "Comparing…", []
    if error := result.exception():
        return "warning", printable(str(error)), []
    found = result.result()
    if found.difference is None:
        return "fine", wording.agreement(found.steps, tolerance), []
    title, *details = printable(found.difference.message).split("\n")
    return "warning", title, details


def _stretches(watched: Watched) -> list[Stretch]:
    moment = watched.now()
    return moment.once("stretches", lambda: line_up(moment.run.table))


def _whole_span(*runs: Watched) -> StepRange:
    stretches = [each for run in runs for each in _stretches(run)]
    if not stretches:
        raise Unanswerable("Neither run has a training step.")
    first = min(each.steps.start + each.shift for each in stretches)
    return StepRange(first, max(each.steps.stop - 1 + each.shift for each in stretches))


def _history(watched: Watched, track: str) -> Rows:
    parts = []
    for each in _stretches(watched):
        kept = StepRange(each.steps.start, each.steps.stop - 1)
        steps, values = tracks.within(watched.track(track, each.attempt, []), kept)
        parts.append((steps + each.shift, values))
    return tracks.joined(parts)
