"""Builds the report: one HTML file that opens offline, with the verdict, incidents and charts.

It fills the template `report.html` with the cards and charts that the live page shows, for all
attempts at once. It adds what only the report has, such as system use and Python profiles.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...events.records import PHASES, Alert, plain
from ...events.rows import Array
from ...store.inspection import Inspection
from ...store.run import Run
from .. import cards, wording
from ..analysis.facts import Facts
from ..analysis.verdict import Incident, judge
from ..cards import Card
from ..charts import figures, row_order, series
from ..charts.figures import MAX_LINES, Figure
from ..charts.grids import Bins, Grid, GridReader, StepRange, column
from ..charts.run_charts import ResultCache, RunCharts
from ..console import printable
from ..terminal import progress

MAX_INCIDENTS = 30
MAX_ALERTS = 10
MAX_CHARACTERS = 6000
MAX_EVIDENCE_ROWS = 40
MAX_SAVED_TENSORS = 10
MAX_PROFILES = 10
MAX_FUNCTIONS = 10
MAX_SYSTEM_ROWS = 2000
MAX_MAP_ROWS = 64
MAX_LABEL_LENGTH = 60
MAX_FEATURES = 20
MAX_RANK_BARS = 16
"""Up to this many ranks, each gets a bar. Of more, only the blamed, the slowest and the median."""
SLOWEST_RANKS = 12
_PERCENTILES = {"min": 0, "median": 50, "p95": 95, "p99": 99, "max": 100}


def page(stored: Run, name: str = "") -> str:
    """The report's HTML. `name` is what it calls the run, by default its location."""
    run = Inspection(stored.location)
    facts = Facts.of(run, seconds=math.inf)
    verdict = judge(facts)
    incidents = verdict.incidents
    remarks = cards.remarks(run.alerts(), incidents)
    return _template().render(
        name=name or run.location,
        heading=cards.heading(verdict),
        incidents=[_incident(run, each) for each in incidents[:MAX_INCIDENTS]],
        more_incidents=len(incidents) - MAX_INCIDENTS,
        training=_training(run, [incident.lead for incident in incidents]),
        phases=list(PHASES),
        system=_system(run),
        profiles=list(_profiles(run)),
        remarks=[cards.alert_card(alert) for alert in remarks[:MAX_INCIDENTS]],
        account=cards.account_card(run, facts, verbose=True),
        plotly_script=figures.plotly_script(),
        chart_script=figures.chart_script(),
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))


def _as_text(value: Any) -> Any:
    """Shorten a value and spell out its control characters, unless it is the template's markup."""
    return value if hasattr(value, "__html__") else printable(str(value)[:MAX_CHARACTERS])


def _incident(run: Run, incident: Incident) -> Card:
    others = [alert for alert in incident.alerts if alert is not incident.lead]
    return cards.incident_card(incident) | {
        "severity": incident.lead.severity,
        "other_alerts": [cards.alert_card(alert) for alert in others[:MAX_ALERTS]],
        "evidence": list(_evidence(run, incident.lead)),
    }


def _evidence(run: Run, lead: Alert) -> Iterator[tuple[str, str]]:
    """The rule's numbers, and then the tensors that were saved."""
    for key, value in list(lead.evidence.items())[:MAX_EVIDENCE_ROWS]:
        yield key, json.dumps(value, ensure_ascii=False)
    if not lead.saves:
        return
    call = f"open_run(…).evidence({lead.incident!r})"
    for rank, saved in run.evidence(lead.incident).items():
        for name, tensor in list(saved.items())[:MAX_SAVED_TENSORS]:
            yield f"{name} of rank {rank}", f"{tensor.dtype} {list(tensor.shape)}, in {call}"


def _training(run: Run, leads: list[Alert]) -> Card | None:
    """The charts of the training steps, by name, and the rows of the table of phases."""
    steps = run.table("steps", ["mode", "step", "rank", *PHASES])
    trained = steps.filter(pc.equal(steps["mode"], "train"))
    if not len(trained):
        return None
    numbers, world = column(trained, "step"), int(column(trained, "rank").max()) + 1
    span = StepRange(int(numbers.min()), int(numbers.max()))
    charts = RunCharts(GridReader(run, world), span, world, leads, ResultCache())
    blamed = [rank for rank in charts.blamed if rank < world][:MAX_LINES]
    seconds = _phase_means(trained, span, world)
    parts = {
        "loss": lambda: _loss(charts),
        "waits": lambda: _waits(charts, blamed) if column(trained, "sync").any() else None,
        "gradients": lambda: _gradients(charts),
        "phases": lambda: _phase_bars(seconds * 1000, blamed),
        "phase_rows": lambda: _phase_rows(seconds.mean(axis=0)),
        "scalars": lambda: _scalars(charts.reader, span),
        "importance": lambda: _importance(charts.reader),
    }
    return {name: plain(parts[name]()) for name in progress.track(list(parts), "drawing")}


