"""The answers for the heat maps, of layers and of ranks, and for one tensor over time."""

from __future__ import annotations

import warnings

import numpy as np

from ...events.rows import Array
from ..analysis import cards
from ..charts import figures, model_tree, rank_order
from ..charts.binning import Grid, StepRange
from ..charts.grids import QUANTITIES, STATISTICS, UNITS
from ..console import printable_line
from .moment import RunSnapshot
from .questions import Question, Unanswerable
from .run_views import Answer, marks_of, span_of
from .watched import Watched

MAX_LAYER_ROWS = 300
RANKS_A_PAGE = 24
FIRST_CHOICES = ("gradients", "local_gradients", "weights", "outputs")


def layers(watched: Watched, asked: Question) -> Answer:
    moment, span = watched.now(), span_of(watched, asked)
    readings = moment.readings
    choices = [
        asked.collection,
        asked.tensor.partition("/")[0],
        *FIRST_CHOICES,
        *readings.collections,
    ]
    collection = next((each for each in choices if each in readings.collections), "")
    names = readings.names_in(collection)
    rows = model_tree.rows(names, asked.toggled.split("\n"), asked.search)
    shown = rows[:MAX_LAYER_ROWS]
    whole = moment.once(
        ("layers", span, collection, asked.statistic),
        lambda: readings.by_tensor(span, names, asked.statistic, figures.MAX_COLUMNS),
    )
    grid = whole.grouped([row.members for row in shown])
    values = grid.furthest_from(0.0)
    figure = figures.heat(grid, span, values, None, "")
    if asked.colours == "change":
        figure = figures.heat(grid, span, _change(grid), np.zeros(1), "% from its median")
    return {
        "collections": readings.collections,
        "collection": collection,
        "statistics": STATISTICS,
        "rows": [
            {**row._asdict(), "label": printable_line(row.label), "members": len(row.members)}
            for row in shown
        ],
        "more": len(rows) - len(shown),
        "figure": figures.marked(figure, marks_of(watched, span)),
    }


def tensor(watched: Watched, asked: Question) -> Answer:
    moment, span = watched.now(), span_of(watched, asked)
    assert span.attempt is not None
    if asked.tensor not in moment.readings.names:
        raise Unanswerable("Nothing is stored of that tensor.")
    lined = [] if asked.ranks == "band" else watched.lined(span.attempt)
    row_of_rank = np.full(moment.readings.world, len(lined))
    row_of_rank[lined] = range(len(lined))
    grid = moment.once(
        ("tensor", span, asked.tensor, asked.statistic, *lined),
        lambda: moment.readings.tensor_by_rank(
            span, asked.tensor, asked.statistic, figures.MAX_POINTS, row_of_rank
        ),
    )
    figure = figures.by_rank(grid, span, lined, watched.blamed(span.attempt))
    return {
        "title": printable_line(asked.tensor),
        "aside": STATISTICS[asked.statistic],
        "figure": figures.marked(figure, marks_of(watched, span)),
    }


def quantity(watched: Watched, asked: Question) -> Answer:
    """Such as a phase's time: the blamed ranks' beside the others'."""
    moment, span = watched.now(), span_of(watched, asked)
    assert span.attempt is not None
    whole, lined = _by_rank(moment, span, asked.quantity), watched.lined(span.attempt)
    others = np.setdiff1d(np.arange(len(whole.high)), lined)
    grid = whole.grouped([*([rank] for rank in lined), others])
    figure = figures.by_rank(grid, span, lined, watched.blamed(span.attempt))
    return {
        "title": cards.sentence(QUANTITIES[asked.quantity]),
        "aside": UNITS.get(asked.quantity, ""),
        "figure": figures.marked(figure, marks_of(watched, span)),
    }


def ranks(watched: Watched, asked: Question) -> Answer:
    moment, span = watched.now(), span_of(watched, asked)
    assert span.attempt is not None
    blamed = watched.blamed(span.attempt)
    hosts = moment.once(("hosts", span.attempt), lambda: _hosts(moment, span.attempt))

    def read() -> tuple[Grid, Array, list[int]]:
        grid = _by_rank(moment, span, asked.quantity)
        return grid, rank_order.usual(grid), rank_order.outliers_first(grid, hosts, blamed)

    whole, usual, order = moment.once(("ranks", span, asked.quantity, *blamed), read)
    wanted, world = asked.search.strip().casefold(), moment.facts.attempts[span.attempt].world
    found = [
        rank
        for rank in order
        if rank < world and (wanted == str(rank) or wanted in hosts.get(rank, "").casefold())
    ]
    pages = max((len(found) - 1) // RANKS_A_PAGE + 1, 1)
    page = min(asked.page, pages - 1)
    shown = found[page * RANKS_A_PAGE :][:RANKS_A_PAGE]
    rest = found[(page + 1) * RANKS_A_PAGE :]
    grid = whole.grouped([[rank] for rank in shown] + [rest] * bool(rest))
    reference = None if asked.colours == "size" else usual
    unit = UNITS.get(asked.quantity, "")
    figure = figures.heat(grid, span, grid.furthest_from(usual), reference, unit)
    return {
        "quantities": QUANTITIES,
        "unit": unit,
        "rows": [
            {"rank": rank, "host": printable_line(hosts.get(rank, "")), "is_blamed": rank in blamed}
            for rank in shown
        ],
        "more": len(rest),
        "page": page,
        "pages": pages,
        "figure": figures.marked(figure, marks_of(watched, span)),
    }


def _by_rank(moment: RunSnapshot, span: StepRange, quantity: str) -> Grid:
    if quantity not in QUANTITIES:
        raise Unanswerable(f"Choose one of {', '.join(QUANTITIES)}.")
    read = moment.readings.by_rank
    return moment.once((quantity, span), lambda: read(span, quantity, figures.MAX_COLUMNS))


def _hosts(moment: RunSnapshot, attempt: int | None) -> dict[int, str]:
    joins = (event for event in moment.run.events("join") if event.attempt == attempt)
    return {event.rank or 0: str(event.data.get("host", "")) for event in joins}


def _change(grid: Grid) -> Array:
    """In percent of each row's median."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # a row may be empty
        values = grid.furthest_from(0.0)
        median = np.nanmedian(values, axis=1, keepdims=True)
        return np.asarray(100 * (values - median) / np.where(median == 0, 1, np.abs(median)))
