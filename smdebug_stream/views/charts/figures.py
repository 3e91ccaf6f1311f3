"""Builds Plotly figures, as JSON, from grids. A figure that would be empty is None.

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
from . import series
from .grids import Bins, Grid, StepRange
from .series import SeriesValues

Figure = dict[str, Any]
Trace = dict[str, Any]

RED = "#e5484d"
GREY = "#8b949e"
BAND = "rgba(139, 148, 158, 0.3)"
UNDONE = "rgba(210, 153, 34, 0.18)"
BROKEN = "rgba(229, 72, 77, 0.1)"
_SHADE = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "line": {"width": 0}}
UNDONE_LABEL = {"text": "undone", "textposition": "top left", "xanchor": "right"}
PHASE_COLOURS = ("#d66aa8", "#3b82f6", "#7cb8fb", "#a3acb8", "#3fae68")
LINE_COLOURS = (
    *("#3b82f6", "#2fa35c", "#9a6cf0", "#d29922"),
    *("#22a7b0", "#d66aa8", "#7d8590", "#7cb8fb"),
)
RUN_STYLES = ("#3b82f6", 4, 0.5), ("#e8710a", 1.4, 1)
SIZES = [[0, "#30306d"], [0.35, "#2f6f9f"], [0.7, "#4fbd8c"], [1, "#f4e96b"]]
"""A colour scale without red, which is reserved for non-finite values."""
DIFFERENCES = [[0, "#2f7df6"], [0.5, "rgba(139, 148, 158, 0.12)"], [1, "#f59e0b"]]
FAR_DIFFERENCES = [
    [0, "#5b21b6"],
    *([0.25 + place / 2, colour] for place, colour in DIFFERENCES),  # type: ignore[operator]
    [1, "#6b3410"],
]
"""Its outer quarters are logarithmic, for the few values that dwarf the rest."""
FAR = 3

MAX_LINES = len(LINE_COLOURS)
MAX_POINTS = 800
MAX_COLUMNS = 400
MAX_MARKED_POINTS = 60
MAX_MARKS = 10
MAX_SHADED = 50
ROW_PIXELS = 22
MAP_MARGIN = {"t": 22, "b": 84, "l": 0, "r": 4, "autoexpand": False}
"""A heat map's rows have fixed places, because their labels are HTML beside the figure."""
WIDE_RANGE = 100
"""Positive values whose largest is this many times their smallest get a logarithmic scale."""


def text(name: Any) -> str:
    escaped = html.escape(str(name), quote=False)
    return escaped.replace("%{", "%\u200b{")  # or Plotly would fill it in as a template


def numbers(values: Array, kind: str = "f4") -> dict[str, str]:
    """Encode values as a Plotly typed array, which is compact and can hold NaN."""
    with np.errstate(over="ignore"):
        data = base64.b64encode(values.astype(f"<{kind}").tobytes()).decode()
    return {"dtype": kind, "bdata": data, "shape": ",".join(map(str, values.shape))}


def over_steps(traces: list[Trace], span: StepRange, bins: Bins, **layout: Any) -> Figure:
    """A figure whose x axis is the steps of `span`. From `meta`, charts.js names a bin's steps."""
    axis: dict[str, Any] = {"range": [span.first - 0.5, span.last + 0.5], "tickformat": ",d"}
    if span.last - span.first < MAX_LINES:
        axis["dtick"] = 1
    meta = {"first": span.first, "last": span.last, "width": bins.width}
    return {"data": traces, "layout": {"xaxis": axis, "meta": meta, **layout}}


