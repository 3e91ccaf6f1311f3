"""What the rules say when layers' outputs are read in rotation, or not at all."""

from math import nan

import pytest
from rotating import SCHEDULES, deep_model, rotated
from smdebug_stream.operators import (
    BadResume,
    DeadRelu,
    GradientNoise,
    NonFinite,
    ReplicaDivergence,
    StaleGradients,
    UnchangedTensor,
)

from smdebug_stream import Event
from smdebug_stream.rules.runner import Runner
from smdebug_stream.testing import make_step, run_rules

RELUS = {f"outputs/act{layer}": {"module_type": "ReLU"} for layer in range(3)}


def non_finite(outputs, every):
    tensors = {f"outputs/{name}": values for name, values in outputs.items()}
    tensors["losses/loss"] = [nan, nan] if not outputs else outputs["Net"]
    step = make_step(20, tensors | {"gradients/w": [nan, nan]}, outputs_every=every)
    [alert] = run_rules(NonFinite(), [step])
    return alert


def test_a_nan_is_placed_between_two_layers_that_were_read():
    alert = non_finite({"a": [1, 1], "e": [1, 1], "i": [1, nan], "Net": [1, nan]}, [4, 4])
    verdict, _, advice = alert.message.splitlines()
    assert verdict == "non-finite values began on rank 1, step 20, in or before outputs/i (forward)"
    assert "the last that showed no fault was outputs/e" in advice and "every.outputs = 1" in advice


def test_a_rank_that_reads_every_layer_names_its_own():
    alert = non_finite({"a": [1, 1], "b": [None, nan], "Net": [1, nan]}, [2, 1])
    assert "step 20, in outputs/b (forward)" in alert.message


@pytest.mark.parametrize(
    ("outputs", "every"),
    [
        ({"a": [1, 1], "e": [nan, nan], "Net": [nan, nan]}, [4, 4]),
        ({"a": [1, 1], "c": [1, None], "e": [nan, nan], "Net": [nan, nan]}, [2, 4]),
    ],
)
def test_no_rank_is_blamed_for_what_an_unread_layer_may_have_passed_on(outputs, every):
    assert non_finite(outputs, every).ranks == ()


def test_outputs_that_were_not_read_are_not_called_finite():
    message = non_finite({}, [1, 1]).message
    assert "in or before losses/loss" in message and "were finite" not in message
    assert "a rank that can't be told" in message


def replayed(rank, **more):
    data = {"operator": "log", "file": "a.py", "line": 7, "phase": "forward", "samples": [3]}
    return Event(kind="origin", time=20, rank=rank, step=20, data=data | more)


@pytest.mark.parametrize("ranks", [(1,), (0, 1)])
def test_a_replay_names_the_ranks_and_a_layer_that_was_not_read(ranks):
    tensors = {"outputs/i": [nan, nan], "losses/loss": [nan, nan]}
    origins = [replayed(rank, module="f") for rank in ranks]
    [alert] = run_rules(NonFinite(), [*origins, make_step(20, tensors, outputs_every=[8, 8])])
    assert (alert.ranks, alert.tensor) == (ranks, "outputs/f")
    assert "step 20, in outputs/f (forward)" in alert.message and "at a.py:7" in alert.message


def test_a_nan_that_is_born_outside_any_module_is_in_the_loss():
    step = make_step(20, {"outputs/Net": [1, 1], "losses/loss": [nan, nan]}, outputs_every=[8, 8])
    origins = [replayed(rank, line_is_exact=False) for rank in (0, 1)]
    [alert] = run_rules(NonFinite(), [*origins, step])
    assert (alert.ranks, alert.tensor) == (
        (0, 1),
        "losses/loss",
    ) and "before a.py:7" in alert.message


def in_rotation(is_dead, steps=200, every=32):
    for step in range(steps):
        layer = step % every
        value = [0.0, 0.0] if is_dead(step, layer) else [0.0, 1.0]
        tensors = {f"outputs/act{layer}": [value]} if layer < len(RELUS) else {}
        yield make_step(step, tensors, info=RELUS, outputs_every=[every], world_size=1)


