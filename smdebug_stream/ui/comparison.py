"""The answers for two runs side by side. Steps are numbered as `diff` numbers them."""

from __future__ import annotations

import threading
from concurrent.futures import Future, wait

from ..errors import Error
from ..follow.diff import Comparison, diff
from ..store.attempts import Stretch, line_up
from ..views import cards, figures, tracks, wording
from ..views.binning import Span
from ..views.console import printable
from ..views.tracks import Rows
from .questions import Question, Unanswerable
from .run_views import TRACK_OF, Answer, narrowed
from .watched import Watched

PATIENCE_SECONDS = 0.5
"""After this the page is told to ask again."""
MOST_KEPT = 32


class Comparisons:
    """Equal runs are read to their ends, so this is done beside the requests, one at a time."""

    def __init__(self) -> None:
        self._results: dict[object, Future[Comparison]] = {}
        self._lock = threading.Lock()
        self._turn = threading.Lock()

    def difference(self, one: Watched, other: Watched, asked: Question) -> Answer:
        result = self._result(one, other, asked.tolerance)
        span = _whole_span(one, other)._asdict()
        if not wait([result], PATIENCE_SECONDS).done:
            return {"span": span, "level": "pending", "title": "Comparing…", "details": []}
        if error := result.exception():
            text = cards.sentence(printable(str(error)))
            return {"span": span, "level": "warning", "title": text, "details": []}
        found = result.result()
        if found.difference is None:
            title = cards.sentence(wording.agreement(found.steps, asked.tolerance))
            return {"span": span, "level": "fine", "title": title, "details": []}
        title, *details = printable(found.difference.message).split("\n")
        return {
            "span": span,
            "level": "warning",
            "title": cards.sentence(title),
            "details": details,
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

    def _result(self, one: Watched, other: Watched, tolerance: float | None) -> Future[Comparison]:
        moments = one.now(), other.now()
        key = one.location, other.location, tolerance, *(each.facts.finished for each in moments)

        def work(result: Future[Comparison]) -> None:
            try:
                with self._turn:
                    found = diff(*(each.run for each in moments), tolerance=tolerance)
                if found.same and any(each.run.damage.files for each in moments):
                    raise Error("one of the runs is damaged, so it can't be told")
                result.set_result(found)
            except Exception as error:
                result.set_exception(error)

        with self._lock:
            if key not in self._results:
                self._results[key] = Future()
                threading.Thread(target=work, args=(self._results[key],), daemon=True).start()
                if len(self._results) > MOST_KEPT:
                    del self._results[next(iter(self._results))]
            return self._results[key]


def _stretches(watched: Watched) -> list[Stretch]:
    moment = watched.now()
    return moment.once("stretches", lambda: line_up(moment.run.table))


def _whole_span(*runs: Watched) -> Span:
    stretches = [each for run in runs for each in _stretches(run)]
    if not stretches:
        raise Unanswerable("Neither run has a training step.")
    first = min(each.steps.start + each.shift for each in stretches)
    return Span(first, max(each.steps.stop - 1 + each.shift for each in stretches))


def _history(watched: Watched, track: str) -> Rows:
    parts = []
    for each in _stretches(watched):
        kept = Span(each.steps.start, each.steps.stop - 1)
        steps, values = tracks.within(watched.track(track, each.attempt, []), kept)
        parts.append((steps + each.shift, values))
    return tracks.joined(parts)
