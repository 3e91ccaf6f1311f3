"""The endpoints that the page calls for one run. Each takes the run and the parsed query.

An answer is plain data. The server adds its HTML, from the macro of the same name in `parts.html`.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

import msgspec
from msgspec import Meta, Struct

from ...errors import Error
from ...events.field_types import Count, Name
from ...events.records import Alert
from .. import cards
from ..analysis import explanation
from ..analysis.verdict import Incident, Verdict
from ..charts import figures
from ..charts.grids import LOSS, QUANTITIES, STATISTICS, StepRange
from ..charts.run_charts import RunCharts, ranks_in
from ..triage.harm import onset
from ..wording import sentence
from .watched_run import WatchedRun

Answer = dict[str, Any]
_Text = Annotated[str, Meta(max_length=20_000)]

DEFAULT_COLLECTIONS = ("gradients", "local_gradients", "weights", "outputs")
STEPS_BEFORE_AN_INCIDENT, STEPS_AFTER_AN_INCIDENT = 40, 10
METRICS_SHOWN = 6
_TELLING_METRIC = re.compile("reward|entropy|(?<![a-z])kl(?![a-z])", re.IGNORECASE)
SILENT_SECONDS = 90.0
"""A bus stores a tick every second, so one that has stored none for this long is gone."""


class Query(
    Struct, frozen=True, kw_only=True, omit_defaults=True, rename={"first": "from", "last": "to"}
):
    """The page's address, which is its whole state. Each endpoint reads some of the fields."""

    run: _Text = ""
    role: Name = ""
    attempt: Count | None = None
    first: Count | None = None
    last: Count | None = None
    rank: Annotated[str, Meta(max_length=200)] = ""
    """The ranks that get a line of their own, such as "3" or "3, 16-19"."""
    metric: Name = ""
    incident: Name = ""

    collection: Name = ""
    statistic: Literal["l2", "abs_mean", "mean", "std", "min", "max", "zeros"] = "l2"
    colours: Literal["", "change"] = ""
    search: Name = ""
    toggled: _Text = ""
    """The paths in the model's tree that the user has folded or unfolded, one on each line."""
    tensor: Name = ""
    ranks: Literal["", "band"] = ""

    quantity: Name = "work"
    scale: Literal["", "size"] = ""
    host: Name = ""
    page: Count = 0

    other: _Text = ""
    tolerance: Annotated[float, Meta(ge=0, le=1e6)] | None = None

    chart: Literal["loss", "norm", "rate", "throughput", "phases"] = "loss"
    number: Count = 0
    """These two are not in the address. They tell a view's panels apart."""


_A_COUNT = "a whole number, 0 or more"
_EXPECTED = dict.fromkeys(("from", "to", "attempt", "page"), _A_COUNT) | {
    "tolerance": "a number from 0 to 1,000,000",
    "rank": "a list of ranks such as 3, 16-19",
}


def parse(fields: Mapping[str, str]) -> tuple[Query, list[str]]:
    """The query without its invalid fields, and a sentence on each of those."""
    valid, ignored = {}, []
    for name, value in fields.items():
        try:
            one = msgspec.convert({name: value}, Query, strict=False)
            is_valid = one.quantity in QUANTITIES and bool(ranks_in(one.rank) or not one.rank)
        except msgspec.ValidationError:
            is_valid = False
        if is_valid:
            valid[name] = value
        else:
            expected = _EXPECTED.get(name, "one of the choices")
            ignored.append(f"`{name}={value:.40}` is ignored: it must be {expected}.")
    return msgspec.convert(valid, Query, strict=False), ignored


class NothingToShow(Error):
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
    reader, metrics = watched.now().reader, _metrics(watched, query)
    has = {"metrics": "scalars" in reader.collections, "experts": "routing" in reader.collections}
    has |= {f"metric{number}": number < len(metrics) for number in range(METRICS_SHOWN)}
    return {
        "version": watched.version,
        "stored": watched.stored_version,
        "state": state,
        "verdict": verdict.state,
        "heading": cards.heading(verdict, is_running=state == "running")._asdict(),
        "incidents": [
            cards.incident_card(each) | {"link": _link_to_incident(watched, each.lead, query)}
            for each in verdict.incidents[: cards.MAX_LISTED]
        ],
        "remarks": cards.remark_cards(watched.alerts(), verdict.incidents),
        "steps": facts.steps,
        "ranks": max((each.world for each in list(facts.attempts.values())), default=0),
        "began": watched.now().run.manifest.get("created"),
        "attempts": list(last_steps),
        "role": watched.role,
        "roles": watched.now().roles,
        "has": has if whole else {},
        "metrics": len(metrics),
        "has_more_metrics": len(metrics) > METRICS_SHOWN,
        "span": whole and whole._asdict(),
    }


