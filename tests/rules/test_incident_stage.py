"""The incident stage: one cause is one incident, however the workers interleave."""

import copy
import random
from dataclasses import dataclass

import msgspec
import pytest

import smdebug_stream as ss
from smdebug_stream.rules import registry
from smdebug_stream.rules.debounce import MAX_DUE
from smdebug_stream.rules.incidents.findings import MAX_REMEMBERED, Finding
from smdebug_stream.rules.incidents.stage import (
    MAX_PAST_CAUSES,
    MAX_WAITING,
    IncidentStage,
    StageState,
)
from smdebug_stream.rules.pipeline import Pipeline
from smdebug_stream.rules.runner import Runner
from smdebug_stream.testing import make_step, run_rules

STEPS = [make_step(number) for number in range(10)]


@dataclass(kw_only=True)
class Scripted(ss.Operator):
    """Finds what its script says: by step or by tick, the arguments of each alert."""

    at_steps: dict
    at_ticks: dict

    def on_step(self, step):
        return [self.alert(step, "found", **how) for how in self.at_steps.get(step.step, ())]

    def on_event(self, event):
        for how in self.at_ticks.get(event.step, ()):
            ends = how.get("ends")
            yield self.resolve(event, ends) if ends else self.alert(event, "raised", **how)


def rule(name, steps=(), explains=(), ticks=None, fire_after=1, **how):
    kind = type(name, (Scripted,), {"name": name, "explains": explains})
    script = steps if isinstance(steps, dict) else {step: [how] for step in steps}
    return kind(at_steps=script, at_ticks=ticks or {}, fire_after=fire_after)


def tick(step, attempt=0):
    return ss.Event(kind="tick", time=float(step), step=step, attempt=attempt)


def findings_of(rules, stream):
    """By position, as they arrive from another process."""
    runner = Runner(lambda: copy.deepcopy(rules), strict=True)
    found = [runner.feed(item, position).findings for position, item in enumerate(stream)]
    return msgspec.json.decode(msgspec.json.encode(found), type=list[list[Finding]])


class RuleWorkers:
    """Lanes that a test moves on one at a time, each with the findings of the same stream."""

    def __init__(self, stream, **rule_workers):
        self.explains = {
            rule_worker: registry.effects_of(rules) for rule_worker, rules in rule_workers.items()
        }
        self.stage = IncidentStage(self.explains)
        self.findings = {
            rule_worker: findings_of(rules, stream) for rule_worker, rules in rule_workers.items()
        }
        self.cursors = dict.fromkeys(rule_workers, 0)

    def move(self, rule_worker, through):
        fresh = self.findings[rule_worker][self.cursors[rule_worker] : through]
        self.cursors[rule_worker] = through
        return self.stage.offer(rule_worker, [each for at in fresh for each in at], through=through)

    def restart_stage(self):
        metadata = msgspec.json.encode(self.stage.state())
        self.stage = IncidentStage(self.explains, msgspec.json.decode(metadata, type=StageState))


def fired(alerts):
    return [(alert.rule, alert.step) for alert in alerts if alert.state == "firing"]


def random_rule(rng, name, names, length):
    at_steps, at_ticks = {}, {}
    for _ in range(rng.randrange(6)):
        start = rng.randrange(length)
        how = {"key": rng.choice("ab"), "ranks": [rng.randrange(2)]}
        for step in range(start, start + rng.randrange(1, 12)):
            scope = rng.choice([None, ss.Scope(), ss.Scope(spared_ranks=[rng.randrange(2)])])
            at_steps.setdefault(step, []).append({**how, "scope": scope})
    for _ in range(rng.randrange(4)):
        how = rng.choice([{"ranks": [0, 1]}, {"key": "e", "ranks": [1]}, {"ends": "e"}])
        at_ticks.setdefault(rng.randrange(length), []).append(how)
    explains = tuple(rng.sample(names, rng.randrange(3)))  # chains, circles, and itself
    return rule(name, at_steps, explains, at_ticks, fire_after=rng.choice([1, 3]))


def test_alerts_do_not_depend_on_how_the_workers_interleave_or_on_restarts():
    length, names = 40, [f"rule{number}" for number in range(6)]
    stream = []
    for number in range(length):
        attempt = number // 15
        stream += [make_step(number, attempt=attempt), tick(number, attempt)]
    stream.append(ss.Event(kind="end", time=float(length), attempt=2))
    joined_across_rules = 0
    for seed in range(60):
        rng = random.Random(seed)
        rules = [random_rule(rng, name, names, length) for name in names]
        by_rule_worker = {"x": rules[:3], "y": rules[3:5], "z": rules[5:]}
        in_step = Pipeline(
            {
                rule_worker: lambda own=own: copy.deepcopy(own)
                for rule_worker, own in by_rule_worker.items()
            },
            strict=True,
        )
        expected = [a for item in stream for a in in_step.feed(item) if isinstance(a, ss.Alert)]

        rule_workers, alerts = RuleWorkers(stream, **by_rule_worker), []
        while behind := [
            rule_worker for rule_worker, at in rule_workers.cursors.items() if at < len(stream)
        ]:
            rule_worker = rng.choice(behind)
            through = min(
                rule_workers.cursors[rule_worker] + rng.choice([0, 1, 1, 3, 30]), len(stream)
            )
            alerts += rule_workers.move(rule_worker, through)
            if rng.random() < 0.2:
                rule_workers.restart_stage()

        for name in names:
            own = [alert for alert in alerts if alert.rule == name]
            assert own == [alert for alert in expected if alert.rule == name], seed
        rule_of = {alert.id: alert.rule for alert in alerts}
        joined_across_rules += sum(rule_of[alert.incident] != alert.rule for alert in alerts)
    assert joined_across_rules > 10


