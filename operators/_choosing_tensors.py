"""Selects tensors as SageMaker Debugger's rules do: by collection, or by regular expression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smdebug_stream import Need, Stats, Step

from ._built_in import BuiltIn
from ._rotation import period_of
from ._steps import merged_view

SMDEBUG_COLLECTIONS = {
    "weights": Need("weights/*", regex="^weights/(?!.*bias)"),
    "biases": Need("weights/*", regex="bias"),
    "layers": Need("outputs/*"),
    "metrics": Need("scalars/*"),
    "optimizer_variables": Need("optimizer/*"),
    "all": Need("*"),
}
SAMPLE = 4096
"""How many values of each tensor the ranks send to the rules that compare values over time."""
IMAGE_DIMENSIONS = 4
MAX_MASKS = 256
"""How many sets of tensor names have their selection cached. Each turn of a rotation is one."""


def chosen(stats: Stats, needs: Sequence[Need]) -> np.ndarray:
    """A boolean mask of the tensors that any of `needs` covers."""
    layer_types = [stats.info(name).module_type for name in stats.names]
    mask = [
        any(need.covers(name, layer_type) for need in needs)
        for name, layer_type in zip(stats.names, layer_types, strict=True)
    ]
    return np.array(mask, bool)


def is_chosen(step: Step, name: str, need: Need) -> bool:
    step = merged_view(step)
    return name in step and need.covers(name, step.stats.info(name).module_type)


def by_regex(pattern: str, regexes: str, **more: Any) -> Need:
    """A `Need` from SageMaker's comma-separated list of regular expressions."""
    return Need(pattern, regex="|".join(part.strip() for part in regexes.split(",")), **more)


@dataclass(kw_only=True)
class TensorSelectingRule(BuiltIn):
    """The base class of rules that take SageMaker's `collection_names` and `tensor_regex`."""

    collection_names: str = ""
    """Collections to check, separated by commas: ours or smdebug's."""
    tensor_regex: str = ""
    """Expressions, separated by commas, that are searched for in our names and in smdebug's."""

    faulty: dict[str, list[str]] = field(default_factory=dict, init=False)
    """By an alert's key, the tensors that had the fault when they were last read."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._masks: dict[tuple[str, ...], np.ndarray] = {}
        self._selectors = [by_regex("*", self.tensor_regex)] if self.tensor_regex else []
        for name in map(str.strip, self.collection_names.split(",")):
            if name:
                self._selectors.append(SMDEBUG_COLLECTIONS.get(name) or Need(f"{name}/*"))

    def await_unread(self, step: Step, key: str, found: np.ndarray | list[str]) -> None:
        """Note the tensors that have the fault. While an earlier one is unread, it is not over."""
        read = merged_view(step)
        unread = [
            name
            for name in self.faulty.get(key, ())
            if name not in read and period_of(step, name.partition("/")[0]) > 1
        ]
        self.faulty[key] = [*unread, *found]
        if unread and not len(found):
            self.abstain("")

    def selected(self, step: Step, *default: str) -> Stats:
        """The tensors that are chosen, or with no choice those that match `default`."""
        step = merged_view(step)
        if not self._selectors:
            return step.select(*default)
        names = tuple(step.names)
        if names not in self._masks:
            if len(self._masks) == MAX_MASKS:
                del self._masks[next(iter(self._masks))]
            self._masks[names] = chosen(step.stats, self._selectors)
        return step.select(*step.names[self._masks[names]])
