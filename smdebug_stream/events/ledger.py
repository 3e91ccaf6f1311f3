"""What the bus stores beside its records, so that it can go on after a crash."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from .messages import Message
from .wire import Kind


class Ledger(Struct, frozen=True, kw_only=True):
    """What has gone into the stream before some position. Every commit ends with one."""

    merge: dict[str, Any] | None = None
    """The merge's own state."""
    incidents: dict[str, Any] | None = None
    """The incident stage's own state."""
    cursors: dict[str, int] = {}
    """By lane: its results for all records before this position are in the stream."""
    origin: int = 0
    """Where the run was last resumed. Rules don't look further back."""
    ended_at: int | None = None
    """The position after the "end" event."""
    closed: bool = False
    """No record will follow."""


class LedgerNote(Message, frozen=True, kw_only=True):
    wire_kind = Kind.STATE

    ledger: Ledger


class Checkpoint(Message, frozen=True, kw_only=True):
    """The state of one lane's rules, when they had seen all records before `position`."""

    wire_kind = Kind.STATE

    lane: str
    position: int
    state: str | None = None
    """As the runner saves it. None is the state of new rules."""
    earlier: str | None = None
    """For new rules in a resumed run: the last state from before it was resumed."""
