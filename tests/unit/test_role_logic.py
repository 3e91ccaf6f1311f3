"""Roles in the merge, the rules and triage, with no processes."""

import numpy as np
import pytest
from merging import Merging
from smdebug_stream.operators import Hang, MaxInitializationTime, ModelCopy, NonFinite, RankLost

from smdebug_stream import Event, Operator, Signals
from smdebug_stream.events import rows as R
from smdebug_stream.events.records import Report, StepRecord
from smdebug_stream.events.roles import main_role
from smdebug_stream.protocol.frames import EventFrame, StepFrame
from smdebug_stream.protocol.messages import Identity
from smdebug_stream.testing import make_step, run_rules
from smdebug_stream.views.triage import JobHistory, diagnose


def join(merge, name, role, rank=0, world=1, **more):
    return merge.join(Identity(incarnation=name, role=role, rank=rank, world=world, **more))


def frame(seq, step, time=0.0, rank=0, follows=False):
    report, rows = Report(rank, start=time), np.zeros((1, R.WIDTH))
    return StepFrame(seq=seq, mode="train", step=step, follows=follows, report=report, rows=rows)


def brief(records):
    steps = (each for each in records if isinstance(each, StepRecord))
    return [(each.key.role, each.key.step, each.key.batch, each.part) for each in steps]


@pytest.mark.parametrize(
    "roles",
    [["PolicyModelActor", "CriticModelActor"], ["actor", "critic"], ["Trainer", "RewardModel"]],
)
def test_the_main_role_is_the_policy(roles):
    assert main_role(roles) == main_role(roles[::-1]) == roles[0]


def test_a_role_waits_only_for_its_own_ranks_also_after_the_bus_restarts():
    merge = Merging()
    for name, role, rank, world in ("p", "Policy", 0, 1), ("c0", "C", 0, 2), ("c1", "C", 1, 2):
        [joined] = join(merge, name, role, rank, world)
        assert (joined.attempt, joined.role) == (0, role)
    assert merge.offer("c0", frame(1, 0)) == []
    assert brief(merge.offer("p", frame(1, 0))) == [("Policy", 0, 0, "main")]
    merge = merge.restarted()
    assert merge.offer("p", frame(1, 0)) == merge.offer("c0", frame(1, 0)) == []
    assert brief(merge.offer("c1", frame(1, 0, rank=1))) == [("C", 0, 0, "main")]


def test_one_role_may_restart_alone_and_a_whole_restart_is_one_attempt():
    merge = Merging()
    join(merge, "p", "Policy"), join(merge, "c", "Critic")
    assert join(merge, "p2", "Policy")[0].attempt == 1
    assert merge.offer("c", frame(1, 0))[0].key.attempt == 0
    assert merge._merge.roles() == {"Policy": 1, "Critic": 0}
    assert [join(merge, name, name[:-1])[0].attempt for name in ("Policy3", "Critic3")] == [2, 2]


def test_actors_of_one_class_get_the_role_of_the_first():
    merge = Merging()
    join(merge, "a", "", 0, 2, actor="Worker")
    assert join(merge, "b", "Worker", 1, 2, actor="Worker")[0].role == ""


@pytest.mark.parametrize("driver_is_first", [True, False])
def test_a_drivers_metrics_go_to_the_step_that_had_ended_however_they_arrive(driver_is_first):
    merge = Merging()
    join(merge, "p", "Policy"), join(merge, "d", "driver", kind="side")
    steps = [("p", frame(step + 1, step, time=10.0 * (step + 1))) for step in range(3)]
    times = 1, 21, 22, 31
    logged = [("d", frame(seq, 0, time, follows=True)) for seq, time in enumerate(times, 1)]
    records = []
    for sender, each in logged + steps if driver_is_first else steps + logged:
        records += merge.offer(sender, each)
    records += [record for now in range(8) for record in merge.advance(now)]
    placed = [each[:3] for each in brief(records) if each[3] == "follow"]
    assert placed == [("Policy", 0, 0), ("Policy", 1, 0), ("Policy", 1, 1), ("Policy", 2, 0)]
    assert merge.members["d"].through == 4


def test_a_driver_can_end_though_no_step_ever_comes():
    merge = Merging()
    join(merge, "d", "driver", kind="side")
    assert merge.offer("d", EventFrame(seq=1, kind="weights", time=0, data={})) == []
    assert merge.members["d"].through == 1


def test_each_role_has_its_own_instance_of_a_rule():
    class Third(Operator):
        seen = 0

        def on_step(self, step):
            self.seen += 1
            if self.seen == 3:
                yield self.alert(step, "third")

    steps = [make_step(step, role=role) for step in range(3) for role in ("a", "b")]
    alerts = run_rules(Third(), steps)
    assert [(each.role, each.step, each.message) for each in alerts] == [
        ("a", 2, "a: third"),
        ("b", 2, "b: third"),
    ]
    assert alerts[0].id != alerts[1].id


