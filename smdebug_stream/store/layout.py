"""The names of a run's files, and its two JSON files.

    run.json                    the manifest: the format version, the status, the rules, problems
    <table>/<first>-<last>.s<min>-<max>.arrow
                                a public file, or part, and the lowest and highest step in it
    log/<first>-<last>.log      a segment: messages as on the wire, the ledger, and a checksum
    log/<first>-<last>.seal     the same, and the last segment of one set of public files
    log/<epoch>-<shard>-<number>.piece
                                a shard's part of some steps. It counts once a segment names it
    state.json                  how far the public files reach, and the ledger at that point
    checkpoints/<checksum>.json a rule's state that is too large for state.json, which names it
    checksums/                  the list of public files, and their checksums: see inventory.py
    claims/<number>.json        who writes or wrote the run, and its sign of life: see claim.py

`first` and `last` are positions in the run's stream. `last` is one past the file's last record.
Where shards wrote files too, each of one seal has `.<share>of<shares>` before its ending, and the
writer's own are share 0. Such a run has format 2, and any other format 1.
Each JSON file opens with a checksum of the rest of its bytes. One that has none is taken on trust.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import Error
from .damage import MISSING, WRONG_CHECKSUM, Damage
from .storage import Storage

FORMAT, FORMAT_WITH_SHARDS = 1, 2
MANIFEST = "run.json"
STATE = "state.json"
LOG = "log"
CHECKSUMS = "checksums"
CLAIMS = "claims"
CHECKPOINTS = "checkpoints"
PIECE = ".piece"
CHECKSUM_BYTES = 4
_JSON_HEAD = b'{"checksum": "crc32:%08x",'
_JSON_HEAD_BYTES = len(_JSON_HEAD % 0)
_FORMAT_FIELD = re.compile(rb'"format": \d,')
PART = r"(\d{12})-(\d{12})\.s(\d+)-(\d+)(?:\.(\d+)of(\d+))?"
_PUBLIC = re.compile(rf"{PART}\.arrow")
_SEGMENT = re.compile(r"(\d{12})-(\d{12})\.(log|seal)")


class Part(NamedTuple):
    """One public file."""

    first: int
    last: int
    min_step: int = 0
    max_step: int = 0
    share: int = 0
    shares: int = 0
    """How many the shards have in its seal. They are numbered from 1."""

    @classmethod
    def from_name(cls, numbers: Iterable[str | None]) -> Part:
        return cls(*(int(number or 0) for number in numbers))

    @property
    def stem(self) -> str:
        share = f".{self.share}of{self.shares}" if self.shares else ""
        return f"{self.first:012}-{self.last:012}.s{self.min_step}-{self.max_step}{share}"

    def name(self, table: str) -> str:
        return f"{table}/{self.stem}.arrow"

    def may_hold(self, steps: range | None) -> bool:
        """None stands for all steps."""
        return steps is None or (self.max_step >= steps.start and self.min_step < steps.stop)


EMPTY = Part(0, 0)
"""The file with no rows that each table starts with, so that outside readers find its schema."""


class Segment(NamedTuple):
    """One file of the log."""

    first: int
    last: int
    seals: bool

    @property
    def name(self) -> str:
        return f"{LOG}/{self.first:012}-{self.last:012}.{'seal' if self.seals else 'log'}"


def parts(storage: Storage, table: str) -> list[Part]:
    matches = map(_PUBLIC.fullmatch, storage.names(table))
    return [Part.from_name(match.groups()) for match in matches if match]


def segments(storage: Storage) -> list[Segment]:
    """In order.

    A write that timed out may still land, after its retry, which has more records. So of two
    segments that start together, the longer one counts.
    """
    matches = filter(None, map(_SEGMENT.fullmatch, storage.names(LOG)))
    found = [Segment(int(match[1]), int(match[2]), match[3] == "seal") for match in matches]
    longest = {segment.first: segment for segment in sorted(found)}
    return list(longest.values())


def gaps(files: Iterable[Part | Segment], start: int, end: int) -> Iterator[tuple[int, int]]:
    """The stretches of the stream, between two positions, that none of these files covers."""
    for file in sorted(files):
        if file.first > start:
            yield start, file.first
        start = max(start, file.last)
    if start < end:
        yield start, end


def _checksum(*parts: bytes | memoryview) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum.to_bytes(CHECKSUM_BYTES, "little")


def with_checksum(*parts: bytes | memoryview) -> bytes:
    return b"".join([*parts, _checksum(*parts)])


def without_checksum(data: bytes) -> memoryview:
    body = memoryview(data)[:-CHECKSUM_BYTES]
    if _checksum(body) != data[-CHECKSUM_BYTES:]:
        raise ValueError(WRONG_CHECKSUM)
    return body


def _has_right_checksum(data: bytes) -> bool:
    return data[:_JSON_HEAD_BYTES] == _JSON_HEAD % zlib.crc32(data[_JSON_HEAD_BYTES:])


def parse_json(data: bytes) -> dict[str, Any]:
    """Raises `ValueError` if it is damaged."""
    # Either word shows that there is a checksum, so damage to one doesn't turn the check off.
    head = data[:_JSON_HEAD_BYTES]
    if (b"checksum" in head or b"crc32" in head) and not _has_right_checksum(data):
        raise ValueError(WRONG_CHECKSUM)
    content = json.loads(data)
    if not isinstance(content, dict):
        raise ValueError("it is not a JSON object")
    content.pop("checksum", None)
    return content


def _get(storage: Storage, name: str) -> bytes | None:
    try:
        return storage.get(name)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_json(storage: Storage, name: str) -> dict[str, Any] | None:
    """None if there is no such file. Raises `ValueError` if it is damaged."""
    data = _get(storage, name)
    return None if data is None else parse_json(data)


def encode_json(content: dict[str, Any], indent: int | None = None) -> bytes:
    rest = json.dumps(content, indent=indent, default=str).encode().removeprefix(b"{")
    return _JSON_HEAD % zlib.crc32(rest) + rest


def write_json(storage: Storage, name: str, content: dict[str, Any]) -> None:
    indent = 1 if name == MANIFEST else None  # people read that one
    storage.put(name, encode_json(content, indent))


def read_manifest(storage: Storage, damage: Damage | None = None) -> dict[str, Any]:
    manifest = find_manifest(storage, damage)
    if manifest is None:
        raise Error(f"{storage.location} is not a run: it has no {MANIFEST}")
    return manifest


def find_manifest(storage: Storage, damage: Damage | None = None) -> dict[str, Any] | None:
    """None if no run is there. For one that is lost, there is a stand-in, which has no rules."""
    where = storage.location
    data = _get(storage, MANIFEST)
    if data is None:
        if _stand_in(storage) is None:
            return None
        data = _get(storage, MANIFEST)  # the run may have begun just now
    try:
        if data is None:
            raise ValueError(MISSING)
        _refuse_a_newer_format(where, data)
        manifest = parse_json(data)
    except ValueError as error:
        stand_in = _stand_in(storage)
        if stand_in is None:
            raise Error(f"{where}/{MANIFEST} is damaged: {error}") from None
        (damage or Damage(where)).add(MANIFEST, error)
        return stand_in
    if type(manifest.get("format")) is not int:
        raise Error(f"{where}/{MANIFEST} is not smdebug_stream's: it gives no format version")
    return manifest


def is_taken_over(storage: Storage, holder: str) -> bool:
    """Whether the run has been continued by another host than the holder of this lease."""
    return bool(read_manifest(storage).get("holder", holder) != holder)


def _refuse_a_newer_format(where: str, data: bytes) -> None:
    """This comes before the checksum, which a newer format may work out in another way."""
    content = json.loads(data)
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is not int or version <= FORMAT_WITH_SHARDS:
        return
    one_bit_off = [
        each for each in (FORMAT, FORMAT_WITH_SHARDS) if (each ^ version).bit_count() == 1
    ]
    repaired = [_FORMAT_FIELD.sub(b'"format": %d,' % each, data, count=1) for each in one_bit_off]
    is_damage = any(map(_has_right_checksum, repaired))
    if not is_damage:
        raise Error(
            f"{where} has format {version}, and this version reads up to format"
            f" {FORMAT_WITH_SHARDS}; upgrade smdebug_stream"
        )


def _stand_in(storage: Storage) -> dict[str, Any] | None:
    """What the state can tell in place of the manifest. None if there is no state of ours."""
    try:
        state = read_json(storage, STATE) or {}
    except ValueError:
        return None
    if "sealed" not in state:
        return None
    return {"format": FORMAT, "finished": state.get("ledger", {}).get("closed")}
