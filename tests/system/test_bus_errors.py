"""An error of the store, the bus or a sender costs as little as it can, and is always reported."""

import collections
import errno
import itertools
import threading
from pathlib import Path

import numpy as np
import pytest
from support import FakeRank, alarms, assert_stored_once, close_all, wait_until

import smdebug_stream as ss
from smdebug_stream.bus import archive, rule_workers, stream
from smdebug_stream.bus.coordinator import Coordinator
from smdebug_stream.bus.ingest import publishers
from smdebug_stream.bus.ingest.step_buffer import StepBuffer
from smdebug_stream.bus.merge.machine import Merge
from smdebug_stream.bus.runtime import rule_actor
from smdebug_stream.bus.runtime.merge_actor import CoordinatorProxy, MergeService
from smdebug_stream.bus.shard_manager import ShardManager
from smdebug_stream.protocol import wire
from smdebug_stream.protocol.messages import Outgoing, StepHead
from smdebug_stream.rank.transport import sender
from smdebug_stream.rank.transport.sender import event
from smdebug_stream.store.snapshot import Snapshot
from smdebug_stream.views.terminal import summary


def fail(monkeypatch, owner, name, error, when):
    """Have a function raise while `when` is true of its arguments. Returns the failed calls."""
    work, failures = getattr(owner, name), []

    def failing(*arguments):
        if when(*arguments):
            failures.append(arguments)
            raise error
        return work(*arguments)

    monkeypatch.setattr(owner, name, failing)
    return failures


def first(times):
    calls = itertools.count()
    return lambda *_: next(calls) < times


def faults(run):
    return [each.data["error"] for each in run.events("fault") if "error" in each.data]


def dropped(run):
    counts = collections.Counter()
    for each in run.events("dropped"):
        counts[each.rank] += each.data["frames"]
    return counts


def stored(run):
    rows = run.table("steps", ["rank", "step"]).to_pylist()
    return sorted((row["rank"], row["step"]) for row in rows)


def train(running, steps, world=2):
    ranks = [running.rank(rank, world) for rank in range(world)]
    for step in range(steps):
        for rank in ranks:
            rank.step(step)
    close_all(ranks)
    return running.finish()


@pytest.mark.parametrize("outage", ["fails", "hangs", "is empty", "as the rules are made"])
def test_a_store_outage_is_not_charged_to_the_rules(bus, monkeypatch, tmp_path, outage):
    monkeypatch.setattr(stream, "KEPT_RECORDS", 0)
    monkeypatch.setattr(rule_actor, "FIRST_PAUSE", 0.01)
    running, tries, is_back = bus(), [], threading.Event()
    rank = running.rank(0, 1)
    rank.step(0)
    wait_until(lambda: len(ss.open_run(running.out).table("steps")))

    def while_away(*_):
        tries.append(None)
        if len(tries) > rule_workers.MAX_CRASHES + 1:
            is_back.set()
        return not is_back.is_set()

    def read(storage):
        if outage == "is empty" and while_away():
            return Snapshot(archive.storage_at(str(tmp_path)))
        if outage == "hangs":
            wait_until(lambda: not while_away() and faults(ss.open_run(running.out)))
            monkeypatch.setattr(rule_actor, "ARCHIVE_SECONDS", 60)  # for the reads that follow
        return Snapshot(storage)

    error = OSError(errno.EIO, "the store is away")
    monkeypatch.setattr(archive, "Snapshot", read)
    if outage == "fails":
        fail(monkeypatch, archive, "Snapshot", error, while_away)
    elif outage == "as the rules are made":  # as `reference` opens another run
        fail(monkeypatch, rule_actor, "make_all", error, while_away)
    running.host.supervisor.engine.stop()  # so the rules read the run back from its start
    monkeypatch.setattr(rule_actor, "ARCHIVE_SECONDS", 0.01 if outage == "hangs" else 60)
    assert is_back.wait(60)
    wait_until(
        lambda: any(each.data.get("over") for each in ss.open_run(running.out).events("fault"))
    )
    rank.step(1, {"losses/loss": np.nan})
    rank.close()
    run = running.finish()
    assert [(alert.rule, alert.step) for alert in alarms(run)][1:] == [("non_finite", 1)]
    [fault] = faults(run)
    assert "crashing" not in fault and ("store" in fault or "TimeoutError" in fault)
    assert [each.state for each in run.alerts() if each.key == "feeding the rules"] == [
        "firing",
        "resolved",
    ]


def test_rules_that_keep_ending_their_process_are_still_retired(bus, monkeypatch):
    def attach_as_new_processes(settings, worker, merge, stop):
        wait_until(lambda: merge.call_blocking(MergeService.epoch))
        coordinator = CoordinatorProxy.connect(merge)
        while coordinator.call_blocking(Coordinator.attach, worker, is_new_process=True):
            pass

    monkeypatch.setattr(
        "smdebug_stream.bus.runtime.thread_engine.run_rule_worker", attach_as_new_processes
    )
    [fault] = faults(train(bus(), 1))
    assert fault.startswith("the built-in rules keep crashing")


