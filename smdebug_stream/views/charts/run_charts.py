"""The charts of one run over a range of steps. The page and the report both show these."""

from __future__ import annotations

import functools
import math
import re
import textwrap
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...events.ranks import from_label, in_words
from ...events.records import Alert
from ...events.rows import Array
from ...store.run import Run, with_steps_of
from ..triage.harm import is_a_return, onset
from ..wording import sentence
from . import figures, row_order, series
from .figures import Figure
from .grids import LOSS, QUANTITIES, STATISTICS, UNITS, Grid, GridReader, StepRange
from .series import SeriesValues

T = TypeVar("T")
ChartCard = dict[str, Any]
"""A chart's `title`, `aside` (a subtitle) and `figure`, or else a `message` on why it has none."""

MAX_CACHED = 12
MAX_LAYER_ROWS = 300
RANKS_PER_PAGE = 24
FEW_STEPS = 10
"""Over more steps, the chart of phases leaves out the first, whose warm-up dwarfs the rest."""
NOTHING_STORED = "Nothing is stored of it in these steps."


class ChartText(NamedTuple):
    """A chart's title, and what is shown in its place if there is nothing to draw."""

    title: str
    if_empty: str = NOTHING_STORED

    def card(self, figure: Figure | None, aside: str = "") -> ChartCard:
        message = "" if figure else self.if_empty
        return {"title": self.title, "aside": aside, "figure": figure, "message": message}


OVERVIEW = {
    "loss": ChartText("Loss by rank", "No loss was recorded."),
    "norm": ChartText("Gradient norm", "No gradients were recorded."),
    "rate": ChartText("Learning rate", "The training loop doesn't show it."),
    "throughput": ChartText("Throughput", "No step times were recorded."),
    "phases": ChartText("A step's time", "No phases were recorded."),
}


class ResultCache:
    """A small LRU cache. Threads that ask for the same key wait for one computation."""

    def __init__(self) -> None:
        self._entry: Any = functools.lru_cache(MAX_CACHED)(lambda key: (threading.Lock(), []))

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        lock, result = self._entry(key)
        with lock:
            if not result:
                result.append(compute())
        return result[0]

    def clear(self) -> None:
        self._entry.cache_clear()


def is_in(run: Run, alert: Alert) -> bool:
    """Whether an alert's step is one of the role that the run is read for."""
    return with_steps_of(run, alert.role).role == run.role


def blamed_ranks(leads: Iterable[Alert]) -> list[int]:
    return list(dict.fromkeys(rank for lead in leads for rank in lead.ranks))


