"""One tiny training job in each framework, for the contract that every adapter keeps.

    python contract.py FRAMEWORK unchanged   # under `run`; the script makes no hook
    python contract.py FRAMEWORK hooked      # first with no monitor, and then with hooks

Each prints its own account of what happened, as JSON on its last line. The neural networks are one
linear layer, so that NumPy can work out what the monitor should have seen.
"""

import hashlib
import importlib
import json
import os
import pickle
import sys
import time

import numpy as np

CHECKED_STEP = 2
BROKEN_STEPS = range(5, 7)
"""At these, the monitor is made to fail."""
COMPARED_STEP = 8
"""As it begins, the weights are compared with those of a job that has no monitor."""
HOOKED_STEPS = 4
SWEEP = [("first", 2), ("second", 3), ("second", 2)]
"""Each training's folder and steps. The last is as when a notebook's cell is run again."""
MISSING_TARGET = "Missing.method"

X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
Y = np.tanh(X[:, :2] * 3)
START = np.random.default_rng(1).normal(size=(2, 4)).astype("float32")
RATE = 0.01


class Network:
    """A subclass gives `step`, and `weights` as a matrix of outputs by inputs."""

    def train(self, steps, before_step):
        for step in range(steps):
            before_step(step)
            self.step()

    def expected(self):
        """Of the step that is about to begin, by pattern."""
        weights = self.weights().astype(float)
        output = X @ weights.T
        gradient = (2 * (output - Y) / Y.size).T @ X
        return {
            "inputs/0": X,
            "weights/*": weights,
            "outputs/*": output,
            "losses/loss": np.square(output - Y).mean(),
            "local_gradients/*": gradient,
            "gradients/*": gradient,
        }

    def digest(self):
        return hashlib.sha256(self.weights().tobytes()).hexdigest()


class PyTorch(Network):
    hook_class = "Hook"
    patch_row = "torch.backward"

    def __init__(self, hook=None):
        import torch

        self.data = torch.tensor(X), torch.tensor(Y)
        self.model = torch.nn.Linear(4, 2, bias=False)
        self.model.weight.data.copy_(torch.tensor(START))
        self.criterion = torch.nn.MSELoss()
        self.optimizer = torch.optim.SGD(self.model.parameters(), RATE)
        if hook:
            hook.register_module(self.model)
            hook.register_loss(self.criterion)

    def step(self):
        x, y = self.data
        self.optimizer.zero_grad()
        self.criterion(self.model(x), y).backward()
        self.optimizer.step()

    def weights(self):
        return self.model.weight.detach().numpy()


class TensorFlow(Network):
    hook_class = "KerasHook"
    patch_row = "tensorflow.function"

    def __init__(self, hook=None):
        import keras
        import tensorflow as tf

        self.layer = layer = keras.layers.Dense(2, use_bias=False)
        layer.build(X.shape)
        layer.set_weights([START.T])
        optimizer = keras.optimizers.SGD(RATE)

        @tf.function
        def step():
            with hook.wrap_tape(tf.GradientTape()) if hook else tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(layer(tf.constant(X)) - Y))
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

        self.step = step

    def weights(self):
        return self.layer.get_weights()[0].T


class MXNet(Network):
    hook_class = "Hook"
    patch_row = "mxnet.block"

    def __init__(self, hook=None):
        import mxnet

        self.mx = mxnet
        self.model = mxnet.gluon.nn.Dense(2, in_units=4, use_bias=False)
        self.model.initialize(mxnet.init.Constant(mxnet.nd.array(START)))
        self.criterion = mxnet.gluon.loss.L2Loss(weight=2)
        options = {"learning_rate": RATE}
        self.trainer = mxnet.gluon.Trainer(self.model.collect_params(), "sgd", options)
        if hook:
            hook.register_block(self.model)
            hook.register_block(self.criterion)

    def step(self):
        with self.mx.autograd.record():
            loss = self.criterion(self.model(self.mx.nd.array(X)), self.mx.nd.array(Y)).mean()
        loss.backward()
        self.trainer.step(1)

    def weights(self):
        return self.model.weight.data().asnumpy()


