"""An alert is resolved when things are back to where they were, and at no other time."""

import numpy as np
import pytest

import smdebug_stream as ss
from smdebug_stream import Signals, operators
from smdebug_stream.testing import make_step, run_rules

RELU = {"outputs/a": {"module_type": "ReLU"}, "outputs/b": {"module_type": "ReLU"}}


def states(rule, stream):
    return [(alert.state, alert.step) for alert in run_rules(rule, stream)]


def with_losses(*stretches, noise=0.03):
    losses = np.concatenate(stretches)
    losses = losses * np.random.default_rng(0).normal(1, noise, len(losses))
    return [make_step(i, {"losses/loss": [loss]}) for i, loss in enumerate(losses)]


LEARNING = 3.2 + 3.7 * np.exp(-np.arange(100) / 15)


def test_a_loss_that_falls_from_its_spike_to_a_higher_level_is_not_resolved():
    stream = with_losses(LEARNING, [40, 20, 9], [6.85] * 300)
    assert states(operators.LossSpike(), stream) == [("firing", 100)]


def test_a_spike_is_resolved_once_the_loss_is_back():
    stream = with_losses(LEARNING, [40], [6.85] * 99, [3.2] * 50)
    [fired, (state, step)] = states(operators.LossSpike(), stream)
    assert (fired, state) == (("firing", 100), "resolved") and 219 <= step <= 224


@pytest.mark.parametrize("noise", [0, 0.03, 0.25])
def test_one_bad_batch_is_soon_resolved(noise):
    stream = with_losses(LEARNING, [90], [3.2] * 50, noise=noise)
    [_, (state, step)] = states(operators.LossSpike(), stream)
    assert state == "resolved" and step <= 125


def test_a_later_spike_has_its_own_alert_and_its_own_end():
    stream = with_losses([1] * 50, [4] * 150, [40], [4] * 50)
    first, second, end = run_rules(operators.LossSpike(), stream)
    assert (first.step, second.step, end.evidence["resolves"]) == (50, 200, second.id)


def test_a_spike_that_its_cause_explains_is_not_reported_when_the_cause_ends():
    class Cause(ss.Operator):
        explains = ("loss_spike",)

        def on_step(self, step):
            if 100 <= step.step < 110:
                yield self.alert(step, "the cause")

    stream = with_losses(LEARNING, [40], [6.85] * 100)
    assert {alert.rule for alert in run_rules([Cause(), operators.LossSpike()], stream)} == {
        "cause"
    }


def timed(step, seconds, inputs=1):
    return make_step(step, {"inputs/0": [np.ones(inputs)]}, phases={"forward": [seconds]})


def gradients(step, *sizes):
    return make_step(step, {f"gradients/{n}": [np.full((2, 2), s)] for n, s in enumerate(sizes)})


def leaking(step, megabytes):
    return make_step(step, signals=[Signals(memory=int(megabytes * 1e6), memory_left=10**10)])


def late(step, delay, descheduled=0.0, missing=()):
    phases = {"forward": [0.1, 0.1, 0.1 + delay], "sync": [delay + 0.001] * 2 + [0.001]}
    return make_step(step, phases=phases, descheduled=[descheduled] * 3, missing=missing)


def relus(step, a):
    return make_step(step, {"outputs/a": [a], "outputs/b": [1.0]}, info=RELU)


def left_out(step, value, others=()):
    tensors = {"weights/a": [value], "gradients/a": [1.0], **dict.fromkeys(others, [step])}
    return make_step(step, tensors, info={"weights/a": {"optimized": False}})


def kept(step, weight, is_kept=True):
    return make_step(step, {"weights/w": [weight]}, signals=[Signals(kept_gradients=is_kept)])


def scores(step, size):
    return make_step(step, {"outputs/scores": [np.full((1, 3, 3), size)]})


