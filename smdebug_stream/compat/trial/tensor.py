"""One saved tensor, over its steps and workers."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from ...events.rows import Array
from ..config.reductions import ABSOLUTE, NORMS, REDUCTIONS, checked, reduce
from ..exceptions import InvalidWorker, ShapeUnavailableForStep, TensorUnavailableForStep
from ..modes import ModeKeys
from ..saving.index import Index, SavedStep, SavedTensor, unpack

GLOBAL = ModeKeys.GLOBAL


class TensorSource(Protocol):
    """What a tensor needs of its trial."""

    name: str
    path: str
    _index: Index

    def maybe_refresh(self, name: str | None = None) -> None: ...

    def _step(self, step: int, mode: ModeKeys) -> SavedStep: ...

    def _load(self, item: SavedTensor) -> Array | None: ...


class Tensor:
    """Where no worker is named, the lowest that saved the step is meant."""

    def __init__(self, name: str, trial: TensorSource) -> None:
        self.name = name
        self.trial = trial

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        self.trial.maybe_refresh()
        index = self.trial._index
        return index.in_mode(index.steps_of.get(self.name, ()), mode, show_incomplete_steps)

    def prev_steps(self, step: int, n: int | None = None, mode: ModeKeys = GLOBAL) -> list[int]:
        """The last `n` up to and including `step`."""
        earlier = [number for number in self.steps(mode) if number <= step]
        return earlier[-n:] if n else earlier

    def workers(self, step_num: int, mode: ModeKeys = GLOBAL) -> list[str]:
        ranks = sorted(self._by_rank(step_num, mode))
        return [self.trial._index.worker_names[rank] for rank in ranks]

    def value(self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None) -> Array:
        """As in smdebug, a single number comes as an array of one."""
        item = self._item(step_num, mode, worker)
        value = None
        if "value" in item.saved:
            value = unpack(item.saved["value"])
        elif "stored" in item.saved:
            value = self.trial._load(item)
        if value is None:
            raise TensorUnavailableForStep(self.name, step_num, mode, "reductions" in item.saved)
        return np.atleast_1d(value)

    def values(self, mode: ModeKeys = GLOBAL, worker: str | None = None) -> dict[int, Array]:
        return {step: self.value(step, mode, worker) for step in self.steps(mode)}

    def shape(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> tuple[int, ...]:
        saved = self._item(step_num, mode, worker).saved
        if "shape" not in saved:
            raise ShapeUnavailableForStep(self.name, step_num, mode)
        return tuple(saved["shape"])

    def reduction_values(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> dict[tuple[str, bool], float]:
        """Those that were saved, by name and by whether they are of absolute values."""
        saved = self._item(step_num, mode, worker).saved.get("reductions", {})
        return {
            (operation.removeprefix(ABSOLUTE), operation.startswith(ABSOLUTE)): float(value)
            for operation, value in saved.items()
        }

    def reduction_value(
        self,
        step_num: int,
        reduction_name: str,
        mode: ModeKeys = GLOBAL,
        worker: str | None = None,
        abs: bool = False,
    ) -> float:
        """The saved one, or else one that is computed from the saved tensor."""
        checked([reduction_name], REDUCTIONS + NORMS, "reductions")
        saved = self.reduction_values(step_num, mode, worker)
        if (reduction_name, abs) in saved:
            return saved[reduction_name, abs]
        operation = ABSOLUTE + reduction_name if abs else reduction_name
        return reduce(self.value(step_num, mode, worker), operation)

    def _by_rank(self, step: int, mode: ModeKeys) -> dict[int, SavedTensor]:
        items = self.trial._step(step, mode).tensors.get(self.name)
        if not items:
            raise TensorUnavailableForStep(self.name, step, mode)
        return items

    def _item(self, step: int, mode: ModeKeys, worker: str | None) -> SavedTensor:
        items = self._by_rank(step, mode)
        names = self.trial._index.worker_names
        ranks = [rank for rank in items if worker is None or names[rank] == worker]
        if not ranks:
            raise InvalidWorker(str(worker))
        return items[min(ranks)]

    def __repr__(self) -> str:
        return f"<Tensor {self.name}>"
