"""One HTML file that needs nothing else: the verdict, the incidents, and the charts.

Each part of the page is a function that yields pieces of HTML. All of the user's text goes through
`_text`, so none of it is read as markup.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np
import pyarrow.compute as pc
from plotly.offline import get_plotlyjs

from ...events.records import PHASES, Alert, plain
from ...store.inspection import Inspection
from ...store.run import Run
from .. import charts, wording
from ..analysis import cards, lost_time
from ..analysis.facts import Facts
from ..analysis.verdict import Incident, judge
from ..console import printable
from ..terminal import progress, summary
from . import report_figures

MAX_INCIDENTS = 30
MAX_ALERTS = 10
MAX_CHARACTERS = 6000
MAX_EVIDENCE_ROWS = 40
MAX_SAVED_TENSORS = 10
MAX_PROFILES = 10
MAX_FUNCTIONS = 10
MAX_SYSTEM_ROWS = 2000
_PERCENTILES = {"min": 0, "median": 50, "p95": 95, "p99": 99, "max": 100}
_NO_NETWORK = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval';"
    " style-src 'unsafe-inline'; img-src data: blob:"
)
_CHARTS = {
    "loss": ("Loss by rank", ""),
    "waits": (
        "Waiting in the gradient exchange",
        "Against the median, in ms. Blue waits less: the others wait for it. Oddest ranks first.",
    ),
    "gradients": ("Gradient norm by layer", "Red is not finite."),
    "phases": (
        "Where a step's time goes",
        "Means. Of many ranks: the blamed, the slowest, and a usual one last.",
    ),
    "scalars": ("Scalars", ""),
    "importance": ("Feature importance", "Each feature's share of the gain."),
}
"""By the method of `Figures` that draws it, each chart's title and hint."""


def page(stored: Run, name: str = "") -> str:
    run = Inspection(stored.location)
    facts = Facts.of(run, seconds=math.inf)
    verdict = judge(facts)
    leads = [incident.lead for incident in verdict.incidents]
    heading = cards.heading(verdict)
    body = [
        *_header(name or run.location, heading),
        *_incidents(run, verdict.incidents),
        *_wall_time({} if facts.damaged else lost_time.account(run, facts)),
        *_training(run, leads),
        *_system(run),
        *_profiles(run),
        *_remarks(run, verdict.incidents),
        "<h2>What was checked</h2><ul>",
        *(f"<li>{_text(line)}</li>" for line in summary.checks(run, facts, verbose=True)),
        "</ul>",
    ]
    style = files(__package__).joinpath("report.css").read_text("utf-8")
    script = files(__package__).joinpath("report.js").read_text("utf-8")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_NO_NETWORK}">'
        '<link rel="icon" href="data:,">'
        f"<title>{_text(heading.title)}</title><style>{style}</style>"
        f"<main>{''.join(body)}</main>"
        f"<script>{plotly_script()}</script><script>{chart_script()}{script}</script></html>"
    )


def plotly_script() -> str:
    return str(get_plotlyjs())


def chart_script() -> str:
    return files(charts).joinpath("charts.js").read_text("utf-8")


def _text(value: Any) -> str:
    return escape(printable(str(value)[:MAX_CHARACTERS]))