def test_a_dead_layer_is_one_alert_though_it_is_seldom_read():
    [alert] = run_rules(DeadRelu(), in_rotation(lambda step, layer: layer == 1))
    assert (alert.tensor, alert.step) == ("outputs/act1", 1 + 2 * 32 + 19)


def test_it_is_resolved_once_the_layer_is_read_alive():
    stream = in_rotation(lambda step, layer: layer == 1 and step < 100)
    assert [alert.state for alert in run_rules(DeadRelu(), stream)] == ["firing", "resolved"]


def test_two_odd_batches_are_no_dead_layer():
    assert run_rules(DeadRelu(), in_rotation(lambda step, layer: step in (33, 65))) == []


every_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


def kill_from(first):
    def kill(plan):
        plan.values["outputs/act1"] *= plan.step < first

    return kill


def test_a_short_period_does_not_delay_a_dead_layer_beyond_its_first_reading():
    [alert] = run_rules(DeadRelu(), rotated(deep_model(range(80), kill_from(40)), "every 8"))
    assert 40 + 19 <= alert.step < 40 + 19 + 8


def test_a_layer_that_was_dead_at_its_last_reading_is_looked_at_and_has_not_passed():
    runner = Runner(lambda: [DeadRelu()], strict=True)
    items = [*rotated(deep_model(range(80), kill_from(40)), "every 64"), Event(kind="end", time=80)]
    outputs = [runner.feed(item, position) for position, item in enumerate(items)]
    assert any(output.want_everything for output in outputs)
    assert "too soon" in outputs[-1].records[-1].data["dead_relu"]["reason"]


@every_schedule
def test_a_weight_that_is_seldom_used_is_not_unchanged(schedule):
    def use_seldom(plan):
        plan.values["weights/l1.weight"][:] = 1 + (plan.step + 69) // 70
        plan.values["gradients/l1.weight"] *= plan.step % 70 == 0
        plan.info["weights/l1.weight"] = {"optimized": False}

    assert run_rules(UnchangedTensor(), rotated(deep_model(range(300), use_seldom), schedule)) == []


@every_schedule
def test_an_optimizer_that_accumulates_has_no_stale_gradients(schedule):
    def accumulate(plan):
        plan.signals["kept_gradients"] = plan.step % 40 > 0
        for name, values in plan.values.items():
            if name.startswith("weights/"):
                values[:] = 1 + plan.step // 40

    assert run_rules(StaleGradients(), rotated(deep_model(range(200), accumulate), schedule)) == []


@every_schedule
def test_a_divergence_is_resolved_only_once_its_weight_is_read_alike(schedule):
    def diverge(plan):
        plan.values["weights/l2.weight"][2] += 20 <= plan.step < 150

    steps = rotated(deep_model(range(260), diverge), schedule)
    fired, resolved = run_rules(ReplicaDivergence(), steps)
    assert (fired.ranks, fired.tensor) == ((2,), "weights/l2.weight") and resolved.step >= 159


@every_schedule
def test_the_gradient_norm_and_noise_are_those_of_the_whole_model(schedule):
    whole = list(deep_model(range(300)))
    sparse = list(rotated(whole, schedule))
    norms = [[step.gradient_norm for step in steps] for steps in (sparse, whole)]
    assert norms[0] == pytest.approx(norms[1], rel=0.2)
    noise = [run_rules(GradientNoise(), steps, metrics=True) for steps in (sparse, whole)]
    means = [sum(metric.value for metric in each) / len(each) for each in noise]
    assert len(noise[0]) == len(noise[1]) and means[0] == pytest.approx(means[1], rel=0.5)


@every_schedule
@pytest.mark.parametrize("lost", [None, "the optimizer's state", "weights"])
def test_a_resume_is_matched_with_a_step_that_had_only_some_weights(schedule, lost):
    def resume(plan):
        plan.attempt = 1
        plan.signals["optimizer_had_state"] = lost != "the optimizer's state"
        if lost == "weights":
            plan.values["weights/l0.weight"][:] = 1
            plan.signals["optimizer_steps"] = plan.step

    steps = [*deep_model(range(100)), *deep_model(range(80, 90), resume)]
    alerts = run_rules(BadResume(), rotated(steps, schedule))
    assert [alert.evidence["lost"] for alert in alerts] == ([[lost]] if lost else [])
