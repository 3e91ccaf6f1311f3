"""smdebug's hook for TensorFlow and Keras, and its names for their tensors."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from ..rank import arrays
from ..rank.recorder import Recorder
from ..rank.step.block import StepBlock, TensorCopy
from ..tensorflow.adapter import TensorFlowAdapter
from ..tensorflow.items import Origin
from .config.plan import FrameworkDefaults
from .exceptions import SMDebugNotImplementedError, SMDebugTypeError
from .hook import CollectingHook, HookRegistry
from .modes import ModeKeys
from .saving.saver import Saver, SaverListener

_Thing = TypeVar("_Thing")


class KerasHook(CollectingHook):
    """A callback for Keras 3 and tf-keras alike, and the wrappers for a loop of your own.

    model.fit(data, callbacks=[KerasHook("runs/a")])

    with hook.wrap_tape(tf.GradientTape()) as tape: ...
    """

    _framework = TensorFlowAdapter.framework
    _defaults = FrameworkDefaults(
        collections={
            "weights": ("(^|/)weights/(?!.*bias)",),
            "biases": ("(^|/)weights/.*bias",),
            "gradients": ("^gradient",),
            "losses": ("(^|_)loss$",),
            "inputs": (r"^inputs(_\d+)?$",),
            "outputs": (r"^(labels|predictions)(_\d+)?$",),
            "layers": (r"/(in|out)puts(_\d+)?$",),
            "metrics": (),
            "sm_metrics": (),
            "optimizer_variables": (),
        },
        always=("losses", "metrics", "sm_metrics"),
        sets_mode=True,
    )
    _supports_tf_logs = True
    """Spares tf-keras from turning its logs into NumPy's values for us."""
    _adapter: TensorFlowAdapter | None = None
    _looked_for_optimizers = False
    _has_wrapped_a_tape = False

    def wrap_tape(self, tape: _Thing) -> _Thing:
        """Record this tape's gradients of trainable variables. Returns that very tape."""
        if not isinstance(tape, tf.GradientTape):
            raise SMDebugTypeError(f"wrap_tape needs a tf.GradientTape, not {type(tape).__name__}")
        if not self._has_wrapped_a_tape:  # two hooks that took turns at each step would crawl
            self._has_wrapped_a_tape = True
            self._activate()
        if self._adapter and self._is_recording:
            self._adapter.watch_tape(tape)
            if not self._looked_for_optimizers:
                self._looked_for_optimizers = True
                self._adapter.look_for_optimizers()
        return tape

    def wrap_optimizer(self, optimizer: _Thing) -> _Thing:
        """Count this optimizer's steps, where there are several. Returns that very optimizer."""
        self._activate()
        if self._adapter and self._is_recording:
            self._looked_for_optimizers = True
            self._adapter.count_steps_by(optimizer)
        return optimizer

    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """Save a value with the metrics, at the steps at which they are saved."""
        if self._saver and self._saver.current.due:
            self._put(tensor_name, tensor_value, "metrics")

    def add_to_collection(self, collection_name: str, variable: Any) -> None:
        self.get_collection(collection_name).add(variable)

    def should_save_layer(self, layer_name: str) -> bool:
        return self.should_save_tensor_or_collection(f"{layer_name}/outputs", "layers")

    @contextlib.contextmanager
    def profiler(self, mode: Any = None) -> Iterator[None]:
        """Accepted for smdebug's scripts. It does nothing, since every step is timed."""
        yield

    def _on_loop_begin(self, *_: Any, **__: Any) -> None:
        self._activate()

    def _on_loop_end(self, *_: Any, **__: Any) -> None:
        self._flush()

    def _ignore(self, *_: Any, **__: Any) -> None:
        """Accept a call whose information the adapter gets by itself."""

    # The calls that smdebug's scripts make
    register_model = _on_loop_begin
    set_gradients = set_optimizer_variables = _ignore
    save_tape_logs = save_smdebug_logs = _ignore
    profiling_start_batch = profiling_end_batch = profiling_end = _ignore

    # The calls that Keras makes. The hook derives from neither Keras's Callback, to suit both.
    set_model = set_params = _ignore
    on_train_begin = on_test_begin = on_predict_begin = _on_loop_begin
    on_train_end = _on_loop_end
    on_epoch_begin = on_epoch_end = on_batch_begin = on_batch_end = _ignore
    on_train_batch_begin = on_train_batch_end = _ignore
    on_test_end = on_test_batch_begin = on_test_batch_end = _ignore
    on_predict_end = on_predict_batch_begin = on_predict_batch_end = _ignore
    _implements_train_batch_hooks = _ignore
    _implements_test_batch_hooks = _ignore
    _implements_predict_batch_hooks = _ignore

    @property
    def _is_recording(self) -> bool:
        """Whether this hook's run is open. If not, the adapter would act on a later hook's run."""
        return self._recorder is not None and self._recorder.active

    def _attach(self, recorder: Recorder, saver: Saver) -> None:
        self._adapter = recorder.adapter(TensorFlowAdapter)
        saver.listen(self._adapter.tap, _KerasListener(saver, self._adapter))

    def _save(self, collection: str, name: str, value: Any) -> None:
        self._when_computed(value, functools.partial(super()._save, collection, name))

    def _put(self, name: str, value: Any, *collections: str) -> None:
        put = super()._put
        self._when_computed(value, lambda computed: put(name, computed, *collections))

    def _size(self, value: Any) -> int:
        if tf.is_tensor(value):
            return value.shape.num_elements() or 1  # in a graph, it may not be known
        return super()._size(value)

    def _when_computed(self, value: Any, use: Callable[[Any], None]) -> None:
        if self._adapter and (self._is_recording or tf.executing_eagerly()):
            self._adapter.when_computed(value, use)


