"""Comparing made-up runs: resumed attempts, other numbers of ranks, and runs that don't compare."""

from pathlib import Path

import numpy as np
import pytest
from made_runs import store

import smdebug_stream as ss
from smdebug_stream import operators
from smdebug_stream.store.step_batch import StepBatch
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


def model(world=1, shards="", seed=0, **shapes):
    rng = np.random.default_rng(seed)
    tensors = {f"weights/{name}": [rng.random(shape)] * world for name, shape in shapes.items()}
    info = dict.fromkeys(tensors, {"shards": shards, "replicas": ""} if shards else {})
    return [make_step(0, tensors, info=info)]


@pytest.mark.parametrize("tolerance", [None, 1e-4])
@pytest.mark.parametrize(
    ("other", "why"),
    [
        (model(stem=(16, 4)), r"other models: weights/stem has the shape \[8, 4\] .* \[16, 4\]"),
        (model(2, stem=(4, 8)), r"other models: weights/stem has the shape \[8, 4\] .* \[4, 8\]"),
        (model(2, "0-1", stem=(8, 4)), "other models: weights/stem has 32 values .* 64"),
    ],
)
def test_models_that_share_only_a_name_are_told_apart(tmp_path, other, why, tolerance):
    one = store(tmp_path, model(stem=(8, 4)))
    with pytest.raises(ss.Error, match=why):
        ss.diff(one, other, tolerance=tolerance)
    [alert] = run_rules(operators.Reference(run=one, tolerance=tolerance), other)
    assert "other models" in alert.message


def test_models_with_other_layers_are_not_put_down_to_the_seed_or_the_ranks():
    one = model(stem=(8, 4), head=(2, 8))
    message = ss.diff(one, model(seed=1, stem=(8, 4), gate=(2, 8))).difference.message
    assert "seed" not in message and "weights/head" in message and "weights/gate" in message
    with pytest.raises(ss.Error, match="other models: only the first has weights/head"):
        ss.diff(one, model(2, stem=(8, 4), gate=(2, 8)))
    assert ss.diff(one, model(stem=(8, 4), renamed=(2, 8))).same
    assert "seed" in ss.diff(one, model(seed=1, stem=(8, 4), head=(2, 8))).difference.message


@pytest.mark.parametrize("shard", [(4, 4), (16,), (17,)], ids=["rows", "flat", "padded"])
def test_a_model_that_is_sharded_is_the_same_model(shard):
    assert ss.diff(model(stem=(8, 4)), model(2, "0-1", stem=shard), tolerance=10).same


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


def untidy_run(world, odd=None):
    """It has layers read in turns, a late rank, evaluations, and values saved after a step."""
    items = []
    for number in range(14):
        names = ["weights/w", "inputs/0", f"outputs/{number % 2}", "gradients/w", "losses/extra"]
        tensors = {name: [[1.0, number + 2.0]] * world for name in names}
        if odd and number >= odd[0] and odd[1] in tensors:
            tensors[odd[1]][-1] = [1.5, number + 2.0]
        after_end = {"losses/extra": tensors.pop("losses/extra")}
        late = {world - 1} if number == 9 else set()
        signals = [ss.Signals(unfinished=number == 4)] * world
        items.append(make_step(number, tensors, missing=late, signals=signals))
        others = [set(range(world)) - {rank} for rank in range(world)]
        if late:
            items.append((make_step(number, tensors, missing=others[-1]), {"part": "late"}))
        if number % 3 == 0:
            for missing in others:
                items.append((make_step(number, after_end, missing=missing), {"part": "follow"}))
            items.append(make_step(number, {"inputs/0": [[len(odd or ())]] * world}, mode="eval"))
    return items


@pytest.mark.parametrize(("world", "tolerance"), [(2, None), (2, 1e-4), (3, 1e-4)])
@pytest.mark.parametrize(
    ("odd", "step"),
    [
        (None, None),
        ((4, "weights/w"), 5),
        ((6, "outputs/1"), 7),
        ((9, "gradients/w"), 9),
        ((10, "losses/extra"), 12),
    ],
)
def test_stored_runs_compare_as_their_steps_do(tmp_path, world, tolerance, odd, step):
    one = ss.open_run(store(tmp_path / "a", untidy_run(2)))
    other = ss.open_run(store(tmp_path / "b", untidy_run(world, odd), finish=False))
    found = ss.diff(one, other, tolerance=tolerance)
    assert found == ss.diff(one.history(), other.history(), tolerance=tolerance)
    assert (found.difference and found.difference.step) == step
    assert found.steps == (step or 13)  # step 4 is unfinished


def test_few_steps_of_equal_runs_are_compared_one_by_one(tmp_path, monkeypatch):
    run = store(tmp_path, steps(range(100)))
    made, make = [], StepBatch.step
    monkeypatch.setattr(StepBatch, "step", lambda *given: made.append(given) or make(*given))
    assert vars(ss.diff(run, run)) == {"steps": 100, "difference": None, "every": 1}
    assert 0 < len(made) <= 20


def test_a_step_for_which_every_rank_was_late_is_compared(tmp_path):
    late = [
        (step, {"part": "late"}) if step.step == 3 else step for step in steps(range(6), odd_at=3)
    ]
    found = ss.diff(store(tmp_path / "a", steps(range(6))), store(tmp_path / "b", late))
    assert found.difference.step == 3


def test_a_value_that_is_saved_twice_in_a_step_equals_itself(tmp_path):
    first, second = (make_step(0, {"losses/loss": [value]}) for value in (1.0, 2.0))
    run = ss.open_run(store(tmp_path, [first, (second, {"part": "follow"})]))
    assert ss.diff(run, run).same and ss.diff(run.history(), run).same
