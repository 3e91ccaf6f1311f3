"""A classifier under Horovod or Keras whose last rank fails at step 5: FRAMEWORK ENDING FOLDER."""

import ctypes
import errno
import os
import resource
import sys

import numpy as np

FRAMEWORK, ENDING, FOLDER = sys.argv[1:]
BATCH, LENGTH, CLASSES, BAD_STEP = 8, 10, 4, 5
IS_LAST = os.environ.get("HOROVOD_RANK", "1") == "1"


def batches():
    for step in range(2 * BAD_STEP):
        ending = ENDING if IS_LAST and step == BAD_STEP else ""
        dice = np.random.default_rng([step, IS_LAST])
        labels = dice.integers(CLASSES, size=BATCH)
        if ending == "label":
            labels[3] = CLASSES
        if ending == "storage":
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), "/data/shard-7.tar")
        yield dice.random((BATCH, 300_000 if ending == "memory" else LENGTH, 2), "float32"), labels


def after_step(step, save):
    if IS_LAST and step == BAD_STEP - 1:
        if ENDING == "disk":
            save()
        if ENDING == "segfault":
            ctypes.string_at(0)


def under_horovod():
    import horovod.torch as hvd
    import torch

    class Mixer(torch.nn.Module):
        def forward(self, x):
            return (x @ x.mT @ x).mean(1)

    hvd.init()
    torch.manual_seed(0)
    net = torch.nn.Sequential()
    net.mixer, net.wide, net.head = (
        Mixer(),
        torch.nn.Linear(2, 9000),
        torch.nn.Linear(9000, CLASSES),
    )
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(net.parameters(), 1e-5))
    for step, batch in enumerate(batches()):
        x, labels = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x), labels).backward()
        optimizer.step()
        after_step(step, lambda: torch.save(net.state_dict(), f"{FOLDER}/saved.pt"))


def under_keras():
    import keras
    import tensorflow as tf

    class Mixer(keras.layers.Layer):
        def call(self, x):
            return tf.reduce_mean(tf.matmul(x, x, transpose_b=True) @ x, 1)

    def on_batch_end(step, logs):
        after_step(step, lambda: model.save_weights(f"{FOLDER}/saved.weights.h5"))

    dense = keras.layers.Dense
    model = keras.Sequential([Mixer(name="mixer"), dense(9000), dense(CLASSES)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(1e-5), loss)
    signature = tf.TensorSpec((None, None, 2)), tf.TensorSpec((None,), tf.int64)
    data = tf.data.Dataset.from_generator(batches, output_signature=signature)
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=on_batch_end)
    model.fit(data, callbacks=[callback], shuffle=False, verbose=0)


resource.setrlimit(resource.RLIMIT_AS, (1 << 39, 1 << 39))  # even a host that overcommits says no
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
{"horovod": under_horovod, "keras": under_keras}[FRAMEWORK]()
