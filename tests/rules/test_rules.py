"""For each cross-rank rule, streams that fire it and near misses that don't."""

import numpy as np
import pytest

from smdebug_stream import Event, operators
from smdebug_stream.rules import registry
from smdebug_stream.testing import make_step, run_rules

NAN, INF = np.nan, np.inf
ORDER = (
    "weights/w",
    "inputs/0",
    "outputs/a",
    "outputs/b",
    "losses/loss",
    "local_gradients/w",
    "gradients/w",
)


def flow(step=0, world=2, options=None, **changes):
    """A step in which all is 1, but for the tensors named with `_` for `/`."""
    named = {"/".join(name.rsplit("_", 1)): values for name, values in changes.items()}
    return make_step(
        step, {name: named.get(name, [1.0] * world) for name in ORDER}, **(options or {})
    )


def fired(rule, stream):
    return [
        (a.step, a.ranks, a.tensor, a.phase) for a in run_rules(rule, stream) if a.state == "firing"
    ]


def defaults():
    return [rule() for rule in registry.installed().values() if rule.on_by_default]


class TestNonFinite:
    rule = operators.NonFinite()
    spread = {"local_gradients_w": [1, NAN], "gradients_w": [NAN, NAN]}

    @pytest.mark.parametrize(
        ("changes", "blame"),
        [
            ({"inputs_0": [1, NAN], "outputs_a": [1, NAN]}, ((1,), "inputs/0", "input")),
            ({"outputs_b": [1, INF], "losses_loss": [1, NAN]}, ((1,), "outputs/b", "forward")),
            ({"outputs_a": [1, NAN], "outputs_b": [NAN, NAN]}, ((1,), "outputs/a", "forward")),
            ({"losses_loss": [1, INF]}, ((1,), "losses/loss", "forward")),
            ({}, ((1,), "local_gradients/w", "backward")),
            ({"local_gradients_w": [1, 1]}, ((), "gradients/w", "sync")),
            ({"weights_w": [NAN, NAN]}, ((), "weights/w", "optimizer")),
        ],
    )
    def test_the_first_in_the_order_of_execution_is_the_source(self, changes, blame):
        assert fired(self.rule, [flow(0), flow(1, **self.spread | changes)]) == [(1, *blame)]

    def test_a_mask_is_neither_a_fault_nor_blamed_for_one(self):
        mask = {"inputs_0": [[0, -INF]] * 2}
        stream = [flow(0, **mask), flow(1, **mask, outputs_b=[1, NAN], **self.spread)]
        assert fired(self.rule, stream) == [(1, (1,), "outputs/b", "forward")]

    def test_overflow_on_skipped_steps_is_a_fault_only_if_it_goes_on(self):
        stream = [
            flow(i, options={"skipped": True}, local_gradients_w=[INF, 1], gradients_w=[INF, INF])
            for i in range(45)
        ]
        assert [found[0] for found in fired(self.rule, stream)] == [39]

    def test_a_bad_input_is_reported_even_if_the_scaler_skips_it(self):
        [alert] = run_rules(
            self.rule, [flow(options={"skipped": True}, inputs_0=[1, NAN], **self.spread)]
        )
        assert (alert.severity, alert.ranks) == ("warning", (1,))

    def test_a_later_pipeline_stage_is_a_victim(self):
        options = {"data_parallel": False, "info": {"inputs/0": {"requires_grad": True}}}
        step = flow(
            options=options,
            inputs_0=[1, NAN],
            outputs_a=[1, NAN],
            outputs_b=[NAN, NAN],
            losses_loss=[None, NAN],
        )
        assert fired(self.rule, [step]) == [(0, (0,), "outputs/b", "forward")]

    def test_all_that_follows_is_one_incident(self):
        after = {name.replace("/", "_"): [NAN, [NAN, 1]] for name in ORDER}
        crash = Event(
            kind="exit",
            time=300,
            rank=0,
            step=300,
            data={"how": "exception", "error": "AssertionError"},
        )
        stream = [
            flow(0),
            flow(1, **self.spread),
            *(flow(i, **after) for i in range(2, 300)),
            crash,
        ]
        alerts = run_rules(defaults(), stream)
        assert [(a.rule, a.ranks) for a in alerts] == [("non_finite", (1,)), ("rank_lost", ())]
        assert len({alert.incident for alert in alerts}) == 1


