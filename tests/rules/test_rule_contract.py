"""What every installed rule must survive. New rules are found by themselves."""

import ast
import doctest
import functools
import json
from pathlib import Path

import numpy as np
import pytest
from rotating import LONGEST, SCHEDULES, deep_model, rotated

import smdebug_stream as ss
from smdebug_stream import operators
from smdebug_stream.rules import binding, registry
from smdebug_stream.rules.incidents.stage import IncidentStage
from smdebug_stream.rules.runner import Runner
from smdebug_stream.testing import make_step, run_rules

RULES = [
    rule
    for rule in registry.installed().values()
    if all(f.default is not f.default_factory for f in binding.parameters(rule))  # none is required
]
every_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
every_default_rule = pytest.mark.parametrize(
    "rule", [rule for rule in RULES if rule.on_by_default], ids=lambda rule: rule.name
)
NAMES = ("weights/w", "inputs/0", "outputs/relu", "losses/loss", "local_gradients/w", "gradients/w")


def healthy(step, rng, world=3):
    shared = {name: [rng.normal(size=(4, 4))] * world for name in ("weights/w", "gradients/w")}
    own = {name: list(rng.normal(size=(world, 4, 4))) for name in NAMES}
    return own | shared | {"losses/loss": list(2 / (1 + step / 50) * rng.uniform(0.9, 1.1, world))}


@functools.cache
def stream(kind, length=80):
    rng, items = np.random.default_rng(0), []
    for number in range(length):
        tensors, options = healthy(number, rng), {"info": {"outputs/relu": {"module_type": "ReLU"}}}
        options["phases"] = {
            phase: rng.uniform(0.01, 0.011, 3) for phase in ("input", "forward", "sync")
        }
        if kind == "empty":
            tensors = {}
        elif kind == "missing":
            options["missing"] = rng.choice(3, rng.integers(0, 3), replace=False)
        elif kind == "broken" and number > 40:
            tensors |= {name: [np.nan, np.inf, [-np.inf, 1.0]] for name in rng.choice(NAMES, 3)}
        elif kind == "constant":
            tensors = {name: [np.zeros((2, 2))] * 3 for name in NAMES}
        elif kind == "changing":
            tensors = {
                name: [v if rng.random() < 0.7 else None for v in tensors[name]]
                for name in rng.choice(NAMES, 4)
            }
        elif kind == "modes":
            options["mode"] = ("train", "eval", "predict")[number % 3]
        elif kind == "attempts":
            options["attempt"] = number // 25
        items += [make_step(number, tensors, **options)]
        items += [
            ss.Event(
                kind="tick", time=number, attempt=options.get("attempt", 0), data={"idle": 0.1}
            )
        ]
    return items


@every_rule
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "kind", ["empty", "missing", "broken", "constant", "changing", "modes", "attempts"]
)
def test_odd_streams_give_well_formed_alerts(rule, kind):
    alerts = run_rules(rule(), stream(kind))
    assert len({alert.id for alert in alerts}) == len(alerts)
    for alert in alerts:
        assert json.dumps(alert.to_dict(), allow_nan=False)
        assert alert.message and alert.rule == rule.name and set(alert.ranks) <= {0, 1, 2}


NEED_NO_TENSORS = {
    *("hang", "max_initialization_time", "monitor", "rank_lost", "skip_limit", "slowdown"),
    *("stalled_training_rule", "step_outlier", "straggler", "roll_back"),
}


@every_rule
def test_a_rule_that_was_shown_no_tensor_has_checked_nothing(rule):
    runner = Runner(lambda: [rule()], strict=True)
    for position, item in enumerate([*stream("empty"), ss.Event(kind="end", time=80)]):
        records = runner.feed(item, position).records
    assert not records[-1].data[rule.name]["checked"] or rule.name in NEED_NO_TENSORS


@every_default_rule
def test_a_default_rule_has_an_example_that_runs(rule):
    names = {rule.__name__: rule}
    example = doctest.DocTestParser().get_doctest(rule.__doc__, names, rule.name, None, None)
    report = []
    result = doctest.DocTestRunner().run(example, out=report.append)
    assert result.attempted and not result.failed, "".join(report)


