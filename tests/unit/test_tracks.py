"""The numbers behind the charts: stored and live ones agree, and rows come in a useful order."""

import numpy as np
import pytest
from made_runs import store

import smdebug_stream as ss
from smdebug_stream.testing import make_step
from smdebug_stream.views.charts import row_order, series
from smdebug_stream.views.charts.grids import Bins, Grid, GridReader, StepRange


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    steps = []
    for step in range(6):
        tensors = {
            "losses/loss": [1.0, np.nan if step == 4 else 2.0, 3.0 + step],
            "gradients/copy": [3.0 * step] * 3,
            "gradients/part": [0.0, 4.0 * step, 0.0],
        }
        info = {"gradients/part": {"replicas": "", "shards": "0-2"}}
        signals = [ss.Signals(learning_rates=(0.1, step / 10))] * 3
        phases = {"forward": [0.1, 0.2, 0.3]}
        steps.append(make_step(step, tensors, info=info, signals=signals, phases=phases, samples=4))
    return ss.open_run(store(tmp_path_factory.mktemp("series"), steps))


@pytest.mark.parametrize(
    ("source", "last"),
    [
        (series.loss([0]), [1, 2, 8]),
        (series.loss([0, 1, 2]), [1, 2, 8, series.ABSENT, series.ABSENT]),
        (series.NORM, [25]),
        (series.RATE, [0.5]),
        (series.TIMING, [0, 0.2, 0, 0, 0, 0.2, 12]),
    ],
)
def test_a_series_is_the_same_from_the_store_and_from_a_live_step(run, source, last):
    steps, values = series.concatenate(list(source.read(GridReader(run, 3), StepRange(0, 5, 0))))
    assert steps.tolist() == list(range(6))
    np.testing.assert_allclose(values, [source.of_step(step) for step in run.steps()])
    np.testing.assert_allclose(values[-1], last)


def test_a_large_model_begins_folded_and_opens_where_asked():
    names = [f"weights/model.layers.{n}.{part}" for n in range(30) for part in ("mlp.w", "attn.w")]
    folded = row_order.tree_rows(names)
    assert [row.label for row in folded] == ["model.layers", *map(str, range(30))]
    opened = row_order.tree_rows(names, ["model.layers.1"])
    assert [(row.label, row.tensor) for row in opened[3:5]] == [
        ("mlp.w", names[2]),
        ("attn.w", names[3]),
    ]


def test_ranks_come_by_host_with_the_blamed_then_the_broken_then_the_odd():
    grid = Grid(8, Bins(0, 0, 1))
    grid.add(np.arange(8), np.zeros(8, int), np.array([1, 1, 1, 0.2, 1, np.nan, 1, 1]))
    hosts = {rank: str(rank // 2) for rank in range(8)}
    assert row_order.outliers_first(grid, hosts, blamed=[7]) == [7, 6, 5, 4, 3, 2, 0, 1]