def _loss(charts: RunCharts) -> Figure | None:
    chunks = series.loss(charts.line_ranks).read(charts.reader, charts.span)
    return charts.with_incidents(charts.loss(series.concatenate(list(chunks))))


def _waits(charts: RunCharts, blamed: list[int]) -> Figure | None:
    ranks = charts.rank_order("sync", {}, blamed)[:MAX_MAP_ROWS]
    figure = charts.rank_map("sync", [[rank] for rank in ranks], relative=True)
    labels = [f"rank {rank}" for rank in ranks]
    return charts.with_incidents(figures.with_row_labels(figure, labels))


def _gradients(charts: RunCharts) -> Figure | None:
    collection = "gradients" if charts.reader.names_in("gradients") else "local_gradients"
    names = charts.reader.names_in(collection)
    if not names:
        return None
    rows = [row for row in row_order.tree_rows(names) if not row.is_open]
    groups = np.array_split(np.arange(len(rows)), min(len(rows), MAX_MAP_ROWS))
    members = [[index for at in group for index in rows[at].members] for group in groups]
    labels = [
        rows[group[0]].path[-MAX_LABEL_LENGTH:] + " …" * (len(own) > 1)
        for group, own in zip(groups, members, strict=True)
    ]
    figure = charts.layer_map(collection, "l2", members, relative=False)
    return figures.with_row_labels(figure, labels)


def _phase_means(trained: pa.Table, span: StepRange, world: int) -> Array:
    """Mean seconds as [rank, phase]. The first step, which warms up, is left out."""
    steady = (column(trained, "step") > span.first) | (span.first == span.last)
    ranks = column(trained, "rank")[steady]
    sums = [np.bincount(ranks, column(trained, phase)[steady], world) for phase in PHASES]
    steps_of_rank = np.bincount(ranks, minlength=world).clip(1)
    return np.column_stack(sums) / steps_of_rank[:, None]


def _phase_bars(means_ms: Array, blamed: list[int]) -> Figure | None:
    if not means_ms.any():
        return None
    ranks = list(range(len(means_ms)))
    if len(ranks) > MAX_RANK_BARS:
        work = means_ms.sum(axis=1) - means_ms[:, PHASES.index("sync")]
        slowest = np.argsort(-work)[:SLOWEST_RANKS]
        median = np.argsort(work)[len(ranks) // 2]
        ranks = list(dict.fromkeys([*blamed, *slowest, median]))
    parts = zip(PHASES, means_ms[ranks].T, figures.PHASE_COLOURS, strict=True)
    return figures.stacked_bars([f"rank {rank}" for rank in ranks], list(parts), "ms a step")


def _phase_rows(seconds: Array) -> list[list[str]]:
    if not seconds.any():
        return []
    times = [wording.number(each * 1000) for each in seconds]
    shares = [f"{each:.0%}" for each in seconds / seconds.sum()]
    return [["ms a step", *times], ["share", *shares]]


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


def _system(run: Run) -> Card | None:
    """The chart of the hosts' system samples, and the rows of their table of percentiles."""
    samples = run.table("system", ["time", "host", "name", "value"])
    if not len(samples):
        return None
    groups = samples.group_by(["host", "name"], use_threads=False).aggregate([("value", "list")])
    shown = groups.slice(0, MAX_SYSTEM_ROWS)
    rows = []
    for host, name, values in zip(shown["host"], shown["name"], shown["value_list"], strict=True):
        percentiles = np.percentile(values.values, list(_PERCENTILES.values()))
        rows.append([host.as_py(), name.as_py(), *(f"{value:,.1f}" for value in percentiles)])
    return {
        "figure": plain(_system_figure(samples)),
        "has_gpu": any(name.startswith("gpu") for name in pc.unique(samples["name"]).to_pylist()),
        "percentiles": list(_PERCENTILES),
        "rows": rows,
    }


def _system_figure(samples: pa.Table) -> Figure | None:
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
        figure["layout"]["yaxis"] = {"ticksuffix": "%", "range": [0, 102]}
    return figure


def _profiles(run: Run) -> Iterator[tuple[str, list[list[str]]]]:
    """Each Python profile's title, and a row for each of its slowest functions."""
    profiles = [event for event in run.events("profile") if event.data.get("functions")]
    for event in profiles[:MAX_PROFILES]:
        steps = max(event.data["steps"], 1)
        rows = []
        for row in event.data["functions"][:MAX_FUNCTIONS]:
            ms_a_step = f"{row['seconds'] / steps * 1000:.1f}"
            rows.append([ms_a_step, row["function"], f"{row['file']}:{row['line']}", row["inside"]])
        yield f"rank {event.rank}, {steps} steps from step {event.data['start']}", rows
