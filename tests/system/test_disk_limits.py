"""A live bus keeps its run within a size, and saves space on a nearly full disk."""

import shutil

import numpy as np
from support import alarms, assert_stored_once, close_all

import smdebug_stream as ss

NAMES = [f"outputs/{index}" for index in range(60)]


def train(ranks, steps):
    random = np.random.default_rng(steps.start)
    for step in steps:
        for rank in ranks:
            outputs = {name: random.normal(size=64) for name in NAMES}
            rank.step(step, outputs | {"losses/loss": 1.0})


def steps_with_detail(run):
    return set(run.table("stats", ["step"], tensors=NAMES[0])["step"].to_pylist())


def test_a_sharded_run_ends_under_its_size(bus, tmp_path):
    running = bus(config='keep_size = "1MB"', shards=2)
    ranks = [running.rank(rank, 2) for rank in range(2)]
    train(ranks, range(300))
    close_all(ranks)
    run = running.finish()
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= 10**6
    assert_stored_once(run, 2, 300)
    assert run.thinned() and {0, *range(268, 300)} <= steps_with_detail(run)
    assert all(alert.rule == "monitor" for alert in alarms(run))


def test_a_nearly_full_disk_is_told_and_all_is_still_watched(bus, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (10**12, 0, 4 * 10**9))
    running = bus()
    rank, feed = running.rank(0, 1), ss.subscribe(running.out, start=0)
    train([rank], range(100))
    seen, told = [], []
    for item in feed:
        seen += [len(item.names)] if isinstance(item, ss.Step) else []
        told += [item.message] if isinstance(item, ss.Alert) and item.rule == "monitor" else []
        if told and len(seen) == 100:
            break
    assert seen == [len(NAMES) + 1] * 100 and "4 GB free, under the floor of 5 GB" in told[0]
    rank.close()
    run = running.finish()
    assert_stored_once(run, 1, 100)
    assert run.thinned() == [(0, 0, 67, 0)] and steps_with_detail(run) == set(range(68, 100))
