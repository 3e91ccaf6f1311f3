"""A rank's catalog of tensors, which lets each step refer to a tensor by its index."""

from __future__ import annotations

from typing import Any

from ...events.catalog import MAX_TENSORS, TensorInfo, matches
from ...events.field_types import MAX_NAME_LENGTH
from .block import DISCARD


class TensorCatalog:
    """Gives each tensor an index, its *entry*, and keeps its name, shape and dtype to send once."""

    def __init__(self, exclude: tuple[str, ...] = ()) -> None:
        self.catalog: list[TensorInfo] = []
        """Only ever appended to: the sender's thread reads it."""
        self._exclude = exclude
        self._entries: dict[tuple[Any, ...], int] = {}
        self._seen: set[str] = set()
        self._module_types: dict[str, str] = {}
        self.loss = self.entry("losses/loss", (), "float64")

    def entry(self, name: str, shape: Any = (), dtype: str = "", **more: Any) -> int:
        """A tensor's place in the catalog, or `DISCARD` if it is left out.

        `more` holds fields of `TensorInfo`. The first shape that is seen is kept.
        """
        key = name, dtype, *sorted(more.items())
        if key not in self._entries:
            if len(self._entries) >= MAX_TENSORS:
                return DISCARD
            self._seen.add(name)
            is_excluded = matches(name, self._exclude)
            self._entries[key] = DISCARD if is_excluded else self._add(name, shape, dtype, more)
        return self._entries[key]

    def _add(self, name: str, shape: Any, dtype: str, more: dict[str, Any]) -> int:
        stored = name.encode(errors="replace")[:MAX_NAME_LENGTH].decode(errors="ignore")
        info = TensorInfo(name=stored, shape=tuple(map(int, shape)), dtype=dtype, **more)
        self._module_types[stored] = info.module_type
        self.catalog.append(info)
        return len(self.catalog) - 1

    def module_type(self, name: str) -> str:
        return self._module_types.get(name, "")

    def unmatched(self, patterns: list[str]) -> list[str]:
        """The patterns, among these and the `exclude` ones, that no tensor's name has matched."""
        return [
            pattern
            for pattern in (*patterns, *self._exclude)
            if not any(matches(name, [pattern]) for name in self._seen)
        ]