def test_a_nan_that_spreads_to_another_role_is_one_incident_and_blames_only_its_source():
    values = {"inputs/0": [1.0, np.nan], "losses/loss": [1.0, np.nan]}
    first, second = run_rules(NonFinite(), [make_step(5, values, role=role) for role in "cp"])
    assert (first.role, first.ranks, second.role, second.ranks) == ("c", (1,), "p", ())
    assert first.incident == second.incident


def joins(*roles):
    data = {"world": 1, "host": "h"}
    return [Event(kind="join", time=0, role=role, rank=0, data=data) for role in roles]


def test_the_role_that_failed_first_is_blamed_and_not_those_that_ray_then_killed():
    stream = [
        *joins("Policy", "Critic"),
        *(make_step(0, role=role) for role in ("Policy", "Critic")),
    ]
    error = {"how": "exception", "error": "KeyError: 'value'"}
    stream += [
        Event(kind="exit", time=9, role="Policy", rank=0, step=1, data={"how": "vanished"}),
        Event(kind="exit", time=5, role="Critic", rank=0, step=1, data=error),
        Event(kind="job", time=10, data={"status": 1}),
    ]
    assert [(alert.role, alert.ranks) for alert in run_rules(RankLost(), stream)] == [
        ("Critic", (0,))
    ]
    history = JobHistory()
    for item in stream:
        history.take(item)
    ending = diagnose(history.attempts[-1])
    assert (ending.cause, ending.role, ending.ranks) == ("script", "Critic", (0,))
    assert "rank 0 of Critic" in ending.finding


def test_an_actor_that_its_driver_ended_on_purpose_is_not_the_cause():
    history = JobHistory()
    for time, data in (
        (1, {"how": "vanished", "signal": "SIGKILL", "actor": "Downloader"}),
        (9, {"how": "exception", "error": "KeyError: 'model'"}),
    ):
        history.take(Event(kind="crash", time=time, data=data))
    history.take(Event(kind="job", time=10, data={"status": 1}))
    assert diagnose(history.attempts[-1]).cause == "script"


@pytest.mark.parametrize(
    ("between_tasks", "waited", "expected"),
    [(True, 500, []), (True, 1500, ["warning"]), (False, 40, ["critical"])],
)
def test_an_actor_that_waits_for_its_next_task_does_not_hang(between_tasks, waited, expected):
    beat = {"phase": "input", "cpu": 0, "idle": waited, "between_tasks": between_tasks}
    own = {"idle": waited} | ({"without_tasks": waited} if between_tasks else {})
    stream = [
        Event(kind="tick", time=0),
        *joins("Policy"),
        make_step(0, role="Policy"),
        Event(kind="heartbeat", time=waited, role="Policy", rank=0, step=1, data=beat),
        Event(kind="tick", time=waited, data={"roles": {"Policy": own}}),
    ]
    alerts = run_rules([Hang(), MaxInitializationTime()], stream)
    assert [alert.severity for alert in alerts] == expected


def with_generator(role, mark_at, **more):
    """100 steps, in which the trainer's mark is its step, and the copy's is `mark_at(step)`."""
    stream = []
    for step in range(100):
        changed = step > 0 and mark_at(step) != mark_at(step - 1)
        data = {"role": role, "rank": 0, "host": "h", "pid": 1, "changed": changed, **more}
        data["marks"] = [-1, mark_at(step)]
        stream.append(Event(kind="weights", time=step, role="P", step=max(step - 1, 0), data=data))
        stream.append(make_step(step, role="P", signals=[Signals(weights_mark=step)]))
    return [alert.message.splitlines()[0] for alert in run_rules(ModelCopy(), stream)]


@pytest.mark.parametrize(
    ("role", "mark_at", "expected"),
    [
        ("Rollout", lambda step: step - step % 4, []),
        ("Rollout", lambda step: step - step % 40, []),
        ("Reference", lambda step: 0, []),
        ("Average", lambda step: 1000 + step, []),
        ("Rollout", lambda step: 1000, []),
        ("Rollout", lambda step: 0, ["Rollout: the model has never had new weights"]),
        ("A", lambda step: min(step, 30), ["A: the model has had no new weights since step 29"]),
        (
            "A",
            lambda step: step if step < 50 else 1000 + step,
            ["A: the model has held weights that the trainer never had since step 49"],
        ),
    ],
)
def test_a_copy_in_another_role(role, mark_at, expected):
    assert with_generator(role, mark_at) == expected


def test_loads_that_find_no_name_are_reported_at_once():
    lost = {"lost_loads": 3, "stray_name": "module.0.weight"}
    assert with_generator("A", lambda step: 0, **lost) == [
        "A: the model has had no new weights since step 0"
    ]
