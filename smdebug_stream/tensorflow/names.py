"""Gives TensorFlow's variables unique names, and Keras layers the type names that rules know."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import tensorflow as tf

_ACTIVATIONS = {"relu": "ReLU", "relu6": "ReLU6", "tanh": "Tanh", "sigmoid": "Sigmoid"}


def underlying(variable: Any) -> Any:
    """Get the `tf.Variable` itself, which Keras 3 wraps in a class of its own."""
    return variable if isinstance(variable, tf.Variable) else getattr(variable, "_value", None)


def value_of(variable: Any) -> Any:
    """Read a variable's value at this point of the step, as a tensor."""
    return tf.convert_to_tensor(underlying(variable))


def name_of(variable: Any) -> str:
    """The name that Keras or TensorFlow gave a variable, which may not be unique."""
    return str(getattr(variable, "path", None) or underlying(variable).name.removesuffix(":0"))


def is_trainable(source: Any) -> bool:
    return isinstance(underlying(source), tf.Variable) and bool(source.trainable)


class Variables:
    """A weak registry of the variables seen so far, by unique paths such as "net/head/kernel"."""

    def __init__(self) -> None:
        self.by_path: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._paths: dict[int, str] = {}
        """By id. An id is used again once its variable is gone, so `by_path` must confirm it."""

    def path(self, variable: Any) -> str:
        """The variable's path, with a number added if another living variable has the same."""
        own = underlying(variable)
        path = self._paths.get(id(own), "")
        if self.by_path.get(path) is not own:
            path = self._unused(name_of(variable))
            self.by_path[path] = own
            self._paths[id(own)] = path
        return path

    def all_finite(self) -> bool:
        variables = list(self.by_path.values())
        return all(np.isfinite(np.asarray(variable, float)).all() for variable in variables)

    def _unused(self, stem: str) -> str:
        path = stem
        number = 0
        while path in self.by_path:
            number += 1
            path = f"{stem}_{number}"
        return path


def layer_type(layer: Any) -> str:
    """The class name, or that of a known final activation, such as "ReLU", as in PyTorch."""
    if hasattr(layer, "cell"):  # a recurrent layer's activation is not its last operation
        return type(layer).__name__
    activation = getattr(getattr(layer, "activation", None), "__name__", "")
    return _ACTIVATIONS.get(activation, type(layer).__name__)
