"""Orders ranks for a reader: by host, and those that stand out first."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from ...events.rows import Array
from .binning import Grid


def usual(grid: Grid) -> Array:
    """For each column, the median over the ranks."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a column may be empty
        return np.asarray(np.nanmedian((grid.low + grid.high) / 2, axis=0))


def outliers_first(grid: Grid, hosts: Mapping[int, str], blamed: Sequence[int]) -> list[int]:
    """A host comes where its oddest rank would: blamed, first to break, or far from the usual."""
    centre = usual(grid)
    with np.errstate(over="ignore"):
        distance = np.nansum((grid.furthest_from(centre) - centre) ** 2, axis=1)
    breaks_at = np.where(grid.broken.any(axis=1), grid.broken.argmax(axis=1), len(grid.bins))
    is_blamed = np.isin(np.arange(len(distance)), blamed)
    by_host: dict[str, list[int]] = {}
    for rank in np.lexsort((-distance, breaks_at, ~is_blamed)).tolist():
        by_host.setdefault(hosts.get(rank, ""), []).append(rank)
    return [rank for ranks in by_host.values() for rank in ranks]
