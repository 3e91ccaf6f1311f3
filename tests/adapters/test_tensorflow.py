"""The TensorFlow adapter in one process, on Keras 3 and tf-keras."""

import os

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"

import contextlib
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import alarms, assert_statistics

import smdebug_stream as ss
import smdebug_stream.tensorflow as smd
from smdebug_stream.events import rows as R
from smdebug_stream.rank.kernels import best_reducer, numpy_reducer
from smdebug_stream.rank.step.block import StepBlock
from smdebug_stream.tensorflow import statistics
from smdebug_stream.tensorflow.backward import GradientHooks
from smdebug_stream.tensorflow.emit import Emitter

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
both = pytest.mark.parametrize("K", [keras, tf_keras], ids=["keras3", "tf_keras"])
X = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")
Y = X[:, :3] * 2


@pytest.fixture
def watched(bus):
    """`with watched() as hook:` records. Afterwards, `watched.run` is what was stored."""

    @contextlib.contextmanager
    def watch(config=None, **options):
        started = bus(config=config)
        with started.as_rank(), smd.KerasHook(**options) as hook:
            yield hook
        watch.run = started.finish()
        troubles = [alert for alert in watch.run.alerts() if alert.rule == "monitor"]
        assert all(alert.severity == "info" for alert in troubles), troubles

    return watch


def make(K, **options):
    K.utils.set_random_seed(0)
    layers = [K.layers.Dense(16, "tanh", name="hidden"), K.layers.Dense(3, name="head")]
    model = K.Sequential([K.Input((8,)), *layers], name="net")
    optimizer = options.pop("optimizer", None) or K.optimizers.SGD(0.05)
    model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


def by_hand(weights, x, y):
    """What a step of `make`'s model should record, by pattern."""
    w1, b1, w2, b2 = (w.astype(float) for w in weights)
    hidden = np.tanh(x @ w1 + b1)
    error = hidden @ w2 + b2 - y
    gradient = hidden.T @ (2 * error / error.size)
    return {
        "inputs/0": x,
        "outputs/hidden": hidden,
        "outputs/net": error + y,
        "losses/loss": (error**2).mean(),
        "weights/*head/kernel": w2,
        "local_gradients/*head/kernel": gradient,
        "gradients/*head/kernel": gradient,
    }


def assert_step(step, expected, rel=1e-3):
    for pattern, value in expected.items():
        assert len(step.select(pattern).names) == 1, (pattern, step.names)
        assert_statistics(step.select(pattern), value, pattern, rel)


def same_weights(one, other):
    return all(
        np.array_equal(a, b) for a, b in zip(one.get_weights(), other.get_weights(), strict=True)
    )


@both
@pytest.mark.parametrize("how", ["graph", "eager", "four_at_once", "on_device"])
def test_fit_evaluate_and_predict(watched, K, how, monkeypatch):
    monkeypatch.setattr(Emitter, "on_device", how == "on_device")
    special = {"eager": {"run_eagerly": True}, "four_at_once": {"steps_per_execution": 4}}
    options = special.get(how, {})
    plain, model = make(K, **options), make(K, **options)
    first = model.get_weights()
    plain.fit(X, Y, batch_size=16, epochs=2, shuffle=False, verbose=0)
    with watched(save_config=smd.SaveConfig(save_interval=1), save_all=True) as hook:
        model.fit(
            X,
            Y,
            16,
            epochs=2,
            shuffle=False,
            verbose=0,
            callbacks=[hook],
            validation_data=(X[:32], Y[:32]),
        )
        model.predict(X[:16], verbose=0, callbacks=[hook])
    assert same_weights(model, plain)
    steps = list(watched.run.steps(None))
    assert [step.mode for step in steps] == (["train"] * 4 + ["eval"] * 2) * 2 + ["predict"]
    assert_step(steps[0], by_hand(first, X[:16], Y[:16]) | {"inputs/target": Y[:16]})
    last = by_hand(model.get_weights(), X[16:32], Y[16:32])
    evaluated = ("inputs/0", "outputs/hidden", "losses/loss")
    assert_step(steps[-2], {name: last[name] for name in evaluated})
    assert {"scalars/mae", "scalars/val_loss"} <= set(watched.run.tensor_names())
    assert steps[0].samples == [16]

    trial = smd.create_trial(watched.run.location)
    assert np.array_equal(trial.tensor("head/weights/head/kernel:0").value(0), first[2])
    assert np.array_equal(trial.labels(1, smd.modes.TRAIN)[0], Y[16:32])
    names = {"gradients/head/biasGrad", "hidden/inputs", "hidden/outputs", "loss", "val_loss"}
    assert names <= set(trial.tensor_names())
    assert trial.steps(smd.modes.EVAL) == [0, 1, 2, 3]
    assert "mae" in trial.tensor_names(collection="metrics")


