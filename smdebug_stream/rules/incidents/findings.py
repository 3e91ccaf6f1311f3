"""What a runner hands to the incident stage.

A *condition* is one thing that a rule finds, named by its alert's `key`. A *finding* is news of a
rule's conditions. It carries the stream position of the record that gave it, so that the stage can
put the findings of all lanes in one order.
"""

from __future__ import annotations

from msgspec import Struct

from ...events.records import Alert
from ..operator import Scope

RELAPSE_STEPS = 100
"""A rule that fires again within this many steps continues its incident."""
MAX_OPEN = 8
"""Conditions of one rule that steps may have open. Others wait, and are counted in the evidence."""
MAX_REMEMBERED = 1000
"""Conditions of one rule that events may have open. Past this, the oldest is never resolved."""


class FindingDetails(Struct, frozen=True):
    """An alert that a rule asks for. It has no id and no incident yet."""

    alert: Alert
    began: int
    """The step at which its condition began."""
    scope: Scope | None = None


class _Finding(Struct, frozen=True, kw_only=True, tag=True):
    position: int
    rule: str
    attempt: int


class AtStep(_Finding, frozen=True, kw_only=True):
    """What holds at a step. A rule that has had nothing to report for a while gives none."""

    mode: str
    step: int
    time: float
    due: list[FindingDetails]
    """Conditions that have lasted long enough to be reported, whether they have been or not."""
    holding: list[str]
    """The keys of the conditions that hold, of those that have ever been due."""
    clear_after: int


class AtEvent(_Finding, frozen=True, kw_only=True):
    """A condition that an event raised."""

    claim: FindingDetails


class Resolved(_Finding, frozen=True, kw_only=True):
    """The rule itself says that a condition is over."""

    key: str
    step: int
    time: float
    message: str


class Finished(_Finding, frozen=True, kw_only=True):
    """The rule has no more to say of this attempt: that has ended, or the rule has failed."""


Finding = AtStep | AtEvent | Resolved | Finished


def claims_in(finding: Finding) -> list[FindingDetails]:
    if isinstance(finding, AtStep):
        return finding.due
    return [finding.claim] if isinstance(finding, AtEvent) else []
