"""File operations for a run in S3, through boto3."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import random
import tempfile
import time
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
from botocore.exceptions import BotoCoreError, ClientError

from ... import aws
from .. import PRIVATE
from .scratch import fresh_folder

READ_WHOLE_BYTES = 8 << 20
"""Larger files are read by ranges."""
MIN_RANGE_BYTES = 64 << 10
MAX_DELETES_A_REQUEST = 1000
LOCK_SECONDS = 30.0
LOCK_PAUSE = 0.5
_PROBE = f"{PRIVATE}/probe"


class _NoSuchRange(OSError):
    """The requested bytes lie beyond the object's end."""


class _NotImplemented(OSError):
    """The server does not support the request, such as a conditional write."""


_ERROR_OF_CODE: dict[str | None, type[OSError]] = {
    "NoSuchKey": FileNotFoundError,
    "PreconditionFailed": FileExistsError,
    "ConditionalRequestConflict": FileExistsError,
    "InvalidRange": _NoSuchRange,
    "NotImplemented": _NotImplemented,
}


class S3Storage:
    """The `Storage` for an `s3://` prefix."""

    commit_seconds = 2.0

    def __init__(self, location: str) -> None:
        self.location = location
        self._bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._since = time.time_ns()
        with self._errors(""):
            self._client = aws.client("s3", timeout=15, attempts=4)

    def put(self, name: str, data: Any) -> None:
        with self._errors(name):
            self._client.put_object(Bucket=self._bucket, Key=self._prefix + name, Body=data)

    def create(self, name: str, data: bytes) -> None:
        if self._has_conditional_writes:
            self._put_if_absent(name, data)
            return
        with self._locked(name):
            self._require_absent(name)
            self.put(name, data)

    def _put_if_absent(self, name: str, data: bytes) -> None:
        key = self._prefix + name
        with self._errors(name):
            self._client.put_object(Bucket=self._bucket, Key=key, Body=data, IfNoneMatch="*")

    @cached_property
    def _has_conditional_writes(self) -> bool:
        """Test whether `If-None-Match` works, since some servers refuse it and some ignore it."""
        try:
            self._put_if_absent(_PROBE, b"")
            self._put_if_absent(_PROBE, b"")
        except FileExistsError:
            return True
        except _NotImplemented:
            pass
        return False

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        """A lock made of plain writes: put a file, and then find no other in the listing.

        Of two that come at once, at least one sees the other. The higher name then withdraws.
        """
        folder, own = f"{PRIVATE}/locks/{name}", os.urandom(8).hex()
        deadline = time.monotonic() + LOCK_SECONDS
        try:
            while True:
                self._require_absent(name)
                self.put(f"{folder}/{own}", b"")
                others = [each for each in self.names(folder) if each != own]
                if not others:
                    break
                if time.monotonic() > deadline:
                    raise OSError(
                        f"this server has no conditional writes, and another host holds the lock"
                        f" {self.location}/{folder}/{others[0]}; delete it if that host is gone"
                    )
                if others[0] < own:
                    self.delete([f"{folder}/{own}"])
                time.sleep(random.uniform(0, LOCK_PAUSE))
            yield
        finally:
            with contextlib.suppress(OSError):
                self.delete([f"{folder}/{own}"])

    def _require_absent(self, name: str) -> None:
        folder, _, file = name.rpartition("/")
        if file in self.names(folder):
            raise FileExistsError(f"{self.location}/{name} exists")

    def scratch(self, owner: str) -> Path:
        endpoint = self._client.meta.endpoint_url
        run = hashlib.sha256(os.fsencode(f"{endpoint} {self.location}")).hexdigest()[:16]
        prefix = f"smdebug-stream-sealing-{run}-{owner}-"
        return fresh_folder(Path(tempfile.gettempdir()), prefix, self._since)

    def move_in(self, path: Path, name: str) -> None:
        with path.open("rb") as file:
            self.put(name, file)
        path.unlink()

    def get(self, name: str) -> bytes:
        return self._get(name)[0]

    def get_range(self, name: str, start: int, end: int) -> tuple[bytes, int]:
        """The bytes from `start` and before `end`, and the size of the whole file."""
        return self._get(name, Range=f"bytes={start}-{end - 1}")

    def _get(self, name: str, **options: str) -> tuple[bytes, int]:
        with self._errors(name):
            key = self._prefix + name
            answer = self._client.get_object(Bucket=self._bucket, Key=key, **options)
            data = answer["Body"].read()
        if "ContentRange" not in answer:
            return data, len(data)
        return data, int(answer["ContentRange"].rpartition("/")[2])  # "bytes 0-99/12345"

    def open(self, name: str) -> Any:
        try:
            head, size = self.get_range(name, 0, READ_WHOLE_BYTES)
        except _NoSuchRange:  # an empty file has no first byte
            return pa.BufferReader(b"")
        if size == len(head):
            return pa.BufferReader(head)
        file = io.BufferedReader(_RemoteFile(self, name, size), MIN_RANGE_BYTES)
        return pa.PythonFile(file, mode="r")

    def names(self, folder: str = "") -> list[str]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        keys = []
        with self._errors(folder):
            listing = self._client.get_paginator("list_objects_v2")
            for page in listing.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
                keys += [file["Key"] for file in page.get("Contents", ())]
                keys += [inner["Prefix"].rstrip("/") for inner in page.get("CommonPrefixes", ())]
        return sorted(filter(None, (key.removeprefix(prefix) for key in keys)))

    def versions(self, names: Collection[str]) -> dict[str, tuple[int, object]]:
        """Get the files' ETags by listing the whole prefix, which usually takes one request."""
        found: dict[str, tuple[int, object]] = {}
        tops = {name.partition("/")[0] for name in names}
        after = self._prefix
        while True:
            with self._errors(""):
                page = self._client.list_objects_v2(
                    Bucket=self._bucket, Prefix=self._prefix, StartAfter=after
                )
            for file in page.get("Contents", ()):
                after = file["Key"]
                name = after.removeprefix(self._prefix)
                top, slash, _ = name.partition("/")
                if name in names or name.rpartition("/")[0] in names:
                    found[name] = file["Size"], file["ETag"]
                elif slash and top not in tops:  # the next page begins after the job's folder
                    after = max(after, f"{self._prefix}{top}/\U0010ffff")
            if not page["IsTruncated"]:
                return found

    def delete(self, names: list[str]) -> None:
        """Delete objects. S3 answers 200 even if it refuses some, so its list of errors is read."""
        refusals = []
        for start in range(0, len(names), MAX_DELETES_A_REQUEST):
            some = names[start : start + MAX_DELETES_A_REQUEST]
            request = {"Objects": [{"Key": self._prefix + name} for name in some], "Quiet": True}
            with self._errors(some[0]):
                answer = self._client.delete_objects(Bucket=self._bucket, Delete=request)
            refusals += answer.get("Errors", ())
        if refusals:
            first = refusals[0]
            raise OSError(f"{self.location}: {first.get('Code')}: {first.get('Message')}")

    @contextlib.contextmanager
    def _errors(self, name: str) -> Iterator[None]:
        """Turns boto3's errors into `OSError`s, whose text starts with the file's address."""
        try:
            yield
        except (BotoCoreError, ClientError, ValueError) as error:
            text = f"{self.location}/{name}: {error}"
            code = error.response["Error"].get("Code") if isinstance(error, ClientError) else None
            raise _ERROR_OF_CODE.get(code, OSError)(text) from None


class _RemoteFile(io.RawIOBase):
    """A seekable file over an S3 object. Each read is one request for a range."""

    def __init__(self, storage: S3Storage, name: str, size: int) -> None:
        self._storage = storage
        self._name = name
        self._size = size
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}
        self._at = origins[whence] + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        end = min(self._at + len(buffer), self._size)
        if end <= self._at:
            return 0
        data, _ = self._storage.get_range(self._name, self._at, end)
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
