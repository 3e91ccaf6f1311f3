"""The JSON endpoints that the page calls for one run. Each takes the run and the parsed query."""

from __future__ import annotations

import time
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ...errors import Error
from ...events.field_types import Count, Name
from ...store.run import Run
from .. import cards
from ..analysis import story
from ..charts import figures, row_order
from ..charts.figures import Figure
from ..charts.grids import QUANTITIES, STATISTICS, UNITS, StepRange
from ..charts.series import SeriesValues
from ..console import printable, printable_line
from .watched_run import WatchedRun

Answer = dict[str, Any]
Chart = Literal["loss", "norm", "rate", "throughput", "phases"]
_Text = Annotated[str, Meta(max_length=20_000)]

MAX_LISTED = 30
MAX_LAYER_ROWS = 300
RANKS_PER_PAGE = 24
DEFAULT_COLLECTIONS = ("gradients", "local_gradients", "weights", "outputs")
FEW_STEPS = 10
"""Over more steps, the chart of phases leaves out the first, whose warm-up dwarfs the rest."""
SILENT_SECONDS = 90.0
"""A bus stores a tick every second, so one that has stored none for this long is gone."""
SERIES_OF_CHART: dict[Chart, str] = {
    "loss": "loss",
    "norm": "norm",
    "rate": "rate",
    "throughput": "timing",
    "phases": "timing",
}


class Query(Struct, frozen=True, kw_only=True, rename={"first": "from", "last": "to"}):
    """A request's query parameters, which msgspec validates. Each endpoint reads some of them."""

    run: _Text = ""
    attempt: Count | None = None
    first: Count | None = None
    last: Count | None = None
    chart: Chart = "loss"
    incident: Name = ""

    collection: Name = ""
    statistic: Literal["l2", "abs_mean", "mean", "std", "min", "max", "zeros"] = "l2"
    colours: Literal["", "change", "size"] = ""
    toggled: _Text = ""
    """The paths in the model's tree that the user has folded or unfolded, one on each line."""
    tensor: Name = ""
    ranks: Literal["", "band"] = ""

    quantity: Name = "work"
    search: Name = ""
    page: Count = 0

    other: _Text = ""
    tolerance: Annotated[float, Meta(ge=0, le=1e6)] | None = None


class NothingToShow(Exception):
    """A request has no answer. The page shows this message in its place."""


def _state_of(watched: WatchedRun) -> str:
    snapshot = watched.now()
    if snapshot.facts.finished:
        return "finished"
    is_heard = watched.has_bus or time.time() - snapshot.last_heard < SILENT_SECONDS
    return "running" if is_heard else "silent"


def span_of(watched: WatchedRun, query: Query) -> StepRange:
    """The steps to show: by default the latest attempt, or a finished run's worst incident's."""
    last_steps = watched.last_steps()
    if not last_steps:
        raise NothingToShow("No step has been seen yet.")
    attempt = query.attempt
    if attempt not in last_steps:
        incidents = watched.verdict().incidents if watched.now().facts.finished else []
        attempts = [each.lead.attempt for each in incidents if each.lead.attempt in last_steps]
        attempt = attempts[0] if attempts else max(last_steps)
    assert attempt is not None
    return narrowed(
        StepRange(watched.now().facts.attempts[attempt].first, last_steps[attempt], attempt), query
    )


def narrowed(whole: StepRange, query: Query) -> StepRange:
    """The part of `whole` that the user has zoomed to."""
    first = min(max(whole.first, query.first or 0), whole.last)
    last = whole.last if query.last is None else max(min(query.last, whole.last), first)
    return StepRange(first, last, whole.attempt)


def status(watched: WatchedRun, query: Query) -> Answer:
    """The verdict, incidents and progress. The page polls this to learn what to fetch again."""
    state, verdict, facts = _state_of(watched), watched.verdict(), watched.now().facts
    last_steps = watched.last_steps()
    whole = span_of(watched, Query(attempt=query.attempt)) if last_steps else None
    remarks = cards.remarks(watched.alerts(), verdict.incidents)
    return {
        "version": watched.version,
        "stored": watched.stored_version,
        "state": state,
        "verdict": verdict.state,
        "heading": cards.heading(verdict, is_running=state == "running")._asdict(),
        "incidents": [cards.incident_card(each) for each in verdict.incidents[:MAX_LISTED]],
        "remarks": [cards.alert_card(alert) for alert in remarks[-MAX_LISTED:]],
        "steps": facts.steps,
        "ranks": max((each.world for each in list(facts.attempts.values())), default=0),
        "began": watched.now().run.manifest.get("created"),
        "attempts": list(last_steps),
        "span": whole and whole._asdict(),
    }


def chart(watched: WatchedRun, query: Query) -> Answer:
    """One of the overview's charts, which follow a live run step by step."""
    span = span_of(watched, query)
    assert span.attempt is not None
    charts = watched.charts(watched.now(), span)
    rows = watched.series_values(SERIES_OF_CHART[query.chart], span.attempt, charts.line_ranks)
    unit = ""
    figure: Figure | None
    if query.chart == "loss":
        figure = charts.loss(rows)
    elif query.chart == "phases":
        unit = "mean ms"
        if span.last - span.first >= FEW_STEPS and len(rows[0]) and rows[0][0] >= span.first:
            rows, unit = (rows[0][1:], rows[1][1:]), f"{unit}, after the first step"
        figure = figures.phases_over_time(rows, span)
    else:
        if query.chart == "throughput":
            rows, unit = figures.throughput(rows)
        grid = figures.grid_of(rows, span, [[0]])
        figure = figures.curves(grid, span, [""], may_be_log=query.chart == "norm")
        unit = " ".join(filter(None, [_latest(rows, span), unit]))
    return {"figure": charts.with_incidents(figure), "aside": unit}


