"""Records how a job uses its DataLoaders: the shuffling order, and each step's dataset indices.

A *pass* is one run through a loader. A batch is *drawn* when the script gets it, and then either a
training step takes it, or it was an evaluation's. Once training has taken a few batches of a pass,
a "loader" event describes the pass.

The indices are evidence for an alert. A loader's workers get them long before their batch is drawn,
and a script may draw a batch a step before it trains on it. Where it isn't certain which batches a
step took, that step gets no indices.
"""

from __future__ import annotations

import itertools
import traceback
import weakref
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from numbers import Integral
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ...events.tensors import DATASET_INDICES
from ...rank.recorder import Recorder
from ...rank.step.block import StepBlock, wrap_array
from .workers import WorkerRounds

SAMPLES_IN_AN_ORDER = 16
"""A checksum of this many first indices identifies the order of a pass."""
BATCHES_OF_TRAINING = 3
"""A pass is reported after this many, since a script may only peek at a batch or two."""
DATASETS_REMEMBERED = 16
MAX_SAMPLER_DEPTH = 4
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
MAX_BATCHES = 1024
"""How many batches' indices each queue remembers."""


class LoaderEpoch:
    """One pass through a DataLoader. It queues each batch's indices until a step takes them."""

    def __init__(
        self, token: int, length: int | None, description: dict[str, Any], workers: int = 0
    ) -> None:
        self.token = token
        """The id of the sampler's iterator. A loader with persistent workers reuses its own."""
        self.length = length
        self.description = description
        self.first_samples: list[Any] = []
        self.drawn = 0
        self.trained_on = 0
        self.is_reported = False
        self.is_certain = True
        """Whether it is known which indices belong to which batch."""
        self.has_trained = False
        self.rounds = WorkerRounds(workers)
        self._thread = 0
        """The thread that drew the last batch."""
        self._chosen: deque[Any] = deque(maxlen=MAX_BATCHES)
        self._untaken: deque[Any] = deque(maxlen=MAX_BATCHES)
        self._accelerate = _accelerates_loader()

    def choose(self, indices: Any) -> None:
        self._chosen.append(_copy_of(indices))
        if missing := SAMPLES_IN_AN_ORDER - len(self.first_samples):
            self.first_samples += indices[:missing] if isinstance(indices, list) else [indices]

    def draw(self, iterator: Any, batch: Any) -> None:
        with_workers = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        self.is_certain &= getattr(iterator, "_in_order", True) and len(self._chosen) > with_workers
        self._thread = get_ident()
        self.drawn += 1
        if self.is_certain:
            self._untaken.append(self._chosen[-1 - with_workers])
            if self.rounds.is_undecided:
                self.rounds.add(batch, self._untaken[-1])
        while len(self._chosen) > with_workers:
            self._chosen.popleft()

    def take(self) -> list[Any]:
        """The batches that the script has been given since the last call."""
        self.is_certain &= self._thread == get_ident()
        is_one_ahead = not getattr(self._accelerate(), "end_of_dataloader", True)
        return [self._untaken.popleft() for _ in range(len(self._untaken) - is_one_ahead)]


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


