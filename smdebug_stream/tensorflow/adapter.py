"""The adapter for TensorFlow, Keras 3 and tf-keras.

Our code runs at two different times. *Python time* is when the script's own Python runs: at each
step if it is eager, and once for each trace if it is a `tf.function`. *Step time* is when the
tensors have values, which is at each step either way.

    Python time   patches, keras_patches   wrap the framework, and call the watcher's parts:
                  forward, backward and updates, which list the tensors to record as `Item`s
    in between    graph/emit               carries the items' values from the one time to the other
    Step time     steps                    opens blocks, marks phases and ends steps

Its tap, through which smdebug's hook gets whole tensors, offers NumPy arrays. The source of each
is an `items.Origin`, whose `name` is given here:

    input, label, prediction, loss    the model's own, with no name
    layer_input, layer_output         the layer's name
    weight, gradient, optimizer       the variable's path
    batch_log, epoch_log              the key in the logs that Keras gives its callbacks

A graph is traced once for all steps, so it has only the values that the listener `wants` by then.

A graph also outlives the recording that it was traced under, and to trace it again could change
the job's random numbers. So the adapters of all recordings share one tap, and reach the latest
recorder through one proxy: an old graph then records in the new run.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import wrapt

from ..rank import process
from ..rank.adapter import Tap
from ..rank.recorder import Recorder
from . import keras_patches, patches
from .graph import context
from .graph.items import Origin
from .patches import Watcher

_tap = Tap()
_latest_recorder: Any = wrapt.ObjectProxy(None)


def attach() -> None:
    """Watch this process for the run that started it."""
    if recorder := process.recorder():
        recorder.adapter(TensorFlowAdapter).watch_all_tapes()


class TensorFlowAdapter:
    """Connects one recorder to this process's TensorFlow and Keras calls."""

    framework = "tensorflow"

    def __init__(self, recorder: Recorder) -> None:
        self.tap = _tap
        _tap.listener = None
        _latest_recorder.__wrapped__ = recorder
        self._watcher = Watcher(_latest_recorder, self)
        self._shared = self._watcher.shared

    def attach(self) -> None:
        patches.connect(self._watcher)
        keras_patches.install()

    def weights_finite(self) -> bool:
        return self._shared.variables.all_finite()

    def flush(self) -> None:
        """Each step is reported as it ends."""

    def close(self) -> None:
        patches.disconnect(self._watcher)

    # For an explicit hook

    def watch_all_tapes(self) -> None:
        """Until this is called, only Keras's own tapes and those given to `watch_tape` count."""
        self._watcher.all_tapes = True
        patches.wrap_all_tapes()

    def watch_tape(self, tape: Any) -> None:
        self._watcher.safely(self._watch_tape, tape)

    def count_steps_by(self, optimizer: Any) -> None:
        self._shared.recorder.counter.choose(id(optimizer))
        self._watcher.safely(self._shared.replicas.learn_from, optimizer)

    def look_for_optimizers(self) -> None:
        """Treat each gradient as a step if the process has no optimizer, and so updates by hand."""
        self._watcher.safely(self._look_for_optimizers)

    def when_computed(self, value: Any, use: Callable[[Any], None]) -> None:
        """Call `use` with a value: now, or inside a `tf.function` each time that it runs."""
        if tf.executing_eagerly():
            use(value)
        else:
            self._watcher.safely(self._use_in_graph, value, use)

    def trained_variables(self) -> Iterator[tuple[Origin, Any]]:
        """The trainable variables seen so far, which the tap offers only in training steps."""
        for path, variable in list(self._shared.variables.by_path.items()):
            if variable.trainable:
                yield self._shared.origin("weight", path), variable

    def _watch_tape(self, tape: Any) -> None:
        patches.wrap_tape(tape)
        if tape._tape is None and not context.tape_is_recording():  # a new pass is about to begin
            self._shared.passes.current().forget_forward()

    def _look_for_optimizers(self) -> None:
        classes = keras_patches.optimizer_classes()
        # Not isinstance, which would read `__class__` and so wake any lazy proxy in the process.
        found = any(issubclass(type(thing), classes) for thing in gc.get_objects())
        self._shared.gradient_ends_step = not found

    def _use_in_graph(self, value: Any, use: Callable[[Any], None]) -> None:
        if self._shared.can_record() and context.is_last_replica():
            self._shared.emitter.call(lambda values: use(values[0]), [tf.convert_to_tensor(value)])
