"""The adapter for TensorFlow, Keras 3 and tf-keras.

Our code runs at two different times. *Python time* is when the script's own Python runs: at each
step if it is eager, and once for each trace if it is a `tf.function`. *Step time* is when the
tensors have values, which is at each step either way.

    Python time   forward, backward, updates   list the tensors to record
    in between    emit                         carries their values from the one time to the other
    Step time     steps                        opens blocks, marks phases and ends steps

The hooks' `call_*` methods replace TensorFlow's and Keras's own, and get the original as their
first argument. They pass on its arguments and result, and run our code only through `safely`.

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

import functools
import gc
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf
import wrapt

from ..rank import patching, process
from ..rank.adapter import Adapter, TensorTap
from ..rank.recorder import Recorder
from ..rank.saved_values import save_value
from ..rank.step.block import StepBlock
from . import context, failure
from .backward import GradientHooks, WatchedTape, wrap_tape
from .forward import ForwardHooks
from .items import Origin
from .state import AdapterState, KerasLoop
from .updates import OptimizerHooks

_handlers: dict[str, Callable[..., Any]] = {}
"""The latest adapter's methods, by the name of the patch that calls each. Patches stay."""
_tap = TensorTap()
_latest_recorder: Any = wrapt.ObjectProxy(None)


def attach() -> None:
    """Watch this process for the run that started it."""
    if recorder := process.recorder():
        recorder.adapter(TensorFlowAdapter).watch_all_tapes()


