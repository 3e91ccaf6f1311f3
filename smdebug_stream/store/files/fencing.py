"""Fencing tokens, which keep a writer that has been replaced from changing a run.

A writer may be suspended at any point, and a request may land long after it was sent. So a check
before a write proves nothing. Instead, each writer takes a token that is higher than all before it.

1. No file that changes is written twice. Each version of the state and of the manifest is a new
   file, `<token>.<number>.json`, and readers take the highest.
2. A writer announces its token first, as the empty version 0 of the state, and then reads the run.
3. A writer checks its token after a write, before it relies on it. If the token is still the
   highest, every later writer will read that write. Only then may it acknowledge the records,
   publish them, or delete what they replace.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

from ...errors import Error
from .. import PRIVATE
from .storage import Storage

STATES = f"{PRIVATE}/state"
MANIFESTS = f"{PRIVATE}/manifest"
TOKEN = r"(\d+)-(\d+)-([0-9a-f]{8})"
TRIES = 20
_VERSION = re.compile(rf"{TOKEN}\.(\d+)\.json")


class WriterFenced(Error):
    """Another writer has the run, so this one must write no more."""

    def __init__(self, location: str) -> None:
        super().__init__(f"another writer has continued the run in {location}")


class Token(NamedTuple):
    """A writer's fencing token. Tokens are ordered, and a later host's are always higher."""

    claim: int
    sequence: int
    nonce: str
    """Random, so that two writers that begin at once differ."""

    def __str__(self) -> str:
        return "-".join(map(str, self))


class Version(NamedTuple):
    """Names one version of the state file or of the manifest."""

    token: Token
    number: int
    folder: str

    @property
    def name(self) -> str:
        return f"{self.folder}/{self.token}.{self.number}.json"


def take_token(storage: Storage, claim: int, previous: Token | None = None) -> Token:
    """Announce a new writer. One that gives its `previous` token replaces only itself."""
    states = _versions(storage, STATES)
    if previous and states and states[-1].token.nonce != previous.nonce:
        raise WriterFenced(storage.location)
    known = [*states, *_versions(storage, MANIFESTS)]
    sequence = max((each.token.sequence for each in known), default=0) + 1
    token = Token(claim, sequence, previous.nonce if previous else os.urandom(4).hex())
    storage.put(Version(token, 0, STATES).name, b"")
    _delete(storage, [each for each in states if not each.number and each.token < token])
    return token


def check(storage: Storage, token: Token) -> None:
    """Raises `WriterFenced` unless the token is the highest."""
    highest = max((each.token for each in _versions(storage, STATES)), default=None)
    if highest is None or highest < token:
        raise FileNotFoundError(f"{storage.location}/{STATES} has been removed")
    if highest > token:
        raise WriterFenced(storage.location)


def put(storage: Storage, folder: str, token: Token, data: bytes) -> None:
    """Write the next version, and delete the lower ones."""
    lower = [each for each in _versions(storage, folder) if each.token <= token]
    number = max((each.number for each in lower if each.token == token), default=0) + 1
    storage.put(Version(token, number, folder).name, data)
    _delete(storage, lower)


def newest(storage: Storage, folder: str) -> tuple[Version, bytes] | None:
    """The highest version that has been written, and its bytes. None if there is none."""
    for _ in range(TRIES):
        written = [each for each in _versions(storage, folder) if each.number]
        if not written:
            return None
        with contextlib.suppress(FileNotFoundError):  # a newer one has just taken its place
            return written[-1], storage.get(written[-1].name)
    raise Error(f"{storage.location} kept changing while it was being read")


def _versions(storage: Storage, folder: str) -> list[Version]:
    matches = filter(None, map(_VERSION.fullmatch, storage.names(folder)))
    return sorted(
        Version(Token(int(match[1]), int(match[2]), match[3]), int(match[4]), folder)
        for match in matches
    )


def _delete(storage: Storage, versions: list[Version]) -> None:
    with contextlib.suppress(OSError):  # readers pass over them, and the next write tries again
        storage.delete([each.name for each in versions])
