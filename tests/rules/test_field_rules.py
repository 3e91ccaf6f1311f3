"""The rules for ranks out of step, repeated data, blow-ups and slowdowns, with near misses."""

import numpy as np
import pytest

from smdebug_stream import Event, Signals, operators
from smdebug_stream.testing import make_step, run_rules


def fired(rule, stream):
    return [(a.step, a.ranks, a.severity) for a in run_rules(rule, stream) if a.state == "firing"]


def ticks(idle=0):
    return [Event(kind="tick", time=90 + second, data={"idle": idle}) for second in range(3)]


class TestStepMismatch:
    @pytest.mark.parametrize(
        ("odd", "every_step", "is_named"),
        [
            ((2, 1, 2), False, True),
            ((2, 1, None), False, True),
            ((1, 0, 1), False, True),
            ((3, 3, 3), False, False),
            ((None, None, None), False, False),
            ((2, 1, 1), False, False),
            ((9, 1, 9), False, False),
            ((2, 1, None), True, False),
        ],
        ids="skips|no loader|steps anyway|no_sync|join|logs|evaluates|its habit".split("|"),
    )
    def test_passes(self, odd, every_step, is_named):
        def signals(forward, backward, batches):
            return Signals(forward_passes=forward, backward_passes=backward, batches=batches)

        usual = signals(1, 1, None if odd[2] is None else 1)
        stream = [
            make_step(i, signals=[usual, usual, signals(*odd) if every_step or i == 7 else usual])
            for i in range(20)
        ]
        assert fired(operators.StepMismatch(), stream) == [(7, (2,), "warning")] * is_named

    @pytest.mark.parametrize(("ranks", "blamed"), [([1], (1,)), ([0, 1], ())])
    def test_an_unused_parameter(self, ranks, blamed):
        data = {"parameters": ["a.weight"], "count": 1}
        events = [Event(kind="unused", time=5, rank=rank, step=5, data=data) for rank in ranks]
        [alert] = run_rules(
            operators.StepMismatch(), [make_step(4, world_size=2), *events, *ticks()]
        )
        assert (alert.step, alert.ranks, alert.tensor) == (5, blamed, "weights/a.weight")


def waiting(*calls, error_on=None):
    """Each call is a kind, a size, a phase and a number."""
    stream = [make_step(0, world_size=len(calls))]
    for rank, (kind, size, phase, number) in enumerate(calls):
        stack = [
            f"train.py:{len(kind)} in main",
            "site-packages/torch/distributed/c10d.py:1 in call",
        ]
        data = {"phase": phase, "cpu": 0, "stack": stack}
        data["collective"] = {"group": "0", "number": number, "kind": kind, "size": size}
        if rank == error_on:
            data["error"] = "KeyError: 'label'"
        stream.append(Event(kind="heartbeat", time=9, rank=rank, step=1, data=data))
    return stream + ticks(idle=40)


EXCHANGE, BARRIER = ("all_reduce", 99, "sync", 7), ("barrier", 0, "input", 7)
LOGS = ("all_reduce", 1, "input", 7)


@pytest.mark.parametrize(
    ("calls", "blamed"),
    [
        ([EXCHANGE, BARRIER], (1,)),
        ([LOGS, EXCHANGE], (0,)),
        ([BARRIER, EXCHANGE, BARRIER], (1,)),
        ([LOGS, BARRIER], ()),
        ([EXCHANGE, EXCHANGE], None),
        ([EXCHANGE, ("barrier", 0, "input", 8)], None),
        ([("all_to_all", 5, "forward", 7), ("all_to_all", 9, "forward", 7)], None),
    ],
    ids=["kind", "size", "minority", "a tie", "alike", "one is further", "uneven by nature"],
)
def test_collectives_are_compared(calls, blamed):
    expected = [] if blamed is None else [(1, blamed, "critical")]
    assert fired(operators.StepMismatch(), waiting(*calls)) == expected
    assert fired(operators.Hang(), waiting(*calls)) == [(1, blamed or (), "critical")]


def test_a_rank_that_waits_with_an_exception_is_the_cause():
    stream = waiting(BARRIER, EXCHANGE, BARRIER, error_on=2)
    [alert] = run_rules([operators.StepMismatch(), operators.Hang()], stream)
    assert (alert.rule, alert.ranks) == ("hang", (2,)) and "KeyError: 'label'" in alert.message


def test_ranks_that_fail_alike_are_all_named():
    errors = [f"OutOfMemoryError: GPU {rank} has {rank}.5 GiB free" for rank in range(2)]
    exits = [
        Event(
            kind="exit", time=9 + rank, rank=rank, step=1, data={"how": "exception", "error": text}
        )
        for rank, text in enumerate(errors)
    ]
    [alert] = run_rules(operators.RankLost(), [make_step(0, world_size=2), *exits])
    assert alert.ranks == (0, 1) and "all 2 ranks ended with OutOfMemoryError" in alert.message


def shuffled(seed, size):
    return np.random.default_rng(seed).permutation(size) + 1


