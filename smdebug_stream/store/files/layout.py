"""The names of a run's files, and reading and writing its JSON files and its manifest.

    run.json                    the format version. It is never written over a job's own run.json
    <table>/<first>-<last>.s<min>-<max>.arrow
                                a public file, or part, and the lowest and highest step in it
    checksums/                  the list of public files, and their checksums: see inventory.py
    _smdebug_stream/
      manifest/<token>.<number>.json
                                the status, the rules and the problems. For tokens, see fencing.py
      state/<token>.<number>.json
                                how far the public files reach, and the commit metadata there
      log/<first>-<last>.<token>.log
                                a segment of the log, which is one commit: see log_format.py
      log/<first>-<last>.<token>.seal
                                the same, for the last segment before a flush
      log/<epoch>-<shard>-<number>.piece
                                a shard's part of some steps. It counts once a segment names it
      checkpoints/              rules' states that are too large for the state, which names them
      claims/<number>.json      who writes or wrote the run, and its heartbeat: see claim.py

A job may keep its own files in the same folder. Any other name is the job's, and is left alone.

`first` and `last` are positions in the run's stream. `last` is one past the file's last record.
Where shards wrote files too, each of one flush has `.<share>of<shares>` before its ending, and the
writer's own are share 0.
Each JSON file opens with a checksum of the rest of its bytes. One that has none is taken on trust.

That is format 3. old_formats.py says how formats 1 and 2 differ.
"""

from __future__ import annotations

import contextlib
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from ...errors import Error
from .. import PRIVATE, old_formats
from . import fencing
from .damage import MISSING, WRONG_CHECKSUM, Damage
from .fencing import MANIFESTS, STATES, Token
from .storage import LOG, SCRATCH_PREFIX, Storage

FORMAT = 3
FORMAT_FILE = "run.json"
CHECKSUMS = "checksums"
CLAIMS = f"{PRIVATE}/claims"
CHECKPOINTS = f"{PRIVATE}/checkpoints"
PIECE = ".piece"
CHECKSUM_BYTES = 4
_JSON_HEAD = b'{"checksum": "crc32:%08x",'
_JSON_HEAD_BYTES = len(_JSON_HEAD % 0)
_FORMAT_FIELD = re.compile(rb'"format": \d')
PART = r"(\d{12})-(\d{12})\.s(\d+)-(\d+)(?:\.(\d+)of(\d+))?"
_PUBLIC = re.compile(rf"{PART}\.arrow")
_SEGMENT = re.compile(
    rf"(?P<first>0\d{{11}})-(?P<last>\d{{12}})(?:\.(?P<writer>{fencing.TOKEN}))?\.(?P<end>log|seal)"
)


class Part(NamedTuple):
    """The positions and steps that a public file covers. With a table, they give its name."""

    first: int
    last: int
    min_step: int = 0
    max_step: int = 0
    share: int = 0
    shares: int = 0
    """How many shards wrote files in the same flush. Their `share` counts from 1."""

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
    """Names one file of the write-ahead log, which holds one commit."""

    first: int
    last: int
    flushes: bool
    writer: str
    """Its writer's token. Empty in formats 1 and 2."""

    @property
    def name(self) -> str:
        span, ending = f"{self.first:012}-{self.last:012}", "seal" if self.flushes else "log"
        if self.writer:
            return f"{LOG}/{span}.{self.writer}.{ending}"
        return f"{old_formats.LOG}/{span}.{ending}"


def may_be_a_run(names: Collection[str]) -> bool:
    """Whether a folder that holds these names is worth opening."""
    return (
        PRIVATE in names
        or (CHECKSUMS in names and old_formats.STATE in names)
        or FORMAT_FILE in names
    )


def parts(storage: Storage, table: str) -> list[Part]:
    matches = map(_PUBLIC.fullmatch, storage.names(table))
    return [Part.from_name(match.groups()) for match in matches if match]


def segments(storage: Storage, with_old: bool = False) -> list[Segment]:
    """All segments that exist, in order. The state file says which of them are valid."""
    names = [*storage.names(LOG), *(storage.names(old_formats.LOG) if with_old else ())]
    return sorted(
        Segment(int(each["first"]), int(each["last"]), each["end"] == "seal", each["writer"] or "")
        for each in filter(None, map(_SEGMENT.fullmatch, names))
    )


def in_the_log(storage: Storage) -> list[str]:
    """The names of all segments, pieces and scratch folders."""
    return [
        f"{LOG}/{name}"
        for name in storage.names(LOG)
        if _SEGMENT.fullmatch(name) or name.endswith(PIECE) or name.startswith(SCRATCH_PREFIX)
    ]


def gaps(files: Iterable[Part | Segment], start: int, end: int) -> Iterator[tuple[int, int]]:
    """The ranges of the stream, between two positions, that none of these files covers."""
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


def get(storage: Storage, name: str) -> bytes | None:
    """None if there is no such file."""
    try:
        return storage.get(name)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def read_json(storage: Storage, name: str) -> dict[str, Any] | None:
    """None if there is no such file. Raises `ValueError` if it is damaged."""
    data = get(storage, name)
    return None if data is None else parse_json(data)


