"""Local SGD, caches that fill, and buffers, as streams."""

import pytest
from smdebug_stream.operators import MemoryGrowth, NonFinite, ReplicaDivergence

from smdebug_stream import Signals, diff
from smdebug_stream.testing import make_step, run_rules


def replicas(exchange, meet_every, steps, until=10**6):
    return [
        make_step(
            step,
            {"weights/w": [1.0, 1.0 if step % meet_every == 0 and step < until else 2.0]},
            signals=[Signals(exchange=exchange)] * 2,
        )
        for step in range(steps)
    ]


@pytest.mark.parametrize(
    ("stream", "steps"),
    [
        (("none", 8, 300), []),
        (("local_sgd", 500, 1100), []),
        (("none", 1000, 300), [129]),
        (("none", 4, 300, 50), [177]),
        (("", 8, 5), [1]),
    ],
)
def test_replicas_may_part_only_where_they_are_meant_to_and_must_meet_again(stream, steps):
    assert [alert.step for alert in run_rules(ReplicaDivergence(), replicas(*stream))] == steps


@pytest.mark.parametrize(
    ("known", "is_reported"),
    [
        (lambda step: {}, True),
        (lambda step: {"steps_left": 400 - step}, False),
        (lambda step: {"steps_left": 4000 - step}, True),
        (lambda step: {"batches": 1, "batches_left": 399 - step}, False),
        (lambda step: {"batches": 1, "batches_left": 3999 - step}, True),
        (lambda step: {"batches": 1, "batches_left": 99 - step % 100}, True),
    ],
)
def test_memory_that_lasts_to_the_end_of_the_job_or_of_a_cache_is_no_leak(known, is_reported):
    steps = [
        make_step(i, signals=[Signals(memory=i * 10**7, memory_left=10**10, **known(i))])
        for i in range(200)
    ]
    assert bool(run_rules(MemoryGrowth(), steps)) == is_reported


@pytest.mark.parametrize(("spoilt", "expected"), [([5], []), ([5, 6, 7], [(5, (1,))])])
def test_a_buffer_must_stay_spoilt(spoilt, expected):
    def signals(step):
        return [Signals(), Signals(non_finite_buffer="norm.running_var" * (step in spoilt))]

    steps = [make_step(i, {"losses/loss": [1, 1]}, signals=signals(i)) for i in range(9)]
    assert [(alert.step, alert.ranks) for alert in run_rules(NonFinite(), steps)] == expected


@pytest.mark.parametrize(
    ("name", "differs"),
    [
        ("train/reward", True),
        ("rewards/grader/mean", True),
        ("timing_s/reward", False),
        ("sps", False),
    ],
)
def test_diff_compares_logged_rewards_and_no_times(name, differs):
    runs = [[make_step(0, {"losses/loss": [1], f"scalars/{name}": [value]})] for value in (1, 2)]
    found = diff(*runs).difference
    assert (found and found.cause) == ("rewards" if differs else None)
