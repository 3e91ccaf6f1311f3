"""Buffers each rank's "loader" events, one per pass over a dataset, until their step arrives."""

from __future__ import annotations

from typing import Any

from smdebug_stream import Event, Step

MAX_WAITING = 8
"""Events buffered for one rank."""

Pass = dict[str, Any]
"""A "loader" event's data, with its `step`."""
Waiting = dict[str, list[Pass]]
"""The buffered events, by rank."""


def keep(waiting: Waiting, event: Event) -> None:
    if event.kind == "loader":
        own = waiting.get(str(event.rank), [])
        waiting[str(event.rank)] = [*own, {**event.data, "step": event.step or 0}][-MAX_WAITING:]


def take(waiting: Waiting, step: Step) -> dict[int, list[Pass]]:
    """Remove and return the events up to this step, by rank. All ranks' have arrived by then."""
    due = {}
    for rank, passes in list(waiting.items()):
        if own := [each for each in passes if each["step"] <= step.step]:
            due[int(rank)] = own
            waiting[rank] = passes[len(own) :]
        if not waiting[rank]:
            del waiting[rank]
    return due