@pytest.mark.parametrize(
    ("shards", "owner", "name", "error"),
    [
        (None, publishers, "parse_frame", ValueError("ours")),
        (None, publishers, "check_label", OSError("ours")),
        (None, ShardManager, "_admit", KeyError("ours")),
        (None, StepBuffer, "add", MemoryError("ours")),
        (None, Merge, "offer_bundles", KeyError("ours")),
        (2, StepBuffer, "add", MemoryError("ours")),
        (2, ShardManager, "_indices_of", KeyError("ours")),
    ],
)
def test_a_rank_comes_back_from_an_error_of_the_bus_and_loses_nothing(
    bus, monkeypatch, caplog, shards, owner, name, error
):
    running = bus(shards=shards)
    failures = fail(monkeypatch, owner, name, error, first(2))
    run = train(running, 3, world=1)
    assert len(failures) == 2 and not run.events("recovered")
    assert_stored_once(run, 1, 3)
    assert faults(run) == [repr(error)] and [each.rule for each in alarms(run)] == ["monitor"]
    [record] = caplog.records
    assert record.exc_info[1] is error and "in failing" in caplog.text


@pytest.mark.parametrize("shards", [None, 2])
def test_a_frame_that_always_fails_is_dropped_and_counted(bus, monkeypatch, shards):
    running = bus(shards=shards)

    def is_bad(packet, rank, *_):
        return rank == 1 and packet.meta.get("step") in (1, 2)

    failures = fail(monkeypatch, publishers, "parse_frame", KeyError("ours"), is_bad)
    run = train(running, 4)
    assert stored(run) == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 0), (1, 3)]
    assert dropped(run) == {1: 2} and len(failures) == publishers.FRAME_TRIES + 1


@pytest.mark.parametrize("shards", [None, 2])
def test_a_shards_frame_that_the_merge_actor_fails_on_ends_no_epoch(bus, monkeypatch, shards):
    running = bus(shards=shards)
    fail(monkeypatch, Merge, "offer", KeyError(), lambda _, __, frame: frame.kind == "note")
    rank = running.rank(0, 1)
    rank.sender.put(event("note", {}))
    rank.step(0)
    rank.close()
    run = running.finish()
    assert stored(run) == [(0, 0)] and dropped(run) == {0: 1} and not run.events("recovered")


def test_a_rank_that_can_never_be_served_is_refused_in_the_end(bus, monkeypatch, caplog):
    monkeypatch.setattr(publishers, "CONNECTION_TRIES", 3)
    running = bus()
    failures = fail(monkeypatch, ShardManager, "_admit", KeyError("ours"), lambda *_: True)
    run = train(running, 1, world=1)
    assert len(failures) in (3, 4)  # the agent may offer the refused rank's spool, once
    assert "rank 0 is not monitored" in caplog.text
    assert "KeyError('ours')" in alarms(run)[0].message


def head(step, **fields):
    usual = {"mode": "train", "start": 0.0, "duration": 0.0, "phases": (0.0,) * 5}
    return StepHead(step=step, **usual | fields)


def test_each_frame_that_cannot_be_sent_is_counted_and_the_rest_arrive(bus, monkeypatch):
    monkeypatch.setattr(wire, "MAX_FRAME_BYTES", 100_000)
    running = bus()
    rank = FakeRank(running.link, 0, 1)
    rank.step(0)
    rank.sender.put(Outgoing(head(1, cost=object())), event("note", {"text": "kept"}))
    rank.sender.put_later(lambda: [1 / 0])
    rank.sender.put(Outgoing(head(2), bytes(100_001)))
    rank.sender.put(Outgoing(head(3, duration=np.nan)))  # the bus can't use this one
    with monkeypatch.context() as queue_is_full:
        queue_is_full.setattr(sender, "MAX_QUEUED", 0)
        rank.sender.put(event("note", {}), event("note", {}))
    rank.step(4)
    wait_until(lambda: (0, 4) in stored(ss.open_run(running.out)))
    rank.sender.put_later(lambda: [Outgoing(head(5))], ready=lambda: False)
    rank.close(timeout=0.2)
    wait_until(lambda: not rank.sender._thread.is_alive())
    for spool in Path(running.link.spool).iterdir():  # for the agent, if the bus was not quick
        spool.rename(Path(running.host.link.spool, spool.name))
    run = running.finish()
    assert stored(run) == [(0, 0), (0, 4)] and dropped(run) == {0: 7}
    assert [note.data for note in run.events("note")] == [{"text": "kept"}]
    assert not any("spool was full" in alert.message for alert in alarms(run))
    assert any("of rank 0 were dropped" in line for line in summary.describe(run))


def test_events_that_find_no_room_before_a_rank_joins_are_counted(bus, monkeypatch):
    import smdebug_stream.xgboost as smd

    monkeypatch.setattr("smdebug_stream.rank.lifecycle.session.MAX_EARLY_EVENTS", 3)
    running = bus()
    with running.as_rank(), smd.Hook() as hook:
        for number in range(5):
            hook._recorder.emit("note", {"text": str(number)})
        hook._recorder.start()
    assert dropped(running.finish()) == {0: 2}
