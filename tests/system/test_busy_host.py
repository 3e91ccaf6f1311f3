"""A rank that has to share its core is not a straggler. One that also sleeps is."""

import json

import numpy as np
import pytest
from support import alarms, cli, run_job, torchrun

import smdebug_stream as ss

SLEEPS_FROM = 30


@pytest.mark.slow
def test_a_descheduled_rank_is_blamed_only_once_it_is_also_slow(tmp_path):
    run_job(tmp_path, torchrun("busy_host.py"))
    run = ss.open_run(tmp_path)
    healthy = list(run.steps(steps=range(1, SLEEPS_FROM)))
    assert np.median([step.descheduled[1] for step in healthy]) > 0.01
    [alarm] = alarms(run)
    assert (alarm.rule, alarm.ranks, alarm.phase) == ("straggler", (1,), "input")
    assert alarm.step > SLEEPS_FROM
    replayed = cli("replay", tmp_path, "--json").stdout.splitlines()
    assert [json.loads(line)["id"] for line in replayed] == [alert.id for alert in run.alerts()]
