"""`triage` on made-up endings: the cause, the first rank, the action, and what every view says."""

import dataclasses
import json
import os
import socket
import time

import pytest
from made_runs import store

import smdebug_stream as ss
from smdebug_stream import operators
from smdebug_stream.cli import main
from smdebug_stream.store.write import lease
from smdebug_stream.testing import make_step, run_rules
from smdebug_stream.views import triage
from smdebug_stream.views.analysis.verdict import LiveVerdict
from smdebug_stream.views.export import report
from smdebug_stream.views.terminal import summary
from smdebug_stream.views.triage import JobHistory, diagnose, memory
from smdebug_stream.views.web import api
from smdebug_stream.views.web.watched_run import WatchedRun

STEPS = 30
"""Steps take a second each, so the job ends at about this time too."""
GIB = 1 << 30
FINISHED = {"how": "finished"}
LINE = "train.py:7 in main"


def raised(error, **evidence):
    return {"how": "exception", "error": error, "line": LINE, **evidence}


def died(signal=None, **evidence):
    return {"how": "vanished", **({"signal": signal} if signal else {}), **evidence}


PEER = raised("RuntimeError: Connection closed by peer [10.0.0.2]:4141")
TIMEOUT = raised("RuntimeError: Timed out waiting 5000ms for recv operation to complete")
STALE = raised("OSError: [Errno 116] Stale file handle: 'a.tar'")
BUG = raised("KeyError: 'label'")
ECC = raised("RuntimeError: CUDA error: uncorrectable ECC error encountered")
ILLEGAL = raised("RuntimeError: CUDA error: an illegal memory access was encountered")
LAUNCHER = raised("ChildFailedError: train.py FAILED", children=[{"rank": 1, "status": -11}])


def at(seconds, kind, rank=None, step=None, **data):
    """An event, this long after the last step."""
    return ss.Event(kind=kind, time=STEPS + seconds, rank=rank, step=step, data=data)


def training(world=2, steps=STEPS, weights=0):
    joins = [at(-STEPS, "join", rank, world=world, host=f"h{rank}") for rank in range(world)]
    return joins + [
        make_step(i, {"weights/w": [[weights + i]] * world}, time=i + 1) for i in range(steps)
    ]


def ends(*exits, status=1, gap=0.1):
    """The ranks' exits, in the order in which they were heard of, and then the job's."""
    events = [at(i * gap, "exit", rank, **data) for i, (rank, data) in enumerate(exits)]
    return [*events, at(2, "job", status=status, host="h0")]


def verdict(items):
    history = JobHistory()
    for item in items:
        history.take(item)
    return diagnose(history.attempts[-1])


def signal(seconds, name="SIGTERM"):
    return at(seconds, "signal", signal=name)


def xid(number):
    return [{"device": "3", "xids": [number]}]


