"""Made-up ranks over real sockets, through the merge, the rules and the files."""

import json
import threading
import time
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
import polars
import pyarrow.dataset
import pytest
from support import alarms, cli, close_all, wait_until

import smdebug_stream as ss
from smdebug_stream.bus import archive, stream
from smdebug_stream.bus.merge import watermark
from smdebug_stream.rank.transport.sender import event
from smdebug_stream.store.arrow.schemas import SCHEMAS
from smdebug_stream.store.write import writer

RULES = """
import time
import smdebug_stream as ss

class Seventh(ss.Operator):
    def on_step(self, step):
        yield self.metric(step, "mean_loss", step.loss.mean())
        if step.step == 7:
            evidence = {"loss": step.loss, "odd": float("nan")}
            yield self.alert(step, "seven \\x1b[2J", ranks=[1], evidence=evidence)

class Broken(ss.Operator):
    def on_step(self, step):
        step["nothing"]
"""


def train(ranks, steps, broken_at=None, width=1):
    for step in steps:
        for index, rank in enumerate(ranks):
            loss = np.nan if (step, index) == (broken_at, 1) else step + index
            rank.step(
                step,
                {
                    "weights/w": [step, 1.0],
                    "losses/loss": loss,
                    **{f"outputs/{i}": i for i in range(width)},
                },
            )


def test_a_subscriber_gets_merged_steps_and_alerts_live(bus):
    running = bus()
    ranks = [running.rank(rank, 2) for rank in range(2)]
    feed = ss.subscribe(running.out, tensors="losses/*")
    train(ranks, range(2), broken_at=1)
    first, second, alert = (next(feed) for _ in range(3))
    assert (first.names.tolist(), first.loss.tolist(), second.step) == (["losses/loss"], [0, 1], 1)
    assert tuple(first["losses/loss"].spread()) == (0, 1, 0.5)
    assert (alert.rule, alert.ranks) == ("non_finite", (1,))
    close_all(ranks)
    running.finish()
    assert list(feed) == []


def test_a_late_subscriber_can_start_from_an_earlier_step(bus, monkeypatch):
    monkeypatch.setattr(stream, "KEPT_RECORDS", 5)
    monkeypatch.setattr(writer, "MIN_FLUSH_SECONDS", 0)
    running = bus()
    ranks = [running.rank(0, 1)]
    for first in (0, 300):
        train(ranks, range(first, first + 300))
        wait_until(lambda first=first: len(ss.open_run(running.out).table("steps")) == first + 300)
    late = ss.subscribe(running.link.address, token=running.link.token, start=10)
    from_now = ss.subscribe(running.out)
    train(ranks, range(600, 603))
    assert [next(late).step for _ in range(593)] == list(range(10, 603))
    assert next(from_now).step == 600
    close_all(ranks)
    running.finish()
    assert [step.step for step in ss.subscribe(running.out, start=598)] == list(range(598, 603))


def test_a_slow_subscriber_holds_nobody_up_and_is_told_what_it_missed(bus, monkeypatch):
    monkeypatch.setattr(stream, "KEPT_RECORDS", 5)
    running = bus()
    ranks, feed = [running.rank(rank, 2) for rank in range(2)], ss.subscribe(running.out)
    train(ranks, range(500), broken_at=490, width=300)
    close_all(ranks)
    finishing = threading.Thread(target=running.finish)
    assert len(ss.open_run(running.out).table("steps")) == 1000
    items = [next(feed)]
    while not isinstance(items[-1], ss.Alert):
        items.append(next(feed))
    finishing.start()
    items += feed
    finishing.join()
    assert any(isinstance(item, ss.Gap) for item in items)
    accounted = [
        s
        for i in items
        for s in (i.steps if isinstance(i, ss.Gap) else [i.step] * isinstance(i, ss.Step))
    ]
    assert accounted == list(range(500))


def test_a_quick_job_is_not_read_back_from_the_store_for_the_hosts_listener(bus, monkeypatch):
    monkeypatch.setattr(stream, "KEPT_RECORDS", 1024)
    monkeypatch.setattr(archive, "Snapshot", spy := mock.Mock(wraps=archive.Snapshot))
    running = bus()
    rank = running.rank(0, 1)
    for step in range(4000):
        rank.step(step)
        time.sleep(0.0002)
    rank.close()
    assert len(running.finish().table("steps")) == 4000 and not spy.called


