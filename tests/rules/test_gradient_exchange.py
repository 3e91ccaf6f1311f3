"""`gradient_exchange`, on gradients that NumPy exchanges, and how a repeat's mismatch is judged."""

import numpy as np
import pytest
import torch
from smdebug_stream.operators import GradientExchange

from smdebug_stream import Signals
from smdebug_stream.pytorch.recheck import Mismatch
from smdebug_stream.testing import make_step, run_rules

SIZES = {"a.weight": 600, "a.bias": 30, "b.weight": 900, "b.bias": 30, "head.weight": 300}


def mean(own, name, step):
    return own.mean(axis=0, dtype=np.float32)


def steps(
    exchange=mean, kind="all_reduce", world=4, count=40, seed=0, dtype="float32", every=1, sums=1
):
    """With `sums` at 0, each gradient of `b` sums to 0, as one before a softmax does."""
    random = np.random.default_rng(seed)
    for step in range(count):
        tensors = {}
        for number, (name, size) in enumerate(SIZES.items()):
            own = random.normal(0, 10.0 ** random.integers(-3, 1), (world, size)).astype(np.float32)
            if name.startswith("b."):
                own -= (1 - sums) * own.mean(axis=1, keepdims=True)
            own = rounded(own) if dtype == "bfloat16" else own
            tensors[f"local_gradients/{name}"] = list(own)
            if number % every == step % every:
                tensors[f"gradients/{name}"] = [exchange(own, name, step)] * world
        info = dict.fromkeys(tensors, {"dtype": dtype})
        signals = [Signals(exchange=kind, weights_every=every)] * world
        yield make_step(step, tensors, signals=signals, info=info)


def rounded(values):
    return torch.from_numpy(values).bfloat16().float().numpy()


def ring_in_16_bits(own, name, step):
    total = np.zeros_like(own[0])
    for part in own:
        total = rounded(total + rounded(part / len(own)))
    return total


def top_tenth(own, name, step):
    limit = np.quantile(np.abs(own), 0.9, axis=1, keepdims=True) if "weight" in name else 0
    return np.where(np.abs(own) >= limit, own, 0).mean(axis=0)


def times(factor, of="b.weight", when=range(99)):
    return lambda own, name, step: own.mean(axis=0) * (factor if of in name and step in when else 1)


def spoilt(when, of="a.weight", base=mean, share=0.001):
    def exchange(own, name, step):
        result = base(own, name, step)
        result[7] += share * np.abs(own[0]).sum() * (of in name and step in when)
        return result

    return exchange


def found(stream):
    alerts = run_rules(GradientExchange(), stream)
    return [alert for alert in alerts if alert.state == "firing"]


def clipped(own, name, step):
    result = own.mean(axis=0)
    return result / max(np.linalg.norm(result), 1) if step > 20 else result


HEALTHY = {
    "a mean": {},
    "in rotation": {"every": 2},
    "sums of 0": {"sums": 0},
    "sums near 0, under a 16-bit hook of the script's": {"sums": 0.01, "exchange": ring_in_16_bits},
    "a sum": {"exchange": times(4, of="")},
    "another factor for all": {"exchange": times(0.125, of="")},
    "bfloat16": {"exchange": ring_in_16_bits, "dtype": "bfloat16", "world": 32},
    "a 16-bit hook": {"exchange": ring_in_16_bits, "kind": "16_bits"},
    "a 16-bit hook of the script's": {"exchange": ring_in_16_bits},
    "clipping before it is read": {"exchange": clipped, "kind": ""},
    "a layer that the script scales": {"exchange": times(10), "kind": ""},
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_exchange_raises_nothing(name, seed):
    assert found(steps(**HEALTHY[name], seed=seed)) == []


@pytest.mark.parametrize(
    "options",
    [
        {"exchange": top_tenth, "kind": "compressed"},
        {"exchange": top_tenth},
        {"exchange": lambda *given: (top_tenth if given[2] >= 15 else mean)(*given)},
        {"exchange": lambda *given: (top_tenth if given[2] >= 24 else mean)(*given), "every": 2},
    ],
)
def test_under_compression_it_says_that_it_cannot_tell(options):
    remark, *others = found(steps(**options))
    assert others == []
    assert remark.severity == "info" and "can't be told" in remark.message


@pytest.mark.parametrize("factor", [2, 0.25, 0, 1.5])
@pytest.mark.parametrize("options", [{}, {"every": 2}, {"dtype": "bfloat16"}, {"sums": 0.02}])
def test_a_steady_factor_is_given(factor, options):
    [alert] = found(steps(times(factor), **options))
    assert f"gradients/b.weight {factor} times what it should be" in alert.message
    assert alert.step < 6 and alert.ranks == ()


def test_a_gradient_that_sums_to_0_is_found_too_large_by_its_norm():
    [alert] = found(steps(times(2), world=2, sums=0))
    assert "gradients/b.weight too large" in alert.message and alert.step == 4


def test_the_parameters_with_a_factor_may_be_most_of_the_model():
    [alert] = found(steps(times(4, of="weight")))
    assert len(alert.evidence["tensors"]) == 3 and alert.evidence["factor"] == pytest.approx(4)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"exchange": spoilt([20])}, "right again"),
        ({"exchange": spoilt([20]), "every": 2}, "right again"),
        ({"exchange": spoilt([20], of="")}, "right again"),
        ({"exchange": spoilt(range(20, 99))}, "stayed wrong"),
        ({"exchange": spoilt([20], base=ring_in_16_bits, share=0.2), "kind": "16_bits"}, "again"),
    ],
)
def test_a_wrong_exchange_is_named_at_its_step(options, advice):
    [alert] = found(steps(**options))
    assert alert.step == 20 and "gradients/a.weight" in alert.evidence["tensors"]
    assert advice in alert.message


FLOAT32, BFLOAT16 = 2.0**-23, 2.0**-7


@pytest.mark.parametrize(
    ("counts", "error", "epsilon", "is_proven", "cause"),
    [
        ((1, 1, 0), 1e-3, FLOAT32, False, "corruption"),
        ((1, 1, 0), 1e-7, FLOAT32, True, "corruption"),
        ((1, 1, 0), 1e-7, FLOAT32, False, "rounding"),
        ((1, 1, 0), 2.0**-7, BFLOAT16, True, "rounding"),
        ((1, 0, 1), 0.5, BFLOAT16, False, "corruption"),
        ((400, 390, 410), 1e-6, FLOAT32, True, "nondeterminism"),
        ((900, 900, 0), 1e-3, FLOAT32, True, "nondeterminism"),
        ((900, 900, 900), 0.5, FLOAT32, False, "nondeterminism"),
        ((900, 900, 0), np.inf, FLOAT32, False, "corruption"),
    ],
)
def test_a_mismatch_is_told_from_another_order_of_summation(
    counts, error, epsilon, is_proven, cause
):
    assert Mismatch(*counts, error, 1.0, 1000, epsilon).cause(is_proven) == cause