class TestReplicaDivergence:
    rule = operators.ReplicaDivergence()
    off = np.nextafter(1.0, 2)

    def test_the_minority_is_blamed_for_one_bit(self):
        [alert] = run_rules(self.rule, [flow(0, 3), flow(1, 3, weights_w=[1, self.off, 1])])
        assert (alert.ranks, alert.evidence["cause"], alert.saves) == (
            (1,),
            "update",
            {"tensor": [0, 1]},
        )

    def test_with_two_ranks_no_one_is_blamed_and_the_cause_is_named(self):
        [at_start] = run_rules(self.rule, [flow(0, weights_w=[1, 2])])
        [bypassed] = run_rules(self.rule, [flow(0, gradients_w=[1, 2]), flow(1, weights_w=[1, 2])])
        assert [(a.ranks, a.evidence["cause"]) for a in (at_start, bypassed)] == [
            ((), "start"),
            ((), "exchange"),
        ]

    def test_ranks_that_are_not_known_to_be_replicas_are_not_compared(self):
        assert (
            run_rules(self.rule, [flow(options={"data_parallel": False}, weights_w=[1, 2])]) == []
        )


class TestDuplicateData:
    rule = operators.DuplicateData()

    def test_only_the_ranks_that_share_batches_are_named(self):
        stream = [make_step(i, {"inputs/0": [i, -i - 1, i]}) for i in range(9)]
        assert fired(self.rule, stream) == [(4, (0, 2), "inputs/0", "input")]

    @pytest.mark.parametrize(
        "tensors",
        [
            lambda i: {"inputs/x": [i, -i - 1], "inputs/mask": [i, i]},
            lambda i: {"inputs/x": [1, 1]},
        ],
    )
    def test_a_shared_mask_or_a_fixed_batch_is_no_evidence(self, tensors):
        assert run_rules(self.rule, [make_step(i, tensors(i)) for i in range(30)]) == []


class TestStraggler:
    rule = operators.Straggler()

    @staticmethod
    def stream(delays, phase="backward", world=4, base=0.1, descheduled=None):
        for number, delay in enumerate(delays):
            extra = np.array([delay.get(rank, 0.0) for rank in range(world)])
            work = {
                name: base / 3 + extra * (name == phase)
                for name in ("input", "forward", "backward")
            }
            phases = work | {"sync": 0.002 + extra.max() - extra}
            yield make_step(number, phases=phases, descheduled=descheduled)

    def test_the_rank_and_the_phase_are_named_and_the_end_is_told(self):
        alerts = run_rules(self.rule, self.stream([{}] * 30 + [{2: 0.05}] * 30 + [{}] * 40))
        assert [(a.state, a.step, a.ranks, a.phase) for a in alerts] == [
            ("firing", 45, (2,), "backward"),
            ("resolved", 83, (2,), "backward"),
        ]

    def test_half_of_the_ranks_may_be_slow(self):
        assert fired(self.rule, self.stream([{0: 0.05, 1: 0.05}] * 20, "input")) == [
            (19, (0, 1), None, "input")
        ]

    def test_small_gaps_and_pauses_for_checkpoints_are_quiet(self):
        assert run_rules(self.rule, self.stream([{1: 0.05}] * 50, base=1.0)) == []
        assert run_rules(self.rule, self.stream([{1: 0.004}] * 50, base=0.003)) == []
        assert run_rules(self.rule, self.stream(([{0: 5.0}] + [{}] * 4) * 20)) == []

    def test_a_rank_that_ran_out_of_data_is_not_slow(self):
        phases = {
            "input": [0.3, 0.01],
            "forward": [0, 0.1],
            "backward": [0, 0.1],
            "sync": [0, 0.09],
        }
        assert run_rules(self.rule, [make_step(i, phases=phases) for i in range(50)]) == []

    def test_a_changing_straggler_is_info(self):
        [alert] = run_rules(self.rule, self.stream([{i % 4: 0.05} for i in range(50)]))
        assert (alert.severity, alert.ranks, alert.key) == ("info", (), "changing")

    @pytest.mark.parametrize("delays", [[{1: 0.05}] * 50, [{i % 4: 0.05} for i in range(50)]])
    def test_a_gap_that_the_scheduler_explains_is_info_and_blames_no_one(self, delays):
        [alert] = run_rules(self.rule, self.stream(delays, descheduled=[0.045] * 4))
        assert (alert.severity, alert.ranks, alert.key) == ("info", (), "busy host")
        assert "a core of its own" in alert.message

    def test_on_a_busy_host_a_rank_is_named_for_what_the_scheduler_does_not_explain(self):
        stream = self.stream([{1: 0.08, 2: 0.04}] * 20, descheduled=[0.2, 0.04, 0.04, 0.2])
        assert fired(self.rule, stream) == [(19, (1,), None, "backward")]

    def test_a_peer_that_is_woken_late_makes_no_one_else_a_straggler(self):
        phases = {"forward": [0.1, 0.1], "sync": [0.05, 0.002]}
        stream = [make_step(i, phases=phases, descheduled=[0.048, 0]) for i in range(20)]
        assert [alert.severity for alert in run_rules(self.rule, stream)] == ["info"]


