"""A data-parallel job's ranks, simulated in one process, each with its own connection."""

from __future__ import annotations

import resource
import select
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from smdebug_stream import __version__
from smdebug_stream.events import phase_marks
from smdebug_stream.events import rows as R
from smdebug_stream.events.catalog import TensorInfo
from smdebug_stream.events.records import PHASES
from smdebug_stream.events.signals import Signals
from smdebug_stream.protocol import wire
from smdebug_stream.protocol.link import Link, split_address
from smdebug_stream.protocol.messages import (
    CatalogPage,
    ClockOffset,
    Heartbeat,
    Identity,
    StepHead,
    Welcome,
)
from smdebug_stream.protocol.wire import Kind
from smdebug_stream.rank.transport.sender import event

COLLECTIONS = {
    "weights": 70,
    "inputs": 1,
    "outputs": 88,
    "losses": 1,
    "local_gradients": 70,
    "gradients": 70,
}
TENSORS, CELLS = sum(COLLECTIONS.values()), 65_536
RANKS_AT_ONCE, JOINING_AT_ONCE = 32, 1024
SIZES = np.array([-4, 4, 0.5, 1, 0.8 * CELLS, CELLS**0.5])
"""Of the cells from `min` to `l2`."""
INPUT, SYNC = PHASES.index("input"), PHASES.index("sync")
PATIENCE = 240
_PATIENCE_AS_TIMEVAL = struct.pack("ll", PATIENCE, 0)
"""A timeout of Python's own would double the system calls."""


@dataclass(frozen=True)
class Faults:
    """The rank that has each at a step."""

    slow: int | None = None
    flipped: int | None = None
    """A bit of the second weight."""
    nan: int | None = None
    """From the second output on. It reaches everyone's gradients."""


HEALTHY = Faults()


class _Line:
    """Unlike a `Channel`, it doesn't wait for its welcome."""

    def __init__(self, host: str, port: int, hello: bytes) -> None:
        self._socket = socket.socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _PATIENCE_AS_TIMEVAL)
        self._socket.connect((host, port))
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._splitter = wire.Splitter()
        self.send(hello)

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def receive(self, timeout: float) -> Any:
        """A packet, or None if none comes in time."""
        while (message := self._splitter.take()) is None:
            if not self._poller.poll(max(timeout, 0) * 1000):
                return None
            data = self._socket.recv(1 << 16)
            if not data:
                raise ConnectionResetError("the bus closed the connection")
            self._splitter.add(data)
        return wire.decode(message)

    def close(self) -> None:
        self._socket.close()