@pytest.mark.parametrize(
    ("batch_of", "overlaps"),
    [
        (lambda rank, i: shuffled(rank, 600)[i], True),
        (lambda rank, i: 1 + i + rank, True),
        (lambda rank, i: shuffled(0, 600)[2 * i + rank], False),
        (lambda rank, i: shuffled(i // 40, 80)[2 * (i % 40) + rank], False),
        (lambda rank, i: 1 + i % 40 + 40 * ((rank + i // 40) % 2), False),
        (lambda rank, i: shuffled(2 * i + rank, 500)[0], False),
    ],
    ids=["own seeds", "one behind", "disjoint", "reshuffled", "shards swap", "drawn from a pool"],
)
def test_whole_batches_that_overlap(batch_of, overlaps):
    stream = [make_step(i, {"inputs/0": [batch_of(0, i), batch_of(1, i)]}) for i in range(300)]
    assert [ranks for _, ranks, _ in fired(operators.DuplicateData(), stream)] == [
        (0, 1)
    ] * overlaps


def epochs(describe):
    stream = []
    for step in range(60):
        for rank in range(2 * (step % 20 == 2)):
            usual = {"dataset": 0, "shuffles": True, "seed": 0, "epoch": step // 20, "shards": 2}
            data = usual | describe(rank, step // 20)
            data["order"] = hash((rank, data["seed"], data["epoch"] * data["shuffles"]))
            stream.append(Event(kind="loader", time=step, rank=rank, step=step, data=data))
        stream.append(make_step(step, {"inputs/0": [step + 1, step + 100]}))
    return stream


@pytest.mark.parametrize(
    ("describe", "alerts"),
    [
        (lambda rank, epoch: {}, []),
        (lambda rank, epoch: {"epoch": 0}, [("repeated_data", 22)]),
        (lambda rank, epoch: {"seed": rank}, [("duplicate_data", 6)]),
        (lambda rank, epoch: {"epoch": epoch + rank}, [("duplicate_data", 6)]),
        (lambda rank, epoch: {"shuffles": False, "seed": rank}, []),
        (lambda rank, epoch: {"epoch": 0, "dataset": epoch}, []),
    ],
    ids=["right", "no set_epoch", "own seeds", "own epochs", "not shuffled", "a file each"],
)
def test_samplers(describe, alerts):
    found = run_rules([operators.DuplicateData(), operators.RepeatedData()], epochs(describe))
    assert [(alert.rule, alert.step) for alert in found] == alerts


def growing(step):
    return 1.05**step


SQUARE, WIDE = np.ones((1, 3, 3)), np.ones((1, 3, 5))


@pytest.mark.parametrize(
    ("tensors_at", "tensor"),
    [
        (lambda i: {"outputs/a.dot": SQUARE * growing(i)}, "outputs/a.dot"),
        (
            lambda i: dict.fromkeys(["outputs/a.wq", "outputs/a.wk"], WIDE * growing(i)),
            "outputs/a.wq",
        ),
        (lambda i: {"weights/a.in_proj_weight": WIDE[0] * growing(i)}, "weights/a.in_proj_weight"),
        (lambda i: {"inputs/0": np.arange(3), "outputs/Net": WIDE * -growing(i)}, "outputs/Net"),
        (lambda i: {"outputs/scores": SQUARE * 5000}, None),
        (lambda i: {"outputs/scores": SQUARE * (0.01 + 80 * np.tanh(i / 50))}, None),
        (lambda i: {"outputs/scores": SQUARE * (1e6 if i == 50 else 1)}, None),
        (lambda i: {"inputs/0": WIDE, "outputs/Net": WIDE * growing(i)}, None),
        (lambda i: {"weights/norm": np.ones(3), "outputs/layer": SQUARE * growing(i)}, None),
        (lambda i: {"outputs/a.qkv": WIDE * growing(i), "outputs/a.q_norm": WIDE}, None),
    ],
    ids="scores|queries and keys|fused|output|pretrained|early growth|one batch|regression"
    "|residual stream|normalised".split("|"),
)
def test_growing_logits(tensors_at, tensor):
    stream = [
        make_step(i, {name: [each] for name, each in tensors_at(i).items()}) for i in range(200)
    ]
    found = [alert.tensor for alert in run_rules(operators.Instability(), stream)]
    assert found == ([tensor] if tensor else [])


@pytest.mark.parametrize(("grows_at", "rules"), [(100, ["loss_spike"]), (60, ["instability"])])
def test_logits_that_jump_with_the_loss_are_part_of_its_spike(grows_at, rules):
    def step(i):
        scores, loss = SQUARE * (2000 if i >= grows_at else 1), 9.0 if i >= 100 else 1 + i % 3 / 100
        return make_step(i, {"outputs/scores": [scores], "losses/loss": [loss]})

    alerts = run_rules([operators.Instability(), operators.LossSpike()], map(step, range(130)))
    assert [alert.rule for alert in alerts] == rules


@pytest.mark.parametrize(
    ("surging", "steps"), [(range(150, 156), [152]), ([150, 160], []), (range(20, 26), [])]
)
def test_gradients_far_above_their_moment(surging, steps):
    ratios = [400.0 if i in surging else 1.0 for i in range(170)]
    signals = [Signals(optimizer_steps=i, gradient_over_moment=ratios[i]) for i in range(170)]
    stream = [make_step(i, signals=[each]) for i, each in enumerate(signals)]
    assert [step for step, _, _ in fired(operators.Instability(), stream)] == steps


@pytest.mark.parametrize(
    ("change_at", "phase"),
    [
        (lambda i: {"backward": [i / 500] * 2}, "backward"),
        (lambda i: {"sync": [0.2 * (i > 100)] * 2}, "sync"),
        (lambda i: {"input": [0.2 * (i > 100), 0], "sync": [0, 0.2 * (i > 100)]}, None),
        (lambda i: {"input": [5 * (i % 10 == 0)] * 2}, None),
        (lambda i: {"input": [0.3 * (100 < i < 125)] * 2}, None),
        (lambda i: {"backward": [0.3 * (i > 100)] * 2, "size": 8 + 24 * (i > 100)}, None),
        (lambda i: {"backward": [0.1 * (1 + i / 50) ** 2 - 0.1] * 2, "size": 50 + i}, None),
        (lambda i: {"backward": [0.3 * (i > 100)] * 2, "descheduled": [0.3 * (i > 100)] * 2}, None),
        (lambda i: {"descheduled": [0.09 * (i < 100)] * 2}, None),
    ],
    ids="creeps|network|straggler|checkpoints|a while|larger batch|curriculum|busy|was busy".split(
        "|"
    ),
)
def test_slowdown(change_at, phase):
    def step(i):
        change = change_at(i)
        inputs = {"inputs/0": [np.ones(change.pop("size", 8))] * 2}
        delays = change.pop("descheduled", None)
        return make_step(i, inputs, phases={"forward": [0.1] * 2} | change, descheduled=delays)

    alerts = run_rules(operators.Slowdown(), map(step, range(250)))
    assert [alert.phase for alert in alerts] == ([phase] if phase else [])


@pytest.mark.parametrize(
    ("first_scale", "skips", "steps"), [(2.0**16, 60, [21]), (2.0**32, 24, []), (None, 60, [39])]
)
def test_a_scaler_is_reported_once_its_scale_cannot_be_the_cause(first_scale, skips, steps):
    stream = [
        make_step(
            i,
            {"gradients/w": [np.inf]},
            skipped=True,
            signals=[Signals(loss_scale=first_scale and first_scale / 2**i)],
        )
        for i in range(skips)
    ]
    assert [step for step, _, _ in fired(operators.NonFinite(), stream)] == steps


@pytest.mark.parametrize(("largest", "source"), [(6e4, "outputs/scores"), (3, "outputs/later")])
def test_an_overflow_is_no_mask(largest, source):
    scores = {"outputs/scores": [[largest, -np.inf]]}
    broken = scores | {"outputs/later": [np.nan], "losses/loss": [np.nan]}
    [alert] = run_rules(operators.NonFinite(), [make_step(0, scores), make_step(1, broken)])
    assert alert.tensor == source


def test_gpu_memory_that_grows():
    def signals(i):
        held = {"device_memory": 10**9 + i * 10**7, "device_memory_left": 10**10}
        return [Signals(memory=10**9, memory_left=10**9, **(held if i % 4 == 0 else {}))]

    [alert] = run_rules(
        operators.MemoryGrowth(), [make_step(i, signals=signals(i)) for i in range(200)]
    )
    assert alert.message.startswith("the GPU memory of rank 0 grows by 10 MB a step")


@pytest.mark.parametrize(
    ("gap", "growth", "is_slow"), [(0.015, 4, False), (0.015, 0, True), (0.05, 4, True)]
)
def test_a_rank_is_not_slow_for_the_memory_that_it_takes_on(gap, growth, is_slow):
    phases = {"input": [0.01, 0.01 + gap], "sync": [0.001 + gap, 0.001]}
    memory = [[Signals(memory=0), Signals(memory=i * growth * 10**6)] for i in range(30)]
    stream = [make_step(i, phases=phases, signals=own) for i, own in enumerate(memory)]
    assert [ranks for _, ranks, _ in fired(operators.Straggler(), stream)] == [(1,)] * is_slow


@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_new_elastic_workers_own_first_step_is_not_the_resume(keeps_state):
    def step(number, attempt, has_state, missing=()):
        world = 2 + attempt
        signals = [Signals(optimizer_had_state=has_state, learning_rates=(0.1,))] * world
        weights = {"weights/w": [1.0 + number] * world}
        return make_step(number, weights, attempt=attempt, signals=signals, missing=missing)

    before = [step(number, 0, number > 0) for number in range(10)]
    alone = step(7, 1, False, missing=(0, 1))
    after = [step(number, 1, keeps_state or number > 8) for number in range(8, 12)]
    alerts = run_rules(operators.BadResume(), [*before, alone, *after])
    assert [alert.step for alert in alerts] == ([] if keeps_state else [8])
