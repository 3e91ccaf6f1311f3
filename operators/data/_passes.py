"""Keeps each rank's latest "loader" events until their steps have closed."""

from __future__ import annotations

from typing import Any

from smdebug_stream import Event, Step

MAX_WAITING = 8
"""Of one rank."""

Pass = dict[str, Any]
"""A "loader" event's data, with its `step`."""
Waiting = dict[str, list[Pass]]
"""By rank."""


def keep(waiting: Waiting, event: Event) -> None:
    if event.kind == "loader":
        own = waiting.get(str(event.rank), [])
        waiting[str(event.rank)] = [*own, {**event.data, "step": event.step or 0}][-MAX_WAITING:]


def take(waiting: Waiting, step: Step) -> dict[int, list[Pass]]:
    """Those of this step and earlier ones. All ranks' are there by now."""
    due = {}
    for rank, passes in list(waiting.items()):
        if own := [each for each in passes if each["step"] <= step.step]:
            due[int(rank)] = own
            waiting[rank] = passes[len(own) :]
        if not waiting[rank]:
            del waiting[rank]
    return due