class XGBoost:
    hook_class = "Hook"
    patch_row = "xgboost.round"

    def __init__(self, hook=None):
        import xgboost

        self.xgboost = xgboost
        self.data = xgboost.DMatrix(X, Y[:, 0])
        self.hooks = [hook] if hook else []

    def train(self, steps, before_step):
        job = self

        class BeforeRound(self.xgboost.callback.TrainingCallback):
            def before_iteration(self, model, epoch, evals_log):
                job.model = model
                before_step(epoch)
                return False

        self.xgboost.train(
            {"eta": RATE, "nthread": 1},
            self.data,
            steps,
            evals=[(self.data, "train")],
            callbacks=[BeforeRound(), *self.hooks],
            verbose_eval=False,
        )

    def expected(self):
        """A round's metrics are of the booster after it, so a copy goes one round ahead."""
        ahead = self.model.copy()
        ahead.update(self.data, CHECKED_STEP)
        error = np.sqrt(np.square(ahead.predict(self.data) - Y[:, 0]).mean())
        return {"losses/loss": error, "scalars/train-rmse": error}

    def digest(self):
        return hashlib.sha256(self.model.save_raw()).hexdigest()


JOBS = {"pytorch": PyTorch, "tensorflow": TensorFlow, "mxnet": MXNet, "xgboost": XGBoost}


def add_missing_target(row):
    """As if a new version of the framework had dropped something that we wrap."""
    from smdebug_stream.rank.patching.table import PATCHES

    targets = PATCHES[row].targets
    module = targets[0].partition(":")[0]
    PATCHES[row] = PATCHES[row]._replace(targets=(*targets, f"{module}:{MISSING_TARGET}"))


def unchanged(framework, account):
    """Trains until it is stopped."""
    from smdebug_stream.rank.step.block import StepBlock

    add_missing_target(JOBS[framework].patch_row)
    job = JOBS[framework]()
    working = {name: getattr(StepBlock, name) for name in ("add", "slot", "slots")}

    def before_step(step):
        account["last_step"] = step
        for name, method in working.items():
            setattr(StepBlock, name, (lambda *_: 1 / 0) if step in BROKEN_STEPS else method)
        if step == CHECKED_STEP:
            expected = job.expected()
            account["expected"] = {name: value.tolist() for name, value in expected.items()}
        if step == COMPARED_STEP:
            account["digest"] = job.digest()
        if step > COMPARED_STEP:
            time.sleep(0.05)  # the alert that stops it is on its way

    try:
        job.train(2000, before_step)
    except SystemExit as stop:
        account["stop"] = [type(stop).__name__, stop.step, stop.weights_finite]
        raise
    finally:
        account["modules"] = sorted(sys.modules)


def hooked(framework, account):
    def digest_of(job, before_step=lambda step: None):
        digests = []

        def note(step):
            before_step(step)
            digests.append(job.digest())

        job.train(COMPARED_STEP + 1, note)
        return digests[COMPARED_STEP]

    account["plain_digest"] = digest_of(JOBS[framework]())

    smd = importlib.import_module(f"smdebug_stream.{framework}")
    account["compat_on_import"] = "smdebug_stream.compat" in sys.modules
    exec(f"from {smd.__name__} import *", starred := {})
    account["unoffered"] = [name for name in smd.__all__ if name not in starred.keys() & dir(smd)]
    hook_class = getattr(smd, JOBS[framework].hook_class)
    hook = hook_class(save_config=smd.SaveConfig(save_interval=2))

    def close_halfway(step):
        if step == HOOKED_STEPS:
            hook.close()

    account["hooked_digest"] = digest_of(JOBS[framework](hook), close_halfway)

    copy = pickle.loads(pickle.dumps(hook))
    assert type(copy) is hook_class and "losses" in copy.get_collections()
    account["copied_digest"] = digest_of(JOBS[framework](copy))

    del os.environ["SMDEBUG_STREAM_LINK"]
    jobs = []  # their optimizers live on
    for folder, steps in SWEEP:
        hook = hook_class(folder, save_config=smd.SaveConfig(save_interval=1))
        jobs.append(JOBS[framework](hook))
        jobs[-1].train(steps, lambda step: None)


if __name__ == "__main__":
    told = {}
    try:
        {"unchanged": unchanged, "hooked": hooked}[sys.argv[2]](sys.argv[1], told)
    finally:
        print(json.dumps(told))