def test_a_finding_waits_only_for_workers_that_could_explain_it():
    built_in = [rule("alone", [1]), rule("middle", [7], ("last",)), rule("last", [2, 8])]
    users = [rule("root", [], ("middle",))]
    rule_workers = RuleWorkers(STEPS, built_in=built_in, users=users, idle=[rule("unrelated")])
    assert fired(rule_workers.move("built_in", 10)) == [("alone", 1), ("last", 2)]
    assert fired(rule_workers.move("users", 7)) == []
    assert fired(rule_workers.move("users", 8)) == [("middle", 7), ("last", 8)]


def test_a_rule_in_one_worker_explains_one_in_another_even_when_it_is_far_ahead():
    rule_workers = RuleWorkers(
        STEPS, a=[rule("cause", [2, 3], ("effect",))], b=[rule("effect", range(2, 9))]
    )
    assert fired(rule_workers.move("a", 10)) == [("cause", 2)]
    assert fired(rule_workers.move("b", 10)) == [("effect", 4)]


def test_a_retired_worker_delays_and_hides_nothing_until_it_comes_back():
    cause = rule("cause", range(10), ("effect",))
    rule_workers = RuleWorkers(STEPS, a=[cause], b=[rule("effect", [1, 2, 3, 7])])
    assert fired(rule_workers.move("a", 3) + rule_workers.move("b", 5)) == [("cause", 0)]
    assert fired(rule_workers.stage.retire("a")) == [("effect", 3)]
    assert rule_workers.move("a", 6) + rule_workers.move("b", 10) + rule_workers.move("a", 10) == []


def test_causes_are_ordered_by_the_graph_and_not_by_how_much_they_explain():
    rules = [
        rule("leaf", [0]),
        rule("middle", [0], ("leaf", "one", "two", "three")),
        rule("root", [0], ("middle", "leaf")),
    ]
    assert fired(run_rules(rules, STEPS)) == [("root", 0)]


def test_of_two_rules_that_explain_each_other_the_first_to_fire_is_the_cause():
    first = rule("first", explains=("second",), ticks={2: [{"key": "k", "ranks": [0, 1]}]})
    second = rule("second", explains=("first",), ticks={1: [{"key": "k", "ranks": [1]}]})
    cause, effect = run_rules([first, second], [tick(1), tick(2)])
    assert (cause.rule, effect.incident, effect.ranks) == ("second", cause.id, (1,))


@pytest.mark.parametrize(
    ("scope", "is_effect"),
    [
        (None, True),
        (ss.Scope(), False),
        (ss.Scope(began=1), True),
        (ss.Scope(began=1, spared_ranks=[0]), True),
        (ss.Scope(began=1, spared_ranks=[0, 1]), False),
        (ss.Scope(began=1, spared_tensors=["weights/c"]), True),
        (ss.Scope(began=1, spared_tensors=["weights/a"]), False),
        (ss.Scope(began=1, spared_tensors=["weights/b"]), False),
    ],
)
def test_a_scope_limits_what_a_cause_explains(scope, is_effect):
    cause = rule("cause", range(3, 10), ("effect",), ranks=[2], scope=scope)
    about = {"tensor": "weights/a", "scope": ss.Scope(tensors=["weights/a", "weights/b"])}
    effect = rule("effect", range(1, 10), fire_after=5, ranks=[0, 1], **about)
    assert (fired(run_rules([cause, effect], STEPS)) == [("cause", 3)]) == is_effect


def test_a_rule_that_has_failed_explains_nothing_further():
    cause = rule("cause", {0: [{}], 1: [{}], 2: [{"severity": "no such"}]}, "effect")
    pipeline = Pipeline({"a": lambda: [cause], "b": lambda: [rule("effect", range(10))]})
    alerts = [alert for step in STEPS for alert in pipeline.feed(step)]
    assert fired(alerts) == [("cause", 0), ("monitor", 2), ("effect", 3)]


def test_a_rule_with_nothing_to_say_sends_nothing_and_one_with_much_sends_little():
    quiet = rule("quiet", [0], ticks={number: [{"ends": "k"}] for number in range(200)})
    stream = [item for number in range(200) for item in (make_step(number), tick(number))]
    assert not any(findings_of([quiet], stream)[220:])
    loud = rule("loud", {0: [{"key": str(number)} for number in range(500)]})
    [[finding]] = findings_of([loud], STEPS[:1])
    assert len(finding.due) == len(finding.active) == MAX_DUE


def test_state_is_bounded_behind_a_worker_that_never_comes():
    length = MAX_WAITING + 500
    stream = [tick(number) for number in range(length)]
    raising = {number: [{"key": str(number)}] for number in range(length)}
    flapping = {number: [{"ends": "k"}, {"key": "k"}] for number in range(length)}
    rules = [rule("effect", ticks=raising), rule("flaps", (), ("absent",), flapping)]
    rule_workers = RuleWorkers(stream, a=rules, b=[rule("absent", explains=("effect",))])
    assert sum(alert.rule == "effect" for alert in rule_workers.move("a", length)) == 500
    state = rule_workers.stage.state().rule_workers["a"].rules
    assert len(state["effect"].waiting) == MAX_WAITING
    assert len(state["flaps"].causes) == MAX_PAST_CAUSES + 1
    rule_workers.stage.retire("b")
    assert (
        len(rule_workers.stage.state().rule_workers["a"].rules["effect"].instances["0"].open)
        == MAX_REMEMBERED
    )
