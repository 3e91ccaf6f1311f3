"""The catalog of tensors: their names, shapes and types. Rows of statistics hold only an index."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from .field_types import Name, RanksLabel, Shape
from .rows import Array

MAX_TENSORS = 200_000
"""The most catalog entries that one rank may have."""
_REMEMBERED_SELECTIONS = 256
_REMEMBERED_COLUMNS = 512
"""Enough for every turn of a rotation, on ranks with different periods."""


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """A tensor's description: its name, shape and dtype, and how it is spread over the ranks."""

    name: Name
    shape: Shape = ()
    """This rank's part of the tensor, when it was first seen."""
    dtype: Name = ""
    module_type: Name = ""
    """The class of the layer that owns or produced it."""
    replicas: RanksLabel = ""
    """The ranks known to hold an identical copy, as a label such as "0-3"."""
    shards: RanksLabel = ""
    """The ranks over which it is split. If they are its `replicas` too, it may be either."""
    requires_grad: bool = False
    optimized: bool = True
    """False for a weight that no known optimizer holds."""
    role: Name = ""


def _is_a_scalar(entry: TensorInfo) -> bool:
    return entry.name.startswith("scalars/")


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a name equals a pattern, or matches it as a shell wildcard.

    A `*` also crosses `/` and `.`.
    """
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class Columns:
    """The tensor names of a step, in order. Most steps share one, so it caches pattern matches."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = np.array(list(names), dtype=object)
        self.index = {name: column for column, name in enumerate(self.names)}
        self._selections: dict[tuple[str, ...], tuple[Array, Columns]] = {}

    def select(self, patterns: tuple[str, ...]) -> tuple[Array, Columns]:
        if patterns not in self._selections:
            if len(self._selections) >= _REMEMBERED_SELECTIONS:
                self._selections.clear()
            chosen = np.flatnonzero([matches(name, patterns) for name in self.names])
            self._selections[patterns] = chosen, Columns(self.names[chosen])
        return self._selections[patterns]


class Catalog:
    """An append-only list of distinct `TensorInfo`s. A tensor that changes gets a new entry."""

    def __init__(self, entries: Iterable[TensorInfo] = ()) -> None:
        self.entries: list[TensorInfo] = []
        self._index: dict[TensorInfo, int] = {}
        self._codes: dict[str, tuple[Array, list[Any]]] = {}
        self._columns: dict[bytes, Columns] = {}
        self._of_role: dict[str, list[TensorInfo]] = {}
        for entry in entries:
            self.intern(entry)

    def __len__(self) -> int:
        return len(self.entries)

    def intern(self, entry: TensorInfo) -> int:
        if entry not in self._index:
            self._index[entry] = len(self.entries)
            self.entries.append(entry)
            self._codes.clear()
            self._of_role.clear()
        return self._index[entry]

    def roles(self) -> list[str]:
        """The roles that train, sorted. A driver has only scalars."""
        return sorted({each.role for each in self.entries if not _is_a_scalar(each)})

    def of_role(self, role: str) -> list[TensorInfo]:
        """A role's entries, and all scalars, since a driver's are stored with a role's steps."""
        if role not in self._of_role:
            own = [each for each in self.entries if each.role == role or _is_a_scalar(each)]
            self._of_role[role] = own
        return self._of_role[role]

    def codes(self, field: str) -> tuple[Array, list[Any]]:
        """For each entry a code, and the field's distinct values, which the codes index.

        Entry -1, a tensor that is absent, has code -1.
        """
        if field not in self._codes:
            seen: dict[Any, int] = {}
            codes = [seen.setdefault(getattr(entry, field), len(seen)) for entry in self.entries]
            self._codes[field] = np.array([*codes, -1], dtype=np.int64), list(seen)
        return self._codes[field]

    def columns(self, name_codes: Array) -> Columns:
        key = name_codes.tobytes()
        if key not in self._columns:
            if len(self._columns) >= _REMEMBERED_COLUMNS:
                self._columns.clear()
            names = self.codes("name")[1]
            self._columns[key] = Columns(names[code] for code in name_codes)
        return self._columns[key]