# A script may call these inside a `tf.function`, where AutoGraph would rewrite them.
for _name in ("wrap_tape", "wrap_optimizer", "save_scalar", "save_loss", "save_tensor"):
    setattr(KerasHook, _name, tf.autograph.experimental.do_not_convert(getattr(KerasHook, _name)))


class _KerasListener(SaverListener):
    """Gives the adapter's tensors smdebug's names, such as `dense/outputs`, and saves them."""

    def __init__(self, saver: Saver, adapter: TensorFlowAdapter) -> None:
        super().__init__(saver)
        self._adapter = adapter

    def begin(self, block: StepBlock) -> None:
        super().begin(block)
        if block.mode != "train":
            for origin, variable in self._adapter.trained_variables():
                self.take(origin.role, origin, variable)

    def wants(self, role: str, source: Origin) -> bool:
        plan = self._saver.plans[self._adapter.framework]
        if role == "layer_input":
            return not plan.is_default
        if role == "optimizer":
            if plan.save_all or "optimizer_variables" in plan.include_collections:
                return True
            if not source.name:  # the question is about all optimizer variables
                return bool(plan.custom())
            return any(smdebug_name(source) in collection for collection in plan.custom())
        if role == "loss":
            return not source.in_keras  # there, smdebug's loss is the one in Keras's logs
        return True

    def take(self, role: str, source: Origin, value: Any) -> None:
        def copy() -> TensorCopy:
            return arrays.copy_of(np.asarray(value))

        if role in ("batch_log", "epoch_log"):
            self._take_log(role, source.name, copy)
        elif role != "loss" or self.wants(role, source):
            name = smdebug_name(source)
            if role == "optimizer":
                earlier = self._next_number(name)  # two optimizers of one class share names
                name = f"{name}_{earlier}" if earlier else name
                self._saver.plan.get("optimizer_variables").add_tensor_name(name)
            self._saver.offer(name, copy)

    def _take_log(self, role: str, name: str, copy: Callable[[], TensorCopy]) -> None:
        if not name.endswith("loss"):
            self._saver.plan.get("metrics").add_tensor_name(name)
        # An epoch's means of training are left out if it ends in a batch of its validation.
        after_training = self._saver.current.mode == ModeKeys.TRAIN
        if role == "batch_log":
            self._saver.offer(name, copy)
        elif name.startswith("val_") or after_training:
            self._saver.put(name, copy, scheduled=True)


_NAMES = {
    "input": "inputs",
    "label": "labels",
    "prediction": "predictions",
    "loss": "loss",
    "layer_input": "{name}/inputs",
    "layer_output": "{name}/outputs",
    "weight": "weights/{short}:0",
    "gradient": "gradients/{short}Grad",
}
"""smdebug's name for each role. `short` is the end of a variable's path, as in "head/kernel"."""

_OPTIMIZERS = {
    name.lower(): name
    for name in (
        "Adadelta Adafactor Adagrad Adam AdamW Adamax Ftrl Lamb Lion Muon Nadam RMSprop SGD"
    ).split()
}
"""Keras 3 names optimizers "adam", "adam_1" and so on. smdebug's names begin with the class."""


def smdebug_name(origin: Origin) -> str:
    if origin.role == "optimizer":
        owner, slash, rest = origin.name.partition("/")
        owner = _OPTIMIZERS.get(re.sub(r"_\d+$", "", owner).lower(), owner)
        return f"{owner}{slash}{rest}:0"
    parts = origin.name.split("/")[-2:]
    name = _NAMES[origin.role].format(name=origin.name, short="/".join(parts))
    if origin.role == "weight" and origin.in_keras:
        name = f"{parts[0]}/{name}"
    return name if origin.position is None else f"{name}_{origin.position}"


_hooks = KerasHook._registry = HookRegistry(KerasHook.create_from_json_file)
set_hook = _hooks.set
del_hook = _hooks.delete


def get_hook(
    hook_type: str = "keras",
    json_config_path: str | None = None,
    create_if_not_exists: bool = False,
) -> Any:
    if hook_type not in ("keras", None):
        raise SMDebugNotImplementedError(
            "TensorFlow 1's sessions and estimators are not supported:"
            f" use 'keras', not {hook_type!r}"
        )
    return _hooks.get(json_config_path, create_if_not_exists)