@every_default_rule
def test_a_default_rule_is_silent_on_a_healthy_stream(rule):
    assert run_rules(rule(), stream("healthy", 1200)) == []


@functools.cache
def deep_stream(fault=None, schedule=None):
    if schedule:
        return list(rotated(deep_stream(fault), schedule))

    def plant(plan):
        if fault:
            FAULTS[fault](plan, plan.values, plan.step >= FAULT_AT)

    return list(deep_model(range(300), plant))


@functools.cache
def alerts_when_healthy(schedule):
    return run_rules([rule() for rule in RULES], deep_stream(None, schedule))


@every_rule
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_rotation_raises_no_alarm(rule, schedule):
    def raised(alerts):
        return [(alert.step, alert.message) for alert in alerts if alert.rule == rule.name]

    assert raised(alerts_when_healthy(schedule)) == raised(alerts_when_healthy(None))
    assert not (rule.on_by_default and raised(alerts_when_healthy(schedule)))


FAULT_AT = 37
FAULTS = {}
"""For each rule that reads tensors which take turns, what makes it fire from FAULT_AT on."""


def fault_of(*rules):
    return lambda plant: FAULTS.update(dict.fromkeys(rules, plant))


@fault_of("dead_relu", "all_zero")
def _(plan, values, is_on):
    for name in ("outputs/act3", "outputs/act4") * is_on:
        values[name] *= 0


@fault_of("replica_divergence")
def _(plan, values, is_on):
    values["weights/l2.weight"][1] += 1e-9 * is_on


@fault_of("vanishing_gradient")
def _(plan, values, is_on):
    for name in values:
        if is_on and name.endswith(("gradients/l0.weight", "gradients/l1.weight")):
            values[name] *= 1e-10


@fault_of("unchanged_tensor")
def _(plan, values, is_on):
    plan.info["weights/l1.weight"] = {"optimized": False}
    if is_on:
        values["weights/l1.weight"][:] = 1


@fault_of("lost_updates")
def _(plan, values, is_on):
    plan.info["weights/l1.weight"] = {"dtype": "bfloat16"}
    plan.signals["updates_in_16_bits"] = True
    if is_on:
        values["weights/l1.weight"][:] = 1


@fault_of("instability")
def _(plan, values, is_on):
    for name in ("outputs/attention.q", "outputs/attention.k") * is_on:
        values[name] *= 1.1 ** (plan.step - FAULT_AT)


@fault_of("no_signal")
def _(plan, values, is_on):
    for name in values:
        if is_on and name.startswith("local_gradients/"):
            values[name][2] = 0


@fault_of("stale_gradients")
def _(plan, values, is_on):
    plan.signals["kept_gradients"] = is_on


@fault_of("slowdown")
def _(plan, values, is_on):
    plan.seconds *= 1 + 2 * is_on


@fault_of("loss_spike")
def _(plan, values, is_on):
    values["losses/loss"][1] += 50 * (plan.step == 100)


@fault_of("exploding_tensor")
def _(plan, values, is_on):
    if is_on:
        values["gradients/l1.weight"][:] = np.nan


@functools.cache
def alerts_when_faulty(name):
    return run_rules(registry.installed()[name](), deep_stream(name)[:150])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", FAULTS)
def test_a_rotation_only_delays_an_alert(name, schedule):
    rule = registry.installed()[name]
    whole = alerts_when_faulty(name)
    end = whole[-1].step + 3 * LONGEST[schedule] + 20
    sparse = run_rules(rule(), deep_stream(name, schedule)[:end])
    assert [each.state for each in sparse] == [each.state for each in whole]
    assert abs(sparse[0].step - whole[0].step) <= 3 * LONGEST[schedule]
    assert sparse[0].step >= FAULT_AT
    if name not in ("all_zero", "exploding_tensor"):  # they name whatever they see first
        assert (sparse[0].ranks, sparse[0].tensor) == (whole[0].ranks, whole[0].tensor)


@pytest.mark.parametrize("name", FAULTS)
def test_a_rule_that_is_saved_and_loaded_in_a_rotation_gives_the_same(name):
    rule, steps = registry.installed()[name], deep_stream(name, "uneven")[:90]
    assert alerts_when_reloaded_at_every_step(rule, steps) == run_rules(rule(), steps)


