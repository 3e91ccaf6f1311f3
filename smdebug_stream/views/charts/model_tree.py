"""A collection's tensors as the model's tree, of which some branches are folded."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

ROWS_AT_FIRST = 48
"""As many levels are unfolded as fit in these."""
_PART = re.compile(r"[./:]?[^./:]*")
_SEPARATORS = "./:"


class Row(NamedTuple):
    path: str
    label: str
    depth: int
    tensor: str | None
    """The node's own. A module may have an output, and also layers within it."""
    is_open: bool | None
    """None for a leaf."""
    members: list[int]
    """The places of all tensors in it, among the names."""


@dataclass
class _Node:
    path: str
    tensor: str | None = None
    members: list[int] = field(default_factory=list)
    children: dict[str, _Node] = field(default_factory=dict)


def rows(names: Sequence[str], toggled: Collection[str] = (), search: str = "") -> list[Row]:
    """In the order of the names. The `toggled` paths are folded the other way than by default."""
    root = _Node("")
    for place, name in enumerate(names):
        path = name.partition("/")[2]
        if search.casefold() in path.casefold():
            _add(root, path, name, place)
    levels, shown = 0, list(_walk(root, 0, 0, ()))
    while len(shown) < len(more := list(_walk(root, 0, levels + 1, ()))) <= ROWS_AT_FIRST:
        levels, shown = levels + 1, more
    return list(_walk(root, 0, levels, toggled))


def _add(node: _Node, path: str, name: str, place: int) -> None:
    for part in filter(None, _PART.findall(path)) if path else [""]:
        node = node.children.setdefault(part, _Node(node.path + part))
        node.members.append(place)
    node.tensor = name


def _walk(parent: _Node, depth: int, levels: int, toggled: Collection[str]) -> Iterator[Row]:
    for node in parent.children.values():
        while node.tensor is None and len(node.children) == 1:  # a chain is one row
            [node] = node.children.values()
        label = node.path.removeprefix(parent.path).lstrip(_SEPARATORS) or node.path
        is_open = (depth < levels) != (node.path in toggled) if node.children else None
        yield Row(node.path, label, depth, node.tensor, is_open, node.members)
        if is_open:
            yield from _walk(node, depth + 1, levels, toggled)
