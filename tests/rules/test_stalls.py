"""Ranks that never join, silent hosts and hosts in alerts: what the rules say, and then triage."""

import pytest

from smdebug_stream import Event, Operator, operators
from smdebug_stream.testing import make_step, run_rules
from smdebug_stream.views.triage.diagnosis import diagnose
from smdebug_stream.views.triage.history import JobHistory

NOW = 5000.0
LOADING, BARRIER = "train.py:5 in load", "train.py:9 in main"
TIMED_OUT = "RuntimeError: Timed out waiting 60000ms for recv operation to complete"
CLOSED = "RuntimeError: Connection closed by peer [10.0.0.2]:4242"


def event(kind, rank=None, at=NOW, step=None, **data):
    return Event(kind=kind, time=at, rank=rank, step=step, data=data)


def starting(rank, idle=0, line=LOADING, **data):
    usual = {"world": 2, "host": "a", "pid": 100 + rank, "trains": True, "valid_for": 60}
    usual |= {"waits_in": "", "unchanged": idle, "timeout": 0, "stack": [line]}
    return event("startup", rank, idle=idle, line=line, **usual | data)


def waiting(rank, seconds, call="barrier", **data):
    return starting(rank, line=BARRIER, waits_in=call, unchanged=seconds, **data)


def joins(hosts):
    world = len(hosts)
    return [event("join", rank, 0, world=world, host=host) for rank, host in enumerate(hosts)]


def hangs(*events, **tick):
    return run_rules(operators.Hang(), [*events, event("tick", **tick)])


def verdict(*items):
    history = JobHistory()
    for item in items:
        history.take(item)
    return diagnose(history.attempts[-1])


def died_of(error, kind="crash", **fields):
    crash = event(kind, 0, NOW + 1, how="exception", error=error, **fields)
    return crash, event("job", at=NOW + 2, status=1, host="a")


def test_a_rank_that_does_nothing_while_the_others_wait_is_named_with_its_host_and_line():
    [alert] = hangs(waiting(0, 545), starting(1, idle=541, host="b"))
    assert (alert.severity, alert.ranks) == ("critical", (1,))
    assert alert.message.splitlines() == [
        "the job hangs before its first step: rank 1 has not joined (host b)",
        f"no use of CPU or I/O for 541 s; waiting 545 s in barrier at {BARRIER}: rank 0",
        f"It is at {LOADING}.",
    ]


@pytest.mark.parametrize(
    "events",
    [
        [waiting(0, 1200), starting(1)],
        [waiting(0, 1700, timeout=1800), starting(1)],
        [starting(0), starting(1)],
        [waiting(0, 1200, world=3), starting(1, world=3), starting(2, idle=1200, world=3)],
        [waiting(0, 500), starting(1, idle=500)],
        [waiting(0, 1200, timeout=1800)],
        [waiting(0, 1200), waiting(1, 1200)],
        [starting(0, idle=9000, trains=False), starting(1, idle=9000, trains=False)],
        [starting(0, idle=900, world=1, line="/lib/ipykernel/kernelapp.py:7 in start")],
        [
            waiting(0, 900),
            starting(1, idle=900),
            event("startup", 1, host="a", pid=101, gone="joined"),
        ],
        [waiting(0, 595, timeout=600, valid_for=-1)],
    ],
    ids=[
        "one prepares the data",
        "and does so until the timeout",
        "all load a model",
        "one works, and another polls for its file",
        "not for long enough",
        "one is on a host that is not watched",
        "all broadcast a large model",
        "a server that does not train",
        "a notebook",
        "it has joined since",
        "an old report",
    ],
)
def test_a_slow_start_is_no_hang(events):
    assert hangs(*events) == []


def test_a_rank_that_has_joined_waits_for_one_that_has_not():
    first = joins("ab")[0], event("heartbeat", 0, step=0, phase="sync", cpu=1, idle=600)
    assert hangs(*first, starting(1), idle=600) == []
    [alert] = hangs(*first, starting(1, idle=600), idle=600)
    assert alert.ranks == (1,) and alert.message.endswith(f"It is at {LOADING}.")


@pytest.mark.parametrize("others", [[], [starting(1, idle=50)]], ids=["unseen", "idle"])
def test_the_alert_comes_before_the_rendezvous_times_out(others):
    assert hangs(waiting(0, 50, "init_process_group", timeout=60), *others) == []
    [alert] = hangs(waiting(0, 55, "init_process_group", timeout=60), *others)
    assert alert.ranks == (1,) and "it times out in 5 s" in alert.message


def test_a_launch_after_a_crash_can_hang_too():
    before = [*joins("aa"), make_step(0, world_size=2), event("exit", 0), event("exit", 1)]
    [alert] = hangs(*before, waiting(0, 600), starting(1, idle=600))
    assert alert.ranks == (1,)


