"""Notes which items of its dataset each training step was given, as evidence for an alert.

A loader's workers are given indices long before their batch is *drawn*, and a script may draw a
batch a step before it trains on it. Where it isn't certain which batches a step took, that step
gets no indices.
"""

from __future__ import annotations

import traceback
import weakref
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any

import numpy as np
import torch

from ...events.tensors import DATASET_INDICES
from ...rank.step.block import Block, held

MAX_BATCHES = 1024
"""That are remembered in each queue."""


class PassIndices:
    """The indices of one run through a loader."""

    def __init__(self) -> None:
        self.is_certain = True
        self.has_trained = False
        self.thread = 0
        """The one that drew the last batch."""
        self._chosen: deque[Any] = deque(maxlen=MAX_BATCHES)
        self._drawn: deque[Any] = deque(maxlen=MAX_BATCHES)
        self._accelerate = _accelerates_loader()

    def choose(self, indices: Any) -> None:
        self._chosen.append(_copy_of(indices))

    def draw(self, iterator: Any) -> None:
        with_workers = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        self.is_certain &= getattr(iterator, "_in_order", True) and len(self._chosen) > with_workers
        self.thread = get_ident()
        if self.is_certain:
            self._drawn.append(self._chosen[-1 - with_workers])
        while len(self._chosen) > with_workers:
            self._chosen.popleft()

    def take(self) -> list[Any]:
        """The batches that the script has been given since the last call."""
        self.is_certain &= self.thread == get_ident()
        is_one_ahead = not getattr(self._accelerate(), "end_of_dataloader", True)
        return [self._drawn.popleft() for _ in range(len(self._drawn) - is_one_ahead)]


class StepIndices:
    """Collects the batches of the training step that is under way."""

    def __init__(self) -> None:
        self._batches: dict[PassIndices, list[Any]] = {}

    def take_from(self, source: PassIndices) -> None:
        if batches := source.take():
            self._batches.setdefault(source, []).extend(batches)

    def add_to(self, block: Block) -> None:
        """As it ends. Several batches are its own only if they add up to its samples."""
        if block.mode != "train" or not self._batches:
            return
        taken, self._batches = self._batches, {}
        for source, batches in taken.items():
            adds_up = len(batches) == 1 or sum(map(len, batches)) == block.samples
            source.is_certain &= adds_up or source.has_trained  # else it may be read ahead
            source.has_trained = True
        if len(taken) == 1 and source.is_certain and adds_up and all(map(len, batches)):
            block.batch_copy[DATASET_INDICES] = held(np.concatenate(batches, dtype=np.int64))


def _copy_of(indices: Any) -> Any:
    """A batch's indices, or none if they are not whole numbers: other keys may be private."""
    if isinstance(indices, np.ndarray) or (torch.is_tensor(indices) and indices.is_cpu):
        indices = indices.tolist()
    listed = indices if isinstance(indices, list) else [indices]
    if all(issubclass(kind, int | np.integer) for kind in set(map(type, listed))):
        copy = np.array(listed)
        if np.can_cast(copy.dtype, np.int64):
            return copy
    return ()


def _accelerates_loader() -> Callable[[], Any]:
    """A weak reference to the loader of Accelerate's that is drawing. It stays a batch ahead."""
    for frame, _ in traceback.walk_stack(None):
        is_theirs = frame.f_globals.get("__name__") == "accelerate.data_loader"
        if is_theirs and hasattr(loader := frame.f_locals.get("self"), "end_of_dataloader"):
            return weakref.ref(loader)
    return lambda: None