def loop(model, wrap, decorate=lambda f: f, steps=3):
    @decorate
    def step(x, y):
        with wrap(tf.GradientTape()) as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        variables = model.trainable_variables
        model.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss

    for _ in range(steps):
        step(tf.constant(X), tf.constant(Y))
    return step


@both
@pytest.mark.parametrize("decorate", [lambda f: f, tf.function], ids=["eager", "function"])
def test_a_loop_of_ones_own(watched, K, decorate):
    plain, model = make(K), make(K)
    first = model.get_weights()
    loop(plain, lambda tape: tape, decorate)
    with watched() as hook:
        assert hook.wrap_optimizer(model.optimizer) is model.optimizer
        loop(model, hook.wrap_tape, decorate)
    assert same_weights(model, plain)
    steps = list(watched.run.steps())
    assert len(steps) == 3
    assert_step(steps[0], by_hand(first, X, Y))
    assert [step.signals[0].optimizer_steps for step in steps] == [0, 1, 2]
    assert steps[0].signals[0].learning_rates == pytest.approx([0.05])


def test_wrap_tape_returns_its_tape_and_leaves_others_alone(watched):
    model = make(keras)
    with watched() as hook:
        tape = tf.GradientTape()
        assert hook.wrap_tape(tape) is tape and hook.wrap_tape(tape) is tape
        with tf.GradientTape() as other:
            value = tf.reduce_sum(model(X))
        assert type(other) is tf.GradientTape and other.gradient(value, model.trainable_variables)
    assert list(watched.run.steps()) == []


def test_a_failing_monitor_leaves_the_gradients_right(bus, monkeypatch):
    plain, model = make(keras), make(keras)
    started = bus()
    loop(plain, lambda tape: tape, tf.function)
    monkeypatch.setattr(StepBlock, "add_array", lambda *_: 1 / 0)
    monkeypatch.setattr(GradientHooks, "_on_gradient_end", lambda *_: 1 / 0)
    with started.as_rank(), smd.KerasHook() as hook:
        loop(model, hook.wrap_tape, tf.function)
    assert same_weights(model, plain)
    assert {alert.rule for alert in alarms(started.finish())} == {"monitor"}


@pytest.mark.slow
def test_variables_that_are_updated_by_hand_step_with_the_tape(tmp_path):
    script = """
import sys, tensorflow as tf, smdebug_stream.tensorflow as smd
hook, w = smd.KerasHook(sys.argv[1]), tf.Variable([1.0, 2.0], name="w")
for _ in range(3):
    with hook.wrap_tape(tf.GradientTape()) as tape:
        loss = tf.reduce_sum(w * w)
    w.assign_sub(0.25 * tape.gradient(loss, w))
"""
    variables = os.environ | {"_SMDEBUG_STREAM_ENGINE": "threads"}
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "run"], env=variables, check=True, timeout=120
    )
    assert [step.loss[0] for step in ss.open_run(tmp_path / "run").steps()] == [5, 1.25, 0.3125]


@both
def test_mirrored_replicas_merge_into_one_step(watched, K):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        plain, model = make(K), make(K)
    first = model.get_weights()
    plain.fit(X, Y, 16, shuffle=False, verbose=0)
    with watched() as hook:
        model.fit(
            X, Y, 16, shuffle=False, verbose=0, callbacks=[hook], validation_data=(X[:32], Y[:32])
        )
    assert same_weights(model, plain)
    steps = list(watched.run.steps(None))
    assert [step.mode for step in steps] == ["train"] * 4 + ["eval"] * 2
    expected = by_hand(first, X[:16], Y[:16])
    del expected["local_gradients/*head/kernel"]  # each replica has its own
    assert_step(steps[0], expected)


