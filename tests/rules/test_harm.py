"""What the rules report as harm for `--roll-back`, and how they take a return."""

import math
import random

import pytest
from smdebug_stream.operators import LossSpike, NonFinite, ReplicaDivergence, RollBack

import smdebug_stream as ss
from smdebug_stream.rules.runner import Runner
from smdebug_stream.testing import make_step, run_rules


def losses(levels, first=0):
    """`levels` has each step's loss on each rank, to which noise is added."""
    rng = random.Random(first)
    return [
        make_step(first + at, {"losses/loss": [each * rng.uniform(0.97, 1.03) for each in level]})
        for at, level in enumerate(levels)
    ]


def returned(snapshot, last_step, began, **more):
    data = {"outcome": "returned", "rule": "test", "finding": "it is harmed", "number": 1}
    data |= {"snapshot": snapshot, "last_step": last_step, "began": began, "found_at": last_step}
    return ss.Event(kind="roll_back", time=0.0, data=data | {"batches": 9} | more)


def harms(rule, stream):
    runner = Runner(lambda: [rule], strict=True)
    return [harm for at, item in enumerate(stream) for harm in runner.feed(item, at).harms]


def certain(rule, stream):
    return [(harm.step, harm.began) for harm in harms(rule, stream) if harm.is_certain]


USUAL, HIGH = [[1, 1, 1]], [[9, 9, 9]]


@pytest.mark.parametrize(
    "after",
    [
        HIGH + USUAL * 40,
        HIGH * 8 + USUAL * 40,
        (HIGH + USUAL * 2) * 15,
        [[1, 9, 1]] * 40,
    ],
    ids=["one hard batch", "a spike that passes", "every third batch", "one rank's data"],
)
def test_a_loss_that_does_not_stay_up_on_most_ranks_is_only_a_doubt(after):
    reports = harms(LossSpike(), losses(USUAL * 60 + after))
    assert reports[0].step == 60 and not any(harm.is_certain for harm in reports)


def test_the_doubt_ends():
    assert harms(LossSpike(), losses(USUAL * 60 + HIGH + USUAL * 40))[-1].step < 70


@pytest.mark.parametrize(("spike", "began"), [(HIGH, 59), ([[1, 9, 1]], 60)])
def test_a_loss_that_stays_up_is_harm_even_far_below_its_spike(spike, began):
    assert certain(LossSpike(), losses(USUAL * 60 + spike + [[1.4] * 3] * 20))[0] == (75, began)


def test_the_higher_loss_of_an_old_snapshot_is_no_spike_but_new_harm_is():
    falling = [[5 * math.exp(-at / 200)] * 3 for at in range(500)]
    stream = losses(falling + HIGH * 17)
    stream.insert(50, ss.Event(kind="snapshot", time=0.0, data={"snapshot": 40}))
    stream += [returned(40, 516, 499), *losses(falling[40:45] + [[30] * 3] * 16, first=517)]
    reports = [harm for harm in harms(LossSpike(), stream) if harm.step > 516]
    assert (reports[0].step, reports[-1].is_certain) == (522, True)


def test_a_nan_is_harm_only_once_it_is_in_the_weights():
    def step(number, weight):
        return make_step(number, {"weights/w": [weight] * 2, "losses/loss": [math.nan, 1.0]})

    assert certain(NonFinite(), [step(0, 1.0), step(1, 2.0), step(2, math.nan)]) == [(2, 1)]


def test_a_mask_among_the_weights_is_no_harm():
    steps = [
        make_step(at, {"weights/w": [-math.inf] * 2, "losses/loss": [loss, 1.0]})
        for at, loss in enumerate([1.0, math.nan, 1.0])
    ]
    assert certain(NonFinite(), steps) == []


def test_a_return_is_in_the_incident_of_its_cause_and_names_what_was_saved():
    def save(step, rank=0):
        saves = [{"number": step, "path": f"/c/{step}-{rank}", "steps": step + 1}]
        return ss.Event(kind="checkpoint", time=0.0, rank=rank, data={"saves": saves})

    def step(number):
        return make_step(number, {"weights/w": [number, number + (30 <= number <= 33)]})

    stream = [*map(step, range(34)), save(5), save(25), save(25, 1), save(31), save(33)]
    assert certain(ReplicaDivergence(), stream)[0] == (30, 29)
    stream += [returned(20, 33, 29), returned(20, 33, 29), *map(step, range(34, 100))]
    alerts = run_rules([ReplicaDivergence(), RollBack()], stream)
    assert [(each.rule, each.state) for each in alerts] == [
        ("replica_divergence", "firing"),
        ("roll_back", "firing"),
        ("replica_divergence", "resolved"),
        ("roll_back", "resolved"),
    ]
    assert len({each.incident for each in alerts}) == 1
    assert alerts[1].message.splitlines()[1] == (
        "steps 20 to 33 are undone, and their 9 batches are skipped;"
        " checkpoints saved in between: /c/25-0 at step 25, /c/31-0 at step 31 (spoilt)"
    )
