"""The built-in rules find in a step's digest what they find in the whole step."""

import dataclasses
import functools

import numpy as np
import pytest
from smdebug_stream.operators import GradientExchange, NonFinite
from support import expected_statistics

from smdebug_stream import Event, Operator, Signals, Step
from smdebug_stream.bus.merge import summarize
from smdebug_stream.events import rows as R
from smdebug_stream.events.digest import Digested
from smdebug_stream.events.records import DigestRecord
from smdebug_stream.rules import binding, config, registry
from smdebug_stream.rules.pipeline import Pipeline
from smdebug_stream.testing import make_step, run_rules

WORLD = 40
SHARDS = [range(20, 40, 2), range(20), range(21, 40, 2)]
RELU = {"outputs/act": {"module_type": "ReLU"}}


def digested(step):
    record, catalog = step._record, step._catalog
    summarizer = summarize.Summarizer()
    summarizer.learn(range(len(catalog)), catalog.entries)
    blocks = np.split(record.rows, np.cumsum(record.counts)[:-1])
    parts = [
        summarizer.summarize([record.reports[at] for at in own], [blocks[at] for at in own])
        for own in SHARDS
    ]
    digest = DigestRecord(
        key=record.key,
        time=record.time,
        world=record.world,
        merged=summarize.merge(parts, catalog),
        excerpts=[part.excerpt for part in parts],
    )
    return Digested(digest, catalog, step._tensors)


def healthy(step):
    rng = np.random.default_rng(step)
    local = 1 + rng.normal(size=(2, WORLD, 2, 2))
    return {
        "weights/a": np.full((WORLD, 2, 2), 1.0 + step),
        "weights/b": np.full((WORLD, 2, 2), 2.0 + step),
        "inputs/0": rng.normal(size=(WORLD, 3)),
        "outputs/act": rng.random((WORLD, 3)),
        "outputs/head": rng.normal(size=(WORLD, 3)),
        "losses/loss": 2 + rng.random(WORLD) / 10,
        "local_gradients/b": local[1],
        "local_gradients/a": local[0],
        "gradients/a": np.tile(local[0].mean(axis=0), (WORLD, 1, 1)),
        "gradients/b": np.tile(local[1].mean(axis=0), (WORLD, 1, 1)),
    }


def nan_on(ranks):
    def plant(tensors):
        for name in ("outputs/head", "losses/loss", "local_gradients/a", "local_gradients/b"):
            tensors[name][ranks] = np.nan
        tensors["gradients/a"][:] = np.nan

    return plant


def setting(name, ranks, value):
    def plant(tensors):
        for each in [each for each in tensors if each.startswith(name)]:
            tensors[each][ranks] = value(tensors[each]) if callable(value) else value

    return plant


def vanishing(tensors):
    tensors["gradients/a"] *= 1e-12
    tensors["gradients/b"] *= 1e-11
    tensors["gradients/bias"] = np.ones((WORLD, 2))