@both
def test_a_schedules_rate_is_that_of_the_step_itself(watched, K):
    schedule = K.optimizers.schedules.ExponentialDecay(0.08, 1, 0.5)
    model = make(K, optimizer=K.optimizers.SGD(schedule))
    with watched() as hook:
        model.fit(X, Y, 16, verbose=0, callbacks=[hook])
    rates = [step.signals[0].learning_rates[0] for step in watched.run.steps()]
    assert rates == pytest.approx([0.08, 0.04, 0.02, 0.01])


@both
def test_a_loss_scale_is_taken_out_and_a_skipped_step_is_quiet(watched, K):
    scaling = K.mixed_precision.LossScaleOptimizer(K.optimizers.SGD(0.05), initial_scale=1024.0)
    model = make(K, optimizer=scaling)
    first = model.get_weights()
    targets = Y.copy()
    targets[16] = 1e37  # in the second batch, whose scaled gradients overflow
    with watched() as hook:
        model.fit(X, targets, 16, shuffle=False, verbose=0, callbacks=[hook])
    steps = list(watched.run.steps())
    assert_step(steps[0], by_hand(first, X[:16], Y[:16]))
    assert [step.skipped for step in steps] == [False, True, False, False]
    assert [step.signals[0].loss_scale for step in steps] == [1024, 1024, 512, 512]
    assert alarms(watched.run) == []


@both
def test_under_xla_the_run_says_what_is_hidden(watched, K):
    plain, model = make(K, jit_compile=True), make(K, jit_compile=True)
    plain.fit(X, Y, 16, shuffle=False, verbose=0)
    with watched() as hook:
        model.fit(X, Y, 16, shuffle=False, verbose=0, callbacks=[hook])
    steps = list(watched.run.steps())
    assert same_weights(model, plain)
    assert len(steps) == 4
    assert len(steps[1].select("weights/*").names) == 4
    assert "losses/returned" in steps[1]
    assert any("XLA" in note.data["text"] for note in watched.run.events("note"))


def test_a_saved_model_holds_nothing_of_ours(watched, tmp_path):
    model = make(keras)
    module = tf.Module()
    with watched() as hook:
        model.fit(X, Y, verbose=0, callbacks=[hook], validation_data=(X, Y))
        model.export(tmp_path / "exported", verbose=False)
        module.train = loop(model, hook.wrap_tape, tf.function)
        module.state = [v.value for v in (*model.variables, *model.optimizer.variables)]
        tf.saved_model.save(module, tmp_path / "trainable")
    for folder in ("exported", "trainable"):
        assert b"PyFunc" not in (tmp_path / folder / "saved_model.pb").read_bytes()


@pytest.mark.parametrize("rows", [50, 1 << 21])
def test_a_sparse_gradient_has_the_dense_ones_statistics(watched, rows):
    table = tf.Variable(tf.ones((rows, 4)), name="table")
    optimizer = keras.optimizers.SGD(0.1)
    with watched() as hook:
        with hook.wrap_tape(tf.GradientTape()) as tape:
            loss = tf.reduce_sum(tf.gather(table, [3, 7, 3]))
        gradient = tape.gradient(loss, table)
        optimizer.apply_gradients([(gradient, table)])
    dense = tf.convert_to_tensor(gradient).numpy()
    assert_step(next(watched.run.steps()), {"local_gradients/table": dense})


def test_an_alert_stops_a_compiled_loop(bus):
    model = make(keras)
    started = bus(stop_on=["non_finite"])
    with started.as_rank(), smd.KerasHook() as hook, pytest.raises(ss.TrainingStopped) as stop:
        model.fit(X * np.nan, Y, 4, epochs=200, verbose=0, callbacks=[hook])
    assert not stop.value.weights_finite


@pytest.mark.parametrize(
    "value",
    [
        np.random.default_rng(0).normal(1e4, 0.1, 5000).astype("float32"),
        np.float32([1e30, -1e30, np.nan, np.inf, 0]),
        np.float64([1e-200, -3e-200]),
        np.float16([[1, 2], [0, -7]]),
        np.int32([-5, 0, 7]),
        np.float32([np.nan]),
        np.zeros(0, "float32"),
    ],
)
def test_the_graphs_statistics_equal_the_kernels(value):
    row = tf.function(statistics.row)(tf.constant(value), True).numpy().view(np.float64)
    block = StepBlock("train", 0, 0, frozenset())
    want = block.rows[block.add_array(0, value, True)]
    assert best_reducer() is not numpy_reducer.measure and R.fingerprints(row) == R.fingerprints(
        want
    )
    np.testing.assert_allclose(row[: R.FINGERPRINT], want[: R.FINGERPRINT], 1e-5)


