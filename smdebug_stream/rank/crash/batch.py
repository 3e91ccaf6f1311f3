"""Says what was odd about the batch on which a step failed: its shape, or one of its samples."""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from ...events.failure import InputShape

Shape = Sequence[int]

BATCHES_REMEMBERED = 32
MAX_INPUTS = 16


class InputShapes:
    """The shapes of a model's inputs in the latest batches."""

    def __init__(self) -> None:
        self._recent: dict[tuple[str, str], deque[tuple[int, Shape]]] = defaultdict(
            functools.partial(deque, maxlen=BATCHES_REMEMBERED)
        )

    def add(self, mode: str, serial: int, name: str, shape: Shape) -> None:
        """Note an input of the block with this `serial`."""
        self._recent[mode, name].append((serial, shape))

    def compare(
        self, mode: str, serial: int | None, known: Mapping[str, Shape]
    ) -> list[InputShape]:
        """A block's inputs, each beside its usual shape. `known` has those that were not added."""
        shapes = dict(known)
        for (of_mode, name), recent in list(self._recent.items()):
            if of_mode == mode and recent[-1][0] == serial:
                shapes.setdefault(name, recent[-1][1])
        return [
            InputShape(name=name, shape=_plain(shape), usual=self._usual(mode, serial, name))
            for name, shape in list(shapes.items())[:MAX_INPUTS]
        ]

    def usual_samples(self) -> int:
        """The usual size of a training batch, or 0 if it is not known."""
        shapes = (self._usual("train", None, name) for _, name in list(self._recent))
        return next((shape[0] for shape in shapes if shape), 0)

    def _usual(self, mode: str, serial: int | None, name: str) -> list[int] | None:
        """Each dimension's median in the earlier batches of this mode, or else of training."""
        for key in (mode, name), ("train", name):
            if earlier := [shape for of, shape in self._recent.get(key, ()) if of != serial]:
                alike = [shape for shape in earlier if len(shape) == len(earlier[-1])]
                return _plain(list(map(statistics.median_low, zip(*alike, strict=True))))
        return None


def _plain(shape: Shape) -> list[int]:
    return list(map(int, shape))


def sample_of(row: int, rows: int, samples: int) -> int | None:
    """The sample that a row belongs to, where each sample may have been flattened into many."""
    return row // (rows // samples) if samples and rows % samples == 0 else None
