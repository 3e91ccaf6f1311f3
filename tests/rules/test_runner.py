"""What is done for every rule: debouncing, incidents, ids and error containment."""

from dataclasses import dataclass

import pytest

import smdebug_stream as ss
from smdebug_stream.rules.pipeline import Pipeline
from smdebug_stream.testing import make_step, run_rules


@dataclass(kw_only=True)
class TooHigh(ss.Operator):
    limit: float = 0.5

    def on_step(self, step):
        stats = step.select("scalars/*")
        for name in stats.names[stats.max.max(axis=0) > self.limit]:
            yield self.alert(step, "too high", tensor=name)


def series(*values, **options):
    return [make_step(i, {"scalars/x": [value]}, **options) for i, value in enumerate(values)]


def brief(alerts):
    return [(alert.step, alert.state) for alert in alerts]


def test_a_lasting_condition_is_reported_when_it_starts_and_ends():
    alerts = run_rules(TooHigh(), series(0, 1, 1, 1, 0))
    assert brief(alerts) == [(1, "firing"), (4, "resolved")]
    assert alerts[0].rule == "too_high" and alerts[0].incident == alerts[1].incident


def test_debouncing_at_both_ends():
    rule = TooHigh(fire_after=2, clear_after=2)
    assert brief(run_rules(rule, series(1, 0, 1, 1, 0, 1, 0, 0))) == [
        (3, "firing"),
        (7, "resolved"),
    ]


def test_a_relapse_continues_the_incident_and_a_late_one_starts_another():
    first, _, relapse, _, late = run_rules(TooHigh(), series(1, 0, 1, *[0] * 150, 1))
    assert first.incident == relapse.incident != late.incident


def test_flapping_and_many_tensors_give_few_alerts():
    assert len(run_rules(TooHigh(), series(*[1, 0] * 500))) < 20
    alerts = run_rules(TooHigh(), [make_step(0, {f"scalars/{i}": [1] for i in range(500)})])
    assert len(alerts) == 8
    assert alerts[0].evidence["conditions_found"] == 500
    assert len({alert.incident for alert in alerts}) == 1


def test_an_effect_is_held_back_until_it_outlasts_its_cause():
    @dataclass(kw_only=True)
    class Cause(TooHigh):
        explains = ("too_high",)
        limit: float = 5

    alerts = run_rules([TooHigh(), Cause()], series(9, 9, 1))
    assert [(a.rule, a.step, a.state) for a in alerts] == [
        ("cause", 0, "firing"),
        ("cause", 2, "resolved"),
        ("too_high", 2, "firing"),
    ]


def test_each_attempt_starts_afresh_with_ids_of_its_own():
    first, second = run_rules(TooHigh(), series(1) + series(1, attempt=1))
    assert (first.attempt, second.attempt) == (0, 1) and first.id != second.id


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: ["not an alert"], lambda: exit(3)])
def test_a_rule_that_raises_is_reported_once_and_the_others_go_on(fault):
    class Broken(ss.Operator):
        def on_step(self, step):
            return fault()

    runner = Pipeline({"test": lambda: [Broken(), TooHigh()]})
    alerts = [alert for step in series(0, 0, 1) for alert in runner.feed(step)]
    assert [(a.rule, a.step, a.ranks) for a in alerts] == [("monitor", 0, ()), ("too_high", 2, ())]
    assert "the rule broken raised" in alerts[0].message
    assert "rules/runner.py" not in alerts[0].message
    assert runner.feed(ss.Event(kind="end", time=3))[-1].data["broken"]["failed"]


def test_a_pattern_that_matches_no_tensor_is_reported():
    class Picky(TooHigh):
        patterns = ("scalars/*", "wieghts/*")

    [alert] = run_rules(Picky(), series(0, 0))
    assert alert.rule == "monitor" and "'wieghts/*' of the rule picky" in alert.message