class Ranks:
    def __init__(self, link: Link, world: int, collections: Mapping[str, int] = COLLECTIONS):
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self.stored: dict[int, float] = {}
        """When the bus said that each step was on disk."""
        self._link = link
        self._world = world
        self._group = f"0-{world - 1}"
        self._random = np.random.default_rng(0)
        self._steps = 0
        self._kinds = np.repeat(list(collections), list(collections.values()))
        catalog = [
            self._describe(name, index)
            for name, count in collections.items()
            for index in range(count)
        ]
        self._names = CatalogPage(start=0, entries=catalog).encode()
        self._channels: dict[int, _Line] = {}

    def join(self, every: int = 1) -> Ranks:
        """Many at once, as a job's ranks do: all say hello before the first is answered."""
        host, port, _ = split_address(self._link.address)
        opening = ClockOffset(offset=0.0).encode() + self._names
        waiting = sorted(set(range(0, self._world, every)) - self._channels.keys())
        for start in range(0, len(waiting), JOINING_AT_ONCE):
            ranks = waiting[start : start + JOINING_AT_ONCE]
            lines = {rank: _Line(host, port, self._hello(rank)) for rank in ranks}
            welcomes = {rank: line.receive(PATIENCE).read(Welcome) for rank, line in lines.items()}
            for rank, welcome in welcomes.items():
                if welcome.shard:
                    lines[rank].close()
                    lines[rank] = _Line(host, welcome.shard[1], self._hello(rank))
            for rank, line in lines.items():
                if welcomes[rank].shard:
                    line.receive(PATIENCE)
                line.send(opening)
            self._channels |= lines
        return self

    def _hello(self, rank: int) -> bytes:
        host = f"h{rank // 8}"
        who = Identity(
            incarnation=f"{rank:016x}", rank=rank, world=self._world, host=host, started=time.time()
        )
        fields = {"identity": who, "role": "publisher", "release": __version__}
        return wire.frame(Kind.HELLO, msgspec.json.encode(fields | {"token": self._link.token}))

    def step(self, step: int, seconds: float, faults: Faults = HEALTHY) -> None:
        start = time.time() - seconds
        phases = self._random.uniform(0.19, 0.2, (self._world, len(PHASES))) * seconds
        if faults.slow is not None:
            phases[:, SYNC] += seconds / 2
            phases[faults.slow, [INPUT, SYNC]] += seconds / 2, -seconds / 2
        heartbeat_is_due = step % round(1 / seconds) == 0
        heartbeat = Heartbeat(idle=0.0, step=step).encode() if heartbeat_is_due else b""
        begins = (np.cumsum(phases, axis=1) - phases).tolist()
        for rank, (rows, own) in enumerate(zip(self._rows(faults), phases.tolist(), strict=True)):
            head = StepHead(
                mode="train",
                step=step,
                start=start,
                duration=seconds,
                phases=own,
                marks=phase_marks.pack(zip(PHASES, begins[rank], own, strict=True)),
                data_group=self._group,
                samples=8,
                descheduled=0.0,
                signals=_signals(step, rank),
            )
            text = msgspec.json.encode(head)
            message = wire.frame(Kind.STEP, text, wire.pack_rows(rows), step + 1)
            self._channels[rank].send(message + heartbeat)
        self._steps = step + 1

    def hang(self, stuck: int, seconds: float) -> None:
        """All say that they have been idle for so long, and all but one that they wait for it."""
        for rank, channel in self._channels.items():
            phase = "input" if rank == stuck else "sync"
            stack = [f"train.py:12 in {phase}"]
            channel.send(
                Heartbeat(idle=seconds, step=self._steps, phase=phase, stack=stack).encode()
            )

    def wait_until(self, moment: float) -> None:
        while message := self._channels[0].receive(moment - time.monotonic()):
            if message.kind == Kind.ACK:
                self.stored |= dict.fromkeys(range(len(self.stored), message.seq), time.monotonic())

    def wait_until_stored(self, steps: int) -> None:
        deadline = time.monotonic() + PATIENCE
        while len(self.stored) < steps:
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {len(self.stored)} of {steps} steps were stored")
            self.wait_until(time.monotonic() + 0.02)

    def close(self) -> None:
        for channel in self._channels.values():
            channel.send(event("exit", {"how": "finished"}).head.encode(seq=self._steps + 1))
        self.wait_until_stored(self._steps + 1)
        self.stored.pop(self._steps)
        for rank, channel in self._channels.items():
            while rank and (message := channel.receive(PATIENCE)) and message.seq <= self._steps:
                pass
            channel.close()

    def _describe(self, collection: str, index: int) -> TensorInfo:
        layer = f"{collection}/encoder.layers.{index}.linear"
        return TensorInfo(
            name="losses/loss" if collection == "losses" else layer,
            shape=(256, 256),
            dtype="float32",
            module_type="ReLU" if collection == "outputs" and index % 8 == 0 else "Linear",
            replicas=self._group if collection in ("weights", "gradients") else "",
            requires_grad=collection == "weights",
        )

    def _rows(self, faults: Faults) -> Iterator[R.Array]:
        """Every statistic is new at every step. Replicated tensors are the same on all ranks."""
        is_replica = np.isin(self._kinds, ["weights", "gradients"])
        is_local = self._kinds == "local_gradients"
        is_input = self._kinds == "inputs"
        means = self._random.uniform(0.5, 0.525, (self._world, is_local.sum()))
        shared = self._fresh_rows()
        shared[self._kinds == "gradients", R.MEAN] = means.mean(axis=0)  # or it's no average
        if faults.nan is not None:
            shared[self._kinds == "gradients", R.NANS] = 1
        is_own = ~is_replica
        for first in range(0, self._world, RANKS_AT_ONCE):
            rows = np.tile(shared, (min(RANKS_AT_ONCE, self._world - first), 1, 1))
            rows[:, is_own, R.MIN : R.L2 + 1] = self._measures(len(rows), self._kinds[is_own])
            rows[:, is_local, R.MEAN] = means[first : first + len(rows)]
            R.fingerprints(rows)[:, is_input] = self._prints(len(rows), is_input.sum())
            for rank, own in enumerate(rows, first):
                if rank == faults.flipped:
                    R.fingerprints(own)[1] ^= np.uint64(1)
                if rank == faults.nan:
                    own[np.argmax(self._kinds == "outputs") + 1 :, R.NANS] = 1
                yield own

    def _fresh_rows(self) -> R.Array:
        rows = np.zeros((len(self._kinds), R.WIDTH))
        rows[:, R.ENTRY] = np.arange(len(self._kinds))
        rows[:, R.COUNT] = np.where(self._kinds == "losses", 1, CELLS)
        rows[:, R.MIN : R.L2 + 1] = self._measures(1, self._kinds)[0]
        is_weight = self._kinds == "weights"
        R.fingerprints(rows)[is_weight] = self._prints(is_weight.sum())
        return rows

    def _measures(self, ranks: int, kinds: R.Array) -> R.Array:
        """The cells from `min` to `l2`, by rank and tensor."""
        sizes = np.where(kinds == "local_gradients", 2, 1)[:, None] * SIZES
        measures = self._random.uniform(1, 1.05, (ranks, *sizes.shape)) * sizes
        measures[..., :2] = measures[..., :2].astype(np.float32)
        return measures

    def _prints(self, *shape: int) -> R.Array:
        return self._random.integers(1, 2**63, shape)


def _signals(step: int, rank: int) -> Signals:
    """As a PyTorch rank gives them."""
    return Signals(
        learning_rates=(1e-3, 1e-3),
        kept_gradients=False,
        optimizer_had_gradients=True,
        updates_in_16_bits=False,
        optimizer_had_state=step > 0,
        optimizer_steps=step,
        gradient_over_moment=1.0,
        batches=1,
        batches_left=10**6 - step,
        forward_passes=1,
        backward_passes=1,
        in_train_mode=("Encoder",),
        memory=4 * 10**9 + 4096 * rank,
        memory_left=10**11,
    )