def marked(
    figure: Figure | None, marks: Sequence[tuple[int, str]], undone: Sequence[tuple[int, int]] = ()
) -> Figure | None:
    """Add a vertical line and a label at each marked step. Colliding labels are left out.

    `undone` has the first and the last step of each stretch that was rolled back, which is shaded.
    """
    if figure is None:
        return None
    layout = figure["layout"]
    first, last = layout["xaxis"]["range"]
    inside = [(step, label) for step, label in marks if first <= step <= last][:MAX_MARKS]
    style = {"color": RED, "width": 1, "dash": "dot"}
    upright = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": style}
    layout.setdefault("shapes", [])
    layout["shapes"] += [upright | {"x0": step, "x1": step} for step, _ in inside]
    shade = _SHADE | {"fillcolor": UNDONE, "label": UNDONE_LABEL}
    shown = [(a - 0.5, b + 0.5) for a, b in undone if a <= last and b >= first][-MAX_SHADED:]
    layout["shapes"] += [shade | {"x0": max(a, first), "x1": min(b, last)} for a, b in shown]
    above = {"yref": "paper", "y": 1, "yanchor": "bottom", "showarrow": False}
    layout["annotations"] = []
    for step, label in inside:
        if all(abs(step - each["x"]) > (last - first) / 4 for each in layout["annotations"]):
            side = "right" if step > (first + last) / 2 else "left"
            own = {"x": step, "xanchor": side, "text": text(label), "font": {"color": RED}}
            layout["annotations"].append(above | own)
    return figure


def line(grid: Grid, row: int, name: str, colour: str, **more: Any) -> Trace:
    """A line for one row. Where a bin covers several steps, it goes through both extremes."""
    shown = np.isfinite(grid.high[row]) | grid.non_finite[row]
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
    """A shaded band between one row's lowest and highest values."""
    shown = np.isfinite(grid.high[row])
    shared = {"x": numbers(grid.bins.middles[shown], "f8"), "mode": "lines", "name": text(name)}
    shared["line"] = {"color": GREY, "width": 0.6}
    lowest = shared | {"y": numbers(grid.low[row, shown]), "showlegend": False}
    return [
        lowest,
        shared | {"y": numbers(grid.high[row, shown]), "fill": "tonexty", "fillcolor": fill},
    ]


def with_non_finite(figure: Figure, grid: Grid, name: str = "not finite") -> Figure:
    """Shade the steps at which some value is not finite, and mark them above the plot.

    The marks have an axis of their own, since any place on the values' axis would be untrue.
    """
    is_broken, layout = grid.non_finite.any(axis=0), figure["layout"]
    if not is_broken.any():
        return figure
    x = grid.bins.middles[is_broken]
    figure["data"].append(
        {
            "x": numbers(x, "f8"),
            "y": numbers(np.ones(len(x))),
            "yaxis": "y2",
            "cliponaxis": False,
            "mode": "markers",
            "marker": {"symbol": "x", "color": RED, "size": 6},
            "hovertemplate": "not finite<extra></extra>",
            "name": text(name),
        }
    )
    layout["yaxis2"] = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
    layout["showlegend"] = True
    edges = np.flatnonzero(np.diff(np.r_[0, is_broken, 0])).reshape(-1, 2)[:MAX_SHADED]
    layout.setdefault("shapes", []).extend(
        _SHADE | {"fillcolor": BROKEN, "x0": x0, "x1": x1}
        for x0, x1 in (grid.bins.first + edges * grid.bins.width - 0.5).tolist()
    )
    return figure


def grid_of(rows: SeriesValues, span: StepRange, groups: Sequence[Sequence[int]]) -> Grid:
    """Bin a series into a grid, with a row for each group of its columns."""
    steps, values = series.within(rows, span)
    grid = Grid(len(groups), Bins(span.first, span.last, MAX_POINTS))
    for row, group in enumerate(groups if len(steps) else ()):
        for own in values[:, group].T:
            grid.add(row, steps[own != series.ABSENT], own[own != series.ABSENT])
    return grid


