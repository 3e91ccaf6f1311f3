"""Chooses what the report's charts show: all attempts at once, and no more than fits a page."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...events.records import PHASES, Alert
from ...events.rows import Array
from ...store.run import Run
from ..charts import figures, model_tree, rank_order, tracks
from ..charts.binning import Bins, Grid, StepRange, column, indices
from ..charts.figures import LINE_COLOURS, MAX_LINES, Figure, numbers
from ..charts.grids import Readings

MAX_ROWS = 64
LONGEST_LABEL = 60
MAX_FEATURES = 20
FEW_RANKS = 16
"""Up to this many, each rank gets a bar of its own."""
SLOWEST_RANKS = 12


class Figures:
    def __init__(self, run: Run, trained: pa.Table, leads: list[Alert]) -> None:
        """`trained` holds the training rows of `steps`, and `leads` one alert for each incident."""
        self._run = run
        self._trained = trained
        self._marks = [(alert.step, alert.rule) for alert in leads]
        self._step = column(trained, "step")
        self._rank = column(trained, "rank")
        self._span = StepRange(int(self._step.min()), int(self._step.max()))
        self._world = int(self._rank.max()) + 1
        self._readings = Readings(run, self._world)
        blamed = (rank for alert in leads for rank in alert.ranks if rank < self._world)
        self._blamed = list(dict.fromkeys(blamed))[:MAX_LINES]

    def loss(self) -> Figure | None:
        lined = figures.lined_ranks(self._world, self._blamed)
        rows = tracks.joined(list(tracks.loss(lined).read(self._readings, self._span)))
        return figures.marked(figures.loss(rows, self._span, lined, self._blamed), self._marks)

    def waits(self) -> Figure | None:
        if not column(self._trained, "sync").any():
            return None
        grid = self._readings.by_rank(self._span, "sync", figures.MAX_COLUMNS)
        ranks = rank_order.outliers_first(grid, {}, self._blamed)[:MAX_ROWS]
        usual = rank_order.usual(grid)
        shown = grid.grouped([[rank] for rank in ranks])
        figure = figures.heat(shown, self._span, shown.furthest_from(usual), usual, "ms")
        return figures.marked(_labelled(figure, [f"rank {rank}" for rank in ranks]), self._marks)

    def gradients(self) -> Figure | None:
        names = self._readings.names_in("gradients") or self._readings.names_in("local_gradients")
        if not names:
            return None
        rows = [row for row in model_tree.rows(names) if not row.is_open]
        groups = np.array_split(np.arange(len(rows)), min(len(rows), MAX_ROWS))
        members = [[place for at in group for place in rows[at].members] for group in groups]
        grid = self._readings.by_tensor(self._span, names, "l2", figures.MAX_COLUMNS)
        grid = grid.grouped(members)
        labels = [
            rows[group[0]].path[-LONGEST_LABEL:] + " …" * (len(own) > 1)
            for group, own in zip(groups, members, strict=True)
        ]
        return _labelled(figures.heat(grid, self._span, grid.high, None, ""), labels)

    def phase_means(self) -> Array:
        """[rank, phase] in seconds. The first step, which warms up, is left out."""
        steady = (self._step > self._span.first) | (self._span.first == self._span.last)
        ranks = self._rank[steady]
        sums = [
            np.bincount(ranks, column(self._trained, phase)[steady], self._world)
            for phase in PHASES
        ]
        steps_of_rank = np.bincount(ranks, minlength=self._world).clip(1)
        return np.column_stack(sums) / steps_of_rank[:, None]

    def phases(self) -> Figure | None:
        means_ms = self.phase_means() * 1000
        if not means_ms.any():
            return None
        ranks = list(range(self._world))
        if self._world > FEW_RANKS:
            work = means_ms.sum(axis=1) - means_ms[:, PHASES.index("sync")]
            slowest = np.argsort(-work)[:SLOWEST_RANKS]
            usual = np.argsort(work)[self._world // 2]
            ranks = list(dict.fromkeys([*self._blamed, *slowest, usual]))
        labels = [f"rank {rank}" for rank in ranks]
        series = zip(PHASES, means_ms[ranks].T, figures.PHASE_COLOURS, strict=True)
        return _bars(labels, list(series), "ms a step")

    def scalars(self) -> Figure | None:
        names = self._readings.names_in("scalars")[:MAX_LINES]
        grid = self._readings.by_tensor(self._span, names, "mean", figures.MAX_POINTS)
        labels = [name.removeprefix("scalars/") for name in names]
        if figure := figures.curves(grid, self._span, labels):
            figure["layout"]["showlegend"] = True
        return figure

    def importance(self) -> Figure | None:
        name = "feature_importance/gain"
        if name not in self._readings.names:
            return None
        saved = self._run.table("tensors", ["step"], tensors=name)
        if not len(saved):
            return None
        shares = self._run.tensor(name, pc.max(saved["step"]).as_py())
        top = np.argsort(-shares)[:MAX_FEATURES]
        labels = [f"feature {index}" for index in top]
        return _bars(labels, [("share", shares[top], LINE_COLOURS[0])], "share")


def _labelled(figure: Figure | None, labels: Sequence[str]) -> Figure | None:
    if figure:
        ticks = {"tickvals": list(range(len(labels))), "ticktext": list(map(figures.text, labels))}
        figure["layout"]["yaxis"] |= ticks | {"showticklabels": True}
        figure["layout"] |= {"height": 110 + 16 * max(len(labels), 3), "margin": {"b": 72}}
    return figure


def _bars(labels: list[str], series: list[tuple[str, Array, str]], unit: str) -> Figure:
    shared = {"type": "bar", "orientation": "h", "y": labels}
    bars = [
        shared | {"x": numbers(values), "name": name, "marker": {"color": colour}}
        for name, values, colour in series
    ]
    layout = {
        "barmode": "stack",
        "xaxis": {"title": {"text": unit}},
        "yaxis": {"autorange": "reversed"},
        "height": 130 + 24 * len(labels),
        "hovermode": "closest",
        "showlegend": len(series) > 1,
        "legend": {"y": 1, "yanchor": "bottom", "yref": "paper"},
    }
    return {"data": bars, "layout": layout}


def system(samples: pa.Table) -> Figure | None:
    """The busiest host or GPU at each moment."""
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
    grid.add(indices(samples, "kind", names), seconds, column(samples, "value"))
    grid.low = grid.high
    if figure := figures.curves(grid, span, [name.removesuffix("_percent") for name in names]):
        figure["layout"]["xaxis"]["ticksuffix"] = " s"
        figure["layout"]["yaxis"] = {"ticksuffix": "%", "range": [0, 102]}
    return figure
