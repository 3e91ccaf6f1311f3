"""An `Item` is a tensor to record, with all that is known of it before it has a value."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from . import context

SCALE = "scale"
"""The name of an item that holds the loss scale."""
MAX_LEAVES = 32
"""Of one list or dict of tensors, so many are recorded."""
MAX_DEPTH = 4
"""Lists and dicts are followed so deep."""
MAX_DENSIFIED = 1 << 22
"""The sparse gradient of a variable with more elements is measured without being made dense.
It can't then be saved in full."""


class Origin(NamedTuple):
    """What a value is to the job, for the tap. The adapter's docstring lists the roles."""

    role: str
    name: str = ""
    position: int | None = None
    """Which it is, if there are several: of a model's inputs, say."""
    in_keras: bool = False
    """Whether it comes from Keras's own loop, such as `fit`."""


@dataclass
class Item:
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
    if context.is_here(value):
        yield suffix, value
    elif isinstance(value, Mapping | tuple | list) and depth < MAX_DEPTH:
        members = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, member in itertools.islice(members, MAX_LEAVES):
            yield from leaves(member, f"{suffix}:{key}", depth + 1)


def items_in(value: Any, stem: str, *origins: Origin, **info: Any) -> list[Item]:
    """One for each tensor in a structure. With no stem, they are only for the tap."""
    found = list(leaves(value))
    items = []
    for position, (suffix, tensor) in enumerate(found):
        own = origins
        if len(found) > 1:
            own = tuple(origin._replace(position=position) for origin in origins)
        items.append(Item(stem + suffix if stem else "", tensor, own, info))
    return items


def input_items(arguments: Any, *origins: Origin) -> list[Item]:
    """From a list or a dict of arguments: "inputs/0", "inputs/mask" and so on."""
    items = items_in(arguments, "inputs", *origins)
    for item in items:
        item.name = item.name.replace(":", "/", 1)
    if items:
        items[0].counts_samples = True
    return items


def gradient_item(name: str, gradient: Any, variable: Any, **fields: Any) -> Item:
    if not isinstance(gradient, tf.IndexedSlices):
        return Item(name, tf.convert_to_tensor(gradient), **fields)
    # A sparse gradient may list a row several times, and means their sum.
    shape = tuple(variable.shape)
    if math.prod(shape) <= MAX_DENSIFIED:
        dense = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, shape[0])
        return Item(name, dense, **fields)
    rows, places = tf.unique(gradient.indices)
    stored = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
    return Item(name, stored, whole_shape=shape, **fields)
