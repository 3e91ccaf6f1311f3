"""Draws the screen of `watch`: a heading, the open incidents, two curves, and a row per rank.

All text goes in as `Text`, so none of it is read as markup.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from rich.console import Group
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from ...events.records import PHASES, SEVERITIES, Alert
from ...events.rows import Array
from ...events.step import Step
from .. import wording
from ..analysis.live import LiveState, has_gradients
from ..analysis.verdict import Verdict
from ..console import printable, printable_line

BARS = "▁▂▃▄▅▆▇█"
COLOURS = {"critical": "red", "warning": "yellow", "info": "cyan"}
PHASE_COLOURS = dict(zip(PHASES, ("magenta", "blue", "cyan", "bright_black", "green"), strict=True))
MAX_INCIDENTS = 3
MAX_GAPS = 3
STALLED_SECONDS = 10

# What the fixed parts of the screen take, in lines and columns. Curves and bars get the rest.
FIXED_LINES = 8
PANEL_LINES = 3
CURVE_LABEL_COLUMNS = 28
RANK_NUMBER_COLUMNS = 78
MIN_CURVE_COLUMNS = 8
MIN_RANK_ROWS = 2


def draw(state: LiveState, title: str, ended: bool, width: int, height: int) -> Group:
    alerts = sorted(state.open.values(), key=lambda alert: -SEVERITIES.index(alert.severity))
    shown = alerts[:MAX_INCIDENTS]
    heading = Text(printable_line(title), "bold")
    verdict = list(_verdict(state.verdict.now()))
    step = state.step
    if step is None:
        if not ended:
            heading.append("  waiting for the first step", "dim")
        return Group(heading, *verdict, *map(_panel, shown))

    heading.append(f"   {_progress(state, step, ended)}", "not bold")
    panel_lines = sum(PANEL_LINES + alert.message.count("\n") for alert in shown)
    verdict_lines = sum(math.ceil(len(line) / width) for line in verdict)
    rank_rows = max(height - FIXED_LINES - verdict_lines - panel_lines, MIN_RANK_ROWS)
    curves = _curves(state, step, max(width - CURVE_LABEL_COLUMNS, MIN_CURVE_COLUMNS))
    ranks = _ranks(state, step, rank_rows, max(width - RANK_NUMBER_COLUMNS, 0))
    return Group(heading, *verdict, *_incidents(alerts), Text(), curves, Text(), ranks)


def _progress(state: LiveState, step: Step, ended: bool) -> str:
    if ended:
        status = "ended"
    elif state.idle >= STALLED_SECONDS:
        status = f"no progress for {state.idle:.0f} s"
    else:
        status = "running"
    rate = f"{wording.number(state.steps_per_second)} steps/s"
    facts = [f"step {step.step:,}", rate, f"{step.world_size} ranks", status]
    if step.role:
        facts.insert(0, printable_line(step.role))
    if step.attempt:
        facts.append(f"attempt {step.attempt}")
    return " · ".join(facts)


def _verdict(verdict: Verdict) -> Iterator[Text]:
    """The verdict's lines, without the caveat "not finished": the heading shows that already."""
    if verdict.state == "no_fault":
        yield Text(f"✓ {verdict.headline}", "bold green")
    elif verdict.incidents:
        is_over = all(incident.is_over for incident in verdict.incidents)
        ending = "; over, see `alerts`" if is_over else ""
        yield Text(verdict.headline + ending, "bold")
    elif verdict.state == "unfinished" and verdict.extent:
        yield Text("no incident so far; the run is not finished", "cyan")
    yield from (Text(printable_line(line), "bold red") for line in verdict.failure_lines)
    gaps = verdict.gaps
    yield from (Text(printable(line), "bold yellow") for line in gaps[:MAX_GAPS])
    if len(gaps) > MAX_GAPS:
        yield Text(f"and {len(gaps) - MAX_GAPS} more: see `alerts`", "yellow")


