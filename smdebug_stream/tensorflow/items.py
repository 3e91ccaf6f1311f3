"""Lists the tensors to record, called *items*, and holds a forward pass's until it trains."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..rank.step.phases import Timestamp
from . import context

SCALE = "scale"
"""The name of an item that holds the loss scale."""
MAX_LEAVES = 32
"""The most members of one list or dict that are recorded."""
MAX_DEPTH = 4
"""How deep nested lists and dicts are followed."""
MAX_DENSIFIED = 1 << 22
"""The sparse gradient of a variable with more elements is measured without being made dense.
It can't then be saved in full."""
MAX_CALLS = 16
"""The model calls kept for one pass. Past it, each call takes the place of the last."""


class Origin(NamedTuple):
    """A tensor's role in the job, such as "weight", for the tap. `adapter.py` lists the roles."""

    role: str
    name: str = ""
    position: int | None = None
    """Its index if there are several, as among a model's inputs."""
    in_keras: bool = False
    """Whether it comes from Keras's own loop, such as `fit`."""


@dataclass
class NamedTensor:
    """A tensor to record, with its name and all else that is known before it has a value."""

    name: str
    """Such as "outputs/head". It is empty if the item is only for the tap."""
    tensor: Any
    origins: tuple[Origin, ...] = ()
    """It is offered to the tap as each of these."""
    info: dict[str, Any] = field(default_factory=dict)
    """Fields of its `TensorInfo`."""
    replicated: bool = False
    """Whether it must be equal on the ranks that train replicas."""
    counts_samples: bool = False
    """Whether its first dimension is the size of the batch."""
    whole_shape: tuple[int, ...] | None = None
    """Set if `tensor` holds only the rows that a sparse tensor stores."""

    @property
    def collection(self) -> str:
        return self.name.partition("/")[0]


def leaves(value: Any, suffix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The tensors in a structure, each with a suffix such as ":0" or ":logits"."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and tf.executing_eagerly():
        value = tf.constant(value)
    if context.is_in_current_graph(value):
        yield suffix, value
    elif isinstance(value, Mapping | tuple | list) and depth < MAX_DEPTH:
        members = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, member in itertools.islice(members, MAX_LEAVES):
            yield from leaves(member, f"{suffix}:{key}", depth + 1)


def items_in(value: Any, stem: str, *origins: Origin, **info: Any) -> list[NamedTensor]:
    """Make an item of each tensor in a structure. With no stem, they are only for the tap."""
    found = list(leaves(value))
    items = []
    for position, (suffix, tensor) in enumerate(found):
        own = origins
        if len(found) > 1:
            own = tuple(origin._replace(position=position) for origin in origins)
        items.append(NamedTensor(stem + suffix if stem else "", tensor, own, info))
    return items


def input_items(arguments: Any, *origins: Origin) -> list[NamedTensor]:
    """Make items of a list or a dict of arguments: "inputs/0", "inputs/mask" and so on."""
    items = items_in(arguments, "inputs", *origins)
    for item in items:
        item.name = item.name.replace(":", "/", 1)
    if items:
        items[0].counts_samples = True
    return items


def gradient_item(name: str, gradient: Any, variable: Any, **fields: Any) -> NamedTensor:
    if not isinstance(gradient, tf.IndexedSlices):
        return NamedTensor(name, tf.convert_to_tensor(gradient), **fields)
    # A sparse gradient may list a row several times, and means their sum.
    shape = tuple(variable.shape)
    if math.prod(shape) <= MAX_DENSIFIED:
        dense = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, shape[0])
        return NamedTensor(name, dense, **fields)
    rows, places = tf.unique(gradient.indices)
    stored = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    return NamedTensor(name, stored, whole_shape=shape, **fields)


@dataclass
class TapedPass:
    """The tensors of one replica's forward pass, held until a gradient shows that the pass trains.

    Waiting for the gradient keeps our ops out of graphs that only infer. A pass goes:

        empty ── a model is called under a tape ──▶ held, and more models may add to it
        held ── a gradient of trainable variables ──▶ empty, and its tensors are recorded
        held ── any other gradient, a new tape or an update ──▶ empty, and its tensors are dropped
    """

    calls: list[list[NamedTensor]] = field(default_factory=list)
    """The inputs and outputs of each model that was called."""
    began: Timestamp | None = None
    """When the first of them was called, if that was eagerly."""
    scale: Any = None
    """The loss scale, from when it is applied until the gradient is there."""
    weights_sent: set[str] = field(default_factory=set)
    """The paths of the variables that have been recorded since the last update."""

    def add_call(self, items: list[NamedTensor]) -> None:
        del self.calls[MAX_CALLS - 1 :]
        self.calls.append(items)

    def forget_forward(self) -> None:
        self.calls = []
        self.began = None