EVERYONE = slice(None)
FAULTS = {
    "none": (lambda tensors: None, None),
    "one NaN": (nan_on([27]), "non_finite"),
    "many NaNs": (nan_on(slice(3, 35)), "non_finite"),
    "all NaN": (nan_on(EVERYONE), "non_finite"),
    "one flip": (setting("weights/b", 33, 0.25), "replica_divergence"),
    "many flips": (
        setting("weights/b", slice(11), lambda all: all[:11] + np.arange(1, 12)[:, None, None]),
        "replica_divergence",
    ),
    "spike": (setting("losses/", 5, 50.0), "loss_spike"),
    "twins": (setting("inputs/", 30, lambda all: all[2]), "duplicate_data"),
    "blank": (setting("local_gradients/", 9, 0.0), "no_signal"),
    "dead": (setting("outputs/act", EVERYONE, 0.0), "dead_relu"),
    "still": (setting("weights/", EVERYONE, 1.0), "unchanged_tensor"),
    "vanishing": (vanishing, "vanishing_gradient"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_digest_gives_the_alerts_of_the_whole_step(fault):
    plant, rule = FAULTS[fault]
    steps = []
    signals = [Signals(optimizer_had_gradients=fault != "still")] * WORLD
    for step in range(66):
        tensors = healthy(step)
        if step >= 35:
            plant(tensors)
        steps.append(make_step(step, tensors, info=RELU, signals=signals, samples=4))

    def found(stream):
        alerts = run_rules(registry.make_all(config.load().rules), stream)
        return [(a.rule, a.step, a.ranks, a.tensor, a.message.splitlines()[0]) for a in alerts]

    whole = found(steps)
    assert [each[0] for each in whole][:1] == ([rule] if rule else [])
    assert found(map(digested, steps)) == whole


TAKING_DIGESTS = [rule for rule in registry.installed().values() if rule.takes_digests]
OTHER_VALUES = {
    "collection_names": ["weights", "layers"],
    "tensor_regex": ["act", "weights/a"],
    "tensors": [("weights/a",)],
    "layer_types": [("ReLU",)],
    "threshold_inactivity": [2.0],
    "threshold_layer": [10.0],
    "num_steps": [5],
    "severity": ["warning"],
}
"""For the parameters whose default is no number. A new one must be added here."""


def every_setting():
    for rule in TAKING_DIGESTS:
        yield rule, {}
        for field in binding.parameters(rule):
            if isinstance(field.default, bool):
                yield rule, {field.name: not field.default}
            elif not isinstance(field.default, int | float):
                yield from ((rule, {field.name: value}) for value in OTHER_VALUES[field.name])


@functools.cache
def faulty_steps():
    """The layer `act` is dead, and no optimizer holds the weight `a`, which stands still."""
    steps = []
    info = RELU | {"weights/a": {"optimized": False}}
    signals = [Signals(optimizer_had_gradients=True, learning_rates=(0.1,))] * WORLD
    for step in range(34):
        tensors = healthy(step) | {"outputs/act": np.zeros((WORLD, 5, 3))}
        tensors["weights/a"][:] = 1
        for name in ("weights/a", "outputs/act"):
            tensors[f"samples/{name}"] = tensors[name]
        steps.append(make_step(step, tensors, info=info, signals=signals, samples=4))
    return steps, list(map(digested, steps))


@pytest.mark.parametrize(
    ("rule", "parameters"), list(every_setting()), ids=lambda each: getattr(each, "name", str(each))
)
def test_with_any_parameters_a_rule_finds_and_checks_as_much_on_digests(rule, parameters):
    def outcome(stream):
        pipeline = Pipeline({"lane": lambda: [rule(**parameters)]}, strict=True)
        given = [
            each for item in [*stream, Event(kind="end", time=0)] for each in pipeline.feed(item)
        ]
        alerts = [each for each in given if hasattr(each, "severity")]
        return [(each.step, each.tensor) for each in alerts], given[-1].data

    whole, digests = map(outcome, faulty_steps())
    assert digests == whole
    if rule.name in ("dead_relu", "unchanged_tensor"):
        assert whole[0]


def test_a_digests_numbers_are_those_of_the_joined_tensors():
    tensors = healthy(0)
    tensors["outputs/head"][3, 1] = np.inf
    tensors["outputs/act"][4] = np.nan
    step = digested(make_step(0, tensors))
    names = [*R.COUNTS, *R.MEASURES]

    def check(stats, row, values):
        want = expected_statistics(values)
        got = [getattr(stats, name)[row] for name in names]
        np.testing.assert_allclose(got, [want[name] for name in names], rtol=1e-6, atol=1e-6)

    for name, values in tensors.items():
        is_replica = name.startswith(("weights/", "gradients/"))
        check(step.digest.merged[name], 0, values[0] if is_replica else values)
    for rank in (0, 21, 38):
        own = [tensors[f"local_gradients/{name}"][rank] for name in "ab"]
        check(step["local_gradients/all"], rank, own)
    assert step.ranks.tolist() == list(range(WORLD)) and not step.digest.specimens.missing
    assert {3, 4, int(tensors["losses/loss"].argmax())} <= set(step.digest.specimens.ranks)


def test_a_digest_has_what_each_rank_reported():
    step = make_step(0, healthy(0))
    reports = [
        report._replace(
            start=100.0 + rank,
            duration=1 + rank / 100,
            phases=tuple(rank + part / 10 for part in range(5)),
            samples=rank,
            skipped=rank == 21,
            descheduled=rank / 1000 if rank % 2 else None,
            outputs_every=1 + rank % 4,
            data_group="0-9" if rank < 10 else "10-39",
            signals=Signals(memory=rank),
        )
        for rank, report in enumerate(step._record.reports)
    ]
    whole = Step(dataclasses.replace(step._record, world=WORLD + 1, reports=reports), step._catalog)
    digest = digested(whole)
    shown = "ranks start duration phases samples descheduled outputs_every data_groups signals"
    for name in shown.split():
        np.testing.assert_equal(getattr(digest, name), getattr(whole, name), name)
    for view in (digest, digest.digest.merged, digest.digest.specimens):
        assert view.skipped is True and view.missing == (WORLD,)
    assert digest.digest.merged.signals == [Signals(memory=0)]
    specimens = digest.digest.specimens
    assert specimens.samples.tolist() == specimens.ranks.tolist()


def test_the_default_rules_take_digests_and_a_users_subclass_of_one_does_not():
    @dataclasses.dataclass(kw_only=True)
    class Stricter(NonFinite):
        def on_step(self, step):
            return super().on_step(step)

    class OnlyEvents(Operator):
        def on_event(self, event):
            return None

    assert registry.take_digests([*registry.make_all(config.load().rules), OnlyEvents()])
    assert not registry.take_digests([Stricter()])


def test_a_digest_shows_an_exchanges_steady_factor_and_its_single_mismatch():
    def exchanged(step):
        tensors = healthy(step)
        tensors["gradients/a"] *= 2
        tensors["gradients/b"][:, 0, 0] += 0.01 * (step == 12)
        return make_step(step, tensors, signals=[Signals(exchange="all_reduce")] * WORLD)

    steps = [exchanged(step) for step in range(15)]
    whole, of_digests = (
        [(each.key, each.tensor, each.step) for each in run_rules(GradientExchange(), stream)]
        for stream in (steps, map(digested, steps))
    )
    assert of_digests == whole == [("factor", "gradients/a", 0), ("mismatch", "gradients/b", 12)]