class TensorFlowAdapter(Adapter):
    """Connects one recorder to this process's TensorFlow and Keras calls."""

    framework = "tensorflow"

    def __init__(self, recorder: Recorder) -> None:
        self.tap = _tap
        _tap.listener = None
        _latest_recorder.__wrapped__ = recorder
        self._state = AdapterState(_latest_recorder, self)
        self._forward = ForwardHooks(self._state)
        self._updates = OptimizerHooks(self._state)
        self._backward = GradientHooks(self._state, self._updates)
        self._refreshes = 0
        recorder.before_publish.append(self._note_refreshes)
        self._handlers: dict[str, Callable[..., Any]] = {
            "tensorflow.function": self._updates.call_function,
            "tensorflow.gradient": self._backward.call_gradient,
            "keras.layer": self._forward.call_layer,
            "keras.loss": self._forward.call_compute_loss,
            "keras.scale_loss": self._backward.call_scale_loss,
            "keras.apply": self._updates.call_apply,
            "keras.apply_gradients": self._updates.call_apply_gradients,
            "keras.reduced_alone": self._updates.call_reduced_alone,
            "keras.reduced_by_strategy": self._updates.call_reduced_by_strategy,
            "keras.reduced_pairs": self._updates.call_reduced_pairs,
            "keras.set_weights": self._call_set_weights,
            "keras.fit": functools.partial(self._call_loop, "train"),
            "keras.evaluate": functools.partial(self._call_loop, "eval"),
            "keras.predict": functools.partial(self._call_loop, "predict"),
            "keras.batch_end": functools.partial(self._call_callbacks, "batch"),
            "keras.epoch_end": functools.partial(self._call_callbacks, "epoch"),
        }

    def attach(self) -> None:
        global _handlers
        _handlers = self._handlers
        explain = functools.partial(failure.explain, self._state, self._forward.scopes)
        self._state.recorder.on_exception.append(explain)
        patching.apply("tensorflow.function", _wrapping("tensorflow.function"))
        patching.apply_to(WatchedTape, "tensorflow.gradient", _wrapping("tensorflow.gradient"))
        for patch in _handlers:
            if patch.startswith("keras."):
                patching.apply(patch, _wrapping(patch), only_if=_runs_on_tensorflow)

    def weights_finite(self) -> bool:
        return self._state.variables.all_finite()

    def close(self) -> None:
        self._handlers.clear()

    # For an explicit hook

    def watch_all_tapes(self) -> None:
        """Until this is called, only Keras's own tapes and those given to `watch_tape` count."""
        self._backward.all_tapes = True
        _patch_all_tapes()

    def watch_tape(self, tape: Any) -> None:
        self._state.safely(self._watch_tape, tape)

    def count_steps_by(self, optimizer: Any) -> None:
        self._state.recorder.counter.choose(id(optimizer))
        self._state.safely(self._state.replicas.learn_from, optimizer)

    def look_for_optimizers(self) -> None:
        """Treat each gradient as a step if the process has no optimizer, and so updates by hand."""
        self._state.safely(self._look_for_optimizers)

    def when_computed(self, value: Any, use: Callable[[Any], None]) -> None:
        """Call `use` with a value: now, or inside a `tf.function` each time that it runs."""
        if tf.executing_eagerly():
            use(value)
        else:
            self._state.safely(self._use_in_graph, value, use)

    def trained_variables(self) -> Iterator[tuple[Origin, Any]]:
        """The trainable variables seen so far, which the tap offers only in training steps."""
        for path, variable in list(self._state.variables.by_path.items()):
            if variable.trainable:
                yield self._state.origin("weight", path), variable

    def _call_set_weights(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._refreshes += 1
        return original(*args, **kwargs)

    def _note_refreshes(self, block: StepBlock) -> None:
        if block.mode == "train" and self._state.recorder.framework == self.framework:
            block.signals["other_weights"] = self._refreshes

    def _watch_tape(self, tape: Any) -> None:
        wrap_tape(tape)
        if tape._tape is None and not context.tape_is_recording():  # a new pass is about to begin
            self._state.current_pass().forget_forward()

    def _look_for_optimizers(self) -> None:
        classes = _optimizer_classes()
        # Not isinstance, which would read `__class__` and so wake any lazy proxy in the process.
        found = any(issubclass(type(thing), classes) for thing in gc.get_objects())
        self._state.gradient_ends_step = not found

    def _use_in_graph(self, value: Any, use: Callable[[Any], None]) -> None:
        if self._state.can_record() and context.is_last_replica():
            self._state.emitter.call(lambda values: use(values[0]), [tf.convert_to_tensor(value)])

    # Keras's loops

    def _call_loop(self, mode: str, call: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        if mode == "train":
            state.safely(_patch_all_tapes)
            state.safely(self._updates.on_fit, model)
        state.loops.append(KerasLoop(mode, model))
        try:
            return call(model, *args, **kwargs)
        finally:
            state.loops.pop()
            if mode != "train":
                state.safely(state.recorder.end_inference)

    def _call_callbacks(
        self, unit: str, call: Any, owner: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        given = dict(zip((unit, "logs"), args, strict=False)) | kwargs
        self._state.safely(self._record_logs, unit, given.get(unit), given.get("logs"))
        return call(owner, *args, **kwargs)

    def _record_logs(self, unit: str, number: Any, logs: Any) -> None:
        """Record the logs of a "batch" or an "epoch". Its `number` is offered as the log "batch".

        Each log is a mean over the epoch so far. At the epoch's end, only the validation's are new.
        """
        if not isinstance(logs, dict):
            return
        offer = self.tap.offer_always if unit == "epoch" else self.tap.offer
        for name, given in ({"batch": number} | logs).items():
            if isinstance(given, dict):
                continue
            value = np.asarray(given)
            if value.dtype.kind not in "biuf":
                continue
            if name in logs and (unit == "batch" or name.startswith("val_")):
                save_value(self._state.recorder, "scalars", name, value)
            offer(f"{unit}_log", self._state.origin(f"{unit}_log", name), value)


def _wrapping(patch: str) -> patching.Wrap:
    """Make a wrapper that calls the patch's handler, or the original while nothing is recorded."""

    def wrap(original: patching.Function) -> patching.Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            handler = _handlers.get(patch)
            if handler is None or not _latest_recorder.active:
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        wrapper.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph leaves it as it is
        return wrapper

    return wrap


def _patch_all_tapes() -> None:
    patching.apply("tensorflow.gradient", _wrapping("tensorflow.gradient"))


def _optimizer_classes() -> tuple[type, ...]:
    """The bases of all optimizers, in the Kerases that the script has imported."""
    classes = []
    if (keras := sys.modules.get("keras")) and _runs_on_tensorflow(keras):
        classes.append(keras.optimizers.Optimizer)
    if tf_keras := sys.modules.get("tf_keras"):
        classes += [tf_keras.optimizers.Optimizer, tf_keras.optimizers.legacy.Optimizer]
    return tuple(classes)


def _runs_on_tensorflow(keras: ModuleType) -> bool:
    return bool(keras.backend.backend() == "tensorflow")
