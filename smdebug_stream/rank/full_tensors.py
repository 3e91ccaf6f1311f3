"""Sends the values of whole tensors, where the configuration, a rule or an alert asks for them.

Up to `INLINE_BYTES` a step travel ahead of the step's statistics, so that rules get them with the
step. The rest go through a second sender, with its own thread, connection and spool, and so delay
nothing.

A rank also keeps its last input batches, so that an alert can save the one that it blames. The
alert may come after that batch has been evicted, or after the process has ended. So a batch that
looks suspect to the rank itself is offered to the bus at once.
"""

from __future__ import annotations

import functools
import os
import statistics
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from ..events import rows as R
from ..events.tensors import OFFERED, SAMPLES, Need, split
from ..protocol.messages import ChunkHead, Outgoing, SendBatch, SendTensor
from .lifecycle.session import Session
from .step.block import BlockKey, StepBlock, TensorCopy, have_arrived
from .step.tensor_catalog import TensorCatalog
from .transport.sender import Sender

INLINE_BYTES = 32 << 20
MAX_WAITING_BYTES = 1 << 30
"""While this many bytes wait for the second sender, new steps copy no tensors."""
MAX_ASKED = 16
CLOSING_SECONDS = 120.0
SAMPLE_CELL_BYTES = 4
Build = Callable[[], Iterable[Outgoing]]

RING_BYTES = 64 << 20
RING_STEPS = 64


def by_size(
    copies: Mapping[str, TensorCopy],
) -> tuple[dict[str, TensorCopy], dict[str, TensorCopy]]:
    """Split copies into the smallest, which together fit in `INLINE_BYTES`, and the others."""
    small: dict[str, TensorCopy] = {}
    large: dict[str, TensorCopy] = {}
    total = 0
    for name, copy in sorted(copies.items(), key=lambda item: item[1].nbytes):
        total += copy.nbytes
        if total <= INLINE_BYTES:
            small[name] = copy
        else:
            large[name] = copy
    return small, large


class FullTensors:
    """Decides which tensors a step must copy whole, and sends the copies when the step ends."""

    def __init__(self, session: Session, names: TensorCatalog) -> None:
        self._session = session
        self._names = names
        self._asked: list[SendTensor] = []
        self._second_sender: Sender | None = None
        self._waiting_bytes: dict[int, int] = {}
        """The size of each job that is queued on the second sender."""
        self._batches = BatchRing()
        self._suspects = SuspectBatches(names.loss)

    def send_batch(self, request: SendBatch) -> None:
        """Send a past step's inputs, which an alert wants. Called on the sender's thread."""
        where = request.mode, request.step, request.batch
        if sender := self._session.sender:
            sender.put_later(lambda: chunks(self._batches.get(where), where, request.alert))

    def suspect_batch(self, block: StepBlock, rows: R.Array) -> Iterator[Outgoing]:
        """Yield the frames of a block's inputs, if its finished `rows` make them suspect."""
        if self._suspects.should_offer(rows, block.mode == "train"):
            yield from chunks(block.batch_copy, block.where, OFFERED)

    def ask(self, request: SendTensor) -> None:
        """Note that an alert wants a tensor. Called on the sender's thread."""
        if len(self._asked) < MAX_ASKED:
            self._asked.append(request)

    def has_room(self) -> bool:
        """Whether a step may copy tensors. If not, the summary is told."""
        if sum(self._waiting_bytes.copy().values()) < MAX_WAITING_BYTES:
            return True
        self._session.note(
            "Full tensors came faster than they could be sent, so some steps lack them."
        )
        return False

    def want(self, block: StepBlock) -> None:
        """Set `block.wanted`, which tells the adapter which tensors to copy into a new block."""
        block.wanted = None
        if not (self._session.capture.tensors or self._asked):
            return
        needs = self._needs(block)
        asked = set()
        if block.mode == "train":
            asked = {request.tensor for request in self._asked if request.step <= block.step}
        if (needs or asked) and self.has_room():
            block.wanted = lambda name: name in asked or bool(self._covering(needs, name))

    def publish(self, block: StepBlock) -> None:
        """Queue the block's copies. Call it before queuing the block's statistics."""
        if block.batch_copy:
            self._batches.keep(block.where, block.batch_copy)
        if not block.full:
            return
        self._answer_alerts(block)
        needs = self._needs(block)
        whole = {}
        samples = {}
        for name, copy in block.full.items():
            covering = self._covering(needs, name)
            if any(not need.sample for need in covering):
                whole[name] = copy
            if sampled := [need for need in covering if need.sample]:
                largest = max(sampled, key=lambda need: need.sample)
                samples[SAMPLES + name] = _sample(copy, largest)
        self._send(whole, block.where)
        self._send(samples, block.where)
        block.full = {}

    def put_large(self, build: Build, nbytes: int) -> None:
        """Queue `build` on the second sender. It keeps `nbytes` of memory until it has run."""
        if self._second_sender is None:
            assert self._session.who, "only a rank that has joined sends tensors"
            who = replace(self._session.who, kind="side", incarnation=os.urandom(8).hex())
            self._second_sender = Sender(self._session.link, who)
        self._waiting_bytes[id(build)] = nbytes
        weakref.finalize(build, self._waiting_bytes.pop, id(build), None)  # sent or dropped
        self._second_sender.put_later(build)

    def close(self) -> None:
        self._asked.clear()
        second, self._second_sender = self._second_sender, None
        if second:
            second.close(timeout=CLOSING_SECONDS)

    def after_fork(self) -> None:
        """In a forked child, close the parent's descriptors."""
        if self._second_sender:
            self._second_sender.after_fork()

    def _answer_alerts(self, block: StepBlock) -> None:
        for request in self._asked.copy():
            if request.tensor in block.full and request.step <= block.step:
                self._asked.remove(request)
                self._send({request.tensor: block.full[request.tensor]}, block.where, request.alert)

    def _send(self, copies: Mapping[str, TensorCopy], where: BlockKey, alert: str = "") -> None:
        small, large = by_size(copies)
        if small and self._session.sender:
            build = functools.partial(chunks, small, where, alert)
            self._session.sender.put_later(build, functools.partial(have_arrived, small))
        for name, copy in large.items():
            self.put_large(functools.partial(chunks, {name: copy}, where, alert), copy.nbytes)

    def _needs(self, block: StepBlock) -> list[Need]:
        needs = self._session.capture.tensors
        return [need for need in needs if need.due(block.mode, block.index)]

    def _covering(self, needs: list[Need], name: str) -> list[Need]:
        module_type = self._names.module_type(name)
        return [need for need in needs if need.covers(name, module_type)]