def test_ranks_that_start_in_different_collectives_are_the_scripts_fault():
    events = [waiting(0, 600, idle=600), waiting(1, 600, "broadcast", idle=600)]
    found = verdict(*events, *hangs(*events), *died_of(TIMED_OUT))
    assert (found.cause, found.action) == ("hang", "fix")
    assert "different calls: barrier, broadcast" in found.finding


@pytest.mark.parametrize(
    ("others", "cause", "action", "says"),
    [
        (
            [starting(1, idle=20, host="b")],
            "hang",
            "retry",
            f"on host b never joined, and was stuck at {LOADING}",
        ),
        ([starting(1)], "launch", "fix", f"still at work at {LOADING}"),
        ([], "launch", "fix", "rank 1 never joined"),
        ([event("startup", 1, host="a", pid=1, gone="ended")], "launch", "fix", "ended without"),
    ],
)
def test_triage_names_the_rank_for_which_the_others_timed_out(others, cause, action, says):
    found = verdict(waiting(0, 58), *others, *died_of(TIMED_OUT))
    assert (found.cause, found.action, found.ranks) == (cause, action, (1,))
    assert says in found.finding and BARRIER in found.message


@pytest.mark.parametrize(("idle", "cause", "ranks"), [(200, "hang", (1,)), (0, "preempted", ())])
def test_triage_says_where_the_ranks_were_when_the_scheduler_ended_the_job(idle, cause, ranks):
    ended = event("signal", at=NOW + 1, signal="SIGTERM"), event("job", at=NOW + 2, status=-15)
    found = verdict(waiting(0, 200), starting(1, idle=idle), *ended)
    assert (found.cause, found.action, found.ranks) == (cause, "retry", ranks)
    assert LOADING in found.message


def test_a_starting_ranks_own_error_is_not_blamed_on_a_slow_one():
    found = verdict(waiting(0, 58), starting(1, idle=58), *died_of("KeyError: 'lr'"))
    assert found.ranks == (0,) and "KeyError" in found.message


def in_training(*later):
    beats = [event("heartbeat", rank, step=1, phase="sync", cpu=0, idle=31) for rank in (0, 1)]
    return [*joins("aabb"), make_step(0, world_size=4), *beats, *later]


def test_a_silent_host_is_told_from_frozen_ranks():
    lost = event("host", host="b", silent=True, ranks=[2, 3])
    [alert] = hangs(*in_training(lost), idle=31, silent=[2, 3])
    assert alert.message.startswith(
        "the job hangs at step 1: host b went silent, with ranks 2, 3\n"
    )
    back = event("host", host="b", silent=False, ranks=[])
    [alert] = hangs(*in_training(lost, back), idle=31, silent=[2])
    assert alert.message.startswith("the job hangs at step 1: rank 2 has gone silent (host b)\n")


def test_triage_blames_a_silent_host_only_for_what_it_explains():
    events = in_training(event("host", host="b", silent=True, ranks=[2, 3]))
    found = verdict(*events, *died_of(CLOSED, "exit", step=1))
    assert (found.cause, found.ranks, found.hosts) == ("network", (2, 3), ("b",))
    assert verdict(*events, *died_of("KeyError: 'x'", "exit", step=1)).cause == "script"
    ended = event("signal", signal="SIGTERM"), event("job", at=NOW + 1, status=-15, host="a")
    assert verdict(*events, *ended).cause == "preempted"


@pytest.mark.parametrize(("how", "action"), [("finished", "fix"), ("vanished", "retry")])
def test_a_hang_is_the_scripts_if_a_rank_has_finished_early(how, action):
    events = in_training(*(event("exit", rank, NOW - 40, 1, how=how) for rank in (2, 3)))
    assert verdict(*events, *hangs(*events, idle=31), *died_of(TIMED_OUT, "exit")).action == action


class Blames(Operator):
    def on_event(self, event):
        if event.kind == "note":
            yield self.alert(event, "it is odd\nvery", ranks=event.data["ranks"])


@pytest.mark.parametrize(
    ("hosts", "ranks", "named"),
    [
        ("aa", [1], ""),
        ("ab", [], ""),
        ("ab", [1], " (host b)"),
        ("aabb", [0, 1, 3], " (hosts a, b)"),
        (
            [f"n{rank // 8:03}" for rank in range(4096)],
            range(4096),
            " (hosts n000, n001, n002 and 509 more)",
        ),
    ],
)
def test_any_rules_alert_names_the_hosts_of_the_ranks_that_it_blames(hosts, ranks, named):
    [alert] = run_rules(Blames(), [*joins(hosts), event("note", ranks=ranks)])
    assert alert.message == f"it is odd{named}\nvery"
    assert alert.evidence.get("hosts") == (sorted({hosts[r] for r in ranks}) if named else None)
