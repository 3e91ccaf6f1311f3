"""The rules about rewards, experts and policies' losses, on made-up streams."""

import numpy as np
import pytest
from smdebug_stream.operators import (
    ExpertCollapse,
    LossSpike,
    ModelCopy,
    NoSignal,
    RewardCollapse,
)

from smdebug_stream import CopyState, Event, Signals
from smdebug_stream.testing import make_step, run_rules


def logging(metrics, every=1, steps=120):
    """Steps, each followed by what `metrics(step)` gives, as after `optimizer.step()`."""
    for step in range(steps):
        yield make_step(step, {"local_gradients/w": [float(metrics(step).get("reward_std", 1))]})
        if step % every == every - 1:
            data = {f"scalars/{name}": value for name, value in metrics(step).items()}
            yield Event(kind="scalars", time=step, rank=0, step=step, data=data)


def firing(rules, stream):
    return [alert for alert in run_rules(rules, stream) if alert.state == "firing"]


def rising(step):
    return min(0.2 + step / 60, 1.0)


CASES = {
    "grader down": (lambda i: {"reward": rising(i) * (i < 30), "reward_std": i < 30}, "warning"),
    "never a reward": (lambda i: {"train/reward": 0, "train/frac_reward_zero_std": 1}, "warning"),
    "verl": (
        lambda i: {"critic/score/mean": 0.1 * (i < 9), "critic/advantages/max": i < 9},
        "warning",
    ),
    "solved": (lambda i: {"reward": rising(i), "reward_std": 1 - rising(i)}, None),
    "solved from the start": (lambda i: {"reward": 1, "reward_std": 0}, "info"),
    "hard prompts": (lambda i: {"reward": i % 9 > 4, "reward_std": i % 9 > 4}, None),
    "evaluation": (lambda i: {"reward": 0.3, "entropy": 1, "eval_reward_std": 0}, None),
    "entropy gone": (lambda i: {"reward": 0.2, "actor/entropy": 0.8**i}, "warning"),
    "entropy gone, task learnt": (lambda i: {"reward": rising(i), "entropy": 0.9**i}, "info"),
    "entropy, no rewards": (lambda i: {"entropy": 0.8**i}, None),
    "negative entropy": (lambda i: {"reward": 0.2, "entropy": 1 - i / 20}, None),
    "KL runs away": (lambda i: {"reward": 0.2, "kl": 0.01 * 1.2**i}, "warning"),
    "one spike of KL": (lambda i: {"reward": 0.2, "kl": 1e4 if i == 59 else 0.01}, None),
    "a world model's KL": (lambda i: {"reward": 0.2, "kl": 12 + i / 10}, None),
    "engines disagree": (
        lambda i: {"reward": 0.2, "training/rollout_probs_diff_mean": 0.3},
        "warning",
    ),
    "engines round": (
        lambda i: {"reward": 0.2, "sampling/sampling_logp_difference/mean": 0.02},
        None,
    ),
}


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("case", CASES)
def test_logged_metrics_are_judged(case, every):
    metrics, severity = CASES[case]
    alerts = firing(RewardCollapse(), logging(metrics, every))
    assert [alert.severity for alert in alerts] == [severity] * bool(severity)


LOGGED_BY = {
    "verl": ("critic/rewards/mean", "critic/advantages/max", "actor/entropy_loss", "actor/kl_loss"),
    "OpenRLHF": ("train/reward", "train/group_reward_std", None, "train/kl"),
    "SkyRL": (
        "reward/avg_raw_reward",
        "loss/avg_raw_advantages_abs",
        "policy/policy_entropy",
        "policy/policy_kl",
    ),
    "NeMo-RL": ("train/reward", None, "train/approx_entropy", "train/kl_penalty"),
    "a plain loop": ("avg_reward", "std_reward", "mean_entropy", "kl_mean"),
}
ALIKE = {"timing_s/reward": 9.0, "rewards/format_reward/std": 0, "train/cross_entropy": 0}


