"""The messages that rule runners send to the incident stage, and the causes they are matched to.

A *condition* is one problem that a rule sees, named by its alert's `key`. A *finding* is an update
on a rule's conditions. It carries the stream position of the record that produced it, so that the
stage can put the findings of all rule workers in one order.

A run's checkpoints store the class and field names here, or a field's `name` if it has one.
"""

from __future__ import annotations

from msgspec import Struct, field

from ...events.records import Alert
from ..operator import Scope

RELAPSE_STEPS = 100
"""A rule that fires again within this many steps continues its incident."""
MAX_OPEN = 8
"""Open alerts per rule, for conditions found at steps. The rest wait, counted in the evidence."""
MAX_REMEMBERED = 1000
"""Open alerts per rule, for conditions raised at events. Past this, the oldest never resolves."""


class FindingDetails(Struct, frozen=True):
    """An alert that a rule has asked for, before it is given an id and an incident."""

    alert: Alert
    began: int
    """The step at which its condition began."""
    scope: Scope | None = None


class _Finding(Struct, frozen=True, kw_only=True, tag=True):
    """The fields of every finding: its position in the stream, its rule and its instance."""

    position: int
    rule: str
    attempt: int
    role: str = ""
    """That of the rule's instance. An alert may be about another."""


class AtStep(_Finding, frozen=True, kw_only=True):
    """A rule's conditions at one step. A rule with nothing due or open sends none."""

    mode: str
    step: int
    time: float
    due: list[FindingDetails]
    """The conditions that have lasted `fire_after` steps, including those already reported."""
    active: list[str] = field(name="holding")
    """The keys of the conditions that have been due and are still present."""
    clear_after: int


class AtEvent(_Finding, frozen=True, kw_only=True):
    """A condition that a rule raised while handling an event."""

    details: FindingDetails = field(name="claim")


class Resolved(_Finding, frozen=True, kw_only=True):
    """A rule's own statement that a condition is over."""

    key: str
    step: int
    time: float
    message: str


class Finished(_Finding, frozen=True, kw_only=True):
    """A notice that a rule will send no more for an attempt: that ended, or the rule failed."""


Finding = AtStep | AtEvent | Resolved | Finished

Turn = tuple[int, int]
"""The order in which findings are judged: by stream position, then causes before effects."""


class Cause(Struct):
    """An alert that may explain other rules' findings, and the turns for which it was open.

    It is kept for a while after it closes, for effects from rule workers that lag behind.
    """

    attempt: int
    alert_id: str
    incident: str
    ranks: tuple[int, ...]
    began: int
    scope: Scope | None
    opened: Turn
    closed: Turn | None = None
    role: str = ""

    def is_open_at(self, turn: Turn) -> bool:
        return self.opened <= turn and (self.closed is None or turn < self.closed)

    def can_explain(self, effect: FindingDetails, role: str = "") -> bool:
        """Whether the effect lies within this cause's scope. With no scope, every effect does.

        So does one in another role, whose steps, ranks and tensors the scope says nothing of.
        """
        if self.scope is None or role != self.role:
            return True
        if effect.began < self.began:
            return False
        blamed = set(effect.alert.ranks)
        if blamed and blamed.issubset(self.scope.spared_ranks):
            return False
        tensors = {effect.alert.tensor, *(effect.scope.tensors if effect.scope else ())}
        return tensors.isdisjoint(self.scope.spared_tensors)


def details_of(finding: Finding) -> list[FindingDetails]:
    if isinstance(finding, AtStep):
        return finding.due
    return [finding.details] if isinstance(finding, AtEvent) else []