def _sample(copy: TensorCopy, need: Need) -> TensorCopy:
    nbytes = min(copy.nbytes, SAMPLE_CELL_BYTES * need.sample)
    return copy._replace(export=lambda: need.take(copy.export()), nbytes=nbytes)


def chunks(copies: dict[str, TensorCopy], where: BlockKey, alert: str = "") -> Iterator[Outgoing]:
    """Yield the frames that carry these whole tensors."""
    mode, step, batch = where
    for name, copy in copies.items():
        for chunk in split(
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
    """A thread-safe buffer of the latest input batches, bounded in bytes and in steps."""

    def __init__(self) -> None:
        self._batches: OrderedDict[BlockKey, dict[str, TensorCopy]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def keep(self, where: BlockKey, batch: dict[str, TensorCopy]) -> None:
        with self._lock:
            self._bytes -= _size(self._batches.pop(where, {}))  # an earlier attempt's
            self._batches[where] = batch
            self._bytes += _size(batch)
            while self._batches and (self._bytes > RING_BYTES or len(self._batches) > RING_STEPS):
                _, oldest = self._batches.popitem(last=False)
                self._bytes -= _size(oldest)

    def get(self, where: BlockKey) -> dict[str, TensorCopy]:
        with self._lock:
            return self._batches.get(where, {})


def _size(batch: dict[str, TensorCopy]) -> int:
    return sum(copy.nbytes for copy in batch.values())


class SuspectBatches:
    """Picks the input batches to send unasked: those at which NaNs begin or the loss jumps.

    A token bucket limits them to about one step in a hundred.
    """

    LOSSES_KEPT = 31
    LOSSES_NEEDED = 16
    MIN_RISE = 0.4
    """How far a suspect loss must be above the median, as a share of the median."""
    MIN_RISE_OVER_HIGHEST = 2.5
    """The same, as a multiple of how far the highest recent loss is above the median."""
    MAX_TOKENS = 8.0
    TOKENS_PER_STEP = 0.01
    TOKENS_KEPT_FOR_NANS = 2

    def __init__(self, loss_entry: int) -> None:
        self._loss_entry = loss_entry
        self._losses: deque[float] = deque(maxlen=self.LOSSES_KEPT)
        self._was_broken = False
        self._tokens = self.MAX_TOKENS

    def should_offer(self, rows: R.Array, training: bool) -> bool:
        """Whether NaNs or an infinite loss begin in this block, or its loss stands out."""
        loss = rows[rows[:, R.ENTRY] == self._loss_entry]
        broken = bool(rows[:, R.NANS].any() or loss[:, R.INFS].any())
        unusual = broken and not self._was_broken
        self._was_broken = broken
        if training and len(loss) and not broken:
            value = float(loss[0, R.MEAN])
            unusual = self._stands_out(value)
            self._losses.append(value)

        self._tokens = min(self._tokens + self.TOKENS_PER_STEP, self.MAX_TOKENS)
        reserve = 0 if broken else self.TOKENS_KEPT_FOR_NANS
        if unusual and self._tokens >= 1 + reserve:
            self._tokens -= 1
            return True
        return False

    def _stands_out(self, loss: float) -> bool:
        if len(self._losses) < self.LOSSES_NEEDED:
            return False
        highest = max(self._losses)
        if loss <= highest:
            return False
        usual = statistics.median(self._losses)
        least = max(self.MIN_RISE * abs(usual), self.MIN_RISE_OVER_HIGHEST * (highest - usual))
        return loss - usual > least
