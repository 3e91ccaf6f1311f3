"""Builds the report: one HTML file that opens offline, with the verdict, incidents and charts.

It shows the live page's cards and charts, for all attempts at once. This module adds what only the
report has: phase times by rank, scalars, feature importance, system use and Python profiles.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from plotly.offline import get_plotlyjs

from ...events.records import PHASES, Alert, json_safe
from ...events.rows import Array
from ...store.inspection import Inspection
from ...store.run import Run
from .. import cards, templates, wording
from ..analysis.facts import Facts
from ..analysis.verdict import Incident, judge
from ..cards import Card
from ..charts import figures
from ..charts.figures import MAX_LINES, Figure
from ..charts.grids import Bins, Grid, GridReader, StepRange, column
from ..charts.run_charts import ChartText, ResultCache, RunCharts, is_in
from ..console import track

OPENING = (
    '<!doctype html><html lang="en"><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width"><meta http-equiv="Content-Security-Policy"'
)
"""How every report begins. `report` replaces an existing file only if it begins like this."""
MAX_ALERTS = 10
MAX_PROFILES = 10
MAX_FUNCTIONS = 10
MAX_SYSTEM_ROWS = 2000
MAX_FEATURES = 20
MAX_RANK_BARS = 16
"""Up to this many ranks, each gets a bar. Of more, only the blamed, the slowest and the median."""
SLOWEST_RANKS = 12
_PERCENTILES = {"min": 0, "median": 50, "p95": 95, "p99": 99, "max": 100}

_Table = tuple[str, list[str], list[list[str]]]
"""A table's title, header and rows."""


def page(stored: Run, name: str = "") -> str:
    """The report's HTML. `name` is what it calls the run, by default its location."""
    run = Inspection(stored.location).of_role(stored.role)
    facts = Facts.of(run, seconds=math.inf)
    verdict = judge(facts)
    incidents = verdict.incidents
    samples = run.table("system", ["time", "host", "name", "value"])
    return templates.load("export/report.html").render(
        opening=OPENING,
        name=name or run.location,
        dates=_dates(run),
        heading=cards.heading(verdict),
        incidents=[_incident(run, each, incidents) for each in incidents[: cards.MAX_LISTED]],
        more_incidents=len(incidents) - cards.MAX_LISTED,
        charts=_training_charts(run, [each.lead for each in incidents if is_in(run, each.lead)]),
        role=run.role,
        other_roles=list(facts.other_roles),
        system=json_safe(_system_chart(samples)),
        tables=[*_system_percentiles(samples), *_profiles(run)],
        remarks=cards.remark_cards(run.alerts(), incidents),
        time=cards.time_and_checks(run, facts, verbose=True),
        plotly_script=get_plotlyjs(),
    )


def _dates(run: Inspection) -> str:
    """When the run began, and when the report is written, in this host's time zone."""
    moments = {"began": run.manifest.get("created"), "report written": time.time()}
    return ", ".join(
        f"{what} {time.strftime('%Y-%m-%d %H:%M %Z', time.localtime(when))}"
        for what, when in moments.items()
        if when
    )


def _incident(run: Inspection, incident: Incident, incidents: list[Incident]) -> Card:
    others = [cards.alert_card(alert) for alert in incident.other_alerts[:MAX_ALERTS]]
    card = cards.explained_card(run, incident, incidents)
    return card | {"other_alerts": others, "has_saved_tensors": bool(incident.lead.saves)}


def _training_charts(run: Run, leads: list[Alert]) -> Card | None:
    """The charts of the training steps, by the names that the template knows them by."""
    steps = run.table("steps", ["attempt", "mode", "step", "rank", *PHASES])
    trained = steps.filter(pc.equal(steps["mode"], "train"))
    if not len(trained):
        return None
    numbers, world = column(trained, "step"), int(column(trained, "rank").max()) + 1
    span = StepRange(int(numbers.min()), int(numbers.max()))
    reader = GridReader(run, world)
    charts = RunCharts(reader, span, world, leads, ResultCache(), run.alerts())
    gradients = "gradients" if "gradients" in reader.collections else "local_gradients"
    blamed = [rank for rank in charts.blamed if rank < world][:MAX_LINES]
    parts = {
        "overview": lambda: charts.stored_overview(np.unique(column(trained, "attempt")).tolist()),
        "waits": lambda: charts.rank_map("sync") if column(trained, "sync").any() else None,
        "gradients": lambda: charts.layer_map(gradients),
        "routing": lambda: charts.layer_map("routing", "mean"),
        "phases": lambda: _phases_by_rank(_phase_means(trained, span, world) * 1000, blamed),
        "scalars": lambda: ChartText("Scalars").card(_scalars(reader, span)),
        "importance": lambda: ChartText("Feature importance").card(
            _importance(reader), "each feature's share of the gain"
        ),
    }
    return {name: json_safe(parts[name]()) for name in track(list(parts), "drawing")}


def _phase_means(trained: pa.Table, span: StepRange, world: int) -> Array:
    """Mean seconds as [rank, phase]. The first step, which warms up, is left out."""
    steady = (column(trained, "step") > span.first) | (span.first == span.last)
    ranks = column(trained, "rank")[steady]
    sums = [np.bincount(ranks, column(trained, phase)[steady], world) for phase in PHASES]
    steps_of_rank = np.bincount(ranks, minlength=world).clip(1)
    return np.column_stack(sums) / steps_of_rank[:, None]


