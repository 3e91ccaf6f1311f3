"""Signals, suspensions and debuggers: what `hang` and `rank_lost` excuse, and what they don't."""

import pytest

from smdebug_stream import Event, operators
from smdebug_stream.rank.lifecycle import heartbeat
from smdebug_stream.testing import make_step, run_rules

KILLED = {"how": "vanished"}
ON_PURPOSE = {"how": "exception", "error": "SystemExit: 99"}
CRASHED = {"how": "exception", "error": "KeyError: 3"}
PEER_GONE = {"how": "exception", "error": "RuntimeError: Connection closed by peer"}


def signal(name, time):
    return Event(kind="signal", time=time, data={"signal": name})


def steps(until):
    """One a second."""
    return [make_step(i, phases={"forward": [1.0] * 2}) for i in range(until + 1)]


@pytest.mark.parametrize("heard_first", [True, False])
@pytest.mark.parametrize(
    ("name", "last_step", "ends_at", "how", "is_lost"),
    [
        ("SIGUSR1", 21, 60, ON_PURPOSE, False),
        ("SIGUSR1", 200, 210, ON_PURPOSE, False),
        ("SIGUSR1", 2000, 2001, ON_PURPOSE, True),
        ("SIGTERM", 20, 20, KILLED, False),
        ("SIGTERM", 22, 50, KILLED, False),
        ("SIGTERM", 10, 10, KILLED, True),
        ("SIGTERM", 40, 40, KILLED, True),
        ("SIGHUP", 40, 40, CRASHED, True),
        ("SIGCONT", 20, 21, KILLED, True),
    ],
)
def test_a_signal_at_20_excuses_an_exit(name, last_step, ends_at, how, is_lost, heard_first):
    exits = [
        Event(kind="exit", time=ends_at, rank=1, data=how),
        Event(kind="exit", time=ends_at + 0.5, rank=0, data=KILLED),
    ]
    stream = [*steps(last_step), *exits]
    stream.insert(0 if heard_first else len(stream), signal(name, 20))
    alerts = run_rules(operators.RankLost(), stream)
    assert [alert.ranks for alert in alerts] == ([(1,)] if is_lost else [])


@pytest.mark.parametrize(
    ("how", "is_signalled", "blamed"),
    [
        (PEER_GONE, True, []),
        (KILLED, True, []),
        (CRASHED, True, [(0,)]),
        (PEER_GONE, False, [(1,)]),
    ],
)
def test_ranks_may_leave_at_different_steps_long_after_a_signal(how, is_signalled, blamed):
    exits = [
        Event(kind="exit", time=100, rank=1, step=100, data={"how": "finished"}),
        Event(kind="exit", time=101, rank=0, step=101, data=how),
    ]
    stream = [*[signal("SIGURG", 20)] * is_signalled, *steps(100), *exits]
    assert [alert.ranks for alert in run_rules(operators.RankLost(), stream)] == blamed


def pause(since, idle, stack=("train.py:5 in main",)):
    stacks = [list(stack), ["torch/distributed/distributed_c10d.py:1 in barrier"]]
    data = {"phase": "input", "cpu": 0.0, "idle": idle}
    now = since + idle
    beats = [
        Event(kind="heartbeat", time=now, rank=rank, step=since, data=data | {"stack": lines})
        for rank, lines in enumerate(stacks)
    ]
    return [*beats, Event(kind="tick", time=now, data={"idle": idle})]


def severities(*stream):
    return [(alert.severity, alert.state) for alert in run_rules(operators.Hang(), stream)]


@pytest.mark.parametrize(
    ("name", "at", "idle", "hangs"),
    [
        ("SIGTERM", 99, 200, False),
        ("SIGTERM", 99, 601, True),
        ("SIGHUP", 20, 31, True),
        ("SIGCONT", 99, 31, True),
    ],
)
def test_a_pause_after_a_signal_may_be_long(name, at, idle, hangs):
    found = severities(*steps(100), signal(name, at), *pause(100, idle))
    assert found == ([("critical", "firing")] if hangs else [])


@pytest.mark.parametrize(
    "line",
    [
        "/usr/lib/python3.11/pdb.py:427 in interaction",
        "/env/site-packages/pudb/debugger.py:9 in interaction",
        "/usr/lib/python3.11/code.py:227 in interact",
        "/env/site-packages/debugpy/_vendored/pydevd/pydevd.py:9 in _do_wait_suspend",
    ],
)
def test_a_debugger_is_only_mentioned(line):
    stream = [*steps(5), *pause(5, 9000, ["train.py:5 in main", line]), make_step(6, world_size=2)]
    assert severities(*stream) == [("info", "firing"), ("info", "resolved")]


def test_a_notebook_hangs_only_in_a_cell_that_has_trained():
    def stands(step, idle, *lines):
        stack = ["/env/ipykernel/kernelapp.py:768 in start", *lines]
        beat = Event(
            kind="heartbeat",
            time=idle,
            rank=0,
            step=step,
            data={"phase": "input", "cpu": 0.0, "stack": stack},
        )
        return [beat, Event(kind="tick", time=idle, data={"idle": idle})]

    cell = ["/env/IPython/core/interactiveshell.py:3701 in run_code", "1.py:2 in <module>"]
    later_cell = [
        *steps(5),
        *stands(6, 9000, "selectors.py:468 in select"),
        *stands(6, 9001, *cell),
    ]
    assert severities(*later_cell) == []
    trains = make_step(6, phases={"input": [9000] * 2}, time=9006)
    assert severities(*later_cell, trains, *stands(7, 31, *cell)) == [("critical", "firing")]


def test_a_script_that_merely_runs_under_pdb_can_hang():
    stack = ["/usr/lib/python3.11/bdb.py:600 in run", "train.py:5 in main"]
    assert severities(*steps(5), *pause(5, 31, stack)) == [("critical", "firing")]


@pytest.mark.parametrize("heard_first", [True, False])
def test_a_step_that_was_suspended_does_not_raise_the_limit(heard_first):
    resumed = [signal("SIGCONT", 3600), make_step(6, phases={"forward": [3595] * 2}, time=3600.5)]
    stream = [*steps(5), *(resumed if heard_first else reversed(resumed)), *pause(3601, 31)]
    assert severities(*stream) == [("critical", "firing")]


def test_time_in_suspension_is_not_idle_time(monkeypatch):
    clock = iter([0, 1, 2, 3602, 3603, 3603.5, 3604])
    monkeypatch.setattr(heartbeat, "monotonic", lambda: next(clock))
    source = heartbeat.HeartbeatSource()
    assert [source.read(0).idle for _ in range(4)] == [1, 2, 5, 6]
    source.progress()
    assert source.read(0).idle == 0.5
