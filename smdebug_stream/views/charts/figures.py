"""The charts of the report and of the live page, as Plotly's JSON. One with nothing in it is None.

Plotly reads a few HTML tags in labels, so users' text is escaped. `charts.js` adds the theme.
"""

from __future__ import annotations

import base64
import html
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...events.records import PHASES
from ...events.rows import Array
from . import tracks
from .binning import Bins, Grid, StepRange
from .tracks import Rows

Figure = dict[str, Any]
Trace = dict[str, Any]

RED = "#e5484d"
GREY = "#8b949e"
BAND = "rgba(139, 148, 158, 0.3)"
PHASE_COLOURS = ("#d66aa8", "#3b82f6", "#7cb8fb", "#a3acb8", "#3fae68")
LINE_COLOURS = (
    *("#3b82f6", "#2fa35c", "#9a6cf0", "#d29922"),
    *("#22a7b0", "#d66aa8", "#7d8590", "#7cb8fb"),
)
RUN_STYLES = ("#3b82f6", 4, 0.5), ("#e8710a", 1.4, 1)
SIZES = [[0, "#30306d"], [0.35, "#2f6f9f"], [0.7, "#4fbd8c"], [1, "#f4e96b"]]
"""No red, which is for what is not finite."""
DIFFERENCES = [[0, "#2f7df6"], [0.5, "rgba(139, 148, 158, 0.12)"], [1, "#f59e0b"]]

MAX_LINES = len(LINE_COLOURS)
MAX_POINTS = 800
MAX_COLUMNS = 400
MAX_MARKED_POINTS = 60
MAX_MARKS = 10
WIDE_RANGE = 100
"""Positive values whose largest is this many times their smallest get a logarithmic scale."""


def text(name: Any) -> str:
    escaped = html.escape(str(name), quote=False)
    return escaped.replace("%{", "%\u200b{")  # or Plotly would fill it in as a template


def numbers(values: Array, kind: str = "f4") -> dict[str, str]:
    """As a typed array, which is small and can hold NaN."""
    with np.errstate(over="ignore"):
        data = base64.b64encode(values.astype(f"<{kind}").tobytes()).decode()
    return {"dtype": kind, "bdata": data, "shape": ",".join(map(str, values.shape))}


def over_steps(traces: list[Trace], span: StepRange, **layout: Any) -> Figure:
    axis: dict[str, Any] = {
        "range": [span.first - 0.5, span.last + 0.5],
        "tickformat": ",d",
        "hoverformat": ",d",
    }
    if span.last - span.first < MAX_LINES:
        axis["dtick"] = 1
    return {"data": traces, "layout": {"xaxis": axis, **layout}}


def marked(figure: Figure | None, marks: Sequence[tuple[int, str]]) -> Figure | None:
    """With a line and a label at each of these steps. Labels that would collide are left out."""
    if figure is None:
        return None
    layout = figure["layout"]
    first, last = layout["xaxis"]["range"]
    inside = [(step, label) for step, label in marks if first <= step <= last][:MAX_MARKS]
    style = {"color": RED, "width": 1, "dash": "dot"}
    upright = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": style}
    layout["shapes"] = [upright | {"x0": step, "x1": step} for step, _ in inside]
    above = {"yref": "paper", "y": 1, "yanchor": "bottom", "showarrow": False}
    layout["annotations"] = []
    for step, label in inside:
        if all(abs(step - each["x"]) > (last - first) / 4 for each in layout["annotations"]):
            side = "right" if step > (first + last) / 2 else "left"
            own = {"x": step, "xanchor": side, "text": text(label), "font": {"color": RED}}
            layout["annotations"].append(above | own)
    return figure


def line(grid: Grid, row: int, name: str, colour: str, **more: Any) -> Trace:
    """Where a point stands for several steps, the line goes through both of its extremes."""
    shown = np.isfinite(grid.high[row]) | grid.broken[row]
    x, y = grid.bins.middles[shown], grid.high[row, shown]
    if grid.bins.width > 1:
        x, y = np.repeat(x, 2), np.column_stack([grid.low[row, shown], y]).ravel()
    return {
        "x": numbers(x, "f8"),
        "y": numbers(y),
        "name": text(name),
        "mode": "lines" if len(x) > MAX_MARKED_POINTS else "lines+markers",
        "line": {"color": colour, "width": 1.4},
        "marker": {"size": 4},
        **more,
    }


