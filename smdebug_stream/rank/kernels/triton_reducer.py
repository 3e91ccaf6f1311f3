"""Computes the statistics of GPU tensors, many in one launch, without synchronizing with the host.

A `Batch` fills the rows that `reducer.Reducer` describes, but leaves them in the device's memory.
`measure` is the contract itself, for host memory under Triton's interpreter.
"""

from __future__ import annotations

import functools
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton

from ...events import rows as R
from . import triton_cells, triton_kernels
from .fingerprint import BLOCK, KEYS
from .triton_kernels import WORKSPACE_CELLS, merge, scan_many, scan_one

IS_INTERPRETED = not isinstance(merge, triton.JITFunction)
MAX_TENSORS: int = triton_kernels.MAX_TENSORS.value
MAX_PARTS: int = triton_kernels.MAX_PARTS.value
MAX_DIMENSIONS: int = triton_cells.MAX_DIMENSIONS.value
ALIGNMENT: int = triton_cells.ALIGNMENT.value
ALIGNED: int = triton_cells.ALIGNED.value
UNALIGNED: int = triton_cells.UNALIGNED.value
STRIDED: int = triton_cells.STRIDED.value

FULL_GRID = 1024
"""About as many programs as a large GPU runs at once."""
MIN_BLOCKS, MAX_BLOCKS = 8, 64
"""A chunk's size. With fewer blocks its final sums cost too much; with more, float32 drifts."""
_ROOM_FOR_CHUNKS = MAX_PARTS - 2 * MAX_TENSORS
"""Each tensor may also end in a short chunk, and in cells that fill no block."""
_NO_DIMENSIONS = (1, 0) * MAX_DIMENSIONS
_ADDRESS, _SHAPE = 1, 3
"""Columns of a table. A tensor's first program comes before its address, and its cells after."""
_CACHED_TABLES = 16
"""Tables are cached since weights and gradients have the same sizes at each step."""
_interpreting = threading.Lock()
_builds: dict[tuple[int, int, Any], Any] = {}
"""Compiled kernels, by device, kernel and constants. Triton's look-up is slower than a launch."""

Launch = Callable[[Any, int, tuple[int, ...], tuple[Any, ...]], None]
"""Runs a kernel as so many programs, with its integers and its constants."""


Shape = tuple[tuple[int, int], ...]
"""Each dimension's size and stride, innermost first."""


class TensorGroup(NamedTuple):
    """A group of tensors with the same element type and layout, which one launch can read."""

    kind: int
    layout: int
    slots: Sequence[int]
    """The caller's numbers for them."""
    addresses: Sequence[int]
    counts: tuple[int, ...]
    shapes: Sequence[Shape] = ()
    """Given only if the layout is `STRIDED`."""

    def part(self, which: slice) -> TensorGroup:
        kind, layout, slots, addresses, counts, shapes = self
        return TensorGroup(
            kind, layout, slots[which], addresses[which], counts[which], shapes[which]
        )


class LaunchTable(NamedTuple):
    """The arguments of a launch over many tensors, except for their addresses and shapes."""

    rows: R.Array
    programs: int
    blocks: int
    """The number of blocks in a chunk."""


def layout_at(addresses: Sequence[int]) -> int:
    """The layout of contiguous tensors at these addresses."""
    return UNALIGNED if math.gcd(*addresses) % ALIGNMENT else ALIGNED


def check_mode(is_host_memory: bool) -> None:
    """Raise if Triton's mode doesn't suit this memory. Reading the wrong kind would crash."""
    if is_host_memory != IS_INTERPRETED:
        raise RuntimeError("TRITON_INTERPRET=1 is needed for CPU tensors, and can't read a GPU's")


def launcher(device: int, stream: int) -> Launch:
    """The launch function for a CUDA stream's handle. Its device must be current at each launch."""
    return _interpret if IS_INTERPRETED else functools.partial(_launch, device, stream)


def build(kernel: Any, integers: tuple[int, ...], constants: tuple[Any, ...]) -> Any:
    """Compile a kernel for the current device, and for any integers. Triton caches it on disk."""
    return kernel.warmup(*integers, *constants, grid=(1,))


def _launch(
    device: int, stream: int, kernel: Any, programs: int, integers: Any, constants: Any
) -> None:
    key = device, id(kernel), constants
    if key not in _builds:
        built = build(kernel, integers, constants)
        # From Triton 3.3 on, a built kernel takes its constants as arguments too.
        _builds[key] = built, constants[: len(built.src.signature) - len(integers)]
    built, passed = _builds[key]
    built[programs, 1, 1](*integers, *passed, stream=stream)


def _interpret(kernel: Any, programs: int, integers: Any, constants: Any) -> None:
    """Run a kernel in Triton's interpreter, which is not thread-safe and warns of each NaN."""
    with _interpreting, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kernel[(programs,)](*integers, *constants)