def _phases_by_rank(means_ms: Array, blamed: list[int]) -> Card:
    """A bar of phase times for each rank, and a table of the means over all ranks."""
    text, aside = ChartText("A step's time by rank"), "means"
    if not means_ms.any():
        return text.card(None)
    ranks = list(range(len(means_ms)))
    if len(ranks) > MAX_RANK_BARS:
        work = means_ms.sum(axis=1) - means_ms[:, PHASES.index("sync")]
        slowest = np.argsort(-work)[:SLOWEST_RANKS]
        median = np.argsort(work)[len(ranks) // 2]
        ranks = list(dict.fromkeys([*blamed, *slowest, median]))
        aside = "means of the blamed ranks, the slowest, and lastly a typical one"
    parts = zip(PHASES, means_ms[ranks].T, figures.PHASE_COLOURS, strict=True)
    figure = figures.stacked_bars([f"rank {rank}" for rank in ranks], list(parts), "ms a step")
    of_all = means_ms.mean(axis=0)
    rows = [
        ["ms a step", *map(wording.number, of_all)],
        ["share", *(f"{share:.0%}" for share in of_all / of_all.sum())],
    ]
    return text.card(figure, aside) | {"header": ["all ranks", *PHASES], "rows": rows}


def _scalars(reader: GridReader, span: StepRange) -> Figure | None:
    names = reader.names_in("scalars")[:MAX_LINES]
    grid = reader.by_tensor(span, names, "mean", figures.MAX_POINTS)
    labels = [name.removeprefix("scalars/") for name in names]
    if figure := figures.curves(grid, span, labels):
        figure["layout"]["showlegend"] = True
    return figure


def _importance(reader: GridReader) -> Figure | None:
    """XGBoost's most important features, at the last step that saved them."""
    name = "feature_importance/gain"
    if name not in reader.names:
        return None
    saved = reader.run.table("tensors", ["step"], tensors=name)
    if not len(saved):
        return None
    shares = reader.run.tensor(name, pc.max(saved["step"]).as_py())
    top = np.argsort(-shares)[:MAX_FEATURES]
    labels = [f"feature {index}" for index in top]
    return figures.stacked_bars(labels, [("share", shares[top], figures.LINE_COLOURS[0])], "share")


def _system_percentiles(samples: pa.Table) -> Iterator[_Table]:
    """The table of each host's system samples, if there are any."""
    groups = samples.group_by(["host", "name"], use_threads=False).aggregate([("value", "list")])
    shown = groups.slice(0, MAX_SYSTEM_ROWS)
    rows = []
    for host, name, values in zip(shown["host"], shown["name"], shown["value_list"], strict=True):
        percentiles = np.percentile(values.values, list(_PERCENTILES.values()))
        rows.append([host.as_py(), name.as_py(), *(f"{value:,.1f}" for value in percentiles)])
    if rows:
        yield "System use: percentiles by host", ["host", "measure", *_PERCENTILES], rows


def _system_chart(samples: pa.Table) -> Card | None:
    """Each utilization over time, for whichever host or GPU was busiest at that moment."""
    kinds = pc.replace_substring_regex(samples["name"], "/.*", "")  # gpu_percent/3 is a gpu_percent
    names = [name for name in pc.unique(kinds).to_pylist() if name.endswith("_percent")]
    names = names[:MAX_LINES]
    if not names:
        return None
    samples = samples.append_column("kind", kinds).filter(pc.is_in(kinds, pa.array(names)))
    times = column(samples, "time")
    seconds = (times - times.min()).astype(np.int64)
    span = StepRange(0, int(seconds.max()))
    grid = Grid(len(names), Bins(0, span.last, figures.MAX_POINTS))
    rows = pc.index_in(samples["kind"], pa.array(names)).to_numpy()
    grid.add(rows, seconds, column(samples, "value"))
    grid.low = grid.high
    if figure := figures.curves(grid, span, [name.removesuffix("_percent") for name in names]):
        figure["layout"]["xaxis"]["ticksuffix"] = " s"
        del figure["layout"]["meta"]  # its bins are not steps
        figure["layout"]["yaxis"] = {"ticksuffix": "%", "range": [0, 102]}
    has_gpu = any(name.startswith("gpu") for name in pc.unique(kinds).to_pylist())
    aside = "the busiest host" if has_gpu else "the busiest host; no GPU seen"
    return ChartText("System use").card(figure, aside)


def _profiles(run: Run) -> Iterator[_Table]:
    """A table of the slowest functions for each Python profile."""
    profiles = [event for event in run.events("profile") if event.data.get("functions")]
    for event in profiles[:MAX_PROFILES]:
        steps = max(event.data["steps"], 1)
        rows = []
        for row in event.data["functions"][:MAX_FUNCTIONS]:
            ms_a_step = f"{row['seconds'] / steps * 1000:.1f}"
            rows.append([ms_a_step, row["function"], f"{row['file']}:{row['line']}", row["inside"]])
        title = (
            f"Python profile of rank {event.rank}, {steps} steps from step {event.data['start']}"
        )
        yield title, ["ms a step", "function", "place", "inside"], rows