def encode_json(content: dict[str, Any], indent: int | None = None) -> bytes:
    rest = json.dumps(content, indent=indent, default=str).encode().removeprefix(b"{")
    return _JSON_HEAD % zlib.crc32(rest) + rest


def write_manifest(storage: Storage, token: Token, manifest: dict[str, Any]) -> None:
    fencing.put(storage, MANIFESTS, token, encode_json(manifest, indent=1))  # people read it


def write_format_file(storage: Storage) -> None:
    """Write run.json, by which earlier releases refuse the run. A job's own run.json is kept."""
    data = get(storage, FORMAT_FILE)
    if data is None:
        with contextlib.suppress(FileExistsError):
            storage.create(FORMAT_FILE, _format_file())
    elif _is_a_damaged_format_file(data) or _is_a_whole_old_manifest(data):
        storage.put(FORMAT_FILE, _format_file())


def read_manifest(storage: Storage, damage: Damage | None = None) -> dict[str, Any]:
    manifest = find_manifest(storage, damage)
    if manifest is None:
        raise Error(f"{storage.location} is not a run: it has no {FORMAT_FILE} of smdebug_stream's")
    return manifest


def find_manifest(storage: Storage, damage: Damage | None = None) -> dict[str, Any] | None:
    """None if no run is there. A lost manifest is replaced by a minimal one, with no rules."""
    damage = damage or Damage(storage.location)
    for _ in range(2):  # the run may have begun just now
        name, data = _locate_manifest(storage, damage)
        try:
            if data is None:
                raise ValueError(MISSING)
            return parse_json(data)
        except ValueError as error:
            problem = error
        stand_in = _stand_in(storage)
        if stand_in is None:
            if data is not None:
                raise Error(f"{storage.location}/{name} is damaged: {problem}")
            return None
    damage.add(name, problem)
    return stand_in


def _locate_manifest(storage: Storage, damage: Damage) -> tuple[str, bytes | None]:
    """The manifest's name, and its bytes if it exists."""
    found = fencing.newest(storage, MANIFESTS)
    data = get(storage, FORMAT_FILE)
    if data is not None:
        _refuse_a_newer_format(storage.location, data)
    if found:
        if data is None and FORMAT_FILE not in storage.names():
            damage.add(FORMAT_FILE, MISSING)
        elif data and _is_a_damaged_format_file(data):
            damage.add(FORMAT_FILE, WRONG_CHECKSUM)
        return found[0].name, found[1]
    if data == _format_file():
        return f"{MANIFESTS}/", None
    return FORMAT_FILE, data if data and _begins_as_an_old_manifest(data) else None


def _format_file() -> bytes:
    """Earlier releases take a format for damage unless another field follows it."""
    return encode_json({"format": FORMAT, "private": PRIVATE}, indent=1)


def _has_a_checksum(data: bytes) -> bool:
    return b'"crc32:' in data[:_JSON_HEAD_BYTES]


def _is_a_damaged_format_file(data: bytes) -> bool:
    """A run.json that is longer than ours is the job's, and so not damaged."""
    is_short = len(data) <= len(_format_file())
    return is_short and _has_a_checksum(data) and not _has_right_checksum(data)


def _begins_as_an_old_manifest(data: bytes) -> bool:
    """Whether a run.json begins as a manifest of format 1 or 2 does."""
    return _has_a_checksum(data) or bool(old_formats.MANIFEST_START.match(data))


def _is_a_whole_old_manifest(data: bytes) -> bool:
    try:
        return (
            _begins_as_an_old_manifest(data) and parse_json(data)["format"] in old_formats.FORMATS
        )
    except (ValueError, KeyError):
        return False


def _refuse_a_newer_format(where: str, data: bytes) -> None:
    """This comes before the checksum, which a newer format may work out in another way."""
    try:
        content = json.loads(data)
    except ValueError:
        return
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is not int or version <= FORMAT:
        return
    known = (*old_formats.FORMATS, FORMAT)
    one_bit_off = [each for each in known if (each ^ version).bit_count() == 1]
    repaired = [_FORMAT_FIELD.sub(b'"format": %d' % each, data, count=1) for each in one_bit_off]
    is_damage = any(map(_has_right_checksum, repaired))
    if not is_damage:
        raise Error(
            f"{where} has format {version}, and this version reads up to format {FORMAT};"
            " upgrade smdebug_stream"
        )


def _stand_in(storage: Storage) -> dict[str, Any] | None:
    """Rebuild a minimal manifest from the other files. None if they are not a run's."""
    if EMPTY not in parts(storage, "steps"):
        return None
    found = fencing.newest(storage, STATES)
    is_old = found is None and get(storage, FORMAT_FILE) != _format_file()
    state = {}
    with contextlib.suppress(ValueError):
        state = parse_json(found[1]) if found else read_json(storage, old_formats.STATE) or {}
    if is_old and "sealed" not in state:
        return None
    return {
        "format": 1 if is_old else FORMAT,
        "claim": found[0].token.claim if found else 0,
        "finished": state.get("ledger", {}).get("closed") if found or is_old else None,
    }
