"""`--skip-non-finite` where only one rank's shard shows the fault."""

from support import alarms, run_job, torchrun

import smdebug_stream as ss


def test_all_shards_skip_together_and_stop_together(tmp_path):
    job = torchrun("one_bad_shard.py")
    result = run_job(tmp_path / "run", job, "--skip-non-finite", status=86)
    assert result.stdout.count("ended at 15") == 2
    run = ss.open_run(tmp_path / "run")
    steps = list(run.steps())
    assert steps[3]["gradients/weight"].non_finite.tolist() == [False, True]
    marks = [step["weights/weight"].fingerprint.tolist() for step in steps]
    unchanged = [step for step in range(len(marks) - 1) if marks[step] == marks[step + 1]]
    assert unchanged == [3, *range(6, 15)]
    assert [alert.rule for alert in alarms(run)] == ["non_finite", "skip_limit"]