def test_a_framework_window_stores_tensorflows_operations_though_torch_is_imported_too(watched):
    import smdebug_stream.pytorch  # noqa: F401

    with watched("[profile]\nwindows = [{kind = 'framework', start = 2, steps = 2}]") as hook:
        make(keras).fit(X, Y, 8, verbose=0, callbacks=[hook])
    [profile] = watched.run.events("profile")
    assert (profile.data["steps"], profile.data["problem"]) == (2, "")
    spans = watched.run.table("spans").to_pylist()
    assert any(span["category"] == "tensorflow" and "MatMul" in span["name"] for span in spans)


@both
def test_a_collection_chooses_optimizer_variables_and_logs_keep_their_own_steps(watched, K):
    every_step = smd.SaveConfig(save_interval=1)
    with watched(save_config=every_step, include_collections=["mine"]) as hook:
        hook.get_collection("mine").include("^Adam/.*head.kernel")
        hook.get_collection("metrics").save_config = smd.SaveConfig(save_interval=3)
        model = make(K, optimizer=K.optimizers.Adam())
        model.fit(X, Y, batch_size=8, callbacks=[hook], verbose=0)
    trial = smd.create_trial(watched.run.location)
    moments = [trial.tensor(name).value(7) for name in trial.tensor_names(collection="mine")]
    own = [each.numpy() for each in model.optimizer.variables if each.shape == (16, 3)]
    np.testing.assert_array_equal(moments, own)
    assert trial.tensor_names(regex="^Adam") == trial.tensor_names(collection="mine")
    assert trial.tensor("mae").steps() == [0, 3, 6, 7]  # the last is the epoch's


@both
def test_saved_tensors_have_smdebugs_names_for_a_second_optimizer_too(watched, K):
    first = make(K, optimizer=K.optimizers.Adam())
    with watched(save_config=smd.SaveConfig(save_interval=1), save_all=True) as hook:
        first.fit(X, Y, batch_size=64, callbacks=[hook], verbose=0)
        second = make(K, optimizer=K.optimizers.Adam())
        second.fit(X, Y, batch_size=16, callbacks=[hook], verbose=0)
    trial = smd.create_trial(watched.run.location)
    of_first, of_second = (
        trial.tensor_names(step=step, collection="optimizer_variables") for step in (0, 1)
    )
    assert of_first == of_second
    assert sum(name.startswith("Adam/") and "kernel" in name for name in of_first) == 4
    assert trial.tensor_names(collection="metrics") == ["batch", "mae"]
    assert [trial.tensor("batch").value(step) for step in (1, 2, 3)] == [0, 1, 2]
    layers = [f"{name}/{side}" for name in ("head", "hidden") for side in ("inputs", "outputs")]
    assert trial.tensor_names(collection="layers") == layers


def test_a_model_that_is_fitted_again_records_in_each_hooks_own_folder(tmp_path, monkeypatch):
    """Both hooks are made first, and the second gets a graph that was traced for the first."""
    monkeypatch.setenv("_SMDEBUG_STREAM_ENGINE", "threads")
    options = {"save_config": smd.SaveConfig(save_interval=1), "include_collections": ["weights"]}
    with (
        smd.KerasHook(tmp_path / "a", **options) as a,
        smd.KerasHook(tmp_path / "b", **options) as b,
    ):
        model = make(keras)
        model.fit(X, Y, batch_size=64, callbacks=[a], verbose=0)
        kernel = model.get_weights()[2]
        model.fit(X, Y, batch_size=64, epochs=3, callbacks=[b], verbose=0)
    assert smd.create_trial(tmp_path / "a").tensor("loss").steps() == [0]
    saved = smd.create_trial(tmp_path / "b").tensor("head/weights/head/kernel:0")
    assert saved.steps() == [0, 1, 2] and np.array_equal(saved.value(0), kernel)
    steps = list(ss.open_run(tmp_path / "b").steps())
    assert [len(step.select("weights/*").names) for step in steps] == [4, 4, 4]
    assert alarms(tmp_path / "a") == alarms(tmp_path / "b") == []