# By case: the rule, and a step with its fault, one that only hides it, and a healthy one.
CASES = {
    "a little less slow": (
        operators.Slowdown(),
        lambda i: timed(i, 0.1 if i < 60 else 0.3),
        lambda i: timed(i, 0.19),
        lambda i: timed(i, 0.1),
    ),
    "slow with other inputs": (
        operators.Slowdown(),
        lambda i: timed(i, 0.1 if i < 60 else 0.3, inputs=2),
        lambda i: timed(i, 0.3),
        lambda i: timed(i, 0.1),
    ),
    "a leak that speeds up": (
        operators.MemoryGrowth(),
        lambda i: leaking(i, 10 * i),
        lambda i: leaking(i, 10 * i + 900 * (i // 40 - 4)),
        lambda i: leaking(i, 100),
    ),
    "late on a busy host": (
        operators.Straggler(),
        lambda i: late(i, 0.05),
        lambda i: late(i, 0.05, descheduled=0.05),
        lambda i: late(i, 0.0),
    ),
    "too late to be seen": (
        operators.Straggler(),
        lambda i: late(i, 0.05),
        lambda i: late(i, 0.05, missing=[2]),
        lambda i: late(i, 0.0),
    ),
    "a replica that is missing": (
        operators.ReplicaDivergence(),
        lambda i: make_step(i, {"weights/w": [1, 1, 2]}),
        lambda i: make_step(i, {"weights/w": [1, 1, 2]}, missing=[2]),
        lambda i: make_step(i, {"weights/w": [1, 1, 1]}),
    ),
    "gradients that vanish altogether": (
        operators.VanishingGradient(),
        lambda i: gradients(i, 1e-12, 1e-9, 1e-2),
        lambda i: gradients(i, 0.0, 0.0, 1e-2),
        lambda i: gradients(i, 1e-3, 1e-3, 1e-2),
    ),
    "gradients that vanish everywhere": (
        operators.VanishingGradient(),
        lambda i: gradients(i, 1e-12, 1e-9, 1e-2),
        lambda i: gradients(i, 1e-12, 1e-12, 1e-12),
        lambda i: gradients(i, 1e-3, 1e-3, 1e-2),
    ),
    "a dead layer that is not read": (
        operators.DeadRelu(),
        lambda i: relus(i, 0.0),
        lambda i: relus(i, None),
        lambda i: relus(i, 1.0),
    ),
    "a dead layer with NaN": (
        operators.DeadRelu(),
        lambda i: relus(i, 0.0),
        lambda i: relus(i, np.nan),
        lambda i: relus(i, 1.0),
    ),
    "no signal, and then NaN": (
        operators.NoSignal(),
        lambda i: gradients(i, 0.0),
        lambda i: gradients(i, np.nan),
        lambda i: gradients(i, 1.0),
    ),
    "a still weight beside a new one": (
        operators.UnchangedTensor(),
        lambda i: left_out(i, 1.0),
        lambda i: left_out(i, 1.0, ["weights/new"]),
        lambda i: left_out(i, float(i)),
    ),
    "stale gradients with still weights": (
        operators.StaleGradients(),
        lambda i: kept(i, float(i)),
        lambda i: kept(i, 1.0),
        lambda i: kept(i, float(i), is_kept=False),
    ),
    "large logits under a new optimizer": (
        operators.Instability(),
        lambda i: scores(i, min(1.1**i, 1e4)),
        lambda i: scores(i, 1e4),
        lambda i: scores(i, 1.0),
    ),
    "a loss that has risen and stays": (
        operators.LossNotDecreasing(),
        lambda i: make_step(i, {"losses/loss": [5 - i / 50 if i < 190 else 9.0]}),
        lambda i: make_step(i, {"losses/loss": [9.0]}),
        lambda i: make_step(i, {"losses/loss": [1 - i / 100]}),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_fault_that_is_only_hidden_stays_open_until_it_is_over(case):
    rule, faulty, hidden, healthy = CASES[case]
    stream = list(map(faulty, range(200)))
    if "new optimizer" in case:
        stream.append(ss.Event(kind="new_optimizer", time=200, step=200))
    stream += [*map(hidden, range(200, 450)), *map(healthy, range(450, 700))]
    fired, ended = [alert for alert in run_rules(rule, stream) if alert.severity != "info"]
    assert fired.step < 200 and ended.state == "resolved" and ended.step >= 450


def test_an_evaluation_that_is_passed_over_does_not_end_its_alert():
    stream = [make_step(0, {"losses/loss": [np.nan]}, mode="eval")]
    stream += [make_step(0, {"losses/loss": [np.nan]})]
    stream += [make_step(1, {"losses/loss": [np.nan]}, mode="eval", batch=i) for i in range(30)]
    assert {state for state, _ in states(operators.NonFinite(), stream)} == {"firing"}


def test_keep_open_raises_no_alert_and_does_not_count_toward_one():
    class Wary(ss.Operator):
        def on_step(self, step):
            if step.step in (0, 2, 4, 5):
                yield self.alert(step, "found", key="a")
            elif step.step < 200:
                self.keep_open("a")

    stream = [make_step(i) for i in range(210)]
    assert states(Wary(fire_after=2, clear_after=3), stream) == [("firing", 5), ("resolved", 202)]