class Batch:
    """Launches the kernels for up to `MAX_TENSORS` tensors, each read in its stream's order.

    After `merge`, their rows are at the start of the workspace, in the order of `slots`. If a
    launch fails, the tensors before it can still be merged.
    """

    def __init__(
        self, launch: Launch, constant: Callable[[bytes], int], workspace: int, keys: int
    ) -> None:
        """`constant` gives the address at which the stream's next launch finds some bytes.

        `workspace` is the address of `WORKSPACE_CELLS` cells of 8 bytes, and `keys` that of `KEYS`.
        """
        self.slots: list[int] = []
        self.room = MAX_TENSORS
        """How many more tensors it can take."""
        self._launch = launch
        self._constant = constant
        self._workspace = workspace
        self._keys = keys
        self._merged = 0
        self._parts = 0
        """The number of partial results that wait to be merged."""

    def warm_up(self) -> None:
        """Merge no tensors, so that a `merge` that can't be built fails while nothing is lost."""
        self._launch(merge, 0, (self._workspace, 0), ())

    def read_one(self, slot: int, address: int, count: int, kind: int, hashed: bool) -> None:
        """Read a tensor. There must be `room`. It runs for each layer, so it makes few calls."""
        blocks, programs = _chunking_of(count)
        if self._parts + programs > MAX_PARTS:
            self.merge()
        slots = self.slots
        integers = self._workspace, self._keys, address, count, blocks, len(slots), self._parts
        layout = UNALIGNED if address % ALIGNMENT else ALIGNED
        self._launch(scan_one, programs, integers, (kind, hashed, layout))
        self._parts += programs
        slots.append(slot)
        self.room -= 1

    def read_many(self, tensors: TensorGroup, hashed: bool) -> None:
        """Read a group of tensors in one launch."""
        kind, layout, slots, addresses, counts, shapes = tensors
        if len(slots) > self.room:
            raise ValueError(f"a batch holds {MAX_TENSORS} tensors at most")
        if len(slots) == 1 and not shapes:
            self.read_one(slots[0], addresses[0], counts[0], kind, hashed)
            return
        template, programs, blocks = _table_of(counts)
        rows = template.copy()
        rows[:, _ADDRESS] = addresses
        for row, shape in zip(rows, shapes, strict=True) if shapes else ():
            row[_SHAPE : _SHAPE + 2 * len(shape)] = np.ravel(shape)
        if self._parts + programs > MAX_PARTS:
            self.merge()
        table = self._constant(rows.tobytes())
        places = len(self.slots), self._parts
        integers = self._workspace, self._keys, table, len(slots), blocks, *places
        self._launch(scan_many, programs, integers, (kind, hashed, layout))
        self._parts += programs
        self.slots += slots
        self.room -= len(slots)

    def merge(self) -> None:
        if waiting := len(self.slots) - self._merged:
            self._launch(merge, waiting, (self._workspace, self._merged), ())
            self._merged = len(self.slots)
            self._parts = 0


@functools.lru_cache(maxsize=_CACHED_TABLES)
def _table_of(counts: tuple[int, ...]) -> LaunchTable:
    blocks = _blocks_per_chunk(sum(counts))
    rows = []
    programs = 0
    for count in counts:
        rows.append((programs, 0, count, *_NO_DIMENSIONS))
        programs += _chunks(count, blocks)
    return LaunchTable(np.array(rows, np.int64), programs, blocks)


def _blocks_per_chunk(count: int) -> int:
    """The chunk size for a launch over `count` cells, such that its parts fit the workspace."""
    blocks = count // BLOCK
    if blocks <= FULL_GRID * MIN_BLOCKS:
        return MIN_BLOCKS
    if blocks <= FULL_GRID * MAX_BLOCKS:
        return -(-blocks // FULL_GRID)
    return max(MAX_BLOCKS, -(-blocks // _ROOM_FOR_CHUNKS))


def _chunks(count: int, blocks: int) -> int:
    return -(-(count // BLOCK) // blocks) + (count % BLOCK > 0)


@functools.lru_cache(maxsize=MAX_TENSORS)
def _chunking_of(count: int) -> tuple[int, int]:
    """For a launch over one tensor: the blocks in a chunk, and the number of chunks."""
    blocks = _blocks_per_chunk(count)
    return blocks, _chunks(count, blocks)


def _no_constant(data: bytes) -> int:
    raise AssertionError("one tensor needs no table")


def measure(address: int, count: int, kind: int, hashed: bool, rows: R.Array, slot: int) -> None:
    check_mode(is_host_memory=True)
    workspace = np.empty(WORKSPACE_CELLS)
    batch = Batch(_interpret, _no_constant, workspace.ctypes.data, KEYS.ctypes.data)
    batch.read_one(slot, address, count, kind, hashed)
    batch.merge()
    rows[slot, R.COUNT :] = workspace[R.COUNT : R.WIDTH]