def test_subscribing_to_nothing_or_with_a_wrong_token_says_so(bus, tmp_path):
    with pytest.raises(ss.Error, match="nothing has been heard"):
        next(ss.subscribe(tmp_path / "typo", timeout=0.1))
    with pytest.raises(ss.Error, match="the token is wrong"):
        ss.subscribe(bus().link.address, token="guess")


def test_outside_readers_see_whole_files_while_the_job_runs_and_after(bus, monkeypatch):
    monkeypatch.setattr(writer, "MIN_FLUSH_SECONDS", 0)
    running = bus()
    ranks, stats = [running.rank(rank, 2) for rank in range(2)], Path(running.out, "stats")
    for step in range(30):
        train(ranks, [step])
        rows = pyarrow.dataset.dataset(stats, format="arrow").to_table().to_pylist()
        assert len({(row["rank"], row["step"], row["tensor"]) for row in rows}) == len(rows)
        time.sleep(0.05)
    assert rows
    close_all(ranks)
    run = running.finish()
    dataset = pyarrow.dataset.dataset(stats, format="arrow")
    assert (
        dataset.count_rows()
        == len(run.table("stats"))
        == len(polars.read_ipc(stats / "*.arrow"))
        == 180
    )
    assert duckdb.sql("select max(mean) from dataset where tensor = 'losses/loss'").fetchall() == [
        (30,)
    ]
    assert {path.name for path in Path(running.out).iterdir()} == {
        *SCHEMAS,
        "checksums",
        "_smdebug_stream",
        "run.json",
    }
    assert not [
        p for p in Path(running.out).rglob("*.*") if running.link.token.encode() in p.read_bytes()
    ]


def test_what_the_bus_excludes_is_not_stored_though_a_rank_sends_it(bus):
    running = bus(config='[capture]\nexclude = ["inputs/*", "outputs/secret"]')
    rank = running.rank(0, 1)
    values = {"inputs/0": [1.0], "outputs/secret": [2.0], "outputs/head": [3.0], "losses/loss": 4.0}
    for step in range(3):
        rank.step(step, values)
    rank.step(3, {"inputs/0": [1.0]})
    rank.close()
    run = running.finish()
    rows = run.table("stats", ["tensor", "mean"]).to_pylist()
    kept = [("losses/loss", 4.0)] * 3 + [("outputs/head", 3.0)] * 3
    assert sorted((row["tensor"], row["mean"]) for row in rows) == kept
    assert sorted(run.table("catalog")["name"].to_pylist()) == ["losses/loss", "outputs/head"]
    assert sorted(run.table("steps")["step"].to_pylist()) == [0, 1, 2, 3]


def test_what_is_saved_after_a_step_or_comes_late_is_read_back_with_it(bus, monkeypatch):
    monkeypatch.setitem(watermark.DEADLINES, "train", 1)
    running = bus()
    ranks, feed = (
        [running.rank(rank, 2) for rank in range(2)],
        ss.subscribe(running.out, events=True),
    )
    ranks[0].step(0)
    ranks[0].step(0, {"scalars/lr": 0.1}, follows=True)
    assert next(item for item in feed if isinstance(item, ss.Step)).missing == (1,)
    assert next(feed).data == {"scalars/lr": 0.1}
    ranks[1].step(0)
    close_all(ranks)
    run = running.finish()
    [step] = run.steps()
    assert step.missing == () and step["scalars/lr"].present.tolist() == [True, False]
    assert run.table("steps", ["rank", "missing", "late"]).to_pylist() == [
        {"rank": 0, "missing": "1", "late": False},
        {"rank": 1, "missing": "", "late": True},
    ]


def test_spans_and_system_samples_have_tables_and_reach_subscribers(bus):
    running = bus()
    rank = running.rank(0, 1)
    span = {
        "name": "augment",
        "category": "user",
        "track": "",
        "step": 3,
        "start": 5.0,
        "duration": 1.0,
        "args": {"n": 1},
    }
    sample = {"host": "a", "samples": {"cpu": 50.0}}
    rank.sender.put(event("spans", {"spans": [span]}), event("system", sample))
    rank.close()
    run = running.finish()
    assert run.table("spans", ["name", "rank", "step"]).to_pylist() == [
        {"name": "augment", "rank": 0, "step": 3}
    ]
    assert run.table("system", ["name", "value"]).to_pylist() == [{"name": "cpu", "value": 50}]
    events = {item.kind: item.data for item in ss.subscribe(running.out, events=True)}
    assert (events["spans"], events["system"]) == ({"spans": [span]}, sample)


