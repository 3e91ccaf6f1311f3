"""Patches the layers, loops and optimizers of Keras 3 and tf-keras to call the adapter.

Most functions here take the place of a method, as `patches.wrapping` describes.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from ..rank import patching
from ..rank.hook import save_value
from . import patches
from .graph import context
from .patches import Watcher
from .shared import KerasLoop, Shared


def install() -> None:
    by_row: dict[str, Callable[..., Any]] = {
        "keras.layer": _call_layer,
        "keras.fit": functools.partial(_run_loop, "train"),
        "keras.evaluate": functools.partial(_run_loop, "eval"),
        "keras.predict": functools.partial(_run_loop, "predict"),
        "keras.loss": _compute_loss,
        "keras.batch_end": functools.partial(_pass_logs, False),
        "keras.epoch_end": functools.partial(_pass_logs, True),
        "keras.apply": _apply,
        "keras.apply_gradients": _apply_gradients,
        "keras.scale_loss": _scale_loss,
        "keras.reduced_alone": _reduced_alone,
        "keras.reduced_by_strategy": _reduced_by_strategy,
        "keras.reduced_pairs": _reduced_pairs,
    }
    for row, around in by_row.items():
        patching.apply(row, patches.wrapping(around), only_if=_runs_on_tensorflow)


def optimizer_classes() -> tuple[type, ...]:
    """The bases of all optimizers, in the Kerases that the script has imported."""
    classes = []
    if (keras := sys.modules.get("keras")) and _runs_on_tensorflow(keras):
        classes.append(keras.optimizers.Optimizer)
    if tf_keras := sys.modules.get("tf_keras"):
        classes += [tf_keras.optimizers.Optimizer, tf_keras.optimizers.legacy.Optimizer]
    return tuple(classes)


def _runs_on_tensorflow(keras: ModuleType) -> bool:
    return bool(keras.backend.backend() == "tensorflow")


def _second(args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """A method's second argument, be it given by position or by name."""
    return args[1] if len(args) > 1 else kwargs.get(name)


# Layers and models


def _call_layer(watcher: Watcher, call: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    forward = watcher.forward
    depth = len(forward.thread.path)
    watcher.safely(forward.on_call, layer, args, kwargs)
    output = None
    try:
        output = call(layer, *args, **kwargs)
        return output
    finally:
        watcher.safely(forward.on_return, layer, args, output)
        del forward.thread.path[depth:]  # in case one of ours has failed halfway


def _compute_loss(watcher: Watcher, call: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    loss = call(model, *args, **kwargs)
    watcher.safely(watcher.forward.on_loss, _second(args, kwargs, "y"), loss)
    return loss


def _run_loop(
    mode: str, watcher: Watcher, call: Any, model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if mode == "train":
        watcher.safely(patches.wrap_all_tapes)
        watcher.safely(watcher.updates.on_fit, model)
    watcher.shared.loops.append(KerasLoop(mode, model))
    try:
        return call(model, *args, **kwargs)
    finally:
        watcher.shared.loops.pop()
        if mode != "train":
            watcher.safely(watcher.recorder.end_inference)


def _pass_logs(
    end_of_epoch: bool, watcher: Watcher, call: Any, callbacks: Any, /, *args: Any, **kwargs: Any
) -> Any:
    number = args[0] if args else kwargs.get("epoch" if end_of_epoch else "batch")
    watcher.safely(
        _record_logs, watcher.shared, number, _second(args, kwargs, "logs"), end_of_epoch
    )
    return call(callbacks, *args, **kwargs)


# Optimizers. Where an argument may be an iterator, it is made a list, so that both can read it.


def _apply(
    watcher: Watcher,
    call: Any,
    optimizer: Any,
    /,
    grads: Any,
    trainable_variables: Any = None,
    **kwargs: Any,
) -> Any:
    """Keras 3's update. Given no variables, it uses those that the optimizer was built for."""
    given = None if trainable_variables is None else list(trainable_variables)
    variables = given or list(getattr(optimizer, "_trainable_variables", ()))
    update = functools.partial(call, optimizer, grads, given, **kwargs)
    return _follow_update(watcher, update, optimizer, variables)


def _apply_gradients(
    watcher: Watcher, call: Any, optimizer: Any, /, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    """tf-keras's update."""
    pairs = list(grads_and_vars)
    variables = [pair[1] for pair in pairs]
    update = functools.partial(call, optimizer, pairs, *args, **kwargs)
    return _follow_update(watcher, update, optimizer, variables)


def _follow_update(
    watcher: Watcher, update: Callable[[], Any], optimizer: Any, variables: list[Any]
) -> Any:
    followed = watcher.safely(watcher.updates.on_update, optimizer, variables)
    result = update()
    if followed:
        watcher.safely(watcher.updates.on_update_end, optimizer, variables)
        watcher.step_may_have_ended()
    return result


def _reduced_pairs(
    watcher: Watcher, call: Any, optimizer: Any, /, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    pairs = list(grads_and_vars)
    watcher.safely(watcher.updates.on_reduced, pairs)
    return call(optimizer, pairs, *args, **kwargs)


def _reduced_alone(
    watcher: Watcher, call: Any, optimizer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    def on_reduced() -> None:
        gradients, variables = args[:2]
        watcher.updates.on_reduced(zip(gradients, variables, strict=True))

    if context.replicas_in_sync() == 1:
        watcher.safely(on_reduced)
    return call(optimizer, *args, **kwargs)


def _reduced_by_strategy(watcher: Watcher, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    pairs = call(*args, **kwargs)
    if context.replicas_in_sync() > 1:
        watcher.safely(watcher.updates.on_reduced, pairs)
    return pairs


def _scale_loss(watcher: Watcher, call: Any, optimizer: Any, /, loss: Any) -> Any:
    scaled = call(optimizer, loss)
    if scaled is not loss:  # the scale itself is what a loss of 1 becomes
        watcher.safely(watcher.backward.on_scale, lambda: call(optimizer, tf.constant(1.0)))
    return scaled


def _record_logs(shared: Shared, number: Any, logs: Any, end_of_epoch: bool) -> None:
    """Record the logs of a batch or an epoch. Its `number` goes to the tap as the log "batch".

    Each log is a mean over the epoch so far. At the epoch's end, only the validation's are new.
    """
    if not isinstance(logs, dict):
        return
    for name, given in ({"batch": number} | logs).items():
        if isinstance(given, dict):
            continue
        value = np.asarray(given)
        if value.dtype.kind not in "biuf":
            continue
        if name in logs and (not end_of_epoch or name.startswith("val_")):
            save_value(shared.recorder, "scalars", name, value)
        if end_of_epoch:
            shared.tap.offer_always("epoch_log", shared.origin("epoch_log", name), value)
        elif shared.tap.open:
            shared.tap.offer("batch_log", shared.origin("batch_log", name), value)