WELL = ends((0, FINISHED), (1, FINISHED), status=0)
NO_ROOM = {"path": "/ckpt/a.pt", "free": 0, "total": 10**9}
TORN = "RuntimeError: [enforce fail at inline_container.cc:672] . unexpected pos 2048 vs 1952"
WORKER = "RuntimeError: DataLoader worker (pid 7) is killed by signal: "
ENDINGS = {
    "well": (WELL, "none", [], "ended well"),
    "a victim is heard first": (ends((0, PEER), (1, BUG)), "script", [1], LINE),
    "a slow clock": (ends((0, died("SIGTERM")), (1, STALE)), "storage", [1], "a.tar"),
    "all alike": (ends((0, BUG), (1, BUG)), "script", [0, 1], "all 2 ranks"),
    "the network": (ends((1, PEER), (0, died("SIGTERM")), gap=0.5), "network", [1], "peer"),
    "a timeout": (ends((0, TIMEOUT), (1, died())), "hang", [1], "only rank 1 did not"),
    "left early": (ends((0, PEER), (1, FINISHED)), "script", [1], "left while"),
    "a segfault": (ends((0, PEER), (1, died("SIGSEGV", line=LINE))), "native_crash", [1], LINE),
    "its launcher knows": (
        [*ends((1, died()), (0, died())), at(1, "crash", **LAUNCHER)],
        *("native_crash", [1], "SIGSEGV"),
    ),
    "its shell knows": (ends((1, died()), (0, PEER), status=134), "native_crash", [1], "SIGABRT"),
    "killed": (ends((1, died("SIGKILL", oom_killed=False))), "killed", [1], "did not send"),
    "the OOM killer": (ends((1, died("SIGKILL", oom_killed=True))), "host_memory", [1], "OOM"),
    "its worker's": (ends((1, raised(f"{WORKER}Killed", oom_killed=True))), "host_memory", [1], ""),
    "a bus error with room": (
        ends((1, raised(f"{WORKER}Bus error", shared_memory={"free": 60 * GIB}))),
        *("loader", [1], "worker"),
    ),
    "a full disk": (ends((0, raised(TORN, disk=NO_ROOM))), "disk_full", [0], "a.pt, on a disk"),
    "a disk with room": (ends((0, raised(TORN, disk={"free": GIB}))), "storage", [0], "1.07 GB"),
    "a card": (ends((1, ECC), (0, ECC)), "gpu_fault", [1], "rank 1 on host h1"),
    "a card, by NVML": (ends((1, ILLEGAL | {"gpus": xid(79)})), "gpu_fault", [1], "Xid 79"),
    "a program's Xid": (ends((1, ILLEGAL | {"gpus": xid(31)})), "script", [1], "illegal"),
    "another job's card": (ends((1, BUG | {"gpus": xid(79)})), "script", [1], "KeyError"),
    "and a kill": (ends((1, died("SIGKILL", gpus=xid(79)))), "killed", [1], "Xid 79"),
    "a bad sample": (
        ends((1, BUG | {"sample": {"tensor": "target", "sample": 5, "limit": 4}, "layer": "loss"})),
        *("script", [1], "sample 5 of the batch has a value in target, outside 0 to 3"),
    ),
    "an exit that hangs": (
        [at(0, "raised", 1, STEPS, **STALE), *ends((0, TIMEOUT), (1, died("SIGTERM")))],
        *("storage", [1], "a.tar"),
    ),
    "survived": ([at(-20, "raised", 1, 9, **STALE), *WELL], "none", [], ""),
    "preempted": ([signal(0), *ends((0, died()), (1, died()))], "preempted", [], "SIGTERM"),
    "saves and exits 0": ([signal(-2, "SIGUSR1"), *WELL], "preempted", [], "status 0"),
    "survives a signal": ([signal(-20, "SIGUSR1"), *WELL], "none", [], ""),
    "and then crashes": ([signal(-20), *ends((1, BUG), (0, PEER))], "script", [1], ""),
    "and fails at the end": ([signal(-20), *WELL[:2], *ends(status=3)], "unknown", [], "status 3"),
    "a crash, then a signal": ([signal(0.6), *ends((1, BUG), (0, PEER))], "script", [1], ""),
    "an exit that is caught": (ends((0, raised("SystemExit: 1")), status=0), "none", [], ""),
    "a signal after the end": ([signal(1.5), *WELL], "none", [], ""),
    "suspended": ([signal(-3, "SIGTSTP"), signal(-2, "SIGCONT"), *WELL], "none", [], ""),
    "a signal to the ranks": (ends((1, died("SIGTERM")), (0, PEER)), "preempted", [1], "SIGTERM"),
    "Ctrl-C": (ends((0, {"how": "interrupted"}), (1, PEER), status=-2), "preempted", [], "Ctrl-C"),
    "a crash, then SIGINT": (ends((1, BUG), (0, {"how": "interrupted"})), "script", [1], ""),
    "a killed parent": (ends((0, {"how": "interrupted"}), status=-9), "killed", [], "SIGKILL"),
    "a wrapper hides it": (ends((1, BUG), (0, PEER), status=0), "script", [1], "status 0"),
    "the job ends its ranks": (ends((0, died()), (1, died()), status=0), "none", [], ""),
    "a helper's crash": ([at(0, "crash", **BUG, helper=True), *WELL], "none", [], ""),
    "after training": (
        [*WELL[:2], at(1, "crash", **BUG, host="h0"), *ends()],
        *("script", [], "after step 29, the job on host h0"),
    ),
    "in teardown": ([*WELL[:2], *ends(status=-11)], "native_crash", [], "ranks had finished"),
    "killed with its monitor": ([], "killed", [], "killed together"),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_an_ending(name):
    items, cause, ranks, words = ENDINGS[name]
    found = verdict([*training(), *items])
    assert (found.cause, list(found.ranks)) == (cause, ranks), found.message
    assert words in found.message
    assert list(found.hosts) == [f"h{rank}" for rank in ranks] or not ranks


@pytest.mark.parametrize("name", ENDINGS)
def test_rank_lost_blames_no_other_rank_than_triage(name):
    items, cause, ranks, _ = ENDINGS[name]
    alerts = run_rules(operators.RankLost(), [*training(), *items])
    if cause == "none":
        assert alerts == []
    assert all(set(ranks) <= set(alert.ranks) for alert in alerts if alert.ranks)


def test_rank_lost_gives_the_signal_and_the_users_line():
    items = [*training(), *ENDINGS["a segfault"][0]]
    [alert] = run_rules(operators.RankLost(), items)
    assert "rank 1 was killed by SIGSEGV" in alert.message and LINE in alert.message


MISSING = raised("ModuleNotFoundError: No module named 'apex'", host="h1")


@pytest.mark.parametrize(
    ("items", "cause", "words"),
    [
        ([at(0, "crash", 1, **MISSING), at(1, "crash", **LAUNCHER), *ends()], "launch", "apex"),
        ([at(0, "crash", **MISSING), *ends(status=0)], "launch", "status 0"),
        ([at(0, "crash", **MISSING, stack=["<string>:1"]), *ends(status=0)], "none", ""),
        ([at(0, "job", status=126, error="can't run 'x'")], "launch", "can't run 'x'"),
        (ends(status=127), "launch", "127"),
        (ends(status=3), "unknown", "status 3"),
        (ends(status=-9), "killed", "SIGKILL"),
        ([signal(0), *ends(status=-15)], "preempted", "before the first step"),
    ],
)
def test_an_ending_before_any_rank(items, cause, words):
    found = verdict(items)
    assert (found.cause, found.step) == (cause, None) and words in found.message


def test_a_crash_that_its_launcher_has_mended_is_forgotten():
    assert verdict([at(-40, "crash", 1, **MISSING), *training(), *WELL]).cause == "none"


@pytest.mark.parametrize(("rule", "cause"), [("non_finite", "training"), ("hang", "hang")])
def test_a_rules_stop(rule, cause):
    alert = ss.Alert(rule=rule, time=STEPS, step=29, ranks=(1,), message="found\nnumbers\ntry this")
    stop = at(0, "stop", reason=f"{rule} at step 29")
    found = verdict([*training(), alert, stop, *ends((0, died("SIGTERM")), status=-15)])
    assert (found.cause, found.ranks, found.step, found.finding) == (cause, (1,), 29, "found")


def test_one_rank_in_16384_is_found():
    world = 16_384
    joins = [at(-9, "join", rank, world=world, host=f"h{rank // 8}") for rank in range(world)]
    exits = [(rank, ECC if rank == 9001 else PEER) for rank in range(world)]
    found = verdict([*joins, *ends(*exits, gap=1e-5)])
    assert (found.action, found.ranks, found.hosts) == ("exclude_host", (9001,), ("h1125",))
    assert len(found.message) < 600


OOM = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. Of the allocated memory 60.00 GiB is allocated"
    " by PyTorch, and {} is reserved by PyTorch but unallocated."
)
FLAT = [(step, GIB) for step in range(40)]