def band(grid: Grid, row: int, name: str, fill: str = BAND) -> list[Trace]:
    shown = np.isfinite(grid.high[row])
    shared = {"x": numbers(grid.bins.middles[shown], "f8"), "mode": "lines", "name": text(name)}
    shared["line"] = {"color": GREY, "width": 0.6}
    lowest = shared | {"y": numbers(grid.low[row, shown]), "showlegend": False}
    return [
        lowest,
        shared | {"y": numbers(grid.high[row, shown]), "fill": "tonexty", "fillcolor": fill},
    ]


def crosses(grid: Grid) -> list[Trace]:
    """Marks, along the top of a chart, the steps at which some value is not finite."""
    x = grid.bins.middles[grid.broken.any(axis=0)]
    top = np.nan_to_num(np.fmax.reduce(grid.high, None))
    trace = {"x": numbers(x, "f8"), "y": numbers(np.full(len(x), top)), "mode": "markers"}
    style = {
        "marker": {"symbol": "x", "color": RED, "size": 6},
        "hovertemplate": "not finite<extra></extra>",
    }
    return [trace | style | {"name": "not finite"}] if len(x) else []


def grid_of(rows: Rows, span: StepRange, series: Sequence[Sequence[int]]) -> Grid:
    """With a row for each group of a track's series."""
    steps, values = tracks.within(rows, span)
    grid = Grid(len(series), Bins(span.first, span.last, MAX_POINTS))
    for row, group in enumerate(series if len(steps) else ()):
        for own in values[:, group].T:
            grid.add(row, steps[own != tracks.ABSENT], own[own != tracks.ABSENT])
    return grid


def lined_ranks(world: int, blamed: Sequence[int]) -> list[int]:
    """Those that get a line of their own. The others share a band."""
    if world <= MAX_LINES:
        return list(range(world))
    return [rank for rank in blamed if rank < world][:MAX_LINES]


def by_rank(
    grid: Grid, span: StepRange, lined: Sequence[int], blamed: Sequence[int]
) -> Figure | None:
    """The grid has a row for each lined rank, and may have one more, for the others."""
    if grid.is_empty:
        return None
    traces = []
    if np.isfinite(grid.high[len(lined) :]).any():
        traces += band(grid, len(lined), "the other ranks" if lined else "all ranks")
    for row in sorted(range(len(lined)), key=lambda row: lined[row] in blamed):  # those go on top
        colour = RED if lined[row] in blamed else LINE_COLOURS[row]
        traces.append(line(grid, row, f"rank {lined[row]}", colour))
    return over_steps(traces + crosses(grid), span, showlegend=True)


def loss(rows: Rows, span: StepRange, lined: Sequence[int], blamed: Sequence[int]) -> Figure | None:
    series = [*([row] for row in range(len(lined))), [-2, -1]]
    return by_rank(grid_of(rows, span, series), span, lined, blamed)