class TestHang:
    rule = operators.Hang()
    waiting = {"phase": "sync", "stack": ["train.py:9 in main", "torch/autograd/graph.py:1 in run"]}
    asleep = {"phase": "input", "stack": ["train.py:5 in next_batch"]}

    @staticmethod
    def stream(beats, idle=31, step_seconds=0.1, **tick):
        steps = [make_step(i, phases={"forward": [step_seconds] * 3}) for i in range(3)]
        pulses = [
            Event(
                kind="heartbeat",
                time=30,
                rank=rank,
                step=3,
                data={"cpu": 0.0, "idle": idle, **beat},
            )
            for rank, beat in enumerate(beats)
        ]
        return [*steps, *pulses, Event(kind="tick", time=31, data={"idle": idle, **tick})]

    def test_whoever_is_not_waiting_is_blamed_even_if_that_is_the_majority(self):
        stream = [
            *self.stream([self.asleep, self.waiting, self.asleep]),
            make_step(3, world_size=3),
        ]
        start, end = run_rules(self.rule, stream)
        assert (start.step, start.ranks, start.phase, end.state) == (3, (0, 2), "input", "resolved")
        assert [group["ranks"] for group in start.evidence["stacks"]] == [[0, 2], [1]]
        assert "train.py:5 in next_batch" in start.message

    def test_a_silent_rank_is_blamed_and_with_all_waiting_no_one_is(self):
        assert fired(self.rule, self.stream([self.waiting] * 2, silent=[2]))[0][1] == (2,)
        assert fired(self.rule, self.stream([self.waiting] * 3))[0][1] == ()

    def test_short_pauses_slow_steps_and_checkpoints_are_quiet(self):
        saving = {
            "phase": "input",
            "stack": ["x/torch/serialization.py:9 in _save", "x/io.py:1 in write"],
        }
        busy = {**self.asleep, "cpu": 1.0}
        assert run_rules(self.rule, self.stream([self.asleep, self.waiting], idle=29)) == []
        assert (
            run_rules(self.rule, self.stream([self.asleep, self.waiting], idle=45, step_seconds=10))
            == []
        )
        assert run_rules(self.rule, self.stream([saving, self.waiting], idle=200)) == []
        assert run_rules(self.rule, self.stream([busy, busy], idle=200)) == []
        assert fired(self.rule, self.stream([saving, self.waiting], idle=601))[0][1] == (0,)