def chart(watched: WatchedRun, query: Query) -> Answer:
    """One of the overview's charts, which follow a live run step by step."""
    charts = _charts(watched, query)
    assert charts.span.attempt is not None
    values = watched.series_values(query.chart, charts.span.attempt, charts.line_ranks)
    return charts.overview(query.chart, values)


def metric(watched: WatchedRun, query: Query) -> Answer:
    """The chart of one metric that the script logs, by its place among those that are searched."""
    names = _metrics(watched, query)
    if query.number >= len(names):
        raise NothingToShow("No such metric was logged.")
    card = _charts(watched, query).tensor(names[query.number], "mean", as_band=False)
    return card | {"title": names[query.number].removeprefix("scalars/"), "aside": ""}


def experts(watched: WatchedRun, query: Query) -> Answer:
    """The heat map of each router's experts."""
    return _charts(watched, query).layer_map("routing", "mean", toggled=query.toggled.split("\n"))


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
    unfiltered = {"collection": None, "search": None, "host": None, "page": None}
    links = {"See it among the layers": _link(query, "layers", tensor=lead.tensor, **unfiltered)}
    links = links if lead.tensor else {}
    quantity = "loss" if lead.tensor else _quantity_at_fault(lead)
    links["See all ranks"] = _link(query, "ranks", quantity=quantity, **unfiltered)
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
    leads = [each.lead for each in watched.verdict().incidents]
    origin = next((lead.tensor for lead in leads if lead.tensor not in (None, LOSS)), None)
    named = [
        query.search.strip().lower() if "/" in query.search else "",
        query.collection,
        query.tensor,
    ]
    choices = [name.partition("/")[0] for name in (*named, origin or "")]
    choices += [*DEFAULT_COLLECTIONS, *stored]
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
    card = _charts(watched, query).rank_map(
        query.quantity, relative=query.scale != "size", search=query.host, page=query.page
    )
    return card | {"quantities": QUANTITIES, "picked": ranks_in(query.rank)[: figures.MAX_LINES]}


def quantity(watched: WatchedRun, query: Query) -> Answer:
    """The curves of the picked ranks, in the quantity that the heat map of ranks shows."""
    return _charts(watched, query).quantity(query.quantity)


def _charts(watched: WatchedRun, query: Query) -> RunCharts:
    return watched.charts(span_of(watched, query), ranks_in(query.rank))


def _metrics(watched: WatchedRun, query: Query) -> list[str]:
    """The logged metrics that match the search, with rewards, KL and entropy first."""
    wanted = query.metric.strip().casefold().removeprefix("scalars/")
    names = watched.now().reader.names_in("scalars")
    found = [name for name in names if wanted in name.partition("/")[2].casefold()]
    return sorted(found, key=lambda name: not _TELLING_METRIC.search(name))


def _tensor_chart(charts: RunCharts, name: str, query: Query) -> Answer:
    if name not in charts.reader.names:
        raise NothingToShow("Nothing is stored of that tensor.")
    card = charts.tensor(name, query.statistic, as_band=query.ranks == "band")
    return card | {"has_all_lines": len(charts.line_ranks) == charts.world}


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


def _link_to_incident(watched: WatchedRun, lead: Alert, query: Query) -> str:
    first, last = onset(lead) - STEPS_BEFORE_AN_INCIDENT, lead.step + STEPS_AFTER_AN_INCIDENT
    where = {"attempt": lead.attempt, "from": max(first, 0), "to": last}
    role = watched.role_with_steps(lead.role) or None
    return _link(query, "incident", incident=lead.incident, role=role, **where)


def _link(query: Query, view: str, **more: Any) -> str:
    """A link to another view, with the rest of the address as it is. None takes a field out."""
    fields = {"view": view, **msgspec.to_builtins(query), **more}
    given = {name: value for name, value in fields.items() if value is not None}
    return f"#{urlencode(given, errors='backslashreplace')}"
