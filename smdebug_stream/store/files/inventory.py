"""The list of a run's public files, and their checksums.

At a flush, the writer and each shard add one list, so its cost does not grow with the run:

    checksums/<first>-<last>.s<min>-<max>.<table>+<table>....json

Its name says which tables have a file, so one listing of the folder shows what should be there.
The lists follow each other with no gap, which shows if one of them is lost. A list holds each
file's size and a checksum of each block, so a reader checks only the blocks that it reads.

A file that is thinned keeps its name. The checksums of each smaller version are added beside the
list's, and a reader picks among them by the size of the file that it has opened:

    _smdebug_stream/thinned/<table>.<part>.<every>.<size>.<checksum>.json
"""

from __future__ import annotations

import io
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from ..arrow.schemas import SCHEMAS
from . import fencing, layout
from .damage import WRONG_CHECKSUM
from .layout import Part
from .storage import LOG, Storage

BLOCK_BYTES = 16 << 10
DIGITS = 8
"""Of one block's CRC-32, in hexadecimal."""
CHECKED_AT_ONCE_BYTES = 1 << 20
"""A file up to this size is read whole."""
SWEEP_BYTES = 256 * BLOCK_BYTES
_NAME = re.compile(rf"{layout.PART}\.([a-z_+]*)\.json")
_THINNED = re.compile(rf"([a-z_]+)\.({layout.PART})\.(\d+)\.(\d+)\.[0-9a-f]{{8}}\.json")
_PRIVATE_FOLDERS = (
    LOG,
    fencing.STATES,
    fencing.MANIFESTS,
    layout.CHECKPOINTS,
    layout.CLAIMS,
    layout.THINNED,
)


class Checksums(NamedTuple):
    """One file's size, and the CRC-32 of each of its blocks."""

    size: int
    blocks: str

    @classmethod
    def of(cls, file: BinaryIO) -> Checksums:
        blocks = [_checksum(block) for block in iter(lambda: file.read(BLOCK_BYTES), b"")]
        return cls(file.tell(), "".join(blocks))


class FileList(NamedTuple):
    """One file in `checksums/`: it says which tables have a file for this part of the stream."""

    part: Part
    tables: tuple[str, ...]

    @classmethod
    def of(cls, part: Part, tables: Iterable[str]) -> FileList:
        return cls(part, tuple(sorted(tables)))

    @property
    def name(self) -> str:
        return f"{layout.CHECKSUMS}/{self.part.stem}.{'+'.join(self.tables)}.json"

    def read(self, storage: Storage) -> dict[str, Checksums]:
        """The checksums, by table. Raises `ValueError` if the list is damaged."""
        content = layout.parse_json(storage.get(self.name))
        return {table: Checksums(*sums) for table, sums in content["files"].items()}


class ThinnedVersion(NamedTuple):
    """Names the checksums of one thinned version of a public file."""

    file: str
    every: int
    size: int
    name: str

    def read(self, storage: Storage) -> Checksums:
        """Raises `ValueError` if they are damaged."""
        return Checksums(self.size, layout.parse_json(storage.get(self.name))["blocks"])


def thinned_versions(storage: Storage) -> list[ThinnedVersion]:
    found = []
    for match in filter(None, map(_THINNED.fullmatch, storage.names(layout.THINNED))):
        table, stem, *_, every, size = match.groups()
        name = f"{layout.THINNED}/{match[0]}"
        found.append(ThinnedVersion(f"{table}/{stem}.arrow", int(every), int(size), name))
    return found


def replace(storage: Storage, name: str, every: int, data: bytes) -> int:
    """Put a thinned version in a public file's place. Returns its size, with its checksums'."""
    sums = layout.encode_json({"blocks": Checksums.of(io.BytesIO(data)).blocks})
    stem = name.removesuffix(".arrow").replace("/", ".")
    storage.put(f"{layout.THINNED}/{stem}.{every}.{len(data)}.{_checksum(sums)}.json", sums)
    storage.put(name, data)
    return len(data) + len(sums)


def own_files(storage: Storage) -> dict[str, int]:
    """The size of each of the run's files, but for run.json. The job's own are left out."""
    patterns = {**dict.fromkeys(SCHEMAS, layout.PUBLIC), layout.CHECKSUMS: _NAME}
    sizes = {}
    for name, (size, _) in storage.versions({*patterns, *_PRIVATE_FOLDERS}).items():
        folder, _, file = name.rpartition("/")
        if folder in _PRIVATE_FOLDERS or (folder in patterns and patterns[folder].fullmatch(file)):
            sizes[name] = size
    return sizes


def total_size(storage: Storage) -> int:
    return sum(own_files(storage).values())


def write(storage: Storage, part: Part, files: Mapping[str, Checksums]) -> None:
    storage.put(FileList.of(part, files).name, layout.encode_json({"files": files}))


def file_lists(storage: Storage) -> list[FileList]:
    """All of the run's lists, in the order of the stream."""
    found = []
    for match in filter(None, map(_NAME.fullmatch, storage.names(layout.CHECKSUMS))):
        *numbers, tables = match.groups()
        found.append(FileList.of(Part.from_name(numbers), filter(None, tables.split("+"))))
    return found


def checked(file: Any, sums: Checksums) -> Any:
    """A file for Arrow that raises `ValueError` instead of giving a wrong byte."""
    blocks = _CheckedFile(file, sums)
    if sums.size <= CHECKED_AT_ONCE_BYTES:
        return pa.BufferReader(blocks.read(sums.size))
    return pa.PythonFile(blocks, mode="r")


def check_whole(file: Any, sums: Checksums) -> None:
    """Raises `ValueError` if any byte is wrong."""
    blocks = _CheckedFile(file, sums)
    while blocks.read(SWEEP_BYTES):
        pass


def _checksum(block: bytes | memoryview) -> str:
    return f"{zlib.crc32(block):0{DIGITS}x}"


class _CheckedFile(io.RawIOBase):
    """A file that verifies checksums as it is read. Each read is widened to whole blocks."""

    def __init__(self, file: Any, sums: Checksums) -> None:
        self._file = file
        self._sums = sums
        self._at = 0
        self._held_from = 0
        self._held = b""
        """The blocks that were read last. Arrow makes many small reads close together."""
        size = file.size()
        if size != sums.size:
            raise ValueError(f"it has {size:,} bytes, and was written with {sums.size:,}")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._sums.size}
        self._at = origins[whence] + offset
        return self._at

    def read(self, size: int = -1, /) -> bytes:
        start = self._at
        end = self._sums.size if size < 0 else min(start + size, self._sums.size)
        if end <= start:
            return b""
        if start < self._held_from or end > self._held_from + len(self._held):
            self._hold(range(start // BLOCK_BYTES, (end - 1) // BLOCK_BYTES + 1))
        self._at = end
        return self._held[start - self._held_from : end - self._held_from]

    def _hold(self, blocks: range) -> None:
        offset = blocks.start * BLOCK_BYTES
        length = min(blocks.stop * BLOCK_BYTES, self._sums.size) - offset
        data = self._file.read_at(length, offset)
        view = memoryview(data)
        found = [_checksum(view[at : at + BLOCK_BYTES]) for at in range(0, length, BLOCK_BYTES)]
        if "".join(found) != self._sums.blocks[blocks.start * DIGITS : blocks.stop * DIGITS]:
            raise ValueError(WRONG_CHECKSUM)
        self._held_from = offset
        self._held = data
