"""A spike's alert, and `explain`, say what changed just before it."""

import numpy as np
import pytest
from made_runs import event, store

from smdebug_stream import Signals, operators
from smdebug_stream.cli import main
from smdebug_stream.testing import make_step, run_rules

SPIKE = 60


def job(world=2, loss=50.0, on=slice(None), scale=1.0, growth=1.0, samples=8, **signals):
    """All that is given begins a step before the spike, but for the inputs' `scale`."""
    rng = np.random.default_rng(0)
    for i in range(SPIKE + 1):
        has_changed = i >= SPIKE - 1
        losses, inputs = rng.normal(3.2, 0.05, world), rng.normal(size=(world, 64))
        if i == SPIKE:
            losses[on] = loss
            inputs[on] = np.sign(inputs[on]) * scale
        known = {"learning_rates": (0.0015, 0.0015), "in_train_mode": ("Net",)}
        own = Signals(**known | signals if has_changed else known)
        weights = [[3.0 * growth if has_changed else 3.0]] * world
        tensors = {"weights/w": weights, "inputs/0": inputs, "losses/loss": losses}
        yield make_step(i, tensors, signals=[own] * world, samples=samples if has_changed else 8)


@pytest.mark.parametrize("world", [1, 2])
def test_a_jump_of_the_learning_rate_is_named_and_the_batch_is_not_blamed(world):
    [alert] = run_rules(operators.LossSpike(), job(world, learning_rates=(1.0, 1.0)))
    _, numbers, advice = alert.message.splitlines()
    assert numbers.endswith("; the learning rate went from 0.0015 to 1 at step 59")
    assert "learning rate" in advice and "batch" not in advice and alert.phase == "optimizer"


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({}, []),
        (
            {"learning_rates": (0.0015, 0.1)},
            ["the learning rate of group 1 went from 0.0015 to 0.1 at step 59"],
        ),
        ({"learning_rates": (0.0014, 0.0014)}, []),
        ({"growth": 10}, ["the norm of the weights went from 3 to 30 at step 59"]),
        ({"samples": 1}, ["the batch size went from 8 to 1 at step 59"]),
        ({"load_seconds": 1.0}, ["a checkpoint was loaded at step 59"]),
        (
            {"in_train_mode": (), "in_eval_mode": ("Net",)},
            ["Net trained in eval() mode at step 59"],
        ),
    ],
)
def test_the_evidence_has_what_changed_and_nothing_else(change, told):
    [alert] = run_rules(operators.LossSpike(), job(**change))
    assert alert.evidence["changes"] == told


def test_a_short_batch_some_steps_earlier_is_not_named():
    steps = list(job())
    steps[55] = make_step(55, {"losses/loss": [3.2, 3.2]}, samples=1)
    [alert] = run_rules(operators.LossSpike(), steps)
    assert alert.evidence["changes"] == []


def test_an_odd_batch_is_named_with_its_rank():
    [alert] = run_rules(operators.LossSpike(), job(on=1, scale=255))
    [change] = alert.evidence["changes"]
    assert change.startswith("the root mean square of inputs/0 went from ")
    assert change.endswith(" to 255 on rank 1 at step 60") and alert.phase == "input"


@pytest.mark.parametrize(("loss", "rule"), [(50.0, "loss_spike"), (np.nan, "non_finite")])
def test_explain_says_what_changed_before_any_incident(tmp_path, capsys, loss, rule):
    joins = [event("join", rank, world=2, host="here") for rank in range(2)]
    run = store(tmp_path, [*joins, *job(loss=loss, learning_rates=(1.0, 1.0))])
    assert main(["explain", run]) == 0
    printed = capsys.readouterr().out
    assert rule in printed.splitlines()[0]
    assert "What changed\n  the learning rate went from 0.0015 to 1 at step 59\n\n" in printed
