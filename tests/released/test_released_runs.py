"""Runs and spools that the release wrote open whole, and can be carried on.

data/finished has an evaluation, scalars, full tensors, smdebug's collections, a user's rule and a
NaN. data/unfinished is the same job with its bus killed before step 9. record.py wrote both.
data/shards is of format 2, and record_shards.py wrote it. data/0.2.0 has the first two in format 3.
"""

import json
import shutil
import sys

import contents
import pyarrow as pa
import pytest
from released_data import (
    CONFIG,
    DATA,
    PROGRAMS,
    account,
    assert_holds_frames,
    assert_tables,
    config_that_keeps_all,
    copy_run,
)
from support import cli, run_job

import smdebug_stream as ss
from smdebug_stream.cli import main
from smdebug_stream.store.arrow.schemas import SCHEMAS

pytestmark = pytest.mark.filterwarnings("error:.*is damaged")
both_runs = pytest.mark.parametrize(
    "name", ["finished", "unfinished", "0.2.0/finished", "0.2.0/unfinished"]
)
NAN_VERDICT = "values began on rank 1, step 7, in inputs/0"


def printed_alerts(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def with_fields_of(expected, alerts):
    """An alert may have gained fields."""
    return [{field: alert[field] for field in expected[0]} for alert in alerts]


@both_runs
def test_every_table_step_and_alert_is_as_the_release_read_it(name, tmp_path, capsys):
    run, expected = ss.open_run(copy_run(name, tmp_path)), account(name)
    assert run.finished == expected["finished"]
    assert all(table["rows"] for table in expected["tables"].values())
    assert_tables(run, expected["tables"])
    assert contents.of_steps(run) == expected["steps"]
    assert contents.of_evidence(run) == expected["evidence"]
    printed = printed_alerts(capsys, "alerts", run.location)
    assert with_fields_of(expected["alerts"], printed) == expected["alerts"]


@both_runs
def test_a_replay_gives_the_alerts_that_the_release_gave_live(name, tmp_path, capsys):
    replayed = printed_alerts(capsys, "replay", copy_run(name, tmp_path))
    assert contents.verdicts(replayed) == contents.verdicts(account(name)["alerts"])


@both_runs
def test_the_report_and_the_trace_are_built(name, tmp_path):
    run = str(copy_run(name, tmp_path))
    assert main(["report", run, "--out", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert NAN_VERDICT in page and "loss_gap" in page and "Loss by rank" in page
    assert main(["trace", run, "--out", str(tmp_path / "trace.json")]) == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert len(spans) == account(name)["tables"]["spans"]["rows"]


@both_runs
def test_resume_adds_an_attempt_and_keeps_the_rest(name, tmp_path):
    out, expected = copy_run(name, tmp_path), account(name)
    job = [sys.executable, PROGRAMS / "train.py", "unused", "--first-step", 20]
    run_job(out, job, "--resume", "--config", CONFIG)
    run = ss.open_run(out)
    assert run.finished
    assert [step.step for step in run.steps(attempt=1)] == list(range(20, 32))
    assert [line for line in contents.of_steps(run) if "attempt 0" in line] == expected["steps"]
    assert with_fields_of(expected["alerts"], contents.alerts_of(run)) == expected["alerts"]
    assert contents.of_evidence(run) == expected["evidence"]
    for table in SCHEMAS:  # Polars refuses a folder whose files differ in their columns
        assert len({pa.ipc.open_file(file).schema for file in (out / table).glob("*.arrow")}) <= 1


@pytest.mark.parametrize("name", ["format1", "finished", "shards"])
def test_a_released_table_has_gained_no_column_but_role(name):
    """A run that began without `role` goes on without it."""
    files = [file for table in SCHEMAS for file in (DATA / name / table).glob("*.arrow")]
    assert files
    for file in files:
        today = pa.schema(field for field in SCHEMAS[file.parent.name] if field.name != "role")
        assert pa.ipc.open_file(file).schema.equals(today), file


def test_spools_become_a_run(tmp_path):
    out, config = tmp_path / "run", config_that_keeps_all(tmp_path)
    result = cli("import", DATA / "spools", "--out", out, "--config", config)
    assert result.returncode == 0 and NAN_VERDICT in result.stderr, result.stderr
    assert_holds_frames(ss.open_run(out), "spools")


def test_spools_complete_the_run_whose_bus_died(tmp_path):
    out = copy_run("unfinished", tmp_path)
    result = cli("import", DATA / "unfinished-spools", "--out", out)
    assert result.returncode == 0, result.stderr
    run = ss.open_run(out)
    assert run.finished and [step.step for step in run.steps()] == list(range(12))
    assert_tables(run, account("unfinished-spools")["tables"])
    earlier = account("unfinished")["alerts"]
    assert with_fields_of(earlier, contents.alerts_of(run))[: len(earlier)] == earlier


@pytest.mark.parametrize("name", ["format1", "format1-unfinished"])
def test_a_run_from_before_the_release_opens_whole(name, tmp_path):
    run = ss.open_run(shutil.copytree(DATA / name, tmp_path / "run"))
    assert run.finished == (name == "format1")
    steps = list(run.steps())
    assert [(step.step, step.ranks.tolist()) for step in steps] == [(i, [0, 1]) for i in range(8)]
    assert steps[2]["scalars/lr"].mean.tolist() == [0.05, 0.05]
    assert steps[2]["inputs/0"].count.tolist() == [256, 256]
    first, second = steps[2]["weights/head.weight"].fingerprint
    assert first == second != 0
    [alert] = run.alerts()
    assert (alert.rule, alert.step, alert.ranks) == ("non_finite", 5, (1,))
    assert run.evidence(alert)[1]["inputs/0"].shape == (32, 8)


def test_a_run_that_shards_left_unfinished_opens_whole_and_is_sealed_whole(bus, tmp_path, capsys):
    out, expected = shutil.copytree(DATA / "shards", tmp_path / "run"), account("shards")
    assert list(out.glob("log/*.piece")) and list(out.glob("stats/*2of2*"))
    assert_tables(ss.open_run(out), expected["tables"])
    replayed = printed_alerts(capsys, "replay", out)
    assert contents.verdicts(replayed) == contents.verdicts(expected["alerts"])
    assert [(alert["rule"], alert["ranks"]) for alert in replayed] == [("non_finite", [600])]

    run = bus(out, resume=True).finish()
    of_steps = ("stats", "steps", "spans", "merged", "signals")
    assert_tables(run, {name: expected["tables"][name] for name in of_steps})
    assert contents.digest(contents.of_steps(run)) == expected["steps"]
