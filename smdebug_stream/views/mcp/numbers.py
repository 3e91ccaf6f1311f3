"""The small tables of numbers that the tools `series` and `compare_ranks` answer with."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import Error
from ...events.ranks import to_label
from ...events.records import PHASES
from ...events.rows import Array
from ...events.stats import Stats
from ..analysis.live import work_seconds
from ..charts import series as step_series
from ..charts.grids import QUANTITIES, UNITS, Bins, Grid, StepRange
from ..web.watched_run import WatchedRun

_OF_THE_MODEL = {"gradient_norm": "norm", "learning_rate": "rate"}
MEASURES = (*_OF_THE_MODEL, *(name for name in QUANTITIES if name != "loss"))
"""The series that are no tensor's."""
MAX_BINS = 60
MAX_RANKS = 16
MAX_TENSORS = 12


def series(
    watched: WatchedRun, span: StepRange, name: str, statistic: str | None, rank: int | None
) -> dict[str, Any]:
    """A row for each bin of steps, with its extremes and the ranks that had them."""
    reader = watched.now().reader
    if rank is not None and rank >= reader.world:
        raise Error(f"the run's ranks are {to_label(range(reader.world))}")
    name = "losses/loss" if name == "loss" else name
    if name in _OF_THE_MODEL:
        assert span.attempt is not None
        values = watched.series_values(_OF_THE_MODEL[name], span.attempt, [])
        steps, rows = step_series.within(values, span)
        grid, unit = Grid(1, Bins(span.first, span.last, MAX_BINS)), ""
        grid.add(0, steps, rows.reshape(-1))
    elif name in MEASURES:
        grid, unit = reader.by_rank(span, name, MAX_BINS), UNITS[name]
    elif name in reader.names:
        is_a_number = name.startswith(("losses/", "scalars/", "routing/"))
        unit = statistic or ("mean" if is_a_number else "l2")
        grid = reader.tensor_by_rank(span, name, unit, MAX_BINS, np.arange(reader.world))
    else:
        similar = [each for each in reader.names if name.casefold() in each.casefold()][:5]
        similar = similar or difflib.get_close_matches(name[:200], [*MEASURES, *reader.names])
        raise Error(
            f"nothing is called {name!r:.200}; list_tensors gives names. Similar: {similar}"
        )
    ranks = np.arange(len(grid.high)) if rank is None or name in _OF_THE_MODEL else np.array([rank])
    columns = ["step", "min", "max"] + ["rank_of_min", "rank_of_max"] * (len(ranks) > 1)
    return {
        "name": name,
        "values": unit,
        **_role_of(watched),
        "attempt": span.attempt,
        "steps_in_a_row": grid.bins.width,
        "columns": columns,
        "rows": [row[: len(columns)] for row in _rows(grid, ranks)],
        "not_finite": [
            {"step": step, **({} if name in _OF_THE_MODEL else {"ranks": to_label(ranks[own])})}
            for step, own in zip(grid.bins.starts, grid.non_finite[ranks].T, strict=True)
            if own.any()
        ],
    }


def _rows(grid: Grid, ranks: Array) -> Iterator[list[Any]]:
    for step, low, high in zip(
        grid.bins.starts, grid.low[ranks].T, grid.high[ranks].T, strict=True
    ):
        if np.isfinite(high).any():
            least, most = np.nanargmin(low), np.nanargmax(high)
            yield [step, _rounded(low[least]), _rounded(high[most]), ranks[least], ranks[most]]


def ranks_at(watched: WatchedRun, span: StepRange, pattern: str) -> dict[str, Any]:
    """The ranks of one step, slowest first, and the tensors in which they differ."""
    step = next(watched.now().run.steps(steps=span.first, attempt=span.attempt), None)
    if step is None:
        raise Error(f"nothing is stored of step {span.first}")
    hosts = watched.charts(span).hosts()
    work = work_seconds(step)
    has_loss = step["losses/loss"].present if "losses/loss" in step else np.zeros(len(work), bool)
    order = np.lexsort((-work, ~(has_loss & np.isnan(step.loss))))
    rows = [
        [step.ranks[at], hosts.get(step.ranks[at], "")]
        + [_rounded(step.loss[at]) if has_loss[at] else None]
        + [_rounded(1000 * step.phases[phase][at], 4) for phase in PHASES]
        for at in order[:MAX_RANKS]
    ]
    stats = step.select(pattern)
    return {
        "step": step.step,
        **_role_of(watched),
        "attempt": span.attempt,
        "missing_ranks": to_label(step.missing),
        "columns": ["rank", "host", "loss", *(f"{phase}_ms" for phase in PHASES)],
        "slowest_first": rows,
        "ranks_left_out": len(order) - len(rows),
        "median_work_ms": _rounded(1000 * np.median(work), 4),
        "tensors_compared": len(stats.names),
        "not_finite_in_order": _first(list(_non_finite(stats))),
        "replicas_that_differ": _first(list(_differing_replicas(stats))),
        "widest_spread_of_l2": _first(_widest(stats)),
    }


def _non_finite(stats: Stats) -> Iterator[dict[str, Any]]:
    is_bad = stats.non_finite
    when = np.where(is_bad, stats.order, np.inf).min(axis=0, initial=np.inf)
    for column in np.argsort(when, kind="stable")[: is_bad.any(axis=0).sum()]:
        yield {"tensor": stats.names[column], "ranks": to_label(stats.ranks[is_bad[:, column]])}


def _differing_replicas(stats: Stats) -> Iterator[dict[str, Any]]:
    fingerprints = stats.fingerprint
    for _, copies in stats.replica_groups():
        for column in np.flatnonzero(copies.sum(axis=0) > 1):
            ranks, own = stats.ranks[copies[:, column]], fingerprints[copies[:, column], column]
            if (own != own[0]).any():
                alike = sorted((ranks[own == each] for each in np.unique(own)[:MAX_RANKS]), key=len)
                yield {"tensor": stats.names[column], "alike": [to_label(each) for each in alike]}


def _widest(stats: Stats) -> list[dict[str, Any]]:
    norms = np.where(stats.present & ~stats.non_finite, stats.l2, np.nan)
    low, high = np.fmin.reduce(norms, initial=np.nan), np.fmax.reduce(norms, initial=np.nan)
    differing = np.flatnonzero(high > low)
    return [
        {
            "tensor": stats.names[column],
            "min": _rounded(low[column]),
            "max": _rounded(high[column]),
            "rank_of_min": stats.ranks[np.nanargmin(norms[:, column])],
            "rank_of_max": stats.ranks[np.nanargmax(norms[:, column])],
        }
        for column in differing[np.argsort(low[differing] / high[differing], kind="stable")]
    ]


def _role_of(watched: WatchedRun) -> dict[str, str]:
    return {"role": watched.role} if watched.role else {}


def _first(items: list[Any]) -> list[Any]:
    rest = len(items) - MAX_TENSORS
    return items[:MAX_TENSORS] + [f"({rest:,} more left out; narrow the pattern)"] * (rest > 0)


def _rounded(value: float, digits: int = 6) -> float:
    return float(f"{value:.{digits}g}")