def ranks_with_lines(world: int, blamed: Sequence[int], picked: Sequence[int] = ()) -> list[int]:
    """The ranks that get a line: those picked, or all of a few, or else the blamed ones."""
    if chosen := [rank for rank in dict.fromkeys(picked) if rank < world]:
        return chosen[:MAX_LINES]
    if world <= MAX_LINES:
        return list(range(world))
    return [rank for rank in blamed if rank < world][:MAX_LINES]


def by_rank(
    grid: Grid, span: StepRange, line_ranks: Sequence[int], blamed: Sequence[int], broken: str
) -> Figure | None:
    """A line for each of `line_ranks`. A further row in the grid is a band for the others.

    `broken` is the legend's entry for values that are not finite.
    """
    if grid.is_empty:
        return None
    traces = []
    if np.isfinite(grid.high[len(line_ranks) :]).any():
        traces += band(grid, len(line_ranks), "the other ranks" if line_ranks else "all ranks")
    blamed_on_top = sorted(range(len(line_ranks)), key=lambda row: line_ranks[row] in blamed)
    for row in blamed_on_top:
        colour = RED if line_ranks[row] in blamed else LINE_COLOURS[row]
        traces.append(line(grid, row, f"rank {line_ranks[row]}", colour))
    figure = over_steps(traces, span, grid.bins, showlegend=True, yaxis=_y_axis([grid], False))
    return with_non_finite(figure, grid, broken)


