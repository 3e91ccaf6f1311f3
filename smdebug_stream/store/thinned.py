"""The stretches of a run that have lost their detail to save disk space, and how to say so."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

NO_DETAIL = 0
MAX_NAMED = 4


class Thinned(NamedTuple):
    """Steps `first` to `last` of an attempt, in which each tensor is kept once in `every` steps.

    `every` is 0 where none is kept, since the disk was nearly full. All steps still have their
    losses, scalars, timings and alerts.
    """

    attempt: int
    first: int
    last: int
    every: int


def in_state(state: dict[str, Any]) -> list[Thinned]:
    return [Thinned(*each) for each in state.get("thinned", ())]


def combine(stretches: Iterable[Thinned]) -> list[Thinned]:
    """Sort stretches and join neighbours. Where some overlap, the thinnest holds."""
    combined: list[Thinned] = []
    for attempt, group in groupby(sorted(stretches), key=lambda each: each.attempt):
        waiting = list(group)[::-1]
        edges = sorted({edge for each in waiting for edge in (each.first, each.last + 1)})
        covering: list[Thinned] = []
        for first, stop in pairwise(edges):
            while waiting and waiting[-1].first == first:
                covering.append(waiting.pop())
            covering = [each for each in covering if each.last >= first]
            if not covering:
                continue
            every = max((each.every for each in covering), key=lambda every: every or math.inf)
            before = combined[-1] if combined else None
            if before and before == Thinned(attempt, before.first, first - 1, every):
                combined[-1] = before._replace(last=stop - 1)
            else:
                combined.append(Thinned(attempt, first, stop - 1, every))
    return combined


def describe(stretches: Sequence[Thinned]) -> list[str]:
    """A line on what was thinned to fit a size, and one on what a nearly full disk left out."""
    lines = []
    if some := [each for each in stretches if each.every != NO_DETAIL]:
        least, most = min(each.every for each in some), max(each.every for each in some)
        every = f"{least:,}" if least == most else f"{least:,} to {most:,}"
        lines.append(f"in {_steps(some)}, each tensor is kept once in {every} steps")
    if some := [each for each in stretches if each.every == NO_DETAIL]:
        lines.append(f"in {_steps(some)}, no tensor is kept, since the disk was nearly full")
    return [f"thinned: {line}; losses, scalars, timings and alerts are whole" for line in lines]


def _steps(stretches: Sequence[Thinned]) -> str:
    joined = combine(each._replace(every=1) for each in stretches)
    has_attempts = any(each.attempt for each in joined)
    named = [
        f"{each.first}-{each.last}" + (f" of attempt {each.attempt}" if has_attempts else "")
        for each in joined[:MAX_NAMED]
    ]
    more = f" and {len(joined) - MAX_NAMED:,} more" if len(joined) > MAX_NAMED else ""
    return f"steps {', '.join(named)}{more}"
