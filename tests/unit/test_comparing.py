"""Comparing made-up runs: resumed attempts, other numbers of ranks, and runs that don't compare."""

from pathlib import Path

import numpy as np
import pytest
from made_runs import store

import smdebug_stream as ss
from smdebug_stream import operators
from smdebug_stream.testing import make_step, run_rules


def steps(numbers, attempt=0, counts_from=None, world=1, odd_at=None, name="weights/w"):
    shift = 0 if counts_from is None else counts_from - numbers[0]
    made = []
    for number in numbers:
        batch = np.arange(8.0) + number + (number == odd_at)
        tensors = {name: [[1.0, number]] * world, "inputs/0": np.split(batch, world)}
        tensors["losses/loss"] = [own.mean() for own in tensors["inputs/0"]]
        made.append(make_step(number + shift, tensors, attempt=attempt))
    return made


@pytest.mark.parametrize("counts_from", [None, 0], ids=["its own numbers", "from 0 again"])
@pytest.mark.parametrize("resumed_at", [0, 6, 10])
@pytest.mark.parametrize("odd_at", [None, 12])
def test_a_resumed_run_is_lined_up(tmp_path, counts_from, resumed_at, odd_at):
    whole = store(tmp_path / "a", steps(range(15)))
    items = steps(range(10)) + steps(range(resumed_at, 15), 1, counts_from, odd_at=odd_at)
    resumed = ss.open_run(store(tmp_path / "b", items))
    assert [step.step for step in resumed.history()] == list(range(15))
    found = ss.diff(whole, resumed)
    assert (found.steps, found.difference and found.difference.step) == (
        13 if odd_at else 15,
        odd_at,
    )
    alerts = run_rules(operators.Reference(run=whole), items)
    assert [alert.evidence["cause"] for alert in alerts] == ["inputs"] * bool(odd_at)


def test_other_numbers_of_ranks_need_a_tolerance():
    with pytest.raises(ss.Error, match="1 and 2 ranks.*tolerance"):
        ss.diff(steps(range(5)), steps(range(5), world=2))
    assert ss.diff(steps(range(5)), steps(range(5), world=2), tolerance=1e-6).same
    found = ss.diff(steps(range(5)), steps(range(5), world=2, odd_at=3), tolerance=1e-6).difference
    assert (found.step, found.ranks, found.cause) == (3, (), "inputs")


@pytest.mark.parametrize(
    ("other", "tolerance", "why"),
    [
        (steps(range(5), name="weights/v"), None, "no weight in common"),
        (steps(range(5, 9)), None, "no training step in common"),
        ([], None, "no training step in common"),
        (steps(range(5)), float("nan"), "must be 0 or more"),
    ],
)
def test_runs_that_cannot_be_compared_are_told_why(other, tolerance, why):
    with pytest.raises(ss.Error, match=why):
        ss.diff(steps(range(5)), other, tolerance=tolerance)


@pytest.mark.parametrize(
    ("one", "other", "same"), [(np.nan, np.nan, True), (np.nan, 1, False), (0, 0, True)]
)
def test_values_that_have_no_size(one, other, same):
    runs = [[make_step(0, {"outputs/a": [[value, value]]})] for value in (one, other)]
    assert ss.diff(*runs).same == ss.diff(*runs, tolerance=0.1).same == same


def test_runs_of_the_first_release_are_compared():
    data = Path(__file__).parent.parent / "released" / "data"
    found = ss.diff(data / "format1", data / "format1")
    assert found.same and found.steps > 1
