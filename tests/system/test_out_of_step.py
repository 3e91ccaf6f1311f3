"""Real ranks that fall out of step. Each job ends in an error, and is one incident."""

import pytest
from support import alarms, run_job, torchrun

import smdebug_stream as ss


def failed(tmp_path, *faults, flags=()):
    run_job(tmp_path / "run", torchrun("out_of_step.py", *faults), *flags, status=1)
    run = ss.open_run(tmp_path / "run")
    found = alarms(run)
    assert len({alert.incident for alert in found}) == 1
    assert {rank for alert in found for rank in alert.ranks} == {1}
    assert run.events("fault") == []
    return run, [alert.message.splitlines()[0] for alert in found], found


def test_a_skipped_backward_pass_and_an_unused_parameter(tmp_path):
    _, said, _ = failed(tmp_path, "skip", "unused")
    assert "rank 1 skipped a backward pass at step 5, and is out of step" in said
    assert "rank 1 left vision.weight and 1 more without a gradient at step 9" in said


def test_a_collective_that_one_rank_calls_alone(tmp_path):
    _, said, found = failed(tmp_path, "alone")
    assert said[0] == "rank 1 called barrier alone, at step 10"
    assert "out_of_step.py" in found[0].message


@pytest.mark.slow
def test_an_exception_that_waits_at_a_barrier(tmp_path):
    (tmp_path / "a.toml").write_text("rules.hang.min_seconds = 3")
    _, said, _ = failed(tmp_path, "finally", flags=["--config", tmp_path / "a.toml"])
    assert said[0].endswith("rank 1 waits for the others after raising KeyError: 'a bad sample'")


def test_the_step_in_which_a_rank_raises_is_stored_and_judged(tmp_path):
    run, said, _ = failed(tmp_path, "nan")
    assert said[0] == "non-finite values began on rank 1, step 10, in inputs/0 (input)"
    assert [step.step for step in run.steps()] == list(range(10))
    *_, last = run.steps(unfinished=True)
    assert last.step == 10 and last["inputs/0"].nan_count[-1] == 32