class Loaders:
    """Handles the DataLoader hooks, and assigns each batch that is drawn to a step."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._passes = weakref.WeakKeyDictionary[Any, LoaderEpoch]()
        """By the loader's iterator."""
        self._drawn = Counter[LoaderEpoch]()
        """The batches that no step has taken."""
        self._have_been_evaluated = False
        self._datasets: deque[tuple[Callable[[], Any], int]] = deque(maxlen=DATASETS_REMEMBERED)
        self._numbers = itertools.count()
        self._latest: list[LoaderEpoch] = []
        """The passes that last drew for a training step. One may still hold a batch back."""
        self._taken: dict[LoaderEpoch, list[Any]] = {}
        """The indices of each batch that the open training step has taken."""
        recorder.before_publish.append(self._attach_indices)

    def on_indices(self, indices: Any, iterator: Any) -> None:
        """A sampler has chosen a batch, which may be drawn much later."""
        current = self._passes.get(iterator)
        if current is None or current.token != id(iterator._sampler_iter):
            current = self._passes[iterator] = self._begin_pass(iterator)
        current.choose(indices)

    def on_batch(self, batch: Any, iterator: Any) -> None:
        if current := self._passes.get(iterator):
            if self._have_been_evaluated or len(self._drawn) > DATASETS_REMEMBERED:
                self._have_been_evaluated = False
                self._drawn.clear()
            current.draw(iterator, batch)
            self._drawn[current] += 1

    def evaluation_begins(self) -> None:
        """Drop the batches at the next draw. Not now: this may be a teacher, before its student."""
        self._have_been_evaluated = True

    def training_begins(self, block: StepBlock) -> None:
        """A training step's forward or backward pass begins, and takes the batches drawn so far."""
        self._have_been_evaluated = False
        self._latest = list(self._drawn) or self._latest
        for each in self._latest:
            if indices := each.take():
                self._taken.setdefault(each, []).extend(indices)
        while self._drawn:
            taken, batches = self._drawn.popitem()
            taken.trained_on += batches
            block.signals["batches"] = block.signals.get("batches", 0) + batches
            if taken.rounds.repeating:
                block.signals["repeating_workers"] = taken.rounds.repeating
            if taken.length is not None:
                block.signals["batches_left"] = max(taken.length - taken.drawn, 0)
            has_order = len(taken.first_samples) == SAMPLES_IN_AN_ORDER
            if not taken.is_reported and has_order and taken.trained_on >= BATCHES_OF_TRAINING:
                taken.is_reported = True
                order = _order_of(taken.first_samples)
                self._recorder.emit("loader", taken.description | {"order": order})

    def latest_indices(self) -> list[int]:
        """The dataset's indices of the open training step's latest batch, if they are certain."""
        if len(self._taken) != 1:
            return []
        [(source, batches)] = self._taken.items()
        may_read_ahead = len(batches) > 1 and not source.has_trained
        return list(map(int, batches[-1])) if source.is_certain and not may_read_ahead else []

    def _attach_indices(self, block: StepBlock) -> None:
        """Attach the indices to a step that ends. Several batches must add up to its samples."""
        if block.mode != "train" or not self._taken:
            return
        taken, self._taken = self._taken, {}
        for source, batches in taken.items():
            adds_up = len(batches) == 1 or sum(map(len, batches)) == block.samples
            source.is_certain &= adds_up or source.has_trained  # else it may be read ahead
            source.has_trained = True
        if len(taken) == 1 and source.is_certain and adds_up and all(map(len, batches)):
            block.batch_copy[DATASET_INDICES] = wrap_array(np.concatenate(batches, dtype=np.int64))

    def _begin_pass(self, iterator: Any) -> LoaderEpoch:
        samplers = list(_with_inner(iterator._index_sampler))
        description: dict[str, Any] = {
            "dataset": self._number_of(iterator._dataset),
            "shuffles": any(map(_shuffles, samplers)),
        }
        last = samplers[-1]
        if getattr(type(last), "__iter__", None) is data.DistributedSampler.__iter__:
            settings = last.seed, last.epoch, last.rank, last.num_replicas
            names = "seed", "epoch", "shard", "shards"
            description |= zip(names, map(int, settings), strict=True)
        # Another sampler may find its length by sampling, which would change the job's numbers.
        is_plain = all(type(each).__module__.startswith(data.__name__) for each in samplers)
        has_length = is_plain and hasattr(last, "__len__")
        length = len(samplers[0]) if has_length else None
        return LoaderEpoch(id(iterator._sampler_iter), length, description, iterator._num_workers)

    def _number_of(self, dataset: Any) -> int:
        """A number for the dataset. An id could be reused, if a script makes one for each file."""
        for known, number in self._datasets:
            if known() is dataset:
                return number
        try:
            self._datasets.append((weakref.ref(dataset), next(self._numbers)))
        except TypeError:  # a list
            return id(dataset)
        return self._datasets[-1][1]


def _with_inner(sampler: Any) -> Iterator[Any]:
    """A sampler, and those that it wraps."""
    for _ in range(MAX_SAMPLER_DEPTH):
        yield sampler
        own = getattr(sampler, "__dict__", {})
        sampler = own.get("batch_sampler", own.get("sampler"))
        if sampler is None:
            return


def _shuffles(sampler: Any) -> bool:
    return isinstance(sampler, _RANDOM) or getattr(sampler, "__dict__", {}).get("shuffle") is True


def _order_of(samples: list[Any]) -> int | None:
    """A checksum of the indices. None for an iterable dataset, and for very few samples."""
    if not all(isinstance(each, Integral) for each in samples) or len(set(samples)) < 3:
        return None
    return zlib.crc32(repr(list(map(int, samples))).encode())