def test_users_rules_run_live_and_a_replay_gives_the_same_alerts(bus, tmp_path):
    (tmp_path / "mine.py").write_text(RULES)
    running = bus(rules=[tmp_path / "mine.py"])
    ranks = [running.rank(rank, 2) for rank in range(2)]
    train(ranks, range(40), broken_at=12)
    close_all(ranks)
    run = running.finish()
    assert sorted(alert.rule for alert in alarms(run)) == ["monitor", "non_finite", "seventh"]
    assert [metric.value for metric in run.metrics()[:2]] == [0.5, 1.5]
    live, replayed = (
        cli(command, running.out, "--json").stdout.splitlines() for command in ("alerts", "replay")
    )
    assert sorted(live) == sorted(replayed) and len(live) == 5
    assert {"loss": [7, 8], "odd": "nan"} in [json.loads(line)["evidence"] for line in live]
    assert "\x1b" not in cli("alerts", running.out).stdout
    assert "seventh" not in cli("replay", running.out, "--rule", "non_finite").stdout
    (tmp_path / "mine.py").write_text(RULES + "# changed")
    assert "has changed since the run" in cli("replay", running.out).stderr


def test_a_stuck_rule_delays_neither_the_built_in_ones_nor_the_files(bus, tmp_path):
    stuck = "import time, smdebug_stream as ss\nclass Stuck(ss.Operator):\n"
    stuck += " def on_step(self, step): time.sleep(600)"
    (tmp_path / "stuck.py").write_text(stuck)
    running = bus(rules=[tmp_path / "stuck.py"])
    ranks = [running.rank(rank, 2) for rank in range(2)]
    train(ranks, range(20), broken_at=19)
    assert wait_until(lambda: alarms(running.out))[0].step == 19
    close_all(ranks)
    assert any(
        event.data.get("stuck", {}).get("unfinished")
        for event in running.finish().events("coverage")
    )


def test_a_folder_with_a_run_is_refused_unless_it_is_resumed(bus, tmp_path):
    for attempt in range(2):
        running = bus(resume=bool(attempt))
        ranks = [running.rank(rank, 2) for rank in range(2)]
        train(ranks, range(3), broken_at=1)
        close_all(ranks)
        run = running.finish()
    assert [(step.attempt, step.step) for step in run.steps()] == [
        (a, s) for a in range(2) for s in range(3)
    ]
    assert [alert.attempt for alert in run.alerts()] == [0, 1]
    assert (
        cli("replay", run.location, "--json").stdout == cli("alerts", run.location, "--json").stdout
    )
    result = cli("run", "--out", running.out, "--", "touch", tmp_path / "started")
    assert (
        result.returncode == 2
        and "--resume" in result.stderr
        and not (tmp_path / "started").exists()
    )


SLOW_CAUSE = """
import time
import smdebug_stream as ss

class BadShard(ss.Operator):
    explains = ("non_finite",)

    def on_step(self, step):
        time.sleep(0.05)
        if 5 <= step.step < 15:
            yield self.alert(step, "the shard is corrupt", ranks=[1])
"""


@pytest.mark.parametrize("restart", [False, True])
def test_a_slow_rule_in_a_users_file_explains_a_built_in_one(bus, tmp_path, restart):
    (tmp_path / "shard.py").write_text(SLOW_CAUSE)
    running = bus(rules=[tmp_path / "shard.py"])
    ranks = [running.rank(rank, 2) for rank in range(2)]
    train(ranks, range(40), broken_at=8)
    if restart:
        wait_until(lambda: len(ss.open_run(running.out).table("steps")) == 80)
        running.host.supervisor.engine.stop()
    close_all(ranks)
    run = running.finish()
    live = [alert for alert in run.alerts() if alert.rule != "monitor"]
    assert [(alert.rule, alert.state, alert.step) for alert in live] == [
        ("bad_shard", "firing", 5),
        ("bad_shard", "resolved", 15),
    ]
    replayed = map(json.loads, cli("replay", running.out, "--json").stdout.splitlines())
    assert [each["id"] for each in replayed if each["rule"] != "monitor"] == [a.id for a in live]
