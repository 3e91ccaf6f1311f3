"""What readers make of a stored run whose tensors were read in rotation."""

import numpy as np
import pytest
from made_runs import event, store
from rotating import WHOLE_STEPS, deep_model, rotated

import smdebug_stream as ss
from smdebug_stream.views.analysis.live import LiveState
from smdebug_stream.views.charts.grids import GridReader, StepRange
from smdebug_stream.views.export.prometheus import PrometheusExporter
from smdebug_stream.views.terminal import summary

STEPS = 60
SPAN = StepRange(0, STEPS - 1, 0)


def steps_of(schedule, **options):
    return list(rotated(deep_model(range(STEPS), **options), schedule))


def stored(folder, schedule, **options):
    joins = [event("join", rank, world=3, host="here") for rank in range(3)]
    return ss.open_run(store(folder, [*joins, *steps_of(schedule, **options)]))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("rotated") / "run", "every 8")


def test_the_summary_says_how_often_each_collection_was_read(run):
    [line] = [line for line in summary.describe(run) if "capture.budget," in line]
    assert "each layer's output was read every 8 steps" in line
    assert "each weight and its gradient were read every 8 steps" in line


def test_a_heat_map_holds_each_reading_until_the_next(run):
    grid = GridReader(run, 3).by_tensor(SPAN, ["weights/l0.weight"], "mean", 400)
    read_at = [step.step for step in run.steps() if "weights/l0.weight" in step]
    assert len(read_at) == WHOLE_STEPS + 6
    latest = [max(each for each in read_at if each <= step) for step in range(STEPS)]
    assert grid.high[0].tolist() == pytest.approx([1 + step / 1e4 for step in latest])


def test_the_stored_gradient_norm_is_the_live_one(run):
    [(steps, norms)] = GridReader(run, 3).gradient_norms(SPAN)
    assert steps.tolist() == list(range(STEPS))
    np.testing.assert_allclose(norms, [step.gradient_norm for step in run.steps()])


def test_prometheus_keeps_a_gauge_between_two_readings():
    exporter = PrometheusExporter(LiveState(), ("weights/*",))
    for step in steps_of("every 8"):
        exporter.take(step)
    samples = exporter.collect()[-1].samples
    assert len({sample.labels["tensor"] for sample in samples}) == 6


def test_runs_with_different_periods_are_the_same_and_say_how_coarsely(run, tmp_path):
    for sources in (run, stored(tmp_path, "uneven")), (steps_of("every 8"), steps_of("uneven")):
        assert ss.diff(*sources) == ss.Comparison(steps=STEPS, difference=None, every=16)


def test_a_difference_in_a_rotation_says_when_it_may_have_begun(run, tmp_path):
    def change(plan):
        plan.values["weights/l0.weight"] += plan.step >= 27

    found = ss.diff(run, stored(tmp_path, "every 2", fault=change)).difference
    assert (found.step, found.tensor, found.every, found.unshared) == (
        32,
        "weights/l0.weight",
        8,
        "",
    )
    assert "only every 8 steps" in found.message and "from step 24 on" in found.message