@pytest.mark.parametrize(
    ("failure", "held", "begins"),
    [
        ({"inputs": [{"name": "x", "shape": [8, 900], "usual": [8, 100]}]}, FLAT, "a spike"),
        ({"inputs": [{"name": "x", "shape": [8, 101], "usual": [8, 100]}]}, FLAT, "x had"),
        ({}, [(step, GIB + step * GIB // 10) for step in range(40)], "a leak: it grew by 107 MB"),
        ({}, [(step, GIB * min(step, 12)) for step in range(40)], "no leak"),
        ({}, [(step, GIB * (1 + (step > 20))) for step in range(40)], "no leak"),
        ({"error": OOM.format("15.00 GiB")}, FLAT, "fragmentation: 15 GiB"),
        ({"error": OOM.format("300.00 MiB")}, FLAT, "no leak"),
    ],
)
def test_how_memory_ran_out(failure, held, begins):
    assert memory.explain(failure, held).lines[0].startswith(begins)


def attempts(*each):
    items = []
    for number, own in enumerate(each):
        for item in own:
            if isinstance(item, ss.Event):
                items.append(dataclasses.replace(item, attempt=number))
            else:
                items.append((item, {"key": item._record.key._replace(attempt=number)}))
    return items


def failing(steps=STEPS, weights=0, how=STALE):
    return [*training(steps=steps, weights=weights), *ends((1, how), (0, PEER))]


@pytest.mark.parametrize(
    ("history", "action"),
    [
        ([failing(), failing()], "retry"),
        ([failing(), failing(), failing()], "fix"),
        ([failing(how=ECC)] * 3, "fix"),
        ([failing(), failing(weights=100), failing(weights=200)], "fix"),  # with no fixed seed
        ([failing(), failing(10, weights=20), failing(5, weights=25)], "fix"),  # all at step 30
        ([failing(), failing(weights=25), failing(weights=50)], "retry"),  # at 30, 55 and 80
        ([failing(), failing(29), failing()], "retry"),
        ([failing(steps, how=died("SIGSEGV")) for steps in (30, 29, 30)], "fix"),
        ([failing(), failing(how=died("SIGSEGV")), failing()], "retry"),
        ([failing(), failing(), failing(), [*training(), *WELL]], "none"),
    ],
)
def test_the_same_failure_at_the_same_step_three_times_needs_a_fix(tmp_path, history, action):
    assert triage.triage(ss.open_run(store(tmp_path, attempts(*history)))).action == action


@pytest.mark.parametrize(
    ("name", "status"), [("well", 0), ("all alike", 1), ("preempted", 75), ("a card", 76)]
)
def test_the_commands_status_and_json(tmp_path, capsys, name, status):
    run = store(tmp_path, [*training(), *ENDINGS[name][0]])
    assert main(["triage", run, "--json"]) == status
    answer = json.loads(capsys.readouterr().out)
    assert list(answer) == ["cause", "action", "ranks", "hosts", "step", "message"]
    assert answer["step"] == (STEPS if status else None)


def test_an_error_of_the_command_is_2(tmp_path, monkeypatch):
    assert main(["triage", str(tmp_path / "absent")]) == 2
    run = store(tmp_path / "run", [*training(), *WELL])
    monkeypatch.setattr(triage, "diagnose", lambda *_: 1 / 0)
    assert main(["triage", run]) == 2


def test_a_run_that_is_not_finished_is_running_or_was_killed(tmp_path, monkeypatch, capsys):
    run = store(tmp_path / "run", training(), finish=False)
    assert main(["triage", run]) == 75
    monkeypatch.setattr(lease._RunWatcher, "liveness", lambda _: lease._Liveness.LIVE)
    assert main(["triage", run]) == 2
    assert "still running" in capsys.readouterr().err
    assert main(["triage", store(tmp_path / "ended", failing(), finish=False)]) == 75


def test_a_job_that_has_outlived_its_monitor_is_running(tmp_path):
    here = {"world": 1, "host": socket.gethostname(), "pid": os.getpid()}
    join = ss.Event(kind="join", time=time.time(), rank=0, data=here)
    assert main(["triage", store(tmp_path, [join, *training()[2:]], finish=False)]) == 2


@pytest.mark.parametrize(
    "items",
    [
        [*training(), *ENDINGS["preempted"][0]],
        failing(how=raised("KeyError: '<b>\x1b[2J'")),
        [at(0, "crash", 1, **MISSING), *ends()],
    ],
)
def test_every_view_says_why_the_job_failed(tmp_path, capsys, items):
    run = store(tmp_path, items)
    ending = triage.triage(ss.open_run(run))
    lines = summary.describe(ss.open_run(run))
    assert lines[-len(ending.lines) :] == ending.lines
    status = api.status(WatchedRun(run, follow=False), api.Query())
    assert status["heading"]["title"].lower() == ending.finding.lower()
    assert status["verdict"] == ("incidents" if status["incidents"] else "failed")
    page = report.page(ss.open_run(run)).partition("<script>")[0]
    assert page.partition("<h1>")[2].startswith(status["heading"]["title"])
    assert "<b>" not in page
    for command in "alerts", "explain", "watch", "triage":
        main([command, run])
        lines.append(printed := "".join(capsys.readouterr()))
        assert ending.finding in printed and "\x1b" not in printed
    assert not [line for line in lines if "no fault" in line or "no training was seen" in line]

    live = LiveVerdict()
    for item in items:
        live.take(item)
    live.end()
    assert live.now().to_dict()["triage"]["cause"] == ending.cause


def test_a_healthy_jobs_summary_has_no_line_on_its_end(tmp_path):
    lines = summary.describe(ss.open_run(store(tmp_path, [*training(), *WELL])))
    assert lines[-1].startswith("stored in")
