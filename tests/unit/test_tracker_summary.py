"""What a run is reduced to for a tracker."""

from dataclasses import replace

import smdebug_stream as ss
from smdebug_stream.testing import make_step
from smdebug_stream.views.trackers import summary

NOWHERE = "127.0.0.1:1"


def summarize(items):
    summarizer = summary.Summarizer(NOWHERE, None)
    return [*(each for item in items for each in summarizer.take(item)), *summarizer.end()]


def test_a_long_run_gets_a_point_a_second_which_keeps_its_steps_extremes(monkeypatch):
    monkeypatch.setattr(summary, "DENSE_POINTS", 5)
    losses = {12: [-7.0, 2.0], 13: [1.0, 50.0]}
    steps = [
        make_step(step, {"losses/loss": losses.get(step, [1.0, 2.0])}, time=step / 8)
        for step in range(30)
    ]
    *points, _ = summarize(steps)
    assert [point.step for point in points] == [0, 1, 2, 3, 4, 12, 20, 28, 29]
    spreads = [(point.values["loss/min"], point.values["loss/max"]) for point in points[4:8]]
    assert spreads == [(1, 2), (-7, 2), (1, 50), (1, 2)]


def test_an_incident_is_told_as_it_begins_grows_worse_and_ends_and_a_remark_never():
    first = ss.Alert(id="a", incident="a", rule="loss_spike", time=1.0, message="spike")
    worse = replace(first, id="c", severity="critical")
    alerts = [
        replace(first, id="r", incident="r", severity="info"),
        first,
        replace(first, id="b", rule="straggler"),
        worse,
        replace(first, id="d", state="resolved", evidence={"resolves": "b"}),
        replace(worse, id="e", state="resolved", evidence={"resolves": "c"}),
    ]
    *notices, _ = summarize(alerts)
    assert [notice.alert.id for notice in notices] == ["a", "c", "e"]
