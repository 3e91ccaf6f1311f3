"""Follows the batches that DataLoaders give, and the order in which their samplers draw.

A *pass* is one run through a loader. A batch is *drawn*, and then either a training step takes it,
or it was an evaluation's. Once training has taken a few of a pass, a "loader" event describes it.
"""

from __future__ import annotations

import itertools
import weakref
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from torch.utils import data

from ...rank.recorder import Recorder
from ...rank.step.block import Block
from .batch_indices import PassIndices, StepIndices

SAMPLES_IN_AN_ORDER = 16
"""The first so many stand for the order of a pass."""
BATCHES_OF_TRAINING = 3
"""A script may also look at a batch or two, and train on none of them."""
DATASETS_REMEMBERED = 16
DEEPEST_SAMPLER = 4
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@dataclass(eq=False)
class LoaderEpoch:
    token: int
    """The id of its sampler's iterator, since a loader with lasting workers reuses its own."""
    length: int | None
    description: dict[str, Any]
    first_samples: list[Any] = field(default_factory=list)
    indices: PassIndices = field(default_factory=PassIndices)
    drawn: int = 0
    trained_on: int = 0
    is_told: bool = False


class Loaders:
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
        """Those that last drew for a training step. One may still hold a batch back."""
        self._indices = StepIndices()
        recorder.before_publish.append(self._indices.add_to)

    def on_indices(self, indices: Any, iterator: Any) -> None:
        """A sampler has chosen a batch, which may be drawn much later."""
        current = self._passes.get(iterator)
        if current is None or current.token != id(iterator._sampler_iter):
            current = self._passes[iterator] = self._begin_pass(iterator)
        current.indices.choose(indices)
        if missing := SAMPLES_IN_AN_ORDER - len(current.first_samples):
            current.first_samples += indices[:missing] if isinstance(indices, list) else [indices]

    def on_batch(self, iterator: Any) -> None:
        if current := self._passes.get(iterator):
            if self._have_been_evaluated or len(self._drawn) > DATASETS_REMEMBERED:
                self._have_been_evaluated = False
                self._drawn.clear()
            current.indices.draw(iterator)
            current.drawn += 1
            self._drawn[current] += 1

    def evaluation_begins(self) -> None:
        """It may be a teacher's. So the batches are given up only when another is drawn."""
        self._have_been_evaluated = True

    def training_begins(self, block: Block) -> None:
        """A forward or a backward pass of a training step does."""
        self._have_been_evaluated = False
        self._latest = list(self._drawn) or self._latest
        for each in self._latest:
            self._indices.take_from(each.indices)
        while self._drawn:
            taken, batches = self._drawn.popitem()
            taken.trained_on += batches
            block.signals["batches"] = block.signals.get("batches", 0) + batches
            if taken.length is not None:
                block.signals["batches_left"] = max(taken.length - taken.drawn, 0)
            has_order = len(taken.first_samples) == SAMPLES_IN_AN_ORDER
            if not taken.is_told and has_order and taken.trained_on >= BATCHES_OF_TRAINING:
                taken.is_told = True
                order = _order_of(taken.first_samples)
                self._recorder.emit("loader", taken.description | {"order": order})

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
        return LoaderEpoch(
            id(iterator._sampler_iter), len(samplers[0]) if has_length else None, description
        )

    def _number_of(self, dataset: Any) -> int:
        """An id alone may pass to the next dataset, where a script makes one for each file."""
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
    for _ in range(DEEPEST_SAMPLER):
        yield sampler
        own = getattr(sampler, "__dict__", {})
        sampler = own.get("batch_sampler", own.get("sampler"))
        if sampler is None:
            return


def _shuffles(sampler: Any) -> bool:
    return isinstance(sampler, _RANDOM) or getattr(sampler, "__dict__", {}).get("shuffle") is True


def _order_of(samples: list[Any]) -> int | None:
    """None for an iterable dataset, which has no indices, and for very few samples."""
    if not all(isinstance(each, Integral) for each in samples) or len(set(samples)) < 3:
        return None
    return zlib.crc32(repr(list(map(int, samples))).encode())
