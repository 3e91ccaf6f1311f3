"""One job that logs to W&B, TensorBoard's writers, MLflow, Lightning and Trainer."""

import pytest
from support import alarms, python, run_job

import smdebug_stream as ss


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logged")
    run_job(folder / "run", python("logging_metrics.py", folder))
    return ss.open_run(folder / "run")


def readings(run, name):
    rows = run.table("stats", ["step", "count", "mean"], tensors=f"scalars/{name}").to_pylist()
    assert all(row["count"] == 1 for row in rows)
    return sorted((row["step"], row["mean"]) for row in rows)


def test_each_number_is_stored_once_at_its_step_and_nothing_else_is(run):
    for name in ("in_step", "nested/a", "shared", "group/a", "batch"):
        assert readings(run, name) == [(step, step) for step in range(35)], name
    assert readings(run, "from_lightning") == [(35, 0), (36, 1), (37, 2)]
    losses = {step.step: step.loss[0] for step in run.steps()}
    assert readings(run, "loss") == [
        (step, pytest.approx(losses[step], abs=1e-4)) for step in (38, 39, 40)
    ]
    assert not run.tensor_names("scalars/text", "scalars/list*", "scalars/train/*")
    assert run.events("fault") == []
    [alert] = alarms(run)
    assert (alert.rule, alert.step) == ("reward_collapse", 30) and "since step 10" in alert.message
