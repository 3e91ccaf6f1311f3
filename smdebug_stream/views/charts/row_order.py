"""Orders the rows of the heat maps: tensors as the model's tree, and ranks outliers first."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...events.rows import Array
from .grids import Grid

MAX_UNFOLDED_ROWS = 48
"""By default, as many levels of the tree are unfolded as fit in this many rows."""
_PART = re.compile(r"[./:]?[^./:]*")
_SEPARATORS = "./:"


class TreeRow(NamedTuple):
    """One visible row of the model's tree: a tensor, or a module that can be folded."""

    path: str
    label: str
    depth: int
    tensor: str | None
    """The tensor at this very path, if any. A module may have both an output and sub-layers."""
    is_open: bool | None
    """None for a leaf."""
    members: list[int]
    """The indices, in the list of names, of all tensors at or below this row."""
    shown: list[int]
    """Those whose values the row shows: its own tensor, or else all that are folded into it."""


@dataclass
class _TreeNode:
    """A node in the tree of tensor names, which are split at `.`, `/` and `:`."""

    path: str
    tensor: str | None = None
    own: list[int] = field(default_factory=list)
    members: list[int] = field(default_factory=list)
    children: dict[str, _TreeNode] = field(default_factory=dict)


def tree_rows(
    names: Sequence[str], toggled: Collection[str] = (), search: str = ""
) -> list[TreeRow]:
    """The visible rows, in the names' order. `toggled` paths are folded or unfolded by the user."""
    root, wanted = _TreeNode(""), search.strip().casefold()
    for place, name in enumerate(names):
        path = name.partition("/")[2]
        if wanted in (name if "/" in wanted else path).casefold():
            _add(root, path, name, place)
    levels, shown = 0, list(_walk(root, 0, 0, ()))
    while len(shown) < len(more := list(_walk(root, 0, levels + 1, ()))) <= MAX_UNFOLDED_ROWS:
        levels, shown = levels + 1, more
    return list(_walk(root, 0, levels, toggled))


def _add(node: _TreeNode, path: str, name: str, place: int) -> None:
    for part in filter(None, _PART.findall(path)) if path else [""]:
        node = node.children.setdefault(part, _TreeNode(node.path + part))
        node.members.append(place)
    node.tensor, node.own = name, [place]


def _walk(
    parent: _TreeNode, depth: int, levels: int, toggled: Collection[str]
) -> Iterator[TreeRow]:
    for node in parent.children.values():
        while node.tensor is None and len(node.children) == 1:  # a chain is one row
            [node] = node.children.values()
        label = node.path.removeprefix(parent.path).lstrip(_SEPARATORS) or node.path
        is_open = (depth < levels) != (node.path in toggled) if node.children else None
        shown = node.own or ([] if is_open else node.members)
        yield TreeRow(node.path, label, depth, node.tensor, is_open, node.members, shown)
        if is_open:
            yield from _walk(node, depth + 1, levels, toggled)


def median_of_ranks(grid: Grid) -> Array:
    """For each column, the median over the ranks."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a column may be empty
        return np.asarray(np.nanmedian((grid.low + grid.high) / 2, axis=0))


def outliers_first(grid: Grid, hosts: Mapping[int, str], blamed: Sequence[int]) -> list[int]:
    """Sort ranks: blamed ones, then the first to go non-finite, then those far from the median.

    The ranks of a host stay together, at the place of the host's first rank in that order.
    """
    centre = median_of_ranks(grid)
    with np.errstate(over="ignore"):
        distance = np.nansum((grid.furthest_from(centre) - centre) ** 2, axis=1)
    breaks_at = np.where(
        grid.non_finite.any(axis=1), grid.non_finite.argmax(axis=1), len(grid.bins)
    )
    is_blamed = np.isin(np.arange(len(distance)), blamed)
    by_host: dict[str, list[int]] = {}
    for rank in np.lexsort((-distance, breaks_at, ~is_blamed)).tolist():
        by_host.setdefault(hosts.get(rank, ""), []).append(rank)
    return [rank for ranks in by_host.values() for rank in ranks]
