"""smdebug's `Trial` and `Tensor`, through which scripts read what a hook's collections saved."""

from __future__ import annotations

import contextlib
import difflib
import re
import time
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

import numpy as np

from ..events.rows import Array
from .config.collection import Collection, patterns
from .config.reductions import ABSOLUTE, NORMS, REDUCTIONS, checked, reduce
from .exceptions import (
    InvalidWorker,
    NoMoreData,
    ShapeUnavailableForStep,
    SMDebugValueError,
    StepNotYetAvailable,
    StepUnavailable,
    TensorUnavailable,
    TensorUnavailableForStep,
)
from .modes import ModeKeys
from .saving.index import Index, SavedStep, SavedTensor, unpack

GLOBAL = ModeKeys.GLOBAL
POLL_SECONDS = 0.25
StepRange = tuple[int | None, int | None]
"""The first global step to read, and the one to stop before."""


class StepState(Enum):
    """Whether a step has been saved, never will be, or still may be."""

    UNAVAILABLE = 0
    AVAILABLE = 1
    NOT_YET_AVAILABLE = 2


class Trial:
    """Reads the tensors that a job's hooks saved. Steps are global unless a mode is given.

    A run that is still growing is read again at each call, except inside `no_refresh`. A subclass
    says where the data comes from, in `refresh_data` and `_load`.
    """

    def __init__(self, name: str, path: str = "", range_steps: StepRange | None = None) -> None:
        self.name = name
        self.path = path
        self.range_steps = range_steps
        self.dynamic_refresh = True
        self._index = Index()

    @property
    def num_workers(self) -> int:
        return self._index.workers

    @property
    def loaded_all_steps(self) -> bool:
        return self._index.ended

    @property
    def last_complete_step(self) -> int:
        return max(filter(self._index.settled, self._index.steps), default=-1)

    def refresh_data(self) -> None:
        """Read what has been stored since."""

    def maybe_refresh(self, name: str | None = None) -> None:
        if self.dynamic_refresh and not self._index.ended:
            self.refresh_data()

    def refresh_tensor(self, tname: str, steps: Any = None) -> None:
        self.refresh_data()

    def tensor_names(
        self,
        show_prefixed_tensors: bool = False,
        *,
        step: int | None = None,
        mode: ModeKeys = GLOBAL,
        regex: str | Iterable[str] | None = None,
        collection: str | Collection | None = None,
    ) -> list[str]:
        if regex is not None and collection is not None:
            raise SMDebugValueError("give regex or collection, not both")
        self.maybe_refresh()
        if step is None:
            names = self._index.names_in(mode)
        else:
            saved = self._find(step, mode)
            names = list(saved.tensors) if saved else []
        if regex is not None:
            wanted = patterns(regex)
            names = [name for name in names if any(re.search(each, name) for each in wanted)]
        if collection is not None:
            if not isinstance(collection, Collection):
                collection = self.collection(collection)
            names = [name for name in names if name in collection]
        return sorted(names)

    def has_tensor(self, tname: str) -> bool:
        if not self._index.steps_of.get(tname):
            self.maybe_refresh()
        return bool(self._index.steps_of.get(tname))

    def tensor(self, tname: str) -> Tensor:
        if not self.has_tensor(tname):
            near = difflib.get_close_matches(tname, self._index.steps_of, n=1)
            raise TensorUnavailable(tname, f"; did you mean {near[0]!r}?" if near else "")
        return Tensor(tname, self)

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        self.maybe_refresh()
        scheduled = [number for number, step in self._index.steps.items() if step.scheduled]
        return self._index.in_mode(scheduled, mode, show_incomplete_steps)

    def modes(self) -> list[ModeKeys]:
        self.maybe_refresh()
        return [mode for mode in self._index.by_mode if mode != GLOBAL]

    def workers(self) -> list[str]:
        self.maybe_refresh()
        return [name for _, name in sorted(self._index.worker_names.items())]

    def collections(self) -> dict[str, Collection]:
        return {name: self.collection(name) for name in list(self._index.collections)}

    def collection(self, coll_name: str) -> Collection:
        """The collection of this name, made if need be. `tensor_names` are those saved so far."""
        self.maybe_refresh()
        found = self._index.collections.setdefault(coll_name, Collection(coll_name))
        found.tensor_names |= {name for name in self._index.steps_of if name in found}
        return found

    def mode_modestep(self, global_step: int) -> tuple[ModeKeys, int] | tuple[None, None]:
        if global_step not in self._index.steps:
            self.maybe_refresh()
        step = self._index.steps.get(global_step)
        return (step.mode, step.mode_step) if step else (None, None)

    def mode(self, global_step: int) -> ModeKeys | None:
        return self.mode_modestep(global_step)[0]

    def mode_step(self, global_step: int) -> int | None:
        return self.mode_modestep(global_step)[1]

    def global_step(self, mode: ModeKeys, mode_step: int) -> int | None:
        if self._index.global_step(mode, mode_step) is None:
            self.maybe_refresh()
        return self._index.global_step(mode, mode_step)

    def has_passed_step(self, step: int, mode: ModeKeys = GLOBAL) -> StepState:
        """Tell a step's state. UNAVAILABLE: the job passed it, or ended, without saving it."""
        if not self._is_settled(step, mode):
            self.maybe_refresh()
        if self._find(step, mode):
            whole = self._is_settled(step, mode)
            return StepState.AVAILABLE if whole else StepState.NOT_YET_AVAILABLE
        passed = self._index.ended or step <= self._index.last_step(mode, incomplete=False)
        return StepState.UNAVAILABLE if passed else StepState.NOT_YET_AVAILABLE

    def wait_for_steps(self, required_steps: Iterable[int], mode: ModeKeys = GLOBAL) -> None:
        """Wait for steps. Raises `StepUnavailable` if one is skipped, `NoMoreData` at the end."""
        for step in required_steps:
            with refresh(self):
                while (state := self.has_passed_step(step, mode)) == StepState.NOT_YET_AVAILABLE:
                    self._wait(step, mode)
            if state == StepState.UNAVAILABLE:
                last = self._index.last_step(mode, incomplete=True)
                if step > last:
                    raise NoMoreData(step, mode, last)
                raise StepUnavailable(step, mode)

    def inputs(self, step: int, mode: ModeKeys = GLOBAL) -> list[Array]:
        return self._numbered("inputs", step, mode)

    def labels(self, step: int, mode: ModeKeys = GLOBAL) -> list[Array]:
        return self._numbered("labels", step, mode)

    def predictions(self, step: int, mode: ModeKeys = GLOBAL) -> list[Array]:
        return self._numbered("predictions", step, mode)

    def _numbered(self, stem: str, step: int, mode: ModeKeys) -> list[Array]:
        """The values of `stem`, or of `stem_0`, `stem_1` and so on."""
        names = self.tensor_names(step=step, mode=mode, regex=rf"^{stem}(_\d+)?$")
        names.sort(key=lambda name: (len(name), name))  # so that _10 comes after _9
        return [self.tensor(name).value(step, mode) for name in names]

    def _find(self, step: int, mode: ModeKeys) -> SavedStep | None:
        number = self._index.global_step(mode, step)
        return None if number is None else self._index.steps.get(number)

    def _is_settled(self, step: int, mode: ModeKeys) -> bool:
        number = self._index.global_step(mode, step)
        return number is not None and self._index.settled(number)

    def _step(self, step: int, mode: ModeKeys) -> SavedStep:
        """Get a step's index entry, or raise an error that says whether it may still come."""
        state = self.has_passed_step(step, mode)
        if saved := self._find(step, mode):
            return saved
        if state == StepState.UNAVAILABLE:
            raise StepUnavailable(step, mode)
        raise StepNotYetAvailable(step, mode)

    def _wait(self, step: int, mode: ModeKeys) -> None:
        time.sleep(POLL_SECONDS)

    def _load(self, item: SavedTensor) -> Array | None:
        """A tensor that is stored apart from the index, if it is there."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<Trial {self.name} at {self.path}>"


@contextlib.contextmanager
def _refreshing(trials: Trial | Iterable[Trial], on: bool) -> Iterator[Any]:
    listed = [trials] if isinstance(trials, Trial) else trials
    before = {trial: trial.dynamic_refresh for trial in listed}
    try:
        for trial in before:
            trial.dynamic_refresh = on
        yield trials
    finally:
        for trial, was in before.items():
            trial.dynamic_refresh = was


def refresh(trials: Trial | Iterable[Trial]) -> contextlib.AbstractContextManager[Any]:
    """Inside this `with` block, each call reads what has been stored since."""
    return _refreshing(trials, True)


def no_refresh(trials: Trial | Iterable[Trial]) -> contextlib.AbstractContextManager[Any]:
    """Inside this `with` block, the trials stay as they are."""
    return _refreshing(trials, False)


class Tensor:
    """One saved tensor's values over its steps and workers.

    Where no worker is named, the lowest rank that saved the step is meant.
    """

    def __init__(self, name: str, trial: Trial) -> None:
        self.name = name
        self.trial = trial

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        self.trial.maybe_refresh()
        index = self.trial._index
        return index.in_mode(index.steps_of.get(self.name, ()), mode, show_incomplete_steps)

    def prev_steps(self, step: int, n: int | None = None, mode: ModeKeys = GLOBAL) -> list[int]:
        """The last `n` saved steps, up to and including `step`."""
        earlier = [number for number in self.steps(mode) if number <= step]
        return earlier[-n:] if n else earlier

    def workers(self, step_num: int, mode: ModeKeys = GLOBAL) -> list[str]:
        ranks = sorted(self._by_rank(step_num, mode))
        return [self.trial._index.worker_names[rank] for rank in ranks]

    def value(self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None) -> Array:
        """The tensor's value at a step. As in smdebug, a single number is an array of one."""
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
        """The saved reductions, by name and by whether they are of absolute values."""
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
        """A reduction as it was saved, or else computed from the saved tensor."""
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
