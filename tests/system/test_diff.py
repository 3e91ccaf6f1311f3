"""`diff` and `--reference` on two real ranks, with one planted change of each cause."""

import json

import pytest
from support import alarms, cli, run_job, torchrun

import smdebug_stream as ss
from smdebug_stream import operators
from smdebug_stream.testing import run_rules

STEPS = 8
CHANGES = {
    "weights": (0, (0, 1), "weights/head.bias"),
    "inputs": (4, (1,), "inputs/0"),
    "forward": (4, (1,), "outputs/gate"),
    "backward": (4, (1,), "local_gradients/stem.weight"),
    "exchange": (4, (0, 1), "gradients/stem.weight"),
    "optimizer": (5, (0, 1), "weights/stem.weight"),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    out = tmp_path_factory.mktemp("plain") / "run"
    run_job(out, torchrun("changed.py", "none"))
    return out


@pytest.fixture(scope="module")
def trainings(tmp_path_factory):
    """By change, its steps. One job has them all, since starting one takes the time."""
    out = tmp_path_factory.mktemp("changed") / "run"
    names = ["none", *CHANGES]
    run_job(out, torchrun("changed.py", *names))
    steps = [step.renumbered(step.step % STEPS) for step in ss.open_run(out).steps()]
    return {name: steps[at * STEPS : (at + 1) * STEPS] for at, name in enumerate(names)}


@pytest.mark.parametrize("cause", CHANGES)
def test_each_cause_is_named(plain, trainings, cause):
    found = ss.diff(plain, trainings[cause]).difference
    assert (found.cause, found.step, found.ranks, found.tensor) == (cause, *CHANGES[cause])
    [alert] = run_rules(operators.Reference(run=str(plain)), trainings[cause])
    assert (alert.evidence["cause"], alert.step, alert.ranks, alert.tensor) == (
        cause,
        *CHANGES[cause],
    )


def test_equal_runs_are_the_same(plain, trainings):
    found = ss.diff(plain, trainings["none"])
    assert vars(found) == {"steps": STEPS, "difference": None, "every": 1}
    assert run_rules(operators.Reference(run=str(plain)), trainings["none"]) == []
    result = cli("diff", plain, plain, "--json")
    assert (result.returncode, json.loads(result.stdout)) == (0, {"same": True, "steps": STEPS})


def test_a_tolerance_passes_over_rounding(plain, trainings):
    assert ss.diff(plain, trainings["exchange"], tolerance=0.02).same
    found = ss.diff(plain, trainings["forward"], tolerance=1e-5).difference
    assert found.tensor == found.growth[0][0] == "outputs/gate"


def test_a_reference_makes_a_regression_test(plain, tmp_path):
    flags = "--reference", plain, "--stop-on", "reference"
    run_job(tmp_path / "run", torchrun("changed.py", "backward"), *flags, status=86)
    [alert] = alarms(ss.open_run(tmp_path / "run"))
    assert (alert.rule, alert.step, alert.ranks, alert.phase) == ("reference", 4, (1,), "backward")
    result = cli("diff", plain, tmp_path / "run", "--json")
    said = json.loads(result.stdout)
    assert result.returncode == 1 and said["message"] == alert.message
    assert [said[key] for key in ("same", "step", "ranks", "cause")] == [False, 4, [1], "backward"]


def test_a_reference_that_is_no_run_is_refused_before_the_job(tmp_path):
    result = cli("run", "--out", tmp_path / "a", "--reference", tmp_path / "none", "--", "true")
    assert result.returncode == 2 and "none" in result.stderr and not (tmp_path / "a").exists()
