"""SageMaker Debugger's two ways to choose tensors: by collection, and by regular expression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from smdebug_stream import Need, Stats, Step

from ._built_in import BuiltIn
from ._digests import by_tensor

SMDEBUG_COLLECTIONS = {
    "weights": Need("weights/*", regex="^weights/(?!.*bias)"),
    "biases": Need("weights/*", regex="bias"),
    "layers": Need("outputs/*"),
    "metrics": Need("scalars/*"),
    "optimizer_variables": Need("optimizer/*"),
    "all": Need("*"),
}
SAMPLE = 4096
"""Values of each tensor, for the rules that look at a distribution or at changes."""
MAX_MASKS = 4
"""Sets of names whose choice is remembered. Each mode of a job may have its own."""


def chosen(stats: Stats, needs: Sequence[Need]) -> np.ndarray:
    """A mask over the tensors."""
    layer_types = [stats.info(name).module_type for name in stats.names]
    mask = [
        any(need.covers(name, layer_type) for need in needs)
        for name, layer_type in zip(stats.names, layer_types, strict=True)
    ]
    return np.array(mask, bool)


def is_chosen(step: Step, name: str, need: Need) -> bool:
    step = by_tensor(step)
    return name in step and need.covers(name, step.stats.info(name).module_type)


def by_regex(pattern: str, regexes: str, **more: Any) -> Need:
    """AWS separates its expressions with commas."""
    return Need(pattern, regex="|".join(part.strip() for part in regexes.split(",")), **more)


@dataclass(kw_only=True)
class Selecting(BuiltIn):
    collection_names: str = ""
    """Collections to check, separated by commas: ours or smdebug's."""
    tensor_regex: str = ""
    """Expressions, separated by commas, that are searched for in our names and in smdebug's."""

    def __post_init__(self) -> None:
        self._masks: dict[tuple[str, ...], np.ndarray] = {}
        self._selectors = [by_regex("*", self.tensor_regex)] if self.tensor_regex else []
        for name in map(str.strip, self.collection_names.split(",")):
            if name:
                self._selectors.append(SMDEBUG_COLLECTIONS.get(name) or Need(f"{name}/*"))

    def selected(self, step: Step, *default: str) -> Stats:
        """The tensors that are chosen, or with no choice those that match `default`."""
        step = by_tensor(step)
        if not self._selectors:
            return step.select(*default)
        names = tuple(step.names)
        if names not in self._masks:
            if len(self._masks) == MAX_MASKS:
                del self._masks[next(iter(self._masks))]
            self._masks[names] = chosen(step.stats, self._selectors)
        return step.select(*step.names[self._masks[names]])