def curves(
    grid: Grid, span: StepRange, names: Sequence[str], may_be_log: bool = False
) -> Figure | None:
    if grid.is_empty:
        return None
    traces = [line(grid, row, name, LINE_COLOURS[row]) for row, name in enumerate(names)]
    scale = _room_for([grid])
    if may_be_log and is_wide(grid.low, grid.high):
        decades = np.log10(np.nanmax(grid.high) / np.nanmin(grid.low))
        scale = {"type": "log", "dtick": int(decades // 6) + 1}
    return over_steps(traces + crosses(grid), span, showlegend=len(names) > 1, yaxis=scale)


def overlay(grids: Sequence[Grid], span: StepRange, names: Sequence[str]) -> Figure | None:
    """Of two runs. The first is wider, so that it shows where they are alike."""
    if all(grid.is_empty for grid in grids):
        return None
    traces = []
    for grid, name, (colour, width, opacity) in zip(grids, names, RUN_STYLES, strict=True):
        style = {"line": {"color": colour, "width": width}, "opacity": opacity}
        drawn = line(grid, 0, name, colour)
        if grid.bins.width == 1 and (grid.high > grid.low).any():
            lowest, drawn = band(grid, 0, name, f"{colour}22")
            traces.append(lowest | style)
        traces.append(drawn | style)
        traces += [each | {"name": f"not finite in {text(name)}"} for each in crosses(grid)]
    return over_steps(traces, span, showlegend=True, yaxis=_room_for(grids))


def _room_for(grids: Sequence[Grid]) -> dict[str, Any]:
    """Around a constant, Plotly would leave 1 on each side."""
    least = np.fmin.reduce([np.fmin.reduce(grid.low, None) for grid in grids])
    most = np.fmax.reduce([np.fmax.reduce(grid.high, None) for grid in grids])
    return {"range": [0, 2 * most]} if least == most > 0 else {}


def is_wide(low: Array, high: Array) -> bool:
    least, most = np.fmin.reduce(low, None), np.fmax.reduce(high, None)
    return bool(least > 0 and most > WIDE_RANGE * least)


def throughput(pace: Rows) -> tuple[Rows, str]:
    """A track, and its unit."""
    steps, values = pace
    if not len(steps):
        return pace, ""
    has_samples = values[:, tracks.SAMPLES].all()
    seconds = values[:, tracks.DURATION]
    rate = (values[:, tracks.SAMPLES] if has_samples else 1) / np.where(seconds > 0, seconds, 1)
    unit = "samples a second" if has_samples else "steps a second"
    return (steps[seconds > 0], rate[seconds > 0, None]), unit


def phases_over_time(pace: Rows, span: StepRange) -> Figure | None:
    """Of the steps that share a bar, the slowest."""
    steps, values = tracks.within(pace, span)
    if not len(steps) or not values[:, : len(PHASES)].any():
        return None
    bins = Bins(span.first, span.last, MAX_COLUMNS // 2)
    slowest_first = np.argsort(-values[:, : len(PHASES)].sum(axis=1), kind="stable")
    shown, firsts = np.unique(bins.of(steps[slowest_first]), return_index=True)
    shared = {"type": "bar", "x": numbers(bins.middles[shown], "f8"), "width": bins.width}
    traces = [
        shared | {"y": numbers(own * 1000), "name": phase, "marker": {"color": colour}}
        for phase, colour, own in zip(
            PHASES, PHASE_COLOURS, values[slowest_first[firsts]].T, strict=False
        )
    ]
    return over_steps(traces, span, barmode="stack", showlegend=True)


def heat(
    grid: Grid, span: StepRange, values: Array, usual: Array | None, unit: str
) -> Figure | None:
    """A row for each of the grid's. With `usual`, colours show the difference from that."""
    if grid.is_empty:
        return None
    place = {"type": "heatmap", "x0": grid.bins.middles[0], "dx": grid.bins.width, "y0": 0, "dy": 1}
    place["hoverongaps"] = False
    colours, scale = _differences(values - usual) if usual is not None else _sizes(values)
    bar = {"orientation": "h", "thickness": 8, "len": 180, "lenmode": "pixels", "outlinewidth": 0}
    bar |= {"x": 1, "xanchor": "right", "y": 0, "yanchor": "top", "ypad": 30, "xpad": 14}
    traces = [
        place
        | scale
        | {
            "z": numbers(colours),
            "customdata": numbers(values),
            "colorbar": bar | scale.get("colorbar", {}),
            "hovertemplate": f"step %{{x:,d}}: %{{customdata:,.4~g}} {unit}<extra></extra>",
        }
    ]
    if grid.broken.any():
        red = {"colorscale": [[0, RED], [1, RED]], "showscale": False}
        hover = {"hovertemplate": "step %{x:,d}: not finite<extra></extra>"}
        traces.append(place | red | hover | {"z": numbers(np.where(grid.broken, 1, np.nan))})
    rows = {"range": [len(values) - 0.5, -0.5], "showgrid": False, "showticklabels": False}
    return over_steps(traces, span, yaxis=rows, hovermode="closest")


def _sizes(values: Array) -> tuple[Array, dict[str, Any]]:
    if np.fmin.reduce(values, None) < 0:
        return _differences(values)
    positive = np.where(values > 0, values, np.nan)
    if not is_wide(positive, positive):
        return values, {"colorscale": SIZES}
    powers = np.log10(np.maximum(values, np.nanmin(positive)))
    lowest, highest = int(np.ceil(np.nanmin(powers))), int(np.nanmax(powers))
    ticks = list(range(lowest, highest + 1, (highest - lowest) // 5 + 1))
    labels = {"tickvals": ticks, "ticktext": [f"{10.0**tick:g}" for tick in ticks]}
    return powers, {"colorscale": SIZES, "colorbar": labels}


def _differences(values: Array) -> tuple[Array, dict[str, Any]]:
    """One huge value would make the rest pale, so the scale ends at the oddest row's usual."""
    sizes = np.nan_to_num(np.abs(values))
    reach = float(np.percentile(sizes, 90, axis=1).max() or sizes.max() or 1)
    return values, {"colorscale": DIFFERENCES, "zmin": -reach, "zmax": reach}
