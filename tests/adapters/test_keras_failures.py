"""What the TensorFlow adapter adds to an exception's evidence, in a graph and in eager code."""

import errno
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from smdebug_stream.rank import process
from smdebug_stream.tensorflow import KerasHook

BATCH, LENGTH, WORDS = 4, 6, 11


def batches(trouble):
    for step in range(4):
        length = 50 if (step, trouble) == (3, "long") else LENGTH
        tokens, labels = np.ones((2, BATCH, length), "int32")
        if step == 3:
            tokens[2, 3] += 76 * (trouble == "token")
            labels[1, 5] += 76 * (trouble == "label")
            if trouble == "storage":
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), "/data/7.tar")
        yield tokens, labels


def model_of(K, eager):
    class Bounded(K.layers.Layer):
        def call(self, x):
            room = tf.cast(2 * LENGTH - tf.shape(x)[1], x.dtype)
            return x * tf.debugging.check_numerics(tf.sqrt(room), "too long")

    layers = [K.layers.Embedding(WORDS, 3, name="embed"), Bounded(name="embed_1")]
    model = K.Sequential([*layers, K.layers.Dense(WORDS, name="head")])
    loss = K.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, run_eagerly=eager)
    return model


@pytest.mark.parametrize(("K", "eager"), [(keras, False), (keras, True), (tf_keras, False)])
def test_the_layer_the_shape_the_sample_and_the_line(bus, K, eager):
    def failure_of(trouble):
        signature = (tf.TensorSpec((None, None), tf.int32),) * 2
        data = tf.data.Dataset.from_generator(lambda: batches(trouble), output_signature=signature)
        with pytest.raises(tf.errors.OpError) as caught:
            model.fit(data, verbose=0, shuffle=False)
        return process.recorder().explain(caught.value)

    running = bus()
    with running.as_rank(), KerasHook():
        model = model_of(K, eager)
        long, token, label, storage = map(failure_of, ["long", "token", "label", "storage"])
    assert running.finish().events("fault") == []

    assert long["layer"] == "embed_1" and long["line"].endswith("in call")
    assert "too long" in long["errors"][0]["text"][:300]
    shape = {"name": "inputs/0", "shape": [BATCH, 50], "usual": [BATCH, LENGTH]}
    if K is keras:  # tf-keras draws the batch inside the graph, which may fail before we see it
        assert shape in long["inputs"]
    assert token["layer"] == "embed"
    assert token["sample"] == {"tensor": "input", "sample": 2, "value": 77, "limit": WORDS}
    assert label["sample"] == {"tensor": "target", "sample": 1, "value": 77, "limit": WORDS}
    assert storage["line"].endswith("in batches") and "layer" not in storage
    original = storage["errors"][-1]
    assert (original["errno"], original["filename"]) == ("ESTALE", "/data/7.tar")