class RunCharts:
    """Reads and draws a run's charts for the steps in `span`, and marks its incidents in them.

    `leads` has the lead alert of each incident in the span's attempt, and `world` is that
    attempt's number of ranks. `cache` keeps what was read, and must serve this reader alone.
    The steps that `--roll-back` has undone are shaded, as its `alerts` give them. The ranks that
    the user has `picked` get the lines.
    """

    def __init__(
        self,
        reader: GridReader,
        span: StepRange,
        world: int,
        leads: Sequence[Alert],
        cache: ResultCache,
        alerts: Iterable[Alert] = (),
        picked: Sequence[int] = (),
    ) -> None:
        self.reader = reader
        self.span = span
        self.world = world
        self.blamed = blamed_ranks(each for each in leads if each.role == (reader.run.role or ""))
        self.line_ranks = figures.ranks_with_lines(world, self.blamed, picked)
        self._marks = [
            (onset(each), f"{each.rule} began") for each in leads if onset(each) < each.step
        ]
        self._marks += [(lead.step, lead.rule) for lead in leads]
        self._undone = [
            (alert.evidence["snapshot"], alert.evidence["last_step"])
            for alert in alerts
            if is_a_return(alert) and span.attempt in (None, alert.attempt)
        ]
        self._cache = cache

    def overview(self, name: str, values: SeriesValues) -> ChartCard:
        """One of the `OVERVIEW` charts, from the values of its series in `series.by_chart`."""
        span, aside = self.span, ""
        if name == "loss":
            groups = [*([index] for index in range(len(self.line_ranks))), [-2, -1]]
            grid = figures.grid_of(values, span, groups)
            figure = self._lines(grid, self.line_ranks, LOSS)
        elif name == "phases":
            steps, aside = values[0], "mean ms"
            if span.last - span.first >= FEW_STEPS and len(steps) and steps[0] >= span.first:
                values, aside = (steps[1:], values[1][1:]), "mean ms, after the first step"
            figure = figures.phases_over_time(values, span)
        else:
            if name == "throughput":
                values, aside = figures.throughput(values)
            grid = figures.grid_of(values, span, [[0]])
            figure = figures.curves(grid, span, [""], may_be_log=name == "norm")
            aside = (
                f"{_in_short(series.within(values, span), name == 'throughput')} {aside}".strip()
            )
        return self._card(OVERVIEW[name], figure, aside)

    def stored_overview(self, attempts: Sequence[int]) -> list[ChartCard]:
        """All `OVERVIEW` charts, with several attempts drawn over one another.

        Each attempt is read apart, so that a repeated step doesn't hide what happened in the first.
        """

        @functools.cache
        def read(source: series.StepSeries) -> SeriesValues:
            spans = [self.span._replace(attempt=attempt) for attempt in attempts]
            return series.concatenate([c for span in spans for c in source.read(self.reader, span)])

        sources = series.by_chart(self.line_ranks)
        return [self.overview(name, read(source)) for name, source in sources.items()]

    def tensor(self, name: str, statistic: str, as_band: bool) -> ChartCard:
        """One tensor's statistic by rank. With `as_band`, no rank gets a line of its own."""
        line_ranks = [] if as_band else self.line_ranks
        row_of_rank = np.full(self.reader.world, len(line_ranks))
        row_of_rank[line_ranks] = range(len(line_ranks))
        grid = self._cache.get(
            ("tensor", self.span, name, statistic, *line_ranks),
            lambda: self.reader.tensor_by_rank(
                self.span, name, statistic, figures.MAX_POINTS, row_of_rank
            ),
        )
        figure = self._lines(grid, line_ranks, name)
        return self._card(ChartText(name), figure, STATISTICS[statistic])

    def quantity(self, quantity: str) -> ChartCard:
        """A per-rank measurement, such as a phase's time: the blamed ranks beside the others."""
        whole = self._by_rank(quantity)
        others = np.setdiff1d(np.arange(len(whole.high)), self.line_ranks)
        grid = whole.grouped([*([rank] for rank in self.line_ranks), others])
        figure = self._lines(grid, self.line_ranks, LOSS)
        text = ChartText(sentence(QUANTITIES[quantity]))
        return self._card(text, figure, UNITS.get(quantity, ""))

    def rank_map(
        self, quantity: str, relative: bool = True, search: str = "", page: int = 0
    ) -> ChartCard:
        """One page of the heat map of ranks, with a last row for all ranks on later pages.

        With `relative`, its colours show the difference from the median rank.
        """
        whole, unit = self._by_rank(quantity), UNITS.get(quantity, "")
        hosts = self.hosts()
        median, order = self._cache.get(
            ("rank order", self.span, quantity, *self.blamed),
            lambda: (
                row_order.median_of_ranks(whole),
                row_order.outliers_first(whole, hosts, self.blamed),
            ),
        )
        wanted = search.strip().casefold()
        numbered = {rank for rank in ranks_in(wanted) if rank < self.world}
        found = [
            rank
            for rank in order
            if rank < self.world
            and (rank in numbered if numbered else wanted in hosts.get(rank, "").casefold())
        ]
        pages = max(math.ceil(len(found) / RANKS_PER_PAGE), 1)
        page = min(page, pages - 1)
        end = (page + 1) * RANKS_PER_PAGE
        shown, rest = found[end - RANKS_PER_PAGE : end], found[end:]
        grid = whole.grouped([[rank] for rank in shown] + [rest] * bool(rest))
        centre = median if relative else None
        figure = figures.heat_map(grid, self.span, grid.furthest_from(median), centre, unit)
        if_empty = NOTHING_STORED if shown else "No host or rank is called that."
        text = ChartText(sentence(QUANTITIES[quantity]), if_empty)
        legend = "Blamed and odd ranks come first, with their hosts. A cell has its oddest step."
        if relative and quantity == "sync":
            legend += " A blue rank waits less, because the others wait for it."
        return self._card(text, figure, "against the median rank" * relative) | {
            "rows": [
                {"rank": rank, "host": hosts.get(rank, ""), "is_blamed": rank in self.blamed}
                for rank in shown
            ],
            "more": len(rest),
            "page": page,
            "pages": pages,
            "legend": f"{legend} In {unit}." if unit else legend,
        }

    def layer_map(
        self,
        collection: str,
        statistic: str = "l2",
        relative: bool = False,
        search: str = "",
        toggled: Collection[str] = (),
    ) -> ChartCard:
        """The heat map of a collection's tensors. Its rows are the model's tree.

        With `relative`, its colours show the difference from each row's median.
        """
        names = self.reader.names_in(collection)
        whole = self._cache.get(
            ("layers", self.span, collection, statistic),
            lambda: self.reader.by_tensor(self.span, names, statistic, figures.MAX_COLUMNS),
        )
        rows = row_order.tree_rows(names, toggled, search)
        shown = rows[:MAX_LAYER_ROWS]
        rest = [index for row in rows[MAX_LAYER_ROWS:] for index in row.members]
        grid = whole.grouped([row.shown for row in shown] + [rest] * bool(rest))
        for place, row in enumerate(shown):
            if row.is_open is False:  # folding must not hide where a NaN began
                grid.non_finite[place] = whole.non_finite[row.members].any(axis=0)
        values, centre, unit = grid.furthest_from(0.0), None, ""
        if relative:
            values, centre, unit = _percent_from_median(values), np.zeros(1), "% from its median"
        figure = figures.heat_map(grid, self.span, values, centre, unit)
        if_empty = "No layer has that in its name." if search else NOTHING_STORED
        text = ChartText(f"{sentence(collection.replace('_', ' '))} by layer", if_empty)
        legend = "A cell has the largest size among its steps and ranks. Red is not finite."
        legend += " A layer that is read in rotation keeps its last value."
        if collection == "routing":
            text = ChartText("Tokens for each expert", if_empty)
            legend = "A cell has the most tokens that one rank gave the expert in one step."
        return self._card(text, figure, STATISTICS[statistic] * (collection != "routing")) | {
            "rows": [row._asdict() | {"members": len(row.members), "shown": None} for row in shown],
            "more": len(rows) - len(shown),
            "legend": legend,
        }

    def _lines(self, grid: Grid, line_ranks: Sequence[int], tensor: str) -> Figure | None:
        """A chart by rank, whose legend names the ranks on which `tensor` first is not finite."""
        broken, starts = "not finite", grid.bins.starts[grid.non_finite.any(axis=0)]
        if len(starts):
            last = min(int(starts[0]) + grid.bins.width - 1, self.span.last)
            its_bin = self.span._replace(first=int(starts[0]), last=last)
            if first := self.reader.first_non_finite(its_bin, tensor):
                broken += f" from step {first[0]:,}, on {textwrap.shorten(in_words(first[1]), 30)}"
        return figures.by_rank(grid, self.span, line_ranks, self.blamed, broken)

    def _card(self, text: ChartText, figure: Figure | None, aside: str) -> ChartCard:
        return text.card(figures.marked(figure, self._marks, self._undone), aside)

    def hosts(self) -> dict[int, str]:
        return self._cache.get(("hosts", self.span.attempt), self._read_hosts)

    def _read_hosts(self) -> dict[int, str]:
        return {
            event.rank or 0: str(event.data.get("host", ""))
            for event in self.reader.run.events("join")
            if self.span.attempt in (None, event.attempt)
        }

    def _by_rank(self, quantity: str) -> Grid:
        return self._cache.get(
            (quantity, self.span),
            lambda: self.reader.by_rank(self.span, quantity, figures.MAX_COLUMNS),
        )


def ranks_in(text: str) -> tuple[int, ...]:
    """The ranks in a text such as "3", "rank 3" or "ranks 0-3, 8". None, if it is not of these."""
    label = re.sub(r"^ranks?", "", re.sub(r"(?<=\d)\s+(?=\d)", ",", text.lower()).replace(" ", ""))
    try:
        return from_label(label)
    except ValueError:
        return ()


def _in_short(values: SeriesValues, as_median: bool) -> str:
    """A series' median or its last value, with the word that says which."""
    steps, rows = values
    if not len(steps):
        return ""
    value = np.median(rows[:, 0]) if as_median else rows[-1, 0]
    number = f"{value:,.0f}" if value >= 1000 else f"{value:.4g}".replace("nan", "not finite")
    return f"median: {number}" if as_median else f"{number} at step {steps[-1]:,}"


def _percent_from_median(values: Array) -> Array:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # a row may be empty
        median = np.nanmedian(values, axis=1, keepdims=True)
        return np.asarray(100 * (values - median) / np.where(median == 0, 1, np.abs(median)))
