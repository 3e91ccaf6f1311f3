"""Limits on the disk space that the monitor takes, and sizes as people write them."""

from __future__ import annotations

import os
import re
import shutil
from decimal import Decimal
from typing import NamedTuple

from ..errors import Error

FLOOR_SHARE = 0.1
MAX_FLOOR_BYTES = 5 * 10**9
"""The default floor of free space is a tenth of the disk, and at most this."""
BUFFER_SHARE = 1 / 16
"""The share of the free space that a file of short life, a log or a spool, may always take."""
_PREFIXES = "kmgtp"
_SIZE = re.compile(
    rf"(\d{{1,20}}(?:\.\d{{0,20}})?|\.\d{{1,20}})\s*(?:([{_PREFIXES}])(i?))?(?:b|bytes)?",
    re.ASCII | re.IGNORECASE,
)


class DiskLimits(NamedTuple):
    """How large a run may grow, and how much of its disk must stay free. Both are in bytes."""

    keep_size: int | None = None
    keep_free: int | None = None
    """None means the default floor."""


class Space(NamedTuple):
    """A disk's free bytes, and the floor below which the monitor saves space."""

    free: int
    floor: int


def space_at(folder: str | os.PathLike[str], floor: int | None = None) -> Space | None:
    """The space on a folder's disk. None where it has no known size, as on S3 or some mounts."""
    try:
        total, _, free = shutil.disk_usage(folder)
    except OSError:
        return None
    if floor is None:
        floor = min(int(total * FLOOR_SHARE), MAX_FLOOR_BYTES)
    return Space(free, floor) if total else None


def may_grow(folder: str | os.PathLike[str], size: int, more: int) -> bool:
    """Whether a spool of `size` bytes may take `more`. Below the floor, only a small one may."""
    space = space_at(folder)
    if space is None or space.free - more >= space.floor:
        return True
    return size + more <= space.free * BUFFER_SHARE


def parse_size(value: object, what: str, least: int = 1) -> int:
    """The bytes in a size such as "500MB", "2GiB" or "1.5g". Only an "i" makes a unit binary."""
    match = _SIZE.fullmatch(" ".join(str(value).split()))
    if match is None:
        raise Error(f"{what}: {value!r:.40} is not a size; give one such as 500MB, 2GiB or 1.5g")
    number, prefix, is_binary = match.groups()
    power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
    size = int(Decimal(number) * (1024 if is_binary else 1000) ** power)
    if size < least:
        raise Error(f"{what}: {value!r:.40} is too small; give a size such as 500MB")
    if 0 < size < 1000 and not str(value).strip()[-1].isalpha():  # it would delete all it can
        raise Error(f"{what}: {value!r:.40} has no unit; give one, as in {number}MB or {number}GB")
    return size


def in_units(size: float) -> str:
    """A number of bytes to three digits, as in "512 B" and "1.25 GB"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} PB"
