"""The endpoints that the page calls for one run. Each takes the run and the parsed query.

An answer is plain data. The server adds its HTML, from the macro of the same name in `parts.html`.
"""

from __future__ import annotations

import time
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from msgspec import Meta, Struct

from ...errors import Error
from ...events.field_types import Count, Name
from ...events.records import Alert
from .. import cards
from ..analysis import explanation
from ..analysis.verdict import Incident, Verdict
from ..charts import figures
from ..charts.grids import LOSS, QUANTITIES, STATISTICS, StepRange
from ..charts.run_charts import RunCharts
from ..wording import sentence
from .watched_run import WatchedRun

Answer = dict[str, Any]
_Text = Annotated[str, Meta(max_length=20_000)]

DEFAULT_COLLECTIONS = ("gradients", "local_gradients", "weights", "outputs")
STEPS_BEFORE_AN_INCIDENT, STEPS_AFTER_AN_INCIDENT = 40, 10
SILENT_SECONDS = 90.0
"""A bus stores a tick every second, so one that has stored none for this long is gone."""


class Query(Struct, frozen=True, kw_only=True, rename={"first": "from", "last": "to"}):
    """A request's query parameters, which msgspec validates. Each endpoint reads some of them."""

    run: _Text = ""
    attempt: Count | None = None
    first: Count | None = None
    last: Count | None = None
    chart: Literal["loss", "norm", "rate", "throughput", "phases"] = "loss"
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
    return {
        "version": watched.version,
        "stored": watched.stored_version,
        "state": state,
        "verdict": verdict.state,
        "heading": cards.heading(verdict, is_running=state == "running")._asdict(),
        "incidents": [
            cards.incident_card(each) | {"link": _link_to_incident(each.lead, query)}
            for each in verdict.incidents[: cards.MAX_LISTED]
        ],
        "remarks": cards.remark_cards(watched.alerts(), verdict.incidents),
        "steps": facts.steps,
        "ranks": max((each.world for each in list(facts.attempts.values())), default=0),
        "began": watched.now().run.manifest.get("created"),
        "attempts": list(last_steps),
        "span": whole and whole._asdict(),
    }


def chart(watched: WatchedRun, query: Query) -> Answer:
    """One of the overview's charts, which follow a live run step by step."""
    charts = _charts(watched, query)
    assert charts.span.attempt is not None
    values = watched.series_values(query.chart, charts.span.attempt, charts.line_ranks)
    return charts.overview(query.chart, values)


def time_and_checks(watched: WatchedRun, query: Query) -> Answer:
    """Where the job's time went, and what was checked."""
    key = "time", watched.stored_version
    snapshot = watched.now()
    return snapshot.cache.get(
        key, lambda: cards.time_and_checks(snapshot.run, snapshot.stored_facts, verbose=False)
    )


def incident(watched: WatchedRun, query: Query) -> Answer:
    """One incident, with the sections that `explain` prints, and links to the heat maps."""
    snapshot, verdict = watched.now(), watched.verdict()
    chosen = _chosen_incident(verdict, query)
    lead = chosen.lead
    key = "explained", lead.id, len(chosen.alerts), chosen.title
    card = snapshot.cache.get(
        key, lambda: cards.explained_card(snapshot.run, chosen, verdict.incidents)
    )
    links = {"See it among the layers": _link(query, view="layers", tensor=lead.tensor)}
    links = links if lead.tensor else {}
    quantity = "loss" if lead.tensor else _quantity_at_fault(lead)
    links["See all ranks"] = _link(query, view="ranks", quantity=quantity)
    return card | {"links": links}


def culprit(watched: WatchedRun, query: Query) -> Answer:
    """The chart of an incident's blamed rank beside the others: its tensor, memory or time."""
    lead = _chosen_incident(watched.verdict(), query).lead
    if lead.tensor and lead.tensor != LOSS:
        return _tensor_chart(_charts(watched, query), lead.tensor, query)
    return _charts(watched, query).quantity(_quantity_at_fault(lead))


def tensor(watched: WatchedRun, query: Query) -> Answer:
    """One tensor's statistic over time, by rank."""
    return _tensor_chart(_charts(watched, query), query.tensor, query)


def layers(watched: WatchedRun, query: Query) -> Answer:
    """The heat map of a collection's tensors, and the choices for its menus."""
    charts = _charts(watched, query)
    stored = charts.reader.collections
    choices = [query.collection, query.tensor.partition("/")[0], *DEFAULT_COLLECTIONS, *stored]
    collection = next((each for each in choices if each in stored), "")
    card = charts.layer_map(
        collection,
        query.statistic,
        relative=query.colours == "change",
        search=query.search,
        toggled=query.toggled.split("\n"),
    )
    return card | {"collections": stored, "collection": collection, "statistics": STATISTICS}


def ranks(watched: WatchedRun, query: Query) -> Answer:
    """One page of the heat map of ranks, and the choices for its menu."""
    if query.quantity not in QUANTITIES:
        raise NothingToShow(f"Choose one of {', '.join(QUANTITIES)}.")
    card = _charts(watched, query).rank_map(
        query.quantity, relative=query.colours != "size", search=query.search, page=query.page
    )
    return card | {"quantities": QUANTITIES}


def _charts(watched: WatchedRun, query: Query) -> RunCharts:
    return watched.charts(span_of(watched, query))


def _tensor_chart(charts: RunCharts, name: str, query: Query) -> Answer:
    if name not in charts.reader.names:
        raise NothingToShow("Nothing is stored of that tensor.")
    card = charts.tensor(name, query.statistic, as_band=query.ranks == "band")
    return card | {"has_all_lines": charts.world <= figures.MAX_LINES}


def _chosen_incident(verdict: Verdict, query: Query) -> Incident:
    if not verdict.incidents:
        raise NothingToShow(f"{sentence(verdict.no_incident)}.")
    try:
        return explanation.find_incident(verdict.incidents, query.incident)
    except Error as error:
        raise NothingToShow(f"{sentence(str(error))}.") from None


def _quantity_at_fault(lead: Alert) -> str:
    if lead.rule == "memory_growth":
        return "memory"
    return str(lead.phase) if lead.phase in QUANTITIES and not lead.tensor else "work"


def _link_to_incident(lead: Alert, query: Query) -> str:
    first, last = max(lead.step - STEPS_BEFORE_AN_INCIDENT, 0), lead.step + STEPS_AFTER_AN_INCIDENT
    around = Query(run=query.run, attempt=lead.attempt, first=first, last=last)
    return _link(around, view="incident", incident=lead.incident)


def _link(query: Query, view: str, **more: Any) -> str:
    """A link to another view of the query's run and steps."""
    steps = {"attempt": query.attempt, "from": query.first, "to": query.last}
    fields = {"view": view, "run": query.run, **steps, **more}
    given = {name: value for name, value in fields.items() if value is not None}
    return f"#{urlencode(given, errors='backslashreplace')}"
