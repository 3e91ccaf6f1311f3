"""The last input batches of a rank, kept so that an alert can save the one that it blames.

An alert may come after the ring has moved on, or after the process has ended. So a batch that
looks suspect to the rank itself is offered to the bus at once.
"""

from __future__ import annotations

import statistics
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator

from ...events import rows as R
from ...events import tensors
from ...protocol.messages import ChunkHead, Outgoing
from .block import Held, Where

RING_BYTES = 64 << 20
RING_STEPS = 64


def chunks(copies: dict[str, Held], where: Where, alert: str = "") -> Iterator[Outgoing]:
    """The frames that carry these full tensors."""
    mode, step, batch = where
    for name, copy in copies.items():
        for chunk in tensors.split(
            copy.export(), tensor=name, dtype=copy.dtype, mode=mode, step=step, batch=batch
        ):
            head = ChunkHead(
                mode=mode,
                step=step,
                batch=batch,
                tensor=name,
                dtype=chunk.dtype,
                stored_as=chunk.stored_as,
                shape=chunk.shape,
                offset=chunk.offset,
                alert=alert,
            )
            yield Outgoing(head, chunk.data)


class BatchRing:
    def __init__(self) -> None:
        self._batches: OrderedDict[Where, dict[str, Held]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def keep(self, where: Where, batch: dict[str, Held]) -> None:
        with self._lock:
            self._bytes -= _size(self._batches.pop(where, {}))  # an earlier attempt's
            self._batches[where] = batch
            self._bytes += _size(batch)
            while self._batches and (self._bytes > RING_BYTES or len(self._batches) > RING_STEPS):
                _, oldest = self._batches.popitem(last=False)
                self._bytes -= _size(oldest)

    def get(self, where: Where) -> dict[str, Held]:
        with self._lock:
            return self._batches.get(where, {})


def _size(batch: dict[str, Held]) -> int:
    return sum(copy.nbytes for copy in batch.values())


class Suspicion:
    """Picks the batches to offer. An allowance keeps them to about one step in a hundred."""

    LOSSES_KEPT = 31
    LOSSES_NEEDED = 16
    LEAST_RISE = 0.4
    """Over the usual loss, as a share of it."""
    LEAST_RISE_OVER_HIGHEST = 2.5
    """As a multiple of the highest recent loss's rise."""
    MAX_ALLOWANCE = 8.0
    ALLOWANCE_A_STEP = 0.01
    KEPT_FOR_NANS = 2

    def __init__(self, loss_entry: int) -> None:
        self._loss_entry = loss_entry
        self._losses: deque[float] = deque(maxlen=self.LOSSES_KEPT)
        self._was_broken = False
        self._allowance = self.MAX_ALLOWANCE

    def is_raised_by(self, rows: R.Array, training: bool) -> bool:
        """Whether NaNs or an infinite loss begin in this block, or its loss stands out."""
        loss = rows[rows[:, R.ENTRY] == self._loss_entry]
        broken = bool(rows[:, R.NANS].any() or loss[:, R.INFS].any())
        unusual = broken and not self._was_broken
        self._was_broken = broken
        if training and len(loss) and not broken:
            value = float(loss[0, R.MEAN])
            unusual = self._stands_out(value)
            self._losses.append(value)

        self._allowance = min(self._allowance + self.ALLOWANCE_A_STEP, self.MAX_ALLOWANCE)
        reserve = 0 if broken else self.KEPT_FOR_NANS
        if unusual and self._allowance >= 1 + reserve:
            self._allowance -= 1
            return True
        return False

    def _stands_out(self, loss: float) -> bool:
        if len(self._losses) < self.LOSSES_NEEDED:
            return False
        highest = max(self._losses)
        if loss <= highest:
            return False
        usual = statistics.median(self._losses)
        least = max(self.LEAST_RISE * abs(usual), self.LEAST_RISE_OVER_HIGHEST * (highest - usual))
        return loss - usual > least