def account(watched: WatchedRun, query: Query) -> Answer:
    """Where the job's time went, and what was checked."""
    key = "account", watched.stored_version
    snapshot = watched.now()
    return snapshot.cache.get(
        key, lambda: cards.account_card(snapshot.run, snapshot.stored_facts, verbose=False)
    )


def incident(watched: WatchedRun, query: Query) -> Answer:
    """One incident, with the sections that `explain` prints."""
    snapshot, verdict = watched.now(), watched.verdict()
    incidents = verdict.incidents
    if not incidents:
        raise NothingToShow(f"{cards.sentence(verdict.no_incident)}.")
    try:
        chosen = story.choose(incidents, query.incident)
    except Error as error:
        raise NothingToShow(f"{cards.sentence(str(error))}.") from None
    key = "story", chosen.lead.id, len(chosen.alerts)
    _, *sections = snapshot.cache.get(key, lambda: story.tell(snapshot.run, chosen, incidents))
    told = [
        {"title": printable(title), "text": printable("\n".join(own))} for title, own in sections
    ]
    return cards.incident_card(chosen) | {"sections": told}


def layers(watched: WatchedRun, query: Query) -> Answer:
    """The heat map of a collection's tensors, with its rows as the model's tree."""
    snapshot, span = watched.now(), span_of(watched, query)
    reader = snapshot.reader
    choices = [
        query.collection,
        query.tensor.partition("/")[0],
        *DEFAULT_COLLECTIONS,
        *reader.collections,
    ]
    collection = next((each for each in choices if each in reader.collections), "")
    names = reader.names_in(collection)
    rows = row_order.tree_rows(names, query.toggled.split("\n"), query.search)
    shown = rows[:MAX_LAYER_ROWS]
    charts, members = watched.charts(snapshot, span), [row.members for row in shown]
    figure = charts.layer_map(collection, query.statistic, members, query.colours == "change")
    return {
        "collections": reader.collections,
        "collection": collection,
        "statistics": STATISTICS,
        "rows": [
            {**row._asdict(), "label": printable_line(row.label), "members": len(row.members)}
            for row in shown
        ],
        "more": len(rows) - len(shown),
        "figure": charts.with_incidents(figure),
    }


def tensor(watched: WatchedRun, query: Query) -> Answer:
    """One tensor's statistic over time, by rank."""
    charts = watched.charts(watched.now(), span_of(watched, query))
    if query.tensor not in charts.reader.names:
        raise NothingToShow("Nothing is stored of that tensor.")
    figure = charts.tensor(query.tensor, query.statistic, as_band=query.ranks == "band")
    return {
        "title": printable_line(query.tensor),
        "aside": STATISTICS[query.statistic],
        "figure": charts.with_incidents(figure),
    }


def quantity(watched: WatchedRun, query: Query) -> Answer:
    """One per-rank measurement over time, such as a phase's duration."""
    charts = watched.charts(watched.now(), span_of(watched, query))
    figure = charts.quantity(_checked_quantity(query))
    return {
        "title": cards.sentence(QUANTITIES[query.quantity]),
        "aside": UNITS.get(query.quantity, ""),
        "figure": charts.with_incidents(figure),
    }


def ranks(watched: WatchedRun, query: Query) -> Answer:
    """One page of the heat map of ranks, with a last row for all ranks on later pages."""
    snapshot, span = watched.now(), span_of(watched, query)
    charts = watched.charts(snapshot, span)
    hosts = snapshot.cache.get(("hosts", span.attempt), lambda: _hosts(snapshot.run, span.attempt))
    order = charts.rank_order(_checked_quantity(query), hosts, charts.blamed)
    wanted, blamed = query.search.strip().casefold(), charts.blamed
    found = [
        rank
        for rank in order
        if rank < charts.world and (wanted == str(rank) or wanted in hosts.get(rank, "").casefold())
    ]
    pages = max((len(found) - 1) // RANKS_PER_PAGE + 1, 1)
    page = min(query.page, pages - 1)
    shown = found[page * RANKS_PER_PAGE :][:RANKS_PER_PAGE]
    rest = found[(page + 1) * RANKS_PER_PAGE :]
    rows = [[rank] for rank in shown] + [rest] * bool(rest)
    figure = charts.rank_map(query.quantity, rows, relative=query.colours != "size")
    return {
        "quantities": QUANTITIES,
        "unit": UNITS.get(query.quantity, ""),
        "rows": [
            {"rank": rank, "host": printable_line(hosts.get(rank, "")), "is_blamed": rank in blamed}
            for rank in shown
        ],
        "more": len(rest),
        "page": page,
        "pages": pages,
        "figure": charts.with_incidents(figure),
    }


def _checked_quantity(query: Query) -> str:
    if query.quantity not in QUANTITIES:
        raise NothingToShow(f"Choose one of {', '.join(QUANTITIES)}.")
    return query.quantity


def _hosts(run: Run, attempt: int | None) -> dict[int, str]:
    joins = (event for event in run.events("join") if event.attempt == attempt)
    return {event.rank or 0: str(event.data.get("host", "")) for event in joins}


def _latest(rows: SeriesValues, span: StepRange) -> str:
    steps, values = rows
    inside = values[steps <= span.last]
    if not len(inside):
        return ""
    value = inside[-1, 0]
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}".replace("nan", "not finite")
