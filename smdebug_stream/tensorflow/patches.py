"""Patches `tf.function` and `GradientTape` to call the adapter. `keras_patches.py` has Keras's.

The wrappers are put in place once, and stay. While no watcher is connected they pass straight
through. Each passes on its arguments and its result, and calls our code only through `safely`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ..rank import patching
from ..rank.adapter import Adapter
from ..rank.recorder import Recorder
from .backward import Backward
from .forward import Forward
from .graph import context
from .shared import Shared
from .updates import Updates, XlaSteps


class Watcher:
    """Holds the handlers that the patches call, and keeps their errors from reaching the job."""

    def __init__(self, recorder: Recorder, adapter: Adapter) -> None:
        self.recorder = recorder
        self.shared = Shared(recorder, adapter)
        self.forward = Forward(self.shared)
        self.xla = XlaSteps(self.shared)
        self.updates = Updates(self.shared, self.xla)
        self.backward = Backward(self.shared, self.updates)
        self.all_tapes = False
        """Whether every tape is followed, and not only those that were wrapped or are Keras's."""

    def safely(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call one of our methods. If it fails, or if nothing is being recorded, give None."""
        if self.recorder.active:
            with self.recorder.timed(f"following TensorFlow ({method.__name__})"):
                return method(*arguments)
        return None

    def step_may_have_ended(self) -> None:
        """Stop the job if that is due, unless this is inside a graph or a replica's thread."""
        if tf.executing_eagerly() and context.local_replicas() == 1:
            self.shared.replicas.weights_agree = True
            self.recorder.stop_if_due()


_watcher: Watcher | None = None
_training_functions: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
"""The `tf.function`s that train, each with the variables that it updates inside XLA, if any."""


def connect(watcher: Watcher) -> None:
    global _watcher
    _watcher = watcher
    patching.apply("tensorflow.function", wrapping(_call_function))
    patching.apply_to(WatchedTape, "tensorflow.gradient", wrapping(_gradient))


def disconnect(watcher: Watcher) -> None:
    global _watcher
    if _watcher is watcher:
        _watcher = None


def wrapping(around: Callable[..., Any]) -> patching.Wrap:
    """While there is a recording, `around(watcher, original, self, ...)` takes a method's place."""

    def wrap(original: patching.Function) -> patching.Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            watcher = _watcher
            if watcher is None or not watcher.recorder.active:
                return original(*args, **kwargs)
            return around(watcher, original, *args, **kwargs)

        wrapper.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph leaves it as it is
        return wrapper

    return wrap


# Functions


def _call_function(watcher: Watcher, call: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not tf.executing_eagerly() or watcher.forward.thread.path:
        return call(function, *args, **kwargs)  # it is part of another function, or of a layer

    if function in _training_functions:
        watcher.safely(watcher.shared.steps.expect)
        if in_xla := _training_functions[function]:
            watcher.safely(watcher.xla.before_call, in_xla, args)

    watcher.xla.take_traced()  # any that are left are another function's
    updates_before = watcher.updates.count
    result = call(function, *args, **kwargs)
    traced_in_xla = watcher.xla.take_traced()
    if traced_in_xla or watcher.updates.count > updates_before:
        _training_functions[function] = traced_in_xla

    if function in _training_functions:
        if _training_functions[function]:
            watcher.safely(watcher.xla.after_call, result)
        watcher.step_may_have_ended()
    return result


# Tapes


class WatchedTape(tf.GradientTape):
    """The class that a single tape is given, so that other tapes are left alone.

    Horovod's tape derives from the class of the tape that it is given, so it is followed too.
    """


WatchedTape.__name__ = tf.GradientTape.__name__


def wrap_tape(tape: Any) -> None:
    own = type(tape)
    if own is tf.GradientTape:
        tape.__class__ = WatchedTape
    elif context.is_allreduce_wrapper(tape) and own.__bases__ == (tf.GradientTape,):
        own.__bases__ = (WatchedTape,)  # below the exchange, to see the local gradient
    elif not isinstance(tape, WatchedTape) and "gradient" not in vars(tape):
        tape.__class__ = type(own.__name__, (own, WatchedTape), {"__module__": own.__module__})


def wrap_all_tapes() -> None:
    patching.apply("tensorflow.gradient", wrapping(_gradient_of_any_tape))


def _gradient_of_any_tape(watcher: Watcher, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    if watcher.all_tapes or watcher.shared.loops:
        return _gradient(watcher, call, *args, **kwargs)
    return call(*args, **kwargs)


def _gradient(
    watcher: Watcher, call: Any, tape: Any, /, target: Any, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    thread = watcher.forward.thread
    if thread.in_gradient:
        return call(tape, target, sources, *args, **kwargs)
    flat_sources = tf.nest.flatten(sources)
    trains = watcher.safely(watcher.backward.on_gradient, tape, target, flat_sources)
    thread.in_gradient = True
    try:
        gradients = call(tape, target, sources, *args, **kwargs)
    finally:
        thread.in_gradient = False
    if trains:
        watcher.safely(watcher.backward.on_gradient_end, flat_sources, tf.nest.flatten(gradients))
        if watcher.shared.gradient_ends_step:
            watcher.step_may_have_ended()
    return gradients
