"""With default settings, faults are named exactly in a model that is too deep to read in full."""

from pathlib import Path

import pytest
from support import JOBS, alarms, run_job, torchrun

import smdebug_stream as ss

DIVERGES_AT, DIES_AT, NAN_AT = 120, 20, 240
LONGEST_GAP = 65


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("deep") / "run"
    run_job(out, torchrun("deep.py", world=3))
    return ss.open_run(out)


def alarm_of(run, rule):
    [alert] = [alert for alert in alarms(run) if alert.rule == rule]
    return alert


def test_the_budget_bites(run):
    read = [step.select("outputs/*").present.sum(axis=1).min() for step in run.steps()]
    assert read[0] == 51 and min(read) < 51


def test_a_diverging_replica_is_named(run):
    alert = alarm_of(run, "replica_divergence")
    assert (alert.ranks, alert.tensor) == ((2,), "weights/30.weight")
    assert DIVERGES_AT <= alert.step <= DIVERGES_AT + LONGEST_GAP


def test_a_dead_layer_is_named(run):
    alert = alarm_of(run, "dead_relu")
    assert alert.tensor == "outputs/17" and DIES_AT < alert.step < NAN_AT


def test_a_nan_is_named_with_its_line_and_sample(run):
    alert = alarm_of(run, "non_finite")
    assert (alert.step, alert.ranks, alert.tensor) == (NAN_AT, (1,), "outputs/41")
    origin = alert.evidence["origin"]
    line = (JOBS / "deep.py").read_text().splitlines()[origin["line"] - 1]
    assert Path(origin["file"]).name == "deep.py" and "floor.sqrt()" in line
    assert origin["samples"] == [5]


def test_no_other_rule_is_misled(run):
    of_tensors = {alert.rule for alert in alarms(run)} - {"straggler", "slowdown"}  # a busy host's
    assert of_tensors == {"replica_divergence", "dead_relu", "non_finite"}