def _incidents(alerts: list[Alert]) -> Iterator[Text | Panel]:
    yield from map(_panel, alerts[:MAX_INCIDENTS])
    if len(alerts) > MAX_INCIDENTS:
        yield Text(f"and {len(alerts) - MAX_INCIDENTS} more", "dim")


def _panel(alert: Alert) -> Panel:
    verdict, _, rest = printable(wording.message(alert)).partition("\n")
    body = Text.assemble((verdict, "bold"), f"\n{rest}" if rest else "")
    title = Text(printable(f"{alert.severity.upper()} {alert.rule}"), "bold")
    return Panel(body, title=title, title_align="left", border_style=COLOURS[alert.severity])


def _curves(state: LiveState, step: Step, width: int) -> Table:
    series = {}
    if "losses/loss" in step:
        series["loss"] = state.losses
    if has_gradients(step):
        series["gradient norm"] = state.norms
    table = Table.grid(padding=(0, 2))
    for name, values in series.items():
        table.add_row(name, f"{values[-1]:>9.4g}", _sparkline(values, width))
    return table


def _sparkline(values: Sequence[float], width: int) -> Text:
    """A curve in one line. Each cell shows its highest value, or a red cross if not finite."""
    parts = np.array_split(np.array(values), min(width, len(values)))
    cells = [part.max() for part in parts]
    finite = [cell for cell in cells if math.isfinite(cell)]
    low = min(finite, default=0.0)
    spread = max(finite, default=0.0) - low or 1.0
    line = Text()
    for cell in cells:
        if math.isfinite(cell):
            level = min(int((cell - low) / spread * len(BARS)), len(BARS) - 1)
            line.append(BARS[level], "cyan")
        else:
            line.append("×", "bold red")
    return line


def _outliers_first(phases: Array, blamed: dict[int, Alert]) -> list[int]:
    """Blamed ranks, then absent ones, then the rest by how long they work."""
    work = np.delete(phases, PHASES.index("sync"), axis=1).sum(axis=1)
    work = np.nan_to_num(work, nan=math.inf)
    return sorted(range(len(work)), key=lambda rank: (rank not in blamed, -work[rank]))


def _ranks(state: LiveState, step: Step, rows: int, bar_width: int) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in ("rank", "loss", *PHASES):
        table.add_column(Text(name, PHASE_COLOURS.get(name, "")), justify="right", no_wrap=True)
    table.add_column("ms a step", no_wrap=True)

    phases = state.phases
    blamed = state.blamed
    shown = list(range(len(phases)))
    if len(phases) > rows:
        shown = _outliers_first(phases, blamed)[: rows - 1]  # the caption takes a row
        table.caption = f"and {len(phases) - len(shown)} ranks that work less"
        table.caption_justify = "left"

    seconds = np.nan_to_num(phases)
    longest = seconds.sum(axis=1).max() or 1
    losses = dict(zip(step.ranks.tolist(), step.loss, strict=True))
    for rank in shown:
        alert = blamed.get(rank)
        style = f"bold {COLOURS[alert.severity]}" if alert else ""
        loss = f"{losses[rank]:.4g}" if rank in losses and "losses/loss" in step else ""
        cells = [Text(str(rank), style), Text(loss, style)]
        bar = Text()
        for phase, spent in zip(PHASES, seconds[rank], strict=True):
            at_fault = alert is not None and alert.phase == phase
            cells.append(Text(f"{spent * 1000:.1f}", f"{style} reverse" if at_fault else style))
            block = "░" if phase == "sync" else "█"
            bar.append(block * round(bar_width * spent / longest), PHASE_COLOURS[phase])
        remark = _remark(alert, state.exits.get(rank), rank in losses)
        bar.append(f" {printable(remark)}", style)
        table.add_row(*cells, bar)
    return table


def _remark(blame: Alert | None, how_it_ended: str | None, in_the_step: bool) -> str:
    if blame:
        return f"◀ {blame.rule}"
    if how_it_ended is not None:
        return "" if how_it_ended == "finished" else how_it_ended
    return "" if in_the_step else "missing"
