"""Finds the function in which one rank's Python profile spends more time than another's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

Profile = Mapping[str, Any]
"""The data of a `profile` event."""
Row = Mapping[str, Any]
"""One of its `functions`."""


class ProfileDifference(NamedTuple):
    seconds: float
    """More in each step, over all lines of the function."""
    row: Row
    """The line with the most of them."""


def largest_difference(slow: Profile, usual: Profile) -> ProfileDifference | None:
    """Times are compared line by line, or a loop's wait on one rank would cancel its work."""
    theirs = {_place(row): row["seconds"] / usual["steps"] for row in usual.get("functions", ())}
    by_function = defaultdict(list)
    for row in slow.get("functions", ()):
        extra = row["seconds"] / slow["steps"] - theirs.get(_place(row), 0)
        if extra > 0:
            by_function[row["function"], row["file"]].append(ProfileDifference(extra, row))
    totals = [
        ProfileDifference(sum(map(_seconds, lines)), max(lines, key=_seconds).row)
        for lines in by_function.values()
    ]
    return max(totals, key=_seconds, default=None)


def _seconds(difference: ProfileDifference) -> float:
    return difference.seconds


def _place(row: Row) -> tuple[Any, ...]:
    return row["function"], row["file"], row["line"], row["inside"]