class TestRankLost:
    rule = operators.RankLost()
    peer_gone = {"how": "exception", "error": "RuntimeError: Connection closed by peer"}

    @staticmethod
    def stream(*exits, then=()):
        events = [
            Event(kind="exit", time=100 + i / 100, rank=rank, data=data)
            for i, (rank, data) in enumerate(exits)
        ]
        return [make_step(7, world_size=3), *events, *then]

    def test_the_first_to_go_is_the_cause_even_if_a_victim_was_quicker_to_say_so(self):
        stream = self.stream(
            (0, self.peer_gone), (2, {"how": "vanished"}), (1, {"how": "vanished"})
        )
        assert fired(self.rule, stream) == [(8, (2,), None, None)]

    def test_an_exception_is_quoted(self):
        [alert] = run_rules(
            self.rule,
            self.stream((1, {"how": "exception", "error": "KeyError: 3"}), (0, self.peer_gone)),
        )
        assert alert.ranks == (1,) and "KeyError: 3" in alert.message

    def test_a_rank_that_leaves_early_is_the_cause(self):
        [alert] = run_rules(self.rule, self.stream((1, {"how": "finished"}), (0, self.peer_gone)))
        assert alert.ranks == (1,)

    @pytest.mark.parametrize(
        "excuse", [Event(kind="signal", time=100), Event(kind="job", time=101, data={"status": 0})]
    )
    def test_ranks_that_were_told_to_end_or_ended_well_are_not_lost(self, excuse):
        assert run_rules(self.rule, self.stream((0, {"how": "vanished"}), then=[excuse])) == []

    def test_unreachable_is_not_lost(self):
        ticks = [
            Event(kind="tick", time=i, data={"unreachable": [1], "idle": 0}) for i in range(99)
        ]
        assert [alert.rule for alert in run_rules(defaults(), self.stream(then=ticks))] == [
            "monitor"
        ]


class TestLossSpike:
    rule = operators.LossSpike()

    @staticmethod
    def stream(losses):
        return [make_step(i, {"losses/loss": list(row)}) for i, row in enumerate(losses)]

    def test_one_rank_points_to_a_batch_and_all_to_the_optimizer(self):
        losses = np.random.default_rng(0).normal(2.5, 0.05, (400, 2))
        losses[100, 1], losses[101:104], losses[300] = 6, 5, 6
        expected = [(100, (1,), "losses/loss", "input"), (300, (), "losses/loss", "optimizer")]
        assert fired(self.rule, self.stream(losses)) == expected

    def test_heavy_tails_late_in_training_and_negative_losses_are_quiet(self):
        rng = np.random.default_rng(0)
        falling = 2.3 * np.exp(-np.arange(2000) / 60)[:, None]
        tails = np.minimum(rng.lognormal(-5, 1.5, (2000, 2)), 2)
        assert run_rules(self.rule, self.stream(falling + tails)) == []
        assert run_rules(self.rule, self.stream(rng.normal(0, 1, (500, 2)))) == []

    def test_a_new_level_gives_one_alert_which_stays_open(self):
        losses = (
            np.random.default_rng(0).normal(1, 0.01, (300, 1))
            + 3 * (np.arange(300) >= 100)[:, None]
        )
        assert [alert.state for alert in run_rules(self.rule, self.stream(losses))] == ["firing"]


class TestVanishingGradient:
    rule = operators.VanishingGradient()

    @staticmethod
    def stream(sizes):
        return [
            make_step(i, {f"gradients/{n}": [np.full((2, 2), s)] for n, s in enumerate(sizes(i))})
            for i in range(60)
        ]

    def test_gradients_that_fade_toward_the_input(self):
        assert fired(self.rule, self.stream(lambda i: [1e-12, 1e-9, 1e-5, 1e-2])) == [
            (29, (), "gradients/0", "backward")
        ]

    @pytest.mark.parametrize(
        "sizes",
        [
            lambda i: [1e-9, 1e-9, 1e-8],  # converged
            lambda i: [1e-3, 1e-10, 1e-10, 1e-2],  # a residual branch that starts near zero
            lambda i: [1e-12 * i * i, 1e-3, 1e-12 * i * i, 1e-3],  # adapters
            lambda i: [1e-12 * i * i, 1e-12 * i * i, 1e-3],  # behind a layer that starts at zero
        ],
    )
    def test_other_small_gradients_are_quiet(self, sizes):
        assert run_rules(self.rule, self.stream(sizes)) == []