@pytest.mark.parametrize("library", LOGGED_BY)
def test_each_librarys_names_are_known_among_others_that_are_alike(library):
    reward, *names = LOGGED_BY[library]
    healthy = ALIKE | {reward: 0.2} | dict.fromkeys(filter(None, names), 0.3)
    assert not firing(RewardCollapse(), logging(lambda i: healthy, 1))
    for name, bad in zip(names, (0, 0, 50), strict=True):
        if name:
            steps = logging(lambda i, wrong={name: bad}: healthy | (wrong if i > 20 else {}), 1)
            [alert] = firing(RewardCollapse(), steps)
            assert (alert.tensor, alert.evidence["reward"]) == (
                f"scalars/{name}",
                pytest.approx(0.2),
            )


@pytest.mark.parametrize("every", [1, 10])
def test_rewards_with_no_spread_and_the_zero_gradients_that_follow_are_one_incident(every):
    alerts = firing([RewardCollapse(), NoSignal()], logging(CASES["grader down"][0], every))
    assert len({alert.incident for alert in alerts}) == 1


@pytest.mark.parametrize("every", [1, 10])
def test_zero_gradients_are_no_alarm_while_the_task_is_solved(every):
    def metrics(i):
        return CASES["solved"][0](i) if i < 120 else {"reward": 0, "reward_std": 0}

    alerts = firing(NoSignal(), logging(metrics, every, steps=200))
    assert [(each.severity, each.step > 120) for each in alerts] == [
        ("info", False),
        ("warning", True),
    ]


def routed(tokens, steps=1100):
    for step in range(steps):
        ranks = np.transpose(tokens(step))
        yield make_step(step, {f"routing/moe.{i}": own for i, own in enumerate(ranks)})


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        (lambda i: [[30, 30, 0, 0]] * 2, "has collapsed"),
        (lambda i: [[20, 20, 20, 20 * (i < 50)]] * 2, "has stopped using some experts"),
        (lambda i: [[30, 30, 0, 0], [0, 0, 30, 30]], None),
        (lambda i: [[20, 20, 20, 20 * (i % 500 < 100)]] * 2, None),
        (lambda i: [[20, 20, 20, 0]] * 2, None),
        (lambda i: [[60 * (number <= i // 20) for number in range(8)]] * 2, None),
    ],
    ids=["collapsed", "one dies", "ranks differ", "idle at times", "never in use", "recovering"],
)
def test_a_routers_balance_is_judged_over_ranks_and_steps(tokens, words):
    alerts = firing(ExpertCollapse(), routed(tokens))
    assert [words in alert.message for alert in alerts] == [True] * bool(words)


def test_a_collapse_is_dated_from_its_first_window():
    [alert] = firing(ExpertCollapse(), routed(lambda i: [[30, 30, *[30 * (i < 100)] * 2]] * 2, 200))
    assert (alert.evidence["since_step"], alert.step) == (100, 159)


def test_a_copy_that_is_stale_on_one_rank_is_blamed_on_it():
    def step(i):
        moved = [i % 2 == 0, i % 2 == 0 and i < 20]
        copies = [CopyState(name="Net", moved=float(each)) for each in moved]
        return make_step(i, signals=[Signals(copies=(each,)) for each in copies])

    [alert] = firing(ModelCopy(), map(step, range(60)))
    assert alert.ranks == (1,)


@pytest.mark.parametrize(
    ("loss", "jump", "spikes"),
    [
        (lambda i: 1e-6 * (1 + i % 3), 0.01, False),
        (lambda i: 1e-6 * (1 + i % 3), 50.0, True),
        (lambda i: 0.01 * (i % 3 - 1), 0.5, False),
        (lambda i: 0.01 + 1e-4 * (i % 3), 0.5, True),
    ],
    ids=["near 0", "near 0, then wrecked", "both signs", "only small"],
)
def test_a_policys_loss_must_jump_far(loss, jump, spikes):
    steps = [
        make_step(i, {"losses/loss": [jump if i == 50 else loss(i)], "gradients/w": [0.3]})
        for i in range(52)
    ]
    assert len(firing(LossSpike(), steps)) == spikes