def _table(header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> str:
    lines = ["".join(f"<th>{_text(cell)}</th>" for cell in header)]
    lines += ["".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _folded(title: str, content: str) -> str:
    return f"<details><summary>{_text(title)}</summary>{content}</details>"


def _header(name: str, heading: cards.Heading) -> Iterator[str]:
    yield f'<header class="{heading.level}"><h1>{_text(heading.title)}</h1>'
    yield from (f'<p class="caveat">{_text(line)}</p>' for line in heading.caveats)
    yield f"<p>{_text(' · '.join(filter(None, [name, heading.aside])))}</p></header>"


def _alert(message: cards.AlertText) -> str:
    level, rule, title, rest = message
    label = f'<span class="tag {level}">{_text(level)} {_text(rule)}</span>'
    details = "<pre>" + "\n".join(map(_text, rest)) + "</pre>" if rest else ""
    return f"<p>{label} <b>{_text(title)}</b></p>{details}"


def _incidents(run: Run, incidents: list[Incident]) -> Iterator[str]:
    for incident in incidents[:MAX_INCIDENTS]:
        lead = incident.lead
        yield f'<section class="incident {lead.severity}"><dl>'
        for label, value in cards.particulars(incident).items():
            yield f"<div><dt>{label}</dt><dd>{_text(value)}</dd></div>"
        yield "</dl>"
        yield _alert(cards.incident_message(incident)._replace(level=lead.severity))
        others = [alert for alert in incident.alerts if alert is not lead]
        yield from (_alert(cards.message(alert)) for alert in others[:MAX_ALERTS])
        evidence = list(_evidence(run, lead))
        if evidence:
            yield _folded("Evidence", _table((), evidence))
        yield "</section>"
    if len(incidents) > MAX_INCIDENTS:
        yield f"<p>and {len(incidents) - MAX_INCIDENTS} more incidents</p>"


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


def _chart(title: str, hint: str, figure: Any) -> str:
    if figure is None:
        return ""
    data = json.dumps(plain(figure)).replace("<", "\\u003c")  # no name can end the script element
    chart = f'<div class="chart"><script type="application/json">{data}</script></div>'
    return f"<h2>{title} <small>{hint}</small></h2>{chart}"


def _wall_time(parts: lost_time.Parts) -> Iterator[str]:
    whole = sum(parts.values())
    if not whole:
        return
    yield f"<h2>Where the job's time went <small>{wording.duration(whole)} in all.</small></h2>"
    yield '<table class="shares">'
    shares, advice = cards.wall_time(parts)
    for part, time, share, is_training in shares:
        level = "fine" if is_training else "warning"
        bar = f'<div class="bar {level}" style="width: {share:.1%}"></div>'
        cells = part, time, f"{share:.0%}", bar
        yield "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"
    yield "</table>"
    yield from (f"<p>{_text(line)}</p>" for line in advice)


def _training(run: Run, leads: list[Alert]) -> Iterator[str]:
    steps = run.table("steps", ["mode", "step", "rank", *PHASES])
    trained = steps.filter(pc.equal(steps["mode"], "train"))
    if not len(trained):
        return
    drawn = report_figures.Figures(run, trained, leads)
    for name, (title, hint) in progress.track(list(_CHARTS.items()), "drawing"):
        yield _chart(title, hint, getattr(drawn, name)())
        if name == "phases":
            yield _phase_table(drawn.phase_means().mean(axis=0))


def _phase_table(seconds: np.ndarray) -> str:
    if not seconds.any():
        return ""
    times = [wording.number(each * 1000) for each in seconds]
    shares = [f"{each:.0%}" for each in seconds / seconds.sum()]
    return _table(["all ranks", *PHASES], [["ms a step", *times], ["share", *shares]])


def _system(run: Run) -> Iterator[str]:
    samples = run.table("system", ["time", "host", "name", "value"])
    if not len(samples):
        return
    hint = "The busiest host."
    if not any(name.startswith("gpu") for name in pc.unique(samples["name"]).to_pylist()):
        hint += " No GPU seen."
    yield _chart("System use", hint, report_figures.system(samples))

    groups = samples.group_by(["host", "name"], use_threads=False).aggregate([("value", "list")])
    shown = groups.slice(0, MAX_SYSTEM_ROWS)
    rows = []
    for host, name, values in zip(shown["host"], shown["name"], shown["value_list"], strict=True):
        percentiles = np.percentile(values.values, list(_PERCENTILES.values()))
        rows.append([host.as_py(), name.as_py(), *(f"{value:,.1f}" for value in percentiles)])
    yield _folded("Percentiles by host", _table(["host", "measure", *_PERCENTILES], rows))


def _profiles(run: Run) -> Iterator[str]:
    profiles = [event for event in run.events("profile") if event.data.get("functions")]
    if profiles:
        yield "<h2>Python profiles</h2>"
    for event in profiles[:MAX_PROFILES]:
        steps = max(event.data["steps"], 1)
        rows = []
        for row in event.data["functions"][:MAX_FUNCTIONS]:
            ms_a_step = f"{row['seconds'] / steps * 1000:.1f}"
            rows.append([ms_a_step, row["function"], f"{row['file']}:{row['line']}", row["inside"]])
        title = f"rank {event.rank}, {steps} steps from step {event.data['start']}"
        yield _folded(title, _table(["ms a step", "function", "place", "inside"], rows))


def _remarks(run: Run, incidents: list[Incident]) -> Iterator[str]:
    remarks = cards.remarks(run.alerts(), incidents)
    if remarks:
        yield "<h2>Remarks</h2>"
        yield from (_alert(cards.message(alert)) for alert in remarks[:MAX_INCIDENTS])