@every_default_rule
def test_a_rule_that_reads_nothing_that_takes_turns_fires_as_in_its_example(rule, monkeypatch):
    def run_rotated(rules, items, **options):
        return run_rules(rules, rotated(items, "every 8", always=()), **options)

    if rule.name not in FAULTS:
        monkeypatch.setattr("smdebug_stream.testing.run_rules", run_rotated)
    test_a_default_rule_has_an_example_that_runs(rule)


@every_rule
def test_state_is_bounded(rule):
    runner, sizes = Runner(lambda: [rule()], strict=True), []
    for index, item in enumerate(stream("healthy", 1200)):
        runner.feed(item, index)
        if index in (1199, 2399):
            sizes.append(len(runner.save()))
    assert sizes[1] <= 1.1 * sizes[0] + 100


def alerts_when_reloaded_at_every_step(rule, items):
    explains = {"worker": {rule.name: ()}}
    runner, stage, alerts = Runner(lambda: [rule()], strict=True), IncidentStage(explains), []
    for position, item in enumerate([*items, ss.Event(kind="end", time=items[-1].time)]):
        alerts += stage.offer("worker", runner.feed(item, position).findings, through=position + 1)
        saved = runner.save()
        runner = Runner(lambda: [rule()], strict=True)
        runner.load(saved)
        stage = IncidentStage(explains, stage.state())
    return alerts


@every_rule
@pytest.mark.parametrize("kind", ["broken", "constant"])
def test_a_rule_that_is_saved_and_loaded_at_every_step_gives_the_same(rule, kind):
    assert alerts_when_reloaded_at_every_step(rule, stream(kind)) == run_rules(rule(), stream(kind))


class OwnLossSpike(operators.LossSpike):
    unresolved: "OnlyForTypeCheckers"  # noqa: F821


@pytest.mark.parametrize(
    "rule", [operators.BadResume, operators.LossSpike, operators.Instability, OwnLossSpike]
)
def test_state_that_holds_dataclasses_and_named_tuples_is_rebuilt(rule):
    """The job resumes without its optimizer's state. Its logits grow, and then its loss spikes."""

    def step(number, attempt):
        tensors = {
            "weights/w": [1.0 + number],
            "outputs/scores": [np.full((1, 3, 3), 1.3**number)],
            "losses/loss": [9.0 if number == 45 else 2.0],
        }
        signals = [ss.Signals(optimizer_had_state=number > 8 * attempt)]
        return make_step(number, tensors, attempt=attempt, signals=signals)

    steps = [*(step(i, 0) for i in range(10)), *(step(i, 1) for i in range(8, 70))]
    alerts = run_rules(rule(), steps)
    assert alerts and alerts_when_reloaded_at_every_step(rule, steps) == alerts


@every_rule
def test_renumbering_the_ranks_renumbers_the_blame(rule):
    def blame(order):
        rng, steps = np.random.default_rng(1), []
        for number in range(90):
            tensors = healthy(number, rng)
            if number >= 60:
                tensors["losses/loss"][0] = 100.0 if number < 85 else np.nan
                tensors["weights/w"][0] = tensors["weights/w"][0] + 1
            phases = {"input": [0.1, 0.01, 0.01], "sync": [0.001, 0.09, 0.09]}
            shuffled = [
                {name: [values[i] for i in order] for name, values in d.items()}
                for d in (tensors, phases)
            ]
            steps.append(make_step(number, shuffled[0], phases=shuffled[1]))
        return sorted(
            (a.step, a.state, sorted(order[rank] for rank in a.ranks))
            for a in run_rules(rule(), steps)
        )

    assert blame([0, 1, 2]) == blame([2, 0, 1])


def test_the_built_in_rules_use_the_public_api_alone():
    root = Path(operators.__file__).parent
    for file in root.rglob("*.py"):
        depth = len(file.relative_to(root).parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if not isinstance(node, ast.ImportFrom):
                continue
            assert node.level <= depth, file
            if (node.module or "").startswith("smdebug_stream"):
                assert node.module == "smdebug_stream", file
                assert {alias.name for alias in node.names} <= set(ss.__all__), file


def test_every_built_in_rule_is_described():
    for rule in registry.installed().values():
        assert rule.__doc__ and not rule.__doc__.startswith(rule.__name__)
