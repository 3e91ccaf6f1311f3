"""The endpoints that compare two runs. Steps are numbered as `diff` numbers them."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future, wait

from ...client.diff import Comparison, diff
from ...errors import Error
from ...store.attempts import AttemptRange, join_attempts
from .. import wording
from ..charts import figures, series
from ..charts.grids import StepRange
from ..charts.run_charts import OVERVIEW
from ..charts.series import SeriesValues
from .api import Answer, NothingToShow, Query, narrowed
from .watched_run import IDLE_FACTOR, WatchedRun

WAIT_SECONDS = 0.5
"""How long a request waits for a comparison before the page is told to ask again."""
MAX_CACHED = 32


class _DiffTask:
    """One `diff` of two stored runs, running on a background thread."""

    def __init__(
        self, one: WatchedRun, other: WatchedRun, tolerance: float | None, run_lock: threading.Lock
    ) -> None:
        self.versions = one.stored_version, other.stored_version
        self.result: Future[Comparison] = Future()
        self._not_before = 0.0
        runs = one.now().run, other.now().run

        def work() -> None:
            try:
                with run_lock:
                    began = time.monotonic()
                    found = diff(*runs, tolerance=tolerance)
                ended = time.monotonic()
                self._not_before = ended + IDLE_FACTOR * (ended - began)
                if found.same and any(run.damage.files for run in runs):
                    raise Error("one of the runs is damaged, so it can't be told")
                self.result.set_result(found)
            except Exception as error:
                self.result.set_exception(error)

        threading.Thread(target=work, daemon=True).start()

    def is_due_again(self, one: WatchedRun, other: WatchedRun) -> bool:
        """Whether to compare again. Growing runs first wait a multiple of the time it took."""
        if not self.result.done():
            return False
        is_growing = not all(each.now().facts.finished for each in (one, other))
        if is_growing and time.monotonic() < self._not_before:
            return False
        has_changed = self.versions != (one.stored_version, other.stored_version)
        return has_changed or isinstance(self.result.exception(), OSError)


class Comparisons:
    """Starts and caches comparisons of runs, and answers the page's requests about them.

    Equal runs must be read to their ends, so comparisons run in the background, one at a time.
    """

    def __init__(self) -> None:
        self._diffs: dict[object, _DiffTask] = {}
        self._lock = threading.Lock()
        self._run_lock = threading.Lock()

    def difference(self, one: WatchedRun, other: WatchedRun, query: Query) -> Answer:
        """The first difference between the runs, as `diff` words it."""
        result = self._result(one, other, query.tolerance, may_renew=True)
        span = _whole_span(one, other)._asdict()
        level, title, details = _in_words(result, query.tolerance)
        return {
            "span": span,
            "level": level,
            "is_pending": level == "pending",
            "title": wording.sentence(title),
            "details": details,
            "basis": f"{other.stored_version} {title}",  # the charts are drawn anew as it changes
        }

    def chart(self, one: WatchedRun, other: WatchedRun, query: Query) -> Answer:
        """One of the overview's charts for both runs, with the first difference marked."""
        span = narrowed(_whole_span(one, other), query)
        rows = [_history(each, query.chart) for each in (one, other)]
        unit = "lowest to highest rank" if query.chart == "loss" else ""
        if query.chart in ("throughput", "phases"):
            rates = [figures.throughput(each) for each in rows]
            rows = [values for values, _ in rates]
            unit = " and ".join(dict.fromkeys(own for _, own in rates if own))
        groups = [[0, 1]] if query.chart == "loss" else [[0]]
        figure = figures.overlay(
            [figures.grid_of(own, span, groups) for own in rows], span, [query.run, query.other]
        )
        result = self._result(one, other, query.tolerance)
        is_done = result.done()
        found = result.result().difference if is_done and not result.exception() else None
        marks = [(found.step, "first difference")] if found else []
        return OVERVIEW[query.chart].card(figures.marked(figure, marks), unit) | {
            "is_pending": not is_done
        }

    def _result(
        self, one: WatchedRun, other: WatchedRun, tolerance: float | None, may_renew: bool = False
    ) -> Future[Comparison]:
        key = one.id, other.id, tolerance
        with self._lock:
            known = self._diffs.get(key)
            if known is None or (may_renew and known.is_due_again(one, other)):
                known = self._diffs[key] = _DiffTask(one, other, tolerance, self._run_lock)
                if len(self._diffs) > MAX_CACHED:
                    del self._diffs[next(iter(self._diffs))]
            return known.result


def _in_words(result: Future[Comparison], tolerance: float | None) -> tuple[str, str, list[str]]:
    """The result as (level, title, details)."""
    if not wait([result], WAIT_SECONDS).done:
        return "pending", "Comparing…", []
    if error := result.exception():
        return "warning", str(error), []
    found = result.result()
    if found.difference is None:
        return "fine", wording.agreement(found.steps, tolerance, found.every), []
    title, *details = found.difference.message.split("\n")
    return "warning", title, details


def _attempt_ranges(watched: WatchedRun) -> list[AttemptRange]:
    snapshot = watched.now()
    return snapshot.cache.get("attempts", lambda: join_attempts(snapshot.run.table))


def _whole_span(*runs: WatchedRun) -> StepRange:
    ranges = [each for run in runs for each in _attempt_ranges(run)]
    if not ranges:
        raise NothingToShow("Neither run has a training step.")
    first = min(each.steps.start + each.shift for each in ranges)
    return StepRange(first, max(each.steps.stop - 1 + each.shift for each in ranges))


def _history(watched: WatchedRun, chart: str) -> SeriesValues:
    """A series over all of a run's attempts, without steps that a restart repeated."""
    parts = []
    for each in _attempt_ranges(watched):
        kept = StepRange(each.steps.start, each.steps.stop - 1)
        steps, values = series.within(watched.series_values(chart, each.attempt, []), kept)
        parts.append((steps + each.shift, values))
    return series.concatenate(parts)
