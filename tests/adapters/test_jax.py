"""`smdebug_stream.jax.watch`, with the real JAX."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest
from support import (
    ROOT,
    alarms,
    assert_statistics,
    assert_stored_once,
    free_port,
    run_job,
    torchrun,
    with_packages_of,
)

import smdebug_stream as ss

IN_GRAPH = {"_SMDEBUG_STREAM_JAX_IN_GRAPH": "1"}
"""As on an accelerator."""
EQUINOX = """
import equinox as eqx, jax, optax
from smdebug_stream.jax import watch

model = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0))
optimizer = watch(optax.inject_hyperparams(optax.sgd)(0.25))
state = optimizer.init(eqx.filter(model, eqx.is_array))

def step(model, state):
    gradients = eqx.filter_grad(lambda model: model(jax.numpy.ones(3))[0] ** 2)(model)
    updates, state = optimizer.update(gradients, state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), state

for run in step, eqx.filter_jit(step), eqx.filter_jit(step):
    model, state = run(model, state)
"""
LARGE_COUNTS = """
import jax, json, numpy as np
from smdebug_stream.events import rows as R
from smdebug_stream.jax import device_rows

jax.config.update("jax_enable_x64", True)
many = np.zeros(2**25 + 11, "float16")
many[: 2**24 + 1], many[-3:] = np.nan, (1, 3, np.inf)
for values in many, np.array([[1e300, 1e-300], [-1e300, 0]]), np.array(2, "float32"):
    row = np.zeros(R.WIDTH)
    device_rows.fill(row, jax.jit(device_rows.of)(values), values.size)
    print(json.dumps({name: row[cell] for name, cell in (R.COUNTS | R.MEASURES).items()}))
device_rows.fill(row, (np.uint32([0, 0, 5]), np.float32([0, 0, 2**33 - 4096]), [0] * 5), 2**34)
print(json.dumps({"zero_count": row[R.ZEROS]}))
"""


def variables():
    has_own_jax = importlib.util.find_spec("jax")  # as under `make lowest`
    return ({} if has_own_jax else with_packages_of("jax")) | {
        "JAX_PLATFORMS": "cpu",
        "COORDINATOR": f"127.0.0.1:{free_port()}",
    }


def digests(output):
    return sorted(re.findall(r"digest (\d) (\w+)", output))


@pytest.mark.parametrize(
    "way", [{}, pytest.param(IN_GRAPH, marks=pytest.mark.slow)], ids=["on the host", "in the graph"]
)
def test_sharded_weights_add_up_to_the_whole_and_keep_their_bits(tmp_path, way):
    def job():
        return torchrun("jax_shards.py", "auto", tmp_path / "first.json")

    watched = run_job(tmp_path / "run", job(), env=variables() | way)
    run = ss.open_run(tmp_path / "run")
    assert_stored_once(run, world=2, steps=8)
    assert alarms(run) == run.events("fault") == []
    [step] = run.steps(steps=0)
    for name, value in json.loads((tmp_path / "first.json").read_text()).items():
        assert_statistics(step.stats.across_ranks()[name], value, name, rel=1e-3)
    plain = subprocess.check_output(job(), env=os.environ | variables(), text=True)
    assert digests(watched.stdout) == digests(plain) != []


@pytest.mark.parametrize("style", [pytest.param("manual", marks=pytest.mark.slow), "unchecked"])
def test_a_nan_on_one_device_is_its_ranks(tmp_path, style):
    job = torchrun("jax_shards.py", style, tmp_path / "first.json")
    result = run_job(tmp_path / "run", job, env=variables())
    run = ss.open_run(tmp_path / "run")
    [alert] = alarms(run)
    assert (alert.rule, alert.step, alert.ranks) == ("non_finite", 6, (1,))
    [step] = run.steps(steps=0)
    assert step["weights/dense.kernel"].count.tolist() == [24, 24]
    assert step["losses/loss"].count.tolist() == [2, 2]
    assert re.search("passed: .*replica_divergence", result.stderr)
    assert result.stderr.count("not seen") == 1


def test_the_graph_counts_exactly_past_float32s_whole_numbers_and_range():
    command = [sys.executable, "-c", LARGE_COUNTS]
    output = subprocess.check_output(command, env=os.environ | variables(), text=True)
    many, wide, scalar, past_uint32 = map(json.loads, output.splitlines())
    assert (many["nan_count"], many["inf_count"], many["zero_count"]) == (2**24 + 1, 1, 2**24 + 7)
    assert (many["l1"], many["l2"]) == pytest.approx((4, 10**0.5), rel=1e-4)
    assert (wide["inf_count"], wide["zero_count"], wide["max"]) == (0, 1, 1e300)
    assert_statistics(scalar, [2])
    assert past_uint32["zero_count"] == 2**33 + 5


def test_equinox_with_and_without_jit_is_told_to_pass_its_loss(tmp_path):
    result = run_job(tmp_path / "run", [sys.executable, "-c", EQUINOX], env=variables())
    steps = list(ss.open_run(tmp_path / "run").steps())
    assert [step["gradients/layers.1.weight"].count.tolist() for step in steps] == [[4]] * 3
    assert "value=loss" in result.stderr
    signals = [(step.signals[0].learning_rates, step.signals[0].optimizer_steps) for step in steps]
    assert signals == [((0.25,), count) for count in range(3)]


@pytest.mark.slow
def test_the_example(tmp_path):
    run_job(tmp_path / "run", [sys.executable, ROOT / "examples" / "jax_flax.py"], env=variables())
    run = ss.open_run(tmp_path / "run")
    assert_stored_once(run, world=1, steps=100)
    assert alarms(run) == [] and "weights/layers_0.kernel" in next(run.steps())


def test_a_job_that_forgot_to_watch_is_told_how(tmp_path):
    result = run_job(tmp_path / "run", [sys.executable, "-c", "import optax"], env=variables())
    assert "jax.watch(optimizer)" in result.stderr and "PYTHONPATH" not in result.stderr
