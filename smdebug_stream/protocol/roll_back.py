"""What rules, the bus and the ranks tell each other under `--roll-back`.

A *snapshot* is a rank's copy of its training state, named by the step that was about to begin. A
*return* puts all ranks back to one snapshot. `bus/control/roll_back.py` has the protocol.
"""

from __future__ import annotations

from msgspec import Struct

from ..events.field_types import Count, Finite, Name

MAX_FINDING_LENGTH = 300


class HarmReport(Struct, frozen=True, kw_only=True):
    """A rule's statement, at one step, that the weights have been harmed, or may have been."""

    rule: str
    attempt: int
    step: int
    began: int
    """The first step whose update did harm. It is -1 if the job began that way."""
    finding: str
    is_certain: bool = True

    def as_event_data(self, outcome: str, **more: object) -> dict[str, object]:
        """The data of the "roll_back" event that says what came of it."""
        found = {"rule": self.rule, "finding": self.finding, "found_at": self.step}
        return {"outcome": outcome, **found, "began": self.began, **more}


class ReturnPlan(Struct, frozen=True, kw_only=True):
    """The decision that all ranks go back to a snapshot, as one and the same step ends."""

    round: Name
    snapshot: Count
    last_step: Count
    number: Count
    """1, unless the return before it did not help."""
    harm: HarmReport


class ReturnPromise(Struct, frozen=True):
    """A rank's word that it will wait for a round's decision, before it goes past this step."""

    round: Name
    step: Count


class SnapshotStatus(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that the bus must know of one rank's snapshots, so that a new bus needs no record."""

    sound: Count | None = None
    """The snapshot to return to."""
    candidate: Count | None = None
    """A later one, which is not known to be sound yet."""
    non_finite: str = ""
    """The name of a tensor that spoils the candidate."""
    seconds: Finite = 0.0
    size: Count = 0
    """What the latest snapshot cost, in time and in bytes."""
    promise: ReturnPromise | None = None
    plan: ReturnPlan | None = None
    """The latest return, until a later snapshot is found sound."""
    has_returned: bool = False
