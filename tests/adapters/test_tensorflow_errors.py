"""No error in recording keeps a TensorFlow job's steps from ending."""

import numpy as np


def test_steps_end_whichever_part_raises(bus, monkeypatch):
    # Not at the top: test_tensorflow.py must set up TensorFlow's devices first.
    import keras

    from smdebug_stream.tensorflow import KerasHook, updates
    from smdebug_stream.tensorflow.emit import Emitter
    from smdebug_stream.tensorflow.replicas import Replicas
    from smdebug_stream.tensorflow.state import AdapterState

    places = [
        (Replicas, "learn_from"),
        (Replicas, "tell_recorder"),
        (AdapterState, "unsent_weights"),
        (Emitter, "emit"),
        (updates.OptimizerHooks, "_optimizer_state"),
        (updates, "_numbers_of"),
    ]
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    model.compile("sgd", "mse", run_eagerly=True)
    x = np.ones((8, 4), "float32")
    running = bus()
    with running.as_rank(), KerasHook() as hook:
        for place in places:
            with monkeypatch.context() as patch:
                patch.setattr(*place, lambda *_: 1 / 0)
                model.fit(x, x[:, :2], batch_size=4, callbacks=[hook], verbose=0)
    run = running.finish()
    assert [step.step for step in run.steps()] == list(range(2 * len(places)))
    assert run.events("fault")