def curves(
    grid: Grid, span: StepRange, names: Sequence[str], may_be_log: bool = False
) -> Figure | None:
    """A line for each of the grid's rows."""
    if grid.is_empty:
        return None
    traces = [
        line(grid, row, name, LINE_COLOURS[row], showlegend=bool(name))
        for row, name in enumerate(names)
    ]
    scale = _y_axis([grid])
    if may_be_log and is_wide(grid.low, grid.high):
        decades = np.log10(np.nanmax(grid.high) / np.nanmin(grid.low))
        scale = {"type": "log", "dtick": int(decades // 6) + 1}
    figure = over_steps(traces, span, grid.bins, showlegend=len(names) > 1, yaxis=scale)
    return with_non_finite(figure, grid)


def overlay(grids: Sequence[Grid], span: StepRange, names: Sequence[str]) -> Figure | None:
    """Two runs' curves in one chart. The first is wider, so it shows where they coincide."""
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
    figure = over_steps(traces, span, grids[0].bins, showlegend=True, yaxis=_y_axis(grids))
    for grid, name in zip(grids, names, strict=True):
        with_non_finite(figure, grid, f"not finite in {name}")
    return figure


def _y_axis(grids: Sequence[Grid], from_zero: bool = True) -> dict[str, Any]:
    """No axis without a finite value. Around a constant, Plotly would leave 1 on each side."""
    lowest = np.fmin.reduce([np.fmin.reduce(grid.low, None) for grid in grids])
    highest = np.fmax.reduce([np.fmax.reduce(grid.high, None) for grid in grids])
    if np.isnan(highest):
        return {"visible": False}
    return {"range": [0, 2 * highest]} if from_zero and lowest == highest > 0 else {}


def is_wide(low: Array, high: Array) -> bool:
    lowest, highest = np.fmin.reduce(low, None), np.fmax.reduce(high, None)
    return bool(lowest > 0 and highest > WIDE_RANGE * lowest)


def throughput(timing: SeriesValues) -> tuple[SeriesValues, str]:
    """Samples or steps a second, worked out from the timing series, and which unit it is."""
    steps, values = timing
    if not len(steps):
        return timing, ""
    has_samples = values[:, series.SAMPLES].all()
    seconds = values[:, series.DURATION]
    rate = (values[:, series.SAMPLES] if has_samples else 1) / np.where(seconds > 0, seconds, 1)
    unit = "samples a second" if has_samples else "steps a second"
    return (steps[seconds > 0], rate[seconds > 0, None]), unit


def phases_over_time(timing: SeriesValues, span: StepRange) -> Figure | None:
    """Stacked bars of each phase's time. A bar that covers several steps shows the slowest."""
    steps, values = series.within(timing, span)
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
    return over_steps(traces, span, bins, barmode="stack", showlegend=True)


def heat_map(
    grid: Grid, span: StepRange, values: Array, centre: Array | None, unit: str
) -> Figure | None:
    """A heat map of `values`. With `centre`, the colours show the difference from it."""
    if grid.is_empty:
        return None
    place = {"type": "heatmap", "x0": grid.bins.middles[0], "dx": grid.bins.width, "y0": 0, "dy": 1}
    place |= {"hoverongaps": False, "ygap": 1}
    colours, scale = _differences(values - centre) if centre is not None else _sizes(values)
    bar = {
        "orientation": "h",
        "thickness": 8,
        "len": 200,
        "tickangle": 0,
        "lenmode": "pixels",
        "outlinewidth": 0,
    }
    bar |= {"x": 1, "xanchor": "right", "y": 0, "yanchor": "top", "ypad": 30, "xpad": 14}
    traces = [
        place
        | scale
        | {
            "z": numbers(colours),
            "customdata": numbers(values),
            "colorbar": bar | scale.get("colorbar", {}),
            "hovertemplate": f"%{{x}}: %{{customdata:,.4~g}} {unit}<extra></extra>",
        }
    ]
    if grid.non_finite.any():
        red = {"colorscale": [[0, RED], [1, RED]], "showscale": False}
        hover = {"hovertemplate": "%{x}: not finite<extra></extra>"}
        traces.append(place | red | hover | {"z": numbers(np.where(grid.non_finite, 1, np.nan))})
    rows = {"range": [len(values) - 0.5, -0.5], "showgrid": False, "showticklabels": False}
    height = MAP_MARGIN["t"] + MAP_MARGIN["b"] + ROW_PIXELS * len(values)
    figure = over_steps(
        traces, span, grid.bins, hovermode="closest", margin=MAP_MARGIN, height=height
    )
    figure["layout"]["xaxis"]["automargin"] = False
    figure["layout"]["yaxis"] = rows | {"automargin": False}
    return figure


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
    """A diverging colour scale. Its linear part ends at the highest 90th percentile of any row.

    So one huge value neither makes all the others pale, nor looks like them.
    """
    sizes = np.nan_to_num(np.abs(values), posinf=0)
    largest = float(sizes.max()) or 1.0
    reach = float(np.percentile(sizes, 90, axis=1).max()) or largest
    if largest <= FAR * reach:
        return values, {"colorscale": DIFFERENCES, "zmin": -largest, "zmax": largest}
    beyond = np.log(np.maximum(sizes / reach, 1)) / np.log(largest / reach)
    ticks = [f"{each:,.3g}" if abs(each) < 1000 else f"{each:,.0f}" for each in (reach, largest)]
    labels = {"tickvals": [-2, -1, 1, 2], "ticktext": [*(f"−{t}" for t in ticks[::-1]), *ticks]}
    scale = {"colorscale": FAR_DIFFERENCES, "zmin": -2, "zmax": 2, "colorbar": labels}
    return np.sign(values) * (np.minimum(sizes / reach, 1) + beyond), scale


def stacked_bars(labels: list[str], parts: list[tuple[str, Array, str]], unit: str) -> Figure:
    """A horizontal bar for each label, stacked from parts: (name, values, colour)."""
    shared = {"type": "bar", "orientation": "h", "y": labels}
    bars = [
        shared | {"x": numbers(values), "name": name, "marker": {"color": colour}}
        for name, values, colour in parts
    ]
    layout = {
        "barmode": "stack",
        "xaxis": {"title": {"text": unit}},
        "yaxis": {"autorange": "reversed"},
        "height": 130 + 24 * len(labels),
        "hovermode": "closest",
        "showlegend": len(parts) > 1,
        "legend": {"y": 1, "yanchor": "bottom", "yref": "paper"},
    }
    return {"data": bars, "layout": layout}