class TestDeadRelu:
    @pytest.mark.parametrize(
        ("module_type", "living", "found"), [("ReLU", 0, 1), ("ReLU", 10, 0), ("Dropout", 0, 0)]
    )
    def test_layers_are_chosen_by_type(self, module_type, living, found):
        values, info = np.arange(1000) < living, {"outputs/relu": {"module_type": module_type}}
        stream = [make_step(i, {"outputs/relu": [values, values]}, info=info) for i in range(30)]
        assert len(run_rules(operators.DeadRelu(), stream)) == found

    def test_with_a_parameter_of_aws_it_judges_units_under_the_same_name(self):
        values = np.tile([1.0, 0.0, 0.0], (200, 1))
        info = {"outputs/relu": {"module_type": "ReLU"}}
        stream = [make_step(i, {"outputs/relu": [values]}, info=info) for i in range(20)]
        ours, aws = operators.DeadRelu(), operators.DeadRelu(threshold_layer=50)
        assert (ours.needs, run_rules(ours, stream)) == ((), [])
        [alert] = run_rules(aws, stream)
        assert (alert.rule, aws.needs[0].every) == ("dead_relu", 10)
        assert alert.message.startswith("67% of the units of outputs/relu are dead")


class TestUnchangedTensor:
    @staticmethod
    def alerts(steps, moving=True, gradient=1.0, **info):
        def tensors(i):
            return {
                "weights/a": [1.0],
                "weights/b": [i * moving],
                "gradients/a": [gradient],
                "gradients/b": [1.0],
            }

        stream = [make_step(i, tensors(i), info={"weights/a": info}) for i in range(steps)]
        return [
            (a.step, a.severity, a.tensor) for a in run_rules(operators.UnchangedTensor(), stream)
        ]

    def test_a_weight_that_no_optimizer_holds(self):
        assert self.alerts(30, optimized=False) == [(20, "warning", "weights/a")]

    def test_a_held_weight_is_info_unless_nothing_moves(self):
        assert self.alerts(250) == [(200, "info", "weights/a")]
        assert self.alerts(250, moving=False) == [(200, "warning", "weights/a")]

    def test_frozen_and_unused_weights_and_warm_up_are_quiet(self):
        assert self.alerts(250, requires_grad=False, optimized=False) == []
        assert self.alerts(250, gradient=None, optimized=False) == []
        assert self.alerts(100, moving=False) == []

    def test_with_chosen_tensors_it_is_the_rule_of_aws_under_the_same_name(self):
        stream = [
            make_step(i, {"outputs/a": [0], "samples/outputs/a": [[1 + i * 1e-7]]})
            for i in range(5)
        ]
        [alert] = run_rules(operators.UnchangedTensor(collection_names="outputs"), stream)
        assert (alert.rule, alert.step, alert.tensor) == ("unchanged_tensor", 2, "outputs/a")


def noisy_steps(exchange):
    """Their noise scale is 36. `exchange` gives each rank's gradient from all ranks' own."""
    rng, true, batch, spread = np.random.default_rng(0), np.ones(500), 8, 6.0
    steps = []
    for number in range(200):
        local = true + rng.normal(0, spread / np.sqrt(batch), (4, 500))
        tensors = {"local_gradients/w": list(local), "gradients/w": exchange(local)}
        steps.append(make_step(number, tensors, samples=batch))
    return steps


def in_bfloat16(values):
    return (values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


def adasum(local):
    if len(local) == 1:
        return local[0]
    a, b = map(adasum, np.split(local, 2))
    return a * (1 - a @ b / (2 * a @ a)) + b * (1 - a @ b / (2 * b @ b))


@pytest.mark.parametrize(
    "exchange",
    [
        lambda local: [local.mean(axis=0)] * 4,
        lambda local: [local.sum(axis=0)] * 4,
        lambda local: [in_bfloat16(local.mean(axis=0))] * 4,
    ],
)
def test_gradient_noise_finds_the_scale_that_was_built_in(exchange):
    metrics = run_rules(operators.GradientNoise(), noisy_steps(exchange), metrics=True)
    assert len(metrics) == 20
    assert metrics[-1].value == pytest.approx(36, rel=0.1)


@pytest.mark.parametrize("exchange", [lambda local: [adasum(local)] * 4, list])
def test_gradient_noise_gives_no_value_where_the_exchange_is_no_average(exchange):
    assert run_rules(operators.GradientNoise(), noisy_steps(exchange), metrics=True) == []
