"""Which weights a fault can't have stopped, for the rules that explain still weights."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence

import numpy as np

from smdebug_stream import Step

from ._digests import by_tensor

LAST_PART = re.compile(r"[./_][^./_]*$")
"""What a weight's name adds to its layer's: `.weight`, `/kernel` or `_bias`."""


def unheld_weights(step: Step) -> list[str]:
    """No optimizer holds these, so they would stand still whatever else went wrong."""
    weights = by_tensor(step).select("weights/*")
    return list(weights.names[weights.has("optimized", False).any(axis=0)])


def beyond_dead_layers(step: Step, dead: Sequence[str], zero_share: float) -> list[str]:
    """The weights and gradients that layers with no output leave alone.

    A dead layer starves all layers before it of gradients, and those after it of inputs. The
    second ends at a layer with weights whose own output is alive, as a bias makes it.
    """
    outputs = step.select("outputs/*")
    is_dead = np.isin(outputs.names, dead)
    holders = np.flatnonzero(outputs.present[:, is_dead].all(axis=1))
    if not is_dead.any() or not len(holders):  # in a pipeline, no one rank may know their order
        return []
    row = holders[0]
    layers = [name.removeprefix("outputs/").partition(":")[0] for name in outputs.names]
    known = set(layers)
    owners = {
        name: _layer_of(name, known) for name in step.select("weights/*", "gradients/*").names
    }
    has_weights = set(owners.values())

    order = outputs.order[row]
    is_alive = outputs.zero_count[row] < zero_share * outputs.count[row]
    recovers = (order > order[is_dead].max()) & is_alive
    recovers &= np.array([layer in has_weights for layer in layers])
    if not recovers.any():
        return []
    spared = {layers[column] for column in np.flatnonzero(order > order[recovers].min())}
    return [name for name, layer in owners.items() if layer in spared]


def _layer_of(tensor: str, layers: Container[str]) -> str | None:
    """The innermost layer whose name begins the tensor's."""
    path = tensor.partition("/")[2]
    while last := LAST_PART.search(path):
        path = path[: last.start()]
        if path in layers:
            return path
    return None
