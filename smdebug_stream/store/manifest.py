"""Reads and writes a run's manifest, which holds its status, its rules and the monitor's problems.

It also looks after run.json, which gives the run's format. A job may have a run.json of its own in
the same folder, and that is never taken for ours or overwritten.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from ..errors import Error
from . import PRIVATE, old_formats
from .files import fencing, layout
from .files.damage import MISSING, WRONG_CHECKSUM, Damage
from .files.fencing import MANIFESTS, STATES, Token
from .files.layout import FORMAT, FORMAT_FILE
from .files.storage import Storage

_FORMAT_FIELD = re.compile(rb'"format": \d')
_FORMAT_FILE_DATA = layout.encode_json({"format": FORMAT, "private": PRIVATE}, indent=1)
"""Earlier releases take a format for damage unless another field follows it."""


def may_be_a_run(names: Collection[str]) -> bool:
    """Whether a folder that holds these names is worth opening."""
    return PRIVATE in names or FORMAT_FILE in names or old_formats.may_be_a_run(names)


def write_manifest(storage: Storage, token: Token, manifest: dict[str, Any]) -> None:
    fencing.put(storage, MANIFESTS, token, layout.encode_json(manifest, indent=1))  # people read it


def write_format_file(storage: Storage) -> None:
    """Write run.json, by which earlier releases refuse the run."""
    data = layout.get(storage, FORMAT_FILE)
    if data is None:
        with contextlib.suppress(FileExistsError):
            storage.create(FORMAT_FILE, _FORMAT_FILE_DATA)
    elif _is_a_damaged_format_file(data) or old_formats.is_an_intact_manifest(data):
        storage.put(FORMAT_FILE, _FORMAT_FILE_DATA)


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
            return layout.parse_json(data)
        except ValueError as error:
            problem = error
        minimal = _minimal_manifest(storage)
        if minimal is None:
            if data is not None:
                raise Error(f"{storage.location}/{name} is damaged: {problem}")
            return None
    damage.add(name, problem)
    return minimal


def has_role_columns(manifest: dict[str, Any]) -> bool:
    """False for a run that began in a format whose tables had no column `role`."""
    return manifest.get("first_format", manifest.get("format")) not in old_formats.FORMATS


def problems_in(manifest: dict[str, Any]) -> list[str]:
    """The monitor's own problems that came too late for the stream, such as a failed action."""
    return list(manifest.get("problems", ()))


def with_problems(manifest: dict[str, Any], problems: Sequence[str]) -> dict[str, Any]:
    return manifest | {"problems": list(dict.fromkeys([*problems_in(manifest), *problems]))}


def add_problems(storage: Storage, problems: Sequence[str], holder: str = "") -> None:
    """Store problems once the writer has stopped. With a `holder`, only if the run is its own."""
    found = fencing.newest(storage, MANIFESTS) if problems else None
    if found:
        # The token is read first, so it is no later than the holder that is checked.
        manifest = read_manifest(storage)
        if not holder or manifest.get("holder", holder) == holder:
            write_manifest(storage, found[0].token, with_problems(manifest, problems))


def _locate_manifest(storage: Storage, damage: Damage) -> tuple[str, bytes | None]:
    """The manifest's name, and its bytes if it exists."""
    found = fencing.newest(storage, MANIFESTS)
    data = layout.get(storage, FORMAT_FILE)
    if data is not None:
        _refuse_a_newer_format(storage.location, data)
    if found:
        if data is None and FORMAT_FILE not in storage.names():
            damage.add(FORMAT_FILE, MISSING)
        elif data and _is_a_damaged_format_file(data):
            damage.add(FORMAT_FILE, WRONG_CHECKSUM)
        return found[0].name, found[1]
    if data == _FORMAT_FILE_DATA:
        return f"{MANIFESTS}/", None
    return FORMAT_FILE, data if data and old_formats.begins_as_a_manifest(data) else None


def _is_a_damaged_format_file(data: bytes) -> bool:
    """A run.json that is longer than ours is the job's, and so not damaged."""
    is_short = len(data) <= len(_FORMAT_FILE_DATA)
    return is_short and layout.has_a_checksum(data) and not layout.has_right_checksum(data)


def _refuse_a_newer_format(where: str, data: bytes) -> None:
    """This comes before the checksum, which a newer format may work out in another way."""
    try:
        content = json.loads(data)
    except ValueError:
        return
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is not int or version <= FORMAT:
        return
    one_bit_off = [known for known in range(1, FORMAT + 1) if (known ^ version).bit_count() == 1]
    repaired = [_FORMAT_FIELD.sub(b'"format": %d' % each, data, count=1) for each in one_bit_off]
    is_damage = any(map(layout.has_right_checksum, repaired))
    if not is_damage:
        raise Error(
            f"{where} has format {version}, and this version reads up to format {FORMAT};"
            " upgrade smdebug_stream"
        )


def _minimal_manifest(storage: Storage) -> dict[str, Any] | None:
    """Rebuild a manifest from the other files. None if they are not a run's."""
    if layout.EMPTY not in layout.parts(storage, "steps"):
        return None
    manifest: dict[str, Any] = {"format": FORMAT, "claim": 0, "finished": None}
    if found := fencing.newest(storage, STATES):
        manifest["claim"] = found[0].token.claim
        with contextlib.suppress(ValueError):
            manifest["finished"] = layout.parse_json(found[1]).get("ledger", {}).get("closed")
    elif layout.get(storage, FORMAT_FILE) != _FORMAT_FILE_DATA:
        return old_formats.minimal_manifest(storage)
    return manifest
